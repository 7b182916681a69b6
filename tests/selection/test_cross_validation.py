"""Every K-fold form of `cv` against separate fits on copies of the training rows."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from samples import (
    LAMS,
    any_best_lam,
    assert_solves,
    each_family,
    each_shape,
    options,
    pairs_of,
    sample,
    thirds,
)
from sklearn import model_selection as selection

import jaxreg

pytestmark = any_best_lam
NAMES = ["sample_weight", "offset", "penalty_factor", "standardize"]
ROWS = np.arange(60)


@each_family
@each_shape
@pytest.mark.parametrize("names", [[], NAMES, ["standardize", "fit_intercept"]], ids=str)
def test_a_fold_equals_a_fit_on_its_training_rows(family, shape, names):
    X, y = sample(family, shape, fit_intercept="fit_intercept" not in names)
    given, labels = options(family, X, *names), thirds(X)
    result = jaxreg.cross_validate(X, y, LAMS, cv=labels, family=family, **given)
    expected = reference.fold_losses(X, y, LAMS, pairs_of(labels), family, **given)
    pooled = np.average(expected, axis=0, weights=np.bincount(labels, given.get("sample_weight")))
    assert result.converged.shape == (3, 4) and result.converged.all()
    assert_allclose(result.loss, expected, rtol=1e-5)
    assert_allclose(result.mean_loss, pooled, rtol=1e-5)
    assert result.best_lam == result.best.lam == LAMS[pooled.argmin()]
    assert_solves(result.sweep, X, y, family, **given)
    assert_solves(result.best, X, y, family, **given)


SPLITTERS = {
    "contiguous": selection.KFold(3),
    "overlapping": selection.ShuffleSplit(3, test_size=0.4, train_size=0.5, random_state=0),
    "time series": selection.TimeSeriesSplit(3, gap=2, test_size=9),
    "stratified": selection.StratifiedKFold(3),
    "predefined": selection.PredefinedSplit(ROWS % 4 - 1),
}


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("splitter", SPLITTERS.values(), ids=SPLITTERS)
def test_a_splitter_its_pairs_and_its_generator_give_the_same_folds(family, splitter):
    X, y = sample("logistic")
    pairs = list(splitter.split(X, y))
    expected = reference.fold_losses(X, y, LAMS, pairs, family)
    masks = [tuple(np.isin(ROWS, part) for part in pair) for pair in pairs]
    lists = [[part.tolist() for part in pair] for pair in pairs]
    for cv in (splitter, pairs, splitter.split(X, y), masks, lists):
        result = jaxreg.cross_validate(X, y, LAMS, cv=cv, family=family)
        assert_allclose(result.loss, expected, rtol=1e-6)


@pytest.mark.parametrize("family", ["linear", "poisson"])
@pytest.mark.filterwarnings("ignore:cv. fold .* trains on")
def test_a_row_listed_twice_counts_twice(family):
    X, y = sample(family)
    pairs = [tuple(rows) for rows in np.random.default_rng(0).integers(60, size=(3, 2, 50))]
    result = jaxreg.cross_validate(X, y, LAMS, cv=pairs, family=family)
    assert_allclose(result.loss, reference.fold_losses(X, y, LAMS, pairs, family), rtol=1e-6)


@pytest.mark.parametrize("names", [[-1, 0, 1, 2], [-1, 5, 70, 900], [-1.0, 0.5, 1.5, 2.5]], ids=str)
def test_rows_labelled_minus_one_only_train(names):
    X, y = sample("linear")
    result = jaxreg.cross_validate(X, y, LAMS, cv=[names[i % 4] for i in ROWS])
    assert_allclose(result.loss, reference.fold_losses(X, y, LAMS, pairs_of(ROWS % 4 - 1)))


def test_fold_labels_may_be_text():
    X, y = sample("linear")
    result = jaxreg.cross_validate(X, y, LAMS, cv=["a", "b", "c"] * 20)
    assert_allclose(result.loss, reference.fold_losses(X, y, LAMS, pairs_of(ROWS % 3)))


def test_as_many_folds_as_rows_is_leave_one_out():
    X, y = sample("linear")
    by_count, closed = (jaxreg.cross_validate(X, y, LAMS, cv=cv) for cv in (60, "loo"))
    assert_allclose(by_count.mean_loss, closed.mean_loss, rtol=1e-9)
    assert_allclose(by_count.std_error, closed.std_error, rtol=1e-9)


def held_out_rows(X, y, family="linear", **given):
    """The rows of each fold, which a metric can tell from their distinct weights."""
    seen = set()

    def spy(y_true, y_pred, sample_weight):
        seen.add(tuple(np.rint(1000 * (sample_weight - 1)).astype(int)))
        return 0.0

    weight = 1 + ROWS / 1000
    jaxreg.cross_validate(X, y, LAMS, family=family, metric=spy, sample_weight=weight, **given)
    return [np.array(rows) for rows in sorted(seen)]


def test_a_count_shuffles_the_rows_by_the_seed_into_even_folds():
    X, y = sample("linear")
    first, again, other = (held_out_rows(X, y, seed=seed) for seed in (0, 0, 1))
    assert np.shape(first) == (5, 12) and sorted(np.ravel(first)) == ROWS.tolist()
    assert np.ptp(first, axis=1).min() > 12
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("family", ["logistic", "softmax"])
def test_a_count_stratifies_classes(family):
    X, _ = sample(family)
    y = np.digitize(ROWS, [6] if family == "logistic" else [6, 15])
    for rows in held_out_rows(X, y, family, cv=3):
        assert_array_equal(3 * np.bincount(y[rows]), np.bincount(y))


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("cv", [3, selection.GroupKFold(3)], ids=["count", "splitter"])
def test_groups_stay_whole(family, cv):
    X, y = sample(family)
    groups = np.array([f"site {i % 11}" for i in ROWS])
    folds = held_out_rows(X, y, family, cv=cv, groups=groups)
    assert len(folds) == 3 and sorted(np.concatenate(folds)) == ROWS.tolist()
    assert sum(len(set(groups[rows])) for rows in folds) == 11


def test_the_standard_error_is_taken_over_folds():
    X, y = sample("linear")
    losses = reference.fold_losses(X, y, LAMS, pairs_of(thirds(X)))
    result = jaxreg.cross_validate(X, y, LAMS, cv=thirds(X))
    assert_allclose(result.std_error, losses.std(axis=0, ddof=1) / np.sqrt(3), rtol=1e-9)


def test_with_one_split_the_standard_error_is_taken_over_rows():
    X, y = sample("linear")
    train, test = ROWS[:40], ROWS[40:]
    squares = [
        (reference.held_out_predictor(X, y, lam, train, test) - y[test]) ** 2 for lam in LAMS
    ]
    result = jaxreg.cross_validate(X, y, LAMS, cv=[(train, test)])
    assert_allclose(result.std_error, np.std(squares, axis=1, ddof=1) / np.sqrt(20), rtol=1e-9)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_without_refit_there_is_the_same_curve_and_no_model(family):
    X, y = sample(family)
    bare, full = (jaxreg.cross_validate(X, y, LAMS, cv=3, family=family, refit=r) for r in (0, 1))
    assert bare.best is None and bare.sweep is None and full.predictions is None
    assert_allclose(bare.loss, full.loss, rtol=1e-6)
    assert bare.best_lam == full.best_lam


@each_family
def test_out_of_fold_predictions_are_those_at_the_best_lam(family):
    X, y = sample(family)
    given, labels = options(family, X, "sample_weight", "offset"), ROWS % 4 - 1
    result = jaxreg.cross_validate(
        X, y, LAMS, cv=labels, family=family, keep_predictions=True, **given
    )
    assert np.isnan(result.predictions[labels == -1]).all()
    for train, test in pairs_of(labels):
        eta = reference.held_out_predictor(X, y, result.best_lam, train, test, family, **given)
        assert_allclose(result.predictions[test], reference.mean(family, eta), rtol=1e-5)


def test_a_row_held_out_twice_is_predicted_by_the_mean_of_both_folds():
    X, y = sample("linear")
    pairs = [(ROWS[:25], ROWS[50:]), (ROWS[25:50], ROWS[50:])]
    result = jaxreg.cross_validate(X, y, [1], cv=pairs, keep_predictions=True)
    expected = np.mean([reference.held_out_predictor(X, y, 1, *pair) for pair in pairs], axis=0)
    assert_allclose(result.predictions[50:], expected, rtol=1e-9)


def test_class_weights_count_in_the_held_out_loss():
    X, y = sample("softmax")
    pairs, weight = pairs_of(thirds(X)), np.array([1, 5, 0.5])[y]
    result = jaxreg.cross_validate(
        X, y, LAMS, cv=pairs, family="softmax", class_weight={1: 5, 2: 0.5}
    )
    expected = reference.fold_losses(X, y, LAMS, pairs, "softmax", sample_weight=weight)
    assert_allclose(result.loss, expected, rtol=1e-5)


@pytest.mark.parametrize("noise", [1e-3, 1e-7])
def test_a_tiny_held_out_loss_keeps_its_digits(noise):
    X, y = sample("linear")
    y, lams, pairs = 1e3 + X.sum(axis=1) + noise * y, [0, 1e-8, 1e-4, 1], pairs_of(thirds(X))
    result = jaxreg.cross_validate(X, y, lams, cv=pairs)
    assert_allclose(result.loss, reference.fold_losses(X, y, lams, pairs), rtol=1e-4)


def test_a_lam_that_did_not_converge_is_reported_and_never_chosen():
    X, _ = sample("logistic")
    y = X[:, 0] > X[:, 0].mean()
    X[:, 0] += 9 * y
    with pytest.warns(jaxreg.ConvergenceWarning, match="separation"):
        result = jaxreg.cross_validate(X, y, [0, 0.1, 1, 10], cv=3, family="logistic")
    assert (result.converged == [False, True, True, True]).all()
    assert result.best_lam == 0.1
