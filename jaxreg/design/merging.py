"""Equal rows are one row with their weights summed. In a table of levels, most rows repeat."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.runtime.arrays import Host, noise

# Merging repays its sorting from so many rows on, if at most this share of them are distinct.
LEAST_ROWS, DISTINCT = 5000, 1 / 2
# Sparse rows with more entries than this seldom repeat.
FEW_ENTRIES = 16


def patterns(columns: Iterable[Host], m: int) -> Host | None:
    """A number for each row, shared by those that are equal in every column. None if few are."""
    if m < LEAST_ROWS:
        return None
    key, count = np.zeros(m, np.int64), 1
    for column in columns:
        if column.dtype.kind == "b":
            codes = column
        elif column.dtype.kind == "i" and int(column.max()) - int(column.min()) < m:
            codes = column.astype(np.int64) - column.min()
        else:
            codes = np.unique(column, return_inverse=True)[1]
        key, count = key * (size := int(codes.max()) + 1) + codes, count * size
        if count > DISTINCT * m:
            key = np.unique(key, return_inverse=True)[1]
            if (count := int(key.max()) + 1) > DISTINCT * m:
                return None
    return key


def sparse_patterns(X: Any) -> Host | None:
    """The same for the rows of a CSR array, if they have few entries, as encoded levels do."""
    m, n = X.shape
    if m < LEAST_ROWS or X.nnz > FEW_ENTRIES * m:
        return None
    _, first, key = np.unique(X @ noise(n), return_index=True, return_inverse=True)
    # Unequal rows can have the same sum, where one column is far larger than the others.
    return key if len(first) <= DISTINCT * m and not (X[first[key]] != X).nnz else None


class Merged(NamedTuple):
    rows: Host  # the first row of each pattern, rising
    first: Host  # (rows,): that of each row's

    @staticmethod
    def of(patterns: Host) -> "Merged":
        _, index, places = np.unique(patterns, return_index=True, return_inverse=True)
        return Merged(np.sort(index), index[places])

    def weights(self, weight: Host) -> Host:
        """(problems, rows), with each pattern's weight on its first row."""
        return np.stack([np.bincount(self.first, own, len(own)) for own in weight])
