"""Solve every λ, fold and target of a problem, and say why any did not converge."""

from collections.abc import Iterator

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.engine.by_targets import ByTargets
from jaxreg.engine.closed_form import ClosedForm
from jaxreg.engine.iterative import Iterative
from jaxreg.engine.kernel_folds import ByBlocks
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Accuracy, Piece, Solver
from jaxreg.engine.stacked import OfStack, Stacked
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import ConvergenceWarning, listed, warn


def solver_for(problem: Problem, folds: Folds, lams: Host | None, scored: bool = True) -> Solver:
    """For these λ, or with None for a search. `scored` asks for the held-out losses too."""
    if isinstance(problem, Stacked):
        return OfStack(problem, folds, None if lams is None else len(lams))
    # A lane has weights of its own anyway, but a factorisation and the axes serve only one kind.
    if problem.target_factor is not None or (problem.is_mixed and problem.closed_form):
        return ByTargets(problem, folds, lambda own: solver_for(own, folds, lams, scored))
    if problem.closed_form and problem.is_kernel and folds.labels is not None and folds.size > 1:
        return ByBlocks(problem, folds)
    if problem.closed_form:
        return ClosedForm(problem, folds, scored)
    return Iterative(problem, folds, None if lams is None else len(lams))


def solve_lanes(
    problem: Problem, folds: Folds, lams: Host, scored: bool = False
) -> Iterator[Piece]:
    """Every lane to `tol`. `lams` is (λ, 1), distinct and rising, or (1, targets)."""
    with problem.tracking(folds.size * len(lams) * problem.targets):
        solver = solver_for(problem, folds, lams, scored)
        for piece in solver.solve(lams, range(folds.size), Accuracy.TOL):
            yield piece
            problem.tick(piece.status.size)


def warn_deficient(only_folds: bool = False) -> None:
    if only_folds:
        warn(
            "The training rows of some fold are rank-deficient in the columns that have no "
            "penalty, as when they lack a rare feature, though X as a whole is not. That fold's "
            "loss is that of the coefficients of minimum norm. A positive λ and penalty factor, or "
            "other folds, avoid this."
        )
        return
    warn(
        "X is rank-deficient in the columns that have no penalty, so many coefficients fit equally "
        "well. Those of minimum norm are returned. A positive λ and penalty factor make the "
        "answer unique."
    )


def causes(problem: Problem, status: Host) -> str:
    """What each of these codes means, and its remedy."""
    custom = problem.likelihood.rate is None
    rounding = "Rounding error may exceed tol on this data: raise tol, or λ if it is tiny."
    if problem.tol < problem.finest:
        rounding = f"Rounding to {problem.dtype} alone exceeds tol: raise it"
        rounding += ', or pass dtype="float64".' if problem.dtype == np.float32 else "."
    words = {
        Status.MAX_ITER: f"max_iter={problem.max_iter} ran out: raise it.",
        Status.NO_MINIMUM: "No minimum exists: the cost falls for ever along the intercept or "
        "unpenalised columns. "
        + (
            "Check that the loss is convex and bounded below."
            if custom
            else "If y is all 0 or all 1 in the training rows, no λ helps. Otherwise it is "
            "separation, as such columns predict some rows perfectly: use a positive λ and penalty "
            "factor."
        ),
        Status.ROUNDING: rounding,
        Status.NOT_FINITE: "The loss is NaN or infinite at every start: check y's domain.",
        Status.NOT_SMOOTH: "No step lowers the cost, though its gradient is not zero, so the loss "
        "is not convex and twice differentiable. One with a kink, such as abs, must be smoothed.",
        Status.UNPROVED: "Proving tol needs the unpenalised columns' Hessian, for which there is "
        "no room: raise memory=, or penalise them.",
    }
    codes, counts = np.unique(status[status != Status.CONVERGED], return_counts=True)
    found = zip(map(Status, codes.tolist()), counts, strict=True)
    return " ".join(
        f"{code.name}{f' ({n})' * (len(codes) > 1)}: {words[code]}" for code, n in found
    )


def warn_unconverged(problem: Problem, lams: Host, status: Host, more: str = "") -> None:
    """`status` is (..., λ, targets), and `lams` broadcasts against it."""
    missed = status != Status.CONVERGED
    if not missed.any():
        return
    failed = missed.reshape(-1, *status.shape[-2:]).any(axis=0)
    at = np.unique(np.broadcast_to(lams, failed.shape)[failed])
    where = f"λ = {at[0]:.3g}" + (f" to {at[-1]:.3g}" if len(at) > 1 else "")
    if problem.response.many:
        names = problem.response.names or range(problem.targets)
        where += f", for target {listed(names[t] for t in np.flatnonzero(failed.any(axis=0)))}"
    warn(
        f"{missed.sum()} of {status.size} fits did not converge to tol={problem.tol:g}, at "
        f"{where}; `status` says which. {causes(problem, status)}{more}",
        ConvergenceWarning,
    )
