"""Choose λ for a logistic model of the Wisconsin breast cancer data."""

import time

from sklearn.datasets import load_breast_cancer

import jaxreg

X, y = load_breast_cancer(return_X_y=True)
start = time.perf_counter()
result = jaxreg.cross_validate(X, y, family="logistic", standardize=True)
seconds = time.perf_counter() - start

print(
    f"{len(result.lams)} values of λ × {len(result.loss)} folds, in {seconds:.1f} s with compiling"
)
print(f"The search ended because {result.reason}")
print(f"Chosen λ: {result.best_lam:.3g} (held-out log loss {result.mean_loss.min():.4f})")
print(f"Largest λ within one standard error: {result.lam_1se:.3g}")
