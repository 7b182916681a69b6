"""The `metric` argument of the functions that choose λ."""

from typing import Any

import numpy as np

from jaxreg.fitting.feedback import warn
from jaxreg.fitting.options import Options
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.scorers import Scorer, scorer
from jaxreg.selection.validation import Curves


def read_metric(
    metric: Any, problem: Problem, options: Options
) -> tuple[Scorer | None, str | None]:
    """Its scorer and its name. Warns of a function that is named like a loss."""
    if metric is None:
        return None, None
    weighted = options.get("sample_weight") is not None
    score = scorer(metric, problem.likelihood, problem.response.classes, weighted)
    name = score.name
    if name.endswith(("_error", "_loss", "_deviance")) and "neg" not in name:
        warn(
            f"The λ with the highest {name} is chosen, since higher counts as better. If it "
            "measures an error, pass its negative."
        )
    return score, name


def check_scores(score: Scorer | None, curves: Curves) -> None:
    """Refuse a metric that says nothing of λ."""
    if score is not None and curves.converged.any() and np.isnan(curves.score).all():
        raise ValueError(
            "The metric is undefined in every fold, as R² is on one held-out row and ROC AUC on "
            "one class. Use fewer folds, or cv='loo', which scores all the rows together."
            + score.failure
        )
