"""Wide banded ridge for many targets together: those with the same λ share one factorisation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.design.kernel import kernel_matrix
from jaxreg.design.passes import Data
from jaxreg.design.spectral import FACTORED
from jaxreg.engine.closed_form import Targets
from jaxreg.engine.problem import Problem
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import F32, F64, Host, Tensor, noise
from jaxreg.runtime.programs import fetched, staged
from jaxreg.runtime.sizes import batches, cycled
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.result import Refit
from jaxreg.tuning.shared.residuals import Mixture, Runs, expanded, fitted, smoother
from jaxreg.tuning.shared.rounds import Expansion

# Each target's model of its loss has groups² numbers.
MOST_GROUPS = 128
# More targets than this gain little from sharing their λ, and would stall the progress bar.
MOST_TARGETS = 4096
# One factorisation, with the products that use it, holds so many rows × rows matrices.
WORKING = 6
# Up to this norm of K, float32 gives a loss to about five digits.
MILD = 1e4
# So many random y show how far an error in y moves the coefficients.
SAMPLES = 4


class _FoldRows(NamedTuple):
    """Those that some folds share, with the folds' held-out rows last."""

    order: Host
    root: Host  # of their weights
    runs: Runs
    train: Host  # the weights that `standardize` goes by, of this process's rows


def _shared_rows(problem: Problem, labels: Host) -> _FoldRows:
    weight, labels = problem.hosts.gather(problem.weight), problem.hosts.gather(labels)
    index = np.flatnonzero(weight)
    sizes = np.bincount(labels[index] + 1)
    sizes[0] = 0
    index = index[np.lexsort((labels[index], sizes[labels[index] + 1]))]
    runs = zip(*(x.tolist() for x in np.unique(sizes[sizes > 0], return_counts=True)), strict=True)
    return _FoldRows(index, weight[index] ** 0.5, tuple(run[::-1] for run in runs), problem.weight)


def _own_rows(problem: Problem, pair: tuple[Host, Host]) -> _FoldRows:
    """Of one fold. A row that it both trains on and holds out comes twice."""
    both = problem.hosts.gather(problem.weight * pair, axis=1)
    side, index = np.nonzero(both)
    runs = ((1, int(side.sum())),) if side.any() else ()
    return _FoldRows(index, both[side, index] ** 0.5, runs, problem.weight * pair[0])


class _Stack(NamedTuple):
    """The groups' kernels on some rows, where the products run."""

    kernels: dict[np.dtype, Tensor]  # each with a norm of 1
    norms: Host
    apart: Host
    factor: Host


class _Fitted(NamedTuple):
    loss: Host
    residuals: Host
    direct: Host  # the coefficients of the columns apart
    change: Host  # the size of a change in y that has the effect of all the rounding
    drift: Host  # the error of the held-out predictions, as a share of y


class GroupKernels:
    """What every batch of targets shares. With `one_step`, `folds` says which rows to leave out."""

    def __init__(self, problem: Problem, folds: Folds, bands: Bands, one_step: bool) -> None:
        self.problem, self.bands = problem, bands
        labels = None if problem.standardize else folds.labels
        if one_step:
            places = np.arange(problem.hosts.rows)[problem.hosts.own]
            labels = np.where(folds.pair(0)[1], places, -1)
        self.rows = []  # The last has them all.
        if labels is None:
            self.rows = [_own_rows(problem, folds.pair(k)) for k in range(folds.size)]
            labels = np.full(problem.rows, -1)
        self.rows.append(_shared_rows(problem, labels))
        budget, self.size = problem.budget, max(len(rows.order) for rows in self.rows)
        spare = budget.kernels_that_fit(problem.hosts.rows, self.size)
        stack = 1.5 * len(bands)  # It has both precisions.
        wanted = max(int((spare - stack) // WORKING), 1)
        self.at_once = problem.design.layout.at_once(wanted, exchanges=True)
        self.room = (spare - WORKING * self.at_once) // stack
        self.kept: dict[int, _Stack] = {}
        self.data = Data(problem.design, budget.copies)

    @property
    def suitable(self) -> bool:
        few_free = self.bands.free.sum() < min(len(rows.order) for rows in self.rows)
        return bool(self.room >= 1 and few_free and len(self.bands) <= MOST_GROUPS)

    def parts(self) -> list[slice]:
        numbers = 3 * self.size + 3 * self.problem.design.shape[1] + 6 * len(self.bands) ** 2
        most = self.problem.room_for(numbers, self.problem.budget.without_hessians)
        return batches(self.problem.targets, min(most, MOST_TARGETS))

    def points(self, targets: int) -> int:
        """For how many sets of λ the factorisations cost what so many targets' products do.

        Half a second's arithmetic is granted anyway, and a call costs as much as 3·10⁸ operations.
        Targets beyond the number of rows earn no more sets, so many cost less than in proportion.
        """
        m, folds = self.size, sum(count for count, _ in self.rows[0].runs)
        products = 2 * m**2 * min(targets, m) * (len(self.bands) * (min(folds, 10) + 1) + 3)
        return int((products + 1e11 / len(self.rows)) / (4 * m**3 + 3e8))

    def stack(self, rows: _FoldRows, rough: bool) -> _Stack:
        stack = self.kept.get(id(rows)) or self._stack(rows)
        if len(self.kept) < self.room - 1 or len(self.rows) == 1:
            self.kept[id(rows)] = stack
        if rough and F32 not in stack.kernels:
            stack.kernels[F32] = stack.kernels[F64].astype(F32)
        return stack

    def _stack(self, rows: _FoldRows) -> _Stack:
        design, bands, m = self.problem.design, self.bands, len(rows.order)
        factor = self.problem.factor(rows.train)
        inverse = 1 / np.where(bands.apart, np.inf, factor)
        kernels, norms = np.empty((len(bands), m, m)), np.ones(len(bands))
        for g, kernel in enumerate(kernels):
            own = np.where(bands.member == g, inverse, 0)
            whole = kernel_matrix(design, own / (own.max() or 1))
            np.multiply(whole[rows.order][:, rows.order], rows.root, out=kernel)
            kernel *= rows.root[:, None]
            norm = np.linalg.norm(kernel)
            kernel /= norm or 1
            norms[g] = norm * own.max()
        apart = design.chosen(bands.apart)[rows.order] * rows.root[:, None]
        return _Stack({F64: design.layout.put(kernels)}, norms, apart, factor)

    def mixture(self, stack: _Stack, lams: Host, final: bool, rough: bool = False) -> Mixture:
        bands, shares = self.bands, stack.norms / lams
        ridge = bands.ridge(stack.factor, lams)[bands.apart]
        own = bands.member[bands.apart] == np.arange(len(bands))[:, None]
        inverse = own / np.where(ridge > 0, ridge, np.inf) if ridge.any() else own[:, :0]
        plain = len(ridge) == self.problem.design.first
        dtype = F32 if rough and plain and shares.sum() <= MILD else F64
        rest = shares, stack.apart, ridge + bands.floor[bands.apart] * (not final), inverse
        put = self.problem.design.layout.put
        return Mixture(stack.kernels[dtype], *put([part.astype(dtype) for part in rest]))


class Together:
    """A batch of targets."""

    def __init__(self, kernels: GroupKernels, part: slice) -> None:
        self.kernels, self.problem, self.part = kernels, kernels.problem, part
        targets = Targets(self.problem, part)
        self.y = self.problem.hosts.gather(targets.take(np.arange(self.problem.rows)), axis=1)
        every = kernels.rows[-1]
        self.shift, self.size = targets.shift, np.abs(self.y[:, every.order]).max(axis=1)
        self.y = self.y / np.where(self.size > 0, self.size, 1)[:, None]
        held_out = (rows.root[::-1][: sum(map(np.prod, rows.runs))] for rows in kernels.rows)
        self.held_out = sum(root @ root for root in held_out)

    def _by_point(self, work: Callable[[Host, Host], None], lams: Host) -> None:
        """`work(λ, places)` for each distinct row of `lams`, side by side."""
        points, which = np.unique(lams, axis=0, return_inverse=True)
        waiting = iter(np.argsort(-np.bincount(which), kind="stable").tolist())

        @np.errstate(all="ignore")
        def run(_: int) -> None:
            for i in waiting:
                work(points[i], np.flatnonzero(which == i))
                self.problem.tick()

        self.problem.design.layout.map(run, range(min(self.kernels.at_once, len(points))))

    def _tiles(self, rows: _FoldRows, y: Host, dtype: Any) -> Iterator[tuple[slice, Tensor]]:
        """A few targets at a time. On a device, repeats round their number up."""
        layout = self.problem.design.layout
        for some in batches(len(y), len(rows.order) / (len(self.kernels.bands) + 3) + 1):
            own = y[some] if layout.on_host else y[some][cycled(len(y[some]))]
            yield some, layout.put(own.astype(dtype, copy=False))

    def _weighted(self, rows: _FoldRows, targets: Host) -> Host:
        return self.y[targets][:, rows.order] * rows.root

    @np.errstate(all="ignore")
    def expand(self, lams: Host, targets: Host, rough: bool) -> Expansion:
        """At λ (targets, groups). With `rough`, float32 is used where it keeps enough digits."""
        count, groups = len(lams), lams.shape[1] + 1
        sums = [np.zeros((count, *x)) for x in ((), (groups,), (groups, groups), (2, groups))]

        def work(rows: _FoldRows, stack: _Stack, point: Host, places: Host) -> None:
            mixture = self.kernels.mixture(stack, point, False, rough)
            found, y = staged(smoother, rows.runs)(mixture), self._weighted(rows, targets[places])
            for some, tile in self._tiles(rows, y, mixture.shares.dtype):
                *parts, leverage = fetched(staged(expanded, rows.runs)(mixture, found, tile))
                for total, part in zip(sums, parts, strict=False):
                    total[places[some]] += part[: len(places[some])]
                sums[3][places[some]] += leverage

        for rows in self.kernels.rows:
            if rows.runs:
                self._by_point(partial(work, rows, self.kernels.stack(rows, rough)), lams)
        unit = self.size[targets] ** 2 / self.held_out
        loss, grad, hessian = ((total.T * unit).T for total in sums[:3])
        again, once = sums[3].swapaxes(0, 1)
        return Expansion(loss, grad, hessian, np.nan_to_num(again / once), once.argmax(axis=1))

    @np.errstate(all="ignore")
    def refit(self, lams: Host, targets: Host, report: Callable[[int], object]) -> Refit:
        """In float64. A fit is verified where rounding cannot have moved it by `tol`, nor its
        held-out predictions by that share of y.
        """
        problem, design, count = self.problem, self.problem.design, len(targets)
        loss, drift, sound = np.zeros(count), np.zeros(count), np.zeros(count, bool)
        theta = np.zeros((count, 1, design.shape[1]))

        def work(rows: _FoldRows, stack: _Stack, point: Host, places: Host) -> None:
            y, whole = self._weighted(rows, targets[places]), rows is self.kernels.rows[-1]
            y = np.vstack([y, noise(SAMPLES * whole, len(rows.order))])
            found, own = self._fitted(rows, stack, point, y), slice(len(places))
            loss[places] += found.loss[own]
            drift[places] = np.maximum(drift[places], found.drift[own])
            if whole:
                lifted = self._lift(rows, stack, point, found)
                theta[places], sizes = lifted[own], design.sizes(lifted)
                errors = found.change[own, None] * np.linalg.norm(sizes[-SAMPLES:], axis=0)
                sound[places] = (errors <= problem.aim * sizes[own]).all(axis=1)
                report(len(places))

        for rows in self.kernels.rows:
            self._by_point(partial(work, rows, self.kernels.stack(rows, False)), lams)
        sound &= problem.tol >= problem.finest
        theta *= self.size[targets, None, None]
        coef, intercept = design.in_user_units(theta)
        unit, shift = problem.coef_unit[self.part][targets, None], self.shift[targets, None]
        coef *= unit[..., None]
        status = np.where(
            [sound, sound & (drift <= problem.aim)], Status.CONVERGED, Status.ROUNDING
        )
        loss *= self.size[targets] ** 2 / self.held_out
        return Refit(
            loss, coef, (intercept + shift) * unit, status[0], status[1], np.ones(count, int)
        )

    def _fitted(self, rows: _FoldRows, stack: _Stack, point: Host, y: Host) -> _Fitted:
        mixture = self.kernels.mixture(stack, point, True)
        found = staged(smoother, rows.runs)(mixture)
        norm, inverse_norm, collinear = fetched(found[-3:])
        parts = []
        for some, tile in self._tiles(rows, y, F64):
            *own, block_norm = fetched(staged(fitted, rows.runs)(mixture.apart, found, tile))
            parts.append([part[: len(y[some])] for part in own])
        loss, residuals, direct, change = map(np.concatenate, zip(*parts, strict=True))
        size = np.linalg.norm(y, axis=1)
        change += FACTORED * (norm * np.linalg.norm(residuals, axis=1) + collinear * size)
        drift = block_norm**0.5 * change / (size + 1e-300) + FACTORED * block_norm * inverse_norm
        return _Fitted(loss, residuals, direct, change, drift)

    def _lift(self, rows: _FoldRows, stack: _Stack, point: Host, found: _Fitted) -> Host:
        """θ (vectors, 1, width), of a fit on all the rows."""
        bands, hosts = self.kernels.bands, self.problem.hosts
        amounts = np.zeros((len(found.loss), hosts.rows))
        amounts[:, rows.order] = found.residuals * rows.root
        (theta,) = self.problem.design.column_sums(amounts[:, hosts.own], data=self.kernels.data)
        theta = theta / bands.ridge(np.where(bands.apart, np.inf, stack.factor), point)
        theta[:, bands.apart] = found.direct
        return theta[:, None]
