"""R's glmnet, through ``glmnet_path.R``. Starting R and passing it the data are not timed."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.libraries import paths
from benchmarks.problem import Answer, Problem

RSCRIPT = os.environ.get("JAXREG_RSCRIPT", "Rscript")
FAMILIES = {
    "linear": "gaussian",
    "logistic": "binomial",
    "softmax": "multinomial",
    "poisson": "poisson",
}


def version() -> str:
    if shutil.which(RSCRIPT) is None:
        raise ModuleNotFoundError(name="Rscript")
    command = [RSCRIPT, "-e", 'cat(format(packageVersion("glmnet")))']
    found = subprocess.run(command, capture_output=True, text=True)
    if found.returncode:
        raise ModuleNotFoundError(name="glmnet")
    return found.stdout


def in_r(script: Path, inputs: dict[str, np.ndarray], *arguments: str) -> np.ndarray:
    """The numbers that the script writes."""
    with tempfile.TemporaryDirectory() as folder:
        for name, values in inputs.items():
            np.ascontiguousarray(values, dtype=np.float64).tofile(Path(folder, name))
        subprocess.run(
            [RSCRIPT, script, folder, *arguments],
            check=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # glmnet's own loops do the work.
        )
        return np.fromfile(Path(folder, "answer"))


def run(problem: Problem) -> Answer:
    family, X, y, lams, folds = problem
    inputs = {"X": X.T, "y": y, "lams": lams, "folds": folds, "probes": problem.probes}
    answer = in_r(Path(__file__).with_suffix(".R"), inputs, FAMILIES[family], str(paths.cores()))
    coef = answer[2:].reshape(problem.outputs, len(problem.probes), -1).transpose(1, 2, 0)
    return Answer(answer[1], lambda: coef, seconds=float(answer[0]))
