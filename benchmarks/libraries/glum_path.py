"""glum: iteratively reweighted least squares along a path."""

import glum
import numpy as np

from benchmarks.libraries import paths
from benchmarks.problem import Answer, Problem

FAMILIES = {"linear": "normal", "logistic": "binomial", "poisson": "poisson"}


def version() -> str:
    return glum.__version__


def run(problem: Problem) -> Answer:
    return paths.cross_validate(_fit_path, problem)


def _fit_path(
    family: str, X: np.ndarray, y: np.ndarray, lams: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    model = glum.GeneralizedLinearRegressor(
        family=FAMILIES[family], l1_ratio=0, alpha_search=True, alpha=list(lams / len(y))
    ).fit(X, y)
    return model.intercept_path_, model.coef_path_
