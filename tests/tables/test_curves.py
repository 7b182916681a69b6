"""Cycles, curves by a column and surfaces, against their normal equations in B-splines."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from samples import any_best_lam, each_family, sample
from scipy.interpolate import BSpline
from scipy.linalg import block_diag

import jaxreg
from jaxreg import Interaction, Smooth, Surface
from jaxreg.estimators import Ridge

pytestmark = any_best_lam
rng = np.random.default_rng(0)
HOUR, U, V = np.r_[0, rng.uniform(0, 24, 119)], *rng.normal(size=(2, 120))
DAY = rng.choice(["rest", "work"], 120)
TABLE = pd.DataFrame({"hour": HOUR, "day": DAY, "u": U, "v": V})
Y = np.sin(HOUR / 3.82) * (1 + (DAY == "work")) + np.tanh(U * V) + rng.normal(0, 0.2, 120)
DAYS = np.c_[DAY == "rest", DAY == "work"] * 1.0
TERMS = [Smooth("hour", 8, period=24, by="day"), Smooth("hour", 6), Surface("u", "v", 4)]


def splines(x, size):
    knots = x.min() + np.ptp(x) / (size - 3) * np.arange(-3, size + 1)
    return BSpline.design_matrix(x, knots, 3, extrapolate=True).toarray()


def roughness(size):
    differences = np.diff(np.eye(size), 2, axis=0)
    return differences.T @ differences


def around(x, size, period):
    """The cubic B-spline's own formula, by the distance around the circle to each knot."""
    away = np.abs((x[:, None] / period * size - np.arange(size) + size / 2) % size - size / 2)
    ring = np.eye(size)
    differences = np.roll(ring, 1, 0) - 2 * ring + np.roll(ring, -1, 0)
    return ((2 - away).clip(0) ** 3 - 4 * (1 - away).clip(0) ** 3) / 6, differences.T @ differences


def products(a, b):
    return (a[:, :, None] * b[:, None]).reshape(len(a), -1)


def no_constant(B, P):
    """The same with coefficients that sum to 0."""
    rest = np.linalg.svd(np.ones((1, len(P))))[2][1:].T
    return B @ rest, rest.T @ P @ rest


def fitted(B, P, lam):
    return B @ np.linalg.solve(B.T @ B + lam * P, B.T @ Y)


@pytest.mark.parametrize("size, lam", [(4, 1), (20, 0.01), (20, 1e9)])
def test_a_cycle_is_a_p_spline_on_a_circle(size, lam):
    fit = jaxreg.fit(HOUR[:, None], Y, lam, terms=[Smooth(0, size, period=24)])
    for turns in 0, -1, 1000:
        found = fit.predict(HOUR[:, None] + 24 * turns)
        assert_allclose(found, fitted(*around(HOUR, size, 24), lam), atol=1e-6)


@pytest.mark.parametrize("size, lam", [(4, 0.1), (8, 3)])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_surface_has_second_differences_along_each_column(size, lam, standardize):
    X, terms = np.c_[U, V], [Surface(0, 1, size)]
    fit = jaxreg.fit(X, Y, lam, terms=terms, standardize=standardize)
    P = np.kron(roughness(size), np.eye(size)) + np.kron(np.eye(size), roughness(size))
    B = products(splines(U, size), splines(V, size))
    assert_allclose(fit.predict(X), fitted(B, P, lam), atol=1e-6)
    assert fit.feature_names[:4] == ["x0[line]", "x1[line]", "x0, x1[product]", "x0, x1[curve 1]"]


def test_a_large_lam_leaves_a_surface_its_lines_and_their_product_even_beyond_the_data():
    fit = jaxreg.fit(TABLE[["u", "v"]], Y, 1e12, terms=[Surface("u", "v")])
    theta = np.linalg.lstsq(np.c_[U**0, U, V, U * V], Y)[0]
    assert_allclose(fit.predict([[9, -7]]), theta @ [1, 9, -7, -63], rtol=1e-5)
    along = jaxreg.fit(np.c_[U, V], 3 * U, terms=[Surface(0, 1)])
    assert_allclose(along.coef[1:], 0, atol=1e-6)


@pytest.mark.parametrize("period", [None, 24])
@pytest.mark.parametrize("by", ["day", "u"])
def test_a_smooth_by_a_column_is_a_curve_times_each_of_its_features(by, period):
    own = (splines(HOUR, 9), roughness(9)) if period is None else around(HOUR, 9, period)
    (B, P), Z = no_constant(*own), DAYS if by == "day" else U[:, None]
    A = np.c_[U**0, Z, products(Z, B)]
    P = block_diag(0, np.eye(Z.shape[1]), *[P] * Z.shape[1])
    X = TABLE[["hour", by]]
    fit = jaxreg.fit(X, Y, 2.0, terms=[Smooth("hour", 9, period=period, by=by)])
    assert_allclose(fit.predict(X), fitted(A, P, 2.0), atol=1e-6)
    assert list(fit.contributions(X)) == [f"hour:{by}", by]


@pytest.mark.parametrize("gap", [False, True])
@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_boolean_by_is_levels(table, gap):
    works = [None if gap and k < 9 else bool(day == "work") for k, day in enumerate(DAY)]
    words = table({"hour": HOUR, "day": [{True: "b", False: "a"}.get(own) for own in works]})
    flags, terms = table({"hour": HOUR, "day": works}), [Smooth("hour", 6, by="day")]
    fit = jaxreg.fit(flags, Y, terms=terms)
    assert_allclose(fit.predict(flags), jaxreg.fit(words, Y, terms=terms).predict(words))
    assert fit.feature_names[5] == "hour[line]:day[True]"


@each_family
@pytest.mark.parametrize("beside", [[], [Smooth("hour", 5)], [Smooth("hour", 5, by="half")]])
def test_rare_rowless_and_unseen_levels_leave_nothing_undetermined(family, beside):
    y = sample(family)[1]
    day = pd.Categorical(["once", "twice", "twice", *["work"] * 57])
    X = pd.DataFrame({"hour": HOUR[:60], "day": day.add_categories("never")})
    X["half"] = np.tile(["a", "b"], 30)
    fit = jaxreg.fit(X, y, family=family, terms=[Smooth("hour", 6, by="day"), *beside])
    assert fit.converged and np.isfinite((errors := jaxreg.standard_errors(fit, X, y)).coef).all()
    new = X[:4].assign(day="new")
    with pytest.warns(UserWarning, match="not seen"):
        assert not fit.contributions(new)["hour:day"].any()
        assert np.isfinite(errors.interval_at(new)).all()


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_folds_may_hold_out_a_whole_level_that_has_a_shared_curve_to_fall_back_on(family):
    X = pd.DataFrame({"hour": HOUR, "day": np.tile(["a", "b", "c"], 40)})
    y, terms = Y if family == "linear" else Y > 0, [Smooth("hour", 6, by="day"), Smooth("hour", 6)]
    found = jaxreg.cross_validate(X, y, cv=3, groups=X.day, family=family, terms=terms)
    assert found.converged.all()


def test_origins_and_rows_without_weight_change_nothing():
    fit = jaxreg.fit(TABLE, Y, terms=TERMS)
    moved = TABLE.assign(hour=HOUR + 1.7e6, u=1e5 + 30 * U)
    wild = pd.concat([moved, moved[:5].assign(hour=-1e9, u=np.arange(5), day="odd")])
    weight = np.r_[np.ones(120), np.zeros(5)]
    again = jaxreg.fit(wild, np.r_[Y, Y[:5]], terms=TERMS, sample_weight=weight)
    assert_allclose(again.predict(moved), fit.predict(TABLE), atol=1e-6)


def test_a_far_value_does_not_set_the_knots_of_a_surface_or_of_curves_by_level():
    terms = [Smooth("hour", 8, by="day"), Surface("u", "v", 5)]
    X = pd.concat([TABLE, TABLE[1:3].assign(hour=[999, 5], v=[0, -999])])
    fit = jaxreg.fit(X, np.r_[Y, 50, -50], terms=terms)
    assert {"v[at -999]", "hour[at 999]:day[rest]"} <= set(fit.feature_names)
    assert_allclose(fit.predict(TABLE), jaxreg.fit(TABLE, Y, terms=terms).predict(TABLE), atol=0.01)


def test_with_gaps_each_term_has_a_key_a_lam_and_a_place_in_the_file(tmp_path):
    X = TABLE.assign(hour=np.where(U > 1, np.nan, HOUR), v=np.where(U < -1, np.nan, V))
    terms = [*TERMS, Interaction("u", "v")]
    tuned = jaxreg.tune_penalties(X, Y, terms=terms, missing="mean")
    assert list(tuned.lam_of) == ["day", "hour", "hour:day", "u, v", "u:v"]
    by_term = dict(zip(TERMS, map(tuned.lam_of.get, ["hour:day", "hour", "u, v"]), strict=True))
    model = Ridge(1.0, terms=terms, missing="mean", penalty_factor=tuned.lam_of | by_term)
    jaxreg.save(tuned.best, tmp_path / "fit")
    parts = jaxreg.load(tmp_path / "fit").contributions(X)
    assert_allclose(sum(parts.values()) + tuned.best.intercept, model.fit(X, Y).predict(X), 1e-4)
    assert tuned.best.feature_names.count("hour[missing]") == 1


@pytest.mark.parametrize(
    "terms, message",
    [
        (lambda: [Smooth("hour", period=0)], "period must be positive"),
        (lambda: [Smooth("hour", period="24h")], "period must be a number"),
        (lambda: [Smooth("whole", period=1)], "same point of the cycle"),
        (lambda: [Smooth("hour", by="dya")], "names 'dya'"),
        (lambda: [Smooth("hour", by="hour")], "twice"),
        (lambda: [Smooth("hour", by=["day"])], "an argument of its own"),
        (lambda: [Smooth("day", by="hour")], "needs numbers.*'day'"),
        (lambda: [Smooth("u", by="day"), Smooth("u", 9, by="day")], "twice"),
        (lambda: [Smooth("u", by="day"), Interaction("day", "u")], "Keep the Smooth"),
        (lambda: [Surface("u", "day")], "holds levels.*Smooth's by"),
        (lambda: [Surface("u", "flat")], "every value of 'flat' is 1"),
        (lambda: [Surface("u", "v", 45)], "from 4 to 44"),
        (lambda: [Surface("u", "v"), Smooth("v")], "'v' is in more than one"),
    ],
)
def test_a_bad_term_is_explained(terms, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxreg.fit(TABLE.assign(flat=1, whole=np.arange(120) % 7), Y, terms=terms())


@pytest.mark.parametrize("cv", [5, "reml"])
def test_bike_rentals_are_predicted_as_well_as_by_mgcv(read, cv):
    table = read("bikeshare.csv").astype({"workingday": "category"})
    X, y = table[["hr", "workingday", "temp", "hum", "day", "weathersit"]], np.log(table.bikers)
    terms = [Smooth("hr", period=24, by="workingday"), Surface("temp", "hum"), Smooth("day")]
    held = np.arange(len(X)) % 5 == 0
    X = X.astype({"weathersit": "category"})
    fit = jaxreg.tune_penalties(X[~held], y[~held], terms=terms, cv=cv).best
    assert np.mean((fit.predict(X[held]) - y[held]) ** 2) == pytest.approx(0.163, rel=0.02)
