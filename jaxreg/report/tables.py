"""Results as tidy tables: one row per observation, one column per variable."""

from collections.abc import Sequence
from functools import singledispatch
from importlib.util import find_spec
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxreg.functional.descent import Descent
from jaxreg.inputs.setup import Setup
from jaxreg.report import naming
from jaxreg.results import Fit, Sweep
from jaxreg.runtime.arrays import Host
from jaxreg.selection.result import CrossValidation
from jaxreg.tuning.result import Terms, Tuning
from jaxreg.uncertainty.results import Bootstrap, PermutationTest, StandardErrors

BACKENDS = ("pandas", "polars")
INTERCEPT = "(intercept)"


class Labels(NamedTuple):
    """A column of names, kept as places in a short list until the frame is built."""

    names: Sequence[Any]
    places: Host


# A table's columns broadcast against each other, and each cell of the common shape is one row.
Columns = dict[str, Any]


def tidy(result: Any, backend: Any = "pandas") -> Any:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be 'pandas' or 'polars', not {backend!r}.")
    if find_spec(backend) is None:
        raise ImportError(f"to_frame({backend!r}) needs {backend}. Run `pip install {backend}`.")
    table = columns(result)
    cells = np.broadcast_arrays(*(c.places if isinstance(c, Labels) else c for c in table.values()))
    flat: dict[str, Any] = {name: c.flatten() for name, c in zip(table, cells, strict=True)}
    for name, column in table.items():
        if isinstance(column, Labels):
            names = nw.new_series(name, _of_one_type(column.names), backend=backend)  # type: ignore[arg-type]
            flat[name] = nw.maybe_reset_index(names[flat[name]])
    # Without PyArrow, polars cannot take a series that is still wrapped.
    native = {name: nw.to_native(column, pass_through=True) for name, column in flat.items()}
    return nw.from_dict(native, backend=backend).to_native()  # type: ignore[arg-type]


def _of_one_type(names: Sequence[Any]) -> list[Any]:
    """A column has one type, while pandas' column names can be a mixture, or tuples."""
    plain = [name.item() if isinstance(name, np.generic) else name for name in names]
    kinds = set(map(type, plain))
    return plain if len(kinds) == 1 and kinds <= {bool, int, float, str} else list(map(str, plain))


@singledispatch
def columns(result: Any) -> Columns:
    raise TypeError(f"A {type(result).__name__} has no tidy table.")


@columns.register
def _(model: Fit | Sweep) -> Columns:
    """(λ, outputs, terms)."""
    setup, fits = model._setup, model if isinstance(model, Sweep) else [model]
    # One fit at a time, so that a factored sweep does not keep its expanded coefficients.
    coef = np.stack([_terms(setup, fit.intercept, fit.coef) for fit in fits])
    lam = model.lams if isinstance(model, Sweep) else model.lam
    per_sd = {}
    if setup.feature_std is not None:
        std = np.r_[[np.nan] * setup.fit_intercept, setup.feature_std]
        per_sd = {"coef_per_sd": coef * std}
    return {
        "lam": np.reshape(lam, (len(fits), -1, 1)).astype(float),
        **_term_labels(setup, coef.shape[1]),
        "coef": coef,
        **per_sd,
        "converged": np.reshape(model.converged, (len(fits), -1, 1)),
    }


@columns.register
def _(cv: CrossValidation) -> Columns:
    """(λ, targets)."""
    lams, shape = cv.lams[:, None], (len(cv.lams), cv.mean_loss[0].size)
    curves = {
        "mean_loss": cv.mean_loss,
        "std_error": cv.std_error,
        "mean_score": cv.mean_score,
        "train_loss": None if cv.sweep is None else cv.sweep.train_loss,
    }
    converged = cv.converged.reshape(-1, *shape).all(axis=0)
    if cv.sweep is not None:
        converged &= cv.sweep.converged.reshape(shape)
    return {
        "lam": lams,
        **_target_labels(cv._setup, np.arange(shape[1])),
        **{
            name: curve.reshape(shape[0], -1) for name, curve in curves.items() if curve is not None
        },
        "converged": converged,
        "is_best_lam": lams == cv.best_lam,
        "is_lam_1se": lams == cv.lam_1se,
    }


@columns.register
def _(descent: Descent) -> Columns:
    """([λ,] steps)."""
    costs = np.asarray(descent.costs)
    return {
        "lam": np.asarray(descent.lam)[..., None],
        "step": np.arange(1, costs.shape[-1] + 1),
        "cost": costs,
    }


@columns.register
def _(tuning: Tuning) -> Columns:
    """(targets, groups)."""
    groups, lams = tuning.feature_groups, tuning.lams.reshape(len(tuning.lams), -1).T
    return {
        **_target_labels(tuning._setup, np.arange(len(lams))[:, None]),
        "group": Labels(groups.tolist(), np.arange(len(groups))),
        "features": np.bincount(tuning.membership, minlength=len(groups)),
        "lam": lams,
        "converged": np.reshape(tuning.converged, (-1, 1)),
    }


@columns.register
def _(terms: Terms) -> Columns:
    """(targets, groups)."""
    tuning = terms.tuning
    table = columns(tuning)

    def by_target(values: Host | None) -> Any:
        return np.nan if values is None else values.reshape(len(values), -1).T

    return {
        **_target_labels(tuning._setup, np.arange(len(table["lam"]))[:, None]),
        "term": table["group"],
        "features": table["features"],
        "lam": np.where(by_target(tuning._penalised), table["lam"], 0),
        "df": by_target(tuning.degrees_of_freedom),
        "spread": by_target(tuning.spreads),
    }


@columns.register
def _(draws: Bootstrap) -> Columns:
    """(outputs, terms)."""
    used = np.reshape(draws.converged.sum(axis=0), (-1, 1))
    spread = (
        np.ma.filled(np.ma.masked_invalid(x).std(axis=0, ddof=1), np.nan)
        for x in (draws.intercept, draws.coef)
    )
    return _uncertain(draws, *spread) | {"draws": used}


@columns.register
def _(errors: StandardErrors) -> Columns:
    """(outputs, terms)."""
    return _uncertain(errors, errors.intercept, errors.coef)


@columns.register
def _(test: PermutationTest) -> Columns:
    """(targets,)."""
    null = test.null_scores.reshape(len(test.null_scores), -1)
    return {
        **_target_labels(test._setup, np.arange(null.shape[1])),
        "best_lam": test.best_lam,
        "score": test.score,
        "null_mean": null.mean(axis=0),
        "p_value": test.p_value,
        "converged": test.converged & test.null_converged.all(axis=0),
    }


def _uncertain(result: Bootstrap | StandardErrors, intercept_error: Any, error: Any) -> Columns:
    """The fit's own table, with standard errors and 95% intervals."""
    setup, table = result.fit._setup, columns(result.fit)
    converged = table.pop("converged")
    ends = zip(result.intercept_interval(), result.interval(), strict=True)
    low, high = (_terms(setup, *end) for end in ends)
    errors = _terms(setup, intercept_error, error)
    return table | {"std_error": errors, "low": low, "high": high, "converged": converged}


def _terms(setup: Setup, intercept: Any, coef: Host) -> Host:
    """(outputs, terms), where the intercept, if one was fitted, is the first term."""
    coef = coef.reshape(len(coef), -1).T
    return np.hstack([np.reshape(intercept, (-1, 1)), coef]) if setup.fit_intercept else coef


def _term_labels(setup: Setup, outputs: int) -> Columns:
    """The names along the last two axes, (outputs, terms)."""
    features = [naming.feature(setup, j) for j in range(len(setup.penalty_factor))]
    terms = [INTERCEPT] * setup.fit_intercept + features
    labels = _output_labels(setup, np.arange(outputs)[:, None])
    return labels | {"term": Labels(terms, np.arange(len(terms)))}


def _output_labels(setup: Setup, places: Host) -> Columns:
    kind = naming.output_kind(setup)
    return {kind: Labels(naming.outputs(setup, places.size), places)} if kind else {}


def _target_labels(setup: Setup, places: Host) -> Columns:
    return _output_labels(setup, places) if setup.many else {}
