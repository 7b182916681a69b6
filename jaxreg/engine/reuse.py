"""Keeps the curvature of past loops, for lanes that start near where it was measured."""

import numpy as np

from jaxreg.design.stack import StackData
from jaxreg.engine.lanes import Lanes
from jaxreg.engine.preconditioner import Curvature, Recipe
from jaxreg.engine.runners import Runner
from jaxreg.runtime.arrays import Host

# It serves while the mean square of η's move, weighted by the rows' curvature, is under this.
# Lanes with many digits to go repay a closer one.
DRIFT, FINE_DRIFT = 0.4, 0.03


class Curvatures:
    """Those of groups of lanes, by their last problem and log λ, in at most `room` bytes."""

    def __init__(self, runner: Runner, room: float) -> None:
        self.runner, self.problems, self.room = runner, runner.problems, room
        self.kept: dict[int, dict[float, Curvature]] = {}

    def at(self, lanes: Lanes, recipe: Recipe, theta: Host, drift: float) -> Curvature | None:
        """Each group's, measured anew if none is within this drift of its θ.

        A compiled loop gets None, since measuring is part of its one program. So does a stack,
        whose many small groups are measured sooner than they are looked up.
        """
        if self.runner.plan.compiled or isinstance(self.problems.data, StackData):
            return None
        theta, x = recipe.last(theta), np.log(lanes.lam[:: lanes.folds] + 1e-300)
        keys = list(zip(recipe.problem[:, -1].tolist(), x.tolist(), strict=True))
        found = [self._near(*key, own, drift) for key, own in zip(keys, theta, strict=True)]
        if missing := [i for i, own in enumerate(found) if own is None]:
            some = np.arange(len(keys)) if self.runner.fixed_shapes else np.array(missing)
            new = recipe.only(some).measure(self.problems.loss, theta[some])
            for i, *parts in zip(some, *new, strict=True):
                found[i] = own = Curvature(*(x.copy() if len(some) > 1 else x for x in parts))
                self._keep(*keys[i], own, len(self.problems.factor) / lanes.folds)
        parts = list(zip(*found, strict=True))
        return Curvature(*(x[0][None] if len(x) == 1 else np.stack(x) for x in parts))

    def _near(self, problem: int, x: float, theta: Host, drift: float) -> Curvature | None:
        if not (own := self.kept.get(problem)):
            return None
        found = own[min(own, key=lambda other: abs(other - x))]
        if self.problems.likelihood.quadratic:
            return found
        move = theta - found.theta
        return found if np.vdot(move * found.diagonal, move) < drift * found.level.sum() else None

    def _keep(self, problem: int, x: float, curvature: Curvature, groups: float) -> None:
        """The largest λ make way, since a walk has left them behind."""
        own = self.kept.setdefault(problem, {})
        own[x] = curvature
        if groups * len(own) * sum(part.nbytes for part in curvature) > self.room:
            del own[max(own)]
