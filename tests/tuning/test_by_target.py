"""Tuning's predictions and terms, and targets with weights and factors of their own."""

import numpy as np
import pytest
import reference
from banded import label_pairs, make_bands

import jaxreg

M, N = 120, 9
FOLDS = np.arange(M) % 4


@pytest.mark.parametrize(
    ("family", "cv"),
    [("linear", FOLDS), ("poisson", FOLDS), ("linear", "loo"), ("logistic", "reml")],
    ids=["linear", "poisson", "loo", "reml"],
)
def test_a_gap_is_that_targets_row_dropped(family, cv):
    X, Y, bands = make_bands(family, M, N, targets=4)
    rng = np.random.default_rng(0)
    weight, factor = rng.integers(0, 3, Y.shape), rng.uniform(0.5, 2, (N, 4))
    weight[FOLDS == 2, 1] = 0  # This target has no rows in one fold.
    weight[:, 3], factor[:, 3], factor[0, 2] = weight[:, 0], factor[:, 0], 0
    options = {"family": family, "keep_predictions": True}
    gappy = np.where(weight, Y, np.nan)
    tuned = jaxreg.tune_penalties(
        X, gappy, bands, cv=cv, sample_weight=weight, penalty_factor=factor, **options
    )
    assert tuned.converged.all()
    for t, rows in enumerate(weight.T > 0):
        own = {"sample_weight": weight[rows, t], "penalty_factor": factor[:, t], **options}
        folds = cv if isinstance(cv, str) else cv[rows]
        alone = jaxreg.tune_penalties(X[rows], Y[rows, t], bands, cv=folds, **own)
        assert tuned.mean_loss[t] == pytest.approx(alone.mean_loss, rel=1e-4)
        assert tuned.best.coef[:, t] == pytest.approx(alone.best.coef, abs=5e-3)
        assert tuned.predictions[rows, t] == pytest.approx(alone.predictions, rel=0.02, abs=0.02)
        ridge = factor[:, t] * tuned.lams[bands, t]
        coef, _ = reference.solve(X, Y[:, t], 1, family, weight[:, t], penalty_factor=ridge)
        assert reference.relative_error(tuned.best.coef[:, t], coef, X.std(axis=0)) < 1e-6
    counts = jaxreg.degrees_of_freedom(tuned, X, gappy, sample_weight=weight)
    assert 1 + sum(tuned.df_of.values()) == pytest.approx(counts, abs=1e-4)


@pytest.mark.parametrize("family", ["linear", "softmax"])
def test_predictions_are_those_of_each_folds_fit(family):
    X, y, bands = make_bands(family, M, N)
    assert jaxreg.tune_penalties(X, y, cv=FOLDS, family=family).predictions is None
    tuned = jaxreg.tune_penalties(X, y, bands, cv=FOLDS - 1, family=family, keep_predictions=True)
    assert np.isnan(tuned.predictions[FOLDS == 0]).all()
    for train, test in label_pairs(FOLDS)[1:]:
        ridge = tuned.lams[bands]
        coef, intercept = reference.solve(X[train], y[train], 1, family, penalty_factor=ridge)
        mean = X[test] @ coef + intercept
        if family == "softmax":
            mean = np.exp(mean) / np.exp(mean).sum(axis=1, keepdims=True)
        assert tuned.predictions[test] == pytest.approx(mean, abs=1e-5)


def test_folds_give_the_terms_too():
    X, y, bands = make_bands("linear", M, N)
    tuned, centred = jaxreg.tune_penalties(X, y, bands, cv=FOLDS), X - X.mean(axis=0)
    gram = centred.T @ centred
    each = np.diagonal(np.linalg.solve(gram + np.diag(tuned.lams[bands]), gram))
    table = tuned.summary()
    assert table.df.to_numpy() == pytest.approx(np.bincount(bands, each), abs=1e-9)
    assert table.spread[0] == pytest.approx(tuned.contributions(X)[0].std())
    noise = np.sum((y - tuned.best.predict(X)) ** 2) / (M - 1 - each.sum())
    assert tuned.std_of[1] == pytest.approx((noise / tuned.lams[1]) ** 0.5)
