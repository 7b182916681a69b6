"""The results file: a line of JSON for each case and contender, with its run and its machine."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.case import CORES, Entry

FOLDER = Path(__file__).with_name("results")
Results = dict[str, dict[str, Entry]]  # By "suite/case", and then by contender.


def load(path: Path) -> Results:
    results: Results = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        entry = json.loads(line)
        results.setdefault(entry["case"], {})[entry["contender"]] = entry
    return results


def record(path: Path, entry: Entry) -> None:
    """Store the entry in place of the last, unless that one says more."""
    results = load(path)
    entries = results.setdefault(entry["case"], {})
    if _says_more(entries.get(entry["contender"], {}), entry):
        return
    entries[entry["contender"]] = entry
    lines = [json.dumps(each) + "\n" for case in results.values() for each in case.values()]
    draft = path.with_suffix(".tmp")
    draft.write_text("".join(lines))
    draft.replace(path)


def _says_more(old: Entry, new: Entry) -> bool:
    """A measurement outlasts a skip, and a timeout that is shorter than its own time."""
    known = old.get("first_seconds") or old.get("timeout", 0)
    return known > {"skipped": 0, "timeout": new.get("timeout")}.get(new["status"], known)


def describe_machine(device: str = "") -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.+)", text)
    # A virtual machine may hide the model's name, but not its numbers.
    cpu = f"{found[3]} (family {found[1]}, model {found[2]})" if found else platform.machine()
    memory = f"{psutil.virtual_memory().total / 1e9:.0f} GB"
    hardware = ", ".join(filter(None, [device, cpu, f"{CORES} cores", memory]))
    return f"{hardware}; JAX {version('jax')}, NumPy {version('numpy')}"
