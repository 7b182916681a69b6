"""Runs each contestant's first call in a process of its own, and prints a table of them."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import machine

# It does the timed work on a job, and gives what checks it and works out its held-out loss.
Contestant = Callable[[Any], Callable[[], float]]
# A contestant whose label starts with one of these is skipped where that is not installed.
OPTIONAL = {"glum": "glum", "himalaya": "himalaya.kernel_ridge"}


def measure(contestant: Contestant, job: Any) -> dict[str, float]:
    start = time.perf_counter()
    loss = contestant(job)
    seconds, status = time.perf_counter() - start, Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s+(\d+)", status.read_text() if status.exists() else "")
    return {"seconds": seconds, "bytes": 1024 * float(peak[1] if peak else "nan"), "loss": loss()}


def main(
    module: str,
    contestants: Mapping[str, Mapping[str, Contestant]],
    load: Callable[[str, str], Any],
    arguments: Sequence[str] | None = None,
) -> None:
    """`load` makes the job for a set and a contestant's label, before the clock starts."""
    parser = argparse.ArgumentParser(prog=module)
    parser.add_argument("--sets", nargs="+", default=list(contestants), choices=contestants)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    if given.one:
        name, label = given.one
        import_module(OPTIONAL.get(label.split(",")[0], "jaxreg"))
        print(json.dumps(measure(contestants[name][label], load(name, label))))
        return
    host = machine.describe()
    print(f"On {host['cores']} cores of {host['cpu']}.\n")
    print("| Data | Call | Seconds | Peak memory | Held-out loss |")
    print("| --- | --- | ---: | ---: | ---: |")
    for name in given.sets:
        for label in contestants[name]:
            if (library := label.split(",")[0]) in OPTIONAL and not find_spec(library):
                continue
            command = [sys.executable, "-m", module, "--one", name, label]
            found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            cells = f"{found['seconds']:.3g} | {found['bytes'] / 1e9:.2f} GB | {found['loss']:.5g}"
            print(f"| `{name}` | {label} | {cells} |", flush=True)
