"""`tune_penalties`: one λ per group of features, by the held-out loss or by REML."""

from typing import Any, Unpack

import numpy as np

from jaxreg.engine.batch import FAR
from jaxreg.engine.problem import Problem
from jaxreg.engine.status import Status
from jaxreg.inputs.kernels import refuse_kernel
from jaxreg.inputs.options import Options, fitting_function, flag
from jaxreg.inputs.preparation import prepared, remembered
from jaxreg.inputs.setup import Setup
from jaxreg.results import Fit, holds, plain
from jaxreg.runtime.arrays import Host
from jaxreg.selection.splits import count_of
from jaxreg.selection.validation import Validation
from jaxreg.tuning.by_folds import by_folds, restricted
from jaxreg.tuning.cautions import warn_restless, warn_unseen_levels
from jaxreg.tuning.groups import read_groups
from jaxreg.tuning.outcome import Outcome
from jaxreg.tuning.reml import by_reml, refuse_for_reml
from jaxreg.tuning.result import GroupFactors, Refit, Tuning

# Tuning takes about as long as so many searches for one λ.
SEARCHES = 4


@fitting_function
def tune_penalties(
    X: Any,
    y: Any,
    feature_groups: Any = None,
    *,
    cv: Any = 5,
    groups: Any = None,
    seed: int = 0,
    keep_predictions: bool = False,
    **options: Unpack[Options],
) -> Tuning:
    """Choose one λ per group of features, and per target, by the held-out loss or by REML.

    With folds, the search goes from `cross_validate`'s best single λ along the gradient in log λ
    to a local minimum, so it never ends worse. A group's λ multiplies its `penalty_factor`. Many
    groups' λ are drawn towards each other, and many targets of wide data share some λ.

    Args:
        feature_groups: One label per feature, or a dict from each group's label to its columns.
            By default each term and each column of levels has a λ, and the other columns share one.
        cv, groups, seed: The folds, as in `cross_validate`. `groups` labels rows, not features.
            `cv="reml"` needs none: it maximises the restricted marginal likelihood, in which a
            row's variance is φ over its weight.
        keep_predictions: Whether to keep the out-of-fold predictions at the tuned λ. Under REML
            they are leave-one-out.

    <options>

    >>> import jaxreg, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((200, 30))
    >>> y = X[:, :10].sum(axis=1) + 2 * rng.standard_normal(200)
    >>> tuned = jaxreg.tune_penalties(X, y, {"signal": range(10), "noise": range(10, 30)})
    >>> tuned.feature_groups.tolist(), bool(tuned.lams[0] > 100 * tuned.lams[1])
    (['noise', 'signal'], True)
    """
    refuse_kernel("tune_penalties", options.get("kernel"))
    if isinstance(X, list | tuple) and X and all(len(getattr(x, "shape", ())) == 2 for x in X):
        raise TypeError(
            "X is a list of matrices. Join them with np.hstack, and give each one's columns in "
            "feature_groups, as in {'motion': slice(0, 100), 'meaning': slice(100, 400)}."
        )
    reml, keep = isinstance(cv, str) and cv == "reml", flag("keep_predictions", keep_predictions)
    problem = prepared(X, y, options, folds=1 + count_of(cv), searches=SEARCHES)
    if reml:
        refuse_for_reml(problem, groups)
    labels, membership = read_groups(feature_groups, remembered(problem))
    if validation := None if reml else Validation(problem, cv, groups, seed):
        problem = validation.problem
        warn_unseen_levels(validation)

    def tuned(own: Problem) -> Outcome:
        if validation is None:
            return by_reml(own, membership, keep)
        folds = validation if own is problem else restricted(validation, own, cv)
        return by_folds(folds, cv, membership, keep)

    with problem.tracking(problem.targets, "target"):
        if problem.is_mixed:
            outcome = Outcome.blank(problem, len(labels), keep)
            for some, own in problem.alike():
                outcome.store(some, tuned(own.only(some)))
        else:
            outcome = tuned(problem)
    setup = validation.remembered if validation else remembered(problem)
    return _result(problem, outcome, labels, membership, setup, reml)


def _result(
    problem: Problem, outcome: Outcome, labels: Host, membership: Host, setup: Setup, reml: bool
) -> Tuning:
    restless = (outcome.status == Status.CONVERGED) & ~outcome.rested
    status, many = np.where(restless, Status.MAX_ITER, outcome.status), problem.response.many
    warn_restless(problem, status, restless, reml)

    def shaped(values: Host) -> Any:
        return values.T if many else plain(values[0])

    def if_known(values: Host) -> Any:
        return None if np.isnan(values).all() else shaped(values)

    if (predictions := outcome.predictions) is not None:
        outputs = (-1,) if many or problem.likelihood.joint else ()
        predictions = predictions.swapaxes(0, 1).reshape(problem.hosts.rows, *outputs)
    return Tuning(
        feature_groups=labels,
        membership=membership,
        lams=shaped(outcome.lams),
        mean_loss=shaped(problem.reported(outcome.final.loss)),
        single_lam=shaped(outcome.single_lam),
        single_loss=shaped(problem.reported(outcome.single_loss)),
        converged=shaped(status == Status.CONVERGED),
        n_iter=shaped(outcome.n_iter),
        best=_best(problem, outcome.final, shaped(outcome.lams), membership),
        _setup=setup,
        status=shaped(status),
        criterion="reml" if reml else "folds",
        dispersion=if_known(outcome.dispersion),
        degrees_of_freedom=if_known(outcome.freedom),
        spreads=if_known(outcome.spread),
        predictions=predictions,
    )


def _best(problem: Problem, final: Refit, lams: Host, membership: Host) -> Fit:
    """`lams` is (groups[, targets])."""
    many, n = problem.response.many, len(membership)
    outputs = (-1,) if many or problem.likelihood.joint else ()
    factor: Any = GroupFactors(remembered(problem).penalty_factor, membership, lams.copy())
    factor = factor if many else np.asarray(factor)
    setup = remembered(problem)._replace(penalty_factor=factor, searched=membership.copy())
    found = final.status == Status.CONVERGED, final.n_iter, final.status
    converged, n_iter, status = (x if many else plain(x[0]) for x in found)
    coef = problem.for_all_classes(final.coef, 0, axis=1).reshape(-1, n).T.reshape(n, *outputs)
    intercept = problem.for_all_classes(final.intercept, -FAR)
    coef = coef.astype(problem.dtype) if holds(problem.dtype, coef, axis=0) else coef
    return Fit(coef, intercept.reshape(outputs)[()], 1.0, converged, n_iter, setup, status)
