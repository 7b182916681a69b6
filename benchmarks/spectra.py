"""A second-difference penalty beside plain ridge: ``python -m benchmarks.spectra``.

JAXREG_DATA must hold gasoline.csv: the octane numbers of 60 samples, and their near-infrared
spectra (Kalivas, 1997). Each sample is predicted by a model whose λ was chosen without it. The
coefficients of the fits on all samples are drawn in docs/spectra.png.
"""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxreg
from benchmarks.datasets import DATA_VARIABLE

PICTURE = Path(__file__).parents[1] / "docs" / "spectra.png"


def main() -> None:
    table = pd.read_csv(Path(os.environ[DATA_VARIABLE], "gasoline.csv"))
    y, X = table.pop("octane").to_numpy(), table.to_numpy()
    wavelengths = [int(name.removeprefix("nm")) for name in table]
    penalties = {"ridge": None, "second differences": jaxreg.difference_penalty(X.shape[1])}
    figure, ax = plt.subplots(figsize=(7, 3), layout="constrained")
    for name, matrix in penalties.items():

        def best(rows: np.ndarray, matrix: object = matrix) -> jaxreg.Fit:
            return jaxreg.cross_validate(X[rows], y[rows], cv="loo", penalty_matrix=matrix).best

        errors = [best(~out).predict(X[out]) - y[out] for out in np.eye(len(y), dtype=bool)]
        print(f"{name}: a root mean squared error of {np.mean(np.square(errors)) ** 0.5:.3f}")
        ax.plot(wavelengths, best(np.ones(len(y), bool)).coef, label=name, linewidth=1.2)
    ax.set(xlabel="wavelength (nm)", ylabel="coefficient")
    ax.legend(frameon=False)
    figure.savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
