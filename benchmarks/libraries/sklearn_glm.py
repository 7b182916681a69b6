"""scikit-learn's logistic, softmax and Poisson regressions, warm-started from the largest λ."""

from functools import partial

import numpy as np
import sklearn
from sklearn.linear_model import LogisticRegressionCV, PoissonRegressor

from benchmarks.libraries import paths
from benchmarks.problem import Answer, Problem

MAX_ITER = 10_000


def version() -> str:
    return sklearn.__version__


def run(problem: Problem, solver: str, tol: float, n_jobs: int | None = None) -> Answer:
    if problem.family == "poisson":
        return paths.cross_validate(partial(_poisson_path, solver=solver, tol=tol), problem)
    model = LogisticRegressionCV(
        Cs=1 / problem.lams[::-1],
        l1_ratios=(0.0,),
        cv=problem.splits(),
        scoring="neg_log_loss",
        solver=solver,
        tol=tol,
        max_iter=MAX_ITER,
        n_jobs=n_jobs,
        use_legacy_attributes=False,
    ).fit(problem.X, problem.y)
    # Only the folds have a whole path: (folds, l1_ratios, Cs, classes, n + 1), intercept last.
    path = model.coefs_paths_[0, 0, ::-1, :, :-1]
    return Answer(1 / model.C_, lambda: path[problem.probes].swapaxes(1, 2), fold=0)


def _poisson_path(
    family: str, X: np.ndarray, y: np.ndarray, lams: np.ndarray, *, solver: str, tol: float
) -> tuple[np.ndarray, np.ndarray]:
    model = PoissonRegressor(solver=solver, tol=tol, max_iter=MAX_ITER, warm_start=True)
    intercept, coef = np.empty(len(lams)), np.empty((len(lams), X.shape[1]))
    with sklearn.config_context(assume_finite=True):
        for i, lam in enumerate(lams):
            model.set_params(alpha=lam / len(y)).fit(X, y)
            intercept[i], coef[i] = model.intercept_, model.coef_
    return intercept, coef
