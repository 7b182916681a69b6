"""What a fit tells the user while and after it runs: a progress bar, and warnings."""

import inspect
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from tqdm import tqdm


class ConvergenceWarning(UserWarning):
    """A fit did not reach `tol`. The result's `converged` says which."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep the call."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxreg":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listed(items: Iterable[Any], most: int = 5) -> str:
    """A few items for a message."""
    shown = [repr(item.item() if isinstance(item, np.generic) else item) for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def progress_bar(total: int, progress: bool | None) -> tqdm:
    """By default the bar appears after two seconds, in a terminal or a notebook but not a log."""
    notebook = type(sys.stderr).__module__.startswith("ipykernel")
    hidden = (False if notebook else None) if progress is None else not progress
    return tqdm(
        total=total,
        unit="fit",
        desc="jaxreg",
        disable=hidden,
        delay=0 if progress else 2,
        leave=False,
        miniters=0,
    )
