"""A λ for each group of features and each column of y, beside himalaya's random search."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from sklearn.model_selection import PredefinedSplit

import jaxreg
from benchmarks.case import (
    BASE,
    ONE_THREAD,
    Answer,
    Case,
    Contender,
    Problem,
    Suite,
    Target,
    faster,
)
from benchmarks.contenders import ours
from benchmarks.contenders.optional import HIMALAYA_MODULES
from benchmarks.data import FOLDS, Shape, generate, interleaved_folds

# himalaya's grids for each draw: two values a decade, around the best λ of the data.
TALL_ALPHAS, WIDE_ALPHAS = np.logspace(-1, 3, 9), np.logspace(2, 6, 9)
POOLING = "jaxreg.tuning.pooling"  # No public option turns the pooling off.


class Task(NamedTuple):
    X: np.ndarray
    Y: np.ndarray  # (rows, targets)
    groups: np.ndarray  # Each feature's, ascending.
    folds: np.ndarray
    new_X: np.ndarray
    new_Y: np.ndarray


def one_lam(task: Task) -> Problem:
    return Problem("linear", task.X, task.Y, task.folds)


def by_group(task: Task) -> Problem:
    return one_lam(task)._replace(options={"feature_groups": task.groups})


TUNE = ours.TUNE._replace(prepare=by_group)


def _new_loss(task: Task, model: Any) -> float:
    return np.mean((model.predict(task.new_X) - task.new_Y) ** 2, dtype=float)


def check_new_rows(task: Task, answer: Answer) -> dict[str, float]:
    return {"new_loss": _new_loss(task, getattr(answer.model, "best", answer.model))}


def feature_spaces(targets: int, quick: bool) -> Task:
    """Four spaces with falling spectra, which share some of their variance. Runs are the folds.

    Each target has a variance of 1, up to two thirds of it signal, and its own weights of them.
    """
    rows, new_rows, widths = 2000, 1000, (3000, 1500, 1000, 500)
    if quick:
        rows, new_rows, widths, targets = 60, 30, (40, 30, 20, 20), min(targets, 3)
    rng, m = np.random.default_rng(0), rows + new_rows
    normal = partial(rng.standard_normal, dtype=np.float32)
    importance = rng.dirichlet(np.full(len(widths), 0.5), targets).T
    share = rng.uniform(-0.1, 2 / 3, targets).clip(0)
    common, spaces, Y = normal((m, 20)), [], normal((m, targets))
    Y *= np.sqrt(1 - share)
    for width, weight in zip(widths, importance, strict=True):
        axes = normal((m, width))
        axes[:, :20] += common
        space = (axes / np.arange(1, width + 1, dtype=np.float32) ** 0.4) @ normal((width, width))
        spaces.append(space / space.std(axis=0))
        signal = spaces[-1] @ normal((width, targets))
        signal *= np.sqrt(weight * share) / signal.std(axis=0)
        Y += signal
    X, groups = np.hstack(spaces), np.repeat(np.arange(len(widths)), widths)
    return Task(X[:rows], Y[:rows], groups, np.arange(rows) * FOLDS // rows, X[rows:], Y[rows:])


def himalaya_kernels(task: Task, draws: int) -> Answer:
    from himalaya.kernel_ridge import ColumnKernelizer, Kernelizer, MultipleKernelRidgeCV
    from sklearn.pipeline import make_pipeline

    ends = np.cumsum([0, *np.bincount(task.groups)]).tolist()
    spaces = [(f"{a}", Kernelizer(), slice(a, b)) for a, b in pairwise(ends)]
    settings = {"n_iter": draws, "alphas": WIDE_ALPHAS, "progress_bar": False}
    model = MultipleKernelRidgeCV(
        "precomputed", solver_params=settings, cv=PredefinedSplit(task.folds), random_state=0
    )
    return Answer(model=make_pipeline(ColumnKernelizer(spaces), model).fit(task.X, task.Y))


def _encoding(targets: int, others: dict[str, Contender], *goals: Target, base: str = "") -> Case:
    data, contenders = partial(feature_spaces, targets), {"jaxreg": TUNE, **others}
    name = f"{targets}-target{'s' * (targets > 1)}"
    return Case(name, data, contenders, check_new_rows, goals, warm_calls=0, base=base)


def _as_good(own: dict, peer: dict) -> bool:
    return peer["new_loss"] <= 1.005 * own["new_loss"]


_DRAWS = {
    f"himalaya-{draws}-draws": Contender(partial(himalaya_kernels, draws=draws), HIMALAYA_MODULES)
    for draws in (5, 10, 20)
}
ENCODING = Suite(
    "encoding",
    "banded ridge on 2,000 × 6,000, first call",
    13,
    [
        _encoding(
            2000,
            {"jaxreg-one-lam": ours.SEARCH._replace(prepare=one_lam), **_DRAWS},
            faster(5, label="5× a peer within 0.5% of its error", admits=_as_good),
            Target("4 GB", "peak_bytes", 4e9),
        ),
        _encoding(20_000, {}, Target("10× the time", "seconds", 10, BASE), base="2000-targets"),
        _encoding(1, {}),
    ],
    ("ours", "peer", "speed-up", "others", "new loss", "memory", "growth"),
)


def _banded(
    rng: np.random.Generator, rows: int, new_rows: int, features: int, importance: np.ndarray
) -> Task:
    """Columns correlated across groups. `importance` is (groups, targets), and half is noise."""
    X = generate(Shape("linear", rows + new_rows, features)).X
    groups = np.arange(features) * len(importance) // features
    weights = np.sqrt(importance)[groups]
    signal = X @ (weights * rng.standard_normal(weights.shape))
    Y = signal / signal.std(axis=0) + rng.standard_normal(signal.shape)
    return Task(X[:rows], Y[:rows], groups, interleaved_folds(rows), X[rows:], Y[rows:])


def tall_task(targets: int, groups: int, quick: bool) -> Task:
    rows, features = 1000, 120
    if quick:
        rows, features, targets, groups = 120, 11, min(targets, 2), min(groups, 4)
    rng = np.random.default_rng([0, groups])
    return _banded(rng, rows, 2 * rows, features, rng.dirichlet([0.3] * groups, targets).T)


def himalaya_groups(task: Task) -> Answer:
    """100 draws in the feature space, which himalaya advises for tall data."""
    from himalaya.ridge import solve_group_ridge_random_search

    deltas, *_ = solve_group_ridge_random_search(
        [task.X[:, task.groups == group] for group in np.unique(task.groups)],
        task.Y,
        n_iter=100,
        alphas=TALL_ALPHAS,
        fit_intercept=True,
        cv=PredefinedSplit(task.folds),
        return_weights=True,
        random_state=0,
        progress_bar=False,
    )
    return Answer(np.exp(np.minimum(-deltas, 200)))  # A draw may give a group no weight at all.


def check_lams(task: Task, answer: Answer) -> dict[str, float]:
    """The mean squared error of λ (groups, targets), by NumPy, in the folds and on new rows."""

    def error(X: np.ndarray, Y: np.ndarray, test_X: np.ndarray, test_Y: np.ndarray) -> float:
        centred = X - X.mean(axis=0)
        gram, cross = centred.T @ centred, centred.T @ Y
        coef = [
            np.linalg.solve(gram + np.diag(lam[task.groups]), column)
            for lam, column in zip(answer.lam.T, cross.T, strict=True)
        ]
        predicted = (test_X - X.mean(axis=0)) @ np.transpose(coef) + Y.mean(axis=0)
        return np.mean((predicted - test_Y) ** 2)

    X, Y, held_out = task.X, task.Y, [task.folds == k for k in range(FOLDS)]
    loss = sum(rows.mean() * error(X[~rows], Y[~rows], X[rows], Y[rows]) for rows in held_out)
    return {"loss": loss, "new_loss": error(X, Y, task.new_X, task.new_Y)}


_TUNERS = {
    "jaxreg": TUNE,
    "himalaya": Contender(himalaya_groups, HIMALAYA_MODULES, environment=ONE_THREAD),  # Quicker.
}
TALL = Suite(
    "tuning",
    "banded ridge on 1,000 × 120, first call",
    4,
    [
        Case(
            f"{targets}-by-{groups}-groups",
            partial(tall_task, targets, groups),
            _TUNERS,
            check_lams,
            (faster(5), Target("loss", "loss", 1, of="")) if groups == 10 else (),
            warm_calls=1,
        )
        for targets in (1, 100)
        for groups in (3, 10, 100)
    ],
    ("ours", "peer", "speed-up", "loss", "new loss"),
)


def three_signals(rows: int, features: int, groups: int, quick: bool) -> dict[str, Task]:
    """The groups' shares of the signal are alike, drawn at random, or all in a tenth of them."""
    targets, new_rows = 50, 5000
    if quick:
        rows, features, groups, targets, new_rows = rows // 10, features // 10, 3, 2, 50
    rng = np.random.default_rng(groups)
    few = np.tile(np.arange(groups)[:, None] < groups / 10, targets) * 1.0
    shares = {
        "alike": np.ones_like(few),
        "at_random": rng.dirichlet([0.3] * groups, targets).T,
        "a_tenth": rng.permuted(few, axis=0),
    }
    return {
        name: _banded(np.random.default_rng(0), rows, new_rows, features, importance)
        for name, importance in shares.items()
    }


def changes(tasks: dict[str, Task]) -> Answer:
    """The change in mean squared error on new rows, from that of the best single λ."""
    figures = {}
    for name, task in tasks.items():
        tuned = jaxreg.tune_penalties(task.X, task.Y, task.groups, progress=False)
        single = jaxreg.fit(task.X, task.Y, tuned.single_lam)
        figures[name] = _new_loss(task, tuned.best) / _new_loss(task, single) - 1
    return Answer(figures=figures)


def unpooled_changes(tasks: dict[str, Task]) -> Answer:
    with mock.patch.multiple(POOLING, UNCOUNTED=int(tasks["alike"].groups.max()) + 1):
        return changes(tasks)


def _overfitting(rows: int, features: int, groups: int) -> Case:
    pooled = groups > 3
    contenders = {"jaxreg": Contender(changes)}
    contenders |= {"unpooled": Contender(unpooled_changes)} if pooled else {}
    data = partial(three_signals, rows, features, groups)
    return Case(f"{rows}x{features}-{groups}-groups", data, contenders, warm_calls=0)


OVERFITTING = Suite(
    "overfitting",
    "what tuning does to the error on new rows",
    10,
    [
        _overfitting(*shape, groups)
        for shape in [(1000, 120), (600, 300), (300, 600)]
        for groups in (3, 10, 30, 100)
    ],
    ("alike", "at random", "a tenth"),
    clock="seconds",
)
