"""The results file: one entry per workload and library, each naming the run that measured it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

RESULTS_FILE = Path(__file__).with_name("results.json")
Entry = dict[str, Any]


@dataclass
class Results:
    """``runs[id]`` is a date and hardware. ``entries[workload][library]`` is a measurement."""

    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    entries: dict[str, dict[str, Entry]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def save(self, path: Path) -> None:
        used = {entry["run"] for entries in self.entries.values() for entry in entries.values()}
        runs = {name: run for name, run in self.runs.items() if name in used}
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(asdict(self) | {"runs": runs}, indent=1) + "\n")
        draft.replace(path)

    def record(self, workload: str, library: str, entry: Entry) -> None:
        """Replace the stored entry, unless the new one is only a less patient look at it."""
        entries = self.entries.setdefault(workload, {})
        old = entries.get(library)
        if old and entry["status"] == "skipped":
            return
        if old and entry["status"] == "timeout":
            known = old["first_seconds"] if old["status"] == "ok" else old.get("timeout_seconds", 0)
            if known > entry["timeout_seconds"]:
                return
        entries[library] = entry

    def fastest_peer(self, workload: str, max_error: float | None = None) -> str | None:
        """The quickest peer that finished: however inaccurate, unless ``max_error`` is given."""
        times = {
            library: seconds(entry)
            for library, entry in self.entries.get(workload, {}).items()
            if library != "jaxreg" and entry["status"] == "ok"
            if max_error is None or (entry["error"] is not None and entry["error"] <= max_error)
        }
        return min(times, key=times.__getitem__, default=None)


def seconds(entry: Entry) -> float:
    """The warm time, or the only time of a peer that ran once."""
    return entry["warm_seconds"] or entry["first_seconds"]
