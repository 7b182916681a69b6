"""Solve every λ, fold and target of a problem, and report those that could not be verified."""

from collections.abc import Iterator

import numpy as np

from jaxreg.data.arrays import Host
from jaxreg.data.folds import Folds
from jaxreg.fitting.feedback import ConvergenceWarning, listed, progress_bar, warn
from jaxreg.fitting.iterative import solve_iterative
from jaxreg.fitting.linear import solve_linear
from jaxreg.fitting.paths import Piece
from jaxreg.fitting.problem import Problem


def solve_lanes(
    problem: Problem, folds: Folds, lams: Host, want_loss: bool = False, near: Host | None = None
) -> Iterator[Piece]:
    """`lams` is (λ, 1), distinct and rising, or (1, targets).

    With one row of `lams`, `near` (1, targets, classes, width) may give a start, or NaN for none.
    """
    if not (lams.all() and problem.setup.penalty_factor.any()):
        problem.require_squares("A fit without a penalty, as at λ = 0,")
    with progress_bar(folds.size * len(lams) * problem.targets, problem.progress) as bar:
        problem.tick = lambda: bar.update(0)
        if problem.closed_form:
            pieces = solve_linear(problem, folds, lams, want_loss)
        else:
            pieces = solve_iterative(problem, folds, lams, near)
        for piece in pieces:
            yield piece
            bar.update(piece.converged.size)


def warn_deficient() -> None:
    warn(
        "X is rank-deficient in its unpenalised columns (all of them, at λ = 0), so many "
        "coefficients fit equally well. Those of minimum norm are returned. A positive λ and "
        "penalty factor make the answer unique."
    )


def warn_unconverged(
    problem: Problem, lams: Host, converged: Host, exhausted: bool = False
) -> None:
    """`converged` is (..., λ, targets), and `lams` broadcasts against it."""
    if converged.all():
        return
    failed = ~converged.reshape(-1, *converged.shape[-2:]).all(axis=0)
    at = np.unique(np.broadcast_to(lams, failed.shape)[failed])
    where = f"λ = {at[0]:.3g}" + (f" to {at[-1]:.3g}" if len(at) > 1 else "")
    if problem.response.many:
        names = problem.response.names or range(problem.targets)
        where += f", for target {listed(names[t] for t in np.flatnonzero(failed.any(axis=0)))}"
    causes = []
    if problem.likelihood.name == "custom":
        causes.append(
            "Check that the family's loss is finite, convex and twice differentiable: one with a "
            "kink, such as abs or a hinge, must be smoothed."
        )
    if exhausted:
        causes.append(f"max_iter={problem.max_iter} ran out: raise it.")
    if problem.likelihood.name != "linear":
        if at[0] == 0 or not problem.setup.penalty_factor.all():
            causes.append(
                "The usual cause is separation: where unpenalised columns predict some rows "
                "perfectly, no minimum exists. Use a positive λ and penalty factor."
            )
        if failed.all(axis=0).any() and not exhausted:
            causes.append("A target that is all 0 or all 1 in its training rows has no minimum.")
    if not causes:
        causes.append("The data is too ill-conditioned for this tol: raise λ or tol.")
    warn(
        f"{(~converged).sum()} of {converged.size} fits did not converge to tol={problem.tol:g}, "
        f"at {where}; `converged` says which. {' '.join(causes)}",
        ConvergenceWarning,
    )
