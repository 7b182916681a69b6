"""What `cross_validate` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxreg.holders import HasBest
from jaxreg.inputs.setup import Setup
from jaxreg.results import Fit, Sweep
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.shown import VIEWS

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
        test_lam, test_loss, test_score: With `outer_cv`, (outer folds[, targets]): the λ that each
            one's training rows chose, and its fit's loss and metric on the other rows.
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
    test_loss: Any = None
    test_score: Any = None
    test_lam: Any = None

    def plot(self, ax: Axes | None = None, **options: Any) -> Axes:
        """The validation curve. The options are those of `plots.validation_curve`."""
        return VIEWS["plot"]("validation_curve", self, ax, **options)
