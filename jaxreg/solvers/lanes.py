"""The record that the iterative methods fill in, one after another."""

from dataclasses import dataclass
from typing import Any

from jaxreg.data.arrays import Host


@dataclass
class Lanes:
    """Problems × λ, and what is known of their solutions. The solver fills in the last three."""

    lams: Host  # (λ, problems), rising along the first axis
    y: Host  # (problems or 1, rows)
    weight: Host  # (problems, rows)
    offset: Host | None  # (classes, problems or 1, rows)
    factor: Host  # (problems, width)
    wanted: Host  # (λ, problems)
    theta: Host  # (λ, problems, classes, width)
    converged: Host  # (λ, problems)
    passes: Host  # (λ, problems)

    def only(self, some: slice) -> "Lanes":
        """Views of some problems, so that what is found for them lands here."""
        inputs = (some_problems(x, some) for x in (self.y, self.weight, self.offset, self.factor))
        outputs = (x[:, some] for x in (self.wanted, self.theta, self.converged, self.passes))
        return Lanes(self.lams[:, some], *inputs, *outputs)

    def inherit(self) -> None:
        """Start each untried lane where an earlier method left the next larger λ."""
        for i in reversed(range(len(self.theta) - 1)):
            fresh = (self.passes[i] == 0) & self.passes[i + 1 :].any(axis=0)
            self.theta[i, fresh] = self.theta[i + 1, fresh]


def some_problems(array: Any, problems: Any) -> Any:
    """Some problems' part of an array (..., problems or 1, rows)."""
    return array if array is None or array.shape[-2] == 1 else array[..., problems, :]
