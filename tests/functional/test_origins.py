"""In float32, a large origin costs no slope its digits, or else the result is NaN."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import jaxreg

FAR = np.array([3e9, 0, -7e10])
each_family = pytest.mark.parametrize("family", ["linear", "logistic", "poisson", "softmax"])
each_solver = pytest.mark.parametrize("function", [jaxreg.solve, jaxreg.normal_equation])
X, y = reference.make_data("linear", 50, 3)


def far_problem(family):
    """The data far from zero, and θ for it in float64, from a fit near zero."""
    X, y = reference.make_data(family, 50, 3)
    offset = np.random.default_rng(0).normal(0, 0.3, (50, 3) if family == "softmax" else 50)
    coef, intercept = reference.solve(X, y, 2, family, offset=offset)
    level = 1e9 * np.array([1, -3, 2]) if family == "softmax" else 1e9
    rise = 5e9 * (family == "linear")
    theta = np.concatenate([[intercept - FAR @ coef - level + rise], coef])
    losses = reference.loss(family, (intercept + X @ coef + offset).reshape(50, -1), y)
    given = {"X": X + FAR, "y": y + rise, "offset": offset + level, "family": family}
    return given, theta, (losses.sum() + (coef**2).sum()) / 50


@each_family
def test_solve_and_cost_keep_their_digits_beside_origins_in_every_argument(family):
    given, theta, cost = far_problem(family)
    found = jaxreg.solve(lam=2, **given)
    assert found.dtype == np.float32
    assert_allclose(found, theta, rtol=1e-3)
    assert_allclose(jaxreg.cost(theta, lam=2, **given), cost, rtol=1e-4)


@each_family
def test_a_cost_is_nan_once_a_trace_has_rounded_the_intercept(family):
    given, theta, _ = far_problem(family)
    value, grad = jax.value_and_grad(partial(jaxreg.cost, lam=2, **given))(theta)
    assert np.isnan(value) and np.isnan(grad).all()


@each_solver
@pytest.mark.parametrize("options", [{}, {"penalty_matrix": np.eye(3) + 0.5}])
def test_data_that_a_trace_closes_over_has_its_slopes_and_their_derivatives(function, options):
    Y, centred = np.c_[y, -y], X - X.mean(axis=0)
    penalty = options.get("penalty_matrix", np.eye(3))
    inverse = np.linalg.inv(centred.T @ centred + 2 * penalty)
    coef = inverse @ centred.T @ Y
    change = -inverse @ penalty @ coef

    def theta(lam):
        return function(X + FAR, Y + [1e9, 0], lam, **options)

    found, slope = jax.jit(lambda lam: jax.jvp(theta, (lam,), (1.0,)))(2.0)
    means = X.mean(axis=0) + FAR
    assert_allclose(found, np.r_[[Y.mean(axis=0) + [1e9, 0] - means @ coef], coef], rtol=1e-4)
    assert_allclose(slope, np.r_[[-means @ change], change], rtol=1e-4)


@each_solver
def test_whole_numbers_beyond_int32_keep_their_slope(function):
    ticks = np.arange(50)[:, None]
    assert_allclose(function(ticks + 10**12, 3 * ticks[:, 0] - 10**11, 0)[1], 3, rtol=1e-5)


@each_solver
@pytest.mark.parametrize("far", [1e6, 1e9])
def test_data_that_jax_has_rounded_gives_nan(function, far):
    assert np.isnan(jax.jit(function)(X + [far, 0, 0], y, 2.0)).all()
    assert np.isnan(function(jnp.asarray(X + far), y, 2.0)).all()
    theta = jax.jit(function)(X, np.c_[y + far, y], 2.0)
    assert np.isnan(theta[:, 0]).all()
    assert_allclose(theta[1:, 1], reference.solve(X, y, 2)[0], rtol=1e-4)


@each_family
def test_an_offset_that_jax_has_rounded_gives_nan(family):
    given, *_ = far_problem(family)
    assert np.isnan(jaxreg.solve(lam=2, **given | {"offset": jnp.asarray(given["offset"])})).all()


def test_a_y_that_cannot_be_moved_gives_nan():
    family = jaxreg.Family(lambda eta, y: (eta - y) ** 2 / 2)
    assert np.isnan(jaxreg.solve(X, y + 1e9, 2, family=family)).all()


@each_solver
def test_traced_constants_and_columns_that_the_penalty_silences_are_fitted(function):
    columns = np.c_[X, np.full(50, 7.0), 1 + 1e-7 * X[:, 0], 2000 + 6 * X[:, 1] ** 2]
    theta = jax.jit(function)(columns, np.c_[y, np.full(50, 5.0)], 2.0)
    assert_allclose(theta[1:, 0], reference.solve(columns, y, 2)[0], atol=1e-4)
    assert_allclose(theta[:, 1], [5, 0, 0, 0, 0, 0, 0], atol=1e-4)


def test_descent_reaches_the_slopes_of_a_y_far_from_zero():
    centred = X - X.mean(axis=0)
    found = jaxreg.gradient_descent(centred, y + 1e9, 2)
    assert_allclose(found.theta, np.r_[y.mean() + 1e9, reference.solve(X, y, 2)[0]], rtol=1e-4)
    assert np.isnan(jax.jit(jaxreg.gradient_descent)(centred, y + 1e9, 2).theta).all()


def test_descent_takes_the_textbooks_first_steps_towards_a_y_far_from_zero():
    A, theta = np.c_[np.ones(50), X + 1e4], np.zeros(4)
    for _ in range(20):
        theta -= 1e-9 * A.T @ (A @ theta - y - 1e9) / 50
    found = jaxreg.gradient_descent(X + 1e4, y + 1e9, 0, learning_rate=1e-9, steps=20)
    assert_allclose(found.theta, theta, rtol=1e-5)
