"""Measures libraries on workloads, one at a time, and stores each entry as it arrives."""

import tempfile
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.datasets import MissingData
from benchmarks.floor import floor_flops
from benchmarks.libraries import Library
from benchmarks.reference import coefficient_error
from benchmarks.results import Entry, Results
from benchmarks.supervisor import Limits, supervise
from benchmarks.workloads import Workload

Plan = Iterable[tuple[Workload, Mapping[str, Library]]]


class Runner:
    """One run: its limits, its hardware and the file that it writes to."""

    def __init__(
        self,
        path: Path,
        limits: Limits,
        hardware: dict[str, Any],
    ) -> None:
        self.path, self.limits, self.hardware = path, limits, hardware
        self.started = datetime.now(UTC)
        self.name = f"{self.started:%Y%m%d-%H%M%S}"
        self.statuses: list[tuple[str, str]] = []
        self.matmul_rate = cache(machine.matmul_rate)

    def run(self, plan: Plan) -> None:
        for workload, libraries in plan:
            if time.monotonic() > self.limits.deadline:
                self._skip(workload, libraries, "the run's time was up")
            else:
                self._run_workload(workload, libraries)

    @property
    def jaxreg_finished(self) -> bool:
        """A peer's failure is a result, and jaxreg's is an error."""
        return all(
            status in ("ok", "skipped") for name, status in self.statuses if name == "jaxreg"
        )

    def _run_workload(self, workload: Workload, libraries: Mapping[str, Library]) -> None:
        try:
            problem = workload.build()
        except MissingData as missing:
            return self._skip(workload, libraries, str(missing))
        with tempfile.TemporaryDirectory() as folder:
            problem.save(file := Path(folder, "problem.npz"))
            for name, library in libraries.items():
                entry, coef = supervise(library, file, self.limits.of(name))
                if coef is not None:
                    entry["error"] = coefficient_error(problem, coef, entry["fold"])
                    entry["data_bytes"] = file.stat().st_size
                    if name == "jaxreg":
                        rate = entry["matmul_flops"] = self.matmul_rate(problem.X.dtype.name)
                        entry["floor_seconds"] = floor_flops(problem) / rate
                self.store(workload.name, name, entry)

    def _skip(self, workload: Workload, libraries: Iterable[str], note: str) -> None:
        for name in libraries:
            self.store(workload.name, name, {"status": "skipped", "note": note})

    def store(self, workload: str, library: str, entry: Entry) -> None:
        print(f"{workload:28}{library:31}{_progress(entry)}", flush=True)
        self.statuses.append((library, entry["status"]))
        results = Results.load(self.path)
        results.runs[self.name] = {"date": f"{self.started:%Y-%m-%d}", "hardware": self.hardware}
        results.record(workload, library, entry | {"run": self.name})
        results.save(self.path)


def _progress(entry: Entry) -> str:
    if entry["status"] != "ok":
        return f"{entry['status']}: {entry['note']}"
    warm, error = entry["warm_seconds"], entry["error"]
    parts = [
        f"first {entry['first_seconds']:.3g} s",
        "run once" if warm is None else f"warm {warm:.3g} s",
        f"{entry['peak_bytes'] / 1e9:.2f} GB",
        "error unchecked" if error is None else f"error {error:.0e}",
        f"λ {entry['best_lam']:.3g}",
    ]
    return ", ".join(parts + ["NOT CONVERGED"] * (entry["converged"] is False))
