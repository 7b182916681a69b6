import gc
import json
import os
from pathlib import Path

import jax
import pytest

# The tests' fits are tiny, and most of their time would go to XLA's optimiser. An empty XLA_FLAGS
# tests the programs as users compile them.
QUICK = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_cpu_multi_thread_eigen=false",
]
if jax.__version_info__ < (0, 11):
    QUICK.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))
# Tracing makes millions of short-lived objects, and each full collection walks every import.
gc.set_threshold(100_000)


@pytest.fixture
def optimised_children(monkeypatch):
    """For a process whose fits are large enough to repay the optimiser."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture(scope="session")
def data_dir():
    """The reference data sets, which are not part of this project."""
    folder = os.environ.get("JAXREG_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("JAXREG_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def published(data_dir):
    return json.loads((data_dir / "published.json").read_text())


@pytest.fixture(scope="session")
def read(data_dir):
    pandas = pytest.importorskip("pandas")  # The run on a card does without it.
    return lambda name: pandas.read_csv(data_dir / name)


@pytest.fixture(autouse=bool(os.environ.get("JAXREG_TEST_JIT")))
def compiled_everywhere():
    """For the run on a card, where these small fits would otherwise stay on the host."""
    import routes

    with routes.forced("chosen"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
