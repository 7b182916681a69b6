"""`status` gives each lane's own cause, and the warning reports that cause."""

import jax.numpy as jnp
import numpy as np
import pytest
import reference
import routes
from samples import assert_solves, each_family, sample
from scipy import sparse

import jaxreg
from jaxreg import Status

ITERATIVE = pytest.mark.parametrize("family", ["logistic", "softmax", "poisson"])


def assert_fails(status, X, y, lam=1.0, match="", **given):
    with pytest.warns(jaxreg.ConvergenceWarning, match=f"{status.name}: .*{match}") as caught:
        fit = jaxreg.fit(X, y, lam, **given)
    assert fit.status is status and not fit.converged
    assert [code for code in Status if code.name in str(caught[-1].message)] == [status]
    return fit


def test_the_codes_never_change():
    names = "CONVERGED MAX_ITER NO_MINIMUM ROUNDING NOT_FINITE NOT_SMOOTH UNPROVED UNKNOWN"
    assert [Status[name] for name in names.split()] == list(range(8))


@ITERATIVE
def test_running_out_of_iterations(family):
    fit = assert_fails(Status.MAX_ITER, *sample(family), family=family, max_iter=2, match="raise")
    assert fit.n_iter == 2


@ITERATIVE
def test_a_free_column_that_separates_a_few_rows(family):
    X, y = sample(family)
    X[:, 0] = (y == 0) & (np.arange(len(y)) < 30)
    given = {"family": family, "penalty_factor": [0, 1, 1, 1, 1]}
    assert_fails(Status.NO_MINIMUM, X, y, match="separation", **given)


@each_family
@pytest.mark.parametrize("dtype, tol", [(np.float32, 1e-12), (np.float64, 1e-17)])
def test_a_tol_beyond_the_dtype_is_flagged_and_the_fit_is_still_good(family, dtype, tol):
    X, y = sample(family)
    X = X.astype(dtype)
    fit = assert_fails(Status.ROUNDING, X, y, family=family, tol=tol, match=dtype.__name__)
    expected = reference.solve(X, y, 1.0, family)[0]
    assert reference.relative_error(fit.coef, expected, X.std(axis=0)) < 1e3 * np.finfo(dtype).eps


@ITERATIVE
@pytest.mark.parametrize("gap", [1e-3, 1e-5, 1e-7])
@pytest.mark.parametrize("dtype, tol", [(np.float32, 1e-3), (np.float64, 1e-6)])
def test_nearly_duplicate_columns_meet_tol(family, gap, dtype, tol):
    X, y = reference.make_data(family, 1200, 30)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    X = X.astype(dtype)
    with routes.forced("large"):
        sweep = jaxreg.sweep(X, y, np.logspace(-4, 2, 4), family=family)
    assert_solves(sweep, X, y, family, tol)


def test_a_loss_that_is_nowhere_finite_spoils_only_its_own_target():
    X, y = sample("poisson")
    family = jaxreg.Family(lambda eta, y: (eta - jnp.sqrt(y)) ** 2)
    with pytest.warns(jaxreg.ConvergenceWarning, match="target 1.*NOT_FINITE.*domain"):
        fit = jaxreg.fit(X, np.c_[y, -1 - y], family=family)
    assert fit.status.tolist() == [Status.CONVERGED, Status.NOT_FINITE]


def test_no_room_for_the_free_columns_hessian():
    X, y = reference.make_data("logistic", 3000, 400)
    X = sparse.csr_array(X * (np.random.default_rng(0).random(X.shape) < 0.03))
    given = {"family": "logistic", "penalty_factor": np.arange(400) >= 390, "memory": 6e6}
    assert_fails(Status.UNPROVED, X, y, match="memory=", **given)


def test_each_lane_has_its_own_cause_in_every_result():
    X, y = np.arange(12.0)[:, None], np.arange(12) > 5
    with pytest.warns(UserWarning) as caught:
        result = jaxreg.cross_validate(X, y, [1, 0, 0.1], cv=3, family="logistic")
    assert any("4 of 12 fits" in str(w.message) and "λ = 0;" in str(w.message) for w in caught)
    expected = [Status.CONVERGED, Status.NO_MINIMUM, Status.CONVERGED]
    assert result.status.tolist() == [expected] * 3 and result.sweep.status.tolist() == expected
    assert result.sweep[1].status is Status.NO_MINIMUM and result.best.status is Status.CONVERGED
    assert np.array_equal(result.converged, result.status == Status.CONVERGED)
