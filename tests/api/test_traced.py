"""A `Fit` under JAX's transforms."""

import jax
import numpy as np
import pytest

import jaxreg

RNG = np.random.default_rng(0)
X, OFFSET = RNG.normal(size=(40, 3)), RNG.normal(size=40) / 3
YS = {"linear": RNG.normal(size=(40, 2)), "poisson": RNG.poisson(2, 40)}
YS |= {"logistic": RNG.integers(2, size=40), "softmax": RNG.integers(3, size=40) + 5}


@pytest.mark.parametrize("family", YS)
def test_predictions_under_jit_and_vmap_are_numpys(family):
    fit = jaxreg.fit(X, YS[family], family=family, offset=OFFSET)
    for name in ["decision_function", "predict"] + ["predict_proba"] * (fit.classes is not None):

        def method(rows, offset, name=name):
            return getattr(fit, name)(rows, offset=offset)

        for transform in (jax.jit, jax.vmap):
            found = np.asarray(transform(method)(X, OFFSET))
            assert found == pytest.approx(method(X, OFFSET), abs=1e-5)


def test_the_gradient_in_a_row_is_the_formulas():
    fit = jaxreg.fit(X, YS["logistic"], family="logistic")
    found = jax.vmap(jax.grad(lambda row: fit.predict_proba(row)[1]))(X)
    assert np.asarray(found) == pytest.approx(
        fit.predict_proba(X).prod(1)[:, None] * fit.coef, 1e-4
    )


def test_a_sweep_keeps_its_axis_of_lams_first():
    sweep = jaxreg.sweep(X, YS["linear"], [1, 10, 100])
    assert np.asarray(jax.jit(sweep.predict)(X)) == pytest.approx(sweep.predict(X), abs=1e-5)


@pytest.mark.parametrize("family", YS)
def test_theta_is_where_the_cost_is_flat(family):
    y = YS[family] - 5 * (family == "softmax")
    theta = jaxreg.fit(X, y, 2.0, family=family).theta
    assert abs(jax.grad(jaxreg.cost)(theta, X, y, 2.0, family=family)).max() < 1e-5


def test_what_cannot_be_traced_says_so():
    with pytest.raises(TypeError, match="plain numeric columns"):
        jax.jit(jaxreg.fit(X, YS["poisson"], terms=[jaxreg.Smooth(0)]).predict)(X)
    with pytest.raises(TypeError, match="predict_proba"):
        jax.jit(jaxreg.fit(X, np.array(["a", "b"])[YS["logistic"]], family="logistic").predict)(X)
    with pytest.raises(ValueError, match="has 3 features"):
        jax.jit(jaxreg.fit(X, YS["poisson"]).predict)(X[:, :2])
