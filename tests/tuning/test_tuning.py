"""`tune_penalties`, from the outside."""

import numpy as np
import pandas as pd
import pytest
import reference
from banded import held_out_loss, label_pairs, make_bands
from scipy import sparse
from scipy.optimize import minimize

import jaxreg
from jaxreg.tuning import search

M, N = 120, 11
FOLDS = np.arange(M) % 3
PAIRS = label_pairs(FOLDS)


def assert_reports_the_truth(tuned, X, y, pairs=PAIRS, family="linear", target=(), **options):
    """The loss and the fit are those at `lams`, and no nearby λ is much better."""
    at = np.s_[..., *target]
    lams, bands = tuned.lams[at], tuned.membership

    def loss(lams):
        return held_out_loss(X, y[at], lams[bands], pairs, family, **options)

    found = np.asarray(tuned.mean_loss)[at]
    np.testing.assert_allclose(found, loss(lams), rtol=1e-6)
    for step in np.exp(0.3 * np.r_[np.eye(len(lams)), -np.eye(len(lams))]):
        assert loss(lams * step) > found * (1 - 3e-5)
    factor = options.pop("penalty_factor", 1) * lams[bands]
    coef, intercept = reference.solve(X, y[at], 1, family, penalty_factor=factor, **options)
    assert reference.relative_error(tuned.best.coef[at], coef, X.std(axis=0)) < 1e-6
    np.testing.assert_allclose(np.asarray(tuned.best.intercept)[at], intercept, atol=1e-5)


@pytest.mark.parametrize("family", ["linear", "softmax"])
def test_it_goes_from_the_best_single_lambda_to_a_minimum(family):
    X, y, bands = make_bands(family, M, N)
    tuned = jaxreg.tune_penalties(X, y, bands, cv=FOLDS, family=family)
    assert tuned.converged and tuned.lams.shape == (3,)
    assert_reports_the_truth(tuned, X, y, family=family)
    single = jaxreg.cross_validate(X, y, cv=FOLDS, family=family, refit=False)
    assert tuned.single_lam == single.best_lam
    exact = jaxreg.cross_validate(X, y, [single.best_lam], cv=FOLDS, family=family, refit=False)
    assert tuned.mean_loss < tuned.single_loss == pytest.approx(exact.mean_loss[0])
    assert tuned.lams[2] > 10 * tuned.lams[0]


def test_each_of_many_targets_gets_its_own_lambdas_under_every_option():
    X, Y, bands = make_bands("linear", M, N, targets=9)
    rng = np.random.default_rng(0)
    X, Y[:, 1], Y[:, 2], Y[:, 3] = (
        X * np.geomspace(1e-4, 1e4, N),
        7,
        rng.standard_normal(M),
        1e9 * Y[:, 0],
    )
    options = {
        "sample_weight": rng.integers(0, 3, M),
        "penalty_factor": np.arange(N) / 5,
        "standardize": True,
    }
    tuned = jaxreg.tune_penalties(X, Y, bands, cv=FOLDS, **options)
    assert tuned.lams.shape == (3, 9) and tuned.best.predict(X).shape == (M, 9)
    assert tuned.converged.all() and (tuned.mean_loss <= tuned.single_loss).all()
    for t in (0, 2, 8):
        assert_reports_the_truth(tuned, X, Y, target=(t,), **options)
    assert tuned.mean_loss[1] == 0 and tuned.best.intercept[1] == 7
    assert tuned.mean_loss[3] == pytest.approx(1e18 * tuned.mean_loss[0], rel=1e-4)


def test_wide_data_ends_at_a_minimum():
    X, y, bands = make_bands("linear", 31, 48)
    labels = np.arange(31) % 3
    tuned = jaxreg.tune_penalties(X, y, bands, cv=labels)
    assert_reports_the_truth(tuned, X, y, label_pairs(labels))


def test_a_useless_group_is_shut_off_without_overflow_in_float32():
    X, y, bands = make_bands("linear", M, N)
    # These columns follow y in one fold and oppose it in the next, so any use of them does harm.
    X[:, bands == 2] = 1e18 * (X[:, bands == 2] + ((FOLDS - 1) * (y - y.mean()))[:, None])
    X = X.astype(np.float32)
    tuned = jaxreg.tune_penalties(X, y, bands, cv=FOLDS)
    assert tuned.best.coef.dtype == np.float32 and 1e40 < tuned.lams[2] < np.inf
    without = jaxreg.tune_penalties(X * (bands < 2), y, bands, cv=FOLDS)
    assert tuned.mean_loss <= without.mean_loss * (1 + 1e-4)


@pytest.mark.parametrize("scales", [[1e-4, 1, 1e4], [1e9, 1, 1e-9], [1e-20, 1e20, 1]])
def test_groups_in_other_units_reach_the_same_loss(scales):
    X, y, bands = make_bands("linear", M, N)
    plain, scaled = (
        jaxreg.tune_penalties(X * np.take(unit, bands), y, bands, cv=FOLDS)
        for unit in ([1, 1, 1], scales)
    )
    assert scaled.mean_loss == pytest.approx(plain.mean_loss, rel=1e-4)


def test_leave_one_out_reaches_what_a_derivative_free_search_finds():
    X, y, bands = make_bands("linear", M, N)
    A = np.c_[np.ones(M), X]

    def loss(logs):
        hat = A @ np.linalg.solve(A.T @ A + np.diag(np.r_[0, np.exp(logs)[bands]]), A.T)
        return np.mean(((y - hat @ y) / (1 - np.diagonal(hat))) ** 2)

    tuned = jaxreg.tune_penalties(X, y, bands, cv="loo")
    assert tuned.mean_loss == pytest.approx(loss(np.log(tuned.lams)), rel=1e-9)
    assert tuned.mean_loss < minimize(loss, np.ones(3), method="Nelder-Mead").fun * (1 + 3e-5)


def test_a_target_without_a_minimum_is_named_and_spoils_no_other():
    X, y, bands = make_bands("logistic", M, N)
    Y = pd.DataFrame({"never": 0 * y, "real": y})
    with pytest.warns(jaxreg.ConvergenceWarning, match="for target 'never':"):
        tuned = jaxreg.tune_penalties(X, Y, bands, cv=FOLDS, family="logistic", class_weight={1: 3})
    assert tuned.converged.tolist() == tuned.best.converged.tolist() == [False, True]
    assert_reports_the_truth(
        tuned, X, Y.to_numpy(), family="logistic", target=(1,), sample_weight=1.0 + 2 * y
    )


def test_a_search_that_is_cut_short_warns_and_is_still_no_worse(monkeypatch):
    monkeypatch.setattr(search, "MOST_STEPS", 3)
    X, y, bands = make_bands("linear", M, N)
    with pytest.warns(jaxreg.ConvergenceWarning, match="had not come to rest"):
        tuned = jaxreg.tune_penalties(X, y, bands, cv=FOLDS)
    assert not tuned.converged and tuned.n_iter == 3 and tuned.mean_loss <= tuned.single_loss


def test_many_groups_for_the_rows_give_a_warning():
    X, y, _ = make_bands("linear", M, N)
    with pytest.warns(UserWarning, match="11 groups .* only 80 held-out rows.* optimistic"):
        jaxreg.tune_penalties(X, y, np.arange(N), cv=FOLDS - 1)


def test_every_way_to_name_the_groups_gives_the_same_result():
    X, y, bands = make_bands("linear", M, N)
    frame = pd.DataFrame(X, columns=[f"x{j}" for j in range(N)])
    labels = np.array(["c", "a", "b"])[bands]
    wanted = jaxreg.tune_penalties(X, y, bands, cv=FOLDS).lams[[1, 2, 0]]
    for given in (
        labels,
        pd.Series(labels, frame.columns)[::-1],
        dict(zip(frame.columns, labels, strict=True)),
        {"c": slice(0, None, 3), "a": frame.columns[1::3], "b": range(2, N, 3)},
    ):
        tuned = jaxreg.tune_penalties(frame, y, given, cv=FOLDS)
        assert tuned.feature_groups.tolist() == ["a", "b", "c"]
        np.testing.assert_allclose(tuned.lams, wanted, rtol=1e-6)
    assert tuned.best.feature_names == list(frame.columns)


def test_sparse_data_gives_what_dense_data_does():
    X, y, bands = make_bands("linear", M, N)
    X *= X > 0.5
    assert_reports_the_truth(jaxreg.tune_penalties(sparse.csr_array(X), y, bands, cv=FOLDS), X, y)


def test_a_budget_too_small_for_a_gram_matrix_gives_the_same_loss():
    X, y, bands = make_bands("linear", 400, 150)
    small, ample = (jaxreg.tune_penalties(X, y, bands, cv=2, memory=size) for size in (2e6, None))
    assert small.converged and small.mean_loss == pytest.approx(ample.mean_loss, rel=1e-4)


def test_free_constant_and_collinear_groups_keep_the_single_lambda():
    X, y, bands = make_bands("linear", M, N)
    X[:, :2], X[:, 2], bands = X[:, :1], 5, np.r_[3, 3, 4, bands[3:]]
    with pytest.warns(UserWarning, match="rank-deficient"):
        tuned = jaxreg.tune_penalties(X, y, bands, cv=FOLDS, penalty_factor={0: 0, 1: 0})
    assert tuned.converged and tuned.mean_loss < tuned.single_loss
    np.testing.assert_allclose(tuned.lams[3:], tuned.single_lam)
    assert tuned.best.coef[0] == pytest.approx(tuned.best.coef[1]) and tuned.best.coef[2] == 0


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([0, 1], ValueError, r"shape \(2,\), but X has 3 features"),
        (2, TypeError, "one label per feature"),
        (["a", None, "b"], ValueError, "column 1 in no group"),
        ([0, 1, np.nan], ValueError, "column 2 in no group"),
        ({"a": [0, 1, 2], "b": []}, ValueError, "group 'b' is empty"),
        ([[0, 1, 2], []], ValueError, "group 1 is empty"),
        ({"a": [0], "b": [1]}, ValueError, "column 2 in no group"),
        ({"a": [0, 1], "b": [1, 2]}, ValueError, "column 1, which is already in group 'a'"),
        ({"a": [0, 1], "b": [3]}, ValueError, "group 'b' lists 3"),
        ({"a": [True, False, True]}, ValueError, "group 'a' lists True"),
    ],
)
def test_bad_groups_are_refused(given, error, message):
    with pytest.raises(error, match=message):
        jaxreg.tune_penalties(np.eye(8, 3), np.arange(8), given)


def test_a_list_of_feature_spaces_gets_the_remedy():
    with pytest.raises(TypeError, match="np.hstack"):
        jaxreg.tune_penalties([np.eye(8, 3), np.eye(8, 2)], np.arange(8))
