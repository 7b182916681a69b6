"""Results as Markdown tables."""

from collections.abc import Iterable, Sequence

from benchmarks.libraries import LIBRARIES
from benchmarks.results import Entry, Results, seconds
from benchmarks.workloads import Workload

ACCURATE = 1e-3
MISSING = "–"
NOT_MEASURED = "not measured"


def summary(results: Results, workloads: Sequence[Workload]) -> str:
    """jaxreg's warm call against the fastest peer, the target and the floor."""
    rows = []
    for workload in workloads:
        entries = results.entries.get(workload.name, {})
        ours = entries.get("jaxreg")
        fastest = results.fastest_peer(workload.name)
        accurate = results.fastest_peer(workload.name, ACCURATE)
        target = f"{workload.target:g}×" if workload.target else MISSING
        if workload.target and ours and finished(ours) and fastest:
            met = seconds(entries[fastest]) / seconds(ours) >= workload.target
            target += ", met" if met else ", **missed**"
        rows.append(
            [
                f"`{workload.name}`",
                outcome(ours),
                f"{fastest}, {outcome(entries[fastest])}" if fastest else MISSING,
                _speed_up(ours, entries.get(fastest or "")),
                target,
                f"{_speed_up(ours, entries[accurate])} ({accurate})" if accurate else MISSING,
                times(seconds(ours) / ours["floor_seconds"])
                if ours and finished(ours)
                else MISSING,
            ]
        )
    header = ["Workload", "jaxreg (error)", "Fastest peer (error)", "Speed-up", "Target"]
    header += [f"Over the fastest with error ≤ {_error(ACCURATE)}", "Time ÷ floor"]
    return table(header, rows)


def details(results: Results, workloads: Sequence[Workload]) -> str:
    """Every library on record, on every workload."""
    rows = []
    for workload in workloads:
        entries = results.entries.get(workload.name, {})
        for i, library in enumerate(dict.fromkeys(["jaxreg", *entries])):
            entry = entries.get(library)
            speed_up = _speed_up(entries.get("jaxreg"), entry) if i else ""
            rows.append(["" if i else f"`{workload.name}`", library, *cells(entry), speed_up])
    header = ["Workload", "Library", "First call", "Warm", "Peak memory", "Error", "Chosen λ"]
    return table([*header, "jaxreg's speed-up"], rows)


def scaling(results: Results, workloads: Sequence[Workload]) -> str:
    """How jaxreg's time and memory grow when the job grows tenfold."""
    rows = []
    for workload in workloads:
        entry = results.entries.get(workload.name, {}).get("jaxreg")
        base = results.entries.get(workload.base or "", {}).get("jaxreg")
        if entry is None or not finished(entry):
            rows.append([f"`{workload.name}`", outcome(entry), "", "", "", ""])
            continue
        slower = larger = ""
        if base and finished(base):
            slower = times(seconds(entry) / seconds(base))
            larger = times(_working_bytes(entry) / _working_bytes(base))
        memory = map(gigabytes, (entry["data_bytes"], _working_bytes(entry)))
        rows.append([f"`{workload.name}`", outcome(entry), slower, *memory, larger])
    header = ["Workload", "Warm (error)", "Growth", "Data", "Memory beyond it", "Growth"]
    return table(header, rows)


def libraries(results: Results) -> str:
    versions: dict[str, set[str]] = {name: set() for name in LIBRARIES}
    for entries in results.entries.values():
        for name, entry in entries.items():
            if name in versions and entry.get("version"):
                versions[name].add(entry["version"])
    rows = [
        [name, ", ".join(sorted(versions[name])) or MISSING, library.description]
        for name, library in LIBRARIES.items()
    ]
    return table(["Library", "Version", "Settings"], rows)


def hardware(results: Results) -> str:
    """One line for each machine and day."""
    lines = {
        "- {date}: {cpu}, {cores} cores, {memory_gb} GB, {system}; "
        "Python {python}, JAX {jax}, NumPy {numpy}.".format(date=run["date"], **run["hardware"])
        for run in results.runs.values()
    }
    rates = [
        entries["jaxreg"]["matmul_flops"] / 1e9
        for name, entries in results.entries.items()
        if "matmul_flops" in entries.get("jaxreg", {}) and not name.endswith("float32")
    ]
    rate = [f"- Matrix products in float64: up to {max(rates):.0f} GFLOP/s."] if rates else []
    return "\n".join([*sorted(lines), *rate])


def cells(entry: Entry | None) -> list[str]:
    if entry is None or not finished(entry):
        return [outcome(entry), "", "", "", ""]
    return [
        duration(entry["first_seconds"]),
        duration(entry["warm_seconds"]) if entry["warm_seconds"] else "run once",
        gigabytes(entry["peak_bytes"]),
        _accuracy(entry),
        f"{float(format(entry['best_lam'], '.3g')):,.10g}",
    ]


def outcome(entry: Entry | None) -> str:
    if entry is None:
        return NOT_MEASURED
    if not finished(entry):
        return f"{entry['status']}: {entry['note']}"
    return f"{duration(seconds(entry))} ({_accuracy(entry)})"


def _speed_up(ours: Entry | None, peer: Entry | None) -> str:
    """A dagger marks a ratio of times from two runs."""
    if ours is None or peer is None or not finished(ours):
        return MISSING
    dagger = "" if ours["run"] == peer["run"] else "†"
    if peer["status"] == "timeout":
        return f"over {times(peer['timeout_seconds'] / seconds(ours))}{dagger}"
    return times(seconds(peer) / seconds(ours)) + dagger if finished(peer) else MISSING


def finished(entry: Entry) -> bool:
    return entry["status"] == "ok"


def _working_bytes(entry: Entry) -> int:
    """The peak, less what the process held once it had its imports and its data."""
    return max(entry["peak_bytes"] - entry["loaded_bytes"], 1)


def _accuracy(entry: Entry) -> str:
    error = "unchecked" if entry["error"] is None else _error(entry["error"])
    return f"{error}, not converged" if entry["converged"] is False else error


def _error(value: float) -> str:
    return f"{value:.0e}".replace("e-0", "e-").replace("e+00", "")


def duration(value: float) -> str:
    return f"{_digits(value * 1e3)} ms" if value < 0.1 else f"{_digits(value)} s"


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"


def times(ratio: float) -> str:
    return f"{_digits(ratio)}×"


def _digits(value: float) -> str:
    return f"{value:,.{0 if value >= 10 else 1 if value >= 1 else 2}f}"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
