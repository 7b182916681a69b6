"""The error of a prediction, from the covariance of θ."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from scipy.special import expit, logsumexp, softmax

from jaxreg.fitting import inputs
from jaxreg.fitting.results import Fit
from jaxreg.model.families import resolve
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import at_a_time, batches


def mean_interval(
    fit: Fit, covariance: Host, X: Any, offset: Any, multiple: Any
) -> tuple[Host, Host]:
    """The means at η ± a `multiple` of its error. Softmax takes each class's log-odds."""
    X, joint = fit._setup.features(X), resolve(fit.family).joint
    eta = fit._predictor(X, offset)
    variance = np.empty_like(eta)
    for rows in batches(len(eta), at_a_time(covariance[0].size)):
        block = inputs.finite_rows(X, rows, fit.feature_names)
        block = np.column_stack(
            [np.ones(block.shape[0]), block.toarray() if issparse(block) else block]
        )
        half = np.tensordot(block, covariance, 1)
        if joint:
            eta[rows], variance[rows] = _log_odds(eta[rows], np.einsum("rkjl,rj->rkl", half, block))
        else:
            variance[rows] = np.einsum("rj...,rj->r...", half, block)
    reach = multiple * np.sqrt(np.maximum(variance, 0))
    ends = [(expit if joint else fit._mean)(eta + sign * reach) for sign in (-1, 1)]
    return np.minimum(*ends), np.maximum(*ends)  # A caller's mean may fall as η rises.


def _log_odds(eta: Host, covariance: Host) -> tuple[Host, Host]:
    """Each class's against the others, and its variance by the delta method."""
    same = np.eye(eta.shape[1], dtype=bool)
    others = np.where(same, -np.inf, eta[:, None])
    slopes = same - softmax(others, axis=2)
    variance = np.vecdot(slopes @ np.nan_to_num(covariance), slopes)
    return eta - logsumexp(others, axis=2), variance
