import tracemalloc

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data
from sklearn import model_selection

import jaxreg
from jaxreg.inputs.preparation import prepare
from jaxreg.uncertainty.shuffles import Shuffles

M, N, COUNT = 60, 4, 3
LAMS = [0.3, 10.0, 300.0]
RNG = np.random.default_rng(1)
WEIGHT = RNG.uniform(0.2, 3, M) * (np.arange(M) % 11 != 10)
OFFSET = np.sin(np.arange(M * 3.0)).reshape(M, 3)
GROUPS = RNG.permutation(np.arange(M) // 5)
UNEQUAL = np.repeat(np.arange(16), [2, 3, 4, 6] * 4)
FOLDS = np.arange(M) % 3


def shuffles_of(X, y, cv=3, groups=None, permute=None, **options):
    return Shuffles(prepare(X, y, options), cv, groups, 0, None, permute)


def all_of(result, observed, null):
    return np.concatenate([[getattr(result, observed)], getattr(result, null)])


def cross_validated(X, y, family, sample_weight, offset, class_weight=None, **options):
    """The pooled held-out loss at each λ, by an independent solver."""
    if class_weight == "balanced":
        totals = np.bincount(y, sample_weight)
        sample_weight = sample_weight * (totals.mean() / totals)[y]
    loss = np.zeros((len(LAMS), M))
    for i, k in np.ndindex(len(LAMS), 3):
        test = np.equal(FOLDS, k)
        coef, intercept = reference.solve(
            X, y, LAMS[i], family, sample_weight * ~test, offset, **options
        )
        eta = (X @ coef + intercept).reshape(M, -1) + offset
        loss[i, test] = reference.held_out_loss(family, eta, y)[test]
    return loss @ sample_weight / sample_weight.sum()


@pytest.mark.parametrize(
    "family, options",
    [
        ("linear", {"offset": OFFSET[:, :1], "fit_intercept": False}),
        ("linear", {"sample_weight": WEIGHT, "offset": OFFSET[:, :1], "standardize": True}),
        ("logistic", {"class_weight": "balanced", "standardize": True}),
        ("logistic", {"class_weight": "balanced", "sample_weight": WEIGHT}),
        ("poisson", {"offset": OFFSET[:, :1], "penalty_factor": [0, 1, 2, 3]}),
        ("softmax", {}),
        ("softmax", {"offset": OFFSET, "class_weight": "balanced"}),
    ],
)
def test_each_score_is_a_cross_validation_with_its_own_lambda(family, options):
    X, y = make_data(family, M, N, seed=3)
    result = jaxreg.permutation_test(
        X, y, LAMS, permutations=COUNT, cv=FOLDS, family=family, **options
    )
    shuffles = shuffles_of(X, y, FOLDS, family=family, **options)
    scores, lams = all_of(result, "score", "null_scores"), all_of(result, "best_lam", "null_lams")
    for k in range(COUNT + 1):
        source = shuffles.source(k)
        moved = {
            "sample_weight": options.get("sample_weight", np.ones(M))[source],
            "offset": options.get("offset", np.zeros((M, 1)))[source],
        }
        loss = cross_validated(X, y[source], family, **options | moved)
        assert scores[k] == pytest.approx(-loss.min(), rel=1e-6)
        assert lams[k] == LAMS[loss.argmin()]
    assert len(set(scores)) == COUNT + 1 and len(set(lams)) > 1
    assert result.p_value == (scores >= scores[0]).mean()


@pytest.mark.filterwarnings("ignore:The best λ")
@pytest.mark.parametrize(
    "family, arguments",
    [
        ("logistic", {"metric": "roc_auc"}),
        ("softmax", {"metric": "accuracy"}),
        ("logistic", {"metric": lambda y_true, y_pred: np.mean(y_pred[y_true == "c"] == "c")}),
        ("linear", {"cv": "alo", "standardize": True}),
        (
            "logistic",
            {"cv": model_selection.StratifiedShuffleSplit(3, test_size=20, random_state=0)},
        ),
        ("linear", {"cv": "loo", "metric": "r2"}),
        ("linear", {"groups": GROUPS}),
        ("linear", {"cv": model_selection.RepeatedKFold(n_splits=3, n_repeats=4, random_state=0)}),
    ],
)
def test_the_observed_score_is_that_of_cross_validate(family, arguments):
    X, y = make_data(family, M, N, seed=3)
    y = y if family == "linear" else np.array(list("bca"))[y]
    arguments = {"cv": 3, "family": family, "seed": 5} | arguments
    result = jaxreg.permutation_test(X, y, LAMS, permutations=COUNT, **arguments)
    expected = jaxreg.cross_validate(X, y, LAMS, refit=False, **arguments)
    scores = expected.mean_score if "metric" in arguments else -expected.mean_loss
    assert result.score == pytest.approx(scores.max()) and result.best_lam == expected.best_lam
    assert result.p_value == 1 / (COUNT + 1) and result.converged and result.null_converged.all()


def test_targets_share_the_permutations_and_nothing_else():
    X, y = make_data("linear", M, N, targets=3)
    both = jaxreg.permutation_test(X, y, LAMS, permutations=COUNT, cv=3, offset=OFFSET)
    assert both.p_value.shape == (3,) and both.null_lams.shape == (COUNT, 3)
    for t in range(3):
        one = jaxreg.permutation_test(
            X, y[:, t], LAMS, permutations=COUNT, cv=3, offset=OFFSET[:, t]
        )
        assert_allclose(both.null_scores[:, t], one.null_scores)
        assert_array_equal(both.null_lams[:, t], one.null_lams)


def p_values(X, y, permutations=19, **arguments):
    """One test for each column of y."""
    return jaxreg.permutation_test(X, y, LAMS, permutations=permutations, cv=3, **arguments).p_value


def assert_uniform(p, levels=(0.05, 0.25, 0.5)):
    for level in levels:
        assert abs(np.mean(p <= level) - level) < 3.3 * np.sqrt(level * (1 - level) / len(p))


@pytest.mark.parametrize("metric", [None, "pearson"])
def test_noise_is_called_significant_at_the_stated_rate(metric):
    X, _ = make_data("linear", M, N)
    noise = np.random.default_rng(0).standard_normal((M, 600))
    assert_uniform(p_values(X, noise, metric=metric))


def test_a_moderate_signal_is_found():
    X, _ = make_data("linear", M, N)
    y = 0.6 * X[:, :1] + np.random.default_rng(0).standard_normal((M, 600))
    assert np.mean(p_values(X, y) <= 0.05) > 0.85


def test_stratified_folds_keep_the_level():
    rng = np.random.default_rng(0)
    data = ((rng.standard_normal((M, N)), rng.permutation(M) < 15) for _ in range(80))
    assert_uniform(np.array([p_values(X, y, 3, family="logistic") for X, y in data]), [0.25, 0.5])


def test_stratified_folds_stay_stratified():
    X, y = make_data("softmax", M, N)
    shuffles = shuffles_of(X, y, family="softmax")
    cells = [3 * shuffles.observed.folds.labels + y[shuffles.source(k)] for k in range(20)]
    assert len(np.unique(cells, axis=0)) == 20 and len(np.unique(np.sort(cells), axis=0)) == 1


def test_an_offset_that_explains_y_is_no_evidence_for_x():
    X, _ = make_data("linear", M, N)
    y = 3 * OFFSET[:, :1] + np.random.default_rng(0).standard_normal((M, 600))
    assert_uniform(p_values(X, y, offset=3 * OFFSET[:, 0]))


def test_weights_that_match_the_noise_are_no_evidence_for_x():
    X, _ = make_data("linear", M, N)
    sd = np.geomspace(0.3, 3, M)
    y = sd[:, None] * np.random.default_rng(0).standard_normal((M, 600))
    assert_uniform(p_values(X, y, sample_weight=sd**-2))


@pytest.mark.parametrize("within", [0.5, 0.0])
def test_groups_that_differ_in_x_and_y_are_no_evidence(within):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((12, N))[GROUPS] + 0.3 * rng.standard_normal((M, N))
    y = rng.standard_normal((12, 600))[GROUPS] + within * rng.standard_normal((M, 600))
    assert_uniform(p_values(X, y, groups=GROUPS))
    assert np.mean(p_values(X, y) <= 0.05) > 0.5


def test_rows_move_uniformly_within_their_fold():
    shuffles = shuffles_of(*make_data("linear", M, N), FOLDS, sample_weight=WEIGHT)
    sources = np.array([shuffles.source(k) for k in range(1, 2001)])
    assert np.all(np.sort(sources) == np.arange(M)) and np.all(FOLDS[sources] == FOLDS)
    assert np.all(sources[:, WEIGHT == 0] == np.flatnonzero(WEIGHT == 0))
    donors = np.bincount(sources[:, 0], minlength=M)[(FOLDS == 0) & (WEIGHT > 0)]
    assert np.abs(donors / donors.mean() - 1).max() < 0.35


@pytest.mark.parametrize("cv", [3, GROUPS % 3])
def test_rows_stay_in_their_group(cv):
    source = shuffles_of(*make_data("linear", M, N), cv, GROUPS, "rows").source(1)
    assert_array_equal(GROUPS[source], GROUPS)
    assert np.mean(source != np.arange(M)) > 0.5


@pytest.mark.filterwarnings("ignore:The best λ")
def test_groups_with_one_label_exchange_it_and_are_split_again():
    X, _ = make_data("logistic", M, N)
    y = UNEQUAL % 2
    arguments = {"cv": 3, "groups": UNEQUAL, "family": "logistic", "class_weight": "balanced"}
    result = jaxreg.permutation_test(X, y, LAMS, permutations=COUNT, **arguments)
    shuffles = shuffles_of(X, y, **arguments)
    for k in range(COUNT):
        moved = y[shuffles.source(k + 1)]
        share = np.bincount(UNEQUAL, moved) / np.bincount(UNEQUAL)
        assert sorted(share) == [0] * 8 + [1] * 8 and np.any(moved != y)
        expected = jaxreg.cross_validate(X, moved, LAMS, refit=False, **arguments)
        assert result.null_scores[k] == pytest.approx(-expected.mean_loss.min())
    with pytest.raises(ValueError, match="offset for each row cannot follow"):
        jaxreg.permutation_test(X, y, offset=OFFSET[:, 0], **arguments)


def test_ties_count_against_significance():
    y = make_data("linear", M, N)[1]
    result = jaxreg.permutation_test(np.ones((M, N)), y, LAMS, permutations=COUNT, cv=3)
    assert result.p_value == 1


def test_an_undefined_score_counts_against_significance():
    X, y = make_data("linear", M, N)

    def observed_only(truth, guess):
        return 1.0 if (np.diff([y.tolist().index(value) for value in truth]) > 0).all() else np.nan

    with pytest.warns(UserWarning, match="3 of 4 scores are undefined"):
        result = jaxreg.permutation_test(X, y, LAMS, permutations=3, metric=observed_only)
    assert result.p_value == 1 and np.isnan(result.null_scores).all()


def test_lanes_that_did_not_converge_are_reported():
    X, y = make_data("logistic", M, N)
    with pytest.warns(jaxreg.ConvergenceWarning, match="4 of 4 orders of y"):
        result = jaxreg.permutation_test(
            X, y, LAMS, permutations=COUNT, cv=3, family="logistic", max_iter=1
        )
    assert not result.converged and not result.null_converged.any()


def test_listed_splits_that_leave_little_to_shuffle_are_reported():
    X, y = make_data("logistic", M, N)
    splitter = model_selection.RepeatedStratifiedKFold(n_splits=3, n_repeats=3, random_state=0)
    with pytest.warns(UserWarning, match="little power"):
        shuffles_of(X, y, list(splitter.split(X, y)), family="logistic")
    with pytest.raises(ValueError, match="No permutation can change y"):
        jaxreg.permutation_test(X, y, cv=np.arange(M), family="logistic")


def test_wide_data_on_the_default_grid():
    X, _ = make_data("linear", 24, 40)
    result = jaxreg.permutation_test(X, X.mean(axis=1), permutations=19, cv=3)
    assert result.p_value == 0.05 and len(result.lams) > 20
    assert result.best_lam < np.median(result.null_lams)


def test_memory_does_not_grow_with_the_permutations():
    budget, rows, count = 4e6, 2000, 800
    X, y = make_data("linear", rows, N)
    few = jaxreg.permutation_test(X, y, LAMS, permutations=39, cv=3, memory=budget)
    tracemalloc.start()
    result = jaxreg.permutation_test(X, y, LAMS, permutations=count - 1, cv=3, memory=budget)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < budget < 8 * rows * count / 3
    assert_allclose(result.null_scores[:39], few.null_scores)
    assert len(np.unique(result.null_scores)) == count - 1


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"permutations": 0}, ValueError, "permutations must be at least 1"),
        ({"permutations": "many"}, TypeError, "permutations must be a whole number"),
        ({"groups": [0, 1]}, ValueError, "groups has 2 rows but X has 60"),
        ({"groups": np.zeros(M)}, ValueError, "only one group"),
        ({"groups": GROUPS, "cv": "loo"}, ValueError, "cannot honour groups"),
        ({"y": np.ones(M)}, ValueError, "No permutation can change y"),
        ({"metric": "accuracy"}, ValueError, "not available for the linear family"),
        ({"lams": [-1]}, ValueError, "lams must not be negative"),
        ({"n_permutations": 9}, TypeError, "Did you mean 'permutations'"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    X, y = make_data("linear", M, N)
    with pytest.raises(error, match=message):
        jaxreg.permutation_test(**{"X": X, "y": y} | arguments)
