"""Some folds of one target, for any family: their fits, adjoints and held-out loss, by passes.

Where θ minimises a fold's cost and H is its Hessian, the adjoint is v = H⁻¹·∂loss/∂θ, and the
loss's derivative in column j's penalty is −θⱼ·vⱼ. θ is (1, folds, classes, width).
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from jaxreg.data.arrays import EPS, Host, bucket, even, padded, slices
from jaxreg.data.dense import DenseBlock
from jaxreg.families import Likelihood
from jaxreg.fitting.problem import Problem
from jaxreg.objective import matmul
from jaxreg.solvers.conjugate import conjugate_gradients, host_loop
from jaxreg.solvers.preconditioners import Exact, Shared, applied, built
from jaxreg.solvers.quasi_newton import (
    HISTORY,
    Goal,
    Rows,
    begin,
    compiled_advance,
    loss_and_gradient,
    predictors,
)

# The most classes × features for which softmax forms a whole Hessian at every step.
JOINT_HESSIAN = 700
# The error that a fit aims at, and the one that will do where rounding stops it first.
AIM, ENOUGH = 1e-6, 1e-4


def spare_bytes(problem: Problem) -> int:
    """What the budget holds for the solvers' copy of X, which does not exist during the search."""
    return problem.budget.resident * problem.rows * problem.design.shape[1] * problem.dtype.itemsize


class Table:
    """A matrix in equal blocks of rows. Those that fit stay on the device; the rest are reread."""

    def __init__(self, problem: Problem, take: Callable[[Host, int], Any], width: int) -> None:
        self.take, self.width = take, width
        most = problem.scratch / 32 / (8 * max(width, problem.columns**2))
        self.size = even(problem.rows, np.clip(most, 8, 4096))
        if most >= 32:
            self.size = bucket(self.size)
        self.parts = slices(problem.rows, self.size)
        # Wide data leaves room for its kernels.
        room = spare_bytes(problem) + problem.scratch * (0.3 if problem.wide else 0.5)
        self.room = room // (8 * self.size * width)
        self.kept: dict[int, DenseBlock] = {}

    def block(self, i: int) -> DenseBlock:
        if i in self.kept:
            return self.kept[i]
        rows = np.arange(self.parts[i].start, self.parts[i].stop)
        block = DenseBlock(jax.device_put(self.take(rows, self.size)))
        if i < self.room:
            self.kept[i] = block
        return block

    def __iter__(self) -> Iterator[DenseBlock]:
        return map(self.block, range(len(self.parts)))

    def split(self, values: Host | None) -> list[Any]:
        """(..., rows) in the same blocks, with zeros for the padding."""
        if values is None:
            return [None] * len(self.parts)
        return [jax.device_put(padded(values[..., part].T, self.size).T) for part in self.parts]


class Sensitivity(NamedTuple):
    """The summed held-out loss. Its derivative in fold k's penalty on column j is
    −Σᵣ left[k, r, j] · right[k, r, j].
    """

    loss: float
    left: Host
    right: Host


def preconditioner(problem: Problem, width: int) -> Any:
    size = problem.columns * width
    small = size <= JOINT_HESSIAN and 8 * 6 * size**2 <= problem.scratch / 4
    return Exact if problem.columns == 1 or small else Shared


def folds_that_fit(problem: Problem, width: int) -> float:
    classes, block = problem.columns, min(problem.rows, 4096)
    numbers = classes * ((4 * HISTORY + 16) * width + 6 * block + 2 * problem.rows * problem.wide)
    numbers += 6 * problem.rows + 3 * problem.design.shape[1]
    if preconditioner(problem, width) is Exact:
        numbers += 6 * (classes * width) ** 2 + 2 * classes**2 * block
    return min(problem.scratch / 3 / (8 * numbers), 64)


def _held_out_sum(likelihood: Likelihood, eta: Array, rows: Rows) -> Array:
    counts = rows.weight > 0
    loss = likelihood.held_out_loss(jnp.where(counts, eta, 0), rows.y)
    return jnp.where(counts, rows.weight * loss, 0).sum()


def _held_out(likelihood: Likelihood, block: Any, rows: Rows, theta: Array) -> Any:
    def total(theta: Array) -> Array:
        return _held_out_sum(likelihood, predictors(block, rows, theta), rows)

    return jax.value_and_grad(total)(theta)


def _hessian_times(likelihood: Likelihood, block: Any, rows: Rows, theta: Array, v: Array) -> Array:
    return jax.jvp(lambda at: loss_and_gradient(likelihood, block, rows, at)[1], (theta,), (v,))[1]


def _quadratic_forms(block: Any, matrix: Array) -> Array:
    return (matmul(block.matrix, matrix) * block.matrix).sum(axis=1)


def _left_out(likelihood: Likelihood, block: Any, rows: Rows, theta: Array, inverse: Array) -> Any:
    """The loss after a Newton step without each row, and its derivatives in θ and in H⁻¹."""

    def total(theta: Array, inverse: Array) -> Array:
        eta, reach = predictors(block, rows, theta), _quadratic_forms(block, inverse)
        gap = 1 - reach * likelihood.curvature(eta, rows.y, rows.weight)
        step = reach * likelihood.slope(eta, rows.y, rows.weight) / jnp.where(gap > 0, gap, 0)
        return _held_out_sum(likelihood, eta + step, rows)

    return jax.value_and_grad(total, (0, 1))(theta, inverse)


def _through_hessian(
    likelihood: Likelihood, block: Any, rows: Rows, theta: Array, matrix: Array
) -> Array:
    """The derivative of trace(matrix · H) in θ."""

    def trace(theta: Array) -> Array:
        curvature = likelihood.curvature(predictors(block, rows, theta), rows.y, rows.weight)
        return (curvature * _quadratic_forms(block, matrix)).sum()

    return jax.grad(trace)(theta)


_term = partial(jax.jit, static_argnums=(0, 1))(lambda term, *args: term(*args))


class Fits:
    """The loss's Hessian does not depend on λ, so it is summed again only when it is stale."""

    def __init__(
        self, problem: Problem, table: Table, target: int, train: Host, test: Host
    ) -> None:
        """`train` and `test` are (folds, rows): the weights."""
        self.problem, self.table = problem, table
        y, offset = table.split(problem.y([target])), table.split(problem.offsets([target]))
        self.train, self.test = (
            list(map(Rows, y, table.split(weight), offset)) for weight in (train, test)
        )
        self.kind, self.share = preconditioner(problem, table.width), 1 / train.sum(axis=1)
        self.sums: Any = None

    def _total(self, term: Callable[..., Any], rows: list[Rows], *args: Any) -> Any:
        total = None
        for block, part in zip(self.table, rows, strict=True):
            found = _term(term, self.problem.likelihood, block, part, *args)
            found = jax.tree.map(np.asarray, found)
            total = found if total is None else jax.tree.map(np.add, total, found)
        self.problem.tick()
        return total

    def _measure(self, theta: Any) -> None:
        self.sums = self._total(self.kind.measure, self.train, theta, self.share)

    def _rebuild(self) -> None:
        self.inverse = built(self.kind, self.sums, self.goal, np.ones(self.table.width))

    def minimise(self, ridge: Host, safe: Host, guess: Host) -> Host | None:
        """θ for the penalties (folds, width), or None if some fold did not converge."""
        lanes, units = np.ones((1, len(ridge))), np.ones((1, ridge.shape[1]))
        passes = np.full(lanes.shape, self.problem.max_iter)
        self.ridge = ridge
        self.goal = jax.device_put(Goal(lanes, ridge, units, AIM * lanes, passes, np.float64(EPS)))
        review = 4 if self.sums is None else 8
        if self.sums is None:
            self._measure(guess)
        self._rebuild()
        state, clock = begin(safe, guess, lanes > 0, HISTORY), 0
        while np.asarray(state.active).any():
            if clock == review:
                self._measure(np.asarray(state.theta))
                self._rebuild()
                state = state._replace(gains=np.zeros(state.gains.shape))
                review += 4 + clock // 2
            sums = self._total(loss_and_gradient, self.train, state.trial)
            state, clock = compiled_advance(state, *sums, self.inverse, self.goal), clock + 1
        state = jax.device_get(state)
        if (state.error <= ENOUGH).all():
            return state.solution(state.error <= AIM)
        self.sums = None
        return None

    def held_out(self, theta: Host) -> Sensitivity:
        loss, slope = self._total(_held_out, self.test, theta)
        adjoint, _ = conjugate_gradients(
            lambda v: self._total(_hessian_times, self.train, theta, v) + self.ridge[:, None] * v,
            lambda residual: np.asarray(applied(self.inverse, residual, self.goal.lams)),
            slope,
            reduction=1e-3,
            limit=self.problem.max_iter,
            loop=host_loop,
        )
        return Sensitivity(float(loss), theta[0], adjoint[0])

    def left_out(self, theta: Host) -> Sensitivity:
        """Leave-one-out by one Newton step from the fit on all rows, which is the only fold.

        λ acts through θ, and through H⁻¹ in the rows' leverages: d(H⁻¹) = −H⁻¹·dH·H⁻¹.
        """
        linear, identity = self.problem.likelihood.name == "linear", np.eye(self.table.width)
        if not linear:
            self._measure(theta)
        hessian = self.sums[0].reshape(identity.shape) + np.diag(self.ridge[0])
        lower, failed = linalg.lapack.dpotrf(hessian, lower=True)
        inverse = identity * np.nan if failed else linalg.lapack.dpotrs(lower, identity, lower=1)[0]
        loss, (slope, in_inverse) = self._total(_left_out, self.train, theta, inverse)
        in_hessian = inverse @ in_inverse @ inverse
        if not linear:
            slope = slope - self._total(_through_hessian, self.train, theta, in_hessian)
        left = np.vstack([theta[0, 0], identity])
        right = np.vstack([slope[0, 0] @ inverse, in_hessian])
        return Sensitivity(float(loss), left[None], right[None])
