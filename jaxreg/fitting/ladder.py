"""Which iterative methods to try. A lane that one cannot verify goes on to a dearer one."""

from itertools import product

import numpy as np

from jaxreg.data.arrays import even, tile_size
from jaxreg.data.blocks import Blocks, block_rows
from jaxreg.fitting.budget import LANE_PER_FEATURE, LANE_PER_ROW
from jaxreg.fitting.problem import Problem
from jaxreg.solvers.lanes import Lanes
from jaxreg.solvers.matrix_free import Conjugate
from jaxreg.solvers.preconditioners import Exact, Shared, TwoLevel
from jaxreg.solvers.quasi_newton import HISTORY
from jaxreg.solvers.stepper import Method, Stepper, is_large
from jaxreg.solvers.waves import Waves

WAVE = 8
# The most classes × features for which softmax may form a whole Hessian.
JOINT_HESSIAN = 1500
# The most classes for which it may form one of classes² × classes².
TWO_LEVEL_CLASSES = 24

SHARED = Method(Shared, newton=False, patience=60)
TWO_LEVEL = Method(TwoLevel, newton=False, patience=60)
ANCHORED = Method(Exact, newton=False, patience=60)
NEWTON = Method(Exact, newton=True, patience=100)
ROUGH_CONJUGATE = Method(Conjugate(np.float32), newton=True, patience=40)
CONJUGATE = Method(Conjugate(np.float64), newton=True, patience=100)


def ladder(problem: Problem, width: int, lanes: int) -> list[Method]:
    """The methods to try, from the cheapest for this shape to the surest."""
    if problem.budget.matrix_free:
        return [ROUGH_CONJUGATE, CONJUGATE]
    classes, size = problem.columns, problem.columns * width
    shared = TWO_LEVEL if 1 < classes <= TWO_LEVEL_CLASSES and problem.targets == 1 else SHARED
    if classes > 1 and size > JOINT_HESSIAN:
        return [shared._replace(patience=160), SHARED._replace(patience=160), CONJUGATE]
    if size <= 12 or min(lanes, 48) * problem.rows * size**2 <= 1e8:
        return [NEWTON]
    # The wider the data, the more passes one Hessian per fold is worth.
    return [shared._replace(patience=max(shared.patience, width // 3)), ANCHORED, NEWTON]


def lanes_that_fit(problem: Problem, width: int, method: Method) -> int:
    classes, block = problem.columns, min(problem.rows, block_rows(problem.columns))
    numbers = classes * ((4 * HISTORY + 12) * width + 6 * block)
    if isinstance(method.kind, Conjugate):
        numbers = classes * (LANE_PER_FEATURE * width + LANE_PER_ROW * problem.rows)
    elif method.kind is Exact:
        numbers += 5 * (classes * width) ** 2 + 2 * classes**2 * block
    # Beyond about a thousand columns, wider products are no faster.
    return max(int(min(problem.scratch / 2 / (8 * numbers), tile_size() / 2048 / classes)), 1)


def least_wave(problem: Problem, lams: int) -> int:
    """How many λ a batch should leave room for. Without shared Hessians, folds come first."""
    return 1 if problem.budget.matrix_free else min(WAVE, lams)


def _wave(problem: Problem, data: Blocks, method: Method, lanes: Lanes, first: bool) -> int:
    """How many λ to step together."""
    (count, problems), width = lanes.wanted.shape, data.frame.shape[1]
    most = lanes_that_fit(problem, width, method) // problems
    if not method.newton:  # Each λ of a wave holds a square matrix, and its anchor another.
        most = min(most, max(int(problem.scratch / 2 / (16 * width**2)), 3))
    if method.newton and not first:
        return 1
    # Where a pass is dear, every λ shares each one. Otherwise later waves start from earlier ones.
    most = max(most if problem.budget.streamed else min(most, WAVE), 1)
    # On small data a fixed wave, padded with repeats, saves compiling for each length of grid.
    exact = problem.budget.streamed or is_large(data, lanes)
    return even(count, most) if exact else min(count, most)


def climb(problem: Problem, data: Blocks, lanes: Lanes) -> None:
    """Run the first method on all the problems together, and the others on each that needs them."""
    width = data.frame.shape[1]
    if not width:
        lanes.converged[:] = True
        return

    def run(method: Method, lanes: Lanes, first: bool) -> None:
        if (lanes.wanted & ~lanes.converged).any():
            limits = problem.tol, problem.max_iter, problem.tick
            stepper = Stepper(problem.likelihood, data, lanes, method, *limits)
            Waves(stepper).solve(_wave(problem, data, method, lanes, first))

    first, *others = ladder(problem, width, lanes.wanted.size)
    run(first, lanes, True)
    for method, p in product(others, np.flatnonzero((lanes.wanted & ~lanes.converged).any(axis=0))):
        run(method, lanes.only(slice(p, p + 1)), False)
