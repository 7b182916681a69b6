"""The criterion for every family and every form of `cv`: the engine refits one target's folds."""

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.design.passes import Data
from jaxreg.engine.build import Frames, engine_for, shape_of
from jaxreg.engine.iterative import batches_of, rows_of
from jaxreg.engine.lanes import Rows
from jaxreg.engine.minimise import Engine
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import Host
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.kernels import Kernels, Root
from jaxreg.tuning.sensitivity import Fits


class ByRefitting:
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
        self.kept: tuple[Engine, Host] | None = None  # with its folds' penalty factors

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

    def _engine(self, data: Data, rows: Rows, ridge: Host) -> Engine:
        shape, frames = shape_of(self.problem, len(ridge)), Frames(data, data, None)
        return engine_for(self.problem, shape, frames, rows, ridge, len(ridge), fixed=False)

    def _guess(self, count: int) -> Host | None:
        return None if self.last is None else self.last[np.arange(count) % len(self.last)]

    def _tall(self, data: Data, batch: slice, lams: Host) -> Host | float:
        """The held-out weight, the summed loss and its gradient, in one vector."""
        design, bands = self.problem.occupied, self.bands
        if self.kept is None or len(self.batches) > 1:
            factor = self.problem.factors((rows := self._rows(batch)).weight)
            first = design.narrowed(bands.ridge(factor, lams) + bands.floor)
            self.kept = self._engine(data, rows, first), factor
        ridge = bands.ridge(self.kept[1], lams)
        engine = self.kept[0].with_factor(design.narrowed(ridge + bands.floor))
        if (fits := Fits.found(engine, self._guess(len(ridge)), self.one_step)) is None:
            return np.nan
        self.last = fits.theta
        loss, left, right = fits.left_out() if self.one_step else fits.held_out()
        grad = np.einsum("krj,krj,kj->j", left, right, design.narrowed(ridge))
        return np.r_[engine.problems.held_out_total.sum(), loss, -bands.total(design.lift(grad))]

    def _wide(self, kernels: Kernels, batch: slice, lams: Host) -> Host | float:
        rows = self._rows(batch)
        kernel, guess = kernels.at(lams, batch.start, rows.weight[0]), self._guess(len(rows.weight))
        root = Root(kernels, kernel)
        engine = self._engine(Data(root, np.inf), rows, np.tile(root.ridge, (len(rows.weight), 1)))
        guess = None if guess is None else root.adopt(guess)
        if (fits := Fits.found(engine, guess, self.one_step)) is None:
            return np.nan
        self.last = root.export(fits.theta)
        loss, left, right = fits.left_out() if self.one_step else fits.held_out()
        direct = (left * right)[..., : root.count].sum(axis=(0, 1))
        grad = kernels.gradient(kernel, root.amounts(left), root.amounts(right), direct)
        return np.r_[engine.problems.held_out_total.sum(), loss, grad]
