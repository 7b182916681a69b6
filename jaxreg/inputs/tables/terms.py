"""Check the caller's terms against a table, and place their knots."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np

from jaxreg.design.columns import Collect, are_constant, bulk
from jaxreg.inputs import frames
from jaxreg.inputs.tables.columns import Column
from jaxreg.inputs.tables.encoding import place_of
from jaxreg.inputs.tables.parts import Term
from jaxreg.model.bases import cyclic_basis, spline_basis, with_tall_line
from jaxreg.model.terms import AnyTerm, Interaction, Polynomial, Smooth, Surface
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed

# A level with fewer rows has its line penalised, as a free one would follow their noise.
ROWS_FOR_A_LINE = 20


def as_terms(terms: Any) -> list[Any]:
    terms = [] if terms is None else list(terms) if isinstance(terms, list | tuple) else [terms]
    for term in terms:
        if not isinstance(term, AnyTerm):
            raise TypeError(
                "terms must list jaxreg.Smooth, Surface, Interaction or Polynomial objects, not "
                f"{term!r}."
            )
    return terms


def boolean_by(terms: list[Any], X: Any) -> list[int]:
    """The places of a frame's boolean columns that a smooth takes as levels."""
    found = []
    for term in (term for term in terms if isinstance(term, Smooth) and term.by is not None):
        frame = nw.from_native(X, eager_only=True)
        j = place_of(repr(term), term.by, frame.columns)
        found += [j] * frames.is_boolean(frame.get_column(frame.columns[j]))
    return found


@dataclass
class TermFitter:
    """A table's columns and their cleaned values, of which the `counted` rows have weight."""

    columns: list[Column]
    values: list[Any]
    counted: Host
    collect: Collect

    def fitted(self, terms: list[Any], fit_intercept: Any) -> list[Term]:
        found = [self._alone(term) for term in terms]
        _refuse_repeats(terms, found, [column.name for column in self.columns])
        for k, (term, own) in enumerate(zip(terms, found, strict=True)):
            if own.margins and own.by is None and not fit_intercept:
                self._require_constant(term)
            if own.kind == "smooth" and own.by is not None:
                before = found[:k] + [other for other in found[k:] if not other.is_product]
                found[k] = own._replace(free_lines=self._free_lines(own, before))
        return found

    def _alone(self, term: Any) -> Term:
        names = [column.name for column in self.columns]
        places = [place_of(repr(term), name, names) for name in term.columns]
        if len(set(places)) < len(places):
            raise ValueError(
                f"{term!r} names a column twice. For its powers, use Polynomial's degree."
            )
        if isinstance(term, Interaction):
            return Term("interaction", places)
        for k, column in enumerate(self.columns[j] for j in places):
            if column.length or not (column.levels is None or (k and isinstance(term, Smooth))):
                held = "lists" if column.length else "levels"
                hint = " For a curve by level, use Smooth's by." * (len(places) == 2)
                raise TypeError(
                    f"{term!r} needs numbers, but X's column {column.name!r} holds {held}."
                    + hint * (held == "levels")
                )
        if isinstance(term, Polynomial):
            return Term("polynomial", places, int(term.degree))
        if isinstance(term, Surface):
            pairs = [bulk(self._varying(term, j), self.collect) for j in places]
            spans, far = map(list, zip(*pairs, strict=True))
            return Term("surface", places, span=spans, basis=spline_basis(term.size), far=far)
        x = self._varying(term, places[0])
        if term.period is not None:
            return self._cycle(term, places)
        span, far = bulk(x, self.collect)
        basis = spline_basis(term.size)
        basis = basis if term.by is None else with_tall_line(basis)
        return Term("smooth", places, span=span, basis=basis, far=far)

    def _known(self, j: int) -> Host:
        """Which rows have weight, and a number in this column."""
        return self.counted & ~self.values[j][1]

    def _is_constant(self, x: Host) -> bool:
        return bool(are_constant(x[:, None], self.collect)[0])

    def _varying(self, term: Any, j: int) -> Host:
        x = self.values[j][0][self._known(j)]
        if self._is_constant(x):
            value = (self.columns[j].range or [0])[0]
            where = f" of {self.columns[j].name!r}" * (len(term.columns) > 1)
            raise ValueError(
                f"{term!r} needs a column that varies, but every value{where} is {value:g}."
            )
        return x

    def _cycle(self, term: Any, places: list[int]) -> Term:
        """The knots start at the least value that is not far, so the origin does not matter."""
        x, period = self._varying(term, places[0]), float(term.period)
        (low, _), _ = bulk(x, self.collect)
        turns = (x.astype(float) - low) / period
        if not any(self.collect(bool(np.any(np.abs(turns - turns.round()) > 1e-9)))):
            raise ValueError(
                f"{term!r} finds every value at the same point of the cycle. Give period in the "
                "column's own units, such as 24 for hours."
            )
        basis = cyclic_basis(term.size)
        return Term("cycle", places, span=(low, low + period), basis=basis, free_lines=[])

    def _free_lines(self, term: Term, before: list[Term]) -> list[int]:
        """The curves whose line the rows determine, and which no term `before` has left free."""
        j, by = term.columns
        lined = [other for other in before if other.kind in ("smooth", "surface")]
        rows = self._known(j) & ~np.isin(self.values[j][0], term.far)
        if self.columns[by].levels is None:
            taken = any(set(other.columns) == {j, by} for other in lined)
            return [] if taken or self._is_constant(self.values[by][0][rows]) else [0]
        for other in lined:  # The lines of all the levels add up to the column's own.
            by_levels = other.by is None or self.columns[other.by].levels is not None
            if by_levels and j in (margin.column for margin in other.margins):
                return []
        codes, x, count = self.values[by][rows], self.values[j][0][rows], self.columns[by].width
        ends = np.full((2, count), -np.inf)
        for end, sign in zip(ends, (1.0, -1.0), strict=True):
            np.maximum.at(end, codes, sign * x)
        varies = np.max(self.collect(ends), axis=0).sum(axis=0) > 0
        enough = sum(self.collect(np.bincount(codes, minlength=count))) >= ROWS_FOR_A_LINE
        return np.flatnonzero(varies & enough).tolist()

    def _require_constant(self, term: Any) -> None:
        """A smooth has no constant of its own. Without an intercept, a column must supply it."""
        if any(column.levels is not None for column in self.columns):
            return
        numbers = np.column_stack([own[0][self.counted] for own in self.values])
        not_zero = np.any(self.collect(numbers.any(axis=0)), axis=0)
        if not np.any(are_constant(numbers, self.collect) & not_zero):
            raise ValueError(
                f"{term!r} has no constant of its own, so its curve needs the intercept. Leave out "
                "fit_intercept=False."
            )


def _refuse_repeats(terms: list[Any], fitted: list[Term], names: list[Any]) -> None:
    replaced = Counter(j for term in fitted if not term.is_product for j in term.columns)
    if twice := [names[j] for j, count in replaced.items() if count > 1]:
        raise ValueError(
            f"terms: column {listed(twice)} is in more than one Smooth, Surface or Polynomial, "
            "each of which takes its place. Keep one."
        )
    seen: dict[Any, Any] = {}
    for term, own in zip(terms, fitted, strict=True):
        orders = [own.columns, own.columns[::-1]] if own.kind == "interaction" else [own.columns]
        for key in map(tuple, orders if own.is_product else ()):
            if key in seen and type(seen[key]) is type(term):
                raise ValueError(f"terms lists {term!r} twice. Keep one.")
            if key in seen:
                raise ValueError(
                    f"terms lists both {seen[key]!r} and {term!r}. Keep the Smooth, whose curves "
                    "take the place of the Interaction's lines."
                )
            seen[key] = term
