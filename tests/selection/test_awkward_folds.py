"""Classes and folds with little or no weight, losses that overflow, and what a splitter sees."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from routes import forced
from samples import LAMS, any_best_lam, each_family, option, pairs_of, sample, thirds
from scipy import sparse
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit

import jaxreg

pytestmark = any_best_lam
X, Y = sample("softmax")
# A fourth class, second in sort order, whose rows have no weight.
WITH_EMPTY = np.where(np.arange(60) % 10 == 0, 0.5, Y).astype(str)
KEPT, FITTED = WITH_EMPTY != "0.5", [0, 2, 3]
WAYS = {"rows": {"sample_weight": KEPT}, "class": {"class_weight": {"0.5": 0}}}


@pytest.mark.parametrize("route", ["chosen", "matrix-free", "device"])
@pytest.mark.parametrize("way", WAYS)
def test_a_class_without_weight_is_as_good_as_dropped_and_is_never_predicted(way, route):
    offset = np.random.default_rng(0).normal(size=(60, 4))
    with forced(route):
        fit = jaxreg.fit(X, WITH_EMPTY, family="softmax", offset=offset, **WAYS[way])
    coef, intercept = reference.solve(
        X[KEPT], Y[KEPT], 1, "softmax", offset=offset[KEPT][:, FITTED]
    )
    assert fit.converged and fit.classes.tolist() == ["0.0", "0.5", "1.0", "2.0"]
    assert_allclose(fit.coef[:, FITTED], coef, atol=1e-6)
    assert_allclose(fit.intercept[FITTED], intercept, atol=1e-6)
    assert fit.predict_proba(100 * X, offset=0)[:, 1].max() < 1e-15


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_every_function_takes_a_class_without_weight(class_weight, tmp_path):
    def results(X, y, folds, **rows):
        given = {"family": "softmax", "class_weight": class_weight, **rows}
        cv = jaxreg.cross_validate(
            X, y, LAMS, cv=folds, keep_predictions=True, metric="neg_log_loss", **given
        )
        return (
            cv,
            jaxreg.standard_errors(cv.best, X, y, keep_covariance=True, **rows),
            jaxreg.bootstrap(X, y, 1.0, draws=39, **given),
            jaxreg.tune_penalties(X, y, [0, 0, 1, 1, 1], cv=folds, **given),
            jaxreg.permutation_test(X, y, [1.0], cv=folds, permutations=2, **given),
            jaxreg.degrees_of_freedom(cv.sweep, X, y, **rows),
        )

    *found, freedom = results(X, WITH_EMPTY, thirds(X), sample_weight=KEPT)
    cv, errors, draws, tuned, test, expected = results(X[KEPT], Y[KEPT], thirds(X)[KEPT])
    assert_allclose(freedom, expected, rtol=1e-5)
    assert_allclose(found[0].loss, cv.loss, rtol=1e-5)
    assert_allclose(found[0].score, cv.score, rtol=1e-5)
    assert_allclose(found[0].predictions[KEPT][:, FITTED], cv.predictions, atol=1e-5)
    assert_allclose(found[1].coef[:, FITTED], errors.coef, rtol=1e-4)
    assert_allclose(found[1].covariance[:, FITTED][..., FITTED], errors.covariance, atol=1e-5)
    assert_allclose(found[2].coef[..., FITTED], draws.coef, atol=1e-5)
    assert_allclose(found[3].best.coef[:, FITTED], tuned.best.coef, atol=1e-2)
    assert_allclose(found[4].null_scores, test.null_scores, rtol=1e-5)
    for result in found:
        jaxreg.save(result, tmp_path / "file")
        assert repr(jaxreg.load(tmp_path / "file")) == repr(result)
        assert len(result.to_frame())


def test_class_weight_may_name_a_class_that_is_absent_if_it_names_all_the_others():
    spare, exact = (
        jaxreg.fit(X, Y, family="softmax", class_weight={0: 1, 1: 2, 2: 3} | more)
        for more in ({7: 5}, {})
    )
    assert_array_equal(spare.coef, exact.coef)


@each_family
def test_one_number_weighs_every_row(family):
    X, y = sample(family)
    fit = jaxreg.fit(X, y, 3.0, family=family, sample_weight=3)
    assert_allclose(fit.coef, reference.solve(X, y, 1.0, family)[0], atol=1e-6)
    assert fit.score(X, y, sample_weight=3) == pytest.approx(fit.score(X, y))
    theta = np.concatenate([[fit.intercept], fit.coef])
    costs = [jaxreg.cost(theta, X, y, w, family=family, sample_weight=w) for w in (1, 3)]
    assert_allclose(*costs, rtol=1e-6)


@each_family
@pytest.mark.parametrize("form", [np.asarray, pairs_of])
def test_a_fold_without_weight_is_as_good_as_dropped(family, form):
    (X, y), labels = sample(family), np.arange(60) % 4
    given, kept = {"lams": LAMS, "family": family}, labels != 1
    with pytest.warns(UserWarning, match="fold 1 has no weight"):
        found = jaxreg.cross_validate(X, y, cv=form(labels), sample_weight=kept, **given)
    expected = jaxreg.cross_validate(X[kept], y[kept], cv=labels[kept], **given)
    assert_allclose(found.loss, expected.loss, rtol=1e-5)


@pytest.mark.parametrize(
    "cv",
    [3, thirds(X), KFold(3), ShuffleSplit(9, test_size=0.3, random_state=0), LeaveOneOut(), "loo"],
    ids=str,
)
def test_a_class_of_one_row_stays_in_training(cv):
    y = np.where(np.arange(60) == 7, 3, Y)
    with pytest.warns(UserWarning, match="Class 3 of y has a single row.*stay in training"):
        result = jaxreg.cross_validate(X, y, [1.0], cv=cv, family="softmax", keep_predictions=True)
    assert result.converged.all() and np.isfinite(result.mean_loss).all()
    assert np.isnan(result.predictions[7]).all()
    if isinstance(cv, np.ndarray):
        labels = np.where(y == 3, -1, cv)
        expected = [
            reference.held_out_predictor(X, y, 1.0, *pair, family="softmax")
            for pair in pairs_of(labels)
        ]
        assert_allclose(
            result.predictions[labels == 1], reference.mean("softmax", expected[1]), atol=1e-5
        )


def test_a_class_that_the_weights_leave_in_one_fold_stays_in_training():
    weight = (Y != 2) | (thirds(X) == 0)
    given = {"lams": [1.0], "family": "softmax", "sample_weight": weight}
    with pytest.warns(UserWarning, match="Class 2 of y"):
        found = jaxreg.cross_validate(X, Y, cv=thirds(X), **given)
    expected = jaxreg.cross_validate(X, Y, cv=np.where(Y == 2, -1, thirds(X)), **given)
    assert_array_equal(found.loss, expected.loss)


@pytest.mark.parametrize("cv", [3, KFold(3), "loo"], ids=str)
def test_an_id_given_as_classes_is_named(cv):
    with pytest.raises(ValueError, match="an id"):
        jaxreg.cross_validate(X, np.arange(60), cv=cv, family="softmax")


def with_a_code_left_in():
    X, y = sample("poisson")
    X[13] = 1e5 * np.sign(reference.solve(X, y, 1.0, "poisson")[0])
    return X, y


def test_an_infinite_loss_names_its_row_and_lam_comes_from_the_other_folds():
    X, y = with_a_code_left_in()
    with pytest.warns(UserWarning, match="not finite at 3 of 3 λ, as for row 13"):
        result = jaxreg.cross_validate(X, y, LAMS[:3], cv=thirds(X), family="poisson")
    assert np.isinf(result.loss[1]).all()
    assert result.best_lam == LAMS[result.loss[[0, 2]].sum(axis=0).argmin()]


def test_no_lam_is_chosen_where_no_loss_is_finite():
    X, y = with_a_code_left_in()
    held_out = np.where(thirds(X) == 1, 0, -1)
    given = {"lams": LAMS[:3], "cv": held_out, "family": "poisson"}
    for call in (jaxreg.cross_validate, jaxreg.permutation_test):
        more = {"permutations": 1} if call is jaxreg.permutation_test else {}
        with pytest.raises(ValueError, match="row 13.*No λ can be chosen"):
            call(X, y, **given, **more)
    with pytest.warns(UserWarning, match=r"target 0 is not finite.*row 13.*1 target\(s\) nothing"):
        result = jaxreg.cross_validate(X, np.c_[y, y.max() - y], **given)
    assert np.isfinite(result.mean_loss[:, 1]).all()


class Recording(KFold):
    def split(self, X, y=None, groups=None):
        self.seen = X, y, groups
        return super().split(np.zeros(60))


@pytest.mark.parametrize(
    "given",
    [
        (pd.DataFrame(X), pd.Series(Y.astype(str)), pd.Series(pd.date_range("2020", periods=60))),
        (pl.DataFrame(X), pl.Series(Y + 5), pl.DataFrame({"site": Y, "day": 7 * Y})),
        (sparse.csc_matrix(X), Y.astype(str), np.arange(60) * 7.5),
    ],
    ids=["pandas", "polars", "arrays"],
)
def test_a_splitter_gets_what_the_caller_passed(given):
    splitter = Recording(3)
    jaxreg.cross_validate(*given[:2], [1.0], cv=splitter, groups=given[2], family="softmax")
    assert all(seen is passed for seen, passed in zip(splitter.seen, given, strict=True))


@pytest.mark.parametrize("cv", [3, Recording(3)], ids=["a number", "a splitter"])
@pytest.mark.parametrize("form", [np.asarray, list, pd.Series])
def test_a_missing_date_is_no_group(form, cv):
    days = np.r_[np.arange(59).astype("M8[D]"), np.datetime64("NaT", "D")]
    with pytest.raises(ValueError, match="groups has a missing .* at row 59"):
        jaxreg.cross_validate(X, Y, cv=cv, groups=form(days))


@pytest.mark.parametrize("name", ["y", "sample_weight", "offset", "groups"])
def test_an_index_in_another_order_is_warned_of(name):
    X, y = sample("linear")
    index = np.random.default_rng(0).permutation(60)
    rows = {
        "y": y,
        "sample_weight": option("sample_weight", "linear", X),
        "offset": y / 2,
        "groups": Y,
    }
    rows = {key: pd.Series(values, index) for key, values in rows.items()}
    frame, moved = pd.DataFrame(X, index), rows | {name: rows[name].sort_index()}
    fit = jaxreg.cross_validate(frame, cv=3, **rows).best
    with pytest.warns(
        UserWarning, match=rf"index of {name} .*another order.*{name}.loc\[X.index\]"
    ):
        jaxreg.cross_validate(frame, cv=3, **moved)
    if name != "groups":
        with pytest.warns(UserWarning, match=f"index of {name}"):
            fit.score(frame, **{key: moved[key] for key in ("y", "sample_weight", "offset")})
