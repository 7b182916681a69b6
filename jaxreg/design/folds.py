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
    nbytes: int = 0  # what splits that are no partition take

    def and_all_rows(self, m: int) -> "Folds":
        """These folds, then one that trains and is scored on every row."""
        every = np.ones(m, bool)
        return Folds(
            self.size + 1, lambda k: self.pair(k) if k < self.size else (every, every), self.labels
        )

    def always_training(self, rows: Host) -> "Folds":
        """With the rows of this mask in every fold's training rows, and held out by none."""
        if self.labels is not None:
            return partition(np.where(rows, -1, self.labels), self.size)

        def pair(k: int) -> tuple[Host, Host]:
            train, test = self.pair(k)
            return np.maximum(train, rows), test * ~rows

        return self._replace(pair=pair)

    def only(self, numbers: list[int]) -> "Folds":
        if len(numbers) == self.size:
            return self
        if self.labels is None:
            return self._replace(size=len(numbers), pair=lambda k: self.pair(numbers[k]))
        places = np.full(self.size + 1, -1)
        places[numbers] = np.arange(len(numbers))
        return partition(places[self.labels], len(numbers))


def partition(labels: Host, size: int) -> Folds:
    return Folds(size, lambda k: (labels != k, labels == k), labels)


def all_rows(m: int) -> Folds:
    return partition(np.full(m, -1), 0).and_all_rows(m)
