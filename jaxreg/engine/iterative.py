"""The families without a closed form: the problems in batches that fit the memory, along λ.

A lane that rounding stops is tried again in its fold's own orthogonal axes, where collinear columns
do no harm. Without room for those, only the free columns are made orthogonal.
"""

import weakref
from collections.abc import Iterator
from itertools import product

import numpy as np

from jaxreg.design.axes import Padded, Principal
from jaxreg.design.folds import Folds
from jaxreg.design.frame import Frame
from jaxreg.design.merging import Merged
from jaxreg.design.passes import Data
from jaxreg.design.route import either
from jaxreg.design.spectral import Axes
from jaxreg.design.whitened import Whitened
from jaxreg.engine.adjoint import audit_failed
from jaxreg.engine.ahead import Ahead
from jaxreg.engine.build import Frames, engine_for, shape_of
from jaxreg.engine.lanes import Lanes, Rows
from jaxreg.engine.minimise import Goal, Solution
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import LOSS_ERROR, Accuracy, Iterate, Piece, for_targets, is_deficient
from jaxreg.engine.spectra import Spectra
from jaxreg.engine.status import Status
from jaxreg.engine.walk import Walk
from jaxreg.runtime.arrays import EPS, Host, assigned
from jaxreg.runtime.sizes import batches, even

# A search's fits also keep this relative error, and this share of their own held-out loss, so that
# the curve has a shape however far below the intercept-only model's it lies.
SEARCH = Goal(5e-2, gap=3e-5, rough=True, loss=(LOSS_ERROR, 3e-3))
# Beyond so many columns of θ, wider products are no faster: on the host, and on a device.
WIDEST, WIDEST_ON_DEVICE = 512, 4096
# Principal axes are found if that takes no more multiplications than so many passes at each λ.
AXES_PASSES = 400
# Where a pass takes fewer multiplications than this, a walk takes several nodes at once.
CALL, ABREAST = 1e6, 3


def rows_of(
    problem: Problem, pairs: list[tuple[Host, Host]], targets: slice, merged: Merged | None = None
) -> Rows:
    """A problem for each of these folds and targets, target by target."""
    count = targets.stop - targets.start

    def weights(side: int) -> Host:
        found = np.empty((count, len(pairs), problem.rows))
        for own, pair in zip(found.swapaxes(0, 1), pairs, strict=True):
            weight = problem.weights(pair[side], targets)
            own[:] = merged.weights(weight) if merged else weight
        return found.reshape(-1, problem.rows)

    def by_problem(values: Host) -> Host:
        values = np.ascontiguousarray(values, np.float64)
        return values if len(values) == 1 else values.repeat(len(pairs), axis=0)

    offset = problem.offsets(targets)
    offset = None if offset is None else by_problem(offset.swapaxes(0, 1))
    return Rows(by_problem(problem.y(targets)), weights(0), weights(1), offset)


def most_lanes(problem: Problem, folds: int) -> float:
    """How many to step together, in groups of so many folds."""
    shape, budget, m = shape_of(problem, folds), problem.budget, problem.hosts.most
    leading = shape.leading(budget.compressed) if budget.copies else shape.width
    leading *= not budget.matrix_free
    fit = budget.lanes_that_fit(m, shape.classes, shape.width, leading / folds)
    widest = WIDEST_ON_DEVICE if problem.workspace.accelerated else WIDEST
    return max(min(fit, max(widest / shape.classes, 8)), 1)


def batches_of(problem: Problem, folds: Folds, apart: bool) -> list[tuple[slice, slice]]:
    """The targets and folds of each. With `apart`, each set of weights is a batch of its own."""
    # Streamed data has no walk to remember, and each further batch would read it all again.
    share = 7 / 12 if problem.budget.streamed else 1 / 4
    most = problem.budget.folds_that_fit(problem.hosts.most, share)
    most = min(most_lanes(problem, folds.size), most)
    count = 1 if apart else even(folds.size, most)
    by_target = apart and problem.weighs_by_target
    targets = batches(problem.targets, 1 if by_target else most / count)
    return list(product(targets, batches(folds.size, count)))


class Iterative:
    """For so many λ, or with None for a search."""

    def __init__(self, problem: Problem, folds: Folds, count: int | None) -> None:
        self.problem, self.folds, self.count = problem, folds, count
        self.kept: dict[int, _Batch] = {}
        self.last = np.inf  # the λ from which to look ahead
        # A search's estimates failed an audit up to the first λ. It proves those up to the second.
        self.misled = self.proved_below = 0.0
        self._arrange()

    def _arrange(self) -> None:
        """Choose the frames, and cut the problems into batches."""
        problem, folds, count, budget = self.problem, self.folds, self.count, self.problem.budget
        lanes = folds.size * problem.targets * max((count or 1) / ABREAST, 1)
        self.shape, m = shape_of(problem, lanes), problem.hosts.most
        near = problem.init if count == 1 else None  # A walk finds closer starts by itself.
        self.near = None if near is None else problem.occupied.narrowed(near)
        factor = problem.occupied.narrowed(problem.design.widen(problem.penalty_factor))
        self.free = np.flatnonzero(factor == 0)
        self.undetermined = not problem.penalty_factor[problem.design.blank].all()
        self.careful = budget.has_room_for_care(m, problem.design.shape, len(self.free))
        self.careful &= not problem.is_kernel
        self.most_lanes = most_lanes(problem, folds.size)
        self.in_design = None if problem.by_kernel else self._in_design()
        # In a kernel's axes, or in orthogonal ones, each fold's own scaling needs axes of its own.
        self.apart = problem.standardize and not self.in_design
        self.shared = None if self.apart else self.in_design or self.in_axes(problem.weight)
        self.batches = batches_of(problem, folds, self.apart)
        # A batch holds its rows, some solutions and perhaps its own axes.
        problems = folds.size * problem.targets
        own_axes = self.apart * len(self.batches) * 4 * problem.hosts.rows * self.shape.width
        beside = 16 * self.shape.size + own_axes / problems
        self.keep = len(self.batches) == 1 or budget.folds_that_fit(m, 1 / 2, beside) >= problems
        calls = self.shape.work(folds.size * problem.targets) < CALL and not problem.workspace.jit
        self.abreast = 0 if budget.streamed else ABREAST if calls else 1

    @property
    def pace(self) -> tuple[int, int]:
        return 2, max(self.abreast, 1) if self.keep else 6

    def _data(self, frame: Frame, keep: float) -> Data:
        problem, lanes = self.problem, min(self.folds.size * self.problem.targets, self.most_lanes)
        index = problem.merged.rows if problem.merged else None
        beside = problem.beside(min(lanes * (self.count or 1), self.most_lanes))
        return Data(
            frame, keep, index, beside, np.inf if self.shape.route.large else self.shape.work(lanes)
        )

    def _in_design(self) -> Frames | None:
        """Those of tall data, or None if a search needs axes that its Gram matrix cannot give."""
        problem, shape, budget = self.problem, self.shape, self.problem.budget
        frame: Frame = problem.occupied
        if budget.matrix_free and self.careful:
            whitened = Whitened(problem.occupied, problem.weight, self.free)
            frame = whitened if whitened.needed else frame
        searching, (m, n) = self.count is None, frame.shape
        lanes = self.folds.size * problem.targets * min(self.count or np.inf, 4)
        repays = n * n * (2 * m + 12 * n) <= AXES_PASSES * shape.work(lanes + 4 / shape.classes)
        repays |= searching and not budget.compressed  # The look ahead sees only along axes.
        wanted = repays and shape.lbfgs_passes > 0 and (searching or shape.leading(False) < n)
        single = 4 * problem.hosts.most * n
        turned = either(problem.workspace.route.axes, wanted) and budget.copies >= single
        turned &= not (budget.matrix_free or budget.compressed)
        keep = budget.copies
        exact = self._data(frame, keep - single * turned)
        # A search also asks the axes how low λ can matter.
        narrow = shape.leading(budget.compressed) == n or not budget.compressed
        if not (turned or (searching and repays and narrow and not budget.matrix_free)):
            return Frames(exact, exact, None)
        weight = (
            problem.merged.weights(problem.weight[None])[0] if problem.merged else problem.weight
        )
        with np.errstate(all="ignore"):
            axes = Principal.of(exact, weight, problem.factor(problem.weight), searching)
        if axes is None:
            room = self.careful and budget.copies >= 3 * single and not budget.compressed
            return None if searching and room else Frames(exact, exact, None)
        return Frames(exact, self._data(axes, 2 * keep) if turned else exact, axes.strengths())

    def in_axes(self, weight: Host, careful: bool = False) -> Frames:
        """The rows in a kernel's axes if they are wide, and otherwise in orthogonal ones."""
        problem, spectra = self.problem, Spectra(self.problem)
        fast = problem.wide and not careful and spectra.fast([weight], [None], np.ones(1))[0]
        hidden = fast and self.count is None and self.careful and spectra.hides_axes(fast, weight)
        axes = spectra.careful(weight) if hidden or not fast else fast
        # A step needs an axis, even where X is zero.
        width = max(axes.stored_width * (self.count is None), 1)
        axes = Padded(axes, width) if width > axes.shape[1] else axes
        keep = 8 * problem.room_for(1, 1 / 2) if careful else np.inf
        data = self._data(axes, keep)
        return Frames(data, data, axes.strengths() / problem.hosts.total(weight))

    def _batches(self, folds: range) -> Iterator["_Batch"]:
        for i, (targets, part) in enumerate(self.batches):
            if part.start < folds.stop and folds.start < part.stop:
                batch = self.kept.get(i) or _Batch(self, range(part.start, part.stop), targets)
                if self.keep:
                    self.kept[i] = batch
                yield batch

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        low = np.count_nonzero(lams[:, 0] <= self.proved_below) * (accuracy == Accuracy.LOSS)
        for batch in self._batches(folds):
            own = for_targets(lams, batch.targets)
            if low < len(lams):
                for piece in batch.solve(own[low:], folds, accuracy):
                    yield piece._replace(lams=piece.lams + low) if low else piece
            if low:
                yield from batch.solve(own[:low], folds, Accuracy.TOL)
            if accuracy == Accuracy.LOSS and not self.keep:
                self.misled = max(self.misled, batch.misled(0))

    def ceiling(self) -> float:
        batches = self._batches(range(self.folds.size)) if self.keep else ()
        return max((batch.ceiling() for batch in batches), default=np.inf)

    def floor(self, lam: float) -> float:
        self.last = lam
        return min(batch.ahead().floor for batch in self._batches(range(self.folds.size)))

    def audit(self, lowest: float) -> float:
        return max([self.misled, *(batch.misled(lowest) for batch in self.kept.values())])

    def prove_below(self, lam: float) -> None:
        self.proved_below, self.misled = lam, 0


class _Batch:
    """Some targets × some folds."""

    def __init__(self, solver: Iterative, folds: range, targets: slice) -> None:
        # A circle of references would keep the copies of X until the next garbage collection.
        self.solver, problem = weakref.proxy(solver), solver.problem
        self.folds, self.targets = folds, targets
        self.rows = rows_of(problem, list(map(solver.folds.pair, folds)), targets, problem.merged)
        frames = solver.shared or solver.in_axes(self.rows.weight[0])
        self.path = self._path(frames, self.rows, len(folds))
        self._ahead: Ahead | None = None

    def _path(self, frames: Frames, rows: Rows, folds: int) -> Walk:
        solver, problem, frame = self.solver, self.solver.problem, frames.exact.frame
        if isinstance(frame, Axes):
            factor = np.broadcast_to(frame.penalty, (len(rows.weight), frame.shape[1]))
        else:
            factor = problem.occupied.narrowed(problem.factors(rows.weight))
        if isinstance(frame, Whitened):  # A penalty keeps a blank column's coefficient at 0.
            factor = assigned(factor.copy(), (..., frame.blank), 1)
        share = 1 / len(solver.batches) if solver.keep else 1
        engine = engine_for(problem, solver.shape, frames, rows, factor, folds, share)
        most_kept = problem.room_for(solver.shape.size * len(factor), share / 3)
        return Walk(engine, solver.most_lanes, most_kept, solver.abreast)

    def _at(self, lam: float) -> tuple[Lanes, Host]:
        """Every problem at a node of the walk, and its rough θ."""
        path, lams = self.path, np.full((1, 1), lam)
        if np.log(lam) not in path.nodes:
            list(path.solve(lams, np.arange(len(self.folds)), SEARCH))
        return path.lanes(lams, path.every), path.start(lams, path.every).guess

    def ceiling(self) -> float:
        engine = self.path.engine
        if (strengths := engine.plan.strengths) is None or not len(strengths):
            return np.inf
        return strengths.max() * engine.problems.null.curvature.max()

    def ahead(self) -> Ahead:
        if self._ahead is None or self._ahead.lam != self.solver.last:
            self._ahead = Ahead(self.path.engine, *self._at(self.solver.last))
        return self._ahead

    def misled(self, lowest: float) -> float:
        """The highest λ of the nodes that fail an audit, or 0.

        The penalty hides the least at the lowest λ, so the audit goes up from `lowest`.
        """
        path, found = self.path, 0.0
        for x, node in sorted(path.nodes.items()) if path.engine.plan.lbfgs_passes else ():
            if (lam := np.exp(x) * (1 + 64 * EPS)) > max(self.solver.proved_below * 1.01, lowest):
                lanes = path.lanes(np.full((1, 1), lam), path.every)
                if not audit_failed(path.engine, lanes, node.theta, LOSS_ERROR).any():
                    break
                found = lam
        return found

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        solver, path = self.solver, self.path
        own = np.array([i for i, k in enumerate(self.folds) if k in folds])
        goal = Goal(solver.problem.aim, proved=True) if accuracy == Accuracy.TOL else SEARCH
        near = solver.near if path.engine.problems.data.frame is solver.problem.occupied else None
        solved = path.solve(lams, own, goal, None if near is None else near[self.targets])
        for places, found in self._guesses(lams, own) if accuracy == Accuracy.AHEAD else solved:
            retry = (found.status == Status.ROUNDING) | (found.status == Status.NOT_SMOOTH)
            retry &= solver.careful
            for i, fold in enumerate(own):
                one = Solution(*(x[:, :, i] for x in found))
                piece = self._piece(path, goal, fold, 0, places, one, lams)
                if not retry[..., i].any():
                    yield piece
                    continue
                for t, again in enumerate(retry[..., i].T):
                    if not again.all():
                        yield piece.only(~again, slice(t, t + 1))
                    if again.any():
                        yield from self._carefully(goal, fold, t, places[again], lams)

    def _guesses(self, lams: Host, folds: Host) -> Iterator[tuple[Host, Solution]]:
        for i, lam in enumerate(lams[:, 0]):
            theta, loss = (x[None, self.path.every[:, folds]] for x in self.ahead().at(lam))
            none = np.zeros(loss.shape, int)
            yield np.array([i]), Solution(theta, none + Status.CONVERGED, none, loss, loss)

    def _carefully(
        self, goal: Goal, fold: int, t: int, places: Host, lams: Host
    ) -> Iterator[Piece]:
        solver, problem = self.solver, self.solver.problem
        rows, target = self.rows.of(self.path.every[t, fold, None]), slice(t, t + 1)
        if problem.matrix_free:
            data = solver._data(Whitened(problem.occupied, rows.weight[0], solver.free), np.inf)
            frames = Frames(data, data, None)
        else:
            frames = solver.in_axes(rows.weight[0], careful=True)
        path, own = self._path(frames, rows, 1), for_targets(lams, target)[places]
        if path.engine.factorises(1):  # Curvature that rounding spoils is too uneven for L-BFGS.
            path.engine.newton_below[:] = np.inf
        for some, found in path.solve(own, np.arange(1), goal):
            one = Solution(*(x[:, :, 0] for x in found))
            yield self._piece(path, goal, fold, t, places[some], one, lams)

    def _piece(
        self,
        path: Walk,
        goal: Goal,
        fold: int,
        target: int,
        places: Host,
        found: Solution,
        lams: Host,
    ) -> Piece:
        """Some lanes of one fold. The fold and the first target are counted within the batch."""
        exact, count = path.engine.problems.data.frame, found.status.shape[1]
        axes = path.engine.runner.axes if goal.rough else None
        first, own = self.targets.start + target, for_targets(lams, slice(target, target + count))
        return Piece(
            self.folds[fold],
            places,
            slice(first, first + count),
            Iterate(exact, found.theta, np.zeros(count), axes),
            found.status,
            np.minimum(found.passes, self.solver.problem.max_iter),
            self.solver.undetermined or is_deficient(exact, own[places]),
            found.loss,
        )
