"""Wide data, through the rows × rows kernel K = A·R⁻¹·Aᵀ of its penalised columns.

A coefficient vector is R⁻¹·Aᵀ·α for some amounts α of the rows. So is an adjoint, with amounts γ,
and the loss's derivative in the log of column j's penalty is −(Aᵀα)ⱼ·(Aᵀγ)ⱼ / Rⱼ.
"""

from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import linalg

from jaxreg.data.arrays import Host, even, padded, slices
from jaxreg.data.folds import Folds
from jaxreg.fitting.problem import Problem
from jaxreg.selection.tuning_groups import Bands
from jaxreg.selection.tuning_passes import Table

# Below this many columns a group, multiplying the columns is faster than adding groups' kernels.
WORTH_KEEPING = 8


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
        self.table = Table(problem, problem.design.take, width)
        self.free = np.concatenate(
            [self._strip(i)[:, bands.free] for i in range(len(self.table.parts))]
        )
        self.room = problem.scratch / 4 // (8 * len(bands) * m**2)
        self.room *= width >= WORTH_KEEPING * len(bands)
        self.kept: dict[int, tuple[Host, Host]] = {}

    def _strip(self, i: int) -> Host:
        part = self.table.parts[i]
        return np.asarray(self.table.block(i).matrix)[: part.stop - part.start]

    def _products(self, multiplier: Host, sets: list[Any]) -> Host:
        """(sets, rows, rows): A·diag(multiplier)·Aᵀ over each set of columns."""
        parts, m = self.table.parts, self.problem.rows
        kernels = np.empty((len(sets), m, m))
        for i, j in combinations_with_replacement(range(len(parts)), 2):
            if i == j:
                scaled = self._strip(i) * multiplier
            other = self._strip(j)
            for kernel, columns in zip(kernels, sets, strict=True):
                kernel[parts[i], parts[j]] = block = scaled[:, columns] @ other[:, columns].T
                kernel[parts[j], parts[i]] = block.T
        return kernels

    def at(self, lams: Host, fold: int, weight: Host) -> tuple[Host, Host]:
        """K and R⁻¹ for a fold with these training weights. Only standardising makes it its own."""
        key = fold * self.problem.setup.standardize
        if key in self.kept:
            inverse, kernels = self.kept[key]
        else:
            inverse = 1 / np.where(self.bands.free, np.inf, self.problem.factor(weight))
            if len(self.kept) >= self.room:
                inverse = self.bands.ridge(inverse, 1 / lams)
                return self._products(inverse, [slice(None)])[0], inverse
            kernels = self._products(inverse, self.bands.columns())
            self.kept[key] = inverse, kernels
        return np.tensordot(1 / lams, kernels, 1), self.bands.ridge(inverse, 1 / lams)

    def gradient(self, inverse: Host, left: Host, right: Host) -> Host:
        """(groups,), summed over pairs of amounts (pairs, rows)."""
        total = np.zeros(len(inverse))
        for some in slices(len(left), even(len(left), self.problem.scratch / 512 / len(inverse))):
            both = np.concatenate([left[some], right[some]])
            combined = sum(
                both[:, part] @ self._strip(i) for i, part in enumerate(self.table.parts)
            )
            total += np.einsum("pj,pj->j", *np.split(combined, 2))
        return -self.bands.total(total * inverse)


class Root:
    """The free columns, then L with L·Lᵀ = K: the same model as tall data with a plain ridge."""

    def __init__(self, kernels: Kernels, kernel: Host) -> None:
        m, self.count = kernels.free.shape
        lower, order, rank, _ = linalg.lapack.dpstrf(kernel, lower=True)
        self.pivots, lower = order[:rank] - 1, np.tril(lower[:, :rank])
        scale = np.sqrt((lower**2).mean(axis=0))
        lower /= scale
        self.triangle, self.axes = lower[:rank], slice(self.count, self.count + rank)
        # Columns of zeros make up the rank, so that the shape stays the same at every λ.
        self.matrix, self.ridge = np.zeros((m, self.count + m)), np.ones(self.count + m)
        self.matrix[:, : self.count], self.matrix[order - 1, self.axes] = kernels.free, lower
        self.ridge[: self.count] = kernels.bands.floor[kernels.bands.free]
        self.ridge[self.axes] = scale**-2.0

    def take(self, index: Host, size: int) -> Host:
        return padded(self.matrix[index], size)

    def export(self, theta: Host) -> Host:
        """θ's free part, then what the rest adds to each row's η. That means the same at any λ."""
        added = theta[..., self.axes] @ self.matrix[:, self.axes].T
        return np.concatenate([theta[..., : self.count], added], axis=-1)

    def adopt(self, exported: Host) -> Host:
        flat = exported.reshape(-1, exported.shape[-1])
        theta = np.zeros_like(flat)
        theta[:, : self.count] = flat[:, : self.count]
        added = flat[:, self.count + self.pivots]
        theta[:, self.axes] = linalg.solve_triangular(self.triangle, added.T, lower=True).T
        return theta.reshape(exported.shape)

    def amounts(self, theta: Host) -> Host:
        """(vectors, rows): the α of each θ."""
        pull = (theta * self.ridge).reshape(-1, theta.shape[-1])[:, self.axes]
        amounts = np.zeros((len(pull), len(self.matrix)))
        amounts[:, self.pivots] = linalg.solve_triangular(
            self.triangle, pull.T, lower=True, trans="T", check_finite=False
        ).T
        return amounts


class KernelRidge:
    """One linear target, at one Cholesky factorisation of the training rows' kernel per fold."""

    def __init__(self, problem: Problem, folds: Folds, kernels: Kernels, target: int) -> None:
        self.problem, self.folds, self.kernels = problem, folds, kernels
        offset = problem.offsets([target])
        self.y = problem.y([target])[0].astype(np.float64) - (0 if offset is None else offset[0, 0])
        if problem.setup.fit_intercept:
            self.y -= np.average(self.y, weights=problem.weight)

    def __call__(self, lams: Host, _: Host) -> tuple[Host, Host]:
        """The mean held-out loss at λ (1, groups), and its gradient in log λ."""
        problem, size = self.problem, self.folds.size
        loss, total, grad = 0.0, 0.0, np.zeros_like(lams)
        for batch in slices(size, 1 if problem.setup.standardize else 32):
            pairs = [problem.weight * self.folds.pair(k) for k in range(batch.start, batch.stop)]
            kernel, inverse = self.kernels.at(lams[0], batch.start, pairs[0][0])
            try:
                losses, left, right = zip(*(self._fold(kernel, *p) for p in pairs), strict=True)
            except linalg.LinAlgError:
                return np.full(1, np.nan), grad
            loss, total = loss + sum(losses), total + sum(test.sum() for _, test in pairs)
            grad += self.kernels.gradient(inverse, np.stack(left), np.stack(right))
            problem.tick()
        return np.array([loss / total]), grad / total

    def _fold(self, kernel: Host, train: Host, test: Host) -> tuple[float, Host, Host]:
        """The summed loss, α and γ."""
        rows, free, bands = np.flatnonzero(train), self.kernels.free, self.kernels.bands
        square = kernel[rows][:, rows]
        square.flat[:: len(rows) + 1] += 1 / train[rows]
        lower = linalg.cho_factor(square.T, lower=True, overwrite_a=True, check_finite=False)
        through = linalg.cho_solve(lower, free[rows], check_finite=False)
        schur = free[rows].T @ through + np.diag(bands.floor[bands.free])

        def solve(wanted: Host, balance: Any) -> tuple[Host, Host]:
            """α and β with (K + W⁻¹)·α + free·β = wanted, and freeᵀ·α = balance."""
            beta, amounts = np.linalg.solve(schur, wanted[rows] @ through - balance), 0 * train
            rest = wanted[rows] - free[rows] @ beta
            amounts[rows] = linalg.cho_solve(lower, rest, check_finite=False)
            return amounts, beta

        alpha, beta = solve(self.y, 0)
        error = kernel @ alpha + free @ beta - self.y
        slope = 2 * test * error
        return test @ error**2, alpha, slope - solve(kernel @ slope, slope @ free)[0]
