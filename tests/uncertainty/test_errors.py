import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import make_data
from scipy import sparse, stats
from scipy.linalg import block_diag, sqrtm

import jaxreg

M, N = 60, 4
RNG = np.random.default_rng(1)
WEIGHT = RNG.uniform(0.2, 3, M)
GROUPS = RNG.integers(12, size=M)
OFFSET = np.sin(np.arange(M * 3.0)).reshape(M, 3)
FAMILIES = ["linear", "logistic", "softmax", "poisson"]
KINDS = ["model", "sandwich"]


def errors_of(X, y, lam, kind="sandwich", family="linear", data=None, fit=None, **arguments):
    model = jaxreg.fit(X, y, lam, family=family, **(data or {}), **(fit or {}))
    return jaxreg.standard_errors(model, X, y, kind=kind, **(data or {}), **arguments)


def stacked(errors):
    return np.concatenate([[errors.intercept], errors.coef])


def by_hand(X, y, lam, family, kind, groups=None, shrinkage=True, **options):
    """The covariance of [intercept, *coef], from hand-derived derivatives in X's own units."""
    coef, intercept = reference.solve(X, y, lam, family, **options)
    m, w = len(X), options.get("sample_weight", np.ones(len(X)))
    factor = np.asarray(options.get("penalty_factor", np.ones(X.shape[1])), float)
    if options.get("standardize"):
        factor = factor * np.cov(X.T, aweights=w, ddof=0).diagonal()
    eta = (X @ coef + intercept).reshape(m, -1) + options.get("offset", 0)
    slope, curvature = reference.derivatives(family, eta, y)
    A, classes = np.c_[np.full(m, float(options.get("fit_intercept", True))), X], eta.shape[1]
    size, dispersion = A.shape[1] * classes, 1

    def hessian(rows):
        own = np.einsum("i,ij,iab,ik->jakb", w[rows], A[rows], curvature[rows], A[rows])
        return own.reshape(size, size)

    middle = hessian(slice(None))
    ridge = np.kron(np.diag(np.r_[0, lam * factor]), np.eye(classes) - (classes > 1) / classes)
    bread = np.linalg.pinv(middle + ridge, rcond=1e-11, hermitian=True)
    if family == "linear":
        residual = (np.eye(m) - A @ bread @ A.T * w)[np.ix_(w > 0, w > 0)]
        dispersion = w @ slope[:, 0] ** 2 / np.trace(residual @ residual)
    middle *= dispersion
    if kind == "sandwich":
        scores = np.einsum("i,ij,ia->ija", w, A, slope).reshape(m, -1)
        labels = np.arange(m) if groups is None else groups
        own = model = seen = expected = 0
        shifts = []
        for rows in (labels == label for label in np.unique(labels)):
            score, share = scores[rows].sum(axis=0), hessian(rows) @ bread
            raised = np.linalg.solve(sqrtm(np.eye(size) - share).real, score)
            own, model = own + np.outer(raised, raised), model + share @ hessian(rows)
            seen, expected = (
                seen + score @ bread @ score,
                expected + np.trace(share - share @ share),
            )
            for k in range(classes if np.count_nonzero(w[rows]) > 1 else 0):
                s, c = (w * slope[:, k])[rows], (w * curvature[:, k, k])[rows]
                u = np.einsum("i,ij,ia->ja", w[rows], A[rows], curvature[rows, k]).ravel()
                move = half(hessian(rows), bread) @ u / np.sqrt(c.sum())
                shifts.append((s, c, 1 - u @ bread @ u / c.sum(), move))
        middle = own + seen / expected * model
        if shifts:
            more = random_intercepts(shifts, bread, seen / expected)
            middle += more * (1 - (classes > 1) / classes)
    return bread @ (middle + shrinkage * dispersion * ridge) @ bread


def half(hessian, bread):
    """The square root of their product."""
    values, vectors = np.linalg.eigh(hessian)
    root = vectors[:, values > 1e-12] * np.sqrt(values[values > 1e-12])
    return root @ sqrtm(root.T @ bread @ root).real @ np.linalg.pinv(root)


def random_intercepts(shifts, bread, scale):
    """From each group's slopes, curvatures, share that the fit leaves, and direction."""
    slopes, curvatures, left, moves = zip(*shifts, strict=True)
    others = np.array([c.sum() - c @ c / c.sum() for c in curvatures])
    within = sum(s @ s for s in slopes) / sum(c.sum() for c in curvatures)
    between = sum((s.sum() ** 2 - s @ s * q) / c.sum() for s, c, q, _ in shifts) / (others @ left)
    sizes = np.array([move @ bread @ move for move in moves])
    amount = max(between, 0) + (within - scale) / np.average(others, weights=sizes)
    return max(amount, 0) * (np.transpose(moves) * others) @ moves


def assert_covariance(errors, expected):
    scale = np.sqrt(expected.diagonal())
    assert_allclose(stacked(errors).ravel(), scale, rtol=1e-5, atol=1e-12)
    if errors.covariance is not None:
        difference = errors.covariance.reshape(expected.shape) - expected
        assert np.all(np.abs(difference) <= 1e-5 * np.outer(scale, scale) + 1e-20)


PEERS = [("linear", sm.OLS), ("logistic", sm.Logit), ("poisson", sm.Poisson)]


@pytest.mark.parametrize("family, peer", PEERS)
def test_without_a_penalty_the_models_are_statsmodels(family, peer):
    X, y = make_data(family, M, N)
    expected = peer(y, sm.add_constant(X)).fit(disp=0)
    errors = errors_of(X, y, 0, "model", family, keep_covariance=True)
    assert_covariance(errors, expected.cov_params())
    ends = np.c_[errors.intercept_interval(0.9), errors.interval(0.9)]
    assert_allclose(ends.T, expected.conf_int(0.1), atol=1e-5)
    assert errors.degrees_of_freedom == pytest.approx(N + 1)


@pytest.mark.parametrize("family, peer", [*PEERS, ("softmax", sm.MNLogit)])
def test_with_little_leverage_the_sandwich_is_statsmodels(family, peer):
    X, y = make_data(family, 3000, N)
    expected = peer(y, sm.add_constant(X)).fit(cov_type="HC0", disp=0).bse
    errors = errors_of(X, y, 0, family=family, keep_covariance=True)
    found = contrasts(errors) if family == "softmax" else stacked(errors)
    assert np.all(found > expected) and np.all(found < 1.02 * expected)


def contrasts(errors):
    rows = np.array([[-1, 1, 0], [-1, 0, 1]])
    return np.sqrt(np.einsum("ca,jajb,cb->jc", rows, errors.covariance, rows))


def test_softmax_contrasts_are_statsmodels():
    X, y = make_data("softmax", M, N)
    expected = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0).bse
    errors = errors_of(X, y, 0, "model", "softmax", keep_covariance=True)
    assert_allclose(contrasts(errors), expected, rtol=1e-5)


def test_weights_are_statsmodels_and_groups_take_students_t():
    X, y = make_data("linear", M, N)
    peer, data = sm.WLS(y, sm.add_constant(X), WEIGHT), {"sample_weight": WEIGHT}
    errors = errors_of(X, y, 0, "model", data=data)
    assert_allclose(stacked(errors), peer.fit().bse)
    assert errors.dispersion == pytest.approx(peer.fit().scale)
    rows = errors_of(X, y, 0, data=data)
    assert_allclose(stacked(rows), peer.fit(cov_type="HC3").bse, rtol=0.06)
    assert_allclose(errors_of(X, y, 0, data=data, groups=np.arange(M)).coef, rows.coef)
    errors = errors_of(X, y, 0, data=data, groups=GROUPS)
    assert_allclose(errors.interval()[1], errors.fit.coef + stats.t.ppf(0.975, 11) * errors.coef)


@pytest.mark.parametrize(
    "kind, groups", [("model", None), ("sandwich", None), ("sandwich", GROUPS)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_penalty_and_every_option_enter_the_formula(family, kind, groups):
    X, y = make_data(family, M, N)
    X = X * [1, 10, 0.1, 3]
    data = {
        "sample_weight": WEIGHT * (np.arange(M) % 11 != 10),
        "offset": OFFSET if family == "softmax" else OFFSET[:, :1],
    }
    fit = {"penalty_factor": [0, 1, 2, 0.5], "standardize": True}
    errors = errors_of(X, y, 9.0, kind, family, data, fit, groups=groups, keep_covariance=True)
    assert_covariance(errors, by_hand(X, y, 9.0, family, kind, groups, **data, **fit))
    alone = errors_of(X, y, 9.0, kind, family, data, fit, groups=groups, shrinkage=False)
    assert_covariance(alone, by_hand(X, y, 9.0, family, kind, groups, False, **data, **fit))
    assert errors.covariance.shape == 2 * stacked(errors).shape
    assert_allclose(errors.degrees_of_freedom, jaxreg.degrees_of_freedom(errors.fit, X, y, **data))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("shape, intercept", [((24, 40), True), ((M, N + 1), False)])
def test_wide_data_and_no_intercept(shape, intercept, family, kind):
    X, y = make_data(family, *shape)
    errors = errors_of(X, y, 60.0, kind, family, fit={"fit_intercept": intercept})
    assert_covariance(errors, by_hand(X, y, 60.0, family, kind, fit_intercept=intercept))


@pytest.mark.parametrize(
    "kind, groups", [("model", None), ("sandwich", None), ("sandwich", GROUPS)]
)
def test_each_target_has_its_own_errors(kind, groups):
    X, y = make_data("linear", M, N, targets=3)
    lams, data = [5.0, 0.0, 5.0], {"offset": OFFSET}
    errors = errors_of(X, y, lams, kind, data=data, groups=groups, keep_covariance=True)
    assert errors.interval().shape == (2, N, 3)
    for t, lam in enumerate(lams):
        expected = by_hand(X, y[:, t], lam, "linear", kind, groups, offset=OFFSET[:, [t]])
        assert_allclose(errors.covariance[..., t], expected, atol=1e-9)
        assert_allclose(stacked(errors)[:, t] ** 2, expected.diagonal())


@pytest.mark.parametrize("kept", [0, 1 << 20], ids=["variances", "covariance"])
@pytest.mark.parametrize("form", ["dense", "sparse", "matrix", "standardized"])
@pytest.mark.parametrize("family", ["linear", "softmax"])
def test_wide_data_has_the_prior_where_no_row_varies(family, form, kept, monkeypatch):
    monkeypatch.setattr("jaxreg.uncertainty.errors.KEPT", kept)
    X, y = make_data(family, 24, 40)
    X, factor = (
        np.c_[X * (X > -0.5) + 3 * (np.arange(40) < 3), np.zeros(24)],
        np.arange(41) % 20 / 9,
    )
    options = {"penalty_factor": factor, "standardize": form == "standardized"}
    X = X[:, :40] if options["standardize"] else X
    options["penalty_factor"] = factor = np.r_[factor[:40], 1][: X.shape[1]]
    expected = by_hand(X, y, 60.0, family, "model", **options)
    if form == "matrix":  # The same model in turned columns.
        turn = np.linalg.qr(RNG.normal(size=(41, 41)))[0]
        X, options = X @ turn, {"penalty_matrix": (turn.T * factor) @ turn}
        whole = np.kron(block_diag(1, turn), np.eye(len(expected) // 42))
        expected = whole.T @ expected @ whole
    errors = errors_of(
        sparse.csr_array(X) if form == "sparse" else X, y, 60.0, "model", family, fit=options
    )
    assert_covariance(errors, expected)


def test_tuned_targets_have_their_own_penalties():
    X, y = make_data("linear", M, N, targets=2)
    tuned = jaxreg.tune_penalties(X, y, [0, 0, 1, 1])
    with pytest.warns(UserWarning, match="shrunk the columns of 0 "):
        errors = jaxreg.standard_errors(tuned, X, y, kind="model")
    counts = jaxreg.degrees_of_freedom(tuned, X, y)
    for t in range(2):
        factor = tuned.lams[tuned.membership, t]
        alone = errors_of(X, y[:, t], 1, "model", fit={"penalty_factor": factor})
        assert_allclose(errors.coef[:, t], alone.coef, rtol=1e-5)
        assert counts[t] == pytest.approx(alone.degrees_of_freedom)


@pytest.mark.filterwarnings("ignore:X has levels")
@pytest.mark.parametrize("family", ["linear", "logistic", "softmax"])
def test_an_unseen_level_is_like_a_declared_one_without_rows(family):
    X, y = make_data(family, M, 1)
    table = pd.DataFrame({"x": X[:, 0], "c": np.resize(list("abc"), M)})
    new = pd.DataFrame({"x": [2.0, -1], "c": ["d", "a"]})
    fit = {"terms": [jaxreg.Interaction("c", "x")], "penalty_factor": {"c": 3, "c:x": 0.5}}
    unseen, declared = (
        errors_of(own, y, 2.0, family=family, fit=fit).interval_at(new)
        for own in (table, table.astype({"c": pd.CategoricalDtype(list("abcd"))}))
    )
    assert_allclose(unseen, declared, rtol=1e-5)


def test_the_slope_beside_subjects_effects_is_lme4s(read):
    table = read("real/sleepstudy.csv")
    X, y = table[["Days", "Subject"]].astype({"Subject": "category"}), table.Reaction
    factors = {"Days": 0, "Subject": 1.041453, "Subject:Days": 18.2268}
    fit = jaxreg.fit(X, y, terms=[jaxreg.Interaction("Subject", "Days")], penalty_factor=factors)
    assert jaxreg.standard_errors(fit, X, y, kind="model").coef[0] == pytest.approx(1.5596, 0.03)
    for groups in (None, table.Subject):
        assert 1.4 < jaxreg.standard_errors(fit, X, y, groups=groups).coef[0] < 2.3


def test_class_weights_are_each_targets_row_weights():
    X, y = make_data("logistic", M, N, targets=2)
    errors = errors_of(X, y, 3.0, family="logistic", fit={"class_weight": "balanced"})
    for t in range(2):
        weight = (M / 2 / np.bincount(y[:, t]))[y[:, t]]
        expected = by_hand(X, y[:, t], 3.0, "logistic", "sandwich", sample_weight=weight)
        assert_allclose(stacked(errors)[:, t] ** 2, expected.diagonal(), rtol=1e-5)
    with pytest.raises(ValueError, match="class_weight.*Use kind='sandwich'"):
        jaxreg.standard_errors(errors.fit, X, y, kind="model")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["linear", "softmax"])
def test_frequency_weights_are_repeated_rows(family, kind):
    X, y = make_data(family, M, N)
    counts = np.arange(M) % 3
    rows = np.repeat(np.arange(M), counts)
    data = {"sample_weight": counts, "offset": 0 * OFFSET if family == "softmax" else None}
    errors = errors_of(X, y, 3.0, kind, family, data, frequency_weights=True)
    assert_covariance(errors, by_hand(X[rows], y[rows], 3.0, family, kind))


def test_a_family_of_the_users_own():
    X, y = make_data("poisson", M, N)
    family = jaxreg.Family(lambda eta, y: jnp.exp(eta) - y * eta, jnp.exp)
    for kind in KINDS:
        assert_covariance(errors_of(X, y, 3.0, kind, family), by_hand(X, y, 3.0, "poisson", kind))


def test_they_are_the_spread_of_a_ridge_fit_over_new_noise():
    X, _ = make_data("linear", 200, N)
    rng = np.random.default_rng(0)
    y = 0.1 * X[:, :1] + rng.standard_normal((200, 2000))
    for kind in KINDS:
        errors = errors_of(X, y, 200.0, kind, shrinkage=False)
        assert_allclose(errors.coef.mean(axis=1), errors.fit.coef.std(axis=1), rtol=0.06)
    unequal = errors_of(X, y * np.abs(X[:, :1] - X[:, 0].mean()), 200.0, shrinkage=False)
    assert_allclose(unequal.coef.mean(axis=1), unequal.fit.coef.std(axis=1), rtol=0.06)


@pytest.mark.parametrize("dtype, rtol", [(np.float64, 1e-6), (np.float32, 2e-3)])
def test_a_large_mean_changes_nothing_and_a_constant_column_has_its_prior(dtype, rtol):
    X, y = make_data("linear", M, N)
    X = np.round(X * 16) / 16
    moved = errors_of(np.c_[X[:, 1:] + 10_000, np.full(M, 7)].astype(dtype), y, 2.0)
    expected = by_hand(np.c_[X[:, 1:], np.full(M, 7)], y, 2.0, "linear", "sandwich").diagonal()[1:]
    assert moved.coef.dtype == dtype
    assert_allclose(moved.coef, np.sqrt(expected), rtol=rtol)


def test_duplicate_columns_share_their_error():
    X, y = make_data("linear", M, N)
    single = errors_of(X[:, :3], y, 0, "model").coef * [0.5, 1, 1]
    X[:, 3] = X[:, 0]
    assert_allclose(
        errors_of(X, y, 1e-9, "model", shrinkage=False).coef, single[[0, 1, 2, 0]], rtol=1e-6
    )
    errors = errors_of(X, y, 1e-9, "model")  # Only the prior bounds their difference.
    assert_allclose(errors.coef[[0, 3]], np.sqrt(errors.dispersion / 2e-9), rtol=1e-5)
    assert_allclose(errors.coef[1:3], single[1:], rtol=1e-5)
    with pytest.warns(UserWarning, match="rank-deficient"):
        model = jaxreg.fit(X, y, 0)
    with pytest.warns(UserWarning, match="errors of the solution of minimum norm"):
        errors = jaxreg.standard_errors(model, X, y, kind="model")
    assert_allclose(errors.coef, single[[0, 1, 2, 0]])


def test_columns_are_matched_by_name():
    X, y = make_data("linear", M, N)
    frame = pd.DataFrame(X, columns=list("abcd"))
    errors = jaxreg.standard_errors(jaxreg.fit(frame, y), frame[list("dcba")], y)
    assert_allclose(errors.coef, errors_of(X, y, 1.0).coef)


def test_a_small_budget_changes_no_answer_or_is_refused():
    budget, rows = 3e6, 3000
    X, y = make_data("linear", rows, 100)
    groups = np.minimum(np.arange(rows) % 1000, 700)  # One group spans several blocks.
    model = jaxreg.fit(X, y, 5.0)
    for labels in (None, groups):
        errors = jaxreg.standard_errors(model, X, y, groups=labels, memory=budget)
        assert_covariance(errors, by_hand(X, y, 5.0, "linear", "sandwich", labels))
    with pytest.raises(ValueError, match="Raise memory="):
        jaxreg.standard_errors(model, X, y, memory=budget / 3)


def test_wide_data_needs_no_matrix_of_features_by_features():
    X, y = make_data("linear", 24, 4000)
    model = jaxreg.fit(X, y, 1e4)
    tracemalloc.start()
    errors = jaxreg.standard_errors(model, X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.all(errors.coef > 0) and peak < 8 * 4000**2 / 8


def test_a_fit_through_every_row_is_refused():
    X, y = make_data("linear", 24, 40)
    with pytest.raises(ValueError, match="passes through every row"):
        errors_of(X[:5, :4], y[:5], 0, "model")


def test_a_target_that_did_not_converge_has_no_errors():
    X, y = make_data("logistic", M, N, targets=2)
    y[:, 1] = 0
    with pytest.warns(jaxreg.ConvergenceWarning):
        model = jaxreg.fit(X, y, family="logistic")
    with pytest.warns(jaxreg.ConvergenceWarning, match="for target 1, so those .* are NaN"):
        errors = jaxreg.standard_errors(model, X, y)
    assert np.isnan(errors.coef[:, 1]).all() and np.isfinite(errors.coef[:, 0]).all()
    with pytest.warns(jaxreg.ConvergenceWarning):
        model = jaxreg.fit(X, X[:, 0] > X[:, 0].mean(), 0, family="logistic")
    with pytest.raises(ValueError, match="did not converge"):
        jaxreg.standard_errors(model, X, X[:, 0] > X[:, 0].mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_other_data_than_was_fitted_is_refused(family):
    X, y = make_data(family, M, N)
    offset = OFFSET if family == "softmax" else OFFSET[:, 0]
    data = {"X": X, "y": y, "sample_weight": WEIGHT, "offset": offset}
    model = jaxreg.fit(**data, family=family)
    for wrong in ({"sample_weight": None}, {"y": y[::-1]}, {"X": 2 * X}, {"offset": 0}):
        with pytest.raises(ValueError, match="not the minimum for this data"):
            jaxreg.standard_errors(model, **data | wrong)
    with pytest.raises(ValueError, match="fitted with an offset"):
        jaxreg.standard_errors(model, X, y, sample_weight=WEIGHT)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"fit": None}, TypeError, "must be a jaxreg.Fit, not NoneType"),
        ({"kind": "HC3"}, ValueError, "kind must be 'sandwich' or 'model'"),
        ({"kind": "model", "groups": GROUPS}, ValueError, "assumes independent rows"),
        ({"groups": [0, 1]}, ValueError, "groups has 2 rows but X has 60"),
        ({"groups": np.zeros(M)}, ValueError, "only one group"),
        ({"X": np.ones((M, 2))}, ValueError, "X has 2 features, but the fit has 4"),
        ({"y": np.ones((M, 2))}, ValueError, "other targets or classes"),
        ({"keep_covariance": "yes"}, TypeError, "keep_covariance must be True or False"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    X, y = make_data("linear", M, N)
    with pytest.raises(error, match=message):
        jaxreg.standard_errors(**{"fit": jaxreg.fit(X, y), "X": X, "y": y} | arguments)


def test_a_loss_whose_dispersion_is_not_1_gets_the_estimate_and_says_so():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    y = rng.gamma(0.2, 5 * np.exp(X @ [0.3, 0, -0.2]))
    gamma = jaxreg.Family(lambda eta, y: y * jnp.exp(-eta) + eta, jnp.exp)
    with pytest.warns(UserWarning, match="dispersion of 1, but the data shows"):
        errors = jaxreg.standard_errors(jaxreg.fit(X, y, 0, family=gamma), X, y, kind="model")
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Gamma(sm.families.links.Log()))
    peer = peer.fit(method="newton")  # which takes the observed Hessian, as jaxreg does
    assert errors.dispersion == pytest.approx(peer.scale, rel=1e-5)
    assert_allclose(errors.coef, peer.bse[1:], rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("intercept", [True, False])
def test_a_model_that_was_shrunk_to_a_constant_says_that_its_intervals_are_narrow(
    family, intercept
):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(M, N)), rng.integers(3 if family == "softmax" else 2, size=M)
    options = {"family": family, "fit": {"fit_intercept": intercept}}
    with pytest.warns(UserWarning, match="shrunk the columns to almost nothing"):
        errors_of(X, y, 1e5, **options)
    # Any other warning fails a test.
    errors_of(X, y, 1e5, shrinkage=False, **options)
    errors_of(X, y, 10, **options)


def test_the_target_that_was_shrunk_to_a_constant_is_named():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(M, N)), pd.DataFrame(rng.normal(size=(M, 2)), columns=["a", "b"])
    with pytest.warns(UserWarning, match="columns, for target 'b', to almost nothing"):
        errors_of(X, y, [1, 1e5])


def test_targets_are_matched_by_name():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(M, N)), pd.DataFrame(rng.poisson([1, 9], (M, 2)), columns=["a", "b"])
    fit = jaxreg.fit(X, y, family=jaxreg.NegativeBinomial([0.2, 1.0]))
    for found in jaxreg.degrees_of_freedom, lambda *data: jaxreg.standard_errors(*data).coef:
        assert_allclose(found(fit, X, y[["b", "a"]]), found(fit, X, y))
