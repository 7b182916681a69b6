"""A family of the user's: one loss, and nothing else to derive."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import (
    LAMS,
    any_best_lam,
    assert_same_model,
    assert_solves,
    each_shape,
    options,
    pairs_of,
    sample,
    thirds,
)
from scipy import optimize
from sklearn.linear_model import GammaRegressor

import jaxreg
from jaxreg.model.families import BUILT_IN

HUBER = jaxreg.Family(lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2) - 1)
GAMMA = jaxreg.Family(lambda eta, y: y * jnp.exp(-eta) + eta, mean=jnp.exp)


def huber_by_scipy(X, y, lam, sample_weight=1.0, offset=0.0):
    """Iteratively reweighted least squares, then a root of the hand-written gradient."""
    A, ridge = np.c_[np.ones(len(X)), X], lam * np.r_[0, np.ones(X.shape[1])]

    def weights(theta):
        return sample_weight / np.hypot(1, A @ theta + offset - y)

    def gradient(theta):
        return A.T @ (weights(theta) * (A @ theta + offset - y)) + ridge * theta

    theta = np.zeros(len(ridge))
    for _ in range(200):
        weighted = A.T * weights(theta)
        theta = np.linalg.solve(weighted @ A + np.diag(ridge), weighted @ (y - offset))
    theta = optimize.root(gradient, theta, tol=1e-13).x
    assert np.abs(gradient(theta)).max() < 1e-9
    return theta[1:], theta[0]


def with_outliers(shape="tall"):
    X, y = sample("linear", shape)
    y[::11] += 80
    return X, y


@each_shape
def test_pseudo_huber_matches_scipy(shape):
    X, y = with_outliers(shape)
    given = options("linear", X, "sample_weight", "offset")
    for fit in jaxreg.sweep(X, y, LAMS, family=HUBER, **given):
        assert fit.converged
        assert_same_model((fit.coef, fit.intercept), huber_by_scipy(X, y, fit.lam, **given), X)


@any_best_lam
def test_the_held_out_loss_is_the_familys_own():
    X, y = with_outliers()
    result = jaxreg.cross_validate(X, y, LAMS, cv=thirds(X), family=HUBER)
    for k, (train, test) in enumerate(pairs_of(thirds(X))):
        for i, lam in enumerate(LAMS):
            coef, intercept = huber_by_scipy(X[train], y[train], lam)
            expected = np.hypot(1, X[test] @ coef + intercept - y[test]).mean() - 1
            assert_allclose(result.loss[k, i], expected, rtol=1e-6)


def test_pseudo_huber_converges_from_far_out_on_its_flat_slopes():
    X, y = with_outliers()
    y = 1e4 + 30 * y
    given = {"sample_weight": np.ones(60), "offset": np.zeros(60)}
    for fit in jaxreg.sweep(X, y, LAMS / 30, family=HUBER, **given):
        assert fit.converged
        assert_same_model((fit.coef, fit.intercept), huber_by_scipy(X, y, fit.lam), X)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_gamma_matches_scikit_learn_in_any_unit(unit):
    X, y = sample("linear")
    y = unit * np.exp(y)
    for fit in jaxreg.sweep(X, y, LAMS, family=GAMMA):
        peer = GammaRegressor(alpha=fit.lam / 60, solver="newton-cholesky", tol=1e-12).fit(X, y)
        assert fit.converged
        assert_same_model((fit.coef, fit.intercept), (peer.coef_, peer.intercept_), X)
        assert_allclose(fit.predict(X), peer.predict(X), rtol=1e-5)


ROOT = jaxreg.Family(lambda eta, y: (eta - jnp.sqrt(y)) ** 2 / 2)


def test_a_loss_that_returns_nan_is_refused():
    X, y = sample("linear")
    with pytest.raises(ValueError, match="loss is NaN"):
        jaxreg.fit(X, y - y.mean(), family=ROOT)


def test_a_loss_that_returns_nan_for_one_target_spoils_no_other():
    X, Y = sample("linear", targets=3)
    Y = np.abs(Y) * [1, -1, 1]
    with pytest.warns(jaxreg.ConvergenceWarning, match="target 1"):
        fit = jaxreg.fit(X, Y, family=ROOT)
    assert fit.converged.tolist() == [True, False, True]
    assert_allclose(fit.coef[:, ::2], jaxreg.fit(X, np.sqrt(np.abs(Y))).coef[:, ::2], rtol=1e-6)


def test_a_concave_loss_is_not_reported_as_converged():
    X, y = sample("linear")
    with pytest.warns(jaxreg.ConvergenceWarning, match="convex"):
        assert not jaxreg.fit(
            X, y, family=jaxreg.Family(lambda eta, y: -((eta - y) ** 2))
        ).converged


@pytest.mark.parametrize(
    "family, error, message",
    [
        (lambda eta, y: eta, TypeError, r"jaxreg\.Family\(loss\)"),
        (jaxreg.Family(lambda eta, y: np.exp(eta) - y), TypeError, "written in JAX"),
        (jaxreg.Family(lambda eta, y: jnp.sum((eta - y) ** 2)), ValueError, "Do not sum"),
    ],
    ids=["unwrapped", "numpy", "summed"],
)
def test_a_malformed_family_is_explained(family, error, message):
    with pytest.raises(error, match=message):
        jaxreg.fit(*sample("linear"), family=family)


def test_a_loss_must_be_a_function():
    with pytest.raises(TypeError, match="loss must be a function"):
        jaxreg.Family("huber")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logistic_loss_is_right_to_rounding_far_into_both_tails(dtype, x64):
    size = np.geomspace(1e-12, 80, 2000)
    eta = np.r_[-size, 0, size].astype(dtype)
    loss = BUILT_IN["logistic"].function(jnp.asarray(eta), jnp.zeros((), dtype))
    assert loss.dtype == dtype
    assert_allclose(loss, np.logaddexp(0, eta.astype(np.longdouble)), rtol=4 * np.finfo(dtype).eps)


def test_a_new_family_reads_its_variables_afresh():
    X, y = sample("linear")

    def shifted(eta, y):
        return (eta - factor * y) ** 2 / 2

    for factor in (1.0, 7.0):
        fit = jaxreg.fit(X, y, family=jaxreg.Family(shifted))
        assert_solves(fit, X, factor * y)
