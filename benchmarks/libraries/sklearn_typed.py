"""scikit-learn's own search for each family, on the grid that a user would give it."""

import numpy as np
from scipy.sparse import issparse
from sklearn.linear_model import LogisticRegressionCV, PoissonRegressor, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

from benchmarks.libraries.sklearn_glm import version as version
from benchmarks.problem import Answer, Problem


def run(problem: Problem, standardize: bool, n_jobs: int | None = None) -> Answer:
    X, y, splits = scale(problem.X) if standardize else problem.X, problem.y, problem.splits()
    if problem.family == "linear":
        count, cv = (13, splits) if issparse(X) else (61, None)
        model = RidgeCV(np.logspace(-6, 6, count), cv=cv).fit(X, y)
        lam = model.alpha_
    elif problem.family == "poisson":
        rows = len(splits[0][0])  # Its alpha is per row.
        search = GridSearchCV(
            PoissonRegressor(solver="newton-cholesky"),
            {"alpha": np.logspace(-4, 4, 10) / rows},
            scoring="neg_mean_poisson_deviance",
            cv=splits,
            n_jobs=n_jobs,
        )
        model = search.fit(X, y).best_estimator_
        lam = model.alpha * rows
    else:
        model = LogisticRegressionCV(
            l1_ratios=(0.0,),
            cv=splits,
            scoring="neg_log_loss",
            max_iter=1000,
            n_jobs=n_jobs,
            use_legacy_attributes=False,
        ).fit(X, y)
        lam = 1 / model.C_
    return Answer(lam, lambda: model.coef_.T)
