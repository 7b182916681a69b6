"""`cross_validate`."""

import numbers
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from jaxreg.api import preparing
from jaxreg.batching import Call, results_for
from jaxreg.engine.problem import Problem
from jaxreg.inputs.checks import as_lams
from jaxreg.inputs.options import Options, fitting_function, flag
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import warn
from jaxreg.selection.curves import Grid
from jaxreg.selection.metric import read_metric
from jaxreg.selection.nested import Splits, nested_splits
from jaxreg.selection.outcome import Outcome, Request
from jaxreg.selection.splits import count_of, cuts_rows, is_consecutive, make_folds
from jaxreg.selection.validation import is_by_rows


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
    exact = own is not None or options.get("tol") is not None  # The caller wants those numbers.
    per_target, refit = flag("per_target", per_target), flag("refit", refit)
    keep_predictions = flag("keep_predictions", keep_predictions)
    if isinstance(lams, numbers.Integral):
        warn(f"lams={lams} is the single λ to try, not a count. Leave it out for a whole grid.")

    def plan(problem: Problem) -> Call:
        scorer, _ = read_metric(metric, problem, options)
        folds, splits = _folds(problem, cv, outer_cv, groups, seed)
        grid = Grid(own, exact, per_target and (scorer is None or scorer.labels == 1))
        consecutive = is_consecutive(problem.in_time, cv, groups)
        request = Request(grid, folds, splits, scorer, consecutive, refit, keep_predictions)
        stacks = not isinstance(folds, str) and (own is None or bool(own.all()))
        stacks &= (grid.per_target or problem.targets == 1) and (scorer is None or scorer.is_ours)
        count = getattr(folds, "size", 0) * (splits.outer.size if splits else 1) + 1
        return Call(lambda x: Outcome(x, request, anew(x)).result, own is None, count, stacks)

    def anew(problem: Problem) -> Callable[[Host], Problem] | None:
        """A kernel or penalty matrix learns its scales once, so each outer split needs its own."""

        def for_rows(train: Host) -> Problem:
            weight = problem.sample_weight * train * problem.shares(slice(None))
            changed: Any = {"sample_weight": weight.T, "family": problem.setup.family}
            rows = X if batch_axis is None else problem.given.X
            return prepare(rows, options | changed).weighted_as(problem)

        once = problem.setup.standardize and (problem.is_kernel or problem.rotation)
        return for_rows if once else None

    return results_for(X, y, batch_axis, options, prepare, plan)


def _folds(
    problem: Problem, cv: Any, outer_cv: Any, groups: Any, seed: int
) -> tuple[Any, Splits | None]:
    """Those of all the rows, or the name of a form of leave-one-out, and then any nested ones."""
    only_outer = outer_cv is not None and cuts_rows(outer_cv) and not cuts_rows(cv)
    folds = cv
    if not is_by_rows(cv, groups):
        folds = make_folds(problem, cv, None if only_outer else groups, seed)
    if outer_cv is None:
        return folds, None
    return folds, nested_splits(problem, outer_cv, cv, folds, groups, seed)
