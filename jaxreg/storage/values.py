"""The kinds of value that a file holds besides those of `runtime.encoding`: results, a Family."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array, issparse

from jaxreg.model.families import WITH_PARAMETERS, Family
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.encoding import Decoder, Encoder
from jaxreg.runtime.programs import float64
from jaxreg.storage.records import RECORDS, UPGRADES, VERSION
from jaxreg.tuning.result import GroupFactors

_TAGS = {record.cls: tag for tag, record in RECORDS.items()}


def fingerprint(family: Family) -> list[float]:
    """A few values of the loss and the mean, by which to recognise a user's family."""
    with float64():
        eta, y = jnp.array([-2, -0.5, 0.5, 2]), jnp.array([1.0, 2.0, 1.0, 3.0])
        return np.concatenate([family.loss(eta, y), family.mean(eta)], dtype=float).tolist()


class ResultEncoder(Encoder):
    def __init__(self, purpose: str) -> None:
        super().__init__(purpose)
        self.family: list[float] = []
        # A batch's data sets share one member for each field: its parts so far, and their size.
        self.joined: dict[str, tuple[list[Host], int]] = {}

    def members(self) -> Iterator[tuple[str, Host]]:
        yield from self.arrays.items()
        yield from ((name, np.concatenate(parts)) for name, (parts, _) in self.joined.items())

    def encode(self, value: Any, place: str = "") -> Any:
        if type(value) is np.ndarray and place.startswith("results/") and not value.dtype.hasobject:
            name = f"results/{place.split('/', 2)[2]}.{value.dtype.name}.npy"
            parts, start = self.joined.get(name, ([], 0))
            parts.append(value.ravel())
            self.joined[name] = parts, start + value.size
            return {"array_part": [name, start, list(value.shape)]}
        if tag := _TAGS.get(type(value)):
            fields = {name: getattr(value, field) for name, field in RECORDS[tag].fields.items()}
            return {tag: {name: self.inside(item, place, name) for name, item in fields.items()}}
        if isinstance(value, Family):
            self.family = self.family or fingerprint(value)  # A result has only one.
            return {"custom_family": self.encode(self.family, place)}
        for name, kind in WITH_PARAMETERS.items():
            if type(value) is kind:
                own = [x if isinstance(x, tuple) else float(x) for x in vars(value).values()]
                return {"named_family": self.encode([name, *own], place)}
        if isinstance(value, GroupFactors):
            return self.encode(np.asarray(value), place)
        if issparse(value):
            return {
                "csr": self.encode(
                    [list(value.shape), value.data, value.indices, value.indptr], place
                )
            }
        return super().encode(value, place)


@dataclass
class ResultDecoder(Decoder):
    family: Callable[[list[float]], Any]  # gives one by its fingerprint
    version: int

    def build(self, tag: str, body: Any) -> Any:
        if tag == "custom_family":
            return self.family(self.decode(body))
        if tag == "array_part":
            name, start, shape = body
            return self.read(name)[start : start + math.prod(shape)].reshape(shape)
        if tag == "named_family":
            name, *parameters = self.decode(body)
            return WITH_PARAMETERS[name](*parameters)
        if tag == "csr":
            shape, *parts = self.decode(body)
            if [np.asarray(part).dtype.kind for part in parts] != ["f", "i", "i"]:
                raise ValueError("a sparse matrix must hold numbers, at whole-number places")
            matrix = csr_array(tuple(parts), tuple(shape))
            matrix.check_format()
            return matrix
        if tag not in RECORDS:
            return super().build(tag, body)
        (cls, fields) = RECORDS[tag]
        found = {name: self.decode(item) for name, item in dict(body).items()}
        for older in range(self.version, VERSION):
            found = UPGRADES[older](tag, found)
        return cls(**{attribute: found[name] for name, attribute in fields.items()})
