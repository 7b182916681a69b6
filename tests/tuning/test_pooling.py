"""Many groups are pulled together, so that tuning them helps on new rows too."""

import numpy as np
import pytest

import jaxreg
from jaxreg.inputs.preparation import prepare
from jaxreg.tuning import pooling
from jaxreg.tuning.groups import Bands

M, N = 600, 60
pytestmark = pytest.mark.filterwarnings("ignore:.*optimistic")


def excess_error(useful, scale=1.0, seed=0):
    """On new rows, beyond the noise: tuned with a group per column, and at the best single λ."""
    rng = np.random.default_rng(seed)
    X, coef = rng.standard_normal((M, N)), rng.standard_normal((N, 16)) / np.sqrt(useful)
    coef[useful:] = 0
    Y, unit = X @ coef + rng.standard_normal((M, 16)), np.r_[scale, np.ones(N - 1)]
    tuned = jaxreg.tune_penalties(X * unit, Y, np.arange(N))
    assert tuned.converged.all() and (tuned.mean_loss <= tuned.single_loss).all()
    single = jaxreg.fit(X * unit, Y, tuned.single_lam)
    return [((fit.coef * unit[:, None] - coef) ** 2).sum(0).mean() for fit in (tuned.best, single)]


def test_groups_that_are_alike_do_as_well_as_one_lambda(monkeypatch):
    tuned, single = excess_error(N)
    assert tuned < single + 0.005
    monkeypatch.setattr(pooling, "UNCOUNTED", N)
    assert excess_error(N)[0] > single + 0.02


def test_groups_that_differ_keep_their_gain():
    """Over three draws, since the last digits of X decide which local minimum a target finds."""
    tuned, single = np.mean([excess_error(6, seed=seed) for seed in range(3)], axis=0)
    assert tuned < 0.7 * single


def test_a_group_in_other_units_goes_its_own_way():
    assert excess_error(6, scale=1e-5)[0] < 2 * excess_error(6)[0]


def test_the_gradient_of_the_prior():
    rng = np.random.default_rng(0)
    problem = prepare(rng.normal(size=(30, 12)), np.arange(30), {"penalty_factor": {0: 0}})
    prior, lams = pooling.Prior(Bands(problem, np.arange(12))), np.exp(3 * rng.normal(size=12))
    steps = np.exp(1e-5 * np.eye(12))
    slopes = (prior(lams * steps)[0] - prior(lams / steps)[0]) / 2e-5
    assert [0, *prior(lams)[1]] == pytest.approx(slopes, abs=1e-5)
    assert prior(np.full(12, 7.0))[0] == pytest.approx(0)


@pytest.mark.parametrize("n", [30, 90])
def test_effective_rows_are_those_of_the_residuals_matrix(n):
    X = np.random.default_rng(0).normal(size=(60, n))
    A = np.c_[np.ones(60), X]
    S = np.eye(60) - A @ np.linalg.solve(A.T @ A + np.diag(np.r_[0, np.full(n, 3)]), A.T)
    rows = pooling.effective_rows(prepare(X, np.arange(60), {}), np.array([3.0]), 60, None)
    assert rows == pytest.approx(np.trace(S) ** 2 / np.trace(S @ S))


@pytest.mark.parametrize(("groups", "targets"), [(14, 60), (30, 60), (30, 4)])
def test_wide_data_does_not_fall_into_the_pits_of_its_held_out_loss(groups, targets):
    rng = np.random.default_rng(0)
    X, coef = rng.normal(size=(150, 300)), rng.normal(size=(300, targets)) / 300**0.5
    Y = X @ coef + rng.normal(size=(150, targets)) / 2
    with pytest.warns(UserWarning, match="150 held-out rows, worth .* optimistic"):
        tuned = jaxreg.tune_penalties(X, Y, np.arange(300) % groups)
    fits = tuned.best, jaxreg.fit(X, Y, tuned.single_lam)
    ours, single = (((fit.coef - coef) ** 2).sum(axis=0).mean() + 1 / 4 for fit in fits)
    assert ours < 1.1 * single


def test_wide_groups_that_are_alike_keep_one_lambda_and_others_gain():
    ratios = []
    for rng in map(np.random.default_rng, range(4)):
        X, bands = rng.normal(size=(200, 800)), np.arange(800) % 8
        coef = rng.normal(size=(800, 2)) * np.c_[np.full(800, 0.1), (bands < 2) / 5]
        tuned = jaxreg.tune_penalties(X, Y := X @ coef + rng.normal(size=(200, 2)), bands)
        fits = tuned.best, jaxreg.fit(X, Y, tuned.single_lam)
        ratios.append(np.divide(*(1 + ((fit.coef - coef) ** 2).sum(axis=0) for fit in fits)))
    alike, unlike = np.mean(ratios, axis=0)
    assert alike < 1.02 and unlike < 0.8


@pytest.mark.parametrize(("n", "groups"), [(40, 8), (200, 8), (200, 50)])
def test_groups_that_are_alike_are_seldom_said_to_differ(n, groups):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, n)) + rng.normal(size=(100, 1))
    problem = prepare(X, X @ rng.normal(size=(n, 1000)) / 3 + rng.normal(size=(100, 1000)), {})
    single = pooling.Single(np.full(1000, 9.0), None, None, np.full(1000, 100))
    found = pooling.precisions(problem, Bands(problem, np.arange(n) % groups), single)
    assert pooling.LEVEL / 2 < np.isfinite(found).mean() < 2 * pooling.LEVEL


@pytest.mark.parametrize("family", ["logistic", "softmax"])
def test_classes_keep_one_lambda_unless_their_groups_differ(family):
    rng, bands = np.random.default_rng(0), np.arange(40) % 8
    X, coef = rng.normal(size=(300, 40)), rng.normal(size=(40, 3 if family == "softmax" else 2))
    for scale, distinct in ((np.full(40, 0.3), 1), ((bands < 2) * 0.6, 8)):
        eta = X @ (coef * scale[:, None])
        y = (eta + rng.gumbel(size=eta.shape)).argmax(axis=1)
        assert len(set(jaxreg.tune_penalties(X, y, bands, family=family).lams)) == distinct
