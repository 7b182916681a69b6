"""Weights and penalty factors for each target, gaps in y, and `init`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxreg

LAMS = [0.3, 3.0, 30.0]
pytestmark = pytest.mark.filterwarnings("ignore:The best λ")


def gappy(seed, family, m=48, n=4, targets=4):
    """The first and third targets share their gaps. The last has none in fold 0."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(m, n)) * rng.uniform(0.5, 3, n) + rng.normal(size=n)
    eta = (X - X.mean(0)) @ rng.normal(size=(n, targets)) / (2 * n**0.5)
    y = {
        "linear": eta + rng.normal(size=eta.shape),
        "logistic": eta + rng.logistic(size=eta.shape) > 0,
        "poisson": rng.poisson(np.exp(eta)),
    }[family].astype(float)
    folds = np.arange(m) % 4
    weight = (rng.random(y.shape) > 0.2) * rng.integers(1, 3, y.shape)
    weight[:, 2], weight[folds == 0, -1] = weight[:, 0], 0
    return X, np.where(weight > 0, y, np.nan), weight, folds


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
@pytest.mark.parametrize("n, standardize", [(4, False), (4, True), (70, False), (70, True)])
def test_a_gap_is_that_targets_row_dropped(family, n, standardize):
    X, y, weight, folds = gappy(n + standardize, family, n=n)
    options = {"family": family, "standardize": standardize, "keep_predictions": True}
    options["metric"] = "r2"
    all_ = jaxreg.cross_validate(X, y, LAMS, cv=folds, sample_weight=weight, **options)
    scores = all_.best.score(X, y, sample_weight=weight)
    assert all_.converged.all()
    for t, kept in enumerate(weight.T > 0):
        own = {"sample_weight": weight[kept, t]}
        one = jaxreg.cross_validate(X[kept], y[kept, t], LAMS, cv=folds[kept], **own, **options)
        for name in ("mean_loss", "std_error", "mean_score"):
            assert getattr(all_, name)[:, t] == pytest.approx(
                getattr(one, name), rel=1e-4, abs=1e-6
            )
        assert (all_.best_lam[t], all_.lam_1se[t]) == (one.best_lam, one.lam_1se)
        assert all_.sweep.coef[..., t] == pytest.approx(one.sweep.coef, abs=1e-5)
        assert all_.sweep.train_loss[:, t] == pytest.approx(one.sweep.train_loss, rel=1e-4)
        assert all_.predictions[kept, t] == pytest.approx(one.predictions, rel=1e-4, abs=1e-5)
        assert scores[t] == pytest.approx(one.best.score(X[kept], y[kept, t], **own), abs=1e-5)
    assert np.isnan(all_.loss[0, :, -1]).all()


@pytest.mark.parametrize(
    "family, options",
    [
        ("linear", {}),
        ("linear", {"cv": "loo"}),
        ("linear", {"kernel": "rbf"}),
        ("linear", {"penalty_matrix": jaxreg.difference_penalty(4, 1)}),
        ("linear", {"memory": 3e5}),
        ("logistic", {"cv": "alo"}),
        ("logistic", {"class_weight": "balanced"}),
        ("poisson", {}),
    ],
)
def test_a_search_with_gaps_finds_each_targets_own_loss(family, options):
    X, y, weight, folds = gappy(1, family)
    options = {"family": family, "cv": folds} | options
    all_ = jaxreg.cross_validate(X, y, sample_weight=weight, **options)
    for t, kept in enumerate(weight.T > 0):
        own = options | {"sample_weight": weight[kept, t]}
        own |= {"cv": folds[kept]} if options["cv"] is folds else {}
        one = jaxreg.cross_validate(X[kept], y[kept, t], **own)
        assert all_.mean_loss[:, t].min() == pytest.approx(one.mean_loss.min(), rel=1e-3)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_errors_and_freedom_with_gaps(family):
    X, y, weight, _ = gappy(2, family)
    fit = jaxreg.fit(X, y, 2.0, family=family, sample_weight=weight)
    errors = jaxreg.standard_errors(fit, X, y, sample_weight=weight)
    freedom = jaxreg.degrees_of_freedom(fit, X, y, sample_weight=weight)
    for t, kept in enumerate(weight.T > 0):
        data, own = (X[kept], y[kept, t]), {"sample_weight": weight[kept, t]}
        one = jaxreg.standard_errors(jaxreg.fit(*data, 2.0, family=family, **own), *data, **own)
        assert errors.coef[:, t] == pytest.approx(one.coef, rel=1e-5)
        assert freedom[t] == pytest.approx(one.degrees_of_freedom, rel=1e-5)


def test_draws_permutations_and_df_take_gaps():
    X, y, weight, folds = gappy(3, "linear")
    draws = jaxreg.bootstrap(X, y, 1.0, draws=3, sample_weight=weight)
    again = jaxreg.fit(X, y, 1.0, sample_weight=weight * draws.counts(2)[:, None])
    assert draws.coef[2] == pytest.approx(again.coef)
    test = jaxreg.permutation_test(X, y, LAMS, permutations=3, cv=folds, sample_weight=weight)
    observed = jaxreg.cross_validate(X, y, LAMS, cv=folds, sample_weight=weight)
    assert test.score == pytest.approx(-observed.mean_loss.min(axis=0))
    assert np.isfinite(test.null_scores).all()
    fit = jaxreg.fit(X, y, df=3, sample_weight=weight)
    assert jaxreg.degrees_of_freedom(fit, X, y, sample_weight=weight) == pytest.approx(3)


def test_targets_with_the_same_gaps_share_a_factorisation(monkeypatch):
    from jaxreg.engine import spectra

    made, original = [], spectra.GramSpectrum
    monkeypatch.setattr(spectra, "GramSpectrum", lambda *a: made.append(1) or original(*a))
    X, y, weight, _ = gappy(4, "linear")
    jaxreg.fit(X, np.tile(y, 10), sample_weight=np.tile(weight, 10))
    assert len(made) == 3


@pytest.mark.parametrize(
    "wrap",
    [
        np.ma.masked_invalid,
        pd.DataFrame,
        lambda y: pl.DataFrame(y).fill_nan(None),
        np.ndarray.tolist,
    ],
)
def test_a_gap_may_be_masked_or_null(wrap):
    X, y, weight, _ = gappy(5, "linear")
    expected = jaxreg.fit(X, y, sample_weight=weight).coef
    assert jaxreg.fit(X, wrap(y), sample_weight=weight).coef == pytest.approx(expected)


@pytest.mark.parametrize("wrap", [list, pd.Series, pl.Series, lambda y: np.array(y, object)])
def test_a_missing_label_without_weight_is_a_dropped_row(wrap):
    X, y, weight, _ = gappy(6, "logistic")
    labels, kept = [None if v != v else "ab"[int(v)] for v in y[:, 0]], weight[:, 0] > 0
    fit = jaxreg.fit(X, wrap(labels), family="logistic", sample_weight=kept)
    assert fit.classes.tolist() == ["a", "b"]
    assert fit.coef == pytest.approx(jaxreg.fit(X[kept], y[kept, 0], family="logistic").coef, 1e-5)


def test_what_is_wrong_with_gaps_is_named():
    X, y, weight, folds = gappy(7, "logistic")
    with pytest.raises(ValueError, match=r"missing value.*sample_weight=~np.isnan"):
        jaxreg.fit(X, y)
    with pytest.raises(ValueError, match="missing value"):
        jaxreg.fit(X, y, sample_weight=weight[:, ::-1])
    with pytest.raises(ValueError, match="has 3 columns, but y has 4"):
        jaxreg.fit(X, np.nan_to_num(y), sample_weight=weight[:, :3])
    with pytest.raises(ValueError, match="zero for every row of target 1"):
        jaxreg.fit(X, y, sample_weight=weight * [1, 0, 1, 1])
    with pytest.raises(ValueError, match="no fold in which target 3"):
        jaxreg.cross_validate(X, y, cv=folds == 0, sample_weight=weight)
    with pytest.raises(ValueError, match="whole rows"):
        jaxreg.cross_validate(X, y, family="logistic", sample_weight=weight, metric="f1_micro")


@pytest.mark.parametrize("family, n", [("linear", 4), ("linear", 70), ("logistic", 4)])
def test_each_target_has_its_own_factors(family, n):
    X, y, _, folds = gappy(8, family, n=n)
    y, factor = np.nan_to_num(y), np.random.default_rng(0).uniform(0.1, 9, (n, 4))
    factor[:, 2], factor[0, 1] = factor[:, 0], 0
    all_ = jaxreg.cross_validate(X, y, cv=folds, family=family, penalty_factor=factor)
    for t in range(4):
        own = {"family": family, "penalty_factor": factor[:, t]}
        one = jaxreg.cross_validate(X, y[:, t], cv=folds, **own)
        assert all_.mean_loss[:, t].min() == pytest.approx(one.mean_loss.min(), rel=1e-3)
        fit = jaxreg.fit(X, y[:, t], all_.best_lam[t], **own)
        assert all_.best.coef[:, t] == pytest.approx(fit.coef, rel=1e-4, abs=1e-7)


def test_tuned_targets_are_refitted_in_one_call():
    X, y, _, _ = gappy(9, "linear", m=120)
    y = np.nan_to_num(y)
    tuned = jaxreg.tune_penalties(X, y, [0, 0, 1, 1])
    again = jaxreg.fit(X, y, penalty_factor=tuned.lams[tuned.membership])
    assert again.coef == pytest.approx(tuned.best.coef, abs=1e-6)
    with pytest.raises(ValueError, match="factors for 3 targets, but y has 4"):
        jaxreg.fit(X, y, penalty_factor=np.ones((4, 3)))


@pytest.mark.parametrize("family", ["logistic", "poisson", "linear"])
def test_init_changes_the_time_and_not_the_answer(family):
    X, y, _, _ = gappy(10, family, m=400, n=30)
    y = np.nan_to_num(y)
    cold = jaxreg.fit(X, y, 2.0, family=family)
    warm = jaxreg.fit(X, y, 2.0, family=family, init=cold)
    assert family == "linear" or np.all(warm.n_iter < cold.n_iter)
    wild = jaxreg.fit(X, y, 2.0, family=family)
    wild.coef = wild.coef * 1e6
    for fit in (warm, jaxreg.fit(X, y, 2.0, family=family, init=wild)):
        assert fit.converged.all() and fit.coef == pytest.approx(cold.coef, abs=1e-6)
    with pytest.raises(ValueError, match="init has 30 features"):
        jaxreg.fit(X[:, 1:], y, family=family, init=cold)
    with pytest.raises(TypeError, match="init must be a jaxreg.Fit"):
        jaxreg.fit(X, y, family=family, init=cold.coef)
