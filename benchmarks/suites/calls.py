"""Warm calls that are over in milliseconds, with each library at its defaults."""

import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import linear_model

import jaxreg
from benchmarks.case import Answer, Case, Contender, Problem, Suite, faster, require
from benchmarks.contenders import scikit
from benchmarks.reference import coefficient_error
from jaxreg import estimators

CALLS = 200
COLUMNS, NUMBERS = 320, 40


def small_sets(family: str, quick: bool) -> list[Problem]:
    rng, sets = np.random.default_rng(0), []
    for X in rng.standard_normal((2 if quick else CALLS + 1, 200, 27)):
        eta = X @ rng.normal(0, 0.3, 27)
        y, labels = eta + rng.standard_normal(200), eta + rng.logistic(size=200) > 0
        sets.append(Problem(family, X, y if family == "linear" else labels))
    return sets


def our_next(call: Callable, sets: Iterator[Problem]) -> Answer:
    problem = next(sets)
    found = call(problem.X, problem.y, family=problem.family)
    fit = getattr(found, "best", found)
    return Answer(fit.lam, lambda: fit.coef, problem)


def their_next(model: Any, sets: Iterator[Problem]) -> Answer:
    problem = next(sets)
    model.fit(problem.X, problem.y)
    return Answer(1 / getattr(model, "C_", 1), lambda: model.coef_, problem)


def check_last(sets: list[Problem], answer: Answer) -> dict[str, float]:
    """The answer's `model` is the data set that it fitted last."""
    return {"error": coefficient_error(answer.model, [answer.lam], answer.coef())}


def _loop(name: str, family: str, call: Callable, model: Any, times: float) -> Case:
    contenders = {
        "jaxreg": Contender(partial(our_next, call), (), itertools.cycle),
        "sklearn": Contender(partial(their_next, model), ("sklearn",), itertools.cycle),
    }
    data, targets = partial(small_sets, family), (faster(times, "seconds"),)
    return Case(name, data, contenders, check_last, targets, warm_calls=CALLS)


LOOPS = Suite(
    "loops",
    "a warm loop over new data sets of 200 × 27",
    0.5,
    [
        _loop("fit-linear", "linear", jaxreg.fit, linear_model.Ridge(), 0.5),
        _loop("fit-logistic", "logistic", jaxreg.fit, linear_model.LogisticRegression(), 0.5),
        _loop("search-logistic", "logistic", jaxreg.cross_validate, scikit.logistic_cv(), 5),
    ],
    ("ours", "peer", "speed-up"),
    clock="seconds",
)


class Frame(NamedTuple):
    X: Any
    y: np.ndarray
    model: str  # Its name in both libraries.


def frame(library: str, flags: bool, model: str, quick: bool) -> Frame:
    """Numbers alone, or a few beside the flags that one-hot encoding gives."""
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal((NUMBERS + 5, 100) if quick else (COLUMNS, 1000))
    columns = {f"x{j}": x > 1 if flags and j >= NUMBERS else x for j, x in enumerate(numbers)}
    return Frame(require(library).DataFrame(columns), rng.integers(2, size=numbers.shape[1]), model)


def _predictor(fitted: Any, data: Frame) -> Callable[[], Answer]:
    predict, row = fitted.predict if data.model == "Ridge" else fitted.predict_proba, data.X[:1]
    return lambda: Answer(model=predict(row))


def our_predictor(data: Frame, bare: bool = False) -> Callable[[], Answer]:
    estimator = getattr(estimators, data.model)().fit(data.X, data.y)
    return _predictor(estimator.result_ if bare else estimator, data)


def their_predictor(data: Frame) -> Callable[[], Answer]:
    settings = {} if data.model == "Ridge" else {"solver": "newton-cholesky", "tol": 1e-10}
    return _predictor(getattr(linear_model, data.model)(**settings).fit(data.X, data.y), data)


def check_prediction(data: Frame, answer: Answer) -> dict[str, float]:
    return {"error": np.abs(answer.model - their_predictor(data)().model).max()}


_PREDICTORS = {
    "jaxreg": Contender(operator.call, prepare=our_predictor),
    "jaxreg-Fit": Contender(operator.call, prepare=partial(our_predictor, bare=True)),
    "sklearn": scikit.chosen_by(their_predictor),
}
PREDICT = Suite(
    "predict",
    "one row of a 320-column frame, warm",
    1,
    [
        Case(
            f"{library}-{'mixed' if flags else 'floats'}-{label}",
            partial(frame, library, flags, model),
            _PREDICTORS,
            check_prediction,
            (faster(1, "seconds"),),
            tolerance=1e-5,
            warm_calls=CALLS,
        )
        for library, flags in [("pandas", False), ("pandas", True), ("polars", True)]
        for label, model in [("ridge", "Ridge"), ("logistic", "LogisticRegression")]
    ],
    ("ours", "peer", "speed-up", "others"),
    clock="seconds",
)
