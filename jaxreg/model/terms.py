"""Terms that make features from columns. Each is a change of basis, with a diagonal penalty."""

import numbers
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxreg.model.bases import DEGREE

MOST_SPLINES = 2000


def _check_whole(name: str, value: Any, least: int, most: float = np.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        limit = f"at least {least}" if most == np.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {limit}, but is {value}.")


def _check_columns(term: Any) -> None:
    for column in term.columns or [[]]:
        if isinstance(column, AnyTerm):
            raise TypeError(
                f"Terms do not nest: {type(term).__name__} takes columns' names or numbers, not "
                f"{column!r}. List each term on its own."
            )
        if not isinstance(column, tuple) and (np.ndim(column) or column is None):
            raise TypeError(
                f"{type(term).__name__} takes each column's name or number as an argument of its "
                "own, and not the values or a list."
            )


def _check_period(period: Any) -> None:
    if isinstance(period, bool) or not isinstance(period, numbers.Real):
        raise TypeError(
            f"Smooth's period must be a number in the column's units, such as 24, not {period!r}."
        )
    if not 0 < float(period) < np.inf:
        raise ValueError(f"Smooth's period must be positive and finite, but is {period}.")


@dataclass(frozen=True, repr=False)
class Smooth:
    """A smooth curve in place of a column: `size` cubic B-splines on equally spaced knots.

    λ weighs the second differences of their coefficients, so a large one leaves a straight line.
    The curve is straight beyond the data. A few far values do not set the knots, and each gets a
    height of its own. `standardize` leaves it alone.

    Args:
        period: The length of a cycle, such as 24 for hours. The curve's ends then meet, and a large
            λ leaves it flat.
        by: Another column, which stays. Each of its levels gets a curve, and all share one λ. A
            boolean column is levels. A numeric one multiplies the curve: its coefficient varies.

    >>> import jaxreg
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> jaxreg.fit(X, y, 1e12, terms=[jaxreg.Smooth(0)]).predict([[4]]).round(4)
    array([6.5])
    """

    column: Any
    size: int = 20
    period: float | None = field(default=None, kw_only=True)
    by: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_columns(self)
        _check_whole("Smooth's size", self.size, DEGREE + 1, MOST_SPLINES)
        if self.period is not None:
            _check_period(self.period)

    @property
    def columns(self) -> tuple[Any, ...]:
        return (self.column,) if self.by is None else (self.column, self.by)

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"Smooth({', '.join(given)})"


@dataclass(frozen=True)
class Surface:
    """A smooth surface in place of two columns: the products of `size` cubic B-splines of each.

    One λ weighs the second differences along each column, so a large one leaves the two straight
    lines and their product. Far values and `standardize` are treated as by `Smooth`.

    >>> import jaxreg
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1], [2, 2]], [0, 0, 0, 1, 4]
    >>> jaxreg.fit(X, y, terms=[jaxreg.Surface(0, 1)]).predict([[3, 2]]).round(4)
    array([6.])
    """

    first: Any
    second: Any
    size: int = 8

    def __post_init__(self) -> None:
        _check_columns(self)
        _check_whole("Surface's size", self.size, DEGREE + 1, int(MOST_SPLINES**0.5))

    @property
    def columns(self) -> tuple[Any, ...]:
        return self.first, self.second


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


AnyTerm = Smooth | Surface | Interaction | Polynomial
