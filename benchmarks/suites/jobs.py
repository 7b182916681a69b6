"""First calls of other models: ridge probes, Tweedie, kernel ridge and the bootstrap."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import sklearn
from sklearn import linear_model
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV

import jaxreg
from benchmarks.case import Answer, Case, Contender, Problem, Suite, faster
from benchmarks.contenders import optional, ours, scikit
from benchmarks.data import FOLDS, Shape, generate, real_set
from benchmarks.reference import coefficient_error
from jaxreg.estimators import RidgeClassifierCV

PROBE_LAMS = np.logspace(-3, 3, 13)
POWER = 1.5  # Tweedie's.
CHECKED_DRAWS = 5


def our_probe(problem: Problem) -> Answer:
    model = RidgeClassifierCV(PROBE_LAMS).fit(problem.X, problem.y)
    return Answer(model.lam_, model=model)


def their_probe(problem: Problem) -> Answer:
    model = linear_model.RidgeClassifierCV(PROBE_LAMS).fit(problem.X, problem.y)
    return Answer(model.alpha_, model=model)


def check_probe(problem: Problem, answer: Answer) -> dict[str, float]:
    """The share of predictions that differ from scikit-learn's, or 1 if λ does."""
    peer = their_probe(problem)
    differing = np.mean(answer.model.predict(problem.X) != peer.model.predict(problem.X))
    return {"error": differing if answer.lam == peer.lam else 1.0}


def _correlated(rows: int, features: int) -> tuple[Any, ...]:
    """The generator for further draws, X, the folds and a linear predictor."""
    rng, shape = np.random.default_rng(0), (rows, features)
    X = rng.normal(size=shape) + 0.4 * rng.normal(size=(rows, 10)) @ rng.normal(size=(10, features))
    X, folds = X / X.std(axis=0), rng.permutation(rows) % FOLDS
    return rng, X, folds, X @ rng.normal(size=features) / np.sqrt(features)


def claims(quick: bool) -> Problem:
    rng, X, folds, eta = _correlated(*(300, 8) if quick else (100_000, 200))
    mean = np.exp(eta / 2 - 1)
    counts = rng.poisson(mean ** (2 - POWER))  # Each claim has a gamma-distributed cost.
    y = rng.gamma(counts * (2 - POWER) / (POWER - 1), mean ** (POWER - 1))
    return Problem(jaxreg.Tweedie(POWER), X, y, folds)


def curved(quick: bool) -> Problem:
    """It has no intercept, since scikit-learn's kernel ridge has none."""
    rng, X, folds, eta = _correlated(*(100, 8) if quick else (4000, 30))
    y = np.sin(2 * eta) + X[:, 0] * X[:, 1] / 2 + rng.normal(size=len(X)) / 3
    options = {"kernel": "rbf", "fit_intercept": False}
    return Problem("linear", X, y - y.mean(), folds, np.logspace(-4, 2, 20), options)


def their_tweedie(problem: Problem, solver: str) -> Answer:
    model = linear_model.TweedieRegressor(power=POWER, solver=solver, max_iter=1000)
    return scikit.search_alpha(model, problem, n_jobs=-1)


def their_kernel(problem: Problem) -> Answer:
    """The kernel is worked out once, and not for each λ and fold."""
    settings = {"cv": problem.splits(), "scoring": "neg_mean_squared_error", "n_jobs": -1}
    search = GridSearchCV(KernelRidge(kernel="precomputed"), {"alpha": problem.lams}, **settings)
    return Answer(search.fit(rbf_kernel(problem.X), problem.y).best_params_["alpha"])


def himalaya_kernel(problem: Problem) -> Answer:
    from himalaya.kernel_ridge import KernelRidgeCV

    model = KernelRidgeCV(problem.lams, kernel="rbf", cv=problem.splits())
    return Answer(model.fit(problem.X, problem.y[:, None]).best_alphas_[0])


def _distance(coef: np.ndarray, right: np.ndarray) -> float:
    return np.linalg.norm(coef - right) / np.linalg.norm(right)


def tweedie_error(problem: Problem, fit: jaxreg.Fit) -> float:
    settings = {"alpha": fit.lam / len(problem.y), "solver": "newton-cholesky", "tol": 1e-12}
    model = linear_model.TweedieRegressor(power=POWER, **settings)
    return _distance(fit.coef, model.fit(problem.X, problem.y).coef_)


def kernel_error(problem: Problem, fit: jaxreg.Fit) -> float:
    model = KernelRidge(fit.lam, kernel="rbf")
    return _distance(fit.coef, model.fit(problem.X, problem.y).dual_coef_)


class Resamples(NamedTuple):
    """A problem with λ = 1, and how often each of jaxreg's draws takes each row."""

    X: np.ndarray
    y: np.ndarray
    counts: np.ndarray


def resamples(quick: bool) -> Resamples:
    problem, draws = generate(Shape("logistic", 20_000, 100), quick), 6 if quick else 1000
    found = jaxreg.bootstrap(problem.X, problem.y, 1.0, draws=draws, family="logistic")
    return Resamples(problem.X, problem.y, np.array([*map(found.counts, range(draws))], np.uint8))


def our_bootstrap(data: Resamples) -> Answer:
    settings = {"draws": len(data.counts), "family": "logistic", "progress": False}
    found = jaxreg.bootstrap(data.X, data.y, 1.0, **settings)
    return Answer(coef=lambda: found.coef, figures={"converged": found.converged.all()})


def _written_out(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def _their_bootstrap(data: Resamples, solver: str, weighted: bool, tol: float) -> Answer:
    """Each draw starts from the fit to all rows, and has its counts as weights or as repeats."""
    model, coef = scikit.logistic(1.0, solver=solver, tol=tol, warm_start=True), []
    with sklearn.config_context(assume_finite=True):
        model.fit(data.X, data.y)
        for counts in data.counts:
            rows = np.flatnonzero(counts) if weighted else _written_out(counts)
            weight = counts[rows] if weighted else None
            coef.append(copy.deepcopy(model).fit(data.X[rows], data.y[rows], weight).coef_[0])
    return Answer(coef=lambda: np.array(coef), figures={"setting": solver})


def check_draws(data: Resamples, answer: Answer) -> dict[str, float]:
    """The worst error of the first few draws."""
    draws = map(_written_out, data.counts[:CHECKED_DRAWS])
    errors = [
        coefficient_error(Problem("logistic", data.X[rows], data.y[rows]), [1.0], coef)
        for rows, coef in zip(draws, answer.coef(), strict=False)
    ]
    return {"error": np.max(errors)}


def their_quickest_bootstrap(data: Resamples) -> Callable[[], Answer]:
    """sag and saga need thousands of passes for 10⁻⁶, and liblinear penalises the intercept."""
    few = data._replace(counts=data.counts[:CHECKED_DRAWS])
    fits = [
        partial(_their_bootstrap, data=few, solver=solver, weighted=weighted)
        for solver in ("newton-cholesky", "newton-cg", "lbfgs")
        for weighted in (True, False)
    ]
    best = scikit.quickest_accurate(fits, lambda answer: check_draws(few, answer)["error"])
    return partial(best, data=data)


_PROBES = {"jaxreg": Contender(our_probe), "sklearn": scikit.contender(their_probe)}
_TWEEDIE = {
    "jaxreg": ours.SEARCH,
    "sklearn-lbfgs": scikit.contender(their_tweedie, solver="lbfgs"),
    "sklearn-newton-cholesky": scikit.contender(their_tweedie, solver="newton-cholesky"),
    "glum": Contender(partial(optional.glum_search, family=f"tweedie ({POWER})"), ("glum",)),
}
_KERNEL = {
    "jaxreg": ours.SEARCH,
    "sklearn": scikit.contender(their_kernel),
    "himalaya": Contender(himalaya_kernel, optional.HIMALAYA_MODULES),
}
_BOOTSTRAP = {
    "jaxreg": Contender(our_bootstrap, compiles=True),
    "sklearn": scikit.chosen_by(their_quickest_bootstrap),
}
_case = partial(Case, warm_calls=1)
JOBS = Suite(
    "jobs",
    "the first call of other models",
    6,
    [
        *(
            _case(f"probe-{name}", partial(real_set, name), _PROBES, check_probe, (faster(1),))
            for name in ("reuters-probe", "fashion")
        ),
        _case(
            "tweedie",
            claims,
            _TWEEDIE,
            partial(ours.check_choice, error=tweedie_error),
            (faster(5),),
        ),
        _case(
            "kernel", curved, _KERNEL, partial(ours.check_choice, error=kernel_error), (faster(3),)
        ),
        _case("bootstrap", resamples, _BOOTSTRAP, check_draws, (faster(10),)),
    ],
    ("ours", "peer", "speed-up", "warm speed-up", "loss"),
)
