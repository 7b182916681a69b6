"""First calls of a Tweedie search and of kernel ridge, on generated data, beside their peers.

    python -m benchmarks.models [--sets tweedie kernel]

Each library picks its λ on the same folds, and that λ is then scored on them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, PredefinedSplit

import jaxreg
from benchmarks import first_calls

FOLDS, POWER = 5, 1.5
SHAPES = {"tweedie": (100_000, 200), "kernel": (4_000, 30)}
PEER_LAMS, KERNEL_LAMS = np.logspace(4, -4, 10), np.logspace(-4, 2, 20)


class Job(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    options: dict[str, Any]

    @property
    def split(self) -> PredefinedSplit:
        return PredefinedSplit(self.options["cv"])

    def loss_at(self, lam: float) -> Callable[[], float]:
        given = self.options | {"refit": False}
        return lambda: jaxreg.cross_validate(self.X, self.y, [lam], **given).mean_loss[0]


def load(name: str, label: str = "") -> Job:
    (m, n), rng = SHAPES[name], np.random.default_rng(0)
    X = rng.normal(size=(m, n)) + 0.4 * rng.normal(size=(m, 10)) @ rng.normal(size=(10, n))
    X, options = X / X.std(axis=0), {"cv": rng.permutation(m) % FOLDS}
    eta = X @ rng.normal(size=n) / np.sqrt(n)
    if name == "kernel":  # Without an intercept, since scikit-learn's has none.
        y = np.sin(2 * eta) + X[:, 0] * X[:, 1] / 2 + rng.normal(size=m) / 3
        return Job(X, y - y.mean(), options | {"kernel": "rbf", "fit_intercept": False})
    mean = np.exp(eta / 2 - 1)
    claims = rng.poisson(mean ** (2 - POWER))  # Each has a gamma-distributed cost.
    y = rng.gamma(claims * (2 - POWER) / (POWER - 1), mean ** (POWER - 1))
    return Job(X, y, options | {"family": jaxreg.Tweedie(POWER)})


def ours(job: Job) -> Callable[[], float]:
    lams = KERNEL_LAMS if "kernel" in job.options else None
    result = jaxreg.cross_validate(job.X, job.y, lams, **job.options)
    coef, lam = result.best.coef, result.best_lam

    def checked() -> float:
        if "kernel" in job.options:
            expected = KernelRidge(lam, kernel="rbf").fit(job.X, job.y).dual_coef_
        else:
            peer = TweedieRegressor(power=POWER, alpha=lam / len(job.y), solver="newton-cholesky")
            expected = peer.set_params(tol=1e-12).fit(job.X, job.y).coef_
        if (error := np.linalg.norm(coef - expected) / np.linalg.norm(expected)) > 1e-6:
            raise RuntimeError(f"The coefficients are {error:.0e} from scikit-learn's.")
        return job.loss_at(lam)()

    return checked


def sklearn_tweedie(solver: str, job: Job) -> Callable[[], float]:
    rows = len(job.y) * (FOLDS - 1) / FOLDS
    model = TweedieRegressor(power=POWER, solver=solver, max_iter=1000)
    search = GridSearchCV(model, {"alpha": PEER_LAMS / rows}, cv=job.split, n_jobs=-1)
    return job.loss_at(search.fit(job.X, job.y).best_params_["alpha"] * rows)


def glum(job: Job) -> Callable[[], float]:
    from glum import GeneralizedLinearRegressorCV, TweedieDistribution

    rows = len(job.y) * (FOLDS - 1) / FOLDS
    model = GeneralizedLinearRegressorCV(
        family=TweedieDistribution(POWER), l1_ratio=0, alphas=PEER_LAMS / rows, cv=job.split
    )
    return job.loss_at(model.fit(job.X, job.y).alpha_ * rows)


def sklearn_kernel(job: Job) -> Callable[[], float]:
    """The kernel is worked out once, and not for each λ and fold."""
    model, scoring = KernelRidge(kernel="precomputed"), "neg_mean_squared_error"
    search = GridSearchCV(model, {"alpha": KERNEL_LAMS}, cv=job.split, scoring=scoring, n_jobs=-1)
    return job.loss_at(search.fit(rbf_kernel(job.X), job.y).best_params_["alpha"])


def himalaya(job: Job) -> Callable[[], float]:
    from himalaya.kernel_ridge import KernelRidgeCV

    model = KernelRidgeCV(KERNEL_LAMS, kernel="rbf", cv=job.split).fit(job.X, job.y[:, None])
    return job.loss_at(float(model.best_alphas_[0]))


CONTESTANTS: dict[str, dict[str, first_calls.Contestant]] = {
    "tweedie": {
        "jaxreg": ours,
        "scikit-learn, lbfgs": partial(sklearn_tweedie, "lbfgs"),
        "scikit-learn, newton-cholesky": partial(sklearn_tweedie, "newton-cholesky"),
        "glum": glum,
    },
    "kernel": {"jaxreg": ours, "scikit-learn": sklearn_kernel, "himalaya": himalaya},
}

if __name__ == "__main__":
    first_calls.main(__spec__.name, CONTESTANTS, load)
