"""How rows are cut into blocks of one size, and spread over this process's devices."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.data.arrays import Host, aligned, bucket, even, slices

ROWS = "rows"  # The mesh's one axis.


class Part(NamedTuple):
    """The rows of one block. Repeats fill it up, and must get no weight."""

    rows: Host  # (size,)
    real: Host  # (size,)

    def masked(self, values: Host) -> Host:
        """`values` (..., size) in float64, and zero for the repeats."""
        return np.multiply(values, self.real, out=aligned(values.shape))


def filled(index: Host, size: int, spare: int) -> Part:
    return Part(
        np.pad(index, (0, size - len(index)), constant_values=spare), np.arange(size) < len(index)
    )


def along(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, ROWS)


@dataclass
class Layout:
    """Rows that this process has all of, in any order."""

    mesh: Mesh | None  # None is JAX's default device
    room: float  # how many numbers a block may hold
    resident: bool  # whether the devices may keep all the blocks
    threads: int = 1  # how many tasks may run `side_by_side`

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def size(self, count: int, width: int, most: float) -> int:
        """The size of the blocks for so many rows, with at most about `most` on each device."""
        share = math.ceil(count / self.devices)
        return (
            bucket(even(share, min(most, self.room / max(width, 1) / self.devices))) * self.devices
        )

    def parts(self, index: Host, size: int) -> list[Part]:
        """Blocks for this process's share of these rising row numbers."""
        return [filled(index[some], size, index[some][-1]) for some in slices(len(index), size)]

    def turn(self, part: Part) -> int:
        """Parts are cheapest to read in the order of this key."""
        return 0

    def sharding(self, axis: int) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, along(axis))

    def put(self, array: Host, axis: int) -> Any:
        """Move an array to the devices, sharded along its axis of rows."""
        return jax.device_put(array, self.sharding(axis))

    def add_up(self, sums: Any) -> Any:
        """Turn sums over this process's parts into sums over all the rows."""
        return sums

    def collect(self, items: list[Any]) -> list[Any]:
        """Turn a list about this process's parts into one about all the rows."""
        return items

    def replicated(self) -> "Layout":
        """The layout of something that every process has worked out for all the rows."""
        return Layout(self.mesh, self.room, resident=True, threads=self.threads)
