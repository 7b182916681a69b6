"""scikit-learn on PyTorch tensors, through the array API. The transfer is part of the call.

It takes `LogisticRegressionCV`'s steps by hand, since older versions of that cannot use a card.
"""

import numpy as np
import sklearn
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from benchmarks.problem import Answer, Problem

LAMS, MAX_ITER = np.logspace(4, -4, 10), 1000


def version() -> str:
    return sklearn.__version__


def run(problem: Problem, device: str) -> Answer:
    sklearn.set_config(array_api_dispatch=True, assume_finite=True)
    X, y = (torch.as_tensor(array, device=device) for array in (problem.X, problem.y))
    loss = np.zeros(len(LAMS))
    for train, test in problem.splits():
        model, rows = LogisticRegression(warm_start=True, max_iter=MAX_ITER), (X[train], y[train])
        for i, lam in enumerate(LAMS.tolist()):
            model.set_params(C=1 / lam).fit(*rows)
            loss[i] += float(_loss(X[test] @ model.coef_.T + model.intercept_, y[test])) / len(y)
    best = loss.argmin()
    model = LogisticRegression(C=1 / LAMS[best], max_iter=MAX_ITER).fit(X, y)
    coef = model.coef_.cpu().numpy().T
    return Answer(LAMS[best], lambda: coef, checks=lambda: {"loss": loss[best]})


def _loss(eta: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if eta.shape[1] > 1:
        return functional.cross_entropy(eta, y, reduction="sum")
    return (functional.softplus(eta) - y[:, None] * eta).sum()
