"""A newcomer's mistakes get a message that names the cause and the remedy."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import LAMS, sample
from scipy import sparse
from sklearn.metrics import mean_absolute_error

import jaxreg
from jaxreg.design.budget import plan
from jaxreg.design.memory import Memory
from jaxreg.estimators import LogisticRegression, Ridge, RidgeCV
from jaxreg.inputs.preparation import prepare
from jaxreg.selection.splits import make_folds
from jaxreg.tuning.groups import read_groups
from jaxreg.uncertainty.shuffles import Shuffles

X, Y = sample("linear")
ROWS = np.arange(len(X))
SAVED = Path(__file__).parent / "saved" / "v1"

# The suite turns warnings into errors. One that is expected by `pytest.raises` therefore ends
# its call before anything is fitted or compiled.


@pytest.mark.parametrize("function", [jaxreg.cross_validate, jaxreg.permutation_test])
def test_a_metric_named_like_a_loss_warns_before_the_fits(function, monkeypatch):
    monkeypatch.delattr("jaxreg.selection.validation.Validation.curves")
    with pytest.raises(UserWarning, match="highest mean_absolute_error.*pass its negative"):
        function(X, Y, LAMS, metric=mean_absolute_error)


@pytest.mark.parametrize(
    "family, theta, y, wanted",
    [
        ("softmax", np.zeros((6, 3)), ROWS % 3 + 1, "indices from 0 to 2 .* 3 at row 2"),
        ("logistic", np.zeros(6), ROWS % 2 + 1, "labels 0 and 1 .* 2 at row 1"),
        ("logistic", np.zeros(6), ROWS % 2 * 2 - 1, "labels 0 and 1 .* -1 at row 0"),
    ],
)
def test_cost_and_descent_refuse_labels_out_of_range(family, theta, y, wanted):
    with pytest.raises(ValueError, match=f"{wanted}. Recode"):
        jaxreg.cost(theta, X, y, 1, family=family)
    with pytest.raises(ValueError, match=f"{wanted}. Recode"):
        jaxreg.gradient_descent(X, y, 1, family=family, theta=theta)


@pytest.mark.parametrize("function", [jaxreg.solve, jaxreg.gradient_descent])
def test_softmax_labels_that_count_from_one_warn(function):
    with pytest.raises(UserWarning, match="starts at 1.*Recode y from 0"):
        function(X, ROWS % 3 + 1, 1, family="softmax")


def test_the_normal_equation_warns_only_where_it_is_singular():
    jaxreg.normal_equation(X * [1e6, 1, 1e-6, 1, 1] + [0, 2020, 0, 0, 0], Y, 0)
    copied, constant = np.c_[X[:, :4], X[:, 0]], np.c_[X[:, :4], np.full(len(X), 0.1)]
    for dependent in (copied, constant, np.c_[X[:, :2], np.eye(3)[ROWS % 3]]):
        jaxreg.normal_equation(dependent, Y, 1e-12)
        with pytest.warns(UserWarning, match="rank-deficient.*positive λ"):
            jaxreg.normal_equation(dependent, Y, 0)


def test_solve_says_what_to_do_with_sparse_x():
    with pytest.raises(TypeError, match=r"X is sparse.*toarray\(\), or use jaxreg.fit"):
        jaxreg.solve(sparse.csr_array(X), Y, 1)


@pytest.mark.parametrize("path", ["data.csv", Path("data.csv")])
@pytest.mark.parametrize("fit", [jaxreg.fit, Ridge().fit])
def test_a_path_is_not_data(fit, path):
    with pytest.raises(TypeError, match="not a path .'data.csv'.*read_csv"):
        fit(path, Y)


def test_an_archive_is_not_data(tmp_path):
    np.savez(tmp_path / "data.npz", features=X, labels=Y)
    with np.load(tmp_path / "data.npz") as file, pytest.raises(TypeError, match="'features'"):
        jaxreg.fit(file, Y)


@pytest.mark.parametrize("name, error", [("cv", ValueError), ("seed", TypeError)])
def test_none_points_to_the_default(name, error):
    with pytest.raises(error, match=f"{name} must be .* not None. Leave it out"):
        jaxreg.cross_validate(X, Y, **{name: None})


def test_save_notices_swapped_arguments(tmp_path):
    with pytest.raises(TypeError, match="swap the arguments"):
        jaxreg.save(tmp_path / "model.npz", jaxreg.load(SAVED / "cross_validation.npz"))


@pytest.mark.parametrize(
    "estimator, name, hint",
    [(Ridge, "alpha", "'lam'"), (RidgeCV, "alphas", "'lams'"), (LogisticRegression, "C", "1/C")],
)
def test_an_estimator_translates_scikit_learns_parameters(estimator, name, hint):
    with pytest.raises(TypeError, match=f"{estimator.__name__}.* no option '{name}'.*{hint}"):
        estimator(**{name: 1})


def test_a_subclass_of_an_estimator_may_have_its_own_parameters():
    class ByAlpha(Ridge):
        def __init__(self, alpha=1.0):
            super().__init__(lam=alpha)

    assert ByAlpha(alpha=3).lam == 3


def test_a_cross_validation_points_to_its_best_fit():
    result = pickle.loads(pickle.dumps(jaxreg.load(SAVED / "cross_validation.npz")))
    for name in ("predict", "coef", "classes"):
        with pytest.raises(AttributeError, match=rf"use \.best\.{name}"):
            getattr(result, name)
    with pytest.raises(AttributeError, match="no attribute 'colour'$"):
        _ = result.colour


def test_a_kink_in_a_family_of_ones_own_is_named():
    with pytest.warns(jaxreg.ConvergenceWarning, match="NOT_SMOOTH.* convex .* smoothed"):
        fit = jaxreg.fit(X, Y, family=jaxreg.Family(lambda eta, y: abs(eta - y)))
    assert fit.status is jaxreg.Status.NOT_SMOOTH


def test_few_groups_warn_where_they_are_resampled():
    problem, groups = prepare(X, Y, {}), ROWS % 4
    with pytest.raises(UserWarning, match="only 4 groups.*too small"):
        jaxreg.bootstrap(X, Y, 1, groups=groups)
    Shuffles(problem, 2, groups, 0, None)  # A permutation test is valid with any number.


def test_a_fold_that_trains_on_held_out_rows_warns():
    apart, overlapping = (ROWS[:30], ROWS[40:]), (ROWS[:45], ROWS[40:])
    with pytest.raises(UserWarning, match="fold 1 trains on 5 of its 20 held-out rows"):
        jaxreg.cross_validate(X, Y, LAMS, cv=[apart, overlapping])
    make_folds(prepare(X, Y, {}), [apart, apart, (ROWS, ROWS)], None, 0)
    make_folds(prepare(X, Y, {"sample_weight": ROWS // 5 != 8}), [overlapping], None, 0)


def test_a_feature_group_may_be_one_column_but_no_slice_of_names():
    setup = prepare(X[:, :3], Y, {}).setup._replace(feature_names=["a", "b", "c"])
    assert read_groups({"lone": "b", "rest": ["a", "c"]}, setup)[1].tolist() == [1, 0, 1]
    with pytest.raises(TypeError, match="slice of names"):
        read_groups({"all": slice("a", "c")}, setup)


def test_a_refusal_names_the_budget_that_factorises():
    X, y = np.ones((2000, 30)), np.ones(2000)
    with pytest.raises(ValueError, match="kB it can factorise") as refusal:
        jaxreg.fit(X, y, memory=1e5)
    named = 1e3 * float(str(refusal.value).split("With ")[1].split()[0])
    assert not plan(X, 1, Memory(named, np.inf)).matrix_free


@pytest.mark.parametrize("shape", [(20_000, 50), (30_000, 20), (300, 20)])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_a_refusal_names_nearly_the_least_budget_that_works(shape, store):
    X = store(np.ones(shape))
    with pytest.raises(ValueError, match="the budget is 8 bytes") as refusal:
        plan(X, 1, Memory(8, np.inf))
    number, unit = str(refusal.value).split("needs ")[1].split()[:2]
    named = float(number) * {"kB,": 1e3, "MB,": 1e6}[unit]
    plan(X, 1, Memory(named, np.inf))
    with pytest.raises(ValueError, match="needs"):
        plan(X, 1, Memory(0.9 * named, np.inf))


def test_an_open_file_is_not_taken_for_the_data():
    with pytest.raises(TypeError, match="not an open file. Read the file first"):
        jaxreg.fit(io.BytesIO(b"1,2"), [1])


def test_each_remedy_works_when_it_is_followed():
    table = pd.DataFrame({"age": X[:, 0], "job": np.resize(["a", "b"], len(X))})
    smooth, tuned = jaxreg.Smooth("age"), jaxreg.tune_penalties(table, Y)
    search = jaxreg.cross_validate(table, Y)
    for slip, remedy, mended in [
        (
            lambda: tuned.best.predict(table.iloc[0]),
            r"X.iloc\[\[i\]\]",
            lambda: tuned.best.predict(table.iloc[[0]]),
        ),
        (lambda: jaxreg.fit(table.age, Y), r"X\[\[name\]\]", lambda: jaxreg.fit(table[["age"]], Y)),
        (
            lambda: jaxreg.fit(X, Y, keep_predictions=True),
            "It takes X, y",
            lambda: jaxreg.fit(X, Y),
        ),
        (
            lambda: jaxreg.Interaction(smooth, "job"),
            "List each term on its own",
            lambda: jaxreg.fit(table, Y, terms=[smooth, jaxreg.Interaction("age", "job")]),
        ),
        (
            lambda: jaxreg.standard_errors(search, table, Y),
            "Pass its .best",
            lambda: jaxreg.standard_errors(search.best, table, Y),
        ),
        (
            lambda: jaxreg.standard_errors(search.sweep, table, Y),
            r"sweep\[i\]",
            lambda: jaxreg.standard_errors(search.sweep[0], table, Y),
        ),
        (
            lambda: jaxreg.fit(table, "age"),
            r"Pass X\['age'\] as y",
            lambda: jaxreg.fit(table[["job"]], table["age"]),
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=remedy):
            slip()
        mended()


@pytest.mark.parametrize("function", [jaxreg.cross_validate, jaxreg.tune_penalties])
def test_a_deficient_fold_is_not_blamed_on_x(function):
    given = {"penalty_factor": {0: 0, 1: 0}}
    with pytest.warns(UserWarning, match="training rows of some fold are rank-deficient"):
        function(np.c_[ROWS == 0, X], Y, **given)
    with pytest.warns(UserWarning, match="X is rank-deficient"):
        function(np.c_[X[:, 0], X], Y, **given)


def test_tuning_says_when_no_held_out_row_has_a_known_level():
    table = pd.DataFrame({"x": X[:, 0], "site": pd.Categorical(ROWS % 10)})
    with pytest.warns(UserWarning, match="No held-out row has a level of 'site'"):
        jaxreg.tune_penalties(table, Y, groups=table.site)
    jaxreg.tune_penalties(table, Y, groups=ROWS // 6)
