"""`standard_errors`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreg.fitting.feedback import ConvergenceWarning, listed, warn
from jaxreg.fitting.frames import warn_reordered
from jaxreg.fitting.freedom import problem_of
from jaxreg.fitting.hessian import Hessians
from jaxreg.fitting.memory import check_result
from jaxreg.fitting.options import fitting_scope, flag
from jaxreg.fitting.paths import is_deficient
from jaxreg.fitting.preparation import refuse_kernel
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.results import Fit, plain
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import even, slices
from jaxreg.uncertainty import influence
from jaxreg.uncertainty.results import StandardErrors
from jaxreg.uncertainty.units import as_units

# The dispersion of a caller's loss is not 1 once its estimate is so many standard errors away, as
# for normal noise, and off by this factor, which is a tenth of the errors.
SIGMAS, MATTERS = 3, 1.2
# A covariance of at most so many numbers is always kept, for `interval_at`.
KEPT = 1 << 20


def standard_errors(
    fit: Fit,
    X: Any,
    y: Any,
    *,
    kind: str = "sandwich",
    groups: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    frequency_weights: bool = False,
    keep_covariance: bool = False,
    memory: float | None = None,
) -> StandardErrors:
    """The standard errors of a penalised fit, from H⁻¹·M·H⁻¹. Pass the data that was fitted.

    H is the Hessian of the loss and the penalty, and M the covariance of the loss's gradient. The
    errors say how the estimate varies at this λ, and not how far the penalty has shrunk it.

    Args:
        kind: "sandwich" takes M from the rows' own gradients, and needs only independent rows.
            "model" takes it from the family's variance. At λ = 0 they are HC0 and the classical
            errors.
        groups: One label per row, where groups are independent and their rows are not.
        sample_weight, offset: As they were given to the fit.
        frequency_weights: Whether a row of weight 2 is two independent observations. By default
            it is one, as in `bootstrap`.
        keep_covariance: Whether to keep the whole covariance matrix.
        memory: The bytes allowed for everything but your data and the results.

    >>> import jaxreg
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> jaxreg.standard_errors(jaxreg.fit(X, y, 0), X, y, kind="model").coef.round(4)
    array([0.6481])
    """
    _check(fit, kind, groups, offset)
    counted = flag("frequency_weights", frequency_weights)
    whole = flag("keep_covariance", keep_covariance)
    with fitting_scope():
        problem = problem_of(fit, X, y, sample_weight, offset, memory)
        warn_reordered(X=X, groups=groups)
        units = as_units(groups, problem.weight, problem.hosts)
        copies = problem.sample_weight if counted else (units >= 0) * 1.0
        small = ((len(fit.coef) + 1) * problem.columns) ** 2 * problem.targets <= KEPT
        errors = _Errors(
            problem, fit, kind, None if groups is None else units, copies, whole or small
        )
        for targets, lam in errors.batches():
            errors.add(targets, lam)
    errors.warn()
    return errors.result(whole)


def _check(fit: Fit, kind: str, groups: Any, offset: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"fit must be a jaxreg.Fit, not {type(fit).__name__}. A CrossValidation has one as "
            ".best, and a Sweep as sweep[i]."
        )
    refuse_kernel("standard_errors", fit._setup.kernel)
    if not isinstance(kind, str) or kind not in ("sandwich", "model"):
        raise ValueError(f"kind must be 'sandwich' or 'model', not {kind!r}.")
    if kind == "model" and groups is not None:
        raise ValueError("kind='model' assumes independent rows. With groups, use 'sandwich'.")
    if kind == "model" and fit._setup.class_weight is not None:
        raise ValueError(
            "kind='model' assumes that the fitted probabilities are the data's, and class_weight "
            "moves them away on purpose. Use kind='sandwich'."
        )
    if fit._setup.has_offset and offset is None:
        raise ValueError("This model was fitted with an offset, so pass the same offset=.")
    if not np.any(fit.converged):
        raise ValueError(
            "fit did not converge, and standard errors hold only at the minimum. Its warning "
            "names the cause. A positive λ is the usual remedy."
        )


class _Errors:
    """Gathers the errors of one batch of targets after another. What is not found stays NaN."""

    def __init__(
        self, problem: Problem, fit: Fit, kind: str, groups: Host | None, copies: Host, whole: bool
    ) -> None:
        self.problem, self.fit, self.kind = problem, fit, kind
        self.groups, self.copies, self.whole = groups, copies, whole
        self.linear = problem.likelihood.quadratic
        self.lams = np.broadcast_to(fit.lam, problem.targets)
        width = (len(fit.coef) + 1) * problem.columns
        if whole:
            size = 8 * (problem.targets + 1) * width**2
            check_result(size, "The covariance", "Leave out keep_covariance.")
        self.hessians = Hessians(problem)
        self.spread = np.full((problem.targets, *[width] * (1 + whole)), np.nan)
        self.freedom, self.left, self.dispersion = np.full((3, problem.targets), np.nan)
        self.deficient = False

    def batches(self) -> Iterator[tuple[Host, float]]:
        """Targets and their λ. Linear ones with the same λ have the same Hessian."""
        problem, converged = self.problem, np.ravel(self.fit.converged)
        numbers = 8 * problem.rows + 8 * problem.design.shape[1] + self.spread[0].size
        most = problem.room_for(numbers, 1 / 2) if self.linear and self.groups is None else 1
        for lam in np.unique(self.lams):
            targets = np.flatnonzero((self.lams == lam) & converged)
            for part in slices(len(targets), even(len(targets), most)):
                yield targets[part], lam

    def add(self, targets: Host, lam: float) -> None:
        problem = self.problem
        eta, slope, curvature, stationary = influence.evaluate(
            problem, problem.trimmed(self.fit), targets, lam
        )
        if not stationary.all():
            raise ValueError(
                f"fit is not the minimum for this data{self._name(targets[~stationary])}. Pass "
                "the X, y, sample_weight and offset that were fitted."
            )
        loss, root = self.hessians.at(eta[:, 0], targets[0], lam, self.kind == "model")
        axes, inverse = self.hessians.axes, root.T @ root
        if not np.isfinite(inverse).all():
            raise ValueError(
                f"The Hessian at the fit is singular{self._name(targets)}: the loss is flat along "
                "some unpenalised direction. Use a positive λ and penalty factor, or bootstrap."
            )
        self.deficient |= is_deficient(axes, np.array(lam))

        # With S the matrix that smooths y, the residuals keep tr (I − S)² degrees of freedom.
        shrunk = np.eye(len(loss)) - root @ loss @ root.T
        self.freedom[targets] = len(loss) - np.trace(shrunk)
        if self.linear or (problem.likelihood.dispersed and self.kind == "model"):
            self.left[targets] = left = self.copies.sum() - len(loss) + (shrunk**2).sum()
            if left < 1e-9:
                raise ValueError(
                    "The fit passes through every row, so its residuals say nothing of the noise. "
                    "Use a larger λ or fewer features."
                    + " With frequency_weights, sample_weight must be counts."
                    * bool(np.any(self.copies % 1))
                )
            # Pearson's estimate.
            variance = self.hessians.curvature(eta[:, 0], targets[0], expected=True)[0, 0]
            self.dispersion[targets] = slope[0] ** 2 @ _reciprocal(problem.weight * variance) / left

        elif self.kind == "model":
            left = self.copies.sum() - len(loss) + (shrunk**2).sum()
            self._own_dispersion(targets, slope, curvature, left)
        if self.kind == "model":
            terms = influence.model_terms(loss, self.dispersion[targets])
        elif self.groups is None:
            terms = influence.row_terms(problem, axes, slope, self.copies)
        else:
            terms = influence.group_terms(problem, axes, slope, self.groups)
        self.spread[targets] = influence.spread(
            problem, axes, inverse, terms, len(targets), self.whole
        )

    def _own_dispersion(self, targets: Host, slope: Host, curvature: Host, left: float) -> None:
        """A likelihood's is 1. A caller's loss need not be one, which the slopes would show."""
        problem, self.dispersion[targets], self.left[targets] = self.problem, 1, np.inf
        if problem.likelihood.rate is None and left >= 1:
            squares = slope[0] ** 2 @ _reciprocal(problem.weight)
            estimate = squares / left * problem.total / curvature
            if np.abs(np.log(estimate)) > max(SIGMAS * np.sqrt(2 / left), np.log(MATTERS)):
                self.dispersion[targets], self.left[targets] = estimate, left

    def _name(self, targets: Host) -> str:
        names = self.problem.response.names or range(self.problem.targets)
        return f", for target {listed(names[t] for t in targets)}" * self.problem.response.many

    def warn(self) -> None:
        failed = np.flatnonzero(~np.ravel(self.fit.converged))
        if len(failed):
            warn(
                f"fit did not converge{self._name(failed)}, so those standard errors are NaN.",
                ConvergenceWarning,
            )
        if self.deficient:
            warn(
                "X is rank-deficient in its unpenalised columns, so the data does not determine "
                "every coefficient. These are the errors of the solution of minimum norm."
            )
        if self.problem.likelihood.rate is None and np.isfinite(self.left).any():
            warn(
                "kind='model' takes the loss for a log-likelihood with a dispersion of 1, but the "
                f"data shows {self.dispersion[np.isfinite(self.left)][0]:.3g}. The errors use the "
                "estimate, as for a Gamma model. kind='sandwich' assumes neither."
            )
        rows = self.copies.sum()
        spent = np.nanmax(self.freedom) / max(self.problem.columns - 1, 1)
        if self.kind == "sandwich" and spent > rows / 2 * (1 + 1e-9):
            warn(
                f"The fit spends {spent:.3g} degrees of freedom on {rows:g} rows, so its residuals "
                "are much smaller than the noise, and the sandwich errors are too small. Use "
                "kind='model', or a larger λ."
            )

    def result(self, public: bool) -> StandardErrors:
        fit, shape = self.fit, (len(self.fit.coef) + 1, *np.shape(self.fit.intercept))
        for axis in range(1, self.spread.ndim):  # A class without weight has no estimate.
            before, after = self.spread.shape[:axis], self.spread.shape[axis + 1 :]
            by_class = self.spread.reshape(*before, -1, self.problem.columns, *after)
            by_class = self.problem.for_all_classes(by_class, np.nan, axis + 1)
            self.spread = by_class.reshape(*before, -1, *after)
        variance = np.diagonal(self.spread, axis1=1, axis2=2) if self.whole else self.spread
        error = (np.sqrt(variance.T) * self.problem.unit).reshape(shape).astype(fit.coef.dtype)
        self.spread = self.problem.reported(self.spread.T).T
        self.dispersion = self.problem.reported(self.dispersion)
        covariance = None
        if self.whole and self.problem.response.many:
            covariance = np.moveaxis(self.spread, 0, -1)
        elif self.whole:
            covariance = self.spread.reshape(*shape, *shape)
        freedom, dispersion, left = (
            plain(x.reshape(np.shape(fit.converged)))
            for x in (self.freedom, self.dispersion, self.left)
        )
        if self.kind != "model" or not np.isfinite(self.left).any():
            dispersion = left = None
        return StandardErrors(
            error[1:],
            error[0],
            covariance if public else None,
            self.kind,
            freedom,
            dispersion,
            left,
            fit,
            None if public else covariance,
        )


def _reciprocal(weight: Host) -> Host:
    return np.divide(1, weight, out=np.zeros_like(weight), where=weight > 0)
