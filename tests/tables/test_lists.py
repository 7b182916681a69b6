"""A column of lists is the matrix that its rows make."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import any_best_lam

import jaxreg
from jaxreg.estimators import RidgeCV

pytestmark = any_best_lam
rng = np.random.default_rng(0)
M, U, ZONE = rng.normal(size=(50, 3)), rng.normal(size=50), rng.choice(["a", "b"], 50)
Y = M @ [1, -2, 0.5] + U + rng.normal(size=50)


def arrow(rows, fixed=False):
    found = pa.array([None if row is None else np.asarray(row) for row in rows])
    return found.cast(pa.list_(found.type.value_type, 3)) if fixed else found


def chunked(array):
    return pa.chunked_array([array[:7], array[7:]])


FORMS = {
    "pandas arrays": lambda rows, **rest: pd.DataFrame({"emb": list(rows), **rest}),
    "pandas Arrow": lambda rows, **rest: pd.DataFrame(
        {"emb": pd.arrays.ArrowExtensionArray(arrow(rows)), **rest}
    ),
    "polars List": lambda rows, **rest: pl.DataFrame({"emb": pl.Series(arrow(rows)), **rest}),
    "Arrow list": lambda rows, **rest: pa.table({"emb": chunked(arrow(rows)), **rest}),
}
FIXED = {
    "polars Array": lambda rows, **rest: pl.DataFrame(
        {"emb": pl.Series(arrow(rows, True)), **rest}
    ),
    "Arrow fixed": lambda rows, **rest: pa.table({"emb": chunked(arrow(rows, True)), **rest}),
}
each_form = pytest.mark.parametrize("form", (FORMS | FIXED).values(), ids=list(FORMS | FIXED))


@each_form
def test_lists_are_features_in_a_fit_and_its_file(form, tmp_path):
    X, plain = form(M, u=U, zone=ZONE), np.c_[M, U, ZONE == "a", ZONE == "b"]
    jaxreg.save(jaxreg.fit(X, Y, penalty_factor={"emb": 9, "emb[1]": 2}), tmp_path / "fit")
    fit, same = (
        jaxreg.load(tmp_path / "fit"),
        jaxreg.fit(plain, Y, penalty_factor=[9, 2, 9, 1, 1, 1]),
    )
    assert fit.feature_names[:4] == ["emb[0]", "emb[1]", "emb[2]", "u"]
    assert_allclose(fit.coef, same.coef, rtol=1e-9)
    assert_allclose(fit.contributions(X)["emb"], M @ same.coef[:3])
    for rows in slice(20, 30), slice(9, 10):
        assert_allclose(fit.predict(X[rows]), same.predict(plain[rows]))


@each_form
def test_float32_stays(form):
    single = M.astype(np.float32)
    assert_array_equal(jaxreg.fit(form(single), Y).coef, jaxreg.fit(single, Y).coef, strict=True)
    assert jaxreg.fit(form(single, flag=U > 0, zone=ZONE), Y).coef.dtype == np.float32
    assert jaxreg.fit(form(single, u=U), Y).coef.dtype == np.float64


def test_python_lists_serve_estimators_groups_and_interactions():
    X = pd.DataFrame({"u": U, "emb": M.tolist()})
    assert_allclose(
        RidgeCV().fit(X, Y).predict(X), RidgeCV().fit(np.c_[U, M], Y).predict(np.c_[U, M])
    )
    assert list(jaxreg.tune_penalties(X, Y).lam_of) == ["(other)", "emb"]
    assert jaxreg.tune_penalties(X, Y, {"a": ["u"], "b": ["emb"]}).membership.tolist() == [
        0,
        1,
        1,
        1,
    ]
    fit = jaxreg.fit(X, Y, terms=[jaxreg.Interaction("u", "emb")], standardize=True)
    assert_allclose(fit.coef, jaxreg.fit(np.c_[U, M, U[:, None] * M], Y, standardize=True).coef)


@each_form
def test_a_null_is_a_gap(form):
    holes = M.copy()
    holes[0], holes[4, 1] = np.nan, np.nan
    X = form([None, *holes[1:]], u=U)
    with pytest.raises(ValueError, match="row 0, column 'emb'.*missing='mean'"):
        jaxreg.fit(X, Y)
    plain = np.c_[np.where(np.isnan(holes), np.nanmean(holes, 0), M), np.isnan(holes).any(1), U]
    fit, same = jaxreg.fit(X, Y, missing="mean"), jaxreg.fit(plain, Y)
    assert fit.feature_names[3] == "emb[missing]"
    assert_allclose(fit.predict(X), same.predict(plain))
    assert_allclose(fit.predict(X[:1]), same.predict(plain[:1]))
    if not isinstance(X, pd.DataFrame):
        with pytest.raises(ValueError, match="'emb' has no values"):
            jaxreg.fit(X[:1], Y[:1], missing="mean")


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_lists_of_other_lengths_or_contents_are_explained(form):
    fit = jaxreg.fit(form(M), Y)
    for call, message in [
        (lambda: jaxreg.fit(form([*M[:49], M[0, :2]]), Y), "list of 3 .* row 49 has a list of 2"),
        (lambda: fit.predict(form(M[:, :2])), "list of 3 .* row 0 has a list of 2"),
        (lambda: fit.predict(pd.DataFrame({"emb": U})), "row 0 has no list"),
        (lambda: fit.predict(M[:, :1]), "must be a data frame.*'emb' has lists"),
        (lambda: fit.predict(M), "Pass the raw rows"),
        (lambda: fit.predict(form(M * [1, np.inf, 1])), "infinite.*'emb', place 1"),
        (lambda: jaxreg.fit(form(M.astype(str)), Y), "lists of numbers"),
        (lambda: jaxreg.fit(form(M[:, :0]), Y), "empty list"),
        (lambda: jaxreg.fit(form(M), Y, terms=[jaxreg.Smooth("emb")]), "holds lists"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_lists_within_lists_are_refused(table):
    with pytest.raises(TypeError, match="lists within lists"):
        jaxreg.fit(table({"emb": np.stack([M, M], 2).tolist()}), Y)
