"""scikit-learn's scorers and functions, and what a caller's own metric is handed."""

import warnings
from functools import cache, partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import LAMS, any_best_lam, each_family, option, pairs_of, sample, thirds
from scipy import sparse
from sklearn import metrics
from sklearn.model_selection import cross_val_score

import jaxreg
from jaxreg import estimators

pytestmark = any_best_lam
ESTIMATORS = {"linear": "Ridge", "poisson": "PoissonRegression"}
# Scorers of numbers. For classes these names mean the probabilities' error, or nothing.
OF_NUMBERS = ("r2", "explained_variance", "_error", "_deviance", "absolute_error_score")


def estimator(family, lam=1.0, **options):
    return getattr(estimators, ESTIMATORS.get(family, "LogisticRegression"))(lam, **options)


@cache
def fitted(family, labels=None):
    X, y = sample(family)
    y = np.array(labels)[y] if labels else y + (family == "poisson") + 20 * (family == "linear")
    return X, y, estimator(family).fit(X, y)


def theirs(scorer, *args, **kwargs):
    """None where scikit-learn refuses."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return scorer(*args, **kwargs)
        except (ValueError, TypeError, AttributeError):
            return None


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "family, labels",
    [("linear", None), ("poisson", None), ("logistic", None), ("logistic", (1, 2))]
    + [("softmax", None), ("softmax", ("a", "b", "c"))],
    ids=str,
)
def test_every_name_that_suits_the_family_has_scikit_learns_value(family, labels, weighted):
    X, y, model = fitted(family, labels)
    weight = {"sample_weight": option("sample_weight", family, X)} if weighted else {}
    compared = 0
    for name in metrics.get_scorer_names():
        if name.endswith(OF_NUMBERS) != (family in ESTIMATORS) or name == "max_error":
            continue
        scorer = theirs(metrics.get_scorer, name)
        if (expected := theirs(scorer, model, X, y, **weight)) is not None:
            for metric in (name, scorer):
                found = model.result_.score(X, y, metric, **weight)
                assert found == pytest.approx(expected, rel=1e-9), name
            compared += 1
    assert compared >= 12


@pytest.mark.filterwarnings("ignore:The λ with the highest")
@pytest.mark.parametrize("labels", [None, ("x", "y", "z")], ids=str)
@pytest.mark.parametrize("family", ["logistic", "softmax"])
@pytest.mark.parametrize(
    "name, method",
    [
        ("log_loss", "predict_proba"),
        ("d2_log_loss_score", "predict_proba"),
        ("hinge_loss", "decision_function"),
        ("matthews_corrcoef", "predict"),
    ],
)
def test_scikit_learns_functions_are_known_whatever_their_parameters_are_called(
    name, method, family, labels
):
    (X, y, model), function = fitted(family, labels), getattr(metrics, name)
    expected = function(y, getattr(model, method)(X))
    for metric in (function, partial(function)):
        assert model.result_.score(X, y, metric) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", ["f1", "precision", "average_precision"])
def test_without_a_label_1_the_later_class_is_positive(name):
    (X, y, coded), (_, words, named) = fitted("logistic"), fitted("logistic", ("no", "yes"))
    expected = metrics.get_scorer(name)(coded, X, y)
    assert named.result_.score(X, words, name) == pytest.approx(expected)
    function = getattr(metrics, f"{name}_score")
    assert named.result_.score(X, words, function) == pytest.approx(expected)


def test_a_sure_mistake_costs_what_it_does_in_scikit_learn():
    X, y, model = fitted("logistic")
    rows = np.flatnonzero(np.abs(model.decision_function(X)) > 0.1)
    expected = -metrics.log_loss(y[rows], model.predict_proba(1e4 * X[rows]))
    assert model.result_.score(1e4 * X[rows], y[rows], "neg_log_loss") == pytest.approx(expected)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 7}, {2: 0}], ids=str)
@pytest.mark.parametrize("metric", ["accuracy", "f1_macro", metrics.accuracy_score])
def test_class_weights_never_enter_a_score_or_its_mean(metric, class_weight):
    (X, y), labels = sample("softmax"), np.minimum(np.arange(60) % 5, 2)
    given = {"family": "softmax", "class_weight": class_weight}
    result = jaxreg.cross_validate(X, y, [1.0], cv=labels, metric=metric, **given)
    if class_weight == "balanced":  # which is worked out once, on all rows
        class_weight = dict(enumerate(20 / np.bincount(y)))
    model, scoring = estimator("softmax", class_weight=class_weight), metric
    with warnings.catch_warnings(action="ignore"):
        scoring = metrics.make_scorer(metric) if callable(metric) else metric
        expected = cross_val_score(model, X, y, cv=pairs_of(labels), scoring=scoring)
    assert_allclose(result.score[:, 0], expected)
    assert_allclose(result.mean_score, np.average(expected, weights=np.bincount(labels)))


@pytest.mark.parametrize("cv", ["loo", "alo"])
def test_leave_one_out_scores_no_class_weights_either(cv):
    X, y = sample("logistic")
    given = {"family": "logistic", "class_weight": {1: 9}, "keep_predictions": True}
    result = jaxreg.cross_validate(X, y, [1.0], cv=cv, metric="recall_macro", **given)
    expected = metrics.recall_score(y, result.predictions > 0.5, average="macro")
    assert_allclose(result.mean_score, expected)


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
@pytest.mark.parametrize("family", ["linear", "softmax"])
def test_a_scorer_gets_the_held_out_rows_as_they_were_passed_and_a_real_model(family, library):
    X, y = sample(family)
    y = y if family == "linear" else np.array(["a", "b", "c"])[y]
    frame, seen = library.DataFrame(dict(zip("vwxyz", X.T, strict=True))), []

    def scorer(model, rows, truth):
        seen.append((rows, truth, model.coef_, model.predict(rows), model.predict(rows[:3])))
        return 0.0

    jaxreg.cross_validate(
        frame, library.Series(y), [1.0], cv=thirds(X), metric=scorer, family=family
    )
    for (train, test), (rows, truth, coef, all_, some) in zip(
        pairs_of(thirds(X)), seen, strict=True
    ):
        assert type(rows) is library.DataFrame and type(truth) is library.Series
        assert_array_equal(rows.to_numpy(), X[test])
        assert truth.to_list() == y[test].tolist()
        assert_allclose(coef, estimator(family).fit(X[train], y[train]).coef_, rtol=1e-5)
        assert all_[:3].tolist() == pytest.approx(some.tolist())


def test_a_scorer_gets_sparse_rows_and_each_target_with_its_own_model():
    X, Y = sample("linear", targets=3)
    own = lambda model, rows, y: metrics.r2_score(y, rows @ model.coef_ + model.intercept_)  # noqa: E731
    found, expected = (
        jaxreg.cross_validate(sparse.coo_matrix(X), Y + 9, LAMS, metric=m) for m in (own, "r2")
    )
    assert_allclose(found.score, expected.score)
    assert_allclose(found.sweep.score(X, Y, own), found.sweep.score(X, Y))
    with pytest.raises(TypeError, match="leave-one-out has another model for every row"):
        jaxreg.cross_validate(X, Y, LAMS, metric=own, cv="loo")


def test_a_function_gets_y_with_its_index_name_and_type():
    X, Y = sample("poisson", targets=2)
    frame, seen = pd.DataFrame(Y.astype("int16"), np.arange(60) + 100, ["a", "b"]), []
    keep = lambda y_true, y_pred: seen.append(y_true) or 0.0  # noqa: E731
    jaxreg.cross_validate(X, frame, [1.0], cv=thirds(X), family="poisson", metric=keep)
    pd.testing.assert_series_equal(seen[0], frame["a"].iloc[::3])
    pd.testing.assert_series_equal(seen[-1], frame["b"].iloc[2::3])


def test_a_function_that_needs_arrays_still_gets_them():
    X, y = sample("linear")
    top = lambda y_true, y_pred: y_true[np.argsort(y_pred)[-5:]].mean()  # noqa: E731
    found, expected = (jaxreg.cross_validate(X, v, LAMS, metric=top) for v in (pd.Series(y), y))
    assert_array_equal(found.score, expected.score)


def test_a_permuted_y_reaches_a_function_with_its_own_labels():
    X, y = sample("logistic")
    own = lambda y_true, y_pred: np.mean(y_true == y_pred)  # noqa: E731
    y, given = pd.Series(np.array(["no", "yes"])[y]), {"family": "logistic", "permutations": 5}
    found, expected = (
        jaxreg.permutation_test(X, y, [1.0], metric=m, **given) for m in (own, "accuracy")
    )
    assert_allclose(found.null_scores, expected.null_scores)


@pytest.mark.parametrize(
    "metric, message",
    [
        (lambda a, b: a - b, r"metric must return one number.*shape \(12,\).*mean"),
        (lambda a, b: None, "metric must return one number.*None.*return"),
        (lambda a, b: "high", "metric must return one number.*'high'"),
        (lambda a: 0, r"metric must be a function of \(y_true, y_pred\) or"),
        (["r2", "pearson"], "not available"),
        ("accuracy", "not available for the linear family"),
        ("rand_score", "not available for the linear family"),
        (metrics.roc_auc_score, "is for classes"),
        (metrics.f1_score, "undefined in every fold.*f1_score raised: .*continuous"),
    ],
)
def test_a_metric_that_cannot_serve_is_explained(metric, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxreg.cross_validate(*sample("linear"), LAMS, metric=metric)


@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning", "ignore:The metric is undefined")
@pytest.mark.parametrize(
    "family, metric",
    [
        ("logistic", "roc_auc"),
        ("logistic", "average_precision"),
        ("logistic", lambda y_true, y_prob: -metrics.log_loss(y_true, y_prob)),
        ("poisson", partial(metrics.d2_tweedie_score, power=1)),
        ("linear", "explained_variance"),
    ],
)
def test_a_target_of_zeros_never_stops_the_others(family, metric):
    X, Y = sample(family, targets=2)
    given = {"lams": LAMS, "cv": thirds(X), "family": family, "metric": metric}
    alone, beside = (jaxreg.cross_validate(X, y, **given) for y in (Y, np.c_[Y, 0 * Y[:, 0]]))
    assert_allclose(beside.score[..., :2], alone.score, rtol=1e-5)
    assert_array_equal(beside.best_lam[:2], alone.best_lam)


@pytest.mark.parametrize("family", ["linear", "poisson", "own"])
def test_the_default_score_gives_no_credit_for_the_offset(family):
    rng = np.random.default_rng(0)
    X, offset, weight = rng.normal(size=(60, 5)), rng.uniform(0, 6, 60), rng.uniform(1, 2, 60)
    y = rng.normal(9 * offset) if family == "linear" else rng.poisson(np.exp(offset))
    given = {"offset": offset * (9 if family == "linear" else 1), "sample_weight": weight}
    if family == "own":
        family = jaxreg.Family(lambda eta, y: np.e**eta - y * eta, np.exp)
    else:
        assert abs(estimator(family, 1e12).fit(X, y, **given).score(X, y, **given)) < 1e-6
    fit = jaxreg.fit(X, y, 1e12, family=family, **given)
    assert abs(fit.score(X, y, **given)) < 1e-5
    assert fit.score(X, y, "r2", **given) > 0.9


@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
@pytest.mark.parametrize("level", [0, 3])
def test_poissons_score_takes_a_constant_target(level):
    X, y = sample("poisson")
    model = estimator("poisson").fit(X, np.c_[y, y])
    alone = metrics.d2_tweedie_score(y, model.predict(X)[:, 0], power=1)
    assert model.score(X, np.c_[y, 0 * y + level]) == pytest.approx(alone / 2)


@each_family
def test_no_score_depends_on_how_the_rows_are_written(family, seed=1):
    """Zero weights are dropped rows, whole ones are repeated rows, and no order matters."""
    X, y = sample(family, seed=seed)
    rng, y = np.random.default_rng(seed), y + (family == "poisson") + 20 * (family == "linear")
    weight, folds = rng.permutation(np.tile([0, 1, 1, 2], 15)), np.arange(60) % 2
    rows, columns = rng.permutation(np.repeat(np.arange(60), weight)), rng.permutation(5)
    labels = rng.permutation(3)[y] if family == "softmax" else y
    names = [name for name in (*metrics.get_scorer_names(), "pearson") if name != "max_error"]
    compared, given = 0, {"lams": [1.0], "family": family, "refit": False}
    for name in names:
        if family in ESTIMATORS and not name.endswith((*OF_NUMBERS, "pearson")):
            continue
        if family not in ESTIMATORS and (name.endswith(OF_NUMBERS) or "samples" in name):
            continue
        # scikit-learn's own weighted medians are not those of repeated rows in every version.
        if "median" in name or name == "d2_absolute_error_score":
            continue
        try:
            weighted = jaxreg.cross_validate(
                X, y, cv=folds, metric=name, sample_weight=weight, **given
            )
        except (TypeError, ValueError) as error:
            assert "cannot be weighted" in str(error) or "not available" in str(error)
            continue
        written = jaxreg.cross_validate(
            X[rows][:, columns], labels[rows], cv=folds[rows], metric=name, **given
        )
        assert_allclose(written.score, weighted.score, rtol=1e-5, err_msg=name)
        assert_allclose(written.mean_score, weighted.mean_score, rtol=1e-5, err_msg=name)
        compared += 1
    assert compared >= 10


def test_a_lam_gains_nothing_from_the_folds_in_which_it_has_no_score():
    X, y = sample("linear")
    spread = iter([1, 0.5, np.nan, 0.1, 0.2, 0.1])  # fold by fold, at two λ
    with pytest.warns(UserWarning, match="passed over"):
        result = jaxreg.cross_validate(X, y, [1, 2], cv=thirds(X), metric=lambda a, b: next(spread))
    assert result.best_lam == 2 and np.isnan(result.mean_score[0])


@pytest.mark.parametrize("form", [np.asarray, pd.Series])
def test_a_function_that_changes_y_spoils_no_other_lam(form):
    def in_place(y_true, y_pred):
        y_true -= y_pred
        return -np.mean(y_true**2)

    X, y = sample("linear")
    result = jaxreg.cross_validate(X, form(y), LAMS, metric=in_place)
    assert_allclose(result.score, -result.loss)


def test_positions_are_never_taken_for_the_labels_of_a_shuffled_index():
    X, y, model = fitted("linear")
    top = lambda y_true, y_pred: y_true[np.argsort(y_pred)[-5:]].mean()  # noqa: E731
    shuffled = pd.Series(y, np.random.default_rng(0).permutation(60))
    assert model.result_.score(X, shuffled, top) == model.result_.score(X, y, top)


@pytest.mark.parametrize("metric", ["neg_max_error", metrics.get_scorer("neg_max_error")], ids=str)
def test_the_greatest_error_loses_only_the_rows_without_weight(metric):
    (X, y, model), weight = fitted("linear"), np.arange(60) % 2 / 10
    expected = -np.abs(model.predict(X) - y)[1::2].max()
    assert model.result_.score(X, y, metric, sample_weight=weight) == pytest.approx(expected)


def test_a_name_of_probabilities_takes_rows_that_lack_a_class():
    X, y, model = fitted("softmax")
    expected = metrics.top_k_accuracy_score(
        y[y > 0], model.predict_proba(X[y > 0]), labels=[0, 1, 2]
    )
    assert model.result_.score(X[y > 0], y[y > 0], "top_k_accuracy") == pytest.approx(expected)


def test_a_scorer_of_an_error_that_is_not_negated_is_warned_of():
    with pytest.warns(UserWarning, match="highest mean_squared_error"):
        jaxreg.cross_validate(
            *sample("linear"), LAMS, metric=metrics.make_scorer(metrics.mean_squared_error)
        )
