"""What is free under a container's cap, and the peak memory of a fresh process."""

import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import jaxreg
from jaxreg.design import memory

on_linux = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")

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


@on_linux
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_the_peak_is_one_copy_of_the_data_the_results_the_budget_and_jax(
    workload, optimised_children
):
    script = SCRIPT.format(**dict(zip(FIELDS, workload, strict=True)))
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    print(f"{int(child.stdout) / 1e6:.0f} MB")
    assert int(child.stdout) < 1e8 + 3e8


SIZE = 100_000_000


@pytest.fixture
def capped(monkeypatch):
    """A cap with room for twice `SIZE`."""
    cap = psutil.Process().memory_info().rss + 2 * SIZE
    monkeypatch.setattr(memory, "_container_caps", lambda: [cap])


@on_linux
def test_the_pages_of_a_mapped_file_do_not_count_against_a_cap(capped, tmp_path):
    mounts = [m for m in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(m.mountpoint)]
    if max(mounts, key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs":
        pytest.skip("the temporary folder is in memory")
    mapped, before = np.memmap(tmp_path / "X", np.uint8, "w+", shape=SIZE), memory.free_memory()
    resident = psutil.Process().memory_info().rss
    assert not mapped.any() and psutil.Process().memory_info().rss - resident > 0.9 * SIZE
    assert before - memory.free_memory() < 0.1 * SIZE


@on_linux
@pytest.mark.parametrize("flags", ["MAP_PRIVATE", "MAP_SHARED"])
def test_pages_without_a_file_count_against_a_cap(capped, flags):
    before = memory.free_memory()
    with mmap.mmap(-1, SIZE, getattr(mmap, flags)) as pages:
        np.frombuffer(pages, np.uint8)[:] = 1
        assert before - memory.free_memory() == pytest.approx(SIZE, rel=0.1)


def test_a_fit_needs_no_control_groups(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    assert memory._container_caps() == [] and memory.free_memory() > 0
    assert jaxreg.fit([[0], [1], [2], [3]], [1, 3, 2, 6], 2).coef == pytest.approx([1])


def test_caps_are_read_from_a_group_and_its_parents_in_both_versions(monkeypatch, tmp_path):
    files = {
        "cgroup": "4:memory:/old\n0::/outer/inner\n",
        "memory/old/memory.limit_in_bytes": "300\n",
        "outer/memory.max": "200\n",
        "outer/inner/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    assert memory._container_caps() == [300, 200]
