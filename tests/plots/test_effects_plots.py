"""Effects with their bands, alone and in a grid."""

from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from showcase import blank, drawn, legend

import jaxreg
from jaxreg import Interaction, Polynomial, Smooth, Surface, plots

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.uniform(0, 3, (300, 7)), columns=["$t^$", "u", "v", "a", "b", "c", "_z"])
X["$by^$"] = rng.choice([f"_$level^$ {k}" for k in range(40)], 300)
X["emb"] = list(rng.normal(size=(300, 2)))
X.loc[:9, "u"], X.loc[20, "v"] = np.nan, 999
Y = np.c_[np.sin(2 * X["$t^$"]), X.a] + rng.normal(0, 0.3, (300, 2))
TERMS = [Smooth("$t^$", 6), Smooth("$t^$", 4, by="$by^$"), Smooth("$t^$", 4, by="_z")]
TERMS += [Surface("u", "v", 4), Polynomial("a", "b", "c"), Interaction("u", "v")]


@cache
def errors():
    return jaxreg.standard_errors(jaxreg.fit(X, Y, terms=TERMS, missing="mean"), X, Y)


def test_the_band_that_is_drawn_is_that_of_the_frame():
    ax = drawn(plots.effect(errors(), X, "$t^$", blank(), output=0, level=0.8))
    frame, corners = (
        errors().effect("$t^$", 0.8, output=0),
        ax.collections[0].get_paths()[0].vertices,
    )
    assert_allclose(ax.lines[0].get_ydata()[[0, -1]], frame.effect.iloc[[0, -1]])
    at_end = corners[corners[:, 0] == corners[:, 0].max(), 1]
    assert_allclose([at_end.min(), at_end.max()], frame[["low", "high"]].iloc[-1])
    assert ax.get_ylabel() == "centred contribution to η, for target 0 (80% band)"
    bars = plots.effect(errors(), X, "$by^$", blank(), output=1).collections[0].get_segments()
    top = errors().effect("$by^$", output=1).sort_values("effect").iloc[-1]
    assert_allclose(bars[0][:, 0], [top.low, top.high])


def test_the_grid_has_every_term_says_what_it_leaves_out_and_overlaps_nowhere():
    axes = plots.effects(errors(), X, output=0)
    figure = drawn(axes[0]).figure
    pyplot.close(figure)
    assert len(axes) == len(errors().fit.contributions(X)) == 9
    notes = " ".join(text for ax in axes if ax.get_legend() for text in legend(ax))
    for words in "commonest 10 of 40", "lowest of 40", "1 far row is", "10 incomplete", "band ±":
        assert words in notes
    boxes = [ax.get_tightbbox() for ax in axes]
    boxes += [text.get_window_extent() for text in figure.texts]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    for ax in axes:
        ticks = [tick.get_window_extent() for tick in ax.get_yticklabels()]
        assert not any(a.overlaps(b) for a, b in combinations(ticks, 2))


def test_a_tuning_is_drawn_centred_and_without_bands():
    rows = X[["a", "b"]].to_numpy()
    tuned = jaxreg.tune_penalties(rows, Y[:, 1], [0, 1])
    (ax,) = plots.effects(tuned, rows, [1], Figure())
    side, line = ax.lines[0].get_data()
    assert_allclose(line, (side - X.b.mean()) * tuned.best.coef[1])
    assert not ax.collections and plots.effect(tuned, rows, 0, blank()).get_xlabel() == "x0"


def test_what_cannot_be_drawn_leaves_no_figure():
    wide, before = rng.normal(size=(9, 40)), pyplot.get_fignums()
    fit = jaxreg.fit(wide, wide[:, 0])
    for call, message in [
        (lambda: plots.effects(fit, wide), "40 columns and terms.*names="),
        (lambda: plots.effects(fit, wide, [0], blank()), "figure must be"),
        (lambda: plots.effects(errors(), X), "output must be one of"),
        (lambda: plots.effects(errors(), X, output=0, level=95), "level must be"),
        (lambda: plots.effects(errors(), X, "size", output=0), "names names 'size'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert pyplot.get_fignums() == before
