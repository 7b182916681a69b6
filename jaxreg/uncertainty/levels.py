"""Variances for sparse data with a column of many levels, which is eliminated and never made dense.

A coefficient is eᵀθ for some e. With u = H⁻¹e, its variance is uᵀ·(M + φλP)·u, so the u are found
a block at a time.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import issparse

from jaxreg.engine.grouped import Factorised
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import at_a_time, batches
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.model import GroupedModel, obstacle


def eliminating(problem: Problem, lams: Host) -> GroupedModel | None:
    """The model, if it has such a column, and every coefficient is determined at these λ."""
    if not issparse(problem.X) or obstacle(problem) or problem.design.blank.any():
        return None
    if not np.all(lams):
        return None
    model = GroupedModel.within(problem, Bands(problem, np.zeros(problem.X.shape[1], int)), np.inf)
    return model if model and model.eliminates and model.kept.all() else None


class LevelHessian:
    """At one λ, for the weighted curvatures of all the rows."""

    def __init__(self, model: GroupedModel, curvature: Host, lam: float) -> None:
        self.model, self.ridge = model, model.groups.factor * lam
        self.hessian: Factorised = model.form(curvature[model.held.rows])(np.array([lam]))

    @property
    def degrees_of_freedom(self) -> float:
        return float(self.hessian.freedom[0] + np.count_nonzero(self.ridge == 0))

    @property
    def unit_leverages(self) -> Host:
        found = np.zeros(self.model.problem.rows)
        found[self.model.held.rows] = self.hessian.unit_leverages
        return found

    def _units(self) -> Iterator[tuple[slice, Host]]:
        width = len(self.ridge)
        for some in batches(width, at_a_time(width)):
            yield some, np.eye(some.stop - some.start, width, some.start)

    @property
    def spent(self) -> float:
        """tr(2S − S²), where S smooths y: the degrees of freedom that the residuals lose."""
        squares = (
            self.ridge[x] @ self.hessian.solve(e) ** 2 @ self.ridge for x, e in self._units()
        )
        return len(self.ridge) - float(sum(squares))

    def shares(self, member: Host) -> Host:
        """(2, groups): the `shares` of `divisors`. `member` is the group of each design column."""
        own, root = member[self.model.held.columns], np.sqrt(self.ridge)
        found = np.zeros((2, member.max() + 1))
        for some, units in self._units():
            block = units * (root > 0) - root[some, None] * self.hessian.solve(units) * root
            block *= own[some, None] == own
            np.add.at(found.T, own[some], np.c_[np.vecdot(block, units), np.vecdot(block, block)])
        return found

    def variances(self, amounts: Host | None, dispersion: Host, shrinkage: bool) -> Host:
        """(targets, 1 + features), in the caller's units. M is Σ amount·aaᵀ over the rows, for
        amounts (targets, rows), or without them the loss's own Hessian times the dispersion.
        """
        model, held, design = self.model, self.model.held, self.model.problem.design

        def of(vectors: Host) -> Host:
            moves = self.hessian.solve(vectors)
            prior = moves**2 @ self.ridge
            if amounts is None:
                own = np.outer(dispersion, np.maximum(np.vecdot(moves, vectors) - prior, 0))
            else:
                parts = (moves[x] for x in batches(len(moves), at_a_time(len(held.rows))))
                weights = amounts[:, held.rows]
                own = np.hstack([weights @ model.matrix.predict(part).T ** 2 for part in parts])
            return own + shrinkage * np.outer(dispersion, prior)

        found = np.zeros((len(dispersion), design.shape[1]))
        found[:, held.columns] = np.hstack([of(vectors) for _, vectors in self._units()])
        # The caller's intercept is at the columns' own origin, where the sparse ones already are.
        origin = np.r_[np.ones(design.first), -design.origin / design.scale][held.columns]
        origin[len(held.full) :] = 0
        return np.hstack([of(origin[None]), found[:, design.first :] / design.scale**2])
