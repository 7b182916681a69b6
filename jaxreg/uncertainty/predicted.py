"""The error of a prediction, from a root of θ's covariance."""

from typing import Any

import numpy as np
from scipy.special import expit, logsumexp, softmax

from jaxreg.inputs import checks
from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.model.families import resolve
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import at_a_time, batches


def mean_interval(
    fit: Fit, root: Host, priors: Host | None, X: Any, offset: Any, multiple: Any
) -> tuple[Host, Host]:
    """The means at η ± a `multiple` of its error. Softmax takes each class's log-odds.

    `root` is (1 + features, terms[, outputs]), and `priors` is what `level_priors` gives.
    """
    joint, encoding, new = resolve(fit.family).joint, fit._setup.encoding, None
    if encoding:
        X = encoding.matrix(values := encoding.values(X))
        new = None if priors is None else _of_new_levels(encoding, values, priors)
    else:
        X = fit._setup.features(X)
    eta = fit._predictor(X, offset)
    new = np.zeros((len(eta), 1)) if new is None else new
    variance, flat = np.empty_like(eta), root.reshape(len(root), -1)
    for rows in batches(len(eta), at_a_time(flat.shape[1] + len(flat))):
        moves = checks.finite_rows(X, rows, fit.feature_names) @ flat[1:] + flat[0]
        moves = moves.reshape(-1, *root.shape[1:])
        if joint:
            eta[rows], slopes = _log_odds(eta[rows])
            moves = np.nan_to_num(moves) @ slopes.mT
            variance[rows] = (moves**2).sum(axis=1) + new[rows] * (slopes**2).sum(axis=2)
        else:
            variance[rows] = (moves**2).sum(axis=1) + (new[rows] if eta.ndim > 1 else new[rows, 0])
    reach = multiple * np.sqrt(variance)
    ends = [(expit if joint else fit._mean)(eta + sign * reach) for sign in (-1, 1)]
    return np.minimum(*ends), np.maximum(*ends)  # A caller's mean may fall as η rises.


def level_priors(encoding: Encoding, precision: Host) -> Host:
    """(parts,): the prior variance of a typical feature of each, from each one's inverse."""
    with np.errstate(divide="ignore"):
        return np.array([1 / np.median(precision[span]) for span in encoding.spans])


def _of_new_levels(encoding: Encoding, values: list[Any], priors: Host) -> Host:
    """(rows, targets): the variance of what unseen levels add to η, which is their prior's."""
    known = [own if isinstance(own, tuple) else own.clip(0) for own in values]
    total = np.zeros(
        (len(values[0][0] if isinstance(values[0], tuple) else values[0]), len(priors))
    )
    for part, prior in zip(encoding.parts, priors.T, strict=True):
        codes = [values[j] for j in part.columns if not isinstance(values[j], tuple)]
        if codes and (new := np.min(codes, axis=0) < 0).any():
            squares = (part.make(known).values ** 2.0).sum(axis=1) * new
            total[squares > 0] += squares[squares > 0, None] * prior
    return total


def _log_odds(eta: Host) -> tuple[Host, Host]:
    """Each class's against the others, and its derivatives in η, for the delta method."""
    same = np.eye(eta.shape[1], dtype=bool)
    others = np.where(same, -np.inf, eta[:, None])
    return eta - logsumexp(others, axis=2), same - softmax(others, axis=2)
