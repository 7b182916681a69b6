"""Aims the loop at the bound, and checks with the bound what the loop has reached."""

from typing import Any

import numpy as np

from jaxreg.design.frame import norms
from jaxreg.engine.bound import Bound, Effort
from jaxreg.engine.lanes import Lanes
from jaxreg.engine.loop import Ended, ExpectedBound, Outcome, Target
from jaxreg.engine.status import GOING, Status
from jaxreg.runtime.arrays import EPS, Host, centred

# A bound is given more effort where rounding is over this part of `tol`.
SWAMPED = 10


class Proof:
    """For one batch of lanes, which aim `margin` times below `tol`. `place` picks some of them."""

    def __init__(self, bound: Bound, lanes: Lanes, tol: float, margin: float) -> None:
        self.bound, self.lanes, self.tol = bound, lanes, tol
        # The effort that a lane is aimed at, and the least that its bounds have left to try.
        self.effort, self.needed = np.full((2, len(lanes.lam)), Effort.FREE)
        self.slopes = bound.problems.null.slopes[lanes.problem]
        self.aimed = np.full(len(lanes.lam), tol / margin)

    def aim(self, place: Host, theta: Host, target: Target, thorough: bool) -> tuple[Target, Any]:
        """The target at which the bound should be within `tol`, for lanes that start at θ.

        With it comes what the loop's program needs to take the bound's sums too, or None.
        """
        bound, lanes = self.bound, self.lanes.only(place)
        effort = np.maximum(self.needed[place], Effort.THOROUGH * thorough)
        split, sizes = bound.split(lanes, self.tol, effort), norms(theta, bound.frame.units)
        # Where rounding would swamp the bound, no step could bring it under `tol`. A start from
        # the intercept alone does not yet show θ's size.
        noise = SWAMPED * bound.rounding(self.slopes[place])[:, None] * split.rounding_gain
        zero = target.floor[:, :2]
        swamped = (noise > self.tol * sizes + zero).any(axis=1) & (sizes > zero).any(axis=1)
        if (swamped & (effort == Effort.FREE)).any():
            effort = np.maximum(effort, Effort.WEAK * swamped)
            split = bound.split(lanes, self.tol, effort)
        self.effort[place] = effort

        # The intercept's gradient counts through its coupling with the other columns. The step's
        # own size stands in for the part of the leading ones.
        lead = bound.lead(split) if bound.problems.data.scanned else None
        weights = split.inverse_penalty if lead is None else split.inverse_penalty.copy()
        if bound.frame.intercept:
            weights[:, 0] = 2 * min(bound.problems.classes, 2) * weights.sum(axis=1)
        norm_ratio = np.concatenate([2 * split.norm_ratio, np.zeros((len(place), 1))], axis=1)
        tol = self.aimed[place] / np.where(split.leading > bound.frame.intercept, SWAMPED, 1)
        floor = target.floor * (self.aimed[place] / self.tol)[:, None]
        target = target._replace(
            tol=tol, floor=floor, expected_bound=ExpectedBound(weights[:, None], norm_ratio)
        )
        return target, None if lead is None else (split.inverse_penalty, lead)

    def check(
        self, place: Host, ended: Ended, status: Host, last: Host, final: bool
    ) -> tuple[Host, Host, Host]:
        """Each lane's status, whether it has stalled, and whether to take its next step too.

        That step nearly always gains digits, and is taken where the bound has room for all of it.
        """
        bound, tol, spare = self.bound, self.tol, np.zeros(len(place), bool)
        self.slopes[place] = np.fmin(ended.slopes, self.slopes[place])
        near = (ended.distance <= 1) & (ended.outcome != Outcome.WILD)
        stalled = (ended.outcome == Outcome.STALLED) | (near & (self.aimed[place] < EPS))
        due = near | stalled | (last & (ended.outcome != Outcome.WILD))
        known = ended.bound
        while len(some := np.flatnonzero(due)):
            own, theta = place[some], ended.theta[some]
            lanes, effort = self.lanes.only(own), self.effort[own]
            split = bound.split(lanes, tol, effort)
            grad = centred(ended.grad[some])
            sums, known = known and type(known)(*(part[some] for part in known)), None
            error, rounding = bound.relative(lanes, split, theta, grad, ended.slopes[some], sums)
            lax, proved = effort < Effort.THOROUGH, error <= tol
            cause = np.where(split.leading > bound.most, Status.UNPROVED, Status.ROUNDING)
            hopeless = np.where(~lax & (rounding > tol) & near[some], cause, GOING)
            status[some] = np.where(proved, Status.CONVERGED, hopeless)
            # The next step is no larger than this share of θ.
            size = ended.distance[some] * self.aimed[own]
            spare[some] = proved & (error + size <= tol)
            swamped = ~(rounding < tol / 3) & (near | stalled)[some]
            due[some] = harder = lax & ~proved & (swamped | (stalled[some] & final))
            self.effort[own] += harder
            self.needed[own[harder]] = self.effort[own[harder]]
            closer = size * np.clip(tol / error / 2, 1e-3, 0.5)
            self.aimed[own] = np.where(harder | ~near[some], self.aimed[own], closer)
        return status, stalled, spare
