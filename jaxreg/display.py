"""A few lines about a result, as text and as HTML.

Each line is keyed by the attribute that holds the rest. Our own words are ASCII, so that printing
a result works in any console and log.
"""

from collections.abc import Callable
from functools import singledispatch
from html import escape
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg import naming
from jaxreg.families import resolve
from jaxreg.fitting.results import Fit, Setup, Sweep
from jaxreg.naming import counted, short
from jaxreg.selection.cross_validation import CrossValidation
from jaxreg.solvers.descent import Descent

MOST_ITEMS = 4


class Summary(NamedTuple):
    heading: list[str]
    facts: dict[str, str]


def text(result: Any) -> str:
    heading, facts = summary(result)
    width = max(map(len, facts), default=0)
    lines = [f"  {key:<{width}}  {value}" for key, value in facts.items()]
    return "\n".join([f"{type(result).__name__}: {', '.join(heading)}", *lines])


def html(result: Any) -> str:
    heading, facts = summary(result)
    left = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {left}>{escape(key)}</th><td {left}>{escape(value)}</td></tr>"
        for key, value in facts.items()
    )
    # The classes keep Jupyter from typesetting a name with dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(type(result).__name__)}</b>: '
        f"{escape(', '.join(heading))}<table>{rows}</table></div>"
    )


@singledispatch
def summary(result: Any) -> Summary:
    """Without anything better to say, the result's fields."""
    fields = {key: value for key, value in vars(result).items() if not key.startswith("_")}
    return Summary(
        [counted(len(fields), "field")], {key: _field(value) for key, value in fields.items()}
    )


@summary.register
def _(fit: Fit) -> Summary:
    setup, facts = fit._setup, {"lam": _span(fit.lam)} | _classes(fit._setup)
    if setup.fit_intercept:
        facts["intercept"] = _span(fit.intercept)
    facts["coef"] = _by_feature(setup, fit.coef, lambda j: _number(fit.coef[j]))
    facts["converged"] = _converged(fit.converged)
    return Summary(_model(setup, np.size(fit.intercept)), facts)


@summary.register
def _(sweep: Sweep) -> Summary:
    # The shape comes from the intercepts, because reading `coef` would expand a factored sweep.
    setup, outputs = sweep._setup, sweep.intercept.shape[1:]
    facts = {"lams": _span(sweep.lams)} | _classes(setup)
    facts["coef"] = f"shape {(len(sweep), len(setup.penalty_factor), *outputs)}"
    facts["train_loss"] = f"{naming.loss_name(setup)} {_range(sweep.train_loss)}"
    facts["converged"] = _converged(sweep.converged)
    return Summary(_model(setup, int(np.prod(outputs))), facts)


@summary.register
def _(cv: CrossValidation) -> Summary:
    setup, count = cv._setup, cv.mean_loss[0].size
    best = np.broadcast_to((cv.lams[:, None] == cv.best_lam).argmax(axis=0), count)

    def at_best(values: Any) -> Any:
        return values.reshape(len(cv.lams), count)[best, np.arange(count)]

    where = "at best_lam" + (", averaged over targets" if count > 1 else "")
    error = "" if count > 1 else f" +/- {at_best(cv.std_error)[0]:.2g}"
    facts = {
        "lams": _span(cv.lams),
        "best_lam": _span(cv.best_lam) + _edge(cv),
        "lam_1se": _span(cv.lam_1se),
        "mean_loss": f"{naming.loss_name(setup)} {_mean(at_best(cv.mean_loss))}{error} {where}",
    }
    if cv.metric is not None:
        facts["mean_score"] = f"{short(cv.metric, 40)} {_mean(at_best(cv.mean_score))} {where}"
    refitted = [] if cv.sweep is None else [cv.sweep.converged.ravel()]
    facts["converged"] = _converged(np.concatenate([cv.converged.ravel(), *refitted]))
    scheme = "leave-one-out" if cv.loss is None else counted(len(cv.loss), "fold")
    return Summary([*_model(setup, count), scheme] + ["no refit"] * (cv.best is None), facts)


@summary.register
def _(descent: Descent) -> Summary:
    # JAX also fills a pytree with tracers, shapes and axis numbers.
    concrete = (isinstance(x, np.ndarray | jax.Array) and not _traced(x) for x in descent)
    if not all(concrete) or np.ndim(descent.costs) != np.ndim(descent.lam) + 1:
        return Summary(["no values"], {key: repr(x) for key, x in descent._asdict().items()})
    theta, costs = np.asarray(descent.theta), np.asarray(descent.costs)
    few = theta.ndim == 1 and len(theta) <= 2 * MOST_ITEMS
    facts = {
        "lam": _span(descent.lam),
        "theta": ", ".join(map(_number, theta)) if few else f"shape {theta.shape}",
    }
    if costs.size:
        first, last = costs[..., 0], costs[..., -1]
        facts["costs"] = f"{_range(first)} after the first step, {_range(last)} after the last"
        # The margin is for a descent that began at the minimum, and moves only by rounding.
        if not np.all(np.isfinite(last) & (last <= first + 1e-3 * np.abs(first))):
            facts["costs"] += " (DIVERGING: lower the learning rate)"
    facts["grad_norm"] = _range(descent.grad_norm)
    return Summary([counted(costs.shape[-1], "step")], facts)


def _traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _model(setup: Setup, targets: int) -> list[str]:
    name = resolve(setup.family).name
    words = ["custom family" if name == "custom" else name]
    words.append(counted(len(setup.penalty_factor), "feature"))
    flags = {
        counted(targets, "target"): setup.many,
        "standardized": setup.standardize,
        "offset": setup.has_offset,
        "no intercept": not setup.fit_intercept,
    }
    return words + [word for word, holds in flags.items() if holds]


def _classes(setup: Setup) -> dict[str, str]:
    if setup.classes is None:
        return {}
    return {"classes": _some([short(c) for c in setup.classes[:MOST_ITEMS]], len(setup.classes))}


def _by_feature(setup: Setup, coef: Any, describe: Callable[[int], str]) -> str:
    """Every feature if there are few, or else those with the largest coefficients."""
    if coef.ndim > 1:
        return f"shape {coef.shape}, {_range(coef)}"
    few = len(coef) <= MOST_ITEMS
    shown = range(len(coef)) if few else np.argsort(-np.abs(coef), kind="stable")[: MOST_ITEMS - 1]
    items = [f"{short(naming.feature(setup, j))}: {describe(j)}" for j in shown]
    return ", ".join(items) + ("" if few else f" and {len(coef) - len(items):,} smaller")


def _edge(cv: CrossValidation) -> str:
    # Nothing lies below λ = 0.
    ends = [lam for lam in (cv.lams.min(), cv.lams.max()) if lam > 0]
    count = np.isin(cv.best_lam, ends).sum()
    if not count or np.ptp(cv.lams) == 0:
        return ""
    return f" ({count:,} on the edge of lams)" if np.ndim(cv.best_lam) else " (on the edge of lams)"


def _converged(converged: Any) -> str:
    size, failed = np.size(converged), np.size(converged) - np.count_nonzero(converged)
    if size == 1:
        return "NO" if failed else "yes"
    return f"NO: {failed:,} of {size:,} fits did not" if failed else f"yes, all {size:,} fits"


def _some(items: list[str], total: int) -> str:
    return ", ".join(items) + (f" and {total - len(items):,} more" if total > len(items) else "")


def _number(value: Any) -> str:
    return f"{float(value) + 0.0:.4g}"  # adding zero turns -0.0 into 0.0


def _mean(values: Any) -> str:
    """Of those that are defined: a metric may not be, for some targets."""
    defined = values[~np.isnan(values)]
    return _number(defined.mean() if defined.size else np.nan)


def _range(values: Any) -> str:
    values = np.asarray(values)
    if not values.size:
        return "none"
    low, high = (_number(end.reduce(values, axis=None)) for end in (np.fmin, np.fmax))
    gaps = " and nan" if low != "nan" and np.isnan(values.min()) else ""
    return (low if low == high else f"{low} to {high}") + gaps


def _span(values: Any) -> str:
    """A few numbers in full, or their count and range."""
    values = np.ravel(values)
    if len(values) <= MOST_ITEMS:
        return ", ".join(map(_number, values))
    return f"{len(values):,} values, {_range(values)}"


def _field(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        return f"shape {value.shape}"
    return short(str(value).partition("\n")[0], 72)
