"""Real data, and data chosen to break a preconditioner shared between folds."""

import os
from pathlib import Path

import numpy as np
import scipy.sparse
import sklearn.datasets
from sklearn.preprocessing import normalize

from benchmarks.problem import Problem
from benchmarks.synthetic import Shape, generate, interleaved_folds

DATA_VARIABLE = "JAXREG_DATA"
_MEDIUM = Shape("logistic", 10_000, 100, 1, 50, (1e-2, 1e5))


class MissingData(Exception):
    """A workload's data is not on this machine."""


def bundled(name: str, family: str) -> Problem:
    """One of the data sets that ship with scikit-learn, z-scored."""
    X, y = getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)
    X = X[:, X.std(axis=0) > 0]
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = y if family == "softmax" else y.astype(np.float64)
    return Problem(family, X, y, np.geomspace(1e-2, 1e4, 30), interleaved_folds(len(y)))


def spambase() -> Problem:
    """Spambase as published: heavy-tailed columns whose scales span four decades."""
    folder = os.environ.get(DATA_VARIABLE)
    if not folder or not (path := Path(folder, "spambase.csv")).is_file():
        raise MissingData(f"set {DATA_VARIABLE} to a folder that holds spambase.csv")
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    X, y = table[:, :-1].copy(), table[:, -1].copy()
    return Problem("logistic", X, y, np.geomspace(1e-3, 1e4, 50), interleaved_folds(len(y)))


def heavy_tails() -> Problem:
    """Log-normal columns, on scales from 0.01 to 1,000."""
    problem = generate(_MEDIUM)
    return problem._replace(X=np.exp(problem.X) * np.geomspace(1e-2, 1e3, _MEDIUM.features))


def rare_class() -> Problem:
    """Fifty positives in ten thousand rows."""
    problem = generate(_MEDIUM._replace(family="linear"))
    y = problem.y > np.quantile(problem.y, 0.995)
    return problem._replace(family="logistic", y=y.astype(np.float64))


def unlike_folds() -> Problem:
    """Folds like five sites, each with its own size, column scales and column means."""
    problem = generate(_MEDIUM)
    rng = np.random.default_rng(1)
    shares = [0.5, 0.25, 0.15, 0.07, 0.03]
    folds = rng.choice(len(shares), size=_MEDIUM.rows, p=shares)
    scales = rng.lognormal(sigma=0.7, size=(len(shares), _MEDIUM.features))
    means = rng.standard_normal(scales.shape)
    return problem._replace(X=problem.X * scales[folds] + means[folds], folds=folds)


def text_like(rows: int = 100_000, features: int = 500_000, entries: int = 50) -> Problem:
    """tf-idf rows of unit length. Word frequencies follow Zipf's law, in a shuffled order."""
    rng = np.random.default_rng(0)
    frequency = rng.permutation(1 / (10 + np.arange(features)))
    frequency /= frequency.sum()
    words = rng.choice(features, rows * entries, p=frequency).astype(np.int32)
    idf = 1 - np.log(np.minimum(entries * frequency, 1))
    starts = np.arange(0, len(words) + 1, entries, dtype=np.int32)
    X = scipy.sparse.csr_array((idf[words], words, starts), (rows, features))
    X.sum_duplicates()
    X = normalize(X)
    signal = X @ (rng.standard_normal(features) / idf**2)
    y = 3 * (signal - signal.mean()) / signal.std() + rng.logistic(size=rows) > 0
    lams = np.geomspace(1e-2, 1e2, 20)
    return Problem("logistic", X, y.astype(np.float64), lams, interleaved_folds(rows))
