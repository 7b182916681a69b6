"""Gradient descent and the normal equation against the updates written out by hand."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
import reference
from numpy.testing import assert_allclose
from samples import LAMS, each_family, each_shape, sample

import jaxreg


def by_the_formula(X, y, lam, factor=None):
    A = np.c_[np.ones(len(X)), X]
    L = np.diag(np.r_[0, np.ones(X.shape[1]) if factor is None else factor])
    return np.linalg.solve(A.T @ A + lam * L, A.T @ y)


def assert_near(found, expected, tol):
    assert np.shape(found) == np.shape(expected)
    assert np.linalg.norm(found - expected) <= tol * np.linalg.norm(expected)


@each_family
def test_every_step_is_the_textbook_update(x64, family):
    X, y = sample(family)
    alpha, lam, m = 0.05, 3.0, len(y)
    found = jaxreg.gradient_descent(X, y, lam, family=family, learning_rate=alpha, steps=5)

    truth = np.eye(3)[y] if family == "softmax" else y
    theta, costs = np.zeros((6, *truth.shape[1:])), []
    for _ in range(5):
        error = reference.mean(family, theta[0] + X @ theta[1:]) - truth
        theta[0] -= alpha / m * error.sum(axis=0)
        theta[1:] = theta[1:] * (1 - alpha * lam / m) - alpha / m * X.T @ error
        eta = theta[0] + X @ theta[1:]
        loss = reference.loss(family, eta.reshape(m, -1), y)
        costs.append((loss.sum() + lam / 2 * (theta[1:] ** 2).sum()) / m)
    error = reference.mean(family, eta) - truth
    grad = np.concatenate([error.sum(axis=0)[None], X.T @ error + lam * theta[1:]]) / m

    assert_near(found.theta, theta, 1e-12)
    assert_allclose(found.costs, costs, rtol=1e-12)
    assert_allclose(found.grad_norm, np.linalg.norm(grad), rtol=1e-12)


def test_descent_goes_on_from_a_given_theta(x64):
    X, y = sample("linear")
    descend = partial(jaxreg.gradient_descent, X, y, 3.0, learning_rate=0.05)
    assert_near(
        descend(steps=5, theta=descend(steps=5).theta).theta, descend(steps=10).theta, 1e-12
    )


@each_family
def test_descent_and_the_tuned_solver_reach_the_same_theta(x64, family):
    X, y = sample(family)
    X, rate = X - X.mean(axis=0), 0.1 if family == "poisson" else None
    found = jaxreg.gradient_descent(X, y, LAMS[1:], family=family, learning_rate=rate, steps=4000)
    tuned = jaxreg.sweep(X, y, LAMS, family=family)
    assert found.costs.shape == (3, 4000)
    for i in range(3):
        assert_near(found.theta[i], np.r_[tuned.intercept[i + 1][None], tuned.coef[i + 1]], 1e-6)
        if family == "linear":
            assert_near(found.theta[i], jaxreg.normal_equation(X, y, LAMS[i + 1]), 1e-12)


@pytest.mark.parametrize("family", ["linear", "logistic", "softmax"])
def test_the_default_step_never_raises_the_cost_on_unscaled_data(x64, family):
    X, y = sample(family)
    X = X * [1e3, 1, 1e-2, 30, 1]
    costs = jaxreg.gradient_descent(X, y, [0, 1, 1e9], family=family, steps=4000).costs
    assert np.all(np.diff(costs) <= 1e-14) and np.all(costs[:, -1] < costs[:, 0])


@pytest.mark.parametrize("family", ["linear", "logistic", "softmax"])
@pytest.mark.parametrize("unit", [1e-30, 1e10, 1e20, 1e30])
def test_the_default_step_in_float32_is_the_textbooks_in_any_units(family, unit):
    X, y = sample(family)
    X, m = unit * X, len(X)
    found = jax.jit(lambda: jaxreg.gradient_descent(X, y, 0.1, family=family, steps=3))()

    A, truth = np.c_[np.ones(m), X], np.eye(3)[y] if family == "softmax" else y
    curvature = {"linear": 1, "logistic": 1 / 4, "softmax": 1 / 2}[family]
    rate, theta = m / (curvature * np.linalg.norm(A.T @ A) + 0.1), np.zeros(found.theta.shape)

    def gradient(theta):
        error = reference.mean(family, A @ theta) - truth
        return (A.T @ error + 0.1 * np.r_[0 * theta[:1], theta[1:]]) / m

    for _ in range(3):
        theta = theta - rate * gradient(theta)
    assert_near(np.asarray(found.theta, float), theta, 1e-5)
    start = jaxreg.gradient_descent(X, y, 0.1, family=family, steps=0)
    assert_allclose(start.grad_norm, np.linalg.norm(gradient(0 * theta)), rtol=1e-5)
    assert found.costs[0] < jaxreg.cost(start.theta, X, y, 0.1, family=family)


def test_an_optax_optimizer_takes_the_steps(x64):
    X, y = sample("linear")
    found = jaxreg.gradient_descent(X, y, 3.0, optimizer=optax.sgd(0.02, momentum=0.9), steps=5)
    A, theta, velocity = np.c_[np.ones(60), X], np.zeros(6), 0
    for _ in range(5):
        velocity = 0.9 * velocity + (A.T @ (A @ theta - y) + 3 * np.r_[0, theta[1:]]) / 60
        theta = theta - 0.02 * velocity
    assert_near(found.theta, theta, 1e-12)


def test_an_optimizer_with_a_line_search_works_too(x64):
    X, y = sample("linear")
    found = jaxreg.gradient_descent(X, y, 3.0, optimizer=optax.lbfgs(), steps=60)
    assert_near(found.theta, by_the_formula(X, y, 3), 1e-6)


@each_shape
def test_the_normal_equation_is_the_textbook_formula(x64, shape):
    X, y = sample("linear", shape)
    expected = np.array([by_the_formula(X, y, lam) for lam in LAMS[1:]])
    assert_near(jaxreg.normal_equation(X, y, LAMS[1:]), expected, 1e-12)


def test_the_normal_equation_is_solvable_at_tiny_lam_with_more_features_than_rows(x64):
    X, y = sample("linear", "wide")
    theta = jaxreg.normal_equation(X, y, [1e-10, 1e-14, 1e-18])
    least_norm = np.linalg.pinv(X - X.mean(axis=0), rcond=1e-10) @ (y - y.mean())
    assert_near(theta[:, 1:], np.tile(least_norm, (3, 1)), 1e-6)


def test_the_normal_equation_takes_several_targets(x64):
    X, Y = sample("linear", targets=3)
    assert_near(jaxreg.normal_equation(X, Y, 2.0), by_the_formula(X, Y, 2), 1e-12)


def test_selective_penalties_turn_a_quartic_into_a_quadratic(x64):
    x = np.linspace(-1, 1, 60)
    X, y = x[:, None] ** np.arange(1, 5), np.exp(2 * x)
    factor = np.array([0, 0, 1000.0, 10000])
    expected = by_the_formula(X, y, 1, factor)
    assert_near(jaxreg.normal_equation(X, y, 1.0, penalty_factor=factor), expected, 1e-12)
    descent = jaxreg.gradient_descent(X, y, 1.0, penalty_factor=factor, steps=100_000)
    assert_near(descent.theta, expected, 1e-9)
    assert_near(jaxreg.fit(X, y, 1, penalty_factor=factor).coef, expected[1:], 1e-9)
    assert_allclose(expected, np.r_[np.polyfit(x, y, 2)[::-1], 0, 0], atol=3e-3)


def test_a_huge_lam_leaves_a_flat_line_at_the_mean(x64):
    X, y = sample("linear")
    assert_allclose(jaxreg.normal_equation(X, y, 1e18), np.r_[y.mean(), [0] * 5], atol=1e-12)
    assert_allclose(jaxreg.fit(X, y, 1e18).predict(X), y.mean(), rtol=1e-12)


def test_both_methods_can_be_differentiated_under_jit(x64):
    X, y = np.arange(4.0)[:, None], np.array([1.0, 3, 2, 6])
    for theta in (
        lambda lam: jaxreg.normal_equation(X, y, lam),
        lambda lam: jaxreg.gradient_descent(X, y, lam).theta,
    ):
        # The slope is 7 / (5 + λ).
        assert_allclose(jax.jit(jax.jacrev(theta))(2.0)[1], -1 / 7, rtol=1e-10)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"family": "poisson"}, "learning_rate"),
        ({"learning_rate": 0.1, "optimizer": optax.sgd(0.1)}, "not both"),
        ({"learning_rate": -0.1}, "learning_rate"),
        ({"lam": [1, -1]}, "lam"),
        ({"lam": np.nan}, "lam"),
        ({"penalty_factor": [-1]}, "penalty_factor"),
        ({"steps": -1}, "steps"),
        ({"theta": np.zeros(3)}, "theta"),
    ],
)
def test_descent_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.gradient_descent(**{"X": [[0], [1]], "y": [0, 1], "lam": 1} | change)


def test_the_normal_equation_refuses_a_negative_lam():
    with pytest.raises(ValueError, match="lam"):
        jaxreg.normal_equation([[0], [1]], [0, 1], -1)


def test_the_normal_equation_blames_float32_where_the_columns_are_independent():
    x = np.linspace(0, 1, 40)
    with jax.enable_x64(False), pytest.warns(match="float32 cannot tell.*enable_x64") as caught:
        jaxreg.normal_equation(x[:, None] ** np.arange(1, 12), x, 0)
    assert "rank-deficient" not in str(caught[0].message) and caught[0].filename == __file__
