"""The one basis in which lanes are stepped: X's principal axes, with the penalty folded in."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.design.blocks import blocks_of
from jaxreg.design.dense import DenseBlock
from jaxreg.design.design import Design
from jaxreg.design.frame import Frame
from jaxreg.design.passes import Data
from jaxreg.design.spectral import FACTORED, Axes, diagonalise, middle
from jaxreg.runtime.arrays import EPS, F64, Host, Tensor, assigned, matmul, turned
from jaxreg.runtime.programs import staged

# A Gram matrix resolves an axis whose variance it gets right to the first share, and its penalty to
# the second.
RESOLVED, EXACT = 1e-2, 1e-5
# Past this length, an axis of unit variance is a difference of columns that float32 would lose.
LONGEST = 300
# A shorter length than this, in the columns' own, is what finding an empty axis leaves in it.
EMPTY = 1e-10


class Turn(NamedTuple):
    """θ in a design's columns is basis·coordinates."""

    basis: Tensor  # (columns, axes)
    inverse: Tensor  # (columns, axes): θ times this is its coordinates


def _squares(block: Any, weight: Tensor, axes: Tensor) -> Tensor:
    return matmul(block.predict(axes) ** 2, weight[0])


def are_empty(data: Data, weight: Host, axes: Host) -> bool:
    """Whether a design has no more than its rounding along these axes (columns, axes).

    A Gram matrix cannot tell an empty axis from a faint one, such as a cubic in the year has.
    """
    if not axes.size:
        return True
    design, axes = data.frame, (axes / np.linalg.norm(axes, axis=0)).T
    assert isinstance(design, Design)
    if abs(axes[:, design.widen(design.blank) == 0]).sum(axis=1).max() <= EMPTY / 4:
        return True  # They lie in the blank columns, and no other has a mean square of 16.
    weights = data.split(weight[None] / data.hosts.total(weight), F64)
    squares = np.asarray(data.sum(staged(_squares), F64, weights, axes, beside=len(axes)))
    # Storing a value moved it by at most half a unit in its last place.
    rounding = np.finfo(design.layout.dtype).eps / 2 * np.hypot(1, design.centre / design.scale)
    return bool((squares <= EMPTY**2 + axes**2 @ design.widen(rounding**2)).all())


def gram_of(_: None, block: Any, weight: Tensor) -> Tensor:
    return block.gram(weight)


def pencil(blocks: Any, factor: Tensor) -> tuple[Tensor, ...]:
    """The Gram matrix for the blocks' weights, a middling λ, and what `diagonalise` gives there."""
    gram = blocks.sum(gram_of, None, beside=len(factor))
    anchor = middle(gram, factor)
    return gram, anchor, *diagonalise(gram, factor, anchor)


def _resolve_faint(gram: Host, known: Host, faint: Host) -> tuple[Host, Host, Host]:
    """Diagonalise the Gram matrix again within the `faint` axes, whose penalty swamps their fit.

    Returns the new axes, their variances, and which of those are more than rounding. The `known`
    axes, of unit variance, are projected out first, so that a column in tiny units shows its own.
    """
    faint = faint - known @ (known.T @ (gram @ faint))
    fit, turn = np.linalg.eigh(faint.T @ gram @ faint)
    faint, fit = faint @ turn[:, ::-1], fit[::-1]
    rounding = (FACTORED * np.diagonal(gram) + EMPTY**2) @ faint**2 + FACTORED * fit[0]
    return faint, fit, fit * RESOLVED > rounding


class Principal(Frame):
    """The rows of tall data along axes in which their Gram matrix and the penalty are diagonal.

    The free axes come first, and then those that the penalty restrains the least. Each has a
    variance of 1, so that float32 holds a faint one as well as a loud one. Use `of`.
    """

    def __init__(
        self, design: Frame, factor: Host, turn: Turn, penalty: Host, variance: Host
    ) -> None:
        self.factor = factor
        self.design, self.turn, self.penalty, self.variance = design, turn, penalty, variance
        self.shape, self.layout, self.intercept = design.shape, design.layout, design.intercept
        self.units = np.sqrt(design.units**2 @ turn.basis**2)
        self.faint = np.flatnonzero(np.linalg.norm(turn.basis, axis=0) > LONGEST)
        self._turns = {F64: turn.basis * (variance > 0)}

    @staticmethod
    def of(data: Data, weight: Host, factor: Host, all_axes: bool) -> "Principal | None":
        """For this weight on the rows and penalty on the columns. None if the Gram matrix fails.

        It fails on free columns that depend on each other. With `all_axes` it must also resolve
        every axis that is more than rounding, however small or large a λ that would take.
        """
        weights, free = data.split(weight / data.hosts.total(weight), F64), factor == 0
        blocks = blocks_of(data, weights, F64, lambda: None)
        if data.scanned:
            found = data.hosts.first(data.layout.launch(pencil)(blocks, factor))
            found = list(map(np.array, jax.device_get(found)))
        else:
            found = pencil(blocks, factor)
        gram, anchor, basis, fit, penalty, scale = found
        if not np.isfinite(basis).all():
            return None
        penalty[: free.sum()] = 0
        resolved = fit * RESOLVED > FACTORED * (1 + ((scale[:, None] * basis) ** 2).sum(axis=0))
        if (faint := ~resolved & (anchor * penalty > 1 / 2)).any():
            known = basis[:, resolved] / np.sqrt(fit[resolved])
            basis[:, faint], fit[faint], resolved[faint] = _resolve_faint(
                gram, known, basis[:, faint]
            )
        inverse = gram @ basis + anchor * factor[:, None] * basis
        length = np.linalg.norm(basis, axis=0)
        size, variance = np.where(resolved, np.sqrt(fit), length), np.where(resolved, 1, EPS)
        basis, inverse = basis / size, inverse * size
        if all_axes:
            # The largest axes' penalties are rounded against those of the others.
            mixed = anchor * penalty[free.sum() :] * EXACT < FACTORED
            if mixed.any() or not are_empty(data, weight, basis[:, ~resolved]):
                return None
            variance[~resolved] = 0
        return Principal(data.frame, factor, Turn(basis, inverse), penalty / size**2, variance)

    def strengths(self) -> Host:
        """Each penalised axis's variance over its penalty, where that is more than rounding."""
        return 1 / self.penalty[(self.variance == 1) & (self.penalty > 0)]

    @property
    def span(self) -> int | None:
        return self.design.span

    def placed(self, dtype: np.dtype) -> Any:
        turn = self._turns[F64].astype(F64 if len(self.faint) else dtype)
        return replace(self.design.placed(dtype), turn=self.layout.put(turn))

    def load(self, rows: Host, dtype: np.dtype = F64) -> DenseBlock:
        if dtype not in self._turns:
            self._turns[dtype] = self._turns[F64].astype(dtype)
        matrix = matmul(self.design.load(rows, dtype).dense().matrix, self._turns[dtype])
        if dtype != F64 and len(self.faint):
            exact = self.design.load(rows).dense().matrix
            faint = matmul(exact, self._turns[F64][:, self.faint]).astype(dtype)
            matrix = assigned(matrix, (..., self.faint), faint)
        return DenseBlock(matrix)

    def lift(self, coords: Tensor) -> Host:
        return turned(np.asarray(coords), self.turn.basis.T)


class Padded(Axes):
    """Some axes, and then empty ones up to a width: folds of any size then share their programs."""

    def __init__(self, axes: Axes, width: int) -> None:
        self.axes, self.spare = axes, (0, width - axes.shape[1])
        penalty = np.pad(axes.penalty, self.spare, constant_values=axes.penalty.max(initial=1))
        super().__init__(axes.design, np.pad(axes.fit, self.spare), penalty, axes.factor)
        self.layout, self.units = axes.layout, np.pad(axes.units, ((0, 0), self.spare))

    @property
    def rounding(self) -> Host:
        return np.pad(self.axes.rounding, ((0, 0), self.spare))

    def take(self, index: Host) -> Host:
        return np.pad(self.axes.take(index), ((0, 0), self.spare))

    def load(self, rows: Host, dtype: np.dtype = F64) -> DenseBlock:
        return DenseBlock(self.layout.put(self.take(rows).astype(dtype, copy=False), 0))

    @property
    def span(self) -> int | None:
        return self.axes.span if self.shape[1] == self.axes.stored_width else None

    def placed(self, dtype: np.dtype) -> Any:
        return replace(self.axes.placed(dtype), width=None)

    def lift(self, coords: Tensor) -> Host:
        return self.axes.lift(coords[..., : self.axes.shape[1]])

    def sizes(self, coords: Host) -> Host:
        return self.axes.sizes(coords[..., : self.axes.shape[1]])

    def strengths(self) -> Host:
        return self.axes.strengths()
