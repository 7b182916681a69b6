"""Takes a batch of lanes through the loop until each meets its goal, or has a reason not to.

L-BFGS comes first. A lane that it does not finish takes Newton's steps. Where those are exact, the
same problem then starts with them at every lower λ, which can only be harder.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.design.frame import root_sums
from jaxreg.design.passes import in_passes
from jaxreg.engine.batch import FoldBatch
from jaxreg.engine.bound import Bound
from jaxreg.engine.lanes import Lanes, Objective
from jaxreg.engine.loop import CHANGED, Anchor, Ended, LossTarget, Method, Outcome, Target, solve
from jaxreg.engine.plan import Plan
from jaxreg.engine.proof import Proof
from jaxreg.engine.reuse import DRIFT, FINE_DRIFT, Curvatures
from jaxreg.engine.runners import Runner
from jaxreg.engine.separation import falls_for_ever
from jaxreg.engine.status import GOING, Status
from jaxreg.engine.step import rounding
from jaxreg.runtime.arrays import EPS, F32, F64, Host, as_slice, centred, chosen
from jaxreg.runtime.sizes import cycled

# A guess may cost this share more than a known θ does, counted from the least that y allows.
WORSE = 1e-2
# L-BFGS may take this share of `max_iter`, and leaves the rest to Newton's steps.
LBFGS_SHARE = 0.6
# By chance, a gradient of n rows and an error make a cosine of about 1/√n. An estimate allows for
# the first multiple of that, and for at least the second number, since errors are not all chance.
CHANCE, LEAST_COSINE = 3, 0.15
# θ counts as having at least this size, so that an intercept of 0 can settle too.
LEAST_SIZE = 1e-3


class Goal(NamedTuple):
    tol: float  # the relative error in the coefficients
    gap: float = np.inf  # gradᵀH⁻¹grad, as a share of the cost
    rough: bool = False  # whether θ is in the axes, and stepped in float32
    proved: bool = False  # whether a bound must show `tol`, rather than the step's size
    # The error in the held-out loss, as a share of the intercept-only model's and of its own.
    loss: tuple[float, float] | None = None
    optional: bool = False  # whether to stop where L-BFGS does
    margin: float = 1  # a proof aims so many times below `tol`


class Start(NamedTuple):
    guess: Host  # (lanes, classes, width)
    safe: Callable[[], Host]  # where each lane retreats to, if its guess costs more than
    ceiling: Host  # this, which is about the cost there
    lam: Host | None = None  # the λ whose minimum that is, if it is one


class Solution(NamedTuple):
    theta: Host  # (lanes, classes, width)
    status: Host
    passes: Host
    loss: Host  # held out
    value: Host  # m·J


class Engine:
    """`tick` is called between passes."""

    def __init__(
        self, problems: FoldBatch, plan: Plan, max_iter: int, tick: Callable[[], object]
    ) -> None:
        self.problems, self.plan, self.max_iter = problems, plan, max_iter
        self.runner = Runner(problems, plan, tick)
        self.bound = Bound(problems, plan.room, plan.proof_sample / problems.data.shape[0])
        self.curvatures = Curvatures(self.runner, plan.room / 4)
        # For each problem, the highest λ at which L-BFGS ran out of passes.
        self.newton_below = np.full(len(problems.factor), -np.inf if plan.lbfgs_passes else np.inf)

        # Marks the lanes that nobody needs. They take no steps, and get `Status.UNKNOWN`.
        self.idle: Callable[[Lanes], Host] | None = None

    def with_factor(self, factor: Host) -> "Engine":
        """For other penalties. What has been learnt of the loss's curvature carries over."""
        problems = copy.copy(self.problems)
        problems.factor = factor
        engine = Engine(problems, self.plan, self.max_iter, self.runner.tick)
        engine.curvatures.kept, engine.newton_below = self.curvatures.kept, self.newton_below
        return engine

    def starts_with_newton(self, lanes: Lanes) -> Host:
        return lanes.lam <= self.newton_below[lanes.problem]

    def factorises(self, count: int) -> bool:
        """Whether Newton's steps are exact for so many lanes."""
        size = self.problems.classes * self.problems.data.shape[1]
        return size <= self.plan.exact_size and 32 * count * size**2 <= self.plan.room

    def start(self, problem: Host, rough: bool, guess: Host | None = None) -> Start:
        """From the guess, which may be NaN, or else from the models with only an intercept."""

        def safe() -> Host:
            theta = self.problems.start(problem)
            return self.runner.to_axes(theta) if rough else theta

        return Start(safe() if guess is None else guess, safe, self.problems.null.value[problem])

    @in_passes()
    @np.errstate(all="ignore")
    def minimise(self, lanes: Lanes, start: Start, goal: Goal, spent: Host | int = 0) -> Solution:
        """`spent` is the passes that these lanes have already had."""
        problems, null, count = self.problems, self.problems.null, len(lanes.lam)
        status = np.where(np.isfinite(null.value), GOING, Status.NOT_FINITE)
        status = np.where(null.exists, status, Status.NO_MINIMUM)[lanes.problem]
        dtype = self.runner.precision(lanes) if goal.rough else F64
        theta = centred(start.guess.astype(dtype))
        spent = np.minimum(spent, self.max_iter - 1)  # Every lane needs a pass, for its loss.
        passes, (loss, value) = np.zeros(count, int) + spent, np.full((2, count), np.nan)
        found = Solution(theta, status, passes, loss, value)
        ceiling = start.ceiling + WORSE * abs(start.ceiling - problems.saturated[0, lanes.problem])
        ceiling += 2 * rounding(start.ceiling, null.negative[lanes.problem], F32)
        if (ended := status != GOING).any():
            theta[ended] = self.start(lanes.problem[ended], goal.rough).guess
        if self.idle:
            status[self.idle(lanes)] = Status.UNKNOWN
        descent = _Descent(self, lanes, goal, found, start._replace(ceiling=ceiling))
        hard, before = self.starts_with_newton(lanes), passes.copy()
        descent.by(False, ~hard)
        slow = (status == GOING) & (passes - before >= self.plan.lbfgs_passes)
        if slow.any() and self.factorises(count):
            np.maximum.at(self.newton_below, lanes.problem[slow], lanes.lam[slow])
        descent.by(True, hard | (not goal.optional))
        loss = problems.reported(lanes.problem, loss)
        if (unscored := ended | descent.unscored).any():
            loss[unscored] = self.held_out(lanes, theta, goal.rough)[unscored]
        return found._replace(loss=loss)

    @in_passes()
    @np.errstate(all="ignore")
    def held_out(self, lanes: Lanes, theta: Host, rough: bool) -> Host:
        """The mean held-out loss at θ, as the family reports it."""
        runner, none = self.runner, np.zeros(len(theta), int)
        theta = theta.astype(runner.precision(lanes) if rough else F64, copy=False)
        if rough and runner.shares_node(lanes):
            target = self.target(lanes, Goal(1.0), True, none + 0.0, none)
            anchor = Anchor(theta, none.astype(theta.dtype))
            sums = runner.launch(Method.LBFGS, lanes, True, target, theta, anchor).held_out
        else:
            sums = runner.run(Objective.held_out)(runner.objective(lanes, rough), theta)
        return self.problems.reported(lanes.problem, sums)

    def allowed(self, problem: Host, goal: Goal, loss: Host) -> Host:
        """The error that the goal allows in such a held-out loss."""
        assert goal.loss
        problems = self.problems
        null = (
            problems.likelihood.measure.scale
            * problems.null_loss[problem]
            / problems.held_out_total[problem]
        )
        return np.where(
            problems.is_fold[problem],
            np.fmin(goal.loss[0] * null, goal.loss[1] * abs(loss)),
            np.inf,
        )

    def target(self, lanes: Lanes, goal: Goal, rough: bool, *limits: Host) -> Target:
        """`limits` are each lane's ceiling, and the passes that it may take."""
        problems, own = self.problems, lanes.problem
        zero = self.bound.zero(lanes, self.runner.ridge(lanes, rough))
        floor = root_sums(zero, self.runner.squares[rough]) + [
            1e-300,
            1e-300,
            LEAST_SIZE * goal.tol,
        ]
        loss = None
        if goal.loss:
            ratio, least = problems.held_out_total[own] / problems.total[own], problems.saturated
            most = goal.loss[0] * problems.null_loss[own]
            cosine = np.clip(CHANCE / problems.held_out_rows[own] ** 0.5, LEAST_COSINE, 1)
            spared = np.where(problems.is_fold[own], 0, np.inf)
            loss = LossTarget(most + spared, goal.loss[1] + spared, least[1, own], ratio, cosine)
        tol, negative = np.full(len(own), goal.tol), problems.null.negative[own]
        gap = np.full(len(own), goal.gap)
        return Target(
            tol, floor, gap, problems.saturated[0, own], limits[0], negative, limits[1], loss
        )


class _Descent:
    """Runs the loop as often as a batch needs it. What that finds goes into `found`."""

    def __init__(
        self, engine: Engine, lanes: Lanes, goal: Goal, found: Solution, start: Start
    ) -> None:
        self.engine, self.lanes, self.goal, self.found = engine, lanes, goal, found
        self.runner, self.problems, self.start = engine.runner, engine.problems, start
        self.proof = Proof(engine.bound, lanes, goal.tol, goal.margin) if goal.proved else None
        self.unscored = np.zeros(len(lanes.lam), bool)  # whose held-out loss needs a pass

    def by(self, newton: bool, some: Host) -> None:
        """Until each of `some` lanes has a status or, with L-BFGS, is left to Newton's steps."""
        engine, found, fresh = self.engine, self.found, False
        if not (some := some & (found.status == GOING)).any():
            return
        last = np.full(len(found.status), engine.max_iter)
        if not newton:
            last = np.minimum(np.ceil(LBFGS_SHARE * last), found.passes + engine.plan.lbfgs_passes)
            last = np.maximum(last.astype(int), found.passes + 1)
        going = some & (found.passes < engine.max_iter)
        while going.any():
            passes = np.where(going, last - found.passes, 0)
            place, ended = self._run(newton, passes, fresh)
            going[place] = self._settle(place, ended, newton)
            going &= (found.passes < last) & (found.status == GOING)
            fresh = bool((ended.outcome == Outcome.STALE).any())
        found.status[(found.status == GOING) & (found.passes >= engine.max_iter)] = Status.MAX_ITER

    def _batch(self, going: Host, newton: bool) -> tuple[Host, int]:
        """The smallest whole groups with these lanes, as their places and their number of folds."""
        places = np.arange(len(going)).reshape(-1, self.lanes.folds)
        if self.runner.plan.compiled:  # It fills them up itself.
            if newton and (most := self.runner.newton_groups):
                places = places[going.reshape(places.shape).any(axis=1)][:most]
            return places.ravel(), self.lanes.folds
        if self.runner.fixed_shapes:
            return places[cycled(len(places))].ravel(), self.lanes.folds
        if not (going := going.reshape(places.shape)).all():
            places = places[going.any(axis=1)][:, going.any(axis=0)]
        return places.ravel(), places.shape[1]

    def _run(self, newton: bool, passes: Host, fresh: bool) -> tuple[Host, Ended]:
        """One loop, for the lanes that have passes. Returns their places, and how they ended."""
        engine, runner, goal = self.engine, self.runner, self.goal
        place, folds = self._batch(passes > 0, newton)
        passes = passes[place] * (np.arange(len(place)) < len(passes))
        lanes, theta, method = self.lanes.only(place, folds), self.found.theta[place], Method.LBFGS
        if newton:
            method = Method.EXACT if engine.factorises(len(place)) else Method.CONJUGATE
        if (rough := goal.rough and not newton) != goal.rough:
            theta = centred(runner.from_axes(theta))
        if method == Method.EXACT and not goal.loss and self.problems.is_fold.any():
            # The held-out loss's gradient is cheap there, and carries it over the last step.
            goal = goal._replace(loss=(np.inf, np.inf))
        target = engine.target(lanes, goal, rough, self.start.ceiling[place], passes)
        split = anchor = None
        if self.proof:
            target, split = self.proof.aim(place, theta, target, method == Method.EXACT)
        if rough and (self.start.lam is not None or runner.plan.compiled):
            above = np.nan if self.start.lam is None else self.start.lam[place]
            excess = np.nan_to_num(above / lanes.lam - 1, posinf=0)
            excess = np.where(excess > 0.1, excess, 0).astype(theta.dtype)  # Or s is mere noise.
            safe = self.start.safe()[as_slice(place)].astype(theta.dtype, copy=False)
            anchor = Anchor(safe, excess)
        if runner.plan.compiled:
            ended = runner.launch(method, lanes, rough, target, theta, anchor, split)
        else:
            recipe = known = None
            if method != Method.EXACT:
                recipe = runner.recipe(lanes, rough)
                drift = 0 if fresh else DRIFT if goal.loss else FINE_DRIFT
                known = engine.curvatures.at(lanes, recipe, theta, drift)
            objective = runner.objective(lanes, rough)
            ended = solve(method, objective, recipe, known, target, theta, anchor)
        if passes.all():
            return place, ended
        return place[passes > 0], jax.tree.map(lambda part: part[passes > 0], ended)

    def _settle(self, place: Host, ended: Ended, newton: bool) -> Host:
        """Note where these lanes have got to, and any status. Returns which should go on."""
        found, outcome, ceiling = self.found, ended.outcome, self.start.ceiling
        wild, stalled = outcome == Outcome.WILD, outcome == Outcome.STALLED
        status = np.where(wild & np.isinf(ceiling[place]), Status.NOT_FINITE, GOING)
        found.passes[place] += ended.passes
        if self.proof:
            last = found.passes[place] >= self.engine.max_iter
            status, stalled, takes_step = self.proof.check(place, ended, status, last, newton)
        else:
            takes_step = outcome == Outcome.DONE
            status[takes_step] = Status.CONVERGED
        if newton and (open_ := (status == GOING) & (stalled | (outcome == Outcome.SLOW))).any():
            self._diagnose(place, ended, status, open_, stalled)

        theta = ended.theta
        theta = theta if ended.step is None else chosen(takes_step, theta - ended.step, theta)
        found.theta[place] = self.runner.to_axes(theta) if self.goal.rough and newton else theta
        found.status[place], found.value[place] = status, ended.value
        change, own = np.where(outcome == Outcome.DONE, ended.change, 0), self.lanes.problem[place]
        found.loss[place] = ended.held_out + change
        # A row far out on an exponential makes even a last small step too long for its tangent.
        self.unscored[place] = abs(change) > CHANGED * self.problems.null_loss[own]
        if wild.any():
            found.theta[place[wild]] = centred(self.start.safe()[place[wild]])
        ceiling[place] = np.inf
        return ~stalled

    def _diagnose(self, place: Host, ended: Ended, status: Host, some: Host, final: Host) -> None:
        """Finds those of `some` lanes that have no minimum, and why the `final` ones stalled."""
        problems, lanes, rate = self.problems, self.lanes.only(place), self.problems.likelihood.rate
        status[some & final] = Status.ROUNDING
        if rate is None:  # A smooth, convex cost can be lowered until its gradient is rounding.
            noise = self.engine.bound.rounding(ended.slopes) / EPS**0.5
            status[some & final & (abs(ended.grad).max(axis=(1, 2)) > noise)] = Status.NOT_SMOOTH
        # With a penalty on all but the intercept, a built-in family always has a minimum.
        free = np.count_nonzero(problems.ridge(lanes) == 0, axis=(1, 2))
        some = some & ((free > problems.data.frame.intercept) | (rate is None)) & (rate != 0)
        if some.any():
            some[some] = falls_for_ever(
                problems, lanes.only(some), ended.theta[some], -ended.step[some]
            )
            status[some] = Status.NO_MINIMUM
