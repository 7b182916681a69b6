"""What one column or term adds to η, and the error of that, for any values of its columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.inputs.tables.parts import FeatureRun, Term, titles_of
from jaxreg.model.families import resolve
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed
from jaxreg.runtime.sizes import at_a_time, batches

# A grid has so many values of one column of numbers, and about so many points for several.
SIDE, POINTS = 100, 900
MOST_COLUMNS = 10
RESULT_COLUMNS = "effect", "low", "high"


def output_of(fit: Fit, output: Any) -> tuple[int, str, Any]:
    """The place of a class or target among a fit's outputs, which of the two it is, and its label.

    The label is None where the fit has one output and no class.
    """
    setup, count = fit._setup, fit.coef[0].size
    if output is None and count == 1:
        return 0, "class", None if setup.many or fit.classes is None else fit.classes[1]
    if not ((joint := resolve(setup.family).joint) or setup.many):
        raise ValueError("output picks a softmax class or a target, but this fit has neither.")
    labels = np.asarray(fit.classes).tolist() if joint else [*(setup.target_names or range(count))]
    kind = "class" if joint else "target"
    if isinstance(output, tuple) or np.ndim(output) == 0:
        if output in labels:
            return labels.index(output), kind, output
        if not joint and isinstance(output, int | np.integer) and 0 <= output < count:
            return int(output), kind, labels[output]
    raise ValueError(f"output must be one of {listed(labels)}, not {output!r}.")


@dataclass
class Effect:
    """One label's features, with their coefficients for one output."""

    encoding: Encoding
    label: Any
    coef: Host
    mean: Host | None = None  # of the features, if it is centred
    root: Host | None = None  # (features, terms): of the coefficients' covariance
    multiple: float = 0  # of its error, for a band

    @staticmethod
    def of(fit: Fit, encoding: Encoding, label: Any, output: int, centre: bool) -> "Effect":
        span = encoding.by_label()[label]
        coef = fit.coef.reshape(len(fit.coef), -1)[span, output].astype(np.float64)
        return Effect(encoding, label, coef, fit._setup.means()[span] if centre else None)

    @cached_property
    def parts(self) -> list[FeatureRun]:
        return [part for part in self.encoding.parts if part.label == self.label]

    @property
    def columns(self) -> list[int]:
        return self.parts[0].columns

    @property
    def term(self) -> Term | None:
        """The smooth or surface, if it is one."""
        own = (term for term in self.encoding.terms if term.margins)
        return next((term for term in own if self.encoding.key_of(term) == self.label), None)

    @property
    def has_lists(self) -> bool:
        return any(self.encoding.columns[j].length for j in self.columns)

    def title(self, j: int) -> str:
        return titles_of([self.encoding.columns[j]], self.encoding.named)[0]

    def at(self, values: Mapping[int, Any]) -> Host:
        """(3, rows): the effect and the ends of its band, for its cleaned columns by number."""
        root = np.zeros((len(self.coef), 0)) if self.root is None else self.root
        weights = np.column_stack([self.coef, root])
        centre = 0 if self.mean is None else self.mean @ weights
        features = self._features(values)
        found = np.empty((3, features.shape[0]))
        for rows in batches(features.shape[0], at_a_time(weights.shape[1])):
            moves = features[rows] @ weights - centre
            reach = self.multiple * np.linalg.norm(moves[:, 1:], axis=1)
            found[:, rows] = moves[:, 0], moves[:, 0] - reach, moves[:, 0] + reach
        return found

    def _features(self, values: Any) -> csr_array:
        made, start = [], 0
        for part in self.parts:
            entries, places = part.make(values)
            made.append((entries, np.broadcast_to(places + start, entries.shape)))
            start += part.width
        entries, places = (np.hstack(each) for each in zip(*made, strict=True))
        starts = np.arange(0, entries.size + 1, entries.shape[1])
        return csr_array((entries.ravel() * 1.0, places.ravel(), starts), (len(entries), start))

    def on_grid(self) -> tuple[dict[str, Any], Host]:
        """Its columns over the training rows' range, the first changing fastest, and `at` there."""
        columns = [self.encoding.columns[j] for j in self.columns]
        count = sum(column.levels is None for column in columns)
        if self.has_lists or count > MOST_COLUMNS:
            raise ValueError(
                f"{self.label!r} is made of too many numbers for a grid of their values. Use "
                "fit.contributions(X, centre=True) for its effect on each row, and interval() for "
                "its coefficients."
            )
        points = int(np.clip(round(POINTS ** (1 / max(count, 1))), 3, SIDE))
        sides = [self._side(j, points) for j in self.columns]
        places = np.indices([len(side) for side in sides[::-1]]).reshape(len(sides), -1)[::-1]
        shown: dict[str, Any] = {}
        values: dict[int, Any] = {}
        for j, column, side, own in zip(self.columns, columns, sides, places, strict=True):
            name = self.title(j) + " (column)" * (self.title(j) in RESULT_COLUMNS)
            if column.levels is None:
                shown[name] = x = side[own]
                values[j] = np.where(gaps := np.isnan(x), column.mean or 0, x), gaps
            else:
                shown[name], values[j] = side[own].tolist(), own
        return shown, self.at(values)

    def _side(self, j: int, points: int) -> Host:
        """A column's levels, or evenly spaced numbers and any far ones. A gap comes last."""
        column = self.encoding.columns[j]
        if column.levels is not None:
            return np.fromiter([*column.levels, *[None] * column.gaps], object)
        margins = {margin.column: margin[1:] for margin in (self.term.margins if self.term else ())}
        span, far = margins.get(j, (column.range, ()))
        assert span is not None
        return np.r_[np.unique(np.r_[np.linspace(*span, points), far]), [np.nan] * column.gaps]
