"""The `penalty_factor` argument: one for each feature, or for each feature and target."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.engine.problem import Response
from jaxreg.inputs import checks, frames
from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.runtime.arrays import Host


def as_factors(
    given: Any, n: int, names: checks.Names, encoding: Encoding | None, response: Response
) -> Host:
    """(features,), or (features, targets) where the targets' differ."""
    each = _by_target(given, n, response, names)
    found = [_of_one(own, n, names, encoding) for own in each]
    if len(found) not in (1, targets := response.values.shape[1]):
        raise ValueError(
            f"penalty_factor has factors for {len(found)} targets, but y has {targets}. Give it "
            "the shape (features,) or (features, targets)."
        )
    same = all(np.array_equal(own, found[0]) for own in found[1:])
    return found[0] if same else np.stack(found).T


def _by_target(given: Any, n: int, response: Response, names: checks.Names) -> list[Any]:
    if isinstance(given, Mapping):
        if not any(map(np.ndim, given.values())):
            return [given]
        count = max(map(np.size, given.values()))
        if any(np.shape(value) not in ((), (count,)) for value in given.values()):
            raise ValueError("penalty_factor's values must each be a number, or one per target.")
        values = {key: np.broadcast_to(value, count) for key, value in given.items()}
        return [{key: value[t] for key, value in values.items()} for t in range(count)]
    if given is None or not (
        frames.is_frame(given) or isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 2
    ):
        return [given]
    array = checks.as_numbers("penalty_factor", frames.by_labels(given, response.names))
    if array.ndim != 2 or not array.size:
        return [given]
    if array.shape == (response.values.shape[1], n) != array.shape[::-1]:
        raise ValueError(
            f"penalty_factor has shape {array.shape}, and not (features, targets). Transpose it."
        )
    rows = list(given.index) if frames.is_frame(given) and hasattr(given, "index") else []
    if names and rows and set(rows) <= set(names):
        return [dict(zip(rows, own, strict=True)) for own in array.T]
    return list(array.T)


def _of_one(given: Any, n: int, names: checks.Names, encoding: Encoding | None) -> Host:
    penalised = np.ones(n) if encoding is None else encoding.penalised() * 1.0
    if given is None:
        return penalised
    given = given if encoding is None else encoding.by_feature("penalty_factor", given, 1.0)
    values = checks.by_column("penalty_factor", given, n, names, 1.0)
    factor = checks.finite("penalty_factor", values, "position", signed=False)
    if factor.shape != (n,):
        raise ValueError(
            f"penalty_factor has shape {factor.shape}, but X has {n} features. Give one factor for "
            "each, and none for the intercept."
        )
    return factor.astype(np.float64) * penalised
