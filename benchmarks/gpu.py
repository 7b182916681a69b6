"""The run on a card, within ten minutes: the engine's tests, then each job beside its peers.

It needs only jaxreg's dependencies and pytest. scikit-learn's turn needs PyTorch too, here or in
the Python that JAXREG_TORCH_PYTHON names. The report grows as the results come.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from benchmarks import machine, tables
from benchmarks.card_jobs import JOBS, REHEARSAL, CardJob
from benchmarks.datasets import MissingData
from benchmarks.libraries import Library
from benchmarks.supervisor import ROOT, Limits, supervise

TOTAL_SECONDS, TEST_SECONDS = 570, 130
# For one call of jaxreg and of a peer, or twice the target if that is longer.
CALL_SECONDS, PEER_SECONDS = 40, 20
# The default tolerance in float32, and how far above a peer's the held-out loss may be.
TOL, WORSE = 1e-3, 1.02
TESTS = [
    *(f"tests/engine/test_{name}.py" for name in ("bound", "gradient", "hard_data", "rank")),
    *(f"tests/design/test_{name}.py" for name in ("card", "counts", "placement")),
    *(f"tests/functional/test_{name}.py" for name in ("solve", "solve_derivatives")),
]
# A process that starts JAX keeps most of the card, so this one never does.
DEVICE = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"


class Report:
    """report.md and results.jsonl, a line at a time."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.failed, self.incomplete = folder, False, False
        for name in ("report.md", "results.jsonl"):
            (folder / name).write_text("")

    def write(self, line: str, record: dict[str, Any] | None = None) -> None:
        print(line, flush=True)
        for name, text in (("report.md", line), ("results.jsonl", record and json.dumps(record))):
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.write("" if text is None else text + "\n")


def run_tests(path: str, folder: Path, seconds: float) -> tuple[str, str, int]:
    """The path, how it ended, and how many passed. Every fit takes the compiled runner."""
    own = {"XLA_FLAGS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAXREG_TEST_JIT": "1"}
    command = [sys.executable, "-u", "-m", "pytest", "-v", "-p", "no:cacheprovider", path]
    log = folder / f"{Path(path.split(':')[0]).stem}.log"
    with log.open("w") as file:
        try:
            streams = {"stdout": file, "stderr": file}
            code = subprocess.run(
                command, cwd=ROOT, env=os.environ | own, timeout=seconds, **streams
            ).returncode
        except subprocess.TimeoutExpired:
            code = None
    text = log.read_text()
    failed = code not in (0, None) or " FAILED" in text or " ERROR" in text
    return (
        path,
        "**failed**" if failed else "passed" if code == 0 else "not finished",
        text.count(" PASSED"),
    )


def contestants(job: CardJob, on_card: bool) -> dict[str, Library]:
    found = {
        "jaxreg": Library("jaxreg_card", "", {"jit": True}, compiles=True),
        "sklearn-array-api": Library(
            "sklearn_torch",
            "",
            {"device": "cuda" if on_card else "cpu"},
            compiles=True,  # Starting CUDA makes a first call slow, as compiling does.
            python_variable="JAXREG_TORCH_PYTHON",
            environment={"SCIPY_ARRAY_API": "1"},
        ),
        "optax-lbfgs": Library("optax_lbfgs", "", compiles=True),
    }
    # A job of this size may stay on the host by default, which should then be the quicker.
    return (
        found
        if job.shape
        else found | {"jaxreg, jit=None": found["jaxreg"]._replace(settings={"jit": None})}
    )


def verdict(label: str, entry: dict[str, Any], job: CardJob, ours: dict[str, Any]) -> str:
    """Of jaxreg's answer and times, or of how it compares with a peer. A wrong answer is bold."""
    if label.startswith("jaxreg"):
        right = entry["converged"] and entry["error"] <= TOL
        found = [f"error {entry['error']:.0e}" + ", **wrong**" * (not right)]
        for name, target in (("first", job.first), ("warm", job.warm)) * (label == "jaxreg"):
            if target and (seconds := entry[f"{name}_seconds"]):
                found.append(
                    f"{name} target {target:g} s {'met' if seconds <= target else 'missed'}"
                )
        return "; ".join(found)
    if not (tables.finished(ours) and ours["warm_seconds"]):
        return ""
    ratio = entry["warm_seconds"] / ours["warm_seconds"]
    return f"jaxreg is {ratio:.3g}× as fast warm" + ", but **wrong**: its loss is higher" * (
        ours["loss"] > WORSE * entry["loss"]
    )


def run_job(name: str, job: CardJob, report: Report, on_card: bool, deadline: float) -> None:
    try:
        if time.monotonic() > deadline:
            raise MissingData("The run's time was up.")
        problem = job.build(job.shape[0]) if job.shape else job.build()
    except MissingData as missing:
        report.incomplete = True
        return report.write(f"| `{name}` | | | | | | {missing} |")
    with tempfile.TemporaryDirectory() as folder:
        problem.save(file := Path(folder, "problem.npz"))
        ours: dict[str, Any] = {}
        for label, library in contestants(job, on_card).items():
            own = label.startswith("jaxreg")
            seconds = max(CALL_SECONDS if own else PEER_SECONDS, 2 * job.warm)
            entry = supervise(library, file, Limits(seconds, deadline=deadline, warm_calls=2))[0]
            ours, cells = ours or entry, ["", "", "", "", f"{entry['status']}: {entry.get('note')}"]
            if tables.finished(entry):
                cells = [f"{entry[key]:.3g} s" for key in ("first_seconds", "warm_seconds")]
                cells += [
                    f"{entry['best_lam']:.3g}",
                    f"{entry['loss']:.5g}",
                    verdict(label, entry, job, ours),
                ]
            report.failed |= "**wrong**" in cells[-1] or (
                own and entry["status"] not in ("ok", "skipped")
            )
            report.incomplete |= own and entry["status"] == "skipped"
            record = {"job": name, "library": label, **entry}
            report.write(f"| `{name}` | {label} | {' | '.join(cells)} |", record)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=ROOT / "build" / "gpu", help="default: build/gpu")
    add("--tests", nargs="*", default=TESTS, metavar="PATH", help="only these; with no path, none")
    add("--test-seconds", type=float, default=TEST_SECONDS, help="for the files, side by side")
    add("--jobs", nargs="*", choices=[*JOBS, *REHEARSAL], help="only these; with no name, none")
    add("--rehearse", action="store_true", help="small jobs, on any device; the times are void")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options, deadline = parse(arguments), time.monotonic() + TOTAL_SECONDS
    found = subprocess.run([sys.executable, "-c", DEVICE], stdout=subprocess.PIPE, text=True)
    if found.returncode:
        sys.exit("JAX could not start, so nothing was run.")
    platform, kind = found.stdout.splitlines()[-1].split(" ", 1)
    if platform != "gpu" and not options.rehearse:
        sys.exit(
            f"No GPU: JAX's default device is {kind!r}, so nothing was run. Install the 'cuda13' "
            "extra on a machine with an NVIDIA card, or try the steps with --rehearse."
        )
    report, hardware = Report(options.output), machine.describe() | {"device": kind}
    title = f"{'Rehearsal' if options.rehearse else 'Run'} on {kind}, with JAX {hardware['jax']}."
    title += " Its times say nothing of a card." * options.rehearse
    report.write(f"{title}\n\n| Tests | Outcome | Passed |\n| --- | --- | ---: |", hardware)
    with ThreadPoolExecutor(len(options.tests) + 1) as pool:
        runs = [
            pool.submit(run_tests, x, options.output, options.test_seconds) for x in options.tests
        ]
        for run in as_completed(runs):
            path, outcome, passed = run.result()
            report.failed |= "failed" in outcome
            report.incomplete |= outcome == "not finished"
            record = {"tests": path, "outcome": outcome.strip("*"), "passed": passed}
            report.write(f"| `{path}` | {outcome} | {passed} |", record)
    header = "Job", "Library", "First call", "Warm", "λ", "Held-out loss", "Verdict"
    report.write(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    jobs = REHEARSAL if options.rehearse else JOBS
    for name in jobs if options.jobs is None else options.jobs:
        run_job(name, (JOBS | REHEARSAL)[name], report, platform == "gpu", deadline)
    status = 1 if report.failed else 2 * report.incomplete
    ending = (
        "All that was asked for passed.",
        "Something failed.",
        "None failed, but some did not finish.",
    )
    report.write(f"\n{ending[status]}" + " No tests were asked for." * (not options.tests))
    return status


if __name__ == "__main__":
    # Making data does not watch the deadline, so an alarm stands behind it.
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit("Stopped early: the report is incomplete."))
    signal.alarm(TOTAL_SECONDS + 20)
    sys.exit(main())
