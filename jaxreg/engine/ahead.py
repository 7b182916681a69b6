"""A look down the path: half a Newton step from the last fits predicts those at any lower λ.

A search uses it to see a deeper minimum that lies beyond a rise or a plateau.
"""

import numpy as np

from jaxreg.design.passes import in_passes
from jaxreg.engine.adjoint import MOST_PRODUCTS, adjoint
from jaxreg.engine.lanes import Lanes
from jaxreg.engine.minimise import Engine
from jaxreg.model.penalty import penalty_grad
from jaxreg.runtime.arrays import Host, dot, each

# Two steps whose gains agree to this share are the same.
SAME = 2e-3
# Classes have little left to gain under one nat, and under this share of the first loss.
LITTLE = 1e-2
# Where the axes are not known, a look goes at least so many decades down.
BLIND_DECADES = 2


class Ahead:
    """From the rough θ that solves these lanes, which have one λ."""

    @in_passes()
    @np.errstate(all="ignore")
    def __init__(self, engine: Engine, lanes: Lanes, theta: Host) -> None:
        self.engine, self.lanes, self.lam = engine, lanes, lanes.lam[0]
        problems, runner = engine.problems, engine.runner
        objective, recipe = runner.objective(lanes, True), runner.recipe(lanes, True)
        self.theta = theta = theta.astype(objective.ridge.dtype, copy=False)
        # The audit's program measures both, and with nothing to reduce it does little else.
        *_, grad, self.curvature = adjoint(engine, lanes, theta, True, 1, MOST_PRODUCTS)
        self.grad = grad - penalty_grad(objective.ridge, theta, objective.basis)  # of the loss
        strengths = runner.plan.strengths  # Where they are not known, the columns stand in.
        floor = 1 / problems.factor.max() if strengths is None else strengths.min(initial=np.inf)
        # The λ at which the penalty matches the least curvature of any axis.
        level = self.curvature.level.min(axis=1) * recipe.total.min(axis=1)
        exists = problems.null.exists[recipe.problem[:, -1]]
        self.levels = np.where(exists, level, np.inf)  # of each group
        self.floor = floor * self.levels.min()
        if strengths is None:
            self.floor = min(self.floor, self.lam / 10 ** (BLIND_DECADES - 1))
        # Where classes have come apart, θ only grows along a line, and frees no more axes.
        self.apart = np.zeros(len(theta), bool)
        if problems.likelihood.classifies and self.floor < self.lam:
            little = np.minimum(problems.row_weight, LITTLE * problems.null.value)[lanes.problem]
            self.apart = self._step(self.floor / 100)[2] <= little
            if self.apart.all():
                self.floor = np.inf
        self.last: tuple[Host, tuple[Host, Host]] | None = None

    def _step(self, lam: float) -> tuple[Lanes, Host, Host]:
        """The lanes at this λ, Newton's step for them, and twice what it would gain."""
        runner, lanes = self.engine.runner, self.lanes._replace(lam=np.full(len(self.theta), lam))
        objective, recipe = runner.objective(lanes, True), runner.recipe(lanes, True)
        theta = self.theta.astype(objective.ridge.dtype, copy=False)
        grad = self.grad + penalty_grad(objective.ridge, theta, objective.basis)
        step = recipe.factorise(self.curvature, theta.dtype).solve(grad.astype(theta.dtype))
        exists = each(self.engine.problems.null.exists[lanes.problem])
        return lanes, np.where(np.isfinite(step) & exists, step, 0), dot(grad, step * exists)

    @in_passes()
    @np.errstate(all="ignore")
    def at(self, lam: float) -> tuple[Host, Host]:
        """The predicted θ and its held-out loss. A whole step may overshoot, so it takes half."""
        lanes, step, gain = self._step(lam)
        # A step that frees nothing new promises the same gain as the last, and predicts alike.
        if not (self.last and (abs(gain - self.last[0]) <= SAME * abs(gain)).all()):
            theta = self.theta - step / 2
            self.last = gain, (theta, self.engine.held_out(lanes, theta, True))
        return self.last[1]
