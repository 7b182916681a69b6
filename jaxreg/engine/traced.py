"""The compiled runner inside a caller's trace, with a lane for each target.

A trace cannot choose its next method, so it takes Newton's steps: exact for a small Hessian, and
otherwise by conjugate gradients. It is often in float32, where the bound could prove little, so
here the error is estimated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.design.dense import DenseBlock
from jaxreg.design.traced import Columns
from jaxreg.engine.batch import intercept_sums
from jaxreg.engine.conjugate import conjugate_gradients
from jaxreg.engine.curvature import joint_inverse, joint_step, own_curvature
from jaxreg.engine.lanes import Loss, Objective, Rows, Sums, predictors
from jaxreg.engine.loop import Method, Outcome, Target, solve
from jaxreg.engine.plan import LEADING
from jaxreg.engine.preconditioner import Recipe
from jaxreg.model.families import Likelihood, Weights
from jaxreg.runtime.arrays import centred, each, noise, weighted
from jaxreg.runtime.programs import TILE, Tile

NEWTON_STEPS = 100
# The most products of conjugate gradients, for a solve that must be exact.
MOST_PRODUCTS = 2000
# The most numbers that the Hessians of several targets or classes may hold together.
HESSIANS = 1 << 17


class Minimum(NamedTuple):
    theta: Array  # (targets, classes, width)
    error: Array  # (targets,): estimated, and relative
    steps: Array  # (targets,), as floats so that it has a tangent like the others


class Traced:
    """Every target of one data set, each at its own λ."""

    def __init__(
        self, likelihood: Likelihood, classes: int, columns: Columns, rows: Rows, lams: Array
    ) -> None:
        self.columns, self.rows, self.eps = columns, rows, float(jnp.finfo(lams.dtype).eps)
        self.shape = targets, _, width = len(lams), classes, len(columns.factor)
        exact = targets * (classes * width) ** 2 <= max(width**2, HESSIANS)
        self.method, self.recipe = Method.EXACT if exact else Method.CONJUGATE, None
        blocks, lanes = columns.scan(rows, targets * classes), np.arange(targets)
        ridge, loss = each(lams) * columns.factor, Loss(likelihood, Tile(TILE))
        self.objective = Objective(loss, blocks, lanes, ridge, None, columns.units**2)
        if not exact:
            axes, turn = columns.principal(rows.weight[0])
            # Squares need no more than the axes, and many targets would not repay a block each.
            plain = likelihood.quadratic or targets > LEADING
            lead = np.arange(1 if plain else min(LEADING, width))
            total = jnp.full((targets, 1), rows.weight.sum())
            sample, ridge = axes.scan(rows, targets * classes), each(lams) * axes.factor
            self.recipe = Recipe(sample, lead, lanes[:, None], total, ridge, turn)

    def inverse_at(self, theta: Array) -> tuple[Sums, Callable[[Array, Any], tuple[Array, Array]]]:
        """A pass at θ, and what gives H⁻¹·rhs there, to a `reduction`, with the targets for which
        it did. For softmax, `rhs` sums to 0 over the classes.
        """
        objective, recipe = self.objective, self.recipe
        sums = objective.evaluate(theta, hessian=recipe is None)
        precondition: Callable[[Array], Array]
        if recipe is None:
            precondition = partial(joint_step, joint_inverse(sums.hessian, objective.ridge[:, 0]))
        else:
            curvature = recipe.measure(objective.loss, recipe.last(theta))
            precondition = recipe.factorise(curvature, theta.dtype).solve

        def inverse(rhs: Array, reduction: Any) -> tuple[Array, Array]:
            if recipe is None and reduction is None:
                return precondition(rhs), jnp.ones(len(rhs), bool)
            product, goal = (
                partial(objective.hessian_times, theta),
                1e-4 if reduction is None else reduction,
            )
            return conjugate_gradients(product, precondition, rhs, goal, MOST_PRODUCTS)

        return sums, inverse

    def _null(self) -> tuple[Array, Array]:
        """θ of the models with only an intercept, and the size of their costs' negative terms."""
        (y, weight, _, offset), loss = self.rows, self.objective.loss
        shift = jnp.zeros((1, 1, 1), y.dtype) if offset is None else offset
        shift = jnp.broadcast_to(shift, (len(shift), self.shape[1], y.shape[1]))
        guesses = loss.likelihood.start(y, Weights(weight), shift)
        guesses = jnp.where(jnp.isfinite(guesses), guesses, 0)
        sums = jax.vmap(lambda x: intercept_sums(loss, x[..., None] + shift, y, weight))(guesses)
        best, every = jnp.fmin(sums[:, 0], jnp.inf).argmin(axis=0), np.arange(len(y))
        theta = jnp.zeros(self.shape, y.dtype).at[..., 0].set(guesses[best, every])
        return centred(theta), sums[best, 1, every]

    def minimise(self, tol: Array) -> Minimum:
        start, negative = self._null()
        zeros, most = jnp.zeros(len(start)), jnp.full(len(start), NEWTON_STEPS)
        floor = zeros[:, None] + jnp.finfo(start.dtype).tiny
        target = Target(zeros + tol, floor, zeros + np.inf, zeros, zeros + np.inf, negative, most)
        ended = solve(
            self.method, self.objective, self.recipe, None, target, start, None, NEWTON_STEPS
        )
        done = ended.outcome == Outcome.DONE
        theta = ended.theta - jnp.where(each(done), ended.step, 0)
        # A θ of zero never settles to a share of its size, and stalls instead.
        ends = done | (ended.outcome == Outcome.STALLED)
        step, error = self._verified(theta, ends, tol)
        unfinished = jnp.where(ended.distance > 1, ended.distance * tol, jnp.inf)
        error = jnp.where(ends, error, unfinished).astype(theta.dtype)
        theta -= jnp.where(each(error <= tol), step, 0)
        return Minimum(theta, error, ended.passes.astype(theta.dtype))

    def _verified(self, theta: Array, wanted: Array, tol: Array) -> tuple[Array, Array]:
        """One exact Newton step, and the relative error that it shows.

        A rough solve can overlook a direction in which the cost is nearly flat. So this also solves
        for a sample of the gradient's rounding, which has a part in each.
        """
        objective, (y, weight, *_), (sums, inverse) = (
            self.objective,
            self.rows,
            self.inverse_at(theta),
        )
        eta = predictors(DenseBlock(self.columns.matrix), self.rows, theta)
        slope, _, curvature = objective.loss.with_curvature(eta, y)
        slope, curvature = (weighted(x, weight[:, None]) for x in (slope, own_curvature(curvature)))
        size = each(jnp.sqrt((slope**2).sum(axis=(1, 2)))) * self.columns.rounding
        rounding = 4 * self.eps * size * centred(noise(*self.shape[1:])).astype(theta.dtype)
        both = jnp.where(each(wanted), jnp.stack([centred(sums.grad), rounding]), 0)
        (step, rounding_error), solved = jax.vmap(inverse, (0, None))(both, None)

        # Where θ is zero, what rounding moves it by stands in for its size.
        push = (abs(slope) + abs(weighted(eta, curvature))).sum(axis=(1, 2))
        level = curvature.sum(axis=2).max(axis=1)
        zero = 16 * self.eps * each(push) / (each(level) + objective.ridge)
        moved = objective.norms(abs(step) + abs(rounding_error))
        error = moved / (objective.norms(theta) + objective.norms(zero) / tol)
        return step, jnp.where(
            solved.all(axis=0), jnp.where(moved == 0, 0, error).max(axis=1), jnp.inf
        )
