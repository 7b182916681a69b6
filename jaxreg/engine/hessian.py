"""The Hessian of m·J at a fit: H = Aᵀ·C·A + diag(ridge), where C has the rows' curvatures.

Leave-one-out, degrees of freedom, standard errors, tuning and the adjoint all read it from here.
A is X in some basis: its columns or principal axes if it is tall, and its kernel's eigenvectors if
it is wide. So H is never larger than X's shorter side. Where even that has no room, H is known
only by its products with vectors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.passes import Data
from jaxreg.design.spectral import Axes
from jaxreg.engine.conjugate import conjugate_gradients
from jaxreg.engine.curvature import joint_hessians, joint_inverse, leverages
from jaxreg.engine.grid import typical_curvature
from jaxreg.engine.lanes import Loss, Objective, hessian_piece
from jaxreg.engine.problem import Problem
from jaxreg.engine.spectra import Spectra
from jaxreg.runtime.arrays import F64, Host, Tensor, namespace, weighted
from jaxreg.runtime.programs import Tile, staged

# The most classes × features for which softmax may form a whole Hessian.
JOINT_HESSIAN = 1500
# How exact the axes must be.
AXES_ERROR = 1e-6


@dataclass(frozen=True, eq=False)
class Hessian:
    """H as a matrix, in the basis of `data`. For softmax, one class's columns follow another's."""

    data: Data | None  # Only the leverages need it.
    of_loss: Host  # Aᵀ·C·A
    ridge: Host  # (width,)

    @cached_property
    def root(self) -> Host:
        """R with RᵀR = H⁻¹. It is NaN if there is no inverse."""
        if not len(self.of_loss):
            return self.of_loss
        with np.errstate(all="ignore"):
            return joint_inverse(self.of_loss[None], self.ridge[None]).whitening[0]

    @cached_property
    def inverse(self) -> Host:
        return self.root.T @ self.root

    def solve(self, vectors: Host) -> Host:
        """H⁻¹ times each row."""
        return vectors @ self.root.T @ self.root

    @property
    def log_det(self) -> float:
        """log |H|, from the diagonal of `root`, which is triangular."""
        return -2 * float(np.log(np.diagonal(self.root)).sum())

    @property
    def degrees_of_freedom(self) -> float:
        return float(((self.root @ self.of_loss) * self.root).sum())

    @property
    def spent(self) -> float:
        """tr(2S − S²), where S smooths y: the degrees of freedom that the residuals lose."""
        shrunk = np.eye(len(self.root)) - self.root @ self.of_loss @ self.root.T
        return len(shrunk) - float((shrunk**2).sum())

    @cached_property
    def unit_leverages(self) -> Host:
        """aᵀ·H⁻¹·a for each row a, which times its weighted curvature is its leverage."""
        assert self.data is not None
        return self.data.join(self.data.map(staged(_leverages), F64, None, self.root))


class MatrixFreeHessian(NamedTuple):
    """The form that is known by its products, for each of some lanes, on the host or in a trace."""

    objective: Objective
    theta: Tensor
    precondition: Callable[[Tensor], Tensor]

    def solve(self, vectors: Tensor, reduction: Any, limit: int, ceiling: Any = None) -> Tensor:
        """H⁻¹ times each lane's vector, as far as `conjugate_gradients` is asked to go."""
        product = partial(self.objective.hessian_times, self.theta)
        return conjugate_gradients(product, self.precondition, vectors, reduction, limit, ceiling)[
            0
        ]


def step_without_row(unit_leverage: Tensor, slope: Tensor, curvature: Tensor) -> Tensor:
    """How a row's η moves in one Newton step on the other rows. Its derivatives are weighted."""
    left = 1 - unit_leverage * curvature
    return unit_leverage * slope / namespace(left).where(left > 0, left, 0)


def _of_loss(block: Any, rows: tuple[Tensor, Tensor]) -> Tensor:
    return joint_hessians(block, *rows)[0]


def _leverages(block: Any, _: None, root: Tensor) -> Tensor:
    return leverages(block, root)


def _curvature(problem: Problem, eta: Host, target: int, expected: bool) -> Host:
    """(1, classes, rows). A built-in family's is linear in y."""
    likelihood, y = problem.likelihood, problem.y([target])
    if expected and likelihood.rate and not likelihood.classifies:
        y = likelihood.means(eta)
    return Loss(likelihood, Tile.fitting(1, problem.columns, problem.rows)).curvature(eta[None], y)


@np.errstate(all="ignore")
def curvatures(problem: Problem, eta: Host, target: int, expected: bool = False) -> Host:
    """(classes, rows): C's diagonal, or for softmax w·p."""
    weight = problem.weights(np.ones(problem.rows), [target])[0]
    return weighted(_curvature(problem, eta, target, expected)[0], weight)


class Hessians:
    """Makes the `Hessian` of a fit on all rows, in principal axes, which resolve collinearity."""

    axes: Axes
    weight: Host  # the rows', for the target that was last asked for
    _allowed: float  # how inexact the axes may be at a new λ

    def __init__(self, problem: Problem) -> None:
        size = problem.columns * min(problem.design.shape)
        if problem.columns > 1 and size > JOINT_HESSIAN:
            raise ValueError(
                "This needs softmax's whole Hessian, so classes × features may be at most "
                f"{JOINT_HESSIAN}, but is {size}. For error bars, bootstrap has no such limit."
            )
        # The Hessian, its factor, its inverse and their products.
        problem.budget.memory.require(8 * 8 * size**2, "The Hessian", "or use fewer features")
        self.problem, self.spectra, self.weight = problem, Spectra(problem), np.zeros(0)
        self.loss = Loss(problem.likelihood, Tile.fitting(1, problem.columns, problem.rows))
        self.typical = typical_curvature(problem)

    def _find_axes(self, target: int, lam: float) -> None:
        """Targets share their axes unless their weights differ."""
        problem = self.problem
        weight = problem.weights(np.ones(problem.rows), [target])[0]
        lams = np.array([lam / self.typical * problem.unit[target] / problem.coef_unit[target]])
        if problem.hosts.differ(weight, self.weight) or self.axes.inexact(lams) > self._allowed:
            self.weight, self.axes = weight, self.spectra.trusted(weight, lams, AXES_ERROR)
            self._allowed = AXES_ERROR if self.axes.inexact(lams) <= AXES_ERROR else np.inf
            beside = problem.columns * self.axes.shape[1]
            self.data = Data(self.axes, problem.budget.copies, beside=beside)

    @np.errstate(all="ignore")
    def at(self, eta: Host, target: int, lam: float, expected: bool = False) -> Hessian:
        """For η (classes, rows). With `expected`, y is taken at its mean: Fisher's information."""
        self._find_axes(target, lam)
        matrix = np.diag(self.axes.fit)
        if not self.problem.likelihood.quadratic:
            rows = self.data.split(
                (_curvature(self.problem, eta, target, expected), self.weight[None]), F64
            )
            piece = hessian_piece(len(eta) * len(matrix))
            matrix = np.asarray(self.data.sum(staged(_of_loss), F64, rows, piece=piece))
        return Hessian(self.data, matrix, lam * self.axes.penalty)

    def leverages(self, eta: Host, target: int, lam: float) -> Host:
        """(rows,), for a family with one η for each."""
        return self.at(eta, target, lam).unit_leverages * curvatures(self.problem, eta, target)[0]

    @np.errstate(all="ignore")
    def left_out(self, eta: Host, target: int, lam: float) -> Host:
        """Each row's η after one Newton step on the data without that row."""
        hessian, y = self.at(eta, target, lam), self.problem.y([target])
        slope = weighted(self.loss.slope_and_loss(eta[None], y)[0][0], self.weight)
        return eta + step_without_row(
            hessian.unit_leverages, slope, curvatures(self.problem, eta, target)
        )
