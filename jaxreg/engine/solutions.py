"""What a solver hands back: the solutions of one fold along λ, in the frame where it found them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from jaxreg.design.axes import Padded, Principal
from jaxreg.design.frame import Frame
from jaxreg.design.layout import Layout
from jaxreg.design.spectral import Axes, GramSpectrum
from jaxreg.design.whitened import Whitened
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import F64, Host, Tensor, centred
from jaxreg.runtime.programs import staged


def _predict(block: Any, coords: Tensor, shift: Tensor) -> Tensor:
    eta = block.predict(coords.transpose(2, 0, 1, 3))
    eta += shift[:, None]
    return eta


@dataclass
class Path:
    frame: Frame
    coords: Any  # (λ, targets, classes, width)
    shift: Host  # (targets,), to be added to the intercept

    one_model: ClassVar[bool] = True  # whether the same coefficients predict every row

    def at(self, lams: slice, targets: slice) -> Host:
        return self.coords[lams, targets]

    @property
    def layout(self) -> Layout:
        return self.frame.layout

    def rows(self, index: Host) -> Any:
        """What a predictor needs to know of the rows of one of the layout's parts."""
        return self.frame.load(index)

    def predictor(self, lams: slice, targets: slice) -> Callable[[Any], Tensor]:
        """Maps `rows` to η without the offset: (classes, λ, targets, rows)."""
        coords = self.at(lams, targets)
        return lambda block: staged(_predict)(block, coords, self.shift[targets])


@dataclass
class Iterate(Path):
    """As the engine left it: perhaps in float32, and in the frame's principal `axes`."""

    axes: Principal | None

    def at(self, lams: slice, targets: slice) -> Host:
        coords = centred(self.coords[lams, targets].astype(F64))
        return coords if self.axes is None else self.axes.lift(coords)


@dataclass
class RidgePath(Path):
    """A linear path in a spectrum, where `coords` is Vᵀ·AᵀWy, (targets, axes), for every λ."""

    frame: Axes
    lams: Host  # (λ, targets or 1)

    def at(self, lams: slice, targets: slice) -> Host:
        curvature = self.frame.curvature(for_targets(self.lams[lams], targets))
        return (self.coords[targets] / curvature)[:, :, None]


class Piece(NamedTuple):
    """Some λ and targets of one fold. Together, the pieces cover each lane once."""

    fold: int
    lams: Host  # places in the grid, as `outer_index` takes them
    targets: Any  # a slice, or rising numbers
    path: Path
    status: Host  # (λ, targets)
    n_iter: Host  # (λ, targets)
    deficient: bool  # whether the data left θ open, and the least norm decided
    loss: Host | None = None  # (λ, targets): the mean held-out loss, if it came for free

    @property
    def converged(self) -> Host:
        return self.status == Status.CONVERGED

    @property
    def where(self) -> tuple[Any, Any]:
        """Its index in an array (λ, targets)."""
        return outer_index(self.lams, self.targets)

    def among(self, some: slice) -> Any:
        """Some of its targets, in the form of `targets`."""
        if not isinstance(self.targets, slice):
            return self.targets[some]
        own = range(self.targets.start, self.targets.stop)[some]
        return slice(own.start, own.stop)

    def only(self, lams: Any, targets: slice = slice(None)) -> "Piece":
        """Some of an iterative piece's λ and targets."""
        assert self.loss is not None
        coords, status, n_iter, loss = (
            x[lams, targets] for x in (self.path.coords, self.status, self.n_iter, self.loss)
        )
        path = replace(self.path, coords=coords, shift=self.path.shift[targets])
        where = self.lams[lams], self.among(targets)
        return Piece(self.fold, *where, path, status, n_iter, self.deficient, loss)


class Accuracy(Enum):
    TOL = auto()  # the coefficients, proved to `tol`
    LOSS = auto()  # the held-out loss, to `LOSS_ERROR`
    AHEAD = auto()  # a guess from the last λ that was solved, at λ below it


# The held-out loss's error in a search, as a share of the intercept-only model's loss.
LOSS_ERROR = 1e-4


class Solver(Protocol):
    """Fits some folds. It keeps what it can for the next call."""

    @property
    def pace(self) -> tuple[int, int]:
        """How a search should walk: the grid's points from one λ to the next, and λ in a call."""

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        """`lams` is (λ, 1), distinct and rising, or (1, targets)."""

    def ceiling(self) -> float:
        """The λ that frees the first direction, or infinity if a search should not go by it."""

    def floor(self, lam: float) -> float:
        """Seen from the fits at `lam`, the λ that frees the last direction that the data has.

        It is infinite if no lower λ will free any.
        """

    def audit(self, lowest: float) -> float:
        """The λ up to which its estimated losses, from `lowest` on, fail a check. Else 0."""

    def prove_below(self, lam: float) -> None:
        """From now on, prove the fits up to this λ where only their loss is asked for."""


def outer_index(lams: Host, targets: Any) -> tuple[Any, Any]:
    """`lams` is (λ,), or where each target has its own, (λ, targets)."""
    if lams.ndim == 1 and isinstance(targets, slice):
        return lams, targets
    return lams.reshape(len(lams), -1), np.r_[targets]


def for_targets(lams: Host, targets: Any) -> Host:
    """Some targets' part of a grid (λ, targets or 1)."""
    return lams[:, targets] if lams.shape[1] > 1 else lams


def is_deficient(axes: Frame, lams: Host) -> bool:
    """Whether some axis is missing that no penalty would pin down."""
    axes = axes.axes if isinstance(axes, Padded) else axes
    if not isinstance(axes, Axes) or isinstance(axes, GramSpectrum):  # which has every axis
        return isinstance(axes, Whitened) and len(axes.blank) > 0
    free_axes, factor = np.count_nonzero(axes.penalty == 0), axes.factor
    return free_axes < (factor == 0).sum() or (lams.min() == 0 and axes.shape[1] < len(factor))
