"""Each of scikit-learn's wrappers, around our estimators and around its own."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from samples import any_best_lam, logistic_penalty, sample
from scipy.special import softmax
from sklearn import (
    calibration,
    ensemble,
    feature_selection,
    linear_model,
    multiclass,
    multioutput,
    semi_supervised,
)
from sklearn import model_selection as selection

from jaxreg import estimators

pytestmark = any_best_lam
EXACT = {"solver": "newton-cg", "tol": 1e-12, "max_iter": 1000}


class Ridge(linear_model.Ridge):
    """Without `random_state`, for which an ensemble would draw a number that ours does not take."""

    def __init__(self, alpha=1.0, fit_intercept=True):
        super().__init__(alpha, fit_intercept=fit_intercept)


# Theirs divides its penalty by the rows' weight, so only without one are the Poisson models alike.
PAIRS = {
    "linear": (estimators.Ridge(1.0), Ridge(1.0)),
    "poisson": (
        estimators.PoissonRegression(0),
        linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12),
    ),
    "logistic": (
        estimators.LogisticRegression(1.0),
        linear_model.LogisticRegression(**logistic_penalty(1.0), **EXACT),
    ),
}
PAIRS["softmax"] = PAIRS["logistic"]
WEIGHT = np.random.default_rng(0).integers(0, 4, 60).astype(float)


def two(model):
    return [("a", model), ("b", sklearn.clone(model).set_params(fit_intercept=False))]


ANY = {
    "RFE": lambda m: feature_selection.RFE(m, n_features_to_select=3),
    "RFECV": lambda m: feature_selection.RFECV(m, cv=2, min_features_to_select=4),
    "SelectFromModel": feature_selection.SelectFromModel,
    "sequential": lambda m: feature_selection.SequentialFeatureSelector(
        m, n_features_to_select=1, cv=2
    ),
    "grid search": lambda m: selection.GridSearchCV(m, {"fit_intercept": [True, False]}, cv=2),
}
REGRESSORS = {
    "bagging": lambda m: ensemble.BaggingRegressor(m, 3, random_state=0),
    "boosting": lambda m: ensemble.AdaBoostRegressor(m, n_estimators=3, random_state=0),
    "gradient boosting": lambda m: ensemble.GradientBoostingRegressor(
        init=m, n_estimators=1, random_state=0
    ),
    "stacking": lambda m: ensemble.StackingRegressor(two(m), m, cv=2),
    "voting": lambda m: ensemble.VotingRegressor(two(m)),
}
CLASSIFIERS = {
    "bagging": lambda m: ensemble.BaggingClassifier(m, 3, random_state=0),
    "boosting": lambda m: ensemble.AdaBoostClassifier(m, n_estimators=3, random_state=0),
    "stacking": lambda m: ensemble.StackingClassifier(two(m), m, cv=2),
    "voting": lambda m: ensemble.VotingClassifier(two(m), voting="soft"),
    "calibration": lambda m: calibration.CalibratedClassifierCV(m, cv=2),
    "one-vs-rest": multiclass.OneVsRestClassifier,
    "one-vs-one": multiclass.OneVsOneClassifier,
    "output code": lambda m: multiclass.OutputCodeClassifier(m, random_state=0),
    "self-training": semi_supervised.SelfTrainingClassifier,
}
CASES = [
    pytest.param(family, wrap, id=f"{family} {name}")
    for family in PAIRS
    for name, wrap in (
        ANY | (REGRESSORS if family in ("linear", "poisson") else CLASSIFIERS)
    ).items()
]


@pytest.fixture(params=[False, True], ids=["plain", "routed"])
def routed(request):
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield request.param


def output(model, X):
    methods = ("predict_proba", "decision_function", "predict", "transform")
    return getattr(model, next(name for name in methods if hasattr(model, name)))(X)


def asking(model, routed):
    model = sklearn.clone(model)
    return (
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        if routed
        else model
    )


@pytest.mark.filterwarnings("ignore:::sklearn")
@pytest.mark.parametrize("family, wrap", CASES)
def test_a_wrapper_gives_what_it_gives_around_scikit_learns_estimator(family, wrap, routed):
    X, y = sample(family)
    ours, theirs = (wrap(asking(model, routed)) for model in PAIRS[family])
    if isinstance(theirs, semi_supervised.SelfTrainingClassifier):
        y = np.where(np.arange(60) % 5, y, -1)
    for weight in ({"sample_weight": WEIGHT}, {}):
        try:
            theirs.fit(X, y, **weight)
            break
        except (TypeError, ValueError, NotImplementedError):
            if not weight:
                pytest.skip("scikit-learn does not route through this wrapper")
    assert_allclose(output(ours.fit(X, y, **weight), X), output(theirs, X), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrap", [multioutput.MultiOutputRegressor, multioutput.RegressorChain])
def test_several_targets_one_at_a_time(wrap):
    X, Y = sample("linear", targets=2)
    assert_allclose(*(wrap(model).fit(X, Y).predict(X) for model in PAIRS["linear"]), atol=1e-6)


@pytest.mark.filterwarnings("ignore:::sklearn", "ignore:Class .* stay in training")
@pytest.mark.parametrize("family", ["logistic", "softmax"])
def test_bags_that_miss_a_rare_class(family):
    X, y = sample("logistic")
    y = np.where(np.arange(60) < 2, 2, y * (family == "softmax"))
    ours, theirs, chosen = (
        ensemble.BaggingClassifier(model, 8, max_samples=0.5, random_state=0).fit(X, y)
        for model in (*PAIRS[family], estimators.LogisticRegressionCV([1.0], cv=2))
    )
    assert any(not np.isin([0, 1], rows).any() for rows in ours.estimators_samples_)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)
    assert_allclose(chosen.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("inner", [selection.GroupKFold(3), selection.KFold(3), 3], ids=str)
def test_nested_validation_routes_groups_to_a_splitter_that_asks(inner):
    (X, y), groups, lams = sample("linear"), np.arange(60) // 4, np.geomspace(0.1, 100, 7)
    theirs = selection.KFold(3, shuffle=True, random_state=0) if inner == 3 else inner
    models = (
        estimators.RidgeCV(lams, cv=inner, metric="r2"),
        selection.GridSearchCV(linear_model.Ridge(), {"alpha": lams}, cv=theirs),
    )
    with sklearn.config_context(enable_metadata_routing=True):
        given = {
            "cv": selection.GroupKFold(5),
            "params": {"groups": groups},
            "error_score": "raise",
        }
        assert_allclose(*(selection.cross_val_score(model, X, y, **given) for model in models))


def test_a_request_for_groups_outlasts_the_splitters():
    with sklearn.config_context(enable_metadata_routing=True):
        model = estimators.RidgeCV().set_fit_request(groups=True)
        assert sklearn.clone(model).get_metadata_routing().fit.requests["groups"] is True
        model = estimators.RidgeCV(cv=selection.GroupKFold().set_split_request(groups="site"))
        assert model.get_metadata_routing().fit.requests["groups"] == "site"


@pytest.mark.parametrize("suffix", ["", "CV"])
def test_coefficients_may_be_assigned_without_a_fit(suffix):
    X, y = sample("softmax")
    coef, intercept = np.random.default_rng(0).normal(size=(3, 5)), np.array([0.3, 0, -1])

    def assigned(name, **attributes):
        model = getattr(estimators, name + suffix)()
        vars(model).update(attributes)
        return model

    eta = X @ coef.T + intercept
    assert_allclose(assigned("Ridge", coef_=coef, intercept_=intercept).predict(X), eta)
    counts = assigned("PoissonRegression", coef_=coef[1].tolist(), intercept_=0)
    assert_allclose(counts.predict(X), np.exp(eta[:, 1]))
    model = assigned("LogisticRegression", coef_=coef, intercept_=intercept, classes_=[5, 6, 7])
    assert_allclose(model.predict_proba(X), softmax(eta, axis=1))
    assert model.score(X, y + 5) == np.mean(eta.argmax(axis=1) == y)
    model.coef_, model.intercept_, model.classes_ = coef[:1], intercept[:1], ["a", "b"]
    assert_array_equal(model.predict(X), np.where(eta[:, 0] > 0, "b", "a"))
    model.classes_ = [1, 2, 3]
    with pytest.raises(ValueError, match="classes_ has 3 labels, but coef_ has 1 rows"):
        model.predict(X)
