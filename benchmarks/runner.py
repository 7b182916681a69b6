"""Runs each contender in a fresh process, which it ends if that takes too long or too much memory.

The data is made in such a process too. So this one never starts JAX, which would keep most of a
card, and a run's time limit holds whatever is under way.
"""

import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks import worker
from benchmarks.case import Case, Contender, Entry, Suite

ROOT = Path(__file__).parent.parent
POLL_SECONDS = 0.1
UNTIMED_SECONDS = 1200  # For making data, preparing a contender or checking its answer.
# The first two pin OpenBLAS to slower kernels, and the third slows a peer's pool of processes.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
DEFAULTS = Contender(print)  # Its environment and limits are those of the process that makes data.
TIME_UP = {"status": "skipped", "note": "the run's time was up"}


@dataclass
class Runner:
    """The settings of one run. `deadline` is on `time.monotonic`."""

    logs: Path
    quick: bool = False
    timeout: float | None = None  # For one call, in place of each contender's own.
    deadline: float = float("inf")
    memory: float = psutil.virtual_memory().total / 2

    def run(self, suite: Suite, case: Case) -> Iterator[tuple[str, Entry]]:
        """Each contender's name and result, as it comes."""
        self.logs.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as name:
            folder, stem = Path(name), f"{suite.name}.{case.name}"
            job = partial(worker.make_data, case.data, self.quick, folder / "data")
            made = self._supervise(job, folder, f"{stem}.log", DEFAULTS)
            worker.save(case.check, folder / "check")
            for label in case.contenders:
                if made["status"] != "ok":
                    yield label, made
                else:
                    yield label, self._measure(suite, case, label, folder, f"{stem}.{label}.log")

    def _measure(self, suite: Suite, case: Case, label: str, folder: Path, log: str) -> Entry:
        contender = case.contenders[label]

        def once(check: Path | None, warm_calls: int) -> Entry:
            job = partial(worker.measure, contender, folder / "data", check, warm_calls)
            return self._supervise(job, Path(tempfile.mkdtemp(dir=folder)), log, contender)

        check = folder / "check" if case.check and contender.checked else None
        entry = once(check, min(case.warm_calls, 1) if self.quick else case.warm_calls)
        if entry["status"] != "ok":
            return entry
        if label.startswith("jaxreg") and (fault := find_fault(entry, case.tolerance)):
            return entry | {"status": "wrong", "note": fault}
        short = suite.clock == "first_seconds" and entry["first_seconds"] < worker.REPEAT_SECONDS
        if short and not self.quick:
            runs = [entry, once(None, 0), once(None, 0)]
            times = [run["first_seconds"] for run in runs if run["status"] == "ok"]
            entry["first_seconds"] = statistics.median(times)
        return entry

    def _supervise(self, job: Callable, folder: Path, log: str, contender: Contender) -> Entry:
        if time.monotonic() > self.deadline:
            return dict(TIME_UP)
        python = os.environ.get(contender.python, sys.executable)
        if shutil.which(python) is None:
            return {"status": "skipped", "note": f"{contender.python} names no program"}
        worker.save(job, folder / "job")
        (folder / "phase").write_text("starting")
        environment = {key: value for key, value in os.environ.items() if key not in UNSET}
        # A compilation cache would hide the first call's cost.
        environment |= {"TMPDIR": str(folder), "JAX_ENABLE_COMPILATION_CACHE": "false"}
        with (self.logs / log).open("w") as file:
            process = subprocess.Popen(
                [python, "-u", "-m", "benchmarks.worker", folder],
                cwd=ROOT,
                env=environment | contender.environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            seen = self._watch(process, folder / "phase", self.timeout or contender.timeout)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if "status" in seen:
            return seen
        if process.returncode:
            print((self.logs / log).read_text(errors="replace")[-2000:], file=sys.stderr)
            return {"status": "failed", "note": f"exit status {process.returncode}"}
        outcome = json.loads((folder / "outcome.json").read_text())
        if "peak_bytes" in outcome:
            outcome |= {key: max(peak, outcome.get(key, 0)) for key, peak in seen.items()}
        return outcome

    def _watch(self, process: subprocess.Popen, phase_file: Path, timeout: float) -> Entry:
        """Why the process must be stopped, or else its peak memory during the timed calls."""
        phase, since, peak, private_peak = "", time.monotonic(), 0, 0
        while process.poll() is None:
            now, (resident, private) = time.monotonic(), _memory(process.pid)
            if (current := phase_file.read_text()) != phase:
                phase, since = current, now
            if timed := phase.startswith("call"):
                peak, private_peak = max(peak, resident), max(private_peak, private)
            if private > self.memory:
                return {"status": "out of memory", "note": f"over {self.memory / 1e9:.3g} GB"}
            if timed and now - since > timeout:
                return {"status": "timeout", "note": f"over {timeout:g} s", "timeout": timeout}
            if now - since > max(timeout, UNTIMED_SECONDS):
                return {"status": "failed", "note": f"stalled while {phase}"}
            if now > self.deadline:
                return dict(TIME_UP)
            time.sleep(POLL_SECONDS)
        return {"peak_bytes": peak, "private_bytes": private_peak}


def find_fault(entry: Entry, tolerance: float) -> str | None:
    """What is wrong with an answer of jaxreg's. A peer's inaccuracy is only reported."""
    if entry.get("converged") is False:
        return "not converged"
    error = entry.get("error", 0)
    return None if error <= tolerance else f"an error of {error:.0e}"


def _memory(pid: int) -> tuple[int, int]:
    """Resident bytes of a process and its descendants, and those that no file backs."""
    resident = private = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            info = process.memory_info()
            resident += info.rss
            private += info.rss - getattr(info, "shared", 0)
    return resident, private
