"""Peers that may not be installed. Each is imported before the clock starts, through `needs`."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix, issparse

from benchmarks.case import CORES, ONE_THREAD, Answer, Contender, Problem, Unavailable
from benchmarks.contenders import paths
from benchmarks.data import data_file

R_FAMILIES = {"linear": "gaussian", "logistic": "binomial", "softmax": "multinomial"}
NO_PACKAGE = 3  # The exit status of an R script whose package is missing.
BATCH_BYTES = 2**30  # himalaya holds a held-out × training matrix for each λ of a batch.


def _in_r(script: str, package: str, folder: str, *settings: Any) -> tuple[np.ndarray, str]:
    """The numbers that a script writes into the folder, and its package's version."""
    if not (rscript := shutil.which(os.environ.get("JAXREG_RSCRIPT", "Rscript"))):
        raise Unavailable("Rscript is not installed")
    done = subprocess.run([rscript, Path(__file__).with_name(script), folder, *map(str, settings)])
    if done.returncode == NO_PACKAGE:
        raise Unavailable(f"{package} is not installed")
    done.check_returncode()
    return np.fromfile(Path(folder, "answer")), Path(folder, "version").read_text().strip()


def reml(function: str, family: str, table: Any, formula: str) -> Answer:
    """mgcv's `gam` or `bam`, or lme4's `lmer`, timed inside R. Its model is the rows' η."""
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "table.csv"), index=False)
        settings = function, R_FAMILIES.get(family, family), formula
        found, version = _in_r(
            "reml.R", "lme4" if function == "lmer" else "mgcv", folder, *settings
        )
    return Answer(model=found[1:], figures={"version": version}, seconds=found[0])


def glmnet(problem: Problem) -> Answer:
    """R's glmnet, timed inside R, so starting R and passing it the data do not count."""
    family, X, y, folds, lams, options = problem
    inputs = {"X": X.T, "y": y, "folds": folds}
    if issparse(X):
        X = X.tocsc()
        inputs |= {"X": X.data, "indices": X.indices, "indptr": X.indptr}
    if lams is not None:
        inputs |= {"lams": lams, "probes": problem.probes}
    with tempfile.TemporaryDirectory() as folder:
        for name, values in inputs.items():
            np.ascontiguousarray(values, dtype=np.float64).tofile(Path(folder, name))
        settings = R_FAMILIES.get(family, family), CORES, options.get("standardize", False)
        found, version = _in_r("glmnet.R", "glmnet", folder, *settings)

    def coef() -> np.ndarray:
        return found[2:].reshape(problem.outputs, len(problem.probes), -1).transpose(1, 2, 0)

    figures = {"version": version}
    return Answer(found[1], None if lams is None else coef, figures=figures, seconds=found[0])


def _adelie_path(
    family: str, X: np.ndarray, y: np.ndarray, lams: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    import adelie

    rows, features = X.shape
    classes = int(y.max()) + 1 if family == "softmax" else 1
    glm = getattr(adelie.glm, R_FAMILIES.get(family, family))
    state = adelie.grpnet(
        np.asfortranarray(X),
        glm(np.eye(classes)[y] if family == "softmax" else y),
        alpha=0.0,
        penalty=np.ones(features),
        lmda_path=lams / (rows * classes),  # adelie averages its loss over rows and classes.
        early_exit=False,
        progress_bar=False,
    )
    coef = state.betas.toarray()
    if len(coef) < len(lams):
        raise RuntimeError(f"adelie stopped after {len(coef)} of {len(lams)} λ")
    return state.intercepts, coef.reshape(-1, features, classes) if classes > 1 else coef


def adelie_grid(problem: Problem) -> Answer:
    return paths.cross_validate(_adelie_path, problem, processes=CORES)


def _glum_path(
    family: str, X: np.ndarray, y: np.ndarray, lams: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    from glum import GeneralizedLinearRegressor

    settings = {"l1_ratio": 0, "alpha_search": True, "alpha": list(lams / len(y))}
    model = GeneralizedLinearRegressor(family=R_FAMILIES.get(family, family), **settings).fit(X, y)
    return model.intercept_path_, model.coef_path_


def glum_grid(problem: Problem) -> Answer:
    return paths.cross_validate(_glum_path, problem)


def glum_search(problem: Problem, family: str) -> Answer:
    """On scikit-learn's ten λ. Its alpha is per row."""
    from glum import GeneralizedLinearRegressorCV

    X, splits = problem.X, problem.splits()
    if hasattr(X, "columns"):
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number").columns, "category"))
    rows = len(splits[0][0])
    model = GeneralizedLinearRegressorCV(
        family=family, l1_ratio=0, alphas=paths.DEFAULT_LAMS / rows, cv=splits
    )
    return Answer(model.fit(X, problem.y.astype(float)).alpha_ * rows)


def himalaya_grid(problem: Problem) -> Answer:
    """Ridge by one decomposition for each fold, in kernel form on wide data."""
    from himalaya.kernel_ridge import KernelRidge, KernelRidgeCV
    from himalaya.ridge import Ridge, RidgeCV

    X, Y, splits = problem.X, problem.y.reshape(len(problem.y), -1), problem.splits()
    wide, (train, test) = X.shape[1] > len(X), splits[0]
    batch = max(1, BATCH_BYTES // (len(train) * len(test) * X.itemsize))
    model = (KernelRidgeCV if wide else RidgeCV)(
        problem.lams, cv=splits, fit_intercept=True, solver_params={"n_alphas_batch": batch}
    ).fit(X, Y)

    def coef_at(lam: float) -> np.ndarray:
        if wide:
            refit = KernelRidge(lam, fit_intercept=True, solver="eigenvalues").fit(X, Y)
            return (X - X.mean(axis=0)).T @ refit.dual_coef_
        return Ridge(lam, fit_intercept=True).fit(X, Y).coef_

    probes = problem.lams[problem.probes].tolist()
    return Answer(model.best_alphas_, lambda: np.stack([coef_at(lam) for lam in probes]))


def liblinear(problem: Problem) -> Answer:
    """Its own search, on every core, and the refit. It chooses by accuracy on its own folds."""
    from liblinear import liblinearutil

    data = liblinearutil.problem(problem.y, csr_matrix(problem.X))
    settings = f"-s 0 -B 1 -m {CORES} -q"
    C = liblinearutil.train(data, f"{settings} -C")[0]
    return Answer(1 / C, model=liblinearutil.train(data, f"{settings} -c {C}"))


def _load_sketch(problem: Problem) -> tuple[Any, Any]:
    sys.path.insert(0, str(data_file("../sketch.py").parent))
    module = importlib.import_module("sketch")
    family, X, y, folds, _, options = problem
    return module, module.real.Job(family, X, y, options, folds)


def sketch(loaded: tuple[Any, Any]) -> Answer:
    """The method with none of its safeguards, which lies beside the data folder."""
    module, job = loaded
    return Answer(module.search(job)["lam"])


HIMALAYA_MODULES = ("himalaya.kernel_ridge", "himalaya.ridge")
GLMNET = Contender(glmnet, environment=ONE_THREAD)  # Its own loops do the work.
ADELIE = Contender(adelie_grid, ("adelie",), python="JAXREG_ADELIE_PYTHON")  # It pins NumPy 1.
GLUM = Contender(glum_grid, ("glum",))
HIMALAYA = Contender(himalaya_grid, HIMALAYA_MODULES)
LIBLINEAR = Contender(liblinear, ("liblinear.liblinearutil",))
SKETCH = Contender(sketch, prepare=_load_sketch, compiles=True, environment=ONE_THREAD)
