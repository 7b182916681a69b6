"""The fresh process that does one job: ``python -m benchmarks.worker FOLDER``.

The runner leaves the job in the folder. The worker names what it is doing in ``phase``, and leaves
``outcome.json``. A peer's own environment runs it, so it needs nothing but NumPy.
"""

import json
import pickle
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import Answer, Contender, Entry, Unavailable, require

# Calls are repeated until they have taken this long. A slower one with no JIT runs once.
REPEAT_SECONDS = 5.0


def save(thing: Any, path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump(thing, file, protocol=4)  # NumPy 1 cannot read NumPy 2's arrays in protocol 5.


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def make_data(make: Callable[[bool], Any], quick: bool, path: Path, folder: Path) -> Entry:
    save(make(quick), path)
    return {"status": "ok"}


def measure(
    contender: Contender, data_file: Path, check_file: Path | None, warm_calls: int, folder: Path
) -> Entry:
    """Time the contender, and only then load the check, whose imports would count as memory."""
    entry = {"status": "ok", "version": _import(contender.needs)}
    data = load(data_file)
    argument = contender.prepare(data) if contender.prepare else data
    entry |= {"loaded_bytes": _memory("VmRSS"), "loaded_private_bytes": _memory("RssAnon")}

    def timed(number: int) -> tuple[float, Answer]:
        (folder / "phase").write_text(f"call {number}")
        start = time.perf_counter()
        answer = contender.run(argument)
        return answer.seconds or time.perf_counter() - start, answer

    compiled, warm = _compiled_programs(), []
    first, answer = timed(1)
    entry |= {"first_seconds": first, "programs": len(compiled)}
    if contender.compiles or first < REPEAT_SECONDS:
        while len(warm) < warm_calls and sum(warm) < REPEAT_SECONDS:
            del answer  # Or two results would count towards the peak.
            seconds, answer = timed(len(warm) + 2)
            warm.append(seconds)
    entry["warm_seconds"] = statistics.median(warm) if warm else None
    entry["peak_bytes"] = _memory("VmHWM")

    (folder / "phase").write_text("checking")
    if answer.lam is not None:
        entry["lam"] = np.median(answer.lam)
    return entry | answer.figures | (load(check_file)(data, answer) if check_file else {})


def _import(modules: tuple[str, ...]) -> str:
    """Import the modules, and give the version of the first one's package."""
    packages = [sys.modules[require(name).__name__.partition(".")[0]] for name in modules]
    return getattr(packages[0], "__version__", "") if packages else ""


def _compiled_programs() -> list[str]:
    """A list that grows by one whenever JAX, if the contender uses it, compiles a program."""
    events: list[str] = []

    def note(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            events.append(event)

    if "jax" in sys.modules:
        sys.modules["jax"].monitoring.register_event_duration_secs_listener(note)
    return events


def _memory(field: str) -> int:
    """Bytes as Linux gives them, else 0. `ru_maxrss` would include the parent's peak."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else 0


def main(folder: Path) -> None:
    try:
        outcome = load(folder / "job")(folder)
    except Unavailable as reason:
        outcome = {"status": "skipped", "note": str(reason)}
    except Exception as error:
        if not re.search("MemoryError|out of memory|RESOURCE_EXHAUSTED", repr(error), re.I):
            raise
        outcome = {"status": "out of memory", "note": "an allocation failed"}
    (folder / "outcome.json").write_text(json.dumps(outcome, default=lambda x: x.tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
