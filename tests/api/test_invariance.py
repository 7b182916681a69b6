"""Changes to the data whose effect on the answer is known without solving anything."""

import copy

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from samples import (
    LAMS,
    any_best_lam,
    assert_same_model,
    each_family,
    each_shape,
    options,
    sample,
    thirds,
)

import jaxreg

pytestmark = any_best_lam


def assert_same_sweep(found, coef, intercept, X):
    assert found.converged.all()
    for i, fit in enumerate(found):
        assert_same_model((fit.coef, fit.intercept), (coef[i], intercept[i]), X, 2e-6)


@each_family
@each_shape
@pytest.mark.parametrize("standardize", [False, True])
def test_a_weight_equals_repeated_rows(family, shape, standardize):
    X, y = sample(family, shape)
    # As many rows vanish as are doubled, so both calls have the same shape.
    weight = np.ones(len(y), int)
    weight[-2:], weight[:2] = 0, 2
    rows = np.repeat(np.arange(len(y)), weight)
    given = {"family": family, "standardize": standardize}
    weighted = jaxreg.sweep(X, y, LAMS, sample_weight=weight, **given)
    repeated = jaxreg.sweep(X[rows], y[rows], LAMS, **given)
    assert_same_sweep(weighted, repeated.coef, repeated.intercept, X)


@each_family
def test_a_weight_equals_rows_repeated_within_their_fold(family):
    X, y = sample(family)
    weight = np.tile([0, 1, 2, 1], 15)
    rows = np.repeat(np.arange(60), weight)
    given = {"family": family, "standardize": True}
    weighted = jaxreg.cross_validate(X, y, LAMS, cv=thirds(X), sample_weight=weight, **given)
    repeated = jaxreg.cross_validate(X[rows], y[rows], LAMS, cv=thirds(X)[rows], **given)
    assert_allclose(weighted.loss, repeated.loss, rtol=1e-5)
    assert_allclose(weighted.mean_loss, repeated.mean_loss, rtol=1e-5)


@each_family
@pytest.mark.parametrize("size", [1e3, 1e9])
def test_a_row_without_weight_may_be_wild(family, size):
    X, y = sample(family)
    given = {"family": family, "sample_weight": np.arange(60) < 59, "cv": thirds(X)}
    tame = jaxreg.cross_validate(X, y, LAMS, **given)
    wild = jaxreg.cross_validate(np.r_[X[:59], size * X[59:]], y, LAMS, **given)
    assert_allclose(wild.loss, tame.loss, rtol=1e-5)
    assert_same_sweep(wild.sweep, tame.sweep.coef, tame.sweep.intercept, X)


@each_family
@each_shape
def test_shifting_columns_moves_only_the_intercept(family, shape):
    X, y = sample(family, shape)
    shift = np.resize([1e6, 0, -3e3], X.shape[1])
    plain, moved = (jaxreg.sweep(X, y, LAMS, family=family) for X in (X, X + shift))
    intercept = plain.intercept - np.tensordot(shift, plain.coef, (0, 1))
    assert_same_sweep(moved, plain.coef, intercept, X + shift)
    assert_allclose(moved.decision_function(X + shift), plain.decision_function(X), atol=1e-5)


@each_family
@each_shape
def test_the_order_of_rows_columns_and_lams_does_not_matter(family, shape):
    X, y = sample(family, shape)
    rows, columns, lams = map(np.random.default_rng(3).permutation, (*X.shape, len(LAMS)))
    labels = thirds(X)
    plain = jaxreg.cross_validate(X, y, LAMS, cv=labels, family=family)
    X = X[rows][:, columns]
    mixed = jaxreg.cross_validate(X, y[rows], LAMS[lams], cv=labels[rows], family=family)
    assert_equal(mixed.lams, LAMS[lams])
    assert_allclose(mixed.loss, plain.loss[:, lams], rtol=1e-5)
    assert (mixed.best_lam, mixed.best.lam) == (plain.best_lam, plain.best_lam)
    assert mixed.lam_1se == plain.lam_1se
    coef, intercept = plain.sweep.coef[lams][:, columns], plain.sweep.intercept[lams]
    assert_same_sweep(mixed.sweep, coef, intercept, X)


@each_family
@each_shape
def test_with_standardize_the_units_of_columns_do_not_matter(family, shape):
    X, y = sample(family, shape)
    unit = np.resize([1e-9, 1, 3e8], X.shape[1])
    plain, scaled = (
        jaxreg.sweep(X, y, LAMS, family=family, standardize=True) for X in (X, X * unit)
    )
    assert_allclose(scaled.decision_function(X * unit), plain.decision_function(X), atol=1e-5)


@each_family
@each_shape
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_weights_and_factors_trade_against_lam_and_are_never_rescaled(family, shape, size):
    X, y = sample(family, shape)
    (m, n), plain = X.shape, jaxreg.sweep(X, y, LAMS, family=family)
    for scaled in (
        jaxreg.sweep(X, y, LAMS * size, family=family, sample_weight=np.full(m, size)),
        jaxreg.sweep(X, y, LAMS / size, family=family, penalty_factor=np.full(n, size)),
    ):
        assert_same_sweep(scaled, plain.coef, plain.intercept, X)


@each_family
@each_shape
@pytest.mark.parametrize("standardize", [False, True])
def test_a_constant_column_gets_exactly_zero(family, shape, standardize):
    X, y = sample(family, shape)
    X[:, 2] = 0.1
    sweep = jaxreg.sweep(X, y, LAMS, family=family, standardize=standardize)
    assert sweep.converged.all() and not sweep.coef[:, 2].any()


@each_family
@each_shape
@pytest.mark.parametrize("order", "CF")
def test_the_callers_arrays_are_neither_changed_nor_kept(family, shape, order):
    X, y = sample(family, shape)
    given = options(family, X, "sample_weight", "offset", "penalty_factor")
    given |= {"X": np.asarray(X, order=order), "y": y, "lams": LAMS[::-1].copy()}
    before = copy.deepcopy(given)
    sweep = jaxreg.sweep(family=family, standardize=True, **given)
    assert_equal(given, before)
    for array in given.values():
        assert array.flags.writeable
        array[:] = 1
    assert_equal(sweep.lams, before["lams"])
    again = jaxreg.sweep(family=family, standardize=True, **before)
    assert_equal(sweep.coef, again.coef)


@pytest.mark.parametrize("cv", [3, "loo"])
def test_read_only_arrays_are_accepted(cv):
    X, y = sample("linear")
    given = {"X": X, "y": y, **options("linear", X, "sample_weight", "offset", "penalty_factor")}
    expected = jaxreg.cross_validate(cv=cv, **given).mean_loss
    for array in given.values():
        array.flags.writeable = False
    assert_equal(jaxreg.cross_validate(cv=cv, **given).mean_loss, expected)


def test_no_global_setting_is_left_changed():
    X, y = sample("logistic")
    before = dict(jax.config.values), np.geterr(), np.random.get_state()[1].tolist()
    jaxreg.cross_validate(X, y, LAMS, cv=3, family="logistic").best.predict_proba(X)
    with pytest.raises(ValueError, match="lam"):
        jaxreg.fit(X, y, -1)
    assert (dict(jax.config.values), np.geterr(), np.random.get_state()[1].tolist()) == before
    assert jax.numpy.asarray(X).dtype == np.float32


def test_float64_survives_a_float32_program_that_closed_over_x():
    X, y = sample("linear")
    expected = jaxreg.fit(X.copy(), y).coef
    program = jax.jit(lambda v: X @ v)
    program(np.ones(5, np.float32))
    assert_equal(jaxreg.fit(X, y).coef, expected)
