"""The variances of a fit, found for one batch of targets after another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from jaxreg.design.memory import check_result
from jaxreg.engine.hessian import Hessian, Hessians, curvatures
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import is_deficient
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import ConvergenceWarning, listed, warn
from jaxreg.runtime.sizes import even, slices
from jaxreg.tuning.model import GroupedModel
from jaxreg.uncertainty import covariance
from jaxreg.uncertainty.covariance import Terms, Unseen
from jaxreg.uncertainty.levels import LevelHessian, eliminating
from jaxreg.uncertainty.predicted import level_priors
from jaxreg.uncertainty.relaxed import attenuation, divisors, doubted_groups, relaxed, shares_along
from jaxreg.uncertainty.stationarity import AtFit, evaluate
from jaxreg.uncertainty.units import as_units

# The dispersion of a caller's loss is not 1 once its estimate is so many standard errors away, as
# for normal noise, and off by this factor, which is a tenth of the errors.
SIGMAS, MATTERS = 3, 1.2

H = TypeVar("H", Hessian, LevelHessian)


@dataclass
class Gathered:
    """Each array's first axis is the targets. What is not found stays NaN."""

    problem: Problem
    fit: Fit
    kind: str
    labels: Any  # of the rows' groups, or None
    counted: bool  # whether the weights count observations
    shrinkage: bool
    whole: bool  # whether to find a root of the covariance, and not only the variances
    given: Any  # REML's φ for each target, in y's own unit, or None
    # For the targets at hand: the fit at which their errors are taken, each row's unit, as
    # `as_units` has it, and its observations.
    taken_at: Fit = field(init=False)
    units: Host = field(init=False)
    copies: Host = field(init=False)

    def __post_init__(self) -> None:
        targets, encoding = self.problem.targets, self.fit._setup.encoding
        width = (len(self.fit.coef) + 1) * self.problem.columns
        if self.whole:
            check_result(
                8 * (2 * targets + 4) * width**2, "The covariance", "Leave out keep_covariance."
            )
        self.spread = np.full((targets, *[width] * (1 + self.whole)), np.nan)
        self.freedom, self.left, self.dispersion, self.groups = np.full((4, targets), np.nan)
        self.priors = (
            np.full((targets, len(encoding.parts)), np.nan) if encoding and self.shrinkage else None
        )
        self.deficient, self.grouped = False, self.labels is not None
        setup = self.fit._setup
        # Whether the errors allow for λ's uncertainty, and each feature's group in doing so.
        self.doubted = setup.searched is not None and self.shrinkage and self.kind != "model"
        self.member = doubted_groups(self.problem, setup) if self.doubted else np.zeros(1, int)
        # The targets whose λ is yet to be judged, and (targets, groups) what to divide it by.
        self.judged = np.full(targets, self.doubted)
        self.steps = np.ones((targets, self.member.max() + 1))

    def gather(self, problem: Problem, fit: Fit, chosen: Host) -> None:
        """For the targets in this mask."""
        self.taken_at = fit
        for some, own in problem.alike():
            if not len(some := some[chosen[some]]):
                continue
            self.units = as_units(self.labels, own.weight, own.hosts)
            self.copies = (self.units >= 0) * (own.sample_weight if self.counted else 1.0)
            self.groups[some] = self.units.max() + 1
            model = None if self.whole or self.grouped else eliminating(own, fit.lam)
            add = partial(self.add_levels, model) if model else partial(self.add, Hessians(own))
            for targets, lam in self.batches(some):
                add(targets, lam)
                self.add_priors(own, targets, lam)

    def _postpones(self, targets: Host, at: AtFit, shares: Callable[[Host], Host]) -> bool:
        """Note how far these targets' λ may be off, and say whether all must wait for `relax`."""
        problem, dispersion = self.problem, self.dispersion[targets]
        if (judged := self.judged[targets]).any():
            member = problem.design.widen(self.member).astype(int)
            size = np.array([np.bincount(member, own) for own in at.penalty])
            with np.errstate(all="ignore"):  # A perfect fit has no dispersion.
                size, curvature = size / dispersion[:, None], at.curvature / dispersion
            lost = attenuation(problem, self.freedom[targets[0]], self.copies.sum(), curvature)
            self.steps[targets[judged]] = divisors(size, shares(member), lost)[judged]
        if (self.steps[targets] != 1).any(axis=1).all():
            return True
        if np.isinf(dispersion).any():
            raise ValueError(
                "The fit passes through every row, so its residuals say nothing of the noise. "
                "Use a larger λ or fewer features."
                + " With frequency_weights, sample_weight must be counts."
                * bool(np.any(self.copies % 1))
            )
        return False

    def relax(self) -> None:
        """Where λ is in doubt: the errors of the fit at another λ, and the step to that fit."""
        total, freedom = np.ones_like(self.steps), self.freedom.copy()
        while (waiting := np.not_equal(self.steps, 1).max(axis=1)).any():
            total, self.judged = total * self.steps, self.steps.min(axis=1) < 1
            self.steps = np.ones_like(total)
            problem, fit = relaxed(self.problem, self.fit, self.member, total, waiting)
            self.gather(problem, fit, fit.converged)
            for t in np.flatnonzero(fit.converged & (self.steps == 1).all(axis=1)).tolist():
                self._add_step(t, fit)
            if (failed := waiting & ~fit.converged).any():
                self.judged[failed] = False
                self.gather(self.problem, self.fit, failed)
                warn(
                    f"The data does not rule out another λ{self.naming(np.flatnonzero(failed))}, "
                    "at which the fit did not converge. So the errors take λ as known, and may be "
                    "too small.",
                    ConvergenceWarning,
                )
        self.freedom = freedom

    def _add_step(self, t: int, fit: Fit) -> None:
        problem = self.problem
        shape = -1, problem.targets, len(problem.present)
        new, old = (
            np.vstack([np.reshape(x, shape)[:, t] for x in (own.intercept, own.coef)], dtype=float)
            for own in (fit, self.fit)
        )
        step = (new - old)[:, problem.present].ravel() / problem.coef_unit[t]
        if self.whole:
            self.spread[t] = np.linalg.qr(np.vstack([self.spread[t], step]), mode="r")
        else:
            self.spread[t] += step**2

    def batches(self, some: Host) -> Iterator[tuple[Host, float]]:
        """Of these targets, with their λ. Linear ones with the same λ have the same Hessian."""
        problem = self.problem
        lams = np.broadcast_to(self.taken_at.lam, problem.targets)[some]
        numbers = 8 * (problem.rows + problem.design.shape[1] + self.spread[0].size)
        shared = problem.likelihood.quadratic and not self.grouped
        most = problem.room_for(numbers, 1 / 2) if shared else 1
        for lam in np.unique(lams):
            targets = some[lams == lam]
            for part in slices(len(targets), even(len(targets), most)):
                yield targets[part], lam

    def _at_fit(self, problem: Problem, targets: Host, lam: float) -> AtFit:
        at = evaluate(problem, self.taken_at, targets, lam)
        if not at.stationary.all():
            raise ValueError(
                f"fit is not the minimum for this data{self.naming(targets[~at.stationary])}. Pass "
                "the X, y, sample_weight and offset that were fitted."
            )
        return at

    def _hessian(
        self, make: Callable[[bool], H], problem: Problem, targets: Host, at: AtFit
    ) -> tuple[H, Host]:
        """That of this kind of error, and the dispersion. `make` is told whether it is Fisher's."""
        hessian, likelihood = make(self.kind == "model"), problem.likelihood
        self.freedom[targets] = freedom = hessian.degrees_of_freedom
        if not np.isfinite(freedom):
            raise ValueError(
                f"The Hessian at the fit is singular{self.naming(targets)}: the loss is flat along "
                "some unpenalised direction. Use a positive λ and penalty factor, or bootstrap."
            )
        other = self.kind != "model" and likelihood.dispersed and not likelihood.quadratic
        left = self.copies.sum() - (make(True) if other else hessian).spent
        return hessian, self._dispersion(problem, targets, at, left)

    def add_levels(self, model: GroupedModel, targets: Host, lam: float) -> None:
        problem = model.problem
        at, amounts = self._at_fit(problem, targets, lam), None

        def curvature(expected: bool) -> Host:
            return curvatures(problem, at.eta[:, 0], targets[0], expected)[0].clip(0)

        hessian, dispersion = self._hessian(
            lambda expected: LevelHessian(model, curvature(expected), lam), problem, targets, at
        )
        if self._postpones(targets, at, hessian.shares):
            return
        if self.kind != "model":
            reach = hessian.unit_leverages
            amounts = covariance.row_amounts(at.slope[0], curvature(False), reach, self.copies)
        self.spread[targets] = hessian.variances(amounts, dispersion, self.shrinkage)

    def add(self, hessians: Hessians, targets: Host, lam: float) -> None:
        problem, first = hessians.problem, targets[0]
        at = self._at_fit(problem, targets, lam)
        make = partial(hessians.at, at.eta[:, 0], first, lam)
        hessian, dispersion = self._hessian(make, problem, targets, at)
        axes, root = hessians.axes, hessian.root
        self.deficient |= is_deficient(axes, np.array(lam))
        if self._postpones(targets, at, partial(shares_along, problem, axes, hessian)):
            return

        if self.kind == "model":
            terms = covariance.model_terms(root, hessian.of_loss, dispersion)
        else:
            terms = self._sandwich(hessians, hessian, first, at)
        if self.shrinkage:
            terms = chain(terms, covariance.penalty_terms(root, hessian.ridge, dispersion))
        unseen = self.shrinkage and Unseen.exists(axes, lam)
        prior = Unseen(problem, axes, hessians.weight, lam) if unseen else None
        if self.whole:
            found = covariance.roots(problem, axes, root, terms, len(targets))
            if prior:
                more = np.sqrt(dispersion)[:, None, None] * prior.root()
                found = np.asarray(np.linalg.qr(np.hstack([found, more]), mode="r"))
            self.spread[targets] = 0
            self.spread[targets, : found.shape[1]] = found
        else:
            found = covariance.variances(problem, axes, root, terms)
            self.spread[targets] = found + (np.outer(dispersion, prior.variances()) if prior else 0)

    def add_priors(self, problem: Problem, targets: Host, lam: float) -> None:
        first, dispersion = targets[0], self.dispersion[targets]
        if self.priors is not None and (setup := self.taken_at._setup).encoding:
            factor = np.asarray(setup.penalty_factor).reshape(len(self.fit.coef), -1)
            factor = factor[:, first % factor.shape[1]] * lam
            factor *= 1 if setup.penalty_matrix is None else setup.penalty_matrix.diagonal()
            factor *= (
                1 if setup.feature_std is None else problem.variance_units(setup.feature_std**2)
            )
            with np.errstate(invalid="ignore"):
                self.priors[targets] = np.outer(dispersion, level_priors(setup.encoding, factor))

    def _sandwich(self, hessians: Hessians, hessian: Hessian, target: int, at: AtFit) -> Terms:
        problem, axes, root = hessians.problem, hessians.axes, hessian.root
        curvature = np.maximum(curvatures(problem, at.eta[:, 0], target), 0)
        if self.grouped or problem.columns > 1:
            copies = np.ones(problem.rows) if self.grouped else self.copies
            slope = at.slope[:, 0]
            return covariance.group_terms(problem, axes, root, slope, curvature, self.units, copies)
        reach = hessian.unit_leverages
        amounts = covariance.row_amounts(at.slope[0], curvature[0], reach, self.copies)
        return covariance.row_terms(problem, axes, root, amounts, np.flatnonzero(self.copies))

    def _dispersion(self, problem: Problem, targets: Host, at: AtFit, left: float) -> Host:
        """`left` is the residuals' degrees of freedom. Without any, an estimate is infinite."""

        def pearson() -> Host:
            variance = curvatures(problem, at.eta[:, 0], targets[0], expected=True)[0]
            squares = at.slope[0] ** 2 @ _reciprocal(variance)
            return squares / left if left >= 1e-9 else np.full(len(targets), np.inf)

        likelihood = problem.likelihood
        if likelihood.dispersed:
            self.dispersion[targets], self.left[targets] = pearson(), left
            if self.given is not None and self.taken_at is self.fit and left >= 1e-9:
                self.dispersion[targets] = (self.given / problem.coef_unit**2)[targets]
            return self.dispersion[targets]
        self._own_dispersion(problem, targets, at, left)
        unit = np.average(problem.weight, weights=problem.weight)
        if self.doubted and likelihood.rate and not self.counted and unit != 1:
            # Weights that count trials or exposure leave φ at 1. Those of a sample have a unit,
            # which a search carries into λ. The residuals tell which these are.
            seen = unit if likelihood.classifies else pearson()
            self.dispersion[targets] = np.where((seen > unit**0.5) == (unit > 1), unit, 1)
        return self.dispersion[targets]

    def _own_dispersion(self, problem: Problem, targets: Host, at: AtFit, left: float) -> None:
        """A likelihood's is 1. A caller's loss need not be one, which the slopes would show."""
        self.dispersion[targets], self.left[targets] = 1, np.inf
        if problem.likelihood.rate is None and left >= 1:
            squares = at.slope[0] ** 2 @ _reciprocal(problem.weight)
            estimate = squares / left * problem.total / at.curvature
            if np.abs(np.log(estimate)) > max(SIGMAS * np.sqrt(2 / left), np.log(MATTERS)):
                self.dispersion[targets], self.left[targets] = estimate, left

    def naming(self, targets: Host) -> str:
        names = self.problem.response.names or range(self.problem.targets)
        return f", for target {listed(names[t] for t in targets)}" * self.problem.response.many


def _reciprocal(weight: Host) -> Host:
    return np.divide(1, weight, out=np.zeros_like(weight), where=weight > 0)
