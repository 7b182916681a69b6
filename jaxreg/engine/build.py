"""From a problem, its budget and its frames to an engine with a plan."""

from typing import NamedTuple

import numpy as np

from jaxreg.design.axes import Principal
from jaxreg.design.passes import Data
from jaxreg.design.sparse import Compressed
from jaxreg.design.spectral import Axes
from jaxreg.engine.batch import FoldBatch
from jaxreg.engine.lanes import Rows
from jaxreg.engine.minimise import Engine
from jaxreg.engine.plan import Plan, Shape
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import Host

# Sparse columns join the exact block if they have this share of the rows, or so many of them if
# they have the second, as the levels of a small factor do.
MOSTLY_FULL, COMMON_COLUMNS, COMMON = 0.5, 32, 0.01
# At most so many columns join it for being free or full.
MOST_WANTED = 256


class Frames(NamedTuple):
    exact: Data  # where fits are proved
    rough: Data  # the same, or in its principal axes
    strengths: Host | None  # each axis's variance over its penalty, if those are known


def shape_of(problem: Problem, lanes: float) -> Shape:
    width = min(problem.design.shape) if problem.by_kernel else problem.occupied.shape[1]
    rows = len(problem.merged.rows) if problem.merged else problem.hosts.rows
    return Shape(rows, width, problem.columns, lanes, problem.matrix_free, problem.workspace.route)


def engine_for(
    problem: Problem,
    shape: Shape,
    frames: Frames,
    rows: Rows,
    factor: Host,
    folds: int,
    share: float = 1,
    fixed: bool = True,
) -> Engine:
    """For problems that may use this share of the budget. Unless `fixed`, `factor` will change."""
    (exact, rough, strengths), budget = frames, problem.budget
    shape = shape._replace(rows=exact.shape[0], width=exact.shape[1])
    loss = shape.loss(problem.likelihood, exact, len(factor))
    repeats = problem.hosts.rows / shape.rows
    with np.errstate(all="ignore"):
        problems = FoldBatch(loss, problem.columns, exact, rows, factor, folds, repeats)
    if not problem.response.many and not np.isfinite(problems.null.value).any():
        raise ValueError(
            "family: the loss is NaN or infinite for this y, at η = 0 and at every other start "
            "that was tried. Check that y is in the loss's domain."
        )

    room = budget.for_matrices(share)
    entry = 8 * 4 * len(factor) / folds * shape.size  # the bytes that a leading column takes
    lead = _lead(problem, shape, frames, factor, room, entry, fixed)
    sample, proof_sample = shape.samples(room / 2) if exact.layout.on_host else (shape.rows,) * 2
    methods = shape.lbfgs_passes, shape.exact_size
    own = Plan(exact.scanned, rough, lead, sample, proof_sample, *methods, room, strengths)
    return Engine(problems, own, problem.max_iter, lambda: problem.tick())


def _lead(
    problem: Problem,
    shape: Shape,
    frames: Frames,
    factor: Host,
    room: float,
    entry: float,
    fixed: bool,
) -> Host:
    """The columns of the preconditioner's exact block: the free ones, and then the least held."""
    frame, budget = frames.rough.frame, problem.budget
    in_axes, sparse = isinstance(frame, Principal | Axes), isinstance(frame.layout, Compressed)
    count, weakness = shape.leading(sparse), factor.min(axis=0)
    if isinstance(frame, Principal):
        weakness = frame.penalty / frame.variance.clip(1e-30)
    wanted = weakness == 0
    if isinstance(frame.layout, Compressed) and not in_axes:
        fullness = problem.occupied.widen(frame.layout.fullness)
        few = np.count_nonzero(fullness >= COMMON) <= COMMON_COLUMNS
        wanted |= fullness >= (COMMON if few else MOSTLY_FULL)
    elif not (
        in_axes
        or budget.matrix_free
        or problem.workspace.route.leading
        or (fixed and budget.copies)
    ):
        count = shape.width  # Without axes, the whole Hessian repays its cost over many passes.
    most = min(room / (entry + 12 * frames.exact.most * sparse), MOST_WANTED)
    order = np.lexsort([weakness, ~wanted])
    return np.sort(order[: max(int(min(wanted.sum(), most)), count)])
