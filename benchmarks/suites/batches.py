"""Many data sets in one call, and nested validation, each beside a loop."""

import runpy
from functools import partial

import numpy as np
from joblib import Parallel, delayed
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import jaxreg
from benchmarks.case import BASE, Answer, Case, Contender, Problem, Suite, Target, faster
from benchmarks.contenders import scikit
from benchmarks.data import FOLDS, Shape, data_file, generate, real_set

CHECKED = 576  # Of more data sets than this, the others are not checked.


def searchlight(copies: int, quick: bool) -> Problem:
    """Each further copy has a little noise of its own."""
    job = runpy.run_path(str(data_file("../real.py")))["searchlight"]()
    X = job.X[200:204] if quick else job.X
    noise = np.random.default_rng(0).uniform(0.98, 1.02, (copies - 1, *X.shape))
    return Problem(job.family, np.concatenate([X, *(X * noise)]), job.y, job.folds)


def layers(quick: bool) -> Problem:
    """Twelve views of one set of embeddings, with less noise in each."""
    base, rng = generate(Shape("softmax", 2000, 768, 10), quick), np.random.default_rng(0)
    levels = np.geomspace(3, 0.1, 2 if quick else 12)
    X = np.stack([base.X + level * rng.standard_normal(base.X.shape) for level in levels])
    return base._replace(X=X.astype(np.float32), lams=None)


def in_one_call(problem: Problem, **options: object) -> Answer:
    batch = jaxreg.cross_validate(problem.X, problem.y, batch_axis=0, **problem.keywords, **options)
    return Answer(batch.best_lam, figures={"converged": batch.converged.all()})


def our_loop(problem: Problem) -> Answer:
    results = [jaxreg.cross_validate(X, problem.y, **problem.keywords) for X in problem.X]
    return Answer(np.array([result.best_lam for result in results]))


def their_loop(problem: Problem) -> Answer:
    each = (delayed(scikit.own_grid)(problem._replace(X=X)) for X in problem.X)
    return Answer(np.array([answer.lam for answer in Parallel(n_jobs=2)(each)]))


def check_each(problem: Problem, answer: Answer) -> dict:
    """Each data set's loss at its λ, by a call of its own."""
    pairs = zip(problem.X[:CHECKED], answer.lam, strict=False)
    options = problem.keywords | {"refit": False}
    losses = [
        jaxreg.cross_validate(X, problem.y, [lam], **options).mean_loss[0] for X, lam in pairs
    ]
    return {"loss": np.mean(losses), "losses": np.round(losses, 6)}


def _each_as_good(ours: dict, theirs: dict) -> bool:
    return bool(np.all(np.array(ours["losses"]) <= 1.02 * np.array(theirs["losses"])))


def nested(problem: Problem) -> Answer:
    options = problem.keywords | {"cv": FOLDS, "outer_cv": problem.folds}
    result = jaxreg.cross_validate(problem.X, problem.y, **options)
    return Answer(figures={"loss": result.test_loss.mean(), "converged": result.converged.all()})


def our_nested_loop(problem: Problem) -> Answer:
    """Like the one call, it ends with a search on all the rows."""
    (X, y), options, losses = problem[1:3], problem.keywords | {"cv": FOLDS}, []
    for train, test in problem.splits():
        fit = jaxreg.cross_validate(X[train], y[train], **options).best
        losses.append(log_loss(y[test], fit.predict_proba(X[test]), labels=fit.classes))
    jaxreg.cross_validate(X, y, **options)
    return Answer(figures={"loss": np.mean(losses)})


def _their_split(problem: Problem, train: np.ndarray, test: np.ndarray) -> float:
    scale = bool(problem.options.get("standardize"))
    X, y = (
        StandardScaler(with_mean=scale, with_std=scale).fit(problem.X[train]).transform(problem.X),
        problem.y,
    )
    model = scikit.logistic_cv(cv=FOLDS, max_iter=1000).fit(X[train], y[train])
    return log_loss(y[test], model.predict_proba(X[test]), labels=model.classes_)


def their_nested_loop(problem: Problem) -> Answer:
    splits = [*problem.splits(), (np.arange(len(problem.y)),) * 2]
    losses = Parallel(n_jobs=2)(delayed(_their_split)(problem, *split) for split in splits)
    return Answer(figures={"loss": np.mean(losses[:-1])})


_BATCH, _LOOP = Contender(in_one_call, compiles=True), Contender(our_loop)
_THEIRS = scikit.contender(their_loop)
_AS_A_LOOP = faster(1, of="jaxreg-loop", label="no slower than a loop")
_NESTED = {
    "jaxreg": Contender(nested, compiles=True),
    "jaxreg-loop": Contender(our_nested_loop),
    "sklearn": scikit.contender(their_nested_loop),
}
BATCHES = Suite(
    "batches",
    "many data sets, and nested validation: the first call",
    8,
    [
        Case(
            "searchlight",
            partial(searchlight, 1),
            {
                "jaxreg": _BATCH,
                "sklearn": _THEIRS,
            },
            check_each,
            (faster(15), Target("each loss within 2%", "loss", 1.02, "", admits=_each_as_good)),
            warm_calls=1,
            slower={
                "jaxreg-loop": _LOOP,
                "jaxreg-compiled": Contender(partial(in_one_call, jit=True), compiles=True),
            },
        ),
        Case(
            "searchlight-tenfold",
            partial(searchlight, 10),
            {"jaxreg": _BATCH},
            check_each,
            (Target("10× the time", "first_seconds", 10, BASE),),
            warm_calls=0,
            base="searchlight",
        ),
        Case(
            "layers",
            layers,
            {"jaxreg": _BATCH, "jaxreg-loop": _LOOP, "sklearn": _THEIRS},
            check_each,
            (_AS_A_LOOP,),
            warm_calls=0,
        ),
        *(
            Case(
                f"nested-{name}",
                partial(real_set, name),
                _NESTED,
                None,
                (_AS_A_LOOP,),
                warm_calls=0,
            )
            for name in ("leukemia", "digits")
        ),
    ],
    ("ours", "peer", "speed-up", "others", "loss", "memory"),
)
