"""Where the iterative solvers start: near the best model that has only an intercept."""

from functools import partial

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp

from jaxreg.data.arrays import Host
from jaxreg.families import Likelihood
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.response import class_totals

# The intercept reported for a target with no minimum. Its mean is 0 or 1 to rounding.
FAR = 36.0


def intercept_only(
    problem: Problem, y: Host, weight: Host, offset: Host | None
) -> tuple[Host, Host]:
    """Intercepts (problems, classes), and whether each problem can have a minimum.

    One that has only zeros, or only ones, has none: its intercept would run off for ever.
    """
    likelihood, total = problem.likelihood, weight.sum(axis=1)
    if likelihood.name == "custom":
        return _best_guess(problem, y, weight, offset)
    with np.errstate(divide="ignore", invalid="ignore"):
        if likelihood.joint:
            eta = np.log([class_totals(y[0], row, problem.columns) for row in weight])
        else:
            events = np.vecdot(weight, y.astype(np.float64))
            others = np.vecdot(weight, 1.0 - y) if likelihood.classifies else total
            eta = (events / others if likelihood.name == "linear" else np.log(events / others))[
                :, None
            ]
        solvable = np.isfinite(eta).all(axis=1) | (not problem.setup.fit_intercept)
        if offset is not None and likelihood.name == "poisson":
            eta -= logsumexp(offset[0] + np.log(weight / total[:, None]), axis=1)[:, None]
        elif offset is not None:
            eta -= ((weight * offset).sum(axis=-1) / total).T
    eta = np.nan_to_num(eta, posinf=FAR, neginf=-FAR)
    return eta - eta.mean(axis=1, keepdims=True) * likelihood.joint, np.asarray(solvable)


@partial(jax.jit, static_argnums=0)
def _total_loss(likelihood: Likelihood, eta: Array, y: Array, weight: Array) -> Array:
    eta = jax.numpy.broadcast_to(eta, weight.shape)
    try:
        shape = jax.numpy.shape(likelihood.loss(eta[None], y))
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "family: the loss must be written in JAX. Use jax.numpy in place of numpy, and "
            "jax.numpy.where in place of if."
        ) from error
    if shape != eta.shape:
        raise ValueError("family: loss(eta, y) must give one value per element. Do not sum it.")
    return likelihood.weighted_loss(eta[None], y, weight).sum(axis=-1)


def _best_guess(problem: Problem, y: Host, weight: Host, offset: Host | None) -> tuple[Host, Host]:
    """A custom family's link is unknown, so try the common ones."""
    total, shift = weight.sum(axis=1), 0.0 if offset is None else offset[0]
    mean, mean_shift = ((weight * values).sum(axis=1) / total for values in (y, shift))
    with np.errstate(all="ignore"):
        guesses = np.stack([0 * mean, mean, np.log(mean), 1 / mean, -1 / mean]) - mean_shift
    guesses = guesses if problem.setup.fit_intercept else np.zeros((1, len(mean)))
    y = y.astype(np.float64)
    losses = np.stack(
        [_total_loss(problem.likelihood, g[:, None] + shift, y, weight) for g in guesses]
    )
    usable = np.isfinite(losses) & np.isfinite(guesses)
    if not problem.response.many and not usable.any(axis=0).all():
        raise ValueError(
            "family: the loss is NaN or infinite for this y, at η = 0 and at every other start "
            "that was tried. Check that y is in the loss's domain."
        )
    best = np.where(usable, losses, np.inf).argmin(axis=0)
    return guesses[best, np.arange(len(best)), None], usable.any(axis=0)
