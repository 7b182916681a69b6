"""Stored results as Markdown tables, with a verdict on each target."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.case import BASE, Case, Entry, Suite, Target
from benchmarks.store import Results

ACCURATE = 1e-3  # A peer with a larger error is marked as rough.
REGION = re.compile(r"(<!-- benchmarks:([\w-]+) -->).*?(<!-- /benchmarks:\2 -->)", re.DOTALL)


def duration(value: float) -> str:
    return f"{_digits(value * 1e3)} ms" if value < 0.1 else f"{_digits(value)} s"


def times(ratio: float) -> str:
    return f"{_digits(ratio)}×"


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"


def _digits(value: float) -> str:
    return f"{value:,.{0 if value >= 10 else 1 if value >= 1 else 2}f}"


def _error(value: float) -> str:
    return f"{value:.0e}".replace("e-0", "e-").replace("e+00", "")


def _with_derived(entry: Entry) -> Entry:
    """The entry of a finished run, with the figures that follow from its own."""
    seconds = entry["warm_seconds"] or entry["first_seconds"]
    derived = {"seconds": seconds, "added_bytes": entry["peak_bytes"] - entry["loaded_bytes"]}
    if entry.get("private_bytes"):
        derived["added_private_bytes"] = entry["private_bytes"] - entry["loaded_private_bytes"]
    if "floor_seconds" in entry:
        derived["over_floor"] = seconds / entry["floor_seconds"]
    return entry | derived


class Row:
    """One case's stored results. Only those in `done` are compared, so a wrong one wins nothing."""

    def __init__(self, suite: Suite, case: Case, results: Results) -> None:
        self.suite, self.case = suite, case
        self.stored = results.get(f"{suite.name}/{case.name}", {})
        base = results.get(f"{suite.name}/{case.base}", {}).get("jaxreg")
        entries = self.stored | ({BASE: base} if base else {})
        names = [x for x in case.contenders | entries if entries.get(x, {}).get("status") == "ok"]
        self.done = {name: _with_derived(entries[name]) for name in names}
        self.ours = self.done.get("jaxreg", {})
        self.peer = self.best(suite.clock, suite.versus)

    def best(
        self, figure: str, prefix: str, admits: Callable = lambda ours, theirs: True
    ) -> str | None:
        """Who has the least figure, of those named so. An empty prefix means the peers."""
        names = [
            name
            for name, entry in self.done.items()
            if (name.startswith(prefix) if prefix else not name.startswith("jaxreg"))
            if entry.get(figure) is not None and admits(self.ours, entry)
        ]
        return min(names, key=lambda name: self.done[name][figure], default=None)

    def ratio(self, figure: str, other: str | None) -> float | None:
        return self.done[other][figure] / self.ours[figure] if self.ours and other else None

    def meets(self, target: Target) -> bool | None:
        """None if a figure that the verdict needs was not measured."""
        if self.ours.get(target.figure) is None:
            return None
        unit = 1
        if target.of is not None:
            if not (other := self.best(target.figure, target.of, target.admits)):
                return None
            unit = self.done[other][target.figure]
        return self.ours[target.figure] <= target.limit * unit + target.plus


def _verdict(met: bool | None) -> str:
    return "not judged" if met is None else "met" if met else "**missed**"


def _verdicts(row: Row) -> str:
    groups: dict[str, list[str]] = {}
    for target in row.case.targets:
        groups.setdefault(_verdict(row.meets(target)), []).append(target.label)
    return "; ".join(f"{', '.join(labels)}: {word}" for word, labels in sorted(groups.items()))


def _named(row: Row, name: str | None) -> str:
    entry = row.done.get(name)
    return f"{entry.get('setting', name)} {duration(entry[row.suite.clock])}" if entry else ""


def _others(row: Row) -> str:
    names = [x for x in row.done if x not in ("jaxreg", row.peer, BASE)]
    names = [x for x in names if not (row.suite.versus and x.startswith(row.suite.versus))]
    return ", ".join(_named(row, name) for name in names)


def _speed_up(row: Row, figure: str = "", **among: Callable) -> str:
    """A dagger marks a ratio of times from two runs."""
    figure = figure or row.suite.clock
    other = row.best(figure, row.suite.versus, **among)
    if (ratio := row.ratio(figure, other)) is None:
        return ""
    return times(ratio) + "†" * (row.ours["run"] != row.done[other]["run"])


def is_accurate(ours: Entry, theirs: Entry) -> bool:
    return theirs.get("error", 1) <= ACCURATE


def _growth(row: Row, figure: str) -> str:
    base = row.done.get(BASE, {}).get(figure, 0)
    return times(row.ours[figure] / base) if row.ours and base > 0 else ""


def _figure(key: str, show: Callable, *, of: Callable = lambda row: ["jaxreg"]) -> Callable:
    """A column that shows one figure, of each contender that `of` names."""

    def cell(row: Row) -> str:
        values = (row.done.get(name, {}).get(key) for name in of(row))
        return ", ".join(show(value) for value in values if value is not None)

    return cell


def _pair(row: Row) -> list[str | None]:
    return ["jaxreg", row.peer]


def _each(row: Row, figure: str) -> str:
    found = {name: x[figure] for name, x in row.done.items() if figure in x and name != BASE}
    return ", ".join(f"{name} {value:.5g}".removeprefix("jaxreg ") for name, value in found.items())


def _change(key: str) -> Callable:
    return _figure(key, "{:+.1%}".format, of=lambda row: row.done)


COLUMNS: dict[str, tuple[str, Callable[[Row], str]]] = {
    "ours": ("jaxreg", lambda row: duration(row.ours[row.suite.clock]) if row.ours else ""),
    "error": ("Error", _figure("error", _error, of=_pair)),
    "peer": ("Fastest peer", lambda row: _named(row, row.peer)),
    "others": ("Others", _others),
    "speed-up": ("Speed-up", _speed_up),
    "warm speed-up": ("Warm", partial(_speed_up, figure="seconds")),
    "accurate": ("Over an accurate peer", partial(_speed_up, admits=is_accurate)),
    "first": ("First call", _figure("first_seconds", duration)),
    "floor": ("÷ floor", _figure("over_floor", times)),
    "loss": ("Loss", _figure("loss", "{:.4g}".format, of=_pair)),
    "losses": ("Loss", partial(_each, figure="loss")),
    "new loss": ("On new rows", partial(_each, figure="new_loss")),
    "deviances": ("Deviance", partial(_each, figure="loss")),
    "curve errors": ("Error in the curves", partial(_each, figure="new_loss")),
    "coverage": ("Bands cover", _figure("coverage", "{:.1%}".format)),
    "memory": ("Peak memory", _figure("peak_bytes", gigabytes)),
    "private": ("Outside the page cache", _figure("private_bytes", gigabytes)),
    "added private": ("Of that, added", _figure("added_private_bytes", gigabytes)),
    "growth": ("Growth", partial(_growth, figure="seconds")),
    "memory growth": ("Of added memory", partial(_growth, figure="added_bytes")),
    "passed": ("Tests passed", _figure("passed", str)),
    "alike": ("Alike", _change("alike")),
    "at random": ("At random", _change("at_random")),
    "a tenth": ("A tenth", _change("a_tenth")),
    "alo error": ("Error at the best λ", _figure("error_at_best", "{:+.3%}".format)),
    "alo worst": ("Worst error", _figure("worst", lambda x: f"{x[0]:+.2%} at λ = {x[1]:.2g}")),
    "alo lams": ("Best λ: loo, alo", _figure("lams", lambda x: f"{x[0]:.3g}, {x[1]:.3g}")),
    "alo regret": ("Extra loss", _figure("regret", "{:.2%}".format)),
    "rmse": ("Root mean squared error", _figure("rmse", "{:.3f}".format)),
    "programs": ("Programs", _figure("card_programs", str)),
    "compiling": ("Compiling", _figure("compile_seconds", duration)),
    "card held": ("Memory that stays", _figure("held_bytes", gigabytes)),
    "card peak": ("At most", _figure("card_bytes", gigabytes)),
    "targets": ("Targets", _verdicts),
}
DETAILS = {
    "version": str,
    "setting": str,
    "first_seconds": duration,
    "warm_seconds": duration,
    "peak_bytes": gigabytes,
    "programs": str,
    "lam": "{:.3g}".format,
    "error": _error,
    "loss": "{:.5g}".format,
}


def table(header: list[str], rows: list[list[str]]) -> str:
    """Without the columns that are empty."""
    kept = [i for i in range(len(header)) if any(row[i] for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line[i] for i in kept)} |" for line in lines)


def summary(suite: Suite, results: Results) -> str:
    """The suite's table, and below it what did not finish, and the machine."""
    rows = [Row(suite, case, results) for case in suite.cases]
    headers, cells = zip(*(COLUMNS[name] for name in (*suite.columns, "targets")), strict=True)
    lines = [[f"`{row.case.name}`", *(cell(row) for cell in cells)] for row in rows]
    notes = [*_means(suite, rows), *_unfinished(rows), *_machines(rows)]
    return f"{table(['Case', *headers], lines)}\n\n" + "\n".join(f"- {note}." for note in notes)


def _means(suite: Suite, rows: list[Row]) -> Iterator[str]:
    for mean in suite.means:
        own = [row for row in rows if row.case.name in mean.cases]
        ratios = [row.ratio(mean.figure, row.best(mean.figure, suite.versus)) for row in own]
        if len(own) == len(mean.cases) and all(ratios):
            found = statistics.geometric_mean(ratios)
            yield f"{mean.label}: {times(found)}. {mean.times:g}×: {_verdict(found >= mean.times)}"


def _unfinished(rows: list[Row]) -> Iterator[str]:
    cases: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for name in row.case.contenders | row.stored:
            if name not in row.done:
                outcome = progress(row.stored[name]) if name in row.stored else "not measured"
                cases.setdefault((name, outcome), []).append(f"`{row.case.name}`")
    for (name, outcome), names in cases.items():
        where = "every case" if len(names) == len(rows) else ", ".join(names)
        yield f"{name} on {where}: {outcome}"


def _machines(rows: list[Row]) -> Iterator[str]:
    days: dict[str, set[str]] = {}
    for entry in (entry for row in rows for entry in row.done.values()):
        days.setdefault(entry["machine"], set()).add(entry["run"].split()[0])
    for machine, dates in days.items():
        yield f"{', '.join(sorted(dates))}: {machine}"


def _figures(entry: Entry) -> list[str]:
    return ["" if entry.get(key) is None else show(entry[key]) for key, show in DETAILS.items()]


def _headers() -> list[str]:
    return [re.sub("_(seconds|bytes)$", "", key) for key in DETAILS]


def progress(entry: Entry) -> str:
    if entry["status"] != "ok":
        return f"{entry['status']} ({entry['note']})"
    pairs = zip(_headers(), _figures(entry), strict=True)
    return ", ".join(f"{header} {cell}" for header, cell in pairs if cell)


def _details(suite: Suite, results: Results) -> str:
    rows = [
        [f"`{case.name}`", name, entry["status"], *_figures(entry)]
        for case in suite.cases
        for name, entry in Row(suite, case, results).stored.items()
    ]
    return table(["case", "contender", "status", *_headers()], rows)


def summaries(suites: Iterable[Suite], results: Results, details: bool = False) -> str:
    parts = []
    for suite in suites:
        if any(Row(suite, case, results).stored for case in suite.cases):
            parts += [f"## {suite.name}: {suite.title}", summary(suite, results)]
            parts += [_details(suite, results)] if details else []
    return "\n\n".join(parts)


def misses_required(suites: Iterable[Suite], results: Results) -> bool:
    rows = (Row(suite, case, results) for suite in suites for case in suite.cases)
    return any(row.meets(x) is False for row in rows for x in row.case.targets if x.required)


def listing(suites: Iterable[Suite]) -> str:
    lines = []
    for suite in suites:
        when = ", only if named" * suite.on_request
        lines.append(f"{suite.name}: {suite.title} (about {suite.minutes:g} min in all{when})")
        lines += [f"  {case.name:28}{' '.join(case.contenders)}" for case in suite.cases]
    return "\n".join(lines)


def fill(page: str, suites: dict[str, Suite], results: Results) -> str:
    """Rewrite each marked region whose suite has results, and leave the others as they are."""

    def replace(region: re.Match[str]) -> str:
        opening, name, closing = region.groups()
        if name not in suites:
            raise ValueError(f"no suite is called {name!r}: choose from {', '.join(suites)}")
        stored = (results.get(f"{name}/{case.name}", {}) for case in suites[name].cases)
        if all(x.get("jaxreg", {}).get("status", "skipped") == "skipped" for x in stored):
            return region[0]
        return f"{opening}\n\n{summary(suites[name], results)}\n\n{closing}"

    return REGION.sub(replace, page)


def publish(suites: dict[str, Suite], results: Results, docs: Path) -> None:
    from benchmarks import chart  # A run does without matplotlib.

    for page in docs.glob("*.md"):
        page.write_text(fill(page.read_text("utf-8"), suites, results), "utf-8")
    for name, draw, file in [
        ("grids", chart.draw_times, "performance.png"),
        ("spectra", chart.draw_spectra, "spectra.png"),
    ]:
        rows = [Row(suites[name], case, results) for case in suites[name].cases]
        if all(row.ours for row in rows):
            draw(rows).savefig(docs / file, dpi=100)
