import json
import os
from pathlib import Path

import jax
import pandas as pd
import pytest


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
    return lambda name: pd.read_csv(data_dir / name)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
