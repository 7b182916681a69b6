"""Data that several suites share: generated from a seed, or real."""

import importlib
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse

from benchmarks.case import Problem, Unavailable

FOLDS = 5
MAX_FACTORS = 500


def data_file(name: str) -> Path:
    """A path from the folder that JAXREG_DATA names, whose files are not part of this project."""
    folder = os.environ.get("JAXREG_DATA")
    if not folder or not (path := Path(folder, name).resolve()).is_file():
        raise Unavailable(f"needs $JAXREG_DATA/{name}")
    return path


def real_set(name: str, quick: bool) -> Problem:
    """A set of `real.py`, which lies beside the data folder."""
    file = data_file("../real.py")
    if not find_spec("pandas"):  # That file imports it, but the sets for a GPU do without.
        for module in ("datasets", "feature_extraction.text", "preprocessing"):
            importlib.import_module(f"sklearn.{module}")  # These must not see the stand-in.
        sys.modules["pandas"] = ModuleType("pandas")
    job = runpy.run_path(str(file))["load"](name)
    X = csr_array(job.X) if issparse(job.X) else job.X
    problem = Problem(job.family, X, job.y, job.folds, options=job.options)
    return _corner(problem) if quick else problem


def _corner(problem: Problem) -> Problem:
    """Up to 30 of the fullest columns, and 200 rows, with up to four classes in every fold."""
    family, X, y, folds, *_ = problem
    labels = y if family in ("logistic", "softmax") else np.zeros(len(y))
    kept = np.unique(labels)[:4]
    cells = [np.flatnonzero((labels == k) & (folds == f)) for k in kept for f in range(FOLDS)]
    rows = np.concatenate([cell[: 40 // len(kept)] for cell in cells])
    columns = np.argsort(-(X[rows] != 0).sum(axis=0), kind="stable")[:30]
    return problem._replace(X=X[rows][:, columns], y=y[rows], folds=folds[rows])


def interleaved_folds(rows: int) -> np.ndarray:
    return np.arange(rows) % FOLDS


class Shape(NamedTuple):
    family: str
    rows: int
    features: int
    outputs: int = 1
    lams: int = 1
    lam_range: tuple[float, float] = (1, 1)

    def tiny(self) -> "Shape":
        rows, features = (200, 8) if self.rows > self.features else (40, 60)
        return self._replace(rows=rows, features=features, outputs=min(self.outputs, 3), lams=5)


def generate(shape: Shape, quick: bool = False) -> Problem:
    """Correlated columns, and a best λ inside the grid. The order of the draws defines them."""
    shape, rng = shape.tiny() if quick else shape, np.random.default_rng(0)
    X = _features(rng, shape.rows, shape.features)
    signal = X @ rng.standard_normal((shape.features, shape.outputs))
    signal = (signal - signal.mean(axis=0)) / signal.std(axis=0)
    y = _response(rng, shape.family, signal)
    lams = np.geomspace(*shape.lam_range, shape.lams)
    return Problem(shape.family, X, y, interleaved_folds(shape.rows), lams)


def _features(rng: np.random.Generator, rows: int, features: int) -> np.ndarray:
    """Latent factors whose variances fall as 1/k, with noise and a mean for each column."""
    factors = min(features, MAX_FACTORS)
    loadings = rng.standard_normal((factors, features))
    loadings /= np.sqrt(1 + np.arange(factors))[:, None]
    X = rng.standard_normal((rows, factors)) @ loadings
    X /= X.std(axis=0)
    noise = rng.standard_normal((rows, features))
    noise *= 0.1
    noise += rng.standard_normal(features)
    X += noise
    return X


def _response(rng: np.random.Generator, family: str, signal: np.ndarray) -> np.ndarray:
    rows, outputs = signal.shape
    match family:
        case "linear":
            noise_level = rng.uniform(0.5, 3.0, outputs)
            y = signal + noise_level * rng.standard_normal((rows, outputs)) + 2.0
            return y[:, 0] if outputs == 1 else y
        case "logistic":
            latent = 3.0 * signal[:, 0] - 0.5 + rng.logistic(size=rows)
            return np.where(latent > 0, 1.0, 0.0)
        case "softmax":
            return np.argmax(3.0 * signal + rng.gumbel(size=(rows, outputs)), axis=1)
        case "poisson":
            return rng.poisson(np.exp(0.7 * signal[:, 0])).astype(np.float64)
    raise ValueError(f"no generator for family {family!r}")
