"""The data as a fit sees it, and whether the fit is the minimum for that data."""

from typing import NamedTuple

import numpy as np

from jaxreg.engine.curvature import own_curvature
from jaxreg.engine.lanes import Loss
from jaxreg.engine.problem import Problem
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.programs import Tile
from jaxreg.uncertainty.covariance import blocks

# No fit that is called converged has a larger relative error than a third of this.
LOOSEST = 3e-3


class AtFit(NamedTuple):
    """The data as some targets of a fit see it."""

    eta: Host  # (classes, targets, rows)
    slope: Host  # like η: the derivative of each row's weighted loss
    curvature: Host  # (targets,): the weighted sum of the rows', over the classes
    stationary: Host  # (targets,): whether the fit is the minimum for this data
    penalty: Host  # (targets, the design's width): each column's part of λ·θᵀPθ


def evaluate(problem: Problem, fit: Fit, targets: Host, lam: float) -> AtFit:
    """One pass over the data, for targets that share their λ and weights."""
    design, m = problem.design, problem.rows
    theta = problem.theta_of(fit.coef, fit.intercept, targets).swapaxes(0, 1)
    coef, intercept = design.in_user_units(theta)
    weight = problem.weights(np.ones(m), targets)[0]
    ridge = lam * problem.factor(weight)

    eta, slope = np.zeros((2, *intercept.shape, m))
    gradient, noise, diagonal = ridge * theta, np.zeros_like(theta), np.zeros_like(theta)
    present, curvature = np.flatnonzero(weight), np.zeros(len(targets))
    loss = Loss(problem.likelihood, Tile.fitting(1, problem.columns, m))
    for rows in (present[part] for part in blocks(problem, len(present))):
        block, offset = design.take(rows), problem.offsets(targets, rows)
        eta[..., rows] = theta @ block.T + (0 if offset is None else offset)
        at = eta[..., rows].swapaxes(0, 1), problem.y(targets, rows)
        found = loss.slope_and_loss(*at)[0], own_curvature(loss.curvature(*at))
        first, second = (weight[rows] * part.swapaxes(0, 1) for part in found)
        slope[..., rows], squares = first, block**2
        gradient += first @ block
        noise += first**2 @ squares
        diagonal += second @ squares
        curvature += second.sum(axis=(0, 2))

    # The gradient that the solver's tolerance and the rounding of the result could leave.
    norm = np.linalg.norm(theta[..., design.first :], axis=(0, 2))
    if not problem.likelihood.quadratic:
        norm += 1 + np.abs(intercept + coef @ design.origin).max(axis=0)
    summed = np.abs(eta).max(axis=-1) + np.abs(coef) @ np.abs(design.origin)
    summed += np.abs(theta[..., design.first :]).sum(axis=-1)
    reach = LOOSEST * norm + 16 * np.finfo(fit.coef.dtype).eps * summed.max(axis=0)
    stiffness = np.sqrt(np.abs(diagonal * diagonal.max(axis=(0, 2), keepdims=True))) + ridge
    allowed = reach[:, None] * stiffness + 1e-2 * np.sqrt(noise)
    # At the minimum these two are equal. The solver's error may swell the first where λ is large,
    # and the second where it is small.
    by_slope = (gradient - ridge * theta) ** 2 / np.where(ridge > 0, ridge, np.inf)
    penalty = np.minimum(ridge * theta**2, by_slope).sum(axis=0)
    return AtFit(eta, slope, curvature, (np.abs(gradient) <= allowed).all(axis=(0, 2)), penalty)
