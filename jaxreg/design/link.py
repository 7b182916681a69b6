"""What passes between the processes of one call: arrays and JSON, and never a pickle.

Every exchange opens alike. So a process that fails can tell the others at whichever exchange they
have reached, and none is left waiting.
"""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.runtime.arrays import Host
from jaxreg.runtime.encoding import Decoder, Encoder
from jaxreg.runtime.programs import compiled
from jaxreg.runtime.sizes import bucket

# What an exchange is for. That of a sum is its length.
ITEMS, DONE, FAILED, MEETING = -1, -2, -3, -4
NOTHING = np.zeros(0, np.uint8)
ERRORS = {kind.__name__: kind for kind in (TypeError, ValueError, MemoryError)}


def pack(item: Any) -> Host:
    """The bytes of an .npz file with the item's arrays and its JSON."""
    encoder, file = Encoder("send"), io.BytesIO()
    tree = json.dumps(encoder.encode(item)).encode()
    arrays: dict[str, Any] = {"tree": np.frombuffer(tree, np.uint8), **encoder.arrays}
    np.savez(file, **arrays)
    return np.frombuffer(file.getbuffer(), np.uint8)


def unpack(message: Host) -> Any:
    """The item, in which a named tuple has become a plain one."""
    with np.load(io.BytesIO(message.data), allow_pickle=False) as file:
        tree = json.loads(file["tree"].tobytes())
        return Decoder(lambda name: file[f"{name}.npy"]).decode(tree)


@cache
def _leaders() -> Mesh:
    return Mesh([jax.local_devices(process)[0] for process in range(jax.process_count())], "hosts")


def _total(mesh: Mesh, stacked: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(stacked.sum(0), NamedSharding(mesh, PartitionSpec()))


class Link:
    """This process's end. All must make the same exchanges, in the same order."""

    def __init__(self, number: int) -> None:
        self.number, self.open = number, True

    def stack(self, vector: Host) -> Host:
        """(processes, length): each one's vector."""
        return process_allgather(vector)

    def add(self, vector: Host) -> Host:
        """The sum of each one's vector."""
        by_process = NamedSharding(_leaders(), PartitionSpec("hosts"))
        stacked = jax.make_array_from_process_local_data(by_process, vector[None])
        return np.asarray(compiled(_total, _leaders())(stacked))

    def collect(self, item: Any) -> list[Any]:
        return list(map(unpack, self._exchange(ITEMS, pack(item))))

    def meet(self) -> None:
        """Wait for the others, and raise if one has failed."""
        self._exchange(MEETING)

    def sum(self, vector: Host) -> Host:
        self._exchange(len(vector))
        return self.add(_padded(vector, len(vector)))[: len(vector)]

    def _exchange(self, purpose: int, message: Host = NOTHING) -> list[Host]:
        """Each process's message. Raises if any has failed, unless all have in the same way."""
        self.open = False
        purposes, lengths = self.stack(np.array([purpose, len(message)])).T
        rows: Any = self.stack(_padded(message, int(lengths.max()))) if lengths.any() else []
        found = [row[:length] for row, length in zip(rows, lengths, strict=False)]
        errors = {p: unpack(found[p]) for p in np.flatnonzero(purposes == FAILED).tolist()}
        for process, (kind, words) in errors.items():
            if [*errors.values()].count((kind, words)) < len(purposes):
                raise ERRORS.get(kind, RuntimeError)(f"In process {process}: {words}")
        if np.ptp(purposes):
            raise RuntimeError(
                "The processes have taken different steps. Use the same versions and hardware in "
                "all of them, and a metric that gives the same score in each."
            )
        self.open = not errors
        return found

    @contextmanager
    def shared_fate(self) -> Iterator[None]:
        """An error in any process raises in all of them."""
        try:
            yield
        except Exception as error:
            if self.open:
                kinds = (name for name, kind in ERRORS.items() if isinstance(error, kind))
                self._exchange(FAILED, pack((next(kinds, None), str(error))))
            raise
        self._exchange(DONE)


def _padded(vector: Host, length: int) -> Host:
    """To one of a few lengths, since each is a compiled program."""
    return np.pad(vector, (0, bucket(max(length, 1)) - len(vector)))
