"""``cv.glmnet`` on its own grid, through ``glmnet_typed.R``."""

from pathlib import Path

import numpy as np
from scipy.sparse import issparse

from benchmarks.libraries.glmnet_path import FAMILIES, in_r
from benchmarks.libraries.glmnet_path import version as version
from benchmarks.problem import Answer, Problem


def run(problem: Problem, standardize: bool) -> Answer:
    family, X, y, _, folds = problem
    inputs = {"X": X.T, "y": y, "folds": folds}
    if issparse(X):
        X = X.tocsc()
        inputs |= {"X": X.data, "indices": X.indices, "indptr": X.indptr}
    script = Path(__file__).with_suffix(".R")
    seconds, lam = in_r(script, inputs, FAMILIES[family], str(standardize))
    return Answer(lam, lambda: np.zeros(0), seconds=float(seconds))
