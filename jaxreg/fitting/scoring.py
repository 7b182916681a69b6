"""Score a piece on some rows, a tile of rows × λ × targets at a time."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.arrays import Host, bucket, even, slices, tile_size
from jaxreg.data.dense import DenseBlock
from jaxreg.families import Likelihood
from jaxreg.fitting.paths import Piece
from jaxreg.fitting.problem import Problem
from jaxreg.metrics import Scored, Scorer


class Tally(NamedTuple):
    """Weighted means over the rows, each (λ, targets)."""

    loss: Host
    squared_loss: Host
    score: Host


@partial(jax.jit, static_argnums=0)
def _loss_sums(likelihood: Likelihood, data: Scored) -> Array:
    loss = jnp.where(data.weight > 0, likelihood.held_out_loss(data.eta, data.y), 0)
    # XLA fuses one reduction of both with the loss, whereas two sums would store every term. It
    # covers short runs of rows, each on one device, because only a plain sum is all-reduced.
    runs = *loss.shape[:-1], -1, math.gcd(loss.shape[-1], 32)
    terms = tuple((data.weight * x).reshape(runs) for x in (loss, loss**2))
    zero = jnp.zeros((), loss.dtype)
    sums = jax.lax.reduce(terms, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), [3])
    return jnp.stack(sums).sum(axis=-1)


_add = jax.jit(jnp.add)


class Tiles:
    """A piece's predictions for the rows that a fold holds out.

    With `whole`, the tiles that share their λ and targets fit in memory together, for a metric
    that needs all the rows at once.
    """

    def __init__(
        self, problem: Problem, piece: Piece, multiplicity: Host, whole: bool = False
    ) -> None:
        self.problem, self.piece, self.multiplicity = problem, piece, multiplicity
        self.layout, index = piece.path.layout, np.flatnonzero(multiplicity)
        rows, width = len(index), piece.path.frame.shape[1]
        most = tile_size() // 2048
        self.parts = self.layout.parts(index, self.layout.size(rows, width, most))
        size = problem.rows if problem.budget.compressed else min(bucket(rows), most)
        room = problem.scratch / 64 / max(width, rows if whole else size)
        lanes = min(tile_size() / size, room) / problem.columns
        count, targets = piece.converged.shape
        self.targets = slices(targets, even(targets, lanes))
        # Rounding the number of λ lets grids of similar lengths share one compiled program.
        self.step = even(
            1 if count == 1 else -(-count // 16) * 16,
            min(lanes // self.targets[0].stop, 16 if rows < 1024 else 128),
        )
        self.lams = slices(count, self.step)
        held = (0 if problem.budget.compressed else width) + 2 * self.targets[0].stop
        self.keep = 8 * rows * held <= problem.scratch / 2

    def _load(self, targets: slice) -> Iterator[tuple[Any, ...]]:
        problem, first = self.problem, self.piece.targets.start
        chosen = slice(first + targets.start, first + targets.stop)
        for part in self.parts:
            offset = problem.offsets(chosen, part.rows)
            yield (
                self.piece.path.rows(part.rows, targets),
                part.masked(problem.y(chosen, part.rows)),
                part.masked(problem.weights(self.multiplicity, chosen, part.rows)),
                None if offset is None else part.masked(offset),
            )

    def __iter__(self) -> Iterator[tuple[slice, slice, Iterator[Scored]]]:
        """Some λ, some targets, and their tiles in the order of the rows."""
        for targets in self.targets:
            kept = list(self._load(targets)) if self.keep and len(self.lams) > 1 else None
            for lams in self.lams:
                yield lams, targets, self._predict(kept or self._load(targets), lams, targets)

    def _predict(self, loaded: Any, lams: slice, targets: slice) -> Iterator[Scored]:
        places = np.resize(np.arange(lams.start, lams.stop), self.step)
        predict = self.piece.path.predictor(places, targets)
        for rows, y, weight, offset in loaded:
            eta = predict(rows)
            yield Scored(eta if offset is None else _add(eta, offset[:, None]), y, weight)
            self.problem.tick()


def joined(tiles: list[Scored]) -> Scored:
    return Scored(*(np.concatenate(parts, axis=-1) for parts in zip(*tiles, strict=True)))


def tally(
    problem: Problem, piece: Piece, multiplicity: Host, scorer: Scorer | None = None
) -> Tally:
    shape = piece.converged.shape
    sums, score = np.zeros((3, *shape)), np.zeros(shape)
    tiles = Tiles(problem, piece, multiplicity, whole=scorer is not None)
    for lams, targets, scored in tiles:
        count, kept = lams.stop - lams.start, []
        for tile in scored:
            sums[:2, lams, targets] += np.asarray(_loss_sums(problem.likelihood, tile))[:, :count]
            sums[2, lams, targets] += tile.weight.sum(axis=-1)
            if scorer:
                kept.append(tile)
        if scorer:
            score[lams, targets] = np.asarray(scorer(joined(tiles.layout.collect(kept))))[:count]
    loss, squared_loss, total = tiles.layout.add_up(sums)
    with np.errstate(invalid="ignore"):
        return Tally(loss / total, squared_loss / total, score)


def predictions(piece: Piece, rows: Host) -> Host:
    """η without the offset, (classes, λ, targets, rows), for few enough rows to hold it whole."""
    count, targets = piece.converged.shape
    block = DenseBlock(piece.path.frame.take(rows, bucket(len(rows))))
    predict = piece.path.predictor(np.arange(count), slice(0, targets))
    return np.asarray(predict(block))[..., : len(rows)]


def mean_loss(problem: Problem, piece: Piece, multiplicity: Host) -> Host:
    return tally(problem, piece, multiplicity).loss if piece.loss is None else piece.loss
