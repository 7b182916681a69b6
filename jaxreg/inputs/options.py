"""The options that every fitting function takes."""

import difflib
import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypedDict, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxreg.design.processes import fitting_scope, run_call
from jaxreg.design.workspace import Wishes
from jaxreg.inputs.agreement import BY_ROW, agreed
from jaxreg.inputs.checks import as_bytes
from jaxreg.inputs.frames import received, warn_reordered
from jaxreg.model.families import AnyFamily
from jaxreg.model.terms import AnyTerm

P = ParamSpec("P")
R = TypeVar("R")


class Options(TypedDict, total=False):
    family: AnyFamily
    sample_weight: ArrayLike | None
    class_weight: str | Mapping[Any, float] | None
    offset: ArrayLike | None
    penalty_factor: ArrayLike | Mapping[Any, float] | None
    penalty_matrix: Any
    kernel: str | None
    kernel_options: Mapping[str, Any] | None
    terms: Sequence[AnyTerm] | None
    missing: str
    standardize: bool
    fit_intercept: bool
    init: Any
    dtype: DTypeLike | None
    tol: float | None
    max_iter: int
    progress: bool | None
    memory: float | None
    devices: Sequence[Any] | None
    jit: bool | None


DEFAULTS: dict[str, Any] = dict.fromkeys(Options.__annotations__) | {
    "family": "linear",
    "missing": "error",
    "standardize": False,
    "fit_intercept": True,
    "max_iter": 500,
}

HELP = """
    Options, all by keyword:
        family: "linear", "logistic", "softmax", "poisson", "binomial", "gamma", a `Tweedie`, a
            `NegativeBinomial`, or a `Family` of your own.
        sample_weight: One weight per row, or per row and target. A weight of 2 is the row written
            twice. y may have a gap where its weight is 0.
        class_weight: "balanced", or a dict from label to weight. Multiplies `sample_weight`.
        offset: Added to each row's linear predictor, such as the log of an exposure.
        penalty_factor: Multiplies λ for each feature; 0 leaves it free. A dict gives it by column.
            With the shape (features, targets), each target has its own.
        penalty_matrix: P for the penalty (λ/2)·θᵀPθ: symmetric and positive semi-definite.
        kernel, kernel_options: One of scikit-learn's pairwise kernels, or "precomputed".
        terms: A list of `Smooth`, `Surface`, `Interaction` and `Polynomial`, which make features.
        missing: With "mean", a gap in numbers gets its column's mean, and a 0/1 feature marks it.
        standardize: Penalise the coefficients of z-scored features. Results keep X's units.
        fit_intercept: The intercept is never penalised.
        init: A `Fit` to start from, for fits at one λ. It changes the time, never the answer.
        dtype: That of `coef`. By default float32 only for X in float32 or half precision.
        tol: The relative error allowed in the coefficients: 1e-6, or 1e-3 in float32.
        max_iter: The most passes over the data for one λ, fold and target.
        progress: Whether to show a bar. By default it appears after two seconds, except in logs.
        memory: Bytes for all but your data and the results. By default, 60% of what is free.
        devices: JAX devices over which to spread the rows.
        jit: True runs the solver as compiled programs, and False steps it from Python. By default
            it is compiled on several devices, and on a GPU where X is there or the work repays
            that. The answers are the same.
"""

TABLES = ("X", *BY_ROW, "penalty_matrix")
# What users of other libraries are likely to type.
FOREIGN = {"alpha": "lam", "alphas": "lams", "C": "lam", "Cs": "lams", "lambda_": "lam"}
FOREIGN |= {"weights": "sample_weight", "scoring": "metric", "random_state": "seed", "nfolds": "cv"}
FOREIGN |= dict.fromkeys(["gamma", "degree", "coef0", "kernel_params"], "kernel_options")


def refuse_unknown(caller: str, given: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in given.keys() - known:
        close = difflib.get_close_matches(FOREIGN.get(name, name), known, 1, 0.75)
        hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
        hint += " λ is 1/C." * (name in ("C", "Cs"))
        if name in ("alpha", "alphas"):
            hint += " λ is Ridge's alpha, or PoissonRegressor's times the number of rows."
        raise TypeError(f"{caller}() has no option {name!r}. {hint}")


def fitting_function(function: Callable[P, R]) -> Callable[P, R]:
    """Show the options in the signature, refuse unknown ones, and allow float64 for the call."""
    signature = inspect.signature(function)
    named = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in DEFAULTS.items()
    ]
    known = [p.name for p in named + options]

    def bind(*args: Any, **kwargs: Any) -> dict[str, Any]:
        refuse_unknown(function.__name__, kwargs, known)
        if any(isinstance(a, jax.core.Tracer) for a in (*args, *kwargs.values())):
            raise TypeError(
                f"{function.__name__}() returns NumPy arrays and cannot run under jit, grad or "
                "vmap. Use jaxreg.solve there."
            )
        try:
            given = dict(signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{function.__name__}(): {error}.") from None
        rest = given.pop("options", {})
        return given | rest

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        def once(link: Any) -> R:
            given = bind(*args, **kwargs)
            tables.update({k: received(k, given[k]) for k in TABLES if k in given.keys() - tables})
            given |= tables
            warn_reordered(**{name: given.get(name) for name in ("X", *BY_ROW)})
            return function(**agreed(link, wishes_of(given), given) if link else given)  # type: ignore[call-arg]

        tables: dict[str, Any] = {}  # A stream can be read only once, like a generator of splits.
        with fitting_scope():
            return run_call(once, kwargs.get("devices"), not isinstance(kwargs.get("cv"), Iterator))

    call.__signature__ = signature.replace(parameters=named + options)  # type: ignore[attr-defined]
    call.__doc__ = (function.__doc__ or "").replace("\n    <options>\n", HELP)
    return call


def wishes_of(given: Mapping[str, Any]) -> Wishes:
    jit = None if given.get("jit") is None else flag("jit", given["jit"])
    return Wishes.of(given["X"], given.get("devices"), as_bytes(given.get("memory")), jit)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1:
        hint = " Leave it out for the default." * (value is None)
        raise TypeError(f"{name} must be a whole number, not {value!r}.{hint}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return int(value)  # type: ignore[call-overload]


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < float("inf"):
        raise ValueError(f"{name} must be positive and finite, but is {value}.")
    return float(value)
