"""`solve`'s derivatives, against finite differences of an independent solver."""

import math
import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxreg

NAMES = ("X", "y", "lam", "sample_weight", "penalty_factor", "offset")


def arguments_and_directions(family, m, n, outputs):
    """A point with a free column, and for each argument a direction to move it in."""
    many = {"classes": outputs} if family == "softmax" else {"targets": outputs}
    X, y = reference.make_data(family, m, n, **many)
    rng = np.random.default_rng(1)
    weight, factor = rng.uniform(0.5, 2, m), rng.uniform(0.5, 2, n) * (np.arange(n) != 1)
    offset = 0.2 * rng.standard_normal((m, outputs) if outputs else m)
    point = [X + 5, y, 2.0, weight, factor, offset]
    directions = [rng.standard_normal(np.shape(value)) for value in point]
    directions[0] /= 10
    directions[4] *= factor
    if family in ("logistic", "softmax"):
        directions[1] = 0
    return point, directions


@pytest.mark.parametrize(
    ("family", "m", "n", "outputs"),
    [
        ("logistic", 30, 4, None),
        ("softmax", 30, 4, 3),
        ("poisson", 10, 40, None),
        ("linear", 10, 40, 2),
    ],
)
def test_first_and_second_derivatives_in_every_argument(family, m, n, outputs, x64):
    point, directions = arguments_and_directions(family, m, n, outputs)
    mix = np.random.default_rng(2).standard_normal((n + 1, outputs or 1))

    def moved(t):
        return {
            name: value + t[i] * direction if np.any(direction) else value
            for i, (name, value, direction) in enumerate(zip(NAMES, point, directions, strict=True))
        }

    def ours(t):
        theta = jaxreg.solve(**moved(t), family=family).reshape(mix.shape)
        return (mix * (theta + theta**2 / 10)).sum()

    @cache
    def theirs(*t):
        given = moved(t)
        parts = [given]
        if family == "linear":
            pairs = zip(given["y"].T, given["offset"].T, strict=True)
            parts = [given | {"y": y, "offset": offset} for y, offset in pairs]
        fits = [reference.solve(**part, family=family) for part in parts]
        theta = np.column_stack([np.concatenate([[first], rest]) for rest, first in fits])
        return (mix * (theta + theta**2 / 10)).sum()

    # Forward over reverse, as in `jax.hessian`, with the gradient kept.
    both = jax.jit(jax.jacfwd(lambda t: (jax.grad(ours)(t),) * 2, has_aux=True))
    hessian, grad = both(np.zeros(6))
    h = 1e-4
    steps = h * np.eye(6)
    slopes = [(theirs(*a) - theirs(*-a)) / (2 * h) for a in steps]
    bends = [
        [theirs(*a + b) - theirs(*a - b) - theirs(*b - a) + theirs(*-a - b) for a in steps]
        for b in steps
    ]
    np.testing.assert_allclose(grad, slopes, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(hessian, np.array(bends) / (4 * h**2), rtol=1e-4, atol=1e-5)


def test_large_softmax_on_wide_data_is_right_in_reverse_over_reverse(x64):
    X, y = reference.make_data("softmax", 46, 50, classes=8)
    mix = np.random.default_rng(0).standard_normal((50, 8))

    def ours(lam):
        return (mix * jaxreg.solve(X, y, lam, family="softmax")[1:]).sum()

    slope, bend = jax.jit(jax.value_and_grad(jax.grad(ours)))(2.0)
    low, middle, high = (
        (mix * reference.solve(X, y, lam, "softmax")[0]).sum() for lam in (1.999, 2, 2.001)
    )
    np.testing.assert_allclose(slope, (high - low) / 2e-3, rtol=1e-5)
    np.testing.assert_allclose(bend, (high - 2 * middle + low) / 1e-6, rtol=1e-4)


def test_repeated_eigenvalues_have_finite_derivatives_in_float32():
    X, y = [[1, 0], [-1, 0], [0, 1], [0, -1]], [2, 0, 1, -1]

    def coef(lam):
        return jaxreg.solve(X, y, lam)[1:]

    def three(lam):
        return coef(lam), jax.jacfwd(coef)(lam), jax.hessian(coef)(lam)

    lams = np.array([1.0, 0.0])
    wanted = [2 / (2 + lams), -2 / (2 + lams) ** 2, 4 / (2 + lams) ** 3]
    np.testing.assert_allclose(jax.jit(jax.vmap(three))(lams), np.dstack([wanted] * 2), rtol=1e-5)


def test_a_row_without_weight_has_its_influence_unless_it_overflows(x64):
    X, y = reference.make_data("poisson", 30, 4)
    weight = np.r_[0, 0, np.ones(28)]
    X[1] = 1e4 * np.sign(reference.solve(X, y, 1, "poisson", weight)[0])
    in_X, in_weight = jax.jit(
        jax.grad(lambda X, w: jaxreg.solve(X, y, 1, family="poisson", sample_weight=w)[1], (0, 1))
    )(X, weight)
    before, after = (
        reference.solve(X, y, 1, "poisson", np.r_[w, weight[1:]])[0][0] for w in (0, 1e-7)
    )
    np.testing.assert_allclose(in_weight[0], (after - before) / 1e-7, rtol=1e-5)
    assert np.isfinite(in_weight).all() and np.isfinite(in_X).all() and not in_X[:2].any()


def lowered(family, m, n, outputs, order):
    """The program for a GPU, with derivatives of this order in every argument."""
    y = jnp.zeros(m if family == "softmax" else (m, outputs))
    options = {"family": family, "n_classes": outputs if family == "softmax" else None}

    def total(*values):
        return (jaxreg.solve(**dict(zip(NAMES, values, strict=True)), **options) ** 2).sum()

    def second(*values):
        return jax.jvp(jax.grad(total, range(6)), values, values)

    values = jnp.zeros((m, n)), y, jnp.ones(()), jnp.ones(m), jnp.ones(n), jnp.zeros(m)
    traced = jax.jit(second if order == 2 else jax.grad(total, range(6))).trace(*values)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("family", "m", "n", "outputs", "order"),
    [("logistic", 20, 5000, 1, 2), ("softmax", 2000, 200, 50, 1), ("linear", 2000, 200, 500, 1)],
)
def test_no_product_uses_tf32_and_no_array_outgrows_the_data(family, m, n, outputs, order):
    text = lowered(family, m, n, outputs, order)
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    largest = max(math.prod(map(int, shape[:-1].split("x"))) for shape in shapes)
    assert largest <= 2 * m * max(n + 1, outputs)
