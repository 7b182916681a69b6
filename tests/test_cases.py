"""Small inputs that other libraries got wrong, with values from an independent solver."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import assert_same_model, each_family, each_shape, sample

import jaxreg

XA, YA = np.arange(4.0)[:, None], np.array([1.0, 3, 2, 6])
XB, YB = np.arange(8.0)[:, None], np.array([0, 0, 1, 0, 1, 0, 1, 1])
WEIGHTS = np.array([1, 2, 1, 4])


def theta(fit):
    assert fit.converged
    return np.r_[fit.intercept, fit.coef]


def test_the_linear_example():
    assert_allclose(theta(jaxreg.fit(XA, YA, 2)), [1.5, 1], rtol=1e-12)


def test_the_logistic_example():
    assert_allclose(theta(jaxreg.fit(XB, YB, 1, family="logistic")), [-1.7739655, 0.50684729], 1e-6)


def test_weights_reach_the_fit():
    assert_allclose(theta(jaxreg.fit(XA, YA, 2, sample_weight=WEIGHTS)), [35 / 24, 4 / 3], 1e-12)


def test_weights_reach_the_held_out_loss():
    every = np.arange(4)
    result = jaxreg.cross_validate(XA, YA, [2], cv=[(every, every)], sample_weight=WEIGHTS)
    squares = (35 / 24 + 4 / 3 * XA[:, 0] - YA) ** 2
    assert_allclose(result.mean_loss, np.average(squares, weights=WEIGHTS), rtol=1e-12)


def test_the_intercept_is_not_penalised():
    fit = jaxreg.fit(XB, [1, 0, 1, 1, 1, 0, 1, 1], 1e8, family="logistic")
    assert_allclose(fit.intercept, np.log(3), rtol=1e-6)


def test_a_large_mean_does_not_stop_the_solver_early():
    assert_allclose(theta(jaxreg.fit(XB + 10_000, YB, 1, family="logistic"))[1], 0.50684729, 1e-6)


def test_integers_are_not_truncated():
    result = jaxreg.cross_validate(XA.astype(np.int64), YA.astype(np.int64), [2], cv="loo")
    assert_allclose(result.mean_loss, 833 / 180, rtol=1e-12)


def test_leave_one_out_does_not_cancel_at_tiny_lam():
    assert_allclose(jaxreg.cross_validate(XA, YA, [1e-15], cv="loo").mean_loss, 1765 / 441, 1e-12)


@pytest.mark.parametrize("standardize, expected", [(False, [1.5, 1]), (True, [1.6, 14 / 15])])
def test_a_constant_column_gets_zero_and_changes_nothing(standardize, expected):
    fit = jaxreg.fit(np.c_[XA, np.full(4, 7)], YA, 2, standardize=standardize)
    assert_allclose(theta(fit), [*expected, 0], rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_duplicate_columns_share_the_slope(dtype):
    fit = jaxreg.fit(np.c_[XA, XA].astype(dtype), YA, 1e-9)
    assert_allclose(theta(fit)[1:], 0.7, rtol=1e-6)


def test_the_default_grid_finds_an_optimum_far_from_one():
    result = jaxreg.cross_validate(1000 * np.arange(6)[:, None], [1, 3, 2, 2, 5, 3], cv="loo")
    assert 6e6 < result.best_lam < 1.6e7
    assert_allclose(result.mean_loss.min(), 1.936, atol=1e-3)


def test_scaling_is_applied_and_undone():
    assert_allclose(jaxreg.fit(XA, YA, 2, standardize=True).coef, 14 / 15, rtol=1e-12)


def test_penalty_factors():
    fit = jaxreg.fit(np.c_[XA, XA**2], YA, 2, penalty_factor=[0, 1])
    assert_allclose(theta(fit), [37 / 30, 2 / 5, 1 / 3], rtol=1e-12)


def test_offsets():
    fit = jaxreg.fit(XA, YA, 2, family="poisson", offset=np.log([1, 2, 1, 2]))
    assert_allclose(theta(fit), [0.11961058, 0.30964856], rtol=1e-6)


def test_the_gradient_is_right_at_zero():
    gradient = jax.jit(jax.grad(partial(jaxreg.cost, family="logistic")))
    assert_allclose(gradient(np.zeros(2), XB, YB, 1.0), [0, -0.625], atol=1e-7)


def test_separable_classes_converge_at_a_tiny_lam():
    assert_allclose(theta(jaxreg.fit(XA, [0, 0, 1, 1], 1e-6, family="logistic"))[1], 21.4953087)


def test_separable_classes_without_a_penalty_are_named():
    with pytest.warns(jaxreg.ConvergenceWarning, match="separation"):
        assert not jaxreg.fit(XA, [0, 0, 1, 1], 0, family="logistic").converged


def test_repeated_eigenvalues():
    fit = jaxreg.fit([[1, 0], [-1, 0], [0, 1], [0, -1]], [2, 0, 1, -1], 1)
    assert_allclose(fit.coef, 2 / 3, rtol=1e-12)


@pytest.mark.parametrize("cv", [3, np.arange(60) % 3, "loo"], ids=["count", "labels", "loo"])
def test_a_class_that_a_fold_would_lack_is_named(cv):
    X, y = sample("softmax")
    labels = np.array(["ant", "bee", "cat", "yak"])[np.r_[3, y[1:]]]
    with pytest.warns(UserWarning, match="'yak'"):
        jaxreg.cross_validate(X, labels, family="softmax", cv=cv)


@each_family
@each_shape
def test_a_sweep_of_unsorted_and_repeated_lams_equals_single_fits(family, shape):
    X, y = sample(family, shape)
    lams = [10, 0.03, 300, 10, 1, 0.03]
    sweep = jaxreg.sweep(X, y, lams, family=family)
    assert sweep.lams.tolist() == lams
    for i, lam in enumerate(lams):
        fit = jaxreg.fit(X, y, lam, family=family)
        assert sweep[i].lam == lam
        for found in (sweep[i].coef, sweep[i].intercept), (sweep.coef[i], sweep.intercept[i]):
            assert_same_model(found, (fit.coef, fit.intercept), X, 2e-6)
