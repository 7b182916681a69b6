"""Whether a loaded result is one that jaxreg could have made. A checksum cannot tell."""

import sys
from functools import singledispatch
from typing import Any

import numpy as np

from jaxreg.batch import Batch
from jaxreg.engine.status import Status
from jaxreg.functional.descent import Descent
from jaxreg.inputs.kernels import Pairwise, checked_options
from jaxreg.inputs.setup import Setup
from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.inputs.tables.parts import Term
from jaxreg.model.bases import DEGREE
from jaxreg.model.families import resolve
from jaxreg.results import Factored, Fit, Sweep
from jaxreg.selection.result import CrossValidation
from jaxreg.tuning.result import Tuning
from jaxreg.uncertainty.results import Bootstrap, PermutationTest, StandardErrors

Shape = tuple[int, ...]
# The least and most columns of each kind of term.
COLUMNS = {"smooth": (1, 2), "cycle": (1, 2), "surface": (2, 2), "interaction": (2, 2)}
COLUMNS |= {"polynomial": (1, sys.maxsize)}


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _numbers(record: Any, names: str, *shapes: Shape) -> None:
    """Each of these fields has one of the shapes. One that ends in ? may be None."""
    for name in names.split():
        value = getattr(record, field := name.rstrip("?"))
        if value is None and field != name:
            continue
        array = np.asarray(value)
        _require(array.dtype.kind in "biuf", f"{field} does not hold numbers")
        _require(array.shape in shapes, f"{field} has shape {array.shape}, and not {shapes[0]}")
        if "lam" in field or field in ("penalty_factor", "feature_std"):
            _require(not np.any(array < 0), f"{field} is negative")
        if "status" in field:
            _require(np.isin(array, list(Status)).all(), f"{field} has an unknown code")


def _axes(setup: Setup, targets: Shape) -> tuple[int, Shape]:
    """The number of features, and the shape of an intercept."""
    _require(type(setup) is Setup, "its setup is missing")
    likelihood, classes, n = resolve(setup.family), setup.classes, len(setup.penalty_factor)
    flags = setup.many, setup.has_offset, setup.fit_intercept, setup.standardize
    _require(all(isinstance(flag, bool | np.bool_) for flag in flags), "a flag is not a boolean")
    _require(len(targets) == setup.many, "its axis of targets contradicts its setup")
    _numbers(setup, "penalty_factor", (n,), (n, *targets))
    _numbers(setup, "feature_std? feature_mean?", (n,))
    _numbers(setup, "feature_range?", (2, n))
    _numbers(setup, "weight_sums?", (2,))
    _numbers(setup, "consecutive_folds", ())
    _numbers(setup, "searched?", (n,), ())
    groups = np.asarray(0 if setup.searched is None else setup.searched)
    _require(np.isin(groups, range(n if groups.ndim else 1)).all(), "searched names no group")
    _require(groups.dtype.kind in "iu", "searched does not hold whole numbers")
    _require(len(likelihood.units or ()) in (0, np.prod(targets)), "its family has other targets")
    for names, count in (setup.feature_names, n), (setup.target_names, np.prod(targets)):
        _require(names is None or len(names) == count, "it has too many or too few names")
    _require(
        setup.penalty_matrix is None or setup.penalty_matrix.shape == (n, n),
        "penalty_matrix has another size",
    )
    features = n if setup.kernel is None else _kernel(setup.kernel, n)
    if setup.encoding is not None:
        _encoding(setup.encoding, features)
    count = 0 if classes is None else classes.shape[0] * (classes.ndim == 1)
    suits = count >= 2 if likelihood.joint else count == 2 * likelihood.classifies
    _require(suits, f"it has {count} classes, for the {likelihood.name} family")
    return n, (count,) if likelihood.joint else targets


def _kernel(kernel: Pairwise, n: int) -> int:
    """The number of its rows' features."""
    checked_options(kernel.name, kernel.options)
    rows, features = (n, n) if kernel.name == "precomputed" else kernel.rows.shape
    _require(rows == n, f"its kernel has {rows} rows for {n} coefficients")
    _require(
        kernel.rows is None or kernel.rows.dtype.kind == "f", "its kernel's rows are not numbers"
    )
    _require(
        kernel.names is None or len(kernel.names) == features, "it has too many or too few names"
    )
    _numbers(kernel, "centre? std?", (features,))
    return features


def _encoding(encoding: Encoding, n: int) -> None:
    _numbers(encoding, "named", ())
    for column in encoding.columns:
        _numbers(column, "gaps length?", ())
        _numbers(column, "mean?", () if column.length is None else (column.length,))
        _numbers(column, "range?", (2,))
        _require(column.length is None or (column.length > 0 and not column.levels), "a bad length")
    for term in encoding.terms:
        _term(term, encoding, n)
    _require(encoding.width == n, f"its columns make {encoding.width} features, and not {n}")
    free = (0 <= j < part.width for part in encoding.parts for j in part.free)
    _require(all(free), "a free line belongs to no curve")


def _term(term: Term, encoding: Encoding, n: int) -> None:
    count = len(term.columns)
    least, most = COLUMNS[term.kind]
    known = {j for j in term.columns if 0 <= j < len(encoding.columns)}
    _require(least <= len(known) == count <= most, "a term has the wrong columns")
    _require(isinstance(term.degree, int) and 0 < term.degree <= n, "a term's degree is wrong")
    if term.kind == "interaction":
        return
    if term.kind != "polynomial":
        size, each = max(len(np.asarray(term.basis)), 4), (2,) * (term.kind == "surface")
        _numbers(term, "basis", (size, size - 1 - DEGREE * (term.kind == "cycle")))
        _numbers(term, "span", (*each, 2))
        _require(len(term.margins) == 1 + len(each), "a surface lacks a column")
        for margin in term.margins:
            _numbers(margin, "far", (len(margin.far),))
    curved = (encoding.columns[j] for j in known if j != term.by)
    _require(all(column.levels is None for column in curved), "a curve has levels")
    _require(all(encoding.columns[j].length is None for j in known), "a curve has lists")


def _part(part: Any, kind: type, setup: Setup, converged: Shape) -> None:
    _require(type(part) is kind, f"its {kind.__name__} is missing")
    check(part)
    same = len(part._setup.penalty_factor) == len(setup.penalty_factor)
    _require(same and np.shape(part.converged) == converged, f"its {kind.__name__} is another's")


@singledispatch
def check(result: Any) -> None:
    raise ValueError("it holds no result")


@check.register
def _(fit: Fit) -> None:
    n, outputs = _axes(fit._setup, targets := np.shape(fit.converged))
    _require(isinstance(fit.coef, np.ndarray), "coef is not an array")
    _numbers(fit, "coef", (n, *outputs))
    _numbers(fit, "intercept", outputs)
    lost = np.isnan(fit.intercept) & fit.converged
    _require(not lost.any(), "a fit that converged has no intercept")
    _numbers(fit, "converged status n_iter", targets)
    _numbers(fit, "lam", (), targets)


@check.register
def _(sweep: Sweep) -> None:
    count, coef = len(sweep.lams), sweep._coef
    n, outputs = _axes(sweep._setup, targets := sweep.converged.shape[1:])
    _numbers(sweep, "lams", (max(count, 1),))
    _numbers(sweep, "intercept", (count, *outputs))
    _numbers(sweep, "converged status n_iter train_loss", (count, *targets))
    if isinstance(coef, Factored):
        _numbers(coef, "fit penalty", axes := (len(coef.fit),))
        _numbers(coef, "basis", (n, *axes))
        _numbers(coef, "coords", (*axes, *(outputs or [1])))
        _require(coef.dtype in ("float32", "float64"), f"its dtype is {coef.dtype!r}")
    else:
        _numbers(sweep, "coef", (count, n, *outputs))


@check.register
def _(cv: CrossValidation) -> None:
    _, outputs = _axes(cv._setup, targets := cv.mean_loss.shape[1:])
    curve = len(cv.lams), *targets
    by_fold = curve if cv.loss is None else (len(cv.loss), *curve)
    _numbers(cv, "lams", curve[:1])
    _numbers(cv, "mean_loss std_error", curve)
    _numbers(cv, "loss? converged status", by_fold)
    each = len(targets) == 0 or np.ndim(cv.mean_score) > 1  # An average over labels is one number.
    _numbers(cv, "mean_score?", curve if each else curve[:1])
    _numbers(cv, "score?", by_fold if each else by_fold[:-1])
    _numbers(cv, "best_lam lam_1se", (), targets)
    _require(np.isin([cv.best_lam, cv.lam_1se], cv.lams).all(), "a chosen λ is not in lams")
    _require((cv.metric is None) == (cv.mean_score is None), "its metric and scores disagree")
    _numbers(cv, "predictions?", (*np.shape(cv.predictions)[:1], *outputs))
    outer = *np.shape(cv.test_loss)[:1], *targets
    _numbers(cv, "test_lam? test_loss?", outer)
    _numbers(cv, "test_score?", outer if each else outer[:1])
    _require((cv.test_lam is None) == (cv.test_loss is None), "its outer folds are incomplete")
    if cv.best is not None or cv.sweep is not None:
        _part(cv.best, Fit, cv._setup, targets)
        _part(cv.sweep, Sweep, cv._setup, curve)


@check.register
def _(batch: Batch) -> None:
    _require(batch.batch_axis in (0, 1, 2), f"its batch_axis is {batch.batch_axis!r}")
    kinds = set(map(type, batch))
    _require(len(kinds) == 1 and kinds <= {Fit, Sweep, CrossValidation}, "its results are wrong")
    for result in batch:
        check(result)
    _ = batch.status, batch.best_loss, batch.best_score, batch.test_loss  # They must line up.


@check.register
def _(descent: Descent) -> None:
    lams = np.shape(descent.lam)
    _numbers(descent, "lam grad_norm", lams)
    _numbers(descent, "costs", (*lams, descent.costs.shape[-1]))
    own = descent.theta.shape[len(lams) :]
    _numbers(descent, "theta", (*lams, *own[:2]))


@check.register
def _(tuning: Tuning) -> None:
    n, outputs = _axes(tuning._setup, targets := np.shape(tuning.converged))
    _numbers(tuning, "lams", (groups := len(tuning.feature_groups), *targets))
    _numbers(tuning, "membership", (n,))
    _require(np.isin(tuning.membership, range(groups)).all(), "a feature is in no group")
    _numbers(tuning, "mean_loss single_lam single_loss converged status n_iter", targets)
    _numbers(tuning, "dispersion?", targets)
    _numbers(tuning, "degrees_of_freedom? spreads?", (groups, *targets))
    _numbers(tuning, "predictions?", (*np.asarray(tuning.predictions).shape[:1], *outputs))
    _require(tuning.criterion in ("folds", "reml"), f"its criterion is {tuning.criterion!r}")
    _part(tuning.best, Fit, tuning._setup, targets)


@check.register
def _(draws: Bootstrap) -> None:
    fit, count, units = draws.fit, len(draws.coef), draws._units
    _part(fit, Fit, fit._setup, np.shape(fit.converged))
    _numbers(draws, "coef", (count, *fit.coef.shape))
    _numbers(draws, "intercept", (count, *np.shape(fit.intercept)))
    _numbers(draws, "converged status", (count, *np.shape(fit.converged)))
    _require(units.ndim == 1 and np.isin(units, np.arange(-1, len(units))).all(), "units is wrong")


@check.register
def _(errors: StandardErrors) -> None:
    fit = errors.fit
    _part(fit, Fit, fit._setup, targets := np.shape(fit.converged))
    theta = len(fit.coef) + 1, *np.shape(fit.intercept)
    _numbers(errors, "coef", fit.coef.shape)
    _numbers(errors, "intercept", theta[1:])
    _numbers(errors, "covariance?", (theta[0], *theta) if targets else theta * 2)
    _numbers(errors, "_root?", (theta[0], *np.asarray(errors._root).shape[1:2], *theta[1:]))
    parts = len(fit._setup.encoding.parts) if fit._setup.encoding else 0
    _numbers(errors, "_priors?", (int(np.prod(targets)), parts))
    _numbers(errors, "shrinkage", ())
    _numbers(errors, "degrees_of_freedom dispersion? residual_freedom?", targets)
    _require(errors.kind in ("sandwich", "model"), f"its kind is {errors.kind!r}")


@check.register
def _(test: PermutationTest) -> None:
    _axes(test._setup, targets := np.shape(test.p_value))
    _numbers(test, "lams", (len(test.lams),))
    _numbers(test, "p_value score best_lam converged status", targets)
    _require(test.permute in ("rows", "shifts", "groups"), f"its permute is {test.permute!r}")
    null = len(test.null_scores), *targets
    _numbers(test, "null_scores null_lams null_converged null_status", null)
