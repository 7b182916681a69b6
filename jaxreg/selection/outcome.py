"""A problem is validated once, and then gives each of its data sets a result and its warnings."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.assembly import setup_of
from jaxreg.engine.grid import default_grid
from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import causes, warn_deficient, warn_unconverged
from jaxreg.engine.stacked import DataSet, Stacked, data_sets
from jaxreg.engine.status import Status
from jaxreg.inputs.metrics.scorers import Scorer
from jaxreg.results import plain
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import ConvergenceWarning, warn
from jaxreg.selection import curves as steps
from jaxreg.selection.choice import Choice
from jaxreg.selection.curves import Grid
from jaxreg.selection.nested import OuterScores, Splits, outer_scores
from jaxreg.selection.result import CrossValidation
from jaxreg.selection.search import Reason
from jaxreg.selection.stack_search import at_first_points
from jaxreg.selection.validation import Curves, Validation


class Request(NamedTuple):
    """The arguments of `cross_validate`, once they are read. A batch's data sets share them."""

    grid: Grid
    folds: Any  # or the name of a form of leave-one-out
    splits: Splits | None
    scorer: Scorer | None
    consecutive: bool
    refit: bool
    keep_predictions: bool


class Outcome:
    """`prepare` is for `outer_scores`."""

    def __init__(self, problem: Problem, request: Request, prepare: Any) -> None:
        wanted, folds, splits, scorer, _, refit, keep_predictions = self.request = request
        # To a stack, each data set's one target is one of many.
        wanted = wanted._replace(per_target=wanted.per_target or isinstance(problem, Stacked))
        if isinstance(problem, Stacked) and wanted.lams is None:
            problem = at_first_points(problem, folds.and_all_rows(problem.rows))
        self.sets = data_sets(problem)
        validation = Validation(problem, folds, None, 0, scorer, refit)
        self.problem = problem = validation.problem
        count = len(default_grid(problem) if wanted.lams is None else np.unique(wanted.lams))
        fits = count * (validation.folds.size + refit) * problem.targets
        with problem.tracking(fits * (1 + (splits.outer.size if splits else 0))):
            self.found, self.builder = steps.along(validation, wanted)
            grid, curves = self.found[:2]
            self.choice = steps.chosen(validation, grid, curves, wanted.per_target)
            if self.builder and not wanted.exact:
                steps.refit(validation, self.found, self.choice, self.builder)
            best = grid[self.choice.best]
            self.predictions = validation.predictions(best) if keep_predictions else None
            self.by_fold = not validation.by_rows
            self.counts = np.broadcast_to(validation.weight > 0, curves.loss.shape)
            self.loss = problem.reported(curves.loss)
            self.mean_loss = problem.reported(validation.mean_loss(curves))
            self.std_error = problem.reported(validation.std_error(*curves[:2]))
            self.mean_score = validation.pooled(curves.score, scored=True) if scorer else None
            del validation  # Its solver's matrices make way.
            self.outer = splits and outer_scores(problem, splits, scorer, wanted, prepare)

    def result(self, one: DataSet) -> CrossValidation | None:
        """None for a data set that its stack has not settled."""
        span, reason, choice = slice(None), self.found.reason, self.choice
        if one.number is not None:
            one = self.sets[one.number]
            assert one.number is not None
            if (own := self.found.own[one.number] if self.found.own else (span, reason)) is None:
                return None
            (span, reason), choice = own, Choice(*(x[..., one.targets] for x in choice))
            span = slice(min(span.start or 0, choice.best.min()), span.stop)
        builder = self.builder.of(one) if self.builder else None
        curves = Curves(*(x[:, span, one.targets] for x in self.found.curves))
        status = np.concatenate([curves.status, *([builder.status[None, span]] if builder else [])])
        nested = self.outer and OuterScores(*(x[:, one.targets] for x in self.outer))
        counts, grid = self.counts[:, span, one.targets], one.lams(self.found.grid)
        if one.number is not None:
            failed = status.any() or (nested and (nested.status.any() or nested.inner_status.any()))
            if failed or (~np.isfinite(curves.loss) & counts).any():
                return None
        _warn_unsound(one.problem, grid[span], curves, status, builder, choice)
        if (scorer := self.request.scorer) and (np.isnan(curves.score) & counts).any():
            _warn_undefined(scorer)
        if (given := self.request.grid.lams) is not None:
            _warn_edge(grid, choice)
        elif reason == Reason.LEAST and choice.on_edge()[0].any():
            warn(
                f"The loss was still falling at λ = {grid[0]:.3g}, the least that the search tries."
            )
        lams = grid[span] if given is None else given.copy()
        return CrossValidation(
            **self._fields(one, grid, lams, choice, builder),
            **(_test_fields(one, nested, scorer) if nested else {}),
            reason=reason.value,
        )

    def _fields(
        self, one: DataSet, grid: Host, lams: Host, choice: Choice, builder: Any
    ) -> dict[str, Any]:
        """In the order of `lams`, which are some of the `grid`."""
        problem, scorer, curves = one.problem, self.request.scorer, self.found.curves
        order, many = np.searchsorted(grid, lams), problem.response.many
        each = scorer is None or scorer.labels == 1

        def shaped(values: Host, each: bool = True) -> Host:
            return values[..., order, one.targets if many and each else one.targets.start]

        def chosen(places: Host) -> Any:
            return grid[places if many and self.request.grid.per_target else places[0]]

        sweep = builder.build(lams, order) if builder else None
        if sweep and len(grid) > 1:
            sweep._setup = sweep._setup._replace(searched=0)
        best = (lams == np.asarray(chosen(choice.best))[..., None]).argmax(axis=-1)
        status = shaped(curves.status if self.by_fold else curves.status[0])
        predictions = self.predictions
        if predictions is not None:
            outputs = [-1] * (many or problem.likelihood.joint)
            predictions = predictions[:, one.targets].reshape(len(predictions), *outputs)
        setup = setup_of(self.problem, one)
        return {
            "lams": lams,
            "loss": shaped(self.loss) if self.by_fold else None,
            "mean_loss": shaped(self.mean_loss),
            "std_error": shaped(self.std_error),
            "score": shaped(curves.score, each) if scorer and self.by_fold else None,
            "mean_score": None if self.mean_score is None else shaped(self.mean_score, each),
            "metric": scorer.name if scorer else None,
            "best_lam": plain(chosen(choice.best)),
            "lam_1se": plain(chosen(choice.one_se)),
            "converged": status == Status.CONVERGED,
            "status": status,
            "predictions": predictions,
            "best": None if sweep is None else sweep._select(best),
            "sweep": sweep,
            "_setup": setup._replace(consecutive_folds=self.request.consecutive),
        }


def _test_fields(one: DataSet, found: OuterScores, scorer: Scorer | None) -> dict[str, Any]:
    problem, lam = one.problem, one.lams(found.lam)
    status = np.where(found.status, found.status, found.inner_status)
    if status.any():
        warn(
            f"In {status.any(axis=1).sum()} of {len(status)} folds of outer_cv, some fit did not "
            f"converge to tol={problem.tol:g}. {causes(problem, status)}",
            ConvergenceWarning,
        )
    own = slice(None) if problem.response.many else 0
    score = None if scorer is None else found.score[:, own if scorer.labels == 1 else 0]
    if scorer and (np.isnan(found.score) & ~np.isnan(found.loss)).any():
        warn(
            f"The metric is undefined in some outer folds, whose test_score is NaN.{scorer.failure}"
        )
    return {
        "test_lam": lam[:, own],
        "test_loss": problem.reported(found.loss)[:, own],
        "test_score": score,
    }


def _warn_unsound(
    problem: Problem, grid: Host, curves: Curves, status: Host, builder: Any, choice: Choice
) -> None:
    if curves.deficient.any() or (builder and builder.deficient):
        warn_deficient(only_folds=bool(builder and not builder.deficient))
    if not status.any():
        return
    sound = curves.converged.all(axis=0)
    passed_over = " Such λ were passed over in choosing the best, and one of them may be better."
    more = passed_over * (~sound & sound.any(0)).any().item()
    if builder and builder.status[choice.best, np.arange(problem.targets)].any():
        more += " The fit on all rows at best_lam is among them."
    warn_unconverged(problem, grid[:, None], status, more)


def _warn_undefined(scorer: Scorer) -> None:
    warn(
        "The metric is undefined in some folds, as ROC AUC is where the held-out rows have one "
        "class. A fold with no score at all is left out of mean_score, a λ that lacks any other is "
        f"passed over, and a target with no λ left goes by its loss.{scorer.failure}"
    )


def _warn_edge(grid: Host, choice: Choice) -> None:
    low, high = choice.on_edge()
    # Nothing lies below λ = 0.
    for on_edge, word, lam in (
        (low & (grid[0] > 0), "smallest", grid[0]),
        (high, "largest", grid[-1]),
    ):
        if on_edge.any():
            who = f" for {on_edge.sum()} of {len(on_edge)} targets" if len(on_edge) > 1 else ""
            warn(
                f"The best λ{who} is on the edge of the grid, at its {word} value {lam:.3g}, so a "
                "better one may lie beyond. Widen lams, or leave it out to search for the best."
            )
