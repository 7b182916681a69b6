"""Weighted scores, for all λ and targets at once. Higher is better."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import log_softmax

from jaxreg.model.families import Likelihood, Weights
from jaxreg.runtime.arrays import EPS, Host, Tensor, namespace, on_host, weighted_sum
from jaxreg.runtime.sizes import batches

# A relative error below this is rounding.
EXACT = 1e-14
# Stands in for an infinite intercept.
FAR = 700.0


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


def _f1_of_first(likelihood: Likelihood, data: Scored) -> Tensor:
    return _f1(likelihood, data._replace(eta=data.xp.where(data.eta > 0, -1, 1), y=1 - data.y))


def _neg_brier_score(likelihood: Likelihood, data: Scored) -> Tensor:
    """Summed over the classes, but for two only one counts."""
    if not likelihood.joint:
        return _neg_mean_squared_error(likelihood, data)
    truth = data.y == data.xp.arange(len(data.eta))[:, None, None, None]
    squares = ((likelihood.means(data.eta) - truth) ** 2).sum(axis=0)
    return -data.mean(squares) / (2 if len(data.eta) == 2 else 1)


def _error(likelihood: Likelihood, data: Scored) -> Tensor:
    return likelihood.means(data.eta)[0] - data.y


def _neg_mean_squared_error(likelihood: Likelihood, data: Scored) -> Tensor:
    return -data.mean(_error(likelihood, data) ** 2)


def _neg_root_mean_squared_error(likelihood: Likelihood, data: Scored) -> Tensor:
    return -data.xp.sqrt(-_neg_mean_squared_error(likelihood, data))


def _neg_mean_absolute_error(likelihood: Likelihood, data: Scored) -> Tensor:
    return -data.mean(data.xp.abs(_error(likelihood, data)))


def _neg_loss(likelihood: Likelihood, data: Scored) -> Tensor:
    losses = likelihood.losses(data.eta, data.y)
    if likelihood.classifies:  # scikit-learn counts no probability as less than ε.
        losses = data.xp.minimum(losses, -np.log(EPS))
    return -data.mean(losses)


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
    if len(data.eta) == 1:
        found = [_areas(data, data.eta, data.y > 0)]
    else:  # A few classes at a time, since sorting takes a dozen copies.
        value = (log_softmax if on_host(data.eta) else jax.nn.log_softmax)(data.eta, axis=0)
        classes = data.xp.arange(len(value))[:, None, None, None]
        runs = batches(len(value), len(value) / 4)
        found = [_areas(data, value[some], data.y == classes[some]) for some in runs]
    areas, defined = (sum(parts) for parts in zip(*found, strict=True))
    return areas / defined


def _areas(data: Scored, value: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """Their sum over the first axis, and how many are defined."""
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
    areas = data.xp.where(pairs > 0, (hits * (below + upto)).sum(axis=-1) / 2 / pairs, 0)
    return areas.sum(axis=0), (pairs > 0).sum(axis=0)


FOR_CLASSES = {
    "accuracy": _accuracy,
    "balanced_accuracy": _balanced_accuracy,
    "neg_brier_score": _neg_brier_score,
    "roc_auc": _roc_auc,
    "roc_auc_ovr": _roc_auc,
}
FOR_NUMBERS = {
    "r2": _r2,
    "pearson": _pearson,
    "neg_mean_absolute_error": _neg_mean_absolute_error,
    "neg_mean_squared_error": _neg_mean_squared_error,
    "neg_root_mean_squared_error": _neg_root_mean_squared_error,
}


def named(likelihood: Likelihood, reverse: bool = False) -> dict[str, Callable[..., Tensor]]:
    """The metrics that suit a family. With `reverse`, the first class is the positive one."""
    classes, scalar, own = likelihood.classifies, not likelihood.joint, likelihood.measure.metric
    return {
        **(FOR_CLASSES if classes else {}),
        **({"f1": _f1_of_first if reverse else _f1} if classes and scalar else {}),
        **({own: _neg_loss} if own else {}),
        **(FOR_NUMBERS if scalar else {}),
    }


def _best_intercept(likelihood: Likelihood, data: Scored, guesses: Host) -> Host:
    """(classes,), for one target whose η is its offset, from guesses (guesses, classes)."""
    from scipy.optimize import minimize, minimize_scalar

    def loss(intercept: Any) -> float:
        moved = data._replace(eta=data.eta + np.reshape(intercept, (-1, 1, 1, 1)))
        return np.nan_to_num(
            data.mean(likelihood.losses(moved.eta, data.y)).item(), nan=1e300, posinf=1e300
        )

    start = min(guesses, key=loss)
    if len(start) > 1:
        return minimize(loss, start, jac="3-point", tol=1e-8).x
    return np.ravel(minimize_scalar(loss, (start[0], start[0] + 1e-2 * (abs(start[0]) or 1))).x)


def explained(
    likelihood: Likelihood, data: Scored, offset: Host | None, by_loss: bool, targets: Any = None
) -> Host:
    """The share of the squared error, or of the loss, that an intercept and the offset leave.

    `offset` is (classes or 1, targets or 1, rows). Where they leave none, it is 0 unless y is hit.
    `targets` are their numbers, unless these are all.
    """
    if likelihood.units:
        targets = np.arange(len(data.y)) if targets is None else targets
        unit = np.take(likelihood.units, targets, mode="wrap")[:, None]
        data = data._replace(eta=likelihood.from_unit(data.eta, 1 / unit), y=data.y / unit)
    rows, shape = Weights(data.weight), (len(data.eta), *data.y.shape)
    shift = np.broadcast_to(0.0 if offset is None else offset, shape)

    def measure(data: Scored) -> Host:
        return data.mean(
            likelihood.losses(data.eta, data.y) if by_loss else _error(likelihood, data) ** 2
        )

    with np.errstate(all="ignore"):
        guesses = likelihood.start(data.y, rows, shift.swapaxes(0, 1))
        exists = np.isfinite(guesses).all(axis=0).sum(axis=1) > likelihood.joint
        guesses = np.nan_to_num(guesses, posinf=FAR, neginf=-FAR)
        intercept = guesses[0].copy()
        if likelihood.rate is None or (offset is not None and not likelihood.quadratic):
            for t in np.flatnonzero(exists):
                weight = data.weight[t % len(data.weight), None]
                own = Scored(shift[:, None, t : t + 1], data.y[t : t + 1], weight)
                intercept[t] = _best_intercept(likelihood, own, guesses[:, t])
        null = data._replace(eta=(intercept.T[..., None] + shift)[:, None])
        if not likelihood.joint:
            missed = rows.max(np.abs(_error(likelihood, null)[0]))
            exists &= missed > EXACT * rows.max(np.abs(data.y))
        left = measure(data)
        return data.of_several(np.where(exists, 1 - left / measure(null), left == 0))
