"""The default grid of λ, from the scale of the data."""

import numpy as np

from jaxreg.data.arrays import Host
from jaxreg.fitting.problem import Problem

PER_DECADE = 5


def lattice(low: float, high: float) -> Host:
    """The powers of 10^(1/PER_DECADE) that span these two values."""
    steps = PER_DECADE * np.log10([low, high])
    return 10.0 ** (np.arange(np.floor(steps[0] + 1e-9), np.ceil(steps[1] - 1e-9) + 1) / PER_DECADE)


def default_grid(problem: Problem) -> Host:
    """From a λ that hardly restrains the weakest column to one that flattens them all together."""
    design, weight = problem.design, problem.weight
    factor = problem.factor(weight)[design.first :] * design.scale**2
    kept = (factor > 0) & ~design.blank
    # The λ at which the penalty on a column matches the pull of one row.
    pull = design.spread[kept] ** 2 / factor[kept] if kept.any() else np.ones(1)
    # A weight of 2 must give the grid of the row written twice. Fractions count as whole rows.
    rows = max(np.count_nonzero(weight), weight.sum())
    pull = pull * typical_curvature(problem) * weight.sum() / rows
    low = min(1e-2 * np.median(pull), pull.min()) * max(len(pull) / rows, 1)
    return lattice(max(low, 1e-12 * np.median(pull)), 10 * rows * pull.sum())


def typical_curvature(problem: Problem) -> float:
    """A typical second derivative of the loss."""
    if problem.likelihood.name == "poisson":
        # Unlike a matrix product, einsum converts the counts without copying them all.
        means = np.einsum("i,it->t", problem.weight / problem.weight.sum(), problem.response.values)
        return float(np.median(means)) or 1.0
    return problem.likelihood.max_curvature or 1.0
