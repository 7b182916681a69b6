"""Every container and dtype of the same values gives the same fit."""

import io
from decimal import Decimal

import jax.numpy as jnp
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxreg
from jaxreg import estimators

RNG = np.random.default_rng(0)
COUNT, ZONE = RNG.integers(0, 100, 60), RNG.choice(list("cab"), 60)
Y = COUNT / 30 + (ZONE == "b") + RNG.normal(size=60)
BY_HAND = np.c_[COUNT, ZONE[:, None] == np.array(list("abc"))]
EXPECTED = Ridge(2).fit(BY_HAND, Y).predict(BY_HAND)
TABLE, FOLDS = pa.table({"count": COUNT, "zone": ZONE}), np.arange(60) % 3


class Stream:
    """What DuckDB, nanoarrow and others offer."""

    def __init__(self, table):
        self.table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


CONTAINERS = {
    "arrow": lambda table: table,
    "chunks": lambda table: pa.concat_tables([table[:7], table[7:]]),
    "batch": lambda table: table.to_batches()[0],
    "reader": lambda table: table.to_reader(),
    "stream": Stream,
    "narwhals": nw.from_native,
    "pandas": lambda table: table.to_pandas(),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "nullable pandas": lambda table: table.to_pandas().convert_dtypes(),
    "polars": pl.from_arrow,
}
NUMBERS = [pa.int8(), pa.uint8(), pa.int32(), pa.uint64(), pa.float16(), pa.float32()]
NUMBERS += [pa.decimal128(21, 2)]
LEVELS = [pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
LEVELS += [pa.dictionary(pa.uint32(), pa.large_string(), ordered=True)]


def typed(column, kind):
    values = TABLE[column]
    if pa.types.is_dictionary(kind):
        values = values.dictionary_encode()
    values = pa.array(COUNT.astype(np.float16)) if kind == pa.float16() else values.cast(kind)
    return TABLE.set_column(TABLE.column_names.index(column), column, values)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", NUMBERS + LEVELS, ids=str)
def test_a_fit_and_its_predictions(kind, container):
    if container == "pandas on arrow" and kind == pa.string_view():
        pytest.skip("pandas cannot slice or hash it")
    table, hold = typed("count" if kind in NUMBERS else "zone", kind), CONTAINERS[container]
    fit = jaxreg.fit(hold(table), Y, 2, dtype="float64")
    assert_allclose(fit.predict(TABLE), EXPECTED)
    assert_allclose(
        jaxreg.fit(TABLE, Y, 2).predict(hold(table.select(["zone", "count"]))), EXPECTED
    )


@pytest.mark.parametrize("hold", CONTAINERS.values(), ids=CONTAINERS)
def test_every_function_with_terms_gaps_and_kernels(hold):
    gaps = pa.table({"x": pa.array(Y**2, mask=FOLDS * COUNT > 160), "count": COUNT, "zone": ZONE})
    terms = [jaxreg.Smooth("count", 6), jaxreg.Interaction("zone", "x")]
    targets = pa.table({"u": Y, "v": -2 * Y})

    def results(hold):
        given = {"missing": "mean", "terms": terms}
        fit = jaxreg.fit(hold(gaps), hold(targets), **given)
        errors = jaxreg.standard_errors(fit, hold(gaps), hold(targets))
        return (
            jaxreg.cross_validate(hold(gaps), Y, cv=FOLDS, **given).mean_loss,
            jaxreg.fit(hold(gaps), Y, kernel="rbf", missing="mean").predict(hold(gaps)),
            fit.score(hold(gaps), hold(targets.select(["v", "u"]))),
            fit.contributions(hold(gaps))["zone:x"],
            errors.interval_at(hold(gaps)),
            jaxreg.degrees_of_freedom(fit, hold(gaps), hold(targets)),
            estimators.Ridge(**given).fit(hold(gaps), Y).score(hold(gaps), Y),
        )

    for found, expected in zip(results(hold), results(pa.Table.to_pandas), strict=True):
        assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


def test_a_dictionary_with_repeats_a_null_and_unlike_chunks():
    first = pa.DictionaryArray.from_arrays([0, 1, 2, 3, None], ["a", "b", "a", None])
    column = pa.chunked_array([first, pa.DictionaryArray.from_arrays([0], ["b"])])
    y, plain = np.arange(6) ** 2, pd.DataFrame({"c": ["a", "b", "a", None, None, "b"]})
    assert_allclose(jaxreg.fit(pa.table({"c": column}), y).coef, jaxreg.fit(plain, y).coef)


def test_parquet_read_with_arrows_types():
    file = io.BytesIO(TABLE.to_pandas().astype({"zone": "category"}).to_parquet())
    X = pd.read_parquet(file, dtype_backend="pyarrow")
    assert_allclose(jaxreg.fit(X, Y, 2).predict(X), EXPECTED)


@pytest.mark.parametrize("name", [name for name in estimators.__all__ if "CV" not in name])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int8, object, Decimal])
def test_an_estimator_takes_every_type_of_number(name, dtype):
    X = BY_HAND.astype(object) * Decimal(1) if dtype is Decimal else BY_HAND.astype(dtype)
    found, expected = (
        getattr(estimators, name)().fit(own, FOLDS).predict(own) for own in (X, BY_HAND)
    )
    assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("empty", [np.nan, None], ids=["numbers", "no type"])
@pytest.mark.filterwarnings("ignore:X has levels")
def test_a_column_of_gaps_alone_adds_nothing(empty):
    X = TABLE.to_pandas()
    fit = jaxreg.fit(X.assign(rare=empty), Y, 2, missing="mean")
    assert_allclose(fit.predict(X.assign(rare=7.5)), EXPECTED)


@pytest.mark.parametrize(
    "saved",
    [
        lambda X: pd.read_csv(io.StringIO(X.to_csv())),
        lambda X: pl.read_csv(io.StringIO(X.to_csv())),
        lambda X: pa.Table.from_pandas(
            X.set_axis(X.index[::-1].to_list()).iloc[RNG.permutation(60)]
        ),
        lambda X: X.reset_index(),
    ],
)
def test_a_saved_index_is_refused(saved):
    with pytest.raises(ValueError, match="saved index.*Drop it"):
        jaxreg.cross_validate(saved(TABLE.to_pandas()), Y)


def test_a_measurement_that_is_called_index_is_a_feature():
    X = TABLE.rename_columns(["index", "zone"])
    assert_allclose(jaxreg.fit(X, Y, 2).predict(X), EXPECTED)


@pytest.mark.parametrize(
    "form",
    ["{} KG", "{}L", "{} HP", "Rs. {}", "A${}", "kr {}", "INR {}", "₺{}", "${}/mo", "'{}", '="{}"']
    + ["{} zł", "CHF {}.50", "{}km/h", "~{} acres", "{}K", "₿ {}", "{} BHK"],
)
def test_quantities_are_refused_whatever_their_unit(form):
    with pytest.raises(TypeError, match="'size' holds numbers"):
        jaxreg.fit(pd.DataFrame({"size": [form.format(k % 30 + 5) for k in COUNT]}), Y)


@pytest.mark.parametrize(
    "form", ["Store {}", "shop_{}", "s{}", "SKU {}", "CA {}", "No. {}", "Lot {}", "{}th"]
)
def test_numbered_names_are_levels(form):
    names = [form.format(k % 15 + 5) for k in COUNT]
    assert len(jaxreg.fit(pd.DataFrame({"c": names}), Y).coef) == len(set(names))


def test_classes_that_are_spelled_in_two_ways_are_named():
    with pytest.warns(UserWarning, match="y has classes.*'Cat', 'cat'"):
        jaxreg.fit(BY_HAND, np.resize(["cat", "Cat", "dog"], 60), family="softmax")


@pytest.mark.parametrize("other", [COUNT, ZONE], ids=["numbers", "levels"])
def test_two_features_cannot_share_a_name(other):
    with pytest.raises(ValueError, match=r"two features named 'zone\[a\]'"):
        jaxreg.fit(pd.DataFrame({"zone": ZONE, "zone[a]": other}), Y)


def test_integers_that_numpy_lacks_are_numbers():
    table = pl.DataFrame({"x": [1, 2, 3, 5], "g": list("abab"), "y": [1, 2, 4, 4]})
    huge = table.cast({"x": pl.Int128, "y": pl.Int128})
    for columns in ["x"], ["x", "g"]:
        found, expected = (jaxreg.fit(t[columns], t["y"]).predict(t) for t in (huge, table))
        assert_allclose(found, expected)
