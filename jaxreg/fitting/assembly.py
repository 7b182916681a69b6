"""Gather the pieces of a fit on all rows into a result in the caller's units."""

import numpy as np

from jaxreg.data.arrays import Host, even, slices
from jaxreg.fitting.budget import check_result
from jaxreg.fitting.paths import Piece, RidgePath
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.results import Factored, Sweep
from jaxreg.fitting.scoring import mean_loss


class SweepBuilder:
    def __init__(self, problem: Problem, count: int, scored: bool = True) -> None:
        self.problem, self.scored = problem, scored
        shape = count, problem.targets
        # A linear sweep keeps its coefficients factored.
        kept = (
            min(count, 1 + min(problem.X.shape) / problem.targets) if problem.closed_form else count
        )
        size = (kept * problem.X.shape[1] + 4 * count) * problem.targets * problem.columns
        check_result(8 * size, "The coefficients", "Use fewer λ or targets, or refit=False.")
        self.coef: Host | Factored | None = None
        self.intercept = np.zeros((*shape, problem.columns), problem.dtype)
        self.converged, self.n_iter = np.zeros(shape, bool), np.zeros(shape, int)
        self.train_loss = np.zeros(shape)
        self.deficient = False

    def add(self, piece: Piece) -> None:
        problem, path = self.problem, piece.path
        where = piece.lams, piece.targets
        self.converged[where], self.n_iter[where] = piece.converged, piece.n_iter
        self.deficient |= piece.deficient
        if self.scored:
            self.train_loss[where] = mean_loss(problem, piece, np.ones(problem.rows))
        count, targets = self.converged.shape
        if isinstance(path, RidgePath) and (count - 1) * targets > path.frame.shape[1]:
            self._add_factored(piece, path)
            return
        n = problem.X.shape[1]
        if self.coef is None:
            self.coef = np.zeros((count, n, targets, problem.columns), problem.dtype)
        assert not isinstance(self.coef, Factored)
        most = problem.scratch / (8 * 4 * n * problem.columns)
        count, targets = piece.converged.shape
        for some in slices(targets, even(targets, most)):
            chosen = slice(piece.targets.start + some.start, piece.targets.start + some.stop)
            for part in slices(count, even(count, most / (some.stop - some.start))):
                theta = path.frame.lift(path.at(np.arange(part.start, part.stop), some))
                coef, intercept = problem.design.in_user_units(np.asarray(theta))
                self.coef[piece.lams[part], :, chosen] = coef.transpose(0, 3, 1, 2)
                self.intercept[piece.lams[part], chosen] = intercept + path.shift[some, None]

    def _add_factored(self, piece: Piece, path: RidgePath) -> None:
        axes = path.frame
        if self.coef is None:
            basis, self.intercepts = self.problem.design.in_user_units(
                np.asarray(axes.lift(np.eye(axes.shape[1])))
            )
            coords = np.zeros((len(basis), self.problem.targets))
            self.coef = Factored(basis.T, coords, np.array(axes.fit), np.array(axes.penalty))
        assert isinstance(self.coef, Factored)
        self.coef.coords[:, piece.targets] = coords = np.asarray(path.coords).T
        shrunk = self.intercepts / (self.coef.fit + path.lams * self.coef.penalty)
        self.intercept[:, piece.targets, 0] = shrunk @ coords + path.shift

    def joined(self, other: "SweepBuilder", order: Host) -> "SweepBuilder":
        """The λ of both, in this order. Neither may be factored."""
        both = SweepBuilder(self.problem, len(order), self.scored)
        for name in ("coef", "intercept", "converged", "n_iter", "train_loss"):
            setattr(both, name, np.concatenate([getattr(self, name), getattr(other, name)])[order])
        both.deficient = self.deficient or other.deficient
        return both

    def build(self, lams: Host, order: Host) -> Sweep:
        """`order` gives the place of each of the caller's `lams` among those that were solved."""
        problem, coef = self.problem, self.coef
        assert coef is not None
        same = np.array_equal(order, np.arange(len(self.converged)))
        targets = (problem.targets,) if problem.response.many else ()
        outputs = (problem.columns,) if problem.likelihood.joint else targets

        def shaped(array: Host, *shape: int) -> Host:
            return (array if same else array[order]).reshape(len(lams), *shape)

        return Sweep(
            lams,
            coef if isinstance(coef, Factored) else shaped(coef, -1, *outputs),
            shaped(self.intercept, *outputs),
            shaped(self.converged, *targets),
            shaped(self.n_iter, *targets),
            shaped(self.train_loss, *targets),
            problem.setup,
        )
