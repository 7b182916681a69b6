"""The axes by orthogonal factorisations, which never square the condition number.

This is the careful route, for data that is rank-deficient or nearly so. The rank depends on the
data, and JAX has no Jacobi SVD, so it runs in LAPACK on the host.
"""

from functools import reduce

import numpy as np
from scipy import linalg

from jaxreg.design.design import Design
from jaxreg.design.spectral import Spectrum
from jaxreg.runtime.arrays import EPS, Host
from jaxreg.runtime.sizes import row_blocks


def orthogonal_spectrum(outer: Design, weight: Host, factor: Host) -> Spectrum:
    """One axis per independent column. Dependent columns share it with the least penalty."""
    design = outer.occupied
    first, total = design.first, design.hosts.total(weight)
    mean, triangle = _centred_triangle(design, weight)
    # What rounding, of the caller's numbers or of ours, may have added to each column.
    size = np.abs(design.centre / design.scale + mean) + 8 * np.hypot(_norms(triangle), mean)
    error = 4 * EPS * np.sqrt(min(triangle.shape)) * np.where(size > 0, size, 1)
    whole, factor = factor, design.narrowed(factor)[first:]
    free = factor == 0

    free_basis, _ = _axes(triangle[:, free], error[free], design.scale[free])
    span = np.linalg.qr(triangle[:, free] @ free_basis)[0]
    rest = triangle[:, ~free]
    absorbed = span.T @ rest
    basis, singular = _axes(rest - span @ absorbed, error[~free], factor[~free] ** -0.5)
    absorbed = np.linalg.solve(span.T @ triangle[:, free] @ free_basis, absorbed @ basis)

    count = first + free_basis.shape[1]
    axes = np.zeros((design.shape[1], count + len(singular)))
    axes[first:][free, first:] = np.hstack([free_basis, -free_basis @ absorbed])
    axes[first:][~free, count:] = basis
    if first:
        axes[0] = -mean @ axes[1:]
        axes[0, 0] = 1
    penalty = np.concatenate([np.zeros(count), singular**-2.0])
    # Without squaring, an axis's rounding grows only with its length.
    rounding_gain = total * np.maximum(_norms(axes), 1)
    basis = design.lift(axes.T).T
    return Spectrum(outer, basis, np.full(len(penalty), total), penalty, whole, rounding_gain)


def _norms(matrix: Host) -> Host:
    return np.linalg.norm(matrix, axis=0)


def _stacked(upper: Host, lower: Host) -> Host:
    """A matrix with the Gram matrix of both together, and no more rows than columns."""
    both = np.vstack([upper, lower])
    return np.asarray(np.linalg.qr(both, mode="r")) if len(both) > both.shape[1] else both


def _centred_triangle(design: Design, weight: Host) -> tuple[Host, Host]:
    """The features' means, and a matrix R for which RᵀR is their covariance."""
    first, n = design.first, len(design.scale)
    mean = (design.moments(weight)[0] - design.centre) / design.scale * first
    triangle, share = np.zeros((0, first + n)), weight / design.hosts.total(weight)
    for rows in row_blocks(np.flatnonzero(weight), n):
        block = design.take(rows)
        block[:, first:] -= mean
        triangle = _stacked(triangle, block * np.sqrt(share[rows])[:, None])
    triangle = reduce(_stacked, design.hosts.collect(triangle))
    # The ones go through the factorisation too, to take out what rounding left of the means.
    if first:
        triangle = np.asarray(np.linalg.qr(triangle, mode="r"))
        mean += triangle[0, 1:] / triangle[0, 0]
    return mean, triangle[first:, first:]


def _axes(matrix: Host, error: Host, reach: Host) -> tuple[Host, Host]:
    """V with orthonormal matrix·V, and s such that V·diag(s) / reach is orthonormal too."""
    reduced, expand = _independent(matrix, error, reach)
    if not reduced.shape[1]:
        return np.zeros((len(reach), 0)), np.zeros(0)
    # Jacobi's method finds small singular values accurately, whatever the columns' scales.
    values, _, right, work, _, _ = linalg.lapack.dgejsv(reduced, joba=0, jobr=0, jobp=0)
    values = values * (work[0] / work[1])
    return reach[:, None] * (right if expand is None else expand @ right) / values, values


def _independent(matrix: Host, error: Host, reach: Host) -> tuple[Host, Host | None]:
    """matrix·diag(reach)·Q with independent columns, and the orthonormal Q, or None for I."""
    n = len(reach)
    if not matrix.size:
        return matrix[:, :0], None
    r, order = linalg.qr(matrix / error, mode="r", pivoting=True)
    rank = int((np.abs(np.diagonal(r)) > 1).sum())
    if rank in (0, n):
        return (matrix * reach)[:, :rank], None

    # Express the others by the columns that are cheapest to use, if those are independent.
    cheap, cheap_order = linalg.qr(matrix * reach, mode="r", pivoting=True)
    cheap /= (reach * error)[cheap_order]
    if np.all(np.abs(np.diagonal(cheap))[:rank] > 1):
        r, order = cheap, cheap_order
    inverse = linalg.solve_triangular(r[:rank, :rank], np.eye(rank))
    mix = linalg.solve_triangular(r[:rank, :rank], r[:rank, rank:])
    # A trace of rounding would let a large duplicate stand in for a small, unrelated column.
    mix[np.abs(mix) < np.minimum(_norms(inverse.T)[:, None], 1e-9 * np.abs(mix).max(axis=0))] = 0
    size = (reach * error)[order]
    q, upper = np.linalg.qr(np.vstack([np.eye(rank), mix.T * size[rank:, None] / size[:rank]]))
    expand = np.empty_like(q)
    expand[order] = q
    return (matrix[:, order[:rank]] * reach[order[:rank]]) @ upper.T, expand
