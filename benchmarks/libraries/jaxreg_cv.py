"""jaxreg, at its defaults. It returns NumPy arrays, so the clock needs no synchronising."""

import numpy as np

import jaxreg
from benchmarks.problem import Answer, Problem


def version() -> str:
    return getattr(jaxreg, "__version__", "")


def run(problem: Problem) -> Answer:
    family, X, y, lams, folds = problem
    result = jaxreg.cross_validate(X, y, lams, cv="loo" if folds is None else folds, family=family)
    return Answer(
        result.best_lam,
        lambda: result.sweep.coef[problem.probes],
        converged=bool(np.all(result.converged)),
    )
