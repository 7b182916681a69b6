"""What a pandas index says of the rows' order in time."""

import re
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_pandas_series

from jaxreg.runtime.arrays import Host

# Times are in order if, of n steps, those one way outnumber the others by this share, or by so many
# times √n. In a shuffled order the difference has a standard deviation of √(n/3).
IN_ORDER, BEYOND_CHANCE = 0.8, 3
# Series of so many rows have enough shifts of their own for a p-value well under 0.05.
LONG = 30
TIMES = ("datetime64", "datetime", "date", "period", "timedelta64", "timedelta")
# What `read_csv` leaves of a month, date or time. Such text sorts in the order of time.
ISO_8601 = re.compile(r"\d{4}-(0[1-9]|1[0-2])(-[0-3]\d([ T]\d\d:.*)?)?")


def _ranks(index: Any) -> Host | None:
    """Each row's place among the distinct times, and −1 for a gap. None unless they are times."""
    if not (index.dtype.kind in "mM" or index.inferred_type in TIMES):
        text = index.dtype.kind in "OU" and index.dropna().astype(object)
        if text is False or not len(text) or text.inferred_type != "string":
            return None
        if not all(map(ISO_8601.fullmatch, text)):
            return None
    return index.factorize(sort=True)[0]


def is_in_time(value: Any) -> bool:
    """Whether its index, or a level of that, holds times in order.

    Some steps may go back, as where the clocks change or a panel's next series begins. Where the
    levels before it show the series, the steps between those do not count.
    """
    if not (is_pandas_dataframe(value) or is_pandas_series(value)):
        return False
    for level in range(value.index.nlevels):
        if (ranks := _ranks(value.index.get_level_values(level))) is None:
            continue
        steps = np.sign(np.diff(ranks[ranks >= 0]))
        if level:
            restarts = np.diff(np.array(value.index.codes[:level])[:, ranks >= 0]).any(axis=0)
            steps = steps[~restarts] if 2 * restarts.sum() <= len(steps) else steps
        count = np.count_nonzero(steps)
        if abs(steps.sum()) > min(IN_ORDER * count, BEYOND_CHANCE * count**0.5):
            return True
    return False


def panel_of(value: Any) -> Host | None:
    """(2, rows): the numbers of each row's series and time, if the index is a time and a series.

    No series may have two rows at one time. Short series that follow each other are not taken for
    a panel, since they are shifted better as one long series.
    """
    if not is_in_time(value) or value.index.nlevels == 1 or not value.index.is_unique:
        return None
    for level in range(value.index.nlevels):
        if (ranks := _ranks(value.index.get_level_values(level))) is not None:
            series = value.index.droplevel(level).factorize()[0]
            by_time = np.count_nonzero(np.diff(ranks)) < np.count_nonzero(np.diff(series))
            # Where the other levels name each row, they show no series.
            if len(series) >= (2 if by_time else LONG) * (series.max() + 1):
                return np.array([series, ranks])
    return None
