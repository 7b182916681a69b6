"""The estimators against scikit-learn's own, and inside its tools."""

import inspect
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxreg
from jaxreg import estimators
from jaxreg.estimators import (
    LogisticRegression,
    LogisticRegressionCV,
    PoissonRegression,
    PoissonRegressionCV,
    Ridge,
    RidgeCV,
)

# The shape that most of scikit-learn's checks use, so that the compiled programs are shared.
ROWS, NAMES = 30, ["a", "b", "c"]
WEIGHT = np.random.default_rng(1).uniform(0.5, 2, ROWS)
OFFSET = np.random.default_rng(2).uniform(-0.5, 0.5, ROWS)
FOLDS = KFold(3, shuffle=True, random_state=0)
LAMS = [1e-3, 3.0, 1e3]
FAMILIES = {
    "linear": (Ridge, RidgeCV),
    "logistic": (LogisticRegression, LogisticRegressionCV),
    "softmax": (LogisticRegression, LogisticRegressionCV),
    "poisson": (PoissonRegression, PoissonRegressionCV),
}
every_family = pytest.mark.parametrize("family", FAMILIES)
every_estimator = pytest.mark.parametrize("name", estimators.__all__)
on_the_edge = pytest.mark.filterwarnings("ignore:The best λ.* is on the edge")


def data(family, targets=None):
    X, y = reference.make_data(family, ROWS, len(NAMES), targets=targets)
    return X, np.array(["ant", "bee", "cat"])[y] if family in ("logistic", "softmax") else y


def peer(family, lam, total_weight=ROWS):
    tight = {"tol": 1e-8, "solver": "newton-cholesky"}
    if family == "poisson":
        return linear_model.PoissonRegressor(alpha=lam / total_weight, **tight)
    if family == "linear":
        return linear_model.Ridge(alpha=lam)
    model = linear_model.LogisticRegression(**tight)
    return model.set_params(**{"alpha": lam} if hasattr(model, "alpha") else {"C": 1 / lam})


def assert_alike(found, expected):
    assert np.shape(found) == np.shape(expected)
    if np.asarray(expected).dtype.kind == "f":
        assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
    else:
        assert_array_equal(found, expected)


def assert_same_model(ours, theirs, X, y):
    for name in ("coef_", "intercept_", "classes_", "n_features_in_"):
        assert hasattr(ours, name) == hasattr(theirs, name)
        if hasattr(theirs, name):
            assert_alike(getattr(ours, name), getattr(theirs, name))
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        assert hasattr(ours, name) == hasattr(theirs, name)
        if hasattr(theirs, name):
            assert_alike(getattr(ours, name)(X), getattr(theirs, name)(X))
    assert_alike(ours.score(X, y, WEIGHT), theirs.score(X, y, WEIGHT))


@every_family
def test_attributes_predictions_and_score_are_scikit_learns(family):
    X, y = data(family)
    ours = FAMILIES[family][0](lam=2).fit(X, y, WEIGHT)
    assert_same_model(ours, peer(family, 2, WEIGHT.sum()).fit(X, y, WEIGHT), X, y)
    assert (ours.lam_, ours.converged_) == (2, True)


@every_family
def test_sparse_rows_give_the_dense_model(family):
    X, y = data(family)
    X = scipy.sparse.csr_array(X * (X > 0))
    ours = FAMILIES[family][0](lam=2).fit(X, y)
    assert_same_model(ours, peer(family, 2).fit(X.toarray(), y), X, y)


@pytest.mark.parametrize("class_weight", ["balanced", {"ant": 3}])
def test_class_weights_are_scikit_learns(class_weight):
    X, y = data("softmax")
    ours, theirs = LogisticRegression(), peer("softmax", 1)
    fitted = (model.set_params(class_weight=class_weight).fit(X, y) for model in (ours, theirs))
    assert_same_model(*fitted, X, y)


def test_ridge_takes_one_lambda_per_target():
    X, Y = data("linear", targets=2)
    lams = np.array([0.5, 20])
    assert_same_model(Ridge(lams).fit(X, Y), peer("linear", lams).fit(X, Y), X, Y)


def test_poisson_with_several_targets_stacks_the_fits_and_averages_the_scores():
    X, Y = data("poisson", targets=2)
    ours, theirs = PoissonRegression().fit(X, Y), [peer("poisson", 1).fit(X, y) for y in Y.T]
    assert_alike(ours.coef_, [model.coef_ for model in theirs])
    scores = [model.score(X, y) for model, y in zip(theirs, Y.T, strict=True)]
    assert_alike(ours.score(X, Y), np.mean(scores))
    with pytest.raises(ValueError, match="y has 1 targets, but the fit has 2"):
        ours.score(X, Y[:, 0])


@on_the_edge
@every_family
def test_cross_validation_picks_what_a_grid_search_over_scikit_learn_picks(family):
    X, y = data(family)
    scoring = {"linear": "neg_mean_squared_error", "poisson": "neg_mean_poisson_deviance"}.get(
        family, "neg_log_loss"
    )
    scores = [
        cross_val_score(peer(family, lam, 20), X, y, cv=FOLDS, scoring=scoring).mean()
        for lam in LAMS
    ]
    ours = FAMILIES[family][1](LAMS, cv=FOLDS).fit(X, y)
    assert_allclose(-ours.result_.mean_loss, scores, rtol=1e-4)
    assert ours.lam_ == LAMS[np.argmax(scores)] <= ours.lam_1se_
    assert ours.lams_.tolist() == LAMS
    assert_same_model(ours, peer(family, ours.lam_).fit(X, y), X, y)


@on_the_edge
@pytest.mark.parametrize("per_target", [True, False])
def test_ridge_by_leave_one_out_is_scikit_learns_ridge_cv(per_target):
    X, Y = data("linear", targets=2)
    Y[:, 1] = OFFSET
    ours = RidgeCV(LAMS, cv="loo", per_target=per_target).fit(X, Y)
    theirs = linear_model.RidgeCV(LAMS, alpha_per_target=per_target).fit(X, Y)
    assert len(np.unique(theirs.alpha_)) == 1 + per_target
    assert_alike(ours.lam_, theirs.alpha_)
    assert_same_model(ours, theirs, X, Y)


@on_the_edge
def test_groups_stay_whole_in_the_folds():
    (X, y), groups = data("linear"), np.arange(ROWS) % 3
    ours = RidgeCV(LAMS, cv=3, metric="r2").fit(X, y, groups=groups)
    scores = [
        cross_val_score(peer("linear", lam), X, y, groups=groups, cv=GroupKFold(3)) for lam in LAMS
    ]
    assert_allclose(ours.result_.mean_score, np.mean(scores, axis=1))


@every_estimator
def test_the_parameters_are_those_of_the_function_with_its_defaults(name):
    function = jaxreg.cross_validate if name.endswith("CV") else jaxreg.fit
    defaults = {key: p.default for key, p in inspect.signature(function).parameters.items()}
    data_or_fixed = {"X", "y", "sample_weight", "offset", "groups", "refit", "df", "fraction"}
    data_or_fixed |= {"batch_axis", "outer_cv", "init"}
    data_or_fixed.add("per_target" if "Logistic" in name or "Class" in name else "class_weight")
    data_or_fixed |= set() if "GLM" in name else {"family"}
    data_or_fixed |= set() if "Kernel" in name else {"kernel", "kernel_options"}
    defaults["kernel"] = "rbf"
    if name == "RidgeClassifierCV":
        defaults["cv"], data_or_fixed = "loo", data_or_fixed | {"metric"}
    expected = {key: value for key, value in defaults.items() if key not in data_or_fixed}
    assert getattr(estimators, name)().get_params() == expected


def test_the_options_reach_the_fit():
    X, y = data("linear")
    options = {"standardize": True, "fit_intercept": False, "penalty_factor": [0, 1, 9]}
    ours = Ridge(2, memory=2e9, devices=jax.devices(), **options).fit(X, y)
    assert_alike(ours.coef_, reference.solve(X, y, 2, **options)[0])
    with pytest.raises(ValueError, match="memory"):
        Ridge(memory=-1).fit(X, y)


def test_a_clone_keeps_the_devices_and_a_pickle_leaves_them_behind():
    X, y = data("linear")
    ours = Ridge(2, devices=jax.devices()).fit(X, y)
    twin, restored = clone(ours), pickle.loads(pickle.dumps(ours))
    assert twin.get_params() == ours.get_params() and not hasattr(twin, "coef_")
    assert restored.devices is None and ours.devices == jax.devices()
    assert_array_equal(restored.predict(X), ours.predict(X))


@every_family
def test_a_grid_search_over_a_pipeline_scores_as_with_scikit_learns_model(family):
    X, y = data(family)
    pipeline = make_pipeline(StandardScaler(), FAMILIES[family][0]())
    key = f"{pipeline.steps[-1][0]}__lam"
    search = GridSearchCV(pipeline, {key: [0.3, 30]}, cv=FOLDS, error_score="raise").fit(X, y)
    expected = [
        cross_val_score(make_pipeline(StandardScaler(), peer(family, lam, 20)), X, y, cv=FOLDS)
        for lam in (0.3, 30)
    ]
    assert_alike(search.cv_results_["mean_test_score"], np.mean(expected, axis=1))
    assert search.best_estimator_[-1].lam_ == search.best_params_[key]


def test_an_offset_is_routed_to_each_folds_fit_and_score():
    X, y = data("poisson")
    expected = []
    for train, test in FOLDS.split(X):
        coef, intercept = reference.solve(X[train], y[train], 1, "poisson", offset=OFFSET[train])
        mean = np.exp(X @ coef + intercept + OFFSET)
        null = np.exp(OFFSET[test]) * y[test].sum() / np.exp(OFFSET[test]).sum()
        deviances = [mean_poisson_deviance(y[test], guess) for guess in (mean[test], null)]
        expected.append(1 - deviances[0] / deviances[1])
    with sklearn.config_context(enable_metadata_routing=True):
        ours = PoissonRegression().set_fit_request(offset=True).set_score_request(offset=True)
        scores = cross_val_score(ours, X, y, cv=FOLDS, params={"offset": OFFSET})
    assert_alike(scores, expected)


@on_the_edge
@pytest.mark.parametrize("ours", [Ridge(3), RidgeCV([3], cv=FOLDS)], ids=repr)
def test_a_fit_with_an_offset_needs_one_to_predict(ours):
    X, y = data("linear")
    ours.fit(X, y, WEIGHT, offset=OFFSET)
    theirs = peer("linear", 3).fit(X, y - OFFSET, WEIGHT)
    assert_alike(ours.predict(X, offset=OFFSET), theirs.predict(X) + OFFSET)
    with pytest.raises(ValueError, match="pass offset="):
        ours.score(X, y)


def test_an_offset_shifts_every_output_of_a_classifier():
    X, y = data("logistic")
    ours = LogisticRegression().fit(X, y)
    assert_alike(ours.decision_function(X, offset=OFFSET), ours.decision_function(X) + OFFSET)
    assert_alike(ours.predict_proba(X, offset=900)[:, 1], np.ones(ROWS))
    assert_alike(ours.predict_log_proba(X, offset=900)[:, 0], -ours.decision_function(X) - 900)
    assert ours.score(X, y, offset=900) == np.mean(y == "bee")


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_frames_keep_their_names_and_errors_name_the_column(library):
    X, y = data("logistic")
    columns = dict(zip(NAMES, X.T, strict=True))
    frame, labels = library.DataFrame(columns), library.Series(y.tolist())
    ours = LogisticRegression(penalty_factor={"c": 0}).fit(frame, labels)
    coef, _ = reference.solve(X, 1 * (y == "bee"), 1, "logistic", penalty_factor=[1, 1, 0])
    assert_alike(ours.coef_[0], coef)
    assert ours.feature_names_in_.tolist() == ours.result_.feature_names == NAMES
    assert ours.score(frame, labels) == np.mean(ours.predict(frame) == y)
    with pytest.raises(ValueError, match="same order"):
        ours.predict(frame[NAMES[::-1]])
    with pytest.raises(TypeError, match="column 'b'.*not numbers"):
        ours.predict(library.DataFrame(columns | {"b": labels}))


def test_a_masked_value_is_refused_and_not_unmasked():
    X, y = data("linear")
    with pytest.raises(ValueError, match="masked value"):
        Ridge().fit(np.ma.masked_greater(X, 1), y)


@every_family
def test_predictions_follow_edits_to_the_coefficients(family):
    X, y = data(family)
    ours, theirs = FAMILIES[family][0]().fit(X, y), peer(family, 1).fit(X, y)
    for model in (ours, theirs):
        model.coef_, model.intercept_ = model.coef_ * [1, 0, 2], model.intercept_ + 1
    assert_same_model(ours, theirs, X, y)


def test_a_fit_that_failed_leaves_the_estimator_unfitted():
    X, y = data("linear")
    ours = Ridge(lam=-1)
    with pytest.raises(ValueError, match="lam must not be negative"):
        ours.fit(X, y)
    with pytest.raises(NotFittedError):
        ours.predict(X)


def test_a_fit_that_did_not_converge_says_so_at_the_callers_line():
    with pytest.warns(jaxreg.ConvergenceWarning) as caught:
        ours = LogisticRegression(max_iter=1).fit(*data("logistic"))
    assert not ours.converged_ and caught[0].filename == __file__


def test_the_repr_shows_only_what_was_set():
    assert repr(RidgeCV([1, 2], cv="loo")) == "RidgeCV(cv='loo', lams=[1, 2])"
