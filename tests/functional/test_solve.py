"""`solve` finds the minimiser, or says that it has not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jaxreg

M, N = 40, 5
A = np.arange(4.0)[:, None], np.array([1.0, 3, 2, 6])
B = np.arange(8.0)[:, None], np.array([0, 0, 1, 0, 1, 0, 1, 1])


def expected(*args, **options):
    coef, intercept = reference.solve(*args, **options)
    return np.concatenate([np.asarray(intercept)[None], coef])


def assert_close(theta, wanted, tol, X):
    assert reference.relative_error(np.asarray(theta)[1:], wanted[1:], X.std(axis=0)) < tol
    np.testing.assert_allclose(theta[0], wanted[0], atol=tol * np.abs(X @ wanted[1:]).max())


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson", "softmax"])
def test_it_matches_newtons_method_with_every_option_on_unscaled_columns(family, x64):
    X, y = reference.make_data(family, M, N)
    X = X * [1e-5, 1, 1e6, 1, 30] + [0, 1e4, 0, 0, 0]
    rng = np.random.default_rng(1)
    options = {
        "sample_weight": rng.integers(0, 3, M) + (np.arange(M) < 9),
        "penalty_factor": np.array([1e-10, 2, 1, 0, 1]),
        "offset": 0.3 * rng.standard_normal((M, 3) if family == "softmax" else M) + 40,
    }
    theta = jaxreg.solve(X, y, 0.7, family=family, **options)
    options["offset"] -= 40
    wanted = expected(X, y, 0.7, family, **options)
    wanted[0] -= 40 * (family != "softmax")
    assert_close(theta, wanted, 1e-6, X)


def test_float32_is_the_default_and_survives_a_column_far_from_zero():
    theta = jaxreg.solve(B[0] + 10_000, B[1], 1, family="logistic")
    assert theta.dtype == np.float32
    np.testing.assert_allclose(theta, [-1.7739655 - 5068.4729, 0.50684729], rtol=1e-4)


def test_a_custom_family_starts_inside_its_domain(x64):
    gamma = jaxreg.Family(lambda eta, y: y * eta - jnp.log(eta))
    theta = jaxreg.solve([[0.0], [0], [1], [1]], [1.0, 3, 4, 12], 0, family=gamma)
    np.testing.assert_allclose(theta, [1 / 2, 1 / 8 - 1 / 2], rtol=1e-6)


def test_vmap_over_lambda_matches_single_fits_across_several_blocks_of_rows(x64):
    X, y = reference.make_data("poisson", 2051, N)
    lams = np.array([1e4, 0, 30])
    thetas, status = jax.vmap(
        lambda lam: jaxreg.solve(X, 1000 * y, lam, family="poisson", return_status=True)
    )(lams)
    assert status and status.n_iter.max() < 10
    for theta, lam in zip(thetas, lams, strict=True):
        assert_close(theta, expected(X, 1000 * y, lam, "poisson"), 1e-6, X)


def test_each_of_many_targets_has_its_own_lambda_and_its_own_verdict(x64):
    targets = 150
    X, Y = reference.make_data("logistic", 80, 30, targets=targets)
    Y[:, 1] = 0
    lams = np.geomspace(0.01, 100, targets)
    theta = jaxreg.solve(X, Y, lams, family="logistic")
    assert np.isnan(theta).any(axis=0).nonzero()[0].tolist() == [1]
    for t in (0, 2, targets - 1):
        assert_close(theta[:, t], expected(X, Y[:, t], lams[t], "logistic"), 1e-6, X)


def test_wide_data_is_exact_at_a_tiny_lambda_and_refused_at_zero(x64):
    X, y = reference.make_data("linear", 12, 300)
    X *= np.geomspace(1e-3, 1e3, 300)
    centred = X - X.mean(axis=0)
    least_norm = np.linalg.lstsq(centred, y - y.mean(), rcond=1e-12)[0]
    assert reference.relative_error(np.asarray(jaxreg.solve(X, y, 1e-9))[1:], least_norm) < 1e-6
    assert np.isnan(jaxreg.solve(X, y, 0)).all()


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_wide_data_keeps_its_digits_in_float32_at_a_tiny_lambda(family):
    X, y = reference.make_data(family, 30, 400)
    X = (X + 30 * np.outer(X[:, 0], X[0])).astype(np.float32)
    theta = jaxreg.solve(X, y, 3e-4, family=family)
    assert theta.dtype == np.float32
    X = X.astype(np.float64)
    assert_close(theta, expected(X, y, 3e-4, family), 1e-3, X)


@pytest.mark.parametrize(("family", "classes"), [("linear", None), ("softmax", 40)])
def test_a_callers_vmap_makes_no_batch_for_lapack_whose_threads_could_all_wait(family, classes):
    def loss(scale, episodes):
        def one(X):
            y = np.arange(50) % (classes or 5)
            return jaxreg.solve(X * scale, y, 0.1, family=family, n_classes=classes)

        return (jax.vmap(one)(episodes) ** 2).sum()

    text = jax.jit(jax.grad(loss)).lower(np.ones(90), np.ones((7, 50, 90))).as_text()
    calls = [line for line in text.splitlines() if "@lapack_" in line]
    assert calls and not any("tensor<7x" in line for line in calls)


def test_columns_in_tiny_units_keep_their_digits_where_the_classes_nearly_separate():
    X, y = reference.make_data("softmax", 60, 300, classes=8)
    X = (X * np.geomspace(1e-3, 1e3, 300)).astype(np.float32)
    for lam in (2e-5, 1e-4, 1e-3):
        theta = jaxreg.solve(X, y, lam, family="softmax")
        fit = jaxreg.fit(X.astype(np.float64), y, lam, family="softmax")
        assert fit.converged and reference.relative_error(np.asarray(theta)[1:], fit.coef) < 1e-4


def test_a_slope_of_zero_converges_although_it_has_no_digits():
    theta = jaxreg.solve([[0.1], [0.2], [0.3]], [0.7, 0.1, 0.7], 0.01)
    np.testing.assert_allclose(theta, [0.5, 0], atol=1e-5)


def test_what_has_no_unique_minimum_is_nan_and_so_is_its_derivative():
    def slope(lam, **options):
        return jaxreg.solve(B[0], np.arange(8) > 3, lam, family="logistic", **options)

    assert np.isnan(jax.value_and_grad(lambda lam: slope(lam)[1])(0.0)).all()
    theta, status = slope(0.0, return_status=True)
    assert not status and not status.converged and theta[1] > 10
    assert slope(1.0, return_status=True)[1]


def test_duplicate_columns_are_split_evenly_or_flagged_by_either_method():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((M, 15))
    X, lams = np.c_[x, x], np.geomspace(1e-9, 10, 150)
    Y = np.tile(x.sum(axis=1) + rng.standard_normal(M), (150, 1)).T
    for some in (np.s_[::50], np.s_[:]):
        theta, status = jaxreg.solve(X, Y[:, some], lams[some], return_status=True)
        assert 0 < status.converged.mean() < 1
        for t in np.flatnonzero(status.converged):
            half = expected(x, Y[:, 0], lams[some][t] / 2)[1:] / 2
            assert reference.relative_error(np.asarray(theta)[1:, t], np.r_[half, half]) < 1e-3


def test_invalid_values_under_a_trace_give_nan_and_never_recompile():
    traces = []

    @jax.jit
    def traced(X, y, lam, weight):
        traces.append(1)
        return jaxreg.solve(X, y, lam, family="softmax", sample_weight=weight, n_classes=3)

    X, y = reference.make_data("softmax", M, N)
    ones, first = np.ones(M), np.arange(M) == 0
    assert_close(traced(X, y, 1.0, ones), expected(X, y, 1.0, "softmax"), 1e-3, X)
    assert np.isfinite(traced(X, y + 7 * first, 1.0, ones - first)).all()
    for bad in (
        (X, y, -0.01, ones),
        (X, y, np.nan, ones),
        (X, y, 1.0, ones - 2 * first),
        (X, y, 1.0, 0 * ones),
        (X, y + 7 * first, 1.0, ones),
        (X, y % 2, 1.0, ones),
        (np.where(first[:, None], np.inf, X), y, 1.0, ones),
    ):
        assert np.isnan(traced(*bad)).all()
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lam": -1}, "lam must be finite and at least 0"),
        ({"lam": [1, 2]}, "use jax.vmap"),
        ({"y": [1, 2, 3]}, "y has shape"),
        ({"y": [1, np.nan, 3, 4]}, "finite numbers .* at row 1"),
        ({"y": [1, -1, 1, -1], "family": "logistic"}, "labels 0 and 1 .* -1 at row 1"),
        ({"y": [0, 1, 2, 3], "family": "softmax", "n_classes": 3}, "from 0 to 2 .* at row 3"),
        ({"y": [0, 0, 0, 0], "family": "softmax"}, "at least two classes"),
        ({"y": np.eye(4), "family": "softmax"}, "one class index per row"),
        ({"n_classes": 2}, "n_classes is for the softmax family"),
        ({"sample_weight": [1, 1, -1, 1]}, "sample_weight must be"),
        ({"offset": np.ones((4, 2))}, "offset has 2 columns"),
        ({"tol": 0}, "tol must be positive"),
    ],
)
def test_bad_arguments_are_refused_where_they_can_be_seen(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.solve(**{"X": A[0], "y": A[1], "lam": 1} | arguments)


def test_softmax_asks_for_the_number_of_classes_when_y_is_traced():
    with pytest.raises(ValueError, match="Pass n_classes"):
        jax.jit(lambda y: jaxreg.solve(A[0], y, 1, family="softmax"))(np.array([0, 1, 2, 0]))
