"""Terms that make features from columns. Each is a change of basis, with a diagonal penalty."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from jaxreg.runtime.arrays import Host

DEGREE = 3  # of a smooth's B-splines
MOST_SPLINES = 2000
# The height of a far value's feature, beside which the smooth's λ hardly restrains it.
FAR_HEIGHT = 1e3


def _check_whole(name: str, value: Any, least: int, most: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        limit = f"at least {least}" if most == np.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {limit}, but is {value}.")


def _check_columns(term: Any) -> None:
    for column in term.columns or [[]]:
        if isinstance(column, Smooth | Interaction | Polynomial):
            raise TypeError(
                f"Terms do not nest: {type(term).__name__} takes columns' names or numbers, not "
                f"{column!r}. List each term on its own."
            )
        if not isinstance(column, tuple) and (np.ndim(column) or column is None):
            raise TypeError(
                f"{type(term).__name__} takes each column's name or number as an argument of its "
                "own, and not the values or a list."
            )


@dataclass(frozen=True)
class Smooth:
    """A smooth curve in place of a column: `size` cubic B-splines on equally spaced knots.

    λ weighs the second differences of their coefficients, so a large one leaves a straight line.
    The curve is straight beyond the data. A few far values do not set the knots, and each gets a
    height of its own. `standardize` leaves it alone.

    >>> import jaxreg
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> jaxreg.fit(X, y, 1e12, terms=[jaxreg.Smooth(0)]).predict([[4]]).round(4)
    array([6.5])
    """

    column: Any
    size: int = 20

    def __post_init__(self) -> None:
        _check_columns(self)
        _check_whole("Smooth's size", self.size, DEGREE + 1, MOST_SPLINES)

    @property
    def columns(self) -> tuple[Any, ...]:
        return (self.column,)


@dataclass(frozen=True)
class Interaction:
    """The products of two columns' features, beside the columns themselves."""

    first: Any
    second: Any

    def __post_init__(self) -> None:
        _check_columns(self)

    @property
    def columns(self) -> tuple[Any, ...]:
        return self.first, self.second


@dataclass(frozen=True, init=False, repr=False)
class Polynomial:
    """All monomials of some columns up to `degree`, in place of the columns.

    >>> import jaxreg
    >>> X, y = [[0, 1], [1, 0], [2, 2]], [1, 3, 2]
    >>> jaxreg.fit(X, y, terms=[jaxreg.Polynomial(0, 1, degree=2)]).feature_names
    ['x0', 'x1', 'x0^2', 'x0 x1', 'x1^2']
    """

    columns: tuple[Any, ...]
    degree: int

    def __init__(self, *columns: Any, degree: int = 2) -> None:
        vars(self).update(columns=columns, degree=degree)
        _check_columns(self)
        _check_whole("Polynomial's degree", degree, 1)

    def __repr__(self) -> str:
        return f"Polynomial({', '.join(map(repr, self.columns))}, degree={self.degree})"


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
