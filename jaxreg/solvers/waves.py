"""Solve a batch of problems along a grid of λ, a wave of a few λ at a time.

The first wave, the anchors, starts cold and provides the preconditioners. Each later wave starts
from an interpolation of the earlier ones, so most lanes need only the pass that verifies them.
"""

import numpy as np

from jaxreg.data.arrays import Host
from jaxreg.solvers import interpolation
from jaxreg.solvers.calibration import MARGIN, Calibration
from jaxreg.solvers.preconditioners import Exact
from jaxreg.solvers.stepper import COARSE, Stepper

MOST_NODES = 64


class Waves:
    """One method's attempt at the lanes that have not converged."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self.lanes = stepper, stepper.lanes
        self.method, self.tol = stepper.method, stepper.tol
        self.x = interpolation.positions(self.lanes.lams[:, 0])

    def solve(self, wave: int) -> None:
        stepper, lanes, x = self.stepper, self.lanes, self.x
        lanes.inherit()
        todo = np.flatnonzero((lanes.wanted & ~lanes.converged).any(axis=1))
        self.nodes = anchors = todo[interpolation.first_nodes(x[todo], min(wave, len(todo)))]
        todo = np.setdiff1d(todo, anchors)
        # A node's error spreads to every start that is interpolated from it.
        strict = 0.2 if len(todo) > 2 * wave and not self.method.newton else 1.0

        # Short waves are filled with repeats, so that one compiled program serves them all.
        index = np.resize(anchors, wave)
        aim = np.full(lanes.lams[index].shape, self._aim())
        miss = stepper.settle(index, self._start(index), aim * strict, None, far=True)
        if not self.method.newton:
            with np.errstate(all="ignore"):
                aim = Calibration(stepper, index).run() if stepper.anchored else 0 * aim

        while len(todo):
            # Each wave of nodes cuts the error of the next one's start about thirtyfold.
            as_nodes = miss > 30 * self.tol / MARGIN and len(self.nodes) < MOST_NODES
            chosen = self._least_sure(todo, wave) if as_nodes else todo[:wave]
            todo, index = np.setdiff1d(todo, chosen), np.resize(chosen, wave)
            above = np.searchsorted(anchors, index).clip(0, len(anchors) - 1)
            tol = np.minimum(aim[(above - 1).clip(0)], aim[above])
            nearest = anchors[np.abs(x[index, None] - x[anchors]).argmin(axis=1)]
            tol *= strict if as_nodes else 1
            inverse = stepper.borrow(nearest) if stepper.anchored else None
            found = stepper.settle(index, self._start(index), tol, inverse, miss > 1000 * COARSE)
            if as_nodes:
                self.nodes, miss = np.union1d(self.nodes, chosen), found

    def _aim(self) -> float:
        if not self.method.newton:
            return self.tol / MARGIN
        # Down an exponential tail, Newton's step stays the same size for up to thirty steps. A
        # loose `tol` would take one of them for the whole error.
        return min(self.tol, max(self.tol / 30, 1e-6)) if self.method.kind is Exact else self.tol

    def _least_sure(self, todo: Host, wave: int) -> Host:
        """The next nodes, judged by a sample of the coefficients."""
        lanes, stride = self.lanes, 1 + self.lanes.theta.shape[-1] // 64
        sound = lanes.converged[self.nodes].all(axis=0)
        sample = lanes.theta[..., 1::stride][self.nodes][:, sound].reshape(len(self.nodes), -1)
        return todo[interpolation.next_nodes(self.x[todo], self.x[self.nodes], sample, wave)]

    def _start(self, index: Host) -> tuple[Host, Host]:
        """A safe start and a good guess: the nearest solved λ, and the interpolation."""
        lanes = self.lanes
        safe, guess = lanes.theta[index], lanes.theta[index]
        solved = lanes.converged[self.nodes] & (lanes.lams[self.nodes] > 0)
        patterns, which = np.unique(solved.T, axis=0, return_inverse=True)
        for number, pattern in enumerate(patterns):
            if pattern.any():
                nodes = self.nodes[pattern]
                weights = interpolation.weights(self.x[index], self.x[nodes])
                nearest = nodes[np.abs(self.x[index, None] - self.x[nodes]).argmin(axis=1)]
                for problem in np.flatnonzero(which == number):
                    fresh, path = lanes.passes[index, problem] == 0, lanes.theta[:, problem]
                    safe[fresh, problem] = path[nearest[fresh]]
                    guess[fresh, problem] = np.einsum("ln,ncw->lcw", weights[fresh], path[nodes])
        return safe, guess
