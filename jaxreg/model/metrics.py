"""Weighted scores, for all λ and targets at once. Higher is better."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import log_softmax

from jaxreg.model.families import Likelihood
from jaxreg.runtime.arrays import Host, Tensor, namespace, on_host, weighted_sum
from jaxreg.runtime.programs import staged


class Scored(NamedTuple):
    """Predictions beside the truth. Rows are the last axis, and padding has no weight."""

    eta: Any  # (classes or 1, λ, targets, rows)
    y: Any  # (targets, rows)
    weight: Any  # (targets or 1, rows)

    @property
    def xp(self) -> Any:
        return namespace(self.eta)

    def total(self, values: Tensor) -> Tensor:
        return weighted_sum(values, self.weight)

    def mean(self, values: Tensor) -> Tensor:
        return self.total(values) / self.weight.sum(axis=-1)

    def centred(self, values: Tensor) -> Tensor:
        """Less the mean. Starting from one row's value leaves a constant exactly zero."""
        first = self.weight.argmax(axis=-1).reshape(*[1] * (values.ndim - 2), -1, 1)
        values = values - self.xp.take_along_axis(values, first, axis=-1)
        return values - self.mean(values)[..., None]

    def of_several(self, score: Tensor) -> Tensor:
        """NaN in place of a score that compares rows with each other, where there is just one."""
        return self.xp.where((self.weight > 0).sum(axis=-1) > 1, score, np.nan)

    @property
    def label(self) -> Any:
        return self.eta.argmax(axis=0) if len(self.eta) > 1 else self.eta[0] > 0


# A scorer maps predictions to (λ, targets).
Scorer = Callable[[Scored], Any]


def _accuracy(likelihood: Likelihood, data: Scored) -> Tensor:
    return data.mean(data.label == data.y)


def _bin_sums(places: Tensor, weight: Tensor, size: int) -> Tensor:
    if on_host(places):
        return np.bincount(places.ravel(), weight.ravel(), size)
    return jax.ops.segment_sum(weight.ravel(), places.ravel(), size)


def _running_max(values: Tensor) -> Tensor:
    if on_host(values):
        return np.maximum.accumulate(values, axis=-1)
    return jax.lax.cummax(values, values.ndim - 1)


def _balanced_accuracy(likelihood: Likelihood, data: Scored) -> Tensor:
    xp, codes, classes = data.xp, data.y.astype(int), max(len(data.eta), 2)
    places = codes + classes * xp.arange(len(codes))[:, None]
    totals = _bin_sums(places, xp.broadcast_to(data.weight, codes.shape), classes * len(codes))
    share, totals = totals[places], totals.reshape(-1, classes)
    return data.total((data.label == data.y) / share) / (totals > 0).sum(axis=-1)


def _f1(likelihood: Likelihood, data: Scored) -> Tensor:
    claimed = data.total(data.label + data.y)
    return data.xp.where(claimed > 0, 2 * data.total(data.label * data.y) / claimed, 0)


def _error(likelihood: Likelihood, data: Scored) -> Tensor:
    return likelihood.means(data.eta)[0] - data.y


def _neg_mean_squared_error(likelihood: Likelihood, data: Scored) -> Tensor:
    return -data.mean(_error(likelihood, data) ** 2)


def _neg_root_mean_squared_error(likelihood: Likelihood, data: Scored) -> Tensor:
    return -data.xp.sqrt(-_neg_mean_squared_error(likelihood, data))


def _neg_mean_absolute_error(likelihood: Likelihood, data: Scored) -> Tensor:
    return -data.mean(data.xp.abs(_error(likelihood, data)))


def _neg_loss(likelihood: Likelihood, data: Scored) -> Tensor:
    return -data.mean(likelihood.losses(data.eta, data.y))


def _r2(likelihood: Likelihood, data: Scored) -> Tensor:
    missed = -_neg_mean_squared_error(likelihood, data)
    spread = data.mean(data.centred(data.y) ** 2)
    # A constant target scores 1 if it is hit and 0 otherwise, as in scikit-learn.
    return data.of_several(data.xp.where(spread > 0, 1 - missed / spread, missed == 0))


def _pearson(likelihood: Likelihood, data: Scored) -> Tensor:
    guess, truth = data.centred(likelihood.means(data.eta)[0]), data.centred(data.y)
    spread = data.xp.sqrt(data.total(guess**2)) * data.xp.sqrt(data.total(truth**2))
    return data.of_several(data.xp.where(spread == 0, 0, data.total(guess * truth) / spread))


def _roc_auc(likelihood: Likelihood, data: Scored) -> Tensor:
    """For softmax, the mean over classes of one against the rest. NaN where y has one class."""
    value, y = data.eta, data.y
    positive = y > 0
    if len(value) > 1:
        value = (log_softmax if on_host(value) else jax.nn.log_softmax)(value, axis=0)
        positive = y == data.xp.arange(len(value))[:, None, None, None]
    order = value.argsort(axis=-1)
    value, hits, misses = (
        data.xp.take_along_axis(data.xp.broadcast_to(x, order.shape), order, axis=-1)
        for x in (value, data.weight * positive, data.weight * ~positive)
    )
    # A positive row beats the negative weight below its run of ties, and half of that within it.
    through = misses.cumsum(axis=-1)
    starts = data.xp.diff(value, axis=-1, prepend=-np.inf) != 0
    below = _running_max(data.xp.where(starts, through - misses, 0))
    ends = data.xp.where(data.xp.roll(starts, -1, axis=-1), through, np.inf)
    upto = -_running_max(-ends[..., ::-1])[..., ::-1]
    pairs = hits.sum(axis=-1) * through[..., -1]
    with np.errstate(invalid="ignore"):
        areas = data.xp.where(pairs > 0, (hits * (below + upto)).sum(axis=-1) / 2 / pairs, 0)
        return areas.sum(axis=0) / (pairs > 0).sum(axis=0)


FOR_CLASSES = {
    "accuracy": _accuracy,
    "balanced_accuracy": _balanced_accuracy,
    "roc_auc": _roc_auc,
    "roc_auc_ovr": _roc_auc,
}
FOR_TWO_CLASSES = {"f1": _f1, "neg_brier_score": _neg_mean_squared_error}
FOR_NUMBERS = {
    "r2": _r2,
    "pearson": _pearson,
    "neg_mean_absolute_error": _neg_mean_absolute_error,
    "neg_mean_squared_error": _neg_mean_squared_error,
    "neg_root_mean_squared_error": _neg_root_mean_squared_error,
}


def named(likelihood: Likelihood) -> dict[str, Callable[[Likelihood, Scored], Host]]:
    """The metrics that suit a family."""
    classes, scalar, own = likelihood.classifies, not likelihood.joint, likelihood.measure.metric
    return {
        **(FOR_CLASSES if classes else {}),
        **(FOR_TWO_CLASSES if classes and scalar else {}),
        **({own: _neg_loss} if own else {}),
        **(FOR_NUMBERS if scalar else {}),
    }


def scorer(metric: Any, likelihood: Likelihood, classes: Host | None, weighted: bool) -> Scorer:
    """The scorer for a user's `metric` argument."""
    if callable(metric):
        return _wrap(metric, likelihood, classes, weighted)
    usable = list(functions := named(likelihood))
    if metric not in usable:
        close = difflib.get_close_matches(str(metric), usable, n=1, cutoff=0.75)
        raise ValueError(
            f"metric={metric!r} is not available for the {likelihood.name} family. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Use one of {', '.join(usable)}, or a function of (y_true, y_pred)."
        )
    return np.errstate(all="ignore")(staged(functions[metric], likelihood))


def _wrap(
    metric: Callable[..., Any], likelihood: Likelihood, classes: Host | None, weighted: bool
) -> Scorer:
    """A user's function is called once per λ and target, on what `predict` would return."""
    signature = inspect.signature(metric)
    try:
        signature.bind(None, None, **({"sample_weight": None} if weighted else {}))
    except TypeError:
        wanted = "y_true, y_pred, sample_weight" if weighted else "y_true, y_pred"
        raise TypeError(f"metric must be a function of ({wanted}), not of {signature}.") from None
    soft = classes is None or bool({"y_score", "y_prob", "y_proba"} & signature.parameters.keys())

    def score(data: Scored) -> Host:
        data = jax.device_get(data)
        y = data.y if classes is None else classes[data.y.astype(int)]
        if soft:
            guess = likelihood.means(data.eta)
            guess = np.moveaxis(guess, 0, -1) if likelihood.joint else guess[0]
        else:
            guess = np.take(classes, np.asarray(data.label, int))  # type: ignore[arg-type]
        weight = np.broadcast_to(data.weight, y.shape)
        scores = np.empty(guess.shape[:2])
        for lam, t in np.ndindex(scores.shape):
            kept = weight[t] > 0
            extra = {"sample_weight": weight[t, kept]} if weighted else {}
            scores[lam, t] = metric(y[t, kept], guess[lam, t, kept], **extra)
        return scores

    return score
