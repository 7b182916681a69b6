"""The default grid of λ, from the scale of the data."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import EPS, Host

PER_DECADE = 5


def lattice(points: Any) -> Host:
    return 10.0 ** (points / PER_DECADE)


class Span(NamedTuple):
    """Points of the lattice. A stack has an array of each."""

    least: Any  # float64 resolves nothing that a lower λ would free
    bottom: Any  # hardly restrains the weakest column, unless that is far weaker than most
    top: Any  # flattens all the columns together


def default_grid(problem: Problem) -> Host:
    _, bottom, top = default_span(problem)
    return lattice(np.arange(bottom, top + 1))


def default_span(problem: Problem) -> Span:
    if problem.span:
        return problem.span
    design, weight = problem.design, problem.weight
    factor = problem.factor(weight)[design.first :] * design.scale**2
    kept = (factor > 0) & ~design.blank
    strength = design.spread[kept] ** 2 / factor[kept] if kept.any() else np.ones(1)
    return spans(problem, [strength])[0]


def spans(problem: Problem, strengths: list[Host]) -> list[Span]:
    """For each of some X, from its penalised columns' squared spreads over their factors."""
    # A weight of 2 must give the grid of the row written twice. Fractions count as whole rows.
    rows = max(problem.counted, problem.total)
    curvature = typical_curvature(problem)
    return [_span(x * curvature * problem.total / rows, rows, problem.is_kernel) for x in strengths]


def _span(strength: Host, rows: float, is_kernel: bool) -> Span:
    """`strength` is the λ at which each column's penalty matches one row's curvature along it."""
    middle = np.sort(strength)[[(len(strength) - 1) // 2, len(strength) // 2]].mean()
    low = min(1e-2 * middle, strength.min()) * max(len(strength) / rows, 1)
    if is_kernel:  # Below this, its rounding would exceed the default tol.
        low = max(low, 1e-7 * rows * strength.sum())
    steps = PER_DECADE * np.log10([max(low, 1e-12 * middle), 10 * rows * strength.sum()])
    least = PER_DECADE * (np.log10(max(strength.min(), 1e-250)) + 2 * np.log10(EPS))
    return Span(int(least), int(np.floor(steps[0] + 1e-9)), int(np.ceil(steps[1] - 1e-9)))


def typical_curvature(problem: Problem) -> float:
    """A typical second derivative of the loss."""
    if problem.likelihood.max_curvature:
        return problem.likelihood.max_curvature
    # Unlike a matrix product, einsum converts y without copying all of it.
    means = np.einsum("i,it->t", problem.weight / problem.total, problem.response.values)
    each = problem.likelihood.curvature_at(problem.hosts.sum(means))
    return float(np.median(each * problem.unit if problem.likelihood.units else each)) or 1.0
