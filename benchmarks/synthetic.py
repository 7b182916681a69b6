"""Seeded data with correlated columns, whose best λ lies inside the grid."""

from typing import NamedTuple

import numpy as np

from benchmarks.problem import Problem

FOLDS = 5
MAX_FACTORS = 500


class Shape(NamedTuple):
    family: str
    rows: int
    features: int
    outputs: int
    lams: int
    lam_range: tuple[float, float]


def generate(shape: Shape, seed: int = 0) -> Problem:
    """The problem of this shape. The order of the random draws is part of its definition."""
    rng = np.random.default_rng(seed)
    X = _features(rng, shape.rows, shape.features)
    signal = X @ rng.standard_normal((shape.features, shape.outputs))
    signal = (signal - signal.mean(axis=0)) / signal.std(axis=0)
    y = _response(rng, shape.family, signal)
    lams = np.geomspace(*shape.lam_range, shape.lams)
    return Problem(shape.family, X, y, lams, interleaved_folds(shape.rows))


def interleaved_folds(rows: int) -> np.ndarray:
    return np.arange(rows) % FOLDS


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
