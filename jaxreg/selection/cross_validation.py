"""`cross_validate` and its result."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxreg.assembly import SweepBuilder
from jaxreg.engine.grid import default_grid
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Piece, for_targets
from jaxreg.engine.solvers import warn_deficient, warn_unconverged
from jaxreg.engine.status import Status
from jaxreg.inputs.checks import as_lams
from jaxreg.inputs.options import Options, fitting_function, flag
from jaxreg.inputs.preparation import prepared
from jaxreg.inputs.setup import Setup
from jaxreg.results import Fit, HasBest, Sweep, plain
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import warn
from jaxreg.runtime.shown import VIEWS
from jaxreg.selection.choice import Choice, check_losses, check_scores, choose
from jaxreg.selection.metric import read_metric
from jaxreg.selection.search import Reason, search
from jaxreg.selection.splits import count_of
from jaxreg.selection.validation import Curves, Validation

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(eq=False, repr=False)
class CrossValidation(HasBest):
    """The held-out loss along λ, and the model that it picks.

    Attributes:
        lams: In the order given, or rising if the grid came from the data.
        loss: (folds, lams[, targets]): each fold's mean held-out loss. None for "loo" and "alo".
        mean_loss: (lams[, targets]): the folds pooled by their held-out weight.
        std_error: Of `mean_loss`: over the folds or, with only one, over the held-out rows.
        score, mean_score: The same for `metric`, where higher is better. None without one.
        metric: The metric's name.
        best_lam: The λ of least loss or highest score. Ties go to the larger λ.
        lam_1se: The largest λ within one standard error of that.
        converged: Like `loss`; for "loo" and "alo", like `mean_loss`.
        status: Like `converged`: the codes of `Status`, which say why not.
        reason: Why the search along λ ended, in words.
        predictions: With `keep_predictions`, each row's out-of-fold mean at `best_lam`. That is
            the probability of `classes[1]` for logistic, and of each class for softmax.
        best, sweep: The `Fit` at `best_lam` and the `Sweep`, on all rows. None without `refit`.
    """

    lams: Host
    loss: Any
    mean_loss: Host
    std_error: Host
    score: Any
    mean_score: Any
    metric: str | None
    best_lam: Any
    lam_1se: Any
    converged: Host
    predictions: Any
    best: Fit | None
    sweep: Sweep | None
    _setup: Setup
    status: Any = None
    reason: str | None = None

    def plot(self, ax: Axes | None = None, **options: Any) -> Axes:
        """The validation curve. The options are those of `plots.validation_curve`."""
        return VIEWS["plot"]("validation_curve", self, ax, **options)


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
    **options: Unpack[Options],
) -> CrossValidation:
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

    <options>

    >>> import jaxreg
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> result = jaxreg.cross_validate(X, y, family="logistic", standardize=True)
    >>> bool(result.best.score(X, y) > 0.98)
    True
    """
    problem = prepared(X, y, options, lams=lams, folds=1 + count_of(cv))
    per_target, refit = flag("per_target", per_target), flag("refit", refit)
    keep_predictions = flag("keep_predictions", keep_predictions)
    own = None if lams is None else np.atleast_1d(as_lams("lams", lams))
    score, metric_name = read_metric(metric, problem, options)
    per_target &= (each := score is None or score.labels == 1)
    validation = Validation(problem, cv, groups, seed, score, refit)
    problem = validation.problem

    exact = own is not None or options.get("tol") is not None  # The caller wants those numbers.
    grid, reason = default_grid(problem) if own is None else np.unique(own), Reason.GIVEN
    with problem.tracking(len(grid) * (validation.folds.size + refit) * problem.targets):
        # The closed form gives every fit to `tol` at once, in a form that is kept factored.
        partly = refit and not (exact or problem.closed_form)
        if own is None:
            grid, curves, reason, pieces = search(validation, per_target, partly)
        builder = SweepBuilder(problem, len(grid)) if refit else None
        if exact:
            curves = validation.curves(grid, builder.add if builder else None)
        elif not (problem.penalty_factor.all() or problem.closed_form):
            # Only a proof shows that the free columns leave a minimum, but one serves every λ.
            *_, proved, deficient = validation.curves(grid[-1:])
            curves = curves._replace(status=np.where(proved, proved, curves.status))
            if deficient.any() and problem.matrix_free:
                # A rough fit may drift where a fold's free columns leave it open.
                curves = validation.curves(grid)
        choice = _chosen(validation, grid, curves, per_target)
        if builder and partly:
            _refit(validation, grid, pieces, choice, builder)
        elif builder and not exact:
            for piece in validation.refit(grid[:, None]):
                builder.add(piece)

    if curves.deficient.any() or (builder and builder.deficient):
        warn_deficient(only_folds=bool(builder and not builder.deficient))
    status = np.concatenate([curves.status, builder.status[None]]) if builder else curves.status
    sound = curves.converged.all(axis=0)
    passed_over = " Such λ were passed over in choosing the best, and one of them may be better."
    more = passed_over * (~sound & sound.any(0)).any().item()
    if builder and builder.status[choice.best, np.arange(problem.targets)].any():
        more += " The fit on all rows at best_lam is among them."
    warn_unconverged(problem, grid[:, None], status, more)
    if score and np.any(np.isnan(curves.score) & (validation.weight > 0)):
        warn(
            "The metric is undefined in some folds, as ROC AUC is where the held-out rows have "
            "one class. A fold with no score at all is left out of mean_score, a λ that lacks any "
            f"other is passed over, and a target with no λ left goes by its loss.{score.failure}"
        )
    if isinstance(lams, numbers.Integral):
        warn(f"lams={lams} is the single λ to try, not a count. Leave it out for a whole grid.")
    if own is not None:
        _warn_edge(problem, grid, choice)
    elif reason == Reason.LEAST and choice.on_edge()[0].any():
        warn(f"The loss was still falling at λ = {grid[0]:.3g}, the least that the search tries.")

    lams = grid if own is None else own
    order, many = np.searchsorted(grid, lams), problem.response.many

    def shaped(values: Host, each: bool = True) -> Host:
        return values[..., order, :] if many and each else values[..., order, 0]

    def chosen(places: Host) -> Any:
        return places if many and per_target else places[0]

    sweep = builder.build(lams, order) if builder else None
    first = np.unique(order, return_index=True)[1]
    predictions = None
    if keep_predictions:
        predictions = validation.predictions(grid[choice.best])
        predictions = predictions.reshape(
            len(predictions), *[-1] * (many or problem.likelihood.joint)
        )
    by_fold = not validation.by_rows
    return CrossValidation(
        lams=lams,
        loss=shaped(problem.reported(curves.loss)) if by_fold else None,
        mean_loss=shaped(problem.reported(validation.mean_loss(curves))),
        std_error=shaped(problem.reported(validation.std_error(curves.loss, curves.squared_loss))),
        score=shaped(curves.score, each) if score and by_fold else None,
        mean_score=shaped(validation.pooled(curves.score, scored=True), each) if score else None,
        metric=metric_name,
        best_lam=plain(grid[chosen(choice.best)]),
        lam_1se=plain(grid[chosen(choice.one_se)]),
        converged=shaped(curves.converged if by_fold else curves.converged[0]),
        predictions=predictions,
        best=None if sweep is None else sweep._select(first[chosen(choice.best)]),
        sweep=sweep,
        _setup=validation.remembered,
        status=shaped(curves.status if by_fold else curves.status[0]),
        reason=reason.value,
    )


def _chosen(validation: Validation, grid: Host, curves: Curves, per_target: bool) -> Choice:
    """By the metric, for each target that has a score, and otherwise by the loss."""
    check_scores(validation.scorer, curves)
    check_losses(validation, grid, curves)
    choice = choose(validation, curves, per_target)
    if validation.scorer and not (scored := np.isfinite(choice.cost).any(axis=0)).all():
        by_loss = choose(validation, curves, per_target, by_score=False)
        return Choice(*(np.where(scored, *pair) for pair in zip(choice, by_loss, strict=True)))
    return choice


def _refit(
    validation: Validation, grid: Host, pieces: list[Piece], choice: Choice, builder: SweepBuilder
) -> None:
    """The search's own fits on all rows, with proved ones at `best_lam` and `lam_1se`."""
    for piece in pieces:
        builder.add(piece)
    places = np.stack([choice.best, choice.one_se][: 1 + (choice.best != choice.one_se).any()])
    for piece in validation.refit(grid[places]):
        own = for_targets(places, piece.targets)[piece.lams]
        if (own == own[:, :1]).all():
            builder.add(piece._replace(lams=own[:, 0]))
        else:
            for t in range(own.shape[1]):
                builder.add(piece.only(slice(None), slice(t, t + 1))._replace(lams=own[:, t]))
        # What the proof finds of the free columns holds at every λ.
        lacking = np.r_[piece.targets][(piece.status == Status.NO_MINIMUM).any(axis=0)]
        builder.status[:, lacking] = Status.NO_MINIMUM


def _warn_edge(problem: Problem, grid: Host, choice: Choice) -> None:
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
