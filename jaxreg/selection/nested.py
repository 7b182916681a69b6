"""Nested validation: λ is chosen anew in each outer split, and then scored on rows it never saw.

The inner folds of all the outer splits are fitted together, along one descending path of λ. A
closed form has no such path to share, so there the splits go in turn.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Accuracy
from jaxreg.engine.stacked import data_sets
from jaxreg.inputs.metrics.scorers import Scorer
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import held_back
from jaxreg.selection.curves import Grid, along, chosen
from jaxreg.selection.splits import cuts_rows, folds_within, make_folds
from jaxreg.selection.validation import BLANK, Curves, Validation


class Splits(NamedTuple):
    outer: Folds
    inner: list[Any]  # for each, its `Folds`, or the name of a form of leave-one-out


class OuterScores(NamedTuple):
    """Each is (outer folds, targets)."""

    lam: Host
    loss: Host
    score: Host
    status: Host  # of the fit that is scored
    inner_status: Host  # the worst of the inner fits'


def nested_splits(
    problem: Problem, outer_cv: Any, cv: Any, folds: Any, groups: Any, seed: int
) -> Splits:
    """`folds` is what `cv` has made of all the rows."""
    if isinstance(outer_cv, str):
        raise ValueError(f"outer_cv must be folds, such as outer_cv=5, and cannot be {outer_cv!r}.")
    try:
        outer = make_folds(problem, outer_cv, groups if cuts_rows(outer_cv) else None, seed)
    except (TypeError, ValueError) as error:
        message = str(error)
        raise type(error)(f"outer_{message}" if message.startswith("cv") else message) from None
    inner = []
    for k in range(outer.size):
        train = outer.pair(k)[0]
        try:
            with held_back():  # of the listed folds that the outer split has emptied
                own = folds_within(problem, cv, groups, seed, train > 0) if cuts_rows(cv) else folds
                left = problem.reweighted(train)
                inner.append(own if isinstance(own, str) else make_folds(left, own, None, seed))
        except ValueError as error:
            raise ValueError(
                f"In the training rows of outer fold {k}: {error} cv cuts those rows again, so "
                "they must have at least two of its labels, or as many groups as it has folds."
            ) from None
    return Splits(outer, inner)


class _AllInnerFolds(Validation):
    """All the inner folds, whose curves have the outer splits side by side, as further targets."""

    def __init__(self, problem: Problem, splits: Splits, scorer: Scorer | None) -> None:
        sizes = np.array([folds.size for folds in splits.inner])
        starts, numbers = np.cumsum(sizes) - sizes, np.arange(sizes.max())[:, None]

        def pair(lane: int) -> tuple[Host, Host]:
            k = int(starts.searchsorted(lane, "right")) - 1
            rows, (train, test) = splits.outer.pair(k)[0], splits.inner[k].pair(lane - starts[k])
            return rows * train, rows * test

        self.flat = Validation(problem, Folds(int(sizes.sum()), pair), None, 0, scorer)
        vars(self).update(vars(self.flat), held_out_rows=self.flat.held_out_rows // len(sizes))
        # A split with fewer folds than another is padded with folds of weight 0.
        self.places = np.where(numbers < sizes, starts + numbers, sizes.sum())
        shape = self.folds.size, 1, problem.targets
        self.weight, self.score_weight = (
            self._arranged(np.broadcast_to(x, shape), 0) for x in (self.weight, self.score_weight)
        )

    def _arranged(self, values: Host, blank: Any) -> Host:
        padded = np.concatenate([values, np.full_like(values[:1], blank)])[self.places]
        folds, splits, count, targets = padded.shape
        return padded.swapaxes(1, 2).reshape(folds, count, splits * targets)

    def solver(self, lams: Host | None = None) -> Any:
        return self.flat.solver(lams)

    def blank(self, count: int) -> Curves:
        return Curves(*map(self._arranged, self.flat.blank(count), BLANK))

    def curves(
        self, lams: Host, refit: Any = None, accuracy: Accuracy = Accuracy.TOL, folds: Any = None
    ) -> Curves:
        return Curves(*map(self._arranged, self.flat.curves(lams, None, accuracy), BLANK))


def _inner_curves(
    problem: Problem, splits: Splits, scorer: Scorer | None, wanted: Grid
) -> Iterator[tuple[Validation, Host, Curves, Host]]:
    """Each outer split's validation, grid and curves, and each target's worst status in them."""

    def validation(k: int) -> Validation:
        own = problem.reweighted(splits.outer.pair(k)[0])
        return Validation(own, splits.inner[k], None, 0, scorer)

    if problem.closed_form or not all(getattr(x, "size", 0) > 1 for x in splits.inner):
        for own in map(validation, range(splits.outer.size)):
            grid, curves, *_ = along(own, wanted)[0]
            yield own, grid, curves, curves.status.max(axis=(0, 1))
        return
    inner = _AllInnerFolds(problem, splits, scorer)
    grid, curves, _, _, spans = along(inner, wanted._replace(per_target=True))[0]
    # A stack's data set has no fits beyond its own grid, which is no failure.
    outside = np.zeros((len(grid), problem.targets), bool)
    for one, span in zip(data_sets(problem), spans or (), strict=False):
        if span is not None:
            outside[:, one.targets], outside[span[0], one.targets] = True, False
        else:
            problem.stack.doubtful[one.number] = True  # type: ignore[attr-defined]
    for k, own in enumerate(map(validation, range(splits.outer.size))):
        own.score_accuracy, targets = inner.score_accuracy, problem.targets
        index = slice(own.folds.size), slice(None), slice(k * targets, (k + 1) * targets)
        mine = Curves(*(x[index] for x in curves))
        yield own, grid, mine, np.where(outside, 0, mine.status).max(axis=(0, 1))


def outer_scores(
    problem: Problem,
    splits: Splits,
    scorer: Scorer | None,
    wanted: Grid,
    prepare: Callable[[Host], Problem] | None = None,
) -> OuterScores:
    """`prepare` makes the problem anew for some training rows, if its features depend on them."""
    if prepare is not None:
        each = (
            outer_scores(
                prepare(splits.outer.pair(k)[0]),
                Splits(splits.outer.only([k]), [own]),
                scorer,
                wanted,
            )
            for k, own in enumerate(splits.inner)
        )
        return OuterScores(*map(np.concatenate, zip(*each, strict=True)))
    problem, found = problem.sharing_kernel(), []
    outer = Validation(problem, splits.outer, None, 0, scorer)
    with held_back():  # The choice on all rows has warned of the same.
        choices = [
            (grid[chosen(inner, grid, curves, wanted.per_target).best], status)
            for inner, grid, curves, status in _inner_curves(problem, splits, scorer, wanted)
        ]
    for k, (lam, searched) in enumerate(choices):
        loss, _, score, status, _ = (
            x[k, 0] for x in outer.curves(lam[None], folds=range(k, k + 1))
        )
        found.append((np.broadcast_to(lam, loss.shape), loss, score, status, searched))
    return OuterScores(*map(np.array, zip(*found, strict=True)))
