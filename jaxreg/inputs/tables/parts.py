"""The features of one column or term. A level is a code in each row, and never a column of 0/1."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inputs.tables.columns import Column
from jaxreg.model import terms
from jaxreg.runtime.arrays import Host


class Term(NamedTuple):
    """A term as it was fitted."""

    kind: str  # "smooth", "interaction" or "polynomial"
    columns: list[int]
    degree: int = 1
    span: tuple[float, float] | None = None  # of a smooth's knots
    basis: Host | None = None  # from a smooth's B-splines to its features
    far: Sequence[float] = ()  # a smooth's values beyond that span


class RowEntries(NamedTuple):
    """The few features of each row that are not 0."""

    values: Host  # (rows, entries)
    places: Host  # (rows or 1, entries), rising


class FeatureRun(NamedTuple):
    """A run of features. Those that belong together have one label."""

    label: Any
    columns: list[int]  # what it is made of
    width: int
    entries: int  # in each row
    names: Callable[[], list[str]]
    make: Callable[[list[Any]], RowEntries]  # from the cleaned columns
    scaled: Any  # for all its features or each: whether `standardize` applies
    tuned: bool = True  # whether it gets its own λ by default
    free: int = 0  # how many of its first features have no penalty


def _whole(values: Host) -> RowEntries:
    return RowEntries(values, np.arange(values.shape[1])[None])


def _of_column(column: Column, j: int, title: str) -> FeatureRun:
    """The column as it stands, with its gaps."""
    levels, gaps = column.levels, column.gaps

    def names() -> list[str]:
        own = [title] if levels is None else [f"{title}[{level}]" for level in levels]
        gap = f"{title}[missing]"
        return own + [f"{title}[(missing)]" if gap in own else gap] * gaps

    def make(values: list[Any]) -> RowEntries:
        if levels is None:
            return _whole(np.column_stack(values[j][: 1 + gaps]))
        return RowEntries(values[j][:, None] >= 0, values[j].clip(0)[:, None])

    if levels is None:
        scaled = np.arange(column.width) == 0
        return FeatureRun(
            column.name, [j], column.width, column.width, names, make, scaled, tuned=False
        )
    return FeatureRun(column.name, [j], column.width, 1, names, make, False)


def _of_gaps(label: Any, columns: list[int], j: int, title: str) -> FeatureRun:
    """Those of a column that a term has replaced."""
    names = [f"{title}[missing]"]
    return FeatureRun(
        label, columns, 1, 1, names.copy, lambda x: _whole(x[j][1][:, None]), False, False
    )


def _smooth(term: Term, label: Any, title: str) -> FeatureRun:
    (j,), span, basis = term.columns, term.span, term.basis
    assert span is not None and basis is not None
    ends = [f"at {value!r}".removesuffix(".0") for value in term.far]
    width = basis.shape[1] + len(ends)

    def names() -> list[str]:
        curves = (f"curve {k}" for k in range(1, basis.shape[1]))
        return [f"{title}[{name}]" for name in ("line", *curves, *ends)]

    def make(values: list[Any]) -> RowEntries:
        return _whole(terms.spline_features(values[j][0].astype(float), *span, basis, term.far))

    return FeatureRun(label, [j], width, width, names, make, False, free=1)


def _polynomial(term: Term, label: Any, titles: list[str]) -> FeatureRun:
    width = math.comb(len(term.columns) + term.degree, term.degree) - 1

    def names() -> list[str]:
        return [
            " ".join(titles[k] + f"^{power}" * (power > 1) for k, power in Counter(each).items())
            for each in terms.monomials(len(titles), term.degree)
        ]

    def make(values: list[Any]) -> RowEntries:
        columns = [values[j][0].astype(float) for j in term.columns]
        return _whole(terms.polynomial_features(columns, term.degree))

    return FeatureRun(label, term.columns, width, width, names, make, True)


def _interaction(a: FeatureRun, b: FeatureRun, label: str) -> FeatureRun:
    def names() -> list[str]:
        second = b.names()
        return [f"{x}:{y}" for x in a.names() for y in second]

    def make(values: list[Any]) -> RowEntries:
        (x, i), (y, j) = a.make(values), b.make(values)
        places = i[:, :, None].astype(np.int64) * b.width + j[:, None]
        products = x[:, :, None].astype(float) * y[:, None]
        return RowEntries(products.reshape(len(x), -1), places.reshape(len(places), -1))

    scaled: Any = False
    if np.any(a.scaled) or np.any(b.scaled):  # A product of 0/1 features is one too.
        scaled = np.logical_or.outer(*(np.broadcast_to(x.scaled, x.width) for x in (a, b))).ravel()
    return FeatureRun(
        label, a.columns + b.columns, a.width * b.width, a.entries * b.entries, names, make, scaled
    )


def parts_of(columns: list[Column], fitted: list[Term], named: bool) -> list[FeatureRun]:
    """In the order of the columns, with a term in place of its first, and interactions last."""
    titles = [str(column.name) if named else f"x{j}" for j, column in enumerate(columns)]
    plain = [_of_column(column, j, titles[j]) for j, column in enumerate(columns)]
    by_column, last = [[part] for part in plain], []
    for term in fitted:
        own = [titles[j] for j in term.columns]
        if term.kind == "interaction":
            last.append(_interaction(plain[term.columns[0]], plain[term.columns[1]], ":".join(own)))
            continue
        label = columns[term.columns[0]].name if len(own) == 1 else ", ".join(own)
        part = (
            _smooth(term, label, own[0]) if term.kind == "smooth" else _polynomial(term, label, own)
        )
        gaps = [
            _of_gaps(label, term.columns, j, titles[j]) for j in term.columns if columns[j].gaps
        ]
        for j in term.columns:
            by_column[j] = []
        by_column[min(term.columns)] = [part, *gaps]
    return [part for some in by_column for part in some] + last
