"""An X whose rows belong to several processes, in the order of their numbers.

Every process runs the same steps on the same y, weights and folds. It passes over its own rows of
X alone, and the sums are then added across processes.
"""

import io
import json
from functools import reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.data.dense import Scaling
from jaxreg.data.layout import ROWS, Part, along
from jaxreg.data.sources import Source, Summary
from jaxreg.runtime.arrays import Host, bucket
from jaxreg.runtime.encoding import Decoder, Encoder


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


def gather(message: Host) -> list[Any]:
    """Every process's item, given this one's from `pack`."""
    lengths = process_allgather(np.int64(len(message)))
    padded = process_allgather(np.pad(message, (0, bucket(int(lengths.max())) - len(message))))
    return [unpack(row[:length]) for row, length in zip(padded, lengths, strict=True)]


def _total(stacked: Any) -> Any:
    return jax.tree.map(lambda x: x.sum(axis=0), stacked)


class Split(NamedTuple):
    """Stands in for the whole of X."""

    own: Any
    starts: Host  # each process's first row, then the number of rows
    names: list[Any] | None
    entries: int | None  # of all the processes, if X is sparse
    streamed: bool  # whether any process streams its rows

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.starts[-1]), self.own.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.own.dtype


class Hosts(Source):
    def __init__(self, X: Split, own: Source) -> None:
        super().__init__(X, own)
        self.own = own
        self.first, self.last = X.starts[jax.process_index() :][:2]
        leaders = [jax.local_devices(process)[0] for process in range(jax.process_count())]
        mesh = Mesh(leaders, (ROWS,))
        self._stacked = NamedSharding(mesh, along(0))
        self._total = jax.jit(_total, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def _mine(self, index: Host) -> Host:
        return (index >= self.first) & (index < self.last)

    def size(self, count: int, width: int, most: float = np.inf) -> int:
        return self.own.size(-(-count * self.own.shape[0] // self.shape[0]), width, most)

    def parts(self, index: Host, size: int) -> list[Part]:
        parts = self.own.parts(index[self._mine(index)] - self.first, size)
        return [Part(rows + self.first, real) for rows, real in parts]

    def turn(self, part: Part) -> int:
        return self.own.turn(Part(part.rows - self.first, part.real))

    def load(self, rows: Host, scaling: Scaling, dtype: np.dtype) -> Any:
        return self.own.load(rows - self.first, scaling, dtype)

    def bytes_per_row(self, dtype: np.dtype) -> float:
        return self.own.bytes_per_row(dtype)

    def add_up(self, sums: Any) -> Any:
        stacked = jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(self._stacked, np.asarray(x)[None]),
            sums,
        )
        return jax.tree.map(np.asarray, self._total(stacked))

    def collect(self, items: list[Any]) -> list[Any]:
        return [item for some in gather(pack(jax.device_get(items))) for item in some]

    def summary(self, weight: Host) -> Summary:
        own = self.own.summary(weight[self.first : self.last])
        return reduce(Summary.merge, map(Summary._make, gather(pack(own))))

    def read(self, index: Host) -> Host:
        out, mine = np.zeros((len(index), self.shape[1])), self._mine(index)
        out[mine] = self.own.read(index[mine] - self.first)
        return np.array(self.add_up(out))

    def strip(self, columns: Any) -> Host:
        return np.concatenate(gather(pack(self.own.strip(columns))))
