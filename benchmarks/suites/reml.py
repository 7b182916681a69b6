"""λ by restricted marginal likelihood, beside R's mgcv and lme4 on the same models."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

import jaxreg
from benchmarks.case import Answer, Case, Contender, Problem, Suite, Target, faster, require
from benchmarks.contenders import optional
from benchmarks.suites import raw_tables

LEVEL = 0.95


def credit(quick: bool) -> Problem:
    problem = raw_tables.additive_credit(quick)
    curves = [term.column for term in problem.options["terms"]]
    free = [name for name in problem.X.select_dtypes("number") if name not in curves]
    options = problem.options | {"penalty_factor": dict.fromkeys(free, 0)}
    return problem._replace(y=(problem.y == "bad") * 1, options=options)


def insteval(quick: bool) -> Problem:
    problem = raw_tables.load("insteval", quick)
    X = problem.X[["s", "d", "dept"]].assign(service=problem.X.service.astype(int))
    return problem._replace(X=X, options={"penalty_factor": {"service": 0}})


def _true_eta(family: str, X: Any) -> np.ndarray:
    """Gu and Wahba's three curves, and a fourth column that does nothing."""
    a, b, c = (X[name].to_numpy() for name in "abc")
    bumps = 0.2 * c**11 * (10 * (1 - c)) ** 6 + 10 * (10 * c) ** 3 * (1 - c) ** 10
    eta = 2 * np.sin(np.pi * a) + np.exp(2 * b) + bumps
    return {"linear": eta, "logistic": (eta - 8) / 3, "poisson": eta / 7}[family]


def simulated(family: str, rows: int, quick: bool) -> Problem:
    """Many data sets, one after another. `folds` says which each row is in."""
    rng, sets = np.random.default_rng(0), 2 if quick else 50
    X = require("pandas").DataFrame(rng.uniform(size=(sets * rows, 4)), columns=list("abcd"))
    eta = _true_eta(family, X)
    if family == "linear":
        y = rng.normal(eta, 2)
    else:
        y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, expit(eta))
    terms = [jaxreg.Smooth(name) for name in X]
    return Problem(family, X, y, np.arange(len(y)) // rows, options={"terms": terms})


def _sets(problem: Problem, many: bool) -> np.ndarray:
    return problem.folds if many else np.zeros(len(problem.y), int)


def by_reml(problem: Problem, many: bool = False) -> Answer:
    family, X, y, _, _, options = problem
    sets = _sets(problem, many)
    tune = partial(jaxreg.tune_penalties, cv="reml", family=family, **options)
    found = [tune(X[sets == k], y[sets == k]) for k in np.unique(sets)] if many else [tune(X, y)]
    return Answer(model=found, figures={"converged": all(tuned.converged for tuned in found)})


def in_r(function: str, problem: Problem, many: bool = False) -> Answer:
    """The same terms: P-splines of the same size, random levels, and free numbers."""
    sizes = {term.column: term.size for term in problem.options.get("terms", ())}
    table, terms = problem.X.assign(y=np.asarray(problem.y), set=_sets(problem, many)), []
    for name in problem.X:
        if name in sizes:
            terms.append(f"s({name}, bs = 'ps', k = {sizes[name]})")
        elif name in problem.X.select_dtypes("number"):
            terms.append(name)
        else:
            table[name] = "level " + table[name].astype(str)
            terms.append(f"(1 | {name})" if function == "lmer" else f"s({name}, bs = 're')")
    return optional.reml(function, problem.family, table, "y ~ " + " + ".join(terms))


def _eta(problem: Problem, answer: Answer, many: bool) -> np.ndarray:
    if isinstance(answer.model, np.ndarray):
        return answer.model
    sets, fits = _sets(problem, many), (tuned.best for tuned in answer.model)
    return np.concatenate(
        [fit.decision_function(problem.X[sets == k]) for k, fit in enumerate(fits)]
    )


def check_deviance(problem: Problem, answer: Answer) -> dict[str, float]:
    """That of the training rows, which moves with every λ."""
    eta, y = _eta(problem, answer, False), np.asarray(problem.y)
    each = (eta - y) ** 2 if problem.family == "linear" else 2 * (np.logaddexp(0, eta) - y * eta)
    return {"loss": each.sum(), "minus_loss": -each.sum()}


def check_curves(problem: Problem, answer: Answer) -> dict[str, float]:
    """η's mean squared error, and how often jaxreg's pointwise bands hold the true mean."""
    family, X, y, sets, *_ = problem
    truth = _true_eta(family, X)
    found = {"new_loss": np.mean((_eta(problem, answer, True) - truth) ** 2)}
    if isinstance(answer.model, list):
        mean = {"linear": np.asarray, "logistic": expit, "poisson": np.exp}[family](truth)
        low, high = np.hstack(
            [
                jaxreg.standard_errors(tuned, X[rows], y[rows]).interval_at(X[rows], LEVEL)
                for tuned, rows in zip(answer.model, sets == np.unique(sets)[:, None], strict=True)
            ]
        )
        covered = np.mean((low <= mean) & (mean <= high))
        found |= {"coverage": covered, "off_centre": abs(covered - 0.94)}
    return found


def _same_answer(peer: str) -> tuple[Target, ...]:
    """The deviance is within 10⁻⁴ of the peer's, from above and from below."""
    return (
        Target(f"deviance at most {peer}'s", "loss", 1 + 1e-4, peer),
        Target(f"at least {peer}'s", "minus_loss", 1 - 1e-4, peer),
    )


def _simulation(family: str, rows: int) -> Case:
    contenders = {
        "jaxreg": Contender(partial(by_reml, many=True)),
        "gam": Contender(partial(in_r, "gam", many=True)),
    }
    targets = (
        Target("mgcv's error + 3%", "new_loss", 1.03, "gam"),
        Target("bands cover 90 to 98%", "off_centre", 0.04),
    )
    data = partial(simulated, family, rows)
    return Case(f"curves-{family}", data, contenders, check_curves, targets, warm_calls=0)


_OURS = {"jaxreg": Contender(by_reml, compiles=True)}
REML = Suite(
    "reml",
    "additive and mixed models by REML, warm",
    3,
    [
        Case(
            "credit",
            credit,
            _OURS | {name: Contender(partial(in_r, name)) for name in ("bam", "gam")},
            check_deviance,
            (faster(1.3, "seconds", "bam"), *_same_answer("gam")),
        ),
        Case(
            "insteval",
            insteval,
            _OURS | {"lmer": Contender(partial(in_r, "lmer"))},
            check_deviance,
            (faster(2, "seconds", "lmer"), *_same_answer("lmer")),
            warm_calls=1,
        ),
        _simulation("linear", 200),
        _simulation("poisson", 200),
        _simulation("logistic", 400),
    ],
    ("ours", "peer", "speed-up", "others", "deviances", "curve errors", "coverage"),
    clock="seconds",
)
