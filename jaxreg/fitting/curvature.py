"""The Hessian at a fitted model, for its degrees of freedom, its errors and its rows' leverages."""

from typing import Any

import numpy as np
from jax import Array
from scipy import linalg

from jaxreg.data.arrays import Host
from jaxreg.data.blocks import Blocks
from jaxreg.families import Likelihood
from jaxreg.fitting.grid import typical_curvature
from jaxreg.fitting.ladder import JOINT_HESSIAN
from jaxreg.fitting.linear import Spectra
from jaxreg.fitting.problem import Problem
from jaxreg.solvers.preconditioners import row_hessians
from jaxreg.solvers.quasi_newton import Rows


def _grams(likelihood: Likelihood, block: Any, rows: Rows, _: Array) -> Array:
    return block.grams(row_hessians(likelihood, rows.offset, rows))


def _quadratic_forms(
    likelihood: Likelihood, block: Any, rows: Rows, root: Array
) -> tuple[Array, ...]:
    eta = rows.offset
    assert eta is not None
    slope, curvature = (
        f(eta, rows.y, rows.weight)[0] for f in (likelihood.slope, likelihood.curvature)
    )
    return (block.predict(root) ** 2).sum(axis=0), slope, curvature


class Curvature:
    """Works in the axes of the data, where wide or collinear columns need no care."""

    def __init__(self, problem: Problem, lams: Host) -> None:
        problem.require_squares("Finding the Hessian")
        size = problem.columns * min(problem.design.shape)
        if problem.columns > 1 and size > JOINT_HESSIAN:
            raise ValueError(
                "This needs softmax's whole Hessian, so classes × features may be at most "
                f"{JOINT_HESSIAN}, but is {size}. For error bars, bootstrap has no such limit."
            )
        # The Hessian, its factor, its inverse and their products.
        problem.budget.require(8 * 8 * size**2, "The Hessian", "or use fewer features")
        self.problem, self.likelihood = problem, problem.likelihood
        self.spectra = Spectra(problem, lams / typical_curvature(problem), 1e-6)
        self.weight = np.zeros(0)

    def _find_axes(self, target: int) -> None:
        """Targets share their axes unless their weights differ."""
        problem = self.problem
        weight = problem.weights(np.ones(problem.rows), [target])[0]
        if not np.array_equal(weight, self.weight):
            self.weight, self.axes = weight, self.spectra.of_all_rows(weight)
            if self.likelihood.name != "linear":
                # The budget planned for a copy in the problem's precision, which may be smaller.
                spare = 8 * np.prod(self.axes.shape) <= problem.budget.memory / 2
                keep = problem.dtype == np.float64 or bool(spare)
                self.data = Blocks(self.axes, np.float64, problem.columns, keep)

    def _rows(self, eta: Host, target: int) -> Rows:
        return Rows(*map(self.data.put, (self.problem.y([target])[0], self.weight, eta)))

    def hessians(self, eta: Host, target: int, lam: float) -> tuple[Host, Host]:
        """That of the loss, and that of the loss and penalty, for η (classes, rows).

        They are in the coordinates of `self.axes`, class by class.
        """
        self._find_axes(target)
        if self.likelihood.name == "linear":
            fit, penalty = np.asarray(self.axes.fit), np.asarray(self.axes.penalty)
            return np.diag(fit), np.diag(fit + lam * penalty)
        rows = self._rows(eta, target)
        grams = np.asarray(self.data.total(_grams, self.likelihood, rows, np.zeros(())))
        classes, width = len(grams), grams.shape[-1]
        fit = grams.transpose(0, 2, 1, 3).reshape(classes * width, -1)
        whole = fit + np.diag(np.tile(lam * np.asarray(self.axes.penalty), classes))
        if classes > 1:  # Charge for the shift common to all classes, which the loss ignores.
            whole += np.kron(np.ones((classes, classes)), np.diag(np.diagonal(whole)[:width]))
        return fit, whole

    def degrees_of_freedom(self, eta: Host, target: int, lam: float) -> float:
        fit, whole = self.hessians(eta, target, lam)
        root = inverse_root(whole)
        return float(((root @ fit) * root).sum())

    def left_out(self, eta: Host, target: int, lam: float) -> Host:
        """Each row's η after one Newton step on the data without that row. Not for linear."""
        root = inverse_root(self.hessians(eta, target, lam)[1])
        reach, slope, curvature = self.data.each(
            _quadratic_forms, self.likelihood, self._rows(eta, target), root
        )
        with np.errstate(all="ignore"):
            return eta + reach * slope / (1 - reach * curvature)


def inverse_root(matrix: Host) -> Host:
    """R with RᵀR = matrix⁻¹, or NaN where the matrix is singular."""
    lower, failed = linalg.lapack.dpotrf(matrix, lower=True)
    return np.full_like(matrix, np.nan) if failed else linalg.lapack.dtrtri(lower, lower=True)[0]
