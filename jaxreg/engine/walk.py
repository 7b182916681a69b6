"""The walk down λ. θ is smooth in log λ, so each solution gives the next ones their start."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxreg.design.passes import in_passes
from jaxreg.engine.interpolation import (
    EXACT,
    INSIDE,
    from_exact,
    from_rough,
    interpolation_weights,
    positions,
    spaced,
)
from jaxreg.engine.lanes import Lanes
from jaxreg.engine.minimise import Engine, Goal, Solution, Start
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import F32, Host, as_slice
from jaxreg.runtime.sizes import batches

# The nodes of a walk that only gives starts are 0.7 decades apart.
START_STRIDE = 0.7 * np.log(10)
# Before a proof: such a node, and then what float32 can add for every lane.
START = Goal(0.1, rough=True, optional=True)
CLOSER = Goal(1e-3, gap=1e-12, rough=True, optional=True)
# Solutions this far apart in log λ, and so many times within `tol`, give those between them a start
# that needs no step.
SPACING, MARGIN = 0.5, 30
# With fewer columns of θ, it is the passes that cost, and not the lanes.
WIDE = 96

Found = Iterator[
    tuple[Host, Solution]
]  # places in the grid, and solutions (λ, targets, folds, ...)


class Node(NamedTuple):
    """Every problem's rough solution at one λ."""

    theta: Host  # (problems, classes, width)
    value: Host  # m·J
    loss: Host  # held out, or NaN where it did not converge


class Walk:
    """What is known along λ for an engine's problems.

    At most `most_lanes` are stepped together, and `most_kept` λ are remembered. A walk takes so
    many nodes `abreast`. With 0, as where each pass reads a file, there is no walk: all λ share
    every pass.
    """

    def __init__(self, engine: Engine, most_lanes: float, most_kept: float, abreast: int) -> None:
        self.engine, self.most_lanes, self.abreast = engine, most_lanes, abreast
        self.most_kept = int(max(min(most_kept, 1e6), 3))
        self.every = np.arange(len(engine.problems.factor)).reshape(-1, engine.problems.folds)
        ridge = engine.runner.ridge(Lanes(self.every[0, :1], np.ones(1)), True)[0, 0]
        self.free = as_slice(np.flatnonzero(ridge == 0))
        # The λ at which the first axis is freed.
        self.knee = engine.problems.null.curvature.max() / ridge[ridge > 0].min(initial=np.inf)
        self.nodes: dict[float, Node] = {}  # by log λ
        self.forgotten = np.inf  # the lowest node that there was no room to keep

    def lanes(self, lams: Host, problems: Host) -> Lanes:
        """For `lams` (λ, targets or 1) and `problems` (targets, folds)."""
        lam = np.broadcast_to(lams[..., None], (len(lams), *problems.shape))
        group = 1 if self.engine.runner.unlike_folds else problems.shape[1]
        return Lanes(np.tile(problems.ravel(), len(lams)), lam.ravel(), group)

    def solve(self, lams: Host, folds: Host, goal: Goal, near: Host | None = None) -> Found:
        """`lams` is (λ, 1) and rising, or (λ, targets).

        `near` (targets, classes, width) is an exact start for every λ, which then need no walk.
        """
        problems, spent = self.every[:, folds], np.zeros((len(lams), *self.every.shape), int)
        if near is not None or (lams != lams[:, :1]).any():
            yield from self._fill(lams, problems, spent[..., folds], goal, near)
            return
        x = positions(lams[:, 0])
        for part in reversed(batches(len(x), self.most_kept / 2)):
            todo = np.arange(part.start, part.stop)
            for some in self._walk(x, todo, goal):
                found = self._add(lams[some], x[some], START if goal.proved else goal)
                spent[some] = found.passes
                if not goal.proved:
                    todo = todo[~(todo[:, None] == some).any(axis=1)]
                    yield some, Solution(*(part[:, :, as_slice(folds)] for part in found))
            if goal.loss and len(todo) and len(self.nodes) > INSIDE:
                for some, found in self._scored(lams[todo], problems, goal):
                    yield todo[some], found
                    x[todo[some]] = np.nan
                todo = todo[~np.isnan(x[todo])]
            if len(todo):
                for some, found in self._fill(lams[todo], problems, spent[todo][..., folds], goal):
                    yield todo[some], found

    def _add(self, lams: Host, x: Host, goal: Goal) -> Solution:
        """Solve every problem at some new nodes."""
        found = self._minimise(lams, self.every, self.start(lams, self.every), goal, 0)
        self._keep(x, found)
        return found

    def _keep(self, x: Host, found: Solution) -> None:
        loss = np.where(found.status == Status.CONVERGED, found.loss, np.nan)
        for place, theta, *others in zip(x, found.theta, found.value, loss, strict=True):
            self.nodes[place] = Node(theta.reshape(-1, *theta.shape[2:]), *map(np.ravel, others))
        while len(self.nodes) > self.most_kept / 2 + 2:
            self.forgotten = max(self.nodes)
            del self.nodes[self.forgotten]

    def _walk(self, x: Host, todo: Host, goal: Goal) -> Iterator[Host]:
        """The places to solve in turn, until none of `todo` lies below all the nodes."""
        if not self.abreast and (len(todo) > 1 or goal.proved):
            return
        if goal.proved and (len(x) == 1 or self._in_turn(self.every)):
            return
        some: list[int] = []
        stride = 0.99 * START_STRIDE * goal.proved
        if x[todo[-1]] >= self.forgotten + stride:
            self.nodes, self.forgotten = {}, np.inf
        for i in todo[::-1]:
            lowest = x[some[-1]] if some else min(self.nodes, default=np.inf)
            if x[i] < lowest - stride or (i == todo[0] and x[i] < lowest):
                some.append(i)
            if some and (i == todo[0] or len(some) >= self.abreast):
                yield np.array(some[::-1])
                some = []

    @np.errstate(all="ignore")
    def _scored(self, lams: Host, problems: Host, goal: Goal) -> list[tuple[Host, Solution]]:
        """The points between nodes whose interpolated θ needs no step, each scored by one pass.

        That is where the loss of that θ agrees with the nodes' own losses, interpolated in two
        ways. One is not enough: its error would be much like that of θ.
        """
        engine, keys, found = self.engine, np.array(sorted(self.nodes)), []
        losses = np.array([self.nodes[key].loss[problems] for key in keys])
        for part in (
            batches(len(lams), self._together(problems, True)) if np.isfinite(losses).all() else ()
        ):
            lanes, shape = self.lanes(lams[part], problems), (-1, *problems.shape)
            theta = self.start(lams[part], problems).guess
            loss = engine.held_out(lanes, theta, True).reshape(shape)
            expected = np.tensordot(interpolation_weights(keys, np.log(lams[part, 0])), losses, 1)
            allowed = engine.allowed(lanes.problem, goal, loss.ravel()).reshape(shape)
            close = (abs(loss - expected) <= allowed / 2).all(axis=(0, 2, 3))
            close &= np.log(lams[part, 0]) < keys[-1]
            if close.any():
                theta, loss = theta.reshape(*loss.shape, *theta.shape[1:])[close], loss[close]
                ones = np.ones(loss.shape, int)
                own = Solution(theta, ones * Status.CONVERGED, ones, loss, np.nan * loss)
                found.append((part.start + np.flatnonzero(close), own))
        return found

    def _together(self, problems: Host, like_nodes: bool) -> float:
        """How many λ share a pass. With one, the lanes share the programs of a walk's nodes."""
        return (
            1 if like_nodes and self.engine.runner.fixed_shapes else self.most_lanes / problems.size
        )

    def _in_turn(self, problems: Host) -> bool:
        """Whether a pass has room for just one λ. A proof's lanes are then the walk's nodes."""
        return bool(self.abreast) and self.most_lanes < 2 * problems.size == 2 * self.every.size

    def _fill(
        self, lams: Host, problems: Host, spent: Host, goal: Goal, near: Host | None = None
    ) -> Found:
        """Many λ to a pass. On a fine grid some go first, and the others start from them."""
        runner, first, x = self.engine.runner, np.arange(len(lams)), positions(lams[:, 0])
        columns = len(x) * problems.size * self.engine.problems.classes
        if goal.proved and self.abreast and len(x) > EXACT and columns >= WIDE:
            first = spaced(x, max(SPACING, 1.5 * np.median(np.diff(x))))
        if self._in_turn(problems) and 2 * len(first) > len(x):
            first = np.arange(len(x))
        rest, solved = np.setdiff1d(np.arange(len(x)), first), []
        most = self._together(problems, len(x) <= 2 or not goal.proved)
        closer = CLOSER._replace(gap=max(CLOSER.gap, (goal.tol / 100) ** 2))

        def solve(some: Host, start: Start, goal: Goal, rough: bool = True) -> Solution:
            passes = spent[some].ravel()
            if goal.proved and rough:
                lanes = self.lanes(lams[some], problems)
                if runner.precision(lanes) == F32:
                    found = self._minimise(lams[some], problems, start, closer, passes)
                    if self._in_turn(problems) and (lams == lams[:, :1]).all():
                        self._keep(x[some], found)
                    guess = found.theta.reshape(start.guess.shape)
                    start, passes = start._replace(guess=guess), found.passes.ravel()
                guess, safe, ceiling, _ = start
                start = Start(runner.from_axes(guess), lambda: runner.from_axes(safe()), ceiling)
            return self._minimise(lams[some], problems, start, goal, passes)

        def cold(some: Host, guess: Host, rough: bool) -> Start:
            guess = np.broadcast_to(guess, (len(some), *problems.shape, *guess.shape[-2:]))
            every = np.tile(problems.ravel(), len(some))
            return self.engine.start(every, rough, guess.reshape(-1, *guess.shape[-2:]))

        aim = goal._replace(margin=MARGIN) if len(rest) > len(first) else goal
        for part in reversed(batches(len(first), most)):
            some = first[part]
            if near is None:
                found = solve(some, self.start(lams[some], problems), aim)
            else:
                found = solve(some, cold(some, runner.to_axes(near)[:, None], True), aim)
            solved += [found.theta] * bool(len(rest))
            yield some, found
        anchors = np.concatenate(solved[::-1]) if solved else np.zeros(0)
        for part in batches(len(rest), most):
            guess = from_exact(x[first], anchors, x[rest[part]])
            yield rest[part], solve(rest[part], cold(rest[part], guess, False), goal, rough=False)

    @in_passes()
    def start(self, lams: Host, problems: Host) -> Start:
        """A rough one for `lams` (λ, targets or 1), from the nodes."""
        cold = self.engine.start(np.tile(problems.ravel(), len(lams)), True, np.zeros(0))
        if not self.nodes:
            return cold._replace(guess=cold.safe())
        keys = np.array(sorted(self.nodes))
        # A group of lanes has one λ. Groups with the same are interpolated together.
        x = np.broadcast_to(np.log(lams + 1e-300), (len(lams), len(problems)))
        runs, order = [(row[0], as_slice(problems.ravel())) for row in x], slice(None)
        if (x != x[:, :1]).any():
            own, every = x.ravel().repeat(problems.shape[1]), np.tile(problems.ravel(), len(x))
            runs = [(at, every[own == at]) for at in np.unique(x)]
            order = np.argsort(np.argsort(own, kind="stable"))  # type: ignore[assignment]

        def joined(parts: list[Host]) -> Host:
            return (parts[0] if len(parts) == 1 else np.concatenate(parts))[order]

        nodes = [self.nodes[key] for key in keys]
        guesses = [
            from_rough(keys, [node.theta[own] for node in nodes], at, self.free, self.knee)
            for at, own in runs
        ]
        # The solution at the next higher λ costs no more at this one.
        above = [np.searchsorted(keys, at - 1e-9) for at, _ in runs]
        if max(above) == len(keys):
            return cold._replace(guess=joined(guesses))
        known = [(nodes[i], own) for i, (_, own) in zip(above, runs, strict=True)]
        ceiling = np.concatenate([node.value[own] for node, own in known])[order]
        safe = [node.theta[own] for node, own in known]
        lam = np.exp(keys[above]).repeat(list(map(len, guesses)))[order]
        return Start(joined(guesses), lambda: joined(safe), ceiling, lam)

    def _minimise(
        self, lams: Host, problems: Host, start: Start, goal: Goal, spent: Host | int
    ) -> Solution:
        found = self.engine.minimise(self.lanes(lams, problems), start, goal, spent)
        return Solution(*(x.reshape(len(lams), *problems.shape, *x.shape[1:]) for x in found))
