"""L2-regularized linear models on JAX: every λ, fold and target at once."""

from jaxreg.families import Family
from jaxreg.fitting.api import fit, sweep
from jaxreg.fitting.feedback import ConvergenceWarning
from jaxreg.fitting.freedom import degrees_of_freedom
from jaxreg.fitting.results import Fit, Sweep
from jaxreg.objective import cost
from jaxreg.selection.cross_validation import CrossValidation, cross_validate
from jaxreg.solvers.descent import gradient_descent, normal_equation

__all__ = [
    "ConvergenceWarning",
    "CrossValidation",
    "Family",
    "Fit",
    "Sweep",
    "cost",
    "cross_validate",
    "degrees_of_freedom",
    "fit",
    "gradient_descent",
    "normal_equation",
    "sweep",
]
