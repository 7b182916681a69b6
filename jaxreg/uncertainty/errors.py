"""`standard_errors`."""

from typing import Any

import numpy as np

from jaxreg.design.processes import fitting_scope
from jaxreg.holders import holder_hint, model_of
from jaxreg.inputs.frames import warn_reordered
from jaxreg.inputs.kernels import refuse_kernel
from jaxreg.inputs.options import flag
from jaxreg.results import Fit, plain
from jaxreg.runtime.arrays import Host
from jaxreg.tuning.result import Tuning
from jaxreg.uncertainty.cautions import warn_shut_off, warn_unsound
from jaxreg.uncertainty.freedom import problem_of
from jaxreg.uncertainty.gathering import Gathered
from jaxreg.uncertainty.results import StandardErrors

# A covariance of at most so many numbers is always kept, for `interval_at`.
KEPT = 1 << 20


def standard_errors(
    fit: Any,
    X: Any,
    y: Any,
    *,
    kind: str = "sandwich",
    groups: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    frequency_weights: bool = False,
    shrinkage: bool = True,
    keep_covariance: bool = False,
    memory: float | None = None,
) -> StandardErrors:
    """The standard errors of a `Fit` or a `Tuning`. Pass the data that was fitted.

    The covariance is H⁻¹·(M + φλP)·H⁻¹, where H is the Hessian of the loss and the penalty, M the
    covariance of the loss's gradient, and φ the dispersion, which a REML `Tuning` supplies. For a
    fit from `cross_validate` or `tune_penalties`, the sandwich also allows for λ's uncertainty,
    and a 95% interval covers the truth about that often, on average over the coefficients or rows.

    Args:
        kind: "sandwich" takes M from the rows' own gradients, allowing for their leverage, and
            needs only independent rows. "model" takes it from the family's variance, and λ as
            known.
        groups: One label per row, where groups are independent and their rows are not.
        sample_weight, offset: As they were given to the fit.
        frequency_weights: Whether a row of weight 2 is two independent observations. By default
            it is one, as in `bootstrap`.
        shrinkage: Whether to add φλP, for what the penalty may have shrunk away. Without it, the
            errors say only how the estimate varies.
        keep_covariance: Whether to keep the whole covariance matrix.
        memory: The bytes allowed for everything but your data and the results.

    >>> import jaxreg
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> jaxreg.standard_errors(jaxreg.fit(X, y, 0), X, y, kind="model").coef.round(4)
    array([0.6481])
    """
    tuning = fit if isinstance(fit, Tuning) else None
    _check(fit := model_of(fit), kind, groups, offset)
    counted, shrinkage = flag("frequency_weights", frequency_weights), flag("shrinkage", shrinkage)
    public = flag("keep_covariance", keep_covariance)
    # REML takes each row as one observation.
    given = tuning.dispersion if tuning and tuning.criterion == "reml" and not counted else None
    with fitting_scope():
        problem = problem_of(fit, X, y, sample_weight, offset, memory)
        warn_reordered(X=X, groups=groups)
        whole = public or ((len(fit.coef) + 1) * problem.columns) ** 2 * problem.targets <= KEPT
        found = Gathered(problem, fit, kind, groups, counted, shrinkage, whole, given)
        found.gather(problem, fit, np.ravel(fit.converged))
        found.relax()
    warn_unsound(found)
    warn_shut_off(found, tuning)
    return _result(found, public)


def _check(fit: Fit, kind: str, groups: Any, offset: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be a jaxreg.Fit, not {type(fit).__name__}.{holder_hint(fit)}")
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


def _result(found: Gathered, public: bool) -> StandardErrors:
    problem, fit, unit = found.problem, found.fit, found.problem.coef_unit
    shape = len(fit.coef) + 1, *np.shape(fit.intercept)
    # A class without weight has no estimate.
    spread = found.spread.reshape(*found.spread.shape[:-1], -1, problem.columns)
    spread = problem.for_all_classes(spread, np.nan).reshape(*found.spread.shape[:-1], -1)
    variance = np.einsum("trw,trw->tw", spread, spread) if found.whole else spread
    error = (np.sqrt(variance.T) * unit).reshape(shape).astype(fit.coef.dtype)
    root = matrix = None
    with np.errstate(over="ignore", invalid="ignore"):
        if found.whole:
            spread *= unit[:, None, None]
            root = np.moveaxis(spread, 0, -1).reshape(-1, *shape).swapaxes(0, 1).copy()
        if public:
            matrix = np.moveaxis(spread.mT @ spread, 0, -1)
            matrix = matrix if problem.response.many else matrix.reshape(*shape, *shape)
        dispersion = found.dispersion * unit * unit
        priors = None if found.priors is None else found.priors * unit[:, None] * unit[:, None]

    def shaped(values: Host) -> Any:
        return plain(values.reshape(np.shape(fit.converged)))

    estimated = found.kind == "model" and np.isfinite(found.left).any()
    left = found.groups - 1 if found.grouped else found.left
    return StandardErrors(
        error[1:],
        error[0],
        matrix,
        found.kind,
        shaped(found.freedom),
        shaped(dispersion) if estimated else None,
        shaped(left) if estimated or found.grouped else None,
        fit,
        found.shrinkage,
        root,
        priors,
    )
