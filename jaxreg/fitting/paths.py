"""What a solver hands back: the solutions of one fold along λ, in the frame where it found them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreg.data.arrays import Host
from jaxreg.data.dense import DenseBlock
from jaxreg.data.design import Frame
from jaxreg.data.layout import Layout


def _predict(block: Any, coords: Array, shift: Array) -> Array:
    return block.predict(coords.transpose(2, 0, 1, 3)) + shift[:, None]


_predict_dense = jax.jit(_predict)


@dataclass
class Path:
    frame: Frame
    coords: Any  # (λ, targets, classes, width)
    shift: Host  # (targets,), to be added to the intercept

    def at(self, lams: Host, targets: slice) -> Any:
        return self.coords[lams, targets]

    @property
    def layout(self) -> Layout:
        return self.frame.layout

    def rows(self, index: Host, targets: slice) -> Any:
        """What a predictor needs to know of the rows of one of the layout's parts."""
        return self.frame.load(index)

    def predictor(self, lams: Host, targets: slice) -> Callable[[Any], Any]:
        """Maps `rows` to η without the offset: (classes, λ, targets, rows)."""
        coords, shift = jax.device_put((self.at(lams, targets), self.shift[targets]))
        return lambda block: (_predict_dense if isinstance(block, DenseBlock) else _predict)(
            block, coords, shift
        )


@jax.jit
def _shrink(coords: Array, fit: Array, penalty: Array, lams: Array) -> Array:
    return (coords / (fit + lams[..., None] * penalty))[:, :, None]


@dataclass
class RidgePath(Path):
    """A linear path in a spectrum, where `coords` is Vᵀ·AᵀWy, (targets, axes), for every λ."""

    frame: Any
    lams: Host  # (λ, targets or 1)

    def at(self, lams: Host, targets: slice) -> Any:
        coords = np.asarray(self.coords)[targets]
        return _shrink(
            coords, self.frame.fit, self.frame.penalty, for_targets(self.lams[lams], targets)
        )


class Piece(NamedTuple):
    """Some λ and targets of one fold. Together, the pieces cover each lane once."""

    fold: int
    lams: Host  # places in the grid
    targets: slice
    path: Path
    converged: Host  # (λ, targets)
    n_iter: Host  # (λ, targets)
    deficient: bool  # whether the data left θ open, and the least norm decided
    loss: Host | None = None  # (λ, targets): the mean held-out loss, if it came for free


def for_targets(lams: Host, targets: Any) -> Host:
    """Some targets' part of a grid (λ, targets or 1)."""
    return lams[:, targets] if lams.shape[1] > 1 else lams


def is_deficient(spectrum: Any, factor: Host, lams: Host) -> bool:
    """Whether some axis is missing that no penalty would pin down."""
    free_axes = int((np.asarray(spectrum.penalty) == 0).sum())
    return free_axes < (factor == 0).sum() or (lams.min() == 0 and spectrum.shape[1] < len(factor))
