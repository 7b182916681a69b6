"""Time a cross-validation of a memory-mapped file under a budget, beside the same data in memory.

    python -m benchmarks.streaming [--gigabytes 8] [--memory 1] [--families linear logistic]

The in-memory fit takes the file's first rows, and the two are compared per row. The file is written
to the temporary folder. Anonymous memory is sampled in a fresh process for each fit, on Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from scipy.special import expit

import jaxreg
from benchmarks.synthetic import interleaved_folds

LAMS = {"linear": np.geomspace(1e-1, 1e6, 100), "logistic": np.geomspace(1e1, 1e4, 4)}
CHUNK = 20_000
IN_MEMORY_SHARE = 8


def write(folder: Path, rows: int, features: int) -> None:
    rng = np.random.default_rng(0)
    theta, signal = rng.standard_normal(features) / features**0.5, np.empty(rows)
    X = np.lib.format.open_memmap(folder / "X.npy", "w+", np.float64, (rows, features))
    for start in range(0, rows, CHUNK):
        block = rng.standard_normal((min(CHUNK, rows - start), features), np.float32)
        block += 0.3 * block[:, :1] + 1
        X[start : start + CHUNK], signal[start : start + CHUNK] = block, (block - 1) @ theta
    X.flush()
    np.save(folder / "linear.npy", signal + rng.standard_normal(rows))
    np.save(folder / "logistic.npy", rng.random(rows) < expit(signal))


def anonymous_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def coefficient_error(X: np.ndarray, y: np.ndarray, fit: jaxreg.Fit) -> float:
    """The size of one Newton step from the fit, in NumPy, with the Hessian of the first rows."""
    gradient, hessian = np.r_[0, fit.lam * fit.coef], None
    for start in range(0, len(X), CHUNK):
        A = np.pad(X[start : start + CHUNK], ((0, 0), (1, 0)), constant_values=1)
        eta = A @ np.r_[fit.intercept, fit.coef]
        mean = eta if fit.family == "linear" else expit(eta)
        gradient += (mean - y[start : start + CHUNK]) @ A
        if hessian is None:
            variance = 1 if fit.family == "linear" else mean * (1 - mean)
            hessian = A.T * variance @ A * len(X) / len(A)
    hessian += np.diag(np.r_[0, np.full(X.shape[1], fit.lam)])
    return np.linalg.norm(np.linalg.solve(hessian, gradient)[1:]) / np.linalg.norm(fit.coef)


def measure(folder: Path, family: str, memory: float | None) -> dict[str, float]:
    """One fit, compiling included. Without `memory`, the faster of two on rows held in memory."""
    X, y = np.load(folder / "X.npy", mmap_mode="r"), np.load(folder / f"{family}.npy")
    if memory is None:
        X, y = np.array(X[: len(X) // IN_MEMORY_SHARE]), y[: len(X) // IN_MEMORY_SHARE]
    folds, before, samples, done = (
        interleaved_folds(len(y)),
        anonymous_bytes(),
        [],
        threading.Event(),
    )

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(anonymous_bytes())

    threading.Thread(target=sample, daemon=True).start()
    seconds = []
    for _ in range(1 if memory else 2):
        start = time.perf_counter()
        result = jaxreg.cross_validate(X, y, LAMS[family], cv=folds, family=family, memory=memory)
        seconds.append(time.perf_counter() - start)
    done.set()
    return {
        "rows": len(y),
        "seconds": min(seconds),
        "added": max(samples) - before,
        "peak": max(samples),
        "error": coefficient_error(X, y, result.best),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--memory", type=float, default=1, help="the budget in GB")
    parser.add_argument("--features", type=int, default=500)
    parser.add_argument("--families", nargs="+", choices=list(LAMS), default=list(LAMS))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.worker:
        folder, family, memory = json.loads(options.worker)
        return print(json.dumps(measure(Path(folder), family, memory)))

    def fresh(*job: object) -> dict[str, float]:
        command = [sys.executable, "-m", "benchmarks.streaming", "--worker", json.dumps(job)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    print(
        "| Family | λ | Streamed (error) | Per row, ÷ in memory | Anonymous memory: added, peak |"
    )
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        write(Path(name), int(options.gigabytes * 1e9 / 8 / options.features), options.features)
        for family in options.families:
            held, read = fresh(name, family, None), fresh(name, family, options.memory * 1e9)
            ratio = (read["seconds"] / read["rows"]) / (held["seconds"] / held["rows"])
            print(
                f"| {family} | {len(LAMS[family])} | {read['seconds']:.1f} s ({read['error']:.0e}) "
                f"| {ratio:.2f}× | {read['added'] / 1e9:.2f} GB, {read['peak'] / 1e9:.2f} GB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
