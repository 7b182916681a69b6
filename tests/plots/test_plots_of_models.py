"""Descent, the learning curve, and fitted curves and boundaries."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
import showcase
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from showcase import LAMS, NAMES, X, Y, blank, drawn, legend, line, species, y
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures

import jaxreg
from jaxreg import plots

# Both maps give five features, as many as the showcase has, so that nothing new is compiled.
x, PLANE = X["plain"].to_numpy(), X[NAMES[:2]].to_numpy()
quadratic = PolynomialFeatures(2, include_bias=False).fit(PLANE)


def powers(x):
    return x[:, None] ** np.arange(1, 6)


def contours(ax):
    return [c.get_paths()[0].vertices for c in ax.collections if hasattr(c, "levels")]


def test_descent_draws_each_lams_costs_from_step_one():
    result = showcase.descent((10.0, 0.0, 1e4))
    ax = drawn(result.plot(blank()))
    assert legend(ax) == ["λ = 0", "λ = 10", "λ = 1e+04"]
    assert_array_equal(line(ax, "λ = 10"), [np.arange(1, 31), result.costs[0]])


def test_a_diverging_descent_is_named_and_leaves_its_start_in_view():
    result = showcase.descent(1.0, learning_rate=50.0)
    ax = drawn(result.plot(blank()))
    assert legend(ax) == ["λ = 1, diverges"] and ax.get_yscale() == "log"
    assert ax.get_ylim()[0] < result.costs[0] < ax.get_ylim()[1] < 1e8 * result.costs[0]


def test_many_descents_share_a_short_legend():
    one = showcase.descent(1.0)
    ax = one._replace(lam=np.arange(100.0), costs=np.tile(one.costs, (100, 1))).plot(blank())
    assert len(ax.lines) == 100 and len(legend(ax)) == 8 and legend(ax)[-1] == "λ = 99"


def test_the_learning_curve_ends_at_the_cross_validated_loss():
    cv, ax = showcase.targets(), blank()
    plots.learning_curve(X, Y, cv.best_lam, ax, sizes=[1, 0.5])
    rows, held_out = line(drawn(ax), "held out")
    assert_array_equal(rows, [16, 32])
    assert held_out[1] == pytest.approx(cv.mean_loss.min(axis=0).mean())


def test_each_size_is_a_fit_to_that_many_training_rows():
    # Whichever three of these four rows are taken, the losses must be those of one such choice.
    train, test = np.arange(4), np.arange(4, 40)
    ax = plots.learning_curve(X, y, 2.0, blank(), sizes=[0.75], cv=[(train, test)])
    found = [line(ax, f"λ = 2, {name}")[1][0] for name in ("training", "held out")]
    choices = []
    for dropped in train:
        kept = np.delete(train, dropped)
        squares = (Ridge(2.0).fit(X.iloc[kept], y[kept]).predict(X) - y) ** 2
        choices.append([squares[kept].mean(), squares[test].mean()])
    assert np.isclose(choices, found).all(axis=1).sum() == 1


def test_the_smallest_size_still_has_every_class():
    rare = np.where(np.arange(40) < 2, "rare", np.where(species == "c", "c", "other"))
    ax = plots.learning_curve(X, rare, 1.0, blank(), sizes=[0.01], cv=2, family="softmax")
    assert line(drawn(ax), "λ = 1, held out")[0] == [3] and "not converged" not in legend(ax)


def test_a_learning_curve_warns_of_and_marks_fits_that_did_not_converge():
    with pytest.warns(jaxreg.ConvergenceWarning, match="max_iter"):
        options = {"family": "softmax", "max_iter": 1}
        ax = plots.learning_curve(X, species, 1.0, blank(), sizes=[1], cv=2, **options)
    assert line(ax, "not converged")[0] == [20]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": [1, 2]}, "lam has 2 values"),
        ({"lam": -1}, "lam must not be negative"),
        ({"cv": "loo"}, "needs folds"),
        ({"sizes": [10, 20]}, "shares of the training rows"),
        ({"sizes": 0}, "sizes must be at least 1"),
    ],
)
def test_a_learning_curve_checks_its_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        plots.learning_curve(X, y, **options)


def test_fitted_curves_are_the_predictions_at_six_lams_from_least_to_most():
    sweep = jaxreg.sweep(powers(x), y, LAMS)
    ax = drawn(plots.fitted(sweep, X["plain"], y, blank(), transform=powers))
    assert len(legend(ax)) == 6 and legend(ax)[::5] == ["λ = 0", "λ = 1e+04"]
    grid, curve = line(ax, "λ = 0")
    assert grid[0] < x.min() and grid[-1] > x.max()
    assert_allclose(curve, np.polyval(np.polyfit(x, y, 5), grid), atol=1e-5)
    assert sorted(map(tuple, ax.collections[0].get_offsets())) == sorted(zip(x, y, strict=True))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("plain", "left")


def test_a_curve_that_swings_far_does_not_squash_the_data():
    fit = jaxreg.fit(powers(x), y)
    ax = plots.fitted(replace(fit, coef=fit.coef * 1e6), x, y, blank(), transform=powers)
    assert np.ptp(ax.get_ylim()) < 2 * np.ptp(y)


def test_one_of_several_targets_is_matched_by_name_and_drawn_at_its_own_lam():
    fit = jaxreg.fit(powers(x), Y, [1.0, 20.0, 300.0])
    ax = plots.fitted(fit, x, Y[Y.columns[::-1]], blank(), transform=powers, target="$x^$")
    grid, curve = line(drawn(ax), "λ = 300")
    assert_allclose(curve, fit.predict(powers(grid))[:, 2])
    assert set(ax.collections[0].get_offsets()[:, 1]) == set(Y["$x^$"])


def test_a_model_with_offsets_is_drawn_at_the_one_given():
    fit = jaxreg.fit(powers(x), y, offset=x)
    with pytest.raises(ValueError, match="pass offset="):
        plots.fitted(fit, x, y, blank(), transform=powers)
    grid, curve = line(plots.fitted(fit, x, y, blank(), transform=powers, offset=2), "λ = 1")
    assert_allclose(curve, powers(grid) @ fit.coef + fit.intercept + 2)


def unnamed(model):
    """The showcase's classifier, taking any five features."""
    return replace(model, _setup=model._setup._replace(feature_names=None))


def test_one_input_gives_a_logistic_probability_or_a_softmax_class():
    sweep = unnamed(showcase.separated())
    ax = drawn(plots.fitted(sweep, x, x > 0, blank(), transform=powers))
    grid, curve = line(ax, "λ = 10")
    assert_allclose(curve, sweep[0].predict_proba(powers(grid))[:, 1])
    assert legend(ax)[0] == "λ = 0, not converged" and "= True" in ax.get_ylabel()

    fit = unnamed(showcase.softmax()[0])
    grid, curve = line(drawn(plots.fitted(fit, x, species, blank(), transform=powers)), "λ = 10")
    assert_array_equal(fit.classes[curve.astype(int)], fit.predict(powers(grid)))


def test_a_logistic_boundary_is_where_the_classes_are_even():
    fit = unnamed(showcase.separated()[0])
    (points,) = contours(drawn(plots.fitted(fit, PLANE, x > 0, blank(), transform=quadratic)))
    assert_allclose(fit.predict_proba(quadratic.transform(points)), 0.5, atol=1e-3)


def test_softmax_boundaries_are_where_the_two_likeliest_classes_tie_and_miss_no_pair():
    coef = np.zeros((5, 3))
    coef[:2] = [[1, -1, 0], [-0.5, -0.5, 1]]
    fit = replace(unnamed(showcase.softmax()[0]), coef=coef, intercept=np.zeros(3))
    ax = drawn(plots.fitted(fit, PLANE, species, blank(), transform=quadratic))
    eta = np.concatenate(contours(ax)) @ coef[:2]
    assert_allclose(*np.sort(eta)[:, 1:].T, atol=0.03)
    assert set(eta.argmin(axis=1)) == {0, 1, 2}
    assert legend(ax)[:3] == [r"class \$a\$", "class _b", "class c"]


def test_a_lam_without_a_boundary_in_view_says_so():
    fit = replace(unnamed(showcase.separated()[0]), intercept=1e3)
    ax = plots.fitted(fit, PLANE, x > 0, blank(), transform=quadratic)
    assert legend(ax)[-1] == "λ = 10, none in view" and not contours(ax)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_transformer_fitted_to_a_frame_gets_a_frame_and_the_median_is_outlined(frame):
    raw = frame({"$a^$": PLANE[:, 0], "b": PLANE[:, 1]})
    features = PolynomialFeatures(2, include_bias=False).fit(raw)
    fit = jaxreg.fit(features.transform(raw), y)
    ax = drawn(plots.fitted(fit, raw, y, blank(), transform=features))
    (points,) = contours(ax)
    assert_allclose(fit.predict(quadratic.transform(points)), y.median(), atol=1e-3)
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"\$a^\$", "b")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"X": X}, ValueError, "one or two raw inputs"),
        ({"transform": None}, ValueError, "has 5 features.*as transform"),
        ({"transform": 2}, TypeError, "transform must be a function"),
        ({"y": y[:5]}, ValueError, "y has 5 rows but X has 40"),
        ({"offset": x}, ValueError, "offset must be one number"),
        ({"target": 0}, ValueError, "no columns"),
        ({"model": "cv"}, TypeError, "must be a Fit or a Sweep"),
    ],
)
def test_fitted_checks_its_arguments(arguments, error, message):
    good = {"model": showcase.linear().best, "X": x, "y": y, "transform": powers}
    with pytest.raises(error, match=message):
        plots.fitted(**good | arguments)


def test_fitted_asks_which_of_several_targets():
    with pytest.raises(ValueError, match="3 targets. Pick one"):
        plots.fitted(showcase.targets().best, x, Y, transform=powers)


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_theta_and_a_descent_are_drawn_with_their_familys_mean(family):
    x = np.arange(8.0)[:, None]
    y = np.array([0, 0, 1, 0, 1, 0, 1, 1 if family == "logistic" else 3])
    given = {"family": family} if family == "poisson" else {}
    found = jaxreg.gradient_descent(x, y, [1, 5], family=family, learning_rate=0.01, steps=50)
    theta = np.asarray(found.theta, float)
    for model, label in ((found, "λ = 5"), (found.theta[1], "θ"), (theta[1].tolist(), "θ")):
        side, curve = line(drawn(plots.fitted(model, x, y, blank(), **given)), label)
        assert_allclose(curve, reference.mean(family, theta[1, 0] + theta[1, 1] * side))
    with pytest.raises(ValueError, match=r"θ has shape \(2, 2\).*each θ on the same ax"):
        plots.fitted(found.theta, x, y + 0.5, blank())


def test_an_effect_of_nothing_looks_flat_beside_a_real_one():
    X = np.random.default_rng(0).normal(size=(50, 2))
    fit = jaxreg.fit(X, X.sum(axis=1), penalty_factor=[1, 1e9])
    real, none = (np.ptp(ax.get_ylim()) for ax in plots.effects(fit, X, figure=Figure()))
    assert none == pytest.approx(real / 10)
