"""An independent solver: hand-derived derivatives and Newton's method, in NumPy."""

import numpy as np
from scipy.special import expit, logsumexp, softmax, xlogy

WIDE = np.longdouble


def loss(family, eta, y):
    """Per row, for η of shape (rows, classes or 1)."""
    if family == "softmax":
        return logsumexp(eta, axis=1) - eta[np.arange(len(y)), y]
    eta = eta[:, 0]
    if family == "linear":
        return (eta - y) ** 2 / 2
    if family == "logistic":
        return np.logaddexp(0, (1 - 2 * y) * eta)
    if family == "binomial":
        return y * np.logaddexp(0, -eta) + (1 - y) * np.logaddexp(0, eta)
    if family == "gamma":
        return y * np.exp(-eta) + eta
    if p := getattr(family, "power", None):
        return np.exp((2 - p) * eta) / (2 - p) - y * np.exp((1 - p) * eta) / (1 - p)
    if alpha := getattr(family, "alpha", None):
        return (y + 1 / alpha) * np.log1p(alpha * np.exp(eta)) - y * eta
    return np.exp(eta) - y * eta


def held_out_loss(family, eta, y):
    value = loss(family, eta.reshape(len(y), -1), y)
    if family == "poisson":
        return 2 * (value - y + xlogy(y, y))
    if family == "binomial":
        return 2 * (value + xlogy(y, y) + xlogy(1 - y, 1 - y))
    if family == "gamma":
        return 2 * (value - 1 - np.log(y))
    if p := getattr(family, "power", None):
        return 2 * (value + y ** (2 - p) / ((1 - p) * (2 - p)))
    if alpha := getattr(family, "alpha", None):
        return 2 * (value - (y + 1 / alpha) * np.log1p(alpha * y) + xlogy(y, y))
    return 2 * value if family == "linear" else value


def derivatives(family, eta, y):
    """The slope (rows, classes) and curvature (rows, classes, classes) of the loss in η."""
    if family == "softmax":
        p, eye = softmax(eta, axis=1), np.eye(eta.shape[1])
        rest = p @ (1 - eye)
        curvature = np.where(eye, (p * rest)[:, None], -p[:, :, None] * p[:, None])
        return np.where(eye[y], -rest, p), curvature
    y = y[:, None]
    if family == "linear":
        return eta - y, np.ones_like(eta)[..., None]
    if family == "logistic":
        return np.where(y, -expit(-eta), expit(eta)), (expit(eta) * expit(-eta))[..., None]
    if family == "binomial":
        return (1 - y) * expit(eta) - y * expit(-eta), (expit(eta) * expit(-eta))[..., None]
    if family == "gamma":
        return 1 - y * np.exp(-eta), (y * np.exp(-eta))[..., None]
    if p := getattr(family, "power", None):
        up, down = np.exp((2 - p) * eta), y * np.exp((1 - p) * eta)
        return up - down, ((2 - p) * up + (p - 1) * down)[..., None]
    if alpha := getattr(family, "alpha", None):
        mu = np.exp(eta)
        return (mu - y) / (1 + alpha * mu), (mu * (1 + alpha * y) / (1 + alpha * mu) ** 2)[
            ..., None
        ]
    return np.exp(eta) - y, np.exp(eta)[..., None]


def solve(
    X,
    y,
    lam,
    family="linear",
    sample_weight=None,
    offset=None,
    penalty_factor=None,
    standardize=False,
    fit_intercept=True,
    start=None,
    penalty_matrix=None,
):
    """(coef, intercept), or None where Newton's method does not settle to 1e-9.

    Gradients are taken in extended precision, so that the answer is more exact than float64 allows
    the solver under test to be. A (coef, intercept) as `start` only saves steps.
    """
    X, y = np.asarray(X, WIDE), np.asarray(y)
    m, n = X.shape
    classes = y.max() + 1 if family == "softmax" else 1
    w = np.ones(m) if sample_weight is None else np.asarray(sample_weight, float)
    offset = np.zeros((m, 1)) if offset is None else np.reshape(offset, (m, -1))
    X, y, offset, w = X[w > 0], y[w > 0], offset[w > 0], w[w > 0].astype(WIDE)
    constant = np.ptp(X, axis=0) == 0
    mean = np.where(constant, X[0], w @ X / w.sum())
    sd = np.where(constant, 1, np.sqrt(w @ (X - mean) ** 2 / w.sum()))
    factor = np.ones(n) if penalty_factor is None else np.asarray(penalty_factor, float)
    unit = np.ones(n) if standardize else sd
    ridge = (
        lam * (np.diag(factor) if penalty_matrix is None else penalty_matrix) / unit / unit[:, None]
    )
    A = (X - mean * fit_intercept) / sd
    if penalty_matrix is None:  # Any penalty gives a column of zeros the coefficient of least norm.
        ridge = ridge + np.diag(~A.any(axis=0) & (np.diag(ridge) == 0))
    if fit_intercept:
        A, ridge = np.c_[np.ones(len(A)), A], np.pad(ridge, (1, 0))
    d, plain = A.shape[1], A.astype(float)

    def pull(theta):
        return np.diag(ridge)[:, None] * theta if penalty_matrix is None else ridge @ theta

    def cost(theta):
        with np.errstate(over="ignore"):
            return w @ loss(family, A @ theta + offset, y) + (theta * pull(theta)).sum() / 2

    theta = np.zeros((d, classes), WIDE)
    if start is not None:
        coef = np.reshape(start[0], (n, classes))
        theta += np.vstack([start[1] + mean @ coef, coef * sd[:, None]])[-d:]
        theta -= theta.mean(axis=1, keepdims=True) * (classes > 1)
    for _ in range(300):
        slope, curvature = derivatives(family, A @ theta + offset, y)
        grad = A.T @ (w[:, None] * slope) + pull(theta)
        weighted = (w[:, None, None] * curvature).astype(float)
        H = np.tensordot(plain, weighted[:, :, None] * plain[:, None, :, None], (0, 0))
        H = H.reshape(d * classes, -1) + np.kron(ridge.astype(float), np.eye(classes))
        if classes > 1:
            H += np.kron(
                np.diag(np.diag(H).reshape(d, -1).min(axis=1)), np.ones((classes, classes))
            )
        root = np.sqrt(np.diag(H))
        if not root.all():
            return None
        sizes = np.abs(np.linalg.eigvalsh(H / root / root[:, None]))
        if sizes.max() > 1e15 * sizes.min():
            return None
        step = np.linalg.solve(H / root / root[:, None], grad.ravel().astype(float) / root) / root
        step, length, before = step.reshape(d, classes), 1.0, cost(theta)
        while not cost(theta - length * step) <= before + 1e-15 * abs(before) and length > 1e-20:
            length /= 2
        theta = theta - length * step
        slopes = np.s_[int(fit_intercept) :]
        if abs(step).max() <= 1e-9 * abs(theta).max() + 1e-16 and all(
            np.linalg.norm(step[slopes] / unit) <= 1e-9 * np.linalg.norm(theta[slopes] / unit)
            for unit in (1, sd[:, None])
        ):
            coef = theta[slopes] / sd[:, None]
            intercept = (theta[0] - mean @ coef) * fit_intercept
            coef, intercept = coef.astype(float), intercept.astype(float)
            return (coef, intercept) if classes > 1 else (coef[:, 0], intercept[0])
    return None


def relative_error(found, expected, sd=1.0):
    """The larger of the 2-norm errors of the coefficients as they are and times `sd`."""
    found, expected = (np.reshape(x, (len(x), -1)) for x in (found, expected))
    units = (1, np.reshape(sd, (-1, 1)))
    return max(np.linalg.norm((found - expected) * u) / np.linalg.norm(expected * u) for u in units)


def make_data(family, m, n, seed=0, targets=None, classes=3):
    """Correlated columns with a moderate signal."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((m, n)) + 0.5 * rng.standard_normal((m, 1)) + rng.standard_normal(n)
    outputs = classes if family == "softmax" else targets or 1
    eta = (X - X.mean(axis=0)) @ rng.standard_normal((n, outputs)) / np.sqrt(n)
    if family == "softmax":
        y = (1.5 * eta + rng.gumbel(size=eta.shape)).argmax(axis=1)
        y[: 3 * classes] = np.repeat(np.arange(classes), 3)
        return X, y
    if family == "linear":
        y = 2 + eta + rng.standard_normal(eta.shape)
    elif family == "logistic":
        y = (2 * eta + rng.logistic(size=eta.shape) > 0).astype(int)
    elif family == "binomial":
        y = rng.binomial(5, expit(1.5 * eta)) / 5
    elif family == "gamma":
        y = rng.gamma(2, np.exp(0.6 * eta))
    elif hasattr(family, "power"):
        y = rng.gamma(2 * rng.poisson(np.exp(0.5 + 0.4 * eta)), np.exp(0.2 * eta))
    elif hasattr(family, "alpha"):
        y = rng.poisson(rng.gamma(2, np.exp(0.5 + 0.6 * eta)))
    else:
        y = rng.poisson(np.exp(0.5 + 0.6 * eta))
    return X, y if targets else y[:, 0]


def on_rows(options, rows):
    """The options for a fit on these rows."""
    per_row = ("sample_weight", "offset")
    return {k: v[rows] if k in per_row and v is not None else v for k, v in options.items()}


def predictor(X, solution, offset=None):
    """η for these rows: (rows,), or (rows, classes)."""
    coef, intercept = solution
    return np.asarray(X, float) @ coef + intercept + (0 if offset is None else offset)


def mean(family, eta):
    if family == "softmax":
        return softmax(eta, axis=-1)
    return {"linear": np.asarray, "logistic": expit, "binomial": expit}.get(family, np.exp)(eta)


def held_out_predictor(X, y, lam, train, test, family="linear", **options):
    """η on the `test` rows, from a separate fit on a copy of the `train` rows."""
    solution = solve(X[train], y[train], lam, family, **on_rows(options, train))
    return predictor(X[test], solution, on_rows(options, test).get("offset"))


def fold_losses(X, y, lams, pairs, family="linear", **options):
    """(folds, λ): the weighted mean held-out loss, by one fit for each."""
    losses = np.empty((len(pairs), len(lams)))
    for k, (train, test) in enumerate(pairs):
        weight = on_rows(options, test).get("sample_weight")
        solution = None
        for i in np.argsort(lams)[::-1]:
            given = on_rows(options, train) | {"start": solution}
            solution = solve(X[train], y[train], lams[i], family, **given)
            eta = predictor(X[test], solution, on_rows(options, test).get("offset"))
            losses[k, i] = np.average(held_out_loss(family, eta, y[test]), weights=weight)
    return losses


def left_out_predictor(X, y, lam, family="linear", **options):
    """Each row's η from a fit on all the others."""
    rows = np.arange(len(y))
    return np.concatenate(
        [held_out_predictor(X, y, lam, rows != i, rows == i, family, **options) for i in rows]
    )
