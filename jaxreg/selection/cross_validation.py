"""`cross_validate`."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import numpy as np

from jaxreg.api import preparing
from jaxreg.assembly import setup_of
from jaxreg.batching import Call, results_for
from jaxreg.engine.grid import default_grid
from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import causes, warn_deficient, warn_unconverged
from jaxreg.engine.stacked import DataSet
from jaxreg.inputs.checks import as_lams
from jaxreg.inputs.metrics.scorers import Scorer
from jaxreg.inputs.options import Options, fitting_function, flag
from jaxreg.results import plain
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import ConvergenceWarning, warn
from jaxreg.selection import curves as steps
from jaxreg.selection.choice import Choice
from jaxreg.selection.curves import Grid
from jaxreg.selection.metric import read_metric
from jaxreg.selection.nested import Splits, Tested, nested_splits, tested
from jaxreg.selection.result import CrossValidation
from jaxreg.selection.search import Reason
from jaxreg.selection.splits import count_of, cuts_rows, is_consecutive, make_folds
from jaxreg.selection.validation import Curves, Validation, is_by_rows


@fitting_function
def cross_validate(
    X: Any,
    y: Any,
    lams: Any = None,
    *,
    cv: Any = 5,
    groups: Any = None,
    seed: int = 0,
    metric: Any = None,
    per_target: bool = True,
    refit: bool = True,
    keep_predictions: bool = False,
    outer_cv: Any = None,
    batch_axis: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Choose λ by its held-out loss, training every λ, fold and target at once.

    Args:
        lams: By default five a decade, from a nearly constant model down to where going lower is
            of no use. Without `lams` or `tol`, folds are solved only as far as their loss needs.
        cv: A number of folds (shuffled by `seed`, stratified for classes, with whole `groups`, or
            consecutive where the index holds times), one fold label per row (−1 only trains), a
            mask of the rows to hold out, a scikit-learn splitter, a list of (train, test) index
            pairs, "loo" (exact leave-one-out) or "alo" (its approximation).
        metric: Picks λ in place of the loss, where higher is better: "pearson", any name of a
            scikit-learn scorer such as "roc_auc", a scorer, or a function of (y_true, y_pred).
        per_target: Whether each of several targets gets its own λ. An average over labels, such as
            "f1_micro", chooses one for all.
        refit: Whether to fit on all rows too.
        keep_predictions: Whether to keep the out-of-fold predictions at the best λ.
        outer_cv: Folds, in any form of `cv` but "loo" and "alo", for a score that the choice of λ
            has not flattered. In each, `cv` chooses λ on the training rows alone.
        batch_axis: The axis of a three-axis X that runs over data sets. The result is a `Batch`.

    <options>

    >>> import jaxreg
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> result = jaxreg.cross_validate(X, y, family="logistic", standardize=True)
    >>> bool(result.best.score(X, y) > 0.98)
    True
    """
    prepare = preparing(y, lams=lams, folds=1 + count_of(cv))
    own = None if lams is None else np.atleast_1d(as_lams("lams", lams))
    wanted = Grid(
        own, own is not None or options.get("tol") is not None, flag("per_target", per_target)
    )
    flags = flag("refit", refit), flag("keep_predictions", keep_predictions)
    if isinstance(lams, numbers.Integral):
        warn(f"lams={lams} is the single λ to try, not a count. Leave it out for a whole grid.")

    def plan(problem: Problem) -> Call:
        """All the data sets of a batch share it, and so have the same folds."""
        scorer, _ = read_metric(metric, problem, options)
        only_outer = outer_cv is not None and cuts_rows(outer_cv) and not cuts_rows(cv)
        inner_groups = None if only_outer and not isinstance(cv, str) else groups
        folds = cv if is_by_rows(cv, groups) else make_folds(problem, cv, inner_groups, seed)
        splits = (
            None if outer_cv is None else nested_splits(problem, outer_cv, cv, folds, groups, seed)
        )
        each = wanted.per_target and (scorer is None or scorer.labels == 1)
        consecutive = is_consecutive(problem.in_time, cv, groups)
        request = _Request(
            wanted._replace(per_target=each), folds, splits, scorer, consecutive, *flags
        )
        stacks = not isinstance(folds, str) and (own is None or bool(own.all()))
        stacks &= (each or problem.targets == 1) and (scorer is None or scorer.is_ours)
        size = getattr(folds, "size", 0) * (splits.outer.size if splits else 1) + 1

        def solve(problem: Problem) -> Callable[[DataSet], Any]:
            grid = request.grid._replace(per_target=each or stacks)
            return _Validated(problem, request._replace(grid=grid), each, anew(problem)).result

        return Call(solve, own is None, size, stacks)

    def anew(problem: Problem) -> Callable[[Host], Problem] | None:
        """A kernel or penalty matrix learns its scales once, so each outer split needs its own."""
        if not (problem.setup.standardize and (problem.is_kernel or problem.rotation)):
            return None

        def for_rows(train: Host) -> Problem:
            weight = problem.sample_weight * train * problem.shares(slice(None))
            changed: Any = {"sample_weight": weight.T, "family": problem.setup.family}
            return prepare(problem.given.X, options | changed).weighted_as(problem)

        return for_rows

    return results_for(X, batch_axis, options, prepare, plan)


class _Request(NamedTuple):
    grid: Grid
    folds: Any  # or the name of a form of leave-one-out
    splits: Splits | None
    scorer: Scorer | None
    consecutive: bool
    refit: bool
    keep_predictions: bool


class _Validated:
    """All that is found for a problem. With `per_target`, results have a λ for each."""

    def __init__(self, problem: Problem, request: _Request, per_target: bool, anew: Any) -> None:
        wanted, folds, splits, scorer, _, refit, keep_predictions = self.request = request
        validation = Validation(problem, folds, None, 0, scorer, refit)
        self.problem, self.per_target = (problem := validation.problem), per_target
        count = len(default_grid(problem) if wanted.lams is None else np.unique(wanted.lams))
        fits = count * (validation.folds.size + refit) * problem.targets
        with problem.tracking(fits * (1 + (splits.outer.size if splits else 0))):
            self.found, self.builder = steps.along(validation, wanted)
            grid, curves = self.found[:2]
            self.choice = steps.chosen(validation, grid, curves, wanted.per_target)
            if self.builder and not wanted.exact:
                steps.refit(validation, self.found, self.choice, self.builder)
            self.predictions = (
                validation.predictions(grid[self.choice.best]) if keep_predictions else None
            )
            self.by_fold, self.counts = not validation.by_rows, validation.weight > 0
            self.loss = problem.reported(curves.loss)
            self.mean_loss = problem.reported(validation.mean_loss(curves))
            self.std_error = problem.reported(validation.std_error(*curves[:2]))
            self.mean_score = validation.pooled(curves.score, scored=True) if scorer else None
            del validation  # Its solver's matrices make way.
            self.tested = splits and tested(problem, splits, scorer, wanted, anew)

    def result(self, one: DataSet) -> CrossValidation | None:
        """None for a data set that its stack has not settled."""
        problem, request, (grid, curves, reason, _, own) = one.problem, self.request, self.found
        choice, targets, span = self.choice, one.targets, slice(None)
        if one.number is not None:
            if (end := own[one.number] if own else (span, reason)) is None:
                return None
            (span, reason), choice = end, Choice(*(x[..., targets] for x in choice))
            span = slice(min(span.start or 0, choice.best.min()), span.stop)
        curves = Curves(*(x[:, span, targets] for x in curves))
        builder = self.builder.of(one) if self.builder else None
        status = curves.status
        status = np.concatenate([status, builder.status[None, span]]) if builder else status
        nested = self.tested and Tested(*(x[:, targets] for x in self.tested))
        counts = self.counts[..., targets if self.counts.shape[-1] > 1 else slice(None)]
        if one.number is not None:
            failed = status.any() or (nested and (nested.status.any() or nested.searched.any()))
            if failed or (~np.isfinite(curves.loss) & counts).any():
                return None
        grid, given = one.lams(grid), request.grid.lams
        _warn_unsound(problem, grid[span], curves, status, builder, choice)
        if request.scorer and (np.isnan(curves.score) & counts).any():
            _warn_undefined(request.scorer)
        if given is not None:
            _warn_edge(grid, choice)
        elif reason == Reason.LEAST and choice.on_edge()[0].any():
            warn(
                f"The loss was still falling at λ = {grid[0]:.3g}, the least that the search tries."
            )

        lams = grid[span] if given is None else given.copy()
        order, many, scorer = np.searchsorted(grid, lams), problem.response.many, request.scorer
        each = scorer is None or scorer.labels == 1

        def shaped(values: Host, each: bool = True) -> Host:
            return values[..., order, targets if many and each else targets.start]

        def chosen(places: Host) -> Any:
            return places if many and self.per_target else places[0]

        sweep = builder.build(lams, order) if builder else None
        first = np.zeros(len(grid), int)
        first[order[::-1]] = np.arange(len(order))[::-1]
        predictions = None if self.predictions is None else self.predictions[:, targets]
        if predictions is not None:
            predictions = predictions.reshape(
                len(predictions), *[-1] * (many or problem.likelihood.joint)
            )
        whole = self.found.curves
        status = shaped(whole.status if self.by_fold else whole.status[0])
        return CrossValidation(
            lams=lams,
            loss=shaped(self.loss) if self.by_fold else None,
            mean_loss=shaped(self.mean_loss),
            std_error=shaped(self.std_error),
            score=shaped(whole.score, each) if scorer and self.by_fold else None,
            mean_score=None if self.mean_score is None else shaped(self.mean_score, each),
            metric=scorer.name if scorer else None,
            best_lam=plain(grid[chosen(choice.best)]),
            lam_1se=plain(grid[chosen(choice.one_se)]),
            converged=status == 0,
            predictions=predictions,
            best=None if sweep is None else sweep._select(first[chosen(choice.best)]),
            sweep=sweep,
            _setup=setup_of(self.problem, one)._replace(consecutive_folds=request.consecutive),
            status=status,
            reason=reason.value,
            **(_test_fields(one, nested, scorer) if nested else {}),
        )


def _test_fields(one: DataSet, found: Tested, scorer: Scorer | None) -> dict[str, Any]:
    problem, lam = one.problem, one.lams(found.lam)
    status = np.where(found.status, found.status, found.searched)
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
