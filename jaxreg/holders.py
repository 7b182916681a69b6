"""Results that hold a fit, and what to tell a caller who takes one for the fit itself."""

from typing import TYPE_CHECKING, Any

from jaxreg.results import Fit, HasStatus, Sweep


class HasBest(HasStatus):
    """A result that is no model itself, and holds its `Fit` as `best`."""

    if not TYPE_CHECKING:  # A type checker would take any attribute to exist.

        def __getattr__(self, name: str) -> Any:
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            if not name.startswith("_") and name in (*dir(Fit), *Fit.__annotations__):
                message += f". The fitted model is .best, so use .best.{name}."
            raise AttributeError(message)


def model_of(result: Any) -> Any:
    """A `Tuning` stands for its fit."""
    return result.best if hasattr(type(result), "lam_of") else result


def holder_hint(result: Any) -> str:
    """Where the fit is, in something that was given in its place."""
    if isinstance(result, HasBest):
        return " Pass its .best."
    if isinstance(result, Sweep):
        return " Pass one of its fits, as sweep[i]."
    if hasattr(result, "fit") and isinstance(result.fit, Fit):
        return " Pass its .fit."
    return " Pass an estimator's result_, or after a search its result_.best." * hasattr(
        result, "get_params"
    )
