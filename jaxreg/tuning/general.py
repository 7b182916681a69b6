"""The held-out loss of one target and its gradient, for every family and every form of `cv`."""

import numpy as np

from jaxreg.data.arrays import Host, even, slices
from jaxreg.data.folds import Folds
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.start import intercept_only
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.passes import Fits, Table, folds_that_fit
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
        data: Table | Kernels,
        target: int,
        one_step: bool,
    ) -> None:
        self.problem, self.folds, self.bands, self.data = problem, folds, bands, data
        self.target, self.one_step = target, one_step
        self.width = data.width if isinstance(data, Table) else sum(data.apart.shape)
        own_kernels = problem.wide and problem.setup.standardize
        self.size = 1 if own_kernels else even(folds.size, folds_that_fit(problem, self.width))
        self.last: Host | None = None
        self.kept: tuple[Fits, Host, Host, float] | None = None

    def __call__(self, lams: Host, _: Host) -> tuple[Host, Host]:
        """The mean held-out loss at λ (1, groups), and its gradient in log λ."""
        sums = np.zeros(2 + lams.size)
        for batch in slices(self.folds.size, self.size):
            if isinstance(self.data, Table):
                sums += self._tall(self.data, batch, lams[0])
            else:
                sums += self._wide(self.data, batch, lams[0])
            if np.isnan(sums).any():
                break
        return sums[1:2] / sums[0], sums[None, 2:] / sums[0]

    def _weights(self, batch: slice) -> tuple[Host, Host]:
        """A short batch is filled up with repeats that hold nothing out."""
        folds = np.resize(np.arange(batch.start, batch.stop), self.size)
        train, test = (
            np.concatenate([self.problem.weights(side, [self.target]) for side in sides])
            for sides in zip(*map(self.folds.pair, folds), strict=True)
        )
        test[batch.stop - batch.start :] = 0
        return train, test

    def _intercept_only(self, train: Host) -> Host:
        problem, target = self.problem, [self.target]
        theta = np.zeros((1, self.size, problem.columns, self.width))
        if problem.setup.fit_intercept:
            theta[..., 0] = intercept_only(
                problem, problem.y(target), train, problem.offsets(target)
            )[0]
        return theta

    def _tall(self, table: Table, batch: slice, lams: Host) -> Host | float:
        """The held-out weight, the summed loss and its gradient, in one vector."""
        if self.kept is None or self.size < self.folds.size:
            train, test = self._weights(batch)
            fits = Fits(self.problem, table, self.target, train, test)
            factor = np.stack([self.problem.factor(weight) for weight in train])
            self.kept = fits, factor, self._intercept_only(train), test.sum()
        fits, factor, safe, total = self.kept
        ridge = self.bands.ridge(factor, lams)
        theta = fits.minimise(
            ridge + self.bands.floor, safe, safe if self.last is None else self.last
        )
        if theta is None:
            return np.nan
        self.last = theta
        loss, left, right = fits.left_out(theta) if self.one_step else fits.held_out(theta)
        return np.r_[total, loss, -self.bands.total(np.einsum("krj,krj,kj->j", left, right, ridge))]

    def _wide(self, kernels: Kernels, batch: slice, lams: Host) -> Host | float:
        train, test = self._weights(batch)
        kernel = kernels.at(lams, batch.start, train[0])
        root, safe = Root(kernels, kernel), self._intercept_only(train)
        fits = Fits(
            self.problem, Table(self.problem, root.take, self.width), self.target, train, test
        )
        guess = safe if self.last is None else root.adopt(self.last)
        theta = fits.minimise(np.tile(root.ridge, (self.size, 1)), safe, guess)
        if theta is None:
            return np.nan
        self.last = root.export(theta)
        loss, left, right = fits.left_out(theta) if self.one_step else fits.held_out(theta)
        direct = (left * right)[..., : root.count].sum(axis=(0, 1))
        grad = kernels.gradient(kernel, root.amounts(left), root.amounts(right), direct)
        return np.r_[test.sum(), loss, grad]
