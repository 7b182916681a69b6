"""First calls of wide banded ridge beside himalaya: ``python -m benchmarks.encoding``.

Four feature spaces with falling spectra share some of their variance. Each target weighs them in
its own way, and from none to two thirds of its variance is signal. Five runs are the folds. The
loss is the mean squared error on new rows, of targets whose variance is 1.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import PredefinedSplit

import jaxreg
from benchmarks import first_calls

ROWS, NEW_ROWS, RUNS = 2000, 1000, 5
WIDTHS = (3000, 1500, 1000, 500)
TARGETS = {"1-target": 1, "2000-targets": 2000, "20000-targets": 20_000}
# himalaya's grid for each draw: two values a decade, around the best λ of this data.
ALPHAS = np.logspace(2, 6, 9)


class Job(NamedTuple):
    X: np.ndarray
    Y: np.ndarray
    new_X: np.ndarray
    new_Y: np.ndarray

    @property
    def runs(self) -> np.ndarray:
        return np.arange(len(self.X)) * RUNS // len(self.X)

    def error(self, predict: Callable[[np.ndarray], np.ndarray]) -> Callable[[], float]:
        return lambda: float(np.mean((predict(self.new_X) - self.new_Y) ** 2, dtype=float))


def load(name: str, label: str = "") -> Job:
    rng, m, targets = np.random.default_rng(0), ROWS + NEW_ROWS, TARGETS[name]
    normal = partial(rng.standard_normal, dtype=np.float32)
    importance = rng.dirichlet(np.full(len(WIDTHS), 0.5), targets).T
    share = rng.uniform(-0.1, 2 / 3, targets).clip(0)
    common, spaces, Y = normal((m, 20)), [], normal((m, targets))
    Y *= np.sqrt(1 - share)
    for width, weight in zip(WIDTHS, importance, strict=True):
        axes = normal((m, width))
        axes[:, :20] += common
        space = (axes / np.arange(1, width + 1, dtype=np.float32) ** 0.4) @ normal((width, width))
        spaces.append(space / space.std(axis=0))
        signal = spaces[-1] @ normal((width, targets))
        signal *= np.sqrt(weight * share) / signal.std(axis=0)
        Y += signal
    X = np.hstack(spaces)
    return Job(X[:ROWS], Y[:ROWS], X[ROWS:], Y[ROWS:])


def ours(job: Job) -> Callable[[], float]:
    spaces = np.repeat(np.arange(len(WIDTHS)), WIDTHS)
    tuned = jaxreg.tune_penalties(job.X, job.Y, spaces, groups=job.runs, progress=False)
    if not tuned.converged.all():
        raise RuntimeError("The tuning did not converge.")
    return job.error(tuned.best.predict)


def single(job: Job) -> Callable[[], float]:
    best = jaxreg.cross_validate(job.X, job.Y, groups=job.runs, progress=False).best
    return job.error(best.predict)


def himalaya(draws: int, job: Job) -> Callable[[], float]:
    from himalaya.kernel_ridge import ColumnKernelizer, Kernelizer, MultipleKernelRidgeCV
    from sklearn.pipeline import make_pipeline

    ends = np.cumsum([0, *WIDTHS]).tolist()
    spaces = [(f"{a}", Kernelizer(), slice(a, b)) for a, b in zip(ends, ends[1:], strict=False)]
    settings = {"n_iter": draws, "alphas": ALPHAS, "progress_bar": False}
    model = MultipleKernelRidgeCV(
        "precomputed", solver_params=settings, cv=PredefinedSplit(job.runs), random_state=0
    )
    return job.error(make_pipeline(ColumnKernelizer(spaces), model).fit(job.X, job.Y).predict)


CONTESTANTS: dict[str, dict[str, first_calls.Contestant]] = {
    name: {"jaxreg": ours} for name in TARGETS
}
CONTESTANTS["2000-targets"] |= {"jaxreg, one λ": single} | {
    f"himalaya, {draws} draws": partial(himalaya, draws) for draws in (5, 10, 20)
}

if __name__ == "__main__":
    first_calls.main(__spec__.name, CONTESTANTS, load)
