"""himalaya: ridge by one decomposition per fold, in kernel form on wide data."""

import himalaya
import numpy as np
from himalaya.kernel_ridge import KernelRidge, KernelRidgeCV
from himalaya.ridge import Ridge, RidgeCV

from benchmarks.problem import Answer, Problem

# himalaya holds a held-out × training matrix for each λ of a batch.
BATCH_BYTES = 2**30


def version() -> str:
    return himalaya.__version__


def run(problem: Problem) -> Answer:
    X, Y, splits = problem.X, problem.y.reshape(len(problem.y), -1), problem.splits()
    train, test = splits[0]
    batch = max(1, BATCH_BYTES // (len(train) * len(test) * X.itemsize))
    model = (KernelRidgeCV if problem.wide else RidgeCV)(
        problem.lams, cv=splits, fit_intercept=True, solver_params={"n_alphas_batch": batch}
    ).fit(X, Y)

    def coef_at(lam: float) -> np.ndarray:
        if problem.wide:
            refit = KernelRidge(lam, fit_intercept=True, solver="eigenvalues").fit(X, Y)
            return (X - X.mean(axis=0)).T @ refit.dual_coef_
        return Ridge(lam, fit_intercept=True).fit(X, Y).coef_

    return Answer(
        model.best_alphas_,
        lambda: np.stack([coef_at(float(lam)) for lam in problem.lams[problem.probes]]),
    )
