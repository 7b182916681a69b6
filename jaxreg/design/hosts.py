"""The processes that share the rows. Each holds a run of them, in the order of their numbers.

An array over the rows has only this process's, so whatever is said of all the rows goes through
here. All processes must take the same steps, so none may branch on its own rows or their number.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.design.link import Link
from jaxreg.runtime.arrays import Host, Tensor, flattened, unflattened


class Hosts:
    """`counts` is each one's rows. Without a `link` there is one, and nothing is copied."""

    def __init__(self, counts: Sequence[int] = (0,), link: Link | None = None) -> None:
        self.link, self.rows, self.most = link, sum(counts), max(counts)
        number = link.number if link else 0
        self.count, first = counts[number], sum(counts[:number])
        self.own = slice(first, first + self.count)  # among all the rows

    @property
    def has_all_rows(self) -> bool:
        return self.link is None

    def collect(self, item: Any) -> list[Any]:
        """Every process's item."""
        return self.link.collect(jax.device_get(item)) if self.link else [item]

    def first(self, tree: Any) -> Any:
        """The first process's arrays, for a result that each might have rounded its own way."""
        if not self.link:
            return tree
        return self.sum(jax.tree.map(lambda x: np.asarray(x) * (self.own.start == 0), tree))

    def sum(self, tree: Any) -> Any:
        """Turn sums over this process's rows into sums over all of them."""
        if not self.link:
            return tree
        tree = jax.tree.map(np.asarray, tree)
        return unflattened(self.link.sum(flattened(tree)), tree)

    def total(self, values: Host) -> Any:
        """The sum over all the rows, which are the last axis. Of a mask, the count."""
        return self.sum(values.sum(axis=-1))

    def max(self, values: Tensor) -> Any:
        return np.max(self.collect(values), axis=0) if self.link else values

    def any(self, flags: Any) -> Any:
        return self.sum(np.asarray(flags, int)) > 0 if self.link else flags

    def differ(self, a: Host, b: Host) -> bool:
        return self.any(not np.array_equal(a, b))

    def gather(self, values: Host, axis: int = 0) -> Host:
        """For all the rows. Only what must see them together may ask."""
        return np.concatenate(self.collect(values), axis) if self.link else values

    def numbers(self, index: Host) -> Host:
        """Turn each process's list of its own rows into one list, numbered among all the rows."""
        return self.gather(index + self.own.start)

    def place(self, row: int) -> int | None:
        """Where one of all the rows is among this process's, if it is."""
        return row - self.own.start if self.own.start <= row < self.own.stop else None


ALONE = Hosts()
