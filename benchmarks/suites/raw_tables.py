"""Tables as they are read, with integer codes cast to categories. Encoding them is timed."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxreg
from benchmarks.case import Answer, Case, Contender, Problem, Suite, Target, faster, require
from benchmarks.contenders import optional, ours, scikit
from benchmarks.data import FOLDS, data_file, interleaved_folds

MGCV = Path(__file__).parents[2] / "tests" / "tables" / "mgcv" / "mcycle.json"
DENSE_ROWS = 10_000  # With more, scikit-learn's features are sparse, and its ridge is inexact.
CURVES = ("Seniority", "Age", "Expenses", "Income", "Assets", "Amount", "Price")


def _read(name: str, quick: bool) -> Any:
    path = data_file(f"real/{name}.csv" + ".xz" * (name != "mcycle"))
    table = require("pandas").read_csv(path, keep_default_na=name != "ames")
    return table.sample(300, random_state=0) if quick and len(table) > 300 else table


def _problem(family: str, X: Any, y: Any, **options: Any) -> Problem:
    folds = np.random.default_rng(0).permutation(len(y)) % FOLDS
    return Problem(family, X, y, folds, options=options)


def load(name: str, quick: bool = False) -> Problem:
    table = _read(name, quick)
    if name == "flights":
        X = table.drop(columns="late").astype({"month": "category", "hour": "category"})
        return _problem("logistic", X.assign(distance=X.distance / 1000), table.late)
    if name == "insteval":
        return _problem("linear", table.drop(columns="y").astype("category"), table.y)
    if name == "ames":
        y = np.log(table.pop("Sale_Price"))
        return _problem("linear", table, y, standardize=True)
    if name == "credit":
        y = table.pop("Status")
        return _problem("logistic", table, y, standardize=True, missing="mean")
    problem = _problem("linear", table[["times"]], table.accel, terms=[jaxreg.Smooth("times")])
    return problem._replace(folds=interleaved_folds(len(table)))  # They are mgcv's.


def _encoder(problem: Problem) -> ColumnTransformer:
    """scikit-learn's way to the same features, in another order."""
    numbers = problem.X.select_dtypes("number").columns.tolist()
    levels = [name for name in problem.X.columns if name not in numbers]
    steps = [("levels", OneHotEncoder(), levels), ("numbers", "passthrough", numbers)]
    if problem.options.get("standardize"):
        steps[1] = "numbers", make_pipeline(SimpleImputer(), StandardScaler()), numbers
    if problem.options.get("missing"):
        steps.append(("gaps", MissingIndicator(), numbers))
    return ColumnTransformer(steps, sparse_threshold=float(len(problem.X) > DENSE_ROWS))


def encoded(problem: Problem) -> Problem:
    return problem._replace(X=_encoder(problem).fit_transform(problem.X))


def pipeline_gap(problem: Problem, fit: jaxreg.Fit) -> float:
    """The greatest difference in η from scikit-learn's pipeline at the same λ."""
    linear = problem.family == "linear"
    model = Ridge(fit.lam) if linear else scikit.logistic(fit.lam, solver="newton-cholesky")
    pipeline = make_pipeline(_encoder(problem), model.set_params(tol=1e-12))
    pipeline.fit(problem.X, problem.y)
    eta = (pipeline.predict if linear else pipeline.decision_function)(problem.X)
    return float(np.abs(eta - fit.decision_function(problem.X)).max())


def their_pipeline(problem: Problem) -> Answer:
    model = scikit.logistic_cv(cv=problem.splits(), max_iter=1000, n_jobs=-1)
    make_pipeline(_encoder(problem), model).fit(problem.X, problem.y)
    return Answer(1 / model.C_)


def check_mgcv(problem: Problem, answer: Answer) -> dict[str, float]:
    return {"over_mgcv": answer.figures["loss"] / json.loads(MGCV.read_text())["REML"]}


def _case(name: str, others: dict[str, Contender], *targets: Target, **rest: Any) -> Case:
    contenders = {"jaxreg": ours.SEARCH, **others}
    case = Case(
        name, partial(load, name), contenders, ours.check_choice, targets, 1e-5, warm_calls=0
    )
    return case._replace(**rest)


_AS_PIPELINE = partial(ours.check_choice, error=pipeline_gap)
_PIPELINES = {
    "sklearn": scikit.contender(their_pipeline),
    "glum": Contender(partial(optional.glum_search, family="binomial"), ("glum",)),
}
TABLES = Suite(
    "tables",
    "the first call on a raw table",
    2,
    [
        _case("flights", _PIPELINES, faster(2), Target("1 GB", "peak_bytes", 1e9)),
        _case(
            "insteval",
            {"jaxreg-sparse": ours.SEARCH._replace(prepare=encoded)},
            faster(1, of="jaxreg-sparse", label="as fast as from a sparse matrix"),
        ),
        _case(
            "insteval-tuned",
            {"jaxreg": ours.TUNE, "jaxreg-one-lam": ours.SEARCH},
            Target("a lower loss", "loss", 1, of="jaxreg-one-lam"),
            data=partial(load, "insteval"),
        ),
        *(
            _case(name, {}, Target("η within 10⁻⁵", "error", 1e-5), check=_AS_PIPELINE)
            for name in ("ames", "credit")
        ),
        _case(
            "mcycle",
            {"jaxreg": ours.NESTED},
            Target("mgcv's loss + 3%", "over_mgcv", 1.03),
            check=check_mgcv,
        ),
    ],
    ("ours", "peer", "speed-up", "others", "losses", "memory"),
)


def additive_credit(quick: bool) -> Problem:
    """The complete rows, with seven curves, four columns of levels and two plain numbers."""
    table = _read("credit", quick).dropna()
    terms = [jaxreg.Smooth(name) for name in CURVES[: 2 if quick else None]]
    return _problem("logistic", table.drop(columns="Status"), table.Status, terms=terms)


ADDITIVE = Suite(
    "additive",
    "an additive logistic model, tuned by folds, warm",
    0.5,
    [
        Case(
            "credit",
            additive_credit,
            {"jaxreg": ours.TUNE, "jaxreg-one-lam": ours.SEARCH},
            ours.check_choice,
            (Target("0.4 s", "seconds", 0.4), Target("a lower loss", "loss", 1, "jaxreg-one-lam")),
        )
    ],
    ("ours", "first", "others", "losses"),
    clock="seconds",
)
