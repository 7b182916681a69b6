"""The default search in float32 on a card, and its programs compiled for an H100 without one.

The targets are estimates from an H100's rates.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.case import Answer, Case, Contender, Problem, Suite, Target, faster, require
from benchmarks.contenders import by_optax, ours, scikit
from benchmarks.data import FOLDS, real_set
from benchmarks.newton_step import newton_step

CHUNK = 20_000
# Classes, features and rows.
GENERATED = {"logistic-million": (2, 1000, 1_000_000), "softmax-1000": (1000, 768, 1_280_000)}
# Seconds for the tests, and for one call of jaxreg and of a peer, or twice the target if longer.
TEST_SECONDS, CALL_SECONDS, PEER_SECONDS = 130, 40, 20
TESTS = [
    *(f"tests/engine/test_{name}.py" for name in ("bound", "gradient", "hard_data", "rank")),
    *(f"tests/design/test_{name}.py" for name in ("card", "counts", "placement")),
    *(f"tests/functional/test_{name}.py" for name in ("solve", "solve_derivatives")),
]


def files_to_test(quick: bool) -> list[str]:
    return TESTS[:1] if quick else TESTS


def _pytest(path: str, seconds: float) -> tuple[str, int]:
    """How the file ended, and how many of its tests passed. Every fit takes the compiled runner."""
    own = {"XLA_FLAGS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAXREG_TEST_JIT": "1"}
    command = [sys.executable, "-u", "-m", "pytest", "-v", "-p", "no:cacheprovider", path]
    try:
        done = subprocess.run(command, env=os.environ | own, timeout=seconds, capture_output=True)
        code, output = done.returncode, done.stdout + done.stderr
    except subprocess.TimeoutExpired as late:
        code, output = None, late.stdout or b""
    print(text := output.decode(errors="replace"))
    failed = code or " FAILED" in text or " ERROR" in text
    return "failed" if failed else "ok" if code == 0 else "unfinished", text.count(" PASSED")


def run_tests(paths: list[str], seconds: float = TEST_SECONDS) -> Answer:
    """Run the files side by side. The status is that of the worst."""
    with ThreadPoolExecutor(len(paths)) as pool:
        endings, passed = zip(*pool.map(partial(_pytest, seconds=seconds), paths), strict=True)
    status = min(endings, key=["failed", "unfinished", "ok"].index)
    notes = [f"{path} {end}" for path, end in zip(paths, endings, strict=True) if end != "ok"]
    note = ", ".join([*notes, f"{sum(passed)} passed"])
    return Answer(figures={"status": status, "note": note, "passed": sum(passed)})


def embeddings(classes: int, width: int, rows: int, quick: bool = False) -> Problem:
    """Noisy copies of each class's centre, along axes whose variances fall as 1/rank."""
    if quick:
        classes, width, rows = min(classes, 5), 30, 4000
    rng, X = np.random.default_rng(0), np.empty((rows, width), np.float32)
    axes = np.linalg.qr(rng.standard_normal((width, width)))[0]
    mix = (axes * np.arange(1, width + 1)[:, None] ** -0.5).astype(np.float32)
    spread = (np.log(classes) * 3 / width) ** 0.5
    centres = rng.standard_normal((classes, width), np.float32) * spread
    y, folds = np.arange(rows) % classes, np.arange(rows) // classes % FOLDS

    def fill(start: int) -> None:
        own = y[start : start + CHUNK]
        noise = np.random.default_rng([1, start]).standard_normal((len(own), width), np.float32)
        X[start : start + CHUNK] = (noise + centres[own]) @ mix

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fill, range(0, rows, CHUNK)))
    return Problem("softmax" if classes > 2 else "logistic", X, y, folds)


def real_float32(name: str, quick: bool) -> Problem:
    problem = real_set(name, quick)
    return problem._replace(X=problem.X.astype(np.float32))


def check(problem: Problem, answer: Answer) -> dict[str, float]:
    result = answer.model
    return {"loss": result.mean_loss.min(), "error": newton_step(problem.X, problem.y, result.best)}


def _job(name: str, warm: float, first: float | None = None) -> Case:
    def search(jit: bool | None) -> Contender:
        run = partial(ours.cross_validate, jit=jit, progress=False)
        return Contender(run, compiles=True, timeout=max(CALL_SECONDS, 2 * warm))

    peers = {"sklearn-array-api": scikit.ON_TENSORS, "optax-lbfgs": by_optax.LBFGS}
    contenders = {"jaxreg": search(True)} | {
        label: peer._replace(timeout=max(PEER_SECONDS, 2 * warm)) for label, peer in peers.items()
    }
    if name in GENERATED:
        data: Callable = partial(embeddings, *GENERATED[name])
    else:  # A job of this size may stay on the host by default, which should then be the quicker.
        data, contenders["jaxreg-default"] = partial(real_float32, name), search(None)
    targets = [
        Target(f"{warm:g} s", "seconds", warm),
        *([Target(f"first {first:g} s", "first_seconds", first)] if first else []),
        faster(3, "seconds", "sklearn", admits=lambda _, peer: peer["setting"].endswith("cuda")),
        Target("loss", "loss", 1.02, of="", required=True),
    ]
    return Case(name, data, contenders, check, tuple(targets), tolerance=1e-3, warm_calls=2)


GPU = Suite(
    "gpu",
    "the engine's tests on a card, then the default search, warm",
    9.5,
    [
        Case("tests", files_to_test, {"jaxreg": Contender(run_tests)}, warm_calls=0),
        _job("logistic-million", 1.5, 8),
        _job("fashion", 0.3, 6),
        _job("reuters-probe", 0.3, 6),
        _job("softmax-1000", 60),
    ],
    ("passed", "ours", "first", "peer", "speed-up", "others", "error", "loss"),
    clock="seconds",
    on_request=True,
    needs_gpu=True,
    limit_minutes=9.5,
)

FEW_ROWS = 2003  # No other axis of any array has this length.


def few_rows(name: str, quick: bool) -> tuple[Problem, int]:
    """The job's problem with few rows, and its true number of rows."""
    classes, width, rows = GENERATED[name]
    classes, width = (min(classes, 5), 30) if quick else (classes, width)
    return embeddings(classes, width, FEW_ROWS), rows


def compile_for_h100(data: tuple[Problem, int]) -> Answer:
    require("jax_cuda13_plugin")
    from benchmarks import h100  # It reaches into jaxreg, which no other case should depend on.

    return Answer(figures=h100.compile_search(*data, h100.absent_card()))


# Without these, the plugin wants a driver, and the compiler wants a card to try kernels on.
_NO_CARD = {
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
}
H100 = Suite(
    "h100",
    "the generated GPU jobs, compiled for an H100 that is not there",
    2,
    [
        Case(
            name,
            partial(few_rows, name),
            {"jaxreg": Contender(compile_for_h100, environment=_NO_CARD)},
            targets=(Target("40 GB", "card_bytes", 40e9, required=True),),
            warm_calls=0,
        )
        for name in GENERATED
    ],
    ("programs", "compiling", "card held", "card peak"),
    clock="seconds",
    on_request=True,
)
