"""A few results, each fitted once, for the tests of reprs, tables and plots."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import jaxreg

# Names that HTML, matplotlib's legend and its mathematics would each take for their own.
NAMES = ["<b>age</b>", "_hidden", "$ per $1000", r"a\b^{", "plain"]
TARGETS = ["left", "_mid", "$x^$"]
# Unsorted, with a repeat and a zero.
LAMS = np.array([10, 0, 1e-2, 1e4, 1, 10, 100, 0.1])
RISING = np.array([1, 2, 7, 4, 0, 6, 3])

_rng = np.random.default_rng(0)
X = pd.DataFrame(_rng.normal(size=(40, 5)), columns=NAMES)
Y = pd.DataFrame(
    X.to_numpy() @ _rng.normal(size=(5, 3)) * [1, 0.4, 0.2] + _rng.normal(size=(40, 3)),
    columns=TARGETS,
)
y = Y["left"]
species = np.array(["$a$", "_b", "c"])[X["plain"].rank().astype(int) % 3]


@cache
def linear(**options):
    return jaxreg.cross_validate(X, y, LAMS, **options)


@cache
def targets(**options):
    return jaxreg.cross_validate(X, Y, LAMS, **options)


@cache
def softmax():
    return jaxreg.sweep(X, species, LAMS, family="softmax")


@cache
def separated():
    """The first column decides the label, so at λ = 0 there is no minimum."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxreg.ConvergenceWarning)
        result = jaxreg.sweep(X, X[NAMES[0]] > 0, LAMS, family="logistic")
    assert np.array_equal(result.converged, LAMS > 0)
    return result


@cache
def huge():
    """20,000 features and 2,000 targets, whose coefficients would fill 2.6 GB if expanded."""
    rng = np.random.default_rng(1)
    wide = rng.normal(size=(12, 20_000))
    wide[:, 12_345] *= 10
    return jaxreg.sweep(wide, rng.normal(size=(12, 2_000)), np.logspace(0, 7, 8))


@cache
def descent(lam, **options):
    return jaxreg.gradient_descent(X.to_numpy(), y.to_numpy(), np.array(lam), steps=30, **options)


@cache
def tuning(many=False):
    return jaxreg.tune_penalties(X, Y if many else y, ["<u>", "b", "b", "<u>", "<u>"])


@cache
def bootstrap(many=False):
    return jaxreg.bootstrap(X, Y if many else y, 1.0, draws=40)


@cache
def errors(many=False):
    return jaxreg.standard_errors((targets if many else linear)().best, X, Y if many else y)


@cache
def permutations(many=False):
    return jaxreg.permutation_test(X, Y if many else y, LAMS, permutations=3)


def blank():
    return FigureCanvasAgg(Figure(dpi=50)).figure.subplots()


def drawn(ax):
    """Bad mathematics, bad limits and missing glyphs come to light only when a figure is drawn."""
    ax.figure.canvas.draw()
    return ax


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def line(ax, label):
    """The x and y of the line with this label, or else with a label that starts with it."""
    lines = sorted(ax.lines, key=lambda line: len(line.get_label()))
    return np.array(next(line for line in lines if line.get_label().startswith(label)).get_data())
