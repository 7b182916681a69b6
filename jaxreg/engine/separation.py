"""Whether a lane has no minimum: whether its cost falls for ever along some direction."""

from typing import Any

import numpy as np

from jaxreg.engine.batch import FoldBatch
from jaxreg.engine.lanes import Lanes, Loss, Rows, predictors
from jaxreg.runtime.arrays import Host, Tensor, namespace, weighted_sum

# So far out, relative to η and y, a loss has its final slope.
FAR = 1e3
# The share of a direction's movement that may raise a loss, since a step is never exact.
IMPURE = 1e-6


def _movement(
    loss: Loss, block: Any, rows: Rows, problem: Tensor, theta: Tensor, way: Tensor, slope: Tensor
) -> tuple[Tensor, Tensor]:
    """How far the rows move, and how far those whose loss would end up rising."""
    rows = rows.of(problem)
    eta, move = predictors(block, rows, theta), block.predict(way)
    xp, size = namespace(eta), (move**2).sum(axis=1) ** 0.5
    far = FAR * (1 + xp.abs(eta).max(axis=1) + xp.abs(rows.y))
    end = eta + move * (far / xp.where(size > 0, size, 1))[:, None]
    here, there = (loss.slope_and_loss(x, rows.y)[1] for x in (eta, end))
    rise = xp.nan_to_num((there - here) / far / slope[:, None], nan=1).clip(0, 1)
    return weighted_sum(size, rows.weight), weighted_sum(size * rise, rows.weight)


def falls_for_ever(problems: FoldBatch, lanes: Lanes, theta: Host, direction: Host) -> Host:
    """Tries the free part of the step, and that of θ itself, which separates where all rows can."""
    free, found = problems.ridge(lanes) == 0, np.zeros(len(theta), bool)
    slope = np.sqrt(problems.null.slopes / problems.total)[lanes.problem]
    for way in (direction * free, theta * free):
        way = np.nan_to_num(way / np.abs(way).max(axis=(1, 2), keepdims=True))
        moved, raised = problems.sum(_movement, lanes, theta.astype(float), way, slope)
        found |= (moved > 0) & (raised <= IMPURE * moved)
    return found
