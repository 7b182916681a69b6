"""Each target has its own negative binomial α, and a flexible fit does not hide it."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import NegativeBinomial
from jaxreg.estimators import GLM

RNG, ALPHA = np.random.default_rng(0), np.array([0.02, 3])
X, OFFSET, WEIGHT = RNG.normal(size=(300, 3)), RNG.uniform(-1, 1, 300), RNG.uniform(0.5, 2, 300)
Y = RNG.poisson(np.exp(2 + X[:, :1] / 2 + OFFSET[:, None]) * RNG.gamma(1 / ALPHA, ALPHA, (300, 2)))
LAMS, FOLDS = [1.0, 300.0], np.arange(300) % 3
pytestmark = pytest.mark.filterwarnings("ignore:The best λ")


def everything(y, family, **data):
    """Each result has the targets last."""
    given = data | {"family": family, "standardize": True}
    folds = jaxreg.cross_validate(X, y, LAMS, cv=FOLDS, metric="d2", keep_predictions=True, **given)
    fit, left_out = (
        jaxreg.fit(X, y, 30, **given),
        jaxreg.cross_validate(X, y, LAMS, cv="alo", **given),
    )
    model = jaxreg.standard_errors(fit, X, y, kind="model", **data)
    return [
        *(fit.coef, fit.intercept, fit.predict(X, offset=data.get("offset"))),
        *(folds.loss, folds.std_error, folds.score, folds.predictions, folds.sweep.train_loss),
        *(
            left_out.mean_loss,
            fit.score(X, y, "d2", **data),
            jaxreg.degrees_of_freedom(fit, X, y, **data),
        ),
        *(model.coef, np.array(model.interval_at(X, offset=data.get("offset")))),
        jaxreg.standard_errors(fit, X, y, **data).coef,
        jaxreg.bootstrap(X, y, 30, draws=3, **given).coef,
        jaxreg.permutation_test(
            X, y, LAMS, cv=FOLDS, permutations=2, metric="d2", **given
        ).null_scores,
    ]


@pytest.mark.parametrize("data", [{}, {"offset": OFFSET, "sample_weight": WEIGHT}], ids=len)
def test_several_targets_are_each_one_alone(data):
    together = everything(Y, NegativeBinomial(ALPHA), **data)
    for t, alpha in enumerate(ALPHA):
        for k, alone in enumerate(everything(Y[:, t], NegativeBinomial(alpha), **data)):
            assert_allclose(together[k][..., t], alone, rtol=2e-5, atol=1e-6, err_msg=str(k))


def test_each_is_estimated_searched_and_tuned_alone():
    given = {"family": NegativeBinomial(), "offset": OFFSET}
    fit = jaxreg.fit(X, Y, **given)
    assert_allclose(fit.family.alpha, [jaxreg.fit(X, y, **given).family.alpha for y in Y.T])
    peers = (sm.NegativeBinomial(y, sm.add_constant(X), offset=OFFSET).fit(disp=0) for y in Y.T)
    # The variance, 1/μ + α in log μ, gains about the share of the rows that θ has spent.
    for alpha, peer, y in zip(fit.family.alpha, peers, Y.T, strict=True):
        assert 0 < alpha - peer.params[-1] < 3 * 4 / 300 * (alpha + 1 / y.mean())
    search, tuned = (
        jaxreg.cross_validate(X, Y, **given),
        jaxreg.tune_penalties(X, Y, [0, 1, 1], **given),
    )
    for t, y in enumerate(Y.T):
        assert search.mean_loss[:, t].min() == pytest.approx(
            jaxreg.cross_validate(X, y, **given).mean_loss.min(), 2e-3
        )
        alone = jaxreg.tune_penalties(X, y, [0, 1, 1], **given)
        assert tuned.mean_loss[t] == pytest.approx(alone.mean_loss, 2e-3)
        assert_allclose(tuned.best.coef[:, t], alone.best.coef, atol=0.01)
    model = GLM(family=NegativeBinomial()).fit(X, Y, offset=OFFSET)
    assert model.score(X, Y, offset=OFFSET) == pytest.approx(
        fit.score(X, Y, "d2", offset=OFFSET).mean()
    )


@pytest.mark.parametrize("rows, shops", [(400, 150), (2400, 900)], ids=["Hessian", "probe"])
def test_a_useless_column_of_levels_does_not_hide_alpha(rows, shops):
    rng = np.random.default_rng(3)
    table = pd.DataFrame(
        {"x": rng.normal(size=rows), "shop": pd.Categorical(rng.integers(shops, size=rows))}
    )
    y = rng.poisson(np.exp(2 + table.x) * rng.gamma(10, 0.1, rows))
    assert (
        0.07 < jaxreg.cross_validate(table, y, family=NegativeBinomial()).best.family.alpha < 0.13
    )
    assert 0.05 < jaxreg.fit(table, y, family=NegativeBinomial()).family.alpha < 0.13


def test_the_wrong_number_of_alphas_is_refused():
    with pytest.raises(ValueError, match="3 values of alpha but y has 2"):
        jaxreg.fit(X, Y, family=NegativeBinomial([1, 2, 3]))
    with pytest.raises(ValueError, match="one alpha for all targets"):
        jaxreg.solve(X, Y, 1, family=NegativeBinomial(ALPHA))


def test_a_search_does_not_take_a_strong_signal_in_many_columns_for_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 50))
    mean = np.exp(2 + X @ rng.normal(size=(50, 5)) / 5)
    y = rng.negative_binomial(5, 1 / (1 + mean / 5))
    alpha = jaxreg.sweep(X, y, np.logspace(0, 4, 9), family=NegativeBinomial()).family.alpha
    assert np.median(alpha) == pytest.approx(0.2, rel=0.3)


def test_weights_that_sum_to_one_give_the_alpha_of_one_observation_a_row():
    def alpha(unit):
        options = {"family": NegativeBinomial(), "sample_weight": WEIGHT / WEIGHT.mean() * unit}
        return jaxreg.sweep(X, Y, unit * np.array(LAMS), **options).family.alpha

    assert_allclose(alpha(1 / 300), alpha(1), rtol=1e-4)
