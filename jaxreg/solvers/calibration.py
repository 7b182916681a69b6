"""Test whether a borrowed Hessian's estimate of the error can be believed.

It can be far too large in some direction, such as a rare feature that only the held-out rows have,
and then it hides the error there. So each anchor is pushed away at random, and must find its way
back. It aims lower, the more its steps show the estimate to fall short.
"""

from typing import Any

import jax
import numpy as np

from jaxreg.data.arrays import Host, noise
from jaxreg.solvers.preconditioners import applied
from jaxreg.solvers.quasi_newton import (
    HISTORY,
    begin,
    coarse_loss_and_gradient,
    loss_and_gradient,
    norms,
    rounding_floor,
)
from jaxreg.solvers.stepper import COARSE, Stepper

# A borrowed Hessian underestimates the error somewhat, so its lanes aim this far below `tol`.
MARGIN = 4.0
# An anchor that stays this many times `tol` away, after a push of ten, is blind in some direction.
BLIND = 3.0
# A larger shortfall would put the aim among float32's rounding, where an estimate means nothing.
FLOAT32_SHORTFALL = 16.0


def _probe(number: int, classes: int, width: int) -> Host:
    """A random direction that spares no coefficient, and sums to zero over softmax's classes."""
    probe = noise(number + 1, classes, width)[-1]
    if classes == 1:
        return probe + np.sign(probe) / 2
    probe += np.where(probe >= np.median(probe, axis=0), 0.75, -0.75)
    return probe - probe.mean(axis=0)


class Calibration:
    """The test, for anchors that have been solved and have their preconditioners."""

    def __init__(self, stepper: Stepper, anchors: Host) -> None:
        self.stepper, self.anchors = stepper, anchors
        self.lanes, self.frame = stepper.lanes, stepper.data.frame
        self.inverse = stepper.borrow(anchors)
        self.aim = np.full(self.lanes.lams[anchors].shape, stepper.tol / MARGIN)
        self.goal = stepper.goal(anchors, self.aim)._replace(factor=self.lanes.factor)

    def run(self) -> Host:
        """The estimated error that each anchor must reach for its true error to be within `tol`.

        One that does not come back aims lower, and in the end at 0, which leaves it and its
        neighbours to the next method. The neighbours, being untested, go there too if the push was
        hardly undone at all: then nothing bounds what is hidden.
        """
        stepper, anchors, converged = self.stepper, self.anchors, self.lanes.converged
        doubtful = converged[anchors]
        self.aim, blind = self.aim * doubtful, np.zeros_like(doubtful)
        if stepper.coarse:
            # So near the minimum the test is linear, and float32 can run a magnified copy.
            zoom = max(15 * COARSE * MARGIN / stepper.tol, 1)
            doubtful &= ~(self._push(doubtful, 0, zoom, coarse_loss_and_gradient)[1] <= 1)
        for attempt in range(3):
            arrived, miss = self._push(doubtful, attempt, 1, loss_and_gradient)
            blind |= doubtful & ~(miss <= BLIND)
            doubtful &= ~(miss <= 1)
            converged[anchors] &= ~doubtful
            self.aim = np.where(doubtful, self.aim / 30 * arrived * (attempt < 2), self.aim)
            if not (doubtful & (self.aim > 0)).any():
                break
            self._settle(doubtful)
            doubtful &= self.aim > 0
        safe = self._safe_aim()
        loose, self.aim = safe < self.aim, np.minimum(self.aim, safe)
        converged[anchors] &= ~loose
        self._settle(loose)
        return self.aim * ~blind

    def _safe_aim(self) -> Host:
        """The aim that leaves room for the shortfall, or 0 where none does."""
        stepper = self.stepper
        short = np.maximum(stepper.shortfall[self.anchors], self.inverse.inflation(self.goal.lams))
        if stepper.data.dtype == np.float32:
            sharp = (short[..., None] * self._blur() <= self._allowed()).all(axis=-1)
            short = np.where(sharp & (short <= FLOAT32_SHORTFALL), short, np.inf)
        # The larger a shortfall, the more it is itself underestimated.
        return np.nan_to_num(stepper.tol / MARGIN / (2 * short / MARGIN) ** 1.5)

    def _settle(self, some: Host) -> None:
        """Solve these anchors again, to their new aim. One that fails has none."""
        theta = self.lanes.theta[self.anchors]
        self.stepper.settle(self.anchors, (theta, theta), self.aim * some, self.inverse)
        self.aim = self.aim * self.lanes.converged[self.anchors]

    def _allowed(self) -> Host:
        """The error that each anchor may have, in each norm."""
        units = self.frame.units
        floor = norms(rounding_floor(jax.device_get(self.inverse.scales), self.goal), units)
        return self.stepper.tol * norms(self.lanes.theta[self.anchors], units) + 2 * MARGIN * floor

    def _blur(self) -> Host:
        """How far the gradient's rounding moves the minimum, in each norm.

        On nearly dependent columns in float32, a lane finds its way back to the same wrong point.
        """
        frame, probe = self.frame, _probe(0, *self.lanes.theta.shape[2:])
        size = 4 * self.goal.eps * np.asarray(self.inverse.scales.slope) / np.sqrt(frame.shape[0])
        moved = applied(
            self.inverse, size[..., None, None] * frame.rounding * probe, self.goal.lams
        )
        return norms(np.asarray(moved), frame.units)

    def _push(self, tried: Host, probe: int, zoom: float, term: Any) -> tuple[Host, Host]:
        """Which lanes think that they are back after a push, and their miss ÷ `_allowed`."""
        stepper, anchors, units = self.stepper, self.anchors, self.frame.units
        theta, near = self.lanes.theta[anchors], zoom * self._allowed()
        reach = np.where(units > 0, near[..., None] / units, np.inf).min(axis=2)
        push = _probe(probe, *theta.shape[2:])
        push = push * reach[:, :, None] * min(10, 0.3 / (zoom * stepper.tol) / np.sqrt(push.size))
        state = begin(theta, theta + np.nan_to_num(push, posinf=0, neginf=0), tried, HISTORY)
        state = stepper.minimise(anchors, state, zoom * self.aim, self.inverse, [term])
        arrived = state.error <= zoom * self.aim
        left = norms(state.solution(arrived) - theta, units)
        return arrived, np.where(arrived, np.where(left == 0, 0, left / near).max(-1), np.inf)
