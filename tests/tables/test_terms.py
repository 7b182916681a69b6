"""Smooths, interactions and polynomials, and a λ for each."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from routes import forced
from samples import any_best_lam, assert_solves, each_family, sample
from scipy import sparse
from scipy.interpolate import BSpline
from showcase import blank, drawn, legend
from sklearn.preprocessing import PolynomialFeatures

import jaxreg
from jaxreg import Interaction, Polynomial, Smooth, plots

pytestmark = any_best_lam
rng = np.random.default_rng(0)
AGE, U, V = rng.uniform(20, 70, 60), *rng.normal(size=(2, 60))
ZONE, KIND = rng.choice(["$e", "_n", "w"], 60), rng.choice(["a", "b"], 60)
TABLE = pd.DataFrame({"age": AGE, "zone": ZONE, "u": U, "kind": KIND, "v": V})
TERMS = [
    Smooth("age", 8),
    Interaction("zone", "u"),
    Interaction("zone", "kind"),
    Polynomial("v", "u"),
]


def p_spline(x, y, lam, size):
    """Eilers and Marx's normal equations, in the B-splines' own coefficients."""
    step = np.ptp(x) / (size - 3)
    knots = x.min() + step * np.arange(-3, size + 1)
    B = BSpline.design_matrix(x, knots, 3, extrapolate=True).toarray()
    D = np.diff(np.eye(size), 2, axis=0)
    return BSpline(knots, np.linalg.solve(B.T @ B + lam * D.T @ D, B.T @ y), 3)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("size, lam", [(4, 0.1), (20, 0.01), (20, 30), (90, 5)])
def test_a_smooth_is_a_p_spline_that_is_straight_beyond_the_data(size, lam, standardize):
    y = np.sin(AGE / 6) + U / 5
    fit = jaxreg.fit(AGE[:, None], y, lam, terms=[Smooth(0, size)], standardize=standardize)
    curve, inside = p_spline(AGE, y, lam, size), np.linspace(AGE.min(), AGE.max(), 50)
    assert fit.converged and len(fit.coef) == size - 1
    jaxreg.standard_errors(fit, AGE[:, None], y, kind="model")  # warns of no lack of rank
    assert_allclose(fit.predict(inside[:, None]), curve(inside), atol=1e-6)
    for end, far in (AGE.min(), -30), (AGE.max(), 200):
        assert_allclose(fit.predict([[far]]), curve(end) + (far - end) * curve(end, 1), atol=1e-4)


@each_family
def test_a_large_lam_leaves_the_unpenalised_straight_line(family):
    y = sample(family)[1]
    fit = jaxreg.fit(TABLE[["age"]], y, 1e12, family=family, terms=[Smooth("age")])
    line = reference.predictor(AGE[:, None], reference.solve(AGE[:, None], y, 0, family), None)
    assert_allclose(fit.decision_function(TABLE), line, atol=1e-5)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_polynomial_is_scikit_learns(standardize):
    y, powers = sample("logistic")[1], PolynomialFeatures(4, include_bias=False)
    given = {"family": "logistic", "standardize": standardize}
    fit = jaxreg.fit(TABLE[["u", "v"]], y, terms=[Polynomial("u", "v", degree=4)], **given)
    assert_solves(fit, powers.fit_transform(TABLE[["u", "v"]]), y, **given)
    assert fit.feature_names == powers.get_feature_names_out().tolist()


def test_an_interaction_is_the_products_of_the_features_and_only_numbers_are_scaled():
    y, zone, kind = (
        sample("linear")[1],
        pd.get_dummies(ZONE).to_numpy(float),
        np.c_[KIND == "a", KIND == "b"],
    )
    pairs = (zone[:, :, None] * kind[:, None]).reshape(60, -1)
    X = np.c_[zone, U, kind, V, zone * U[:, None], pairs, U * V]
    terms = [*TERMS[1:3], Interaction("u", "v")]
    fit = jaxreg.fit(TABLE.drop(columns="age"), y, terms=terms, standardize=True)
    factor = np.where(np.isin(X, [0, 1]).all(axis=0), 1, X.var(axis=0))
    assert_solves(fit, X, y, penalty_factor=factor)
    assert [fit.feature_names[j] for j in (7, 11, 16)] == ["zone[$e]:u", "zone[$e]:kind[b]", "u:v"]


@each_family
def test_the_contributions_sum_to_the_predictor_in_a_fit_and_its_file(family, tmp_path):
    y, X = sample(family)[1], TABLE.assign(age=np.where(U > 1, np.nan, AGE))
    fit = jaxreg.fit(X, y, family=family, terms=TERMS, missing="mean")
    jaxreg.save(fit, tmp_path / "fit")
    parts = jaxreg.load(tmp_path / "fit").contributions(X)
    assert list(parts) == ["age", "zone", "v, u", "kind", "zone:u", "zone:kind"]
    assert_allclose(sum(parts.values()) + fit.intercept, fit.decision_function(X), atol=1e-12)
    assert_allclose(parts["kind"][KIND == "b"][0], fit.coef[fit.feature_names.index("kind[b]")])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_plain_columns_contribute_their_product(form):
    X, Y = sample("linear", targets=2)
    fit = jaxreg.fit(X, Y)
    assert_allclose(fit.contributions(form(X))[3], X[:, [3]] * fit.coef[3])


@pytest.mark.parametrize("route", ["chosen", "matrix-free"])
@each_family
def test_each_term_and_column_of_levels_gets_its_own_lam(family, route):
    y, terms = sample(family)[1], TERMS[:2]
    with forced(route):
        tuned = jaxreg.tune_penalties(TABLE, y, family=family, terms=terms, cv=np.arange(60) % 3)
    assert list(tuned.lam_of) == ["(other)", "age", "kind", "zone", "zone:u"]
    assert tuned.converged and tuned.mean_loss < tuned.single_loss
    given = {
        "family": family,
        "terms": terms,
        "penalty_factor": tuned.lam_of,
        "cv": np.arange(60) % 3,
    }
    again = jaxreg.cross_validate(TABLE, y, [1.0], **given)
    assert tuned.mean_loss == pytest.approx(again.mean_loss[0], rel=1e-5)
    total = sum(tuned.contributions(TABLE).values()) + tuned.best.intercept
    assert_allclose(total, again.best.decision_function(TABLE), atol=1e-4)


@pytest.mark.parametrize(
    "groups",
    [
        {"levels": ["zone", "kind"], "numbers": [Smooth("age"), "u", 4]},
        {"age": "numbers", "zone": "levels", "u": "numbers", "kind": "levels", "v": "numbers"},
        ["numbers", "levels", "numbers", "levels", "numbers"],
    ],
    ids=["by group", "by column", "in order"],
)
def test_groups_of_columns_take_all_their_features(groups):
    tuned = jaxreg.tune_penalties(TABLE, U + V, groups, terms=TERMS[:1])
    assert tuned.membership.tolist() == [1] * 7 + [0] * 3 + [1, 0, 0, 1]


@pytest.mark.parametrize(
    "terms, message",
    [
        (lambda: [Smooth("agee")], "names 'agee'.*'age'"),
        (lambda: [Smooth("zone")], "needs numbers.*'zone'"),
        (lambda: [Smooth("age", 3)], "size must be from 4"),
        (lambda: [Smooth("flat")], "varies"),
        (lambda: [Smooth(["age", "u"])], "an argument of its own"),
        (lambda: [Polynomial("u", degree=2.5)], "degree must be a whole"),
        (lambda: [Polynomial()], "an argument of its own"),
        (lambda: [Smooth("u"), Polynomial("u", "v")], "'u' is in more than one"),
        (lambda: [Interaction("u", "u")], "twice"),
        (lambda: [Interaction("u", "v"), Interaction("v", "u")], "twice"),
        (lambda: ["age"], "terms must list"),
        (lambda: [Polynomial("age", "u", "v", degree=10**5)], "Making .* features of X needs"),
    ],
)
def test_a_bad_term_is_explained(terms, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxreg.fit(TABLE.assign(flat=1), U, terms=terms())


def test_effects_are_drawn_as_curves_dots_and_points():
    fit = jaxreg.fit(TABLE, np.sin(AGE / 6) + U, terms=TERMS)
    side, curve = drawn(plots.effect(fit, TABLE, "age", blank())).lines[0].get_data()
    assert_allclose(curve, fit.contributions(TABLE.iloc[[0] * 200].assign(age=side))["age"])
    ax = drawn(plots.effect(fit, TABLE, "zone", blank()))
    assert_allclose(ax.lines[0].get_xdata(), fit.coef[7:10])
    assert [tick.get_text() for tick in ax.get_yticklabels()] == [r"\$e", " _n", "w"]
    ax = drawn(plots.effect(fit, TABLE, Interaction("zone", "u"), blank()))
    side, line = ax.lines[2].get_data()
    assert len(legend(ax)) == 3
    assert_allclose(line, side * fit.coef[fit.feature_names.index("zone[w]:u")])
    assert len(drawn(plots.effect(fit, TABLE, "zone:kind", blank())).get_yticks()) == 6
    points = drawn(plots.effect(fit, TABLE, "u", blank())).collections[0]
    assert_allclose(points.get_array(), fit.contributions(TABLE)["v, u"])
    with pytest.raises(ValueError, match="name names 'size'"):
        plots.effect(fit, TABLE, "size", blank())


def test_a_smooth_predicts_the_crash_test_as_well_as_mgcv(read):
    stored = json.loads((Path(__file__).parent / "mgcv" / "mcycle.json").read_text())
    table, errors = read("real/mcycle.csv"), []
    folds = np.arange(len(table)) % stored["folds"]
    for k in range(stored["folds"]):  # As in mgcv, λ is chosen from the training rows alone.
        train, test = table[folds != k], table[folds == k]
        given = {"terms": [Smooth("times", stored["size"])], "cv": "loo"}
        fit = jaxreg.cross_validate(train[["times"]], train.accel, **given).best
        errors.extend((fit.predict(test) - test.accel) ** 2)
    print(np.mean(errors))
    assert np.mean(errors) <= 1.03 * min(stored["GCV.Cp"], stored["REML"])
