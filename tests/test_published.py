"""Published results, and scikit-learn and statsmodels on real data."""

from functools import partial

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from samples import any_best_lam, assert_same_model, logistic_penalty
from sklearn import datasets, linear_model

import jaxreg

NIST_DIGITS = {
    **dict.fromkeys(["Norris", "Pontius", "Longley", "Wampler2"], 12),
    **{"NoInt1": 14, "NoInt2": 14, "Wampler1": 9, "Wampler3": 9},
    **{"Wampler4": 7.5, "Filip": 7, "Wampler5": 5.5},
}
NEWTON = {"solver": "newton-cholesky", "tol": 1e-12}


@pytest.fixture
def check(published):
    def check(data, name, **found):
        entry = published[data]["checks"][name]
        for key, value in found.items():
            atol = entry["abs_tol"][key]
            assert_allclose(value, entry["values"][key], rtol=0, atol=atol, err_msg=key)

    return check


def theta(fit):
    assert fit.converged
    return np.r_[fit.intercept, fit.coef]


def split(table, target):
    return table.drop(columns=target).to_numpy(float), table[target].to_numpy()


def cost_and_gradient(family, *args):
    return jax.jit(jax.value_and_grad(partial(jaxreg.cost, family=family)))(*args)


@pytest.fixture(scope="module")
def saheart(read, published):
    table = read("saheart.csv").assign(famhist=lambda table: table.famhist == "Present")
    return split(table[[*published["saheart"]["checks"]["logistic"]["terms"][1:], "chd"]], "chd")


@pytest.fixture(scope="module")
def bikeshare(read, published):
    table = read("bikeshare.csv")

    def column(term):
        name, _, level = term.partition("=")
        if not level:
            return table[name].to_numpy(float)
        values = table[name].astype(str).to_numpy()
        return 1.0 * (values == level) - (values == {"mnth": "Dec", "hr": "23"}.get(name))

    terms = published["bikeshare"]["checks"]["poisson"]["terms"][1:]
    return np.column_stack([column(term) for term in terms]), table.bikers.to_numpy()


@pytest.mark.parametrize("name", NIST_DIGITS)
def test_nist_certified_digits(read, published, name):
    entry = published["nist"][name]
    X, y = split(read(entry["file"]), "y")
    X = X ** np.arange(1, entry["degree"] + 1)
    fit = jaxreg.fit(X, y, 0, fit_intercept=entry["intercept"])
    found = theta(fit)[not entry["intercept"] :]
    error = np.abs(found / np.array(entry["coefficients"], float) - 1).max()
    digits = -np.log10(max(error, 1e-15))
    print(f"{name}: {digits:.1f} digits")
    assert digits >= NIST_DIGITS[name]


def test_course_house_prices(read, check):
    fit = jaxreg.fit(*split(read("course/ex1data2.csv"), "price"), 0)
    check("ex1data2", "least_squares", coefficients=theta(fit))
    check("ex1data2", "least_squares", price_at_1650_3=fit.predict([[1650, 3]]))


def test_course_admissions(x64, read, check):
    X, y = split(read("course/ex2data1.csv"), "y")
    fit = jaxreg.fit(X, y, 0, family="logistic")
    start, gradient = cost_and_gradient("logistic", np.zeros(3), X, y, 0)
    end, _ = cost_and_gradient("logistic", theta(fit), X, y, 0)
    check("ex2data1", "handout", cost_at_zeros=start, cost_at_optimum=end)
    check("ex2data1", "handout", probability_at_45_85=fit.predict_proba([[45, 85]])[0, 1])
    check("ex2data1", "fit", gradient_at_zeros=gradient, coefficients=theta(fit))
    check("ex2data1", "fit", train_correct=(fit.predict(X) == y).sum())


def test_course_microchips(x64, read, check):
    X, y = split(read("course/ex2data2.csv"), "y")
    X = np.column_stack(
        [X[:, 0] ** (i - j) * X[:, 1] ** j for i in range(1, 7) for j in range(i + 1)]
    )
    check = partial(check, "ex2data2", "regularized")
    value, gradient = cost_and_gradient("logistic", np.zeros(28), X, y, 1)
    check(cost_at_zeros=value, gradient_first5_at_zeros=gradient[:5])
    value, gradient = cost_and_gradient("logistic", np.ones(28), X, y, 10)
    check(cost_at_ones_lambda10=value, gradient_first5_at_ones_lambda10=gradient[:5])
    fit = jaxreg.fit(X, y, 1, family="logistic")
    check(train_accuracy_percent_lambda1=100 * fit.score(X, y))
    check(train_correct_lambda1=(fit.predict(X) == y).sum())


def test_course_dam(x64, read, check):
    table = read("course/ex5.csv")
    x, y = table[["x"]].to_numpy(), table.y.to_numpy()
    train, val, test = (np.flatnonzero(table.split == part) for part in ("train", "val", "test"))
    value, gradient = cost_and_gradient("linear", np.ones(2), x[train], y[train], 1)
    check("ex5", "cost", cost=value, gradient=gradient)

    X = x ** np.arange(1, 9)
    X = (X - X[train].mean(axis=0)) / X[train].std(axis=0, ddof=1)
    lams = [0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]
    best = jaxreg.cross_validate(X, y, lams, cv=[(train, val)], refit=False).best_lam
    error = ((jaxreg.fit(X[train], y[train], best).predict(X[test]) - y[test]) ** 2).mean() / 2
    check("ex5", "validation_curve", best_lambda=best, test_error=error)


@pytest.mark.parametrize("name, columns", [("least_squares", 8), ("best_subset", 2)])
def test_prostate(read, check, name, columns):
    table = read("prostate.csv")
    X, y = table.iloc[:, :columns].to_numpy(float), table.lpsa.to_numpy()
    X, train = (X - X.mean(axis=0)) / X.std(axis=0, ddof=1), (table.train == "T").to_numpy()
    check("prostate", name, coefficients=theta(jaxreg.fit(X[train], y[train], 0)))
    result = jaxreg.cross_validate(X, y, [0], cv=np.where(train, -1, 0))
    check("prostate", name, test_error=result.mean_loss, test_error_se=result.std_error)


def test_saheart(saheart, check):
    X, y = saheart
    check("saheart", "logistic", coefficients=theta(jaxreg.fit(X, y, 0, family="logistic")))
    deviances = [
        2 * len(y) * jaxreg.sweep(X, y, [lam], family="logistic").train_loss for lam in (0, 1e15)
    ]
    check("saheart", "logistic", deviance=deviances[0], null_deviance=deviances[1])


def test_bikeshare(bikeshare, check):
    X, y = bikeshare
    fit = jaxreg.fit(X, y, 0, family="poisson", tol=1e-9)
    check("bikeshare", "poisson", coefficients=theta(fit))
    deviances = [
        len(y) * jaxreg.sweep(X, y, [lam], family="poisson").train_loss for lam in (0, 1e18)
    ]
    check("bikeshare", "poisson", deviance=deviances[0], null_deviance=deviances[1])


def assert_agrees(fit, peer, X):
    coef = peer.coef_.T.reshape(fit.coef.shape)
    assert_same_model((fit.coef, fit.intercept), (coef, peer.intercept_), X)


@pytest.mark.parametrize(
    "file, target", [("gasoline.csv", "octane"), ("course/ex1data2.csv", "price")]
)
def test_lam_is_the_alpha_of_ridge(read, file, target):
    X, y = split(read(file), target)
    for fit in jaxreg.sweep(X, y, [1e-4, 1, 1e4]):
        assert_agrees(fit, linear_model.Ridge(fit.lam, solver="svd").fit(X, y), X)


@any_best_lam
def test_leave_one_out_on_spectra_agrees_with_ridge_cv(read):
    X, y = split(read("gasoline.csv"), "octane")
    lams = np.logspace(-5, 1, 13)
    peer = linear_model.RidgeCV(lams, store_cv_results=True).fit(X, y)
    result = jaxreg.cross_validate(X, y, lams, cv="loo")
    assert_allclose(result.mean_loss, peer.cv_results_.mean(axis=0), rtol=1e-6)
    assert result.best_lam == peer.alpha_


def test_lam_is_the_inverse_c_of_logistic_regression(saheart):
    X, y = saheart
    peer = linear_model.LogisticRegression(**logistic_penalty(30), **NEWTON).fit(X, y)
    fit = jaxreg.fit(X, y, 30, family="logistic")
    assert_agrees(fit, peer, X)
    assert_allclose(fit.predict_proba(X), peer.predict_proba(X), rtol=1e-6)


def test_softmax_agrees_with_logistic_regression():
    X, y = datasets.load_wine(return_X_y=True)
    peer = linear_model.LogisticRegression(
        class_weight="balanced", **logistic_penalty(3), **NEWTON
    ).fit(X, y)
    fit = jaxreg.fit(X, y, 3, family="softmax", class_weight="balanced")
    assert_agrees(fit, peer, X)
    assert_allclose(fit.predict_proba(X), peer.predict_proba(X), atol=1e-6)


def test_poisson_agrees_with_poisson_regressor(bikeshare):
    X, y = bikeshare
    peer = linear_model.PoissonRegressor(alpha=500 / len(y), **NEWTON).fit(X, y)
    assert_agrees(jaxreg.fit(X, y, 500, family="poisson"), peer, X)


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_weights_and_offsets_agree_with_statsmodels(saheart, bikeshare, family):
    X, y = saheart if family == "logistic" else bikeshare
    rng = np.random.default_rng(0)
    weight, offset = rng.integers(1, 4, len(y)), rng.normal(0, 0.2, len(y))
    kind = {"linear": "Gaussian", "logistic": "Binomial", "poisson": "Poisson"}[family]
    model = sm.GLM(y, sm.add_constant(X), getattr(sm.families, kind)(), offset, freq_weights=weight)
    fit = jaxreg.fit(X, y, 0, family=family, sample_weight=weight, offset=offset)
    expected = model.fit(tol=1e-10, tol_criterion="params").params
    assert_same_model((fit.coef, fit.intercept), (expected[1:], expected[0]), X)


def test_softmax_agrees_with_statsmodels():
    X, y = datasets.load_wine(return_X_y=True)
    X = X[:, :3]
    against_first = sm.MNLogit(y, sm.add_constant(X)).fit(tol=1e-12, disp=False).params
    expected = np.c_[np.zeros(4), against_first]
    expected -= expected.mean(axis=1, keepdims=True)
    fit = jaxreg.fit(X, y, 0, family="softmax")
    assert_same_model((fit.coef, fit.intercept), (expected[1:], expected[0]), X)
