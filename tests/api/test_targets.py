"""Many targets share the work on X, and nothing else."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from samples import (
    LAMS,
    any_best_lam,
    assert_same_model,
    each_shape,
    option,
    pairs_of,
    sample,
    thirds,
)
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.utils.class_weight import compute_sample_weight

import jaxreg

pytestmark = any_best_lam
each_family = pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])


def assert_target(fit, t, X, Y, family, **given):
    lam = np.broadcast_to(fit.lam, Y.shape[1])[t]
    expected = reference.solve(X, Y[:, t], lam, family, **given)
    assert fit.converged[t]
    assert_same_model((fit.coef[:, t], fit.intercept[t]), expected, X)


@each_family
@each_shape
def test_each_target_has_its_own_lam_and_offset(family, shape):
    X, Y = sample(family, shape, targets=3)
    offset, weight = option("offset", "softmax", X), option("sample_weight", family, X)
    fit = jaxreg.fit(X, Y, [10, 0.1, 1], family=family, offset=offset, sample_weight=weight)
    assert fit.predict(X, offset=offset).shape == Y.shape and fit.n_iter.shape == (3,)
    for t in range(3):
        assert_target(fit, t, X, Y, family, offset=offset[:, t], sample_weight=weight)


@each_family
@each_shape
def test_each_target_is_validated_as_if_alone(family, shape):
    X, Y = sample(family, shape, targets=3)
    pairs = pairs_of(thirds(X))
    result = jaxreg.cross_validate(X, Y, LAMS, cv=pairs, family=family)
    expected = np.stack([reference.fold_losses(X, y, LAMS, pairs, family) for y in Y.T], axis=-1)
    assert_allclose(result.loss, expected, rtol=1e-5)
    assert_array_equal(result.best_lam, LAMS[expected.mean(axis=0).argmin(axis=0)])
    assert_array_equal(result.best.lam, result.best_lam)
    assert result.sweep.coef.shape == (4, X.shape[1], 3)
    for t in range(3):
        assert_target(result.best, t, X, Y, family)
        assert_target(result.sweep[0], t, X, Y, family)


def unlike_targets():
    """From almost no noise to nothing but noise."""
    X, Y = sample("linear", targets=3)
    return X, np.c_[X.sum(axis=1) + 0.01 * Y[:, 0], Y[:, 1], np.resize([1, -1], 60)]


def test_one_lam_for_all_targets_minimises_their_mean_loss():
    X, Y = unlike_targets()
    each, one = (jaxreg.cross_validate(X, Y, LAMS, cv=3, per_target=flag) for flag in (True, False))
    assert len(set(each.best_lam)) > 1
    assert one.best_lam == one.best.lam == LAMS[each.mean_loss.mean(axis=1).argmin()]
    together = each.loss.mean(axis=2)
    best = together.mean(axis=0).argmin()
    limit = together[:, best].mean() + together[:, best].std(ddof=1) / np.sqrt(3)
    assert one.lam_1se == LAMS[together.mean(axis=0) <= limit].max()
    assert_target(one.best, 2, X, Y, "linear")


@pytest.mark.parametrize("cv", ["folds", "loo"])
def test_out_of_fold_predictions_use_each_targets_own_lam(cv):
    X, Y = unlike_targets()
    labels = thirds(X) if cv == "folds" else np.arange(60)
    result = jaxreg.cross_validate(
        X, Y, LAMS, cv=labels if cv == "folds" else cv, keep_predictions=True
    )
    for t, lam in enumerate(result.best_lam):
        for train, test in pairs_of(labels):
            expected = reference.held_out_predictor(X, Y[:, t], lam, train, test)
            assert_allclose(result.predictions[test, t], expected, atol=1e-8)


def test_a_single_column_of_targets_keeps_its_axis():
    X, y = sample("linear")
    result = jaxreg.cross_validate(X, y[:, None], LAMS, cv=3)
    assert result.loss.shape == (3, 4, 1) and result.best_lam.shape == (1,)
    assert result.best.coef.shape == (5, 1) and result.best.predict(X).shape == (60, 1)


def test_each_logistic_target_is_balanced_by_its_own_classes():
    X, Y = sample("logistic", targets=3)
    Y[:40, 1] = 0
    pairs = pairs_of(thirds(X))
    result = jaxreg.cross_validate(X, Y, LAMS, cv=pairs, family="logistic", class_weight="balanced")
    for t, y in enumerate(Y.T):
        weight = compute_sample_weight("balanced", y)
        assert_target(result.best, t, X, Y, "logistic", sample_weight=weight)
        expected = reference.fold_losses(X, y, LAMS, pairs, "logistic", sample_weight=weight)
        assert_allclose(result.loss[..., t], expected, rtol=1e-5)


@pytest.mark.parametrize("family, value", [("logistic", 0), ("logistic", 1), ("poisson", 0)])
@pytest.mark.parametrize("per_target", [True, False])
def test_a_target_without_a_minimum_is_flagged_and_spoils_no_other(family, value, per_target):
    X, Y = sample(family, targets=3)
    given = {"cv": thirds(X), "family": family}
    sound = jaxreg.cross_validate(X, Y, LAMS, **given)
    Y[:, 1] = value
    with pytest.warns(jaxreg.ConvergenceWarning, match="target 1;"):
        result = jaxreg.cross_validate(X, Y, LAMS, per_target=per_target, **given)
    assert (result.converged == [True, False, True]).all()
    assert_allclose(result.loss[..., ::2], sound.loss[..., ::2], rtol=1e-6)
    assert_allclose(result.best.predict(X)[:, 1], value, atol=1e-12)
    assert_target(result.best, 2, X, Y, family)
    if not per_target:
        assert result.best_lam == LAMS[sound.mean_loss[:, ::2].sum(axis=1).argmin()]


def test_a_separated_lane_spoils_neither_other_lams_nor_other_targets():
    X, Y = sample("logistic", targets=3)
    Y[:, 1] = X[:, 0] > np.median(X[:, 0])
    with pytest.warns(jaxreg.ConvergenceWarning, match="separation"):
        sweep = jaxreg.sweep(X, Y, [0, 0.1, 1, 10], family="logistic")
    assert np.argwhere(~sweep.converged).tolist() == [[0, 1]]
    for i, t in np.argwhere(sweep.converged):
        assert_target(sweep[i], t, X, Y, "logistic")


def test_thousands_of_targets_with_a_constant_and_a_huge_one_match_scikit_learn():
    X, Y = sample("linear", targets=3000)
    Y[:, 7], Y[:, 8], Y[:, 9] = 0.1, 1e12 * Y[:, 8], 1e-12 * Y[:, 9]
    result = jaxreg.cross_validate(X, Y, LAMS, cv="loo")
    assert result.converged.all() and result.best.converged.all()
    assert not result.best.coef[:, 7].any() and result.best.intercept[7] == 0.1
    varied = np.arange(3000) != 7
    peer = RidgeCV(LAMS, alpha_per_target=True).fit(X, Y[:, varied])
    assert_array_equal(result.best_lam[varied], peer.alpha_)
    assert_allclose(result.best.coef[:, varied], peer.coef_.T, rtol=1e-7)
    assert_allclose(result.sweep.coef[1][:, varied], Ridge(1).fit(X, Y[:, varied]).coef_.T, 1e-7)


def test_more_logistic_targets_than_one_batch_holds():
    X, Y = sample("logistic", targets=301)
    sweep = jaxreg.sweep(X, Y, LAMS, family="logistic")
    assert sweep.converged.all()
    for t in (0, 150, 151, 300):
        assert_target(sweep[t % 4], t, X, Y, "logistic")
