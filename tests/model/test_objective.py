"""`cost` and its autodiff gradient against formulas differentiated by hand."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from samples import each_family, options, sample

import jaxreg


def point(family, X, seed=2):
    shape = (X.shape[1] + 1, 3) if family == "softmax" else X.shape[1] + 1
    return np.random.default_rng(seed).normal(0, 0.4, shape)


def cost_and_gradient(family, *args, **kwargs):
    return jax.jit(jax.value_and_grad(partial(jaxreg.cost, family=family)))(*args, **kwargs)


def test_linear_cost_is_the_textbook_formula(x64):
    X, y = sample("linear")
    theta, m = point("linear", X), len(y)
    h = theta[0] + X @ theta[1:]
    expected = (((h - y) ** 2).sum() + 3 * (theta[1:] ** 2).sum()) / (2 * m)
    assert_allclose(jaxreg.cost(theta, X, y, 3), expected, rtol=1e-12)


def test_logistic_cost_is_the_textbook_formula(x64):
    X, y = sample("logistic")
    theta, m = point("logistic", X), len(y)
    h = 1 / (1 + np.exp(-theta[0] - X @ theta[1:]))
    expected = (-y * np.log(h) - (1 - y) * np.log(1 - h)).sum() / m
    expected += 3 / (2 * m) * (theta[1:] ** 2).sum()
    assert_allclose(jaxreg.cost(theta, X, y, 3, family="logistic"), expected, rtol=1e-12)


@each_family
@pytest.mark.parametrize("size", [0, 1], ids=["at zero", "elsewhere"])
def test_cost_and_gradient_with_every_option_match_the_hand_formulas(x64, family, size):
    X, y = sample(family)
    given = options(family, X, "sample_weight", "penalty_factor", "offset")
    given["offset"] *= size
    w, f, offset = given.values()
    theta = size * point(family, X)
    value, grad = cost_and_gradient(family, theta, X, y, 3.0, **given)

    A, columns = np.c_[np.ones(len(X)), X], theta.reshape(len(theta), -1)
    eta, ridge = A @ columns + offset.reshape(len(X), -1), 3 * np.r_[0, f][:, None]
    expected = w @ reference.loss(family, eta, y) + (ridge * columns**2).sum() / 2
    assert_allclose(value, expected / w.sum(), rtol=1e-12)
    expected = A.T @ (w[:, None] * reference.derivatives(family, eta, y)[0]) + ridge * columns
    assert_allclose(grad, expected.reshape(theta.shape) / w.sum(), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("family", ["logistic", "softmax", "poisson"])
def test_the_hessian_at_zero_matches_the_hand_formula(x64, family):
    X, y = sample(family)
    theta = 0 * point(family, X)
    found = jax.jit(jax.hessian(partial(jaxreg.cost, family=family)))(theta, X, y, 0.0)
    A = np.c_[np.ones(len(X)), X]
    curvature = reference.derivatives(family, A @ theta.reshape(len(theta), -1), y)[1]
    expected = np.einsum("ij,iab,ik->jakb", A, curvature, A) / len(X)
    assert_allclose(found, expected.reshape(found.shape), rtol=1e-12, atol=1e-14)


def test_the_intercept_is_not_penalised(x64):
    X, y = sample("linear")
    theta = np.r_[5.0, np.zeros(5)]
    assert jaxreg.cost(theta, X, y, 1e9) == jaxreg.cost(theta, X, y, 0.0)


def test_the_costs_of_several_targets_add_up_each_with_its_own_lam(x64):
    X, Y = sample("linear", targets=3)
    theta, lams = point("softmax", X), np.array([0.0, 1, 7])
    squares = ((theta[0] + X @ theta[1:] - Y) ** 2).sum() + (lams * theta[1:] ** 2).sum()
    assert_allclose(jax.jit(jaxreg.cost)(theta, X, Y, lams), squares / 120, rtol=1e-12)


def test_cost_maps_over_lam_and_is_differentiable_in_it(x64):
    X, y = sample("linear")
    theta = point("linear", X)
    slope = jax.vmap(jax.grad(partial(jaxreg.cost, theta, X, y)))
    assert_allclose(jax.jit(slope)(np.array([0.0, 2])), (theta[1:] ** 2).sum() / 120, rtol=1e-12)


def test_precision_is_the_callers():
    arguments = np.zeros(2), np.ones((3, 1)), np.ones(3), 1.0
    assert jax.jit(jaxreg.cost)(*arguments).dtype == np.float32
    with jax.enable_x64(True):
        assert jax.jit(jaxreg.cost)(*arguments).dtype == np.float64


def test_a_confident_logistic_model_neither_overflows_nor_loses_its_gradient(x64):
    X, theta = np.array([[-1.0], [1.0]]), np.array([0.0, 1.0])
    value, grad = cost_and_gradient("logistic", 1e4 * theta, X, np.array([1, 0]), 0.0)
    assert_allclose([value, grad[1]], [1e4, 1], rtol=1e-12)
    value, grad = cost_and_gradient("logistic", 100 * theta, X, np.array([0, 1]), 0.0)
    assert_allclose([value, -grad[1]], np.exp(-100), rtol=1e-12)


def test_a_row_without_weight_may_overflow(x64):
    X, y, w = np.array([[0.0], [1e6]]), np.array([3.0, 1]), np.array([1.0, 0])
    value, grad = cost_and_gradient("poisson", np.array([0.0, 1]), X, y, 0.0, sample_weight=w)
    assert_allclose([value, *grad], [1, -2, 0])


def test_a_class_index_beyond_theta_gives_nan_rather_than_a_plausible_cost():
    softmax = jax.jit(partial(jaxreg.cost, family="softmax"))
    assert np.isnan(softmax(np.zeros((2, 3)), np.ones((2, 1)), np.array([0, 3]), 1.0))


def test_a_family_of_ones_own_has_the_same_objective(x64):
    X, y = sample("linear")
    theta = point("linear", X)
    value, _ = cost_and_gradient(jaxreg.Family(lambda eta, y: jnp.cosh(eta - y)), theta, X, y, 3.0)
    expected = np.cosh(theta[0] + X @ theta[1:] - y).sum() + 1.5 * (theta[1:] ** 2).sum()
    assert_allclose(value, expected / 60, rtol=1e-12)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"theta": np.zeros(2)}, "theta has shape"),
        ({"X": np.ones(4)}, "reshape"),
        ({"X": np.ones((0, 2))}, "at least one row"),
        ({"y": np.ones(3)}, "y has shape"),
        ({"sample_weight": np.ones(3)}, "sample_weight has shape"),
        ({"penalty_factor": np.ones(3)}, "penalty_factor has shape"),
        ({"offset": np.ones(3)}, "offset has shape"),
        ({"offset": np.ones((4, 3))}, "offset has"),
        ({"lam": np.ones(2)}, "lam must be"),
        ({"lam": -1.0}, "lam must"),
        ({"sample_weight": -np.ones(4)}, "sample_weight must"),
        ({"penalty_factor": -np.ones(2)}, "penalty_factor must"),
        ({"family": "logit"}, "'logistic'"),
        ({"family": "softmax"}, "softmax needs theta"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"theta": np.zeros(3), "X": np.ones((4, 2)), "y": np.ones(4), "lam": 1.0}
    with pytest.raises(ValueError, match=message):
        jaxreg.cost(**arguments | change)
