"""The walk down λ. θ is smooth in log λ, so each solution gives the next ones their start."""

from collections.abc import Iterator

import numpy as np

from jaxreg.runtime.arrays import Host, as_slice, batches
from jaxreg.solvers.driver import Driver, Solution
from jaxreg.solvers.goals import Goal
from jaxreg.solvers.interpolation import EXACT, from_exact, from_rough, positions
from jaxreg.solvers.lanes import Lanes

# The walk's nodes are 0.4 decades apart where they are wanted themselves, and further for starts.
STRIDE, START_STRIDE = np.log(10) * np.array([0.4, 0.7])
START = Goal(3e-2, proved=False)
# Exact solutions this far apart in log λ give those between them a start within about 10⁻⁶.
SPACING = 0.5
# Solutions that will be interpolated aim so many times below `tol`.
MARGIN = 30


class Path:
    """What is known along λ for a driver's problems.

    At most `most_lanes` are stepped together, and `most_kept` λ are remembered. With `together`,
    as where each pass reads a file, there is no walk: all λ share every pass.
    """

    def __init__(self, driver: Driver, most_lanes: float, most_kept: float, together: bool) -> None:
        self.driver, self.most_lanes, self.together = driver, most_lanes, together
        self.most_kept = int(max(min(most_kept, 1e6), 3))
        self.every = np.arange(len(driver.problems.factor))
        self.nodes: dict[float, Host] = {}  # by log λ: (problems, classes, width)
        self.forgotten = np.inf  # the lowest node that there was no room to keep

    def solve(
        self, lams: Host, problems: Host, goal: Goal, near: Host | None = None
    ) -> Iterator[tuple[Host, Solution]]:
        """Yields places in the rising `lams` (λ, problems or 1), and solutions (λ, problems, ...).

        `near` is a start for every problem, for use while nothing else is known.
        """
        lams = np.broadcast_to(lams, (len(lams), len(self.every)))
        x, self.near = positions(lams[:, 0]), near
        for part in reversed(batches(len(x), self.most_kept / 2)):
            todo, spent = np.arange(part.start, part.stop), np.zeros(lams.shape, int)
            for i in self._walk(x, todo, goal):
                found = self._minimise(
                    lams[[i]], x[[i]], self.every, START if goal.proved else goal
                )
                self.nodes[x[i]], spent[i] = found.theta[0], found.passes[0]
                while len(self.nodes) > self.most_kept / 2 + 2:
                    self.forgotten = max(self.nodes)
                    del self.nodes[self.forgotten]
                if not goal.proved:
                    todo = todo[todo != i]
                    yield np.array([i]), Solution(*(part[:, problems] for part in found))
            solved: dict[float, Host] = {}
            for wave, margin in self._waves(x, todo, len(problems), goal):
                used = spent[wave][:, problems].ravel()
                found = self._minimise(
                    lams[wave],
                    x[wave],
                    problems,
                    goal._replace(margin=margin),
                    solved if margin == 1 else {},
                    used,
                )
                if margin > 1:
                    solved |= dict(zip(x[wave], found.theta, strict=True))
                yield wave, found

    def _walk(self, x: Host, todo: Host, goal: Goal) -> Iterator[int]:
        """The places to solve one after another, until none of `todo` lies below all the nodes."""
        if self.together and len(todo) > 1:
            return
        stride = 0.99 * (START_STRIDE if goal.proved else STRIDE)
        if x[todo[-1]] >= self.forgotten + stride:
            self.nodes, self.forgotten = {}, np.inf
        for i in todo[::-1]:
            lowest = min(self.nodes, default=np.inf)
            if x[i] <= lowest - stride or (i == todo[0] and x[i] < lowest):
                yield i

    def _waves(
        self, x: Host, todo: Host, problems: int, goal: Goal
    ) -> Iterator[tuple[Host, float]]:
        """Places to solve together, and their margin. On a fine grid, most need only one pass."""
        waves = [(todo, 1.0)]
        if goal.proved and not self.together and len(todo) > EXACT:
            every = int(round(SPACING / np.median(np.diff(x[todo]))))
            # A polynomial is least sure at the ends.
            nodes = np.union1d(todo[:: max(every, 1)], todo[[1, 2, -3, -2, -1]])
            waves = [(nodes, MARGIN), (np.setdiff1d(todo, nodes), 1)]
        for wave, margin in waves:
            for part in batches(len(wave), self.most_lanes / problems):
                yield wave[part], margin if len(waves[-1][0]) else 1

    def start(self, x: Host, problems: Host, solved: dict[float, Host] | None = None) -> Host:
        """(x, problems, classes, width). NaN stands for the model with only an intercept."""
        with np.errstate(all="ignore"):
            if solved:
                return from_exact(np.sort(list(solved)), [solved[key] for key in sorted(solved)], x)
            if keys := sorted(self.nodes):
                thetas = [self.nodes[key][as_slice(problems)] for key in keys]
                return from_rough(np.array(keys), thetas, x, self.driver.problems.factor[0] > 0)
        shape = len(x), len(problems), self.driver.problems.classes, -1
        if self.near is not None:
            return np.repeat(self.near[None, problems], len(x), axis=0)
        return np.full((*shape[:-1], self.driver.problems.data.shape[1]), np.nan)

    def _minimise(
        self,
        lams: Host,
        x: Host,
        problems: Host,
        goal: Goal,
        solved: dict[float, Host] | None = None,
        spent: Host | int = 0,
    ) -> Solution:
        guess, lanes = (
            self.start(x, problems, solved),
            Lanes(np.tile(problems, len(x)), lams[:, problems].ravel()),
        )
        found = self.driver.minimise(lanes, guess.reshape(-1, *guess.shape[2:]), goal, spent)
        return Solution(*(part.reshape(len(x), len(problems), *part.shape[1:]) for part in found))
