"""Wide banded ridge for many targets together, against the reference solver's refits."""

import pickle

import numpy as np
import pytest
import reference
from banded import held_out_loss, label_pairs, make_bands
from routes import forced
from scipy import sparse

import jaxreg
from jaxreg.inputs.preparation import prepare
from jaxreg.selection.validation import Validation
from jaxreg.tuning import by_folds
from jaxreg.tuning.criteria import HeldOut
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.shared import kernels as together
from jaxreg.tuning.shared.search import shared_kernels

M, N = 43, 66
LABELS = np.arange(M) % 4 - (np.arange(M) % 8 == 0)
PAIRS = label_pairs(LABELS)[1:]
ROWS = np.arange(M)
SLIDING = [(end > ROWS, (end + 1 <= ROWS) & (end + 9 > ROWS)) for end in (20, 30)]
LAMS = np.array([5.0, 80.0, 600.0])
pytestmark = pytest.mark.filterwarnings("ignore:.*optimistic")


def every_option():
    rng = np.random.default_rng(3)
    return {
        "sample_weight": rng.uniform(0.5, 2, M) * (ROWS != 4),
        "offset": 0.2 * rng.standard_normal(M),
        "penalty_factor": rng.uniform(0.5, 2, N) * (np.arange(N) != 1),
    }


def many_targets(count, m=M, n=N, seed=0):
    """Each weighs three groups in its own way."""
    rng = np.random.default_rng(seed)
    X, bands = rng.standard_normal((m, n)) + rng.standard_normal((m, 1)), np.arange(n) % 3
    weights = rng.dirichlet(np.full(3, 0.3), count).T[bands]
    Y = X @ (np.sqrt(weights * 9 / n) * rng.standard_normal((n, count)))
    return X, 3 + Y + 0.5 * rng.standard_normal(Y.shape), bands


def assert_true(tuned, X, Y, targets, pairs=PAIRS, tol=1e-6, **options):
    assert tuned.converged.all() and (tuned.mean_loss <= tuned.single_loss).all()
    for t in targets:
        lams = tuned.lams[tuned.membership, t]
        loss = held_out_loss(X, Y[:, t], lams, pairs, **options)
        assert tuned.mean_loss[t] == pytest.approx(loss, rel=1e-6)
        own = options | {"penalty_factor": options.get("penalty_factor", 1) * lams}
        coef, intercept = reference.solve(X, Y[:, t], 1, "linear", **own)
        assert reference.relative_error(tuned.best.coef[:, t], coef, X.std(axis=0)) < tol
        np.testing.assert_allclose(tuned.best.intercept[t], intercept, rtol=10 * tol, atol=tol)


@pytest.fixture
def shared(monkeypatch):
    """As few sets of λ as a large problem gets, and no second chance for a final fit."""
    monkeypatch.setattr(together.GroupKernels, "points", lambda self, targets: 0)
    refit = by_folds._at_points

    def unused(validation, wanted, *rest):
        assert not wanted.any()
        return refit(validation, wanted, *rest)

    monkeypatch.setattr(by_folds, "_at_points", unused)


@pytest.mark.parametrize(
    ("cv", "pairs", "options"),
    [
        (LABELS, PAIRS, {}),
        (LABELS, PAIRS, {"standardize": True}),
        ("loo", label_pairs(ROWS), {}),
        (SLIDING, SLIDING, {"fit_intercept": False}),
    ],
    ids=["folds", "standardize", "loo", "no partition"],
)
def test_the_loss_and_its_gradient_are_those_of_refits(cv, pairs, options):
    X, Y, bands = make_bands("linear", M, N, targets=5)
    X[:, 5] *= 1e6  # It stays apart from the kernel.
    options = options | every_option()
    problem = prepare(X, Y, options)
    held_out = HeldOut.of(Validation(problem, cv, None, 0), cv)
    batch = together.Together(shared_kernels(held_out, Bands(problem, bands), False), slice(0, 5))
    loss, grad, hessian, leverage, _ = batch.expand(np.tile(LAMS, (5, 1)), np.arange(5), False)

    def true(lams):
        return held_out_loss(X, Y[:, 4], lams[bands], pairs, **options)

    slopes = [(true(LAMS / step) - true(LAMS * step)) / 2e-4 for step in np.exp(1e-4 * np.eye(3))]
    assert loss[4] == pytest.approx(true(LAMS), rel=1e-6)
    np.testing.assert_allclose(grad[4], [*slopes, -sum(slopes)], atol=1e-4 * np.abs(slopes).max())
    assert (
        np.linalg.eigvalsh(hessian[:, :3, :3]).min() > 0 and ((leverage > 0) & (leverage < 1)).all()
    )


@pytest.mark.parametrize(
    ("cv", "pairs", "standardize"),
    [(LABELS, PAIRS, False), (SLIDING, SLIDING, True), ("loo", label_pairs(ROWS), False)],
    ids=["folds", "no partition", "loo"],
)
def test_targets_that_share_their_lambdas_get_true_fits(cv, pairs, standardize, shared):
    X, Y, bands = many_targets(300)
    Y[:, 1], Y[:, 2], Y[:, 3] = 7, 1e9 * Y[:, 2], 1e-9 * Y[:, 3]
    options = every_option() | {"standardize": standardize}
    options["offset"] = np.outer(options["offset"], np.r_[1, 0, 1, 0, np.ones(296)])
    tuned = jaxreg.tune_penalties(X, Y, bands, cv=cv, **options)
    for t in (0, 2, 3, 299):
        assert_true(tuned, X, Y, [t], pairs, **options | {"offset": options["offset"][:, t]})
    assert tuned.mean_loss[1] == 0 and tuned.best.intercept[1] == 7
    assert len(np.unique(tuned.lams, axis=1).T) < 150


def test_sharing_gains_nearly_all_that_each_target_would_alone(monkeypatch):
    X, Y, bands = many_targets(200, 150, 210)
    alone = jaxreg.tune_penalties(X, Y[:, :40], bands)
    monkeypatch.setattr(together.GroupKernels, "points", lambda self, targets: 0)
    tuned = jaxreg.tune_penalties(X, Y, bands)
    single = jaxreg.cross_validate(X, Y, refit=False)
    np.testing.assert_array_equal(tuned.single_lam, single.best_lam)
    gains = [1 - (x.mean_loss / x.single_loss)[:40].mean() for x in (tuned, alone)]
    assert gains[0] > 0.9 * gains[1] > 0.1


@pytest.mark.parametrize("scales", [[1, 1, 1], [1e-3, 1, 1e3], [1e9, 1, 1e-9]])
def test_few_targets_reach_the_loss_of_a_descent_by_the_gradient(scales, monkeypatch):
    X, Y, bands = many_targets(6, 90, 120)
    tuned = jaxreg.tune_penalties(X * np.take(scales, bands), Y, bands)
    monkeypatch.setattr(together, "MOST_GROUPS", 0)
    expected = jaxreg.tune_penalties(X, Y, bands)
    assert tuned.converged.all() and (tuned.mean_loss < expected.mean_loss * (1 + 1e-4)).all()


@pytest.mark.parametrize("route", ["large", "device"])
def test_threads_and_a_device_give_true_fits(route, shared):
    X, Y, bands = many_targets(14)
    with forced(route):
        tuned = jaxreg.tune_penalties(X, Y, bands, cv=ROWS % 2)
    assert_true(tuned, X, Y, [0, 13], label_pairs(ROWS % 2))
    assert tuned.mean_loss.mean() < 0.95 * tuned.single_loss.mean()


def test_runs_float32_progress_contributions_and_saving(shared, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(together, "MOST_TARGETS", 40)
    X, Y, bands = many_targets(100)
    X, Y, runs = X.astype(np.float32), Y.astype(np.float32), ROWS // 11
    tuned = jaxreg.tune_penalties(X, Y, bands, cv=4, groups=runs, progress=True)
    assert "/100" in (bar := capsys.readouterr().err) and "target/s" in bar
    assert tuned.best.coef.dtype == np.float32
    assert_true(tuned, X.astype(float), Y.astype(float), [0, 50, 99], label_pairs(runs), 1e-5)
    parts = tuned.contributions(X)
    np.testing.assert_allclose(parts[1], X[:, 1::3] @ tuned.best.coef[1::3], atol=1e-5)
    np.testing.assert_allclose(sum(parts.values()) + tuned.best.intercept, tuned.best.predict(X))
    jaxreg.save(tuned, tmp_path / "tuned")
    for again in jaxreg.load(tmp_path / "tuned"), pickle.loads(pickle.dumps(tuned)):
        np.testing.assert_array_equal(again.best.predict(X), tuned.best.predict(X))
        np.testing.assert_array_equal(again.best._setup.penalty_factor, tuned.lams[bands])


def test_sparse_data_with_free_and_constant_groups(shared):
    X, Y, bands = many_targets(30)
    X *= X > 0
    X[:, 0], bands, factor = 5, np.r_[3, 4, bands[2:]], np.r_[1, 0, np.ones(N - 2)]
    tuned = jaxreg.tune_penalties(sparse.csr_array(X), Y, bands, cv=LABELS, penalty_factor=factor)
    assert_true(tuned, X, Y, [0, 29], penalty_factor=factor)
    np.testing.assert_array_equal(tuned.lams[3:], [tuned.single_lam] * 2)


def test_fits_that_rounding_may_have_moved_are_redone_by_the_careful_solvers():
    X, Y, bands = many_targets(20)
    year = np.linspace(1990, 2020, M)
    X[:, :3], factor = year[:, None] ** [1, 2, 3], np.arange(N) > 2
    tuned = jaxreg.tune_penalties(X, Y, bands, cv=LABELS, penalty_factor=factor)
    X[:, :3] = (year[:, None] - 2005) ** [1, 2, 3]
    for t in (0, 19):
        lams = factor * tuned.lams[bands, t]
        coef, _ = reference.solve(X, Y[:, t], 1, "linear", penalty_factor=lams)
        np.testing.assert_allclose(tuned.best.coef[3:, t], coef[3:], atol=1e-6 * abs(coef).max())
    assert tuned.converged.all() and tuned.mean_loss.mean() < 0.95 * tuned.single_loss.mean()


def test_many_targets_and_lambdas_of_wide_data_have_the_loss_of_their_predictions():
    X, Y, _ = many_targets(400)
    lams, weight = np.logspace(-3, 6, 30), every_option()["sample_weight"]
    result = jaxreg.cross_validate(X, Y, lams, cv=LABELS, sample_weight=weight, per_target=False)
    for i in (0, 15, 29):
        loss = held_out_loss(X, Y[:, 7], np.full(N, lams[i]), PAIRS, sample_weight=weight)
        assert result.mean_loss[i, 7] == pytest.approx(loss, rel=1e-8)
