"""Some folds of one target, for any family: their fits, adjoints and held-out loss, by passes.

Where θ minimises a fold's cost and H is its Hessian, the adjoint is v = H⁻¹·∂loss/∂θ, and the
loss's derivative in column j's penalty is −θⱼ·vⱼ. θ is (folds, classes, width).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.design.passes import in_passes
from jaxreg.engine.adjoint import adjoint
from jaxreg.engine.curvature import leverages
from jaxreg.engine.hessian import Hessian, step_without_row
from jaxreg.engine.lanes import Lanes, Loss, Rows, hessian_piece, hessian_sums, predictors
from jaxreg.engine.minimise import Engine, Goal
from jaxreg.engine.status import Status
from jaxreg.model.families import Likelihood
from jaxreg.runtime.arrays import F64, Host, Tensor, weighted
from jaxreg.runtime.programs import by_tiles, staged

# The error of a fit. The adjoint takes out its first-order effect on a fold's loss. Leave-one-out
# has no such correction, so it aims at the second, unless rounding stops it first.
ENOUGH, FINE = Goal(1e-4), Goal(1e-6)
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
        eta = inputs[:1]
        slope, _, curvature = likelihood.derivatives(eta, y)
        losses = likelihood.held_out_loss(eta + step_without_row(inputs[1:], slope, curvature), y)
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


class Fits(NamedTuple):
    """Some folds at their minima."""

    engine: Engine
    lanes: Lanes
    theta: Host

    @staticmethod
    def found(engine: Engine, guess: Host | None, left_out: bool) -> "Fits | None":
        """None if some fold does not converge."""
        count = len(engine.problems.factor)
        lanes = Lanes(np.arange(count), np.ones(count), count)
        for goal in (FINE, ENOUGH)[not left_out :]:
            start = engine.start(lanes.problem, False, guess)
            guess, status, *_ = engine.minimise(lanes, start, goal)
            if (status == Status.CONVERGED).all():
                return Fits(engine, lanes, guess)
        return None

    def held_out(self) -> Sensitivity:
        (engine, lanes, theta), problems = self, self.engine.problems
        found = adjoint(engine, lanes, theta, False, ADJOINT_REDUCTION, engine.max_iter)
        losses = problems.reported(lanes.problem, found.held_out - found.error)
        scale = problems.likelihood.measure.scale
        return Sensitivity(float(losses @ problems.held_out_total), theta, scale * found.vector)

    @in_passes()
    def left_out(self) -> Sensitivity:
        """Leave-one-out by one Newton step from the fit on all rows, which is the only fold.

        λ acts through θ, and through H⁻¹ in the rows' leverages: d(H⁻¹) = −H⁻¹·dH·H⁻¹.
        """
        (engine, lanes, theta), piece = self, hessian_piece(self.theta.size)
        problems, data = engine.problems, engine.problems.data
        (matrix,) = problems.sum(hessian_sums, lanes, theta, piece=piece, beside=theta.size)
        hessian, term = (
            Hessian(data, matrix, problems.factor[0]),
            staged(_left_out_rows, problems.loss),
        )
        parts = data.map(term, F64, problems.split(), theta, hessian.root, piece=piece)
        sums = data.sum(staged(_through_inverse), F64, parts, piece=piece)
        slope, in_inverse = map(np.asarray, sums)
        in_hessian = hessian.solve(hessian.solve(in_inverse).T)
        if not problems.likelihood.quadratic:
            slope = slope - data.sum(staged(_through_hessian), F64, parts, in_hessian, piece=piece)
        left = np.vstack([theta[0], np.eye(len(matrix))])
        right = np.vstack([hessian.solve(slope), in_hessian])
        return Sensitivity(float(data.total(parts)[0]), left[None], right[None])
