"""What the pure functions return, as a model that can be drawn."""

from typing import Any

import numpy as np

from jaxreg.functional.descent import Descent
from jaxreg.inputs import checks
from jaxreg.inputs.setup import Setup
from jaxreg.model.families import AnyFamily, resolve
from jaxreg.results import Fit, Sweep


def from_theta(found: Any, y: Any, family: AnyFamily | None) -> Fit | Sweep:
    """From θ, whose λ is NaN, or from a `Descent`."""
    theta, lam = (found.theta, found.lam) if isinstance(found, Descent) else (found, np.nan)
    y, lams = checks.finite("y", y), np.ravel(lam).astype(float)
    theta = checks.as_numbers("model", theta).astype(float)
    theta = theta.reshape(len(lams), *theta.shape[np.ndim(lam) :])
    if family is None and theta.ndim == 3 and y.ndim == 1:
        family = "softmax" if _are_classes(y, theta.shape[2]) else None
    family = family or ("logistic" if np.array_equal(np.unique(y), [0, 1]) else "linear")
    likelihood = resolve(family)
    suits = theta.ndim == 3 if likelihood.joint else theta.shape[2:] == y.shape[1:]
    if theta.ndim < 2 or theta.shape[1] < 2 or not suits:
        raise ValueError(
            f"θ has shape {theta.shape[1:]}, which does not suit the {likelihood.name} family and "
            "this y. It is [θ₀, θ₁, …, θₙ], with a second axis for classes or targets. For several "
            "λ, draw each θ on the same ax."
        )
    count, many = theta.shape[2] if likelihood.joint else 2, y.ndim == 2 and not likelihood.joint
    classes, factor = (
        np.arange(count) if likelihood.classifies else None,
        np.ones(theta.shape[1] - 1),
    )
    setup = Setup(family, classes, None, None, many, False, True, False, factor, None)
    none = np.zeros((len(lams), *y.shape[1 : 1 + many]), int)
    sweep = Sweep(lams, theta[:, 1:], theta[:, 0], none == 0, none, none, setup)
    return sweep if np.ndim(lam) else sweep[0]


def _are_classes(y: Any, count: int) -> bool:
    return bool(np.isin(y, range(count)).all())
