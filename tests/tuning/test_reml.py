"""`cv="reml"`, against the marginal likelihood in full, and lme4's and mgcv's values."""

import numpy as np
import pandas as pd
import pytest
import reference
from banded import make_bands, one_step_loss
from routes import forced
from scipy import sparse
from scipy.optimize import minimize_scalar

import jaxreg
from jaxreg.tuning import model

FAMILIES = [
    *("linear", "logistic", "binomial", "poisson", "gamma"),
    *(jaxreg.Tweedie(1.5), jaxreg.NegativeBinomial(0.3)),
]


def reml(*arguments, **options):
    return jaxreg.tune_penalties(*arguments, cv="reml", **options)


def response(family, eta, rng):
    mean = np.exp(0.5 + 0.4 * eta)
    if family in ("logistic", "binomial"):
        trials = 1 if family == "logistic" else 4
        return rng.binomial(trials, 1 / (1 + np.exp(-eta))) / trials
    if family == "gamma":
        return rng.gamma(3, mean / 3)
    if isinstance(family, jaxreg.Tweedie):
        return rng.gamma(rng.poisson(2 * mean**0.5), mean**0.5 / 2)
    return 2 + eta + rng.normal(size=len(eta)) if family == "linear" else rng.poisson(mean)


def data(family, shape):
    """Three groups. With "levels" X is sparse, and two of them are crossed columns of levels."""
    rng = np.random.default_rng(1)
    if shape == "levels":
        coded = [np.eye(n)[rng.permutation(300) % n] for n in (45, 7)]
        X = np.hstack([5 + rng.normal(size=(300, 3)), coded[0], coded[1]])
        X[:20, 3:48] = 0
        X[:, 3:48] *= rng.uniform(0.5, 2, (300, 1))
        bands = np.repeat([0, 1, 2], [3, 45, 7])
    else:
        X, bands = make_bands("linear", *shape)[::2]
    coef = rng.normal(size=len(bands)) * np.array([1, 1.5, 0.7])[bands]
    eta = (X - X.mean(axis=0)) @ coef
    return X, response(family, 1.5 * eta / eta.std(), rng), bands


def criterion(X, y, ridge, family, weight, offset, dispersion):
    """Minus twice the log of the restricted likelihood, by Laplace, and for "linear" exactly."""
    A, ridge = np.c_[np.ones(len(y)), X], np.r_[0, ridge]
    if family == "linear":
        free, rest = A[:, ridge == 0], A[:, ridge > 0]
        covariance = np.diag(1 / weight) + rest / ridge[ridge > 0] @ rest.T
        inverse, y = np.linalg.inv(covariance), y - offset
        y = y - free @ np.linalg.solve(known := free.T @ inverse @ free, free.T @ inverse @ y)
        logs = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(known)[1]
        return logs + (len(y) - free.shape[1]) * np.log(y @ inverse @ y)
    coef, level = reference.solve(X, y, 1, family, weight, penalty_factor=ridge[1:], offset=offset)
    theta = np.r_[level, coef]
    eta = (A @ theta + offset)[:, None]
    deviance = weight @ reference.held_out_loss(family, eta, y) * (1 + (family == "logistic"))
    hessian = A.T * (weight * reference.derivatives(family, eta, y)[1].ravel()) @ A
    logs = np.linalg.slogdet(hessian + np.diag(ridge))[1] - np.log(ridge[ridge > 0]).sum()
    return (deviance + ridge @ theta**2) / dispersion + logs


@pytest.mark.parametrize("shape", [(150, 12), (60, 90), "levels"], ids=str)
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_it_ends_at_the_maximum_with_its_fit(family, shape):
    X, y, bands = data(family, shape)
    rng = np.random.default_rng(0)
    weight, offset = rng.uniform(0.7, 1.3, len(y)), rng.normal(size=len(y)) / 5
    weight /= weight.mean()
    factor = rng.uniform(0.5, 2, len(bands)) * (np.arange(len(bands)) != 1)
    options = {"sample_weight": weight, "offset": offset}
    given = sparse.csr_array(X) if shape == "levels" else X
    tuned = reml(given, y, bands, family=family, penalty_factor=factor, **options)
    assert tuned.converged and tuned.criterion == "reml"

    def value(lams):
        return criterion(X, y, factor * lams[bands], family, weight, offset, tuned.dispersion)

    for step in np.exp(0.02 * np.r_[np.eye(3), -np.eye(3)]):
        assert value(tuned.lams * step) > value(tuned.lams) - 1e-6
    ridge = factor * tuned.lams[bands]
    coef, intercept = reference.solve(X, y, 1, family, weight, penalty_factor=ridge, offset=offset)
    assert reference.relative_error(tuned.best.coef, coef, X.std(axis=0)) < 1e-6
    assert tuned.best.intercept == pytest.approx(intercept, abs=1e-5)

    A = np.c_[np.ones(len(y)), X]
    eta = (A @ np.r_[intercept, coef] + offset)[:, None]
    loss = A.T * (weight * reference.derivatives(family, eta, y)[1].ravel()) @ A
    each = np.diagonal(np.linalg.solve(loss + np.diag(np.r_[0, ridge]), loss))[1:]
    assert list(tuned.df_of.values()) == pytest.approx(np.bincount(bands, each), abs=1e-4)
    parts = [np.cov(part, aweights=weight, ddof=0) for part in tuned.contributions(X).values()]
    assert tuned.summary().spread.to_numpy() == pytest.approx(np.sqrt(parts), rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("shape", [(80, 12), (40, 60), "levels"], ids=str)
@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_its_losses_leave_one_row_out_and_its_single_lambda_is_the_best(family, shape):
    X, y, bands = data(family, shape)
    given = sparse.csr_array(X) if shape == "levels" else X
    tuned, ones = reml(given, y, bands, family=family, keep_predictions=True), np.ones(len(bands))
    assert tuned.mean_loss == pytest.approx(one_step_loss(X, y, tuned.lams[bands], family), 1e-5)
    single = one_step_loss(X, y, tuned.single_lam * ones, family)
    assert tuned.single_loss == pytest.approx(single, 1e-5)
    eta = tuned.predictions if family == "linear" else np.log(tuned.predictions)
    assert reference.held_out_loss(family, eta[:, None], y).mean() == pytest.approx(tuned.mean_loss)

    def value(log):
        return criterion(X, y, np.exp(log) * ones, family, np.ones(len(y)), 0 * y, 1)

    best = minimize_scalar(value, bounds=(-8, 12), method="bounded")
    assert value(np.log(tuned.single_lam)) < best.fun + 1e-6


@pytest.mark.parametrize("family", ["poisson", "logistic"])
def test_without_a_dispersion_a_weight_is_a_count_of_rows(family):
    X, y, bands = data(family, (120, 12))
    counts = np.random.default_rng(0).integers(0, 3, len(y))
    options = {"family": family, "standardize": True}
    weighted = reml(X, y, bands, sample_weight=counts, **options)
    written = reml(X.repeat(counts, axis=0), y.repeat(counts), bands, **options)
    assert weighted.best.coef == pytest.approx(written.best.coef, abs=1e-5)


@pytest.mark.parametrize("family", ["linear", "gamma"])
@pytest.mark.parametrize("unit", [0.01, 100])
def test_with_one_the_weights_unit_changes_no_estimate_or_error(family, unit):
    X, y, bands = data(family, (120, 12))
    w = np.random.default_rng(0).integers(0, 3, len(y))

    def found(X, y, w):
        tuned = reml(X, y, bands, sample_weight=w, family=family)
        errors = jaxreg.standard_errors(tuned, X, y, sample_weight=w, kind="model")
        return np.r_[tuned.best.coef, errors.coef, list(tuned.std_of.values())]

    assert found(X, y, unit * w) == pytest.approx(found(X[w > 0], y[w > 0], w[w > 0]), abs=1e-5)


@pytest.mark.parametrize("levels", [20, 25, 30])
def test_a_free_column_of_levels_has_one_parameter_less_than_levels(levels):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"g": pd.Categorical(rng.integers(0, levels, 400)), "x": rng.normal(size=400)})
    with pytest.warns(UserWarning, match="rank-deficient"):
        tuned = reml(X, X.x + rng.normal(size=400), penalty_factor={"g": 0})
    assert tuned.df_of["g"] == levels - 1


def test_a_curve_that_separates_the_classes_is_named():
    x = np.random.default_rng(0).uniform(size=(400, 1))
    with pytest.warns(UserWarning, match="separates the classes"):
        reml(x, abs(x[:, 0] - 0.5) < 0.2, family="logistic", terms=[jaxreg.Smooth(0)])


def test_errors_of_plain_columns_that_were_shut_off_come_with_their_remedy():
    X = pd.DataFrame({"x": np.arange(40) // 2, "treat": np.arange(40) % 2})
    y = np.random.default_rng(0).normal(size=20).repeat(2) + X.treat * (X.x % 2 - 0.5)
    terms = [jaxreg.Smooth("x", 5)]
    tuned = reml(X, y, terms=terms)
    for options in ({"kind": "model"}, {"shrinkage": False}):
        with pytest.warns(UserWarning, match="shrunk the columns .* penalty_factor of 0"):
            jaxreg.standard_errors(tuned, X, y, **options)
    free = reml(X, y, terms=terms, penalty_factor={"treat": 0})
    errors = jaxreg.standard_errors(free, X, y, kind="model")
    assert errors.coef[-1] == pytest.approx(np.sqrt(free.dispersion / 10))


def test_errors_of_levels_that_were_shut_off_name_their_column():
    X = pd.DataFrame({"x": np.arange(60) // 4, "g": list("abcd") * 15})
    y = X.x + np.random.default_rng(0).normal(size=15).repeat(4)
    with pytest.warns(UserWarning, match="shrunk the columns of 'g' to almost nothing"):
        jaxreg.standard_errors(reml(X, y), X, y, kind="model")


def test_the_dispersion_of_gamma_is_pearsons():
    X, y, bands = data("gamma", (150, 12))
    tuned = reml(X, y, bands, family="gamma")
    left = len(y) - 1 - sum(tuned.df_of.values())
    assert tuned.dispersion == pytest.approx(np.sum((y / tuned.best.predict(X) - 1) ** 2) / left)


def test_data_with_little_or_no_noise():
    X, y, bands = data("linear", (200, 6))
    noise = 1e-7 * np.random.default_rng(5).normal(size=200)
    tuned = reml(X, X.sum(axis=1) + noise, bands)
    assert tuned.converged and tuned.dispersion == pytest.approx(noise.var(), rel=0.05, abs=0)
    constant = reml(X, 0 * y + 2, bands, family="gamma")
    assert constant.converged and constant.best.predict(X) == pytest.approx(2)


def test_each_target_is_tuned_as_if_alone_in_any_unit():
    X, y, bands = data("linear", (80, 12))
    Y = np.c_[y, 1e60 * y, y[::-1], np.full(80, 7.0)]
    tuned = reml(X, Y, bands)
    assert tuned.converged.all() and tuned.summary().shape == (12, 6)
    assert tuned.best.coef[:, 2] == pytest.approx(reml(X, y[::-1], bands).best.coef)
    assert tuned.dispersion[1] == pytest.approx(1e120 * tuned.dispersion[0], rel=1e-5)
    assert tuned.best.intercept[3] == pytest.approx(7) and tuned.dispersion[3] < 1e-20


@pytest.mark.parametrize("shape", [(150, 12), (60, 90)])
def test_the_groups_units_and_a_penalty_matrix_change_only_the_basis(shape):
    X, y, bands = data("linear", shape)
    plain, scaled = reml(X, y, bands), X * np.array([1e9, 1, 1e-9])[bands]
    assert reml(scaled, y, bands).best.predict(scaled) == pytest.approx(
        plain.best.predict(X), abs=1e-3
    )
    mixing = np.eye(len(bands)) + 0.3 * (bands[:, None] == bands)
    mixed = reml(X @ mixing, y, bands, penalty_matrix=mixing @ mixing)
    assert mixed.best.predict(X @ mixing) == pytest.approx(plain.best.predict(X), abs=1e-3)


def test_a_column_for_each_group_of_wide_data_and_no_intercept():
    X, y, _ = data("linear", (30, 40))
    tuned, covariance = reml(X, y, np.arange(40) // 2, fit_intercept=False), np.eye(30)
    covariance = covariance + X / tuned.lams[tuned.membership] @ X.T
    assert tuned.converged
    assert tuned.dispersion == pytest.approx(y @ np.linalg.solve(covariance, y) / 30, rel=1e-4)


def test_balanced_levels_have_the_variances_of_anova_and_one_of_zero_is_an_answer():
    rng, codes = np.random.default_rng(0), np.arange(60_000) % 20_000
    X = pd.DataFrame({"level": pd.Categorical(codes)})
    y = rng.normal(size=20_000)[codes] + rng.normal(size=60_000)
    within, means = y.reshape(3, -1).var(axis=0, ddof=1).mean(), y.reshape(3, -1).mean(axis=0)
    tuned = reml(X, y, memory=100e6)
    assert tuned.dispersion == pytest.approx(within, rel=1e-5)
    assert tuned.std_of["level"] ** 2 == pytest.approx(means.var(ddof=1) - within / 3, rel=1e-5)
    none = reml(X, y - 0.9 * means[codes])
    assert none.converged and none.std_of["level"] < 1e-5 and none.df_of["level"] < 1e-6


def test_free_columns_that_depend_on_each_other_or_separate_the_classes():
    X, y, bands = data("linear", (80, 12))
    plain = reml(X, y, bands, penalty_factor={0: 0})
    with pytest.warns(UserWarning, match="rank-deficient"):
        twice = reml(np.c_[X, X[:, 0]], y, [*bands, 0], penalty_factor={0: 0, 12: 0})
    assert twice.lams == pytest.approx(plain.lams, rel=1e-3)
    assert twice.best.coef[[0, 12]] == pytest.approx(plain.best.coef[0] / 2, rel=1e-3)
    with pytest.warns(jaxreg.ConvergenceWarning, match="NO_MINIMUM"):
        split = reml(X, X[:, 0] > np.median(X[:, 0]), family="logistic", penalty_factor={0: 0})
    assert not split.converged and "REML" in repr(split)


def test_what_it_cannot_do_is_refused_with_a_remedy_that_works(monkeypatch):
    X, y, bands = data("linear", (80, 12))
    custom = jaxreg.Family(lambda eta, y: (eta - y) ** 2)
    for message, target, options in [
        ("softmax", np.arange(80) % 3, {"family": "softmax"}),
        ("custom Family", y, {"family": custom}),
        ("cannot honour groups", y, {"groups": np.arange(80) // 4}),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*cv=5"):
            reml(X, target, bands, **options)
    with pytest.raises(ValueError, match="more rows than unpenalised columns.*only 9"):
        reml(X[:9], y[:9], bands, penalty_factor=np.zeros(12))
    with pytest.raises(ValueError, match="tune_penalties also takes 'reml'"):
        jaxreg.cross_validate(X, y, cv="reml")
    monkeypatch.setattr(model, "MOST_SIDE", 10)
    with pytest.raises(ValueError, match="limited to 10 rows or 10 features.*cv=5"):
        reml(X, y, bands)
    tuned = jaxreg.tune_penalties(X, y, bands, cv=5)
    assert tuned.converged and tuned.dispersion is None
    with pytest.warns(UserWarning, match="did not find .* NaN"):
        assert np.isnan(tuned.df_of[0]) and tuned.summary().df.isna().all()


@pytest.mark.parametrize("kind", ["model", "sandwich"])
@pytest.mark.parametrize("family", ["linear", "gamma", "logistic"])
def test_eliminating_levels_changes_no_standard_error(family, kind, monkeypatch):
    X, y, _ = data(family, "levels")
    weight = {"sample_weight": np.arange(300) % 7 / 3}
    fit = jaxreg.fit(X, y, 2, family=family, penalty_factor={0: 0}, **weight)
    dense = jaxreg.standard_errors(fit, X, y, kind=kind, **weight)
    monkeypatch.setattr("jaxreg.uncertainty.errors.KEPT", 0)
    monkeypatch.delattr("jaxreg.uncertainty.gathering.Hessians")
    found = jaxreg.standard_errors(fit, sparse.csr_array(X), y, kind=kind, **weight)
    assert np.r_[found.coef, found.intercept] == pytest.approx(np.r_[dense.coef, dense.intercept])
    count = jaxreg.degrees_of_freedom(fit, sparse.csr_array(X), y, **weight)
    assert count == pytest.approx(jaxreg.degrees_of_freedom(fit, X, y, **weight))


def test_bands_cover_the_true_curves():
    def curves(X):
        return np.sin(2 * np.pi * X[:, 0]) + np.exp(2 * X[:, 1]) / 3

    covered, errors, terms = [], [], [jaxreg.Smooth(j) for j in range(3)]
    for rng in map(np.random.default_rng, range(30)):
        X = rng.uniform(size=(200, 3))
        tuned = reml(X, y := curves(X) + rng.normal(size=200) / 2, terms=terms)
        low, high = jaxreg.standard_errors(tuned, X, y, kind="model").interval_at(X)
        covered.append(np.mean((low < curves(X)) & (curves(X) < high)))
        errors.append(np.mean((tuned.best.predict(X) - curves(X)) ** 2))
    assert 0.9 < np.mean(covered) < 0.98
    assert np.mean(errors) < 15 / 200 / 4  # That of least squares with 15 of the 58 parameters.


def test_sleepstudy_has_the_values_of_lme4(read):
    table = read("real/sleepstudy.csv").astype({"Subject": "category"})
    X, y, terms = (
        table[["Days", "Subject"]],
        table.Reaction,
        [jaxreg.Interaction("Subject", "Days")],
    )
    tuned = reml(X, y, terms=terms, penalty_factor={"Days": 0})
    found = tuned.std_of["Subject"], tuned.std_of["Subject:Days"], tuned.dispersion**0.5
    assert (*found, tuned.best.coef[0]) == pytest.approx(
        (25.0513, 5.98819, 25.5653, 10.46729), 5e-5
    )
    assert jaxreg.standard_errors(tuned, X, y, kind="model").coef[0] == pytest.approx(1.55957, 5e-5)
    assert np.isnan(tuned.std_of["(other)"]) and "free" in repr(tuned)


def test_insteval_has_the_values_of_lme4(read):
    table = read("real/insteval.csv.xz")
    X = table[["s", "d", "dept"]].astype("category").assign(service=table.service)
    tuned = reml(X, table.y, penalty_factor={"service": 0})
    found = *map(tuned.std_of.get, ("s", "d", "dept")), tuned.dispersion**0.5, tuned.best.coef[-1]
    assert found == pytest.approx((0.325573, 0.514996, 0.083139, 1.177497, -0.092642), 5e-5)
    errors = jaxreg.standard_errors(tuned, X, table.y, kind="model")
    assert errors.coef[-1] == pytest.approx(0.013389, 5e-5)


def test_mcycle_has_the_values_of_mgcv(read):
    table = read("real/mcycle.csv")
    tuned = reml(table[["times"]], table.accel, terms=[jaxreg.Smooth("times")])
    assert (1 + tuned.df_of["times"], tuned.dispersion) == pytest.approx((12.03, 512.6), 1e-3)
    errors = jaxreg.standard_errors(tuned, table[["times"]], table.accel, kind="model")
    low, high = errors.interval_at(pd.DataFrame({"times": [10, 20, 30]}), level=0.6827)
    assert (low + high) / 2 == pytest.approx([1.52, -114.24, 29.77], abs=0.02)
    assert (high - low) / 2 == pytest.approx([6.86, 5.75, 6.67], 0.02)


def test_credit_has_the_values_of_mgcv(read):
    X = read("real/credit.csv.xz").dropna()
    y, names = (
        X.pop("Status"),
        ("Seniority", "Age", "Expenses", "Income", "Assets", "Amount", "Price"),
    )
    options = {"terms": list(map(jaxreg.Smooth, names)), "penalty_factor": {"Time": 0, "Debt": 0}}
    tuned = reml(X, y, family="logistic", **options)
    assert 1 + sum(tuned.df_of.values()) == pytest.approx(34.5, abs=0.05)
    assert -2 * len(y) * tuned.best.score(X, y, "neg_log_loss") == pytest.approx(3231.0, abs=0.05)
    assert "curve" not in repr(tuned) and all(name in repr(tuned) for name in names)


@pytest.mark.parametrize("route", ["device", "large", "matrix-free"])
@pytest.mark.parametrize("shape", [(60, 90), "levels"], ids=str)
def test_no_route_or_storage_of_x_changes_the_answer(route, shape, tmp_path):
    X, y, bands = data("poisson", shape)
    expected = reml(X, y, bands, family="poisson").best.coef
    np.save(tmp_path / "X.npy", X)
    with forced(route):
        for given in (sparse.csr_array(X), np.load(tmp_path / "X.npy", mmap_mode="r")):
            tuned = reml(given, y, bands, family="poisson")
            assert tuned.converged and tuned.best.coef == pytest.approx(expected, abs=1e-4)


def test_centred_contributions_of_groups_sum_to_the_departure_from_the_mean():
    rng = np.random.default_rng(0)
    X = rng.normal(5, 1, (60, 4))
    tuned = reml(X, X[:, 0] + rng.normal(size=60), [0, 0, 1, 1])
    eta = tuned.best.predict(X)
    assert sum(tuned.contributions(X, centre=True).values()) == pytest.approx(eta - eta.mean())


@pytest.mark.parametrize("family", ["linear", "gamma", "poisson"])
def test_a_column_in_a_large_unit_does_not_hide_the_maximum_of_one_in_a_small_unit(family):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(5e4, 2e4, 1000), rng.integers(2, size=1000), rng.normal(size=(1000, 3))]
    y = response(family, X @ [2e-5, 2, 0.1, 0, 0.1] - 2, rng)
    tuned = reml(X, y, [0, 0, 1, 1, 1], family=family)
    free = jaxreg.fit(X, y, 0, family=family)
    assert tuned.converged and tuned.best.coef[:2] == pytest.approx(free.coef[:2], rel=0.03)


def test_weights_that_sum_to_one_are_refused_where_they_would_count_as_one_row():
    rng = np.random.default_rng(0)
    X, weight = rng.normal(size=(200, 3)), np.full(200, 1 / 200)
    y = response("logistic", X[:, 0], rng)
    with pytest.raises(ValueError, match="sums to 1. Divide it by its mean"):
        reml(X, y, family="logistic", sample_weight=weight)
    found = reml(X, y, family="logistic", sample_weight=weight / weight.mean())
    assert found.lams == pytest.approx(reml(X, y, family="logistic").lams)
