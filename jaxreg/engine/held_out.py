"""Score a piece on some rows, a tile of rows × λ × targets at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.design.dense import DenseBlock
from jaxreg.design.layout import Part
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Piece
from jaxreg.model.families import Likelihood
from jaxreg.model.metrics import Scored
from jaxreg.runtime.arrays import Host, Tensor, as_slice, namespace, weighted_sum
from jaxreg.runtime.programs import staged
from jaxreg.runtime.sizes import PRODUCT_ROWS, TEMPORARY, batches

# A tile has about so many numbers, since scoring makes several temporaries of its size.
TILE_SIZE = TEMPORARY // 4
# A metric takes so many numbers for each class of each row that is held out.
METRIC_PER_ROW = 8


class Tally(NamedTuple):
    """Weighted means over the rows, each (λ, targets)."""

    loss: Host
    squared_loss: Host


# Takes the tiles of all the held-out rows, for some λ and targets.
Scoring = Callable[["Tiles", list[Scored], slice, slice], None]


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
        most = max(PRODUCT_ROWS, TILE_SIZE / (width + count * targets))
        size = self.layout.size(len(index), width, most)
        self.parts = self.layout.parts(index, size)
        size = int(problem.hosts.max(size))
        room = problem.room_for(METRIC_PER_ROW * max(width, rows if whole else size))
        lanes = min(TILE_SIZE / size if self.layout.on_host else np.inf, room) / problem.columns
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
            targets = self.piece.among(some)
            eta = path.predictor(lams, some)(rows)
            offset = problem.offsets(targets, index)
            weight = part.masked(problem.weights(self.multiplicity, targets, index))
            y = np.ascontiguousarray(problem.y(targets, index), np.float64)
            yield Scored(eta if offset is None else eta + offset[:, None], y, weight)
            problem.tick()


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
    scores: Scoring | None = None,
    loss: bool = True,
) -> Tally:
    """`scores` gets the predictions for a metric. Without `loss`, nothing else is found."""
    tiles, shape = Tiles(problem, piece, multiplicity, whole=scores is not None), piece.status.shape
    layout = tiles.layout
    loss_sums = staged(_loss_sums, problem.likelihood)

    def by_rows(share: slice) -> Host:
        sums = np.zeros((3, *shape))
        for part in tiles.parts[share]:
            for group, tile in zip(tiles.groups, tiles.tiles(part, tiles.groups), strict=True):
                sums[:, *group] += np.asarray(loss_sums(tile))
        return sums

    sums = np.zeros((3, *shape))
    if scores is None:
        sums += sum(layout.map(by_rows, layout.runs(len(tiles.parts))))
    else:
        fits = np.count_nonzero(multiplicity) <= problem.room_for(piece.path.frame.shape[1], 1 / 2)
        keep = len(tiles.groups) > 1 and (fits or problem.budget.compressed)
        loaded = [piece.path.rows(part.rows) if keep else None for part in tiles.parts]
        for group in tiles.groups:
            own = [
                next(tiles.tiles(p, [group], x)) for p, x in zip(tiles.parts, loaded, strict=True)
            ]
            sums[:, *group] += sum(np.asarray(loss_sums(tile)) for tile in own if loss)
            scores(tiles, own, *group)
    total, squares, weight = problem.hosts.sum(sums)
    with np.errstate(invalid="ignore"):
        return Tally(total / weight, squares / weight)


def worst_row(problem: Problem, piece: Piece, multiplicity: Host, target: int) -> int:
    """The held-out row of the greatest loss, among all the hosts', at the piece's first λ."""
    tiles, t = Tiles(problem, piece, multiplicity), np.r_[piece.targets].searchsorted(target)
    losses = np.full(problem.rows, -np.inf)
    for part in tiles.parts:
        (tile,) = jax.device_get(list(tiles.tiles(part, [(slice(0, 1), slice(t, t + 1))])))
        with np.errstate(all="ignore"):
            own = np.abs(problem.likelihood.losses(tile.eta, tile.y)[0, 0, part.real])
        losses[part.rows[part.real]] = np.nan_to_num(own, nan=np.inf)
    return int(problem.hosts.gather(losses).argmax())


def predictions(piece: Piece, rows: Host) -> Host:
    """η without the offset, (classes, λ, targets, rows), for few enough rows to hold it whole."""
    predict = piece.path.predictor(slice(None), slice(None))
    return predict(DenseBlock(piece.path.frame.take(rows)))


def mean_loss(problem: Problem, piece: Piece, multiplicity: Host) -> Host:
    return tally(problem, piece, multiplicity).loss if piece.loss is None else piece.loss
