"""The data frames of pandas, polars and Arrow: their names, their rows, and their numbers."""

import numbers
import re
from collections import Counter
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import (
    is_into_dataframe,
    is_into_series,
    is_pandas_dataframe,
    is_pandas_series,
    is_polars_dataframe,
)
from scipy import sparse

from jaxreg.design.design import describe_non_finite
from jaxreg.design.placement import shared
from jaxreg.runtime.arrays import F32, F64, Host
from jaxreg.runtime.feedback import listed, warn
from jaxreg.runtime.sizes import at_a_time, batches

Names = list[Any] | None
# What float32 holds exactly, as NumPy promotes.
SINGLE = {"Float32", "Boolean", "Int8", "Int16", "UInt8", "UInt16"}
BEYOND_NUMPY = {"Int128", "UInt128"}
# What pandas, polars, Arrow and R call the row labels in a file. The others may be meant.
SAVED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__")
MAYBE_INDEX = {"", "index", "level_0", "rownames", "...1"}
PLAIN = np.ndarray, list, tuple, float, int, type(None), sparse.sparray, sparse.spmatrix


def received(name: str, value: Any) -> Any:
    """The one way in: any table becomes one that narwhals reads, and a card's tensor JAX's."""
    if isinstance(value, PLAIN):
        return value
    value = nw.to_native(value, pass_through=True)
    if hasattr(type(value), "__arrow_c_stream__") and not is_labelled(value):
        if hasattr(type(value), "collect"):
            return value
        return nw.from_arrow(
            value, backend="pyarrow" if find_spec("pyarrow") else "polars"
        ).to_native()
    return shared(name, value)


def is_frame(value: Any) -> bool:
    """narwhals' general test is slow, and a prediction asks many times."""
    if isinstance(value, PLAIN):
        return False
    if is_pandas_dataframe(value) or is_polars_dataframe(value):
        return True
    return not isinstance(value, FrameRows) and is_into_dataframe(value)


def column_names(value: Any, name: str = "X") -> Names:
    if isinstance(value, FrameRows):
        return value.names
    if not is_frame(value):
        return None
    names = value.column_names if hasattr(type(value), "column_names") else value.columns
    names = names if isinstance(names, list) else names.tolist()
    if len(set(names)) < len(names):
        repeated = (column for column, count in Counter(names).items() if count > 1)
        raise ValueError(
            f"{name} has more than one column named {listed(repeated)}, and columns are matched by "
            "name. Rename them, or drop the copies."
        )
    return names


def is_labelled(value: Any) -> bool:
    return not isinstance(value, PLAIN) and (is_frame(value) or is_into_series(value))


def take(value: Any, rows: Host, column: int | None = None) -> Any:
    """Some rows, in the same kind of container, or those of one column if it has columns."""
    if is_labelled(value):
        value = nw.from_native(value, eager_only=True, allow_series=True)
        if column is not None and len(value.shape) == 2:
            value = value.get_column(value.columns[column])
        return value[rows].to_native()
    if column is not None and value.ndim == 2:
        return value[rows, column]
    return (value.tocsr() if sparse.issparse(value) else value)[rows]


def in_order(frame: Any, names: list[Any]) -> Any:
    """These of its columns."""
    place = {name: j for j, name in enumerate(column_names(frame) or ())}
    if list(place) == names:
        return frame
    return nw.from_native(frame, eager_only=True)[:, [place[name] for name in names]].to_native()


def from_columns(columns: dict[str, Any], backend: Any) -> Any:
    """A new frame of the caller's choice of library."""
    if not isinstance(backend, str) or backend not in ("pandas", "polars"):
        raise ValueError(f"backend must be 'pandas' or 'polars', not {backend!r}.")
    if find_spec(backend) is None:
        raise ImportError(f"backend={backend!r} needs {backend}. Run `pip install {backend}`.")
    return nw.from_dict(columns, backend=backend).to_native()  # type: ignore[arg-type]


def by_labels(value: Any, labels: Any) -> Any:
    """A frame or Series in the order of the targets' or classes' labels, if it has just those."""
    names = column_names(value, "The frame")
    if labels is not None and names and set(names) == set(labels):
        return in_order(value, list(labels))
    keyed = isinstance(value, Mapping) or is_pandas_series(value)
    if labels is not None and keyed and set(value.keys()) == set(labels):
        return [value[label] for label in labels]
    return value


def mistakes_positions(value: Any) -> bool:
    """Whether value[positions] would raise nothing, and yet give other rows than those."""
    if not is_pandas_series(value) or value.index.dtype.kind not in "iu":
        return False
    index, places = value.index.to_numpy(), np.arange(len(value))
    return not np.array_equal(index, places) and np.array_equal(np.sort(index), places)


def require_columns(given: list[Any], names: list[Any]) -> None:
    present = set(given)
    if missing := [name for name in names if name not in present]:
        raise ValueError(f"X lacks the column {listed(missing)}, which the fit used. Add it.")


def _kinds(frame: Any) -> list[Any]:
    """The columns' classes of type. Those of polars have narwhals' names and methods."""
    if is_polars_dataframe(frame):
        return list(map(type, frame.dtypes))
    return list(map(type, nw.from_native(frame, eager_only=True).schema.dtypes()))


def _is_plain(frame: Any) -> bool:
    """A quick test for a pandas frame of numbers."""
    return is_pandas_dataframe(frame) and all(t.kind in "biuf" for t in set(frame.dtypes.tolist()))


def holds_levels(frame: Any, or_empty: bool = False) -> list[bool]:
    """For each column, whether it is text or categorical, or perhaps has no type and no value."""
    if _is_plain(frame):
        return [False] * frame.shape[1]
    kinds = (kind.__name__ for kind in _kinds(frame))
    return [
        kind in ("String", "Categorical", "Enum")
        or (or_empty and kind in ("Object", "Unknown", "Null") and _is_empty(frame, name))
        for name, kind in zip(column_names(frame) or (), kinds, strict=True)
    ]


def may_hold_lists(frame: Any) -> list[Any]:
    """The names of the columns whose type allows it."""
    if _is_plain(frame):
        return []
    pairs = zip(column_names(frame) or (), _kinds(frame), strict=True)
    return [name for name, kind in pairs if kind.__name__ in ("Array", "List", "Object")]


def is_single(frame: Any) -> bool:
    """Whether float32 holds all of its columns exactly."""
    return {kind.__name__ for kind in _kinds(frame)} <= SINGLE


def is_boolean(column: nw.Series[Any]) -> bool:
    """pandas holds booleans with gaps as objects."""
    if column.dtype == nw.Object and is_pandas_series(native := column.to_native()):
        return native.dropna().infer_objects().dtype.kind == "b"
    return column.dtype == nw.Boolean


def _is_empty(frame: Any, column: Any) -> bool:
    """Its type then says nothing."""
    return nw.from_native(frame, eager_only=True).get_column(column).null_count() == frame.shape[0]


def refuse_saved_index(frame: Any) -> None:
    """Row numbers predict any y by which the rows happen to be sorted."""
    for name in column_names(frame) or ():
        saved = isinstance(name, str) and SAVED_INDEX.fullmatch(name) and not _is_empty(frame, name)
        if saved or (name in MAYBE_INDEX and _numbers_rows(frame, name)):
            raise ValueError(
                f"X's column {name!r} looks like a saved index, which would leak the order of the "
                "rows. Drop it, as read_csv's index_col=0 does, or rename it if it is meant."
            )


def _numbers_rows(frame: Any, name: str) -> bool:
    column = nw.from_native(frame, eager_only=True).get_column(name)
    return column.dtype.is_integer() and column.n_unique() == len(column) >= 10


def warn_reordered(**by_row: Any) -> None:
    """Of pandas indexes that hold the same labels in another order."""
    if len(given := {name: value for name, value in by_row.items() if value is not None}) < 2:
        return
    given = {name: nw.to_native(value, pass_through=True) for name, value in given.items()}
    pandas = {k: v for k, v in given.items() if is_pandas_dataframe(v) or is_pandas_series(v)}
    for name, value in list(pandas.items())[1:]:
        first, index = next(iter(pandas)), next(iter(pandas.values())).index
        if len(index) != len(value) or index.equals(value.index):
            continue
        if index.nlevels == value.index.nlevels and index.isin(value.index).all():
            warn(
                f"The index of {name} has the labels of {first}'s in another order, but rows are "
                f"matched by position. To match them by label, pass {name}.loc[{first}.index]. If "
                f"the positions are right, pass {name}.to_numpy()."
            )


def values_of(name: str, column: nw.Series[Any], place: str = "", first: int = 0) -> Host:
    """Numbers or labels, with none missing. `first` is the number of the column's first row."""
    if column.null_count():
        row = first + column.is_null().to_numpy().argmax()
        raise ValueError(describe_non_finite(name, np.nan, f"row {row}{place}"))
    return (column.cast(nw.Float64) if str(column.dtype) in BEYOND_NUMPY else column).to_numpy()


def is_number(value: Any) -> bool:
    try:
        return np.ndim(np.float64(value)) == 0
    except (TypeError, ValueError):
        return False


class FrameRows:
    """A frame of numbers that is sliced by rows, like an array in storage. A null becomes NaN."""

    def __init__(self, name: str, frame: Any) -> None:
        self.name, self.frame, self.names = name, frame, column_names(frame, name)
        self.shape, self.pandas = frame.shape, is_pandas_dataframe(frame)
        # narwhals takes longer to read a wide frame's types than a prediction does.
        types = set(frame.dtypes.tolist()) if self.pandas else {None}
        self.objects = np.dtype(object) in types
        self.plain = all(isinstance(t, np.dtype) and t.kind in "biuf" for t in types)
        self.dtype = np.result_type(bool, *types) if self.plain else self._float_type()
        self.dtype = F64 if self.dtype.itemsize > 8 else self.dtype

    def _float_type(self) -> np.dtype:
        kinds = _kinds(self.frame)
        distinct = {kind.__name__: kind for kind in dict.fromkeys(kinds)}
        numeric = ("Boolean", "Object", "Unknown")
        wrong = {
            kind for name, kind in distinct.items() if not (kind.is_numeric() or name in numeric)
        }
        for column, kind in zip(self.names or (), kinds, strict=True) if wrong else ():
            if kind in wrong and not _is_empty(self.frame, column):
                raise TypeError(
                    f"{self.name}'s column {column!r} holds {kind.__name__} values, not numbers. "
                    "Encode it as numbers, such as a date's year, or drop it."
                )
        if distinct.keys() & BEYOND_NUMPY:
            self.frame = nw.from_native(self.frame).select(nw.all().cast(nw.Float64)).to_native()
        return F32 if "Float32" in distinct and distinct.keys() <= SINGLE else F64

    def __getitem__(self, rows: slice) -> Host:
        try:
            if not self.pandas:
                return np.asarray(self.frame[rows], self.dtype)
            gaps = {} if self.plain else {"na_value": np.nan}
            dtype = object if self.objects else self.dtype  # where pandas.NA is no float
            return self.frame.iloc[rows].to_numpy(dtype, **gaps).astype(self.dtype, copy=False)
        except (TypeError, ValueError):
            self._explain(rows)
            raise

    def _explain(self, rows: slice) -> None:
        for column in nw.from_native(self.frame, eager_only=True)[rows].iter_columns():
            place = f", column {column.name!r}"
            values = values_of(self.name, column, place, rows.start)
            for row, value in enumerate(values if values.dtype == object else (), rows.start):
                if not is_number(value):
                    raise TypeError(
                        f"{self.name} must hold numbers, but has {listed([value])} at row "
                        f"{row}{place}. Encode it as numbers, or drop it. For levels, use a "
                        "categorical type."
                    ) from None

    @property
    def copy_size(self) -> int:
        """The bytes that `whole` takes: none where pandas holds the columns as one array."""
        if self.plain and np.may_share_memory(self[0:1], self[0:1]):
            return 0
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    def whole(self) -> Host:
        (m, n), every = self.shape, slice(0, self.shape[0])
        if self.plain or m <= at_a_time(n):
            return self[every] if n else np.zeros((m, 0))
        out = np.empty((m, n), self.dtype, "F")
        for rows in batches(m, at_a_time(n)):  # This bounds the frame library's temporaries.
            out[rows] = self[rows]
        return out


def is_sparse_frame(X: Any) -> bool:
    """Whether X is a pandas frame in which at least half of the columns leave out their zeros."""
    if not is_pandas_dataframe(X) or X.empty:
        return False
    return 2 * sum(map(_omits_zeros, X.dtypes.tolist())) >= X.shape[1]


def _omits_zeros(dtype: Any) -> bool:
    fill = getattr(dtype, "fill_value", None)
    return fill is not None and isinstance(fill, numbers.Real) and fill == 0


def _is_stored(column: Any) -> bool:
    return _omits_zeros(column.dtype) and column.dtype.subtype.kind in "biuf"


def sparse_entries(X: Any) -> int:
    """At least as many as `from_sparse_frame` stores."""
    return sum(x.array.npoints if _is_stored(x) else len(x) for _, x in X.items())


def from_sparse_frame(X: Any) -> sparse.csr_array:
    """Only a column that is not sparse is ever held whole."""
    rows, values = [], []
    for j, (_, column) in enumerate(X.items()):
        if _is_stored(column):
            rows.append(column.array.sp_index.to_int_index().indices)
            values.append(column.array.sp_values)
        else:
            whole = FrameRows("X", X.iloc[:, [j]]).whole()[:, 0]
            rows.append(np.flatnonzero(whole))
            values.append(whole[rows[-1]])
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csc_array((np.concatenate(values), np.concatenate(rows), starts), X.shape).tocsr()
