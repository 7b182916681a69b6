"""What a card would be asked to do, counted on the CPU: programs, launches, reads and bytes."""

import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import jax
import numpy as np
import pytest
import reference
import routes
from samples import any_best_lam, assert_solves
from scipy import sparse
from traffic import traffic

import jaxreg
from jaxreg.design import layout
from jaxreg.engine.walk import Walk

pytestmark = any_best_lam
FOLDS = 5
LANES = FOLDS + 1
# The family, rows, features, dtype and options. No other array of a job has so many columns.
JOBS = {
    "dense": ("logistic", 9000, 150, np.float32, {}),
    "classes": ("softmax", 6000, 150, np.float32, {"standardize": True}),
    "wide": ("logistic", 200, 9000, np.float32, {}),
    "sparse": ("logistic", 3000, 9000, np.float32, {}),
    "linear": ("linear", 9000, 150, np.int16, {}),
    "wide linear": ("linear", 200, 9000, np.float32, {}),
}


@cache
def data(job):
    family, m, n, dtype, _ = JOBS[job]
    X, y = reference.make_data(family, m, 5 if job == "sparse" else n)
    if job == "sparse":
        noise = sparse.random_array((m, n - 5), density=0.005, rng=np.random.default_rng(0))
        return sparse.hstack([X, noise], "csr", dtype), y
    X[:, 3] = 0  # A blank column costs no program.
    return (20 * X).astype(dtype), y


def call(job, **more):
    return jaxreg.cross_validate(*data(job), family=JOBS[job][0], **JOBS[job][4], **more)


@contextmanager
def watched(**route):
    """The traffic, with the launches of each node of the walk. X gets no spare rows."""
    add = Walk._add

    def noted(*args):
        before, found = len(log.launches), add(*args)
        log.nodes.append(log.launches[before:])
        return found

    with (
        routes.forced("device", **route),
        mock.patch.object(layout, "PADDED", 0),
        mock.patch.object(Walk, "_add", noted),
        traffic() as log,
    ):
        log.nodes = []
        yield log


@cache
def searched(job):
    with watched() as log:
        return call(job), log


def bytes_of_x(log, X):
    if sparse.issparse(X):
        return sum(x.nbytes for x in log.sent if x.ndim == 1 and x.size >= X.nnz)
    return sum(x.nbytes for x in log.sent if x.shape[1:] == X.shape[1:] and x.dtype == X.dtype)


def loops(node):
    """The first node also lays X out in its axes, or sorts its entries."""
    return [launch for launch in node if launch.name not in ("_summed", "of")]


@pytest.mark.parametrize("job", JOBS)
def test_a_default_search_is_at_most_eight_programs_and_gives_the_hosts_answer(job):
    (found, log), host = searched(job), call(job, jit=False)
    assert 3 <= log.programs <= 8
    assert found.converged.all() and found.sweep.converged.all()
    _, ours, theirs = np.intersect1d(found.lams, host.lams, return_indices=True)
    errors = abs(found.mean_loss[ours] - host.mean_loss[theirs]) / host.mean_loss[-1]
    assert len(errors) > 5 and errors.max() < 2e-4
    fit = jaxreg.fit(*data(job), found.best_lam, family=JOBS[job][0], **JOBS[job][4], jit=False)
    assert reference.relative_error(found.best.coef, fit.coef) < 2e-3


@pytest.mark.parametrize("job", [job for job in JOBS if "linear" not in job])
def test_a_node_is_one_launch_and_one_read_of_its_coefficients(job):
    (found, log), (m, n) = searched(job), data(job)[0].shape
    theta = 4 * LANES * found.best.coef[0].size * (m if job == "wide" else n + 1)
    assert len(log.nodes) > 5
    for node in log.nodes:
        (launch,) = loops(node)
        assert launch.reads == 1 and launch.read <= theta + 100 * LANES
        assert launch.sent <= 4 * theta + 40 * n * (job != "wide") + 2000
    # A λ between nodes is scored, and perhaps solved. A wide fit goes back to the features.
    assert len(log.launches) <= (2 + (job == "wide")) * len(found.lams) + 20
    assert sum(launch.reads for launch in log.launches) <= len(log.launches)


@pytest.mark.parametrize(("job", "each"), [("linear", 2), ("wide linear", 4)])
def test_the_closed_form_takes_a_few_launches_for_each_fold_whatever_the_grid(job, each):
    log = searched(job)[1]
    assert len(log.named("diagonalise" if job == "linear" else "_decomposed")) == LANES
    assert len(log.launches) <= each * LANES + 6
    assert sum(launch.reads for launch in log.launches) <= len(log.launches)


@pytest.mark.parametrize("job", JOBS)
def test_x_moves_once_in_its_own_dtype_and_never_comes_back(job):
    X, log = data(job)[0], searched(job)[1]
    if job == "sparse":  # Its rows, columns and values, with the intercept's and some to fill up.
        assert 12 * X.nnz <= bytes_of_x(log, X) <= 16 * 1.25 * (X.nnz + X.shape[0] + 1024)
        return
    assert bytes_of_x(log, X) == X.nbytes
    # All else is weights over the rows, coefficients, and a square matrix or two for each fold.
    others = 8 * LANES * (6 * len(X) + 2 * min(X.shape) ** 2 + 20 * X.shape[1])
    assert sum(x.nbytes for x in log.sent) - X.nbytes < max(others, X.nbytes / 2)
    assert max(log.read) < X.nbytes / 4


def test_each_count_fails_where_python_steps_a_device_block_by_block():
    X, y = data("dense")
    with watched(copies=False, block_rows=4000) as log:
        jaxreg.cross_validate(X, y, family="logistic", metric="accuracy")
    assert log.programs > 8
    assert bytes_of_x(log, X) > 10 * X.nbytes
    assert min(len(loops(node)) for node in log.nodes) > 1
    assert min(sum(launch.reads for launch in node) for node in log.nodes) > 1


def test_the_counts_see_an_eager_operation_and_each_wait():
    with routes.forced("device"), traffic() as log:
        jaxreg.fit(*data("linear"))
        before = log.programs, log.launches[-1].reads, len(log.read)
        X = log.launches[0].arguments[0].X.matrix
        np.asarray(X), np.array(-X)
    assert (log.programs, log.launches[-1].reads) == (before[0] + 1, before[1] + 2)
    assert log.read[before[2] :] == [X.nbytes] * 2


def test_x_is_held_once_beside_its_axes_in_float32():
    X = data("dense")[0]
    leaves = jax.tree.leaves([launch.arguments for launch in searched("dense")[1].launches])
    large = {x.unsafe_buffer_pointer(): x for x in leaves if np.size(x) >= X.size}.values()
    assert sorted((x.shape[1], x.dtype) for x in large) == [(150, "f4"), (151, "f4")]


def test_blocks_are_sized_for_the_lanes_that_there_are():
    (launch,) = loops(searched("dense")[1].nodes[1])
    blocks = launch.arguments[0].blocks
    assert blocks.count(LANES) == 1 < blocks.count(LANES * 10**5)


def resampled(X, y):
    return jaxreg.bootstrap(X, y, 30.0, draws=24, family="logistic").coef


def permuted(X, y):
    given = {"permutations": 7, "cv": 3, "family": "logistic"}
    return jaxreg.permutation_test(X, y, [30.0, 3000.0], **given).null_scores


def with_kernel(X, y):
    return jaxreg.cross_validate(X[:, :9], y, [0.1, 1, 10], kernel="rbf").mean_loss


def tuned(X, y):
    """Its loss, over that of plain folds at its λ, since rounding picks among its minima."""
    y = y / y.std() + X[:, ::20].sum(axis=1) / X[:, 0].std()  # Groups that are alike keep one λ.
    with warnings.catch_warnings(action="ignore"):  # So many groups fit the folds' noise.
        found = jaxreg.tune_penalties(X, y, groups := np.arange(X.shape[1]) % 20)
        factor = [found.lam_of[group] for group in groups]
        plain = jaxreg.cross_validate(X, y, [1.0], penalty_factor=factor)
    return found.mean_loss / plain.mean_loss


def tuned_together(X, y):
    noise = np.random.default_rng(0).standard_normal((len(y), 48))
    return jaxreg.tune_penalties(X, y[:, None] + noise, np.arange(X.shape[1]) % 2).mean_loss


@pytest.mark.parametrize(
    ("job", "family", "shape", "factorises", "most"),
    [
        (resampled, "logistic", (2000, 90), "node", 8),
        (permuted, "logistic", (2000, 90), "node", 8),
        (with_kernel, "linear", (200, 90), "_without_rows", 10),
        (tuned, "linear", (100, 700), "_fold", 16),
        (tuned_together, "linear", (100, 700), "smoother", 32),
    ],
)
def test_the_other_jobs_factorise_on_the_card_in_few_programs(job, family, shape, factorises, most):
    X, y = reference.make_data(family, *shape)
    with watched() as log:
        found = job(X, y)
    assert log.named(factorises) and log.programs <= most
    assert job in (with_kernel, tuned) or bytes_of_x(log, X) <= 1.5 * X.nbytes
    expected = job(X, y)
    assert np.abs(found - expected).max() < 1e-5 * np.abs(expected).max()


def test_many_blocks_with_an_overlap_give_the_answer_of_one():
    X, y = reference.make_data("poisson", 1013, 70)
    with watched(block_rows=150) as log:
        found = jaxreg.cross_validate(X, y, [3.0, 30.0], family="poisson", cv=3)
    blocks = log.named("node")[-1].arguments[0].blocks
    assert len(X) % blocks.count(8) > 0
    assert_solves(found.sweep, X, y, "poisson")
