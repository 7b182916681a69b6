"""The two runners of the engine's pure functions, and the arrays that each is given."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxreg.design.axes import Principal
from jaxreg.design.blocks import blocks_of
from jaxreg.design.passes import Data
from jaxreg.design.stack import Stack, in_runs
from jaxreg.engine.batch import FLOAT32_RANGE, FoldBatch
from jaxreg.engine.lanes import Lanes, Objective, Rows
from jaxreg.engine.loop import Anchor, Ended, LossTarget, Method, Target
from jaxreg.engine.plan import LEADING, Plan
from jaxreg.engine.preconditioner import Recipe
from jaxreg.engine.whole import node
from jaxreg.runtime.arrays import F32, F64, Host, Tensor, turned
from jaxreg.runtime.programs import staged
from jaxreg.runtime.sizes import cycled

# Folds are unlike if a leading column's variance differs so many times between them. More than so
# many are resamples of the same rows.
UNLIKE, FEW_FOLDS = 2, 21
# A program steps its idle lanes too. So a stack's dear steps take this many data sets at a time, or
# one in so many.
FEW_SETS = 16


def _squares(block: Any, rows: Rows, lead: Tensor) -> Tensor:
    return block.columns(lead).squared().combine(rows.weight)


class Runner:
    """Compiled, a function is one program over a `Scan` of the blocks. Eager, Python runs it.

    A *rough* θ is in the axes of `plan.rough`, and usually in float32. An exact one is in float64,
    in the frame of the problems. Only principal axes make the two frames differ.
    """

    def __init__(self, problems: FoldBatch, plan: Plan, tick: Callable[[], object]) -> None:
        self.problems, self.plan, self.tick = problems, plan, tick
        self.axes = frame if isinstance(frame := plan.rough.frame, Principal) else None
        # Each shape of a device's arrays is a program.
        self.fixed_shapes = not problems.data.layout.on_host
        frames = problems.data.frame, plan.rough.frame
        # The norms of exact and of rough θ, as an `Objective` has them.
        self.squares = [np.concatenate([x.units**2, np.ones((1, x.shape[1]))]) for x in frames]
        self._blocks: dict[tuple[Data, np.dtype], Any] = {}
        self._bases: dict[np.dtype, Host] = {}
        # The square matrices that are the same at every launch, by their id. Each moves once.
        self._constants: dict[int, Any] = dict.fromkeys(
            map(id, self.axes.turn if self.axes else ())
        )
        # The groups and folds of a search's nodes, whose program other rough lanes then share.
        self._node: tuple[int, int] | None = None

    def run(self, function: Callable[..., Any], *static: Any) -> Callable[..., Any]:
        """The function, given its first arguments. Its results are on the host."""
        if not self.plan.compiled:
            return partial(function, *static)
        layout = self.problems.data.layout

        def moved(x: Any) -> Any:
            if id(x) in self._constants and self._constants[id(x)] is None:
                self._constants[id(x)] = layout.put(x)
            return self._constants.get(id(x), x)

        def call(*args: Any) -> Any:
            program = layout.launch(function, *static, loop=True)
            found = jax.device_get(program(*jax.tree.map(moved, args)))
            self.tick()
            return found

        return call

    def shares_node(self, lanes: Lanes) -> bool:
        """Whether these rough lanes fit in the program of the search's nodes."""
        groups, folds = self._node or (0, 0)
        return len(lanes.lam) <= groups * lanes.folds and lanes.folds <= folds

    @cached_property
    def newton_groups(self) -> int | None:
        """How many a launch of Newton's steps takes in a stack, where few data sets need them."""
        if not isinstance(frame := self.problems.data.frame, Stack):
            return None
        sets = len(frame.doubtful)
        return max(min(sets, FEW_SETS), sets // FEW_SETS)

    def launch(
        self,
        method: Method,
        lanes: Lanes,
        rough: bool,
        target: Target,
        theta: Host,
        anchor: Anchor | None,
        split: Any = None,
    ) -> Ended:
        """The compiled `node`. Idle repeats fill the lanes up to the shape of an earlier launch."""
        places = np.arange(len(theta)).reshape(-1, lanes.folds)
        if rough and target.loss:
            self._node = self._node or places.shape
        groups, folds = len(cycled(len(places))), lanes.folds
        if method != Method.LBFGS and self.newton_groups:
            groups = self.newton_groups
        elif rough and self._node and self.shares_node(lanes):
            groups, folds = self._node
            any_loss = LossTarget(*np.full((2, len(theta)), np.inf), *np.zeros((3, len(theta))))
            target = target._replace(loss=target.loss or any_loss)
        # A group's last lane makes its preconditioner, so the repeats go before it.
        group, fold = np.ogrid[:groups, lanes.folds - folds : lanes.folds]
        place = places[group % len(places), fold.clip(0)].ravel()
        real = ((group < len(places)) & (fold >= 0)).ravel()
        if not real.all():
            lanes, theta = lanes.only(place, folds), theta[place]
            target, anchor = jax.tree.map(lambda x: x[place], (target, anchor))
            target, split = (
                target._replace(passes=target.passes * real),
                split and (split[0][place], split[1]),
            )
        recipe = None if method == Method.EXACT else self.recipe(lanes, rough)
        ended = self.run(node, method)(
            self.objective(lanes, rough), recipe, target, theta, anchor, split
        )
        return ended if real.all() else jax.tree.map(lambda x: x[real], ended)

    def to_axes(self, theta: Host) -> Host:
        return theta if self.axes is None else turned(theta, self.axes.turn.inverse)

    def from_axes(self, theta: Host) -> Host:
        return theta.astype(F64) if self.axes is None else self.axes.lift(theta)

    def _placed(self, data: Data, dtype: np.dtype) -> Any:
        if (data, dtype) not in self._blocks:
            self._blocks[data, dtype] = blocks_of(data, self._rows(data, dtype), dtype, self.tick)
        return self._blocks[data, dtype]

    def _rows(self, data: Data, dtype: np.dtype) -> list[Rows]:
        if data is self.plan.rough or data is self.problems.data:
            return self.problems.split(data, dtype)
        return data.split(self._sample[1], dtype)

    @cached_property
    def _sample(self) -> tuple[Data, Rows]:
        data, rows = self.plan.rough, self.problems.rows
        if self.plan.sample >= data.shape[0]:
            return data, rows
        sample, chance = data.sample(self.plan.sample, rows.weight.max(axis=0))
        return sample, rows._replace(weight=rows.weight / chance)

    @cached_property
    def unlike_folds(self) -> bool:
        """Whether they differ too much to share a preconditioner, as sites or years may."""
        problems, data = self.problems, self._sample[0]
        if not (1 < problems.folds <= FEW_FOLDS and self.plan.lbfgs_passes):
            return False
        if isinstance(data.frame, Stack):  # Some data set's always are.
            return False
        dtype = self.precision(Lanes(np.zeros(1, int), np.zeros(1)))
        rows, lead = self._rows(data, dtype), self.plan.lead[:LEADING]
        squares = np.asarray(data.sum(staged(_squares), dtype, rows, lead))
        squares = (squares / problems.total[:, None]).reshape(-1, problems.folds, len(lead))
        return bool((UNLIKE * squares.min(axis=1) < squares.max(axis=1)).any())

    @cached_property
    def _shared_penalty(self) -> bool:
        """Whether it is the one that the axes make diagonal."""
        return self.axes is not None and (self.problems.factor == self.axes.factor).all()

    def ridge(self, lanes: Lanes, rough: bool) -> Host:
        """The penalty's diagonal. In the axes, a fold's own scaling only stays close to it."""
        if self.axes is None or not rough:
            return self.problems.ridge(lanes)
        return (lanes.lam[:, None] * self.axes.penalty)[:, None]

    def precision(self, lanes: Lanes) -> np.dtype:
        """That of rough passes."""
        if not (self.problems.suits_float32 and self.plan.lbfgs_passes):
            return F64
        largest = self.problems.factor.max() if self.axes is None else self.axes.penalty.max()
        return F32 if lanes.lam.max() * largest < FLOAT32_RANGE**2 else F64

    def objective(self, lanes: Lanes, rough: bool) -> Objective:
        problems, dtype = self.problems, self.precision(lanes) if rough else F64
        blocks = self._placed(self.plan.rough if rough else problems.data, dtype)
        if not rough or self.axes is None or self._shared_penalty:
            ridge, basis = self.ridge(lanes, rough), None
        else:
            if dtype not in self._bases:
                self._bases[dtype] = self.axes.turn.basis.astype(dtype)
                self._constants[id(self._bases[dtype])] = None
            ridge, basis = problems.ridge(lanes), self._bases[dtype]
        return Objective(
            problems.loss,
            in_runs(blocks, lanes.folds),
            lanes.problem,
            ridge.astype(dtype, copy=False),
            basis,
            self.squares[rough].astype(dtype, copy=False),
        )

    def recipe(self, lanes: Lanes, rough: bool) -> Recipe:
        problem = lanes.problem.reshape(-1, lanes.folds)
        ridge = self.ridge(lanes, True).reshape(*problem.shape, -1).mean(axis=1, keepdims=True)
        turn = None if rough or self.axes is None else self.axes.turn
        sample = self._placed(self._sample[0], self.precision(lanes))
        return Recipe(sample, self.plan.lead, problem, self.problems.total[problem], ridge, turn)
