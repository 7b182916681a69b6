"""A column in which each row holds a list of so many numbers, such as an embedding."""

from typing import Any

import narwhals as nw
import numpy as np

from jaxreg.design.design import describe_non_finite
from jaxreg.inputs import frames
from jaxreg.runtime.arrays import F32, F64, Host
from jaxreg.runtime.feedback import listed


def lengths(frame: Any) -> dict[Any, int]:
    """For each column that holds lists, the length of its first."""
    found = {}
    for name in frames.may_hold_lists(frame):
        column = nw.from_native(frame, eager_only=True).get_column(name)
        known = np.flatnonzero(~column.is_null().to_numpy())
        if len(column) and not len(known) and column.dtype in (nw.Array, nw.List):
            raise ValueError(f"X's column {name!r} has no values, only gaps. Drop it.")
        for row in known[:1].tolist():
            if (length := _length(column[row : row + 1].to_list()[0])) == 0:
                raise ValueError(
                    f"X's column {name!r} has an empty list at row {row}. Each row needs the same "
                    "count of numbers. For a gap, use a null and missing='mean'."
                )
            if length is not None:
                found[name] = length
    return found


def _length(cell: Any) -> int | None:
    is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0
    return len(cell) if is_list else None


def read(column: nw.Series[Any], length: int) -> Host:
    """(rows, length), with NaN for a gap. Where the library holds one array, it is not copied."""
    known = np.flatnonzero(~column.is_null().to_numpy())
    if not len(known):
        return np.full((len(column), length), np.nan, F32)
    sizes, flatten = _unpacked(column if len(known) == len(column) else column[known])
    for k in np.flatnonzero(sizes != length)[:1]:
        found = "no list" if sizes[k] < 0 else f"a list of {sizes[k]:,}"
        raise ValueError(
            f"X's column {column.name!r} must have a list of {length:,} numbers in each row, but "
            f"row {known[k]} has {found}. Each place in the list is a feature, so give every row "
            "that length. For a gap, use a null and missing='mean'."
        )
    values = _as_numbers(column.name, flatten, len(known) * length).reshape(-1, length)
    if len(known) == len(column):
        return values
    whole = np.full((len(column), length), np.nan, values.dtype)
    whole[known] = values
    return whole


def _unpacked(column: nw.Series[Any]) -> tuple[Host, Any]:
    """Each row's length, or −1 if it is no list, and a function that joins all their items."""
    native = column.to_native()
    if column.dtype not in (nw.Array, nw.List):
        cells = column.to_list()
        sizes = np.array([-1 if size is None else size for size in map(_length, cells)])
        return sizes, lambda: np.concatenate(cells)
    if column.implementation.is_polars():
        own = native.arr if column.dtype == nw.Array else native.list
        return own.len().to_numpy(), lambda: own.explode().to_numpy()
    from pyarrow import compute

    arrow = native if column.implementation.is_pyarrow() else column.to_arrow()
    sizes = np.asarray(compute.list_value_length(arrow))
    return sizes, lambda: np.asarray(compute.list_flatten(arrow))


def _as_numbers(name: Any, flatten: Any, count: int) -> Host:
    try:
        values = flatten()
    except ValueError:
        values = np.array([[]])
    if values.shape != (count,) or _length(values[0]) is not None:
        raise TypeError(f"X's column {name!r} holds lists within lists. Flatten each row's.")
    if values.dtype.kind in "biuf":
        single = values.dtype.kind == "f" and values.itemsize <= 4
        return values.astype(F32 if single else F64, copy=False)
    for value in values:
        if values.dtype != object or isinstance(value, str | bytes) or not frames.is_number(value):
            raise TypeError(
                f"X's column {name!r} must hold lists of numbers, but has {listed([value])} in "
                "one. Encode them as numbers, or drop the column."
            )
    return values.astype(F64)


def _doubtful(values: Host) -> Host:
    """The rows that may hold NaN or infinity, found in one product."""
    with np.errstate(all="ignore"):
        return np.flatnonzero(~np.isfinite(values @ np.ones(values.shape[1], values.dtype)))


def sums(values: Host) -> tuple[Host, Host, int]:
    """The sum and the count of the known values at each place in the lists, and the rows."""
    if not len(_doubtful(values)):
        return values.sum(axis=0, dtype=F64), np.full(values.shape[1], len(values)), len(values)
    known = np.isfinite(values)
    return values.sum(axis=0, dtype=F64, where=known), known.sum(axis=0), len(values)


def filled(name: Any, values: Host, mean: Host | None) -> tuple[Host, Host]:
    """The values with the `mean` in any gap, and which rows had one."""
    rows, gaps = _doubtful(values), np.zeros(len(values), bool)
    own = values[rows]
    gaps[rows] = (missing := np.isnan(own)).any(axis=1)
    if mean is not None and gaps.any():
        values = values.copy()
        values[rows] = own = np.where(missing, mean, own)
    for k, place in np.argwhere(~np.isfinite(own))[:1]:
        where = f"row {rows[k]}, column {name!r}" + f", place {place}" * (not missing[k].all())
        raise ValueError(describe_non_finite("X", own[k, place], where))
    return values, gaps
