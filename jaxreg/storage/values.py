"""A result as a tree of JSON with arrays beside it, and back.

What JSON has is written as it is. Anything else is an object with one key, which names its kind.
Reading builds only the kinds listed here, so a file can never name code to run.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.model.families import Family
from jaxreg.runtime.arrays import Host
from jaxreg.storage.labels import LABELS, label_tag
from jaxreg.storage.records import RECORDS, UPGRADES, VERSION

_TAGS = {record.cls: tag for tag, record in RECORDS.items()}


def fingerprint(family: Family) -> list[float]:
    """A few values of the loss and the mean, by which to recognise a user's family."""
    with jax.enable_x64(True):
        eta, y = jnp.array([-2, -0.5, 0.5, 2]), jnp.array([1.0, 2.0, 1.0, 3.0])
        return np.concatenate([family.loss(eta, y), family.mean(eta)], dtype=float).tolist()


def encode(value: Any, place: str, arrays: dict[str, Host]) -> Any:
    """The JSON for `value`. Its arrays are added to `arrays`, named by their place in the tree."""

    def inner(item: Any, key: Any) -> Any:
        return encode(item, f"{place}/{key}".lstrip("/"), arrays)

    def each(items: Any) -> list[Any]:
        return [inner(item, i) for i, item in enumerate(items)]

    if tag := _TAGS.get(type(value)):
        fields = RECORDS[tag].fields.items()
        return {tag: {name: inner(getattr(value, attribute), name) for name, attribute in fields}}
    if tag := label_tag(value):
        return {tag: each(LABELS[tag].parts(value))}
    match value:
        case np.ndarray() if value.dtype.hasobject:  # which .npy would pickle
            return {"object_array": [list(value.shape), each(value.flat)]}
        case np.ndarray() | jax.Array():
            arrays[f"{place}.npy"] = np.asarray(value)
            return {"array" if isinstance(value, np.ndarray) else "jax_array": f"{place}.npy"}
        case np.datetime64() | np.timedelta64():
            return {"scalar": [value.dtype.str, int(value.astype(np.int64))]}
        case np.generic() if not isinstance(value.item(), np.generic):
            return {"scalar": each([value.dtype.str, value.item()])}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | int() | float() | str():
            return value
        case list():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case Mapping():
            return {"dict": each(map(list, value.items()))}
        case Family():
            return {"custom_family": each(fingerprint(value))}
    raise TypeError(
        f"Cannot save {value!r}, of type {type(value).__name__}, at {place}. Use text, numbers "
        "or dates for labels and column names."
    )


def decode(
    node: Any, read: Callable[[str], Host], family: Callable[[list[float]], Any], version: int
) -> Any:
    """The value for this JSON. `read` gives an array by name, and `family` one by fingerprint."""

    def inner(item: Any) -> Any:
        return decode(item, read, family, version)

    if isinstance(node, list):
        return [inner(item) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag in RECORDS:
        (cls, fields) = RECORDS[tag]
        found = {name: inner(item) for name, item in dict(body).items()}
        for older in range(version, VERSION):
            found = UPGRADES[older](tag, found)
        return cls(**{attribute: found[name] for name, attribute in fields.items()})
    body = inner(body)
    if tag in LABELS:
        return LABELS[tag].build(*body)
    match tag:
        case "object_array":
            return np.fromiter(body[1], object).reshape(body[0])
        case "array":
            return read(body)
        case "jax_array":
            with jax.enable_x64(True):
                return jnp.asarray(read(body))
        case "scalar":
            return np.array(body[1], body[0])[()]
        case "float":
            return float(body)
        case "tuple":
            return tuple(body)
        case "dict":
            return dict(body)
        case "custom_family":
            return family(body)
    raise ValueError(f"it holds a value of the unknown kind {tag!r}")
