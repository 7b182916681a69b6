"""The error of cv="alo" against exact leave-one-out, as a Markdown table.

python -m benchmarks.alo
"""

import warnings

import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxreg

LAMS = np.logspace(-2, 4, 13)


def generated(family: str, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy columns around five hidden factors, which also drive y."""
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((rows, 5))
    X = rng.standard_normal((rows, columns)) + hidden @ rng.normal(0, 0.3, (5, columns))
    signal = hidden.sum(axis=1) / np.sqrt(5)
    if family == "logistic":
        return X, 3 * signal + rng.logistic(size=rows) > 0
    return X, rng.poisson(np.exp(0.5 + 0.7 * signal))


def row(family: str, name: str, X: np.ndarray, y: np.ndarray) -> str:
    exact, rough = (
        jaxreg.cross_validate(X, y, LAMS, cv=cv, family=family, refit=False)
        for cv in ("loo", "alo")
    )
    error = rough.mean_loss / exact.mean_loss - 1
    best, worst = exact.mean_loss.argmin(), np.abs(error).argmax()
    regret = exact.mean_loss[rough.mean_loss.argmin()] / exact.mean_loss[best] - 1
    cells = (
        family,
        f"{name}, {X.shape[0]} × {X.shape[1]}",
        f"{error[best]:+.3%}",
        f"{error[worst]:+.2%} at λ = {LAMS[worst]:.2g}",
        f"{exact.best_lam:.3g}",
        f"{rough.best_lam:.3g}",
        f"{regret:.2%}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    warnings.simplefilter("error", jaxreg.ConvergenceWarning)
    print(
        "| Family | Data | Error at the best λ | Worst error | Best λ, loo | Best λ, alo "
        "| Extra loss |\n| --- | --- | ---: | ---: | ---: | ---: | ---: |"
    )
    X, y = load_breast_cancer(return_X_y=True)
    print(row("logistic", "breast cancer, z-scored", (X - X.mean(axis=0)) / X.std(axis=0), y))
    for family in ("logistic", "poisson"):
        for shape in (400, 20), (100, 50), (80, 400):
            print(row(family, "generated", *generated(family, *shape)), flush=True)


if __name__ == "__main__":
    main()
