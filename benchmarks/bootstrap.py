"""Time a logistic bootstrap beside a loop of warm-started scikit-learn fits to the same resamples.

    python -m benchmarks.bootstrap [--draws N] [--tiny]

Each scikit-learn solver first tries a few draws, at ever tighter tolerances until it is as accurate
as jaxreg promises to be, with the resample as weights and as repeated rows. The fastest then
fits every draw.
"""

import argparse
import copy
import time
import warnings
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import sklearn
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import jaxreg
from benchmarks import machine
from benchmarks.reference import reference
from benchmarks.synthetic import Shape, generate

LAM, ACCURACY, TARGET = 1.0, 1e-6, 10
# scikit-learn 1.10 replaces C by alpha.
PENALTY = {"alpha": LAM} if "alpha" in LogisticRegression().get_params() else {"C": 1 / LAM}
# sag and saga need thousands of passes for this accuracy, and liblinear penalises the intercept.
SOLVERS = ("newton-cholesky", "newton-cg", "lbfgs")
TOLERANCES = [10.0**-digits for digits in range(3, 12)]


class Setting(NamedTuple):
    solver: str
    tol: float
    weighted: bool

    def __str__(self) -> str:
        rows = "counts as weights" if self.weighted else "repeated rows"
        return f"scikit-learn {self.solver}, tol={self.tol:g}, {rows}"


class Loop:
    """scikit-learn's fits of the draws, each started from its fit to all rows."""

    def __init__(self, X: np.ndarray, y: np.ndarray, draws: jaxreg.Bootstrap) -> None:
        self.X, self.y, self.draws = X, y, draws

    def run(self, setting: Setting, count: int) -> tuple[np.ndarray, float, float]:
        """The coefficients, the seconds of the first fit, and those of all the draws."""
        model = LogisticRegression(
            **PENALTY, solver=setting.solver, tol=setting.tol, max_iter=10_000, warm_start=True
        )
        coef = np.empty((count, self.X.shape[1]))
        with sklearn.config_context(assume_finite=True), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The error is measured instead.
            start = time.perf_counter()
            model.fit(self.X, self.y)
            started = time.perf_counter()
            for k in range(count):
                counts = self.draws.counts(k)
                rows = np.flatnonzero(counts) if setting.weighted else _written_out(counts)
                weight = counts[rows] if setting.weighted else None
                coef[k] = copy.deepcopy(model).fit(self.X[rows], self.y[rows], weight).coef_[0]
        return coef, started - start, time.perf_counter() - started


def _written_out(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def _worst_error(coef: np.ndarray, right: np.ndarray) -> float:
    return float(np.max(np.linalg.norm(coef - right, axis=1) / np.linalg.norm(right, axis=1)))


def _try_settings(loop: Loop, right: np.ndarray) -> dict[Setting, tuple[float, float]]:
    """Seconds per draw and error, where each solver became accurate or fell well behind."""
    trials, fastest = {}, np.inf
    for solver, weighted in product(SOLVERS, (True, False)):
        for tol in TOLERANCES:
            setting = Setting(solver, tol, weighted)
            coef, _, seconds = loop.run(setting, len(right))
            error = _worst_error(coef, right)
            if error <= ACCURACY or seconds > 3 * fastest:
                break
        fastest = min(fastest, seconds) if error <= ACCURACY else fastest
        trials[setting] = seconds / len(right), error
    return trials


def compare(rows: int, features: int, draws: int, checked: int) -> str:
    """The report. The first `checked` draws are also solved by an independent Newton method."""
    X, y = generate(Shape("logistic", rows, features, 1, 1, (LAM, LAM)))[1:3]
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = jaxreg.bootstrap(X, y, LAM, draws=draws, family="logistic", progress=False)
        seconds.append(time.perf_counter() - start)
    resamples = (_written_out(result.counts(k)) for k in range(checked))
    right = np.stack(
        [reference("logistic", X[r], y[r], np.array([LAM]))[0, :, 0] for r in resamples]
    )

    loop = Loop(X, y, result)
    trials = _try_settings(loop, right)
    best = min(trials, key=lambda setting: (max(trials[setting][1], ACCURACY), trials[setting][0]))
    coef, first, rest = loop.run(best, draws)
    error, apart = _worst_error(result.coef[:checked], right), _worst_error(result.coef, coef)
    if not (result.converged.all() and error <= ACCURACY and apart <= 100 * ACCURACY):
        raise RuntimeError(f"Wrong answers: error {error:.0e}, and {apart:.0e} from scikit-learn.")

    peer, host = first + rest, machine.describe()
    table = [
        ("jaxreg, warm", seconds[1], error),
        ("jaxreg, first call", seconds[0], error),
        (best, peer, _worst_error(coef[:checked], right)),
    ]
    return "\n".join(
        [
            f"{draws:,} draws, logistic, {rows:,} × {features}, λ = {LAM:g}, on {host['cores']} "
            f"cores of {host['cpu']}, with jax {host['jax']} and scikit-learn "
            f"{sklearn.__version__}.",
            "",
            f"| Library | Seconds | Speed-up (target {TARGET}×) | Worst error in {checked} draws |",
            "| --- | ---: | ---: | ---: |",
            *(f"| {name} | {s:.2f} | {peer / s:.1f}× | {e:.0e} |" for name, s, e in table),
            "",
            f"Over all draws, the two libraries' coefficients differ by at most {apart:.0e}.",
            "",
            f"| Tried on {checked} draws | Milliseconds a draw | Worst error |",
            "| --- | ---: | ---: |",
            *(f"| {setting} | {1000 * s:.0f} | {e:.0e} |" for setting, (s, e) in trials.items()),
        ]
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, help="how many resamples; 1,000 by default")
    parser.add_argument("--tiny", action="store_true", help="a small problem, to test the script")
    given = parser.parse_args(arguments)
    rows, features, draws, checked = (60, 4, 6, 2) if given.tiny else (20_000, 100, 1000, 5)
    draws = draws if given.draws is None else given.draws
    if draws < 2:
        parser.error("--draws must be at least 2")
    print(compare(rows, features, draws, min(checked, draws)))


if __name__ == "__main__":
    main()
