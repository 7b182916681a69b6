"""A fold is a pair of weights on the rows, never a copy of X."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.runtime.arrays import Host


class Folds(NamedTuple):
    """Folds that are made on demand, so that their number costs no memory."""

    size: int
    # Fold k → how often each row trains, and how often it is held out.
    pair: Callable[[int], tuple[Host, Host]]
    # Each row's fold, where a fold trains on all that it does not hold out. −1 is in no fold.
    labels: Host | None = None

    def and_all_rows(self, m: int) -> "Folds":
        """These folds, then one that trains and is scored on every row."""
        every = np.ones(m, bool)
        return Folds(
            self.size + 1, lambda k: self.pair(k) if k < self.size else (every, every), self.labels
        )


def partition(labels: Host, size: int) -> Folds:
    return Folds(size, lambda k: (labels != k, labels == k), labels)


def all_rows(m: int) -> Folds:
    return partition(np.full(m, -1), 0).and_all_rows(m)
