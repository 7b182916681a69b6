"""The held-out residuals of wide ridge, and their slopes, for any targets at one set of λ.

Rows are scaled by the roots of their weights. With K the sum of the groups' kernels, each over its
λ, S = (K + I)⁻¹ maps y to its residuals a, once the columns apart have been projected out of it. A
fold's held-out residuals r are B⁻¹ times its part of a, where B is its diagonal block of S. So one
factorisation serves every fold and target. Their slope in the log of a group's 1/λ is −B⁻¹ times
the fold's part of S·K′·q, with K′ that group's share of K, and q the residuals of the fold's fit.

Vectors are rows. All of this runs where the kernels are, on the host or on a device.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxreg.design.factor import Inverse, shifted_inverse
from jaxreg.runtime.arrays import Tensor, matmul, namespace

# The folds come last among the rows, in runs of one size: (folds, rows in each).
Runs = tuple[tuple[int, int], ...]
# So many targets show how much of what a group can fit it does fit.
PROBES = 8


class Mixture(NamedTuple):
    kernels: Tensor  # (groups, rows, rows)
    shares: Tensor  # (groups,): what multiplies each
    apart: Tensor  # (rows, columns)
    ridge: Tensor  # (columns,): their penalty
    inverse: Tensor  # (groups, columns): 1 / that, for a group's own penalised columns

    def times(self, group: int, vectors: Tensor) -> Tensor:
        """By one group's share of K, with its columns that are apart. One past the last is I."""
        if group == len(self.shares):
            return vectors
        flat = vectors.reshape(-1, vectors.shape[-1])
        found = matmul(flat, self.kernels[group])
        found *= self.shares[group]
        if self.inverse.size:
            found += matmul(matmul(flat, self.apart) * self.inverse[group], self.apart.T)
        return found.reshape(vectors.shape)


class Smoother(NamedTuple):
    kernel: Tensor
    matrix: Tensor  # S
    blocks: list[Tensor]  # B⁻¹, (folds, rows, rows) for each run
    on_apart: Tensor  # (rows, columns): from y to the coefficients of the columns apart
    kernel_norm: Tensor
    inverse_norm: Tensor  # at least that of (K + I)⁻¹
    collinear: Tensor  # at least the condition number of the columns apart, squared


def _spans(runs: Runs, m: int) -> Iterator[tuple[slice, int, int]]:
    start = m - sum(count * size for count, size in runs)
    for count, size in runs:
        yield slice(start, start := start + count * size), count, size


def _by_fold(vectors: Tensor, count: int) -> Tensor:
    """(targets, folds · rows) → (folds, targets, rows)."""
    return vectors.reshape(len(vectors), count, -1).swapaxes(0, 1)


def smoother(runs: Runs, mixture: Mixture) -> Smoother:
    """NaN where a matrix is singular to rounding."""
    kernels, shares, apart, ridge, _ = mixture
    xp, m = namespace(kernels), len(apart)
    kernel = matmul(shares, kernels.reshape(len(kernels), -1)).reshape(m, m)
    kernel_norm, matrix = xp.linalg.norm(kernel) + 1, shifted_inverse(kernel)
    inverse_norm, on_apart, collinear = xp.minimum(xp.trace(matrix), 1), apart, xp.ones(())
    if apart.size:
        through = matmul(apart.T, matrix)
        schur = Inverse.of(matmul(through, apart), ridge)
        half = matmul(schur.whitening, through)
        matrix -= matmul(half.T, half)
        on_apart, collinear = matmul(half.T, schur.whitening), schur.spread.sum()
    blocks = []
    for span, count, size in _spans(runs, m):
        own = xp.einsum("kikj->kij", matrix[span, span].reshape(count, size, count, size))
        half = Inverse.of(own, xp.zeros(size, own.dtype)).whitening
        blocks.append(matmul(half.mT, half))
    return Smoother(kernel, matrix, blocks, on_apart, kernel_norm, inverse_norm, collinear)


def _held_out(runs: Runs, smoother: Smoother, a: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    for (span, count, _), block in zip(_spans(runs, a.shape[1]), smoother.blocks, strict=True):
        yield span, block, matmul(_by_fold(a[:, span], count), block)


def fitted(runs: Runs, apart: Tensor, smoother: Smoother, y: Tensor) -> tuple[Tensor, ...]:
    """The summed held-out loss, a, the coefficients apart, how far from y they add up to, and a
    bound on the norm of any B⁻¹.
    """
    xp, a = namespace(y), matmul(y, smoother.matrix)
    loss = sum(((r**2).sum(axis=(0, 2)) for *_, r in _held_out(runs, smoother, a)), 0 * y[:, 0])
    norms = [xp.abs(block).sum(axis=-1).max() for block in smoother.blocks]
    direct = matmul(y, smoother.on_apart)
    missed = xp.linalg.norm(y - a - matmul(a, smoother.kernel) - matmul(direct, apart.T), axis=1)
    return loss, a, direct, missed, xp.asarray([0, *norms]).max()


def expanded(runs: Runs, mixture: Mixture, smoother: Smoother, y: Tensor) -> tuple[Tensor, ...]:
    """The summed held-out loss, with its gradient and Gauss-Newton Hessian in the groups' log 1/λ.

    The noise, whose kernel is I, counts as a last group. Then come aᵀK′SK′a and aᵀK′a for each
    group, summed over some targets.
    """
    xp, matrix, groups = namespace(y), smoother.matrix, range(len(mixture.shares) + 1)
    a, (t, m) = matmul(y, matrix), y.shape
    squares = 0
    for span, block, r in _held_out(runs, smoother, a):
        own = matrix[span].reshape(*block.shape[:2], m)
        if len(block) * t <= m + t:
            q = a - matmul(r, own)
            moves = (matmul(mixture.times(g, q), own.mT) for g in groups)
        else:  # With so many folds and targets, it is cheaper to multiply the matrices first.
            shared = (mixture.times(g, own) for g in groups)
            moves = (
                _by_fold(matmul(a, part.reshape(-1, m).T), len(block))
                - matmul(r, matmul(own, part.mT))
                for part in shared
            )
        parts = [r, *(-matmul(move, block) for move in moves)]
        both = xp.stack([part.swapaxes(0, 1).reshape(t, -1) for part in parts], axis=1)
        squares += matmul(both, both.mT)
    probes = a[:PROBES] / (xp.linalg.norm(a[:PROBES], axis=1, keepdims=True) + 1e-30)
    fits = xp.stack([mixture.times(g, probes) for g in groups])
    again = matmul(fits.reshape(-1, m), matrix).reshape(fits.shape)
    leverage = xp.stack([(fits * other).sum(axis=(1, 2)) for other in (again, probes)])
    squares = xp.asarray(squares)
    return squares[:, 0, 0], 2 * squares[:, 0, 1:], 2 * squares[:, 1:, 1:], leverage
