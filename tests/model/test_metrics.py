"""Every named metric against scikit-learn, and functions of the user's."""

from functools import cache, partial

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from samples import LAMS, any_best_lam, option, pairs_of, sample, thirds
from sklearn import metrics

import jaxreg

pytestmark = any_best_lam


def pearson(y, guess, sample_weight=None):
    c = np.cov(y, guess, aweights=sample_weight)
    return c[0, 1] / np.sqrt(c[0, 0] * c[1, 1])


def negated(loss):
    return lambda *args, **kwargs: -loss(*args, **kwargs)


def of_labels(score):
    def wrapped(y, mean, **kwargs):
        return score(y, mean.argmax(axis=1) if mean.ndim == 2 else 1 * (mean > 0.5), **kwargs)

    return wrapped


CLASSES, NUMBERS = ["logistic", "softmax"], ["linear", "poisson"]
PEERS = {
    "accuracy": (of_labels(metrics.accuracy_score), CLASSES),
    "balanced_accuracy": (of_labels(metrics.balanced_accuracy_score), CLASSES),
    "f1": (of_labels(metrics.f1_score), ["logistic"]),
    "roc_auc": (partial(metrics.roc_auc_score, multi_class="ovr"), CLASSES),
    "roc_auc_ovr": (partial(metrics.roc_auc_score, multi_class="ovr"), ["softmax"]),
    "neg_log_loss": (negated(metrics.log_loss), CLASSES),
    "neg_brier_score": (negated(metrics.brier_score_loss), ["logistic"]),
    "neg_mean_poisson_deviance": (negated(metrics.mean_poisson_deviance), ["poisson"]),
    "r2": (metrics.r2_score, NUMBERS),
    "pearson": (pearson, NUMBERS),
    "neg_mean_absolute_error": (negated(metrics.mean_absolute_error), NUMBERS),
    "neg_mean_squared_error": (negated(metrics.mean_squared_error), NUMBERS),
    "neg_root_mean_squared_error": (negated(metrics.root_mean_squared_error), NUMBERS),
}
each_metric = pytest.mark.parametrize(
    "metric, family", [(name, family) for name, (_, some) in PEERS.items() for family in some]
)


@cache
def held_out_means(family, weighted):
    """For each fold: its rows, and the reference's predictions for them at each λ."""
    X, y = sample(family)
    weight = option("sample_weight", family, X) if weighted else None
    fit = partial(reference.held_out_predictor, X, y, family=family, sample_weight=weight)
    return [
        (test, [reference.mean(family, fit(lam, train, test)) for lam in LAMS])
        for train, test in pairs_of(thirds(X))
    ]


@each_metric
@pytest.mark.parametrize("weighted", [False, True])
def test_fold_scores_match_scikit_learn_and_pick_lam(metric, family, weighted):
    X, y = sample(family)
    weight = option("sample_weight", family, X) if weighted else np.ones(len(y))
    given = {"family": family, "sample_weight": weight if weighted else None}
    result = jaxreg.cross_validate(X, y, LAMS, cv=thirds(X), metric=metric, **given)
    folds, peer = held_out_means(family, weighted), PEERS[metric][0]
    expected = [
        [peer(y[test], mean, sample_weight=weight[test]) for mean in means] for test, means in folds
    ]
    pooled = np.average(expected, axis=0, weights=[weight[test].sum() for test, _ in folds])
    assert_allclose(result.score, expected, atol=1e-6)
    assert_allclose(result.mean_score, pooled, atol=1e-6)
    assert result.best_lam == LAMS[pooled >= pooled.max() - 1e-12].max() == result.best.lam


@pytest.mark.parametrize(
    "metric, family",
    [("accuracy", "softmax"), ("roc_auc", "softmax"), ("roc_auc", "logistic"), ("r2", "poisson")],
)
def test_a_sweep_scores_new_rows_with_ties_and_zero_weights(metric, family):
    sweep = jaxreg.sweep(*sample(family), LAMS, family=family)
    X, y = sample(family, seed=1)
    X, weight = X[np.arange(60) % 7], np.arange(60) % 4
    means = reference.mean(family, sweep.decision_function(X))
    expected = [PEERS[metric][0](y, mean, sample_weight=weight) for mean in means]
    assert_allclose(sweep.score(X, y, metric, sample_weight=weight), expected, atol=1e-12)


@pytest.mark.parametrize(
    "metric, family",
    [("balanced_accuracy", "logistic"), ("roc_auc", "logistic"), ("pearson", "linear")],
)
def test_each_target_has_its_own_score(metric, family):
    X, Y = sample(family, targets=3)
    fit = jaxreg.fit(X, Y, family=family)
    means = reference.mean(family, fit.decision_function(X))
    expected = [PEERS[metric][0](y, mean) for y, mean in zip(Y.T, means.T, strict=True)]
    assert_allclose(fit.score(X, Y, metric), expected, atol=1e-12)


def test_the_default_score_is_r2_for_numbers_and_accuracy_for_labels():
    for family, peer in ("linear", metrics.r2_score), ("logistic", metrics.accuracy_score):
        X, y = sample(family)
        fit = jaxreg.fit(X, y, family=family)
        assert_allclose(fit.score(X, y), peer(y, fit.predict(X)))


def test_a_constant_target_or_prediction_scores_a_number():
    X, y = sample("linear")
    flat = np.full(60, 0.1)
    assert jaxreg.fit(X, y).score(X, flat) == metrics.r2_score(np.ones(60), y) == 0
    assert jaxreg.fit(X, flat).score(X, y, "pearson") == 0


def test_leave_one_out_scores_all_the_rows_together():
    X, y = sample("linear")
    result = jaxreg.cross_validate(X, y, LAMS, cv="loo", metric="r2")
    expected = [metrics.r2_score(y, reference.left_out_predictor(X, y, lam)) for lam in LAMS]
    assert result.score is None
    assert_allclose(result.mean_score, expected, rtol=1e-9)


@pytest.mark.parametrize(
    "function, name, family",
    [
        (metrics.r2_score, "r2", "poisson"),
        (metrics.balanced_accuracy_score, "balanced_accuracy", "softmax"),
        (metrics.roc_auc_score, "roc_auc", "logistic"),
    ],
)
def test_a_function_gets_the_callers_labels_the_predictions_and_the_weights(function, name, family):
    X, y = sample(family)
    y = y if family == "poisson" else np.array(["a", "b", "c"])[y]
    given = {"family": family, "sample_weight": option("sample_weight", family, X), "cv": 3}
    own, named = (jaxreg.cross_validate(X, y, LAMS, metric=m, **given) for m in (function, name))
    assert_allclose(own.score, named.score, rtol=1e-12)
    assert own.best_lam == named.best_lam


def test_a_function_decides_the_best_lam():
    X, y = sample("linear")
    for sign, lam in (1, LAMS[0]), (-1, LAMS[-1]):
        spread = partial(lambda sign, y_true, y_pred: sign * y_pred.std(), sign)
        assert jaxreg.cross_validate(X, y, LAMS, cv=3, metric=spread).best_lam == lam


def test_a_function_that_would_drop_the_weights_is_refused():
    X, y = sample("linear")
    with pytest.raises(TypeError, match="sample_weight"):
        jaxreg.cross_validate(X, y, metric=lambda a, b: 0.0, sample_weight=np.arange(60))


def test_a_fold_whose_auc_is_undefined_is_reported_and_left_out():
    X, y = sample("logistic")
    labels = thirds(X) * (y == 0) + np.arange(60) % 2 * (y == 1)
    with pytest.warns(UserWarning, match="undefined"):
        result = jaxreg.cross_validate(X, y, LAMS, cv=labels, family="logistic", metric="roc_auc")
    assert np.isnan(result.score[2]).all()
    assert_allclose(result.mean_score, np.average(result.score[:2], 0, np.bincount(labels)[:2]))


@pytest.mark.parametrize(
    "family, metric, message",
    [("logistic", "acuracy", "mean 'accuracy'"), ("linear", "roc_auc", "linear family")],
)
def test_an_unknown_or_unsuitable_metric_is_refused(family, metric, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.cross_validate(*sample(family), family=family, metric=metric)
