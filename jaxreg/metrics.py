"""Weighted scores, for all λ and targets at once. Higher is better."""

import difflib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.arrays import Host
from jaxreg.families import Likelihood


class Scored(NamedTuple):
    """Predictions beside the truth. Rows are the last axis, and padding has no weight."""

    eta: Any  # (classes or 1, λ, targets, rows)
    y: Any  # (targets, rows)
    weight: Any  # (targets or 1, rows)

    def total(self, values: Array) -> Array:
        return jnp.where(self.weight > 0, self.weight * values, 0).sum(axis=-1)

    def mean(self, values: Array) -> Array:
        return self.total(values) / self.weight.sum(axis=-1)

    def centred(self, values: Array) -> Array:
        """Less the mean. Starting from one row's value leaves a constant exactly zero."""
        values = values - jnp.where(self.weight > 0, values, -jnp.inf).max(axis=-1, keepdims=True)
        return values - self.mean(values)[..., None]

    def of_several(self, score: Array) -> Array:
        """NaN in place of a score that compares rows with each other, where there is just one."""
        return jnp.where((self.weight > 0).sum(axis=-1) > 1, score, jnp.nan)

    @property
    def label(self) -> Any:
        return self.eta.argmax(axis=0) if len(self.eta) > 1 else self.eta[0] > 0


# A scorer maps predictions to (λ, targets).
Scorer = Callable[[Scored], Any]


def _accuracy(likelihood: Likelihood, data: Scored) -> Array:
    return data.mean(data.label == data.y)


def _balanced_accuracy(likelihood: Likelihood, data: Scored) -> Array:
    codes = data.y.astype(int)
    weight = jnp.broadcast_to(data.weight, codes.shape)
    totals = jax.vmap(partial(jnp.bincount, length=max(len(data.eta), 2)))(codes, weight)
    share = jnp.take_along_axis(totals, codes, axis=1)
    return data.total((data.label == data.y) / share) / (totals > 0).sum(axis=-1)


def _f1(likelihood: Likelihood, data: Scored) -> Array:
    claimed = data.total(data.label + data.y)
    return jnp.where(claimed > 0, 2 * data.total(data.label * data.y) / claimed, 0)


def _error(likelihood: Likelihood, data: Scored) -> Array:
    return likelihood.family.mean(data.eta[0]) - data.y


def _neg_mean_squared_error(likelihood: Likelihood, data: Scored) -> Array:
    return -data.mean(_error(likelihood, data) ** 2)


def _neg_root_mean_squared_error(likelihood: Likelihood, data: Scored) -> Array:
    return -jnp.sqrt(-_neg_mean_squared_error(likelihood, data))


def _neg_mean_absolute_error(likelihood: Likelihood, data: Scored) -> Array:
    return -data.mean(jnp.abs(_error(likelihood, data)))


def _neg_loss(likelihood: Likelihood, data: Scored) -> Array:
    return -data.mean(likelihood.held_out_loss(data.eta, data.y))


def _r2(likelihood: Likelihood, data: Scored) -> Array:
    missed, spread = (
        -_neg_mean_squared_error(likelihood, data),
        data.mean(data.centred(data.y) ** 2),
    )
    # A constant target scores 1 if it is hit and 0 otherwise, as in scikit-learn.
    return data.of_several(jnp.where(spread > 0, 1 - missed / spread, missed == 0))


def _pearson(likelihood: Likelihood, data: Scored) -> Array:
    guess, truth = data.centred(likelihood.family.mean(data.eta[0])), data.centred(data.y)
    spread = jnp.sqrt(data.total(guess**2)) * jnp.sqrt(data.total(truth**2))
    return data.of_several(jnp.where(spread == 0, 0, data.total(guess * truth) / spread))


def _roc_auc(data: Scored) -> Host:
    """For softmax, the mean over classes of one against the rest. NaN where y has one class.

    It runs in NumPy, whose sort is several times faster than XLA's on a CPU.
    """
    value, y = np.asarray(data.eta), np.asarray(data.y)
    positive = y > 0
    if len(value) > 1:
        value = np.asarray(jax.nn.log_softmax(value, axis=0))
        positive = y == np.arange(len(value))[:, None, None, None]
    order = value.argsort(axis=-1)
    value, hits, misses = (
        np.take_along_axis(np.broadcast_to(x, order.shape), order, axis=-1)
        for x in (value, data.weight * positive, data.weight * ~positive)
    )
    # A positive row beats the negative weight below its run of ties, and half of that within it.
    through = misses.cumsum(axis=-1)
    starts = np.diff(value, axis=-1, prepend=-np.inf) != 0
    below = np.maximum.accumulate(np.where(starts, through - misses, 0), axis=-1)
    ends = np.where(np.roll(starts, -1, axis=-1), through, np.inf)
    upto = np.minimum.accumulate(ends[..., ::-1], axis=-1)[..., ::-1]
    pairs = hits.sum(axis=-1) * through[..., -1]
    with np.errstate(invalid="ignore"):
        areas = np.where(pairs > 0, (hits * (below + upto)).sum(axis=-1) / 2 / pairs, 0)
        return areas.sum(axis=0) / (pairs > 0).sum(axis=0)


CLASSES, NUMBERS = ("logistic", "softmax"), ("linear", "poisson", "logistic", "custom")
NAMED: dict[str, tuple[Any, tuple[str, ...]]] = {
    "accuracy": (_accuracy, CLASSES),
    "balanced_accuracy": (_balanced_accuracy, CLASSES),
    "roc_auc": (_roc_auc, CLASSES),
    "roc_auc_ovr": (_roc_auc, CLASSES),
    "f1": (_f1, ("logistic",)),
    "neg_log_loss": (_neg_loss, CLASSES),
    "neg_brier_score": (_neg_mean_squared_error, ("logistic",)),
    "neg_mean_poisson_deviance": (_neg_loss, ("poisson",)),
    "r2": (_r2, NUMBERS),
    "pearson": (_pearson, NUMBERS),
    "neg_mean_absolute_error": (_neg_mean_absolute_error, NUMBERS),
    "neg_mean_squared_error": (_neg_mean_squared_error, NUMBERS),
    "neg_root_mean_squared_error": (_neg_root_mean_squared_error, NUMBERS),
}


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(function: Callable[..., Array], likelihood: Likelihood, data: Scored) -> Array:
    return function(likelihood, data)


def scorer(metric: Any, likelihood: Likelihood, classes: Host | None, weighted: bool) -> Scorer:
    """The scorer for a user's `metric` argument."""
    if callable(metric):
        return _wrap(metric, likelihood, classes, weighted)
    usable = [name for name, (_, families) in NAMED.items() if likelihood.name in families]
    if metric not in usable:
        close = difflib.get_close_matches(str(metric), usable, n=1, cutoff=0.75)
        raise ValueError(
            f"metric={metric!r} is not available for the {likelihood.name} family. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Use one of {', '.join(usable)}, or a function of (y_true, y_pred)."
        )
    function = NAMED[metric][0]
    return function if function is _roc_auc else partial(_compiled, function, likelihood)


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
        y = data.y if classes is None else classes[data.y.astype(int)]
        if soft:
            guess = np.asarray(likelihood.family.mean(data.eta))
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
