"""`fit` and `sweep` against the reference, for every family, shape and option."""

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from samples import (
    LAMS,
    assert_same_model,
    assert_solves,
    each_family,
    each_shape,
    options,
    sample,
)
from sklearn.utils.class_weight import compute_sample_weight

import jaxreg

NAMES = ["sample_weight", "offset", "penalty_factor", "standardize", "fit_intercept"]


@each_family
@each_shape
@pytest.mark.parametrize("names", [[], *([name] for name in NAMES), NAMES[:-1], NAMES], ids=str)
def test_a_sweep_matches_the_reference(family, shape, names):
    X, y = sample(family, shape, fit_intercept="fit_intercept" not in names)
    given = options(family, X, *names)
    assert_solves(jaxreg.sweep(X, y, LAMS, family=family, **given), X, y, family, **given)


@each_family
def test_lam_may_be_zero_on_full_rank_data(family):
    X, y = sample(family)
    assert_solves(jaxreg.fit(X, y, 0, family=family), X, y, family)
    assert_solves(jaxreg.sweep(X, y, [0, 1e-300, 1e-12, 1e12], family=family), X, y, family)


@each_family
@each_shape
def test_float32_data_is_fitted_to_its_own_tol(family, shape):
    X, y = sample(family, shape)
    X = X.astype(np.float32)
    sweep = jaxreg.sweep(X, y, LAMS, family=family)
    assert sweep.coef.dtype == np.float32
    assert sweep.intercept.dtype == sweep.decision_function(X).dtype == np.float64
    assert_solves(sweep, X, y, family, tol=1e-3)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "given, dtype, expected",
    [
        (np.float16, None, np.float32),
        (jax.numpy.bfloat16, None, np.float32),
        (np.int32, None, np.float64),
        (bool, None, np.float64),
        (np.float64, None, np.float64),
        (np.float64, np.float32, np.float32),
        (np.float32, "float64", np.float64),
    ],
)
def test_x_or_dtype_alone_decides_the_precision(given, dtype, expected, x64):
    X, y = sample("linear")
    X = (X.mean(axis=0) < X).astype(given)
    with jax.enable_x64(x64):
        fit = jaxreg.fit(X, y, dtype=dtype)
    assert type(fit.coef) is np.ndarray and fit.coef.dtype == expected
    assert_solves(fit, X.astype(float), y, tol=1e-12 if expected is np.float64 else 1e-6)


@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_a_tighter_tol_is_met(family):
    X, y = sample(family)
    assert_solves(jaxreg.sweep(X, y, LAMS, family=family, tol=1e-12), X, y, family, tol=1e-12)


@each_family
def test_a_tol_beyond_the_arithmetic_never_gives_a_wrong_answer(family, recwarn):
    X, y = sample(family)
    fit = jaxreg.fit(X, y, family=family, tol=1e-30)
    assert fit.converged != any(w.category is jaxreg.ConvergenceWarning for w in recwarn)
    assert_same_model((fit.coef, fit.intercept), reference.solve(X, y, 1, family), X, 1e-12)


def test_running_out_of_max_iter_is_reported_at_the_callers_line():
    with pytest.warns(jaxreg.ConvergenceWarning, match="max_iter=2") as caught:
        fit = jaxreg.fit(*sample("logistic"), family="logistic", max_iter=2)
    assert not fit.converged and fit.n_iter == 2
    assert caught[0].filename == __file__


@each_family
@each_shape
def test_predictions_and_training_loss_follow_from_the_coefficients(family, shape):
    X, y = sample(family, shape)
    given = options(family, X, "sample_weight", "offset")
    weight, offset = given.values()
    sweep = jaxreg.sweep(X, y, LAMS, family=family, **given)
    eta = np.stack([reference.predictor(X, (fit.coef, fit.intercept), offset) for fit in sweep])
    assert_allclose(sweep.decision_function(X, offset=offset), eta, atol=1e-10)

    expected = reference.mean(family, eta)
    if family in ("logistic", "softmax"):
        expected = expected if family == "softmax" else np.stack([1 - expected, expected], axis=-1)
        assert_allclose(sweep.predict_proba(X, offset=offset), expected, atol=1e-10)
        expected = expected.argmax(axis=-1)
    assert_allclose(sweep.predict(X, offset=offset), expected, atol=1e-10)
    assert_allclose(sweep[1].predict(X, offset=offset), expected[1], atol=1e-10)

    losses = [np.average(reference.held_out_loss(family, row, y), weights=weight) for row in eta]
    assert_allclose(sweep.train_loss, losses, rtol=1e-7)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_a_model_with_an_offset_needs_one_to_predict(method):
    X, y = sample("logistic")
    fit = jaxreg.sweep(X, y, LAMS, family="logistic", **options("logistic", X, "offset"))[0]
    with pytest.raises(ValueError, match="offset"):
        getattr(fit, method)(X)


@pytest.mark.parametrize(
    "family, labels",
    [
        ("logistic", ["ham", "spam"]),
        ("logistic", [-1, 1]),
        ("logistic", [False, True]),
        ("logistic", [0.5, 2.5]),
        ("softmax", ["a", "b", "c"]),
        ("softmax", [-7, 3, 10**12]),
    ],
)
def test_labels_are_any_values_in_sort_order(family, labels):
    X, y = sample(family)
    fit, coded = (jaxreg.fit(X, y, family=family) for y in (np.array(labels)[y], y))
    assert fit.classes.tolist() == labels
    assert_array_equal(fit.coef, coded.coef)
    assert_array_equal(fit.predict(X), np.array(labels)[coded.predict(X)])


@each_shape
def test_each_row_of_a_softmax_theta_sums_to_zero(shape):
    X, y = sample("softmax", shape)
    sweep = jaxreg.sweep(X, y, LAMS, family="softmax", **options("softmax", X, "penalty_factor"))
    assert_allclose(sweep.coef.sum(axis=-1), 0, atol=1e-12)
    assert_allclose(sweep.intercept.sum(axis=-1), 0, atol=1e-12)


def test_softmax_of_two_classes_is_logistic_at_half_the_lam():
    X, y = sample("logistic")
    coef = jaxreg.fit(X, y, 2, family="softmax").coef
    assert_allclose(coef[:, 1] - coef[:, 0], reference.solve(X, y, 1, "logistic")[0], rtol=1e-6)


def test_poisson_takes_rates():
    X, y = sample("poisson")
    assert_solves(jaxreg.fit(X, y / 7, family="poisson"), X, y / 7, "poisson")


@pytest.mark.parametrize("family", ["logistic", "softmax"])
@pytest.mark.parametrize("class_weight", ["balanced", {"b": 4.0}])
def test_class_weights_are_those_of_scikit_learn(family, class_weight):
    X, y = sample(family)
    labels = np.array(["a", "b", "c"])[y]
    fit = jaxreg.fit(X, labels, family=family, class_weight=class_weight)
    assert_solves(fit, X, y, family, sample_weight=compute_sample_weight(class_weight, labels))


def test_balanced_classes_have_equal_total_weight_after_sample_weights():
    X, y = sample("softmax")
    weight = 1.0 + np.arange(60) % 4
    fit = jaxreg.fit(X, y, family="softmax", sample_weight=weight, class_weight="balanced")
    balanced = weight * weight.sum() / 3 / np.bincount(y, weight)[y]
    assert_solves(fit, X, y, "softmax", sample_weight=balanced)


@each_family
@each_shape
def test_degrees_of_freedom_are_the_trace_of_the_hat_matrix(family, shape):
    X, y = sample(family, shape)
    given = options(family, X, "sample_weight", "penalty_factor")
    weight, factor = given.values()
    sweep = jaxreg.sweep(X, y, LAMS, family=family, **given)
    A, expected = np.c_[np.ones(len(X)), X], []
    for lam, eta in zip(LAMS, sweep.decision_function(X), strict=True):
        curvature = reference.derivatives(family, eta.reshape(len(X), -1), y)[1]
        ridge = np.repeat(lam * np.r_[0, factor], curvature.shape[1])
        fit = np.einsum("i,ij,iab,ik->jakb", weight, A, curvature, A).reshape(len(ridge), -1)
        expected.append(np.trace(np.linalg.pinv(fit + np.diag(ridge), rcond=1e-11) @ fit))
    found = jaxreg.degrees_of_freedom(sweep, X, y, sample_weight=weight)
    assert_allclose(found, expected, rtol=1e-6)


def test_a_progress_bar_appears_only_on_request(capsys):
    X, y = sample("linear")
    jaxreg.sweep(X, y, LAMS)
    assert tuple(capsys.readouterr()) == ("", "")
    jaxreg.sweep(X, y, LAMS, progress=True)
    assert "/4" in capsys.readouterr().err
