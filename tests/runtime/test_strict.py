"""A caller's strict JAX settings change nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from routes import forced
from samples import assert_solves, each_family, sample

import jaxreg
from jaxreg.design import threads

STRICT = {"jax_numpy_rank_promotion": "raise", "jax_numpy_dtype_promotion": "strict"}


@pytest.fixture
def strict():
    """Set for the whole process, so that it reaches every thread."""
    before = {name: getattr(jax.config, name) for name in STRICT}
    for name, value in STRICT.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.parametrize(
    "family, route", [("logistic", "device"), ("softmax", "large"), ("poisson", "chosen")]
)
def test_fits_and_predictions(family, route, strict):
    X, y = sample(family)
    with forced(route):
        fit = jaxreg.fit(X, y, family=family)
    assert_solves(fit, X, y, family)
    mean = fit.predict_proba(X) if family == "softmax" else fit.predict(X)
    assert len(mean) == 60 and fit.score(X, y) > 0
    assert np.isfinite(jaxreg.standard_errors(fit, X, y).coef).all()


@each_family
def test_the_cost_and_descent(family, strict):
    X, y = sample(family)
    found = jaxreg.gradient_descent(X, y, 1.0, family=family, learning_rate=0.01, steps=3)
    assert jaxreg.cost(found.theta, X, y, 1.0, family=family) == pytest.approx(found.costs[-1])
    assert found.costs[-1] < found.costs[0]
    coef, intercept = reference.solve(X, y, 1.0, family)
    theta = np.concatenate([[intercept], coef])
    assert jnp.abs(jax.grad(jaxreg.cost)(theta, X, y, 1.0, family=family)).max() < 1e-4


def test_the_derivative_of_solve(strict):
    x, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    assert jax.grad(lambda lam: jaxreg.solve(x, y, lam)[1])(2.0) == pytest.approx(-1 / 7, 1e-4)
    assert_allclose(jaxreg.normal_equation(x, y, 2), [1.5, 1], rtol=1e-5)


@pytest.mark.parametrize("limit, expected", [("", 6), ("3", 3), ("many", 6)])
def test_a_blas_that_cannot_be_asked_leaves_the_threads_on(limit, expected, monkeypatch):
    monkeypatch.setattr(threads._BLAS.libraries, "lib_controllers", [])
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", limit)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads.cpu_threads() == expected
