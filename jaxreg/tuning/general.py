"""The held-out loss of one target and its gradient, for every family and every form of `cv`."""

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.design.passes import Data
from jaxreg.engine.iterative import batches_of, rows_of
from jaxreg.engine.lanes import Rows
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import Host
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.passes import Fits
from jaxreg.tuning.wide import Kernels, Root


class Refitting:
    """Fits the folds in batches, each from where the last one ended.

    `data` is the design if that is tall, and its kernels if it is wide. With `one_step`, the only
    fold has every row, and each is left out by one Newton step.
    """

    def __init__(
        self,
        problem: Problem,
        folds: Folds,
        bands: Bands,
        data: Data | Kernels,
        target: int,
        one_step: bool,
    ) -> None:
        self.problem, self.folds, self.bands, self.data = problem, folds, bands, data
        self.target, self.one_step = slice(target, target + 1), one_step
        apart = problem.by_kernel and problem.standardize
        self.batches = [part for _, part in batches_of(problem.only(self.target), folds, apart)]
        self.last: Host | None = None
        self.kept: tuple[Fits, Host] | None = None

    @np.errstate(all="ignore")
    def __call__(self, lams: Host, _: Host) -> tuple[Host, Host]:
        """The mean held-out loss at λ (1, groups), and its gradient in log λ."""
        sums = np.zeros(2 + lams.size)
        for batch in self.batches:
            if isinstance(self.data, Data):
                sums += self._tall(self.data, batch, lams[0])
            else:
                sums += self._wide(self.data, batch, lams[0])
            if np.isnan(sums).any():
                break
        return sums[1:2] / sums[0], sums[None, 2:] / sums[0]

    def _rows(self, batch: slice) -> Rows:
        merged = None if self.one_step else self.problem.merged
        return rows_of(
            self.problem, [self.folds.pair(k) for k in np.r_[batch]], self.target, merged
        )

    def _guess(self, count: int) -> Host | None:
        return None if self.last is None else self.last[np.arange(count) % len(self.last)]

    def _tall(self, data: Data, batch: slice, lams: Host) -> Host | float:
        """The held-out weight, the summed loss and its gradient, in one vector."""
        if self.kept is None or len(self.batches) > 1:
            rows = self._rows(batch)
            factor = self.problem.factors(rows.weight)
            ridge = self.problem.occupied.narrowed(
                self.bands.ridge(factor, lams) + self.bands.floor
            )
            self.kept = Fits(self.problem, data, rows, ridge), factor
        fits, factor = self.kept
        ridge, design = self.bands.ridge(factor, lams), self.problem.occupied
        theta = fits.minimise(design.narrowed(ridge + self.bands.floor), self._guess(len(ridge)))
        if theta is None:
            return np.nan
        self.last = theta
        loss, left, right = fits.left_out(theta) if self.one_step else fits.held_out(theta)
        grad = np.einsum("krj,krj,kj->j", left, right, design.narrowed(ridge))
        grad = -self.bands.total(design.lift(grad))
        return np.r_[fits.problems.held_out_total.sum(), loss, grad]

    def _wide(self, kernels: Kernels, batch: slice, lams: Host) -> Host | float:
        rows = self._rows(batch)
        kernel, guess = kernels.at(lams, batch.start, rows.weight[0]), self._guess(len(rows.weight))
        root = Root(kernels, kernel)
        ridge = np.tile(root.ridge, (len(rows.weight), 1))
        fits = Fits(self.problem, Data(root, np.inf), rows, ridge)
        theta = fits.minimise(ridge, None if guess is None else root.adopt(guess))
        if theta is None:
            return np.nan
        self.last = root.export(theta)
        loss, left, right = fits.left_out(theta) if self.one_step else fits.held_out(theta)
        direct = (left * right)[..., : root.count].sum(axis=(0, 1))
        grad = kernels.gradient(kernel, root.amounts(left), root.amounts(right), direct)
        return np.r_[fits.problems.held_out_total.sum(), loss, grad]
