"""Peak memory, measured in a fresh process. Holding every prediction at once would break it."""

import subprocess
import sys
from pathlib import Path

import pytest

# A child's `getrusage` starts from its parent's peak, so the peak is read from /proc.
SCRIPT = """
import re, warnings
import numpy as np
import jaxreg

def memory(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

warnings.filterwarnings("ignore", ".*edge of the grid")
rng = np.random.default_rng(0)
X = rng.standard_normal(({rows}, {columns}))
y = rng.standard_normal(({rows}, {targets}))
y += X[:, :1]
y = y > 0 if {family!r} == "logistic" else y
before = memory("VmRSS")
lams = np.logspace(-1, 5, {lams})
result = jaxreg.cross_validate(X, y, lams, cv={cv!r}, family={family!r}, memory=1e8)
assert result.converged.all() and result.best.converged.all()
arrays = [v for part in (result, result.sweep, result.best) for v in vars(part).values()]
results = sum(v.nbytes for v in arrays if isinstance(v, np.ndarray))
print(memory("VmHWM") - before - results - X.nbytes - y.nbytes)
"""
FIELDS = "family", "rows", "columns", "targets", "lams", "cv"
WORKLOADS = {
    "1,000 lams of leave-one-out": ("linear", 60_000, 10, 1, 1000, "loo"),
    "1,000 logistic lams": ("logistic", 10_000, 10, 1, 1000, 5),
    "10,000 targets": ("linear", 300, 100, 10_000, 30, 5),
}


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_the_peak_is_one_copy_of_the_data_the_results_the_budget_and_jax(
    workload, optimised_children
):
    script = SCRIPT.format(**dict(zip(FIELDS, workload, strict=True)))
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    print(f"{int(child.stdout) / 1e6:.0f} MB")
    assert int(child.stdout) < 1e8 + 3e8
