"""The ridge classifiers beside scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from jaxreg.estimators import RidgeClassifier, RidgeClassifierCV

LAMS = np.logspace(-2, 4, 13)


def sample(kind, n=8, m=90):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((m, n))
    eta = X[:, :4] + rng.standard_normal((m, 4)) + [1, 0, 0, -0.5]
    labels = {
        "two": np.where(eta[:, 0] > 0, "yes", "no"),
        "four": np.array(list("dcba"))[eta.argmax(axis=1)],
        "several": (eta > 0).astype(int),
    }
    return X, labels[kind], rng.uniform(0.2, 3, m)


def assert_equal(ours, theirs, X):
    np.testing.assert_array_equal(ours.classes_, theirs.classes_)
    np.testing.assert_allclose(ours.coef_.ravel(), theirs.coef_.ravel(), atol=1e-9)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-9)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-8)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))


@pytest.mark.parametrize("n", [8, 120])
@pytest.mark.parametrize(
    ("kind", "class_weight"),
    [("two", None), ("two", {"no": 3}), ("four", "balanced"), ("several", None)],
)
def test_they_equal_scikit_learns(kind, class_weight, n):
    X, y, weight = sample(kind, n)
    ours = RidgeClassifier(3, class_weight=class_weight).fit(sparse.csr_array(X), y, weight)
    theirs = linear_model.RidgeClassifier(3, class_weight=class_weight).fit(X, y, weight)
    assert_equal(ours, theirs, X)
    ours = RidgeClassifierCV(LAMS, class_weight=class_weight).fit(X, y, weight)
    theirs = linear_model.RidgeClassifierCV(LAMS, class_weight=class_weight).fit(X, y, weight)
    assert ours.lam_ == theirs.alpha_ and ours.converged_
    assert_equal(pickle.loads(pickle.dumps(ours)), theirs, X)
    assert ours.score(X, y) == theirs.score(X, y)


@pytest.mark.parametrize("grouped", [False, True])
def test_folds_are_stratified_and_go_by_the_squared_error(grouped):
    X, y, _ = sample("four")
    groups, kind = (
        (np.arange(90) // 3, StratifiedGroupKFold) if grouped else (None, StratifiedKFold)
    )
    splitter = kind(3, shuffle=True, random_state=0)
    signs, errors = np.where(y[:, None] == np.unique(y), 1, -1), np.zeros(len(LAMS))
    for train, test in splitter.split(X, y, groups):
        for i, lam in enumerate(LAMS):
            eta = linear_model.Ridge(lam).fit(X[train], signs[train]).predict(X[test])
            errors[i] += ((eta - signs[test]) ** 2).sum() / signs.size
    for cv in (3, splitter):
        model = RidgeClassifierCV(LAMS, cv=cv).fit(X, y, groups=groups)
        np.testing.assert_allclose(model.result_.mean_loss.mean(axis=1), errors)
        assert model.lam_ == LAMS[errors.argmin()]


def test_a_table_with_levels_and_the_default_grid():
    X, y, _ = sample("four")
    table = pd.DataFrame({"x": X[:, 0], "side": np.where(X[:, 1] > 0, "left", "right")})
    ours, encoded = RidgeClassifierCV().fit(table, y), pd.get_dummies(table)
    theirs = linear_model.RidgeClassifierCV(ours.lams_).fit(encoded, y)
    np.testing.assert_allclose(ours.decision_function(table), theirs.decision_function(encoded))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0.5, 1.5, 2.25, 0.5], {}, "continuous"),
        ([1, 1, 1, 1], {}, "only one class"),
        ([0, 1, 0, 1], {"class_weight": {0: -1}}, "class_weight"),
        ([[0, 2], [1, 0], [0, 1], [1, 1]], {}, "must be 0 or 1"),
    ],
)
def test_bad_labels_and_weights_are_refused(y, options, message):
    with pytest.raises(ValueError, match=message):
        RidgeClassifier(**options).fit(np.eye(4), y)
