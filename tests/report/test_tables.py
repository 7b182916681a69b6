import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import showcase
from numpy.testing import assert_allclose
from showcase import LAMS, NAMES, TARGETS, X, y

import jaxreg

TERMS = ["(intercept)", *NAMES]


@pytest.fixture(params=["pandas", "polars"])
def rows(request):
    """A result's table, as a list of dicts."""

    def read(result):
        frame = result.to_frame(request.param)
        if request.param == "polars":
            assert isinstance(frame, pl.DataFrame) and pl.Object not in frame.dtypes
            return frame.to_dicts()
        assert frame.index.equals(pd.RangeIndex(len(frame)))
        return frame.to_dict("records")

    return read


def theta(fit):
    return np.concatenate([np.asarray(fit.intercept)[None], fit.coef])


def test_a_fit_has_a_row_per_term(rows):
    fit = showcase.linear().best
    assert rows(fit) == [
        {"lam": fit.lam, "term": term, "coef": value, "converged": True}
        for term, value in zip(TERMS, theta(fit), strict=True)
    ]


def test_unnamed_features_are_numbered_and_an_absent_intercept_has_no_row(rows):
    table = rows(jaxreg.fit(X.to_numpy(), y, fit_intercept=False))
    assert [row["term"] for row in table] == ["x0", "x1", "x2", "x3", "x4"]


def test_each_target_carries_its_own_lam(rows):
    fit = showcase.targets().best
    assert rows(fit) == [
        {"lam": fit.lam[t], "target": name, "term": term, "coef": value, "converged": True}
        for t, name in enumerate(TARGETS)
        for term, value in zip(TERMS, theta(fit)[:, t], strict=True)
    ]


@pytest.mark.parametrize(
    ("make", "kind", "labels"),
    [
        (showcase.softmax, "class", ["$a$", "_b", "c"]),
        (lambda: showcase.targets().sweep, "target", TARGETS),
    ],
)
def test_a_sweep_has_a_row_per_lam_output_and_term_in_the_callers_order(rows, make, kind, labels):
    sweep = make()
    assert rows(sweep) == [
        {"lam": lam, kind: label, "term": term, "coef": value, "converged": True}
        for i, lam in enumerate(LAMS)
        for k, label in enumerate(labels)
        for term, value in zip(TERMS, theta(sweep[i])[:, k], strict=True)
    ]


def test_rows_say_which_fits_did_not_converge(rows):
    assert all(row["converged"] == (row["lam"] > 0) for row in rows(showcase.separated()))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (None, [0, 1, 2]),
        ([7, 8, 9], [7, 8, 9]),
        (["a", 1, ("b", 2)], ["a", "1", "('b', 2)"]),
    ],
)
def test_labels_keep_their_type_unless_they_mix_types(rows, names, expected):
    fit = showcase.targets().best
    table = rows(replace(fit, _setup=fit._setup._replace(target_names=names)))
    assert [row["target"] for row in table[:: len(TERMS)]] == expected


def test_cross_validation_has_a_row_per_lam_and_target(rows):
    cv = showcase.targets()
    assert rows(cv) == [
        {
            "lam": lam,
            "target": name,
            "mean_loss": cv.mean_loss[i, t],
            "std_error": cv.std_error[i, t],
            "train_loss": cv.sweep.train_loss[i, t],
            "converged": True,
            "is_best_lam": lam == cv.best_lam[t],
            "is_lam_1se": lam == cv.lam_1se[t],
        }
        for i, lam in enumerate(LAMS)
        for t, name in enumerate(TARGETS)
    ]


def test_the_columns_follow_what_was_asked_for(rows):
    cv = showcase.linear(metric="r2", cv="loo", refit=False)
    table = rows(cv)
    assert [row["mean_score"] for row in table] == cv.mean_score.tolist()
    assert not {"train_loss", "target"} & table[0].keys()


def test_one_failed_fold_marks_its_lam(rows):
    cv = showcase.linear()
    converged = cv.converged.copy()
    converged[3, 2] = False
    table = rows(replace(cv, converged=converged))
    assert [i for i, row in enumerate(table) if not row["converged"]] == [2]


def test_descent_has_a_row_per_lam_and_step(rows):
    result = showcase.descent((10.0, 0.0, 1e4))
    assert rows(result) == [
        {"lam": lam, "step": step, "cost": cost}
        for lam, costs in zip((10, 0, 1e4), result.costs.tolist(), strict=True)
        for step, cost in enumerate(costs, 1)
    ]
    assert len(rows(showcase.descent(1.0))) == 30


def test_tuning_has_a_row_per_target_and_group(rows):
    tuning = showcase.tuning(True)
    assert rows(tuning) == [
        {"target": name, "group": group, "features": size, "lam": lam, "converged": converged}
        for name, lams, converged in zip(TARGETS, tuning.lams.T, tuning.converged, strict=True)
        for group, size, lam in zip(["<u>", "b"], [3, 2], lams, strict=True)
    ]
    assert [row["lam"] for row in rows(showcase.tuning(False))] == [*showcase.tuning(False).lams]


def column(table, name):
    return np.array([row[name] for row in table])


@pytest.mark.parametrize("many", [False, True])
def test_a_bootstrap_gives_each_term_the_spread_of_its_draws(rows, many):
    result = showcase.bootstrap(many)
    table = rows(result)
    draws = np.concatenate([result.intercept[:, None], result.coef], axis=1).T.reshape(-1, 40)
    assert [row["term"] for row in table] == TERMS * (3 if many else 1)
    np.testing.assert_array_equal(column(table, "coef"), theta(result.fit).T.ravel())
    np.testing.assert_allclose(column(table, "std_error"), draws.std(axis=1, ddof=1))
    np.testing.assert_allclose(column(table, "low"), np.percentile(draws, 2.5, axis=1))
    np.testing.assert_allclose(column(table, "high"), np.percentile(draws, 97.5, axis=1))


def test_failed_draws_are_left_out_counted_and_warned_of(rows):
    result, kept = showcase.bootstrap(False), np.arange(40) > 0
    coef, intercept = result.coef.copy(), result.intercept.copy()
    coef[0] = intercept[0] = np.nan
    with pytest.warns(jaxreg.ConvergenceWarning, match="1 of 40"):
        table = rows(replace(result, coef=coef, intercept=intercept, converged=kept))
    assert set(column(table, "draws")) == {39}
    np.testing.assert_allclose(column(table, "std_error")[1:], coef[1:].std(axis=0, ddof=1))


@pytest.mark.parametrize("many", [False, True])
def test_standard_errors_stand_beside_their_estimates(rows, many):
    result = showcase.errors(many)
    table, estimate, error = rows(result), theta(result.fit).T.ravel(), theta(result).T.ravel()
    np.testing.assert_array_equal(column(table, "coef"), estimate)
    np.testing.assert_array_equal(column(table, "std_error"), error)
    np.testing.assert_allclose(column(table, "high") - estimate, 1.959964 * error, rtol=1e-6)


def test_a_permutation_test_has_a_row_per_target(rows):
    test = showcase.permutations(True)
    assert rows(test) == [
        {
            "target": name,
            "best_lam": test.best_lam[t],
            "score": test.score[t],
            "null_mean": pytest.approx(test.null_scores[:, t].mean()),
            "p_value": test.p_value[t],
            "converged": True,
        }
        for t, name in enumerate(TARGETS)
    ]
    assert [row["p_value"] for row in rows(showcase.permutations(False))] == [0.25]


def test_editing_a_table_leaves_the_result_alone():
    cv = showcase.linear()
    before, frame = cv.mean_loss.copy(), cv.to_frame()
    frame.loc[:, "mean_loss"] = 0.0
    np.testing.assert_array_equal(cv.mean_loss, before)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="backend must be 'pandas' or 'polars', not 'excel'"):
        showcase.linear().to_frame("excel")


def test_a_missing_backend_says_how_to_get_it(monkeypatch):
    cv = showcase.linear()
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(ImportError, match="pip install polars"):
        cv.to_frame("polars")


def test_standardized_results_rank_and_tabulate_the_effect_per_deviation():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(0, 500, 200), np.eye(200)[:, :9]]
    y = X @ np.r_[0.1, np.full(9, 30)]
    result = jaxreg.cross_validate(X, y, standardize=True)
    table = result.best.to_frame()
    assert_allclose(table["coef_per_sd"], np.r_[np.nan, result.best.coef * X.std(axis=0)])
    assert "coef       x0: 0.1," in repr(result.best)
    assert result.sweep.plot(showcase.blank()).lines[0].get_label() == "x0"
    first = (ax := result.sweep.plot(showcase.blank(), per_sd=True)).lines[0]
    assert first.get_label() == "x0" and ax.get_ylabel().endswith("per standard deviation")
    assert_allclose(first.get_ydata(), result.sweep.coef[:, 0] * X[:, 0].std())
    assert "coef_per_sd" not in jaxreg.fit(X, y).to_frame()
