"""y as the solvers take it: checked for its family, with labels turned into numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.design.hosts import ALONE, Hosts
from jaxreg.engine.problem import Response
from jaxreg.inputs import checks
from jaxreg.inputs.frames import received
from jaxreg.inputs.tables.text import warn_alike
from jaxreg.model.families import Likelihood
from jaxreg.runtime.arrays import Host, class_totals
from jaxreg.runtime.feedback import listed
from jaxreg.runtime.sizes import at_a_time, batches


def encode(
    likelihood: Likelihood, y: Any, m: int, classes: Host | None = None, hosts: Hosts = ALONE
) -> Response:
    """Check y. `classes` are those of an existing fit; otherwise they are found in y."""
    if isinstance(y, str):
        raise TypeError(
            f"y must be the values, not a column's name. Pass X[{y!r}] as y, and drop that column "
            "from X."
        )
    names = checks.column_names(y := received("y", y), "y")
    array = checks.as_numbers("y", y) if len(names or ()) > 1 else checks.as_array("y", y)
    if not likelihood.classifies:
        if array.dtype.kind in "USO" and not checks.is_number(next(array.flat, 0)):
            raise TypeError(
                f"y must hold numbers for the {likelihood.name} family, but has "
                f"{listed(array.flat[:1])}. For labels, use family='logistic' or 'softmax'."
            )
        values = checks.finite("y", array, names=names)
        _check_domain(likelihood, values, names)
        return Response(
            checks.check_rows("y", values, m, 2).reshape(m, -1), values.ndim == 2, None, names
        )

    if array.ndim == 2 and not likelihood.joint:
        binary = array.dtype.kind in "biuf" and not _not_binary(array)
        if not hosts.any(not binary) or array.shape[1] != 1:
            values = checks.check_rows("y", checks.finite("y", array, names=names), m, 2)
            if not binary and (index := _not_binary(values)):
                raise ValueError(
                    "Several logistic targets must be 0 or 1, but y has "
                    f"{values[index]} at {checks.place(index, names)}."
                )
            return Response(values, True, np.arange(2), names)

    labels, codes = checks.as_labels("y", y, m, hosts)
    if classes is not None:
        position = {label: i for i, label in enumerate(classes.tolist())}
        if unknown := set(labels.tolist()) - position.keys():
            raise ValueError(f"y has labels that the fit has not seen: {listed(unknown)}.")
        return Response(
            np.array([position[k] for k in labels.tolist()])[codes, None], False, classes
        )
    warn_alike("y has classes", labels.tolist())
    if len(labels) < 2:
        raise ValueError(f"y has only one class, {listed(labels)}. A classifier needs two.")
    if len(labels) > 2 and labels.dtype.kind == "f" and np.any(labels % 1):
        raise ValueError(
            f"y is continuous ({listed(labels, 3)}), but the {likelihood.name} family needs class "
            "labels. For numbers, use family='linear', or for shares 'binomial'."
        )
    if len(labels) > 2 and not likelihood.joint:
        raise ValueError(
            f"y has {len(labels)} classes ({listed(labels)}), but the logistic family takes two. "
            "Use family='softmax'."
        )
    return Response(codes[:, None], False, labels)


def _check_domain(likelihood: Likelihood, y: Host, names: checks.Names) -> None:
    words, low, high, excludes_low, instead = likelihood.domain

    def outside(values: Any) -> Any:
        return (values <= low if excludes_low else values < low) | (values > high)

    if np.isfinite(low) and y.size and outside(np.array([y.min(), y.max()])).any():
        index = tuple(np.argwhere(outside(y))[0])
        raise ValueError(
            f"y must hold {words} for the {likelihood.name} family, but is "
            f"{'negative, ' * bool(y[index] < 0)}{y[index]} at {checks.place(index, names)}. "
            + instead
        )


def _not_binary(values: Host) -> tuple[int, int] | None:
    """The place of the first value that is neither 0 nor 1."""
    for rows in batches(len(values), at_a_time(values.shape[1])):
        for row, column in np.argwhere((values[rows] != 0) & (values[rows] != 1))[:1]:
            return rows.start + row, column
    return None


def in_range(response: Response, offset: Host | None, hosts: Hosts) -> tuple[Response, Host | None]:
    """For least squares, y in a unit whose fourth power cannot overflow. Few need another."""
    values = response.values
    size = np.maximum(values.max(axis=0).astype(float), -values.min(axis=0).astype(float))
    size = size if offset is None else np.maximum(size, np.abs(offset).max(axis=0))
    exponent = np.frexp(hosts.max(size))[1] - 1
    if np.abs(exponent).max() < 100:
        return response, offset
    unit = np.ldexp(1.0, exponent)
    offset = None if offset is None else offset / unit
    return response._replace(values=values / unit, unit=unit), offset


def weighted_by_class(
    class_weight: Any, response: Response, weight: Host, shares: Host | None, hosts: Hosts
) -> tuple[Host, Host | None]:
    """A `Problem`'s `weight` and `class_weight`. A single target's go into its rows' weights."""
    each = weight[None] if shares is None or class_weight is None else weight * shares.T
    by_class = class_weights(class_weight, response, each, hosts)
    if by_class is None or response.many:
        return weight, by_class
    return weight * by_class[0, response.values[:, 0]], None


def class_weights(class_weight: Any, response: Response, weight: Host, hosts: Hosts) -> Host | None:
    """(targets, classes), where "balanced" gives every class the same total weight.

    `weight` is (targets or 1, rows).
    """
    if class_weight is None:
        return None
    if response.classes is None:
        raise ValueError(
            "class_weight is for the logistic and softmax families. Use sample_weight."
        )
    labels = response.classes.tolist()
    if isinstance(class_weight, str) and class_weight == "balanced":
        pairs = zip(*np.broadcast_arrays(response.values.T, weight), strict=True)
        totals = hosts.sum(np.stack([class_totals(y, own, len(labels)) for y, own in pairs]))
        present = (totals > 0).sum(axis=1, keepdims=True)
        return hosts.total(weight)[:, None] / present / np.where(totals > 0, totals, 1)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be 'balanced' or a dict, not {class_weight!r}.")
    # As in scikit-learn, a spare label is a slip unless every class has been named.
    if (unknown := class_weight.keys() - set(labels)) and set(labels) - class_weight.keys():
        raise ValueError(
            f"class_weight names {listed(unknown)}, but y's classes are {listed(labels)}."
        )
    values = [class_weight.get(label, 1.0) for label in labels]
    return checks.finite("class_weight", values, "class", signed=False).astype(np.float64)[None]
