"""A given grid of λ, cross-validated on given folds, and fitted on all rows."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse
import sklearn.datasets
from sklearn.preprocessing import normalize, scale

from benchmarks.case import ACCURACY, Case, Problem, Suite, Target, faster
from benchmarks.contenders import optional, ours, scikit
from benchmarks.data import Shape, data_file, generate, interleaved_folds
from benchmarks.reference import check_grid

SHAPES = {
    "ridge-tall": Shape("linear", 100_000, 500, 1, 100, (1e-1, 1e6)),
    "ridge-wide": Shape("linear", 1_000, 20_000, 1, 100, (1e0, 1e7)),
    "ridge-targets": Shape("linear", 4_000, 1_000, 2_000, 20, (1e0, 1e6)),
    "logistic-tall": Shape("logistic", 50_000, 200, 1, 100, (1e-2, 1e5)),
    "logistic-wide": Shape("logistic", 500, 20_000, 1, 100, (1e0, 1e6)),
    "softmax-probe": Shape("softmax", 20_000, 256, 10, 20, (1e-1, 1e5)),
    "poisson-tall": Shape("poisson", 50_000, 200, 1, 100, (1e-2, 1e5)),
}
MEDIUM = Shape("logistic", 10_000, 100, 1, 50, (1e-2, 1e5))

_glm = partial(scikit.contender, scikit.glm_grid)
PEERS = {
    "sklearn-ridgecv-eigen": scikit.contender(scikit.ridge_grid, mode="eigen"),
    "sklearn-ridgecv-svd": scikit.contender(scikit.ridge_grid, mode="svd"),
    "sklearn-newton-cholesky": _glm(solver="newton-cholesky"),
    "sklearn-newton-cholesky-tight": _glm(solver="newton-cholesky", tol=1e-8),
    "sklearn-newton-cg": _glm(solver="newton-cg"),
    "sklearn-newton-cg-tight": _glm(solver="newton-cg", tol=1e-9, n_jobs=-1),
    "sklearn-lbfgs": _glm(solver="lbfgs"),
    "sklearn-lbfgs-parallel": _glm(solver="lbfgs", n_jobs=-1),
    "sklearn-lbfgs-tight": _glm(solver="lbfgs", tol=1e-12, n_jobs=-1),
    "sklearn-sag-tight": _glm(solver="sag", tol=1e-7, n_jobs=-1),
    "himalaya": optional.HIMALAYA,
    "glum": optional.GLUM,
    "glmnet": optional.GLMNET,
    "adelie": optional.ADELIE,
}


def _case(name: str, data: Callable, peers: str = "", slower: str = "", *targets: Target) -> Case:
    """The peers are keys of `PEERS`, with or without "sklearn-", between spaces."""

    def named(names: str) -> dict:
        keys = [name if name in PEERS else f"sklearn-{name}" for name in names.split()]
        return {key: PEERS[key] for key in keys}

    contenders = {"jaxreg": ours.SEARCH, **named(peers)}
    return Case(name, data, contenders, check_grid, targets, slower=named(slower))


def _suite(name: str, title: str, minutes: float, cases: list[Case], *columns: str) -> Suite:
    columns = ("ours", "peer", "speed-up", "error", "accurate", *columns)
    return Suite(name, title, minutes, cases, columns, clock="seconds")


def workload(name: str, quick: bool) -> Problem:
    problem = generate(SHAPES[name.removesuffix("-loo")], quick)
    return problem._replace(folds=None) if name.endswith("-loo") else problem


# Peers that form a features × features matrix are not asked the wide problems, nor peers with
# one target for each fit the problem with 2,000.
_WORKLOADS = [
    ("ridge-tall", 35, "ridgecv-svd", "ridgecv-eigen himalaya glum glmnet adelie"),
    ("ridge-wide", 8, "himalaya", "glmnet adelie"),
    ("ridge-wide-loo", 2.5, "ridgecv-eigen", "ridgecv-svd"),
    ("ridge-targets", 11, "himalaya", ""),
    ("ridge-targets-loo", 1.3, "ridgecv-eigen ridgecv-svd", ""),
    ("logistic-tall", 20, "glmnet newton-cholesky lbfgs-parallel", "lbfgs newton-cg glum adelie"),
    ("logistic-wide", 20, "glmnet adelie lbfgs-parallel", "lbfgs newton-cg"),
    ("softmax-probe", 20, "glmnet lbfgs-parallel", "newton-cholesky lbfgs newton-cg adelie"),
    ("poisson-tall", 20, "glmnet newton-cholesky", "lbfgs glum adelie"),
]
GRIDS = _suite(
    "grids",
    "large generated data with a given grid, warm",
    13,
    [
        _case(name, partial(workload, name), peers, slower, faster(times, "seconds"))
        for name, times, peers, slower in _WORKLOADS
    ],
    "floor",
)


def in_float32(name: str, quick: bool) -> Problem:
    problem = workload(name, quick)
    y = problem.y if problem.family == "softmax" else problem.y.astype(np.float32)
    return problem._replace(X=problem.X.astype(np.float32), y=y)


_IN_FLOAT32 = {"ridge-wide": "himalaya", "logistic-tall": "newton-cholesky"}
FLOAT32 = _suite(
    "float32",
    "the same in float32",
    2,
    [
        _case(name, partial(in_float32, name), "", _IN_FLOAT32.get(name, ""))._replace(
            tolerance=1e-3
        )
        for name in SHAPES
    ],
)


def text_like(quick: bool) -> Problem:
    """tf-idf rows of unit length. Word frequencies follow Zipf's law, in a shuffled order."""
    rows, features, entries = (200, 500, 10) if quick else (100_000, 500_000, 50)
    rng = np.random.default_rng(0)
    frequency = rng.permutation(1 / (10 + np.arange(features)))
    frequency /= frequency.sum()
    words = rng.choice(features, rows * entries, p=frequency).astype(np.int32)
    idf = 1 - np.log(np.minimum(entries * frequency, 1))
    starts = np.arange(0, len(words) + 1, entries, dtype=np.int32)
    X = scipy.sparse.csr_array((idf[words], words, starts), (rows, features))
    X.sum_duplicates()
    X = normalize(X)
    signal = X @ (rng.standard_normal(features) / idf**2)
    y = 3 * (signal - signal.mean()) / signal.std() + rng.logistic(size=rows) > 0
    return Problem("logistic", X, y * 1.0, interleaved_folds(rows), np.geomspace(1e-2, 1e2, 20))


_TEXT = _case(
    "sparse-text",
    text_like,
    "newton-cg-tight lbfgs-parallel",
    "lbfgs-tight sag-tight",
    faster(3, "seconds", label="3× at 10⁻⁶", admits=lambda _, peer: peer["error"] <= ACCURACY),
    Target("4 GB", "peak_bytes", 4e9),
)
SPARSE = _suite("sparse", "100,000 × 500,000 sparse, warm", 3, [_TEXT], "others", "memory")


def bundled(name: str, family: str, quick: bool) -> Problem:
    """One of the data sets that ship with scikit-learn, z-scored."""
    X, y = getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)
    if quick:
        X, y = X[:200, :10], y[:200]
    y = y if family == "softmax" else y.astype(np.float64)
    lams = np.geomspace(1e-2, 1e4, 5 if quick else 30)
    return Problem(family, scale(X[:, X.std(axis=0) > 0]), y, interleaved_folds(len(y)), lams)


def spambase(quick: bool) -> Problem:
    """As published: heavy-tailed columns whose scales span four decades."""
    table = np.loadtxt(data_file("spambase.csv"), delimiter=",", skiprows=1)
    table = table[::20, -10:] if quick else table
    X, y = table[:, :-1].copy(), table[:, -1].copy()
    lams = np.geomspace(1e-3, 1e4, 5 if quick else 50)
    return Problem("logistic", X, y, interleaved_folds(len(y)), lams)


def heavy_tails(quick: bool) -> Problem:
    """Log-normal columns, on scales from 0.01 to 1,000."""
    problem = generate(MEDIUM, quick)
    return problem._replace(X=np.exp(problem.X) * np.geomspace(1e-2, 1e3, problem.X.shape[1]))


def rare_class(quick: bool) -> Problem:
    """Fifty positives in ten thousand rows."""
    problem = generate(MEDIUM._replace(family="linear"), quick)
    return problem._replace(family="logistic", y=(problem.y >= np.sort(problem.y)[-50]) * 1.0)


def unlike_folds(quick: bool) -> Problem:
    """Folds like five sites, each with its own size, column scales and column means."""
    problem, rng = generate(MEDIUM, quick), np.random.default_rng(1)
    shares = [0.5, 0.25, 0.15, 0.07, 0.03]
    folds = rng.choice(len(shares), size=len(problem.y), p=shares)
    scales = rng.lognormal(sigma=0.7, size=(len(shares), problem.X.shape[1]))
    means = rng.standard_normal(scales.shape)
    return problem._replace(X=problem.X * scales[folds] + means[folds], folds=folds)


_CLASSIFIERS, _TIGHT = "newton-cholesky lbfgs glmnet", "newton-cholesky-tight"
AWKWARD = _suite(
    "awkward",
    "small or badly conditioned data with a given grid, warm",
    4,
    [
        _case("diabetes", partial(bundled, "diabetes", "linear"), "ridgecv-eigen himalaya glmnet"),
        _case("breast-cancer", partial(bundled, "breast_cancer", "logistic"), _CLASSIFIERS, _TIGHT),
        _case("wine", partial(bundled, "wine", "softmax"), _CLASSIFIERS, _TIGHT),
        _case("digits", partial(bundled, "digits", "softmax"), "lbfgs", _TIGHT),
        *(
            _case(data.__name__.replace("_", "-"), data, "newton-cholesky glmnet", _TIGHT)
            for data in (spambase, heavy_tails, rare_class, unlike_folds)
        ),
    ],
)


def _tenfold(base: str, shape: Shape, **fields: str) -> list[Case]:
    cases = [_case(base, partial(generate, shape))]
    for label, field in fields.items():
        larger = partial(generate, shape._replace(**{field: 10 * getattr(shape, field)}))
        cases.append(_case(f"{base}-10x-{label}", larger)._replace(base=base))
    return cases


_LINEAR = Shape("linear", 20_000, 200, 20, 20, (1e0, 1e6))
SCALING = _suite(
    "scaling",
    "a tenfold job, warm",
    1,
    _tenfold("ridge", _LINEAR, rows="rows", lams="lams", targets="outputs")
    + _tenfold("logistic", MEDIUM._replace(rows=20_000), rows="rows", lams="lams"),
    "growth",
    "memory growth",
)
