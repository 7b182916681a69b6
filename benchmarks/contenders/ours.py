"""jaxreg at its defaults. It returns NumPy arrays, so the clock needs no synchronising."""

from collections.abc import Callable

import numpy as np

import jaxreg
from benchmarks.case import Answer, Contender, Problem


def cross_validate(problem: Problem, **options: object) -> Answer:
    """The answer's coefficients are those at the probes of a given grid."""
    result = jaxreg.cross_validate(
        problem.X, problem.y, problem.lams, **problem.keywords, **options
    )
    figures = {"converged": result.converged.all() and result.sweep.converged.all()}
    return Answer(result.best_lam, lambda: result.sweep.coef[problem.probes], result, figures)


def tune(problem: Problem) -> Answer:
    tuned = jaxreg.tune_penalties(problem.X, problem.y, **problem.keywords)
    figures = {"converged": np.all(tuned.converged), "loss": np.mean(tuned.mean_loss)}
    return Answer(tuned.lams, model=tuned, figures=figures)


def nested_search(problem: Problem) -> Answer:
    """The mean squared error of each fold, with a λ that leave-one-out chose without that fold."""
    X, y, errors = problem.X, problem.y, []
    for train in (problem.folds != fold for fold in np.unique(problem.folds)):
        fit = jaxreg.cross_validate(X[train], y[train], cv="loo", **problem.options).best
        errors.extend((fit.predict(X[~train]) - y[~train]) ** 2)
    return Answer(figures={"loss": np.mean(errors)})


def check_choice(problem: Problem, answer: Answer, error: Callable | None = None) -> dict:
    """Score any library's λ on the problem's folds, and take the `error` of jaxreg's best fit."""
    if "loss" in answer.figures:  # It has no single λ.
        return {}
    at = jaxreg.cross_validate(problem.X, problem.y, [answer.lam], refit=False, **problem.keywords)
    found = {"loss": at.mean_loss[0]}
    if error and isinstance(answer.model, jaxreg.CrossValidation):
        found["error"] = error(problem, answer.model.best)
    return found


SEARCH = Contender(cross_validate, compiles=True)
TUNE = Contender(tune, compiles=True)
NESTED = Contender(nested_search)
