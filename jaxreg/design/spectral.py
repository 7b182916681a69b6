"""Axes along which both the fit and the penalty are diagonal. One such basis serves every λ.

With VᵀAᵀWAV = diag(fit) and VᵀFV = diag(penalty), ridge regression is
θ(λ) = V · (VᵀAᵀWy) / (fit + λ·penalty). This module finds V from a Gram matrix. `kernel` finds it
for wide data, and `orthogonal` where either of them would lose too many digits.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.design.dense import DenseBlock, outer
from jaxreg.design.design import Design
from jaxreg.design.factor import Inverse
from jaxreg.design.frame import Frame, norms
from jaxreg.runtime.arrays import (
    EPS,
    F64,
    ROUNDING,
    Host,
    Tensor,
    assigned,
    matmul,
    namespace,
    on_host,
)
from jaxreg.runtime.programs import for_each_matrix
from jaxreg.runtime.sizes import at_a_time, batches

# A Gram matrix or kernel is rounded in its sums, and again in its factorisation.
FACTORED = 2 * ROUNDING


class Axes(Frame):
    """A frame in which ridge regression is diagonal, for one set of weights on the rows."""

    def __init__(self, design: Design, fit: Host, penalty: Host, factor: Host) -> None:
        self.design, self.fit, self.penalty, self.factor = design, fit, penalty, factor
        self.shape, self.layout = (design.shape[0], len(fit)), design.layout
        self.intercept = design.intercept

    @property
    def stored_width(self) -> int:
        """That of the `placed` rows, which may end in empty axes."""
        return self.shape[1]

    def inexact(self, lams: Host) -> Host:
        """At each λ, the most by which rounding changes the Hessian, as a share of it."""
        raise NotImplementedError

    def errors(self, coords: Host, lams: Host, squares: Host, exact: bool) -> Host:
        """(λ, targets): a bound on the relative error that rounding gives the ridge solution.

        `coords` is VᵀAᵀWy (targets, axes), `lams` (λ, targets or 1), and `squares` Σ w·y².
        Unless `exact`, the coefficients' norms are bounded without forming them.
        """
        raise NotImplementedError

    def curvature(self, lams: Host) -> Host:
        return self.fit + lams[..., None] * self.penalty

    def _norm(self, coords: Host, lams: Host, weights: Host) -> Host:
        """(λ, targets): √Σ weight·x² for the solutions x, which are never formed."""
        shares = weights / self.curvature(lams) ** 2
        if lams.shape[1] == 1:
            return np.sqrt(shares[:, 0] @ (coords**2).T)
        return np.sqrt(np.vecdot(shares, coords**2))

    def _expanded(self, coords: Host, lams: Host, units: Host) -> Host:
        """(λ, targets, norms): the solutions' norms in the design's coordinates."""
        parts = batches(len(lams), at_a_time(len(coords) * self.design.shape[1], len(lams)))
        solutions = (self.lift(coords / self.curvature(lams[part])) for part in parts)
        return np.concatenate([norms(theta[..., None, :], units) for theta in solutions])

    @cached_property
    def ratios(self) -> Host:
        """(2, 2): the least and the most that each norm is of the penalty's, on its columns."""
        ratios = self.design.units[:, self.factor > 0] / np.sqrt(self.factor[self.factor > 0])
        varies = ratios[:, ratios[0] > 0]  # A blank column's coefficient is 0.
        return (
            np.stack([varies.min(axis=1), varies.max(axis=1)]) if varies.size else np.zeros((2, 2))
        )

    def strengths(self) -> Host:
        """The λ at which each penalised axis is freed, unless rounding has swamped it."""
        seen = (self.penalty > 0) & (self.inexact_axes() < 1e-2)
        return self.fit[seen] / self.penalty[seen]

    def floor(self) -> float:
        return self.strengths().min(initial=np.inf)

    def inexact_axes(self) -> Host:
        """Each axis's rounding, as a share of its fit."""
        raise NotImplementedError


def relative(errors: Host, sizes: Host) -> Host:
    """The worse of the last axis's norms."""
    with np.errstate(all="ignore"):
        return np.where(errors == 0, 0, errors / np.maximum(sizes - errors, 0)).max(axis=-1)


class Spectrum(Axes):
    """Axes with an explicit `basis`, (the design's width, axes).

    `rounding_gain` is each axis's rounding in the matrix that was diagonalised, over the machine's.
    """

    def __init__(
        self,
        design: Design,
        basis: Host,
        fit: Host,
        penalty: Host,
        factor: Host,
        rounding_gain: Host,
    ) -> None:
        super().__init__(design, fit, penalty, factor)
        self.basis, self.rounding_gain = basis, rounding_gain

    @cached_property
    def lengths(self) -> Host:
        """(3, axes): in the two norms, and in the design's coordinates."""
        return np.sqrt(np.vstack([self.design.units**2, np.ones(len(self.basis))]) @ self.basis**2)

    @property
    def units(self) -> Host:  # type: ignore[override]
        return np.sqrt(len(self.fit)) * self.lengths[:2]

    @property
    def rounding(self) -> Host:
        return self.lengths[[2, 2]]

    def take(self, index: Host) -> Host:
        return self.design.take(index) @ self.basis

    def load(self, rows: Host, dtype: np.dtype = F64) -> DenseBlock:
        return DenseBlock(
            matmul(self.design.load(rows).dense().matrix, self.basis).astype(dtype, copy=False)
        )

    @property
    def span(self) -> int | None:
        return self.design.span

    def placed(self, dtype: np.dtype) -> Any:
        return replace(self.design.placed(dtype), turn=self.layout.put(self.basis))

    def lift(self, coords: Tensor) -> Host:
        flat = coords.reshape(int(np.prod(coords.shape[:-1])), -1)
        return np.asarray(matmul(flat, self.basis.T)).reshape(*coords.shape[:-1], -1)

    def sizes(self, coords: Host) -> Host:
        return self.design.sizes(self.lift(coords))

    def inexact(self, lams: Host) -> Host:
        return FACTORED * (self.rounding_gain / self.curvature(lams)).sum(axis=-1)

    def inexact_axes(self) -> Host:
        return FACTORED * self.rounding_gain / np.maximum(self.fit, 1e-300)


class GramSpectrum(Spectrum):
    def __init__(self, design: Design, gram: Host, factor: Host, anchor: float) -> None:
        basis, fit, penalty, self.scale = design.layout.offloaded(diagonalise)(gram, factor, anchor)
        # A Gram matrix's entry is wrong by a share of its row's and column's scales.
        self.spread = np.linalg.norm(basis * self.scale[:, None], axis=0)
        super().__init__(design, basis, fit, penalty, factor, self.spread**2 + 1)

    def inexact(self, lams: Host) -> Host:
        leak = lams[..., None] * self.penalty.max(initial=0)  # `eigh` rounds against the largest.
        return FACTORED * ((self.rounding_gain + leak) / self.curvature(lams)).sum(axis=-1)

    def errors(self, coords: Host, lams: Host, squares: Host, exact: bool) -> Host:
        if exact:
            found = self._expanded(coords, lams, np.vstack([self.design.units, self.scale]))
            sizes, scaled = found[..., :2], found[..., 2]
        else:
            sizes = self._norm(coords, lams, self.penalty)[..., None] * self.ratios[0]
            scaled = self._norm(coords, lams, len(self.fit) * self.spread**2)
        # The rounding of the moments, and of `eigh`, pushes each axis. The pushes' effects add up.
        sensitivity = self.lengths[:2] / self.curvature(lams)[..., None, :]
        leak = (1 + lams * self.penalty.max(initial=0)) * self._norm(coords, lams, np.ones(1))
        pushed = (sensitivity @ self.spread) * (scaled + np.sqrt(squares))[..., None]
        errors = FACTORED * (pushed + sensitivity.sum(axis=-1) * leak[..., None])
        inexact = self.inexact(lams)
        return np.where(inexact < 0.5, relative(errors, sizes) / (1 - inexact) + EPS, np.inf)


def diagonalise(gram: Tensor, factor: Tensor, anchor: Any) -> tuple[Tensor, ...]:
    """The basis, fit and penalty of the pencil gram + λ·diag(factor), and its diagonal's roots.

    The Cholesky factor at λ = `anchor` absorbs the columns' scales, which a plain `eigh` would turn
    into error, and it needs no special case for the intercept or other free columns. The result is
    most accurate near the anchor, and is NaN if the matrix is singular there.
    """
    inverse = Inverse.of(gram, anchor * factor)
    xp, root = namespace(gram), inverse.whitening
    square = outer(root * xp.sqrt(factor))
    penalty, vectors = for_each_matrix(
        xp.linalg.eigh, xp.where(xp.isfinite(square).all(), square, 0)
    )
    penalty = xp.maximum(penalty, 0)
    return matmul(root.T, vectors), xp.maximum(1 - anchor * penalty, 0), penalty, 1 / inverse.scale


def middle(gram: Tensor, factor: Tensor) -> Any:
    """The λ at which the penalty matches a typical column's curvature."""
    xp = namespace(gram, factor)
    kept = (factor > 0) & (xp.diagonal(gram) > 0)
    ratios = xp.sort(xp.where(kept, xp.diagonal(gram) / xp.where(kept, factor, 1), xp.inf))
    count = kept.sum()
    return xp.where(count > 0, (ratios[(count - 1) // 2] + ratios[count // 2]) / 2, 1)[()]


def squared_errors(axes: Spectrum, coords: Host, lams: Host, held_out: Any) -> Host:
    """(λ, targets): Σ w·(y − Aθ)² from the held-out rows' moments. A few θ are simply formed."""
    gram, cross, squares = held_out
    if len(lams) * len(coords) <= 2 * len(gram):
        theta = axes.lift(coords / axes.curvature(lams)[:, None])
        bent = (theta.reshape(-1, len(gram)) @ gram).reshape(theta.shape)
        return squares + np.vecdot(theta, bent - 2 * cross)
    return error_curve(axes, coords, held_out, axes.basis)(lams)


def error_curve(
    axes: Axes, coords: Host, held_out: Any, basis: Host | None = None
) -> Callable[[Host], Host]:
    """The same as a function that costs almost nothing per λ.

    The moments are in the axes, unless a `basis` turns them there.
    """
    (overlap, cross, squares), width = held_out, axes.shape[1]
    arrays = [cross, coords, axes.fit, axes.penalty]
    if spare := len(overlap) - width if basis is None else 0:
        arrays = [np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)]) for x in arrays]
    terms = axes.layout.offloaded(_curve_terms)(basis, overlap, *arrays)
    first, second = (x[:, :width] for x in terms)
    return lambda lams: squares + (d := 1 / axes.curvature(lams)) @ first.T + d**2 @ second.T


def _curve_terms(
    basis: Tensor, overlap: Tensor, cross: Tensor, coords: Tensor, fit: Tensor, penalty: Tensor
) -> tuple[Tensor, Tensor]:
    """What each dᵢ = 1/(fitᵢ + λ·penaltyᵢ) adds to the error, and what its square does.

    The quadratic term is Σᵢⱼ cᵢdᵢ·Mᵢⱼ·cⱼdⱼ. Partial fractions split each dᵢdⱼ into a multiple of dᵢ
    plus a multiple of dⱼ, so the sum over j is taken once for all λ. Where two axes nearly coincide
    that would cancel, and dᵢdⱼ ≈ (dᵢ² + dⱼ²)/2 serves instead. Either way the relative error is
    below ε^⅔.
    """
    xp, mixed = namespace(overlap), penalty[:, None] * fit
    if basis is not None:
        overlap, cross = matmul(basis.T, matmul(overlap, basis)), matmul(cross, basis)
    gap = mixed - mixed.T
    near = abs(gap) <= EPS ** (1 / 3) * (mixed + mixed.T) / 2
    far = xp.where(near, 0, overlap * penalty[:, None] / xp.where(near, 1, gap))
    first = 2 * coords * (matmul(coords, far.T) - cross)
    tied = np.flatnonzero(near.sum(axis=1) > 1) if on_host(near) else slice(None)
    among = matmul(coords[:, tied], (near * overlap)[tied][:, tied])
    return first, assigned(coords * xp.diagonal(overlap), (slice(None), tied), among) * coords
