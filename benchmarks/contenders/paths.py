"""Cross-validation for peers that fit one path at a time.

Their own cross-validators divide the loss by the number of training rows, so that one λ means a
different penalty in a fold and in the final fit. Here every fit gets the benchmark's λ.
"""

import multiprocessing
from collections.abc import Callable

import numpy as np

from benchmarks.case import Answer, Problem
from benchmarks.reference import cumulant

# `LogisticRegressionCV`'s default grid, which peers without one of their own are given too.
DEFAULT_LAMS = np.logspace(4, -4, 10)
# (family, X, y, descending λ) -> intercepts (lams[, classes]), coefficients (lams, n[, classes])
FitPath = Callable[[str, np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

# Forked workers inherit the job from here, which spares pickling X.
_job: tuple[FitPath, Problem]


def cross_validate(fit_path: FitPath, problem: Problem, *, processes: int = 1) -> Answer:
    """Fit all rows and every fold. Give ``processes`` for a solver that uses only one core."""
    global _job
    _job = fit_path, problem
    tasks = [None, *problem.splits()]
    if processes == 1:
        coef, *losses = map(_fit, tasks)
    else:
        with multiprocessing.get_context("fork").Pool(min(processes, len(tasks))) as pool:
            coef, *losses = pool.map(_fit, tasks, chunksize=1)
    return Answer(problem.lams[np.argmin(np.sum(losses, axis=0))], lambda: coef)


def _fit(split: tuple[np.ndarray, np.ndarray] | None) -> np.ndarray:
    """A fold's held-out loss at each λ; or, with no split, the coefficients at the probes."""
    fit_path, problem = _job
    family, X, y, _, lams, _ = problem
    if split is None:
        return fit_path(family, X, y, lams[::-1])[1][::-1][problem.probes]
    train, test = split
    intercept, coef = fit_path(family, X[train], y[train], lams[::-1])
    eta = np.tensordot(X[test], coef, axes=(1, 1)) + intercept
    return _loss(family, eta, y[test]).sum(axis=0)[::-1]


def _loss(family: str, eta: np.ndarray, y: np.ndarray) -> np.ndarray:
    """``(rows, lams)``, up to terms that λ does not change."""
    if family == "softmax":
        return cumulant(family, eta.swapaxes(1, 2)) - eta[np.arange(len(y)), :, y]
    return cumulant(family, eta) - y[:, None] * eta
