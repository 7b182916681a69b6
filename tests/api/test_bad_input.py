"""Bad input gets an error that names the argument and the place, before any long work."""

import jax
import numpy as np
import pytest
from samples import sample

import jaxreg

X, Y = sample("linear")
LABELS, ONES = np.arange(60) % 2, np.ones(60)


def put(array, index, value):
    array = np.array(array, type(value))
    array[index] = value
    return array


DATA = {
    "NaN in X": ({"X": put(X, (7, 3), np.nan)}, "X .*NaN.* row 7, column 3"),
    "infinity in X": ({"X": put(X, (59, 0), -np.inf)}, "X .*infinite.* row 59, column 0"),
    "NaN in a weightless row": (
        {"X": put(X, (7, 3), np.nan), "sample_weight": put(ONES, 7, 0.0)},
        "row 7, column 3",
    ),
    "NaN in y": ({"y": put(Y, 4, np.nan)}, "y .*NaN.* row 4"),
    "infinity in one target": ({"y": put(X, (4, 2), np.inf)}, "y .*infinite.* row 4, column 2"),
    "NaN label": ({"y": put(LABELS, 4, np.nan), "family": "logistic"}, "y .*row 4"),
    "None label": ({"y": ["a", None, "b"] * 20, "family": "softmax"}, "y .*row 1"),
    "NaN weight": ({"sample_weight": put(ONES, 9, np.nan)}, "sample_weight .*row 9"),
    "infinite offset": ({"offset": put(ONES, 9, np.inf)}, "offset .*row 9"),
    "NaN factor": ({"penalty_factor": [1, np.nan, 1, 1, 1]}, "penalty_factor .*position 1"),
    "masked X": ({"X": np.ma.masked_equal(X, X[5, 1])}, "X .*row 5"),
    "short y": ({"y": Y[1:]}, "y has 59 rows but X has 60"),
    "short weights": ({"sample_weight": ONES[1:]}, "sample_weight has 59 rows"),
    "short offset": ({"offset": ONES[1:]}, "offset has 59 rows"),
    "wide offset": ({"offset": X}, "offset has 5 columns"),
    "long factors": ({"penalty_factor": np.ones(6)}, "penalty_factor .*5 features"),
    "no rows": ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
    "no columns": ({"X": X[:, :0]}, "X has no columns"),
    "no targets": ({"y": X[:, :0]}, "y must have shape"),
    "flat X": ({"X": X[:, 0]}, "reshape"),
    "X with three axes": ({"X": X[..., None]}, "X must be"),
    "ragged X": ({"X": [[1, 2], [3]], "y": [1, 2]}, "X is not rectangular"),
    "text in X": ({"X": [[1, "a"], [3, 4]], "y": [1, 2]}, "X .*row 0, column 1"),
    "complex X": ({"X": X + 1j}, "X must hold real"),
    "no y": ({"y": None}, "y is None"),
    "text for numbers": ({"y": ["a", "b"] * 30}, "family='logistic'"),
    "negative weight": ({"sample_weight": put(ONES, 9, -1.0)}, "sample_weight .*negative.* row 9"),
    "no weight at all": ({"sample_weight": 0 * ONES}, "sample_weight is zero"),
    "negative factor": ({"penalty_factor": [1, 1, -1, 1, 1]}, "penalty_factor .*position 2"),
    "negative count": ({"y": put(ONES, 8, -1.0), "family": "poisson"}, "negative.* row 8"),
    "one class": ({"y": ONES, "family": "logistic"}, "one class"),
    "one softmax class": ({"y": ["a"] * 60, "family": "softmax"}, "one class"),
    "one class with weight": (
        {"y": LABELS, "family": "logistic", "sample_weight": LABELS},
        "Class 0 .*absent",
    ),
    "three classes": ({"y": np.arange(60) % 3, "family": "logistic"}, "family='softmax'"),
    "continuous labels": ({"family": "softmax"}, "continuous"),
    "targets not 0 or 1": ({"y": np.c_[LABELS, 2 * LABELS], "family": "logistic"}, "column 1"),
    "softmax targets": ({"y": np.c_[LABELS, LABELS], "family": "softmax"}, "y must have shape"),
    "misspelt family": ({"family": "poison"}, "'poison'.*'poisson'"),
    "misspelt option": ({"standardise": True}, "mean 'standardize'"),
    "another library's option": ({"alpha": 1}, "mean 'lams?'"),
    "text for a flag": ({"fit_intercept": "no"}, "fit_intercept must be True or False"),
    "zero tol": ({"tol": 0}, "tol must be positive"),
    "zero max_iter": ({"max_iter": 0}, "max_iter must be at least 1"),
    "integer dtype": ({"dtype": int}, "dtype must be"),
    "class_weight for numbers": ({"class_weight": "balanced"}, "class_weight is for"),
    **{
        f"class_weight={value}": ({"y": LABELS, "family": "logistic", "class_weight": value}, text)
        for value, text in [
            ("balance", "'balanced'"),
            ({2: 1}, "class_weight names 2"),
            ({1: -1}, "class_weight must not be negative"),
        ]
    },
}

FOLDS = {
    "more folds than rows": ({"cv": 61}, "more folds than there are rows"),
    "more folds than groups": ({"cv": 3, "groups": LABELS}, "more folds than there are groups"),
    "one fold": ({"cv": 1}, "cv must be at least 2"),
    "a fraction": ({"cv": 0.2}, "cv must be a whole number"),
    "a misspelt name": ({"cv": "lol"}, "'loo'"),
    "None": ({"cv": None}, "cv must be"),
    "short labels": ({"cv": LABELS[1:]}, "cv has 59 rows"),
    "nothing held out": ({"cv": -ONES}, "holds out no rows"),
    "nothing to train on": ({"cv": ONES}, "no training rows"),
    "a weightless fold": ({"cv": LABELS, "sample_weight": LABELS}, "fold 0 has no held-out"),
    "no splits": ({"cv": []}, "no splits"),
    "a row that is not there": ({"cv": [([0, 1], [60])]}, "fold 0 .*0 to 59"),
    "a negative row": ({"cv": [([0, 1], [-1])]}, "fold 0 .*0 to 59"),
    "a class absent from a fold": ({"y": LABELS, "cv": LABELS, "family": "logistic"}, "Class 0"),
    "short groups": ({"groups": LABELS[1:]}, "groups has 59 rows"),
    "groups with loo": ({"cv": "loo", "groups": LABELS}, "groups"),
    "groups with labels": ({"cv": LABELS, "groups": LABELS}, "groups"),
    "loo of one row": ({"X": X[:1], "y": Y[:1], "cv": "loo"}, "two rows"),
    "negative seed": ({"seed": -1}, "seed"),
    "text for refit": ({"refit": "no"}, "refit must be"),
}

each_function = pytest.mark.parametrize("call", [jaxreg.fit, jaxreg.sweep, jaxreg.cross_validate])


@pytest.fixture(autouse=True)
def no_solver_may_start():
    """Whatever runs a JAX program on the data has to move it to the device first."""
    with jax.transfer_guard("disallow_explicit"):
        yield


@each_function
@pytest.mark.parametrize("change, message", DATA.values(), ids=DATA)
def test_bad_data_or_options_are_explained(call, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(**{"X": X, "y": Y} | change)


@each_function
@pytest.mark.parametrize("lam", [-1, np.nan, np.inf, [], [[1, 2]], "big", [1, -2]], ids=str)
def test_a_bad_lam_is_named(call, lam):
    with pytest.raises((ValueError, TypeError), match="^lams? must"):
        call(X, Y, lam)


@pytest.mark.parametrize("change, message", FOLDS.values(), ids=FOLDS)
def test_bad_folds_are_explained(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxreg.cross_validate(**{"X": X, "y": Y} | change)


def test_several_lams_for_one_target_point_to_sweep():
    with pytest.raises(ValueError, match="jaxreg.sweep"):
        jaxreg.fit(X, Y, [1, 2])


def test_fitting_under_a_transform_points_to_solve():
    with pytest.raises(TypeError, match="jaxreg.solve"):
        jax.eval_shape(lambda lam: jaxreg.fit(X, Y, lam), 1.0)


@pytest.mark.parametrize(
    "rows, message", [(X[:, 1:], "4 features"), (put(X, (2, 1), np.nan), "row 2, column 1")]
)
def test_bad_rows_to_predict_are_explained(rows, message):
    with jax.transfer_guard("allow"), pytest.raises(ValueError, match=message):
        jaxreg.fit(X, Y).predict(rows)
