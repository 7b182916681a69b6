"""The adjoint: the held-out loss's gradient, solved for with each lane's own Hessian.

Its product with any change of J's gradient says how that moves the held-out loss. So it gives the
error that a rough fit leaves in the loss, and the loss's derivative in every penalty.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.passes import in_passes
from jaxreg.engine.hessian import MatrixFreeHessian
from jaxreg.engine.lanes import Lanes, Objective
from jaxreg.engine.minimise import Engine
from jaxreg.engine.preconditioner import Curvature, Recipe
from jaxreg.engine.reuse import DRIFT
from jaxreg.runtime.arrays import Host, Tensor, dot, each

# An audit shrinks the residual to this share, in at most so many products.
LOOSE, MOST_PRODUCTS = 0.3, 40
# An estimate means little if the preconditioner understates a squared size so many times.
UNDERSTATED = 10


class Adjoint(NamedTuple):
    vector: Tensor
    held_out: Tensor  # the summed loss
    error: Tensor  # how far that is from its value at the minimum, to first order
    squares: Tensor  # the squared size of its gradient, in H⁻¹'s norm
    assumed: Tensor  # and in the preconditioner's
    grad: Tensor  # of the cost
    curvature: Curvature


def _adjoint(
    limit: int,
    objective: Objective,
    recipe: Recipe,
    curvature: Curvature | None,
    theta: Tensor,
    reduction: Tensor,
    ceiling: Tensor,
) -> Adjoint:
    sums = objective.evaluate(theta, held_out_grad=True)
    curvature = curvature or recipe.measure(objective.loss, recipe.last(theta))
    solve, grad = recipe.factorise(curvature, theta.dtype).solve, sums.held_out_grad
    grad = grad * each(reduction < 1)
    vector = MatrixFreeHessian(objective, theta, solve).solve(grad, reduction, limit, ceiling)
    sizes = dot(grad, vector), dot(grad, solve(grad))
    return Adjoint(vector, sums.held_out, dot(sums.grad, vector), *sizes, sums.grad, curvature)


@in_passes()
@np.errstate(all="ignore")
def adjoint(
    engine: Engine,
    lanes: Lanes,
    theta: Host,
    rough: bool,
    reduction: Any,
    limit: int,
    ceiling: Any = np.inf,
) -> Adjoint:
    """At θ. The rest is as in `conjugate_gradients`, and a lane with a `reduction` of 1 gets 0."""
    runner, zeros = engine.runner, np.zeros(len(theta))
    objective, recipe = runner.objective(lanes, rough), runner.recipe(lanes, rough)
    theta = theta.astype(objective.ridge.dtype, copy=False)
    known = engine.curvatures.at(lanes, recipe, theta, DRIFT)
    arguments = objective, recipe, known, theta, zeros + reduction, zeros + ceiling
    return runner.run(_adjoint, limit)(*arguments)


@np.errstate(all="ignore")
def audit_failed(engine: Engine, lanes: Lanes, theta: Host, share: float) -> Host:
    """For each target, whether a rough θ leaves over this share of the null model's held-out loss.

    A fold can have far less curvature than its preconditioner in some direction, as when it holds
    out the one exception to a rule. Its gradient along that direction is then too faint to show an
    error. The held-out loss's gradient is not, so the adjoint reveals it.
    """
    problems, own, null = engine.problems, lanes.problem, engine.problems.null
    # Newton's steps have judged a lane by its own Hessian already.
    folds = (problems.is_fold & null.exists)[own] & ~engine.starts_with_newton(lanes)
    if not folds.any():
        return folds[:: problems.folds]
    # The residual must fall below what one row adds to it, where that row alone gives curvature.
    row = np.sqrt(null.slopes / null.curvature * problems.row_weight)[own]
    found = adjoint(
        engine, lanes, theta, True, np.where(folds, LOOSE, 1), MOST_PRODUCTS, LOOSE * row
    )
    allowed = share * problems.null_loss[own]
    understated = (found.squares > UNDERSTATED * found.assumed).reshape(-1, problems.folds)
    # The promise is for the mean over a target's folds, where errors of one sign add up.
    error, allowed = (
        np.where(folds, x, 0).reshape(-1, problems.folds) for x in (found.error, allowed)
    )
    error = np.maximum(abs(error).max(axis=1), abs(error.sum(axis=1)))
    return understated.any(axis=1) | (error > allowed.sum(axis=1))
