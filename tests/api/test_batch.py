"""Many data sets in one call."""

import pickle
import tracemalloc

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

import jaxreg
from jaxreg import batching

pytestmark = pytest.mark.filterwarnings("ignore:.*The best λ")
HUBER = jaxreg.Family(lambda eta, y: (1 + (eta - y) ** 2) ** 0.5)
FAMILIES = ["linear", "logistic", "softmax", "poisson", "gamma", jaxreg.Tweedie(1.5), HUBER]


def sets_of(seed, family, m=120, n=5, count=5):
    """They differ in their units, their origins and how much they say of y."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=m)
    X = (
        rng.normal(size=(count, m, n))
        + rng.uniform(0, 1.5, (count, 1, n)) * signal[:, None] / n**0.3
    )
    X[0] = rng.normal(size=(m, n))
    X = (X + rng.normal(size=(count, 1, n))) * rng.uniform(0.3, 3, (count, 1, n))
    X *= 10.0 ** rng.integers(-3, 4, (count, 1, 1))
    noisy = signal + rng.normal(size=m)
    classes = {
        "logistic": np.where(noisy > 0, "a", "b"),
        "softmax": np.digitize(noisy, [-0.5, 0.5]),
    }
    y = classes.get(family, noisy if family in ("linear", HUBER) else np.exp(noisy / 2))
    return X, y, np.arange(m) % 4


@pytest.fixture
def alone(monkeypatch):
    """The data sets that no stack settled."""
    found, original = [], batching._Run.alone
    monkeypatch.setattr(batching._Run, "alone", lambda run, i: found.append(i) or original(run, i))
    return found


def assert_agrees(batch, X, y, **options):
    for i, own in enumerate(batch):
        one = jaxreg.cross_validate(X[i], y, **options)
        assert batch.best_loss[i] == pytest.approx(one.mean_loss.min(axis=0), rel=1e-3)
        _, ours, theirs = np.intersect1d(own.lams, one.lams, return_indices=True)
        assert len(ours) > 3
        assert own.mean_loss[ours] == pytest.approx(one.mean_loss[theirs], rel=3e-3)
        plain = {k: v for k, v in options.items() if k != "cv"} | {"tol": 1e-9}
        exact = jaxreg.fit(X[i], y, own.best_lam, **plain)
        assert np.linalg.norm(own.best.coef - exact.coef) <= 1e-6 * np.linalg.norm(exact.coef)
        assert own.best.intercept == pytest.approx(exact.intercept, abs=1e-5)
    assert batch.converged.all()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: str(family)[:8])
@pytest.mark.parametrize("n, standardize", [(5, False), (5, True), (130, False)])
def test_each_data_set_gets_what_its_own_call_gives(family, n, standardize, alone):
    X, y, folds = sets_of(n + standardize, family, n=n, count=3 if n > 5 else 5)
    options = {"family": family, "cv": folds, "standardize": standardize}
    assert_agrees(jaxreg.cross_validate(X, y, batch_axis=0, **options), X, y, **options)
    assert len(alone) < len(X)


@pytest.mark.parametrize("seed", range(6))
def test_so_it_does_with_weights_offsets_factors_and_targets(seed, alone):
    rng, family = np.random.default_rng(seed), ["poisson", "linear", "logistic"][seed % 3]
    X, y, folds = sets_of(seed, "gamma")
    y = np.column_stack([y, rng.permutation(y)])
    y = y > 1 if family == "logistic" else y
    options = {
        "sample_weight": rng.integers(0, 3, y.shape[: 1 + seed % 2]),
        "offset": rng.normal(size=y.shape[: 2 - seed % 2]) / 3,
        "penalty_factor": rng.uniform(0.5, 2, 5),
        "class_weight": "balanced" if family == "logistic" else None,
    }
    options |= {"family": family, "cv": folds, "standardize": seed > 2, "fit_intercept": seed != 4}
    assert_agrees(jaxreg.cross_validate(X, y, batch_axis=0, **options), X, y, **options)
    assert not alone


@pytest.mark.parametrize("family", ["logistic", "softmax"])
def test_the_compiled_runner_takes_a_stack(family, alone):
    X, y, folds = sets_of(1, family, count=3)
    options = {"family": family, "cv": folds}
    assert_agrees(jaxreg.cross_validate(X, y, batch_axis=0, jit=True, **options), X, y, **options)
    assert not alone


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_fits_along_any_axis_are_scikit_learns(axis):
    X, y, _ = sets_of(2, "logistic")
    X /= X.std(axis=1, keepdims=True)
    moved = np.moveaxis(X, 0, axis)
    batch = jaxreg.fit(moved, y, 2.0, family="logistic", batch_axis=axis)
    theirs = [LogisticRegression(C=0.5, tol=1e-12, solver="newton-cg").fit(x, y) for x in X]
    expected = [model.predict_proba(x) for model, x in zip(theirs, X, strict=True)]
    assert batch.predict_proba(moved) == pytest.approx(np.array(expected), abs=1e-6)
    assert batch.score(moved, y).tolist() == pytest.approx(
        [t.score(x, y) for t, x in zip(theirs, X, strict=True)]
    )
    assert batch.predict(moved).shape == (5, 120) and batch.best_lam is batch.test_loss is None


@pytest.mark.parametrize("lams", [None, [10.0, 0.1, 1.0, 10.0], [0, 1.0]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sweeps_have_their_own_grids(lams, dtype):
    X, y, _ = sets_of(3, "poisson")
    X = X.astype(dtype)
    for x, own in zip(X, jaxreg.sweep(X, y, lams, family="poisson", batch_axis=0), strict=True):
        one = jaxreg.sweep(x, y, lams, family="poisson")
        assert own.lams.tolist() == one.lams.tolist() and own.coef.dtype == dtype
        assert own.predict(x) == pytest.approx(
            one.predict(x), rel=2e-3 if dtype == np.float32 else 1e-5
        )


def test_scores_predictions_and_given_lams_are_the_single_calls(alone):
    X, y, folds = sets_of(4, "logistic")
    options = {"family": "logistic", "cv": folds, "metric": "roc_auc", "keep_predictions": True}
    options |= {"standardize": True, "lams": [100, 1, 10]}
    batch = jaxreg.cross_validate(X, y, batch_axis=0, **options)
    for i, own in enumerate(batch):
        one = jaxreg.cross_validate(X[i], y, **options)
        for name in ("lams", "loss", "score", "std_error", "predictions", "best_lam", "lam_1se"):
            assert getattr(own, name) == pytest.approx(getattr(one, name), rel=1e-5)
        assert batch.best_score[i] == pytest.approx(one.mean_score.max())
        assert own.best.to_frame().coef_per_sd[1] == pytest.approx(
            one.best.to_frame().coef_per_sd[1], 1e-5
        )
    assert not alone


@pytest.mark.parametrize(
    "options",
    [
        {"cv": "loo"},
        {"kernel": "rbf"},
        {"terms": [jaxreg.Smooth(0)]},
        {"metric": "explained_variance"},
    ],
)
def test_what_no_stack_takes_goes_in_turn(options):
    X, y, _ = sets_of(5, "linear", count=2)
    options = options | {"standardize": True}
    batch = jaxreg.cross_validate(list(X), y, batch_axis=0, **options)
    assert batch[1].mean_loss == pytest.approx(jaxreg.cross_validate(X[1], y, **options).mean_loss)


def test_each_data_set_estimates_its_own_alpha():
    X, y, _ = sets_of(11, "gamma")
    counts, family = np.round(3 * y**2), jaxreg.NegativeBinomial()
    batch = jaxreg.fit(X, counts, family=family, batch_axis=0)
    fits = [jaxreg.fit(x, counts, family=family) for x in X]
    assert [fit.family.alpha for fit in batch] == [fit.family.alpha for fit in fits]
    assert batch.coef == pytest.approx(np.array([fit.coef for fit in fits]))


@pytest.mark.parametrize("metric", ["roc_auc", "accuracy"])
def test_a_metric_picks_a_lam_whatever_the_other_data_sets_are(metric):
    X, y = np.random.default_rng(0).normal(size=(40, 60, 9)), np.arange(60) % 2
    X[:, :, 0] += y * np.linspace(0, 2, 40)[:, None]
    options = {"family": "logistic", "metric": metric}
    found = jaxreg.cross_validate(X, y, batch_axis=0, **options).best_lam
    assert found.tolist() == [jaxreg.cross_validate(x, y, **options).best_lam for x in X]


def test_a_splitter_without_a_seed_is_shared():
    X, y, _ = sets_of(6, "linear", n=200, m=170, count=1)
    batch = jaxreg.cross_validate(X[[0, 0]], y, cv=KFold(shuffle=True), batch_axis=0)
    assert batch[0].loss == pytest.approx(batch[1].loss)


def test_a_bad_data_set_spoils_no_other_and_is_named():
    X, y, folds = sets_of(7, "logistic")
    X[1], X[2, :, 1:] = 3.0, X[2, :, :1]
    year = np.linspace(1990, 2020, 120)
    X[3, :, :3] = year[:, None] ** [1, 2, 3]
    batch = jaxreg.cross_validate(X, y, family="logistic", cv=folds, batch_axis=0)
    for i in range(5):
        one = jaxreg.cross_validate(X[i], y, family="logistic", cv=folds)
        assert batch.best_loss[i] == pytest.approx(one.mean_loss.min(), rel=1e-3)
    X, _, _ = sets_of(7, "logistic")
    X[3, :, 0] = y == "a"
    with pytest.warns(jaxreg.ConvergenceWarning, match="^Data set 3: .*NO_MINIMUM"):
        batch = jaxreg.fit(X, y, 0, family="logistic", batch_axis=0)
    assert batch.converged.tolist() == [True, True, True, False, True]
    assert "not in data set 3" in repr(batch)
    X[4, 7, 2] = np.nan
    with pytest.raises(ValueError, match="^Data set 4: X has a missing value .* row 7, column 2"):
        jaxreg.fit(X, y, family="logistic", batch_axis=0)


def test_a_memory_map_is_never_copied_whole(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float64, (600, 20, 400))
    X[:] = np.random.default_rng(0).normal(size=X.shape)
    jaxreg.fit(X[..., :4], X[:, 0, 0], batch_axis=2)
    tracemalloc.start()
    batch = jaxreg.fit(X, X[:, 0, 0], batch_axis=2, memory=1e7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7 < X.nbytes / 3
    assert batch[399].coef == pytest.approx(jaxreg.fit(X[..., 399], X[:, 0, 0]).coef, abs=1e-7)


def test_it_prints_draws_counts_and_pickles(capsys):
    X, y, _ = sets_of(8, "logistic")
    options = {"family": "logistic", "metric": "accuracy", "outer_cv": 3, "progress": True}
    batch = jaxreg.cross_validate(X, y, batch_axis=0, **options)
    assert "/5 [" in (bar := capsys.readouterr().err) and "data set" in bar
    assert batch.test_score.shape == batch.test_loss.shape == (5, 3)
    frame = batch.to_frame()
    assert frame.data_set.tolist() == list(range(5))
    assert frame.test_score.tolist() == pytest.approx(batch.test_score.mean(axis=1))
    assert batch.plot(Figure().subplots()).lines[0].get_ydata() == pytest.approx(frame.test_score)
    assert repr(pickle.loads(pickle.dumps(batch))) == repr(batch)
    assert repr(batch).startswith("Batch: 5 data sets, each a CrossValidation, logistic")


def test_the_wrong_axes_are_refused():
    X, y, _ = sets_of(9, "linear")
    with pytest.raises(ValueError, match="batch_axis"):
        jaxreg.fit(X, y)
    with pytest.raises(ValueError, match="three axes"):
        jaxreg.fit(X[0], y, batch_axis=0)
    with pytest.raises(ValueError, match="must be 0, 1 or 2"):
        jaxreg.fit(X, y, batch_axis=3)
    with pytest.raises(ValueError, match="120 data sets of 5 rows × 5 features, but y has 120"):
        jaxreg.fit(X, y, batch_axis=1)
    with pytest.raises(ValueError, match="X has 4 data sets"):
        jaxreg.fit(X, y, batch_axis=0).predict(X[1:])


@pytest.mark.parametrize("call", [jaxreg.fit, jaxreg.sweep, jaxreg.cross_validate])
def test_it_saves_in_one_file_whose_members_do_not_grow_in_number(call, tmp_path):
    X, y, _ = sets_of(10, "softmax")
    for count in (2, 5):
        batch = call(X[:count], y, family="softmax", standardize=True, batch_axis=0)
        jaxreg.save(batch, tmp_path / f"{count}.npz")
    loaded = jaxreg.load(tmp_path / "5.npz")
    for ours, theirs in zip(loaded, batch, strict=True):
        assert ours.to_frame().equals(theirs.to_frame())
    assert len(np.load(tmp_path / "2.npz").files) == len(np.load(tmp_path / "5.npz").files)
