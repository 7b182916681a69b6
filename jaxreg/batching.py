"""One call on many data sets. Small ones are solved together, as a stack, and others apart."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jaxreg.batch import Batch
from jaxreg.engine.problem import Problem
from jaxreg.engine.stacked import DataSet, data_sets, stack_size, stacked
from jaxreg.inputs.data_sets import DataSets
from jaxreg.inputs.options import Options
from jaxreg.runtime.feedback import Progress, held_back, listed, naming_data_set, warn
from jaxreg.runtime.sizes import slices

# Gives a data set's result, or None if one of a stack must be solved again on its own.
Results = Callable[[DataSet], Any]
Outcome = tuple[Any, list[Any]]  # a result, and its warnings


class Call(NamedTuple):
    """What a function does with a problem, once its other arguments have been read."""

    solve: Callable[[Problem], Results]
    own_grids: bool  # whether the λ come from the data
    folds: int = 1  # that are solved together
    stacks: bool = True  # whether `solve` accepts a stack, and is safe on any thread


def results_for(
    X: Any,
    y: Any,
    batch_axis: Any,
    options: Options,
    prepare: Callable[..., Problem],
    plan: Callable[[Problem], Call],
) -> Any:
    """The result for X, or a `Batch`. `prepare` takes an X, the options and the sets' count."""
    if batch_axis is None:
        problem = prepare(X, options)
        return plan(problem).solve(problem)(*data_sets(problem))
    sets = DataSets(X, batch_axis)
    shape = sets[0].shape
    if hasattr(y, "__len__") and not isinstance(y, str) and len(y) != shape[0]:
        raise ValueError(
            f"With batch_axis={batch_axis}, X has {len(sets)} data sets of {shape[0]} rows × "
            f"{shape[1]} features, but y has {len(y)} rows. Name the axis that runs over the data "
            "sets. Of the other two, the rows must come first."
        )
    if options.get("missing") != "mean":
        sets.require_finite()
    with held_back() as shared:
        first = prepare(sets[0], options, repeats=len(sets))
        call = plan(first)
    run = _Run(sets, call, first, prepare, options | {"progress": False})
    outcomes = run.all(first.progress)
    _warn(shared, [warnings for _, warnings in outcomes])
    return Batch([result for result, _ in outcomes], sets.axis)


class _Run(NamedTuple):
    sets: DataSets
    call: Call
    first: Problem
    prepare: Callable[..., Problem]
    options: Any

    def all(self, progress: Progress) -> list[Outcome]:
        sets, workspace, found = self.sets, self.first.workspace, dict[int, Outcome]()
        most = stack_size(self.first, self.call.folds) * (self.call.stacks and sets.alike)
        # An α that was estimated is the first data set's own.
        most *= self.options.get("family", "linear") == self.first.setup.family
        with progress.bar(len(sets), "data set"):
            rounds = workspace.rounds(len(sets), most) if min(most, len(sets)) > 1 else []
            for stacks in rounds:
                for settled in workspace.map(partial(self.together, rounds[0][0].stop), stacks):
                    found |= settled
                    progress.advance(len(settled), "data set")
            rest = sorted(set(range(len(sets))) - found.keys())
            count, memory = workspace.calls_at_once(len(rest) * self.call.stacks)
            options = self.options | {"memory": memory} if count > 1 else self.options
            for some in slices(len(rest), count):
                outcomes = workspace.map(partial(self.alone, options), rest[some])
                found.update(zip(rest[some], outcomes, strict=True))
                progress.advance(len(outcomes), "data set")
        return [found[i] for i in range(len(sets))]

    def alone(self, options: Any, i: int) -> Outcome:
        with naming_data_set(i), held_back() as warnings:
            problem = self.prepare(self.sets[i], options, repeats=len(self.sets))
            return self.call.solve(problem)(*data_sets(problem)), warnings

    def together(self, size: int, some: slice) -> dict[int, Outcome]:
        """The outcomes of those among `some` data sets that could be solved together."""
        found: dict[int, Outcome] = {}
        try:
            with held_back():  # Its results warn for themselves.
                X = self.sets.read(some)
                problem, places = stacked(self.first, X, self.call.own_grids, size)
                if problem is None:
                    return found
                results = self.call.solve(problem)
        except ValueError:  # Each is then solved alone, and the error names the one at fault.
            return found
        for place, one in zip(places.tolist(), data_sets(problem), strict=True):
            with held_back() as warnings:
                if not problem.stack.doubtful[one.number] and (result := results(one)) is not None:
                    found[some.start + place] = result, warnings
        return found


def _warn(shared: list[Any], each: list[list[Any]]) -> None:
    """Each message once, with the data sets that it is about."""
    about: dict[Any, dict[int, None]] = {}
    for i, warnings in enumerate(each):
        for warning in warnings:
            about.setdefault(warning, {})[i] = None
    for warning in dict.fromkeys(shared):
        about.pop(warning, None)
        warn(*warning)
    for (message, category), numbers in about.items():
        warn(f"Data set{'s' * (len(numbers) > 1)} {listed(numbers)}: {message}", category)
