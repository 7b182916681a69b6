"""A job that cannot fit is refused before its data is read, with its size and a remedy."""

import subprocess
import sys

import numpy as np
import pytest
from samples import sample

import jaxreg
from jaxreg.fitting import memory


class Unreadable:
    dtype = np.dtype(np.float64)

    def __init__(self, *shape):
        self.shape = shape

    def __getitem__(self, rows):
        raise AssertionError("The data was read.")


@pytest.mark.parametrize("shape", [(10**9, 100), (1000, 10**9)])
def test_a_job_past_its_budget_is_refused_unread(shape):
    y = np.broadcast_to(1.0, shape[0])
    with pytest.raises(ValueError, match=r"needs \d+.\d GB, but the budget is 100.0 MB. Raise mem"):
        jaxreg.cross_validate(Unreadable(*shape), y, memory=1e8)


def test_the_size_that_a_refusal_names_is_enough():
    X, y = sample("logistic")
    with pytest.raises(ValueError, match="kB") as refusal:
        jaxreg.fit(X, y, family="logistic", memory=1000)
    needed = 1e3 * float(str(refusal.value).split("needs ")[1].split()[0]) + 100
    small, ample = (jaxreg.fit(X, y, family="logistic", memory=size) for size in (needed, None))
    np.testing.assert_allclose(small.coef, ample.coef, rtol=1e-5)


def test_results_too_large_for_the_machine_are_refused_unread():
    y = np.broadcast_to(np.arange(100)[:, None] % 2, (100, 10_000))
    with pytest.raises(ValueError, match="coefficients would take .* GB.* fewer λ or targets"):
        jaxreg.sweep(Unreadable(100, 100_000), y, np.arange(1, 1001), family="poisson")


@pytest.mark.parametrize("size", ["1GB", 0, -1, np.nan, True])
def test_memory_must_be_a_positive_number(size):
    with pytest.raises((TypeError, ValueError), match="memory must be"):
        jaxreg.fit(*sample("linear"), memory=size)


def test_the_default_budget_respects_a_containers_cap(monkeypatch):
    monkeypatch.setattr(memory.psutil, "LINUX", True)
    monkeypatch.setattr(memory, "_container_caps", lambda: [1000])
    with pytest.raises(ValueError, match="budget is 0 bytes"):
        jaxreg.fit(*sample("linear"))


CAPPED = """
import resource, numpy as np, psutil, jaxreg
from scipy import sparse
X = sparse.random_array((8000, 9000), density=1e-3, rng=0)
y = np.arange(8000.0)
jaxreg.fit(X, y, 1.0)
cap = psutil.Process().memory_info().vms + 2 * 10**9
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
assert jaxreg.fit(X, y, 1.0, memory=1e12).converged
try:
    jaxreg.cross_validate(X, y, [1.0], cv="loo", memory=1e12)
except ValueError as refusal:
    print(refusal)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_AS")
def test_under_a_memory_cap_a_job_fits_or_is_refused():
    child = subprocess.run([sys.executable, "-c", CAPPED], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]
    assert "needs 6.2 GB, but the budget is 1." in child.stdout
