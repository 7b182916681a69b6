"""A quick form of the table in docs/uncertainty.md."""

import intervals
import pytest


@pytest.mark.parametrize("family", intervals.FAMILIES)
@pytest.mark.parametrize(
    "case, draws",
    [(intervals.longer, 12), (intervals.timestamps, 15), (intervals.few_groups, 100)],
    ids=["coefficients", "smooth", "groups"],
)
def test_intervals_hold_the_truth(case, draws, family):
    assert 0.89 < intervals.coverage(case, family, draws) < 0.99


@pytest.mark.parametrize("case", [intervals.wide, intervals.rare, intervals.unseen])
def test_they_do_where_the_prior_decides_and_would_not_without_it(case):
    assert 0.88 < intervals.coverage(case, "linear", 60) < 0.99
    assert intervals.coverage(case, "linear", 15, shrinkage=False) < 0.85


@pytest.mark.parametrize(
    "case, family, draws",
    [
        (intervals.weak, "linear", 80),
        (intervals.wide, "logistic", 20),
        (intervals.units, "logistic", 50),
        (intervals.scales, "linear", 30),
        (intervals.few_levels, "linear", 60),
    ],
)
@pytest.mark.filterwarnings("ignore:.* has shrunk the columns")
def test_they_do_where_lam_is_in_doubt_and_would_not_if_it_were_taken_as_known(case, family, draws):
    assert 0.89 < intervals.coverage(case, family, draws) < 0.995
    assert intervals.coverage(case, family, draws, kind="model") < 0.85


@pytest.mark.parametrize("treated", [1, 2])
def test_a_column_of_a_few_groups_borrows_the_spread_of_the_others(treated):
    assert 0.91 < intervals.coverage(intervals.few_treated, "linear", 200, treated=treated) < 0.99
