"""The axes of wide data, from the rows × rows kernel A·F⁻¹·Aᵀ of its penalised columns."""

from functools import cached_property, reduce
from typing import Any

import jax
import numpy as np
from scipy.linalg import solve_triangular

from jaxreg.design.dense import outer
from jaxreg.design.design import Design, KernelDesign
from jaxreg.design.frame import Explicit, norms
from jaxreg.design.scan import Placed
from jaxreg.design.sharded import Sharded
from jaxreg.design.spectral import FACTORED, Axes, relative
from jaxreg.design.threads import scipy_lapack, shares, side_by_side
from jaxreg.runtime.arrays import (
    EPS,
    F64,
    Host,
    Tensor,
    add_trees,
    as_slice,
    assigned,
    chosen,
    matmul,
    namespace,
    on_host,
    weighted,
)
from jaxreg.runtime.programs import staged
from jaxreg.runtime.sizes import PRODUCT_ROWS, TEMPORARY, batches

# Past this ratio between the columns' weights in a norm, the penalty's norm says too little of it.
UNEVEN = 1e3


def kernel_matrix(design: Design, inverse: Host) -> Host:
    """A·diag(inverse)·Aᵀ over the features. A blank column, or a weight of 0, costs nothing."""
    return np.asarray(_kernel(design, inverse))[: design.shape[0], : design.shape[0]]


def _kernel(design: Design, inverse: Host) -> Tensor:
    """The same where the products run. On the devices, further rows may fill it up."""
    layout, m, root = design.layout, design.shape[0], np.sqrt(inverse[design.first :])
    numbers = layout.room if layout.mesh else min(layout.room, TEMPORARY)
    columns, most = np.flatnonzero(root * ~design.blank), max(numbers // m, min(m, PRODUCT_ROWS))
    if isinstance(layout, Sharded) and layout.factorises:
        return layout.kernel(columns, design.scaling_of(columns, root))
    threads = 1 if design.hosts.link else layout.threads  # Exchanges must keep their order.
    strips = [columns[x] for x in batches(len(columns), min(most, len(columns) / threads + 1))]

    def total(share: slice) -> Tensor:
        parts = (design.columns(strip, root) for strip in strips[share])
        return reduce(add_trees, map(staged(outer), parts))

    sums = side_by_side(total, shares(len(strips), threads), threads)
    return np.asarray(reduce(add_trees, sums)) if sums else np.zeros((m, m))


def _decomposed(kernel: Tensor, weight: Tensor, q: Tensor, unit: Tensor) -> tuple[Tensor, ...]:
    """The parts of a `KernelSpectrum`, where q and `unit` are the free columns made orthonormal,
    on the weighted training rows and on all the rows.

    The host takes the training rows alone. A device takes all, so that every fold has one shape:
    each row without weight then leaves an empty axis, and these come last.
    """
    xp, count, trains = namespace(kernel, weight), q.shape[1], weight > 0
    index: Any = slice(None)
    others: Any = slice(None)
    if on_host(kernel):
        index, others = as_slice(np.flatnonzero(trains)), np.flatnonzero(~trains)
    elif kernel.shape[1] < len(kernel):
        kernel = xp.pad(kernel, ((0, 0), (0, len(kernel) - kernel.shape[1])))
    root, q, scale = xp.sqrt(weight[index])[:, None], q[index], xp.sqrt(weight.sum())
    square = weighted(weighted(kernel[index][:, index], root), root.T)
    # A bound on the largest eigenvalue that is the same for a weight and for a repeated row.
    largest = (matmul(abs(square), root) / xp.where(root > 0, root, 1)).max()
    mixed = matmul(square, q)

    # The free columns are projected out. They get a negative eigenvalue, which sorts first.
    shift, spare = xp.trace(square) / trains.sum(), (root == 0).sum()
    half = matmul(q, matmul(q.T, mixed) - shift * xp.eye(count)) / 2 - mixed
    square += matmul(xp.hstack([half, q]), xp.hstack([q, half]).T)
    if not on_host(square):
        square -= xp.diag(shift * (root[:, 0] == 0))
    square = (
        square if on_host(square) and largest < np.inf else xp.where(largest < np.inf, square, 0)
    )
    values, vectors = (part[..., count:] for part in xp.linalg.eigh(square))
    if not on_host(square):
        values, vectors = (xp.roll(part, -spare, -1) for part in (values, vectors))
        vectors *= xp.arange(len(values)) < len(values) - spare

    # Every axis is scaled to a mean square of 1 over the training rows.
    amounts = vectors * (scale / xp.maximum(values, EPS * largest))
    free = xp.hstack([scale * xp.eye(count), -matmul(mixed.T, amounts)])
    amounts *= root
    matrix, rest = matmul(unit, free), slice(count, None)
    outside = matrix[others, rest] + matmul(kernel[others][:, index], amounts)
    matrix = assigned(matrix, (others, rest), outside)
    inside = chosen(root[:, 0] > 0, vectors * (scale / root), matrix[index, rest])
    return assigned(matrix, (index, rest), inside), amounts, free, values, largest


class Kernel:
    """The kernel for one set of penalty factors. Every fold that shares them shares it."""

    def __init__(self, design: Design, factor: Host) -> None:
        self.design, self.factor, m = design, factor, design.shape[0]
        self.inverse = np.divide(1, factor, out=np.zeros_like(factor), where=factor > 0)
        self.given = isinstance(design, KernelDesign)
        self.matrix, layout = (
            design.layout.X if self.given else _kernel(design, self.inverse),
            design.layout,
        )
        if layout.factorises and on_host(self.matrix):
            moved = self.given and isinstance(layout, Sharded)
            self.matrix = layout.matrix if moved else layout.spread(self.matrix, layout.span_for(m))  # type: ignore[attr-defined]
        # A blank column's coefficient is 0, whatever its penalty.
        self.is_free = (factor == 0) & (design.widen(design.blank) == 0)
        self.free = np.ones((m, design.first))
        if design.first < self.is_free.sum() < m:
            self.free = design.chosen(self.is_free)

    def spectrum(self, weight: Host) -> "KernelSpectrum | None":
        """The axes for these weights on every host's rows, unless the free columns leave none."""
        index, count = np.flatnonzero(weight), int(self.is_free.sum())
        if count >= len(index):
            return None
        columns = np.sqrt(weight[index])[:, None] * self.free[index]
        own, r = np.linalg.qr(columns)
        pivots = np.diagonal(r)
        if np.any(np.abs(pivots) <= EPS**0.25 * np.linalg.norm(columns, axis=0)):
            return None
        r, (q, unit) = r * np.sign(pivots)[:, None], np.zeros((2, len(self.matrix), count))
        q[index] = own * np.sign(pivots)
        with scipy_lapack(count):
            unit[: len(weight)] = solve_triangular(r, self.free.T, trans="T", check_finite=False).T
        padded = np.pad(weight.astype(F64), (0, len(q) - len(weight)))
        with np.errstate(all="ignore"):
            matrix, amounts, *others = staged(_decomposed)(self.matrix, padded, q, unit)
        free, values, largest = others if on_host(matrix) else jax.device_get(others)
        if not 0 < largest < np.inf:
            return None
        least = 0.0
        if isinstance(design := self.design, KernelDesign):
            least = min(values[0], np.diagonal(design.layout.X).min())
            _refuse_indefinite(least, largest, design.slack)
        width = len(index) - count
        values = np.maximum(values[:width], EPS * largest)
        with scipy_lapack(count):
            free = solve_triangular(r, free[:, : len(index)], check_finite=False)
        parts = self, matrix, index, amounts, free, weight.sum(), values, largest
        return GivenSpectrum(*parts, least=least) if self.given else KernelSpectrum(*parts)


def _refuse_indefinite(least: float, largest: float, slack: float) -> None:
    if least < -slack * largest:
        raise ValueError(
            f"The kernel is indefinite: it has an eigenvalue of about {least:.3g}, beside a "
            f"largest of up to {largest:.3g}, so the cost has no minimum. Use another kernel, such "
            "as 'rbf', or other kernel_options."
        )


class KernelSpectrum(Explicit, Axes):
    """The axes of one fold: the free columns, then the kernel's eigenvectors.

    An axis is a combination of the training rows, so no features × axes matrix is formed.
    """

    def __init__(
        self,
        kernel: Kernel,
        matrix: Tensor,  # (rows, axes): every row in these coordinates, where they were found
        index: Host,  # the training rows
        amounts: Tensor,  # (training rows, eigenvectors): each as amounts of those
        free: Host,  # (free columns, axes): each axis's coefficients on the free columns
        total: float,  # the rows' weight
        values: Host,
        largest: float,  # at least the largest eigenvalue, against which all are rounded
    ) -> None:
        penalty = np.concatenate([np.zeros(len(free)), total / values])
        super().__init__(kernel.design, np.full(len(index), total), penalty, kernel.factor)
        self.matrix = matrix[self.design.hosts.own] if on_host(matrix) else matrix
        self.index, self._amounts, self.free, self.is_free = index, amounts, free, kernel.is_free
        self.inverse, self.layout = kernel.inverse, kernel.design.layout.in_memory()
        self.rounding_gain = np.concatenate([np.ones(len(free)), largest / values])

    @cached_property
    def _on_free(self) -> Host:
        """(2, free columns, axes): each norm's part on the free columns."""
        return self.design.units[:, self.is_free, None] * self.free

    @cached_property
    def units(self) -> Host:  # type: ignore[override]
        free = len(self.fit) * (self._on_free**2).sum(axis=1)
        return np.sqrt(free + self.ratios[1][:, None] ** 2 * self.penalty)

    @property
    def rounding(self) -> Host:
        """The kernel's rounding changes η alone: the gradient is exact in the rows' amounts."""
        return np.stack([self.rounding_gain, np.ones(len(self.fit))])

    def take(self, index: Host) -> Host:
        return self._on_host[as_slice(index)]

    @cached_property
    def amounts(self) -> Host:
        if on_host(self._amounts):
            return self._amounts
        return np.asarray(self._amounts)[self.index, : self.shape[1] - len(self.free)]

    def unexplained(self, coords: Host, lams: Host) -> Host:
        """(λ, targets): the squared error on the training rows, which these axes span."""
        left = lams[:, None] * self.penalty / self.curvature(lams)
        return (left**2 / self.fit) @ (coords**2).T

    @cached_property
    def _on_host(self) -> Host:
        return np.asarray(self.matrix)[:, : self.shape[1]]

    @property
    def stored_width(self) -> int:
        return self.matrix.shape[1]

    @property
    def span(self) -> int | None:
        return super().span if on_host(self.matrix) else len(self.matrix) // self.layout.devices

    def placed(self, dtype: np.dtype) -> Placed:
        if on_host(self.matrix):
            return super().placed(dtype)
        self.matrix = self.layout.put(self.matrix, 0)
        return Placed(self.matrix, width=self.shape[1])

    def lift(self, coords: Tensor) -> Host:
        flat = np.asarray(coords).reshape(-1, len(self.fit))
        amounts = np.zeros((len(flat), self.shape[0]))
        amounts[:, self.index] = flat[:, len(self.free) :] @ self.amounts.T
        theta = self._of_amounts(amounts[:, self.design.hosts.own])
        theta[:, self.is_free] = flat @ self.free.T
        return theta.reshape(*coords.shape[:-1], -1)

    def _of_amounts(self, amounts: Host) -> Host:
        design = self.design.occupied
        return design.lift(design.column_sums(amounts)[0]) * self.inverse

    def sizes(self, coords: Host) -> Host:
        least, most = self.ratios
        if np.any(most > UNEVEN * least):
            return self.design.sizes(self.lift(coords))
        free = np.einsum("ufa,...ka->...ufk", self._on_free, coords)
        rest = norms(coords, least[:, None] * np.sqrt(self.penalty))
        return np.sqrt(rest**2 + (free**2).sum(axis=(-2, -1)))

    def inexact(self, lams: Host) -> Host:
        return FACTORED * (self.rounding_gain * self.fit / self.curvature(lams)).max(axis=-1)

    def inexact_axes(self) -> Host:
        return FACTORED * self.rounding_gain

    def errors(self, coords: Host, lams: Host, squares: Host, exact: bool) -> Host:
        if exact:
            sizes = self._expanded(coords, lams, self.design.units)
        else:
            sizes = self._norm(coords, lams, self.penalty)[..., None] * self.ratios[0]
        # The kernel's rounding and y's act as a change of y, which each axis passes on by so much.
        change = self._norm(coords, lams, self.rounding_gain**2) + np.sqrt(squares / self.fit[0])
        gain = (self.units * self.fit / self.curvature(lams)[..., None, :]).max(axis=-1)
        inexact, errors = self.inexact(lams), FACTORED * gain * change[..., None]
        return np.where(inexact < 0.5, relative(errors, sizes) / (1 - inexact) + EPS, np.inf)


class GivenSpectrum(KernelSpectrum):
    """That of a caller's kernel, whose coefficients are the amounts themselves.

    An iterative fit's `tol` is in the kernel's own norm, √(aᵀKa).
    """

    def __init__(self, *parts: Any, least: float) -> None:
        """`least` is the kernel's least eigenvalue. A negative one is rounding, taken as 0."""
        super().__init__(*parts)
        self.noise = max(-least, 0)

    def _of_amounts(self, amounts: Host) -> Host:
        return np.pad(amounts, ((0, 0), (self.design.first, 0)))

    def errors(self, coords: Host, lams: Host, squares: Host, exact: bool) -> Host:
        """A change in K moves the amounts by its share of the least eigenvalue of K + λ."""
        inexact = self.inexact(lams) + np.zeros(len(coords))
        # Near so small a λ, the kernel as it is given has no minimum.
        return np.where((inexact < 0.5) & (lams >= 10 * self.noise), 2 * inexact + EPS, np.inf)
