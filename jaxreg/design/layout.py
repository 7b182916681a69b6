"""How rows are cut into blocks, and where those are: on the host, or spread over devices."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.design.hosts import Hosts
from jaxreg.design.threads import shares, side_by_side
from jaxreg.runtime.arrays import Host, Tensor, as_slice
from jaxreg.runtime.programs import compiled
from jaxreg.runtime.sizes import batches, bucket, even, slices

ROWS = "rows"  # The mesh's one axis.
# A matrix of up to so many numbers gets spare rows, so that nearby shapes share their programs. For
# a larger one, the copy and the work would cost more than compiling does.
PADDED = 1 << 22
# On a CPU, a block that a program scans has at most so many numbers, so that it stays in the cache.
SCANNED = 1 << 20


class Part(NamedTuple):
    """The rows of one block. On a device, repeats fill it up, and must get no weight."""

    rows: Host  # (size,)
    real: Host  # (size,)

    def take(self, values: Host) -> Host:
        """This block's part of `values` (..., all rows), with zeros for the repeats."""
        return self.masked(values[..., as_slice(self.rows)])

    def masked(self, values: Host) -> Host:
        return values if self.real.all() else np.where(self.real, values, 0)


def filled(index: Host, size: int, spare: int) -> Part:
    rows = np.concatenate([index, np.full(size - len(index), spare)])
    return Part(rows, np.arange(size) < len(index))


def along(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, ROWS)


def _on_mesh(mesh: Mesh, tree: Any) -> Any:
    """The same buffers, as arrays over a mesh with more or fewer hosts."""

    def moved(x: Any) -> Any:
        if not isinstance(x, Array):
            return x
        shards, spec = [shard.data for shard in x.addressable_shards], x.sharding.spec  # type: ignore[attr-defined]
        shape = [
            n * mesh.size if i < len(spec) and spec[i] else n for i, n in enumerate(shards[0].shape)
        ]
        return jax.make_array_from_single_device_arrays(
            tuple(shape), NamedSharding(mesh, spec), shards
        )

    return jax.tree.map(moved, tree)


@dataclass
class Layout:
    """This process's rows."""

    hosts: Hosts
    mesh: Mesh | None  # this process's devices. None is the host, where NumPy takes the products.
    room: float  # how many numbers a block may hold
    threads: int = 1  # how many tasks may run `side_by_side`
    # The devices of all the hosts, where whole programs run. With None, Python takes each step.
    joint: Mesh | None = None

    @staticmethod
    def on(
        devices: Sequence[Any] | None, hosts: Hosts, room: float, threads: int, jit: bool
    ) -> "Layout":
        """One program can span the hosts if each has devices of its own, and as many."""
        if not devices:
            return Layout(hosts, None, room, threads)
        mesh = Mesh(devices, (ROWS,))
        if not (jit and hosts.link):
            return Layout(hosts, mesh, room, 1, mesh if jit else None)
        known = {device.id: device for device in jax.devices(devices[0].platform)}
        ids = hosts.collect([device.id for device in devices])
        every = [known[i] for own in ids for i in own]
        spans = len(set(every)) == len(every) and len(set(map(len, ids))) == 1
        return Layout(hosts, mesh, room, 1, Mesh(every, (ROWS,)) if spans else None)

    @property
    def on_host(self) -> bool:
        return self.mesh is None

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def scan_room(self) -> int:
        """`room` for each device in a program. It is one of few, since it is compiled in."""
        assert self.mesh is not None
        most = SCANNED if self.mesh.devices[0].platform == "cpu" else np.inf
        return 1 << int(math.log2(max(min(self.room / self.devices, most), 1)))

    def size(self, count: int, width: int, most: float = np.inf) -> int:
        """The size of the blocks for so many rows. `most` is what suits the host's cache."""
        fits = self.room / max(width, 1) / self.devices
        if self.mesh is None:
            return even(count, min(most, fits))
        return bucket(even(math.ceil(count / self.devices), fits)) * self.devices

    def parts(self, index: Host, size: int) -> list[Part]:
        """Blocks for these rising row numbers."""
        runs = (index[some] for some in slices(len(index), size))
        return [filled(run, len(run) if self.mesh is None else size, run[-1]) for run in runs]

    def at_once(self, most: float = np.inf, exchanges: bool = False) -> int:
        """How many tasks run together. Those with exchanges between hosts must keep their order."""
        return 1 if exchanges and self.hosts.link else int(min(self.threads, most))

    def map(
        self,
        task: Callable[[Any], Any],
        items: Iterable[Any],
        most: float = np.inf,
        exchanges: bool = False,
    ) -> list[Any]:
        """Independent tasks, with their results in order."""
        return side_by_side(task, items, self.at_once(most, exchanges))

    def runs(self, count: int) -> list[slice]:
        """So many items, cut into a run for each task that `map` takes at once."""
        return shares(count, self.threads)

    def rounds(self, count: int) -> list[slice]:
        """So many items, cut into rounds that `map` takes at once."""
        return batches(count, self.threads)

    def turn(self, part: Part) -> int:
        """Parts are cheapest to read in the order of this key."""
        return 0

    # Rows that stay on the devices: each holds a run of `span` of them.

    def span_for(self, width: int) -> int:
        most = self.hosts.most
        return -(-(bucket(most + 128) if most * width <= PADDED else most) // self.devices)

    def spread(self, X: Any, span: int) -> Array:
        """Move a matrix there, in its own dtype. Repeats of its last row fill up the runs."""

        def share(index: Any) -> Host:
            first = min(index[0].start or 0, len(X) - 1)
            rows = np.asarray(X[first : first + span], X.dtype.newbyteorder("="))
            return (
                np.pad(rows, ((0, span - len(rows)), (0, 0)), "edge") if span > len(rows) else rows
            )

        shape = span * self.devices, X.shape[1]
        return jax.make_array_from_callback(shape, self.sharding(0), share)

    def every_row(self, span: int) -> Part:
        return filled(np.arange(self.hosts.count), span * self.devices, self.hosts.count - 1)

    def owned(self, index: Host, span: int) -> list[Host]:
        """Each device's part of these rising row numbers."""
        return np.split(index, np.searchsorted(index, span * np.arange(1, self.devices)))

    def owned_parts(self, index: Host, size: int, span: int) -> list[Part]:
        """As `parts`, where each device's share of a block comes from its own rows."""
        owned, share = self.owned(index, span), size // self.devices
        spares = np.minimum(span * np.arange(self.devices), self.hosts.count - 1)
        blocks = (
            [filled(own[some], share, spare) for own, spare in zip(owned, spares, strict=True)]
            for some in slices(max(map(len, owned)), share) or [slice(0)]
        )
        return [Part(*map(np.concatenate, zip(*block, strict=True))) for block in blocks]

    def places(self, rows: Host, span: int) -> Array:
        """Where each device finds its share of such a part's rows."""
        return self.put((rows % span).astype(np.int32), 0)

    def sharding(self, axis: int | None) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, PartitionSpec() if axis is None else along(axis))

    def put(self, array: Any, axis: int | None = None) -> Tensor:
        """Move arrays to the devices, sharded along their axis of rows if they have one."""
        return array if self.mesh is None else jax.device_put(array, self.sharding(axis))

    def launch(self, function: Any, *static: Any, loop: bool = False) -> Callable[..., Any]:
        """As `compiled`, for one program on the `joint` devices."""
        program, link = compiled(function, *static, loop=loop), self.hosts.link
        if link is None:
            return program

        def call(*args: Any) -> Any:
            assert self.mesh and self.joint
            link.meet()  # A process that has failed would never join the program.
            return _on_mesh(self.mesh, program(*_on_mesh(self.joint, args)))

        return call

    @property
    def factorises(self) -> bool:
        """Whether the devices do. Those of several hosts might round apart, and turn an axis."""
        return self.joint is not None and not self.hosts.link

    def offloaded(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """A function of a few square matrices, which the devices run if they factorise."""
        if not self.factorises:
            return partial(function, *static)
        return lambda *args: jax.device_get(compiled(function, *static)(*self.put(args)))

    def in_memory(self) -> "Layout":
        """That of rows that have been worked out from these, and need no reading."""
        return Layout(self.hosts, self.mesh, self.room, self.threads, self.joint)

    def hosted(self) -> "Layout":
        """The same on the host."""
        return Layout(self.hosts, None, self.room, self.threads)

    def on_first_device(self) -> "Layout":
        """The same on the first device of each host."""
        first = (x and Mesh(x.devices[:: self.devices], (ROWS,)) for x in (self.mesh, self.joint))
        mesh, joint = first
        return Layout(self.hosts, mesh, self.room, self.threads, joint)
