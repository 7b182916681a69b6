"""Equal rows are one row with their weights summed. In a table of levels, most rows repeat."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxreg.runtime.arrays import Host

# Merging repays its sorting from so many rows on, if at most this share of them are distinct.
LEAST_ROWS, DISTINCT = 5000, 1 / 2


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
