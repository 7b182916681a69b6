"""Any level or unit of y gives the same model, whatever X's precision."""

import jax.numpy as jnp
import numpy as np
import pytest
import reference
import routes
from numpy.testing import assert_allclose
from samples import LAMS, any_best_lam, each_shape, sample

import jaxreg

pytestmark = any_best_lam
HUBER = jaxreg.Family(lambda eta, y: jnp.sqrt(1 + (eta - y) ** 2))


@each_shape
@pytest.mark.parametrize("family", ["linear", HUBER], ids=["linear", "own"])
@pytest.mark.parametrize("route", ["chosen", "large", "device"])
@pytest.mark.parametrize("level", [1e5, -1e8])
def test_a_large_level_of_y_costs_float32_x_no_digits(shape, family, route, level):
    X, y = sample("linear", shape)
    X = X.astype(np.float32)
    given = {"family": family, "cv": 3, "keep_predictions": True}
    expected = jaxreg.cross_validate(X.astype(float), y, LAMS, **given)
    with routes.forced(route):
        found = jaxreg.cross_validate(X, y + level, LAMS, **given)
    assert found.sweep.coef.dtype == np.float32 and found.converged.all()
    for ours, theirs in zip(found.sweep.coef, expected.sweep.coef, strict=True):
        assert reference.relative_error(ours, theirs, X.std(axis=0)) < 1e-3
    assert_allclose(found.mean_loss, expected.mean_loss, rtol=1e-3)
    assert_allclose(found.predictions - level, expected.predictions, atol=1e-2)
    assert_allclose(found.sweep.predict(X) - level, expected.sweep.predict(X), atol=1e-2)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_a_unit_of_counts_only_moves_the_intercept(unit):
    X, y = sample("poisson")
    expected = jaxreg.fit(X, y, 2, family="poisson")
    found = jaxreg.fit(X.astype(np.float32), y * unit, 2 * unit, family="poisson")
    assert_allclose(found.coef, expected.coef, atol=1e-3 * np.linalg.norm(expected.coef))
    assert found.intercept - np.log(unit) == pytest.approx(expected.intercept, abs=1e-2)


@each_shape
@pytest.mark.parametrize("unit", [1e-170, 1e-50, 1e40, 1e160])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cv", [3, "loo"])
def test_an_extreme_unit_of_y_changes_no_choice(shape, unit, dtype, cv):
    X, y = sample("linear", shape)
    expected = jaxreg.cross_validate(X.astype(dtype), y, cv=cv)
    found = jaxreg.cross_validate(X.astype(dtype), y * unit, cv=cv)
    assert (found.best_lam, found.lam_1se) == (expected.best_lam, expected.lam_1se)
    assert_allclose(found.best.coef / unit, expected.best.coef, rtol=1e-5)
    assert found.best.intercept / unit == pytest.approx(expected.best.intercept, rel=1e-5)
