"""An average over labels is scikit-learn's on the whole y."""

from functools import partial

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn import metrics

import jaxreg

RNG = np.random.default_rng(0)
X, LAMS, FOLDS = RNG.normal(size=(240, 6)), [0.1, 10, 1e4], np.arange(240) % 3
Y = (2 * X[:, :4] + RNG.logistic(size=(240, 4)) > [0, 1, 2, 3]) * 1
WEIGHT = RNG.uniform(0, 2, 240) * (np.arange(240) % 7 > 0)
pytestmark = pytest.mark.filterwarnings("ignore:The best λ", "ignore:::sklearn")
METRICS = {
    "f1_micro": ("f1_micro", partial(metrics.f1_score, average="micro")),
    "recall_macro": ("recall_macro", partial(metrics.recall_score, average="macro")),
    "precision": ("precision_weighted", partial(metrics.precision_score, average="weighted")),
    "jaccard_samples": ("jaccard_samples", partial(metrics.jaccard_score, average="samples")),
    "scorer": (
        metrics.make_scorer(metrics.fbeta_score, beta=2, average="micro"),
        partial(metrics.fbeta_score, beta=2, average="micro"),
    ),
    "soft": (partial(metrics.roc_auc_score, average="micro"),) * 2,
    "soft ranking": (metrics.label_ranking_average_precision_score,) * 2,
}


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", METRICS)
def test_the_score_is_one_number_and_chooses_one_lambda(name, weight):
    (metric, function), given = METRICS[name], {"family": "logistic"}
    result = jaxreg.cross_validate(
        X, Y, LAMS, cv=FOLDS, metric=metric, sample_weight=weight, **given
    )
    assert result.score.shape == (3, 3) and result.best_lam == LAMS[result.mean_score.argmax()]
    train, test = (None if weight is None else weight[rows] for rows in (FOLDS > 0, FOLDS == 0))
    sweep = jaxreg.sweep(X[FOLDS > 0], Y[FOLDS > 0], LAMS, sample_weight=train, **given)
    rows, truth = X[FOLDS == 0], Y[FOLDS == 0]
    guesses = sweep.predict_proba(rows)[..., 1] if "soft" in name else sweep.predict(rows)
    expected = [function(truth, guess, sample_weight=test) for guess in guesses]
    assert_allclose(result.score[0], expected)
    assert_allclose(sweep.score(rows, truth, metric, sample_weight=test), expected)
    assert sweep[0].score(rows, truth, metric, sample_weight=test) == pytest.approx(expected[0])


def test_labels_that_come_one_at_a_time_are_gathered(monkeypatch):
    run = partial(jaxreg.cross_validate, X, Y, LAMS, family="logistic", metric="f1_samples")
    expected = run().score
    monkeypatch.setattr("jaxreg.engine.held_out.TILE_SIZE", 64)
    assert_allclose(run().score, expected)


def test_searches_permutations_tables_plots_and_files(tmp_path):
    given = {"family": "logistic", "metric": "f1_micro"}
    for cv in (FOLDS, "alo"):
        jaxreg.save(jaxreg.cross_validate(X, Y, cv=cv, **given), tmp_path / "file")
        result = jaxreg.load(tmp_path / "file")
        assert result.mean_score.max() > 0.6 and np.ndim(result.best_lam) == 0
        assert_allclose(result.to_frame().mean_score[::4], result.mean_score)
        assert_allclose(result.plot(Figure().subplots()).lines[0].get_ydata(), result.mean_score)
    test = jaxreg.permutation_test(X, Y, LAMS, cv=FOLDS, permutations=9, **given)
    assert test.p_value == 0.1 and test.null_scores.shape == (9,) and len(test.to_frame()) == 1
    assert test.score == pytest.approx(
        jaxreg.cross_validate(X, Y, LAMS, cv=FOLDS, **given).mean_score.max()
    )
