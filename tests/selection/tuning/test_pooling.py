"""Many groups are pulled together, so that tuning them helps on new rows too."""

import numpy as np
import pytest

import jaxreg
from jaxreg.selection.tuning import pooling
from jaxreg.selection.tuning.pooling import Pooled

M, N = 600, 60


def excess_error(useful, scale=1.0):
    """On new rows, beyond the noise: tuned with a group per column, and at the best single λ."""
    rng = np.random.default_rng(0)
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
    monkeypatch.setattr(pooling, "FEW_GROUPS", N)
    assert excess_error(N)[0] > single + 0.02


def test_groups_that_differ_keep_their_gain():
    tuned, single = excess_error(6)
    assert tuned < 0.7 * single


def test_a_group_in_other_units_goes_its_own_way():
    assert excess_error(6, scale=1e-5)[0] < 2 * excess_error(6)[0]


def test_the_gradient_of_the_pull():
    lams = np.exp(3 * np.random.default_rng(0).standard_normal((1, 12)))
    pull = Pooled(lambda lams, _: (np.zeros(1), 0 * lams), np.full(1, 0.3), np.arange(12) > 0)
    steps = np.exp(1e-5 * np.eye(12))
    slopes = [(pull(lams * step, [0])[0] - pull(lams / step, [0])[0])[0] / 2e-5 for step in steps]
    assert pull(lams, [0])[1][0] == pytest.approx(slopes, abs=1e-5)
    assert pull(np.full((1, 12), 7.0), [0])[0] == pytest.approx(0)
