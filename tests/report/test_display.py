import re
import tracemalloc
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
import showcase
from showcase import LAMS, NAMES, X, y

import jaxreg


def facts(result):
    found = re.split(r"\n  (?! )", repr(result))[1:]
    return dict(re.sub(r"\n +", "\n", fact).split(maxsplit=1) for fact in found)


def heading(result):
    return repr(result).splitlines()[0]


def renamed(fit, names):
    return replace(fit, _setup=fit._setup._replace(feature_names=names))


EVERY_KIND = {
    "fit": lambda: showcase.linear().best,
    "sweep": lambda: showcase.linear().sweep,
    "cv": showcase.linear,
    "cv without refit": lambda: showcase.linear(refit=False),
    "cv of targets": showcase.targets,
    "fit of targets": lambda: showcase.targets().best,
    "softmax sweep": showcase.softmax,
    "softmax fit": lambda: showcase.softmax()[0],
    "huge sweep": showcase.huge,
    "descent": lambda: showcase.descent(1.0),
    "descents": lambda: showcase.descent((10.0, 0.0, 1e4)),
} | {
    make.__name__ + " of targets" * many: partial(make, many)
    for make in (showcase.tuning, showcase.bootstrap, showcase.errors, showcase.permutations)
    for many in (False, True)
}


@pytest.mark.parametrize("make", EVERY_KIND.values(), ids=EVERY_KIND)
def test_a_repr_is_a_few_short_ascii_lines_keyed_by_attributes(make):
    result = make()
    lines = repr(result).splitlines()
    assert max(map(len, lines)) <= 100
    lines = [line for line in lines if not line.startswith("   ")]  # a fact's further lines
    assert lines[0].startswith(type(result).__name__)
    assert 3 <= len(lines) <= 8
    assert repr(result).isascii()
    assert set(facts(result)) <= set(dir(result))


@pytest.mark.parametrize("make", EVERY_KIND.values(), ids=EVERY_KIND)
def test_html_is_well_formed_and_says_what_the_text_says(make):
    result = make()
    page = ElementTree.fromstring(result._repr_html_())
    assert {key.text: value.text for key, value in page.iter("tr")} == facts(result)


def test_a_small_fit_shows_all_of_itself():
    assert repr(jaxreg.fit([[0], [1], [2], [3]], [1, 3, 2, 6], lam=2)) == (
        "Fit: linear, 1 feature\n"
        "  lam        2\n"
        "  intercept  1.5\n"
        "  coef       x0: 1\n"
        "  converged  yes"
    )


def test_a_larger_fit_names_its_largest_coefficients():
    fit = replace(showcase.linear().best, coef=np.array([0.1, -7, 0, 2, 3]))
    assert facts(fit)["coef"] == r"_hidden: -7, plain: 3, a\b^{: 2 and 2 smaller"


def test_the_heading_names_the_options_that_change_what_coefficients_mean():
    fit = jaxreg.fit(X, y, standardize=True, fit_intercept=False, offset=np.ones(40))
    assert heading(fit) == "Fit: linear, 5 features, standardized, offset, no intercept"
    assert "intercept" not in facts(fit)


def test_cross_validation_reports_the_loss_at_its_best_lam():
    cv = showcase.linear()
    best, shown = cv.mean_loss.argmin(), facts(cv)
    assert heading(cv) == "CrossValidation: linear, 5 features, 5 folds"
    assert float(shown["best_lam"]) == LAMS[best] and float(shown["lam_1se"]) == cv.lam_1se
    assert f"squared error {cv.mean_loss[best]:.4g} +/- {cv.std_error[best]:.2g}" in repr(cv)


def test_each_target_is_read_at_its_own_lam():
    cv = showcase.targets()
    assert len(set(cv.best_lam)) > 1
    assert f" {cv.mean_loss.min(axis=0).mean():.4g} " in facts(cv)["mean_loss"]


def test_a_metric_and_the_scheme_are_named():
    cv = showcase.linear(metric="r2", cv="loo", refit=False)
    assert facts(cv)["mean_score"] == f"r2 {cv.mean_score.max():.4g} at best_lam"
    assert heading(cv).endswith("leave-one-out, no refit")


def test_a_best_lam_on_the_edge_is_pointed_out_unless_it_is_zero():
    cv = showcase.linear()
    assert "edge" in facts(replace(cv, best_lam=1e4))["best_lam"]
    assert "edge" not in facts(replace(cv, best_lam=0.0))["best_lam"]


def test_a_search_says_why_it_ended_and_has_no_edge():
    found = facts(replace(showcase.linear(), best_lam=1e4, reason="the loss stopped changing"))
    assert "stopped changing" in found["lams"] and "edge" not in found["best_lam"]


def test_failure_to_converge_is_prominent():
    sweep = showcase.separated()
    assert facts(sweep)["converged"] == "NO: 1 of 8 fits did not (NO_MINIMUM)"
    assert [facts(sweep[i])["converged"] for i in (0, 1)] == ["yes", "NO: NO_MINIMUM"]


def test_a_failed_refit_counts_against_the_cross_validation():
    cv = showcase.linear()
    failed = replace(cv, sweep=replace(cv.sweep, converged=LAMS > 0))
    assert facts(failed)["converged"] == "NO: 1 of 48 fits did not (UNKNOWN)"


def test_names_cannot_inject_html():
    names = ["<script>alert(1)</script>", *NAMES[1:]]
    fit = renamed(replace(showcase.linear().best, coef=np.array([9.0, 0, 0, 0, 0])), names)
    page = ElementTree.fromstring(fit._repr_html_())
    assert {element.tag for element in page.iter()} == {"div", "b", "table", "tr", "th", "td"}
    assert "<script>" in "".join(page.itertext())


def test_names_cannot_break_lines_or_steer_the_terminal():
    names = ["two\nlines", "\x1b[2J", "long" * 100 + "_7", 3, ("a", 1)]
    fit = renamed(replace(showcase.linear().best, coef=np.arange(5.0, 0, -1)), names)
    assert facts(fit)["coef"] == (
        r"two\nlines: 5, \x1b[2J: 4, longlonglon...longlong_7: 3 and 2 smaller"
    )


def test_a_repr_does_not_expand_a_factored_sweep():
    sweep = showcase.huge()
    tracemalloc.start()
    try:
        text, _ = repr(sweep), sweep._repr_html_()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "(8, 20000, 2000)" in text and peak < 20e6


def test_descent_says_when_it_diverges():
    assert "DIVERGING" in repr(showcase.descent(1.0, learning_rate=50.0))
    assert "DIVERGING" not in repr(showcase.descent(1.0))


def test_descent_is_still_a_pytree_and_can_be_printed_under_a_trace():
    printed = []

    def run(lam):
        result = jaxreg.gradient_descent(X.to_numpy(), y.to_numpy(), lam, steps=30)
        printed.append(repr(result))
        return result

    lams = (10.0, 0.0, 1e4)
    batched = jax.jit(jax.vmap(run))(np.array(lams))
    assert printed[0].startswith("Descent")
    np.testing.assert_array_equal(batched.lam, lams)
    np.testing.assert_allclose(batched.costs, showcase.descent(lams).costs, rtol=1e-5)
    assert "(3, 30)" in repr(jax.tree.map(np.shape, batched))


def test_tuning_has_a_line_for_each_term():
    tuning = showcase.tuning(False)
    heads, *rows = (line.split() for line in repr(tuning).splitlines()[1:4])
    assert heads == ["summary", "term", "lam", "df", "spread"]
    assert [row[0] for row in rows] == ["<u>", "b"]
    table = tuning.summary()[["lam", "df", "spread"]].to_numpy()
    assert np.array(rows)[:, 1:].astype(float) == pytest.approx(table, rel=5e-3, abs=5e-3)


def test_uncertainty_is_shown_beside_the_largest_coefficient():
    draws, errors = showcase.bootstrap(False), showcase.errors(False)
    j = np.abs(draws.fit.coef).argmax()
    low, high = np.percentile(draws.coef[:, j], [2.5, 97.5])
    assert f"{NAMES[j]}: {draws.fit.coef[j]:.4g} [{low:.3g}, {high:.3g}]" in repr(draws)
    assert f"{NAMES[j]}: {errors.fit.coef[j]:.4g} +/- {errors.coef[j]:.2g}" in repr(errors)


def test_a_bootstrap_with_failed_draws_says_so_and_does_not_warn():
    draws = replace(showcase.bootstrap(False), converged=np.arange(40) > 2)
    assert facts(draws)["converged"] == "NO: 3 of 40 fits did not (UNKNOWN)"


def test_a_permutation_test_leads_with_its_p_value():
    lines = repr(showcase.permutations(False)).splitlines()
    assert lines[0].endswith("3 permutations") and lines[1].split() == ["p_value", "0.25"]


def test_outer_folds_are_shown_with_their_loss_and_score():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 2)), rng.normal(size=40)
    found = jaxreg.cross_validate(X, y + X[:, 0], outer_cv=4, metric="r2")
    assert f"squared error {found.test_loss.mean():.4g} on 4 outer folds" in repr(found)
    assert f"r2 {found.test_score.mean():.4g} on 4 outer folds" in repr(found)
