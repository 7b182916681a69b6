"""With many groups, a pull of the log λ towards each other, so that they do not fit the folds.

Counted in deviance, a search gains about half a unit per group even where the groups are alike.
What it gains beyond that measures how much they differ, and the pull is in inverse proportion, as
the precision of a prior fitted to the data would be. The prior has heavy tails, so that a group in
other units can still go its own way.
"""

from dataclasses import dataclass

import numpy as np

from jaxreg.runtime.arrays import Host
from jaxreg.selection.tuning.search import Objective

# So few groups are tuned freely, and so are any with so many held-out rows each. Their λ can
# overfit by about groups / rows of the loss.
FEW_GROUPS, AMPLE_ROWS = 10, 200
# The gain per group that noise alone brings, and the pull at one unit more.
CHANCE, PULL = 0.5, 2.0
# A pull that leaves the λ as good as equal.
FIRMEST = 100.0
# The degrees of freedom of the prior, which is Student's.
TAILS = 4.0


def needs_pooling(groups: int, rows: int) -> bool:
    return groups > FEW_GROUPS and rows < AMPLE_ROWS * groups


@dataclass
class Pooled:
    """An objective with the pull added."""

    objective: Objective
    strength: Host  # (targets,)
    movable: Host  # (groups,): those with anything to penalise

    @staticmethod
    def after(objective: Objective, gain: Host, unit: Host, movable: Host) -> "Pooled":
        """A free search lowered the loss by `gain`, and a unit of deviance is `unit` of it."""
        excess = np.nan_to_num(gain / (unit + 1e-300) / max(movable.sum(), 1)) - CHANCE
        return Pooled(objective, unit * PULL / np.maximum(excess, PULL / FIRMEST), movable)

    def __call__(self, lams: Host, targets: Host) -> tuple[Host, Host]:
        loss, grad = self.objective(lams, targets)
        logs = np.log(lams[:, self.movable])
        centre = np.median(logs, axis=1, keepdims=True)
        for _ in range(30):  # The centre that suits them best adds nothing to the gradient.
            weight = 1 / (1 + (logs - centre) ** 2 / TAILS)
            centre = np.average(logs, 1, weight, keepdims=True)
        apart, strength = logs - centre, self.strength[targets]
        grad[:, self.movable] += 2 * strength[:, None] * apart / (1 + apart**2 / TAILS)
        return loss + strength * TAILS * np.log1p(apart**2 / TAILS).sum(axis=1), grad
