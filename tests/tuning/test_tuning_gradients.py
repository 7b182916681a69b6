"""Every route to the held-out loss and its gradient, against refits and finite differences."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from banded import held_out_loss, label_pairs, make_bands, one_step_loss

from jaxreg.inputs.preparation import prepare
from jaxreg.selection.validation import Validation
from jaxreg.tuning.criteria import HeldOut
from jaxreg.tuning.groups import Bands

pytestmark = pytest.mark.usefixtures("x64")

TALL, WIDE = (120, 11), (31, 48)
LAMS = np.array([0.5, 8.0, 60.0])


def evaluate(X, y, bands, cv, lams=LAMS, scratch=None, **options):
    """The loss and gradient of every target, reached from another λ as a search would."""
    problem = prepare(X, y, options)
    if scratch:
        budget = problem.budget._replace(scratch=scratch, copies=0, spare_squares=0)
        problem = replace(problem, workspace=replace(problem.workspace, budget=budget))
    found = []
    held_out = HeldOut.of(Validation(problem, cv, None, 0), cv)
    for part, objective in held_out.criteria(Bands(problem, bands)):
        every = np.arange(part.stop - part.start)
        objective(np.tile(lams * [100, 3, 0.02], (len(every), 1)), every)
        found.append(objective(np.tile(lams, (len(every), 1)), every))
        del objective
    return (np.concatenate(parts) for parts in zip(*found, strict=True))


def assert_matches(loss, grad, true_loss):
    slopes = [
        (true_loss(LAMS * step) - true_loss(LAMS / step)) / 2e-4
        for step in np.exp(1e-4 * np.eye(3))
    ]
    np.testing.assert_allclose(loss, true_loss(LAMS), rtol=1e-6)
    np.testing.assert_allclose(grad, slopes, atol=3e-3 * np.abs(slopes).max())


def every_option(m, n):
    rng = np.random.default_rng(3)
    return {
        "sample_weight": rng.uniform(0.5, 2, m) * (np.arange(m) != 4),
        "offset": 0.2 * rng.standard_normal(m),
        "penalty_factor": rng.uniform(0.5, 2, n) * (np.arange(n) != 1),
    }


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(
    ("family", "shape"),
    [("linear", TALL), ("linear", WIDE), ("logistic", TALL), ("softmax", TALL), ("poisson", WIDE)],
)
def test_folds_with_every_option(family, shape, standardize):
    X, y, bands = make_bands(family, *shape)
    X *= np.geomspace(0.1, 10, shape[1])
    labels, options = np.arange(shape[0]) % 3, every_option(*shape) | {"standardize": standardize}
    (loss,), (grad,) = evaluate(X, y, bands, labels, family=family, **options)
    pairs = label_pairs(labels)
    assert_matches(
        loss, grad, lambda lams: held_out_loss(X, y, lams[bands], pairs, family, **options)
    )


@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_a_few_huge_columns_do_not_swamp_the_kernel(family):
    X, y, bands = make_bands(family, *WIDE)
    X[:, :2] *= 1e9
    bands, labels = np.r_[0, 2, 1 + bands[2:] % 2], np.arange(len(y)) % 3
    unit, pairs = np.array([1e19, 1, 1]), label_pairs(labels)
    (loss,), (grad,) = evaluate(X, y, bands, labels, LAMS * unit, family=family)
    assert_matches(
        loss, grad, lambda lams: held_out_loss(X, y, (lams * unit)[bands], pairs, family)
    )


@pytest.mark.parametrize("standardize", [False, True])
def test_many_targets_by_conjugate_gradients(standardize):
    X, Y, bands = make_bands("linear", *TALL, targets=9)
    X = X * np.geomspace(1e-3, 1e3, TALL[1])
    labels, options = np.arange(TALL[0]) % 3, every_option(*TALL) | {"standardize": standardize}
    losses, grads = evaluate(X, Y, bands, labels, **options)
    pairs = label_pairs(labels)
    for t in (0, 8):
        assert_matches(
            losses[t],
            grads[t],
            lambda lams, t=t: held_out_loss(X, Y[:, t], lams[bands], pairs, **options),
        )


@pytest.mark.parametrize(
    ("family", "shape"), [("linear", TALL), ("linear", (70, 90)), ("logistic", TALL)]
)
def test_splits_that_are_no_partition_with_no_intercept_and_no_room_to_keep_anything(family, shape):
    X, y, bands = make_bands(family, *shape)
    rows = np.arange(len(y))
    pairs = [(rows < end, (rows >= end + 2) & (rows < end + 20)) for end in (30, 40, 50)]
    (loss,), (grad,) = evaluate(X, y, bands, pairs, scratch=1.0, family=family, fit_intercept=False)
    assert_matches(
        loss,
        grad,
        lambda lams: held_out_loss(X, y, lams[bands], pairs, family, fit_intercept=False),
    )


@pytest.mark.parametrize(
    ("family", "n", "standardize"),
    [("linear", 4, False), ("linear", 4, True), ("linear", 15, False), ("poisson", 4, False)],
)
def test_leave_one_out_is_exact(family, n, standardize):
    X, y, bands = make_bands(family, 12, n)
    options = every_option(12, n) | {"standardize": standardize}
    (loss,), (grad,) = evaluate(X, y, bands, "loo", family=family, **options)
    pairs = label_pairs(np.arange(12))
    assert_matches(
        loss, grad, lambda lams: held_out_loss(X, y, lams[bands], pairs, family, **options)
    )


def test_approximate_leave_one_out_follows_the_changing_leverages():
    X, y, bands = make_bands("logistic", *TALL)
    (loss,), (grad,) = evaluate(X, y, bands, "alo", family="logistic")
    assert_matches(loss, grad, lambda lams: one_step_loss(X, y, lams[bands], "logistic"))


@pytest.mark.parametrize(
    ("family", "m", "n", "targets"),
    [("linear", 300, 60, 1000), ("linear", 128, 6000, None), ("poisson", 10_000, 90, None)],
    ids=["many targets", "wide", "tall"],
)
def test_data_that_is_larger_than_the_budget_is_never_held_whole(family, m, n, targets):
    X, y, bands = make_bands(family, m, n, targets)
    labels, options = np.arange(m) % 5, {"family": family, "memory": 6e6}
    if family != "linear":  # Compiling allocates too.
        tuple(evaluate(X, y, bands, labels, **options))
    tracemalloc.start()
    try:
        loss, _ = evaluate(X, y, bands, labels, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.isfinite(loss).all() and peak < options["memory"]
