"""Wide data, through the rows × rows kernel K = A·R⁻¹·Aᵀ of its penalised columns.

A coefficient vector is R⁻¹·Aᵀ·α for some amounts α of the rows. So is an adjoint, with amounts γ,
and the loss's derivative in the log of column j's penalty is −(Aᵀα)ⱼ·(Aᵀγ)ⱼ / Rⱼ. Free columns, and
any that would swamp the kernel, stay apart from it with coefficients of their own.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from jaxreg.design.factor import cholesky_solver
from jaxreg.design.folds import Folds
from jaxreg.design.frame import Explicit
from jaxreg.design.kernel import kernel_matrix
from jaxreg.design.passes import Data
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import Host, Tensor, as_slice, assigned, matmul, namespace, on_host
from jaxreg.runtime.sizes import batches, slices
from jaxreg.tuning.groups import Bands

# Below this many columns a group, multiplying the columns is faster than adding groups' kernels.
WORTH_KEEPING = 8


class Mixed(NamedTuple):
    matrix: Host
    inverse: Host  # (width,): R⁻¹, and 0 for the columns apart
    ridge: Host  # their own penalties


class Kernels:
    """Keeps each group's kernel where they fit, so that a new λ costs only their sum."""

    def __init__(self, problem: Problem, bands: Bands) -> None:
        self.problem, self.bands = problem, bands
        m, width = problem.design.shape
        if bands.free.sum() >= m:
            raise ValueError(
                f"penalty_factor leaves {bands.free.sum()} columns free, which fit the {m} rows "
                "exactly whatever λ is. Penalise more of them."
            )
        self.data = Data(problem.design, problem.budget.copies)
        self.apart = problem.design.chosen(bands.apart)
        self.floor = bands.floor[bands.apart]
        self.room = problem.budget.squares_that_fit(m, 1 / 4) // len(bands)
        self.room *= width >= WORTH_KEEPING * len(bands)
        self.kept: dict[int, tuple[Host, Host]] = {}

    def at(self, lams: Host, fold: int, weight: Host) -> Mixed:
        """For a fold with these training weights. Only standardising makes it the fold's own."""
        key, bands = fold * self.problem.standardize, self.bands
        factor, parts = self.kept.get(key) or (self.problem.factor(weight), None)
        ridge = bands.ridge(factor, lams)
        inverse = 1 / np.where(bands.apart, np.inf, ridge)
        if parts is None and len(self.kept) < self.room:
            each = (np.where(bands.member == i, inverse * lam, 0) for i, lam in enumerate(lams))
            parts = np.stack([kernel_matrix(self.problem.design, own) for own in each])
            self.kept[key] = factor, parts
        if parts is None:
            matrix = kernel_matrix(self.problem.design, inverse)
        else:
            matrix = np.tensordot(1 / lams, parts, 1)
        return Mixed(matrix, inverse, ridge[bands.apart])

    def gradient(self, kernel: Mixed, left: Host, right: Host, direct: Host) -> Host:
        """(groups,), from pairs α and γ (pairs, rows), and Σ θⱼ·vⱼ for the columns apart."""
        total, own = np.zeros(len(kernel.inverse)), self.problem.hosts.own
        for some in batches(len(left), self.problem.room_for(8 * len(total), 1 / 8)):
            amounts = np.concatenate([left[some], right[some]])[:, own]
            (combined,) = self.problem.design.column_sums(amounts, data=self.data)
            total += np.einsum("pj,pj->j", *np.split(combined, 2))
        total *= kernel.inverse
        total[self.bands.apart] = kernel.ridge * direct
        return -self.bands.total(total)


class Root(Explicit):
    """The columns apart, then L with L·Lᵀ = K: the same model as tall data with a plain ridge."""

    def __init__(self, kernels: Kernels, kernel: Mixed) -> None:
        m, self.count = kernels.apart.shape
        lower, order, rank, _ = linalg.lapack.dpstrf(kernel.matrix, lower=True)
        self.pivots, lower = order[:rank] - 1, np.tril(lower[:, :rank])
        scale = np.sqrt((lower**2).mean(axis=0))
        lower /= scale
        self.triangle, self.axes = lower[:rank], slice(self.count, self.count + rank)
        self.matrix = np.empty((m, self.count + rank))
        self.matrix[:, : self.count], self.matrix[order - 1, self.axes] = kernels.apart, lower
        self.ridge = np.concatenate([kernel.ridge + kernels.floor, scale**-2.0])
        design = kernels.problem.design
        self.shape, self.layout = self.matrix.shape, design.layout.in_memory()
        self.intercept, self.units = design.intercept, np.ones((2, self.shape[1]))

    def take(self, index: Host) -> Host:
        return self.matrix[self.layout.hosts.own][as_slice(index)]

    def export(self, theta: Host) -> Host:
        """θ apart, then what the rest adds to each row's η, which means the same at any λ."""
        added = theta[..., self.axes] @ self.matrix[:, self.axes].T
        return np.concatenate([theta[..., : self.count], added], axis=-1)

    def adopt(self, exported: Host) -> Host:
        flat = exported.reshape(-1, exported.shape[-1])
        theta = np.zeros((len(flat), self.shape[1]))
        theta[:, : self.count] = flat[:, : self.count]
        added = flat[:, self.count + self.pivots]
        theta[:, self.axes] = linalg.solve_triangular(self.triangle, added.T, lower=True).T
        return theta.reshape(*exported.shape[:-1], -1)

    def amounts(self, theta: Host) -> Host:
        """(vectors, rows): the α of each θ."""
        penalty_grad = (theta * self.ridge).reshape(-1, theta.shape[-1])[:, self.axes]
        amounts = np.zeros((len(penalty_grad), len(self.matrix)))
        amounts[:, self.pivots] = linalg.solve_triangular(
            self.triangle, penalty_grad.T, lower=True, trans="T", check_finite=False
        ).T
        return amounts


class ByKernel:
    """One linear target, at one Cholesky factorisation of the training rows' kernel per fold.

    It needs no kernel of each group, so it serves where `Together` has too many.
    """

    def __init__(self, problem: Problem, folds: Folds, kernels: Kernels, target: int) -> None:
        self.problem, self.folds, self.kernels = problem, folds, kernels
        offset = problem.offsets([target])
        self.y = problem.y([target])[0].astype(np.float64) - (0 if offset is None else offset[0, 0])
        self.y, weight = map(problem.hosts.gather, (self.y, problem.weight))
        if problem.fit_intercept:
            self.y -= np.average(self.y, weights=weight)

    def __call__(self, lams: Host, _: Host) -> tuple[Host, Host]:
        """The mean held-out loss at λ (1, groups), and its gradient in log λ."""
        problem, size = self.problem, self.folds.size
        loss, total, grad = 0.0, 0.0, np.zeros_like(lams)
        for batch in slices(size, 1 if problem.standardize else 32):
            pairs = [problem.weight * self.folds.pair(k) for k in range(batch.start, batch.stop)]
            kernel = self.kernels.at(lams[0], batch.start, pairs[0][0])
            pairs = [problem.hosts.gather(pair, axis=1) for pair in pairs]
            layout, apart = problem.design.layout, self.kernels.apart
            matrix = layout.put(kernel.matrix) if layout.factorises else kernel.matrix
            fold = partial(
                layout.offloaded(_fold), matrix, apart, kernel.ridge + self.kernels.floor
            )
            found = [fold(self.y, train, test) for train, test in pairs]
            losses, left, right, direct = map(np.stack, zip(*found, strict=True))
            if np.isnan(losses).any():
                return np.full(1, np.nan), grad
            loss, total = loss + losses.sum(), total + sum(test.sum() for _, test in pairs)
            grad += self.kernels.gradient(kernel, left, right, direct.sum(axis=0))
            problem.tick()
        return np.array([loss / total]), grad / total


def _fold(
    kernel: Tensor, apart: Tensor, ridge: Tensor, y: Tensor, train: Tensor, test: Tensor
) -> tuple[Tensor, ...]:
    """The summed loss, α, γ, and θⱼ·vⱼ for the columns apart, which have this `ridge`.

    The host takes the training rows alone. A device takes all, so that every fold has one shape.
    """
    xp, rows = namespace(kernel), np.flatnonzero(train) if on_host(kernel) else slice(None)
    root, square = xp.sqrt(train[rows])[:, None], kernel[rows][:, rows]
    square *= root
    square *= root.T
    diagonal = (np.arange(len(square)),) * 2
    inverse = cholesky_solver(assigned(square, diagonal, square[diagonal] + 1))
    through = root * inverse(root * apart[rows])
    schur = cholesky_solver(matmul(apart[rows].T, through) + xp.diag(ridge)) if len(ridge) else abs

    def solve(wanted: Tensor, balance: Any) -> tuple[Tensor, Tensor]:
        """α and β with (K + W⁻¹)·α + apart·β = wanted, and apartᵀ·α − R·β = balance."""
        beta = schur(matmul(wanted[rows], through) - balance)
        rest = wanted[rows] - matmul(apart[rows], beta)
        return assigned(0 * train, rows, root[:, 0] * inverse(root[:, 0] * rest)), beta

    alpha, beta = solve(y, 0)
    error = matmul(kernel, alpha) + matmul(apart, beta) - y
    slope = 2 * test * error
    absorbed, adjoint = solve(matmul(kernel, slope), matmul(slope, apart))
    return matmul(test, error**2), alpha, slope - absorbed, -beta * adjoint
