"""The Hessian at a fitted model, for its degrees of freedom, its errors and its rows' leverages."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.design.passes import Data
from jaxreg.design.spectral import Axes
from jaxreg.engine.grid import typical_curvature
from jaxreg.engine.hessians import joint_hessians, joint_inverse, leverages
from jaxreg.engine.lanes import Loss, hessian_piece
from jaxreg.engine.problem import Problem
from jaxreg.engine.spectra import Spectra
from jaxreg.runtime.arrays import F64, Host, Tensor, weighted
from jaxreg.runtime.programs import Tile, staged

# The most classes × features for which softmax may form a whole Hessian.
JOINT_HESSIAN = 1500
# How exact the axes must be.
AXES_ERROR = 1e-6


def _hessian(block: Any, rows: tuple[Tensor, Tensor]) -> Tensor:
    return joint_hessians(block, *rows)[0]


def _leverages(block: Any, _: None, root: Tensor) -> Tensor:
    return leverages(block, root)


class Hessians:
    """Works in the axes of the data, where wide or collinear columns need no care."""

    axes: Axes
    _allowed: float  # how inexact they may be at a new λ

    def __init__(self, problem: Problem) -> None:
        size = problem.columns * min(problem.design.shape)
        if problem.columns > 1 and size > JOINT_HESSIAN:
            raise ValueError(
                "This needs softmax's whole Hessian, so classes × features may be at most "
                f"{JOINT_HESSIAN}, but is {size}. For error bars, bootstrap has no such limit."
            )
        # The Hessian, its factor, its inverse and their products.
        problem.budget.memory.require(8 * 8 * size**2, "The Hessian", "or use fewer features")
        self.problem, self.spectra = problem, Spectra(problem)
        self.loss = Loss(problem.likelihood, Tile.fitting(1, problem.columns, problem.rows))
        self.weight = np.zeros(0)

    def _find_axes(self, target: int, lam: float) -> None:
        """Targets share their axes unless their weights differ."""
        problem = self.problem
        weight = problem.weights(np.ones(problem.rows), [target])[0]
        lams = np.array([lam / self._typical * problem.unit[target] / problem.coef_unit[target]])
        if problem.hosts.differ(weight, self.weight) or self.axes.inexact(lams) > self._allowed:
            self.weight, self.axes = weight, self.spectra.trusted(weight, lams, AXES_ERROR)
            self._allowed = AXES_ERROR if self.axes.inexact(lams) <= AXES_ERROR else np.inf
            self.data = Data(
                self.axes, problem.budget.copies, beside=problem.columns * self.axes.shape[1]
            )

    @cached_property
    def _typical(self) -> float:
        return typical_curvature(self.problem)

    def at(self, eta: Host, target: int, lam: float, expected: bool = False) -> tuple[Host, Host]:
        """That of the loss, and R for which RᵀR inverts that of the loss and the penalty.

        They are in the coordinates of `self.axes`, class by class, for η (classes, rows). R is NaN
        if there is no inverse. With `expected`, y is taken at its mean: Fisher's information.
        """
        self._find_axes(target, lam)
        hessian = np.diag(self.axes.fit)
        with np.errstate(all="ignore"):
            if not self.problem.likelihood.quadratic:
                curvature = self.curvature(eta, target, expected)
                rows = self.data.split((curvature, self.weight[None]), F64)
                piece = hessian_piece(len(eta) * len(hessian))
                hessian = np.asarray(self.data.sum(staged(_hessian), F64, rows, piece=piece))
            return hessian, joint_inverse(hessian[None], lam * self.axes.penalty[None]).whitening[0]

    def curvature(self, eta: Host, target: int, expected: bool) -> Host:
        """(1, classes, rows). A built-in family's is linear in y."""
        likelihood, y = self.problem.likelihood, self.problem.y([target])
        if expected and likelihood.rate and not likelihood.classifies:
            y = likelihood.means(eta)
        return self.loss.curvature(eta[None], y)

    def degrees_of_freedom(self, eta: Host, target: int, lam: float) -> float:
        hessian, root = self.at(eta, target, lam)
        return float(((root @ hessian) * root).sum())

    def reach(self, root: Host) -> Host:
        """aᵀ·H⁻¹·a for each row a, from the R that `at` gave last."""
        return self.data.join(self.data.map(staged(_leverages), F64, None, root))

    @np.errstate(all="ignore")
    def leverages(self, eta: Host, target: int, lam: float) -> Host:
        """(rows,), for a family with one η for each."""
        reach = self.reach(self.at(eta, target, lam)[1])
        return reach * weighted(self.curvature(eta, target, False)[0, 0], self.weight)

    def left_out(self, eta: Host, target: int, lam: float) -> Host:
        """Each row's η after one Newton step on the data without that row."""
        reach, y = self.reach(self.at(eta, target, lam)[1]), self.problem.y([target])
        with np.errstate(all="ignore"):
            derivatives = (
                self.loss.slope_and_loss(eta[None], y)[0],
                self.loss.curvature(eta[None], y),
            )
            slope, curvature = (weighted(x[0], self.weight) for x in derivatives)
            return eta + reach * slope / (1 - reach * curvature)
