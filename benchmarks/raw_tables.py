"""First calls on raw tables, each in a fresh process, beside pipelines that encode them.

    python -m benchmarks.raw_tables [--sets flights insteval ames credit mcycle]

The tables are in the folder `real` of JAXREG_DATA. Integer codes are cast to categories. Reading
the file and the imports are not timed, and encoding is.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import linear_model
from sklearn.compose import ColumnTransformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxreg
from benchmarks import first_calls
from benchmarks.datasets import DATA_VARIABLE

FOLDS = 5
MGCV = Path(__file__).parents[1] / "tests" / "tables" / "mgcv" / "mcycle.json"


class Job(NamedTuple):
    X: pd.DataFrame
    y: pd.Series
    options: dict[str, Any]

    @property
    def folds(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self.y)) % FOLDS


def load(name: str) -> Job:
    folder = Path(os.environ[DATA_VARIABLE], "real")
    if name == "mcycle":
        table = pd.read_csv(folder / "mcycle.csv")
        return Job(table[["times"]], table.accel, {"terms": [jaxreg.Smooth("times")]})
    table = pd.read_csv(folder / f"{name}.csv.xz", keep_default_na=name != "ames")
    if name == "flights":
        X = table.drop(columns="late").astype({"month": "category", "hour": "category"})
        return Job(X.assign(distance=X.distance / 1000), table.late, {"family": "logistic"})
    if name == "insteval":
        return Job(table.drop(columns="y").astype("category"), table.y, {})
    if name == "ames":
        return Job(
            table.drop(columns="Sale_Price"), np.log(table.Sale_Price), {"standardize": True}
        )
    options = {"family": "logistic", "standardize": True, "missing": "mean"}
    return Job(table.drop(columns="Status"), table.Status, options)


def encoder(job: Job) -> ColumnTransformer:
    """scikit-learn's way to the same features, in another order."""
    numbers = job.X.select_dtypes("number").columns.tolist()
    levels = [name for name in job.X.columns if name not in numbers]
    steps = [("levels", OneHotEncoder(), levels), ("numbers", "passthrough", numbers)]
    if job.options.get("standardize"):
        steps[1] = "numbers", make_pipeline(SimpleImputer(), StandardScaler()), numbers
    if job.options.get("missing"):
        steps.append(("gaps", MissingIndicator(), numbers))
    return ColumnTransformer(steps, sparse_threshold=float(len(job.X) > 10_000))


def pipeline_gap(job: Job, fit: jaxreg.Fit) -> float:
    """The greatest difference in η from scikit-learn's pipeline at the same λ."""
    model: Any = linear_model.Ridge(fit.lam)
    if fit.classes is not None:
        model = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
        model.set_params(**{"alpha": fit.lam} if hasattr(model, "alpha") else {"C": 1 / fit.lam})
    pipeline = make_pipeline(encoder(job), model).fit(job.X, job.y)
    eta = (pipeline.predict if fit.classes is None else pipeline.decision_function)(job.X)
    return float(np.abs(eta - fit.decision_function(job.X)).max())


def loss_at(job: Job, lam: float) -> Callable[[], float]:
    given = {"cv": job.folds, "refit": False, **job.options}
    return lambda: jaxreg.cross_validate(job.X, job.y, [lam], **given).mean_loss[0]


def from_table(job: Job) -> Callable[[], float]:
    result = jaxreg.cross_validate(job.X, job.y, cv=job.folds, **job.options)

    def checked() -> float:
        if len(job.X) < 10_000 and (gap := pipeline_gap(job, result.best)) > 1e-5:
            raise RuntimeError(f"η is {gap:.0e} from that of scikit-learn's pipeline.")
        return loss_at(job, result.best_lam)()

    return checked


def from_sparse(job: Job) -> Callable[[], float]:
    """Its X has been encoded before the clock starts."""
    return loss_at(job, jaxreg.cross_validate(job.X, job.y, cv=job.folds).best_lam)


def tuned(job: Job) -> Callable[[], float]:
    result = jaxreg.tune_penalties(job.X, job.y, cv=job.folds, **job.options)
    return lambda: result.mean_loss


def nested_smooth(job: Job) -> Callable[[], float]:
    """On mgcv's folds, with λ chosen from each one's training rows."""
    folds, errors = np.arange(len(job.y)) % FOLDS, []
    for train in (folds != k for k in range(FOLDS)):
        fit = jaxreg.cross_validate(job.X[train], job.y[train], cv="loo", **job.options).best
        errors.extend((fit.predict(job.X[~train]) - job.y[~train]) ** 2)
    return lambda: float(np.mean(errors))


def mgcv(job: Job) -> Callable[[], float]:
    return lambda: json.loads(MGCV.read_text())["REML"]


def scikit_learn(job: Job) -> Callable[[], float]:
    model = linear_model.LogisticRegressionCV(
        l1_ratios=(0.0,),
        cv=PredefinedSplit(job.folds),
        scoring="neg_log_loss",
        max_iter=1000,
        n_jobs=-1,
        use_legacy_attributes=False,
    )
    make_pipeline(encoder(job), model).fit(job.X, job.y)
    return loss_at(job, 1 / model.C_)


def glum(job: Job) -> Callable[[], float]:
    """On scikit-learn's ten λ. Its alpha is per row."""
    from glum import GeneralizedLinearRegressorCV

    rows = len(job.y) * (FOLDS - 1) / FOLDS
    text = job.X.select_dtypes(exclude="number").columns
    model = GeneralizedLinearRegressorCV(
        family="binomial",
        l1_ratio=0,
        alphas=np.logspace(4, -4, 10) / rows,
        cv=PredefinedSplit(job.folds),
    )
    model.fit(job.X.astype(dict.fromkeys(text, "category")), job.y.astype(float))
    return loss_at(job, model.alpha_ * rows)


CONTESTANTS: dict[str, dict[str, first_calls.Contestant]] = {
    "flights": {"jaxreg": from_table, "scikit-learn, every core": scikit_learn, "glum": glum},
    "insteval": {
        "jaxreg": from_table,
        "from a sparse matrix": from_sparse,
        "a λ per column": tuned,
    },
    "ames": {"jaxreg": from_table},
    "credit": {"jaxreg": from_table},
    "mcycle": {"jaxreg, five searches": nested_smooth, "mgcv, as stored": mgcv},
}


def prepared(name: str, label: str) -> Job:
    job = load(name)
    if CONTESTANTS[name][label] is from_sparse:
        return job._replace(X=encoder(job).fit_transform(job.X))
    return job


if __name__ == "__main__":
    if os.environ.get(DATA_VARIABLE):
        first_calls.main(__spec__.name, CONTESTANTS, prepared)
    else:
        print(f"Skipped: set {DATA_VARIABLE} to the folder of reference data.")
