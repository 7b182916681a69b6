"""Score a piece on some rows, a tile of rows × λ × targets at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreg.data.dense import DenseBlock
from jaxreg.data.layout import Part
from jaxreg.fitting.paths import Piece
from jaxreg.fitting.problem import Problem
from jaxreg.model.families import Likelihood
from jaxreg.model.metrics import Scored, Scorer
from jaxreg.runtime.arrays import Host, Tensor, as_slice, batches, namespace, weighted_sum
from jaxreg.runtime.programs import staged
from jaxreg.runtime.threads import shares, side_by_side

# A tile has about so many rows and numbers, which keeps its temporaries in the cache.
TILE_ROWS, TILE_SIZE = 1024, 1 << 19


class Tally(NamedTuple):
    """Weighted means over the rows, each (λ, targets)."""

    loss: Host
    squared_loss: Host
    score: Host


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
        (count, targets), width = piece.status.shape, piece.path.frame.shape[1]
        rows = int(problem.hosts.sum(len(index)))
        most = max(TILE_ROWS, TILE_SIZE / (width + count * targets))
        size = self.layout.size(len(index), width, most)
        self.parts = self.layout.parts(index, size)
        size = int(problem.hosts.max(size))
        room = problem.scratch / 64 / max(width, rows if whole else size)
        lanes = min(np.inf if self.layout.mesh else TILE_SIZE / size, room) / problem.columns
        self.lams = batches(count, lanes)
        self.targets = batches(targets, lanes // self.lams[0].stop)
        self.groups = [(lams, some) for some in self.targets for lams in self.lams]

    def tiles(
        self, part: Part, groups: list[tuple[slice, slice]], rows: Any = None
    ) -> Iterator[Scored]:
        """These rows, for each group of λ and targets."""
        problem, path, index = self.problem, self.piece.path, as_slice(part.rows)
        rows = path.rows(part.rows) if rows is None else rows
        for lams, some in groups:
            first = self.piece.targets.start
            targets = slice(first + some.start, first + some.stop)
            eta = path.predictor(lams, some)(rows)
            offset = problem.offsets(targets, index)
            weight = part.masked(problem.weights(self.multiplicity, targets, index))
            y = np.ascontiguousarray(problem.y(targets, index), np.float64)
            yield Scored(eta if offset is None else eta + offset[:, None], y, weight)
            problem.tick()


def _joined(tiles: list[Scored]) -> Scored:
    return Scored(
        *(namespace(*parts).concatenate(parts, axis=-1) for parts in zip(*tiles, strict=True))
    )


@np.errstate(all="ignore")
def _loss_sums(likelihood: Likelihood, tile: Scored) -> Tensor:
    """(3, λ, targets): of the weighted loss, its square, and the weight."""
    xp, loss = namespace(tile.eta), likelihood.losses(tile.eta, tile.y)
    sums = weighted_sum(loss, tile.weight), weighted_sum(loss * loss, tile.weight)
    return xp.stack(xp.broadcast_arrays(*sums, tile.weight.sum(axis=-1)))


def tally(
    problem: Problem,
    piece: Piece,
    multiplicity: Host,
    scorer: Scorer | None = None,
    loss: bool = True,
) -> Tally:
    """Without `loss`, only the score is found."""
    tiles, shape = Tiles(problem, piece, multiplicity, whole=scorer is not None), piece.status.shape
    layout, score = tiles.layout, np.zeros(shape)
    loss_sums = staged(_loss_sums, problem.likelihood)

    def by_rows(share: slice) -> Host:
        sums = np.zeros((3, *shape))
        for part in tiles.parts[share]:
            for group, tile in zip(tiles.groups, tiles.tiles(part, tiles.groups), strict=True):
                sums[:, *group] += np.asarray(loss_sums(tile))
        return sums

    sums = np.zeros((3, *shape))
    if scorer is None:
        sums += sum(side_by_side(by_rows, shares(len(tiles.parts), layout.threads), layout.threads))
    else:
        size = 8 * np.count_nonzero(multiplicity) * piece.path.frame.shape[1]
        keep = len(tiles.groups) > 1 and (size <= problem.scratch / 2 or problem.budget.compressed)
        loaded = [piece.path.rows(part.rows) if keep else None for part in tiles.parts]
        for group in tiles.groups:
            own = [
                next(tiles.tiles(p, [group], x)) for p, x in zip(tiles.parts, loaded, strict=True)
            ]
            sums[:, *group] += sum(np.asarray(loss_sums(tile)) for tile in own if loss)
            eta, y, weight = _joined([x for some in problem.hosts.collect(own) for x in some])
            unit = problem.unit[piece.targets][group[1], None]
            score[group] = scorer(Scored(eta * unit, y * unit, weight))
    total, squares, weight = problem.hosts.sum(sums)
    with np.errstate(invalid="ignore"):
        return Tally(total / weight, squares / weight, score)


def predictions(piece: Piece, rows: Host) -> Host:
    """η without the offset, (classes, λ, targets, rows), for few enough rows to hold it whole."""
    predict = piece.path.predictor(slice(None), slice(None))
    return predict(DenseBlock(piece.path.frame.take(rows)))


def mean_loss(problem: Problem, piece: Piece, multiplicity: Host) -> Host:
    return tally(problem, piece, multiplicity).loss if piece.loss is None else piece.loss
