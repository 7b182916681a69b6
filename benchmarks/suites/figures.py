"""Figures in the manual that are not times."""

from functools import partial

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxreg
from benchmarks.case import Answer, Case, Contender, Problem, Suite
from benchmarks.contenders import ours
from benchmarks.data import data_file

LAMS = np.logspace(-2, 4, 13)


def cancer(quick: bool) -> Problem:
    X, y = load_breast_cancer(return_X_y=True)
    rows = slice(None, None, 20 if quick else 1)
    return Problem("logistic", scale(X[rows]), y[rows])


def five_factors(family: str, rows: int, columns: int, quick: bool) -> Problem:
    """Noisy columns around five hidden factors, which also drive y."""
    rows, columns = (rows // 5, columns // 5) if quick else (rows, columns)
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((rows, 5))
    X = rng.standard_normal((rows, columns)) + hidden @ rng.normal(0, 0.3, (5, columns))
    signal = hidden.sum(axis=1) / np.sqrt(5)
    if family == "logistic":
        return Problem(family, X, 3 * signal + rng.logistic(size=rows) > 0)
    return Problem(family, X, rng.poisson(np.exp(0.5 + 0.7 * signal)))


def alo_error(problem: Problem) -> Answer:
    exact, rough = (
        jaxreg.cross_validate(problem.X, problem.y, LAMS, cv=cv, family=problem.family, refit=False)
        for cv in ("loo", "alo")
    )
    error = rough.mean_loss / exact.mean_loss - 1
    best, worst = exact.mean_loss.argmin(), np.abs(error).argmax()
    figures = {
        "converged": exact.converged.all() and rough.converged.all(),
        "error_at_best": error[best],
        "worst": (error[worst], LAMS[worst]),
        "lams": (exact.best_lam, rough.best_lam),
        "regret": exact.mean_loss[rough.mean_loss.argmin()] / exact.mean_loss[best] - 1,
    }
    return Answer(figures=figures)


_ALO_DATA = {"logistic-cancer": cancer} | {
    f"{family}-{rows}x{columns}": partial(five_factors, family, rows, columns)
    for family in ("logistic", "poisson")
    for rows, columns in [(400, 20), (100, 50), (80, 400)]
}
ALO = Suite(
    "alo",
    'the error of cv="alo" against exact leave-one-out',
    1,
    [
        Case(k, data, {"jaxreg": Contender(alo_error)}, warm_calls=0)
        for k, data in _ALO_DATA.items()
    ],
    ("alo error", "alo worst", "alo lams", "alo regret"),
    clock="seconds",
)


def gasoline(smooth: bool, quick: bool) -> Problem:
    """Octane numbers and spectra from 900 to 1,700 nm. Each of the 60 samples is a fold."""
    table = np.loadtxt(data_file("gasoline.csv"), delimiter=",", skiprows=1)
    table = table[:10, ::20] if quick else table
    X, y = table[:, 1:], table[:, 0]
    options = {"penalty_matrix": jaxreg.difference_penalty(X.shape[1])} if smooth else {}
    return Problem("linear", X, y, np.arange(len(y)), options=options)


def spectrum(problem: Problem, answer: Answer) -> dict:
    """The error, and for the picture the coefficients of the fit on all samples."""
    coef = ours.cross_validate(problem._replace(folds=None)).model.best.coef
    return {"rmse": answer.figures["loss"] ** 0.5, "coef": coef.round(5)}


SPECTRA = Suite(
    "spectra",
    "a second-difference penalty beside plain ridge",
    0.5,
    [
        Case(name, partial(gasoline, smooth), {"jaxreg": ours.NESTED}, spectrum, warm_calls=0)
        for name, smooth in [("ridge", False), ("second-differences", True)]
    ],
    ("rmse",),
    clock="seconds",
)
