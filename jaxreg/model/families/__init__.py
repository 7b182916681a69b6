"""The families, one record in a file each. Slopes and curvatures come from autodiff."""

from jaxreg.model.families.custom import Family, likelihood_of
from jaxreg.model.families.likelihood import Likelihood, Weights
from jaxreg.model.families.linear import LINEAR
from jaxreg.model.families.logistic import LOGISTIC
from jaxreg.model.families.poisson import POISSON
from jaxreg.model.families.softmax import SOFTMAX

__all__ = ["BUILT_IN", "Family", "Likelihood", "Weights", "resolve"]

BUILT_IN = {likelihood.name: likelihood for likelihood in (LINEAR, LOGISTIC, SOFTMAX, POISSON)}


def resolve(family: str | Family) -> Likelihood:
    """The likelihood for a user's `family` argument."""
    if isinstance(family, Family):
        return likelihood_of(family)
    if not isinstance(family, str):
        raise TypeError(
            f"family must be a name or a jaxreg.Family, not {family!r}. "
            "Wrap a loss of your own as jaxreg.Family(loss)."
        )
    if family not in BUILT_IN:
        names = ", ".join(map(repr, BUILT_IN))
        raise ValueError(f"family={family!r} is unknown. Use one of {names}, or a jaxreg.Family.")
    return BUILT_IN[family]
