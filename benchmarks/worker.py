"""The fresh process that times one library on one problem: ``python -m benchmarks.worker FOLDER``.

It reads ``job.json``, names what it is doing in ``phase``, and leaves ``outcome.json`` and
``coef.npy``. A peer's own environment runs it, so it needs nothing but NumPy.
"""

import importlib
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.problem import Answer, Problem

# Calls are repeated until they have taken this long. A slower one with no JIT runs once.
REPEAT_SECONDS = 5.0


def measure(folder: Path) -> dict[str, Any]:
    job = json.loads((folder / "job.json").read_text())
    try:
        adapter = importlib.import_module(f"benchmarks.libraries.{job['adapter']}")
        version = adapter.version()
    except ModuleNotFoundError as missing:
        return {"status": "skipped", "note": f"{missing.name} is not installed"}
    problem = Problem.load(Path(job["problem"]))
    call = partial(adapter.run, problem, **job["settings"])

    loaded, compiled = _peak_bytes(), _compiled_programs()
    (folder / "phase").write_text("call 1")
    first, answer = _timed(call)
    programs = len(compiled)
    warm: list[float] = []
    if job["compiles"] or first < REPEAT_SECONDS:
        while len(warm) < job["warm_calls"] and sum(warm) < REPEAT_SECONDS:
            del answer  # Or two results would count towards the peak.
            (folder / "phase").write_text(f"call {len(warm) + 2}")
            seconds, answer = _timed(call)
            warm.append(seconds)
    peak = _peak_bytes()

    (folder / "phase").write_text("reading")
    np.save(folder / "coef.npy", answer.read_coef())
    return {
        "status": "ok",
        "version": version,
        "first_seconds": first,
        "warm_seconds": statistics.median(warm) if warm else None,
        "calls": 1 + len(warm),
        "programs": programs,
        "loaded_bytes": loaded,
        "peak_bytes": peak,
        "best_lam": float(np.median(answer.best_lam)),
        "converged": answer.converged,
        "fold": answer.fold,
        **{name: float(value) for name, value in answer.checks().items()},
    }


def _compiled_programs() -> list[str]:
    """A list that grows by one whenever JAX, if the library uses it, compiles a program."""
    events: list[str] = []

    def note(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            events.append(event)

    if "jax" in sys.modules:
        sys.modules["jax"].monitoring.register_event_duration_secs_listener(note)
    return events


def _timed(call: Callable[[], Answer]) -> tuple[float, Answer]:
    start = time.perf_counter()
    answer = call()
    seconds = time.perf_counter() - start
    return seconds if answer.seconds is None else answer.seconds, answer


def _peak_bytes() -> int:
    """Linux's high-water mark of resident memory, else 0. ``ru_maxrss`` includes the parent's."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else 0


def main(folder: Path) -> None:
    try:
        outcome = measure(folder)
    except Exception as error:
        if not isinstance(error, MemoryError) and not re.search(
            "out of memory|RESOURCE_EXHAUSTED", str(error), re.IGNORECASE
        ):
            raise
        outcome = {"status": "out of memory", "note": "an allocation failed"}
    (folder / "outcome.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
