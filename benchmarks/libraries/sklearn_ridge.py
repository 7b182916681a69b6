"""scikit-learn's RidgeCV. Given folds it refits for every λ, so it is left to do leave-one-out."""

import numpy as np
import sklearn
from sklearn.linear_model import RidgeCV

from benchmarks.problem import Answer, Problem


def version() -> str:
    return sklearn.__version__


def run(problem: Problem, mode: str) -> Answer:
    def fit(lams: np.ndarray) -> RidgeCV:
        model = RidgeCV(lams, gcv_mode=mode, alpha_per_target=problem.outputs > 1)
        return model.fit(problem.X, problem.y)

    def read_coef() -> np.ndarray:
        return np.stack([fit(problem.lams[[i]]).coef_.T for i in problem.probes])

    return Answer(fit(problem.lams).alpha_, read_coef)
