"""The restricted marginal likelihood of one target, as a criterion with a Hessian.

The penalty R is a normal prior of precision R/φ. With θ integrated out, by Laplace's approximation
outside the linear family, minus twice the log-likelihood is

    V = (deviance + θᵀRθ)/φ + log |H| − log |R| + (m − free columns)·log φ.

Its derivative in a group's log λ is θᵀRθ/φ over that group, less its effective parameters, plus
what θ's move does to log |H|. A row's variance is φ over its weight, so m counts the rows.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreg.engine.grouped import Curved, Factorised
from jaxreg.engine.hessian import step_without_row
from jaxreg.engine.lanes import Loss
from jaxreg.model.families.likelihood import Likelihood, Weights
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.programs import Tile, by_tiles
from jaxreg.runtime.sizes import TEMPORARY, batches
from jaxreg.tuning.model import GroupedModel

MOST_STEPS = 100
# A fit ends when Newton's step moves no η by more. V allows for that last step.
SETTLED = 1e-6
# The same for a fit that only starts a search.
ROUGH = 1.0
# A Hessian from an earlier θ serves while each step is at most this share of the last.
CONTRACTION = 1 / 4
# A step that moves no η by more changes no curvature enough to overshoot.
SAFE = 0.1
# A step is a sample of the error that is left, so it is multiplied by this.
SAFETY = 10.0


def _curvature_slope(likelihood: Likelihood, eta: Array, y: Array) -> tuple[Array]:
    return (jax.grad(lambda eta: likelihood.curvature(eta, y).sum())(eta),)


class Point(NamedTuple):
    """Some θ, with the loss and its derivatives in η, all weighted."""

    theta: Host
    eta: Host
    loss: float
    slope: Host
    curvature: Host


class Expansion(NamedTuple):
    """The loss to second order around the minimum at some λ."""

    lams: Host
    point: Point
    grad: Host  # of the loss alone
    curved: Curved
    hessian: Factorised
    settled: float  # the most that a further step would move an η


class Marginal:
    """Each fit starts from the last, and the first from `start`, in the design's coordinates.

    `dispersion` is φ, or None for the linear family's best.
    """

    def __init__(self, model: GroupedModel, target: int, start: Host | None = None) -> None:
        self.model, self.likelihood = model, model.problem.likelihood
        problem, rows = model.problem, model.held.rows
        self.y = problem.y([target], rows).astype(np.float64)
        self.weight = problem.weights(np.ones(problem.rows), [target], rows)[0]
        offset = problem.offsets([target], rows)
        self.offset = np.zeros(len(rows)) if offset is None else offset[0, 0].astype(np.float64)
        self.level = 0.0  # The intercept alone, which is kept out of θ so that it cancels nothing.
        if problem.fit_intercept:
            guesses = self.likelihood.start(
                self.y, Weights(self.weight[None]), self.offset[None, None]
            )
            self.level = float(guesses[0, 0, 0])
        self.start = np.zeros(model.matrix.shape[1])
        if start is not None and model.kept.all():
            self.start = model.held.lowered(start)
            self.start[: problem.design.first] -= self.level
        self.offset = self.offset + self.level
        self.loss = Loss(self.likelihood, Tile.fitting(1, 1, len(rows)))
        self.left = len(rows) - np.count_nonzero(model.groups.factor == 0)
        self.dispersion: float | None = None if self.likelihood.quadratic else 1.0
        self.last: Expansion | None = None
        self._tilt: tuple[Expansion, Host] | None = None

    def _point(self, theta: Host, eta: Host) -> Point:
        if self.likelihood.quadratic:
            residual = eta - self.y[0]
            slope = self.weight * residual
            return Point(theta, eta, slope @ residual / 2, slope, self.weight)
        slope, loss, curvature = (
            x.ravel() for x in self.loss.with_curvature(eta[None, None], self.y)
        )
        weight = self.weight
        return Point(theta, eta, loss @ weight, slope * weight, np.maximum(curvature, 0) * weight)

    def _stepped(self, point: Point, step: Host, move: Host, ridge: Host) -> Point:
        """Less as much of the step, which changes η by `move`, as lowers the cost."""
        cost = 2 * point.loss + ridge @ point.theta**2
        while True:
            trial = self._point(point.theta - step, point.eta - move)
            safe = self.likelihood.quadratic or not np.abs(move).max() > SAFE
            if safe or 2 * trial.loss + ridge @ trial.theta**2 <= cost:
                return trial
            step, move = step / 2, move / 2

    def at(self, lams: Host, settled: float = SETTLED) -> Expansion | None:
        """By Newton's method. None if that finds no minimum."""
        model, last, linear = self.model, self.last, self.likelihood.quadratic
        if last and np.array_equal(last.lams, lams) and last.settled <= settled:
            return last
        matrix, ridge = model.matrix, model.groups.ridge(lams)
        if last:
            point, grad, curved = last.point, last.grad, last.curved
        else:
            point = self._point(self.start, matrix.predict(self.start) + self.offset)
            grad = matrix.combine(point.slope)
            curved = model.weighted if linear else model.form(point.curvature)
        hessian, current, before = curved(lams), linear or not last, np.inf
        for _ in range(MOST_STEPS):
            step = hessian.solve(grad + ridge * point.theta)
            size = np.abs(move := matrix.predict(step)).max()
            if not current and not settled / 2 < size < CONTRACTION * before:
                curved, current, before = model.form(point.curvature), True, np.inf
                hessian = curved(lams)
                continue
            if not np.isfinite(size):
                break
            if linear or not current or size > settled:
                point = self._stepped(point, step, move, ridge)
                grad, current, before = matrix.combine(point.slope), linear, size
                if not linear:
                    continue
            self.last = Expansion(lams.copy(), point, grad, curved, hessian, settled)
            return self.last
        return None

    def near(self, lams: Host) -> Expansion | None:
        """The last fit, or else a rough one at these λ."""
        return self.last or self.at(lams, ROUGH)

    def _log_det_slope(self, at: Expansion) -> Host:
        """The derivative of log |H| in θ."""
        if self._tilt is None or self._tilt[0] is not at:
            eta, tile = at.point.eta[None, None], self.loss.tile
            (change,) = by_tiles(_curvature_slope, self.likelihood, tile, eta, self.y)
            amounts = change.ravel() * self.weight * at.hessian.unit_leverages
            self._tilt = at, self.model.matrix.combine(amounts)
        return self._tilt[1]

    def __call__(self, lams: Host, _: Host) -> tuple[Host, ...]:
        """V at λ (1, groups), and its gradient and Hessian in log λ."""
        if (at := self.at(lams[0])) is None:
            return np.full(1, np.nan), 0 * lams, np.zeros((1, lams.size, lams.size))
        return self._expanded(at, lams[0], at.hessian)

    def working(self, lams: Host, _: Host) -> tuple[Host, ...]:
        """The same for the last fit's quadratic model of the loss, which needs no new pass."""
        assert self.last is not None
        return self._expanded(self.last, lams[0], self.last.curved(lams[0]))

    def _expanded(self, at: Expansion, lams: Host, hessian: Factorised) -> tuple[Host, ...]:
        """The Hessian holds log |H|'s slope in θ fixed, which only slows a search."""
        ridge, theta = self.model.groups.ridge(lams), at.point.theta
        step = hessian.solve(grad := at.grad + ridge * theta)
        squares = 2 * at.point.loss + ridge @ theta**2 - grad @ step
        theta = theta - step
        grads = self.model.masks * (ridge * theta)
        moves, sizes = hessian.solve(grads), grads @ theta
        if (dispersion := self.dispersion) is None:
            dispersion = max(squares, np.finfo(float).tiny ** 0.5) / self.left
            value = self.left * np.log(dispersion)
        else:
            value = squares / dispersion
        value, sizes = value + hessian.log_det, sizes / dispersion
        slope, observed = sizes - hessian.freedom, np.diag(sizes) - grads @ moves.T / dispersion
        # The expected information, or where that is dear the observed one, whose mean it is.
        expected = observed
        if hessian.exact.any():
            expected = np.where(np.outer(hessian.exact, hessian.exact), hessian.overlaps, observed)
        second = 2 * observed - expected - np.diag(slope)
        if self.dispersion is None:
            second -= np.outer(sizes, sizes) / self.left
        if not self.likelihood.quadratic:
            tilt = self._log_det_slope(at)
            value, slope = value - tilt @ step, slope - moves @ tilt
            across = self.model.masks * (ridge * hessian.solve(tilt)) @ moves.T
            second += across + across.T - np.diag(moves @ tilt)
        return np.array([value]), slope[None], second[None]

    def final_dispersion(self, at: Expansion) -> float:
        """For the linear family, Pearson's φ is also the one that minimises V, unless a limit
        holds λ. It is then the better one, while the residuals have any freedom left.
        """
        if not self.likelihood.quadratic or self.left - at.hessian.freedom.sum() >= 1:
            return self.pearson(at)
        ridge = self.model.groups.ridge(at.lams)
        return float((2 * at.point.loss + ridge @ at.point.theta**2) / self.left)

    def pearson(self, at: Expansion) -> float:
        """φ by Pearson's estimate, or 1 for a family without one. NaN if no rows are left."""
        if not self.likelihood.dispersed:
            return 1.0
        eta, left = at.point.eta[None], self.left - at.hessian.freedom.sum()
        variance = self.loss.curvature(eta[None], self.likelihood.means(eta)).ravel()
        squares = np.sum(at.point.slope**2 / (self.weight * variance))
        return float(squares / left) if left > 0 else np.nan

    def left_out(self, at: Expansion) -> Host:
        """(1, rows): each one's η after a Newton step without it, which for squares is exact."""
        point = at.point
        step = step_without_row(at.hessian.unit_leverages, point.slope, point.curvature)
        return (point.eta + step)[None]

    def mean_loss(self, eta: Host) -> float:
        return float(self.likelihood.losses(eta, self.y[0]) @ self.weight / self.weight.sum())

    def polished(self, at: Expansion) -> Host | None:
        """θ in the design's coordinates, if Newton's steps fall well within `tol`."""
        model, theta, ridge = self.model, at.point.theta, self.model.groups.ridge(at.lams)
        problem, sizes = model.problem, model.problem.design.sizes
        if not model.kept.all() or problem.tol < problem.finest:
            return None
        for _ in range(4):
            point = self._point(theta, model.matrix.predict(theta) + self.offset)
            step = at.hessian.solve(model.matrix.combine(point.slope) + ridge * theta)
            whole, error = model.lift(theta := theta - step), model.lift(step)
            if (SAFETY * sizes(error[None]) <= problem.aim * sizes(whole[None])).all():
                whole[: problem.design.first] += self.level
                return whole
        return None

    def terms(self, at: Expansion) -> tuple[Host, Host]:
        """Each group's effective parameters, and the standard deviation of its part of η."""
        model, share = self.model, self.weight / self.weight.sum()
        own = model.groups.member == np.arange(model.groups.size)[:, None]
        own &= model.features
        spread = []
        for some in batches(len(own), TEMPORARY / len(share)):
            parts = model.matrix.predict(own[some] * at.point.theta)
            spread.append(np.sqrt((parts - (parts @ share)[:, None]) ** 2 @ share))
        free = (own & (model.groups.factor == 0)).sum(axis=1)
        return np.maximum(at.hessian.freedom, 0) + free, np.concatenate(spread)
