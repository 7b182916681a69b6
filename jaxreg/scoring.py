"""The score of a fitted model on new rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreg.inputs import checks, frames
from jaxreg.inputs.gaps import as_target_weights, encoded
from jaxreg.inputs.metrics.multilabel import scorer_for
from jaxreg.inputs.metrics.scorers import Given, Provenance, as_given
from jaxreg.model.families import resolve
from jaxreg.model.metrics import Scored, explained
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import warn

if TYPE_CHECKING:
    from jaxreg.results import Model


def score_of(model: Model, X: Any, y: Any, metric: Any, sample_weight: Any, offset: Any) -> Any:
    likelihood = resolve(model.family)
    if metric is None and offset is not None and not likelihood.classifies:
        return explained_by(model, X, y, sample_weight, offset, by_loss=False)
    if metric is None:
        metric = "accuracy" if likelihood.classifies else "r2"
    targets = np.prod(np.shape(model.intercept)[model._leading :]) if model._setup.many else 1
    score = scorer_for(metric, likelihood, model.classes, sample_weight is not None, int(targets))
    data, given = _scored(model, X, y, sample_weight, offset)

    def parameters(i: int, t: int) -> tuple[Host, Host]:
        fit = model[i] if model._leading else model  # type: ignore[index]
        own = slice(None) if likelihood.joint else slice(t, t + 1)
        return fit.coef.reshape(len(fit.coef), -1).T[own], np.ravel(fit.intercept)[own]

    every, rows = map(np.arange, data.y.shape)
    scores = score(
        data,
        Provenance(
            given, rows, every, parameters, model._setup.features, _offsets(model, offset, data)
        ),
    )
    if score.failure:
        warn(f"The metric is undefined here, so the score is NaN.{score.failure}")
    return _shaped(model, scores, score.labels == 1)


def explained_by(
    model: Model, X: Any, y: Any, sample_weight: Any, offset: Any, by_loss: bool
) -> Any:
    data, _ = _scored(model, X, y, sample_weight, offset)
    offsets = _offsets(model, offset, data)
    return _shaped(model, explained(resolve(model.family), data, offsets, by_loss))


def _offsets(model: Model, offset: Any, data: Scored) -> Host | None:
    """(classes or 1, targets or 1, rows)."""
    outputs, m = data.eta[:, 0, :, 0].size, data.y.shape[1]
    found = checks.as_offset(model._setup.in_order(offset), m, outputs)
    return None if found is None else found.T[:, None] if len(data.eta) > 1 else found.T[None]


def _scored(model: Model, X: Any, y: Any, sample_weight: Any, offset: Any) -> tuple[Scored, Given]:
    likelihood, names = resolve(model.family), model._setup.target_names
    X, y = frames.received("X", X), frames.received("y", y)
    frames.warn_reordered(X=X, y=y, sample_weight=sample_weight)
    eta = model.decision_function(X, offset=offset)
    m = eta.shape[model._leading]
    eta = eta.reshape(len(eta) if model._leading else 1, m, -1)
    eta = eta.transpose(2, 0, 1)[:, :, None] if likelihood.joint else eta.transpose(0, 2, 1)[None]
    y = frames.by_labels(y, names) if frames.is_frame(y) else y
    weight, shares = as_target_weights(sample_weight, m, names)
    y, response = encoded(likelihood, y, weight, shares, model.classes)
    truth = response.values.T.astype(np.float64)
    if len(truth) != eta.shape[2]:
        raise ValueError(f"y has {len(truth)} targets, but the fit has {eta.shape[2]}.")
    given = as_given(X, y, response)
    return Scored(eta, truth, weight[None] if shares is None else weight * shares.T), given


def _shaped(model: Model, scores: Host, per_target: bool = True) -> Any:
    scores = scores if model._setup.many and per_target else scores[:, 0]
    return scores if model._leading else scores[0]
