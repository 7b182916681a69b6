"""The GPU run, in under ten minutes: jaxreg's workloads, the real data, the tests, then the peers.

Whatever does not fit in the time is reported as skipped. scikit-learn and himalaya need PyTorch,
here or in the environment whose Python is named by JAXREG_TORCH_PYTHON.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import machine, real, tables
from benchmarks.libraries import LIBRARIES, Library
from benchmarks.results import Results
from benchmarks.runner import Runner
from benchmarks.supervisor import ROOT, Limits
from benchmarks.workloads import SHAPES, WORKLOADS, Workload, suite

TOTAL_SECONDS = 560
TEST_SECONDS = REAL_SECONDS = 150
CALL_SECONDS = 60
PEER_CALL_SECONDS = 20


def peers(workload: Workload, device: str) -> dict[str, Library]:
    # Starting CUDA makes a first call slow, as compiling does.
    on_torch = partial(Library, compiles=True, python_variable="JAXREG_TORCH_PYTHON")
    found = {
        "sklearn-array-api": on_torch(
            "sklearn_torch",
            "`RidgeCV`, or a warm-started lbfgs path, on PyTorch tensors",
            {"device": device},
            environment={"SCIPY_ARRAY_API": "1"},
        ),
        "optax": LIBRARIES["optax"],
    }
    if "ridge" in workload.name:
        settings = {"backend": "torch_cuda" if device == "cuda" else "torch"}
        found["himalaya-torch"] = on_torch("himalaya_cv", "on PyTorch", settings)
    return found


def find_device() -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.device"]
    found = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=60)
    if found.returncode:
        sys.exit("JAX could not start, so nothing was run.")
    return json.loads(found.stdout.splitlines()[-1])


def run_module(arguments: list[str], log: Path, seconds: float) -> str:
    """One of "passed", "failed" and "not finished"."""
    # It starts processes of its own, which need room on the card.
    environment = {"XLA_FLAGS": "", **os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with log.open("w") as file:
        child = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        return "failed" if child.wait(max(seconds, 0)) else "passed"
    except subprocess.TimeoutExpired:
        return "not finished"
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "build" / "gpu", help="default: build/gpu")
    add("--tests", nargs="*", metavar="PATH", help="only these tests; with no path, none")
    add("--rehearse", action="store_true", help="tiny workloads, on any device; the times are void")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    deadline = time.monotonic() + TOTAL_SECONDS
    device = find_device()
    if device["platform"] != "gpu" and not options.rehearse:
        sys.exit(
            f"No GPU: JAX's default device is {device['kind']!r}, so nothing was run. Install "
            "the 'cuda' extra on a machine with an NVIDIA card, or try the steps with --rehearse."
        )
    workloads = [*(WORKLOADS[name] for name in SHAPES), *suite("large")]
    workloads = suite("smoke") if options.rehearse else workloads
    torch_device = "cuda" if device["platform"] == "gpu" else "cpu"

    options.output.mkdir(parents=True, exist_ok=True)
    runner = Runner(
        options.output / "results.json",
        Limits(CALL_SECONDS, deadline=deadline),
        machine.describe() | {"device": device["kind"]},
        matmul_rate=device["rates"].__getitem__,
    )
    runner.path.unlink(missing_ok=True)
    (typed := options.output / "real.json").unlink(missing_ok=True)
    tests = "not run"
    try:
        runner.run((workload, {"jaxreg": LIBRARIES["jaxreg"]}) for workload in workloads)
        sets = ["diabetes"] if options.rehearse else list(real.TARGETS)
        first_calls = ["benchmarks.real", "--libraries", "jaxreg", "--output", str(typed), "--sets"]
        seconds = min(REAL_SECONDS, deadline - time.monotonic())
        run_module([*first_calls, *sets], options.output / "real.log", seconds)
        if options.tests != []:
            seconds = min(TEST_SECONDS, deadline - time.monotonic())
            command = ["pytest", "-v", "-n", str(min(machine.cores(), 8)), *(options.tests or [])]
            tests = run_module(command, options.output / "tests.log", seconds)
        runner.limits = runner.limits._replace(seconds=PEER_CALL_SECONDS)
        runner.run((workload, peers(workload, torch_device)) for workload in workloads)
    finally:
        # The CPU's peers and targets say nothing about a card.
        shown = [workload._replace(peers=(), target=None) for workload in workloads]
        results = Results.load(runner.path)
        title = f"{'Rehearsal' if options.rehearse else 'Run'} on {device['kind']}. Tests: {tests}."
        report = "\n\n".join(
            [
                title,
                tables.summary(results, shown),
                tables.details(results, shown),
                real.details(Results.load(typed)),
            ]
        )
        (options.output / "report.md").write_text(report + "\n", encoding="utf-8")
        print(f"\n{report}")
    return 0 if runner.jaxreg_finished and tests in ("passed", "not run") else 1


if __name__ == "__main__":
    # Making data and references does not watch the deadline, so an alarm stands behind it.
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit("Stopped early: the report is incomplete."))
    signal.alarm(TOTAL_SECONDS + 20)
    sys.exit(main())
