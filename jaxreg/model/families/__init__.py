"""The families, one record in a file each. Slopes and curvatures come from autodiff."""

from jaxreg.model.families.binomial import BINOMIAL
from jaxreg.model.families.custom import Family, likelihood_of
from jaxreg.model.families.gamma import GAMMA
from jaxreg.model.families.likelihood import Likelihood, Weights
from jaxreg.model.families.linear import LINEAR
from jaxreg.model.families.logistic import LOGISTIC
from jaxreg.model.families.negative_binomial import NegativeBinomial
from jaxreg.model.families.poisson import POISSON
from jaxreg.model.families.softmax import SOFTMAX
from jaxreg.model.families.tweedie import Tweedie

__all__ = [
    "BUILT_IN",
    "WITH_PARAMETERS",
    "AnyFamily",
    "Family",
    "Likelihood",
    "NegativeBinomial",
    "Tweedie",
    "Weights",
    "resolve",
]

BUILT_IN = {own.name: own for own in (LINEAR, LOGISTIC, SOFTMAX, POISSON, BINOMIAL, GAMMA)}
# Dataclasses of numbers with a `likelihood()`, by their names in a file.
WITH_PARAMETERS = {"tweedie": Tweedie, "negative_binomial": NegativeBinomial}
AnyFamily = str | Family | Tweedie | NegativeBinomial


def resolve(family: AnyFamily) -> Likelihood:
    """The likelihood for a user's `family` argument."""
    if isinstance(family, tuple(WITH_PARAMETERS.values())):
        return family.likelihood()  # type: ignore[union-attr]
    if isinstance(family, Family):
        return likelihood_of(family)
    if any(family is kind for kind in WITH_PARAMETERS.values()):
        raise TypeError("family is a class. Call it, as in Tweedie(1.5) or NegativeBinomial().")
    if not isinstance(family, str):
        raise TypeError(
            f"family must be a name, an object like jaxreg.Tweedie(1.5), or a jaxreg.Family, not "
            f"{family!r}. "
            "Wrap a loss of your own as jaxreg.Family(loss)."
        )
    if family not in BUILT_IN:
        names = ", ".join(map(repr, BUILT_IN))
        raise ValueError(
            f"family={family!r} is unknown. Use one of {names}, jaxreg.Tweedie(power), "
            "jaxreg.NegativeBinomial(), or a jaxreg.Family."
        )
    return BUILT_IN[family]
