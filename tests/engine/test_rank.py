"""Rank-deficient and ill-conditioned data, against the pseudo-inverse and 60-digit arithmetic."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from samples import assert_same_model, each_family, each_shape, sample

import jaxreg


def least_norm(X, y):
    coef = np.linalg.pinv(X - X.mean(axis=0), rcond=1e-11) @ (y - y.mean())
    return coef, y.mean() - X.mean(axis=0) @ coef


def exactly(X, y, lam):
    mpmath = pytest.importorskip("mpmath").mp.clone()
    mpmath.dps = 60
    A = mpmath.matrix(np.c_[np.ones(len(X)), X].tolist())
    L = mpmath.diag([0] + [lam] * X.shape[1])
    theta = np.array(list(mpmath.lu_solve(A.T * A + L, A.T * mpmath.matrix(y.tolist()))), float)
    return theta[1:], theta[0]


DEPENDENT = {
    "a duplicate": lambda X: np.c_[X[:, :4], X[:, 0]],
    "a multiple": lambda X: np.c_[X[:, :4], -1000 * X[:, 0]],
    "a rounded sum": lambda X: np.c_[X[:, :4], X[:, 0] / 3 + X[:, 1] / 7 + 5],
    "a constant": lambda X: np.c_[X[:, :4], np.full(60, 0.1)],
    "every dummy": lambda X: np.c_[X[:, :2], np.eye(3)[np.arange(60) // 7 % 3]],
}


@each_family
@pytest.mark.parametrize("make", DEPENDENT.values(), ids=DEPENDENT)
def test_dependent_columns_at_zero_give_the_least_norm_and_a_warning(family, make):
    X, y = sample(family)
    X = make(X)
    with pytest.warns(UserWarning, match="rank-deficient"):
        fit = jaxreg.fit(X, y, 0, family=family)
    # The solution of least norm is the one that lies in the span of the centred rows.
    span = np.linalg.svd(X - X.mean(axis=0))[2][:4].T
    coef, intercept = reference.solve(X @ span, y, 0, family)
    assert fit.converged
    assert_same_model((fit.coef, fit.intercept), (span @ coef, intercept), X)


def test_wide_data_at_zero_gives_the_least_norm_and_a_warning():
    X, y = sample("linear", "wide")
    with pytest.warns(UserWarning, match="rank-deficient"):
        fit = jaxreg.fit(X, y, 0)
    assert_same_model((fit.coef, fit.intercept), least_norm(X, y), X, 1e-10)


def test_wide_data_with_a_repeated_row_averages_its_targets():
    X, y = sample("linear", "wide")
    X[1] = X[0]
    with pytest.warns(UserWarning, match="rank-deficient"):
        sweep = jaxreg.sweep(X, y, [0, 1e-20, 1e-15, 1e-10])
    assert sweep.converged.all()
    for fit in sweep:
        assert_same_model((fit.coef, fit.intercept), least_norm(X, y), X)


def test_dependent_free_columns_are_reported_at_any_lam():
    X, y = sample("linear")
    X[:, 1] = X[:, 0]
    with pytest.warns(UserWarning, match="rank-deficient"):
        fit = jaxreg.fit(X, y, 3, penalty_factor=[0, 0, 1, 1, 1])
    coef, _ = reference.solve(X[:, 1:], y, 3, penalty_factor=[0, 1, 1, 1])
    assert_allclose(fit.coef, np.r_[coef[0] / 2, coef[0] / 2, coef[1:]], rtol=1e-9)


@each_family
@pytest.mark.parametrize("dtype, tol", [(np.float64, 1e-6), (np.float32, 1e-3)])
def test_duplicate_columns_share_their_coefficient_at_a_tiny_lam(family, dtype, tol):
    X, y = sample(family)
    X = DEPENDENT["a duplicate"](X).astype(dtype)
    fit = jaxreg.fit(X, y, 1e-12, family=family)
    coef, intercept = reference.solve(X[:, :4], y, 0, family)
    coef[0] /= 2
    assert fit.converged
    assert_same_model((fit.coef, fit.intercept), (coef[[0, 1, 2, 3, 0]], intercept), X, tol)


@pytest.mark.parametrize("gap", [1e-3, 1e-5, 1e-7, 1e-9])
def test_nearly_equal_columns_lose_no_digits_to_the_gram_matrix(gap):
    X, y = sample("linear")
    X[:, 4] = X[:, 0] + gap * X[:, 4]
    for fit in jaxreg.sweep(X, y, [0, 1e-16, 1e-10, 1]):
        assert fit.converged
        assert_same_model((fit.coef, fit.intercept), exactly(X, y, fit.lam), X)


def test_raw_powers_of_years_are_fitted_to_tol():
    X, y = np.arange(1960.0, 2020)[:, None] ** np.arange(1, 5), sample("linear")[1]
    for fit in jaxreg.sweep(X, y, [0, 1e-12, 1e-4, 1e4]):
        assert fit.converged
        assert_same_model((fit.coef, fit.intercept), exactly(X, y, fit.lam), X)


@each_shape
def test_columns_twenty_orders_apart_are_fitted_to_tol(shape):
    X, y = sample("linear", shape)
    X *= np.logspace(-10, 10, X.shape[1])
    for fit in jaxreg.sweep(X, y, [1e-12, 1e6]):
        assert fit.converged
        assert_same_model((fit.coef, fit.intercept), exactly(X, y, fit.lam), X)


def test_a_single_row_gives_a_flat_model():
    fit = jaxreg.fit([[1.0, 2.0]], [3.0])
    assert fit.converged and fit.intercept == 3 and not fit.coef.any()
