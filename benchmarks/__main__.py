"""Time jaxreg and its peers, each in a fresh process, and store the results."""

import argparse
import signal
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import machine, tables
from benchmarks.libraries import LIBRARIES
from benchmarks.results import RESULTS_FILE, Results
from benchmarks.runner import Plan, Runner
from benchmarks.supervisor import Limits
from benchmarks.workloads import SUITES, WORKLOADS, Workload

QUICK_SECONDS, QUICK_PEER_SECONDS = 170, 8
EPILOG = f"""\
suites: {", ".join(SUITES)}
libraries: {", ".join(LIBRARIES)}

environment:
  JAXREG_ADELIE_PYTHON  the Python of an environment that has adelie
  JAXREG_RSCRIPT        an Rscript that has glmnet (default: the one on the PATH)
  JAXREG_DATA           a folder that holds spambase.csv
"""


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--workloads",
        nargs="+",
        default=["main"],
        metavar="NAME",
        help="workloads, suites or patterns such as 'ridge-*' (default: main)",
    )
    what.add_argument("--quick", action="store_true", help="smaller data, in three minutes")
    what.add_argument("--smoke", action="store_true", help="tiny data, to see that it all runs")
    add = parser.add_argument
    add("--libraries", nargs="+", default=["*"], metavar="NAME", help="names, patterns or 'peers'")
    add("--fastest", action="store_true", help="of the peers, only the fastest on record")
    add("--timeout", type=float, default=600, help="seconds for one call (default: 600)")
    add("--memory", type=float, help="GB for one library (default: half the machine's)")
    add("--output", type=Path, help="default: the stored results, or none for --quick and --smoke")
    add("--list", action="store_true", help="say what would run, and stop")
    options = parser.parse_args(arguments)

    if options.quick or options.smoke:
        options.workloads = ["quick" if options.quick else "smoke"]
    elif options.output is None:
        options.output = RESULTS_FILE
    for pattern in options.workloads:
        if not any(_is_workload(pattern, workload) for workload in WORKLOADS.values()):
            parser.error(f"no workload matches {pattern!r}: choose from {', '.join(WORKLOADS)}")
    for pattern in options.libraries:
        if not any(_is_library(pattern, name) for name in LIBRARIES):
            parser.error(f"no library matches {pattern!r}: choose from {', '.join(LIBRARIES)}")
    if options.timeout <= 0 or (options.memory is not None and options.memory <= 0):
        parser.error("--timeout and --memory must be positive")
    return options


def plan(options: argparse.Namespace, stored: Results) -> Plan:
    steps = []
    for workload in WORKLOADS.values():
        if not any(_is_workload(pattern, workload) for pattern in options.workloads):
            continue
        peers = workload.peers
        if options.fastest and (fastest := stored.fastest_peer(workload.name)):
            peers = (fastest,)
        libraries = {
            name: LIBRARIES[name]
            for name in ("jaxreg", *peers)
            if any(_is_library(pattern, name) for pattern in options.libraries)
        }
        if libraries:
            steps.append((workload, libraries))
    return steps


def _is_workload(pattern: str, workload: Workload) -> bool:
    return pattern == workload.suite or fnmatchcase(workload.name, pattern)


def _is_library(pattern: str, name: str) -> bool:
    return name != "jaxreg" if pattern == "peers" else fnmatchcase(name, pattern)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    steps = plan(options, Results.load(RESULTS_FILE))
    if not steps:
        sys.exit("None of these libraries is asked any of these workloads: see --list.")
    if options.list:
        for workload, libraries in steps:
            print(f"{workload.name:28}{' '.join(libraries)}")
        return 0
    limits = Limits(options.timeout)
    if options.memory:
        limits = limits._replace(bytes=options.memory * 1e9)
    if options.quick:
        deadline = time.monotonic() + QUICK_SECONDS
        limits = limits._replace(deadline=deadline, peer_seconds=QUICK_PEER_SECONDS, warm_calls=1)
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(options.output or Path(folder, "results.json"), limits, machine.describe())
        runner.run(steps)
        print(f"\n{tables.summary(Results.load(runner.path), [step[0] for step in steps])}")
    return 0 if runner.jaxreg_finished else 1


if __name__ == "__main__":
    # Unwind on a plain kill too, so that no worker is left running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
