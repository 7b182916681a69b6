"""The copies that converting the caller's data makes, which count against the memory budget."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxreg.design.columns import Collect
from jaxreg.design.hosts import ALONE
from jaxreg.design.kinds import Split
from jaxreg.fitting import frames, inputs
from jaxreg.fitting.budget import PER_ENTRY, is_sparse_enough
from jaxreg.fitting.frames import FrameRows, Names, is_frame
from jaxreg.fitting.memory import Memory
from jaxreg.fitting.tables.encoding import Encoding
from jaxreg.fitting.tables.learning import encoded
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import at_a_time, batches
from jaxreg.runtime.threads import side_by_side

# A frame whose copy would take more than this share of the budget is read by rows instead.
FRAME_SHARE = 1 / 4
# The bytes of an entry in CSR, and at the peak of getting there from a format that is not CSC.
ENTRY, SORTING = 12, 40
# A smaller array is not searched for zeros.
WORTH_COMPRESSING = 2e6


class Converted(NamedTuple):
    X: Any  # as `as_matrix` gives it
    names: Names
    encoding: Encoding | None
    memory: Memory  # what is left once y and the offset are converted too
    patterns: Host | None = None  # which rows are equal, if many are known to be


def converted(
    arguments: Mapping[str, Any], memory: Memory, collect: Collect = ALONE.collect
) -> Converted:
    """From the arguments of a fitting function."""
    if isinstance(X := arguments["X"], Split):  # The processes have done this together.
        return Converted(X, X.names, X.encoding, X.memory)
    for name in ("y", "offset"):
        size = _dense_size(name, arguments.get(name))
        memory = memory.less(size, f"Converting {name}", "or pass a NumPy array")
    if is_frame(X):
        frames.refuse_saved_index(X)
    if table := encoded(arguments, memory, collect):
        return Converted(table[0], table[1].names(), *table[1:])
    if frames.is_sparse_frame(X) or sparse.issparse(X):
        kept, peak = _sparse_sizes(X)
        remedy = "or pass a SciPy CSR array without duplicate entries"
        memory.require(peak, "Converting X", remedy)
        memory = memory.less(kept, "Converting X", remedy)
    elif not is_frame(X):
        memory = memory.less(
            _dense_size("X", X), "Converting X", "or pass a NumPy array of numbers"
        )
    X, names = inputs.as_matrix(X)
    if isinstance(X, FrameRows) and (size := X.copy_size) <= FRAME_SHARE * memory.host:
        X, memory = X.whole(), memory.less(size, "Converting X", "or pass a NumPy array")
    return Converted(X, names, None, memory)


def compressed(X: Any, memory: Memory, threads: int) -> tuple[Any, Memory]:
    """X as a sparse array if it is large, mostly zeros, and has room. Otherwise as it is."""
    if type(X) is not np.ndarray or X.size < WORTH_COMPRESSING or X.shape[1] > len(X):
        return X, memory
    (m, n), sample = X.shape, X[:: len(X) // 256 + 1]
    stored = np.count_nonzero(sample) * m / len(sample)
    if not is_sparse_enough(stored, m, n) or 2 * PER_ENTRY * stored > memory.host * FRAME_SHARE:
        return X, memory
    by_columns = abs(X.strides[0]) < abs(X.strides[1])
    lines, dtype = X.T if by_columns else X, np.result_type(X.dtype, np.float32)

    def part(some: slice) -> sparse.csr_array:
        block = lines[some]
        line, place = np.divmod(np.flatnonzero(block != 0), block.shape[1])
        starts = np.searchsorted(line, np.arange(len(block) + 1))
        entries = block[line, place].astype(dtype), place.astype(np.int32), starts.astype(np.int32)
        return sparse.csr_array(entries, block.shape)

    runs = batches(len(lines), at_a_time(lines.shape[1]))
    found = sparse.vstack(side_by_side(part, runs, threads), "csr")
    if not is_sparse_enough(found.nnz, m, n) or 2 * PER_ENTRY * found.nnz > memory.host:
        return X, memory
    found = found.T.tocsr() if by_columns else found
    return found, memory.less(ENTRY * found.nnz, "Converting X", "or pass a SciPy CSR array")


def _sparse_sizes(X: Any) -> tuple[int, int]:
    """Of its copy as CSR in canonical form, and of all that is needed to make that."""
    form = X.format if sparse.issparse(X) else "frame"
    entries = X.nnz if sparse.issparse(X) else frames.sparse_entries(X)
    canonical = form in ("csr", "csc") and X.has_canonical_format
    kept = 0 if form == "csr" and canonical else ENTRY * entries
    return kept, kept if form == "csr" or canonical else SORTING * entries


def _dense_size(name: str, value: Any) -> float:
    """Of the array that is made of it. An array of numbers is used in place."""
    if is_frame(value):
        return FrameRows(name, value).copy_size if value.shape[1] > 1 else 0
    if sparse.issparse(value):
        return np.prod(value.shape, dtype=float) * value.dtype.itemsize
    if isinstance(value, list | tuple) and value:
        return 8 * len(value) * len(value[0]) if isinstance(value[0], list | np.ndarray) else 0
    if isinstance(value, np.ndarray) and value.ndim == 2 and not inputs.is_real(value.dtype):
        return 8 * value.size
    return 0
