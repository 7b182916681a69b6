"""scikit-learn's searches, on a given grid or on the one that a user would give it."""

import operator
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import sklearn
from scipy.sparse import issparse
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

from benchmarks.case import ACCURACY, Answer, Contender, Problem, Unavailable
from benchmarks.contenders import paths
from benchmarks.contenders.paths import DEFAULT_LAMS

MAX_ITER = 10_000
PATIENCE = 20  # Seconds of one fit, after which a solver gets no tighter tolerance.


def contender(run: Callable, **settings: Any) -> Contender:
    return Contender(partial(run, **settings), ("sklearn",))


def chosen_by(prepare: Callable[[Any], Callable[[], Answer]]) -> Contender:
    """A contender whose timed call is whatever `prepare` makes of the data."""
    return Contender(operator.call, ("sklearn",), prepare)


def logistic(lam: float, **settings: Any) -> linear_model.LogisticRegression:
    model = linear_model.LogisticRegression(max_iter=MAX_ITER, **settings)
    # scikit-learn 1.10 replaces C by alpha.
    return model.set_params(**{"alpha": lam} if hasattr(model, "alpha") else {"C": 1 / lam})


def logistic_cv(**settings: Any) -> linear_model.LogisticRegressionCV:
    fixed = {"l1_ratios": (0.0,), "scoring": "neg_log_loss", "use_legacy_attributes": False}
    return linear_model.LogisticRegressionCV(**fixed, **settings)


def search_alpha(model: Any, problem: Problem, **settings: Any) -> Answer:
    """A grid search over a model whose alpha is per row."""
    splits = problem.splits()
    rows = len(splits[0][0])
    search = GridSearchCV(model, {"alpha": DEFAULT_LAMS / rows}, cv=splits, **settings)
    return Answer(search.fit(problem.X, problem.y).best_params_["alpha"] * rows)


def own_grid(problem: Problem, n_jobs: int | None = None) -> Answer:
    X = scale(problem.X) if problem.options.get("standardize") else problem.X
    if problem.family == "linear":
        count, cv = (13, problem.splits()) if issparse(X) else (61, None)
        model = linear_model.RidgeCV(np.logspace(-6, 6, count), cv=cv)
        return Answer(model.fit(X, problem.y).alpha_)
    if problem.family == "poisson":
        model = linear_model.PoissonRegressor(solver="newton-cholesky")
        scoring = "neg_mean_poisson_deviance"
        return search_alpha(model, problem._replace(X=X), scoring=scoring, n_jobs=n_jobs)
    model = logistic_cv(cv=problem.splits(), max_iter=1000, n_jobs=n_jobs)
    return Answer(1 / model.fit(X, problem.y).C_)


def ridge_grid(problem: Problem, mode: str) -> Answer:
    """Given folds, `RidgeCV` refits for every λ, so it is left to do leave-one-out."""

    def fit(lams: np.ndarray) -> linear_model.RidgeCV:
        model = linear_model.RidgeCV(lams, gcv_mode=mode, alpha_per_target=problem.outputs > 1)
        return model.fit(problem.X, problem.y)

    def coef() -> np.ndarray:
        return np.stack([fit(problem.lams[[i]]).coef_.T for i in problem.probes])

    return Answer(fit(problem.lams).alpha_, coef)


def glm_grid(problem: Problem, n_jobs: int | None = None, **settings: Any) -> Answer:
    """Logistic, softmax or Poisson fits, warm-started from the largest λ."""
    settings["max_iter"] = MAX_ITER
    if problem.family == "poisson":
        return paths.cross_validate(partial(_poisson_path, **settings), problem)
    model = logistic_cv(Cs=1 / problem.lams[::-1], cv=problem.splits(), n_jobs=n_jobs, **settings)
    # Only the folds have a whole path: (folds, l1_ratios, Cs, classes, n + 1), intercept last.
    path = model.fit(problem.X, problem.y).coefs_paths_[0, 0, ::-1, :, :-1]
    return Answer(1 / model.C_, lambda: path[problem.probes].swapaxes(1, 2), figures={"fold": 0})


def _poisson_path(
    family: str, X: np.ndarray, y: np.ndarray, lams: np.ndarray, **settings: Any
) -> tuple[np.ndarray, np.ndarray]:
    model = linear_model.PoissonRegressor(warm_start=True, **settings)
    intercept, coef = np.empty(len(lams)), np.empty((len(lams), X.shape[1]))
    with sklearn.config_context(assume_finite=True):
        for i, lam in enumerate(lams):
            model.set_params(alpha=lam / len(y)).fit(X, y)
            intercept[i], coef[i] = model.intercept_, model.coef_
    return intercept, coef


def quickest_accurate(
    fits: Iterable[Callable[..., Answer]], error: Callable[[Answer], float]
) -> Callable[..., Answer]:
    """Of solvers that take `tol`, the fastest at the loosest tolerance that reaches 10⁻⁶."""
    least, best = np.inf, None
    for fit in fits:
        for tol in 10.0 ** -np.arange(3, 13):
            start = time.perf_counter()
            answer = fit(tol=tol)
            seconds = time.perf_counter() - start
            accurate = error(answer) <= ACCURACY
            if accurate and seconds < least:
                least, best = seconds, partial(fit, tol=tol)
            if accurate or seconds > min(PATIENCE, 3 * least):
                break
    if best is None:
        raise Unavailable("no solver reaches 10⁻⁶ in time")
    return best


def on_tensors(problem: Problem) -> Answer:
    """`LogisticRegressionCV`'s steps on PyTorch tensors, since its older versions take none.

    Moving the data to the card, if PyTorch finds one, is part of the call.
    """
    import torch
    from torch.nn import functional

    def total_loss(eta: torch.Tensor, y: torch.Tensor) -> float:
        if eta.shape[1] > 1:
            return float(functional.cross_entropy(eta, y, reduction="sum"))
        return float((functional.softplus(eta) - y[:, None] * eta).sum())

    sklearn.set_config(array_api_dispatch=True, assume_finite=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    X, y = (torch.as_tensor(array, device=device) for array in (problem.X, problem.y))
    loss, new = np.zeros(len(DEFAULT_LAMS)), partial(linear_model.LogisticRegression, max_iter=1000)
    for train, test in problem.splits():
        model, rows = new(warm_start=True), (X[train], y[train])
        for i, lam in enumerate(DEFAULT_LAMS.tolist()):
            model.set_params(C=1 / lam).fit(*rows)
            loss[i] += total_loss(X[test] @ model.coef_.T + model.intercept_, y[test]) / len(y)
    lam = DEFAULT_LAMS[loss.argmin()]
    coef = new(C=1 / lam).fit(X, y).coef_.cpu().numpy().T
    figures = {"loss": loss.min(), "setting": f"sklearn-array-api on {device}"}
    return Answer(lam, lambda: coef, figures=figures)


ON_TENSORS = Contender(
    on_tensors,
    ("sklearn", "torch"),
    compiles=True,  # Starting CUDA makes a first call slow, as compiling does.
    checked=False,
    python="JAXREG_TORCH_PYTHON",
    environment={"SCIPY_ARRAY_API": "1"},
)
