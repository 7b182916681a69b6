"""The `metric` argument of the functions that choose λ."""

from typing import Any

import numpy as np

from jaxreg.fitting.feedback import warn
from jaxreg.fitting.multilabel import scorer_for
from jaxreg.fitting.options import Options
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.scorers import Scorer
from jaxreg.selection.validation import Curves


def read_metric(
    metric: Any, problem: Problem, options: Options
) -> tuple[Scorer | None, str | None]:
    """Its scorer and its name. Warns of a function that is named like a loss."""
    if metric is None:
        return None, None
    weighted = options.get("sample_weight") is not None
    score = scorer_for(
        metric, problem.likelihood, problem.response.classes, weighted, problem.targets
    )
    name = score.name
    measured = name.removeprefix("make_scorer(").partition(",")[0]
    negated = "neg" in name or "greater_is_better=False" in name
    if measured.endswith(("_error", "_loss", "_deviance")) and not negated:
        warn(
            f"The λ with the highest {measured} is chosen, since higher counts as better. If it "
            "measures an error, pass its negative, as by a name such as 'neg_log_loss' or by "
            "make_scorer's greater_is_better=False."
        )
    return score, name


def check_scores(score: Scorer | None, curves: Curves) -> None:
    """Refuse a metric that says nothing of λ."""
    if score is not None and curves.converged.any() and np.isnan(curves.score).all():
        raise ValueError(
            f"The metric is undefined in every fold.{score.failure} R² is so on one held-out row, "
            "and ROC AUC on one class: use fewer folds, or cv='loo', which scores all the rows "
            "together."
        )
