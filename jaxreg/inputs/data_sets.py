"""An X with one more axis, read one data set at a time."""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from jaxreg.inputs import checks, frames
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import naming_data_set
from jaxreg.runtime.sizes import at_a_time, batches


class DataSets:
    """Of an array, anything that is sliced like one, or a list of matrices."""

    def __init__(self, X: Any, axis: Any) -> None:
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(f"batch_axis must be a whole number, not {axis!r}.")
        if not -3 <= int(axis) < 3:
            raise ValueError(f"batch_axis must be 0, 1 or 2, as X has three axes, but is {axis}.")
        if isinstance(X, dict | Iterator) and not sparse.issparse(X):
            remedy = "list(X.values())" if isinstance(X, dict) else "list(X)"
            raise TypeError(f"X must be an array or a list of matrices. Pass {remedy}.")
        checks.refuse_file(X := frames.received("X", X))
        self.axis, self.listed = int(axis) % 3, False
        if self.axis == 0 and isinstance(X, list | tuple):
            self.listed = all(len(getattr(x, "shape", ())) == 2 for x in X)
        if not self.listed:
            X = X if hasattr(X, "shape") else checks.as_numbers("X", X)
            if len(X.shape) != 3 or sparse.issparse(X):
                raise ValueError(
                    "With batch_axis, X must be dense and have three axes: rows, features and the "
                    f"data sets. It has shape {tuple(X.shape)}."
                    + " Reshape it, so that one axis runs over all the data sets."
                    * (len(X.shape) > 3)
                )
        self.X = X
        if not len(self):
            raise ValueError(f"X has no data sets along batch_axis={axis}.")

    def __len__(self) -> int:
        return len(self.X) if self.listed else self.X.shape[self.axis]

    def __getitem__(self, i: Any) -> Any:
        return self.X[i] if self.listed else self.X[(slice(None),) * self.axis + (i,)]

    @property
    def alike(self) -> bool:
        """Whether all are dense arrays of one shape and type."""
        if not self.listed:
            return True
        plain = not any(sparse.issparse(x) or frames.is_frame(x) for x in self.X)
        return plain and len({(tuple(x.shape), x.dtype) for x in self.X}) == 1

    def read(self, some: slice) -> Host:
        """(sets, rows, features), for those that are `alike`."""
        return np.stack([checks.as_numbers("X", self[i]) for i in range(some.start, some.stop)])

    def require_finite(self) -> None:
        """Before any work that a bad data set would waste, if X is NumPy's and cheap to read."""
        if not isinstance(self.X, np.ndarray) or self.X.dtype.kind != "f":
            return
        m, n = self[0].shape
        for some in batches(len(self), at_a_time(m * n)):
            for rows in batches(m, at_a_time(n)):
                part = np.moveaxis(self[some], self.axis, 0)[:, rows]
                for i in np.flatnonzero(~np.ma.filled(np.isfinite(part), False).all(axis=(1, 2))):
                    with naming_data_set(some.start + i):
                        _refuse(self[some.start + i], rows)


def _refuse(X: Host, rows: slice) -> None:
    for column in np.flatnonzero(np.isnan(X).all(axis=0))[:1]:
        raise ValueError(
            f"X's column {column} has no values, only NaN. Set such columns to 0, as "
            "np.nan_to_num does, and they add nothing."
        )
    checks.finite_rows(X, rows, None)
