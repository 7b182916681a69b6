"""The validation curves on a grid or along a search, the λ that they pick, and its refit."""

from typing import NamedTuple

import numpy as np

from jaxreg.assembly import SweepBuilder
from jaxreg.engine.solutions import for_targets
from jaxreg.engine.stacked import Stacked
from jaxreg.engine.status import Status
from jaxreg.runtime.arrays import Host
from jaxreg.selection.choice import Choice, check_losses, check_scores, choose
from jaxreg.selection.search import Reason, Searched, search
from jaxreg.selection.stack_search import StackSearch
from jaxreg.selection.validation import Curves, Validation


class Grid(NamedTuple):
    """What the caller has said of the λ."""

    lams: Host | None
    exact: bool  # whether every fit must meet `tol`
    per_target: bool


def along(validation: Validation, wanted: Grid) -> tuple[Searched, SweepBuilder | None]:
    """With `with_refit`, also the fits on all rows that come with the folds'."""
    problem, refit = validation.problem, validation.with_refit
    if wanted.lams is None:
        # The closed form gives every fit to `tol` at once, in a form that is kept factored.
        partly = refit and not (wanted.exact or problem.closed_form)
        if isinstance(problem, Stacked):
            found = StackSearch(validation, partly).searched()
        else:
            found = search(validation, wanted.per_target, partly)
    else:
        found = Searched(np.unique(wanted.lams), validation.blank(0), Reason.GIVEN, [])
    grid, curves = found[:2]
    builder = SweepBuilder(problem, len(grid)) if refit else None
    if wanted.exact:
        curves = validation.curves(grid, builder.add if builder else None)
    elif not (problem.penalty_factor.all() or problem.closed_form):
        # Only a proof shows that the free columns leave a minimum, but one serves every λ.
        *_, proved, deficient = validation.curves(grid[-1:])
        curves = curves._replace(status=np.where(proved, proved, curves.status))
        if deficient.any() and problem.matrix_free:
            # A rough fit may drift where a fold's free columns leave it open.
            curves = validation.curves(grid)
    return found._replace(curves=curves), builder


def chosen(validation: Validation, grid: Host, curves: Curves, per_target: bool) -> Choice:
    """By the metric, for each target that has a score, and otherwise by the loss."""
    check_scores(validation.scorer, curves)
    check_losses(validation, grid, curves)
    choice = choose(validation, curves, per_target)
    if validation.scorer and not (scored := np.isfinite(choice.cost).any(axis=0)).all():
        by_loss = choose(validation, curves, per_target, by_score=False)
        return Choice(*(np.where(scored, *pair) for pair in zip(choice, by_loss, strict=True)))
    return choice


def refit(validation: Validation, found: Searched, choice: Choice, builder: SweepBuilder) -> None:
    """After a search: its own fits on all rows, with proved ones at `best_lam` and `lam_1se`."""
    if validation.problem.closed_form:
        for piece in validation.refit(found.grid[:, None]):
            builder.add(piece)
        return
    for piece in found.pieces:
        builder.add(piece)
    places = np.stack([choice.best, choice.one_se][: 1 + (choice.best != choice.one_se).any()])
    for piece in validation.refit(found.grid[places]):
        builder.add(piece._replace(lams=for_targets(places, piece.targets)[piece.lams]))
        # What the proof finds of the free columns holds at every λ.
        lacking = np.r_[piece.targets][(piece.status == Status.NO_MINIMUM).any(axis=0)]
        builder.status[:, lacking] = Status.NO_MINIMUM
