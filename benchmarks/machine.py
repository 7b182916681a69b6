"""What the benchmark ran on."""

import platform
import re
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.libraries.paths import cores


def describe() -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": cores(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "jax": version("jax"),
        "numpy": version("numpy"),
    }


def matmul_rate(dtype: str, size: int = 2000) -> float:
    """Floating-point operations a second in NumPy's square matrix product, at its best of five."""
    A, B, product = np.random.default_rng(0).random((3, size, size)).astype(dtype)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        np.matmul(A, B, out=product)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.+)", text)
    # A virtual machine may hide the model's name, but not its numbers.
    return f"{found[3]} (family {found[1]}, model {found[2]})" if found else platform.machine()
