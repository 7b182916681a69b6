"""Values as a tree of JSON with arrays beside it, and back: for files, and for other processes.

What JSON has is written as it is. Anything else is an object with one key, which names its kind.
Reading builds only the kinds listed here or in a subclass, so a tree can never name code to run.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.arrays import Host
from jaxreg.runtime.labels import LABELS, label_tag


class Encoder:
    """`purpose` is the verb for an error. `arrays` gathers them, by their place in the tree."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.arrays: dict[str, Host] = {}

    def inside(self, item: Any, place: str, key: Any) -> Any:
        return self.encode(item, f"{place}/{key}".lstrip("/"))

    def encode(self, value: Any, place: str = "") -> Any:
        def each(items: Iterable[Any]) -> list[Any]:
            return [self.inside(item, place, i) for i, item in enumerate(items)]

        if tag := label_tag(value):
            return {tag: each(LABELS[tag].parts(value))}
        match value:
            case np.ndarray() if value.dtype.hasobject:  # which .npy would pickle
                return {"object_array": [list(value.shape), each(value.flat)]}
            case np.ndarray() | jax.Array():
                self.arrays[f"{place}.npy"] = np.asarray(value)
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
        raise TypeError(
            f"Cannot {self.purpose} {value!r}, of type {type(value).__name__}, at {place}. Use "
            "text, numbers or dates for labels and column names."
        )


@dataclass
class Decoder:
    read: Callable[[str], Host]  # gives an array by its name

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        return self.build(tag, body)

    def build(self, tag: str, body: Any) -> Any:
        body = self.decode(body)
        if tag in LABELS:
            return LABELS[tag].build(*body)
        match tag:
            case "object_array":
                return np.fromiter(body[1], object).reshape(body[0])
            case "array":
                return self.read(body)
            case "jax_array":
                with jax.enable_x64(True):
                    return jnp.asarray(self.read(body))
            case "scalar" if body[1] is not None:
                return np.array(body[1], body[0])[()]
            case "float":
                return float(body)
            case "tuple":
                return tuple(body)
            case "dict":
                return dict(body)
        raise ValueError(f"it holds an empty value, or one of the unknown kind {tag!r}")
