"""`cv="loo"` against one fit per row, and `cv="alo"` against one Newton step per row."""

import mpmath
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from samples import LAMS, any_best_lam, assert_solves, each_shape, options, sample

import jaxreg

pytestmark = any_best_lam
NAMES = ["sample_weight", "offset", "penalty_factor"]


def pooled(family, eta, y, sample_weight=None, **_):
    return np.average(reference.held_out_loss(family, eta, y), weights=sample_weight)


def by_refitting(X, y, lams, family="linear", **given):
    predictors = (reference.left_out_predictor(X, y, lam, family, **given) for lam in lams)
    return [pooled(family, eta, y, **given) for eta in predictors]


@mpmath.workdps(80)
def exactly(X, y, lam, weight):
    """The textbook shortcut, residual / (1 − leverage), with digits to spare for cancelling."""
    A, W = mpmath.matrix(np.c_[np.ones(len(X)), X].tolist()), mpmath.diag(weight.tolist())
    hat = A * (A.T * W * A + mpmath.diag([0] + [lam] * X.shape[1])) ** -1 * A.T * W
    fitted = hat * mpmath.matrix(y.tolist())
    squares = [float((y[i] - fitted[i]) / (1 - hat[i, i])) ** 2 for i in range(len(y))]
    return np.average(squares, weights=weight)


@each_shape
@pytest.mark.parametrize("names", [[], NAMES, ["fit_intercept"], ["standardize"]], ids=str)
def test_linear_loo_equals_one_fit_per_row(shape, names):
    X, y = sample("linear", shape, fit_intercept="fit_intercept" not in names)
    given = options("linear", X, *names)
    result = jaxreg.cross_validate(X, y, LAMS, cv="loo", **given)
    assert result.loss is None and result.converged.all()
    assert_allclose(result.mean_loss, by_refitting(X, y, LAMS, **given), rtol=1e-8)
    assert_solves(result.sweep, X, y, **given)


@each_shape
def test_rows_without_weight_take_no_part(shape):
    X, y = sample("linear", shape)
    weight = np.arange(len(y)) % 4
    result = jaxreg.cross_validate(X, y, LAMS, cv="loo", sample_weight=weight)
    assert_allclose(result.mean_loss, by_refitting(X, y, LAMS, sample_weight=weight), rtol=1e-8)


AWKWARD = {
    "wide": lambda X: X,
    "square": lambda X: X[:, :9],
    "a row with a column of its own": lambda X: np.c_[X[:, :3], np.arange(10) == 4],
    "a far-out row": lambda X: X[:, :4] * np.r_[1e7, np.ones(9)][:, None],
    "duplicate columns": lambda X: X[:, [0, 1, 2, 0]],
    "wide with a repeated row": lambda X: X[[0, *range(9)]],
    "wide in unlike units": lambda X: X * np.logspace(-5, 5, 14),
}


@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
def test_linear_loo_is_exact_down_to_tiny_lam(make):
    X, y = reference.make_data("linear", 10, 14)
    X, weight, lams = make(X), 1.0 + np.arange(10) % 3, [1e-20, 1e-13, 1e-7, 1.0]
    result = jaxreg.cross_validate(X, y, lams, cv="loo", sample_weight=weight)
    assert result.converged.all()
    assert_allclose(result.mean_loss, [exactly(X, y, lam, weight) for lam in lams], rtol=1e-6)


def test_wide_loo_at_zero_is_the_limit_of_small_lam():
    X, y = reference.make_data("linear", 10, 14)
    with pytest.warns(UserWarning, match="rank-deficient"):
        result = jaxreg.cross_validate(X, y, [0], cv="loo")
    assert_allclose(result.mean_loss, exactly(X, y, 1e-25, np.ones(10)), rtol=1e-9)


def test_the_standard_error_and_the_predictions_come_from_the_rows():
    X, y = sample("linear")
    result = jaxreg.cross_validate(X, y, LAMS, cv="loo", keep_predictions=True)
    eta = np.array([reference.left_out_predictor(X, y, lam) for lam in LAMS])
    assert_allclose(result.std_error, ((eta - y) ** 2).std(axis=1, ddof=1) / np.sqrt(60), 1e-9)
    assert_allclose(result.predictions, eta[result.mean_loss.argmin()], rtol=1e-9)


@pytest.mark.parametrize(
    "family, shape", [("logistic", "wide"), ("softmax", "tall"), ("poisson", "tall")]
)
def test_loo_of_the_other_families_equals_one_fit_per_row(family, shape):
    X, y = sample(family, shape)
    given = options(family, X, *NAMES)
    result = jaxreg.cross_validate(X, y, LAMS, cv="loo", family=family, **given)
    assert result.loss is None and result.converged.all()
    assert_allclose(result.mean_loss[::3], by_refitting(X, y, LAMS[::3], family, **given), 1e-6)
    assert_solves(result.best, X, y, family, **given)


@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_loo_by_refitting_states_its_limit_and_points_to_alo(family):
    with pytest.raises(ValueError, match="limited to 2,000 rows.*'alo'"):
        jaxreg.cross_validate(*reference.make_data(family, 2001, 2), cv="loo", family=family)


def test_alo_is_refused_for_softmax():
    with pytest.raises(ValueError, match="softmax"):
        jaxreg.cross_validate(*sample("softmax"), cv="alo", family="softmax")


def one_newton_step(X, y, lam, family, sample_weight, offset, penalty_factor):
    """Each row's η after a Newton step from the full fit, on the Hessian without that row."""
    solution = reference.solve(X, y, lam, family, sample_weight, offset, penalty_factor)
    eta, A = reference.predictor(X, solution, offset), np.c_[np.ones(len(X)), X]
    slope, curvature = (
        sample_weight * d.ravel() for d in reference.derivatives(family, eta[:, None], y)
    )
    H = (A.T * curvature) @ A + lam * np.diag(np.r_[0, penalty_factor])
    reach = [
        a @ np.linalg.solve(H - c * np.outer(a, a), a) for a, c in zip(A, curvature, strict=True)
    ]
    return eta + slope * reach


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
@each_shape
def test_alo_is_one_newton_step_per_row(family, shape):
    X, y = sample(family, shape)
    given = options(family, X, *NAMES)
    result = jaxreg.cross_validate(X, y, LAMS, cv="alo", family=family, **given)
    expected = [
        pooled(family, one_newton_step(X, y, lam, family, **given), y, **given) for lam in LAMS
    ]
    assert result.loss is None and result.converged.all()
    assert_allclose(result.mean_loss, expected, rtol=1e-5)


def test_alo_of_several_targets_predicts_each_at_its_own_lam():
    X, Y = sample("poisson", targets=3)
    Y[:, 1] = np.arange(60) % 2
    given = options("poisson", X, *NAMES)
    result = jaxreg.cross_validate(
        X, Y, LAMS, cv="alo", family="poisson", keep_predictions=True, **given
    )
    assert len(set(result.best_lam)) > 1
    for t, lam in enumerate(result.best_lam):
        expected = np.exp(one_newton_step(X, Y[:, t], lam, "poisson", **given))
        assert_allclose(result.predictions[:, t], expected, rtol=1e-5)


@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_alo_is_close_to_loo_on_tall_data(family):
    X, y = sample(family)
    result = jaxreg.cross_validate(X, y, LAMS, cv="alo", family=family)
    assert_allclose(result.mean_loss[1:3], by_refitting(X, y, LAMS[1:3], family), rtol=0.01)
