"""L2-regularized linear models on JAX: every λ, fold and target at once."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jaxreg.api import fit, sweep
from jaxreg.batch import Batch
from jaxreg.engine.status import Status
from jaxreg.functional.cost import cost
from jaxreg.functional.descent import gradient_descent, normal_equation
from jaxreg.functional.solve import solve
from jaxreg.model.families import Family, NegativeBinomial, Tweedie
from jaxreg.model.penalty import difference_penalty
from jaxreg.model.terms import Interaction, Polynomial, Smooth, Surface
from jaxreg.report import batches as _batches  # noqa: F401
from jaxreg.report import display as _display
from jaxreg.report import tables as _tables
from jaxreg.results import Fit, Sweep
from jaxreg.runtime import shown as _shown
from jaxreg.runtime.feedback import ConvergenceWarning
from jaxreg.selection.cross_validation import cross_validate
from jaxreg.selection.result import CrossValidation
from jaxreg.storage.files import load, save
from jaxreg.tuning.api import tune_penalties
from jaxreg.tuning.result import Tuning
from jaxreg.uncertainty.errors import standard_errors
from jaxreg.uncertainty.freedom import degrees_of_freedom
from jaxreg.uncertainty.permutation import permutation_test
from jaxreg.uncertainty.resampling import bootstrap
from jaxreg.uncertainty.results import Bootstrap, PermutationTest, StandardErrors

if TYPE_CHECKING:
    from jaxreg import estimators as estimators
    from jaxreg import plots as plots

__all__ = [
    "Batch",
    "Bootstrap",
    "ConvergenceWarning",
    "CrossValidation",
    "Family",
    "Fit",
    "Interaction",
    "NegativeBinomial",
    "PermutationTest",
    "Polynomial",
    "Smooth",
    "StandardErrors",
    "Status",
    "Surface",
    "Sweep",
    "Tuning",
    "Tweedie",
    "bootstrap",
    "cost",
    "cross_validate",
    "degrees_of_freedom",
    "difference_penalty",
    "fit",
    "gradient_descent",
    "load",
    "normal_equation",
    "permutation_test",
    "save",
    "solve",
    "standard_errors",
    "sweep",
    "tune_penalties",
]


def __getattr__(name: str) -> ModuleType:
    """`estimators` and `plots` load on first use, because they import sklearn and matplotlib."""
    if name in ("estimators", "plots"):
        return importlib.import_module(f"jaxreg.{name}")
    raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")


def _plot(name: str, *args: Any, **options: Any) -> Any:
    return getattr(__getattr__("plots"), name)(*args, **options)


_shown.VIEWS.update(text=_display.text, html=_display.html, table=_tables.tidy, plot=_plot)
