"""Time `tune_penalties` beside himalaya's random search: ``python -m benchmarks.tuning``.

Both tune one λ per group and target on the same five folds, and then fit all rows, in float64.
Each answer is judged here, by NumPy: on those folds, and on rows that neither has seen.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxreg
from benchmarks.synthetic import FOLDS, Shape, generate, interleaved_folds

# himalaya's grid for each draw: two values a decade, around the best λ of this data.
ALPHAS = np.logspace(-1, 3, 9)


class Size(NamedTuple):
    rows: int
    features: int
    targets: tuple[int, ...]
    groups: tuple[int, ...]
    draws: int


FULL = Size(rows=1000, features=120, targets=(1, 100), groups=(3, 10, 100), draws=100)
TINY = Size(rows=120, features=11, targets=(1,), groups=(3,), draws=3)


class Task(NamedTuple):
    X: np.ndarray
    Y: np.ndarray  # (rows, targets)
    groups: np.ndarray
    new_X: np.ndarray
    new_Y: np.ndarray

    @property
    def folds(self) -> np.ndarray:
        return interleaved_folds(len(self.X))


def make_task(rows: int, features: int, targets: int, groups: int, seed: int = 0) -> Task:
    """Columns that are correlated across groups. Each target weighs the groups in its own way."""
    X = generate(Shape("linear", 3 * rows, features, 1, 1, (1, 1)), seed).X
    rng = np.random.default_rng([seed, groups])
    membership = np.arange(features) * groups // features
    importance = rng.dirichlet(np.full(groups, 0.3), targets).T
    signal = X @ (np.sqrt(importance)[membership] * rng.standard_normal((features, targets)))
    Y = signal / signal.std(axis=0) + rng.standard_normal(signal.shape)
    return Task(X[:rows], Y[:rows], membership, X[rows:], Y[rows:])


def judge(task: Task, lams: np.ndarray) -> tuple[float, float]:
    """The mean squared error in the folds and on the new rows, at λ (groups, targets)."""

    def error(X: np.ndarray, Y: np.ndarray, test_X: np.ndarray, test_Y: np.ndarray) -> float:
        centred = X - X.mean(axis=0)
        gram, cross = centred.T @ centred, centred.T @ Y
        coef = [
            np.linalg.solve(gram + np.diag(lam[task.groups]), column)
            for lam, column in zip(lams.T, cross.T, strict=True)
        ]
        return np.mean(
            ((test_X - X.mean(axis=0)) @ np.transpose(coef) + Y.mean(axis=0) - test_Y) ** 2
        )

    X, Y = task.X, task.Y
    held_out = [task.folds == k for k in range(FOLDS)]
    folds = sum(rows.mean() * error(X[~rows], Y[~rows], X[rows], Y[rows]) for rows in held_out)
    return folds, error(X, Y, task.new_X, task.new_Y)


def by_gradient(task: Task) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*optimistic")
        return jaxreg.tune_penalties(task.X, task.Y, task.groups, cv=task.folds, progress=False)


def by_random_search(task: Task, draws: int) -> np.ndarray:
    """In the feature space, which himalaya advises for tall data, with nothing batched."""
    from himalaya.ridge import solve_group_ridge_random_search
    from sklearn.model_selection import PredefinedSplit

    bands = [task.X[:, task.groups == group] for group in np.unique(task.groups)]
    deltas, *_ = solve_group_ridge_random_search(
        bands,
        task.Y,
        n_iter=draws,
        alphas=ALPHAS,
        fit_intercept=True,
        cv=PredefinedSplit(task.folds),
        return_weights=True,
        random_state=0,
        progress_bar=False,
    )
    # A draw may give a group no weight at all.
    return np.exp(np.minimum(-deltas, 200))


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = call(*arguments)
    return time.perf_counter() - start, answer


def measure(task: Task, draws: int) -> dict[str, str]:
    jax.clear_caches()
    first, _ = timed(by_gradient, task)
    warm, tuned = timed(by_gradient, task)
    single = np.broadcast_to(tuned.single_lam, tuned.lams.shape)
    losses = {"single λ": judge(task, single), "jaxreg": judge(task, tuned.lams)}
    row = {
        "Targets": f"{task.Y.shape[1]}",
        "Groups": f"{len(tuned.lams)}",
        "Steps": f"{np.median(tuned.n_iter):.0f}",
        "First call": f"{first:.2f} s",
        "Warm": f"{warm:.2f} s",
    }
    if draws:
        seconds, lams = timed(by_random_search, task, draws)
        losses["himalaya"] = judge(task, lams)
        row |= {"himalaya": f"{seconds:.1f} s", "himalaya / warm": f"{seconds / warm:.1f}×"}
    for i, where in enumerate(("Fold loss", "New rows")):
        row |= {f"{where}: {name}": f"{loss[i]:.4f}" for name, loss in losses.items()}
    return row


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny data, to see that it all runs")
    parser.add_argument("--alone", action="store_true", help="without himalaya")
    options = parser.parse_args(arguments)
    size = TINY if options.tiny else FULL
    draws = 0 if options.alone else size.draws

    print(
        f"{size.rows:,} rows × {size.features} features, {FOLDS} folds, float64, one run of each. "
        + (f"himalaya: {draws} draws × {len(ALPHAS)} λ. " if draws else "")
        + f"Losses are mean squared errors, in the folds and on {2 * size.rows:,} new rows.\n"
    )
    cases = [(targets, groups) for targets in size.targets for groups in size.groups]
    for case in cases:
        row = measure(make_task(size.rows, size.features, *case), draws)
        if case == cases[0]:
            print("| " + " | ".join(row) + " |\n|" + " ---: |" * len(row))
        print("| " + " | ".join(row.values()) + " |", flush=True)


if __name__ == "__main__":
    # A first call should pay for its compilation, whatever the environment has cached.
    jax.config.update("jax_enable_compilation_cache", False)
    main()
