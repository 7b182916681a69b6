"""A large job shares its blocks and folds among threads, and its answers stay the reference's."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import routes
from samples import LAMS, any_best_lam, assert_solves, pairs_of, thirds
from threadpoolctl import threadpool_info, threadpool_limits

import jaxreg
from jaxreg.design import factor, kernel, threads

pytestmark = [
    any_best_lam,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU uses threads"),
]


def blas_threads():
    return max(found["num_threads"] for found in threadpool_info() if found["user_api"] == "blas")


@pytest.fixture(autouse=True)
def two_threads():
    with threadpool_limits(2, "blas"):
        if threads.cpu_threads() != 2:
            pytest.skip("this BLAS has no setting for its threads")
        yield


@pytest.fixture
def handed_over(monkeypatch):
    """Grows as work goes to another thread, with every job taken for a large one."""
    calls, pool = [], threads._pool
    monkeypatch.setattr(threads, "_pool", lambda: calls.append(1) or pool())
    with routes.forced("large"):
        yield calls


@pytest.mark.parametrize(
    "family, shape, standardize",
    [
        ("linear", (3300, 50), True),
        ("linear", (24, 40), False),
        ("linear", (24, 40), True),
        ("logistic", (2100, 60), False),
    ],
)
def test_threads_give_the_reference_answer(handed_over, family, shape, standardize):
    X, y = reference.make_data(family, *shape)
    given = {"sample_weight": np.linspace(0.5, 2, len(X)), "standardize": standardize}
    result = jaxreg.cross_validate(X, y, LAMS, cv=thirds(X), family=family, **given)
    assert handed_over
    assert_solves(result.sweep, X, y, family, **given)
    expected = reference.fold_losses(X, y, LAMS, pairs_of(thirds(X)), family, **given)
    np.testing.assert_allclose(result.loss, expected, rtol=1e-6)


def test_a_tight_budget_or_a_limit_on_blas_keeps_to_one_thread(handed_over):
    X, y = reference.make_data("linear", 24, 40)
    jaxreg.cross_validate(X, y, LAMS, cv=3, memory=6e7)
    with threadpool_limits(1, "blas"):
        jaxreg.cross_validate(X, y, LAMS, cv=3)
    assert not handed_over


@pytest.mark.parametrize("shape", [(40, 24), (24, 40)])
@pytest.mark.parametrize("large, expected", [(100, 1), (0, 2)])
def test_scipys_threads_wake_only_for_a_large_matrix(monkeypatch, shape, large, expected):
    seen, find = set(), factor.get_lapack_funcs

    def watched(function):
        return lambda *args, **options: seen.add(blas_threads()) or function(*args, **options)

    monkeypatch.setattr(threads, "LARGE_FACTORISATION", large)
    monkeypatch.setattr(factor, "get_lapack_funcs", lambda *args: map(watched, find(*args)))
    monkeypatch.setattr(kernel, "solve_triangular", watched(kernel.solve_triangular))
    jaxreg.fit(*reference.make_data("linear", *shape), 1.0)
    assert seen == {expected}
    assert blas_threads() == 2


def test_tasks_run_at_once_with_the_callers_settings_and_one_thread_of_blas_each(x64):
    both = threading.Barrier(2, timeout=60)

    def task(_):
        both.wait()
        return jnp.zeros(1).dtype, np.geterr()["over"], blas_threads()

    with np.errstate(over="raise"):
        assert threads.side_by_side(task, range(2), 2) == [(np.float64, "raise", 1)] * 2


def test_blas_is_restored_after_an_error_and_after_concurrent_calls():
    with pytest.raises(ZeroDivisionError):
        threads.side_by_side(lambda k: 1 / k, [1, 0], 2)
    with ThreadPoolExecutor(4) as callers:
        found = callers.map(lambda k: threads.side_by_side(int, [k, -k], 2), range(50))
    assert list(found) == [[k, -k] for k in range(50)]
    assert blas_threads() == 2


# In a process of its own, since the thread that sets a limit owns it until its `with` ends.
POOL = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np, jaxreg
from threadpoolctl import threadpool_info, threadpool_limits

def counts(limit):
    with threadpool_limits(limit, "blas"):
        return [found["num_threads"] for found in threadpool_info()]

X = np.random.default_rng(0).normal(size=(100, 5))
with ThreadPoolExecutor(3) as pool:
    def seen():
        return [(counts(limit), pool.submit(counts, limit).result()) for limit in (None, 1)]
    before = seen()
    list(pool.map(lambda lam: jaxreg.fit(X, X[:, 0] > 0, lam, family="logistic"), range(1, 30)))
    assert seen() == before, (before, seen())
"""


def test_fits_in_a_pool_leave_blas_as_they_found_it_for_every_thread(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    child = subprocess.run([sys.executable, "-c", POOL], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
