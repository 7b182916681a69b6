"""Metrics that average over several labels, and so must see all the columns of y at once."""

import warnings
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg.design.memory import check_result
from jaxreg.inputs.metrics.scorers import UNDEFINED, Provenance, Scorer, Sink, scorer
from jaxreg.model.families import Likelihood
from jaxreg.model.metrics import Scored
from jaxreg.runtime.arrays import Host

AVERAGES = ("micro", "macro", "weighted", "samples")
# The functions of `sklearn.metrics` that rank the labels, and the others that take scores.
RANKING = ("label_ranking_average_precision_score", "label_ranking_loss", "coverage_error")
SOFT = (*RANKING, "roc_auc_score", "average_precision_score")


BY_ROW = (
    "averages over the labels of whole rows, and takes one weight for each row. "
    "Use 'f1' or another score for each label."
)


def scorer_for(
    metric: Any, likelihood: Likelihood, classes: Host | None, weighted: bool, labels: int
) -> Scorer:
    """For a y with so many columns."""
    parts = _parts(metric) if likelihood.classifies and labels > 1 else None
    if parts is None:
        return scorer(metric, likelihood, classes, weighted)
    return Average(*parts, likelihood, labels, weighted)


def _parts(metric: Any) -> tuple[str, Any, int] | None:
    """The name, function and sign of a metric of scikit-learn's that averages over labels."""
    name, sign = None, 1
    if isinstance(metric, str) and metric.rpartition("_")[2] in AVERAGES:
        from sklearn.metrics import get_scorer, get_scorer_names

        name, metric = metric, get_scorer(metric) if metric in get_scorer_names() else None
    if hasattr(metric, "_score_func"):  # A scorer offers its function in no other way.
        name, sign = name or repr(metric), metric._sign
        metric = partial(metric._score_func, **metric._kwargs)
    inner, bound = (metric.func, metric.keywords) if isinstance(metric, partial) else (metric, {})
    if not (getattr(inner, "__module__", None) or "").startswith("sklearn.metrics"):
        return None
    if bound.get("average") in AVERAGES or getattr(inner, "__name__", "") in RANKING:
        return name or inner.__name__, partial(inner, **bound), sign
    return None


class Average(Scorer):
    """Each run of `labels` targets is one y, and all of them get its score."""

    def __init__(
        self,
        name: str,
        function: Any,
        sign: int,
        likelihood: Likelihood,
        labels: int,
        weighted: bool,
    ) -> None:
        super().__init__(name)
        self.function, self.sign, self.likelihood = function, sign, likelihood
        self.labels, self.weighted, self.soft = labels, weighted, function.func.__name__ in SOFT

    def __call__(self, data: Scored, origin: Provenance) -> Host:
        scores = np.empty(data.eta.shape[1:3])
        self.into(scores)(data, origin, np.arange(len(scores)))
        return scores

    def into(self, scores: Host) -> Sink:
        """The targets come a few at a time, so their predictions wait until a y is complete."""
        truth: dict[int, Host] = {}
        guesses: dict[tuple[int, int], Host] = {}
        seen = np.zeros(scores.shape, bool)

        def add(data: Scored, origin: Provenance, lams: Host) -> None:
            eta, y, weights = jax.device_get(data)
            weight = weights[0]
            if (weights != weight).any():
                raise ValueError(f"metric={self.name} {BY_ROW}")
            kept = np.flatnonzero(weight)
            kept = kept if self.weighted else np.repeat(kept, weight[kept].astype(int))
            found = self.likelihood.means(eta[..., kept])[0] if self.soft else eta[0][..., kept] > 0
            shape, targets = (self.labels, len(kept)), origin.targets
            check_result(found.itemsize * len(lams) * np.prod(shape), "The metric", "Use fewer λ.")
            for run in np.unique(targets // self.labels).tolist():
                own = targets // self.labels == run
                places, whole = (
                    targets[own] % self.labels,
                    slice(run * shape[0], (run + 1) * shape[0]),
                )
                truth.setdefault(run, np.empty(shape, bool))[places] = y[own][:, kept]
                for lam, guess in zip(lams.tolist(), found, strict=True):
                    guesses.setdefault((lam, run), np.empty(shape, found.dtype))[places] = guess[
                        own
                    ]
                    seen[lam, targets[own]] = True
                    if seen[lam, whole].all():
                        guess = guesses.pop((lam, run))
                        scores[lam, whole] = self._score(truth[run].T, guess.T, weight[kept])

        return add

    def _score(self, y: Host, guess: Host, weight: Host) -> float:
        with warnings.catch_warnings():
            # A large λ predicts no label, of which these would warn for every fold.
            warnings.filterwarnings("ignore", category=UserWarning, module="sklearn")
            try:
                extra = {"sample_weight": weight} if self.weighted else {}
                return self.sign * float(self.function(y, guess, **extra))
            except UNDEFINED as error:
                return self.undefined(error)
