"""The errors of a fit whose λ the data chose, against dense algebra in X's own units."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import sparse

import jaxreg
from jaxreg.uncertainty import errors as module


def faint(family, rows, features, targets=(), seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features)) * rng.uniform(0.5, 2, features) + 3
    noisy = 0.4 * (X[:, 0] - 3) + rng.normal(size=(*targets, rows))
    y = {
        "linear": 1e3 * noisy,
        "logistic": 1 * (noisy > 0),
        "softmax": np.digitize(noisy, [-0.5, 0.5]),
        "poisson": rng.poisson(np.exp(noisy / 2)),
    }
    return X, y[family].T


def divisors(X, y, family, ridge, member):
    """For each feature. `ridge` is λ times its factor."""
    coef, intercept = reference.solve(X, y, 1, family, penalty_factor=ridge)
    slope, curvature = reference.derivatives(family, (X @ coef + intercept).reshape(len(X), -1), y)
    A, classes = np.c_[np.ones(len(X)), X], slope.shape[1]
    loss = np.einsum("ij,iab,ik->jakb", A, curvature, A).reshape(A.shape[1] * classes, -1)
    whole, own = np.r_[0, ridge].repeat(classes), np.r_[-1, member].repeat(classes)
    level = np.kron(np.diag(np.r_[0, ridge] == 0), np.ones((classes, classes)))
    bread = np.linalg.inv(loss + np.diag(whole) + level * (classes > 1))
    share, freedom, lost, dispersion = bread @ loss, np.trace(bread @ loss), 1, 1
    if family == "linear":
        dispersion = np.sum(slope**2) / (len(X) - 2 * freedom + np.trace(share @ share))
    if family in ("logistic", "softmax"):
        held_out = freedom / (1 - freedom / len(X) / max(classes - 1, 1))
        lost = 1 + np.pi / 8 * min(classes, 2) * held_out / np.einsum("iaa", curvature).sum()
    found, raised = np.ones((2, len(ridge)))
    for k in np.unique(member[ridge > 0]):
        block = share[np.ix_(*[(own == k) & (whole > 0)] * 2)]
        size = np.sum(ridge * (member == k) * coef.T**2) / dispersion
        squares = np.trace(block @ block)
        upper = lost * (1 + max(size - np.trace(block), 0) / squares + (8 / squares) ** 0.5)
        found[member == k] = 2 ** int(np.log2(upper))
        ratio = lost * size / np.trace(block)
        if squares > 0.5 and ratio * (1 + (8 / squares) ** 0.5) < 0.5:
            raised[member == k] = 2 ** np.floor(np.log2(max(ratio, 1 / 1024)))
    return raised * divisors(X, y, family, ridge / raised, member) if raised.min() < 1 else found


def expected(X, y, family, ridge, member):
    """The covariance."""
    lower = divisors(X, y, family, ridge, member)
    chosen, weakest = (
        jaxreg.fit(X, y, 1, family=family, penalty_factor=own, tol=1e-9)
        for own in (ridge, ridge / lower)
    )
    shift = (weakest.theta - chosen.theta).ravel()
    known = jaxreg.standard_errors(weakest, X, y, keep_covariance=True).covariance
    return known.reshape(len(shift), -1) + np.outer(shift, shift), lower


def assert_errors(errors, covariance, target=...):
    found = np.concatenate([[errors.intercept], errors.coef])[:, target].ravel()
    assert_allclose(found, np.sqrt(covariance.diagonal()), rtol=1e-4)


# Both are of the λ that the tests give.
pytestmark = pytest.mark.filterwarnings("ignore:The penalty has shrunk", "ignore:.* on the edge")


@pytest.mark.parametrize("family", ["linear", "logistic", "softmax", "poisson"])
@pytest.mark.parametrize("shape", [(60, 5), (25, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize("tuned", [False, True], ids=["searched", "tuned"])
def test_the_errors_are_those_at_the_weakest_plausible_penalty(family, shape, tuned, monkeypatch):
    X, y = faint(family, *shape)
    member = np.arange(shape[1]) % 2 * tuned
    factor = np.r_[1, 0, 3, np.ones(shape[1] - 3)]
    options = {"family": family, "penalty_factor": factor}
    if tuned:
        result = jaxreg.tune_penalties(X, y, member, **options)
        ridge = factor * result.lams[member]
    else:
        result = jaxreg.cross_validate(X, y, [200, 3000], **options)
        ridge = factor * result.best_lam
    covariance, lower = expected(X, y, family, ridge, member)
    assert lower.max() > 1
    errors = jaxreg.standard_errors(result.best, X, y, keep_covariance=True)
    scale = np.sqrt(np.outer(*[covariance.diagonal()] * 2))
    assert_allclose(errors.covariance.reshape(scale.shape) / scale, covariance / scale, atol=1e-4)
    assert errors.fit is result.best
    assert errors.degrees_of_freedom == pytest.approx(jaxreg.degrees_of_freedom(result.best, X, y))
    monkeypatch.setattr(module, "KEPT", 0)
    assert_errors(jaxreg.standard_errors(result.best, X, y), covariance)


@pytest.mark.parametrize("tuned", [False, True])
def test_each_target_has_its_own_doubt(tuned):
    X, y = faint("linear", 80, 20, (3,))
    y[:, 1] += X @ np.cos(np.arange(20)) * 1e3
    member = np.arange(20) % 2 * tuned
    result = jaxreg.tune_penalties(X, y, member) if tuned else jaxreg.cross_validate(X, y)
    lams = result.lams[member] if tuned else np.broadcast_to(result.best_lam, (20, 3))
    errors, seen = jaxreg.standard_errors(result.best, X, y), set()
    for t in range(3):
        covariance, lower = expected(X, y[:, t], "linear", lams[:, t], member)
        assert_errors(errors, covariance, t)
        seen.add(tuple(lower))
    assert len(seen) > 1


def test_a_lam_that_is_well_known_or_was_given_changes_nothing():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 40))
    y = X @ rng.normal(size=40) + rng.normal(size=300)
    for lams in ([0.5, 1], [1e4]):
        best = jaxreg.cross_validate(X, y, lams).best
        found, given = (jaxreg.standard_errors(f, X, y) for f in (best, jaxreg.fit(X, y, best.lam)))
        assert_allclose(found.coef, given.coef, rtol=1e-9)


@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_eliminated_levels_give_the_same(family, monkeypatch):
    X, y = faint(family, 200, 2)
    X = sparse.csr_array(np.c_[X, np.eye(50)[np.arange(200) % 50]])
    tuned = jaxreg.tune_penalties(X, y, [0, 1] + [2] * 50, family=family, cv="reml")
    whole = jaxreg.standard_errors(tuned, X, y)
    monkeypatch.setattr(module, "KEPT", 0)
    monkeypatch.delattr("jaxreg.uncertainty.gathering.Hessians")
    found = jaxreg.standard_errors(tuned, X, y)
    assert_allclose(np.r_[found.coef, found.intercept], np.r_[whole.coef, whole.intercept], 1e-4)


def test_an_unseen_level_of_a_column_that_was_shut_off_keeps_a_variance():
    X = pd.DataFrame({"g": list("abcd") * 15, "x": np.arange(60) // 4})
    y = X.x + np.random.default_rng(0).normal(size=15).repeat(4)
    errors = jaxreg.standard_errors(jaxreg.tune_penalties(X, y, cv="reml"), X, y)
    band = errors.effect("g")
    assert abs(band.effect).max() < 1e-3 and np.all(band.high > y.diff(4).std() / 8)
    with pytest.warns(UserWarning, match="has levels"):
        low, high = errors.interval_at(pd.DataFrame({"g": ["a", "new"], "x": 7}))
    assert high[1] - low[1] > 1.3 * (high[0] - low[0])
    assert "lam tuned for 2 groups" in repr(errors)


def test_a_saved_fit_remembers_that_its_lam_was_chosen(tmp_path):
    X, y = faint("linear", 60, 5)
    for result in (jaxreg.cross_validate(X, y), jaxreg.tune_penalties(X, y, [0, 1, 1, 1, 1])):
        jaxreg.save(result.best, tmp_path / "fit.npz")
        new, old = (
            jaxreg.standard_errors(fit, X, y)
            for fit in (jaxreg.load(tmp_path / "fit.npz"), result.best)
        )
        assert_allclose(new.coef, old.coef)


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_so_do_the_searches_of_older_files(version):
    saved = Path(__file__).parents[1] / "saved" / f"v{version}"
    tuned, searched = (jaxreg.load(saved / f"{x}.npz") for x in ("tuning", "cross_validation"))
    assert tuned.best._setup.searched.tolist() == tuned.membership.tolist()
    assert searched.best._setup.searched == searched.sweep._setup.searched == 0


def test_where_the_weaker_fit_fails_the_errors_say_that_they_take_lam_as_known(monkeypatch):
    X, y = faint("logistic", 60, 5)
    best = jaxreg.cross_validate(X, y, family="logistic").best
    failure = np.full((1, 1, 6), np.nan), np.zeros(1, bool)
    monkeypatch.setattr("jaxreg.uncertainty.relaxed._minima", lambda *_: failure)
    with pytest.warns(jaxreg.ConvergenceWarning, match="take λ as known"):
        errors = jaxreg.standard_errors(best, X, y)
    known = jaxreg.standard_errors(jaxreg.fit(X, y, best.lam, family="logistic"), X, y)
    assert_allclose(errors.coef, known.coef, rtol=1e-5)


@pytest.mark.parametrize("lam", [1e-2, 1e-6])
def test_a_lam_that_is_far_too_small_gives_no_absurd_prior(lam):
    rng = np.random.default_rng(0)
    X, truth = rng.normal(size=(40, 100)), 0.3 * rng.normal(size=100)
    y = X @ truth + rng.normal(size=40)
    best = jaxreg.cross_validate(X, y, [lam, lam / 2]).best
    errors = jaxreg.standard_errors(best, X, y)
    assert 0.8 < np.median(errors.coef) / np.std(best.coef - truth) < 1.5
    if lam > 1e-3:
        assert_errors(errors, expected(X, y, "linear", np.full(100, best.lam), np.zeros(100))[0])


@pytest.mark.parametrize("family", ["linear", "logistic", "softmax", "poisson"])
@pytest.mark.parametrize("unit", [1 / 128, 1024])
def test_the_unit_of_a_samples_weights_changes_nothing(family, unit):
    X, y = faint(family, 80, 6)

    def errors(unit):
        options = {"sample_weight": np.full(80, unit)}
        result = jaxreg.cross_validate(X, y, unit * np.r_[30, 300], family=family, **options)
        return jaxreg.standard_errors(result.best, X, y, **options).coef

    assert_allclose(errors(unit), errors(1.0), rtol=1e-4)


def test_weights_that_are_exposures_give_the_errors_of_an_offset():
    X, exposure = faint("poisson", 80, 6)[0], np.full(80, 50.0)
    y = np.random.default_rng(1).poisson(exposure * np.exp(X[:, 0] / 50 - 3))
    found = []
    for own, data in (y / exposure, {"sample_weight": exposure}), (y, {"offset": np.log(exposure)}):
        best = jaxreg.cross_validate(X, own, [1e3, 1e4], family="poisson", **data).best
        found.append(jaxreg.standard_errors(best, X, own, **data).coef)
    assert_allclose(*found, rtol=1e-4)


def test_a_column_in_a_small_unit_is_doubted_apart_from_those_in_large_ones():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(5e4, 2e4, 300), rng.integers(2, size=300)]
    y = X @ [2e-5, 0.3] + rng.normal(size=300)
    best = jaxreg.cross_validate(X, y, [1e8, 1e9]).best
    errors = jaxreg.standard_errors(best, X, y)
    assert_errors(errors, expected(X, y, "linear", np.full(2, best.lam), np.arange(2))[0])
    assert abs(best.coef[1]) < 1e-4 and errors.interval()[1, 1] > 0.3
