"""The search goes as low as the data resolves and no lower, and proves the fits that are used."""

import warnings

import fuzz
import fuzz_search
import numpy as np
import pytest
import reference
import routes
from samples import assert_solves, drawn, each_family, pairs_of
from sklearn.datasets import load_digits

import jaxreg


@each_family
@pytest.mark.parametrize("route", ["chosen", "axes"])
def test_a_cubic_in_the_year_is_found(family, route):
    rng, labels = np.random.default_rng(3), np.arange(400) % 5
    year = rng.integers(1990, 2020, 400).astype(float)
    u = (year - 2005) / 10
    y = drawn(family, 2 * u**3 - 3 * u, rng)
    with routes.forced(route):
        result = jaxreg.cross_validate(year[:, None] ** [1, 2, 3], y, cv=labels, family=family)
    # With next to no penalty, the powers of u give the same model.
    powers = u[:, None] ** [1, 2, 3]
    free, null = reference.fold_losses(powers, y, [1e-9, 1e9], pairs_of(labels), family).mean(0)
    assert free < 0.9 * null and result.mean_loss.min() <= free + 1e-3 * null


@pytest.mark.parametrize("seed", [60003, 60517, 701069, 60559, 60767, 400067, 600661, 600887])
def test_basins_that_hide_from_a_look_ahead(seed):
    assert fuzz_search.judge(seed)[0] == fuzz.MATCHED


@each_family
def test_where_the_largest_value_is_best_the_reason_says_so(family):
    """Each fold's rows have the opposite slope to the other's."""
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    X = rng.standard_normal((400, 2))
    y = drawn(family, X.sum(axis=1) * (2 * labels - 1), rng)
    result = jaxreg.cross_validate(X, y, cv=labels, family=family)
    assert result.reason == "no model beat the constant one"
    assert result.mean_loss[-1] == result.mean_loss.min()


def test_a_label_with_one_row_takes_no_other_label_down():
    X, digit = load_digits(return_X_y=True)
    X, Y = X[:300] / 16, np.c_[digit[:300] < 3, digit[:300] % 3 == 0, np.arange(300) == 11]
    given = {"cv": np.arange(300) % 5, "family": "logistic"}
    without = jaxreg.cross_validate(X, Y[:, :2], **given)
    with pytest.warns(jaxreg.ConvergenceWarning, match="NO_MINIMUM"):
        result = jaxreg.cross_validate(X, Y, **given)
    # The fold that holds out the row has no minimum. The walk ends where the others have theirs.
    others = np.delete(result.loss[:, :, 2], 11 % 5, axis=0).mean(axis=0)
    assert 0 < others.argmin() <= 5 and result.lams[0] > 1e-8
    np.testing.assert_allclose(result.best_lam[:2], without.best_lam)


def test_a_score_leads_no_lower_than_where_the_fit_still_changes():
    """Pearson's r ignores the size of θ, so on noise it has a best λ anywhere."""
    rng = np.random.default_rng(0)
    X, Y = rng.standard_normal((60, 90)), rng.standard_normal((60, 40))
    result = jaxreg.cross_validate(X, Y, cv=np.arange(60) % 3, metric="pearson")
    # Below 10⁻⁴ of the least variance of any axis, no fit changes by more than that share.
    least = np.linalg.svd(X - X.mean(axis=0), compute_uv=False)[-2] ** 2
    assert result.lams[0] > 1e-6 * least and result.best_lam.min() > 1e-5 * least


def test_the_passes_do_not_depend_on_the_folds_luck():
    """Rare levels, scaled up by `standardize`, make one fold's curvature unlike another's."""
    rng = np.random.default_rng(0)
    level = np.minimum(rng.geometric(0.12, 3000), 70) - 1
    X = np.c_[rng.lognormal(0, 1.5, (3000, 4)), np.eye(70)[level]]
    y = rng.negative_binomial(1, 1 / (1 + np.exp(np.log(X[:, 0]) / 3 + level % 3 / 2)))
    given = {"family": "poisson", "standardize": True}
    results = [jaxreg.cross_validate(X, y, seed=seed, **given) for seed in range(4)]
    assert all(result.converged.all() for result in results)
    passes = [result.sweep.n_iter.sum() for result in results]
    assert max(passes) < 3 * min(passes)


@pytest.mark.parametrize("family", ["logistic", "softmax", "poisson"])
@pytest.mark.parametrize("route", ["axes", "large", "compiled"])
def test_two_fits_are_proved_and_the_rest_cost_as_little_as_promised(family, route):
    X, y = reference.make_data(family, 300, 12)
    with routes.forced(route):
        result = jaxreg.cross_validate(X, y, family=family)
    assert result.sweep.converged.all() and result.lam_1se > result.best_lam
    for lam in (result.best_lam, result.lam_1se):
        assert_solves(result.sweep[int(np.searchsorted(result.lams, lam))], X, y, family)

    def cost(coef, intercept, lam):
        eta = reference.predictor(X, (coef, intercept)).reshape(len(X), -1)
        return reference.loss(family, eta, y).sum() + lam * np.sum(coef**2) / 2

    null = reference.held_out_loss(
        family, reference.predictor(X, reference.solve(X, y, 1e12, family)), y
    ).sum() / (2 if family == "poisson" else 1)
    for fit in result.sweep:
        least = cost(*reference.solve(X, y, fit.lam, family), fit.lam)
        assert cost(fit.coef, fit.intercept, fit.lam) - least <= 1e-4 * null


def test_each_target_is_proved_at_its_own_choice():
    X, Y = reference.make_data("logistic", 300, 12, targets=3)
    Y[:, 2] = np.random.default_rng(0).permutation(Y[:, 2])
    with routes.forced("axes"), warnings.catch_warnings(action="error"):
        result = jaxreg.cross_validate(X, Y, family="logistic")
    assert len(set(result.best_lam)) > 1
    for t, lam in enumerate(result.best_lam):
        coef, _ = reference.solve(X, Y[:, t], lam, "logistic")
        assert reference.relative_error(result.best.coef[:, t], coef) <= 1e-6


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_a_signal_in_a_column_of_tiny_units_is_found(family):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 5))
    y, given = drawn(family, 2 * X[:, 0], rng), {"cv": np.arange(400) % 5, "family": family}
    usual = jaxreg.cross_validate(X, y, **given)
    tiny = jaxreg.cross_validate(X * [1e-20, 1, 1, 1, 1], y, **given)
    assert tiny.mean_loss.min() < 1.05 * usual.mean_loss.min()


def test_an_unproved_best_fit_is_named():
    rng = np.random.default_rng(0)
    year = rng.integers(1950, 2025, 400).astype(float)
    y = rng.poisson(np.exp(np.sin(year / 9)))
    with pytest.warns(jaxreg.ConvergenceWarning, match="ROUNDING.*at best_lam is among them"):
        result = jaxreg.cross_validate(year[:, None] ** np.arange(1, 7), y, family="poisson")
    assert not result.best.converged


def test_a_problem_that_lbfgs_cannot_finish_starts_with_newton_from_there_on():
    X, y = reference.make_data("logistic", 300, 12)
    with routes.forced("columns", lbfgs_passes=4):
        result = jaxreg.cross_validate(X @ np.triu(np.ones((12, 12))), y, family="logistic")
    assert result.converged.all() and np.count_nonzero(result.sweep.n_iter > 4) <= 4
