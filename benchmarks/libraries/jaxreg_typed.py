"""jaxreg with no grid and no tolerance, as a user types it."""

import jaxreg
from benchmarks.libraries.jaxreg_cv import version as version
from benchmarks.problem import Answer, Problem


def run(problem: Problem, standardize: bool) -> Answer:
    family, X, y, _, folds = problem
    result = jaxreg.cross_validate(X, y, cv=folds, family=family, standardize=standardize)
    converged = bool(result.converged.all() and result.sweep.converged.all())
    return Answer(result.best_lam, lambda: result.best.coef, converged=converged)
