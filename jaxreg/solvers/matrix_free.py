"""Each lane's own Hessian without its matrix: a step is solved for by conjugate gradients.

They need only the two products with X, in float32. Their preconditioner is a stand-in for the
Hessian or, where there is no room for one, its diagonal with a block for the free columns.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.linalg.conjugate import conjugate_gradients
from jaxreg.linalg.factor import Inverse
from jaxreg.linalg.hessians import bend, own_curvature
from jaxreg.model.penalty import pull
from jaxreg.runtime.arrays import Host, Tensor, as_slice, centred, dot, each, namespace, weighted
from jaxreg.runtime.programs import staged
from jaxreg.solvers.lanes import Lanes, Loss, Problems, Rows, predictors

# The most steps of a solve. With a stand-in, the driver should soon have a chance to improve it.
MOST_STEPS, MOST_WITH_MATRIX = 500, 40
# The most free columns that get a block. Any more have only their diagonal.
MOST_FREE = 256


def _curvature(loss: Loss, block: Any, rows: Rows, problem: Tensor, theta: Tensor) -> Tensor:
    """The rows' curvature. For one class it has its weight, and for several that follows it."""
    rows = rows.of(problem)
    curvature = loss.curvature(predictors(block, rows, theta), rows.y).astype(
        theta.dtype, copy=False
    )
    xp, weight = namespace(curvature), rows.weight[:, None]
    if curvature.shape[1] == 1:
        return weighted(curvature, weight)
    return xp.concatenate([curvature, xp.broadcast_to(weight, curvature[:, :1].shape)], axis=1)


def _product(block: Any, curvature: Tensor, lanes: Any, vector: Tensor) -> Tensor:
    curvature, along = curvature[lanes], block.predict(vector)
    if curvature.shape[1] == 1:
        along *= curvature
        return block.combine(along)
    along = bend(curvature[:, :-1], along)
    along *= curvature[:, -1:]
    return block.combine(along)


def _diagonal(block: Any, curvature: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    joint = curvature.shape[1] > 1
    own = own_curvature(curvature[:, :-1]) * curvature[:, -1:] if joint else curvature.clip(0)
    columns = block.columns(free)
    grams = [columns.gram(weight) for weight in own.reshape(-1, own.shape[-1])]
    return block.squared().combine(own), namespace(own).stack(grams)


class Hessian:
    """That of m·J at θ, as a product in θ's precision."""

    def __init__(self, problems: Problems, lanes: Lanes, theta: Host) -> None:
        self.data, self.dtype, self.tile = problems.data, theta.dtype, problems.loss.tile
        self.ridge = problems.ridge(lanes).astype(self.dtype)
        term = staged(_curvature, problems.loss)
        rows = problems.split(self.dtype)
        piece = self.tile.rows(len(theta))
        self.curvature = self.data.map(term, self.dtype, rows, lanes.problem, theta, piece=piece)
        self.products = 0

    def times(self, vector: Host, lanes: Host) -> Host:
        """For the vectors of some of the lanes."""
        self.products += 1
        own, piece = as_slice(lanes), max((1 << 17) // vector[..., 0].size, 512)
        some = lanes if self.data.layout.mesh else own
        bent = self.data.sum(
            staged(_product), self.dtype, self.curvature, some, vector, piece=piece
        )
        return np.asarray(bent) + pull(self.ridge[own], vector)

    def diagonal(self) -> Callable[[Host, Host], Host]:
        """A preconditioner that needs no matrix."""
        free = np.flatnonzero((self.ridge == 0).any(axis=(0, 1)))[:MOST_FREE]
        sums = self.data.sum(staged(_diagonal), self.dtype, self.curvature, free, piece=1024)
        diagonal, grams = map(np.asarray, sums)
        # On wide data the diagonal overstates: most directions have only the penalty's curvature.
        rank = float(np.clip(self.data.shape[0] / self.data.shape[1], 1 / 4, 1))
        inverse = 1 / np.maximum(rank * diagonal + self.ridge, np.finfo(self.dtype).tiny)
        grams = grams.reshape(*diagonal.shape[:2], len(free), len(free))
        # Free columns may depend on each other, or be constant.
        floor = (
            64
            * len(free)
            * np.finfo(self.dtype).eps
            * diagonal[..., free].max(axis=-1, keepdims=True, initial=0)
        )
        block = Inverse.of(grams, self.ridge[..., free] + floor)

        def precondition(residual: Host, lanes: Host) -> Host:
            step = residual * inverse[as_slice(lanes)]
            if len(free):
                own = Inverse(*(part[lanes] for part in block))
                step[..., free] = own.times(residual[:, :, None, free])[:, :, 0]
            return centred(step)

        return precondition


class Conjugate:
    """With `matrices`, a `Curvature` for the same lanes, those precondition it."""

    memory = 0

    def __init__(
        self, problems: Problems, lanes: Lanes, dtype: np.dtype, matrices: Any = None
    ) -> None:
        self.problems, self.lanes, self.dtype, self.matrices = problems, lanes, dtype, matrices
        self.work = 0.0

    def solve(self, places: Host, theta: Host, grad: Host, reduction: Host) -> Host:
        """A lane with a reduction of 1 needs no step, but gets one where that takes no pass."""
        step, moving, self.work = np.zeros_like(grad), reduction < 1, 0
        if self.matrices and not moving.all():
            step[~moving] = self.matrices.solve(places[~moving], theta, grad[~moving], reduction)
        if moving.any():
            some = as_slice(np.flatnonzero(moving))
            step[some] = self._solve(places[some], theta[some], grad[some], reduction[some])
        return step

    def _solve(self, places: Host, theta: Host, grad: Host, reduction: Host) -> Host:
        hessian = Hessian(self.problems, self.lanes.only(places), theta.astype(self.dtype))

        def by_matrices(residual: Host, lanes: Host) -> Host:
            return self.matrices.solve(places[lanes], theta, residual, reduction)

        size = each(np.sqrt(dot(grad, grad)) + np.finfo(grad.dtype).tiny)
        step, _ = conjugate_gradients(
            hessian.times,
            by_matrices if self.matrices else hessian.diagonal(),
            (grad / size).astype(self.dtype),
            np.maximum(reduction, 100 * np.finfo(self.dtype).eps).astype(self.dtype),
            MOST_WITH_MATRIX if self.matrices else MOST_STEPS,
        )
        self.work = hessian.products / 2
        return centred(step * size)
