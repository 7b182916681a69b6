import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import make_data, relative_error
from scipy import sparse

import jaxreg

M, N, DRAWS = 60, 4, 6
RNG = np.random.default_rng(1)
WEIGHT = RNG.uniform(0.2, 3, M) * (np.arange(M) % 11 != 10)
GROUPS = RNG.permutation(np.arange(M) // 3)
FAMILIES = ["linear", "logistic", "softmax", "poisson"]


def resampled(result, k):
    return np.repeat(np.arange(len(result.counts(k))), result.counts(k))


def assert_draws_are_fits(result, X, y, lam, family, class_weight=None, tol=1e-6, **options):
    """Each draw against an independent Newton solver on the rows written out."""
    y = y.reshape(len(y), -1)
    for k in range(len(result.coef)):
        rows = resampled(result, k)
        for t in range(y.shape[1]):
            given = options | {"sample_weight": options.get("sample_weight", np.ones(len(y)))[rows]}
            if "offset" in options:
                offset = options["offset"][rows]
                given["offset"] = offset[:, t] if y.shape[1] > 1 else offset
            labels, weight = y[rows, t], given["sample_weight"]
            if class_weight == "balanced":
                totals = np.bincount(labels, weight)
                given["sample_weight"] = weight * weight.sum() / len(totals) / totals[labels]
            elif class_weight:
                given["sample_weight"] = weight * [class_weight.get(c, 1) for c in labels]
            coef, intercept = reference.solve(
                X[rows], labels, np.broadcast_to(lam, y.shape[1])[t], family, **given
            )
            at = np.s_[k, ..., t] if y.shape[1] > 1 else k
            assert relative_error(result.coef[at], coef) < tol
            np.testing.assert_allclose(result.intercept[at], intercept, atol=20 * tol)
    assert result.converged.all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_draw_is_the_fit_of_its_resampled_rows(family):
    X, y = make_data(family, M, N)
    options = {
        "sample_weight": WEIGHT,
        "offset": np.sin(np.arange(M * 3.0)).reshape(M, 3)[:, : 3 if family == "softmax" else 1],
        "penalty_factor": [0, 1, 2, 0.5],
        "standardize": True,
    }
    result = jaxreg.bootstrap(X * [1, 10, 0.1, 3], y, 2.0, draws=DRAWS, family=family, **options)
    assert_draws_are_fits(result, X * [1, 10, 0.1, 3], y, 2.0, family, **options)
    assert result.coef.shape == (DRAWS, *result.fit.coef.shape)
    assert result.interval(0.5).shape == (2, *result.fit.coef.shape)


@pytest.mark.parametrize("class_weight", ["balanced", {1: 4.0}])
@pytest.mark.parametrize(
    "family, targets", [("logistic", None), ("logistic", 2), ("softmax", None)]
)
def test_each_draw_has_the_class_weights_of_its_own_rows(family, targets, class_weight):
    X, y = make_data(family, M, N, targets=targets)
    options = {"class_weight": class_weight, "sample_weight": WEIGHT, "standardize": True}
    if family == "softmax":
        options["offset"] = np.zeros((M, 3))
    result = jaxreg.bootstrap(X, y, 2.0, draws=DRAWS, family=family, **options)
    assert_draws_are_fits(result, X, y, 2.0, family, **options)


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_each_target_has_its_own_lambda(family):
    X, y = make_data(family, M, N, targets=2)
    result = jaxreg.bootstrap(X, y, [0.1, 30], draws=DRAWS, family=family, groups=GROUPS)
    assert result.converged.shape == result.intercept.shape == (DRAWS, 2)
    assert_draws_are_fits(result, X, y, [0.1, 30], family)


@pytest.mark.parametrize("family, standardize", [("linear", True), ("logistic", False)])
def test_wide_draws_are_fits(family, standardize):
    X, y = make_data(family, 24, 40)
    result = jaxreg.bootstrap(X, y, 3.0, draws=2, family=family, standardize=standardize)
    assert_draws_are_fits(result, X, y, 3.0, family, standardize=standardize)


def test_float32_without_an_intercept():
    X, y = make_data("linear", M, N)
    X = X.astype(np.float32)
    result = jaxreg.bootstrap(X, y, 2.0, draws=DRAWS, fit_intercept=False)
    assert result.coef.dtype == result.interval(0.5).dtype == np.float32
    assert_draws_are_fits(result, X, y, 2.0, "linear", tol=1e-3, fit_intercept=False)


def test_sparse_and_stored_data_give_the_same_draws_errors_and_test(tmp_path):
    X, y = make_data("linear", M, N)
    X = np.maximum(X, 0)
    np.save(tmp_path / "X.npy", X)
    found = []
    for form in (X, sparse.csr_array(X), np.load(tmp_path / "X.npy", mmap_mode="r")):
        draws = jaxreg.bootstrap(form, y, 2.0, draws=DRAWS)
        errors = jaxreg.standard_errors(draws.fit, form, y, groups=GROUPS)
        test = jaxreg.permutation_test(form, y, [0.3, 10, 300], permutations=3, cv=3)
        found.append(np.r_[draws.coef.ravel(), errors.coef, test.null_scores])
    np.testing.assert_allclose(found[1:], found[:1] * 2, rtol=1e-6)


def test_a_family_of_the_users_own():
    X, y = make_data("poisson", M, N)
    family = jaxreg.Family(lambda eta, y: jnp.exp(eta) - y * eta, jnp.exp)
    result = jaxreg.bootstrap(X, y, 2.0, draws=DRAWS, family=family)
    assert_draws_are_fits(result, X, y, 2.0, "poisson")


@pytest.fixture(scope="module")
def many():
    X, y = make_data("linear", M, N)
    return X, y, jaxreg.bootstrap(X, y, 1.0, draws=600)


def test_rows_are_drawn_uniformly_with_replacement(many):
    counts = np.array([many[2].counts(k) for k in range(600)])
    assert np.all(counts.sum(axis=1) == M)
    assert np.abs(counts.mean(axis=0) - 1).max() < 4.5 / np.sqrt(600)
    assert (counts == 0).mean() == pytest.approx((1 - 1 / M) ** M, abs=0.01)
    assert len(np.unique(counts, axis=0)) == 600


def test_the_draws_vary_as_the_sandwich_predicts(many):
    X, y, result = many
    errors = jaxreg.standard_errors(result.fit, X, y)
    np.testing.assert_allclose(result.coef.std(axis=0), errors.coef, rtol=0.15)


def test_the_interval_is_the_percentiles(many):
    result = many[2]
    np.testing.assert_allclose(result.interval(), np.percentile(result.coef, [2.5, 97.5], axis=0))
    np.testing.assert_allclose(
        result.intercept_interval(0.8), np.percentile(result.intercept, [10, 90])
    )


def test_the_seed_alone_decides_a_draw(many):
    X, y, result = many
    np.testing.assert_allclose(jaxreg.bootstrap(X, y, 1.0, draws=3).coef, result.coef[:3])
    assert not np.allclose(jaxreg.bootstrap(X, y, 1.0, draws=3, seed=1).coef, result.coef[:3])


def test_groups_are_drawn_whole():
    X, y = make_data("linear", M, N)
    result = jaxreg.bootstrap(X, y, 1.0, draws=DRAWS, groups=[f"site {g}" for g in GROUPS])
    for k in range(DRAWS):
        by_group = result.counts(k)[np.argsort(GROUPS)].reshape(-1, 3)
        assert np.all(by_group == by_group[:, :1])
        assert by_group[:, 0].sum() == 20 and by_group.max() > 1


def test_a_row_without_weight_is_a_row_left_out():
    X, y = make_data("linear", M, N)
    kept = WEIGHT > 0
    whole = jaxreg.bootstrap(X, y, 1.0, draws=DRAWS, sample_weight=WEIGHT)
    part = jaxreg.bootstrap(X[kept], y[kept], 1.0, draws=DRAWS, sample_weight=WEIGHT[kept])
    np.testing.assert_allclose(whole.coef, part.coef, rtol=1e-9)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_draw_without_some_outcome_is_marked_and_spoils_no_other(family):
    X, y = make_data(family, M, N)
    y = y % 2 if family == "softmax" else 0 * y
    y[7] = y.max() + 1
    offset = np.zeros((M, 3 if family == "softmax" else 1))
    with pytest.warns(jaxreg.ConvergenceWarning, match="of 6 draws (lack a class|have only zeros)"):
        result = jaxreg.bootstrap(X, y, 2.0, draws=DRAWS, family=family, offset=offset)
    drawn = np.array([result.counts(k)[7] > 0 for k in range(DRAWS)])
    assert 2 < drawn.sum() < DRAWS
    np.testing.assert_array_equal(result.converged, drawn)
    assert np.isnan(result.coef[~drawn]).all() and np.isnan(result.intercept[~drawn]).all()
    for k in np.flatnonzero(drawn):
        rows = resampled(result, k)
        coef, _ = reference.solve(X[rows], y[rows], 2.0, family)
        assert relative_error(result.coef[k], coef) < 1e-6
    with pytest.warns(jaxreg.ConvergenceWarning, match=f"leaves out {(~drawn).sum()} of 6"):
        ends = result.interval(0.5)
    np.testing.assert_allclose(ends, np.percentile(result.coef[drawn], [25, 75], axis=0))


def test_a_failed_target_leaves_the_others_interval_whole():
    X, y = make_data("logistic", M, N, targets=2)
    y[:, 1] = np.arange(M) == 7
    with pytest.warns(jaxreg.ConvergenceWarning):
        result = jaxreg.bootstrap(X, y, 2.0, draws=DRAWS, family="logistic")
    with pytest.warns(jaxreg.ConvergenceWarning):
        ends = result.interval(0.5)
    assert result.converged[:, 0].all() and not result.converged[:, 1].all()
    np.testing.assert_allclose(ends, np.nanpercentile(result.coef, [25, 75], axis=0))


def test_a_separable_draw_is_reported():
    X, _ = make_data("logistic", M, N)
    y = X[:, 0] > np.median(X[:, 0])
    X[7] = X.mean(axis=0) + (2 * y[7] - 1) * np.array([-1.0, 0, 0, 0])
    with pytest.warns(jaxreg.ConvergenceWarning, match="separation"):
        result = jaxreg.bootstrap(X, y, 0, draws=DRAWS, family="logistic")
    assert result.fit.converged
    np.testing.assert_array_equal(result.converged, [result.counts(k)[7] > 0 for k in range(DRAWS)])


def test_a_draw_that_misses_a_rare_unpenalised_feature_is_reported():
    X, y = make_data("linear", M, N)
    X[:, 0] = np.arange(M) == 7
    with pytest.warns(UserWarning, match=r"In \d of 6 draws X is rank-deficient"):
        jaxreg.bootstrap(X, y, 0, draws=DRAWS)


def test_memory_does_not_grow_with_the_draws():
    budget, rows, draws = 2e6, 4000, 80
    X, y = make_data("logistic", rows, 2)
    jaxreg.bootstrap(X, y, 1.0, draws=draws, family="logistic", memory=budget)
    tracemalloc.start()
    result = jaxreg.bootstrap(X, y, 1.0, draws=draws, family="logistic", memory=budget)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.converged.all()
    assert peak < budget < 8 * rows * draws


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"draws": 1}, ValueError, "draws must be at least 2"),
        ({"draws": 2.5}, TypeError, "draws must be a whole number"),
        ({"draws": 10**13}, ValueError, "The draws would take .* Use fewer draws"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"groups": [0, 1]}, ValueError, "groups has 2 rows but X has 60"),
        ({"groups": np.zeros(M)}, ValueError, "only one group"),
        ({"groups": [None] + ["a"] * (M - 1)}, ValueError, "missing label at row 0"),
        ({"sample_weight": np.arange(M) == 0}, ValueError, "only one row"),
        ({"lam": [1, 2]}, ValueError, "lam has 2 values"),
        ({"lam": -1}, ValueError, "lam must not be negative"),
        ({"draw": 5}, TypeError, "Did you mean 'draws'"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxreg.bootstrap(*make_data("linear", M, N), **{"lam": 1.0} | arguments)


def test_a_level_must_be_a_probability_that_the_draws_can_reach(many):
    result = many[2]
    with pytest.raises(ValueError, match="between 0 and 1"):
        result.interval(95)
    with pytest.warns(UserWarning, match="600 draws are too few.*at least 1999"):
        result.interval(0.999)
    with pytest.raises(IndexError, match="0 to 599"):
        result.counts(600)
