"""The accelerator's path, taken on the CPU: its answers, its transfers and its budget."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
import reference
import routes
from samples import LAMS, any_best_lam, assert_solves, options, sample, thirds
from scipy import sparse
from traffic import traffic

import jaxreg
from jaxreg.design import budget, layout, memory
from jaxreg.design.entries import Entries, listed
from jaxreg.design.memory import Memory
from jaxreg.engine import minimise
from jaxreg.inputs.metrics.scorers import scorer
from jaxreg.model import metrics
from jaxreg.model.families import resolve
from jaxreg.tuning import kernels as wide

pytestmark = any_best_lam


@pytest.mark.parametrize(
    ("family", "shape"), [("logistic", (2900, 61)), ("linear", (4000, 101)), ("linear", (31, 701))]
)
def test_a_metric_and_each_folds_own_scales_move_x_no_further(family, shape):
    X, y = reference.make_data(family, *shape)
    X = X.astype(np.float32)
    given = {"family": family, "cv": thirds(X), "standardize": True, "metric": "pearson"}
    with routes.forced("device"), mock.patch.object(layout, "PADDED", 0), traffic(False) as log:
        result = jaxreg.cross_validate(X, y, [3.0], **given)
    assert_solves(result.best, X, y, family, tol=1e-3, standardize=True)
    assert sum(x.nbytes for x in log.sent if x.shape[1:] == X.shape[1:]) == X.nbytes
    assert max(log.read) < X.nbytes


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_subnormal_float32_values_count_as_they_do_on_the_host(hold):
    X, y = reference.make_data("linear", 101, 3)
    X = (X * [1, 1e-38, 1e-41]).astype(np.float32)
    with routes.forced("device"):
        fit = jaxreg.fit(hold(X), y, standardize=True, dtype="float64")
    assert_solves(fit, X.astype(float), y, standardize=True)


def test_a_sparse_x_moves_once():
    X, y = reference.make_data("logistic", 300, 200)
    X = sparse.csr_array(X * (np.random.default_rng(0).random(X.shape) < 0.2), dtype=np.float32)
    given = {"family": "logistic", "cv": thirds(y), "metric": "accuracy", "dtype": "float64"}
    given |= {"penalty_factor": np.arange(200) > 1}
    with routes.forced("device, matrix-free"), traffic(False) as log:
        found = jaxreg.cross_validate(X, y, [3.0], **given)
    assert [x.dtype.kind for x in log.sent if x.ndim == 1 and x.size >= X.nnz] == ["i", "i", "f"]
    expected = jaxreg.cross_validate(X.toarray(), y, [3.0], **given)
    assert_solves(found.best, X.toarray(), y, "logistic", penalty_factor=np.arange(200) > 1)
    np.testing.assert_allclose(found.loss, expected.loss, rtol=1e-5)
    np.testing.assert_allclose(found.score, expected.score)


def test_a_sparse_products_entries_are_sorted_and_its_padding_is_spread(x64):
    X = sparse.random_array((300, 200), density=0.02, format="csr", rng=np.random.default_rng(0))
    block = Entries.of(300, *listed(X, 4 * X.nnz, 300), np.ones(200))
    for target, *_ in (block.by_row, block.by_column):
        assert (np.diff(target) >= 0).all() and np.bincount(target).max() < X.nnz / 20
    theta, amounts = np.arange(200.0), np.arange(300.0)
    np.testing.assert_allclose(block.predict(jax.numpy.asarray(theta)), X @ theta)
    np.testing.assert_allclose(block.combine(jax.numpy.asarray(amounts)), amounts @ X)


def test_a_sparse_x_of_few_columns_is_filled_in_on_the_card():
    X, y = reference.make_data("poisson", 3000, 40)
    X = sparse.csr_array(X * (np.random.default_rng(0).random(X.shape) < 0.05))
    with routes.forced("device"), traffic(False) as log:
        fit = jaxreg.fit(X, y, 3.0, family="poisson")
    assert max(x.size for x in log.sent) < X.shape[0] * X.shape[1] / 4
    assert_solves(fit, X.toarray(), y, "poisson")


@pytest.mark.parametrize("family", ["linear", "logistic", "softmax"])
def test_every_named_metric_is_the_same_on_a_device(x64, family):
    likelihood, rng = resolve(family), np.random.default_rng(0)
    eta = rng.normal(size=(3 if likelihood.joint else 1, 2, 1, 10)).repeat(4, axis=3)  # with ties
    data = metrics.Scored(
        eta, sample(family)[1][None, :40] * 1.0, rng.integers(3, size=(1, 40)) / 2
    )
    for name in metrics.named(likelihood):
        score = partial(scorer(name, likelihood, None, True), origin=None)
        found = score(jax.device_put(data))
        assert isinstance(found, jax.Array)
        np.testing.assert_allclose(found, score(data), rtol=1e-12, err_msg=name)


def test_a_wide_folds_loss_and_adjoint_are_the_same_on_a_device(x64):
    (X, y), held_out = reference.make_data("linear", 30, 50), np.arange(30) % 3 == 0
    weight = np.linspace(1, 2, 30)
    arrays = X @ X.T, np.c_[np.ones(30), X[:, 0]], np.array([0, 2.0]), y
    arrays += weight * ~held_out, weight * held_out
    for found, expected in zip(jax.jit(wide._fold)(*arrays), wide._fold(*arrays), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_leave_one_out_and_tuning_on_a_device():
    X, y = sample("linear")
    given = {"cv": "loo", **options("linear", X, "sample_weight")}

    def losses():
        tuned = jaxreg.tune_penalties(X, y, np.arange(X.shape[1]) % 2, **given)
        return *jaxreg.cross_validate(X, y, LAMS, **given).mean_loss, tuned.mean_loss

    expected = losses()
    with routes.forced("device"):
        np.testing.assert_allclose(losses(), expected, rtol=1e-5)


def shaped(*shape):
    return np.broadcast_to(np.float32(0), shape)


def test_the_card_and_the_host_are_budgeted_apart():
    def plan(host, card):
        return budget.plan(shaped(10**6, 1000), 1, Memory(host, card), on_host=card == np.inf)

    large_card, small_card = plan(2e9, 40e9), plan(200e9, 2e9)
    assert large_card.resident and large_card.copies > 4e9
    assert not small_card.resident and not small_card.copies and small_card.scratch < 2e9
    assert plan(200e9, 40e9).room > 5 * plan(200e9, np.inf).room
    with pytest.raises(ValueError, match=r"on the card, but the budget is 1.0 MB.*devices=jax"):
        plan(200e9, 1e6)


def test_a_cards_free_memory_is_what_is_left_of_the_reserved_pool():
    def card(used):
        stats = None if used is None else {"bytes_limit": 60e9, "bytes_in_use": used}
        return SimpleNamespace(platform="gpu", memory_stats=lambda: stats)

    assert memory.on_cards(None, [card(10e9), card(20e9)]) == memory.SHARE * 80e9
    assert memory.on_cards(1e6, [card(0)]) == 1e6
    assert memory.on_cards(None, [card(None)]) == memory.SHARE * memory.UNKNOWN
    assert memory.on_cards(1e6, jax.devices("cpu")) == np.inf


def test_a_call_that_exhausts_the_card_starts_again_in_smaller_blocks():
    (X, y), solve, rooms = sample("logistic"), minimise.Engine.minimise, []

    def cramped(engine, *args):
        rooms.append(engine.problems.data.layout.room)
        if rooms[-1] > rooms[0] / 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return solve(engine, *args)

    with routes.forced("device"), mock.patch.object(minimise.Engine, "minimise", cramped):
        fit = jaxreg.fit(X, y, family="logistic", memory=1e9)
    assert len(set(rooms)) == 2
    assert_solves(fit, X, y, "logistic")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "device.*PREALLOCATE"),
        (MemoryError("Unable to allocate"), "host.*Unable to allocate"),
    ],
)
def test_running_out_of_memory_names_the_place_and_the_remedy(error, words):
    with (
        mock.patch.object(minimise.Engine, "minimise", side_effect=error),
        pytest.raises(MemoryError, match=words) as caught,
    ):
        jaxreg.fit(*sample("logistic"), family="logistic")
    assert "smaller memory=" in str(caught.value)
