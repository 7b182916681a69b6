"""The one Hessian, in each of its forms, against a matrix built by hand."""

import numpy as np
import pytest
import reference
from inside import engine_of
from numpy.testing import assert_allclose

from jaxreg.design.processes import fitting_scope
from jaxreg.engine.hessian import Hessians, MatrixFreeHessian
from jaxreg.engine.lanes import Lanes
from jaxreg.inputs.preparation import prepare


def by_hand(A, eta, ridge):
    curvature = np.exp(eta)
    return A.T * curvature @ A + np.diag(ridge), curvature


@pytest.mark.parametrize("shape", [(60, 5), (24, 40)], ids=["tall", "wide"])
def test_leverages_freedom_and_the_log_determinants_change(shape):
    X, y = reference.make_data("poisson", *shape)
    A, hessians = np.c_[np.ones(len(X)), X], Hessians(prepare(X, y, {"family": "poisson"}))
    ours, theirs = [], []
    for eta in np.random.default_rng(0).normal(size=(2, len(X))):
        matrix, curvature = by_hand(A, eta, np.r_[0, np.full(shape[1], 3.0)])
        leverages = np.vecdot(A, np.linalg.solve(matrix, A.T).T) * curvature
        hessian = hessians.at(eta[None], 0, 3.0)
        assert_allclose(hessians.leverages(eta[None], 0, 3.0), leverages)
        assert hessian.degrees_of_freedom == pytest.approx(leverages.sum())
        whole = hessian.of_loss + np.diag(hessian.ridge)
        assert_allclose(hessian.solve(whole), np.eye(len(whole)), atol=1e-9)
        ours.append(hessian.log_det), theirs.append(np.linalg.slogdet(matrix)[1])
    # The axes change the determinant by a constant factor.
    assert np.diff(ours) == pytest.approx(np.diff(theirs))


def test_the_matrix_free_form_solves_the_same_system():
    X, y = reference.make_data("poisson", 60, 5)
    engine, design = engine_of(X, y, [(np.ones(60),) * 2], family="poisson")
    lanes, A = Lanes(np.zeros(1, int), np.full(1, 3.0)), design.take(np.arange(60))
    theta, vector = np.random.default_rng(0).normal(size=(2, 1, 1, 6)) / 3
    matrix, _ = by_hand(A, A @ theta[0, 0], 3 * engine.problems.factor[0])
    with fitting_scope():
        hessian = MatrixFreeHessian(engine.runner.objective(lanes, False), theta, np.copy)
        found = hessian.solve(vector, 1e-12, 50)
    assert_allclose(found[0, 0], np.linalg.solve(matrix, vector[0, 0]))
