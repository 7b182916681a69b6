"""Some folds of one target, for any family: their fits, adjoints and held-out loss, by passes.

Where θ minimises a fold's cost and H is its Hessian, the adjoint is v = H⁻¹·∂loss/∂θ, and the
loss's derivative in column j's penalty is −θⱼ·vⱼ. θ is (folds, classes, width).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.design.passes import Data, in_passes
from jaxreg.engine.adjoint import adjoint
from jaxreg.engine.build import Frames, engine_for, shape_of
from jaxreg.engine.hessians import joint_inverse, leverages
from jaxreg.engine.lanes import Lanes, Loss, Rows, hessian_piece, hessian_sums, predictors
from jaxreg.engine.minimise import Goal
from jaxreg.engine.problem import Problem
from jaxreg.engine.status import Status
from jaxreg.model.families import Likelihood
from jaxreg.runtime.arrays import F64, Host, Tensor, weighted
from jaxreg.runtime.programs import by_tiles, staged

# The error that a fit aims at, and the one that will do where rounding stops it first.
AIM, ENOUGH = Goal(1e-6), Goal(1e-4)
ADJOINT_REDUCTION = 1e-3


class Sensitivity(NamedTuple):
    """The summed held-out loss. Its derivative in fold k's penalty on column j is
    −Σᵣ left[k, r, j] · right[k, r, j].
    """

    loss: float
    left: Host
    right: Host


def _one_step(likelihood: Likelihood, inputs: Array, y: Array) -> tuple[Array, Array]:
    """Each row's held-out loss after a Newton step without it, and its derivatives in `inputs`.

    Those are the rows' η and their leverages, each times its weight. The third derivative is that
    of the curvature in η.
    """

    def total(inputs: Array) -> tuple[Array, Array]:
        eta, reach = inputs[:1], inputs[1:]
        gap = 1 - reach * likelihood.curvature(eta, y)
        step = reach * likelihood.slope_and_loss(eta, y)[0] / jnp.where(gap > 0, gap, 0)
        losses = likelihood.held_out_loss(eta + step, y)
        return losses.sum(), losses

    slopes, losses = jax.grad(total, has_aux=True)(inputs)
    change = jax.grad(lambda eta: likelihood.curvature(eta, y).sum())(inputs[:1])
    return jnp.concatenate([slopes, change]), losses


def _left_out_rows(loss: Loss, block: Any, rows: Rows, theta: Tensor, root: Tensor) -> Tensor:
    """(4, rows), weighted: the loss, its derivatives in η and in aᵀH⁻¹a, and the curvature's."""
    eta, weight = predictors(block, rows, theta), rows.weight
    xp = eta.__array_namespace__()
    inputs = xp.concatenate([eta, (weight * leverages(block, root))[None]], axis=1)
    slopes, losses = by_tiles(_one_step, loss.likelihood, loss.tile, inputs, rows.y)
    parts = xp.stack([losses[0], slopes[0, 0], slopes[0, 1] * weight[0], slopes[0, 2]])
    return weighted(parts, xp.concatenate([rows.held_out] * 3 + [weight]))


def _through_inverse(block: Any, parts: Tensor) -> tuple[Tensor, Tensor]:
    """The loss's derivatives in θ and in H⁻¹."""
    return block.combine(parts[1]), block.combine(block.dense().matrix.T * parts[2])


def _through_hessian(block: Any, parts: Tensor, matrix: Tensor) -> Tensor:
    """The derivative of trace(matrix · H) in θ."""
    return block.combine(parts[3] * (block.predict(matrix) * block.dense().matrix.T).sum(axis=0))


class Fits:
    """`ridge` (folds, width) is the first penalty that will be asked for."""

    def __init__(self, problem: Problem, data: Data, rows: Rows, ridge: Host) -> None:
        count = len(ridge)
        self.engine = engine_for(
            problem,
            shape_of(problem, count),
            Frames(data, data, None),
            rows,
            ridge,
            count,
            fixed=False,
        )
        self.problems = self.engine.problems
        self.lanes = Lanes(np.arange(count), np.ones(count), count)

    def minimise(self, ridge: Host, guess: Host | None) -> Host | None:
        """θ for the penalties (folds, width), or None if some fold did not converge."""
        self.problems.factor = ridge
        for goal in (AIM, ENOUGH):
            start = self.engine.start(self.lanes.problem, False, guess)
            guess, status, *_ = self.engine.minimise(self.lanes, start, goal)
            if (status == Status.CONVERGED).all():
                return guess
        return None

    def held_out(self, theta: Host) -> Sensitivity:
        problems, engine = self.problems, self.engine
        found = adjoint(engine, self.lanes, theta, False, ADJOINT_REDUCTION, engine.max_iter)
        loss = problems.reported(self.lanes.problem, found.held_out) @ problems.held_out_total
        return Sensitivity(float(loss), theta, problems.likelihood.measure.scale * found.vector)

    @in_passes()
    def left_out(self, theta: Host) -> Sensitivity:
        """Leave-one-out by one Newton step from the fit on all rows, which is the only fold.

        λ acts through θ, and through H⁻¹ in the rows' leverages: d(H⁻¹) = −H⁻¹·dH·H⁻¹.
        """
        problems, data, piece = self.problems, self.problems.data, hessian_piece(theta.size)
        hessian = problems.sum(hessian_sums, self.lanes, theta, piece=piece, beside=theta.size)
        root = joint_inverse(hessian, problems.factor).whitening[0]
        term, inverse = staged(_left_out_rows, problems.loss), root.T @ root
        parts = data.map(term, F64, problems.split(), theta, root, piece=piece)
        slope, in_inverse = map(
            np.asarray, data.sum(staged(_through_inverse), F64, parts, piece=piece)
        )
        in_hessian = inverse @ in_inverse @ inverse
        if not problems.likelihood.quadratic:
            slope = slope - data.sum(staged(_through_hessian), F64, parts, in_hessian, piece=piece)
        left = np.vstack([theta[0], np.eye(len(root))])
        right = np.vstack([slope @ inverse, in_hessian])
        return Sensitivity(float(data.total(parts)[0]), left[None], right[None])
