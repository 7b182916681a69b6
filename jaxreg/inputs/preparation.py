"""From a call's arguments to a problem with a diagonal penalty and a known family."""

import copy
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from jaxreg.design.hosts import Hosts
from jaxreg.design.merging import sparse_patterns
from jaxreg.design.placement import Job
from jaxreg.design.workspace import Workspace
from jaxreg.engine.grid import default_grid
from jaxreg.engine.problem import Problem
from jaxreg.inputs import checks, overdispersion
from jaxreg.inputs.checks import as_lams
from jaxreg.inputs.conversion import converted
from jaxreg.inputs.factors import as_factors
from jaxreg.inputs.gaps import as_target_weights, encoded
from jaxreg.inputs.kernels import checked_options, with_kernel
from jaxreg.inputs.metrics.scorers import Given, as_given
from jaxreg.inputs.options import DEFAULTS, Options, flag, positive_number, whole_number, wishes_of
from jaxreg.inputs.response import in_range, weighted_by_class
from jaxreg.inputs.rotation import as_penalty_matrix, rotated
from jaxreg.inputs.setup import Setup
from jaxreg.model.families import NegativeBinomial, resolve
from jaxreg.runtime.arrays import F64, Host
from jaxreg.runtime.feedback import Progress, listed

# In an array of at most so many numbers, finding the columns' ranges takes no time to speak of.
SCANNED = 1 << 18


def prepared(
    X: Any, y: Any, options: Options, *, lam: Any = None, lams: Any = None, **counts: int
) -> Problem:
    """The problem for a fit at `lam`, at `lams`, or else on the default grid.

    The `counts` are a `Job`'s.
    """
    count = operator.length_hint(lams, 1) if lams is not None else np.inf if lam is None else 1
    given: dict[str, Any] = {**DEFAULTS, **options}
    kernel, matrix, family = given["kernel"], given["penalty_matrix"], given["family"]
    _refuse_two_penalties(given)
    if estimated := isinstance(family, NegativeBinomial) and family.alpha is None:
        given["family"] = NegativeBinomial(1.0)
    if kernel is not None:
        kernel_options = checked_options(kernel, given["kernel_options"])
        given["dtype"] = given["dtype"] or F64  # The rows' amounts cancel, beyond float32's digits.

    problem = prepare(X, y, given, Job(lams=count, **counts))
    if kernel is not None:
        problem = with_kernel(problem, kernel, kernel_options)
    if matrix is not None:
        n, setup = problem.X.shape[1], _with_columns(problem)
        ones, matrix = np.ones(n), as_penalty_matrix(matrix, n, setup.feature_names)
        problem = replace(problem, penalty_factor=ones, setup=setup._replace(penalty_factor=ones))
        problem = rotated(problem, matrix)
    own = as_lam(problem, lam) if lam is not None else 1 if lams is None else as_lams("lams", lams)
    problem = problem.ready_for(own)
    problem = _estimated(problem, lam, lams) if estimated else problem
    return problem if given["init"] is None else _started(problem, given["init"])


def _started(problem: Problem, init: Any) -> Problem:
    if type(init).__name__ != "Fit":  # whose class lies in a layer above
        hint = " Pass its .best." * hasattr(init, "best")
        hint += " Pass one of its fits, as init[i]." * hasattr(init, "batch_axis")
        raise TypeError(f"init must be a jaxreg.Fit, not {type(init).__name__}.{hint}")
    shape = problem.X.shape[1], problem.targets * len(problem.present)
    if (own := init.coef.reshape(len(init.coef), -1).shape) != shape:
        raise ValueError(
            f"init has {own[0]} features and {own[1]} output(s), but this model has {shape[0]} and "
            f"{shape[1]}. Start from a fit of the same columns, and targets or classes."
        )
    with np.errstate(all="ignore"):
        return problem.starting_from(init.coef, init.intercept)


def _refuse_two_penalties(given: dict[str, Any]) -> None:
    names = ("penalty_factor", "penalty_matrix", "kernel")
    if len(named := [name for name in names if given[name] is not None]) > 1:
        raise ValueError(f"{' and '.join(named)} each define the penalty. Give one.")
    if given["kernel"] is None and given["kernel_options"]:
        raise ValueError("kernel_options has no effect without kernel. Give one, such as 'rbf'.")


def prepare(X: Any, y: Any, options: Mapping[str, Any], job: Job | None = None) -> Problem:
    """The problem in X's own features, before any kernel or penalty matrix."""
    given = {**DEFAULTS, **options, "X": X, "y": y}
    likelihood, wishes = resolve(given["family"]), wishes_of(given)
    table = converted(given, wishes.host_memory(X))
    workspace = Workspace.on_host(table.X, table.memory)
    hosts, n = workspace.hosts, table.X.shape[1]
    dtype = _precision(given["dtype"], table.X.dtype)

    names = checks.column_names(y, "y")
    sample_weight, shares = as_target_weights(given["sample_weight"], hosts.count, names, hosts)
    y, response = encoded(likelihood, y, sample_weight, shares, hosts=hosts)
    if shares is not None and not hosts.any((shares != shares[:, :1]).any()):
        shares = None
    passed = table.X if isinstance(X, list) and not table.encoding else X
    passed = as_given(passed, y, response) if hosts.has_all_rows else Given()
    weight, by_class = weighted_by_class(
        given["class_weight"], response, sample_weight, shares, hosts
    )
    classes = len(np.asarray(response.classes)) if likelihood.joint else 1
    outputs, kernel = classes * response.values.shape[1], given["kernel"] is not None

    workspace = workspace.placed(
        wishes, job or Job(), classes, outputs, likelihood.quadratic, kernel
    )
    patterns = table.patterns
    if not (kernel or likelihood.quadratic) and given["penalty_matrix"] is None:
        workspace = workspace.compressed()
        if patterns is None and workspace.budget.compressed and issparse(workspace.X):
            patterns = None if workspace.accelerated else sparse_patterns(workspace.X)

    setup = Setup(
        family=given["family"],
        classes=response.classes,
        feature_names=table.names,
        target_names=response.names,
        many=response.many,
        has_offset=given["offset"] is not None,
        fit_intercept=flag("fit_intercept", given["fit_intercept"]),
        standardize=flag("standardize", given["standardize"]),
        penalty_factor=as_factors(
            given["penalty_factor"], n, table.names, table.encoding, response
        ),
        class_weight=copy.copy(given["class_weight"]),
        encoding=table.encoding,
        weight_sums=weight_sums(
            sample_weight if shares is None else sample_weight * shares.mean(axis=1), hosts
        ),
    )
    offset = checks.as_offset(setup.in_order(given["offset"]), hosts.count, outputs)
    if likelihood.quadratic:
        response, offset = in_range(response, offset, hosts)
    problem = Problem(
        likelihood=likelihood,
        workspace=workspace,
        response=response,
        sample_weight=sample_weight,
        weight=weight,
        class_weight=by_class,
        offset=offset,
        fit_intercept=setup.fit_intercept,
        penalty_factor=setup.penalty_factor.reshape(n, -1).min(axis=1),
        standardized=setup.standardized,
        dtype=dtype,
        tol=_tolerance(given["tol"], dtype),
        max_iter=min(whole_number("max_iter", given["max_iter"], 1), 2**31 - 1),
        in_time=table.in_time,
        patterns=patterns,
        progress=Progress(
            None if given["progress"] is None else flag("progress", given["progress"])
        ),
        setup=setup,
        given=passed,
        target_weight=shares,
        target_factor=setup.penalty_factor if setup.penalty_factor.ndim > 1 else None,
    )
    if problem.labelled and np.count_nonzero(totals := problem.class_totals(weight)) < 2:
        raise ValueError(
            f"Class {listed(np.asarray(response.classes)[totals == 0])} of y is absent from the "
            "rows with a positive weight. A classifier needs two classes with weight."
        )
    return problem.in_family(setup.family) if likelihood.units else problem


def remembered(problem: Problem) -> Setup:
    """The setup for a result, with what the fit has found of X's columns."""
    # A result that holds no model, as of a permutation test, need not read X for this.
    setup = _with_columns(problem) if "design" in vars(problem) else problem.setup
    if not problem.standardize:
        return setup
    return setup._replace(feature_std=np.sqrt(problem.design.variance))


def _with_columns(problem: Problem) -> Setup:
    """The setup with the features' means and ranges, unless it has them or a kernel mixes them.

    A large X is not read again for its ranges, which are then two deviations to each side.
    """
    setup, X = problem.setup, problem.X
    if setup.kernel or setup.feature_mean is not None:
        return setup
    design = problem.design
    setup = setup.with_moments(design.mean, design.variance)
    if setup.encoding or not isinstance(X, np.ndarray) or X.size > SCANNED:
        return setup
    rows = X if design.weight.all() else X[design.weight > 0]
    return setup._replace(feature_range=np.array([rows.min(axis=0), rows.max(axis=0)], F64))


def as_lam(problem: Problem, lam: Any) -> Host:
    """One λ, or one per target."""
    lam = as_lams("lam", lam, problem.response.names)
    if lam.ndim and len(lam) != problem.targets:
        raise ValueError(
            f"lam has {len(lam)} values but y has {problem.targets} target(s). Give one λ, or one "
            "per target. To try several, use jaxreg.sweep or jaxreg.cross_validate."
        )
    return lam


def _tolerance(tol: Any, dtype: np.dtype) -> float:
    """A looser one than float32's default would save next to nothing."""
    default = 1e-6 if dtype == F64 else 1e-3
    return default if tol is None else min(positive_number("tol", tol), 1e-3)


def weight_sums(weight: Host, hosts: Hosts) -> Host:
    with np.errstate(over="ignore"):
        return hosts.sum(np.array([weight.sum(), weight @ weight]))


def _precision(dtype: Any, of_X: np.dtype) -> np.dtype:
    if dtype is None:
        return np.dtype(np.float32 if of_X.kind == "f" and of_X.itemsize <= 4 else np.float64)
    for allowed in map(np.dtype, (np.float32, np.float64)):
        if allowed == dtype:
            return allowed
    raise ValueError(f"dtype must be float32 or float64, not {dtype!r}.")


def _estimated(problem: Problem, lam: Any, lams: Any) -> Problem:
    if lam is None:
        grid = default_grid(problem) if lams is None else checks.as_lams("lams", lams)
        first, least = overdispersion.pilots(problem, np.atleast_1d(grid))
    else:
        first = least = as_lam(problem, lam)
    alpha = overdispersion.estimate(problem, first, least)
    return problem.in_family(NegativeBinomial(alpha if problem.response.many else float(alpha[0])))
