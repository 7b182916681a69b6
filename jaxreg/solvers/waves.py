"""Solve a batch of problems along a grid of λ, a wave of a few λ at a time.

The first wave, the anchors, starts cold and provides the preconditioners. Each later wave starts
from an interpolation of the earlier ones, so most lanes need only the pass that verifies them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.data.arrays import Host, noise
from jaxreg.data.blocks import Blocks
from jaxreg.families import Likelihood
from jaxreg.solvers import interpolation
from jaxreg.solvers.lanes import Lanes
from jaxreg.solvers.matrix_free import Conjugate
from jaxreg.solvers.preconditioners import Exact
from jaxreg.solvers.quasi_newton import (
    Goal,
    Rows,
    State,
    advance,
    begin,
    coarse_loss_and_gradient,
    loss_and_gradient,
    norms,
    resume,
    rounding_floor,
)

HISTORY = 8
MOST_NODES = 64
# A borrowed Hessian underestimates the error somewhat, so its lanes aim this far below `tol`.
MARGIN = 4.0
# An anchor that stays this many times `tol` away, after a push of ten, is blind in some direction.
BLIND = 3.0
# A Hessian serves until θ is this far from where it was measured. A fold's own is nearly exact, so
# there a small move is its main error.
SHARED_REACH, OWN_REACH = 0.25, 0.05
# The passes at which a wave checks that.
REVIEWS = (0, *(2**k - 4 for k in range(3, 16)))
# Far from the minimum, gradients are in float32: down to this error, for at most so many passes.
COARSE, COARSE_PASSES = 2e-6, 18
# They repay their compiling where a pass at one λ has more multiplications than this.
COARSE_WORK = 1e7


class Method(NamedTuple):
    kind: Any  # a class of `preconditioners`, or a `Conjugate`
    newton: bool  # whether it is rebuilt at every step of every lane
    patience: int  # passes after which a lane is left to the next method


def _probe(number: int, classes: int, width: int) -> Host:
    """A random direction that spares no coefficient, and sums to zero over softmax's classes."""
    probe = noise(number + 1, classes, width)[-1]
    if classes == 1:
        return probe + np.sign(probe) / 2
    probe += np.where(probe >= np.median(probe, axis=0), 0.75, -0.75)
    return probe - probe.mean(axis=0)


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


_advance = jax.jit(advance)
_builder = partial(jax.jit, static_argnums=0)(lambda kind, *args: kind.build(*args))
_apply = jax.jit(lambda inverse, *args: inverse.apply(*args))
_stack = jax.jit(lambda parts: jax.tree.map(lambda *leaves: jax.numpy.concatenate(leaves), *parts))


class Waves:
    """One method's attempt at the lanes that have not converged."""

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
        self.x = interpolation.positions(lanes.lams[:, 0])
        work = math.prod((*data.frame.shape, *lanes.theta.shape[1:3]))
        self.coarse = data.dtype == np.float64 and not method.newton and max_iter > 1
        self.coarse &= work > COARSE_WORK and data.stack is not None  # Or reading is the cost.
        # For each anchor: its preconditioner, and the θ at which that was built.
        self.built: dict[int, tuple[Any, Host]] = {}

    def solve(self, wave: int) -> None:
        lanes, x = self.lanes, self.x
        lanes.inherit()
        todo = np.flatnonzero((lanes.wanted & ~lanes.converged).any(axis=1))
        self.nodes = anchors = todo[interpolation.first_nodes(x[todo], min(wave, len(todo)))]
        todo = np.setdiff1d(todo, anchors)
        # A node's error spreads to every start that is interpolated from it.
        strict = 0.2 if len(todo) > 2 * wave and not self.method.newton else 1.0

        # Short waves are filled with repeats, so that one compiled program serves them all.
        index = np.resize(anchors, wave)
        aim = np.full(lanes.lams[index].shape, self._aim())
        miss = self._settle(index, aim * strict, None, far=True)
        if not self.method.newton:
            aim = self._calibrate(index, aim)

        while len(todo):
            # Each wave of nodes cuts the error of the next one's start about thirtyfold.
            as_nodes = miss > 30 * self.tol / MARGIN and len(self.nodes) < MOST_NODES
            chosen = self._least_sure(todo, wave) if as_nodes else todo[:wave]
            todo, index = np.setdiff1d(todo, chosen), np.resize(chosen, wave)
            above = np.searchsorted(anchors, index).clip(0, len(anchors) - 1)
            tol = np.minimum(aim[(above - 1).clip(0)], aim[above])
            nearest = anchors[np.abs(x[index, None] - x[anchors]).argmin(axis=1)]
            inverse = self._borrow(nearest) if self.built else None
            found = self._settle(
                index, tol * (strict if as_nodes else 1), inverse, miss > 1000 * COARSE
            )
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

    def _settle(self, index: Host, tol: Host, inverse: Any, far: bool = False) -> float:
        """Minimise the lanes at these λ that are still open and have a positive `tol`.

        Returns the largest relative error of their starts.
        """
        lanes = self.lanes
        active = lanes.wanted[index] & ~lanes.converged[index] & (tol > 0)
        active &= lanes.passes[index] < self.max_iter
        if not active.any():
            return np.inf
        safe, guess = self._start(index)
        state = begin(safe, guess, active, 0 if self.method.newton else HISTORY)
        terms = [coarse_loss_and_gradient] * (far and self.coarse) + [loss_and_gradient]
        theta, converged, passes = self._minimise(index, state, tol, inverse, terms)
        for i, problem in np.argwhere(active):
            lanes.theta[index[i], problem] = theta[i, problem]
        lanes.converged[index] |= converged
        lanes.passes[index] += passes
        moved, size = (np.einsum("lpcw,lpcw->lp", v, v) for v in (theta - guess, theta))
        return (
            float(np.sqrt(moved / (size + 1e-300))[converged].max()) if converged.any() else np.inf
        )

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

    def _goal(self, index: Host, tol: Host) -> Goal:
        passes = np.minimum(self.method.patience, self.max_iter - self.lanes.passes[index])
        eps = np.float64(np.finfo(self.data.dtype).eps)
        return Goal(self.lanes.lams[index], self.factor, self.units, tol, passes, eps)

    def _minimise(
        self, index: Host, state: State, tol: Host, inverse: Any, terms: list[Any]
    ) -> tuple[Host, Host, Host]:
        """θ, whether it converged, and the passes, with each kind of gradient in `terms` in turn.

        Without `inverse`, the wave builds its own.
        """
        active, own = state.active, inverse is None and not self.method.newton
        clock = 0
        for term in terms:
            goal = self._goal(index, tol)
            goal = jax.device_put(_coarsened(goal) if term is coarse_loss_and_gradient else goal)
            state = resume(state, active) if clock else state
            while np.asarray(state.active).any():
                value, grad = self.data.total(term, self.likelihood, self.rows, state.trial)
                if self.method.newton:
                    inverse = self._hessians(state, grad, goal)
                elif own and clock in REVIEWS and _is_slow(state, clock):
                    stale = self._refresh(index, np.asarray(state.theta), tol)
                    inverse = self._borrow(index)
                    state = state._replace(gains=np.asarray(state.gains) * ~stale[:, None])
                state, clock = _advance(state, value, grad, inverse, goal), clock + 1
                self.tick()
        state = state._replace(theta=np.asarray(state.theta), direction=np.asarray(state.direction))
        converged = np.asarray(state.error) <= tol
        return state.solution(converged), converged, np.asarray(state.passes)

    def _hessians(self, state: State, grad: Any, goal: Goal) -> Any:
        """Each lane's own inverse Hessian at its trial point, for Newton's method."""
        kind, point = self.method.kind, (state.trial, grad)
        if isinstance(kind, Conjugate):
            moving = np.asarray(state.active)
            return kind.step(self.likelihood, self.data, self.rows, point, goal, moving, self.tick)
        return _builder(kind, self._measure([state.trial])[0], goal, self.rounding)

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
            built = self.built.get(anchors[i])
            if built is None or not distance(theta[i], built[1]) < reach:
                site = next((j for j in sites if distance(theta[i], theta[j]) < reach / 2), i)
                sites.setdefault(site, []).append(i)
        found = self._measure([theta[j : j + 1] for j in sites]) if sites else []
        for sums, (site, members) in zip(found, sites.items(), strict=True):
            for i in members:
                # A factorisation holds for one λ, and a diagonalisation for all.
                if i == site or kind is Exact:
                    goal = self._goal(anchors[i : i + 1], tol[i : i + 1])
                    inverse = _builder(kind, sums, goal, self.rounding)
                self.built[anchors[i]] = inverse, theta[site]
        return np.isin(anchors, [anchors[i] for members in sites.values() for i in members])

    def _borrow(self, anchors: Host) -> Any:
        return _stack([self.built[anchor][0] for anchor in anchors])

    def _blur(self, inverse: Any, goal: Goal) -> Host:
        """How far the gradient's rounding moves the minimum, in each norm.

        On nearly dependent columns in float32, a lane finds its way back to the same wrong point.
        """
        frame, probe = self.data.frame, _probe(0, *self.lanes.theta.shape[2:])
        size = 4 * goal.eps * np.asarray(inverse.scales.slope) / np.sqrt(frame.shape[0])
        moved = _apply(inverse, size[..., None, None] * frame.rounding * probe, goal.lams)
        return norms(np.asarray(moved), frame.units)

    def _calibrate(self, anchors: Host, aim: Host) -> Host:
        """The estimated error that each anchor must reach for its true error to be within `tol`.

        A borrowed Hessian can be far too large in some direction, such as a rare feature that only
        the held-out rows have, and then it hides the error there. So each anchor is pushed away at
        random and must find its way back. If it does not, it aims lower, and in the end at 0,
        which leaves it and its neighbours to the next method. The neighbours, being untested, go
        there too if the push was hardly undone at all: then nothing bounds what is hidden.
        """
        lanes, units = self.lanes, self.data.frame.units
        if not self.built:
            return 0 * aim
        inverse = self._borrow(anchors)
        goal = self._goal(anchors, aim)._replace(factor=lanes.factor)

        def allowed() -> Host:
            floor = norms(rounding_floor(jax.device_get(inverse.scales), goal), units)
            return self.tol * norms(lanes.theta[anchors], units) + 2 * MARGIN * floor

        def returns(tried: Host, probe: int, zoom: float, term: Any) -> tuple[Host, Host]:
            """Which lanes think that they are back after a push, and their miss ÷ `allowed`."""
            theta, near = lanes.theta[anchors], zoom * allowed()
            reach = np.where(units > 0, near[..., None] / units, np.inf).min(axis=2)
            push = _probe(probe, *theta.shape[2:])
            push = push * reach[:, :, None] * min(10, 0.3 / (zoom * self.tol) / np.sqrt(push.size))
            state = begin(theta, theta + np.nan_to_num(push, posinf=0, neginf=0), tried, HISTORY)
            again, arrived, _ = self._minimise(anchors, state, zoom * aim, inverse, [term])
            left = norms(again - theta, units)
            return arrived, np.where(arrived, np.where(left == 0, 0, left / near).max(-1), np.inf)

        with np.errstate(all="ignore"):
            if self.data.dtype == np.float32:
                lanes.converged[anchors] &= (self._blur(inverse, goal) <= allowed()).all(axis=-1)
            doubtful = lanes.converged[anchors]
            aim, blind = aim * doubtful, np.zeros_like(doubtful)
            if self.coarse:
                # So near the minimum the test is linear, and float32 can run a magnified copy.
                zoom = max(15 * COARSE / self._aim(), 1)
                doubtful = doubtful & ~(
                    returns(doubtful, 0, zoom, coarse_loss_and_gradient)[1] <= 1
                )
            for attempt in range(3):
                arrived, miss = returns(doubtful, attempt, 1, loss_and_gradient)
                blind |= doubtful & ~(miss <= BLIND)
                doubtful = doubtful & ~(miss <= 1)
                lanes.converged[anchors] &= ~doubtful
                aim = np.where(doubtful, aim / 30 * arrived * (attempt < 2), aim)
                if not (doubtful & (aim > 0)).any():
                    break
                self._settle(anchors, aim * doubtful, inverse)
                aim = aim * lanes.converged[anchors]
                doubtful &= aim > 0
        return aim * ~blind
