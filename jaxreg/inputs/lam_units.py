"""λ for the linear family, from a number of parameters or a share of the least-squares norm."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.design.spectral import Axes, GramSpectrum
from jaxreg.engine.closed_form import Targets
from jaxreg.engine.hessian import AXES_ERROR
from jaxreg.engine.problem import Problem
from jaxreg.engine.spectra import Spectra
from jaxreg.inputs import checks, frames
from jaxreg.runtime.arrays import Host

# λ is sought within this factor of those that halve an axis, by so many halvings of its logarithm.
BEYOND, HALVINGS = 1e18, 64


def lam_for(problem: Problem, name: str, value: Any) -> Any:
    """`name` is "df" or "fraction". One λ per target, if y has several."""
    if not problem.likelihood.quadratic:
        raise ValueError(f"{name} is for the linear family. Give lam, or use cross_validate.")
    wanted = checks.finite(name, frames.by_labels(value, problem.response.names), "position")
    if wanted.shape not in ((), (problem.targets,)):
        raise ValueError(f"{name} must be a number or one per target, not of shape {wanted.shape}.")
    wanted, lams = np.broadcast_to(wanted.astype(float), problem.targets), np.zeros(problem.targets)
    for targets, own in problem.alike():
        lams[targets] = _of_alike(
            own.only(targets) if problem.is_mixed else own, name, wanted[targets]
        )
    return lams if problem.response.many else lams[0]


def _of_alike(problem: Problem, name: str, wanted: Host) -> Host:
    spectra = Spectra(problem)
    if name == "fraction":
        axes = spectra.trusted(problem.weight, np.zeros(1), AXES_ERROR)
        return _by_fraction(problem, axes, wanted)
    # A kernel's axes are the same at any λ. Only exact axes tell the rank of anything else.
    lams = np.array([1e300 if problem.is_kernel else 0])
    return _by_freedom(spectra.trusted(problem.weight, lams, AXES_ERROR), wanted)


def _by_freedom(axes: Axes, wanted: Host) -> Host:
    most = len(axes.fit)
    free = min(most, int((axes.factor == 0).sum()))
    if not isinstance(axes, GramSpectrum):  # Free columns may depend on each other.
        free = int((axes.penalty == 0).sum())
    for df in wanted[((wanted <= free) & (wanted < most)) | (wanted > most)][:1]:
        raise ValueError(
            f"df must be above {free} and at most {most}, but is {df:g}. It counts the intercept "
            "and other unpenalised columns, and cannot exceed X's rank."
        )
    found = _bisect(axes, lambda lams: (axes.fit / axes.curvature(lams)).sum(axis=1), wanted)
    return np.where(wanted == most, 0, found)


def _by_fraction(problem: Problem, axes: Axes, wanted: Host) -> Host:
    for share in wanted[(wanted <= 0) | (wanted > 1)][:1]:
        raise ValueError(f"fraction must be above 0 and at most 1, but is {share:g}.")
    coords = Targets(problem, slice(0, problem.targets)).moments(axes, problem.weight, False).cross

    def size(lams: Host) -> Host:
        return np.sqrt((coords / axes.curvature(lams)) ** 2 @ axes.penalty)

    whole = size(np.zeros(len(wanted)))
    return np.where((wanted == 1) | (whole == 0), 0, _bisect(axes, size, wanted * whole))


def _bisect(axes: Axes, falling: Callable[[Host], Host], wanted: Host) -> Host:
    """The λ at which a function of one λ per target has these values."""
    halving = (axes.fit / np.where(axes.penalty > 0, axes.penalty, np.nan))[
        (axes.penalty > 0) & (axes.fit > 0)
    ]
    ends = (halving.min() / BEYOND, halving.max() * BEYOND) if len(halving) else (1, 1)
    low, high = (np.full(len(wanted), np.log(end)) for end in ends)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        above = falling(np.exp(middle)) > wanted
        low, high = np.where(above, middle, low), np.where(above, high, middle)
    return np.exp(low)
