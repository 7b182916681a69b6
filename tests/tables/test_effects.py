"""Centred contributions, and the effect of each term with its band."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import any_best_lam
from scipy import sparse, stats

import jaxreg
from jaxreg import Interaction, Polynomial, Smooth, Surface

pytestmark = any_best_lam
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.uniform(0, 3, (150, 8)), columns=["a", "b", "c", "d", "e", "f", "g", "low"])
X = X.assign(zone=rng.choice(["n", "s", None], 150), a=X.a.where(X.b > 0.3))
Y = np.c_[np.sin(2 * X.c) + X.d * X.e, X.low] + rng.normal(size=(150, 2))
WEIGHT = rng.integers(0, 4, 150) * 1.0
TERMS = [Smooth("a", 6), Smooth("b", 5, by="zone"), Smooth("c", 5, period=3, by="g")]
TERMS += [Surface("d", "e", 4), Polynomial("f", degree=3), Interaction("zone", "g")]
GIVEN = {"terms": TERMS, "missing": "mean", "sample_weight": WEIGHT}


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "options",
    [{}, {"fit_intercept": False}, {"penalty_matrix": np.eye(3) + 1, "standardize": True}],
    ids=["plain", "no intercept", "matrix"],
)
def test_centred_contributions_of_new_rows_are_measured_from_the_training_mean(form, options):
    rows = X[["b", "c", "d"]].to_numpy() + [0, 1e3, -7]
    fit = jaxreg.cross_validate(form(rows), Y, [1.0], sample_weight=WEIGHT, **options).best
    mean = np.average(rows, 0, WEIGHT)
    for j, part in fit.contributions(rows[:5] + 1, centre=True).items():
        assert_allclose(part, np.outer(rows[:5, j] + 1 - mean[j], fit.coef[j]), atol=1e-10)


def test_each_centred_term_has_a_weighted_mean_of_zero():
    for part in jaxreg.fit(X, Y, **GIVEN).contributions(X, centre=True).values():
        assert_allclose(WEIGHT @ part, 0, atol=1e-10)


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("width", [3, 50])
def test_every_way_to_a_fit_remembers_the_means(family, width):
    rows = np.random.default_rng(2).normal(3, 1, (2, 40, width))
    y, given = (rows[..., 0] + Y[:40, 1] > 4.5) * 1.0, {"family": family}
    own, both = (rows[1], y[1]), (rows[1], y.T)
    for fit in [
        jaxreg.sweep(*own, [1, 2], **given)[1],
        jaxreg.cross_validate(*own, [1, 2], cv="loo", **given).best,
        jaxreg.cross_validate(*own, [1, 2], outer_cv=2, **given).best,
        jaxreg.cross_validate(rows, y[1], [1, 2], batch_axis=0, **given)[1].best,
        jaxreg.fit(rows, y[1], batch_axis=0, **given)[1],
        jaxreg.tune_penalties(*both, np.arange(width) % 2, **given).best,
        jaxreg.bootstrap(*own, 1.0, draws=2, **given).fit,
    ]:
        assert_allclose(fit.contributions(rows[1], centre=True)[1].mean(axis=0), 0, atol=1e-12)


def test_an_older_file_cannot_be_centred_and_says_so():
    errors = jaxreg.load(Path(__file__).parents[1] / "saved" / "v3" / "standard_errors.npz")
    for call in lambda: errors.fit.contributions([[1]], centre=True), lambda: errors.effect(0):
        with pytest.raises(ValueError, match="older jaxreg.*Fit it again"):
            call()


@pytest.mark.parametrize("family", ["linear", "softmax"])
def test_a_band_is_the_covariance_along_the_centred_features(family, tmp_path):
    y = Y if family == "linear" else np.array(["p", "q", "r"])[np.arange(150) % 3]
    fit, output = jaxreg.fit(X, y, family=family, **GIVEN), 1 if family == "linear" else "q"
    found = jaxreg.standard_errors(fit, X, y, sample_weight=WEIGHT, keep_covariance=True)
    jaxreg.save(found, tmp_path / "errors")
    errors = jaxreg.load(tmp_path / "errors")
    covariance = (
        errors.covariance[1:, 1:, 1] if family == "linear" else errors.covariance[1:, 1, 1:, 1]
    )
    each = jaxreg.Fit(np.eye(len(fit.coef)), np.zeros(len(fit.coef)), 1, True, 0, fit._setup)
    for key, trained in each.contributions(X).items():
        frame = errors.effect(key, 0.9, output=output)
        own = frame.iloc[:, :-3].rename(columns={"low (column)": "low"})
        features = each.contributions(X.iloc[[0] * len(own)].reset_index().assign(**own))[key]
        features -= np.average(trained, 0, WEIGHT)
        reach = stats.norm.ppf(0.95) * np.sqrt(np.sum(features @ covariance * features, 1))
        assert_allclose(frame.effect, features @ fit.coef[:, 1], atol=1e-10)
        assert_allclose([frame.high - frame.effect, frame.effect - frame.low], [reach] * 2, 1e-6)
    seen = X[WEIGHT > 0]
    assert_allclose(
        errors.effect("a", output=output).a.iloc[[0, -2, -1]], [seen.a.min(), seen.a.max(), np.nan]
    )
    levels = errors.effect("zone", output=output, backend="polars")["zone"]
    assert levels.to_list() == ["n", "s", None]
    with pytest.raises(ValueError, match="output must be one of"):
        errors.effect("a")


@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_a_plain_columns_band_is_the_textbooks_at_any_origin(origin):
    x, y = X.b.to_numpy(), Y[:, 0]
    rows, line = x[:, None] + origin, stats.linregress(x, y)
    frame = jaxreg.standard_errors(jaxreg.fit(rows, y, 0), rows, y, kind="model").effect(0)
    away = np.linspace(x.min(), x.max(), 100) - x.mean()
    assert_allclose(frame.effect, line.slope * away, atol=1e-5)
    reach = stats.t.ppf(0.975, 148) * line.stderr * np.abs(away)
    assert_allclose(frame.high - frame.effect, reach, atol=1e-5)


def test_a_model_too_large_for_its_covariance_names_a_remedy_that_works():
    table, y = (
        pd.DataFrame({"u": X.b, "id": pd.Categorical(np.arange(150) % 50, range(1100))}),
        Y[:, 0],
    )
    fit = jaxreg.fit(table, y)
    errors = jaxreg.standard_errors(fit, table, y)
    with pytest.raises(ValueError, match="keep_covariance=True.*takes about"):
        errors.effect("id")
    kept = jaxreg.standard_errors(fit, table, y, keep_covariance=True)
    assert len(kept.effect("id")) == 1100
    assert_allclose(errors.effect("u"), kept.effect("u"), rtol=1e-6)


def test_bands_cover_the_true_curves():
    def truths(rows):
        wave = np.sin(rows.get("hour", 0) / 24 * 2 * np.pi)
        return {
            "age": np.exp(-3 * rows.get("age", 0)) * 2,
            "hour:day": wave * (1 + (rows.get("day") == "work")),
            "u, v": np.sin(3 * rows.get("u", 0) * rows.get("v", 0)),
        }

    rng, covered = np.random.default_rng(1), []
    terms = [Smooth("age", 10), Smooth("hour", 10, period=24, by="day"), Surface("u", "v", 5)]
    for _ in range(25):
        table = pd.DataFrame(
            rng.random((300, 4)) * [1, 24, 1, 1], columns=["age", "hour", "u", "v"]
        )
        table["day"] = rng.choice(["rest", "work"], 300)
        y = sum((true := truths(table)).values()) + rng.normal(0, 0.4, 300)
        tuned = jaxreg.tune_penalties(table, y, terms=terms)
        given = jaxreg.fit(table, y, terms=terms, penalty_factor=tuned.lam_of)
        for fit in (given, tuned):
            errors = jaxreg.standard_errors(fit, table, y)
            for key, own in ((key, errors.effect(key)) for key in true):
                inside = (truths(own)[key] - true[key].mean()).between(own.low, own.high)
                covered.append([inside.mean(), (own.high - own.low).mean()])
    (known, narrow), (doubted, wide) = np.reshape(covered, (25, 2, 3, 2)).mean(axis=0).mT
    assert np.all(np.abs(known - 0.94) <= 0.04)
    # These curves are smoother than the prior's, so the allowance for λ only adds to the cover.
    assert np.all(doubted >= known) and np.all(wide < 4 / 3 * narrow)
