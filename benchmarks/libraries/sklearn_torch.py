"""scikit-learn on PyTorch tensors, through the array API. The transfer is part of the call."""

import numpy as np
import sklearn
import torch
from sklearn.linear_model import LogisticRegression, PoissonRegressor, RidgeCV
from torch.nn import functional

from benchmarks.problem import Answer, Problem

MAX_ITER = 10_000


def version() -> str:
    return sklearn.__version__


def run(problem: Problem, device: str) -> Answer:
    sklearn.set_config(array_api_dispatch=True, assume_finite=True)
    X, y = (torch.as_tensor(array, device=device) for array in (problem.X, problem.y))
    if problem.family == "linear":
        return _ridge(problem, X, y)
    loss = np.zeros(len(problem.lams))
    for train, test in problem.splits():
        X_test, y_test = X[test], y[test]
        for i, (intercept, coef) in enumerate(_path(problem, X[train], y[train])):
            loss[i] += float(_loss(problem.family, X_test @ coef + intercept, y_test))
    path = _path(problem, X, y)
    return Answer(
        problem.lams[loss.argmin()],
        lambda: np.stack([path[i][1].cpu().numpy() for i in problem.probes]),
    )


def _ridge(problem: Problem, X: torch.Tensor, y: torch.Tensor) -> Answer:
    def fit(lams: np.ndarray) -> RidgeCV:
        return RidgeCV(lams.tolist(), alpha_per_target=problem.outputs > 1).fit(X, y)

    def read_coef() -> np.ndarray:
        return np.stack([fit(problem.lams[[i]]).coef_.cpu().numpy().T for i in problem.probes])

    return Answer(torch.as_tensor(fit(problem.lams).alpha_).cpu().numpy(), read_coef)


def _path(
    problem: Problem, X: torch.Tensor, y: torch.Tensor
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The intercept and the coefficients ``(n, outputs)`` at each λ, fitted from the largest."""
    poisson = problem.family == "poisson"
    model = (PoissonRegressor if poisson else LogisticRegression)(
        warm_start=True, max_iter=MAX_ITER
    )
    path = []
    for lam in problem.lams[::-1].tolist():
        model.set_params(**({"alpha": lam / len(y)} if poisson else {"C": 1 / lam})).fit(X, y)
        path.append((model.intercept_, model.coef_.reshape(-1, X.shape[1]).T))
    return path[::-1]


def _loss(family: str, eta: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if family == "softmax":
        return functional.cross_entropy(eta, y, reduction="sum")
    cumulant = functional.softplus(eta) if family == "logistic" else eta.exp()
    return (cumulant - y[:, None] * eta).sum()
