"""X's blocks together with some arrays over their rows, which Python takes one by one.

It offers a solver what `Scan` does inside a program.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg.design.passes import Data
from jaxreg.runtime.programs import compiled


class Blocks:
    """For rows as `Data.split` gives them. `tick` is called after each pass."""

    def __init__(self, data: Data, rows: Any, dtype: np.dtype, tick: Callable[[], object]) -> None:
        self.data, self.rows, self.dtype, self.tick = data, rows, dtype, tick
        self.on_host = data.layout.on_host
        self._count = 0 if self.on_host else int(data.hosts.sum(len(data.parts)))

    def count(self, beside: int) -> int:
        return self._count

    def sum(self, term: Any, static: Any, *args: Any, beside: int = 0, piece: int = 0) -> Any:
        """Over all the rows, on the host. There a term gets about `piece` rows at a time."""
        bound = partial(term, static) if self.on_host else compiled(term, static)
        found = self.data.sum(bound, self.dtype, self.rows, *args, piece=piece)
        self.tick()
        return found if self.on_host else jax.tree.map(np.array, found)


def blocks_of(data: Data, rows: Any, dtype: np.dtype, tick: Callable[[], object]) -> Any:
    """A `Scan` where the rows stay on the devices, and otherwise `Blocks`."""
    return data.scan(rows, dtype) if data.scanned else Blocks(data, rows, dtype, tick)
