"""Step one wave of lanes to their minima, with one pass over the data for each step."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.data.arrays import Host
from jaxreg.data.blocks import Blocks
from jaxreg.data.threads import side_by_side
from jaxreg.families import Likelihood
from jaxreg.solvers.lanes import Lanes
from jaxreg.solvers.matrix_free import Conjugate
from jaxreg.solvers.preconditioners import Exact, Shared, built
from jaxreg.solvers.quasi_newton import (
    HISTORY,
    Goal,
    Rows,
    State,
    begin,
    coarse_loss_and_gradient,
    compiled_advance,
    loss_and_gradient,
    norms,
    resume,
)
from jaxreg.solvers.shortfall import shortfall
from jaxreg.solvers.stragglers import Stragglers, finish_in_pairs

# A Hessian serves until θ is this far from where it was measured. A fold's own is nearly exact, so
# there a small move is its main error.
SHARED_REACH, OWN_REACH = 0.25, 0.05
# The passes at which a wave checks that.
REVIEWS = (0, *(2**k - 4 for k in range(3, 16)))
# Far from the minimum, gradients are in float32: down to this error, for at most so many passes.
COARSE, COARSE_PASSES = 2e-6, 18
# A job is large where a pass at one λ has more multiplications than this.
LARGE_WORK = 1e7


class Method(NamedTuple):
    kind: Any  # a class of `preconditioners`, or a `Conjugate`
    newton: bool  # whether it is rebuilt at every step of every lane
    patience: int  # passes after which a lane is left to the next method


def is_large(data: Blocks, lanes: Lanes) -> bool:
    """Whether the passes take long enough to repay compiling more programs."""
    return math.prod((*data.frame.shape, *lanes.theta.shape[1:3])) > LARGE_WORK


def _coarsened(goal: Goal) -> Goal:
    """The part of a goal that float32 gradients can reach."""
    return goal._replace(
        tol=np.maximum(goal.tol, COARSE),
        passes=np.minimum(goal.passes // 2, COARSE_PASSES),
        # The rows' rounding errors largely cancel, and a lane that stalls on them only moves on.
        eps=np.float64(np.finfo(np.float32).eps / 16),
    )


def _is_slow(state: State, passes: int) -> bool:
    """Whether new Hessians could pay. They cannot while each pass cuts every error fourfold."""
    return not np.all(np.asarray(state.error)[np.asarray(state.active)] <= 0.25**passes)


_stack = jax.jit(lambda parts: jax.tree.map(lambda *leaves: jax.numpy.concatenate(leaves), *parts))


class Stepper:
    """One method at work on some lanes. A wave is given as `index`, its places in the grid of λ."""

    def __init__(
        self,
        likelihood: Likelihood,
        data: Blocks,
        lanes: Lanes,
        method: Method,
        tol: float,
        max_iter: int,
        tick: Callable[[], object],
    ) -> None:
        self.likelihood, self.data, self.lanes, self.method = likelihood, data, lanes, method
        self.tol, self.max_iter, self.tick = tol, max_iter, tick
        offset = None if lanes.offset is None else data.put(lanes.offset)
        self.rows = Rows(data.put(lanes.y), data.put(lanes.weight), offset)
        self.factor, self.units, self.rounding = jax.device_put(
            (lanes.factor, data.frame.units, data.frame.rounding)
        )
        self.share = (lanes.wanted.any(axis=0) / lanes.weight.sum(axis=1)).astype(data.dtype)
        self.coarse = data.dtype == np.float64 and not method.newton and max_iter > 1
        self.coarse &= is_large(data, lanes) and data.stack is not None  # Or reading is the cost.
        # For each anchor: its preconditioner, and the θ at which that was built.
        self.anchored: dict[int, tuple[Any, Host]] = {}
        # For each lane of an anchor: the worst `shortfall` that its steps have shown.
        self.shortfall = np.ones(lanes.lams.shape)
        self.stragglers = Stragglers()

    def settle(
        self, index: Host, start: tuple[Host, Host], tol: Host, inverse: Any, far: bool = False
    ) -> float:
        """Minimise the wave's lanes that are still open and have a positive `tol`.

        `start` is a safe θ and a guess. Returns the largest relative error of the guesses.
        """
        lanes, (safe, guess) = self.lanes, start
        active = lanes.wanted[index] & ~lanes.converged[index] & (tol > 0)
        active &= lanes.passes[index] < self.max_iter
        if not active.any():
            return np.inf
        state = begin(safe, guess, active, 0 if self.method.newton else HISTORY)
        terms = [coarse_loss_and_gradient] * (far and self.coarse) + [loss_and_gradient]
        state = self.minimise(index, state, tol, inverse, terms)
        converged = state.error <= tol
        theta = state.solution(converged)
        for i, problem in np.argwhere(active):
            lanes.theta[index[i], problem] = theta[i, problem]
        lanes.converged[index] |= converged
        lanes.passes[index] += state.passes
        moved, size = (np.einsum("lpcw,lpcw->lp", v, v) for v in (theta - guess, theta))
        return (
            float(np.sqrt(moved / (size + 1e-300))[converged].max()) if converged.any() else np.inf
        )

    def goal(self, index: Host, tol: Host) -> Goal:
        passes = np.minimum(self.method.patience, self.max_iter - self.lanes.passes[index])
        eps = np.float64(np.finfo(self.data.dtype).eps)
        return Goal(self.lanes.lams[index], self.factor, self.units, tol, passes, eps)

    def minimise(
        self, index: Host, state: State, tol: Host, inverse: Any, terms: list[Any]
    ) -> State:
        """The last state, on the host, after each kind of gradient in `terms` in turn.

        Without `inverse`, the wave builds its own.
        """
        active = state.active
        for term in terms:
            goal = self.goal(index, tol)
            goal = _coarsened(goal) if term is coarse_loss_and_gradient else goal
            state = resume(state, active) if state.clock else state
            state = self._step(index, state, goal, inverse, term)
        if state.clock and index[0] in self.anchored:
            np.fmax.at(self.shortfall, index, shortfall(state, inverse or self.borrow(index), goal))
        names = "theta", "direction", "error", "passes"
        return state._replace(**{name: np.asarray(getattr(state, name)) for name in names})

    def _step(self, index: Host, state: State, goal: Goal, given: Any, term: Any) -> State:
        """Until every lane has stopped."""

        def as_pair(pair: Host, state: State, goal: Goal) -> State:
            inverse = jax.tree.map(lambda x: np.asarray(x)[pair], given)
            return self._step(index[pair], state, goal, inverse, term)

        own, clock = given is None and not self.method.newton, int(state.clock)
        goal, inverse = jax.device_put((goal, self.borrow(index) if own and clock else given))
        # A pass over streamed data costs its reading, however few lanes it serves.
        may_split = term is loss_and_gradient and self.data.stack is not None
        while np.asarray(state.active).any():
            if may_split and not self.method.newton and self.stragglers.due(index, state):
                return finish_in_pairs(index, state, goal, as_pair)
            value, grad = self.data.total(term, self.likelihood, self.rows, state.trial)
            if self.method.newton:
                inverse = self._hessians(state, grad, goal)
            elif own and clock in REVIEWS and _is_slow(state, clock):
                stale = self._refresh(index, np.asarray(state.theta), np.asarray(goal.tol))
                inverse = self.borrow(index)
                state = state._replace(gains=np.asarray(state.gains) * ~stale[:, None])
            state, clock = compiled_advance(state, value, grad, inverse, goal), clock + 1
            self.tick()
        return state

    def _hessians(self, state: State, grad: Any, goal: Goal) -> Any:
        """Each lane's own inverse Hessian at its trial point, for Newton's method."""
        kind, point = self.method.kind, (state.trial, grad)
        if isinstance(kind, Conjugate):
            moving = np.asarray(state.active)
            return kind.step(self.likelihood, self.data, self.rows, point, goal, moving, self.tick)
        return built(kind, self._measure([state.trial])[0], goal, self.rounding)

    def _measure(self, thetas: list[Any]) -> list[Any]:
        measure = self.method.kind.measure
        return self.data.totals(measure, self.likelihood, self.rows, thetas, self.share)

    def _refresh(self, anchors: Host, theta: Host, tol: Host) -> Host:
        """Rebuild the preconditioner of each anchor that has moved, and say which did."""

        def distance(a: Host, b: Host) -> float:
            return norms(a - b, self.data.frame.units[-1:]).max()

        kind = self.method.kind
        reach = OWN_REACH if kind is Exact else SHARED_REACH
        # Anchors at nearly the same θ, as all are at first, share one measurement.
        sites: dict[int, list[int]] = {}
        for i in np.unique(anchors, return_index=True)[1]:
            known = self.anchored.get(anchors[i])
            if known is None or not distance(theta[i], known[1]) < reach:
                site = next((j for j in sites if distance(theta[i], theta[j]) < reach / 2), i)
                sites.setdefault(site, []).append(i)
        found = self._measure([theta[j : j + 1] for j in sites]) if sites else []
        # A factorisation holds for one λ, and a diagonalisation for all.
        builds = {
            i: partial(built, kind, sums, self.goal(anchors[[i]], tol[[i]]), self.rounding)
            for sums, (site, members) in zip(found, sites.items(), strict=True)
            for i in (members if kind is Exact else [site])
        }
        threads = self.data.layout.threads if kind is Shared else 1  # The others work in batches.
        inverses = dict(zip(builds, side_by_side(builds.values(), threads), strict=True))
        for site, members in sites.items():
            for i in members:
                self.anchored[anchors[i]] = inverses.get(i, inverses[site]), theta[site]
        return np.isin(anchors, [anchors[i] for members in sites.values() for i in members])

    def borrow(self, anchors: Host) -> Any:
        """The preconditioners of these anchors, as one."""
        return _stack([self.anchored[anchor][0] for anchor in anchors])
