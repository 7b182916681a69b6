"""What a CPU can tell about a GPU: every program that a fit compiles is lowered for CUDA too."""

import math
import re
from functools import partial

import jax
import numpy as np
import pytest
import reference
from jax._src.interpreters import mlir
from samples import any_best_lam

import jaxreg

pytestmark = any_best_lam

# No other test has these shapes, so their programs are compiled here.
ROUTES = {
    "gram": ("linear", 4100, 53, np.float32, {"cv": 3, "metric": "r2"}),
    "leave-one-out": ("linear", 4100, 51, np.float64, {"cv": "loo"}),
    "kernel": ("linear", 130, 2100, np.float32, {"cv": 3}),
    "newton": ("poisson", 19_000, 9, np.float32, {"cv": 3}),
    "shared preconditioner": ("softmax", 2100, 37, np.float32, {"cv": 3}),
    "wide alo": ("logistic", 70, 2100, np.float64, {"cv": "alo"}),
}


@pytest.fixture
def programs(monkeypatch):
    """The CUDA text of each program lowered during the test. JAX has no public hook for this."""
    texts, lower = [], mlir.lower_jaxpr_to_module

    def lower_for_both(*args, **kwargs):
        for_cuda = lower(*args, **kwargs | {"platforms": ("cuda",), "backend": None})
        texts.append(str(for_cuda.module))
        return lower(*args, **kwargs)

    monkeypatch.setattr(mlir, "lower_jaxpr_to_module", lower_for_both)
    return texts


def products(texts):
    return [line for text in texts for line in text.splitlines() if "stablehlo.dot_general" in line]


def in_low_precision(texts):
    return [line for line in products(texts) if "[HIGHEST, HIGHEST]" not in line]


def largest_array(texts):
    shapes = re.findall(r"tensor<((?:\d+x)+)", "".join(texts))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def test_the_checks_notice_a_default_product_and_a_copy_per_lane(programs):
    X = np.ones((101, 7), np.float32)
    jax.jit(jax.vmap(lambda X, w: (X.T * w) @ X, (None, 0)))(X, np.ones((13, 101), np.float32))
    assert len(in_low_precision(programs)) == 1
    assert largest_array(programs) == 13 * X.size


@pytest.mark.parametrize("family, m, n, dtype, given", ROUTES.values(), ids=ROUTES)
def test_a_sweep_suits_a_gpu_and_new_values_compile_nothing(programs, family, m, n, dtype, given):
    def validate(seed):
        X, y = reference.make_data(family, m, n, seed)
        rng = np.random.default_rng(seed)
        weight, factor = rng.uniform(0.5, 2, m), rng.uniform(0.5, 2, n)
        call = partial(jaxreg.cross_validate, sample_weight=weight, penalty_factor=factor, **given)
        lams = np.logspace(-seed, 3 + seed, 16)
        assert call(X.astype(dtype), y, lams, family=family, seed=seed).converged.all()

    validate(0)
    assert products(programs) and not in_low_precision(programs)
    assert largest_array(programs) <= 4 * m * n
    programs.clear()
    validate(1)
    assert not programs


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_a_new_lam_compiles_nothing(programs, family):
    X, y = reference.make_data(family, 60, 5)
    jaxreg.fit(X, y, 1, family=family)
    programs.clear()
    for lam in (2.5, np.float32(1e-3), 10**6):
        jaxreg.fit(X, y, lam, family=family, tol=1e-7, max_iter=99)
    assert not programs


def test_the_pure_functions_suit_a_gpu_and_new_values_compile_nothing(programs):
    gradient = jax.jit(jax.grad(partial(jaxreg.cost, family="logistic")))

    def run(seed):
        X, y = reference.make_data("logistic", 203, 11, seed)
        lams = np.linspace(1, 2 + seed, 16)
        gradient(np.full(12, seed / 2), X, y, lams[1])
        jaxreg.gradient_descent(X, y, lams, family="logistic", steps=3)
        size = largest_array(programs) if programs else 0
        jaxreg.normal_equation(X, y, lams[1])
        return size

    assert run(0) <= 4 * 203 * 11
    assert products(programs) and not in_low_precision(programs)
    programs.clear()
    run(1)
    assert not programs
