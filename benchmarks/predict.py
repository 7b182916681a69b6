"""Time the prediction of one row of a 320-column frame, beside scikit-learn's.

python -m benchmarks.predict [--calls N]
"""

import argparse
import timeit
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from sklearn import linear_model

from benchmarks import machine
from jaxreg import estimators

COLUMNS, NUMBERS = 320, 40
PAIRS = {
    "Ridge": ({}, "predict"),
    "LogisticRegression": ({"solver": "newton-cholesky", "tol": 1e-10}, "predict_proba"),
}


def frames(rng: np.random.Generator) -> Iterator[tuple[str, Any]]:
    """Numbers alone, and a few beside the flags that one-hot encoding gives."""
    numbers = {f"x{j}": rng.standard_normal(1000) for j in range(COLUMNS)}
    mixed = {name: x if j < NUMBERS else x > 1 for j, (name, x) in enumerate(numbers.items())}
    yield "pandas, floats", pd.DataFrame(numbers)
    yield "pandas, floats and booleans", pd.DataFrame(mixed)
    yield "polars, floats and booleans", pl.DataFrame(mixed)


def table(calls: int) -> Iterator[str]:
    rng, host = np.random.default_rng(0), machine.describe()
    yield f"Milliseconds, the median of {calls} calls, on {host['cpu']}.\n"
    yield "| Frame | Model | `Fit` | Estimator | scikit-learn |\n| --- | --- | ---: | ---: | ---: |"
    for kind, frame in frames(rng):
        y, row = rng.integers(2, size=len(frame)), frame[:1]
        for name, (options, method) in PAIRS.items():
            ours = getattr(estimators, name)().fit(frame, y)
            theirs = getattr(linear_model, name)(**options).fit(frame, y)
            each = [partial(getattr(model, method), row) for model in (ours.result_, ours, theirs)]
            if not all(np.allclose(call(), each[-1](), atol=1e-5) for call in each):
                raise RuntimeError(f"Wrong answers for {name} on {kind}.")
            rounds = [[timeit.timeit(call, number=1) for call in each] for _ in range(calls)]
            times = 1000 * np.median(rounds, axis=0)
            yield f"| {kind} | `{name}` | {' | '.join(f'{ms:.2f}' for ms in times)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=300)
    print(*table(parser.parse_args(arguments).calls), sep="\n")


if __name__ == "__main__":
    main()
