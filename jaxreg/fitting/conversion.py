"""The copies that converting the caller's data makes, which count against the memory budget."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxreg.data.kinds import Split
from jaxreg.fitting import frames, inputs
from jaxreg.fitting.frames import FrameRows, Names, is_frame
from jaxreg.fitting.memory import Memory

# A frame whose copy would take more than this share of the budget is read by rows instead.
FRAME_SHARE = 1 / 4
# The bytes of an entry in CSR, and at the peak of getting there from a format that is not CSC.
ENTRY, SORTING = 12, 40


def converted(X: Any, memory: Memory, **by_row: Any) -> tuple[Any, Names, Memory]:
    """X as `as_matrix` gives it, its names, and what is left once `by_row` is converted too."""
    if isinstance(X, Split):  # The processes have done this, and agreed on their memory.
        return X, X.names, X.memory
    for name, value in by_row.items():
        memory = memory.less(
            _dense_size(name, value), f"Converting {name}", "or pass a NumPy array"
        )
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
    return X, names, memory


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
