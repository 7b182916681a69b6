"""The copies that converting the caller's data makes, which count against the memory budget."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxreg.design.columns import Collect
from jaxreg.design.hosts import ALONE
from jaxreg.design.kinds import Split
from jaxreg.design.memory import Memory
from jaxreg.design.workspace import COPY_SHARE, CSR_ENTRY
from jaxreg.inputs import checks, frames
from jaxreg.inputs.frames import FrameRows, Names, is_frame
from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.inputs.tables.learning import encoded
from jaxreg.inputs.times import is_in_time
from jaxreg.runtime.arrays import Host

# The bytes of an entry at the peak of getting to CSR from a format that is not CSC.
SORTING = 40


class Converted(NamedTuple):
    X: Any  # as `as_matrix` gives it
    names: Names
    encoding: Encoding | None
    memory: Memory  # what is left once y and the offset are converted too
    in_time: bool
    patterns: Host | None = None  # which rows are equal, if many are known to be


def converted(
    arguments: Mapping[str, Any], memory: Memory, collect: Collect = ALONE.collect
) -> Converted:
    """From the arguments of a fitting function."""
    if isinstance(X := arguments["X"], Split):  # The processes have done this together.
        return Converted(X, X.names, X.encoding, X.memory, X.in_time)
    in_time = is_in_time(X) or is_in_time(arguments.get("y"))
    for name in ("y", "offset"):
        size = _dense_size(name, arguments.get(name))
        memory = memory.less(size, f"Converting {name}", "or pass a NumPy array")
    if is_frame(X):
        frames.refuse_saved_index(X)
    if table := encoded(arguments, memory, collect):
        return Converted(table[0], table[1].names(), *table[1:3], in_time, table[3])
    if frames.is_sparse_frame(X) or sparse.issparse(X):
        kept, peak = _sparse_sizes(X)
        remedy = "or pass a SciPy CSR array without duplicate entries"
        memory.require(peak, "Converting X", remedy)
        memory = memory.less(kept, "Converting X", remedy)
    elif not is_frame(X):
        memory = memory.less(
            _dense_size("X", X), "Converting X", "or pass a NumPy array of numbers"
        )
    X, names = checks.as_matrix(X)
    # A frame whose copy would be too large is read by rows instead.
    if isinstance(X, FrameRows) and (size := X.copy_size) <= COPY_SHARE * memory.host:
        X, memory = X.whole(), memory.less(size, "Converting X", "or pass a NumPy array")
    return Converted(X, names, None, memory, in_time)


def _sparse_sizes(X: Any) -> tuple[int, int]:
    """Of its copy as CSR in canonical form, and of all that is needed to make that."""
    form = X.format if sparse.issparse(X) else "frame"
    entries = X.nnz if sparse.issparse(X) else frames.sparse_entries(X)
    canonical = form in ("csr", "csc") and X.has_canonical_format
    kept = 0 if form == "csr" and canonical else CSR_ENTRY * entries
    return kept, kept if form == "csr" or canonical else SORTING * entries


def _dense_size(name: str, value: Any) -> float:
    """Of the array that is made of it. An array of numbers is used in place."""
    if is_frame(value):
        return FrameRows(name, value).copy_size if value.shape[1] > 1 else 0
    if sparse.issparse(value):
        return np.prod(value.shape, dtype=float) * value.dtype.itemsize
    if isinstance(value, list | tuple) and value:
        return 8 * len(value) * len(value[0]) if isinstance(value[0], list | np.ndarray) else 0
    if isinstance(value, np.ndarray) and value.ndim == 2 and not checks.is_real(value.dtype):
        return 8 * value.size
    return 0
