"""Passes over a frame's rows, block by block. This is all that a solver sees of X."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxreg.design.dense import DenseBlock
from jaxreg.design.frame import Frame
from jaxreg.design.layout import Part
from jaxreg.design.scan import Placed, Scan
from jaxreg.design.threads import serial_blas, shares, side_by_side
from jaxreg.runtime.arrays import F32, Host, Tensor, add_trees
from jaxreg.runtime.programs import Staged, staged
from jaxreg.runtime.sizes import bucket, in_cache, slices

# With fewer multiplications than this, a thread's share of a pass does not repay handing it over.
# A pass of unknown work is taken to have so many for each number.
THREAD_WORK, PER_NUMBER = 1e7, 25
# Whatever takes many passes runs within this, or BLAS's idle threads would spin against theirs.
in_passes = serial_blas

# A term maps a block, its part of some arrays over the rows, and other arguments to arrays.
Term = Callable[..., Any]


class Data:
    """All of a frame's rows, or those in `index`.

    `keep` is the bytes for copies of the blocks, without which each pass reads them anew. A term
    may hold `beside` more numbers for each row of a block. `work` is a pass's multiplications.

    Rows that stay on the devices are `scanned`: they make one part, which a program cuts itself.
    """

    def __init__(
        self,
        frame: Frame,
        keep: float = 0,
        index: Host | None = None,
        beside: int = 0,
        work: float | None = None,
    ) -> None:
        self.frame, self.layout, self.keep = frame, frame.layout, keep
        self.hosts = hosts = self.layout.hosts
        self.index = np.arange(hosts.count) if index is None else index
        count, width = len(self.index), frame.shape[1]
        self.shape = hosts.rows if index is None else int(hosts.sum(count)), width
        self.most = -(-self.shape[0] * hosts.most // hosts.rows)  # about the rows of any one host
        self.work = self.most * width * PER_NUMBER if work is None else work
        self.threads = int(np.clip(self.work / THREAD_WORK, 1, self.layout.threads))
        self.beside, self.scanned = beside, bool(self.layout.joint and frame.span)
        self.parts = [self._whole(index)] if self.scanned else self._blocks()
        self._copies: dict[np.dtype, dict[int, Any]] = {}

    def _blocks(self) -> list[Part]:
        count = len(self.index)
        size = self.layout.size(count, self.shape[1] + self.beside)
        if self.threads > 1:
            size = -(-count // (-(-count // size // self.threads) * self.threads))
        return self.layout.parts(self.index, size)

    def _whole(self, index: Host | None) -> Part:
        layout, span, self._places = self.layout, self.frame.span or 0, None
        if index is None:
            return layout.every_row(span)
        share = bucket(int(self.hosts.max(max(map(len, layout.owned(index, span))))) + 1)
        (part,) = layout.owned_parts(index, share * layout.devices, span)
        self._places = layout.places(part.rows, span)
        return part

    def in_parallel(self, task: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Tasks that together are about as large as a pass."""
        return self.layout.map(task, items, self.threads)

    @property
    def rows_per_task(self) -> int:
        return -(-self.most // self.threads)

    def split(self, values: Any, dtype: np.dtype) -> list[Any]:
        """Each block's part of a tree of arrays (..., rows), where the blocks are."""

        def placed(part: Host) -> Tensor:
            return self.layout.put(part.astype(dtype, copy=False), part.ndim - 1)

        return [jax.tree.map(lambda x, p=part: placed(p.take(x)), values) for part in self.parts]

    def join(self, parts: list[Tensor]) -> Host:
        """The inverse of `split`, for one array. Rows outside `index` get 0."""
        whole = np.zeros((*parts[0].shape[:-1], self.hosts.count))
        for (rows, real), values in zip(self.parts, parts, strict=True):
            whole[..., rows[real]] = np.asarray(values)[..., real]
        return whole

    def _kept(self, dtype: np.dtype) -> dict[int, Any] | None:
        if dtype not in self._copies and self._has_room(dtype):
            self._copies[dtype] = {}
        return self._copies.get(dtype)

    def _has_room(self, dtype: np.dtype) -> bool:
        size = sum(map(self.frame.bytes_per_row, [*self._copies, dtype]))
        return size * (self.most if self.scanned else len(self.index)) <= self.keep

    def _scan(self, rows: list[Any] | None, dtype: np.dtype) -> tuple[Scan, bool]:
        """And whether its blocks should be copied: if that spares a product or a wider dtype.

        Plain float64 rows are never kept, since few passes use them.
        """
        if dtype in self._copies:
            X, places, copies = self._copies[dtype][0], None, False
        else:
            X, places = self.frame.placed(dtype), self._places
            dear = isinstance(X, Placed) and (X.turn is not None or (dtype == F32 and X.scaling))
            copies = bool(dear) and self._has_room(dtype)
        layout = self.layout
        return Scan(X, places, rows and rows[0], dtype, layout.joint, layout.scan_room), copies

    def scan(self, rows: list[Any] | None, dtype: np.dtype) -> Scan:
        """For a program to sum over, if they are `scanned`."""
        if self._scan(rows, dtype)[1]:
            self._scanning(None, dtype, None)
        return self._scan(rows, dtype)[0]

    def _scanning(self, term: Any, dtype: np.dtype, rows: Any, *args: Any, beside: int = 0) -> Any:
        """A sum as one program. The first also makes the copy."""
        scan, copies = self._scan(rows, dtype)
        beside += self.beside + self.shape[1]
        found, copy = self.layout.launch(_summed, term, copies, beside)(scan, *args)
        if copies:
            self._copies[dtype] = {0: copy}
        return found

    def _run(
        self,
        gather: Any,
        dtype: np.dtype,
        rows: list[Any] | None,
        piece: int | None,
        densifies: bool = False,
    ) -> list[Any]:
        """`gather` of each thread's (block's number, block, rows), cut to `piece` rows.

        Cutting a sparse block copies it, which only repays a term that `densifies` its rows.
        """
        kept = self._kept(dtype)

        def pieces(share: slice) -> Iterator[tuple[int, Any, Any]]:
            for i in range(share.start, share.stop):
                block = (kept or {}).get(i) or self.frame.load(self.parts[i].rows, dtype)
                if kept is not None:
                    kept[i] = block
                own, size = rows[i] if rows else None, len(self.parts[i].rows)
                cheap = densifies or isinstance(block, DenseBlock)
                if self.layout.mesh or not cheap or size <= (piece or size):
                    yield i, block, own
                    continue
                for some in slices(size, piece or size):
                    cut = jax.tree.map(lambda x, some=some: x[..., some], own)
                    yield i, block.part(some), cut

        runs = shares(len(self.parts), self.threads)
        return side_by_side(lambda share: gather(pieces(share)), runs, self.threads)

    def sum(
        self,
        term: Term,
        dtype: np.dtype,
        rows: Any,
        *args: Any,
        piece: int | None = None,
        densifies: bool = False,
        beside: int = 0,
    ) -> Any:
        """One pass: the term's total. `rows` comes from `split` or `map`, or is None."""
        if self.scanned:
            return self._scanning(term, dtype, rows, *args, beside=beside)

        def total(pieces: Iterator[tuple[int, Any, Any]]) -> Any:
            sums = None
            for _, block, own in pieces:
                found = term(block, own, *args)
                if sums is not None and self.layout.mesh:
                    # Waiting for the block before lets this one be summed while the next is read.
                    sums = staged(add_trees)(jax.block_until_ready(sums), found)
                else:
                    sums = found if sums is None else add_trees(sums, found)
            return sums

        first, *others = self._run(total, dtype, rows, piece, densifies)
        for other in others:
            first = add_trees(first, other)
        return self.hosts.sum(first)

    def map(
        self, term: Term, dtype: np.dtype, rows: Any, *args: Any, piece: int | None = None
    ) -> list[Tensor]:
        """One pass in which the term gives an array (..., rows), laid out as by `split`."""
        if self.scanned:
            program = self.layout.launch(_mapped, term, self.beside + self.shape[1])
            return [program(self.scan(rows, dtype), *args)]

        def listed(pieces: Iterator[tuple[int, Any, Any]]) -> list[Tensor]:
            found: dict[int, list[Tensor]] = {}
            for i, block, own in pieces:
                found.setdefault(i, []).append(term(block, own, *args))
            return [x[0] if len(x) == 1 else np.concatenate(x, axis=-1) for x in found.values()]

        return [part for some in self._run(listed, dtype, rows, piece) for part in some]

    def total(self, parts: list[Tensor]) -> Host:
        """The sum over all the rows of an array laid out as by `split`."""
        sums = sum(np.asarray(part.sum(axis=-1), np.float64) for part in parts)
        return self.hosts.sum(sums)

    def sample(self, size: float, weight: Host | float = 1) -> tuple["Data", Host]:
        """About so many of the rows, held in memory, and each row's chance to be among them.

        That goes with its weight and its squared length, so that rare features are seen.
        """
        chance = self.join(self.row_squares) * weight
        chance = np.clip(chance * (size / self.hosts.total(chance)), 1e-12, 1)
        drawn = np.random.default_rng(0).random(len(chance)) < chance
        drawn[self.index[0]] = True  # Every host needs a row.
        return Data(self.frame, np.inf, np.flatnonzero(drawn), work=self.work), chance

    @cached_property
    def row_squares(self) -> list[Tensor]:
        """Each row's squared length, laid out as by `split`."""
        return self.squares(np.ones(self.shape[1], next(iter(self._copies), F32)))

    def squares(self, weights: Host) -> list[Tensor]:
        """The same with each of some weights (..., width) on the columns, in their precision."""
        piece = max(in_cache(self.shape[1]), 16, weights[..., 0].size)
        return self.map(staged(_squares), weights.dtype, None, weights, piece=piece)


def _applied(term: Staged, *args: Any) -> Any:
    return term.function(*term.static, *args)


def _summed(term: Staged | None, copies: bool, beside: int, scan: Scan, *args: Any) -> Any:
    scan = scan.copied() if copies else scan
    found = None if term is None else scan.sum(_applied, term, *args, beside=beside)
    return found, scan.X if copies else None


def _mapped(term: Staged, beside: int, scan: Scan, *args: Any) -> Tensor:
    return scan.map(partial(_applied, term), *args, beside=beside)


def _squares(block: Any, _: None, weights: Tensor) -> Tensor:
    return block.squared().predict(weights)
