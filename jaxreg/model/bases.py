"""The features that terms make of numbers, scaled so that their penalty is diagonal."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from jaxreg.runtime.arrays import Host

DEGREE = 3  # of a smooth's B-splines
# The height of a far value's feature, beside which the smooth's λ hardly restrains it.
FAR_HEIGHT = 1e3
# The height of a penalised line, over that of the smoothest curve.
LINE_HEIGHT = 2


def spline_basis(size: int) -> Host:
    """(size, size − 1): the B-splines' coefficients for a free straight line, and then for curves
    whose squared coefficients sum to the squared second differences. The smoothest come first.
    """
    _, values, vectors = np.linalg.svd(np.diff(np.eye(size), 2, axis=0), full_matrices=False)
    return np.column_stack([np.linspace(-1, 1, size), (vectors.T / values)[:, ::-1]])


def spline_features(x: Host, low: float, high: float, basis: Host, far: Sequence[float]) -> Host:
    """(rows, size − 1 + far values), for knots from `low` to `high`. The curve goes straight on.

    But a `far` value would tilt that line, and with it the curve. So on its side the curve stays
    level, and it gets a feature that peaks there and falls to 0 at its neighbours.
    """
    from scipy.interpolate import BSpline

    spans, corners = len(basis) - DEGREE, np.sort([low, high, *far])
    curves = BSpline(np.arange(-DEGREE, len(basis) + 1.0), basis, DEGREE)
    place = (x - low) / (high - low) * spans
    place = place.clip(0 if corners[0] < low else -np.inf, spans if corners[-1] > high else np.inf)
    inside = place.clip(0, spans)
    features, beyond = curves(inside), np.flatnonzero(place != inside)
    features[beyond] += (place - inside)[beyond, None] * curves(inside[beyond], 1)
    peaks = [np.interp(x, corners, FAR_HEIGHT * (corners == value)) for value in far]
    return np.column_stack([features, *peaks]) if peaks else features


def cyclic_basis(size: int) -> Host:
    """(size + 3, size − 1): the same for B-splines around a circle, where there is no line.

    The first B-splines come again at the end, so that `spline_features` closes the curve.
    """
    ring = np.eye(size)
    _, values, vectors = np.linalg.svd(np.roll(ring, 1, 0) - 2 * ring + np.roll(ring, -1, 0))
    return (vectors[:-1].T / values[:-1])[np.arange(size + DEGREE) % size, ::-1]


def with_tall_line(basis: Host) -> Host:
    """A `spline_basis` whose line, where it is penalised, is held less than any of its curves."""
    line, curve = np.linalg.norm(basis[:, :2], axis=0)
    return np.column_stack([basis[:, 0] * (LINE_HEIGHT * curve / line), basis[:, 1:]])


def surface_features(first: Host, second: Host, basis: Host) -> Host:
    """(rows, size² − 1), from two columns' `spline_features` in one `basis`, without far values.

    The two lines and their product come first. The squares of the other coefficients sum to the
    squared second differences along each column, of the products of the B-splines.
    """
    lengths = np.r_[np.sqrt(len(basis)), np.linalg.norm(basis, axis=0)]
    roughness = np.r_[0, 0, lengths[2:] ** -2]
    penalty = np.add.outer(roughness, roughness)
    heights = np.outer(lengths, lengths) * np.sqrt(penalty)
    heights[:2, :2] = 1
    order = np.argsort(penalty.T, axis=None, kind="stable")[1:]
    j, i = np.divmod(order, len(basis))
    first, second = (np.vstack([np.ones(len(x)), x.T]) for x in (first, second))
    return (first[i] * second[j] / heights[i, j, None]).T


def monomials(count: int, degree: int) -> list[tuple[int, ...]]:
    """Each as the numbers of its factors, by rising degree."""
    degrees = range(1, degree + 1)
    return [each for d in degrees for each in combinations_with_replacement(range(count), d)]


def polynomial_features(columns: list[Host], degree: int) -> Host:
    places = {each: j for j, each in enumerate(monomials(len(columns), degree))}
    features = np.empty((len(columns[0]), len(places)), order="F")
    for (*rest, last), j in places.items():
        features[:, j] = columns[last] * (features[:, places[tuple(rest)]] if rest else 1)
    return features
