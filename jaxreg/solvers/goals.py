"""When a lane is done: by an estimate of its error, or by a proof.

A judge serves one run of some lanes. Its methods take `place`: those that are still moving.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.data.frame import norms
from jaxreg.runtime.arrays import Host, centred, dot, each
from jaxreg.solvers.bound import Bound, Effort
from jaxreg.solvers.curvature import Curvature
from jaxreg.solvers.lanes import Lanes, Sums
from jaxreg.solvers.status import GOING, Status
from jaxreg.solvers.step import State

# How much of the gradient an iterative step may leave: at most, and where no proof is near.
LOOSE, ROUGH = 0.3, 0.05
# Such a rough step leaves this share of the error, which is more than of the gradient.
LEFT = 3 * ROUGH
# A bound is given more effort where rounding is over this part of `tol`.
SWAMPED = 10
# A held-out loss gains nothing from coefficients that are more exact than this.
LAST_DIGIT = 1e-7


class Goal(NamedTuple):
    tol: float  # the relative error in the coefficients
    proved: bool = True  # whether a bound must show it, rather than the step's size
    # The error in the held-out loss, as a share of the intercept-only model's and of its own.
    loss: tuple[float, float] | None = None
    optional: bool = False  # whether to stop as soon as float32 or the curvature falls short
    margin: float = 1  # an iterative step aims so many times below `tol`

    @property
    def far(self) -> bool:
        """Whether it is a proof, or the way to one."""
        return self.proved or self.optional


class Judge:
    """Takes the next step's size for the error."""

    measuring = False  # whether the next pass should give the held-out loss's gradient

    def __init__(self, bound: Bound, lanes: Lanes, theta: Host, goal: Goal) -> None:
        self.bound, self.problems, self.lanes, self.goal = bound, bound.problems, lanes, goal
        self.units, self.slopes = bound.frame.units, bound.problems.null.slopes[lanes.problem]
        self.ridge = bound.problems.ridge(lanes)
        self.floor = norms(bound.zero(lanes), self.units) + np.finfo(float).tiny

    def allowed(self, place: Host, theta: Host) -> Host:
        """(lanes, 2): the error in each norm. Where θ is zero, rounding sets it."""
        return self.goal.tol * norms(theta, self.units) + self.floor[place]

    def see(self, place: Host, state: State, theta: Host, sums: Sums, curvature: Curvature) -> Host:
        """Note a pass, and say how much of the gradient an iterative step may leave."""
        self.seen = sums.slopes
        return np.full(len(place), ROUGH)

    def distance(self, place: Host, state: State, loss: Host) -> Host:
        """How many times its goal each lane's error is."""
        theta, step = state.best.theta, state.direction
        self.slopes[place] = np.where(state.length == 1, self.seen, self.slopes[place])
        # The intercept must have settled too, even where there is nothing else.
        whole = np.sqrt(dot(step, step) / (dot(theta, theta) + 1e-6)) / self.goal.tol
        if self.problems.likelihood.classifies:
            # Too large a θ saturates the loss, and steps from borrowed curvature then look small.
            stiffness = dot(theta, self.ridge[place] * theta) + self.slopes[place]
            whole = np.maximum(
                whole, np.abs(dot(theta, state.best.grad)) / stiffness / self.goal.tol
            )
        return np.maximum((norms(step, self.units) / self.allowed(place, theta)).max(axis=1), whole)

    def verdict(self, place: Host, state: State, distance: Host, stalled: Host) -> Host:
        """Each lane's status. It may revise `distance`."""
        return np.where(distance <= 1, Status.CONVERGED, GOING)

    def last_step(self, place: Host, step: Host) -> tuple[Host, Host | float]:
        """What a converged lane adds to θ without another pass, and that adds to its loss."""
        return step, 0


class LossJudge(Judge):
    """Also estimates the held-out loss's error, to first order.

    With ν the gradient's size and σ that of the held-out loss's gradient, both in H⁻¹'s norm, the
    error is at most σ·ν by Cauchy-Schwarz. The last step corrects the loss too. That is counted on
    only where it is Newton's own.
    """

    measuring = True

    def __init__(self, bound: Bound, lanes: Lanes, theta: Host, goal: Goal) -> None:
        super().__init__(bound, lanes, theta, goal)
        assert goal.loss
        problems, own = self.problems, lanes.problem
        null = problems.reported(lanes, problems.null.value[own], held_out=False)
        self.most, self.share = goal.loss[0] * np.abs(null), goal.loss[1]
        self.per_row = problems.likelihood.measure.scale / problems.held_out_total[own]
        self.ratio = (problems.held_out_total / problems.total)[own]
        self.grad, (self.sigma, self.drift) = np.zeros_like(theta), np.zeros((2, len(own)))

    def see(self, place: Host, state: State, theta: Host, sums: Sums, curvature: Curvature) -> Host:
        self.newton = not curvature.memory
        if self.measuring:
            self.grad[place] = grad = np.nan_to_num(centred(sums.held_out_grad), posinf=0, neginf=0)
            step = curvature.solve(place, theta, grad, np.full(len(place), LOOSE))
            self.sigma[place], self.drift[place] = np.sqrt(np.abs(dot(grad, step))), 0
        return super().see(place, state, theta, sums, curvature)

    def distance(self, place: Host, state: State, loss: Host) -> Host:
        estimate, sigma = super().distance(place, state, loss), self.sigma[place]
        nu = np.sqrt(np.abs(dot(state.best.grad, state.direction)))
        self.drift[place] += self.ratio[place] * nu  # σ changes as θ moves.
        drift = self.drift[place]
        self.measuring = bool((drift > sigma).any() or not state.started.all())
        known = np.abs(dot(self.grad[place], state.direction))
        error = known + sigma * nu
        if self.newton:  # A known change that is larger still shows that σ is out of date.
            error = np.where(known > 2 * sigma * nu, error, LEFT * sigma * nu)
        error = (error + drift * nu) * self.per_row[place]
        allowed = np.fmin(self.most[place], self.share * np.abs(loss))
        return np.maximum(estimate, np.fmin(error / allowed, estimate * self.goal.tol / LAST_DIGIT))

    def last_step(self, place: Host, step: Host) -> tuple[Host, Host]:
        change = dot(self.grad[place], step) * self.per_row[place]
        return step, np.where(LEFT * np.abs(change) <= self.most[place], change, 0)


class Proof(Judge):
    """Bounds the error of each lane once a cheap forecast of the bound is within `tol`."""

    def __init__(self, bound: Bound, lanes: Lanes, theta: Host, goal: Goal, effort: Effort) -> None:
        super().__init__(bound, lanes, theta, goal)
        self.split = bound.split(lanes, goal.tol, np.full(len(theta), effort))
        self.factor = np.ones(len(theta))  # how far the forecast has fallen short
        self.forecast, self.spare = np.zeros((2, len(theta)))

    def _try_harder(self, places: Host) -> None:
        self.split.effort[places] += 1
        self.split = self.bound.split(self.lanes, self.goal.tol, self.split.effort)
        self.factor[places] = 1

    def see(self, place: Host, state: State, theta: Host, sums: Sums, curvature: Curvature) -> Host:
        super().see(place, state, theta, sums, curvature)
        allowed = self.allowed(place, theta)
        noise = self.bound.rounding(np.fmin(sums.slopes, self.slopes[place])) * SWAMPED / allowed.T
        # Where rounding would swamp the bound, no step could bring it under `tol`. A start from
        # the intercept alone does not yet show θ's size.
        noise *= theta[..., self.bound.frame.intercept :].any(axis=(1, 2))
        while (weak := (noise * self.split.blur[place].T > 1).any(axis=0) & self._lax(place)).any():
            self._try_harder(place[weak])
        forecast = self.bound.forecast(self.split, place, sums.grad)
        self.forecast[place] = (forecast / allowed).max(axis=1)

        moved = (norms(state.direction, self.units) / allowed).max(axis=1)
        # Newton's model is wrong by about the size of its step: the square of the one before.
        model = np.where(state.started, (moved * self.goal.tol) ** 2, 1e-3).clip(0, ROUGH)
        distance = self.forecast[place] * self.factor[place]
        blind = self.split.leading[place] > self.bound.frame.intercept  # The forecast omits those.
        needed = np.where(blind, 0, LOOSE / self.goal.margin / distance)
        needed = np.clip(needed, 0 if self.problems.likelihood.quadratic else model, LOOSE)
        return np.where((distance <= 1) & ~blind, 1, needed)

    def _lax(self, place: Host) -> Host:
        return self.split.effort[place] < Effort.THOROUGH

    def distance(self, place: Host, state: State, loss: Host) -> Host:
        estimate = super().distance(place, state, loss)
        return np.maximum(estimate, self.forecast[place]) * self.factor[place]

    def verdict(self, place: Host, state: State, distance: Host, stalled: Host) -> Host:
        status, tol, near = np.full(len(place), GOING), self.goal.tol, distance <= 1
        due = near | (stalled & state.started)
        if not self.problems.data.keep and not due.all():  # A bound would read all of X again.
            due &= stalled
        while due.any():
            own, (theta, _, grad, _) = place[due], state.best
            error, rounding = self.bound.relative(
                self.lanes.only(own), self.split.only(own), theta[due], grad[due], self.slopes[own]
            )
            self.spare[own] = tol - error - distance[due] / self.factor[own] * tol
            short = np.fmax(np.minimum(error / tol / distance[due], 1e3), 2)
            self.factor[own] *= short
            distance[due] *= short
            lax, swamped = self._lax(own), ~(rounding < tol / 3)
            cause = np.where(
                self.split.leading[own] > self.bound.most, Status.UNPROVED, Status.ROUNDING
            )
            ended = np.where(~lax & (rounding > tol) & near[due], cause, GOING)
            status[due] = np.where(error <= tol, Status.CONVERGED, ended)
            due[due] = lax & (error > tol) & (swamped | stalled[due])
            if due.any():
                self._try_harder(place[due])
        return status

    def last_step(self, place: Host, step: Host) -> tuple[Host, float]:
        """It nearly always gains digits, and is taken where the bound has room for all of it."""
        return np.where(each(self.spare[place] >= 0), step, 0), 0
