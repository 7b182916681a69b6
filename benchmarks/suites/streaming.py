"""A memory-mapped file under a budget, beside an eighth of its rows held in memory."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.case import Answer, Case, Contender, Problem, Suite, Target
from benchmarks.contenders import ours
from benchmarks.data import interleaved_folds
from benchmarks.newton_step import newton_step

LAMS = {"linear": np.geomspace(1e-1, 1e6, 100), "logistic": np.geomspace(1e1, 1e4, 4)}
CHUNK, SHARE = 20_000, 8


def on_disk(family: str, quick: bool) -> Problem:
    """Its X is the path of a file, in a temporary folder that lasts as long as the case."""
    rows, features, budget = (4000, 20, 1e8) if quick else (2_000_000, 500, 1e9)
    rng, path = np.random.default_rng(0), Path(tempfile.mkdtemp(), "X.npy")
    theta, signal = rng.standard_normal(features) / features**0.5, np.empty(rows)
    X = np.lib.format.open_memmap(path, "w+", np.float64, (rows, features))
    for start in range(0, rows, CHUNK):
        block = rng.standard_normal((min(CHUNK, rows - start), features), np.float32)
        block += 0.3 * block[:, :1] + 1
        X[start : start + CHUNK], signal[start : start + CHUNK] = block, (block - 1) @ theta
    X.flush()
    linear, labels = signal + rng.standard_normal(rows), rng.random(rows) < expit(signal)
    y = linear if family == "linear" else labels
    return Problem(family, path, y, interleaved_folds(rows), LAMS[family], {"memory": budget})


def mapped(problem: Problem) -> Problem:
    return problem._replace(X=np.load(problem.X, mmap_mode="r"))


def in_memory(problem: Problem) -> Problem:
    family, X, y, folds, lams, _ = mapped(problem)
    rows = slice(len(y) // SHARE)
    return Problem(family, np.array(X[rows]), y[rows], folds[rows], lams)


def check(problem: Problem, answer: Answer) -> dict[str, float]:
    return {"error": newton_step(mapped(problem).X, problem.y, answer.model.best)}


_CONTENDERS = {
    "jaxreg": Contender(ours.cross_validate, prepare=mapped),
    "jaxreg-in-memory": ours.SEARCH._replace(prepare=in_memory, checked=False),
}
_PER_ROW = Target("1.5× the time per row", "seconds", 1.5 * SHARE, of="jaxreg-in-memory")
STREAMING = Suite(
    "streaming",
    "a file of 8 GB with a budget of 1 GB",
    3,
    [Case(x, partial(on_disk, x), _CONTENDERS, check, (_PER_ROW,), warm_calls=1) for x in LAMS],
    ("ours", "error", "others", "private", "added private"),
    clock="seconds",
)
