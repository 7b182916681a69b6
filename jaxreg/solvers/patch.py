"""Mends shared curvature in the columns where one fold has far less of it than the others.

A fold may hold out the only rows that have some feature, or the only row of a class among them. A
shared matrix then overstates its curvature, and so hides an error from an estimate.
"""

from typing import Any

import numpy as np

from jaxreg.linalg.hessians import own_curvature
from jaxreg.runtime.arrays import Host, Tensor, centred, weighted
from jaxreg.solvers.curvature import PerClass
from jaxreg.solvers.lanes import Lanes, Loss, Problems, Rows, predictors

# A column is mended for a lane that has less than this share of the others' curvature in it.
FAINT = 0.25


def _moments(loss: Loss, block: Any, rows: Rows, problem: Tensor, theta: Tensor) -> Tensor:
    """Σ w·curvature·x, and the same of x²."""
    rows = rows.of(problem)
    curvature = own_curvature(loss.curvature(predictors(block, rows, theta), rows.y))
    amounts = weighted(curvature.astype(theta.dtype, copy=False), rows.weight[:, None])
    return block.combine(amounts), block.squared().combine(amounts)


class Patched:
    """Adds Newton's step along each such column, with the intercept eliminated."""

    def __init__(self, shared: PerClass, problems: Problems, lanes: Lanes, theta: Host) -> None:
        self.shared, self.memory, self.work = shared, shared.memory, shared.work
        (sums, squares), ridge = problems.sum(_moments, lanes, theta), problems.ridge(lanes)
        mean = np.nan_to_num(sums / sums[..., :1]) if problems.data.frame.intercept else 0 * sums
        own = np.maximum(squares - mean * sums, 0) + ridge
        together = shared.group[:, None] == shared.group
        typical = np.tensordot(together / together.sum(axis=1, keepdims=True), own - ridge, 1)
        faint = (own < FAINT * (typical + ridge)) & (ridge > 0)
        self.columns = np.flatnonzero(faint.any(axis=(0, 1)))
        self.gain = np.where(faint, 1 / own, 0)[..., self.columns]
        self.mean = np.where(faint, mean, 0)[..., self.columns]

    def solve(self, places: Host, theta: Host, grad: Host, reduction: Host) -> Host:
        step = self.shared.solve(places, theta, grad, reduction)
        if not len(self.columns):
            return step
        mean = self.mean[places]
        more = (grad[..., self.columns] - mean * grad[..., :1]) * self.gain[places]
        step[..., self.columns] += more
        step[..., 0] -= np.vecdot(more, mean)
        return centred(step)
