"""The catalogue: each workload's data, the peers that can do its job, and jaxreg's target."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.problem import Problem
from benchmarks.synthetic import Shape, generate

SHAPES = {
    "ridge-tall": Shape("linear", 100_000, 500, 1, 100, (1e-1, 1e6)),
    "ridge-wide": Shape("linear", 1_000, 20_000, 1, 100, (1e0, 1e7)),
    "ridge-targets": Shape("linear", 4_000, 1_000, 2_000, 20, (1e0, 1e6)),
    "logistic-tall": Shape("logistic", 50_000, 200, 1, 100, (1e-2, 1e5)),
    "logistic-wide": Shape("logistic", 500, 20_000, 1, 100, (1e0, 1e6)),
    "softmax-probe": Shape("softmax", 20_000, 256, 10, 20, (1e-1, 1e5)),
    "poisson-tall": Shape("poisson", 50_000, 200, 1, 100, (1e-2, 1e5)),
}


class Workload(NamedTuple):
    """``target`` is the speed-up sought over the fastest peer. ``base`` is a tenth of this job."""

    name: str
    suite: str
    build: Callable[[], Problem]
    peers: tuple[str, ...] = ()
    target: float | None = None
    base: str | None = None


def synthetic(shape: Shape, *, loo: bool = False, dtype: type = np.float64) -> Problem:
    problem = generate(shape)
    y = problem.y if shape.family == "softmax" else problem.y.astype(dtype, copy=False)
    X = problem.X.astype(dtype, copy=False)
    return problem._replace(X=X, y=y, folds=None if loo else problem.folds)


_RIDGE_CV = ("sklearn-ridgecv-eigen", "sklearn-ridgecv-svd")
_LBFGS = ("sklearn-lbfgs", "sklearn-lbfgs-parallel")
_CHOLESKY = ("sklearn-newton-cholesky", "sklearn-newton-cholesky-tight")
_ANY_SHAPE = ("glmnet", "adelie", "optax")

# Peers that form a features × features matrix are not asked the wide problems, nor peers with
# one target per fit the problem with 2,000. RidgeCV always does leave-one-out.
_MAIN = [
    ("ridge-tall", 35, (*_RIDGE_CV, "himalaya", "glum", *_ANY_SHAPE)),
    ("ridge-wide", 8, ("himalaya", *_ANY_SHAPE)),
    ("ridge-wide-loo", 2.5, _RIDGE_CV),
    ("ridge-targets", 11, ("himalaya", "optax")),
    ("ridge-targets-loo", 1.3, _RIDGE_CV),
    ("logistic-tall", 20, (_CHOLESKY[0], *_LBFGS, "sklearn-newton-cg", "glum", *_ANY_SHAPE)),
    ("logistic-wide", 20, (*_LBFGS, "sklearn-newton-cg", *_ANY_SHAPE)),
    ("softmax-probe", 20, (*_LBFGS, "sklearn-newton-cg", _CHOLESKY[0], *_ANY_SHAPE)),
    ("poisson-tall", 20, (_CHOLESKY[0], _LBFGS[0], "glum", *_ANY_SHAPE)),
]


def _main() -> list[Workload]:
    workloads = []
    for name, target, peers in _MAIN:
        build = partial(synthetic, SHAPES[name.removesuffix("-loo")], loo=name.endswith("-loo"))
        workloads.append(Workload(name, "main", build, peers, target))
    return workloads


def _small() -> list[Workload]:
    classifiers = (*_CHOLESKY, "sklearn-lbfgs", "glmnet")
    sets = [
        ("diabetes", "linear", ("sklearn-ridgecv-eigen", "himalaya", "glmnet")),
        ("breast_cancer", "logistic", classifiers),
        ("wine", "softmax", classifiers),
        ("digits", "softmax", (_CHOLESKY[1], _LBFGS[0])),
    ]
    return [
        Workload(name.replace("_", "-"), "small", partial(datasets.bundled, name, family), peers)
        for name, family, peers in sets
    ]


def _float32() -> list[Workload]:
    peers = {"ridge-wide": ("himalaya",), "logistic-tall": ("sklearn-newton-cholesky",)}
    return [
        Workload(
            f"{name}-float32",
            "float32",
            partial(synthetic, shape, dtype=np.float32),
            peers.get(name, ()),
        )
        for name, shape in SHAPES.items()
    ]


def _unkind() -> list[Workload]:
    builders = [datasets.spambase, datasets.heavy_tails, datasets.rare_class, datasets.unlike_folds]
    return [
        Workload(build.__name__.replace("_", "-"), "unkind", build, (*_CHOLESKY, "glmnet"))
        for build in builders
    ]


def _sparse() -> list[Workload]:
    """The peers are those that can be made as accurate as jaxreg, and lbfgs at its default."""
    peers = ("sklearn-newton-cg-tight", "sklearn-lbfgs-tight", "sklearn-sag-tight", _LBFGS[1])
    return [Workload("sparse-text", "sparse", datasets.text_like, peers, 3)]


def _scaling() -> list[Workload]:
    linear = Shape("linear", 20_000, 200, 20, 20, (1e0, 1e6))
    logistic = Shape("logistic", 20_000, 100, 1, 50, (1e-2, 1e5))
    workloads = []
    for base, shape, axes in [
        ("scale-ridge", linear, {"rows": "rows", "lams": "lams", "targets": "outputs"}),
        ("scale-logistic", logistic, {"rows": "rows", "lams": "lams"}),
    ]:
        workloads.append(Workload(base, "scaling", partial(synthetic, shape)))
        for label, field in axes.items():
            build = partial(synthetic, shape._replace(**{field: 10 * getattr(shape, field)}))
            workloads.append(Workload(f"{base}-10x-{label}", "scaling", build, base=base))
    return workloads


def _quick() -> list[Workload]:
    """The seven shapes, each with a quarter of its rows, features and targets, and one peer."""
    workloads = []
    for name, shape in SHAPES.items():
        sides = ("rows", "features", "outputs")[: 2 + (name == "ridge-targets")]
        build = partial(synthetic, shape._replace(**{s: getattr(shape, s) // 4 for s in sides}))
        peer = _RIDGE_CV[0] if shape.family == "linear" else "sklearn-lbfgs"
        workloads.append(Workload(f"quick-{name}", "quick", build, (peer,)))
    return workloads


def _smoke() -> list[Workload]:
    ridge = Shape("linear", 200, 8, 1, 5, (1e-1, 1e3))
    logistic = ridge._replace(family="logistic")
    return [
        Workload("smoke-ridge", "smoke", partial(synthetic, ridge), _RIDGE_CV[:1]),
        Workload("smoke-logistic", "smoke", partial(synthetic, logistic), _CHOLESKY[1:]),
    ]


WORKLOADS = {
    workload.name: workload
    for group in (_main, _small, _float32, _unkind, _sparse, _scaling, _quick, _smoke)
    for workload in group()
}
SUITES = list(dict.fromkeys(workload.suite for workload in WORKLOADS.values()))


def suite(name: str) -> list[Workload]:
    return [workload for workload in WORKLOADS.values() if workload.suite == name]
