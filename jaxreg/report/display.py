"""A few lines about a result, as text and as HTML.

Each line is keyed by the attribute that holds the rest. Our own words are ASCII, so that printing
a result works in any console and log.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch
from html import escape
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.engine.status import Status
from jaxreg.functional.descent import Descent
from jaxreg.functional.rounding import is_known
from jaxreg.inputs.setup import Setup
from jaxreg.model.families import WITH_PARAMETERS, resolve
from jaxreg.report import naming
from jaxreg.report.naming import counted, short
from jaxreg.results import Fit, Sweep
from jaxreg.selection.result import CrossValidation
from jaxreg.selection.search import Reason
from jaxreg.tuning.result import Tuning
from jaxreg.uncertainty.results import Bootstrap, PermutationTest, StandardErrors

MOST_ITEMS, MOST_TERMS = 4, 30
VARIES = "how the shrunken estimate varies, not where the truth is"
PERMUTED = {"rows": "", "shifts": " by circular shifts", "groups": " of whole groups"}


class Overview(NamedTuple):
    heading: list[str]
    facts: dict[str, str]


def text(result: Any) -> str:
    heading, facts = summary(result)
    width = max(map(len, facts), default=0)
    below = "\n" + " " * (width + 4)
    lines = [f"  {key:<{width}}  {value}".replace("\n", below) for key, value in facts.items()]
    return "\n".join([f"{type(result).__name__}: {', '.join(heading)}", *lines])


def html(result: Any) -> str:
    heading, facts = summary(result)
    left = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {left}>{escape(key)}</th><td {_style(value)}>{escape(value)}</td></tr>"
        for key, value in facts.items()
    )
    # The classes keep Jupyter from typesetting a name with dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(type(result).__name__)}</b>: '
        f"{escape(', '.join(heading))}<table>{rows}</table></div>"
    )


def _style(value: str) -> str:
    """A fact of several lines is a table, whose columns must stay aligned."""
    table = ";white-space:pre;font-family:monospace" * ("\n" in value)
    return f'style="text-align:left{table}"'


@singledispatch
def summary(result: Any) -> Overview:
    raise TypeError(f"No summary is registered for {type(result).__name__}.")


def _lam(fit: Fit) -> str:
    """A tuned fit's λ are in its penalty factors."""
    groups = fit._setup.searched
    return f"tuned for {counted(groups.max() + 1, 'group')}" if np.ndim(groups) else _span(fit.lam)


@summary.register
def _(fit: Fit) -> Overview:
    setup, facts = fit._setup, {"lam": _lam(fit)} | _classes(fit._setup)
    if setup.fit_intercept:
        facts["intercept"] = _span(fit.intercept)
    facts["coef"] = f"shape {fit.coef.shape}, {_range(fit.coef)}"
    if fit.coef.ndim == 1:
        facts["coef"] = _by_feature(fit, lambda j: _number(fit.coef[j]))
    facts["converged"] = _converged(fit.status)
    return Overview(_fitted(fit), facts)


@summary.register
def _(sweep: Sweep) -> Overview:
    # The shape comes from the intercepts, because reading `coef` would expand a factored sweep.
    setup, outputs = sweep._setup, sweep.intercept.shape[1:]
    facts = {"lams": _span(sweep.lams)} | _classes(setup)
    facts["coef"] = f"shape {(len(sweep), len(setup.penalty_factor), *outputs)}"
    facts["train_loss"] = f"{naming.loss_name(setup)} {_range(sweep.train_loss)}"
    facts["converged"] = _converged(sweep.status)
    return Overview(_model(setup, int(np.prod(outputs))), facts)


@summary.register
def _(cv: CrossValidation) -> Overview:
    setup, count = cv._setup, cv.mean_loss[0].size
    best = np.broadcast_to((cv.lams[:, None] == cv.best_lam).argmax(axis=0), count)

    def at_best(values: Any) -> Any:
        return values.reshape(len(cv.lams), count)[best, np.arange(count)]

    searched = cv.reason not in (None, Reason.GIVEN)
    where = "at best_lam" + (", averaged over targets" if count > 1 else "")
    error = "" if count > 1 else f" +/- {_number(at_best(cv.std_error)[0], 2)}"
    facts = {
        "lams": _span(cv.lams) + f" (ended as {cv.reason})" * searched,
        "best_lam": _span(cv.best_lam) + _edge(cv) * (not searched),
        "lam_1se": _span(cv.lam_1se),
        "mean_loss": f"{naming.loss_name(setup)} {_mean(at_best(cv.mean_loss))}{error} {where}",
    }
    if cv.metric is not None:
        each = cv.mean_score.shape == cv.mean_loss.shape
        score = (
            f"{_mean(at_best(cv.mean_score))} {where}"
            if each
            else f"{_number(cv.mean_score[best[0]])} at best_lam"
        )
        facts["mean_score"] = f"{short(cv.metric, 40)} {score}"
    if cv.test_loss is not None:

        def outer(values: Any) -> str:
            folds = counted(len(values), "outer fold")
            return f"{_mean(values)} on {folds}" + ", averaged over targets" * (values[0].size > 1)

        facts["test_loss"] = f"{naming.loss_name(setup)} {outer(cv.test_loss)}"
        if cv.test_score is not None and cv.metric is not None:
            facts["test_score"] = f"{short(cv.metric, 40)} {outer(cv.test_score)}"
    refitted = [] if cv.sweep is None else [cv.sweep.status.ravel()]
    facts["converged"] = _converged(np.concatenate([cv.status.ravel(), *refitted]))
    scheme = (
        "leave-one-out"
        if cv.loss is None
        else counted(len(cv.loss), "consecutive " * setup.consecutive_folds + "fold")
    )
    return Overview([*_model(setup, count), scheme] + ["no refit"] * (cv.best is None), facts)


@summary.register
def _(descent: Descent) -> Overview:
    # JAX also fills a pytree with tracers, shapes and axis numbers.
    concrete = (isinstance(x, np.ndarray | jax.Array) and is_known(x) for x in descent)
    if not all(concrete) or np.ndim(descent.costs) != np.ndim(descent.lam) + 1:
        return Overview(["no values"], {key: repr(x) for key, x in descent._asdict().items()})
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
    return Overview([counted(costs.shape[-1], "step")], facts)


@summary.register
def _(tuning: Tuning) -> Overview:
    targets, reml = np.size(tuning.mean_loss), tuning.criterion == "reml"
    loss = "leave-one-out " * reml + naming.loss_name(tuning._setup)
    facts = {"summary": _terms(tuning)}
    kept = not reml and len(tuning.lams) > 1 and bool(np.all(tuning.lams == tuning.single_lam))
    if tuning.dispersion is not None and resolve(tuning._setup.family).dispersed:
        facts["dispersion"] = _range(tuning.dispersion)
    facts |= {
        "mean_loss": f"{loss} {_mean(tuning.mean_loss)}"
        + ", averaged over targets" * (targets > 1),
        "single_lam": _span(tuning.single_lam) + " (kept for every group)" * kept,
        "single_loss": _mean(tuning.single_loss),
        "converged": _converged(tuning.status),
    }
    heading = [*_model(tuning._setup, targets), counted(len(tuning.feature_groups), "group")]
    return Overview(heading + ["REML"] * reml + _folds(tuning._setup), facts)


def _terms(tuning: Tuning) -> str:
    """A table with a line for each. Of very many, those with the largest effects."""
    count, penalised = len(tuning.feature_groups), tuning._penalised
    sizes = np.zeros(count) if tuning.spreads is None else tuning.spreads.reshape(count, -1)
    sizes = np.nan_to_num(sizes).reshape(count, -1).mean(axis=1)
    shown = np.sort(np.argsort(-sizes, kind="stable")[:MOST_TERMS])
    columns = [
        ["term", *(short(tuning.feature_groups[k]) for k in shown)],
        ["lam", *(_range(tuning.lams[k], 3) if penalised[k].any() else "free" for k in shown)],
    ]
    if tuning.degrees_of_freedom is not None and tuning.spreads is not None:
        columns.append(["df", *(_range(tuning.degrees_of_freedom[k].round(2), 3) for k in shown)])
        columns.append(["spread", *(_range(tuning.spreads[k], 3) for k in shown)])
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    return "\n".join(lines + [f"and {count - len(shown):,} more"] * (count > len(shown)))


@summary.register
def _(draws: Bootstrap) -> Overview:
    fit = draws.fit

    def interval(j: int) -> str:
        # A repr must not warn. Its heading and last line say what the warnings would.
        with warnings.catch_warnings(action="ignore"):
            low, high = replace(draws, coef=draws.coef[:, j]).interval()
        return f"{_number(fit.coef[j])} [{_number(low, 3)}, {_number(high, 3)}]"

    facts = {"fit": f"lam {_span(fit.lam)}", "coef": f"shape {draws.coef.shape}: {VARIES}"}
    if fit.coef.ndim == 1:
        facts["interval"] = f"95%, {_by_feature(fit, interval, most=2)}"
    facts["converged"] = _converged(draws.status)
    return Overview([*_fitted(fit), counted(len(draws.coef), "draw")], facts)


@summary.register
def _(errors: StandardErrors) -> Overview:
    fit = errors.fit
    facts = {"fit": f"lam {_lam(fit)}" + ", NOT converged" * (not np.all(fit.converged))}
    if fit._setup.fit_intercept:
        facts["intercept"] = _span(errors.intercept)
    facts["coef"] = f"shape {errors.coef.shape}, {_range(errors.coef)}"
    if fit.coef.ndim == 1:

        def both(j: int) -> str:
            return f"{_number(fit.coef[j])} +/- {_number(errors.coef[j], 2)}"

        facts["coef"] = _by_feature(fit, both, most=2)
        if fit._setup.fit_intercept:
            facts["intercept"] = f"{_number(fit.intercept)} +/- {_number(errors.intercept, 2)}"
    facts["degrees_of_freedom"] = _span(errors.degrees_of_freedom)
    facts["interval"] = (
        "at 95%, holds the truth about that often, averaged over coefficients or rows"
        if errors.shrinkage
        else VARIES
    )
    return Overview([*_fitted(fit), f"{errors.kind} errors"], facts)


@summary.register
def _(test: PermutationTest) -> Overview:
    name = short(test.metric, 40) if test.metric else f"minus {naming.loss_name(test._setup)}"
    status = np.append(test.null_status, test.status)
    facts = {
        "p_value": _span(test.p_value),
        "score": f"{name} {_range(test.score)}",
        "null_scores": _range(test.null_scores),
        "best_lam": _span(test.best_lam),
        "converged": _converged(status, "cross-validations"),
    }
    heading = _model(test._setup, np.size(test.score))
    count = counted(len(test.null_scores), "permutation") + PERMUTED[test.permute]
    return Overview([*heading, count, *_folds(test._setup)], facts)


def _folds(setup: Setup) -> list[str]:
    return ["consecutive folds"] * setup.consecutive_folds


def _fitted(fit: Fit) -> list[str]:
    return _model(fit._setup, np.size(fit.intercept))


def _model(setup: Setup, targets: int) -> list[str]:
    name = resolve(setup.family).name
    words = ["custom family" if name == "custom" else name]
    if type(setup.family) in WITH_PARAMETERS.values():
        ((key, value),) = vars(setup.family).items()
        words = [
            f"{type(setup.family).__name__}({key}={_span(value)})"
            if np.ndim(value)
            else repr(setup.family)
        ]
    size = counted(len(setup.penalty_factor), "row" if setup.kernel else "feature")
    words.append(f"{setup.kernel.name} kernel of {size}" if setup.kernel else size)
    flags = {
        counted(targets, "target"): setup.many,
        "standardized": setup.standardize,
        "penalty matrix": setup.penalty_matrix is not None,
        "offset": setup.has_offset,
        "no intercept": not setup.fit_intercept,
    }
    return words + [word for word, holds in flags.items() if holds]


def _classes(setup: Setup) -> dict[str, str]:
    if setup.classes is None:
        return {}
    return {"classes": _some([short(c) for c in setup.classes[:MOST_ITEMS]], len(setup.classes))}


def _by_feature(fit: Fit, describe: Callable[[int], str], most: int = 3) -> str:
    """Every feature if there are few, or else those with the largest effects."""
    count = len(fit.coef)
    few = count <= most + 1
    sizes, unit = np.abs(naming.effects(fit._setup, fit.coef)), fit._setup.feature_std is not None
    shown = range(count) if few else np.argsort(-sizes, kind="stable")[:most]
    items = [f"{short(naming.feature(fit._setup, j))}: {describe(j)}" for j in shown]
    return ", ".join(items) + ("" if few else f" and {count - most:,} smaller{' per SD' * unit}")


def _edge(cv: CrossValidation) -> str:
    # Nothing lies below λ = 0.
    ends = [lam for lam in (cv.lams.min(), cv.lams.max()) if lam > 0]
    count = np.isin(cv.best_lam, ends).sum()
    if not count or np.ptp(cv.lams) == 0:
        return ""
    return f" ({count:,} on the edge of lams)" if np.ndim(cv.best_lam) else " (on the edge of lams)"


def _converged(status: Any, what: str = "fits") -> str:
    size, failed = np.size(status), np.count_nonzero(status)
    if not failed:
        return "yes" if size == 1 else f"yes, all {size:,} {what}"
    causes = ", ".join(Status(code).name for code in np.unique(status).tolist() if code)
    return f"NO: {causes}" if size == 1 else f"NO: {failed:,} of {size:,} {what} did not ({causes})"


def _some(items: list[str], total: int) -> str:
    return ", ".join(items) + (f" and {total - len(items):,} more" if total > len(items) else "")


def _number(value: Any, digits: int = 4) -> str:
    """Rounded first and written after, so that two digits of 123 are 120 and not 1.2e+02."""
    rounded = float(f"{float(value):.{digits}g}") + 0.0  # adding zero turns -0.0 into 0.0
    return f"{rounded:.4g}"


def _mean(values: Any) -> str:
    """Of those that are defined: a metric may not be, for some targets."""
    defined = np.extract(~np.isnan(values), values)
    return _number(defined.mean() if defined.size else np.nan)


def _range(values: Any, digits: int = 4) -> str:
    values = np.asarray(values)
    if not values.size:
        return "none"
    low, high = (_number(end.reduce(values, axis=None), digits) for end in (np.fmin, np.fmax))
    gaps = " and nan" if low != "nan" and np.isnan(values.min()) else ""
    return (low if low == high else f"{low} to {high}") + gaps


def _span(values: Any) -> str:
    """A few numbers in full, or their count and range."""
    values = np.ravel(values)
    if len(values) <= MOST_ITEMS:
        return ", ".join(map(_number, values))
    return f"{len(values):,} values, {_range(values)}"
