"""`fit` and `sweep`."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from jaxreg.assembly import SweepBuilder
from jaxreg.batching import Call, Results, results_for
from jaxreg.design.folds import all_rows
from jaxreg.engine.grid import default_grid
from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import solve_lanes, warn_deficient, warn_unconverged
from jaxreg.engine.stacked import DataSet, Stacked, data_sets
from jaxreg.inputs.checks import as_lams
from jaxreg.inputs.lam_units import lam_for
from jaxreg.inputs.options import Options, fitting_function
from jaxreg.inputs.preparation import as_lam, prepared
from jaxreg.results import Fit, Sweep, plain
from jaxreg.runtime.arrays import Host


class _Default(float):
    """Tells a λ that was left out from one that was given."""


ONE = _Default(1)


@fitting_function
def fit(
    X: Any,
    y: Any,
    lam: Any = ONE,
    *,
    df: Any = None,
    fraction: Any = None,
    batch_axis: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Minimise J at one λ, or at one λ per target.

    λ is Ridge's `alpha` and LogisticRegression's `1/C`, and may be 0. For the linear family,
    either of these may take its place, and the result's `lam` reports it.

    Args:
        df: The effective number of parameters, as `degrees_of_freedom` counts them.
        fraction: ‖θ‖ as a share of the least-squares ‖θ‖, both in the penalty's norm.
        batch_axis: The axis of a three-axis X that runs over data sets. The result is a `Batch`.

    <options>

    >>> import jaxreg
    >>> model = jaxreg.fit([[0], [1], [2], [3]], [1, 3, 2, 6], lam=2)
    >>> model.coef.round(6), model.predict([[4]]).round(6)
    (array([1.]), array([5.5]))
    """
    units = {name: x for name, x in (("df", df), ("fraction", fraction)) if x is not None}
    if len(units) + (lam is not ONE) > 1:
        raise ValueError("lam, df and fraction each set λ. Give one.")

    if batch_axis is not None and np.size(lam) > 1 and np.ndim(y) == 1:
        raise ValueError(
            "A batch's data sets share lam. For each one's best λ, take batch[i].best, or the "
            "batch's coef, from cross_validate."
        )

    def solve(problem: Problem) -> Results:
        if not units:
            return _fits(problem, lam)
        problem = problem.factorising("Finding λ from df or fraction")
        return _fits(problem, lam_for(problem, *next(iter(units.items()))))

    def plan(problem: Problem) -> Call:
        return Call(solve, False, stacks=not units and bool(as_lam(problem, lam).all()))

    return results_for(X, y, batch_axis, options, preparing(y, lam=lam), plan)


def preparing(y: Any, **known: Any) -> Callable[..., Problem]:
    return lambda X, options, **counts: prepared(X, y, options, **known, **counts)


def fit_problem(problem: Problem, lam: Any) -> Fit:
    return _fits(problem, lam)(*data_sets(problem))


def _fits(problem: Problem, lam: Any) -> Results:
    single = (sets := data_sets(problem))[0].problem
    lam = as_lam(single, lam)
    lams = np.tile(lam, (1, len(sets) if lam.size > 1 else 1))
    builder = on_all_rows(problem, lams, scored=False)
    lam = plain(lam if single.response.many else lam.reshape(()))

    def result(one: DataSet) -> Fit | None:
        if one.number is not None and builder.status[:, one.targets].any():
            return None
        return replace(builder.of(one).build(np.zeros(1), np.zeros(1, int))[0], lam=copy(lam))

    return result


@fitting_function
def sweep(
    X: Any, y: Any, lams: Any = None, *, batch_axis: int | None = None, **options: Unpack[Options]
) -> Any:
    """Minimise J at every λ in `lams`, all at once. By default the grid comes from the data.

    Args:
        batch_axis: The axis of a three-axis X that runs over data sets. The result is a `Batch`.

    <options>

    >>> import jaxreg
    >>> jaxreg.sweep([[0], [1], [2], [3]], [1, 3, 2, 6], lams=[0, 2, 9]).coef.round(6)
    array([[1.4],
           [1. ],
           [0.5]])
    """
    given = None if lams is None else np.atleast_1d(as_lams("lams", lams))

    def solve(problem: Problem) -> Results:
        grid = default_grid(problem) if given is None else np.unique(given)
        builder = on_all_rows(problem, grid[:, None])

        def result(one: DataSet) -> Sweep | None:
            own = grid if given is None else given
            order = np.searchsorted(grid, own)
            if given is None and isinstance(problem, Stacked):
                order = order[problem.spans.bottom[one.number] - problem.spans.bottom.min() :]
                own = one.lams(grid[order])
            if one.number is not None and builder.status[order, one.targets].any():
                return None
            return builder.of(one).build(own.copy(), order)

        return result

    call = Call(solve, given is None, stacks=given is None or bool(given.all()))
    return results_for(X, y, batch_axis, options, preparing(y, lams=lams), lambda _: call)


def on_all_rows(problem: Problem, lams: Host, scored: bool = True) -> SweepBuilder:
    builder = SweepBuilder(problem, len(lams), scored)
    for piece in solve_lanes(problem, all_rows(problem.rows), lams, scored):
        builder.add(piece)
    if builder.deficient:
        warn_deficient()
    warn_unconverged(problem, lams, builder.status)
    return builder
