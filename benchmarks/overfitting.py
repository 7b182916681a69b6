"""What tuning a λ per group does on new rows: ``python -m benchmarks.overfitting``.

Each cell is the change in mean squared error from that of the best single λ, over 50 targets whose
variance is half signal. The groups' shares of it are alike, drawn at random, or all in a tenth of
them. The figure in brackets is that of a search without the pull.
"""

import warnings
from unittest import mock

import numpy as np

import jaxreg
from benchmarks.synthetic import Shape, generate
from jaxreg.tuning import pooling

SHAPES, GROUPS, TARGETS, NEW_ROWS = (
    [(1000, 120), (600, 300), (300, 600)],
    (3, 10, 30, 100),
    50,
    5000,
)


def changes(rows: int, features: int, importance: np.ndarray) -> str:
    rng, groups = np.random.default_rng(0), len(importance)
    X = generate(Shape("linear", rows + NEW_ROWS, features, 1, 1, (1, 1)), 0).X
    membership = np.arange(features) * groups // features
    signal = X @ (np.sqrt(importance)[membership] * rng.standard_normal((features, TARGETS)))
    Y = signal / signal.std(axis=0) + rng.standard_normal(signal.shape)

    def change() -> str:
        tuned = jaxreg.tune_penalties(X[:rows], Y[:rows], membership)
        fits = tuned.best, jaxreg.fit(X[:rows], Y[:rows], tuned.single_lam)
        ours, single = (np.mean((fit.predict(X[rows:]) - Y[rows:]) ** 2) for fit in fits)
        return f"{ours / single - 1:+.1%}".replace("-", "−")

    if groups <= (pooling.UNCOUNTED if features > rows else pooling.FEW_GROUPS):
        return change()
    with mock.patch.multiple(pooling, FEW_GROUPS=groups, UNCOUNTED=groups):
        free = change()
    return f"{change()} ({free})"


def main() -> None:
    print("| Rows × features | Groups | Alike | At random | A tenth |\n|" + " ---: |" * 5)
    for rows, features in SHAPES:
        for groups in GROUPS:
            rng = np.random.default_rng(groups)
            few = np.tile(np.arange(groups)[:, None] < groups / 10, TARGETS)
            shares = few | True, rng.dirichlet([0.3] * groups, TARGETS).T, rng.permuted(few, axis=0)
            cells = " | ".join(changes(rows, features, share * 1.0) for share in shares)
            print(f"| {rows:,} × {features} | {groups} | {cells} |", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*optimistic")
    main()
