"""Real data: the search as a user types it, and one fit at the λ that it chooses."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.sparse import issparse
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.preprocessing import scale

import jaxreg
from benchmarks.case import (
    ONE_THREAD,
    Answer,
    Case,
    Contender,
    Mean,
    Problem,
    Suite,
    Target,
    faster,
)
from benchmarks.contenders import optional, ours, scikit
from benchmarks.data import real_set
from benchmarks.reference import coefficient_error

SMALL = ("cancer", "digits", "spambase", "bikeshare", "leukemia", "reuters-shots")
SPEED_UPS = {  # Sought on the first call.
    **dict.fromkeys(SMALL, 0.8),
    **{"diabetes": 1 / 3, "ames": 2, "flights": 10, "fashion": 35, "reuters-probe": 3.5},
    **{"insteval": 6, "reuters-words": 1, "reuters-topics": 1.5},
}
TEXT = ("reuters-words", "reuters-topics")
WIDEST = 2000  # newton-cholesky is not tried on a Hessian with more columns.


def fit_error(problem: Problem, fit: jaxreg.Fit) -> float:
    X, coef = problem.X, fit.coef
    if problem.options.get("standardize"):
        spread = np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
        X, coef = X / spread, (coef.T * spread).T
    return coefficient_error(problem._replace(X=X), [fit.lam], coef)


def _search_case(name: str, times: float) -> Case:
    contenders = {
        "jaxreg": ours.SEARCH,
        "sklearn": scikit.contender(scikit.own_grid)._replace(environment=ONE_THREAD),
        "sklearn-parallel": scikit.contender(scikit.own_grid, n_jobs=-1),
        "sketch": optional.SKETCH,
    }
    contenders |= {"liblinear": optional.LIBLINEAR} if name in TEXT else {}
    targets = (
        faster(times, of="sklearn"),
        Target("loss", "loss", 1.02, of="sklearn"),
        Target("sketch", "first_seconds", 1.25, of="sketch", plus=0.1),
    )
    check, slower = partial(ours.check_choice, error=fit_error), {"glmnet": optional.GLMNET}
    return Case(name, partial(real_set, name), contenders, check, targets, slower=slower)


SEARCHES = Suite(
    "real",
    "the first call on real data",
    14,
    [_search_case(name, times) for name, times in SPEED_UPS.items()],
    ("ours", "peer", "speed-up", "warm speed-up", "loss", "others"),
    versus="sklearn",
    means=(
        Mean("Geometric mean of the first six", SMALL, "first_seconds", 2),
        Mean("The same, warm", SMALL, "seconds", 6),
    ),
)


def at_chosen_lam(name: str, quick: bool) -> Problem:
    problem = real_set(name, quick)
    if problem.options.get("standardize"):
        problem = problem._replace(X=scale(problem.X), options={})
    return problem._replace(lams=np.array([ours.cross_validate(problem).lam]))


def check_fit(problem: Problem, answer: Answer) -> dict[str, float]:
    return {"error": coefficient_error(problem, problem.lams, answer.coef())}


def our_fit(problem: Problem) -> Answer:
    fit = jaxreg.fit(problem.X, problem.y, problem.lams[0], family=problem.family, progress=False)
    return Answer(fit.lam, lambda: fit.coef)


def _their_fit(problem: Problem, solver: str, tol: float) -> Answer:
    lam, settings = problem.lams[0], {"solver": solver, "tol": tol}
    if problem.family == "linear":
        model = Ridge(lam, **settings)
    elif problem.family == "poisson":
        model = PoissonRegressor(alpha=lam / len(problem.y), max_iter=scikit.MAX_ITER, **settings)
    else:
        model = scikit.logistic(lam, **settings)
    model.fit(problem.X, problem.y)
    return Answer(lam, lambda: model.coef_.T, figures={"setting": solver})


def their_quickest_fit(problem: Problem) -> Callable[[], Answer]:
    if problem.family == "linear":
        solvers = ["sparse_cg", "lsqr"] if issparse(problem.X) else ["cholesky"]
    else:
        solvers = ["newton-cholesky"] * (problem.X.shape[1] * problem.outputs <= WIDEST)
        solvers += ["newton-cg"] * (problem.family != "poisson") + ["lbfgs"]
    fits = [partial(_their_fit, problem, solver) for solver in solvers]
    return scikit.quickest_accurate(fits, lambda answer: check_fit(problem, answer)["error"])


_FITTERS = {
    "jaxreg": Contender(our_fit, compiles=True),
    "sklearn": scikit.chosen_by(their_quickest_fit)._replace(environment=ONE_THREAD),
}
FITS = Suite(
    "fits",
    "one warm fit on real data, to 10⁻⁶",
    7,
    [
        Case(name, partial(at_chosen_lam, name), _FITTERS, check_fit, (faster(1, "seconds"),))
        for name in SPEED_UPS
    ],
    ("ours", "peer", "speed-up"),
    clock="seconds",
)
