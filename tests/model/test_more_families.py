"""The binomial, Gamma, Tweedie and negative binomial families, D², and intervals for the mean."""

import pickle

import fuzz
import fuzz_families
import jax
import numpy as np
import pandas as pd
import pytest
import reference
import statsmodels.api as sm
from numpy.testing import assert_allclose
from samples import LAMS, Stored, any_best_lam, assert_solves, options, pairs_of, sample, thirds
from scipy import optimize, sparse, stats
from scipy.special import logit
from showcase import blank, drawn
from sklearn import linear_model, metrics

import jaxreg
from jaxreg import NegativeBinomial, Tweedie, plots
from jaxreg.estimators import GLM, GLMCV

pytestmark = any_best_lam
LOG = sm.families.links.Log()
PEERS = {
    "binomial": sm.families.Binomial(),
    "gamma": sm.families.Gamma(LOG),
    Tweedie(1.5): sm.families.Tweedie(LOG, 1.5),
    NegativeBinomial(0.5): sm.families.NegativeBinomial(LOG, 0.5),
}
each_new = pytest.mark.parametrize("family", PEERS, ids=str)
X_A, Y_A, TRIALS = [[0], [1], [2], [3]], np.array([1, 3, 2, 6]), np.array([4, 5, 5, 6])


@pytest.mark.parametrize(
    "family, y, weight, expected",
    [
        ("gamma", Y_A, None, [0.35026185, 0.43892232]),
        (Tweedie(1.5), [0, 3, 2, 6], None, [0.58310247, -0.10802673]),
        (NegativeBinomial(0.5), Y_A, None, [0.35702604, 0.4520639]),
        ("binomial", Y_A / TRIALS, TRIALS, [0.69267141, -0.68450811]),
    ],
    ids=["gamma", "tweedie", "negative binomial", "binomial"],
)
def test_the_known_answers(family, y, weight, expected):
    fit = jaxreg.fit(X_A, y, 2, family=family, sample_weight=weight, tol=1e-9)
    assert_allclose([*fit.coef, fit.intercept], expected, atol=1e-7)


@each_new
def test_the_costs_gradient_is_the_hand_derived_one(family, x64):
    (X, y), theta = sample(family), np.random.default_rng(0).normal(0, 0.5, 6)
    slope = reference.derivatives(family, (theta[0] + X @ theta[1:])[:, None], y)[0][:, 0]
    expected = (np.r_[slope.sum(), slope @ X] + np.r_[0, 3 * theta[1:]]) / 60
    value, found = jax.jit(jax.value_and_grad(jaxreg.cost), static_argnames="family")(
        theta, X, y, 3.0, family=family
    )
    assert_allclose(found, expected, rtol=1e-10)
    losses = reference.loss(family, (theta[0] + X @ theta[1:])[:, None], y)
    assert value == pytest.approx(losses.mean() + 1.5 * theta[1:] @ theta[1:] / 60)


def test_solve_takes_a_family_with_a_parameter(x64):
    theta = jaxreg.solve(X_A, Y_A, 2, family=NegativeBinomial(0.5))
    assert_allclose(theta, [0.4520639, 0.35702604], atol=1e-6)
    with pytest.raises(ValueError, match="needs its alpha"):
        jaxreg.solve(X_A, Y_A, 2, family=NegativeBinomial())


@each_new
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array, Stored])
def test_folds_with_every_option_and_kind_of_data(family, hold):
    X, y = sample(family)
    given = options(family, X, "sample_weight", "offset", "penalty_factor", "standardize")
    result = jaxreg.cross_validate(hold(X), y, LAMS, cv=thirds(X), family=family, **given)
    assert_solves(result.sweep, X, y, family, **given)
    expected = reference.fold_losses(X, y, LAMS, pairs_of(thirds(X)), family, **given)
    assert_allclose(result.loss, expected, rtol=1e-5)


@each_new
def test_everything_that_takes_poisson_takes_them(family, tmp_path):
    (X, Y), given = sample(family, targets=2), {"family": family}
    y, search = Y[:, 0], jaxreg.cross_validate(X, Y, **given)
    exact, rough = (jaxreg.cross_validate(X, y, [10.0], cv=cv, **given) for cv in ("loo", "alo"))
    assert search.converged.all() and rough.mean_loss == pytest.approx(exact.mean_loss, rel=0.02)
    tuned = jaxreg.tune_penalties(X, y, [0, 0, 1, 1, 1], **given)
    assert tuned.converged and tuned.mean_loss <= tuned.single_loss
    draws = jaxreg.bootstrap(X, y, 1.0, draws=2, **given)
    assert_allclose(draws.coef[1], reference.solve(X, y, 1, family, draws.counts(1))[0], atol=1e-6)
    assert jaxreg.permutation_test(X, y, [1.0], permutations=9, **given).p_value == 0.1
    assert drawn(search.plot(blank())).get_ylabel().startswith("deviance")
    drawn(plots.fitted(jaxreg.fit(X[:, :1], y, **given), X[:, 0], y, blank()))
    jaxreg.save(search, tmp_path / "file")
    for copy in (jaxreg.load(tmp_path / "file"), pickle.loads(pickle.dumps(search))):
        assert copy.best.family == family and repr(copy) == repr(search)
        assert_allclose(
            copy.best.predict(X), reference.mean(family, search.best.decision_function(X))
        )


@each_new
def test_errors_intervals_and_d2_are_statsmodels(family):
    X, y = sample(family)
    given = {
        "offset": np.linspace(-1, 1, 60),
        "sample_weight": np.full(60, 5.0 if family == "binomial" else 1),
    }
    model = sm.GLM(
        y, sm.add_constant(X), PEERS[family], given["offset"], var_weights=given["sample_weight"]
    )
    fit, peer = jaxreg.fit(X, y, 0, family=family, **given), model.fit(tol=1e-13, atol=1e-13)
    errors = jaxreg.standard_errors(fit, X, y, kind="model", **given)
    assert_allclose(errors.coef, peer.bse[1:], rtol=1e-5)
    assert (errors.dispersion or 1) == pytest.approx(peer.scale, rel=1e-5)
    assert fit.score(X, y, "d2", **given) == pytest.approx(1 - peer.deviance / peer.null_deviance)
    # statsmodels takes the normal quantile even where it has estimated the dispersion.
    reach = stats.t.ppf(0.95, peer.df_resid) if errors.dispersion else stats.norm.ppf(0.95)
    prediction = peer.get_prediction(sm.add_constant(X), offset=given["offset"])
    expected = prediction.conf_int(alpha=2 * stats.norm.sf(reach))
    assert_allclose(errors.interval_at(X, 0.9, given["offset"]), expected.T, rtol=1e-5)


@pytest.mark.parametrize("family", ["logistic", "softmax", "linear"])
def test_d2_with_an_offset_is_against_the_intercept_alone(family):
    X, y = sample(family)
    offset, folds = options(family, X, "offset")["offset"], thirds(X)
    result = jaxreg.cross_validate(X, y, [1.0], cv=folds, family=family, offset=offset, metric="d2")
    null = reference.solve(X[::3], y[::3], 1e14, family, offset=offset[::3])
    loss = reference.held_out_loss(family, reference.predictor(X[::3], null, offset[::3]), y[::3])
    assert result.score[0, 0] == pytest.approx(1 - result.loss[0, 0] / loss.mean(), abs=1e-7)


def test_two_softmax_classes_have_the_logistic_interval():
    X, y = sample("logistic")
    one, two = (
        jaxreg.standard_errors(jaxreg.fit(X, y, lam, family=family), X, y).interval_at(X)
        for family, lam in (("logistic", 1), ("softmax", 2))
    )
    assert_allclose(np.array(two)[..., 1], one, rtol=1e-5)
    assert_allclose(
        logit(one).mean(axis=0), jaxreg.fit(X, y, family="logistic").decision_function(X)
    )


def test_the_tweedie_estimators_are_scikit_learns_on_insurance_claims(read):
    table = read("real/insurance.csv").astype({"District": "category", "Group": "category"})
    X, rate, weight = table.iloc[:, :3], table.Claims / table.Holders, table.Holders
    peer = linear_model.TweedieRegressor(
        power=1.5, alpha=40 / weight.sum(), solver="newton-cholesky", tol=1e-12
    )
    peer.fit(dummies := pd.get_dummies(X), rate, weight)
    for ours in (GLM(40, family=Tweedie(1.5)), GLMCV([40], family=Tweedie(1.5))):
        assert_allclose(ours.fit(X, rate, weight).coef_, peer.coef_, atol=1e-7)
        assert ours.score(X, rate, weight) == pytest.approx(peer.score(dummies, rate, weight))
    deviance = metrics.mean_tweedie_deviance(
        rate, peer.predict(dummies), sample_weight=weight, power=1.5
    )
    assert ours.result_.sweep.train_loss == pytest.approx(deviance)


@pytest.mark.parametrize(
    "family, name",
    [
        ("gamma", "gamma"),
        (Tweedie(1.3), "tweedie (1.3)"),
        (NegativeBinomial(2), "negative.binomial (2)"),
        ("binomial", "binomial"),
    ],
    ids=str,
)
def test_they_are_glums_with_a_penalty_matrix(family, name, read):
    glum, table = pytest.importorskip("glum"), read("real/quine.csv")
    X, y = pd.get_dummies(table.iloc[:, :4]).to_numpy(float), (table.Days + 1) / 100
    matrix = jaxreg.difference_penalty(10, 1).toarray() + np.eye(10)
    link = "logit" if family == "binomial" else "log"
    peer = glum.GeneralizedLinearRegressor(
        family=name, link=link, alpha=3 / len(y), l1_ratio=0, P2=matrix, gradient_tol=1e-10
    )
    fit = jaxreg.fit(X, y, 3, family=family, penalty_matrix=matrix)
    assert_allclose(fit.coef, peer.fit(X, y).coef_, atol=1e-6)


@pytest.mark.filterwarnings("ignore:::statsmodels", "ignore:::scipy")
def test_alpha_maximises_the_adjusted_likelihood_on_days_absent(read):
    table = read("real/quine.csv")
    X = pd.get_dummies(table.iloc[:, :4], drop_first=True).astype(float)
    fit, A = jaxreg.fit(X, table.Days, 0, family=NegativeBinomial()), sm.add_constant(X).to_numpy()
    family = sm.families.NegativeBinomial(alpha=fit.family.alpha)
    peer = sm.GLM(table.Days, A, family).fit(tol=1e-12)
    assert_allclose(fit.coef, peer.params.iloc[1:], atol=1e-6)
    y, mean = table.Days.to_numpy(), peer.mu

    def adjusted(alpha):
        curvature = mean * (1 + alpha * y) / (1 + alpha * mean) ** 2
        likelihood = stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean)).sum()
        return np.linalg.slogdet(A.T * curvature @ A)[1] / 2 - likelihood

    # jaxreg takes the curvature's change with α at y = μ, which moves α by under a thousandth.
    best = optimize.minimize_scalar(adjusted, bounds=(0.1, 2), options={"xatol": 1e-9}).x
    assert fit.family.alpha == pytest.approx(best, rel=1e-3)
    search = jaxreg.cross_validate(table.iloc[:, :4], table.Days, family=NegativeBinomial())
    assert search.best.family.alpha == pytest.approx(fit.family.alpha, rel=2e-2)


def test_alpha_counts_weights_as_rows_and_vanishes_without_overdispersion():
    (X, y), weight = sample(NegativeBinomial(1)), np.arange(60) % 3
    rows, given = (
        np.repeat(np.arange(60), weight),
        {"family": NegativeBinomial(), "standardize": True},
    )
    weighted, written = (
        jaxreg.fit(X, y, sample_weight=weight, **given),
        jaxreg.fit(X[rows], y[rows], **given),
    )
    assert weighted.family.alpha == pytest.approx(written.family.alpha, rel=1e-5)
    assert_solves(weighted, X, y, weighted.family, sample_weight=weight, standardize=True)
    assert jaxreg.fit(X, 3 + np.arange(60) % 2, **given).family.alpha < 1e-5


@pytest.mark.parametrize(
    "family, value, remedy",
    [
        ("gamma", 0, "Tweedie"),
        ("binomial", 3, "trials"),
        (Tweedie(1.5), -1, "linear"),
        (NegativeBinomial(), -1, "linear"),
    ],
    ids=str,
)
def test_a_y_outside_the_domain_is_refused_with_its_row_and_another_family(family, value, remedy):
    with pytest.raises(ValueError, match=f"{value}.0 at row 2.*{remedy}"):
        jaxreg.fit(X_A, [0.5, 0.5, value, 0.5], family=family)


@pytest.mark.parametrize("make, value", [(Tweedie, 2), (Tweedie, "1.5"), (NegativeBinomial, 0)])
def test_a_bad_parameter_is_refused(make, value):
    with pytest.raises(ValueError, match="must be"):
        make(value)


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 6, 7, 9, 11, 16, 26, 30, 36, 66, 86])
def test_random_cases_give_the_reference_answer(seed):
    verdict, reason = fuzz_families.judge(seed)
    assert verdict != fuzz.WRONG, reason


def test_an_alpha_that_a_loose_fit_hides_gives_a_warning():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 40)), rng.poisson(5 * rng.gamma(1, 1, 40))
    with pytest.warns(UserWarning, match="alpha came out as nearly 0"):
        jaxreg.fit(X, y, 0.1, family=NegativeBinomial())


@pytest.mark.parametrize(("family", "least"), [("gamma", 0), (Tweedie(1.5), -0.1)])
def test_the_pure_functions_refuse_amounts_just_outside_the_domain(family, least):
    with pytest.raises(ValueError, match="at row 1"):
        jaxreg.solve(np.eye(3), np.array([1.0, least, 2]), 1, family=family)
