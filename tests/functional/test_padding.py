"""A row of weight 0 is a dropped row, whatever it holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import jaxreg

FAMILIES = {
    "linear": ("linear", "linear"),
    "logistic": ("logistic", "logistic"),
    "softmax": ("softmax", "softmax"),
    "poisson": ("poisson", "poisson"),
    "binomial": ("binomial", "logistic"),
    "gamma": ("gamma", "poisson"),
    "tweedie": (jaxreg.Tweedie(1.5), "poisson"),
    "negative binomial": (jaxreg.NegativeBinomial(0.5), "poisson"),
    "custom": (jaxreg.Family(lambda eta, y: jnp.logaddexp(eta - y, y - eta)), "linear"),
}
JUNK = np.array([-100, 999, 0.5, 1e30, np.nan, np.inf, -np.inf])
WEIGHT = np.r_[np.zeros(len(JUNK)), np.ones(40)]


@pytest.mark.parametrize(("family", "kind"), FAMILIES.values(), ids=FAMILIES)
def test_padded_rows_change_neither_the_minimum_nor_the_cost_nor_their_derivatives(family, kind):
    X, y = reference.make_data(kind, 40, 3)
    y, offset = y + (family == "gamma"), np.linspace(-0.3, 0.3, 40)
    rows = np.r_[np.tile(JUNK[::-1, None], 3), X], np.r_[JUNK, y], np.r_[np.roll(JUNK, 2), offset]
    fit = jaxreg.fit(X, y, 2, family=family, offset=offset)
    best = np.concatenate([[fit.intercept], fit.coef])

    def cost(theta, X, y, offset, weight):
        return jaxreg.cost(theta, X, y, 2, family=family, offset=offset, sample_weight=weight)

    def solve(lam, X, y, offset, weight, classes=None):
        given = {"offset": offset, "sample_weight": weight, "n_classes": classes}
        return jaxreg.solve(X, y, lam, family=family, **given)

    def everything(*data):
        classes = 3 if kind == "softmax" else None
        theta, change = jax.jvp(lambda lam: solve(lam, *data, classes), (2.0,), (1.0,))
        return theta, change, *jax.value_and_grad(cost)(best / 2, *data)

    theta, change, value, grad = jax.jit(everything)(*rows, WEIGHT)
    assert_allclose(theta, best, atol=1e-4)
    low, high = jaxreg.sweep(X, y, [1.99, 2.01], family=family, offset=offset, tol=1e-10).coef
    assert_allclose(change[1:], (high - low) / 0.02, atol=1e-5)
    wanted = jax.value_and_grad(cost)(best / 2, X, y, offset, None)
    assert_allclose([value, cost(best / 2, *rows, WEIGHT)], wanted[0], rtol=1e-5)
    assert_allclose(grad, wanted[1], atol=1e-5)
    if kind == "softmax":
        assert_allclose(solve(2, *rows, WEIGHT), best, atol=1e-4)


def test_a_gap_in_a_row_that_counts_gives_nan():
    X, y, weight = [[0], [np.nan], [2], [3]], [1, 3, 2, 6], [1, 1, 1, 0]
    assert np.isnan(jaxreg.cost([0, 0], X, y, 1, sample_weight=weight))
    assert np.isnan(jaxreg.solve(X, y, 1, sample_weight=weight)).all()


def test_padding_with_zeros_does_not_hide_an_origin():
    X, y = np.r_[0, 1e10 + np.arange(4)][:, None], np.r_[0, 1e10 + np.array([1, 3, 2, 6])]
    assert_allclose(jaxreg.solve(X, y, 2, sample_weight=[0, 1, 1, 1, 1])[1], 1, rtol=1e-5)
