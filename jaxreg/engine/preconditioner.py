"""The one preconditioner: the Hessian's exact block for a few leading columns, and the diagonal of
its Schur complement for the rest.

There is one for each class and each group of lanes, which leaves out the coupling of the classes.
It suits principal axes, where the Hessian is nearly diagonal but for the largest.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.axes import Turn
from jaxreg.engine.curvature import own_curvature
from jaxreg.engine.lanes import Loss, Rows, predictors
from jaxreg.runtime.arrays import (
    Tensor,
    assigned,
    centred,
    difference,
    each,
    matmul,
    namespace,
    on_host,
    turned,
)
from jaxreg.runtime.programs import for_each_matrix
from jaxreg.runtime.sizes import at_a_time, batches

# A row's curvature is at least this, since subnormal numbers are slow to multiply.
FAINTEST = 1e-25
# A block is sized for a product with so many leading columns at once.
TOGETHER = 16


class Curvature(NamedTuple):
    """The loss's part of each group's preconditioner, for rows whose weights sum to 1."""

    rows: Tensor  # (groups, classes, leading columns, width): those rows of the Hessian
    diagonal: Tensor  # (groups, classes, width)
    level: Tensor  # (groups, classes): the sum of the rows' curvatures
    theta: Tensor  # (groups, classes, width): where it was measured


def _sums(
    loss: Loss, block: Any, rows: Rows, problem: Tensor, theta: Tensor, total: Tensor, lead: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For a lane of each group, whose weights have this `total`. An overflow counts as none."""
    rows, width = rows.of(problem), theta.shape[2]
    curvature = own_curvature(loss.curvature(predictors(block, rows, theta), rows.y))
    xp = namespace(curvature)
    curvature = curvature.astype(theta.dtype) * (rows.weight[:, None] / each(total))
    curvature = xp.where(xp.isfinite(curvature), curvature, 0) + FAINTEST
    if len(lead) == width:
        grams = block.grams(curvature)
        return grams, xp.diagonal(grams, axis1=2, axis2=3), curvature.sum(axis=2)
    most = at_a_time(curvature.size) if on_host(curvature) else TOGETHER
    columns, parts = block.columns(lead).matrix.T, batches(len(lead), most)
    found = [block.combine(curvature[:, :, None] * columns[some]) for some in parts or [slice(0)]]
    return xp.concatenate(found, axis=2), block.squared().combine(curvature), curvature.sum(axis=2)


class Preconditioner(NamedTuple):
    """With B the leading columns' block and C the rest of their rows, for each group and class."""

    inverse: Tensor  # B⁻¹. If every column leads, the next two are None.
    coupling: Tensor  # (groups, classes, leading columns, width): B⁻¹C, and 0 for those columns
    rest: Tensor  # (groups, classes, 1, width): the inverse of the Schur complement's diagonal
    lead: Tensor
    turn: Turn | None

    def solve(self, grad: Tensor) -> Tensor:
        """About H⁻¹·grad, for (lanes, classes, width)."""
        (groups, _, count, _), shape = self.inverse.shape, grad.shape
        grad = grad if self.turn is None else turned(grad, self.turn.basis)
        grad = grad.reshape(groups, -1, *shape[1:]).swapaxes(1, 2)
        if self.coupling is None:
            step = matmul(grad, self.inverse)
        else:
            own = grad[..., self.lead]
            step = difference(
                grad, own * self.coupling if count == 1 else matmul(own, self.coupling)
            )
            step *= self.rest
            first = matmul(own, self.inverse) - matmul(step, self.coupling.mT)
            step = assigned(step, (..., self.lead), first)
        step = centred(step.swapaxes(1, 2).reshape(shape))
        return step if self.turn is None else turned(step, self.turn.basis.T)


class Recipe(NamedTuple):
    """All that the preconditioners of some lanes are made from, but θ."""

    sample: Any  # some of the rows in the axes, weighted to stand for all
    lead: Tensor  # the leading columns, rising
    problem: Tensor  # (groups, folds)
    total: Tensor  # (groups, folds): the weight of each lane's rows
    ridge: Tensor  # (groups, 1, width): the penalty in the axes
    turn: Turn | None  # where the lanes themselves are not in the axes

    def only(self, groups: Tensor) -> "Recipe":
        own = {name: getattr(self, name)[groups] for name in ("problem", "total", "ridge")}
        return self._replace(**own)

    def last(self, theta: Tensor) -> Tensor:
        """θ of each group's last lane, in the axes. That is the fit on all rows, if any is."""
        theta = theta[self.problem.shape[1] - 1 :: self.problem.shape[1]]
        return theta if self.turn is None else turned(theta, self.turn.inverse)

    def measure(self, loss: Loss, theta: Tensor) -> Curvature:
        """At the θ of the `last` lanes."""
        (count, classes, width), dtype = theta.shape, self.sample.dtype
        arguments = self.problem[:, -1], theta.astype(dtype), self.total[:, -1].astype(dtype)
        numbers = count * classes * min(len(self.lead), TOGETHER) + width
        piece = max(min(loss.tile.rows(count), at_a_time(2 * numbers)), 256)
        sizes = {"piece": piece, "beside": numbers}
        rows, diagonal, level = self.sample.sum(_sums, loss, *arguments, self.lead, **sizes)
        return Curvature(rows, diagonal, level, theta)

    def factorise(self, curvature: Curvature, dtype: Any) -> Preconditioner:
        """For gradients in this precision."""
        xp, lead, classes = namespace(curvature.rows), self.lead, curvature.level.shape[1]
        eps, tiny = np.finfo(curvature.rows.dtype).eps, np.finfo(dtype).tiny
        # A step leaves out the shift that the classes have in common, and the others are stiffer.
        scale = each(self.total.mean(axis=1) * classes / max(classes - 1, 1))
        rows, diagonal = curvature.rows.astype(dtype), curvature.diagonal * scale
        # A ridge that covers the sums' rounding keeps the block positive definite.
        rounding = (8 + len(lead) ** 0.5) * eps * diagonal
        ridge = self.ridge + rounding + tiny**0.5 * diagonal.max(axis=2, keepdims=True)
        size = ((diagonal + ridge)[..., None, lead]) ** -0.5
        unit = rows[..., lead].astype(float) * (scale[..., None] * size) * size.mT
        unit += xp.eye(len(lead)) * (1 - unit)
        inverse = for_each_matrix(xp.linalg.inv, unit) * size * size.mT
        if len(lead) == diagonal.shape[2]:
            return Preconditioner(inverse.astype(dtype), None, None, lead, self.turn)
        coupling = matmul((inverse * scale[..., None]).astype(dtype), rows)
        explained = (coupling * rows).sum(axis=2) * scale
        rest = assigned(1 / (xp.maximum(diagonal - explained, 0) + ridge), (..., lead), 0)
        coupling, rest = assigned(coupling, (..., lead), 0), rest[:, :, None].astype(dtype)
        return Preconditioner(inverse.astype(dtype), coupling, rest, lead, self.turn)
