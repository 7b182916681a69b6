"""Which rows count, what is constant, and where a column lies: the same for every use of it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import drawn
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from together import on_hosts

import jaxreg
from jaxreg import Interaction, Polynomial, Smooth

M = 90
MODELS = {
    "plain": {},
    "standardized": {"standardize": True},
    "smooth": {"terms": [Smooth("a", 8)], "standardize": True},
    "interaction": {"terms": [Interaction("c", "b")], "standardize": True},
    "polynomial": {"terms": [Polynomial("a", "b")], "standardize": True},
    "rbf": {"kernel": "rbf"},
    "standardized kernel": {"kernel": "polynomial", "standardize": True},
}
pytestmark = pytest.mark.filterwarnings("ignore:The best λ")


def table(seed, family="linear"):
    rng = np.random.default_rng(seed)
    a, b, c = rng.uniform(0, 4, M), rng.normal(size=M), rng.choice(list("pqrstuvw"), M)
    X = pd.DataFrame({"a": a, "b": b, "c": c}).mask(rng.random((M, 3)) < 0.07)
    X = X.fillna({"c": "p"})
    return X, drawn(family, np.sin(a) + b / 2, rng), rng


def answers(X, y, rows, folds, family, weight=None, **options):
    options |= {"family": family, "missing": "mean", "sample_weight": weight}
    result = jaxreg.cross_validate(X, y, [2.0], cv=folds, **options)
    found = [result.loss, result.best.decision_function(rows)]
    found += [jaxreg.degrees_of_freedom(result.best, X, y, sample_weight=weight)]
    if "kernel" not in options:
        found += [jaxreg.standard_errors(result.best, X, y, sample_weight=weight).interval_at(rows)]
    return found


def assert_same(found, expected):
    for own, other in zip(found, expected, strict=True):
        assert_allclose(own, other, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("seed, model", [*enumerate(MODELS)])
def test_a_weight_of_0_is_a_dropped_row(seed, model, family):
    X, y, rng = table(seed, family)
    weight, folds = rng.uniform(0.5, 2, M) * (np.arange(M) > 5), np.arange(M) % 3
    X.loc[:2, ["a", "b"]], X.loc[3, "c"], X.loc[4, "c"] = [[-50, 9], [30, 1e3], [7, 0]], "zz", None
    dropped = answers(X[6:], y[6:], X[6:], folds[6:], family, weight[6:], **MODELS[model])
    assert_same(answers(X, y, X[6:], folds, family, weight, **MODELS[model]), dropped)


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("seed, model", [*enumerate(m for m in MODELS if m != "polynomial")])
def test_an_origin_changes_no_prediction_or_interval(seed, model, family):
    X, y, rng = table(seed, family)
    moved, folds = X.assign(a=X.a + rng.choice([-1, 1]) * 10 ** rng.uniform(4, 8)), np.arange(M) % 3
    assert_same(*(answers(own, y, own, folds, family, **MODELS[model]) for own in (moved, X)))


def test_a_free_cubic_in_the_year_has_the_intervals_of_a_centred_one():
    X, y, _ = table(0)
    X, terms = X[["a"]].fillna(1) * 6, [Polynomial("a", degree=3)]
    found = (
        jaxreg.standard_errors(jaxreg.fit(x, y, 0, terms=terms), x, y).interval_at(x)
        for x in (X + 2000, X)
    )
    assert_allclose(*found, atol=1e-5)


def test_a_class_weight_of_0_drops_its_rows_too():
    X, y, _ = table(0)
    y, given = np.digitize(y, [0, 1]), {"family": "softmax", "missing": "mean", **MODELS["smooth"]}
    X.loc[y == 2, "a"] *= 2
    fit, kept = jaxreg.fit(X, y, class_weight={2: 0}, **given), X[y < 2]
    expected = jaxreg.fit(kept, y[y < 2], **given).predict_proba(kept)
    assert_allclose(fit.predict_proba(kept)[:, :2], expected, atol=1e-5)


@pytest.mark.parametrize("model", ["standardized", "standardized kernel", "sparse"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_spread_that_is_only_rounding_is_constant(dtype, model):
    X, y, rng = table(0)
    shares = rng.dirichlet(np.ones(4), M).astype(dtype)
    total, x = (shares * dtype(7.3)).sum(axis=1), X.a.fillna(0)
    assert 0 < np.ptp(total) < 1e-5
    hold = sparse.csr_array if model == "sparse" else np.asarray
    options, folds = MODELS.get(model, {"standardize": True}), np.arange(M) % 3
    found = (
        jaxreg.cross_validate(hold(np.c_[own, x]), y, [1.0], cv=folds, **options)
        for own in (total, np.full(M, 7.3))
    )
    assert_same(*([cv.loss, cv.best.predict([[8.3, 1]])] for cv in found))
    with pytest.raises(ValueError, match="needs a column that varies"):
        jaxreg.fit(total[:, None], y, terms=[Smooth(0)])


@pytest.mark.parametrize("origin, dtype", [(1e7, np.float32), (2.0**52, np.float64)])
def test_whole_numbers_are_never_rounding(origin, dtype):
    x = np.arange(M) % 3
    fit = jaxreg.fit((origin + x[:, None]).astype(dtype), 2 * x, 1e-9, standardize=True)
    assert fit.coef == pytest.approx([2], 1e-3)


@pytest.mark.parametrize("fee", [7.3, 15.27, 31.87, 51.67])
def test_one_value_with_gaps_gets_no_slope(fee):
    X, y, _ = table(0)
    fit = jaxreg.fit(X.assign(b=X.b * 0 + fee), y, missing="mean", standardize=True)
    assert fit.coef[fit.feature_names.index("b")] == 0


@pytest.mark.parametrize("family", ["linear", "poisson"])
@pytest.mark.parametrize(
    "far", [[999], [-999], [999] * 20, [997, 998, 999], [-1e6, 99, 9999]], ids=lambda x: str(x[:3])
)
def test_far_values_leave_the_curve_alone(far, family):
    rng = np.random.default_rng(0)
    x, grid = rng.uniform(size=(400, 1)), np.linspace(0.05, 0.95, 50)[:, None]
    eta = 2 + 2 * np.sin(6 * x[:, 0])
    y = rng.normal(eta) if family == "linear" else rng.poisson(np.exp(eta))
    x[: len(far), 0] = far
    fit = jaxreg.cross_validate(x, y, family=family, terms=[Smooth(0)]).best
    assert np.std(fit.decision_function(grid) - 2 * np.sin(6 * grid[:, 0])) < 0.2
    assert fit.feature_names[19:] == [f"x0[at {value:.0f}]" for value in np.unique(far)]


def test_skewed_columns_keep_their_knots_and_hosts_agree_on_far_ones():
    x = np.random.default_rng(0).lognormal(size=(300, 1))
    y, terms = np.log(x[:, 0]), [Smooth(0)]
    assert jaxreg.fit(x, y, terms=terms)._setup.encoding.terms[0].span == (x.min(), x.max())
    x[-1], parts = 1e4, (slice(100), slice(100, None))
    for future in on_hosts(2, lambda k: jaxreg.fit(x[parts[k]], y[parts[k]], terms=terms))[0]:
        assert_allclose(future.result().predict(x), jaxreg.fit(x, y, terms=terms).predict(x), 1e-6)


def test_a_smooth_without_an_intercept_needs_another_constant():
    X, y, _ = table(0)
    X, given = X.fillna(0), {"terms": [Smooth("a")], "fit_intercept": False}
    with pytest.raises(ValueError, match="no constant.*Leave out fit_intercept=False"):
        jaxreg.fit(X[["a", "b"]], y + 15, **given)
    for own in (X, X.assign(c=1)):
        assert jaxreg.fit(own, y + 15, 0.01, **given).score(own, y + 15) > 0.3


def test_without_an_intercept_a_kernel_is_scaled_and_not_centred():
    X = np.random.default_rng(0).normal(size=(M, 3)) + 5
    options = {"standardize": True, "fit_intercept": False}
    found = (jaxreg.fit(X, X.sum(axis=1), kernel=k, **options).predict(X) for k in ("linear", None))
    assert_allclose(*found)


@pytest.mark.parametrize("form", ["{:.6f}", "{:.4f}", "{:.5g}"])
def test_a_kernel_from_text_is_matched_by_name_and_is_not_indefinite(form):
    X, y, _ = table(0)
    exact, ids = rbf_kernel(X[["a"]].fillna(0)), [f"line {k}" for k in range(M)]
    K = pd.DataFrame(exact, ids, ids).map(lambda x: float(form.format(x)))
    fit = jaxreg.fit(K, y, kernel="precomputed", fit_intercept=False)
    expected = KernelRidge(kernel="precomputed").fit(exact, y).predict(exact)
    assert_allclose(fit.predict(K[sorted(ids)]), expected, atol=2e-3)
    search = jaxreg.cross_validate(K, y, kernel="precomputed").best.predict(K)
    assert_allclose(
        search, jaxreg.cross_validate(exact, y, kernel="precomputed").best.predict(exact), atol=0.02
    )
    with pytest.raises(ValueError, match="indefinite"):
        jaxreg.fit(K - 0.1 * np.eye(M), y, kernel="precomputed")
    with pytest.warns(jaxreg.ConvergenceWarning, match="ROUNDING"):
        jaxreg.fit(K, y, 1e-5, kernel="precomputed")


def test_degrees_of_freedom_refuses_other_weights():
    X, y, rng = table(0)
    X, weight = X.fillna(0), rng.uniform(20, 80, M)
    for fitted, given in (weight, None), (None, weight), (weight, weight * 2):
        with pytest.raises(ValueError, match="other rows or weights"):
            jaxreg.degrees_of_freedom(
                jaxreg.fit(X, y, sample_weight=fitted), X, y, sample_weight=given
            )


def test_a_wild_row_without_weight_leaves_a_kernels_search_alone():
    X, y, _ = table(0)
    X, folds = X[["a", "b"]].fillna(0).to_numpy(copy=True), np.arange(M) % 3
    X[0], weight = 1e9, np.arange(M) > 0
    found = jaxreg.cross_validate(X, y, cv=folds, kernel="poly", sample_weight=weight)
    assert (
        found.best_lam == jaxreg.cross_validate(X[1:], y[1:], cv=folds[1:], kernel="poly").best_lam
    )


def test_a_fee_found_by_subtraction_is_constant():
    X, y, _ = table(0)
    price = 250 * X.a.fillna(0).round(2)
    assert jaxreg.fit(np.c_[price, price + 4.99 - price], y, standardize=True).coef[1] == 0


def test_a_curve_that_explodes_beyond_a_fold_is_not_chosen():
    rng = np.random.default_rng(11)
    x = rng.normal(size=(200, 1))
    y = np.round(2 * rng.gamma(2, np.exp(x[:, 0] / 2) / 2))
    result = jaxreg.cross_validate(x, y, family=jaxreg.Tweedie(1.5), terms=[Smooth(0)])
    assert result.mean_loss.min() == pytest.approx(1.01, abs=0.01)
