"""Each host keeps its own rows alone, and all get what one host gets from all the rows."""

from operator import attrgetter

import numpy as np
import pytest
import reference
import routes
from samples import LAMS, Stored, any_best_lam, options, pairs_of, sample, thirds
from scipy import sparse
from together import on_hosts, split

import jaxreg
from jaxreg.inputs.options import fitting_function
from jaxreg.inputs.preparation import prepare
from jaxreg.selection import learning

pytestmark = any_best_lam
FAMILIES = ["linear", "logistic", "softmax", "poisson"]


def assert_alike(function, X, y, *args, fields, rtol=1e-5, hold=lambda X: X, **given):
    """The first host has two rows, without weight if there are weights."""
    if "sample_weight" in given:
        given["sample_weight"] = given["sample_weight"] * (np.arange(len(y)) > 1)
    expected = function(hold(X), y, *args, **given)
    first, *others = split(function, [2, len(y) // 3], X, y, *args, hold=hold, **given)
    for field in fields.split():
        found, wanted = map(read := attrgetter(field), (first, expected))
        scale = np.nanmax(np.abs(wanted)) if np.asarray(wanted).dtype.kind == "f" else 0
        np.testing.assert_allclose(found, wanted, rtol, rtol * scale, err_msg=field)
        for other in others:
            np.testing.assert_array_equal(read(other), found)


@pytest.mark.parametrize(
    ("family", "shape"),
    [*((f, "tall") for f in FAMILIES), ("linear", "wide"), ("logistic", "wide")],
)
def test_folds_with_every_option(family, shape):
    X, y = sample(family, shape)
    given = options(family, X, "sample_weight", "offset", "standardize", "penalty_factor")
    if family in ("logistic", "softmax"):
        given |= {"class_weight": "balanced", "metric": "roc_auc"}
    fields = "mean_loss std_error predictions sweep.coef sweep.train_loss converged"
    given |= {"family": family, "cv": 3, "keep_predictions": True}
    assert_alike(jaxreg.cross_validate, X, y, LAMS, fields=fields, **given)


@pytest.mark.parametrize("route", ["chosen", "large", "matrix-free"])
@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_the_search(family, route):
    X, y = reference.make_data(family, 240, 6)
    hold = {"matrix-free": sparse.csr_array, "large": Stored}.get(route, np.asarray)
    with routes.forced(route):
        given = {"family": family, "cv": np.arange(240) // 80, "hold": hold}
        assert_alike(jaxreg.cross_validate, X, y, fields="lams mean_loss", rtol=1e-3, **given)


@pytest.mark.parametrize("shape", ["tall", "wide"])
@pytest.mark.parametrize(
    ("family", "cv"), [("linear", "loo"), ("logistic", "loo"), ("poisson", "alo")]
)
def test_leaving_one_out(family, cv, shape):
    X, y = sample(family, shape)
    given = {"family": family, "cv": cv, "keep_predictions": True}
    given |= options(family, X, "sample_weight")
    assert_alike(jaxreg.cross_validate, X, y, LAMS, fields="mean_loss predictions", **given)


@pytest.mark.filterwarnings("ignore:X is rank-deficient")
@pytest.mark.parametrize("cv", ["loo", "pairs"])
def test_dependent_columns_and_a_row_of_its_own(cv):
    X, y = sample("linear")
    X = np.c_[X, X[:, 0], 1e6 * (np.arange(len(X)) == 30) + 1e-3 * X[:, 1] ** 2]
    cv = cv if cv == "loo" else [*pairs_of(thirds(X)), (np.arange(30), np.arange(35, 45))]
    assert_alike(jaxreg.cross_validate, X, y, [0, 1], cv=cv, fields="mean_loss sweep.coef")


@pytest.mark.filterwarnings("ignore:2 groups are tuned")
@pytest.mark.parametrize("shape", ["tall", "wide"])
@pytest.mark.parametrize(("family", "cv"), [("linear", 3), ("logistic", 3), ("linear", "loo")])
def test_tuning(family, cv, shape):
    X, y = sample(family, shape)
    groups, given = np.arange(X.shape[1]) % 2, {"family": family, "cv": cv, "rtol": 1e-3}
    assert_alike(jaxreg.tune_penalties, X, y, groups, fields="single_loss mean_loss", **given)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_resampling(family):
    X, y = sample(family)
    given = {"family": family, "groups": np.arange(len(X)) // 4}
    given |= options(family, X, "sample_weight")
    given |= {"class_weight": "balanced"} if family == "logistic" else {}
    assert_alike(jaxreg.bootstrap, X, y, 1.0, draws=5, fields="coef", **given)
    given |= {"permutations": 4, "cv": 3}
    assert_alike(jaxreg.permutation_test, X, y, LAMS, fields="score null_scores", **given)


def test_the_learning_curve():
    @fitting_function
    def curve(X, y, **options):
        problem = prepare(X, y, options)
        return learning.learning_losses(problem, 1.0, 3, 3, None, 0)

    assert_alike(curve, *sample("logistic"), family="logistic", fields="rows weight train held_out")


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_with_fold_labels_nothing_as_long_as_the_rows_is_sent(family):
    X, y = reference.make_data(family, 20_200, 3)
    folds, runs = thirds(X), [slice(200), slice(200, None)]
    weight = 1.0 + folds

    def job(process):
        rows = runs[process]
        given = {"sample_weight": weight[rows], "cv": folds[rows], "standardize": True}
        return jaxreg.cross_validate(X[rows], y[rows], family=family, **given)

    futures, links = on_hosts(2, job)
    assert all(future.result().converged.all() for future in futures)
    assert max(link.longest for link in links) < 10_000


def test_an_error_in_reading_in_one_process_raises_in_all():
    X, y = sample("logistic")

    class Failing(Stored):
        def __getitem__(self, rows):
            raise OSError("the disk is gone")

    def job(process):
        return jaxreg.fit((Failing if process else Stored)(X), y, family="logistic")

    for future in on_hosts(2, job)[0]:
        with pytest.raises(RuntimeError, match="In process 1: the disk is gone"):
            future.result()


def test_processes_that_part_ways_say_so():
    X, y = sample("linear")

    @fitting_function
    def sums(X, **options):
        return X.hosts.sum(np.ones(1 + X.hosts.own.start))

    for future in on_hosts(2, lambda _: sums(X))[0]:
        with pytest.raises(RuntimeError, match="different steps"):
            future.result()
