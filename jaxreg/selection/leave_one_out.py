"""Leave-one-out: in closed form for the linear family, by lanes or by one Newton step otherwise.

Each yields pieces of two folds. Fold 0 predicts every row from the others, and fold 1 is the fit on
all rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg.data.arrays import EPS, Host, even, padded, slices
from jaxreg.data.design import row_blocks
from jaxreg.data.folds import Folds, all_rows
from jaxreg.data.layout import Layout
from jaxreg.fitting.curvature import Curvature
from jaxreg.fitting.lanes import solve_lanes
from jaxreg.fitting.linear import Targets
from jaxreg.fitting.paths import Path, Piece, RidgePath, for_targets
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.scoring import predictions
from jaxreg.objective import matmul
from jaxreg.solvers.kernel import KernelSpectrum
from jaxreg.solvers.orthogonal import orthogonal_spectrum
from jaxreg.solvers.spectral import SAFETY

# Limits on leave-one-out by refitting: rows, and rows × targets.
MOST_ROWS, MOST_FITS = 2_000, 20_000
# How many rows the closed form may hand over to refitting.
MOST_REFITS = 200

Scheme = Callable[[Problem, Host], Iterator[Piece]]


def scheme(problem: Problem, name: str) -> Scheme:
    """The method for `cv="loo"` or `cv="alo"`, or a refusal."""
    likelihood, rows = problem.likelihood, np.count_nonzero(problem.weight)
    if rows < 2:
        raise ValueError(f"cv={name!r} needs at least two rows with a positive weight.")
    problem.require_squares(f"cv={name!r}")
    if likelihood.name == "linear" and (name == "alo" or not problem.setup.standardize):
        return _closed_form
    if name == "alo" and likelihood.joint:
        raise ValueError("cv='alo' is not available for softmax. Use a number of folds.")
    if name == "loo" and (rows > MOST_ROWS or rows * problem.targets > MOST_FITS):
        raise ValueError(
            f"cv='loo' refits this model once per row, and is limited to {MOST_ROWS:,} rows and "
            f"{MOST_FITS:,} rows × targets; you have {rows:,} × {problem.targets:,}. Use "
            + ("a number of folds." if likelihood.joint else "cv='alo', its fast approximation.")
        )
    classes = problem.response.classes
    if classes is not None and not problem.response.many:
        sizes = np.bincount(problem.response.values[problem.weight > 0, 0])
        problem.check_classes(
            problem.weight * (sizes[problem.response.values[:, 0]] > 1),
            "the training rows when its only row is left out",
            "Merge or drop the class.",
        )
    return _by_lanes if name == "loo" else _one_step


@dataclass
class Table(Path):
    """Predictions that are already known: `coords` is η, (classes, λ, targets, rows)."""

    @property
    def layout(self) -> Layout:
        return self.frame.layout.replicated()

    def rows(self, index: Host, targets: slice) -> Host:
        return index

    def predictor(self, lams: Host, targets: slice) -> Callable[[Host], Host]:
        chosen = self.coords[:, lams, targets]
        return lambda index: chosen[..., index]


def _refits(problem: Problem, rows: Host, lams: Host) -> Iterator[Piece]:
    """A fold for each of these rows, and last the fit on all rows."""
    every = np.arange(problem.rows)
    folds = Folds(len(rows), lambda k: (every != rows[k], every == rows[k]))
    return solve_lanes(problem, folds.and_all_rows(problem.rows), lams)


def _tabulate(piece: Piece, row: int, place: int, eta: Host, converged: Host) -> None:
    eta[..., place][:, piece.lams, piece.targets] = predictions(piece, np.array([row]))[..., 0]
    converged[piece.lams, piece.targets] &= piece.converged


def _by_lanes(problem: Problem, lams: Host) -> Iterator[Piece]:
    rows = np.flatnonzero(problem.weight)
    most = problem.scratch / 2 / (8 * problem.columns * problem.targets * problem.rows)
    for part in slices(len(lams), even(len(lams), most)):
        shape = part.stop - part.start, problem.targets
        eta, converged = np.zeros((problem.columns, *shape, problem.rows)), np.ones(shape, bool)
        for piece in _refits(problem, rows, lams[part]):
            if piece.fold < len(rows):
                _tabulate(piece, rows[piece.fold], rows[piece.fold], eta, converged)
            else:
                yield piece._replace(fold=1, lams=piece.lams + part.start)
        table = Table(problem.design, eta, np.zeros(0))
        places, targets = np.arange(part.start, part.stop), slice(0, problem.targets)
        yield Piece(0, places, targets, table, converged, np.zeros(shape, int), False)


def _one_step(problem: Problem, lams: Host) -> Iterator[Piece]:
    curvature, m = Curvature(problem, lams), problem.rows
    for piece in solve_lanes(problem, all_rows(m), lams):
        yield piece._replace(fold=1)
        count, targets = piece.converged.shape
        for t in range(targets):
            target = piece.targets.start + t
            offset = problem.offsets([target])
            offset = np.zeros(m) if offset is None else offset[0, 0]
            for part in slices(count, even(count, problem.scratch / 8 / (8 * m))):
                where = part, slice(t, t + 1)
                path = replace(piece.path, coords=piece.path.coords[where], shift=np.zeros(1))
                some = Piece(
                    0,
                    piece.lams[part],
                    slice(target, target + 1),
                    path,
                    piece.converged[where],
                    piece.n_iter[where],
                    False,
                )
                blocks = row_blocks(np.arange(m), path.frame.shape[1] + count)
                eta = np.concatenate([predictions(some, rows) for rows, _ in blocks], axis=-1)
                for i, lam in enumerate(for_targets(lams, [target])[some.lams, 0]):
                    eta[:, i, 0] = curvature.left_out(eta[:, i, 0] + offset, target, lam) - offset
                    problem.tick()
                finite = np.isfinite(eta[0][..., problem.weight > 0]).all(axis=-1)
                yield some._replace(
                    path=Table(path.frame, eta, path.shift), converged=some.converged & finite
                )


@jax.jit
def _left_out(rows: tuple[Array, ...], coords: Array, filters: Array) -> Array:
    matrix, weight, y, residual, gap = rows
    changes = matmul((coords * filters).reshape(-1, matrix.shape[1]), matrix.T)
    residual = residual + changes.reshape(len(filters), *y.shape)
    gap = gap + weight * matmul(filters, matrix.T**2)
    return jnp.where(weight > 0, y - residual / gap, 0)[None]


@jax.jit
def _leverages(matrix: Array, weight: Array, filters: Array) -> Array:
    return weight * matmul(filters, matrix.T**2)


class LeftOut(RidgePath):
    """Row i's residual, left out, is eᵢ / (1 − hᵢ): its residual over one minus its leverage.

    Where a row can be fitted exactly, both vanish with λ and would cancel. Exact axes avoid that:
    each is written as its value at λ = 0, which is known to be zero for such a row, plus a sum
    that is proportional to λ.
    """

    def __init__(self, targets: Targets, axes: Any, coords: Any, lams: Host, exact: bool) -> None:
        super().__init__(axes, np.asarray(coords), targets.shift, lams)
        self.targets, self.exact, self.weight = targets, exact, targets.problem.weight
        self.fit, self.penalty = np.asarray(axes.fit), np.asarray(axes.penalty)
        self.refitted: dict[int, Host] = {}
        self.gap = np.ones(len(self.weight))
        if exact:
            self.gap -= self._leverage(1 / self.fit[None])[0]
            self.gap[self.gap <= min(axes.error, 1e-9)] = 0
            if isinstance(axes, KernelSpectrum):
                self.gap[:] = 0

    def _leverage(self, filters: Host) -> Host:
        blocks = row_blocks(np.arange(len(self.weight)), filters.shape[1] + len(filters))
        parts = (
            np.asarray(
                _leverages(self.frame.take(rows, size), padded(self.weight[rows], size), filters)
            )[:, : len(rows)]
            for rows, size in blocks
        )
        return np.concatenate(list(parts), axis=1)

    def _filters(self, lams: Host) -> Host:
        """(*λ, axes): what each axis adds to the residual and the gap, per unit of its own."""
        if not self.exact:
            return -1 / (self.fit + lams[..., None] * self.penalty)
        # At λ = 0 only the ratio matters, so any λ too small to change the fit will do.
        least = 1e-40 / ((self.penalty / self.fit).max(initial=0) or 1)
        ridge = np.maximum(lams, least)[..., None] * self.penalty
        return ridge / (self.fit + ridge) / self.fit

    def doubtful(self, lam: float, tol: float) -> Host:
        """The rows whose gap is too close to its own rounding error at this λ."""
        filters = self._filters(np.array([lam]))
        gap = self.gap + self._leverage(filters)[0]
        error = self.frame.error
        if self.exact:
            shrunk, rounding = filters[0] * self.fit, SAFETY * EPS * self.frame.rounding
            kept = (rounding * (1 - shrunk)).max(initial=0) + SAFETY * EPS
            error = np.where(self.gap == 0, (rounding * shrunk).max(initial=0), kept)
        return np.flatnonzero(~(gap * tol > error) & (self.weight > 0))

    def rows(self, index: Host, targets: slice) -> Any:
        matrix = self.frame.load(index).matrix
        y = residual = self.targets.take(index)[:, targets].T
        if self.exact and self.gap.any():
            residual = y - self.coords[targets] / self.fit @ np.asarray(matrix).T
        parts = (
            self.weight[index],
            y + self.shift[targets, None],
            residual * (self.gap[index] != 0),
            self.gap[index],
        )
        return index, jax.device_put((matrix, *parts))

    def predictor(self, lams: Host, targets: slice) -> Callable[[Any], Any]:
        filters = self._filters(for_targets(self.lams[lams], targets))
        coords = jax.device_put(self.coords[targets])

        def predict(rows: Any) -> Any:
            index, arrays = rows
            eta = _left_out(arrays, coords, filters)
            if self.refitted:
                eta = np.array(eta)
                for place in np.flatnonzero(np.isin(index, list(self.refitted))):
                    eta[..., place] = self.refitted[index[place]][:, lams, targets]
            return eta

        return predict


def _closed_form(problem: Problem, lams: Host) -> Iterator[Piece]:
    @cache
    def exact_axes() -> Any:
        return orthogonal_spectrum(problem.design, problem.weight, problem.factor(problem.weight))

    for piece in solve_lanes(problem, all_rows(problem.rows), lams, want_loss=True):
        yield piece._replace(fold=1)
        targets, grid = (
            Targets(problem, piece.targets),
            for_targets(lams, piece.targets)[piece.lams],
        )
        path = None
        if isinstance(piece.path, RidgePath):
            path = LeftOut(targets, piece.path.frame, piece.path.coords, grid, problem.wide)
        if path is None or len(path.doubtful(grid.min(), problem.tol)):
            coords = targets.moments(exact_axes(), problem.weight, gram=False).cross
            path = LeftOut(targets, exact_axes(), coords, grid, exact=True)
            piece = piece._replace(converged=piece.converged & _refit_doubtful(problem, path))
        yield piece._replace(path=path, loss=None)


def _refit_doubtful(problem: Problem, path: LeftOut) -> Host:
    """Refit the few rows that the closed form cannot resolve. Returns which lanes are sound."""
    part, lams = path.targets.part, path.lams
    shape = len(lams), part.stop - part.start
    doubtful = [path.doubtful(lam, problem.tol) for lam in lams.min(axis=1)]
    sound = np.array([len(rows) <= MOST_REFITS for rows in doubtful])
    rows = np.unique(
        np.concatenate([rows[: len(rows) * ok] for rows, ok in zip(doubtful, sound, strict=True)])
    )
    converged = np.broadcast_to(sound[:, None], shape).copy()
    if len(rows):
        eta = np.zeros((1, *shape, len(rows)))
        for piece in _refits(problem.only(part), rows, lams):
            if piece.fold < len(rows):
                _tabulate(piece, rows[piece.fold], piece.fold, eta, converged)
        path.refitted = dict(zip(rows.tolist(), np.moveaxis(eta, -1, 0), strict=True))
    return converged
