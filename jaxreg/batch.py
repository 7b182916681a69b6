"""`Batch`: the results of one call on many data sets."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreg.holders import HasBest
from jaxreg.inputs.data_sets import DataSets
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import naming_data_set
from jaxreg.runtime.shown import VIEWS, Shown

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(eq=False, repr=False)
class Batch(Shown):
    """`batch[i]` is the result that the same call gives on data set i alone.

    Each array has a leading axis of data sets, and is None where the call has no such value.

    Attributes:
        batch_axis: The axis of X that runs over the data sets, from 0.
        best_lam, test_loss, test_score, test_lam: Those of each `CrossValidation`.
        best_loss, best_score: Its `mean_loss` and `mean_score` at `best_lam`.
        coef, intercept: Those of each fit, sweep or `best`.
        converged: (sets[, targets]): whether every fit did, at any λ and in any fold.
        status: Like `converged`: the code of `Status` for one that did not.
    """

    _results: list[Any]
    batch_axis: int

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __getitem__(self, i: int) -> Any:
        if np.ndim(i) or not hasattr(i, "__index__"):
            raise TypeError(f"batch[i] takes one position, not {i!r}.")
        if not -len(self) <= i < len(self):
            raise IndexError(f"The batch has {len(self)} data sets, and none at position {i}.")
        return self._results[operator.index(i)]

    def _each(self, name: str) -> Host | None:
        values = [getattr(result, name, None) for result in self]
        return None if values[0] is None else np.array(values)

    def _at_best(self, name: str) -> Host | None:
        if getattr(self[0], name, None) is None:
            return None

        def one(result: Any) -> Host:
            curve = getattr(result, name)
            place = (result.lams[:, None] == result.best_lam).argmax(axis=0)
            return curve[place, np.arange(curve.shape[1])] if curve.ndim > 1 else curve[place[0]]

        return np.array(list(map(one, self)))

    @cached_property
    def best_lam(self) -> Host | None:
        return self._each("best_lam")

    @cached_property
    def best_loss(self) -> Host | None:
        return self._at_best("mean_loss")

    @cached_property
    def best_score(self) -> Host | None:
        return self._at_best("mean_score")

    @cached_property
    def test_lam(self) -> Host | None:
        return self._each("test_lam")

    @cached_property
    def test_loss(self) -> Host | None:
        return self._each("test_loss")

    @cached_property
    def test_score(self) -> Host | None:
        return self._each("test_score")

    @cached_property
    def status(self) -> Host:
        def one(result: Any) -> Host:
            parts = (x for x in (result, getattr(result, "sweep", None)) if x is not None)
            targets = np.shape(result.status)[-1:] if result._setup.many else ()
            return np.concatenate([np.reshape(x.status, (-1, *targets)) for x in parts]).max(axis=0)

        return np.array(list(map(one, self)), np.int8)

    @property
    def converged(self) -> Host:
        return self.status == 0

    @property
    def coef(self) -> Host:
        return np.array([model.coef for model in self._models()])

    @property
    def intercept(self) -> Host:
        return np.array([model.intercept for model in self._models()])

    def _models(self) -> list[Any]:
        models = [result.best if isinstance(result, HasBest) else result for result in self]  # type: ignore[attr-defined]
        if models[0] is None:
            raise ValueError("This batch has no models, since it was made with refit=False.")
        if not isinstance(models[0], Fit) and len(set(map(len, models))) > 1:
            raise ValueError("The data sets' grids differ in length. Use batch[i], or give lams.")
        return models

    def _applied(self, method: str, X: Any, *args: Any, **options: Any) -> Host:
        if isinstance(X, jax.core.Tracer):
            raise TypeError("X is traced. Use one data set's model, or the batch's coef.")
        models = self._models()
        if len(sets := DataSets(X, self.batch_axis)) != len(self):
            raise ValueError(
                f"X has {len(sets)} data sets along axis {self.batch_axis}, but the batch has "
                f"{len(self)}."
            )
        found = []
        for i, model in enumerate(models):
            with naming_data_set(i):
                found.append(getattr(model, method)(sets[i], *args, **options))
        return np.array(found)

    def decision_function(self, X: Any, *, offset: Any = None) -> Host:
        """Each data set's η, for an X with the axes of the one that was fitted."""
        return self._applied("decision_function", X, offset=offset)

    def predict(self, X: Any, *, offset: Any = None) -> Host:
        """(sets, rows[, targets]): each data set's labels or means."""
        return self._applied("predict", X, offset=offset)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Host:
        """(sets, rows, classes)."""
        return self._applied("predict_proba", X, offset=offset)

    def score(
        self, X: Any, y: Any, metric: Any = None, *, sample_weight: Any = None, offset: Any = None
    ) -> Host:
        """(sets[, targets]): each data set's, as `Fit.score` gives it."""
        return self._applied("score", X, y, metric, sample_weight=sample_weight, offset=offset)

    def plot(self, ax: Axes | None = None, **options: Any) -> Axes:
        """The score along the data sets. The options are those of `plots.by_data_set`."""
        return VIEWS["plot"]("by_data_set", self, ax, **options)
