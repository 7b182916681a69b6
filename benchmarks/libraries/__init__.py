"""Every library that is timed, with its settings.

Each adapter module has ``run(problem, **settings) -> Answer``, which is the timed call, and
``version()``. Only the process that times a library imports its adapter.
"""

from typing import Any, NamedTuple


class Library(NamedTuple):
    """``compiles`` marks a JIT, whose warm call is always timed, however slow the first was."""

    adapter: str
    description: str
    settings: dict[str, Any] = {}
    compiles: bool = False
    python_variable: str | None = None
    environment: dict[str, str] = {}


def _ridge_cv(mode: str) -> Library:
    description = f'`RidgeCV(gcv_mode="{mode}")`, which does leave-one-out whatever the folds'
    return Library("sklearn_ridge", description, {"mode": mode})


def _glm(solver: str, tol: float = 1e-4) -> Library:
    description = (
        f"`LogisticRegressionCV`, or a warm-started `PoissonRegressor` path; {solver}, "
        f"`tol={tol:.0e}`{' (the default)' if tol == 1e-4 else ''}"
    )
    return Library("sklearn_glm", description, {"solver": solver, "tol": tol})


def _parallel(solver: str, tol: float) -> Library:
    description = f"`LogisticRegressionCV`; {solver}, `tol={tol:.0e}`, one fold per core"
    return Library("sklearn_glm", description, {"solver": solver, "tol": tol, "n_jobs": -1})


LIBRARIES = {
    "jaxreg": Library("jaxreg_cv", "`cross_validate` at its defaults", compiles=True),
    "sklearn-ridgecv-eigen": _ridge_cv("eigen"),
    "sklearn-ridgecv-svd": _ridge_cv("svd"),
    "sklearn-newton-cholesky": _glm("newton-cholesky"),
    "sklearn-newton-cholesky-tight": _glm("newton-cholesky", 1e-8),
    "sklearn-newton-cg": _glm("newton-cg"),
    "sklearn-lbfgs": _glm("lbfgs"),
    "sklearn-lbfgs-parallel": _parallel("lbfgs", 1e-4),
    "sklearn-lbfgs-tight": _parallel("lbfgs", 1e-12),
    "sklearn-newton-cg-tight": _parallel("newton-cg", 1e-9),
    "sklearn-sag-tight": _parallel("sag", 1e-7),
    "himalaya": Library("himalaya_cv", "`RidgeCV`, or `KernelRidgeCV` on wide data"),
    "glum": Library("glum_path", "one warm-started path per fold, default tolerance"),
    "adelie": Library(
        "adelie_path",
        "one path per fold, one fold per core, default tolerance",
        python_variable="JAXREG_ADELIE_PYTHON",
    ),
    "glmnet": Library(
        "glmnet_path", "one path per fold, one fold per core, default threshold; timed inside R"
    ),
    "optax": Library("optax_adam", "500 steps of Adam per fold, vmapped over λ", compiles=True),
}
