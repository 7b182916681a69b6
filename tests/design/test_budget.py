"""A job that cannot fit is refused before its data is read, with its size and a remedy."""

import subprocess
import sys
import tracemalloc
from functools import cache, partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from samples import sample
from scipy import sparse
from sklearn.model_selection import ShuffleSplit

import jaxreg
from jaxreg.design import memory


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
        jaxreg.fit(*reference.make_data("linear", 6000, 10))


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


@cache
def large(kind):
    """X, y and options whose copies or temporaries would be several times the budget."""
    rng, m = np.random.default_rng(0), 30_000
    flags, y = rng.integers(0, 2, (m, 200), "u1").view(bool), rng.normal(size=m)
    frame = pd.DataFrame(flags).rename(columns=str).assign(age=y + rng.normal(size=m))
    return {
        "a mixed frame": lambda: (frame, y, {}),
        "a nullable frame": lambda: (frame.astype({"0": "Int8"}), y, {}),
        "sparse": lambda: (sparse.csr_array(flags[:, :80] * 1.0), y, {}),
        "class weights of many targets": lambda: (
            y[:, None] + 0,
            np.broadcast_to(flags[:, :1], (m, 40)),
            {"family": "logistic", "class_weight": {1: 2}, "tol": 1e-3},
        ),
    }[kind]()


@pytest.mark.parametrize(
    "kind", ["a mixed frame", "a nullable frame", "sparse", "class weights of many targets"]
)
def test_converting_and_weighting_stay_within_the_budget(kind):
    X, y, options = large(kind)
    call = partial(jaxreg.cross_validate, lams=[1.0], cv=np.arange(len(y)) % 2, **options)
    ample = call(X, y[:, :1] if options else y)
    tracemalloc.start()
    try:
        found = call(X, y, memory=16e6)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16e6
    np.testing.assert_allclose(found.mean_loss.ravel()[0], ample.mean_loss.ravel()[0], rtol=1e-5)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"X": np.zeros((2000, 500), object)}, "Converting X needs 8.0 MB"),
        ({"X": [[0.0] * 500] * 2000}, "Converting X needs 8.0 MB"),
        ({"X": sparse.coo_array(np.ones((2000, 100)))}, "Converting X needs 8.0 MB.*CSR"),
        ({"y": sparse.csr_array((2000, 500))}, "Converting y needs 8.0 MB"),
        ({"cv": ShuffleSplit(10**6, train_size=0.5)}, r"cv, by its split \d+, needs"),
        ({"y": np.arange(2000), "family": "softmax"}, "2,000 classes needs .*may be an id"),
    ],
)
def test_what_cannot_fit_is_refused_at_once_with_its_cause(change, message):
    given = {"X": np.zeros((2000, 3)), "y": np.arange(2000.0), "memory": 2e6}
    with pytest.raises(ValueError, match=message):
        jaxreg.cross_validate(**given | change)


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_a_gap_in_a_frame_that_is_read_by_rows_is_named(library):
    columns = {f"x{j}": np.arange(2000) % (j + 2) for j in range(60)}
    frame = library.DataFrame(columns | {"late": [1.5] * 1999 + [None]})
    with pytest.raises(ValueError, match="missing value.*row 1999, column 'late'"):
        jaxreg.fit(frame, np.arange(2000.0), memory=1.5e6)
