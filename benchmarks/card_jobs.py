"""The default searches that a card is timed on, in float32, with the most important first."""

import importlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import numpy as np

from benchmarks import real
from benchmarks.datasets import MissingData
from benchmarks.problem import Problem

CHUNK = 20_000


class CardJob(NamedTuple):
    """The targets are estimates for an H100: seconds when warm, and on the first call."""

    build: Callable[..., Problem]
    warm: float
    first: float | None = None
    shape: tuple[int, int] | None = None  # if it is generated, and `build` then takes the rows


def embeddings(classes: int, width: int, rows: int) -> Problem:
    """Noisy copies of each class's centre, along axes whose variances fall as 1/rank."""
    rng, X = np.random.default_rng(0), np.empty((rows, width), np.float32)
    mix = (
        np.linalg.qr(rng.standard_normal((width, width)))[0]
        * np.arange(1, width + 1)[:, None] ** -0.5
    )
    centres = (
        rng.standard_normal((classes, width), np.float32) * (np.log(classes) * 3 / width) ** 0.5
    )
    y, folds = np.arange(rows) % classes, np.arange(rows) // classes % 5

    def fill(start: int) -> None:
        own = y[start : start + CHUNK]
        noise = np.random.default_rng([1, start]).standard_normal((len(own), width), np.float32)
        X[start : start + CHUNK] = (noise + centres[own]) @ mix.astype(np.float32)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fill, range(0, rows, CHUNK)))
    return Problem("softmax" if classes > 2 else "logistic", X, y, np.zeros(0), folds)


def real_set(name: str) -> Problem:
    """`real.py` imports pandas for its tables, which these sets do without."""
    for module in ("datasets", "feature_extraction.text", "preprocessing"):
        importlib.import_module(f"sklearn.{module}")
    if absent := not find_spec("pandas"):
        sys.modules["pandas"] = ModuleType("pandas")
    try:
        load = real.loader()
    finally:
        if absent:
            del sys.modules["pandas"]
    if load is None:
        raise MissingData(real.NO_DATA)
    job = load(name)
    return Problem(job.family, job.X.astype(np.float32), job.y, np.zeros(0), job.folds)


JOBS = {
    "logistic-million": CardJob(partial(embeddings, 2, 1000), 1.5, 8, (1_000_000, 1000)),
    "fashion": CardJob(partial(real_set, "fashion"), 0.3, 6),
    "reuters-probe": CardJob(partial(real_set, "reuters-probe"), 0.3, 6),
    "softmax-1000-classes": CardJob(partial(embeddings, 1000, 768), 60, None, (1_280_000, 768)),
}
REHEARSAL = {
    "logistic-small": CardJob(partial(embeddings, 2, 80), 1.5, 8, (4000, 80)),
    "softmax-small": CardJob(partial(embeddings, 5, 30), 60, None, (4000, 30)),
}
