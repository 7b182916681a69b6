"""Weights for each target, and the gaps that y may have where its weight is 0."""

from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_series

from jaxreg.design.hosts import ALONE, Hosts
from jaxreg.engine.problem import Response
from jaxreg.inputs import checks, frames
from jaxreg.inputs.response import encode
from jaxreg.model.families import Likelihood
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed


def as_target_weights(
    sample_weight: Any, m: int, names: checks.Names, hosts: Hosts = ALONE
) -> tuple[Host, Host | None]:
    """Each row's greatest weight, and if there is one per target, their shares (rows, targets)."""
    if sample_weight is None:
        return np.ones(m), None
    given = frames.by_labels(frames.received("sample_weight", sample_weight), names)
    each = checks.row_weights(given, m).astype(np.float64)
    if not (has := hosts.any(each.any(axis=0))).any():
        raise ValueError("sample_weight is zero for every row. At least one must be positive.")
    if not has.all():
        empty = (names[t] if names and len(names) == len(has) else t for t in np.flatnonzero(~has))
        raise ValueError(f"sample_weight is zero for every row of target {listed(empty)}. Drop it.")
    if each.shape[1] == 1:
        return each[:, 0], None
    weight = each.max(axis=1)
    each /= np.where(weight > 0, weight, 1)[:, None]
    return weight, each


def encoded(
    likelihood: Likelihood,
    y: Any,
    weight: Host,
    shares: Host | None,
    classes: Host | None = None,
    hosts: Hosts = ALONE,
) -> tuple[Any, Response]:
    """y, in which a value with weight stands in for each gap without, and its response."""
    names, m = checks.column_names(y := frames.received("y", y), "y"), len(weight)
    counted = weight[:, None] > 0 if shares is None else shares > 0
    filled = y if counted.all() or isinstance(y, str) else _filled(y, counted)
    response = encode(likelihood, filled, m, classes, hosts)
    if shares is not None and shares.shape != response.values.shape:
        raise ValueError(
            f"sample_weight has {shares.shape[1]} columns, but y has {response.values.shape[1]} "
            "target(s). Give one weight per row, or one per row and target."
        )
    if response.many and filled is not y:
        return y if names else filled, response._replace(names=names)
    return filled, response


def _filled(y: Any, counted: Host) -> Any:
    """Anything of the wrong shape is left for `encode` to refuse."""
    if is_into_series(y):
        column = nw.from_native(y, series_only=True)
        gaps = column.is_null().to_numpy().astype(bool)
        gaps = gaps | np.isnan(column.to_numpy()) if column.dtype.is_float() else gaps
        if len(gaps) != len(counted) or not gaps.any():
            return y
        donors = np.where(gaps & ~counted[:, 0], counted[:, 0].argmax(), np.arange(len(gaps)))
        return frames.take(y, donors)
    if frames.is_frame(y) and frames.holds_levels(y) == [True]:
        return _filled(frames.take(y, np.arange(y.shape[0]), 0), counted)
    masked: Any
    if isinstance(y, np.ma.MaskedArray):
        values, masked = y.data, np.ma.getmaskarray(y)
    elif isinstance(y, list | tuple) and any(isinstance(item, str) for item in y):
        values, masked = np.array(y, object), np.False_
    else:
        read = checks.as_numbers if frames.is_frame(y) else checks.as_array
        values, masked = read("y", y), np.False_
    if values.ndim not in (1, 2) or len(values) != len(counted):
        return y
    absent = np.frompyfunc(checks.is_absent, 1, 1)(values) if values.dtype == object else None
    gaps = (masked | (values != values if absent is None else absent.astype(bool))).reshape(
        len(values), -1
    )
    if (
        not gaps.any()
        or counted.shape[1] not in (1, gaps.shape[1])
        or (gaps & counted).any()
        and masked.any()
    ):
        return y
    flat = values.reshape(gaps.shape)
    donors = flat[counted.argmax(axis=0), np.arange(flat.shape[1])]
    return np.where(gaps & ~counted, donors, flat).reshape(values.shape)


def as_weights(sample_weight: Any, m: int) -> Host:
    """For a single target."""
    weight, shares = as_target_weights(sample_weight, m, None)
    return weight if shares is None else checks.check_rows("sample_weight", shares, m)
