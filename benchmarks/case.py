"""The records that describe a benchmark, and the problem that most cases pose.

A peer's own environment imports this module, so it needs nothing but NumPy.
"""

import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

Entry = dict[str, Any]  # One contender's stored result on one case.
ACCURACY = 1e-6  # jaxreg's default tolerance in float64.
BASE = "jaxreg-base"  # The name under which a case sees jaxreg's entry on its `base`.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Unavailable(Exception):
    """The data or a peer is not on this machine. The message goes into the report."""


def require(name: str) -> ModuleType:
    """Import a module whose package may not be installed. Any other failure is an error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as missing:
        if missing.name != name.partition(".")[0]:
            raise
        raise Unavailable(f"{missing.name} is not installed") from None


class Problem(NamedTuple):
    """A model to cross-validate. `options` are further keywords of `jaxreg.cross_validate`."""

    family: Any
    X: Any
    y: Any
    folds: np.ndarray | None = None  # A label for each row, or None for leave-one-out.
    lams: np.ndarray | None = None  # Ascending, or None for each library's own grid.
    options: dict[str, Any] = {}

    @property
    def outputs(self) -> int:
        """The number of columns of θ: classes or targets."""
        return int(self.y.max()) + 1 if self.family == "softmax" else self.y.size // len(self.y)

    @property
    def probes(self) -> list[int]:
        """Where in `lams` the coefficients are checked: both ends and the middle."""
        return [0, len(self.lams) // 2, len(self.lams) - 1]

    @property
    def keywords(self) -> dict[str, Any]:
        cv = "loo" if self.folds is None else self.folds
        return {"family": self.family, "cv": cv, **self.options}

    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each fold's training rows and held-out rows."""
        held_out = (self.folds == fold for fold in np.unique(self.folds))
        return [(np.flatnonzero(~rows), np.flatnonzero(rows)) for rows in held_out]


class Answer(NamedTuple):
    """What one timed call found."""

    lam: Any = None
    coef: Callable[[], np.ndarray] | None = None  # Called by the check, outside the timing.
    model: Any = None
    figures: dict[str, Any] = {}  # Stored as they are.
    seconds: float | None = None  # From a peer that runs in another program and times itself.


class Contender(NamedTuple):
    """One library at one setting. Its name starts with "jaxreg" unless it is a peer."""

    run: Callable[[Any], Answer]  # The timed call.
    needs: tuple[str, ...] = ()  # Modules to import first. It is skipped if one is missing.
    prepare: Callable[[Any], Any] | None = None  # Turns the data into `run`'s argument, untimed.
    compiles: bool = False  # Its warm call is timed however slow its first was.
    checked: bool = True  # Whether the case's check applies to its answer.
    python: str = ""  # The variable that may name another environment's Python.
    environment: dict[str, str] = {}
    timeout: float = 600


class Target(NamedTuple):
    """A figure of jaxreg's must be at most `limit`.

    With `of`, the limit is a multiple of the least such figure among the contenders whose names
    start so, and which `admits` accepts. An empty `of` means the peers.
    """

    label: str
    figure: str
    limit: float
    of: str | None = None
    plus: float = 0
    admits: Callable[[Entry, Entry], bool] = lambda ours, theirs: True
    required: bool = False  # A miss fails the run.


def faster(times: float, figure: str = "first_seconds", of: str = "", **rest: Any) -> Target:
    """The target of a speed-up."""
    return Target(f"{times:.2g}×", figure, 1 / times, of)._replace(**rest)


class Case(NamedTuple):
    """One comparison. Its data, check and contenders are pickled, so none may be a lambda."""

    name: str
    data: Callable[[bool], Any]  # Its argument asks for tiny data.
    contenders: dict[str, Contender]
    check: Callable[[Any, Answer], dict[str, Any]] | None = None  # Gives further figures.
    targets: tuple[Target, ...] = ()
    tolerance: float = ACCURACY  # With a larger "error" figure, jaxreg's answer is wrong.
    warm_calls: int = 5
    slower: dict[str, Contender] = {}  # Peers that run only with --all-peers.
    base: str = ""  # The suite's case that is a tenth of this one.


class Mean(NamedTuple):
    """A target for the geometric mean of the speed-ups on several cases."""

    label: str
    cases: tuple[str, ...]
    figure: str
    times: float


class Suite(NamedTuple):
    """Cases that share a table, whose `columns` are keys of `report.COLUMNS`."""

    name: str
    title: str
    minutes: float  # Roughly, on two cores.
    cases: list[Case]
    columns: tuple[str, ...]
    clock: str = "first_seconds"  # Or "seconds": the warm time, or that of a single call.
    versus: str = ""  # How the names of the peers in the table's speed-up start.
    means: tuple[Mean, ...] = ()
    on_request: bool = False  # It runs only if named.
    needs_gpu: bool = False
    limit_minutes: float = float("inf")
