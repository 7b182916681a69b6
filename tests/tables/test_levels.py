"""Text and categorical columns, and gaps, against features made by hand."""

import io
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from routes import forced
from samples import LAMS, any_best_lam, assert_solves, each_family, sample, thirds
from sklearn.base import clone
from together import on_hosts

import jaxreg
from benchmarks.suites import raw_tables
from jaxreg import estimators
from jaxreg.design import merging
from jaxreg.inputs.preparation import prepare

pytestmark = any_best_lam
A = [1, 3, 2, 6]
rng = np.random.default_rng(0)
ZONE = np.array(["west", "east", None, "north"])[rng.integers(4, size=60)]
SHOP = np.array([f"s{k}" for k in range(9)])[rng.integers(9, size=60)]
AREA = np.where(rng.random(60) < 0.2, np.nan, rng.normal(50, 9, 60))
COLUMNS = {
    "zone": ZONE.tolist(),
    "rooms": rng.integers(1, 5, 60),
    "area": AREA,
    "shop": SHOP.tolist(),
}
TABLE = pd.DataFrame(COLUMNS)
BY_HAND = np.column_stack(
    [
        *(level == ZONE for level in ("east", "north", "west", None)),
        COLUMNS["rooms"],
        np.nan_to_num(AREA, nan=np.nanmean(AREA)),
        np.isnan(AREA),
        *(np.equal(SHOP, f"s{k}") for k in range(9)),
    ]
).astype(float)
NAMES = [
    *(f"zone[{level}]" for level in ("east", "north", "west", "missing")),
    *("rooms", "area", "area[missing]", *(f"shop[s{k}]" for k in range(9))),
]


def frame(library, columns):
    if library == "arrow":
        return pytest.importorskip("pyarrow").table(columns)
    return {"pandas": pd, "polars": pl}[library].DataFrame(columns)


each_library = pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])


@each_library
def test_a_text_column_has_a_feature_for_each_level_and_a_new_one_adds_nothing(library):
    fit = jaxreg.fit(frame(library, {"c": list("abab")}), A, 2)
    assert fit.feature_names == ["c[a]", "c[b]"]
    assert_allclose([*fit.coef, fit.intercept], [-0.75, 0.75, 3])
    with pytest.warns(UserWarning, match="not seen.*None, 'c' in column 'c'") as caught:
        new = fit.predict(frame(library, {"other": [0, 1, 2, 3], "c": ["c", "b", "c", None]}))
    assert len(caught) == 1
    assert_allclose(new, [3, 3.75, 3, 3])


@pytest.mark.parametrize(
    "X", [[[0], [1], [None], [3]], pl.DataFrame({"x0": [0, 1, None, 3]})], ids=type
)
def test_a_gap_gets_the_mean_and_a_feature(X):
    fit = jaxreg.fit(X, A, 2, missing="mean")
    assert fit.feature_names == ["x0", "x0[missing]"]
    assert_allclose([*fit.coef, fit.intercept], [1.15, -4 / 11, 1.55757576])
    with pytest.raises(ValueError, match="missing value.*row 2.*missing='mean'"):
        jaxreg.fit(X, A)


def test_a_gap_in_new_rows_gets_the_stored_mean_where_the_fit_had_none():
    fit = jaxreg.fit([[0], [1], [2], [3]], A, 2, missing="mean")
    assert_allclose(fit.predict([[np.nan], [4]]), [3, 5.5])
    for gap in (
        pd.DataFrame([None]),
        pd.DataFrame([pd.NA]),
        pd.DataFrame([pd.NA, 4]),
        pl.DataFrame([[None]]),
    ):
        assert fit.predict(gap)[0] == pytest.approx(3)


@each_library
@each_family
def test_a_table_is_the_features_made_by_hand(family, library):
    y = sample(family)[1]
    sweep = jaxreg.sweep(frame(library, COLUMNS), y, LAMS, family=family, missing="mean")
    assert sweep.feature_names == NAMES
    assert_solves(sweep, BY_HAND, y, family)
    expected = reference.predictor(BY_HAND, (sweep[1].coef, sweep[1].intercept), None)
    backwards = frame("pandas", dict(reversed(COLUMNS.items())))
    assert_allclose(sweep[1].decision_function(backwards), expected, atol=1e-12)


@pytest.mark.parametrize("route", ["chosen", "matrix-free", "sparse blocks"])
@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_standardize_scales_only_the_numbers_and_within_each_fold(family, route):
    y, labels = sample(family)[1], thirds(BY_HAND)
    with forced(route):
        given = {"family": family, "missing": "mean", "standardize": True}
        result = jaxreg.cross_validate(TABLE, y, [3.0], cv=labels, **given)
    factor = np.ones(16)
    factor[4:6] = BY_HAND[labels != 0, 4:6].var(axis=0)
    eta = reference.held_out_predictor(
        BY_HAND, y, 3, labels != 0, labels == 0, family, penalty_factor=factor
    )
    assert result.loss[0, 0] == pytest.approx(reference.held_out_loss(family, eta, y[::3]).mean())


@pytest.mark.parametrize(
    "column, levels",
    [
        (pd.Categorical(list("baba"), ["b", "z", "a"]), ["b", "z", "a"]),
        (pd.Categorical([10, 2, 10, 2]), [2, 10]),
        (pd.Categorical(["1,5", "1,2", "1,5", "1,2"]), ["1,2", "1,5"]),
        (pl.Series(list("baba"), dtype=pl.Enum(["b", "z", "a"])), ["b", "z", "a"]),
        (pl.Series(list("baba"), dtype=pl.Categorical), ["a", "b"]),
        (pd.cut([1, 9, 1, 9], [0, 5, 10]), ["(0, 5]", "(5, 10]"]),
    ],
    ids=str,
)
def test_a_categorical_type_keeps_its_levels_whatever_they_look_like(column, levels, tmp_path):
    X = (pl if isinstance(column, pl.Series) else pd).DataFrame({"c": column})
    jaxreg.save(jaxreg.fit(X, A, 2), tmp_path / "fit")
    fit = jaxreg.load(tmp_path / "fit")
    assert fit.feature_names == [f"c[{level}]" for level in levels]
    assert_allclose(fit.predict(X), [2.25, 3.75] * 2)


def test_new_rows_need_not_have_the_categorical_type():
    fit = jaxreg.fit(pd.DataFrame({"month": pd.Categorical([10, 2, 10, 2])}), A, 2)
    for rows in (
        pd.DataFrame({"month": [2.0, 10.0]}),
        pl.DataFrame({"month": [2, 10]}),
        pl.DataFrame({"month": [2.0, 10.0]}),
    ):
        assert_allclose(fit.predict(rows), [3.75, 2.25])
    with pytest.raises(TypeError, match="must be a data frame.*'month'"):
        fit.predict([[2]])


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize(
    "values, message",
    [
        (["1,5", "2,25", "3"], "'1,5'.*decimal"),
        (["950", "1,200", "800"], "'1,200'.*thousands"),
        (["1 200", "950", "1'300"], "'1 200'.*thousands"),
        (["€35", "€40", "€9"], "unit.*'€35'"),
        (["12%", "3%", "4.5%"], "unit.*'12%'"),
        (["5 kg", "300 g", "2 kg"], "unit.*'5 kg'"),
        (["36 months", "1 month", "60 months"], "unit.*'36 months'"),
        (["1.5", "n/a", "3", "n/a", "n/a"], "'n/a'.*na_values"),
        (["1.5", "2", "3", "Total"], "'Total'.*drop its row"),
        (["500 sq ft", "1,200 sq ft"], "unit"),
        (["05JAN2021", "5. März 2021", "2021年1月5日", "21 days 00:00:00"], "dates"),
        (["007", "012"], "numbers as text.*'007'"),
        (["2024-01-05", "2024-02-11"], "dates.*'2024-01-05'"),
        (["05/01/2024 13:05", "11/02/24"], "dates"),
        (["Jan 5, 2024", "5 February 2024", "11-Mar-24"], "dates"),
        (["2024-01-05T10:00:00Z", "12:30"], "dates"),
        ([f"user_{k}" for k in range(60)], "60 distinct values in 60 rows.*'user_0'.*Drop"),
        ([f"the item {k} came late and was broken" for k in range(40)], "free text"),
    ],
    ids=lambda value: str(value[0]),
)
def test_text_that_is_no_category_is_refused_with_a_value_and_the_remedy(values, message, library):
    X = frame(library, {"price": np.resize(values, 60).tolist()})
    with pytest.raises(TypeError, match=f"column 'price'.*{message}.*categorical"):
        jaxreg.fit(X, np.arange(60))


@pytest.mark.parametrize(
    "values",
    [
        ["B2", "A1", "size_10"],
        ["1st", "2nd", "3rd"],
        ["4th", "5th"],
        ["18-24", "25-34", "65+"],
        ["2B", "3B"],
        ["2WD", "4WD"],
        ["2021Q2", "2022Q2"],
        ["4WD", "FWD", "RWD"],
        ["Jan", "May", "None"],
        ["unknown", "n/a"],
        ["1 - Poor", "2 - Fair", "3 - Good"],
    ],
    ids=str,
)
def test_codes_are_levels(values):
    fit = jaxreg.fit(pd.DataFrame({"c": np.resize(values, 60)}), np.arange(60))
    assert fit.feature_names == [f"c[{level}]" for level in sorted(values)]


def test_levels_that_differ_only_in_case_or_spaces_stay_apart_with_a_warning():
    with pytest.warns(UserWarning, match="column 'z'.*'East', 'east', 'east '"):
        fit = jaxreg.fit(pd.DataFrame({"z": ["East", "east", "east ", "west"]}), A)
    assert len(fit.coef) == 4


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
def test_a_file_gives_the_fit_of_its_table(read):
    y = sample("linear")[1]
    fit = jaxreg.fit(read(io.StringIO(TABLE.to_csv(index=False))), y, missing="mean")
    assert_solves(fit, BY_HAND, y)


@pytest.mark.parametrize(
    "factors",
    [{"zone": 0.5, "area": 3, "shop[s1]": 7}, pd.Series({"shop[s1]": 7, "area": 3, "zone": 0.5})],
    ids=type,
)
def test_a_penalty_factor_covers_all_of_a_columns_features(factors):
    y, expected = sample("linear")[1], np.r_[[0.5] * 4, 1, 3, 3, 1, 7, [1] * 7]
    for given in (factors, expected):
        assert_solves(
            jaxreg.fit(TABLE, y, missing="mean", penalty_factor=given),
            BY_HAND,
            y,
            penalty_factor=expected,
        )
    by_column = jaxreg.fit(TABLE, y, missing="mean", penalty_factor=[2, 1, 3, 4])
    assert_solves(by_column, BY_HAND, y, penalty_factor=np.repeat([2, 1, 3, 4], [4, 1, 2, 9]))
    with pytest.raises(ValueError, match="penalty_factor names 'zoen'.*'zone'"):
        jaxreg.fit(TABLE, y, missing="mean", penalty_factor={"zoen": 1})


def test_every_function_takes_a_table():
    y = sample("logistic")[1]

    def results(X, **given):
        given |= {"family": "logistic"}
        fit = jaxreg.fit(X, y, **given)
        probe = lambda model, rows, truth: model.predict_proba(rows[:2]).sum(axis=0)[0]  # noqa: E731
        return (
            jaxreg.cross_validate(X, y, [1.0], cv="alo", **given).mean_loss,
            jaxreg.cross_validate(X, y, [1.0], metric=probe, **given).score,
            jaxreg.degrees_of_freedom(fit, X, y),
            jaxreg.standard_errors(fit, X, y).coef,
            jaxreg.bootstrap(X, y, 1.0, draws=3, **given).coef,
            jaxreg.permutation_test(X, y, [1.0], permutations=3, **given).null_scores,
            fit.score(X, y, "roc_auc"),
            pickle.loads(pickle.dumps(fit)).predict_proba(X),
        )

    for found, expected in zip(results(TABLE, missing="mean"), results(BY_HAND), strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in estimators.__all__ if "Kernel" not in name])
def test_every_estimator_takes_a_table(name):
    y, given = sample("softmax")[1], {"lams": LAMS} if name.endswith("CV") else {}
    model = clone(getattr(estimators, name)(missing="mean", **given)).fit(TABLE, y)
    expected = getattr(estimators, name)(**given).fit(BY_HAND, y)
    assert model.n_features_in_ == 4
    assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    assert model.score(TABLE, y) == pytest.approx(expected.score(BY_HAND, y))


def test_hosts_agree_on_the_levels_and_the_means():
    y, order = sample("linear")[1], np.argsort(SHOP)
    X, y, shares = TABLE.iloc[order], y[order], (slice(25), slice(25, None))
    futures, *_ = on_hosts(2, lambda k: jaxreg.fit(X[shares[k]], y[shares[k]], missing="mean"))
    for future in futures:
        assert future.result().feature_names == NAMES
        assert_solves(future.result(), BY_HAND[order], y)


def test_memory_grows_with_the_columns_and_not_the_levels():
    codes = np.random.default_rng(0).integers(10_000, size=(2, 20_000))
    X = pd.DataFrame({"user": pd.Categorical(codes[0]), "item": pd.Categorical(codes[1])})
    jaxreg.fit(X, codes[0] % 7, 10.0)
    tracemalloc.start()
    try:
        assert jaxreg.fit(X, codes[0] % 7, 10.0).converged
        assert tracemalloc.get_traced_memory()[1] < 20_000 * 17_000 / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("route", ["chosen", "matrix-free", "large"])
@pytest.mark.parametrize("family", ["logistic", "softmax", "poisson"])
def test_equal_rows_are_merged_without_changing_a_number(family, route):
    rng = np.random.default_rng(1)
    rows, y = rng.integers(12, size=6000), sample(family)[1][rng.integers(60, size=6000)]
    given = {"sample_weight": rng.uniform(0, 2, 6000), "offset": rng.integers(2, size=6000) / 2}
    if family == "softmax":
        given["offset"] = np.outer(given["offset"], [0, 1, 2])
    X, options = TABLE.iloc[rows], {"family": family, "missing": "mean"} | given
    assert len(prepare(X, y, options).merged.rows) < 1500
    with forced(route):
        result = jaxreg.cross_validate(X, y, LAMS[1:3], cv=thirds(X), **options)
    features = result.best._setup.features(X).toarray()
    assert_solves(result.sweep, features, y, family, **given)
    pairs = [(thirds(X) != k, thirds(X) == k) for k in range(3)]
    expected = reference.fold_losses(features, y, LAMS[1:3], pairs, family, **given)
    assert_allclose(result.loss, expected, rtol=1e-5)


def test_rows_share_a_pattern_only_if_every_column_is_equal():
    rng = np.random.default_rng(0)
    columns = [
        rng.integers(-3, 3, 9000),
        rng.integers(2, size=9000) > 0,
        1e15 + rng.integers(9, size=9000),
    ]
    found = np.unique(merging.patterns(columns, 9000), return_inverse=True)[1]
    assert_array_equal(
        found, np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()
    )
    assert merging.patterns([*columns, rng.random(9000)], 9000) is None


@pytest.mark.parametrize("name", ["ames", "credit"])
def test_a_real_table_in_one_call_is_scikit_learns_pipeline(name, data_dir):
    job = raw_tables.load(name)
    model = jaxreg.fit(job.X, job.y, 5.0, family=job.family, **job.options)
    assert raw_tables.pipeline_gap(job, model) < 1e-5


@pytest.mark.parametrize(
    "last, kind, message",
    [
        (",,", ValueError, "row 2 is empty"),
        ("Total,3,", UserWarning, "'Total' in a single row"),
        ("Zu\u0308rich,3,", UserWarning, "differ only in"),
        ("Oslo.,3,", UserWarning, "differ only in"),
    ],
)
def test_what_a_spreadsheet_leaves_in_a_file_is_named(last, kind, message):
    X = pd.read_csv(io.StringIO(f"town,area,\nZürich,1,\nOslo,2,\n{last}"))
    with pytest.raises(ValueError, match="'Unnamed: 2' has no values"):
        jaxreg.fit(X[:2], [1, 2])
    with pytest.raises(kind, match=message):
        jaxreg.fit(X[["town", "area"]], [1, 2, 3])
