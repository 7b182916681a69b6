"""`outer_cv`, against an explicit loop."""

import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, KFold, LeaveOneGroupOut

import jaxreg

pytestmark = pytest.mark.filterwarnings("ignore:.*The best λ")
LAMS = np.geomspace(0.1, 1000, 9)
LOSSES = {"logistic": "neg_log_loss", "softmax": "neg_log_loss", "linear": "neg_mean_squared_error"}


def sample(seed, family, m=90, n=6, targets=()):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(m, n)) * rng.uniform(0.3, 3, n)
    y = (X @ rng.normal(size=(n, *targets))) / n**0.5 + rng.normal(size=(m, *targets))
    return X, {"linear": y, "logistic": y > 0, "softmax": np.digitize(y, [-0.7, 0.7])}[family]


def by_loop(X, y, pairs, cv, groups=None, sample_weight=None, **options):
    found, weight = [], np.ones(len(X)) if sample_weight is None else sample_weight
    for train, test in pairs:
        inner = cv[train] if isinstance(cv, np.ndarray) else cv
        own = {"groups": None if groups is None else groups[train], "sample_weight": weight[train]}
        fit = jaxreg.cross_validate(X[train], y[train], cv=inner, **own, **options).best
        metrics = LOSSES[options["family"]], options.get("metric")
        loss, score = (fit.score(X[test], y[test], x, sample_weight=weight[test]) for x in metrics)
        found.append((np.broadcast_to(fit.lam, np.shape(loss)), -loss, score))
    return [np.array(x) for x in zip(*found, strict=True)]


@pytest.mark.parametrize("family", LOSSES)
@pytest.mark.parametrize("n, standardize", [(6, False), (6, True), (120, False), (120, True)])
def test_given_folds_and_lams_equal_the_loop(family, n, standardize):
    X, y = sample(n + standardize, family, n=n)
    X[0] *= 8  # It would set the scales, if they came from all rows.
    outer, inner, metric = (
        np.arange(90) % 3,
        np.arange(90) // 23,
        "r2" if family == "linear" else "neg_brier_score",
    )
    options = {"family": family, "lams": LAMS, "standardize": standardize, "metric": metric}
    nested = jaxreg.cross_validate(X, y, cv=inner, outer_cv=outer, **options)
    lam, loss, score = by_loop(X, y, LeaveOneGroupOut().split(X, y, outer), inner, **options)
    assert nested.test_lam.tolist() == lam.tolist()
    assert nested.test_loss == pytest.approx(loss, rel=1e-4)
    assert nested.test_score == pytest.approx(score, rel=1e-4)
    plain = jaxreg.cross_validate(X, y, cv=inner, **options)
    assert nested.loss.tolist() == plain.loss.tolist() and plain.test_loss is None


@pytest.mark.parametrize(
    "family, targets, options",
    [
        ("logistic", (), {"cv": 4}),
        ("softmax", (), {"cv": 3, "standardize": True}),
        ("logistic", (), {"cv": "alo"}),
        ("logistic", (2,), {"cv": KFold(3)}),
        ("logistic", (2,), {"cv": 3, "per_target": False}),
        ("logistic", (), {"cv": np.arange(90) // 40}),
        ("linear", (3,), {"cv": 4}),
        ("linear", (), {"cv": "loo"}),
        ("linear", (), {"cv": 4, "kernel": "rbf", "standardize": True}),
        ("linear", (), {"cv": 4, "penalty_matrix": np.eye(6) + 1, "standardize": True}),
        ("linear", (2,), {"cv": 3, "sample_weight": np.arange(180).reshape(90, 2) % 7}),
    ],
)
def test_a_search_equals_the_loop(family, targets, options):
    X, y = sample(1, family, targets=targets)
    options, outer = options | {"family": family}, KFold(5)
    nested = jaxreg.cross_validate(X, y, outer_cv=outer, **options)
    lam, loss, _ = by_loop(X, y, outer.split(X), **options)
    assert nested.test_lam == pytest.approx(lam) and nested.test_score is None
    assert nested.test_loss == pytest.approx(loss, rel=1e-4)


def test_groups_stay_whole_in_both():
    X, y = sample(2, "linear")
    groups, options = np.arange(90) // 6, {"family": "linear", "cv": GroupKFold(3), "lams": LAMS}
    nested = jaxreg.cross_validate(X, y, outer_cv=GroupKFold(4), groups=groups, **options)
    _, loss, _ = by_loop(X, y, GroupKFold(4).split(X, y, groups), groups=groups, **options)
    assert nested.test_loss == pytest.approx(loss)
    runs = groups // 3  # The same labels serve both, and leave one run out at a time.
    nested = jaxreg.cross_validate(X, y, LAMS, cv=runs, outer_cv=runs)
    pairs = LeaveOneGroupOut().split(X, y, runs)
    assert nested.test_loss == pytest.approx(
        by_loop(X, y, pairs, runs, family="linear", lams=LAMS)[1]
    )


@pytest.mark.parametrize("lams", [None, LAMS])
def test_a_batch_is_nested_as_its_data_sets_are(lams):
    X, y = sample(3, "logistic")
    X = np.stack([X, X[:, ::-1] ** 3, X + X[::-1] / 2])
    options = {"family": "logistic", "outer_cv": 3, "cv": 4, "standardize": True, "lams": lams}
    batch = jaxreg.cross_validate(X, y, batch_axis=0, **options)
    expected = np.array([jaxreg.cross_validate(x, y, **options).test_loss for x in X])
    assert batch.test_loss == pytest.approx(expected, rel=1e-4)


def test_noise_scores_chance_where_the_best_score_does_not():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 60, 8)), np.arange(60) % 2
    options = {"family": "logistic", "metric": "roc_auc", "lams": LAMS[::2], "cv": 3}
    batch = jaxreg.cross_validate(X, y, batch_axis=0, outer_cv=3, **options)
    scores = batch.test_score.mean(axis=1)
    assert abs(scores.mean() - 0.5) < 2.5 * scores.std() / 10
    assert batch.best_score.mean() > scores.mean() + 0.01


def test_what_cannot_be_nested_is_refused():
    X, y = sample(4, "linear")
    with pytest.raises(ValueError, match="outer_cv must be folds"):
        jaxreg.cross_validate(X, y, outer_cv="loo")
    with pytest.raises(ValueError, match="^outer_cv must be at least 2"):
        jaxreg.cross_validate(X, y, outer_cv=1)
    with pytest.raises(ValueError, match="training rows of outer fold 0"):
        jaxreg.cross_validate(X, y, cv=np.arange(90) % 2, outer_cv=np.arange(90) % 2)
