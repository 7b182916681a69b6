"""Turn lists, arrays, tensors and data frames into NumPy arrays, or say what is wrong and where."""

import io
import numbers
import os
from collections.abc import Mapping
from typing import Any

import jax
import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_series
from scipy import sparse

from jaxreg.design.design import OR_NO_WEIGHT, describe_non_finite
from jaxreg.design.hosts import ALONE, Hosts
from jaxreg.design.kinds import Split
from jaxreg.design.placement import stays_on_device
from jaxreg.design.sources import read_rows
from jaxreg.inputs.frames import (
    FrameRows,
    Names,
    by_labels,
    column_names,
    from_sparse_frame,
    is_frame,
    is_number,
    is_sparse_frame,
    received,
    values_of,
)
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed

BATCH = " If an axis runs over data sets, name it as batch_axis in fit, sweep or cross_validate."


def as_array(name: str, value: Any) -> Host:
    """Any values, numbers or labels. Arrays are not copied."""
    if value is None:
        raise TypeError(f"{name} is None. Pass an array, a list or a data frame.")
    if type(value) is np.ndarray:
        return value
    if sparse.issparse(value := received(name, value)):
        return value.toarray()
    if is_into_series(value):
        return values_of(name, nw.from_native(value, series_only=True))
    if is_frame(value):
        column_names(value, name)
        columns = nw.from_native(value, eager_only=True).iter_columns()
        arrays = [values_of(name, column, f", column {column.name!r}") for column in columns]
        return np.stack(arrays).T if arrays else np.zeros((len(value), 0))
    if hasattr(value, "collect"):
        raise TypeError(f"{name} is a lazy frame. Pass {name}.collect().")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        row = np.argwhere(value.mask)[0][0]
        remedy = "Impute it, or drop the row." + OR_NO_WEIGHT * (name == "y")
        raise ValueError(f"{name} has a masked value at row {row}. {remedy}")
    if hasattr(value, "detach"):  # a torch tensor, whose shortest floats NumPy lacks
        short = "bfloat16" in str(value.dtype) or "float8" in str(value.dtype)
        value = value.detach().float() if short else value.detach()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: its rows differ in length.") from error


def is_real(dtype: Any) -> bool:
    """Whether the solvers take such numbers as they are."""
    dtype = np.dtype(dtype)
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and not is_short(dtype)


def is_short(dtype: Any) -> bool:
    """Whether it is one of JAX's small types of number, such as bfloat16, which float32 holds."""
    return dtype.type.__module__ == "ml_dtypes" and jax.dtypes.issubdtype(dtype, np.number)


def as_numbers(name: str, value: Any) -> Host:
    """Real numbers, in the type that they came in where that is numeric."""
    if is_frame(value := received(name, value)):
        return FrameRows(name, value).whole()
    array = as_array(name, value)
    if is_real(array.dtype):
        return array
    if is_short(array.dtype):
        return array.astype(np.float32)
    if array.dtype.kind not in "fOUS":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}. Convert it first.")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        index = next(i for i in np.ndindex(array.shape) if not is_number(array[i]))
        raise TypeError(
            f"{name} must hold numbers, but has {listed([array[index]])} at "
            f"{place(index)}. Encode text as numbers, or drop it."
        ) from None


def place(index: Any, names: Names = None, unit: str = "row") -> str:
    if len(index) < 2:
        return f"{unit} {index[0] if len(index) else 0}"
    return f"{unit} {index[0]}, column {index[1] if names is None else repr(names[index[1]])}"


def finite(
    name: str, value: Any, unit: str = "row", signed: bool = True, names: Names = None
) -> Host:
    """Numbers that are all finite, and not negative unless `signed`."""
    value = received(name, value)
    array, names = as_numbers(name, value), names or column_names(value, name)
    low, high = (array.min(), array.max()) if array.size else (0, 0)
    if not np.isfinite([low, high]).all():
        index = tuple(np.argwhere(~np.isfinite(array))[0])
        where = place(index, names, unit)
        if unit == "row":
            raise ValueError(describe_non_finite(name, array[index], where))
        raise ValueError(f"{name} must be finite, but is {array[index]} at {where}.")
    if low < 0 and not signed:
        index = tuple(np.argwhere(array < 0)[0])
        where = f" at {place(index, names, unit)}" if index else ""
        raise ValueError(f"{name} must not be negative, but is {array[index]}{where}.")
    return array


def check_rows(name: str, array: Host, m: int, axes: int = 1) -> Host:
    """One entry per row of X. Where a vector is wanted, a single column will do."""
    if axes == 1 and array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if not 1 <= array.ndim <= axes or 0 in array.shape[1:]:
        wanted = f"({m},)" + (f" or ({m}, columns)" if axes > 1 else "")
        raise ValueError(f"{name} must have shape {wanted}, but has shape {array.shape}.")
    if len(array) != m:
        raise ValueError(f"{name} has {len(array)} rows but X has {m}. They must match.")
    return array


def as_labels(name: str, value: Any, m: int, hosts: Hosts = ALONE) -> tuple[Host, Host]:
    """The distinct labels in sort order, and each row's place among them."""
    array = check_rows(name, as_array(name, value), m)
    if array.dtype.kind == "f":
        finite(name, array)
    for row in np.flatnonzero(np.isnat(array))[:1] if array.dtype.kind in "mM" else ():
        raise ValueError(f"{name} has a missing date at row {row}. Fill it, or drop the row.")
    # NumPy turns a list's NaN into the text "nan" when the other labels are text.
    items = value if isinstance(value, list | tuple) else array if array.dtype == object else ()
    for row, item in enumerate(items):
        if is_absent(item):
            raise ValueError(f"{name} has a missing label at row {row}. Fill it, or drop the row.")
    labels, codes = _distinct(name, array)
    if not hosts.has_all_rows:
        own, (labels, _) = labels, _distinct(name, hosts.gather(labels))
        codes = np.searchsorted(labels, own.astype(labels.dtype))[codes]
    return (np.array(labels.tolist()) if labels.dtype == object else labels), codes


def is_absent(item: Any) -> bool:
    null = type(item).__name__ in ("NoneType", "NAType", "NaTType")
    return null or bool(isinstance(item, float | np.generic) and item != item)


def _distinct(name: str, labels: Host) -> tuple[Host, Host]:
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:
        raise TypeError(f"{name} mixes labels that cannot be sorted. Use one type.") from None


def _kept_in_place(X: Any) -> Any:
    """X if it is sparse, a frame, on a device or in storage, and else None."""
    if is_frame(X):
        return from_sparse_frame(X) if is_sparse_frame(X) else FrameRows("X", X)
    if sparse.issparse(X):
        return sparse.csr_array(X) if X.ndim == 2 else X
    if isinstance(X, jax.Array):
        if not stays_on_device(X):
            return None
        return X.astype(np.float32) if is_short(X.dtype) else X
    sliced = all(hasattr(X, name) for name in ("shape", "__getitem__"))
    stored = sliced and isinstance(getattr(X, "dtype", None), np.dtype) and len(X.shape) == 2
    return X if stored and (isinstance(X, np.memmap) or not isinstance(X, np.ndarray)) else None


def refuse_file(X: Any) -> None:
    """X is often mistaken for the place where it is kept."""
    if isinstance(X, str | os.PathLike | io.IOBase):
        given = "an open file" if isinstance(X, io.IOBase) else f"a path ({os.fspath(X)!r})"
        raise TypeError(
            f"X must be the data, not {given}. Read the file first, as with "
            "pandas.read_csv, or numpy.load(path, mmap_mode='r') to leave it on disk."
        )
    if isinstance(X, Mapping) and not sparse.issparse(X):  # such as an HDF5 or .npz file
        raise TypeError(
            f"X must be one array, but is a {type(X).__name__} that holds {listed(X) or 'none'}. "
            "Pick the array by its name, or make a data frame of the columns."
        )


def refuse_series(X: Any) -> None:
    if is_into_series(X):
        raise ValueError(
            "X must be (rows, features), but is a Series. For one row of a frame use X.iloc[[i]], "
            "and for one column X[[name]]."
        )


def as_matrix(X: Any) -> tuple[Any, Names]:
    """X and its column names. Its values are checked when they are first read."""
    if isinstance(X, Split):
        return X, X.names
    refuse_file(X := received("X", X))
    refuse_series(X)
    if len(shape := getattr(X, "shape", ())) == 3:  # A conversion might read it all.
        X = np.broadcast_to(0.0, shape)
    matrix = _kept_in_place(X)
    if matrix is None:
        matrix = as_numbers("X", X)
    elif not is_real(matrix.dtype):
        raise TypeError(f"X must hold real numbers, not {matrix.dtype}. Convert it first.")
    if len(matrix.shape) != 2:
        hint = " Use X.reshape(-1, 1) for one feature, or X.reshape(1, -1) for one row."
        raise ValueError(
            f"X must be (rows, features), but has shape {matrix.shape}."
            + hint * (len(matrix.shape) == 1)
            + BATCH * (len(matrix.shape) == 3)
        )
    if 0 in matrix.shape:
        raise ValueError(
            f"X has no {'rows' if not matrix.shape[0] else 'columns'}: its shape is {matrix.shape}."
        )
    return matrix, column_names(matrix) or column_names(X)


def finite_rows(X: Any, rows: slice, names: Names) -> Any:
    """Some rows of a matrix from `as_matrix`, dense or sparse, checked."""
    block = X[rows] if sparse.issparse(X) else read_rows(X, rows)
    if not np.isfinite(block.data if sparse.issparse(X) else block).all():
        found = sparse.coo_array(block.astype(np.float64))
        first = np.isfinite(found.data).argmin()
        where = place((rows.start + found.row[first], found.col[first]), names)
        raise ValueError(describe_non_finite("X", found.data[first], where))
    return block


def row_weights(sample_weight: Any, m: int) -> Host:
    """(rows, targets or 1)."""
    weight = finite("sample_weight", sample_weight, signed=False)
    weight = np.full(m, weight) if weight.ndim == 0 else weight
    return check_rows("sample_weight", weight, m, 2).reshape(m, -1)


def as_offset(offset: Any, m: int, outputs: int) -> Host | None:
    """(rows, 1) or (rows, outputs)."""
    if offset is None:
        return None
    array = finite("offset", offset)
    array = check_rows("offset", np.full(m, array) if array.ndim == 0 else array, m, 2).reshape(
        m, -1
    )
    if array.shape[1] not in (1, outputs):
        raise ValueError(
            f"offset has {array.shape[1]} columns, but the model has {outputs} outputs."
        )
    return array


def keyed(value: Any, names: Names) -> Any:
    """A Series as a dict, unless its index only counts."""
    if is_into_series(value) and names is not None and hasattr(value, "keys"):
        keys = list(value.keys())
        return value if keys == list(range(len(keys))) and keys != names else value.to_dict()
    return value


def by_column(name: str, value: Any, n: int, names: Names, default: Any) -> Any:
    """One value per feature, from a sequence, or from a dict or Series keyed by column."""
    value = keyed(value, names)
    if not isinstance(value, Mapping):
        return value
    columns = range(n) if names is None else names
    if unknown := value.keys() - set(columns):
        raise ValueError(f"{name} names {listed(unknown)}, but X's columns are {listed(columns)}.")
    return [value.get(column, default) for column in columns]


def as_lams(name: str, value: Any, targets: Names = None) -> Host:
    """With the `targets`' names, a dict or Series may give one for each."""
    if isinstance(value := by_labels(value, targets), Mapping):
        raise ValueError(f"{name} must be numbers, or a dict with just the names of y's columns.")
    if isinstance(value, str) and not is_number(value):
        raise TypeError(f"{name} must be numbers, not {value!r}. Give a family as family=.")
    lams = finite(name, value, "position", signed=False).astype(np.float64)
    if lams.ndim > 1 or not lams.size:
        raise ValueError(f"{name} must be one or more numbers, but has shape {lams.shape}.")
    return lams


def lists_pairs(cv: Any) -> bool:
    """Whether a sequence given as `cv` holds (train, test) pairs, rather than fold labels."""
    if hasattr(cv, "shape"):
        return len(cv.shape) == 3
    return len(cv) == 0 or isinstance(cv[0], tuple | list)


def as_bytes(memory: Any) -> float | None:
    if memory is not None and (isinstance(memory, bool) or not isinstance(memory, numbers.Real)):
        raise TypeError(f"memory must be a number of bytes, such as 2e9, not {memory!r}.")
    if memory is not None and not float(memory) > 0:
        raise ValueError(f"memory must be a positive number of bytes, but is {memory}.")
    return None if memory is None else float(memory)
