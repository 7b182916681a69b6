"""Data in bands, and its held-out loss by the reference solver, for the tests of tuning."""

import numpy as np
import reference


def make_bands(family, m, n, targets=None, seed=0):
    """Three interleaved groups of columns: strong, weak, and useless."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((m, n)) + 0.5 * rng.standard_normal((m, 1)) + rng.standard_normal(n)
    bands, outputs = np.arange(n) % 3, 3 if family == "softmax" else targets or 1
    coef = rng.standard_normal((n, outputs)) * np.array([3, 0.8, 0])[bands, None] / np.sqrt(n)
    eta = (X - X.mean(axis=0)) @ coef
    if family == "softmax":
        return X, (eta + rng.gumbel(size=eta.shape)).argmax(axis=1), bands
    if family == "linear":
        y = 2 + eta + rng.standard_normal(eta.shape)
    elif family == "logistic":
        y = (eta + rng.logistic(size=eta.shape) > 0).astype(int)
    else:
        y = rng.poisson(np.exp(0.5 + 0.4 * eta))
    return X, y if targets else y[:, 0], bands


def label_pairs(labels):
    return [(labels != k, labels == k) for k in np.unique(labels)]


def held_out_loss(X, y, lams, pairs, family="linear", **options):
    """For one target, one λ per feature, and (train, test) masks."""
    weight = options.pop("sample_weight", np.ones(len(y)))
    factor = options.pop("penalty_factor", 1) * lams
    offset = options.get("offset", np.zeros(len(y))).reshape(len(y), -1)
    total = 0
    for train, test in pairs:
        coef, intercept = reference.solve(
            X, y, 1, family, weight * train, penalty_factor=factor, **options
        )
        eta = (X @ coef + intercept).reshape(len(y), -1) + offset
        total += (weight * test) @ reference.held_out_loss(family, eta, y)
    return total / sum(weight @ test for _, test in pairs)


def one_step_loss(X, y, lams, family):
    """Each row predicted after one Newton step on the other rows, taken literally."""
    coef, intercept = reference.solve(X, y, 1, family, penalty_factor=lams)
    A, theta, ridge = np.c_[np.ones(len(y)), X], np.r_[intercept, coef], np.r_[0, lams]
    slope, curvature = (x.ravel() for x in reference.derivatives(family, (A @ theta)[:, None], y))
    eta = np.zeros(len(y))
    for i, keep in enumerate(1 - np.eye(len(y))):
        hessian = (A.T * keep * curvature) @ A + np.diag(ridge)
        eta[i] = A[i] @ (theta - np.linalg.solve(hessian, A.T @ (keep * slope) + ridge * theta))
    return reference.held_out_loss(family, eta, y).mean()
