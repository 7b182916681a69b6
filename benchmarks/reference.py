"""The right coefficients, in float64 by NumPy and SciPy alone, and the error against them.

A peer's own environment imports this module, so it needs nothing else.
"""

import hashlib
import os
import timeit
from pathlib import Path

import numpy as np
import scipy.linalg
from scipy.sparse import hstack, issparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit, logsumexp, softmax

from benchmarks.case import Answer, Problem

STEP_TOLERANCE = 1e-10
MAX_NEWTON_STEPS = 200
# Tridiagonalising takes 4/3·d³, divide and conquer about 4/3·d³, and transforming back 2·d³.
EIGH = 14 / 3


def check_grid(problem: Problem, answer: Answer) -> dict[str, float]:
    """The error at the probes, and the floor: the least time that any method could take."""
    floor = _least_operations(problem) / _product_rate(problem)
    if (fold := answer.figures.get("fold")) is not None:
        train = problem.splits()[fold][0]
        problem = problem._replace(X=problem.X[train], y=problem.y[train])
    error = coefficient_error(problem, problem.lams[problem.probes], answer.coef())
    return {"error": error, "floor_seconds": floor}


def _least_operations(problem: Problem) -> float:
    """Linear: the Gram matrix, its factorisations and the held-out predictions.

    Other families: one gradient of every lane, which is X·Θ and Xᵀ·R on all rows.
    """
    rows, features = problem.X.shape
    columns = len(problem.lams) * problem.outputs
    splits = [] if problem.folds is None else problem.splits()
    if problem.family != "linear":
        return 4.0 * problem.X.size * columns * (len(splits) + 1)
    side = min(rows, features)
    gram = rows * features * side  # Half a general product, by symmetry.
    sides = [side, *(min(len(train), features) for train, _ in splits)]
    predictions = sum(len(test) * min(len(train), features) for train, test in splits)
    return gram + EIGH * sum(d**3 for d in sides) + 2.0 * (predictions or rows * side) * columns


def _product_rate(problem: Problem) -> float:
    """Operations a second in NumPy's square matrix product, at its best of five."""
    size = min(2000, max(problem.X.shape))
    A = np.random.default_rng(0).random((size, size)).astype(problem.X.dtype)
    B, product = A.copy(), A.copy()
    return 2 * size**3 / min(timeit.repeat(lambda: np.matmul(A, B, out=product), number=1))


def coefficient_error(problem: Problem, lams: np.ndarray, coef: np.ndarray) -> float:
    """The worst relative 2-norm error over `lams` and the targets. Classes count as one target."""
    right = cached_reference(problem.family, problem.X, problem.y, np.asarray(lams))
    coef = np.reshape(coef, right.shape)
    axis: int | tuple[int, int] = 1
    if problem.family == "softmax":
        coef, axis = coef - coef.mean(axis=2, keepdims=True), (1, 2)
    return float(np.max(np.linalg.norm(coef - right, axis=axis) / np.linalg.norm(right, axis=axis)))


def cached_reference(family: str, *arrays: np.ndarray) -> np.ndarray:
    """`reference`, kept in the user's cache folder under a hash of its input."""
    digest = hashlib.sha256(family.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array.data if issparse(array) else array).data)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxreg-benchmarks")
    path = folder / f"{digest.hexdigest()[:32]}.npy"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(path, reference(family, *arrays))
    return np.load(path)


def reference(family: str, X: np.ndarray, y: np.ndarray, lams: np.ndarray) -> np.ndarray:
    """The minimiser's coefficients, ``(lams, n, outputs)``, for ascending ``lams``."""
    X = X if issparse(X) else X - X.mean(axis=0, dtype=np.float64)
    if X.shape[1] > X.shape[0] and not issparse(X):
        # The penalty keeps the minimiser in the span of the rows.
        basis, triangle = scipy.linalg.qr(X.T, mode="economic")
        return basis @ reference(family, triangle.T, y, lams)
    if family == "softmax":
        Y = np.eye(int(y.max()) + 1)[y]
    else:
        Y = y.reshape(len(y), -1).astype(np.float64)
    if family == "linear" and not issparse(X):
        U, s, Vt = scipy.linalg.svd(X, full_matrices=False)
        projected = U.T @ (Y - Y.mean(axis=0))
        return np.stack([Vt.T * (s / (s**2 + lam)) @ projected for lam in lams])
    ones = np.ones((len(y), 1))
    A = hstack([ones, X], format="csr") if issparse(X) else np.hstack([ones, X])
    path = [np.zeros((A.shape[1], Y.shape[1]))]
    for lam in lams[::-1]:
        path.append(_newton(family, A, Y, lam, path[-1]))
    return np.stack(path[:0:-1])[:, 1:]


def _newton(family: str, A: np.ndarray, Y: np.ndarray, lam: float, theta: np.ndarray) -> np.ndarray:
    penalty = np.full((len(theta), 1), lam)
    penalty[0] = 0.0

    def objective(theta: np.ndarray) -> float:
        eta = A @ theta
        return cumulant(family, eta).sum() - np.vdot(Y, eta) + (penalty * theta**2).sum() / 2

    for _ in range(MAX_NEWTON_STEPS):
        mean = _mean(family, A @ theta)
        step = _solve_hessian(family, A, mean, penalty, A.T @ (mean - Y) + penalty * theta)
        if np.linalg.norm(step[1:]) <= STEP_TOLERANCE * np.linalg.norm(theta[1:]):
            return theta - step
        # The slack lets the last steps through, whose gain is below the objective's rounding.
        ceiling = objective(theta) + 1e-12 * len(Y)
        while objective(theta - step) > ceiling:
            step /= 2
        theta = theta - step
    raise RuntimeError(f"the {family} reference did not converge at lam={lam:g}")


def cumulant(family: str, eta: np.ndarray) -> np.ndarray:
    if family == "linear":
        return eta**2 / 2
    if family == "softmax":
        return logsumexp(eta, axis=1)
    return np.logaddexp(0.0, eta) if family == "logistic" else np.exp(eta)


def _mean(family: str, eta: np.ndarray) -> np.ndarray:
    if family == "linear":
        return eta
    if family == "softmax":
        return softmax(eta, axis=1)
    return expit(eta) if family == "logistic" else np.exp(eta)


def _solve_hessian(
    family: str, A: np.ndarray, mean: np.ndarray, penalty: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """H⁻¹·gradient by Cholesky, or by conjugate gradients for sparse data.

    Softmax couples its columns, so there Cholesky, or nothing, only preconditions.
    """
    variance = {"linear": np.ones_like(mean), "poisson": mean}.get(family, mean * (1 - mean))
    if issparse(A) and family != "softmax":
        system = LinearOperator(
            (len(penalty),) * 2, lambda v: A.T @ (variance[:, 0] * (A @ v)) + penalty[:, 0] * v
        )
        return cg(system, gradient[:, 0], rtol=1e-4)[0][:, None]
    factors = []
    for column in () if issparse(A) else variance.T:
        weighted = A * np.sqrt(column)[:, None]
        factors.append(scipy.linalg.cho_factor(weighted.T @ weighted + np.diagflat(penalty)))

    def by_column(V: np.ndarray) -> np.ndarray:
        return np.column_stack(list(map(scipy.linalg.cho_solve, factors, V.T))) if factors else V

    if family != "softmax":
        return by_column(gradient)

    def centred(flat: np.ndarray) -> np.ndarray:
        V = flat.reshape(gradient.shape)
        return V - V.mean(axis=1, keepdims=True)

    def hessian(flat: np.ndarray) -> np.ndarray:
        V = centred(flat)
        change = mean * (A @ V)
        change -= mean * change.sum(axis=1, keepdims=True)
        return (A.T @ change + penalty * V).ravel()

    def precondition(flat: np.ndarray) -> np.ndarray:
        return centred(by_column(centred(flat))).ravel()

    shape = (gradient.size, gradient.size)
    step, _ = cg(
        LinearOperator(shape, hessian, dtype=np.float64),
        centred(gradient).ravel(),
        M=LinearOperator(shape, precondition, dtype=np.float64),
        rtol=1e-4,
    )
    return centred(step)
