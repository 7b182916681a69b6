"""Time jaxreg beside its peers, check the answers, and report on the stored results."""

import argparse
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import report, store
from benchmarks.case import Case, Suite
from benchmarks.runner import ROOT, Runner
from benchmarks.suites import SUITES

DEVICE = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
ENDINGS = (
    "None of jaxreg's runs failed or was cut short.",
    "Something failed.",
    "Nothing failed, but some of jaxreg's runs were skipped or cut short.",
)


def parser() -> argparse.ArgumentParser:
    found = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, add_mode = found.add_argument, found.add_mutually_exclusive_group().add_argument
    add("names", nargs="*", metavar="NAME", help="a suite, or cases such as 'real/reuters-*'")
    add_mode("--list", action="store_true", help="say what would run")
    add_mode("--report", action="store_true", help="print every stored result")
    add_mode("--publish", action="store_true", help="rewrite the docs' tables and pictures")
    add("--quick", action="store_true", help="tiny data, on any device; the times mean nothing")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="only these contenders")
    add("--all-peers", action="store_true", help="add the peers that are known to be slower")
    add("--minutes", type=positive, help="the time limit of the run")
    add("--timeout", type=positive, help="seconds for one call (default: 600, less on a GPU)")
    add("--output", type=Path, default=store.FOLDER, help="default: benchmarks/results")
    return found


def positive(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def select(names: list[str], only: list[str], all_peers: bool) -> list[Suite]:
    """The suites that are named, in the registry's order, with just the chosen cases."""
    names = names or [suite.name for suite in SUITES.values() if not suite.on_request]
    wanted = set()
    for name in names:
        suite, _, pattern = name.partition("/")
        if suite not in SUITES:
            raise ValueError(f"no suite is called {suite!r}: choose from {', '.join(SUITES)}")
        known = [case.name for case in SUITES[suite].cases]
        if not (found := [case for case in known if fnmatchcase(case, pattern or "*")]):
            raise ValueError(f"no case matches {name!r}: choose from {', '.join(known)}")
        wanted |= {(suite, case) for case in found}

    def narrowed(case: Case) -> Case:
        pool = case.contenders | (case.slower if all_peers else {})
        kept = {label: pool[label] for label in pool if any(fnmatchcase(label, x) for x in only)}
        return case._replace(contenders=kept)

    chosen = []
    for suite in SUITES.values():
        cases = [narrowed(case) for case in suite.cases if (suite.name, case.name) in wanted]
        if cases := [case for case in cases if case.contenders]:
            chosen.append(suite._replace(cases=cases))
    if not chosen:
        raise ValueError(f"no contender of these cases matches {' '.join(only)!r}: see --list")
    return chosen


def find_card() -> str:
    """The name of JAX's GPU, asked of another process, since one that starts JAX keeps the card."""
    found = subprocess.run([sys.executable, "-c", DEVICE], stdout=subprocess.PIPE, text=True)
    if found.returncode:
        sys.exit("JAX could not start, so nothing was run.")
    platform, kind = found.stdout.splitlines()[-1].split(" ", 1)
    if platform != "gpu":
        sys.exit(
            f"No GPU: JAX's default device is {kind!r}, so nothing was run. Install the 'cuda13' "
            "extra on a machine with an NVIDIA card, or rehearse the steps with --quick."
        )
    return kind


def run(suites: list[Suite], options: argparse.Namespace, path: Path) -> int:
    """Measure, store and print. The result is the exit status, an index of `ENDINGS`."""
    minutes = options.minutes or sum(suite.limit_minutes for suite in suites)
    runner = Runner(
        path.with_name("logs"), options.quick, options.timeout, time.monotonic() + 60 * minutes
    )
    on_card = any(suite.needs_gpu for suite in suites) and not options.quick
    stamp = {
        "run": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}",
        "machine": store.describe_machine(find_card() if on_card else ""),
    }
    statuses = set()
    for suite in suites:
        for case in suite.cases:
            key = f"{suite.name}/{case.name}"
            for label, entry in runner.run(suite, case):
                store.record(path, {"case": key, "contender": label, **entry, **stamp})
                print(f"{key:34}{label:31}{report.progress(entry)}", flush=True)
                if label.startswith("jaxreg"):  # A peer's failure is a result.
                    statuses.add(entry["status"])
    results = store.load(path)
    failed = statuses - {"ok", "skipped", "unfinished"} or report.misses_required(suites, results)
    status = 1 if failed else 2 if statuses - {"ok"} else 0
    print(f"\n{report.summaries(suites, results)}\n\n{ENDINGS[status]}")
    if options.quick:
        print("The data was tiny, so these times and verdicts say nothing of real work.")
    return status


def main(arguments: list[str] | None = None) -> int:
    options = (command := parser()).parse_args(arguments)
    path = options.output / ("quick.jsonl" if options.quick else "results.jsonl")
    try:
        names = options.names or (list(SUITES) if options.list or options.report else [])
        suites = select(names, options.only, options.all_peers)
    except ValueError as error:
        command.error(str(error))
    if (options.report or options.publish) and not path.exists():
        command.error(f"{path} does not exist")
    if options.publish and (options.quick or options.names):
        command.error("--publish takes every stored suite, and no quick results")

    if options.list:
        print(report.listing(suites))
    elif options.report:
        print(report.summaries(suites, store.load(path), details=True))
    elif options.publish:
        report.publish(SUITES, store.load(path), ROOT / "docs")
    else:
        return run(suites, options, path)
    return 0


if __name__ == "__main__":
    # Unwind on a plain kill too, so that no worker is left running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
