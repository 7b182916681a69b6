"""The features of one column or term. A level is a code in each row, and never a column of 0/1."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inputs.tables.columns import Column
from jaxreg.model import bases
from jaxreg.runtime.arrays import Host


class Margin(NamedTuple):
    """A column along which a term has B-splines."""

    column: int
    span: tuple[float, float]  # of the knots, which for a cycle is one period
    far: Sequence[float]  # the values beyond that span


class Term(NamedTuple):
    """A term as it was fitted. The second column of a smooth or a cycle is its `by`."""

    kind: str  # "smooth", "cycle", "surface", "interaction" or "polynomial"
    columns: list[int]
    degree: int = 1
    span: Any = None  # a `Margin`'s, or for a surface one for each column
    basis: Host | None = None  # from the B-splines to the features
    far: Any = ()  # like `span`
    free_lines: Sequence[int] = (0,)  # the curves of a smooth whose line has no penalty

    @property
    def margins(self) -> list[Margin]:
        if self.kind == "surface":
            return list(map(Margin, self.columns, self.span, self.far))
        return [] if self.span is None else [Margin(self.columns[0], self.span, self.far)]

    @property
    def by(self) -> int | None:
        return self.columns[1] if len(self.margins) == 1 < len(self.columns) else None

    @property
    def is_product(self) -> bool:
        """Whether it may stand beside other terms of its columns."""
        return self.kind == "interaction" or self.by is not None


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
    free: Sequence[int] = ()  # the places of the features that have no penalty


def _whole(values: Host) -> RowEntries:
    return RowEntries(values, np.arange(values.shape[1])[None])


def _of_column(column: Column, j: int, title: str) -> FeatureRun:
    """The column as it stands, with its gaps."""
    levels, gaps = column.levels, column.gaps
    inner = levels if column.length is None else range(column.length)

    def names() -> list[str]:
        own = [title] if inner is None else [f"{title}[{each}]" for each in inner]
        gap = f"{title}[missing]"
        return own + [f"{title}[(missing)]" if gap in own else gap] * gaps

    def make(values: list[Any]) -> RowEntries:
        if levels is not None:
            return RowEntries(values[j][:, None] >= 0, values[j].clip(0)[:, None])
        filled = values[j][0]
        return _whole(np.column_stack(values[j]) if gaps else filled.reshape(len(filled), -1))

    if levels is None:
        width, tuned = column.width, column.length is not None
        scaled = np.arange(width) < width - gaps
        return FeatureRun(column.name, [j], width, width, names, make, scaled, tuned)
    return FeatureRun(column.name, [j], column.width, 1, names, make, False)


def _of_gaps(label: Any, columns: list[int], j: int, title: str) -> FeatureRun:
    """Those of a column that a term has replaced."""
    names = [f"{title}[missing]"]
    return FeatureRun(
        label, columns, 1, 1, names.copy, lambda x: _whole(x[j][1][:, None]), False, False
    )


def _splines(term: Term, margin: Margin, values: list[Any]) -> Host:
    assert term.basis is not None
    x, (low, high) = values[margin.column][0].astype(float), margin.span
    x = low + (x - low) % (high - low) if term.kind == "cycle" else x
    return bases.spline_features(x, low, high, term.basis, margin.far)


def _far_names(margin: Margin, title: str) -> list[str]:
    return [f"{title}[at {repr(value).removesuffix('.0')}]" for value in margin.far]


def _smooth(term: Term, label: Any, title: str) -> FeatureRun:
    (margin,), line = term.margins, term.kind == "smooth"
    count = np.shape(term.basis)[1]  # type: ignore[arg-type]
    width = count + len(margin.far)

    def names() -> list[str]:
        curves = [f"{title}[curve {k + 1}]" for k in range(count - line)]
        return [f"{title}[line]"] * line + curves + _far_names(margin, title)

    def make(values: list[Any]) -> RowEntries:
        return _whole(_splines(term, margin, values))

    free = [width * k for k in term.free_lines]
    return FeatureRun(label, term.columns, width, width, names, make, False, free=free)


def _smooth_by(curve: FeatureRun, by: FeatureRun) -> FeatureRun:
    """One whole curve after another, for each of the features of `by`."""

    def names() -> list[str]:
        own = curve.names()
        return [f"{x}:{y}" for y in by.names() for x in own]

    product = _interaction(by, curve, curve.label)
    return curve._replace(width=product.width, names=names, make=product.make)


def _surface(term: Term, label: Any, titles: list[str]) -> FeatureRun:
    basis, margins = term.basis, term.margins
    assert basis is not None
    count, own = len(basis) ** 2 - 1, basis.shape[1]
    ends = [name for pair in zip(margins, titles, strict=True) for name in _far_names(*pair)]
    width = count + len(ends)

    def names() -> list[str]:
        lines = [f"{title}[line]" for title in titles]
        curves = [f"{label}[curve {k + 1}]" for k in range(count - 3)]
        return [*lines, f"{label}[product]", *curves, *ends]

    def make(values: list[Any]) -> RowEntries:
        a, b = (_splines(term, margin, values) for margin in margins)
        products = bases.surface_features(a[:, :own], b[:, :own], basis)
        return _whole(np.hstack([products, a[:, own:], b[:, own:]]) if ends else products)

    return FeatureRun(label, term.columns, width, width, names, make, False, free=range(3))


def _polynomial(term: Term, label: Any, titles: list[str]) -> FeatureRun:
    width = math.comb(len(term.columns) + term.degree, term.degree) - 1

    def names() -> list[str]:
        return [
            " ".join(titles[k] + f"^{power}" * (power > 1) for k, power in Counter(each).items())
            for each in bases.monomials(len(titles), term.degree)
        ]

    def make(values: list[Any]) -> RowEntries:
        columns = [values[j][0].astype(float) for j in term.columns]
        return _whole(bases.polynomial_features(columns, term.degree))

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


def titles_of(columns: list[Column], named: bool) -> list[str]:
    return [str(column.name) if named else f"x{column.name}" for column in columns]


def label_for(columns: list[Column], named: bool, is_product: bool) -> Any:
    """The key of a term of these columns."""
    if len(columns) == 1:
        return columns[0].name
    return (":" if is_product else ", ").join(titles_of(columns, named))


def _of_term(term: Term, columns: list[Column], named: bool) -> FeatureRun:
    own = [columns[j] for j in term.columns]
    label, titles = label_for(own, named, term.is_product), titles_of(own, named)
    if term.kind == "interaction":
        first, second = map(_of_column, own, term.columns, titles)
        return _interaction(first, second, label)
    if term.kind in ("polynomial", "surface"):
        return (_surface if term.kind == "surface" else _polynomial)(term, label, titles)
    curve = _smooth(term, label, titles[0])
    if term.by is None:
        return curve
    by = own[1]._replace(gaps=False) if own[1].levels is None else own[1]
    return _smooth_by(curve, _of_column(by, term.by, titles[1]))


def parts_of(columns: list[Column], fitted: list[Term], named: bool) -> list[FeatureRun]:
    """In the order of the columns, with a term in place of its first, and interactions last."""
    titles = titles_of(columns, named)
    by_column = [[_of_column(column, j, titles[j])] for j, column in enumerate(columns)]
    last, replaced = [], set[int]()
    for term in sorted(fitted, key=lambda term: term.is_product):
        part = _of_term(term, columns, named)
        if term.kind == "interaction":
            last.append(part)
            continue
        own = [j for j in term.columns if j != term.by]
        new = [j for j in own if j not in replaced]
        replaced.update(new)
        for j in new:
            by_column[j] = []
        gaps = [_of_gaps(part.label, term.columns, j, titles[j]) for j in new if columns[j].gaps]
        by_column[min(own)] += [part, *gaps]
    return [part for some in by_column for part in some] + last
