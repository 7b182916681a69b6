"""The warnings of `standard_errors`."""

import numpy as np

from jaxreg.runtime.feedback import ConvergenceWarning, listed, warn
from jaxreg.tuning.result import Tuning
from jaxreg.uncertainty.gathering import Gathered

# A group with fewer effective parameters than this has been shut off. So has a whole model with
# fewer than this for each feature, and less than one in all.
SHUT_OFF = 0.1


def warn_unsound(found: Gathered) -> None:
    failed = np.flatnonzero(~np.ravel(found.fit.converged))
    if len(failed):
        warn(
            f"fit did not converge{found.naming(failed)}, so those standard errors are NaN.",
            ConvergenceWarning,
        )
    if found.deficient:
        warn(
            "X is rank-deficient in its unpenalised columns, so the data does not determine "
            "every coefficient. These are the errors of the solution of minimum norm."
        )
    if (
        found.kind == "model"
        and found.problem.likelihood.rate is None
        and np.isfinite(found.left).any()
    ):
        warn(
            "kind='model' takes the loss for a log-likelihood with a dispersion of 1, but the "
            f"data shows {found.dispersion[np.isfinite(found.left)][0]:.3g}. The errors use the "
            "estimate, as for a Gamma model. kind='sandwich' assumes neither."
        )


def warn_shut_off(found: Gathered, tuning: Tuning | None) -> None:
    """Where a signal is too weak to estimate its λ, a search may choose the largest.

    That can befall the whole model, or any group with a λ of its own. It matters where the
    errors take λ as known.
    """
    if found.doubted:
        return
    intercepts = found.problem.fit_intercept * max(1, found.problem.columns - 1)
    constant = found.freedom - intercepts < min(1, SHUT_OFF * len(found.fit.coef))
    by_group = tuning.df_of if tuning and tuning.degrees_of_freedom is not None else {}
    if shut := [label for label, freedom in by_group.items() if np.any(freedom < SHUT_OFF)]:
        what = f"Tuning has shrunk the columns of {listed(shut)}"
    elif found.shrinkage and (constant := constant & (found.dispersion > 0)).any():
        which = found.naming(np.flatnonzero(constant))
        what = f"The penalty has shrunk the columns{which}" + "," * bool(which)
    else:
        return
    warn(
        f"{what} to almost nothing, so their intervals are too narrow: they take that λ as "
        "known. The default errors of a fit from cross_validate or tune_penalties do not. To "
        "estimate a column's own effect, give it a penalty_factor of 0."
    )
