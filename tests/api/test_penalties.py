"""Penalty matrices, kernels, and λ as degrees of freedom or a fraction."""

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from samples import (
    LAMS,
    any_best_lam,
    assert_solves,
    each_family,
    each_shape,
    options,
    pairs_of,
    sample,
    thirds,
)
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import ShuffleSplit, cross_val_predict

import jaxreg
from jaxreg import difference_penalty, estimators

pytestmark = any_best_lam
X_A, Y_A = np.arange(4.0)[:, None], [1, 3, 2, 6]


def test_the_known_answers(x64):
    X, matrix = np.c_[X_A, X_A**2], [[1, -1], [-1, 1]]
    fit, expected = (
        jaxreg.fit(X, Y_A, 2, penalty_matrix=matrix),
        [1.23404255, 0.30851064, 0.37234043],
    )
    assert_allclose([fit.intercept, *fit.coef], expected, atol=1e-8)
    assert_allclose(jaxreg.normal_equation(X, Y_A, 2, penalty_matrix=matrix), expected, atol=1e-8)
    assert (
        np.abs(jax.grad(jaxreg.cost)(np.array(expected), X, Y_A, 2, penalty_matrix=matrix)).max()
        < 1e-6
    )
    fit = jaxreg.fit(X_A, Y_A, 2, kernel="rbf", kernel_options={"gamma": 0.5})
    assert_allclose([fit.intercept, *fit.predict([[1.5]])], [3.05798913, 2.84067146])


def test_a_difference_penalty_sums_the_squared_differences_along_each_axis():
    grid = np.random.default_rng(0).normal(size=(4, 2, 5))
    for order in (1, 2):
        expected = sum((np.diff(grid, order, axis) ** 2).sum() for axis in range(3))
        assert grid.ravel() @ difference_penalty(grid.shape, order) @ grid.ravel() == pytest.approx(
            expected
        )


@each_family
@each_shape
@pytest.mark.parametrize("standardize", [False, True])
def test_a_singular_matrix_gives_the_reference_answer(family, shape, standardize):
    X, y = sample(family, shape)
    n, given = (
        X.shape[1],
        options(family, X, "sample_weight", "offset") | {"standardize": standardize},
    )
    # Two blocks, and a feature on its own.
    matrix = sparse.block_diag([difference_penalty(n - 3, 1), [[2, 1], [1, 2]], [[3]]])
    sweep = jaxreg.sweep(X + 100, y, LAMS[1:], family=family, penalty_matrix=matrix, **given)
    assert_solves(sweep, X + 100, y, family, penalty_matrix=matrix.toarray(), **given)


def test_the_null_space_is_free():
    X, y = sample("linear")
    line = np.c_[np.ones(5), np.arange(5)]
    fit = jaxreg.fit(X, y, 1e13, penalty_matrix=difference_penalty(5))
    assert fit.converged
    assert_allclose(fit.coef, line @ reference.solve(X @ line, y, 0)[0], rtol=1e-7)


def test_a_free_direction_in_which_x_does_not_vary_is_not_fitted():
    X, y = np.eye(5)[np.arange(60) % 5], sample("linear")[1]
    with pytest.warns(UserWarning, match="rank-deficient"):
        fit = jaxreg.fit(X, y, penalty_matrix=difference_penalty(5, 1))
    matrix = difference_penalty(5, 1).toarray() + 1
    assert_allclose(fit.coef, reference.solve(X, y, 1, penalty_matrix=matrix)[0], atol=1e-9)


@pytest.mark.parametrize("family", ["linear", "poisson"])
def test_every_function_takes_a_matrix(family, tmp_path):
    """With P = RᵀR, the model is plain ridge on X·R⁻¹."""
    X, y = sample(family)
    root = sparse.block_diag([[[2, 1], [0, 1]], np.triu(np.ones((3, 3)))]).toarray()
    back = np.linalg.inv(root)

    def results(X, back, **given):
        fit = jaxreg.fit(X, y, family=family, **given)
        jaxreg.save(fit, tmp_path / "fit")
        fit, given = jaxreg.load(tmp_path / "fit"), given | {"family": family}
        tuned = jaxreg.tune_penalties(X, y, [0, 0, 1, 1, 1], **given)
        return (
            jaxreg.cross_validate(X, y, LAMS, **given).loss,
            jaxreg.cross_validate(X, y, LAMS, cv="alo", **given).mean_loss,
            jaxreg.degrees_of_freedom(fit, X, y),
            jaxreg.standard_errors(fit, X, y).interval_at(X),
            jaxreg.bootstrap(X, y, 1.0, draws=3, **given).coef @ back.T,
            jaxreg.permutation_test(X, y, LAMS, permutations=2, **given).null_scores,
            tuned.mean_loss,
            jaxreg.standard_errors(tuned.best, X, y).degrees_of_freedom / 1e3,
        )

    found = results(X, np.eye(5), penalty_matrix=sparse.csr_array(root.T @ root))
    for ours, expected in zip(found, results(X @ back, back), strict=True):
        assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="links features of different groups"):
        jaxreg.tune_penalties(X, y, [0, 1, 1, 1, 1], penalty_matrix=root.T @ root)


def test_solve_is_differentiable_in_the_matrix_even_at_repeated_eigenvalues(x64):
    (X, y), rng = sample("logistic"), np.random.default_rng(0)
    matrix, change = np.diag([1.0, 1, 1, 0, 0]), np.cov(rng.normal(size=(5, 9)))
    solve = lambda matrix: jaxreg.solve(X, y, 3.0, family="logistic", penalty_matrix=matrix)  # noqa: E731
    theta, slope = jax.jit(lambda matrix: jax.jvp(solve, (matrix,), (change,)))(matrix)
    less, same, more = (
        reference.solve(X, y, 3, "logistic", penalty_matrix=matrix + h * change)[0]
        for h in (-1e-4, 0, 1e-4)
    )
    assert_allclose(theta[1:], same, atol=1e-7)
    assert_allclose(slope[1:], (more - less) / 2e-4, atol=1e-6)


@pytest.mark.parametrize("call", [jaxreg.fit, jaxreg.solve, jaxreg.normal_equation])
@pytest.mark.parametrize(
    "matrix, message",
    [
        (np.eye(3), r"shape \(3, 3\).*2 features"),
        ([[1, 1], [0, 1]], r"symmetric.*\[0, 1\]"),
        ([[1, 2], [2, 1]], "semi-definite.*-1"),
        (sparse.diags_array([1.0, -1]), "semi-definite"),
        ([[1, np.nan], [np.nan, 1]], "finite"),
    ],
    ids=["size", "asymmetric", "indefinite", "negative", "nan"],
)
def test_a_bad_matrix_is_refused(call, matrix, message):
    with pytest.raises(ValueError, match=f"penalty_matrix.*{message}"):
        call(np.c_[X_A, X_A**2], Y_A, 1, penalty_matrix=matrix)


def test_a_matrix_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="links 20,000 features.*10,000"):
        jaxreg.fit(sparse.eye_array(4, 20_000), Y_A, penalty_matrix=difference_penalty(20_000))


def root_of(kernel):
    values, vectors = np.linalg.eigh(kernel)
    return vectors[:, values > 1e-10] * np.sqrt(values[values > 1e-10])


@each_family
@pytest.mark.parametrize("kernel, given", [("rbf", {"gamma": 0.1}), ("polynomial", {"degree": 2})])
def test_a_kernel_is_ridge_on_its_root(family, kernel, given):
    X, y = sample(family)
    rows, matrix = (
        options(family, X, "sample_weight", "offset"),
        pairwise_kernels(X, metric=kernel, **given),
    )
    rows["sample_weight"][-3:] = 0
    result = jaxreg.cross_validate(
        X, y, LAMS[:2], cv=thirds(X), family=family, kernel=kernel, kernel_options=given, **rows
    )
    expected = reference.fold_losses(
        root_of(matrix), y, LAMS[:2], pairs_of(thirds(X)), family, **rows
    )
    assert result.converged.all() and result.sweep.converged.all()
    assert_allclose(result.loss, expected, rtol=1e-5)
    eta = reference.predictor(
        root_of(matrix), reference.solve(root_of(matrix), y, 1, family, **rows), rows["offset"]
    )
    assert_allclose(result.sweep[1].decision_function(X, offset=rows["offset"]), eta, atol=1e-5)
    # At the minimum, each row's amount balances its slope.
    slope = reference.derivatives(family, eta.reshape(60, -1), y)[0]
    assert_allclose(
        result.sweep[1].coef.reshape(60, -1), -rows["sample_weight"][:, None] * slope, atol=1e-4
    )


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_without_an_intercept_it_is_scikit_learns_and_a_file_predicts_new_rows(hold, tmp_path):
    (X, Y), new = sample("linear", targets=2), sample("linear", seed=1)[0]
    jaxreg.save(
        jaxreg.fit(hold(X), Y, [0.1, 3], kernel="laplacian", fit_intercept=False), tmp_path / "fit"
    )
    fit, peer = (
        jaxreg.load(tmp_path / "fit"),
        KernelRidge(np.array([0.1, 3]), kernel="laplacian").fit(X, Y),
    )
    assert_allclose(fit.coef, peer.dual_coef_, atol=1e-9)
    assert_allclose(fit.predict(hold(new)), peer.predict(new), atol=1e-9)


@pytest.mark.parametrize("cv", ["loo", 4, ShuffleSplit(3, random_state=0)], ids=str)
def test_a_precomputed_kernel_has_the_losses_and_predictions_of_its_root(cv):
    X, Y = sample("linear", targets=2)
    matrix, given = pairwise_kernels(X, metric="rbf"), {"cv": cv, "keep_predictions": True}
    found = jaxreg.cross_validate(matrix, Y, LAMS, kernel="precomputed", **given)
    expected = jaxreg.cross_validate(root_of(matrix), Y, LAMS, **given)
    assert_allclose(found.mean_loss, expected.mean_loss, rtol=1e-8)
    assert_allclose(found.predictions, expected.predictions, atol=1e-8)
    assert_allclose(found.best.predict(matrix[:7]), expected.best.predict(root_of(matrix)[:7]))
    assert_allclose(
        *(
            jaxreg.degrees_of_freedom(r.sweep, x, Y)
            for r, x in ((found, matrix), (expected, root_of(matrix)))
        )
    )


@pytest.mark.parametrize("family", ["linear", "logistic"])
def test_a_kernel_search_on_a_standardized_table(family):
    X, y = sample(family)
    table, scaled = (
        pd.DataFrame(X * 50).assign(c=list("ab") * 30),
        (X - X.mean(axis=0)) / X.std(axis=0),
    )
    found = jaxreg.cross_validate(table, y, family=family, kernel="rbf", standardize=True)
    features = np.c_[scaled, np.tile(np.eye(2), (30, 1))]
    expected = jaxreg.cross_validate(features, y, found.lams, family=family, kernel="rbf")
    assert found.best_lam == expected.best_lam and "rbf kernel of 60 rows" in repr(found)
    assert_allclose(found.mean_loss, expected.mean_loss, rtol=2e-4)
    assert_allclose(
        found.best.decision_function(table), expected.best.decision_function(features), atol=1e-5
    )


@pytest.mark.parametrize(
    "given, message",
    [
        ({"kernel": "gauss"}, "one of .*'rbf'"),
        ({"kernel": "rbf", "kernel_options": {"sigma": 1}}, "'sigma'.*takes 'gamma'"),
        ({"kernel": "sigmoid"}, "indefinite"),
        ({"kernel": "precomputed"}, "square"),
        ({"kernel": "precomputed", "X": np.triu(np.ones((60, 60)))}, "symmetric"),
        ({"kernel": "rbf", "memory": 2e5}, "A kernel of 60 rows needs .*Nystroem"),
        ({"kernel": "rbf", "penalty_factor": np.ones(5)}, "each define the penalty"),
        ({"kernel_options": {"gamma": 1}}, "no effect without kernel"),
        ({"df": 1}, "above 1 and at most 6"),
        ({"df": 6.5}, "above 1 and at most 6"),
        ({"fraction": 0}, "above 0"),
        ({"df": 3, "lam": 1.0}, "Give one"),
        ({"df": 3, "family": "poisson", "y": np.ones(60)}, "linear family"),
    ],
)
def test_a_bad_kernel_or_unit_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(**dict(zip("Xy", sample("linear"), strict=True)) | given)


@each_shape
def test_df_is_the_trace_of_the_hat_matrix_and_fraction_a_share_of_the_least_norm(shape):
    X, Y = sample("linear", shape, targets=2)
    centred = X - X.mean(axis=0)
    fit, values = jaxreg.fit(X, Y, df=[2.5, 5]), np.linalg.svd(centred)[1] ** 2
    assert_allclose(1 + (values / (values + fit.lam[:, None])).sum(axis=1), [2.5, 5])
    fit, least = jaxreg.fit(X, Y, fraction=0.3), np.linalg.lstsq(centred, Y - Y.mean(axis=0))[0]
    assert_allclose(np.linalg.norm(fit.coef, axis=0), 0.3 * np.linalg.norm(least, axis=0))
    assert fit.lam.shape == (2,)


@pytest.mark.parametrize(
    "given",
    [{"standardize": True}, {"penalty_matrix": difference_penalty(5)}, {"kernel": "rbf"}],
    ids=lambda given: next(iter(given)),
)
def test_df_is_what_degrees_of_freedom_counts(given):
    X, y = sample("linear")
    assert jaxreg.degrees_of_freedom(jaxreg.fit(X, y, df=4, **given), X, y) == pytest.approx(4)


def test_a_kernel_made_in_float32_is_not_indefinite_and_scikit_learn_can_split_it():
    X, y = sample("linear")
    matrix = (X.astype(np.float32) @ X.astype(np.float32).T).astype(float)
    assert np.linalg.eigvalsh(matrix)[0] < -1e-7
    found = cross_val_predict(estimators.KernelRidge(kernel="precomputed"), matrix, y)
    assert_allclose(found, cross_val_predict(estimators.Ridge(), X, y), atol=1e-4)


@pytest.mark.parametrize("family", ["logistic", "gamma"])
def test_without_an_intercept_the_amounts_balance_the_slopes(family):
    X, y = sample(family)
    fit = jaxreg.fit(X, y, 0.5, family=family, kernel="rbf", fit_intercept=False, tol=1e-9)
    eta = pairwise_kernels(X, metric="rbf") @ fit.coef
    assert_allclose(
        0.5 * fit.coef, -reference.derivatives(family, eta[:, None], y)[0][:, 0], atol=1e-6
    )


def test_a_frame_as_the_penalty_matrix_goes_by_its_names():
    X, y = pd.DataFrame(np.c_[X_A, X_A**2, X_A**3], columns=list("abc")), Y_A
    matrix = pd.DataFrame([[9.0, 1, 0], [1, 2, 0], [0, 0, 4]], X.columns, X.columns)
    expected = jaxreg.fit(X, y, penalty_matrix=matrix.to_numpy()).coef
    for given in (
        matrix.loc[list("cab"), list("bca")],
        matrix.iloc[::-1, ::-1].reset_index(drop=True),
    ):
        assert_allclose(jaxreg.fit(X, y, penalty_matrix=given).coef, expected)
    with pytest.raises(ValueError, match="penalty_matrix names 'z'"):
        jaxreg.fit(X, y, penalty_matrix=matrix.rename(columns={"a": "z"}))


def test_the_rbf_kernel_ignores_a_large_mean():
    model = jaxreg.fit(X_A + 1.7e9, Y_A, 2, kernel="rbf", kernel_options={"gamma": 0.5})
    assert_allclose(model.predict([[1.7e9 + 1.5]]), 2.84067146)


@pytest.mark.parametrize(
    "given", [{"gamma": "scale"}, {"gamma": -1}, {"degree": 2.5}, {"coef0": []}]
)
def test_impossible_kernel_options_are_named(given):
    with pytest.raises(ValueError, match=f"kernel_options: {next(iter(given))} must be"):
        jaxreg.fit(X_A, Y_A, kernel="poly", kernel_options=given)
