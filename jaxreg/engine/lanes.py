"""Some lanes as one immutable record, and the passes that give their gradients and Hessians.

A problem is one fold of one target, and a lane is a problem at one λ. Where the rows are on a
device, the gradients are `jax.vmap(jax.value_and_grad(cost))`. On the host they are BLAS's or
SciPy's two products around the compiled `jax.grad` of the loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.design.dense import DenseBlock
from jaxreg.design.frame import root_sums
from jaxreg.design.stack import Sets
from jaxreg.engine.curvature import joint_hessians
from jaxreg.model.families import Likelihood
from jaxreg.model.objective import cost
from jaxreg.model.penalty import penalty_grad
from jaxreg.runtime.arrays import (
    F64,
    Host,
    Tensor,
    as_slice,
    centred,
    dot,
    namespace,
    on_host,
    weighted,
    weighted_sum,
)
from jaxreg.runtime.programs import Tile, by_tiles
from jaxreg.runtime.sizes import PRODUCT_ROWS, at_a_time


class Rows(NamedTuple):
    """What each problem gives the rows. An axis of problems may have length 1."""

    y: Tensor  # (problems, rows)
    weight: Tensor  # (problems, rows)
    held_out: Tensor  # (problems, rows): the weights in the held-out loss
    offset: Tensor | None  # (problems, classes, rows)

    def of(self, problem: Tensor) -> "Rows":
        """The same, with an axis of lanes in place of the problems."""
        problem = as_slice(problem) if on_host(problem, self.weight) else problem
        return Rows(*(x if x is None or len(x) == 1 else x[problem] for x in self))


class Lanes(NamedTuple):
    """They come in groups of `folds`, each with one λ, one target and one preconditioner."""

    problem: Host
    lam: Host
    folds: int = 1

    def only(self, some: Any, folds: int = 1) -> "Lanes":
        return Lanes(self.problem[some], self.lam[some], folds)


class Loss(NamedTuple):
    """A family's derivatives in η (lanes, classes, rows).

    On the host one program gives them all, since each further one takes as long as a small fit.
    """

    likelihood: Likelihood
    tile: Tile

    def _derivatives(self, wanted: slice, eta: Tensor, y: Tensor, along: Tensor) -> list[Tensor]:
        arrays = (eta, y, along) if self.likelihood.joint else (eta, y)
        return by_tiles(Likelihood.derivatives, self.likelihood, self.tile, *arrays, wanted=wanted)

    def slope_and_loss(self, eta: Tensor, y: Tensor) -> list[Tensor]:
        if self.likelihood.joint and not self.tile.double:  # Its second derivatives are too dear.
            return by_tiles(Likelihood.slope_and_loss, self.likelihood, self.tile, eta, y)
        return self._derivatives(slice(2), eta, y, eta)

    def curvature(self, eta: Tensor, y: Tensor) -> Tensor:
        """As `Likelihood.curvature` has it."""
        if self.likelihood.quadratic:
            return namespace(eta).ones_like(eta)
        if self.likelihood.joint:
            return self.likelihood.curvature(eta.swapaxes(0, 1), y).swapaxes(0, 1)
        return self._derivatives(slice(2, 3), eta, y, eta)[0]

    def with_curvature(self, eta: Tensor, y: Tensor) -> list[Tensor]:
        """The slope, the loss and the curvature."""
        if self.likelihood.quadratic or self.likelihood.joint:
            return [*self.slope_and_loss(eta, y), self.curvature(eta, y)]
        return self._derivatives(slice(3), eta, y, eta)

    def hessian_times(self, eta: Tensor, y: Tensor, along: Tensor) -> Tensor:
        (found,) = self._derivatives(slice(2, 3), eta, y, along)
        return found if self.likelihood.joint else found * along


class Sums(NamedTuple):
    """Over the rows, for each lane."""

    value: Tensor  # m·J
    grad: Tensor  # (lanes, classes, width)
    held_out: Tensor  # the loss with the held-out weights
    slopes: Tensor  # Σ w·slope², which sizes the gradient's rounding
    held_out_grad: Tensor | None = None
    hessian: Tensor | None = None  # of the loss alone, (lanes, classes·width, classes·width)


class Extra(NamedTuple):
    """The optional sums that a pass computes beside the cost and its gradient."""

    held_out_grad: bool = False
    hessian: bool = False


def predictors(block: Any, rows: Rows, theta: Tensor) -> Tensor:
    """η, (lanes, classes, rows)."""
    eta = block.predict(theta)
    return eta if rows.offset is None else eta + rows.offset


def over_lanes(function: Callable[..., Any], block: Any) -> Callable[..., Any]:
    """`vmap` of function(predict, ...) over the lanes. Data sets are one more `vmap`."""
    if not isinstance(block, Sets):
        return jax.vmap(partial(function, block.predict))

    def mapped(*by_lane: Tensor) -> Any:
        each = jax.vmap(lambda own, *run: over_lanes(function, DenseBlock(own.T))(*run))
        runs = (x.reshape(-1, block.size, *x.shape[1:]) for x in by_lane)
        found = each(block.columns_first, *runs)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)

    return mapped


def by_autodiff(
    job: tuple[Loss, Extra],
    block: Any,
    rows: Rows,
    problem: Tensor,
    theta: Tensor,
    ridge: Tensor,
    basis: Tensor | None,
) -> Sums:
    """A block's share of the sums, and of the penalty: the cost's gradient, vmapped over lanes."""
    loss, extra = job
    hessian = hessian_sums(loss, block, rows, problem, theta) if extra.hessian else None
    rows, shape = rows.of(problem), (*theta.shape[:2], rows.y.shape[-1])
    y, weight, held_out = (jnp.broadcast_to(x, shape[::2]) for x in rows[:3])
    offset = jnp.zeros(shape, theta.dtype) + (0 if rows.offset is None else rows.offset)
    lane = partial(cost, loss.likelihood, basis=basis)
    # The gradient in the offset is that in η: each row's slope, times its weight.
    gradients = over_lanes(jax.value_and_grad(lane, argnums=(1, 2), has_aux=True), block)
    (value, losses), (grad, amounts) = gradients(theta, offset, y, weight, ridge)
    slopes = weighted_sum((amounts**2).sum(axis=1) / weight, weight > 0)
    guide = gradients(theta, offset, y, held_out, 0 * ridge)[1][0] if extra.held_out_grad else None
    value, held_out, slopes = (
        x.astype(float) for x in (value, weighted_sum(losses, held_out), slopes)
    )
    return Sums(value, grad, held_out, slopes, guide, hessian)


def _by_products(
    job: tuple[Loss, Extra], block: Any, rows: Rows, problem: Host, theta: Host
) -> Sums:
    """The same on the host, without the penalty."""
    (loss, extra), rows, hessian = job, rows.of(problem), None
    if extra.hessian:
        slope, losses, curvature = loss.with_curvature(predictors(block, rows, theta), rows.y)
        hessian = joint_hessians(block, curvature, rows.weight)
    else:
        slope, losses = loss.slope_and_loss(predictors(block, rows, theta), rows.y)
    slope = slope.astype(theta.dtype, copy=False)
    sides = (rows.weight, rows.held_out) if extra.held_out_grad else (rows.weight,)
    amounts = np.empty((len(sides), *slope.shape), slope.dtype)
    for own, weight in zip(amounts, sides, strict=True):
        np.multiply(slope, weight[:, None], out=own)
    slopes = np.vecdot(amounts[0], slope).sum(axis=1, dtype=F64)
    if not np.isfinite(slopes).all():  # Masking is slow, so it waits for a row that overflows.
        amounts[:] = [weighted(slope, weight[:, None]) for weight in sides]
        slopes = weighted_sum(slope, amounts[0]).sum(axis=1, dtype=F64)
    grad, guide = [*block.combine(amounts), None][:2]
    value, held_out = (weighted_sum(losses, w).astype(F64, copy=False) for w in rows[1:3])
    return Sums(value, grad, held_out, slopes, guide, hessian)


def _held_out(loss: Loss, block: Any, rows: Rows, problem: Tensor, theta: Tensor) -> Tensor:
    rows = rows.of(problem)
    losses = loss.slope_and_loss(predictors(block, rows, theta), rows.y)[1]
    return weighted_sum(losses, rows.held_out).astype(float)


def hessian_product(
    loss: Loss, block: Any, rows: Rows, problem: Tensor, theta: Tensor, vector: Tensor
) -> Tensor:
    """A block's share of the loss's Hessian at θ times `vector`, by `jvp` of its gradient in η."""
    rows = rows.of(problem)
    if loss.likelihood.quadratic:
        along = block.predict(vector)
    else:
        eta, along = block.predict(namespace(theta, vector).stack([theta, vector]))
        along = loss.hessian_times(eta if rows.offset is None else eta + rows.offset, rows.y, along)
    return block.combine(weighted(along.astype(vector.dtype, copy=False), rows.weight[:, None]))


def hessian_sums(loss: Loss, block: Any, rows: Rows, problem: Tensor, theta: Tensor) -> Tensor:
    """A block's share of the loss's whole Hessian, (lanes, classes·width, classes·width)."""
    rows = rows.of(problem)
    return joint_hessians(
        block, loss.curvature(predictors(block, rows, theta), rows.y), rows.weight
    )


def hessian_piece(size: float) -> int:
    """Rows enough to repay adding to a matrix of this size, whose temporaries stay small."""
    return at_a_time(2 * size, PRODUCT_ROWS)


def _beside(theta: Tensor, hessian: bool) -> int:
    """The numbers that a pass holds for each row: η, and for a Hessian each class's copy."""
    lanes, classes, width = theta.shape
    return classes * (lanes + width * hessian)


@jax.tree_util.register_dataclass
@dataclass
class Objective:
    """The costs of some lanes, in one frame and one precision."""

    loss: Loss = field(metadata={"static": True})
    blocks: Any  # `Blocks` or `Scan`, with the `Rows` of all the problems
    problem: Tensor  # (lanes,)
    ridge: Tensor  # (lanes, 1, width)
    basis: Tensor | None  # as the penalty takes it
    squares: Tensor  # (norms, width): the weights of θ² in the norms of `tol`, and last in θ's own

    def norms(self, theta: Tensor) -> Tensor:
        return root_sums(theta, self.squares)

    def _sum(
        self, term: Any, static: Any, wanted: Tensor | None, *by_lane: Tensor, hessian: bool = False
    ) -> Any:
        """The host spares the lanes that are not `wanted`, and gives them zeros."""
        arguments, count, tile = (self.problem, *by_lane), len(self.problem), self.loss.tile
        piece = hessian_piece(by_lane[0].size) if hessian else 0
        if not self.blocks.on_host:
            beside = _beside(by_lane[0], hessian)
            return self.blocks.sum(term, static, *arguments, beside=beside)
        if wanted is None or wanted.all():
            return self.blocks.sum(term, static, *arguments, piece=piece or tile.rows(count))
        some = np.flatnonzero(wanted)
        piece, some = piece or tile.rows(len(some)), as_slice(some)

        def spread(part: Host) -> Host:
            whole = np.zeros((count, *part.shape[1:]), part.dtype)
            whole[some] = part
            return whole

        found = self.blocks.sum(term, static, *(x[some] for x in arguments), piece=piece)
        return jax.tree.map(spread, found)

    def evaluate(self, theta: Tensor, wanted: Tensor | None = None, **extra: bool) -> Sums:
        """One pass, with the `Extra` sums that are named."""
        job, hessian = (self.loss, Extra(**extra)), extra.get("hessian", False)
        if self.blocks.on_host:
            value, grad, *others = self._sum(_by_products, job, wanted, theta, hessian=hessian)
            own = penalty_grad(self.ridge, theta, self.basis)
            grad += own
            sums = Sums(value + dot(own, theta) / 2, grad, *others)
        else:
            share = self.ridge / self.blocks.count(_beside(theta, hessian))
            sums = self._sum(by_autodiff, job, None, theta, share, self.basis, hessian=hessian)
        if sums.held_out_grad is not None:
            xp, guide = namespace(sums.grad), centred(sums.held_out_grad)
            sums = sums._replace(held_out_grad=xp.where(xp.isfinite(guide), guide, 0))
        return sums

    def held_out(self, theta: Tensor) -> Tensor:
        return self._sum(_held_out, self.loss, None, theta)

    def hessian_times(self, theta: Tensor, vector: Tensor, wanted: Tensor | None = None) -> Tensor:
        found = self._sum(hessian_product, self.loss, wanted, theta, vector)
        found += penalty_grad(self.ridge, vector, self.basis)
        return found
