"""The kinds of value that a file holds besides those of `runtime.encoding`: results, a Family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array, issparse

from jaxreg.model.families import WITH_PARAMETERS, Family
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
    def encode(self, value: Any, place: str = "") -> Any:
        if tag := _TAGS.get(type(value)):
            fields = {name: getattr(value, field) for name, field in RECORDS[tag].fields.items()}
            return {tag: {name: self.inside(item, place, name) for name, item in fields.items()}}
        if isinstance(value, Family):
            return {"custom_family": self.encode(fingerprint(value), place)}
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
