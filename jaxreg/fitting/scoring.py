"""Score a piece on some rows, a tile of rows × λ × targets at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.arrays import Host, aligned, bucket, even, slices, tile_size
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
    loss = likelihood.held_out_loss(data.eta, data.y)
    return jnp.stack([data.total(loss), data.total(loss**2)])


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
        self.index = np.flatnonzero(multiplicity)
        rows, width = len(self.index), piece.path.frame.shape[1]
        self.size = bucket(even(rows, tile_size() // 2048))
        self.blocks = [self.index[part] for part in slices(rows, self.size)]
        lanes = (
            min(tile_size() / self.size, problem.scratch / 64 / max(width, rows * whole))
            / problem.columns
        )
        count, targets = piece.converged.shape
        self.targets = slices(targets, even(targets, lanes))
        # Rounding the number of λ lets grids of similar lengths share one compiled program.
        self.step = even(
            1 if count == 1 else -(-count // 16) * 16,
            min(lanes // self.targets[0].stop, 16 if rows < 1024 else 128),
        )
        self.lams = slices(count, self.step)
        self.keep = 8 * rows * (width + 2 * self.targets[0].stop) <= problem.scratch / 2

    def _load(self, targets: slice) -> Iterator[tuple[Any, ...]]:
        problem, first = self.problem, self.piece.targets.start
        chosen = slice(first + targets.start, first + targets.stop)
        for index in self.blocks:
            parts = (
                problem.y(chosen, index),
                problem.weights(self.multiplicity, chosen, index),
                problem.offsets(chosen, index),
            )
            yield (
                self.piece.path.rows(index, self.size, targets),
                *(padded_rows(part, self.size) for part in parts),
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


def padded_rows(values: Host | None, size: int) -> Any:
    if values is None:
        return None
    out = aligned((*values.shape[:-1], size))
    out[..., : values.shape[-1]], out[..., values.shape[-1] :] = values, 0
    return out


def joined(tiles: list[Scored]) -> Scored:
    return Scored(*(np.concatenate(parts, axis=-1) for parts in zip(*tiles, strict=True)))


def tally(
    problem: Problem, piece: Piece, multiplicity: Host, scorer: Scorer | None = None
) -> Tally:
    shape = piece.converged.shape
    means, score = np.zeros((2, *shape)), np.zeros(shape)
    for lams, targets, tiles in Tiles(problem, piece, multiplicity, whole=scorer is not None):
        count, kept, total = lams.stop - lams.start, [], 0.0
        for tile in tiles:
            means[:, lams, targets] += np.asarray(_loss_sums(problem.likelihood, tile))[:, :count]
            total += tile.weight.sum(axis=-1)
            if scorer:
                kept.append(tile)
        with np.errstate(invalid="ignore"):
            means[:, lams, targets] /= total
        if scorer:
            score[lams, targets] = np.asarray(scorer(joined(kept)))[:count]
    return Tally(means[0], means[1], score)


def predictions(piece: Piece, rows: Host) -> Host:
    """η without the offset, (classes, λ, targets, rows), for few enough rows to hold it whole."""
    count, targets = piece.converged.shape
    loaded = piece.path.rows(rows, bucket(len(rows)), slice(0, targets))
    return np.asarray(piece.path.predictor(np.arange(count), slice(0, targets))(loaded))[
        ..., : len(rows)
    ]


def mean_loss(problem: Problem, piece: Piece, multiplicity: Host) -> Host:
    return tally(problem, piece, multiplicity).loss if piece.loss is None else piece.loss
