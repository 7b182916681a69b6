"""adelie: coordinate descent along a path. It pins NumPy 1, hence its own environment."""

import adelie
import numpy as np

from benchmarks.libraries import paths
from benchmarks.problem import Answer, Problem


def version() -> str:
    return adelie.__version__


def run(problem: Problem) -> Answer:
    return paths.cross_validate(_fit_path, problem, processes=paths.cores())


def _fit_path(
    family: str, X: np.ndarray, y: np.ndarray, lams: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows, features = X.shape
    classes = int(y.max()) + 1 if family == "softmax" else 1
    glm = {
        "linear": adelie.glm.gaussian,
        "logistic": adelie.glm.binomial,
        "softmax": adelie.glm.multinomial,
        "poisson": adelie.glm.poisson,
    }[family](np.eye(classes)[y] if family == "softmax" else y)
    state = adelie.grpnet(
        np.asfortranarray(X),
        glm,
        alpha=0.0,
        penalty=np.ones(features),
        # adelie averages its loss over rows and classes.
        lmda_path=lams / (rows * classes),
        early_exit=False,
        progress_bar=False,
    )
    coef = state.betas.toarray()
    if len(coef) < len(lams):
        raise RuntimeError(f"adelie stopped after {len(coef)} of {len(lams)} λ")
    return state.intercepts, coef.reshape(-1, features, classes) if classes > 1 else coef
