"""What a column is: its origin, its spread, whether it is constant, and where its bulk lies.

Only rows with weight count. Standardising, gaps, knots, kernels and intervals all ask here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.runtime.arrays import F32, F64, Host
from jaxreg.runtime.sizes import in_cache, slices

# Gives every process's item.
Collect = Callable[[Any], list[Any]]
# Fractions that lie within so many roundings of each other are one number, worked out in two ways.
# Float64 has digits to spare for a difference of numbers a thousand times as large.
SINGLE_ROUNDINGS, DOUBLE_ROUNDINGS = 8, 1024
# A value is far if the gap before it is so many times the range of the nearer ones.
FAR_GAP = 2
# Of the distinct values at each end, this share may be far, but at least and at most so many.
FAR_SHARE, FEWEST_FAR, MOST_FAR = 1 / 50, 4, 100


class Summary(NamedTuple):
    """Each column's weighted mean and variance over some rows. A constant's variance is 0."""

    weight: float
    mean: Host
    variance: Host

    @staticmethod
    def about(shift: Host, weight: float, total: Host, squares: Host) -> "Summary":
        """From the weighted sums of X − shift and its square, where `shift` is one of the rows."""
        moved = total / (weight or 1)
        # A spread too small to square is not a constant: keep it, for `Design` to refuse.
        least = (total != 0) * 1e-300
        return Summary(weight, shift + moved, np.maximum(squares / (weight or 1) - moved**2, least))

    def merge(self, other: "Summary") -> "Summary":
        heavy, light = (self, other) if self.weight >= other.weight else (other, self)
        weight, gap = self.weight + other.weight, light.mean - heavy.mean
        share = light.weight / (weight or 1)
        variance = (1 - share) * (heavy.variance + share * gap * gap) + share * light.variance
        return Summary(weight, heavy.mean + share * gap, variance)

    def faint(self) -> Host:
        """The columns whose spread is so small beside their mean that it may be rounding."""
        limit = SINGLE_ROUNDINGS * np.finfo(F32).eps * np.abs(self.mean)
        return np.flatnonzero((self.variance > 0) & (np.sqrt(self.variance) <= limit))


def summarise(X: Host, weight: Host) -> Summary:
    shift = np.asarray(X[weight.argmax()], np.float64)
    total, squares = np.zeros((2, X.shape[1]))
    for rows in slices(len(X), in_cache(X.shape[1])):
        moved = X[rows] - shift
        total += weight[rows] @ moved
        squares += weight[rows] @ np.square(moved, out=moved)
    return Summary.about(shift, weight.sum(), total, squares)


@np.errstate(over="ignore", invalid="ignore")
def are_constant(values: Host, collect: Collect) -> Host:
    """Whether each column of `values` is one number, but for rounding.

    The values show their precision, whatever type they have been cast to. Whole numbers are exact.
    """
    values = values.astype(F64, copy=False)
    own = (
        values.max(axis=0, initial=-np.inf),
        -values.min(axis=0, initial=np.inf),
        (values != values.astype(F32)).any(axis=0),
        (values % 1 != 0).any(axis=0),
    )
    high, minus_low, double, fractions = np.max(collect(np.array(own)), axis=0)
    shares = DOUBLE_ROUNDINGS * np.finfo(F64).eps, SINGLE_ROUNDINGS * np.finfo(F32).eps
    return high + minus_low <= np.where(double, *shares) * fractions * np.abs(high)


def bulk(values: Host, collect: Collect) -> tuple[tuple[float, float], list[float]]:
    """The range of a column without its few far values, and those values, rising."""
    own, enough = np.unique(values), int(MOST_FAR / FAR_SHARE)
    own = np.delete(own, slice(enough, max(len(own) - enough, enough)))
    ranked = np.unique(np.concatenate(collect(own))).astype(F64)
    last = len(ranked) - 1
    few = int(np.clip(FAR_SHARE * len(ranked), FEWEST_FAR, MOST_FAR))
    low = min(few, len(ranked) // 5) * (len(ranked) >= 10)
    high = last - low
    while True:
        reach = FAR_GAP * (ranked[high] - ranked[low])
        if low > 0 and ranked[low] - ranked[low - 1] <= reach:
            low -= 1
        elif high < last and ranked[high + 1] - ranked[high] <= reach:
            high += 1
        else:
            far = np.delete(ranked, slice(low, high + 1))
            return (float(ranked[low]), float(ranked[high])), far.tolist()
