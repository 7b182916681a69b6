"""`fit` and `sweep`."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from jaxreg.assembly import SweepBuilder
from jaxreg.design.folds import all_rows
from jaxreg.engine.grid import default_grid
from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import solve_lanes, warn_deficient, warn_unconverged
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
    **options: Unpack[Options],
) -> Fit:
    """Minimise J at one λ, or at one λ per target.

    λ is Ridge's `alpha` and LogisticRegression's `1/C`, and may be 0. For the linear family,
    either of these may take its place, and the result's `lam` reports it.

    Args:
        df: The effective number of parameters, as `degrees_of_freedom` counts them.
        fraction: ‖θ‖ as a share of the least-squares ‖θ‖, both in the penalty's norm.

    <options>

    >>> import jaxreg
    >>> model = jaxreg.fit([[0], [1], [2], [3]], [1, 3, 2, 6], lam=2)
    >>> model.coef.round(6), model.predict([[4]]).round(6)
    (array([1.]), array([5.5]))
    """
    units = {name: x for name, x in (("df", df), ("fraction", fraction)) if x is not None}
    if len(units) + (lam is not ONE) > 1:
        raise ValueError("lam, df and fraction each set λ. Give one.")
    problem = prepared(X, y, options, lam=lam)
    if units:
        problem = problem.factorising("Finding λ from df or fraction")
        lam = lam_for(problem, *units.popitem())
    return fit_problem(problem, lam)


def fit_problem(problem: Problem, lam: Any) -> Fit:
    lam = as_lam(problem, lam)
    builder = on_all_rows(problem, lam.reshape(1, -1), scored=False)
    lam = lam if problem.response.many else lam.reshape(())
    return replace(builder.build(np.zeros(1), np.zeros(1, int))[0], lam=plain(lam))


@fitting_function
def sweep(X: Any, y: Any, lams: Any = None, **options: Unpack[Options]) -> Sweep:
    """Minimise J at every λ in `lams`, all at once. By default the grid comes from the data.

    <options>

    >>> import jaxreg
    >>> jaxreg.sweep([[0], [1], [2], [3]], [1, 3, 2, 6], lams=[0, 2, 9]).coef.round(6)
    array([[1.4],
           [1. ],
           [0.5]])
    """
    problem = prepared(X, y, options, lams=lams)
    lams = default_grid(problem) if lams is None else np.atleast_1d(as_lams("lams", lams))
    grid, order = np.unique(lams, return_inverse=True)
    return on_all_rows(problem, grid[:, None]).build(lams, order)


def on_all_rows(problem: Problem, lams: Host, scored: bool = True) -> SweepBuilder:
    builder = SweepBuilder(problem, len(lams), scored)
    for piece in solve_lanes(problem, all_rows(problem.rows), lams, scored):
        builder.add(piece)
    if builder.deficient:
        warn_deficient()
    warn_unconverged(problem, lams, builder.status)
    return builder
