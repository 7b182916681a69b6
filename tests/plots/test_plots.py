"""The coefficient paths, the validation curve, and what all plots share."""

import importlib
import sys
import tracemalloc
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
import showcase
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from showcase import LAMS, NAMES, RISING, blank, drawn, legend, line

from jaxreg import plots

# NAMES as they must be given to matplotlib, to be shown as they are.
LABELS = ["<b>age</b>", " _hidden", r"\$ per \$1000", r"a\b^{", "plain"]


def band(ax, which=0):
    """The lower and upper edges of a filled band, from left to right."""
    x, y = ax.collections[which].get_paths()[0].vertices.T
    return np.array([(y[x == at].min(), y[x == at].max()) for at in np.unique(x)]).T


def on_page(ax, lams):
    """Where these λ lie, from 0 at the left edge to 1 at the right."""
    points = ax.transData.transform(np.column_stack([lams, np.ones(len(lams))]))
    return ax.transAxes.inverted().transform(points)[:, 0]


@pytest.fixture
def screenless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def test_plot_opens_a_new_figure_unless_it_is_given_axes(screenless):
    cv, ax = showcase.linear(), blank()
    results = cv, cv.sweep, showcase.descent(1.0)
    assert all(result.plot(ax) is ax for result in results) and not pyplot.get_fignums()
    assert len({result.plot().figure for result in results}) == len(pyplot.get_fignums()) == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda cv: plots.paths(cv), TypeError, "must be a Sweep.*as .sweep"),
        (lambda cv: plots.paths(cv.sweep, features=["nope"]), ValueError, "features must be one"),
        (lambda cv: plots.paths(cv.sweep, output=0), ValueError, "has neither"),
        (lambda cv: plots.paths(showcase.softmax(), output=0), ValueError, "one of '.a.', '_b'"),
        (lambda cv: plots.validation_curve(cv.sweep), TypeError, "must be a CrossValidation"),
        (lambda cv: plots.validation_curve(cv, show="score"), ValueError, "needs a metric"),
        (lambda cv: plots.validation_curve(cv, show="both"), ValueError, "'loss' or 'score'"),
        (lambda cv: plots.validation_curve(cv, target=0), ValueError, "no columns"),
        (lambda cv: plots.validation_curve(showcase.targets(), target=3), ValueError, "'left'"),
        (lambda cv: plots.descent(cv), TypeError, "must be a Descent"),
        (lambda cv: cv.plot(np.array([blank()])), TypeError, "ax must be one matplotlib Axes"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_figure(screenless, call, error, message):
    with pytest.raises(error, match=message):
        call(showcase.linear())
    assert not pyplot.get_fignums()


def test_without_matplotlib_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "jaxreg.plots")
    with pytest.raises(ImportError, match="pip install matplotlib"):
        importlib.import_module("jaxreg.plots")


def test_each_path_is_its_features_coefficient_along_rising_lam():
    sweep = showcase.linear().sweep
    ax = drawn(sweep.plot(blank()))
    for label, coef in zip(LABELS, sweep.coef.T, strict=True):
        assert_array_equal(line(ax, label)[0], np.unique(LAMS))
        assert_allclose(line(ax, label)[1], coef[RISING])


def test_names_stay_text_even_in_a_legend_that_the_user_redraws():
    ax = showcase.linear().sweep.plot(blank())
    assert sorted(legend(ax)) == sorted(LABELS)
    renderer = drawn(ax).figure.canvas.get_renderer()
    for text in ax.legend().get_texts():
        name = NAMES[LABELS.index(text.get_text())]
        font, shown = text.get_fontproperties(), name if name[0] != "_" else f" {name}"
        width = renderer.get_text_width_height_descent(shown, font, ismath=False)[0]
        assert text.get_window_extent(renderer).width == pytest.approx(width)


def test_names_are_not_escaped_where_mathematics_is_switched_off():
    with matplotlib.rc_context({"text.parse_math": False}):
        assert "$ per $1000" in legend(showcase.linear().sweep.plot(blank()))


def test_zero_has_a_place_of_its_own_on_an_axis_that_is_otherwise_logarithmic():
    places = on_page(drawn(showcase.linear().plot(blank())), [0, 1e-2, 1e-1, 1, 10, 1e4])
    assert 0 <= places[0] < places[1] - 0.05 and places[1] < 0.3 and 0.9 < places[-1] <= 1
    assert_allclose(np.diff(places[1:-1]), places[2] - places[1])


def test_overlaid_grids_are_all_in_view():
    sweep = showcase.linear().sweep
    ax = replace(sweep, lams=(LAMS + 1) * 1e3).plot(blank())
    assert ax.get_xscale() == "log"
    places = on_page(drawn(sweep.plot(ax)), [0, 1e7])
    assert 0 <= places[0] < 0.1 and 0.9 < places[1] <= 1


@pytest.mark.parametrize("lam", [0.0, 3.0])
def test_a_single_lam_is_drawn_as_points(lam):
    cv, lams = showcase.linear(), np.full(len(LAMS), lam)
    for result in replace(cv.sweep, lams=lams), replace(cv, lams=lams, best_lam=lam, lam_1se=lam):
        ax = drawn(result.plot(blank()))
        assert ax.lines[0].get_marker() == "o" and 0 < on_page(ax, [lam])[0] < 1


def test_features_picks_which_paths_are_named():
    sweep = showcase.linear().sweep
    ax = plots.paths(sweep, blank(), features=["plain", 0])
    assert legend(ax) == ["plain", "<b>age</b>", "3 others"]
    grey = line(ax, "3 others")[1].reshape(3, -1)
    assert_allclose(grey[:, :-1], sweep.coef[RISING, 1:4].T)


@pytest.mark.parametrize(
    ("make", "label"), [(showcase.softmax, "_b"), (lambda: showcase.targets().sweep, "_mid")]
)
def test_several_outputs_are_pooled_unless_one_is_picked(make, label):
    sweep = make()
    coef = np.array([sweep[i].coef[4] for i in RISING])
    pooled, one = sweep.plot(blank()), drawn(plots.paths(sweep, blank(), output=label))
    assert_allclose(line(pooled, "plain")[1], np.linalg.norm(coef, axis=1) / np.sqrt(3))
    assert_allclose(line(one, "plain")[1], coef[:, 1])
    assert "RMS" in pooled.get_ylabel() and label in one.get_ylabel()


def test_a_fit_that_did_not_converge_is_marked_and_does_not_set_the_view():
    sweep = showcase.separated()
    coef = sweep.coef.copy()
    coef[~sweep.converged] *= 1e6
    ax = drawn(replace(sweep, _coef=coef).plot(blank()))
    assert_array_equal(line(ax, "not converged")[0], [0])
    assert 1 < ax.get_ylim()[1] / coef[sweep.converged].max() < 1.2


def test_a_huge_sweep_is_drawn_with_few_artists_and_without_expanding_it():
    sweep, ax = showcase.huge(), blank()
    tracemalloc.start()
    try:
        sweep.plot(ax)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 150e6
    assert legend(drawn(ax))[0] == "x12345" and len(legend(ax)) == 9 and len(ax.lines) < 12
    assert "all 19,993 others" in legend(ax) and "of 2,000 targets" in ax.get_ylabel()


def test_the_bands_hold_the_features_that_are_not_named():
    sweep = showcase.huge()
    ax = plots.paths(sweep, blank(), features="x12345", output=7)
    rest = np.delete(sweep[2].coef[:, 7], 12_345)
    assert_allclose(band(ax, 0)[:, 2], [rest.min(), rest.max()])
    assert_allclose(band(ax, 1)[:, 2], np.percentile(rest, [5, 95]))


def test_the_validation_curve_has_its_band_the_training_loss_and_both_lams():
    cv = showcase.linear()
    ax, mean, error = drawn(cv.plot(blank())), cv.mean_loss[RISING], cv.std_error[RISING]
    assert_allclose(line(ax, "held out")[1], mean)
    assert_allclose(band(ax), [mean - error, mean + error])
    assert_allclose(line(ax, "training")[1], cv.sweep.train_loss[RISING])
    assert line(ax, "best_lam")[0][0] == cv.best_lam < cv.lam_1se == line(ax, "lam_1se")[0][0]
    assert ax.get_ylabel() == "squared error"


def test_a_metric_is_drawn_in_place_of_the_loss_with_its_own_band():
    cv = showcase.linear(metric="r2")
    ax, mean = drawn(cv.plot(blank())), cv.mean_score[RISING]
    error = cv.score[:, RISING].std(axis=0, ddof=1) / np.sqrt(5)
    assert_allclose(band(ax), [mean - error, mean + error])
    assert ax.get_ylabel() == "r2" and "training" not in legend(ax)
    loss = plots.validation_curve(cv, blank(), show="loss")
    assert_allclose(line(loss, "held out")[1], cv.mean_loss[RISING])


def test_what_was_not_computed_is_not_drawn():
    cv = showcase.linear(metric="r2", cv="loo", refit=False)
    assert not drawn(cv.plot(blank())).collections
    loss = plots.validation_curve(cv, blank(), show="loss")
    assert "training" not in legend(loss)
    assert_allclose(np.diff(band(loss), axis=0)[0], 2 * cv.std_error[RISING])


def test_several_targets_are_averaged_and_their_lams_counted():
    cv = showcase.targets()
    ax, by_fold = drawn(cv.plot(blank())), cv.loss[:, RISING].mean(axis=2)
    mean, error = by_fold.mean(axis=0), by_fold.std(axis=0, ddof=1) / np.sqrt(5)
    assert_allclose(band(ax), [mean - error, mean + error])
    for bars, chosen in zip(ax.patches, (cv.best_lam, cv.lam_1se), strict=True):
        heights, edges, _ = bars.get_data()
        assert_allclose(3 * heights / heights.sum(), np.histogram(chosen, edges)[0])


def test_a_lam_shared_by_the_targets_is_one_line():
    cv = showcase.targets(per_target=False)
    ax = cv.plot(blank())
    assert line(ax, "best_lam")[0][0] == cv.best_lam and not ax.patches


def test_target_picks_one_curve_and_its_lam():
    cv = showcase.targets()
    ax = drawn(plots.validation_curve(cv, blank(), target="$x^$"))
    assert_allclose(line(ax, "held out")[1], cv.mean_loss[RISING, 2])
    assert line(ax, "best_lam")[0][0] == cv.best_lam[2]


@pytest.mark.parametrize("wild", [1e5, 1e250, np.inf, np.nan])
@pytest.mark.parametrize("converged", [True, False])
def test_a_wild_loss_does_not_hide_the_minimum(wild, converged):
    cv = showcase.linear()
    status = cv.converged & ((LAMS > 0) | converged)
    cv = replace(cv, mean_loss=np.where(LAMS > 0, cv.mean_loss, wild), converged=status)
    ax = drawn(cv.plot(blank()))
    points = ax.transData.transform([(1, cv.mean_loss[i]) for i in (4, 3)])
    low, high = ax.transAxes.inverted().transform(points)[:, 1]
    assert 0 < low < high - 0.05 < 0.95
    assert ("not converged" in legend(ax)) != converged
