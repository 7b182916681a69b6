"""What a fit tells the user while and after it runs: a progress bar, and warnings."""

import inspect
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxreg.runtime.interrupts import check_interrupt

DELAY = 2  # seconds
_HELD: ContextVar[list[Any] | None] = ContextVar("held", default=None)


class ConvergenceWarning(UserWarning):
    """A fit did not reach `tol`. The result's `status` says which, and why."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep the call."""
    if (held := _HELD.get()) is not None:
        held.append((message, category))
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxreg":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def held_back() -> Iterator[list[tuple[str, type[Warning]]]]:
    """Meanwhile, this thread's warnings go into the list."""
    held: list[tuple[str, type[Warning]]] = []
    token = _HELD.set(held)
    try:
        yield held
    finally:
        _HELD.reset(token)


@contextmanager
def naming_data_set(number: int) -> Iterator[None]:
    """An error in the input says which of a batch's data sets it is about."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) in (ValueError, TypeError):
            error.args = (f"Data set {number}: {error}",)
        raise


def listed(items: Iterable[Any], most: int = 5) -> str:
    """A few items for a message."""
    shown = [repr(item.item() if isinstance(item, np.generic) else item) for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


class Progress:
    """A call's progress bar. With `shown` None, it appears after two seconds, but not in a log."""

    def __init__(self, shown: bool | None) -> None:
        self.shown, self._bars = shown, list[_Bar]()

    @contextmanager
    def bar(self, total: int, unit: str) -> Iterator[None]:
        """Within another, it takes that one's place until it ends."""
        self._bars.append(bar := _Bar(total, unit, self.shown))
        try:
            bar.advance(0)
            yield
        finally:
            self._bars.pop().close()

    def advance(self, count: int, unit: str) -> None:
        """Count so many as done, if that is the bar's unit, and let Ctrl-C through."""
        check_interrupt()
        for bar in self._bars[-1:]:
            bar.advance(count * (unit == bar.unit))


class _Bar:
    """tqdm's is not made until it is due, because that takes as long as a small fit."""

    def __init__(self, total: int, unit: str, shown: bool | None) -> None:
        notebook = type(sys.stderr).__module__.startswith("ipykernel")
        self.hidden = (False if notebook else None) if shown is None else not shown
        self.total, self.unit, self.done = total, unit, 0
        self.due, self.caller = time.monotonic() + (0 if shown else DELAY), threading.get_ident()
        self.drawn: Any = None

    def advance(self, count: int) -> None:
        self.done = min(self.done + count, self.total)
        if threading.get_ident() != self.caller or self.hidden or time.monotonic() < self.due:
            return
        if self.drawn is None:
            options = {"unit": self.unit, "desc": "jaxreg", "leave": False, "miniters": 0}
            self.drawn = tqdm(total=self.total, initial=self.done, disable=self.hidden, **options)
        self.drawn.update(self.done - self.drawn.n)

    def close(self) -> None:
        if self.drawn is not None:
            self.drawn.close()
