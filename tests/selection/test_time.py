"""Rows in time are not exchangeable, a mask is one split, and groups are stratified."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn.model_selection import KFold, StratifiedKFold
from together import on_hosts

import jaxreg
from jaxreg import estimators
from jaxreg.inputs.preparation import prepare
from jaxreg.inputs.times import is_in_time
from jaxreg.selection.splits import make_folds
from jaxreg.uncertainty.shuffles import Shuffles

M, LAMS = 120, [1.0, 30.0]
RNG = np.random.default_rng(0)
X, DAYS = RNG.normal(size=(M, 3)), pd.date_range("2020", periods=M)
Y = X[:, 0] + RNG.normal(size=M)
pytestmark = pytest.mark.filterwarnings("ignore:The best λ")


def loss(X, y, **options):
    return jaxreg.cross_validate(X, y, LAMS, **options).loss


def wandering(rng, rows, columns, memory):
    return lfilter([1], [1, -memory], rng.normal(size=(rows + 100, columns)), axis=0)[100:]


@pytest.mark.parametrize(
    "index",
    [DAYS, DAYS[::-1], DAYS.tz_localize("UTC"), DAYS.to_period(), DAYS - DAYS[0], DAYS.date]
    + [DAYS[:60].repeat(2), pd.MultiIndex.from_product([DAYS[:60], ["a", "b"]])]
    + [DAYS.where(np.arange(M) != 7), pd.MultiIndex.from_product([["a", "b"], DAYS[:60]])]
    + [DAYS.astype(str), DAYS.strftime("%Y-%m-%dT%H:%M:%SZ").astype(object), DAYS.strftime("%Y-%m")]
    + [pd.Index(DAYS, dtype="timestamp[us][pyarrow]")],
    ids=lambda index: type(index).__name__,
)
def test_times_in_order_give_consecutive_folds(index):
    for given in (pd.DataFrame(X, index), Y), (X, pd.Series(Y, index)):
        result = jaxreg.cross_validate(*given, LAMS)
        assert_allclose(result.loss, loss(X, Y, cv=KFold(5)))
        assert "5 consecutive folds" in repr(result)


def test_other_indexes_and_groups_are_shuffled():
    codes = [f"2020-{k:02}" for k in range(1, M + 1)]
    for index in DAYS[RNG.permutation(M)], np.arange(M), DAYS[:1].repeat(M), codes:
        assert_allclose(loss(pd.DataFrame(X, index), Y), loss(X, Y))
    groups = np.arange(M) // 6
    assert_allclose(loss(pd.DataFrame(X, DAYS), Y, groups=groups), loss(X, Y, groups=groups))


def test_each_class_is_cut_in_order_in_every_function():
    timed, y = pd.DataFrame(X, DAYS), Y > 1
    expected = loss(X, y, cv=StratifiedKFold(5), family="logistic")
    assert_allclose(loss(timed, y, family="logistic"), expected)
    assert_allclose(estimators.LogisticRegressionCV(LAMS).fit(timed, y).result_.loss, expected)
    found = (
        estimators.RidgeClassifierCV(LAMS, cv=cv).fit(own, y).result_.loss
        for own, cv in ((timed, 5), (X, StratifiedKFold(5)))
    )
    assert_allclose(*found)
    tuned = jaxreg.tune_penalties(timed, Y, [0, 1, 1])
    assert "consecutive folds" in repr(tuned)
    assert_allclose(tuned.lams, jaxreg.tune_penalties(X, Y, [0, 1, 1], cv=KFold(5)).lams)


def test_hosts_keep_the_order_too():
    timed, parts = pd.DataFrame(X, DAYS), (slice(50), slice(50, None))
    for future in on_hosts(2, lambda k: loss(timed[parts[k]], Y[parts[k]]))[0]:
        assert_allclose(future.result(), loss(X, Y, cv=KFold(5)))


def test_wandering_noise_shows_no_skill():
    series = wandering(RNG, 400, 101, 0.98)
    table = pd.DataFrame(series, pd.date_range("2020", periods=400))
    result = jaxreg.cross_validate(table.iloc[:, 1:], table[0])
    assert result.mean_loss.min() > 0.6 * table[0].var()


@pytest.mark.parametrize("cv", [3, np.arange(M) % 3], ids=["blocks", "interleaved"])
@pytest.mark.parametrize("groups", [None, np.arange(M) % 4], ids=["index", "groups"])
def test_a_shift_keeps_each_groups_circular_order(groups, cv):
    shuffles, seen = Shuffles(prepare(pd.DataFrame(X, DAYS), Y, {}), cv, groups, 0, None), set()
    for number in range(1, 20):
        source = shuffles.source(number)
        for rows in [np.arange(M)] if groups is None else np.arange(M).reshape(-1, 4).T:
            seen.add(turn := int(source[rows].argmin()))
            assert_array_equal(source[rows], np.roll(rows, turn))
    assert len(seen) > 12


@pytest.mark.parametrize("runs", [None, np.repeat(np.arange(4), 60)], ids=["index", "runs"])
def test_a_twentieth_of_autocorrelated_null_targets_are_significant(runs):
    rng, p = np.random.default_rng(0), {None: [], "rows": []}
    for _ in range(6):
        X, y = (np.vstack([wandering(rng, 60, k, 0.8) for _ in range(4)]) for k in (10, 100))
        X = pd.DataFrame(X, pd.date_range("2020", periods=240))
        for permute, found in p.items():
            options = {"permutations": 39, "cv": 4, "groups": runs, "permute": permute}
            found += [jaxreg.permutation_test(X, y, [30, 3e3], **options).p_value]
    assert np.mean(np.less_equal(p[None], 0.05)) < 0.08 < np.mean(np.less_equal(p["rows"], 0.05))


def test_shifts_of_classes_find_a_signal_and_a_bad_choice_is_named():
    test = jaxreg.permutation_test(
        pd.DataFrame(X, DAYS), Y > 0, LAMS, permutations=9, family="logistic"
    )
    assert test.p_value == 0.1 and "circular shifts" in repr(test)
    with pytest.raises(ValueError, match="permute must be 'rows' or 'shifts'"):
        jaxreg.permutation_test(X, Y, permute="blocks")


@pytest.mark.parametrize(
    "hold", [np.asarray, list, pa.array, pd.Series, lambda x: pd.Series(x, dtype="boolean")]
)
def test_a_mask_is_one_split(hold):
    held = np.arange(M) >= 90
    assert_allclose(loss(X, Y, cv=hold(held)), loss(X, Y, cv=[(~held, held)]))


def test_thousands_of_groups_are_whole_and_stratified():
    groups = RNG.integers(3000, size=9000)
    y = (groups % 20 == 0) * 1
    labels = make_folds(prepare(groups[:, None], y, {"family": "logistic"}), 5, groups, 0).labels
    assert pd.Series(labels).groupby(groups).nunique().max() == 1
    assert np.ptp(np.bincount(labels, y)) <= 2 and np.ptp(np.bincount(labels)) <= 20


def test_a_test_without_power_says_so():
    groups = np.arange(M) // 10
    with pytest.warns(UserWarning, match="39 of 39 permutations give the very score"):
        jaxreg.permutation_test(X[groups], X[groups, 0] + Y / 9, permutations=39, groups=groups)


@pytest.mark.parametrize("dates", [2, 3, 8])
def test_a_panel_of_short_series_is_in_time_and_is_not_once_shuffled(dates):
    rng = np.random.default_rng(dates)
    subject = np.arange(M) // dates
    ragged = np.sort(rng.choice(DAYS, (M // dates, dates)), axis=1).ravel()
    for times in ragged, np.tile(DAYS[:dates], M // dates):
        panel = pd.MultiIndex.from_arrays([subject, times])
        for index in [panel] + [times] * (dates > 3):
            assert_allclose(loss(pd.DataFrame(X, index), Y), loss(X, Y, cv=KFold(5)))
            shuffled = (pd.Series(Y, index[rng.permutation(M)]) for _ in range(100))
            assert not any(map(is_in_time, shuffled))


def test_a_twentieth_of_a_short_panels_null_targets_are_significant():
    rng, p = np.random.default_rng(0), []
    index = pd.MultiIndex.from_product([range(25), DAYS[:8]])
    for _ in range(6):
        X, y = (np.vstack([wandering(rng, 8, k, 0.9) for _ in range(25)]) for k in (3, 100))
        p += [jaxreg.permutation_test(pd.DataFrame(X, index), y, LAMS, permutations=39).p_value]
    assert np.mean(np.less_equal(p, 0.05)) < 0.08


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_blocks_are_cut_from_the_rows_with_weight(family):
    timed, y = pd.DataFrame(X, DAYS), Y if family == "linear" else Y > 0
    kept = (np.arange(M) > 50) & (np.arange(M) % 7 > 0)

    def results(rows, **weights):
        data, options = (timed[rows], y[rows]), {"family": family, **weights}
        nested = jaxreg.cross_validate(*data, LAMS, outer_cv=3, **options)
        test = jaxreg.permutation_test(*data, LAMS, permutations=9, **options)
        ridge = estimators.RidgeClassifierCV(LAMS, cv=4).fit(data[0], Y[rows] > 0, **weights)
        return nested.loss, nested.test_loss, test.null_scores, ridge.result_.loss

    for found, expected in zip(
        results(slice(None), sample_weight=kept), results(kept), strict=True
    ):
        assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("shared", ["series", "time"])
@pytest.mark.parametrize("levels", [[0, 1], [1, 0]])
@pytest.mark.parametrize("by_series", [False, True])
def test_a_panel_with_gaps_keeps_what_its_series_and_its_times_share(shared, levels, by_series):
    rng, p = np.random.default_rng(0), []
    index = pd.MultiIndex.from_product([DAYS[:40], range(10)])
    codes = index.codes[shared == "series"]
    # The manual gives the excess where folds of whole series meet both gaps and shared times.
    gaps = 0 if by_series and shared == "time" else 0.1
    for _ in range(8):
        X, y = (2 * rng.normal(size=(40, k))[codes] + rng.normal(size=(400, k)) for k in (3, 60))
        y[:, 0] += X[:, 0] * 2
        kept = np.argsort(index.codes[by_series], kind="stable")[rng.random(400) >= gaps]
        table = pd.DataFrame(X, index.reorder_levels(levels)).iloc[kept]
        p += [jaxreg.permutation_test(table, y[kept], LAMS, permutations=59).p_value]
    assert np.mean(np.less_equal(p, 0.05)[:, 1:]) < 0.08 and np.median(p, axis=0)[0] <= 0.05


def test_a_panels_series_all_turn_by_the_same_time():
    index = pd.MultiIndex.from_product([DAYS[:30], range(4)])
    weight = np.arange(M) % 17 > 0
    problem = prepare(pd.DataFrame(X, index), Y, {"sample_weight": weight})
    for number in range(1, 6):
        source = Shuffles(problem, 3, None, 0, None).source(number)
        assert_array_equal(np.sort(source), np.arange(M))
        assert_array_equal(source % 4, np.arange(M) % 4)
        assert_array_equal(source[~weight], np.flatnonzero(~weight))
        turns = (source - np.arange(M))[weight] // 4 % 30
        assert np.bincount(turns).max() >= M - 2 * np.sum(~weight)


def test_series_that_share_no_times_are_still_turned():
    index = pd.MultiIndex.from_arrays([DAYS, RNG.integers(6, size=M)])
    test = jaxreg.permutation_test(pd.DataFrame(X, index), Y, LAMS, permutations=59)
    assert test.p_value <= 0.1 and np.median(test.null_scores) < 1.5 * test.score
