"""A table's columns as numbers or as codes of levels, and what a fit learns of them."""

from collections import Counter
from functools import reduce
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_pandas_series

from jaxreg.design.columns import Collect, Summary, summarise
from jaxreg.design.design import describe_non_finite
from jaxreg.inputs import checks, frames
from jaxreg.inputs.tables import lists, text
from jaxreg.runtime.arrays import F32, Host
from jaxreg.runtime.feedback import listed, warn


class Column(NamedTuple):
    name: Any  # or its number, in an array
    levels: list[Any] | None  # None for numbers
    gaps: bool  # whether it had any, and so has a feature for them
    mean: Any  # what fills a gap in numbers, if anything does: a number, or one for each in a list
    length: int | None = None  # of each row's list, if it holds lists of numbers
    range: tuple[float, float] | None = None  # the least and greatest, if it holds single numbers

    @property
    def width(self) -> int:
        return ((self.length or 1) if self.levels is None else len(self.levels)) + self.gaps


class Coded(NamedTuple):
    """A column of levels."""

    labels: list[Any]
    codes: Host  # each row's place in `labels`, or −1 for a gap
    declared: bool  # whether its type says that it holds levels, and `labels` are in their order


def coded(column: nw.Series[Any]) -> Coded:
    """Each library's own hashing is many times faster than sorting the text in NumPy."""
    if frames.is_boolean(column):
        values = frames.FrameRows("X", column.to_frame().to_native()).whole()[:, 0]
        return Coded([False, True], np.nan_to_num(values, nan=-1).astype(np.int8), True)
    native, declared = column.to_native(), column.dtype in (nw.Categorical, nw.Enum)
    if is_pandas_series(native) and native.dtype == "category":
        return Coded(native.cat.categories.tolist(), np.asarray(native.cat.codes), True)
    if is_pandas_series(native) and not declared:
        codes, labels = native.factorize()
        return Coded(labels.tolist(), codes, False)
    if not column.implementation.is_polars():
        arrow = native if column.implementation.is_pyarrow() else column.to_arrow()
        found = arrow.dictionary_encode()
        if any(chunk.dictionary.null_count for chunk in getattr(found, "chunks", ())):
            found = found.cast(
                found.type.value_type
            ).dictionary_encode()  # Arrow cannot join those.
        found = found.unify_dictionaries().combine_chunks() if hasattr(found, "chunks") else found
        codes = found.indices.cast("int64").fill_null(-1).to_numpy()
        return _distinct(Coded(found.dictionary.to_pylist(), codes, declared))
    if column.dtype.is_float():
        values = column.to_numpy()
        labels = np.unique(values[~np.isnan(values)])
        return Coded(
            labels.tolist(), np.where(np.isnan(values), -1, labels.searchsorted(values)), False
        )
    if column.dtype == nw.Enum:
        labels, column = list(column.dtype.categories), column.cast(nw.String)  # type: ignore[attr-defined]
    else:  # The order of a polars Categorical is that of its text.
        column = column.cast(nw.String) if declared else column
        labels = column.drop_nulls().unique(maintain_order=True).to_list()
        labels = sorted(labels) if declared else labels
    if not labels:
        return Coded([], np.full(len(column), -1), declared)
    found = column.replace_strict(labels, range(len(labels)), return_dtype=nw.Int32)
    return Coded(labels, found.fill_null(-1).to_numpy(), declared)


def _distinct(column: Coded) -> Coded:
    """An Arrow dictionary may hold a label twice, or a null."""
    labels = [
        label for label in dict.fromkeys(column.labels) if label is not None and label == label
    ]
    if len(labels) == len(column.labels):
        return column
    places = {label: j for j, label in enumerate(labels)}
    table = np.array([*(places.get(label, -1) for label in column.labels), -1])
    return Coded(labels, table[column.codes], column.declared)


def read(X: Any, names: list[Any], of_levels: list[bool], lengths: list[int | None]) -> list[Any]:
    """These columns: each a `Coded`, or numbers (rows[, length]) with NaN for a gap."""
    kinds = list(zip(names, of_levels, lengths, strict=True))
    if not frames.is_frame(X):
        for name, levels, _ in (kind for kind in kinds if any(kind[1:])):
            raise TypeError(
                f"X must be a data frame, since the fit's column {name!r} has "
                f"{'levels' if levels else 'lists'}. Pass the raw rows, with their column names."
            )
        return list(X.T)
    frame = nw.from_native(X, eager_only=True)
    found: dict[Any, Any] = {
        name: lists.read(frame.get_column(name), length) for name, _, length in kinds if length
    }
    if numeric := [name for name, levels, length in kinds if not (levels or length)]:
        numbers = frames.FrameRows("X", own := frames.in_order(X, numeric)).whole()
        if found and all(x.dtype == F32 for x in found.values()) and frames.is_single(own):
            numbers = numbers.astype(F32, copy=False)
        found.update(zip(numeric, numbers.T, strict=True))
    return [coded(frame.get_column(name)) if levels else found[name] for name, levels, _ in kinds]


def learn(
    names: list[Any], values: list[Any], counted: Host, fill: bool, collect: Collect
) -> list[Column]:
    """From the `counted` rows of the columns that `read` gives. With `fill`, gaps get the mean."""
    rows = slice(None) if counted.all() else counted
    found = collect([_survey(own, rows, fill) for own in values])
    return [
        (_levels if isinstance(own, Coded) else _numbers if own.ndim == 1 else _lists)(
            name, shares, fill
        )
        for name, own, *shares in zip(names, values, *found, strict=True)
    ]


def _survey(values: Any, rows: Any, fill: bool) -> tuple[Any, ...]:
    if isinstance(values, Coded):
        codes = values.codes[rows] + np.intp(1)
        counts = np.bincount(codes, minlength=len(values.labels) + 1).tolist()
        return values.labels, counts[1:], counts[0], values.declared
    if values.ndim == 2:
        return values.shape[1], *(lists.sums(values[rows]) if fill else ())
    values = values[rows]
    known = values[np.isfinite(values)]
    summary = Summary(len(known), np.zeros(1), np.zeros(1))
    with np.errstate(all="ignore"):  # The fit names a column that overflows.
        summary = summarise(known[:, None], np.ones(len(known))) if fill and len(known) else summary
    ends = (float(known.min()), float(known.max())) if len(known) else ()
    return tuple(summary), len(values), ends


def _numbers(name: Any, shares: list[Any], fill: bool) -> Column:
    """Where there are only gaps, as in one fold of a rare measurement, they get 0."""
    summaries, rows, ends = zip(*shares, strict=True)
    with np.errstate(all="ignore"):
        known, mean, _ = reduce(Summary.merge, map(Summary._make, summaries))
    if not (known or fill):
        raise ValueError(f"X's column {name!r} has no values, only gaps. Drop it.")
    gaps, ends = bool(fill and known < sum(rows)), sum(ends, ()) or (0.0,)
    return Column(name, None, gaps, float(mean[0]) if fill else None, None, (min(ends), max(ends)))


def _lists(name: Any, shares: list[Any], fill: bool) -> Column:
    if not fill:
        return Column(name, None, False, None, shares[0][0])
    _, totals, known, rows = (np.sum(each, axis=0) for each in zip(*shares, strict=True))
    return Column(name, None, bool(known.min() < rows), totals / known.clip(1), len(totals))


def _levels(name: Any, shares: list[Any], fill: bool) -> Column:
    counts: Counter[Any] = Counter()
    for labels, rows, *_ in shares:
        counts.update(dict(zip(labels, rows, strict=True)))
    *_, gaps, declared = zip(*shares, strict=True)
    counts = counts if any(declared) else +counts
    levels = list(counts)
    if not any(declared):
        for level in (level for level in levels if not isinstance(level, str)):
            raise text.NotLevels(
                f"X's column {name!r} mixes text such as {levels[0]!r} with {level!r}. Convert it "
                f"to one type. {text.LEVELS}"
            )
        text.refuse_unless_levels(name, counts)
        text.warn_total(name, counts)
        levels.sort()
    text.warn_alike(f"X's column {name!r} has levels", levels)
    return Column(name, levels, any(gaps), None)


def cleaned(columns: list[Column], values: list[Any], counted: Host | None = None) -> list[Any]:
    """Levels as their places in the column's, a gap last, or −1 if new. Numbers as a pair: filled,
    and where the gaps were.
    """
    found, new = [], []
    for column, own in zip(columns, values, strict=True):
        if column.levels is None:
            found.append(_filled(column, own, values))
            continue
        places = {level: j for j, level in enumerate(column.levels)}
        gap = len(places) if column.gaps else -1
        table = np.array([*(places.get(label, -1) for label in own.labels), gap], np.int32)
        found.append(codes := table[own.codes])
        unseen = codes < 0 if counted is None else (codes < 0) & counted
        if len(unknown := np.unique(own.codes[unseen])):
            labels = [*own.labels, None]
            new.append(f"{listed(labels[code] for code in unknown)} in column {column.name!r}")
    if new:
        warn(f"X has levels that the fit has not seen, which contribute 0: {'; '.join(new[:10])}.")
    return found


def _filled(column: Column, values: Host, table: list[Any]) -> tuple[Host, Host]:
    if values.ndim == 2:
        return lists.filled(column.name, values, column.mean)
    gaps = np.isnan(values)
    filled = (
        values if column.mean is None or not gaps.any() else np.where(gaps, column.mean, values)
    )
    for row in np.flatnonzero(~np.isfinite(filled))[:1]:
        if len(table) > 1 and all(
            x.codes[row] < 0 if isinstance(x, Coded) else np.isnan(x[row]).all() for x in table
        ):
            raise ValueError(f"X's row {row} is empty: every value is missing. Drop such rows.")
        place = checks.place((row, 0), [column.name])
        raise ValueError(describe_non_finite("X", filled[row], place))
    return filled, gaps
