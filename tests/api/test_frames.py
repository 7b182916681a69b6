"""Data frames and other containers, through the public API."""

import subprocess
import sys
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg

# Small whole numbers, which every numeric type holds exactly.
rng = np.random.default_rng(0)
X = np.c_[rng.integers(0, 9, (30, 2)), rng.integers(0, 2, 30)].astype(float)
Y = X @ [1, -2, 3] + rng.integers(-3, 4, 30)
HIGH = np.median(Y) < Y
WEIGHT = rng.integers(1, 4, 30).astype(float)
NAMES = ["age", "größe", "smokes"]
COLUMNS = dict(zip(NAMES, X.T, strict=True))

both = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def assert_solves(model, y=Y, family="linear", rtol=1e-6, **options):
    coef, intercept = reference.solve(X, y, 1.0, family, **options)
    assert_allclose(model.coef, coef, rtol=10 * rtol)
    assert_allclose(model.intercept, intercept, rtol=10 * rtol, atol=10 * rtol)


def with_gap(values, gap=None):
    return [gap if row == 4 else value for row, value in enumerate(values)]


@both
def test_every_result_keeps_the_column_names(library):
    frame = library.DataFrame(COLUMNS)
    result = jaxreg.cross_validate(frame, library.Series(Y), [1.0], cv="loo")
    for model in (jaxreg.fit(frame, Y), result.best, result.sweep, result.sweep[0]):
        assert model.feature_names == NAMES
    assert_solves(result.best)
    assert jaxreg.fit(X, Y).feature_names is None


@pytest.mark.parametrize(
    "types",
    [
        ("int8", "uint16", "bool"),
        ("Int64", "Float64", "boolean"),
        ("UInt8", "float64", "Int8"),
        ("int64[pyarrow]", "double[pyarrow]", "bool[pyarrow]"),
        ("object", "float64", "object"),
        ("Sparse[float64]", "float64", "Sparse[int64]"),
    ],
    ids=str,
)
def test_pandas_columns_of_any_numeric_type_give_the_same_fit(types):
    if "pyarrow" in types[0]:
        pytest.importorskip("pyarrow")
    frame = pd.DataFrame(COLUMNS).astype(dict(zip(NAMES, types, strict=True)))
    model = jaxreg.fit(frame, pd.Series(Y).astype("Int64"))
    assert_solves(model)
    assert_allclose(model.predict(frame), X @ model.coef + model.intercept)


@pytest.mark.parametrize(
    "types", [(pl.Int8, pl.UInt64, pl.Boolean), (pl.Decimal(5, 2), pl.Float32, pl.Int32)], ids=str
)
def test_polars_columns_of_any_numeric_type_give_the_same_fit(types):
    frame = pl.DataFrame(COLUMNS).cast(dict(zip(NAMES, types, strict=True)))
    assert_solves(jaxreg.fit(frame, pl.Series(Y).cast(pl.Int16)))


def test_an_arrow_table_works_like_a_frame():
    pa = pytest.importorskip("pyarrow")
    model = jaxreg.fit(pa.table(COLUMNS), pa.chunked_array([Y[:7], Y[7:]]))
    assert_solves(model)
    assert model.feature_names == NAMES


@both
def test_a_frame_of_float32_is_fitted_in_float32(library):
    frame = library.DataFrame({name: x.astype(np.float32) for name, x in COLUMNS.items()})
    model = jaxreg.fit(frame, Y)
    assert model.coef.dtype == np.float32
    assert_solves(model, rtol=1e-3)


WORDS = np.where(HIGH, "yes", "no").tolist()


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (pd.Series(WORDS), ["no", "yes"]),
        (pd.Series(WORDS, dtype=object), ["no", "yes"]),
        (pd.Series(WORDS, dtype="string"), ["no", "yes"]),
        (pd.Series(WORDS, dtype=pd.CategoricalDtype(["yes", "unused", "no"])), ["no", "yes"]),
        (pd.Categorical(WORDS), ["no", "yes"]),
        (pd.DataFrame({"label": WORDS}), ["no", "yes"]),
        (pd.Series(np.where(HIGH, "10", "09")), ["09", "10"]),
        (pd.Series(HIGH), [False, True]),
        (pd.Series(HIGH, dtype="boolean"), [False, True]),
        (pd.Series(np.where(HIGH, 7, -1), dtype="Int64"), [-1, 7]),
        (pd.Series(np.where(HIGH, 7, -1), dtype="category"), [-1, 7]),
        (pd.Series([Decimal(int(high)) / 2 for high in HIGH]), [Decimal(0), Decimal("0.5")]),
        (pl.Series(WORDS), ["no", "yes"]),
        (pl.Series(WORDS, dtype=pl.Categorical), ["no", "yes"]),
        (pl.Series(WORDS, dtype=pl.Enum(["yes", "unused", "no"])), ["no", "yes"]),
        (pl.Series(HIGH), [False, True]),
        (WORDS, ["no", "yes"]),
    ],
)
def test_labels_come_back_as_they_went_in_and_the_larger_is_one(y, classes):
    model = jaxreg.fit(X, y, family="logistic")
    assert repr(model.classes.tolist()) == repr(classes)
    assert_solves(model, HIGH.astype(int), "logistic")
    guess = X @ model.coef + model.intercept > 0
    assert model.predict(X).tolist() == [classes[high] for high in guess.tolist()]
    assert model.score(X, y) == pytest.approx(np.mean(guess == HIGH))


def test_the_bins_of_pandas_cut_are_classes():
    y = pd.qcut(pd.Series(Y), 3)
    model = jaxreg.fit(X, y, family="softmax")
    assert model.classes.tolist() == y.cat.categories.tolist()
    assert_solves(model, y.cat.codes.to_numpy(), "softmax")


@both
def test_weights_offsets_and_class_weights_take_series_and_labels(library):
    model = jaxreg.fit(
        library.DataFrame(COLUMNS),
        library.Series(WORDS),
        family="logistic",
        sample_weight=library.Series(WEIGHT),
        offset=library.Series(WEIGHT / 4),
        class_weight={"yes": 3},
    )
    weight = WEIGHT * np.where(HIGH, 3, 1)
    assert_solves(model, HIGH.astype(int), "logistic", sample_weight=weight, offset=WEIGHT / 4)


@both
def test_groups_and_fold_labels_may_be_text(library):
    codes = np.arange(30) % 3
    sites = library.Series(np.array(["bern", "oslo", "rome"])[codes].tolist())
    errors = []
    for k in range(3):
        coef, intercept = reference.solve(X[codes != k], Y[codes != k], 1.0)
        errors.append(np.mean((X @ coef + intercept - Y)[codes == k] ** 2))
    assert_allclose(jaxreg.cross_validate(X, Y, [1.0], cv=sites).loss[:, 0], errors)
    grouped = jaxreg.cross_validate(X, Y, [1.0], cv=3, groups=sites)
    assert_allclose(np.sort(grouped.loss[:, 0]), np.sort(errors))


def test_rows_are_matched_by_position_whatever_the_index():
    frame = pd.DataFrame(COLUMNS, index=np.arange(30)[::-1] + 100)
    before = frame.copy(deep=True)
    assert_solves(jaxreg.fit(frame, pd.Series(Y), standardize=True), standardize=True)
    pd.testing.assert_frame_equal(frame, before)


@both
@pytest.mark.parametrize(
    "factors",
    [{"smokes": 0, "age": 5}, pd.Series({"smokes": 0, "age": 5}), pd.Series([5, 1, 0])],
    ids=["dict", "named series", "plain series"],
)
def test_names_key_the_penalty_factor_and_the_rest_get_one(library, factors):
    model = jaxreg.fit(library.DataFrame(COLUMNS), Y, penalty_factor=factors)
    assert_solves(model, penalty_factor=[5, 1, 0])


def test_whole_numbers_as_column_names_are_names_and_not_positions():
    frame = pd.DataFrame(X, columns=[2, 0, 1])
    model = jaxreg.fit(frame, Y, penalty_factor={2: 5})
    assert_solves(model, penalty_factor=[5, 1, 1])
    assert_allclose(model.predict(frame[[0, 1, 2]]), model.predict(X))


@both
def test_an_unknown_name_in_the_penalty_factor_is_named(library):
    with pytest.raises(ValueError, match="penalty_factor names 'agee'.*'age'"):
        jaxreg.fit(library.DataFrame(COLUMNS), Y, penalty_factor={"agee": 0})


@both
@pytest.mark.parametrize("other", [pd, pl], ids=["to pandas", "to polars"])
def test_prediction_matches_columns_by_name_and_ignores_others(library, other):
    model = jaxreg.fit(library.DataFrame(COLUMNS), WORDS, family="logistic")
    new = other.DataFrame({"note": with_gap(WORDS), **dict(reversed(COLUMNS.items()))})
    assert_allclose(model.decision_function(new), X @ model.coef + model.intercept)
    assert_allclose(model.predict_proba(new), model.predict_proba(X))
    assert_array_equal(model.predict(new), model.predict(X))
    assert model.score(new, WORDS) == model.score(X, WORDS)


@both
def test_scoring_matches_targets_by_name(library):
    targets = {"first": Y, "second": WEIGHT}
    model = jaxreg.fit(X, library.DataFrame(targets))
    truth = np.c_[Y, WEIGHT]
    r2 = 1 - np.mean((model.predict(X) - truth) ** 2, axis=0) / truth.var(axis=0)
    assert_allclose(model.score(X, library.DataFrame(dict(reversed(targets.items())))), r2)


@both
def test_a_missing_column_is_named(library):
    model = jaxreg.fit(library.DataFrame(COLUMNS), Y)
    with pytest.raises(ValueError, match="lacks the column 'größe'.*Add"):
        model.predict(library.DataFrame({"age": Y, "size": Y, "smokes": Y}))


@pytest.mark.parametrize(
    ("library", "column"),
    [
        (pd, pd.Series(WORDS)),
        (pd, pd.Series(WORDS, dtype=object)),
        (pd, pd.Series(WORDS, dtype="category")),
        (pd, pd.Series(np.arange(30) % 3, dtype="category")),
        (pd, pd.Series(["007"] * 30)),
        (pd, pd.Series(pd.date_range("2020-01-01", periods=30))),
        (pl, pl.Series(WORDS)),
        (pl, pl.Series(WORDS, dtype=pl.Categorical)),
        (pl, pl.Series([[1.0, 2.0]] * 30)),
    ],
)
def test_a_column_that_should_be_numbers_is_named_with_the_remedy(library, column):
    frame = library.DataFrame(COLUMNS | {"größe": column})
    model = jaxreg.fit(library.DataFrame(COLUMNS), Y)
    with pytest.raises(TypeError, match="column 'größe'.*(?i:encode)"):
        model.predict(frame)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x": pd.date_range("2020-01-01", periods=30)}),
        pd.DataFrame({"x": pd.date_range("2020-01-01", periods=30).date, "word": WORDS}),
        pd.DataFrame({"x": [1.5, "n/a"] * 15}),
        pl.DataFrame({"x": [{"a": 1.0}] * 30, "word": WORDS}),
    ],
)
def test_a_column_of_neither_numbers_nor_levels_is_named_with_the_remedy(frame):
    with pytest.raises(TypeError, match="column 'x'.*Encode"):
        jaxreg.fit(frame, Y)


@pytest.mark.parametrize(
    ("library", "column"),
    [
        (pd, pd.Series(with_gap(X[:, 1], np.nan))),
        (pd, pd.Series(with_gap(X[:, 1]), dtype="Int64")),
        (pd, pd.Series(with_gap(X[:, 1]), dtype=object)),
        (pd, pd.Series(with_gap(HIGH), dtype="boolean")),
        (pl, pl.Series(with_gap(X[:, 1].tolist()))),
        (pl, pl.Series(with_gap(X[:, 1].tolist(), float("nan")))),
        (pl, pl.Series(with_gap(HIGH.tolist()))),
    ],
)
def test_a_missing_value_is_named_by_row_and_column_with_the_remedy(library, column):
    frame = library.DataFrame(COLUMNS | {"größe": column})
    model = jaxreg.fit(library.DataFrame(COLUMNS), Y)
    for call in (lambda: jaxreg.fit(frame, Y), lambda: model.predict(frame)):
        with pytest.raises(ValueError, match="missing value.*row 4, column 'größe'. Impute"):
            call()


@pytest.mark.parametrize(
    "y",
    [
        pd.Series(with_gap(WORDS)),
        pd.Series(with_gap(WORDS), dtype="category"),
        pd.Series(with_gap(HIGH), dtype="boolean"),
        pd.array(with_gap(WORDS), dtype="string"),
        pl.Series(with_gap(WORDS)),
        with_gap(WORDS, float("nan")),
    ],
)
def test_a_missing_label_is_never_a_class(y):
    with pytest.raises(ValueError, match="y has a missing .* at row 4"):
        jaxreg.fit(X, y, family="softmax")


def test_a_repeated_column_name_is_named():
    with pytest.raises(ValueError, match="more than one column named 'age'.*Rename"):
        jaxreg.fit(pd.DataFrame(X, columns=["age", "size", "age"]), Y)


def test_a_lazy_frame_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="collect"):
        jaxreg.fit(pl.LazyFrame(COLUMNS), Y)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32])
def test_jax_arrays_go_in_and_numpy_comes_out(dtype):
    model = jaxreg.fit(jnp.asarray(X, dtype), jnp.asarray(Y), sample_weight=jnp.asarray(WEIGHT))
    assert_solves(model, rtol=1e-3, sample_weight=WEIGHT)
    assert model.coef.dtype == (np.float64 if dtype == jnp.int32 else np.float32)
    assert type(model.coef) is type(model.predict(jnp.asarray(X, dtype))) is np.ndarray


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_torch_tensors_work_even_with_gradients_and_strides(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(X.T.copy(), dtype=getattr(torch, dtype), requires_grad=True).T
    model = jaxreg.fit(tensor, torch.tensor(Y), torch.tensor(1.0), offset=torch.tensor(WEIGHT))
    assert_solves(model, rtol=1e-3, offset=WEIGHT)
    assert model.coef.dtype == (np.float64 if dtype == "float64" else np.float32)
    assert_allclose(model.predict(tensor, offset=0), model.predict(X, offset=0))


def test_torch_labels_are_classes():
    torch = pytest.importorskip("torch")
    model = jaxreg.fit(torch.tensor(X), torch.tensor(HIGH).long(), family="logistic")
    assert_solves(model, HIGH.astype(int), "logistic")


def test_heavy_libraries_load_only_when_their_part_is_first_used():
    script = """
import sys
import jaxreg
from jaxreg import *
heavy = {"sklearn", "pandas", "polars", "matplotlib", "torch"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert not hasattr(jaxreg, "estimator")
assert jaxreg.estimators.Ridge and "matplotlib" not in sys.modules
assert jaxreg.plots is sys.modules["jaxreg.plots"]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_lams_and_offsets_are_matched_to_the_targets_by_name():
    targets, offset = pd.DataFrame({"u": Y, "v": -Y}), pd.DataFrame({"v": WEIGHT, "u": 0 * Y})
    expected = jaxreg.fit(X, targets.to_numpy(), [1, 50], offset=np.c_[0 * Y, WEIGHT])
    for lam in ({"v": 50, "u": 1}, pd.Series({"v": 50, "u": 1})):
        model = jaxreg.fit(X, targets, lam, offset=offset)
        assert_array_equal(model.coef, expected.coef)
    assert_allclose(model.predict(X, offset=offset), expected.predict(X, offset=offset[["u", "v"]]))
