"""From a call's arguments to a problem with a diagonal penalty and a known family."""

import copy
import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from jaxreg.design.hosts import Hosts
from jaxreg.design.kinds import Split, entries, hosts_of
from jaxreg.design.placement import Job, devices_for, host_work, repays, working_devices
from jaxreg.design.route import ROUTE, either
from jaxreg.fitting import inputs, overdispersion
from jaxreg.fitting.budget import SMALL, SQUARES, plan
from jaxreg.fitting.conversion import compressed, converted
from jaxreg.fitting.feedback import listed
from jaxreg.fitting.frames import is_frame, is_in_time
from jaxreg.fitting.grid import default_grid
from jaxreg.fitting.kernels import Pairwise, checked_options, precomputed, slack_of
from jaxreg.fitting.memory import available, on_cards
from jaxreg.fitting.merging import sparse_patterns
from jaxreg.fitting.options import DEFAULTS, Options, flag, positive_number, whole_number
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.response import class_weights, encode, in_range
from jaxreg.fitting.results import Setup
from jaxreg.fitting.rotation import as_penalty_matrix, rotated
from jaxreg.fitting.scorers import Given, as_given
from jaxreg.fitting.tables.encoding import Encoding
from jaxreg.model.families import NegativeBinomial, resolve
from jaxreg.runtime.arrays import F64, Host


def prepared(
    X: Any, y: Any, options: Options, *, lam: Any = None, lams: Any = None, **counts: int
) -> Problem:
    """For a fit at `lam`, at `lams`, or else on the default grid. The `counts` are a `Job`'s."""
    count = operator.length_hint(lams, 1) if lams is not None else np.inf if lam is None else 1
    job = Job(lams=count, **counts)
    family, given = options.get("family"), options.copy()
    if estimated := isinstance(family, NegativeBinomial) and family.alpha is None:
        given["family"] = NegativeBinomial(1.0)
    kernel, matrix = options.get("kernel"), options.get("penalty_matrix")
    named = [
        name
        for name in ("penalty_factor", "penalty_matrix", "kernel")
        if options.get(name) is not None
    ]
    if len(named) > 1:
        raise ValueError(f"{' and '.join(named)} each define the penalty. Give one.")
    if kernel is None and options.get("kernel_options"):
        raise ValueError("kernel_options has no effect without kernel. Give one, such as 'rbf'.")
    if kernel is not None:
        own = checked_options(kernel, options.get("kernel_options"))
        # The amounts of the rows cancel each other, which float32 could not hold.
        problem = with_kernel(
            prepare(X, y, given | {"dtype": options.get("dtype") or F64}, job), kernel, own
        )
    else:
        problem = prepare(X, y, given, job)
    if matrix is not None:
        n = problem.X.shape[1]
        problem.setup = problem.setup._replace(penalty_factor=np.ones(n))
        problem = rotated(problem, as_penalty_matrix(matrix, n, problem.setup.feature_names))
    return _estimated(problem, lam, lams) if estimated else problem


def prepare(X: Any, y: Any, options: Options, job: Job | None = None) -> Problem:
    given: dict[str, Any] = {**DEFAULTS, **options}
    likelihood = resolve(given["family"])
    named, limit = (
        devices_for(X, inputs.as_devices(given["devices"])),
        inputs.as_bytes(given["memory"]),
    )
    route = ROUTE.get()
    jit = route.jit if given["jit"] is None else flag("jit", given["jit"])
    passed, memory = X, available(limit, _is_small(X))
    X, names, encoding, memory, alike = converted(given | {"X": X, "y": y}, memory)
    hosts = hosts_of(X)
    m, n = hosts.count, X.shape[1]
    dtype = _precision(given["dtype"], X.dtype)
    # A job that is far too large is refused before y is read.
    budget = plan(X, 1, memory)
    response = encode(likelihood, y, m, hosts=hosts)
    as_passed = (
        Given()
        if hosts.link
        else as_given(X if isinstance(passed, list) and not encoding else passed, y, response)
    )
    weight = sample_weight = inputs.as_weights(given["sample_weight"], m, hosts)
    by_class = class_weights(given["class_weight"], response, weight, hosts)
    if by_class is not None and not response.many:
        weight, by_class = weight * by_class[0, response.values[:, 0]], None
    outputs = len(response.classes) if likelihood.joint else response.values.shape[1]  # type: ignore[arg-type]
    shape, closed_form = (
        (X.shape, (hosts.rows,) * 2)[given["kernel"] is not None],
        likelihood.quadratic,
    )
    stored = entries(X) if given["kernel"] is None else None
    work = host_work(shape, stored, outputs, closed_form, job or Job())
    devices = working_devices(named, jit, repays(work, budget.threads, closed_form))
    if hosts.any(not devices):
        devices = None
    if devices:
        memory = memory._replace(card=-hosts.max(-on_cards(limit, devices)))
    if devices or likelihood.joint:
        budget = plan(X, outputs if likelihood.joint else 1, memory, on_host=not devices)
    plain = not any(given[name] is not None for name in ("kernel", "penalty_matrix"))
    if plain and not (devices or hosts.link or likelihood.quadratic):
        X, memory = compressed(X, memory, budget.threads)
        budget = plan(X, outputs if likelihood.joint else 1, memory) if issparse(X) else budget
        alike = sparse_patterns(X) if alike is None and budget.compressed else alike
    tol = given["tol"]
    tol = (1e-6 if dtype == np.float64 else 1e-3) if tol is None else positive_number("tol", tol)
    setup = Setup(
        given["family"],
        response.classes,
        names,
        response.names,
        response.many,
        given["offset"] is not None,
        flag("fit_intercept", given["fit_intercept"]),
        flag("standardize", given["standardize"]),
        _factors(given["penalty_factor"], n, names, encoding),
        copy.copy(given["class_weight"]),
        encoding=encoding,
        weight_sums=weight_sums(sample_weight, hosts),
    )
    offset = inputs.as_offset(setup.in_order(given["offset"]), m, outputs)
    if likelihood.quadratic:
        response, offset = in_range(response, offset, hosts)
    problem = Problem(
        likelihood,
        X,
        setup,
        as_passed,
        response,
        sample_weight,
        weight,
        by_class,
        offset,
        dtype,
        # A looser tolerance would save next to nothing.
        min(tol, 1e-3),
        min(whole_number("max_iter", given["max_iter"], 1), 2**31 - 1),
        None if given["progress"] is None else flag("progress", given["progress"]),
        budget.scratch,
        budget,
        devices,
        alike,
        either(jit, bool(devices)),
        route,
        X.in_time if isinstance(X, Split) else is_in_time(passed) or is_in_time(y),
    )
    if problem.labelled and np.count_nonzero(totals := problem.class_totals(weight)) < 2:
        raise ValueError(
            f"Class {listed(np.asarray(response.classes)[totals == 0])} of y is absent from the "
            "rows with a positive weight. A classifier needs two classes with weight."
        )
    return problem.of_family(given["family"]) if likelihood.units else problem


def weight_sums(weight: Host, hosts: Hosts) -> Host:
    with np.errstate(over="ignore"):
        return hosts.sum(np.array([weight.sum(), weight @ weight]))


def _factors(given: Any, n: int, names: inputs.Names, encoding: Encoding | None) -> Host:
    if encoding is None:
        return inputs.as_factors(given, n, names)
    given = None if given is None else encoding.by_feature("penalty_factor", given, 1.0)
    return inputs.as_factors(given, n, names) * encoding.penalised()


def _is_small(X: Any) -> bool:
    """Whether it is on the host, and so small that asking for the free memory would show."""
    if isinstance(X, list):
        return not X or len(X) * operator.length_hint(X[0], 1) <= SMALL
    return (isinstance(X, np.ndarray) or is_frame(X)) and math.prod(X.shape) <= SMALL


def _precision(dtype: Any, of_X: np.dtype) -> np.dtype:
    if dtype is None:
        return np.dtype(np.float32 if of_X.kind == "f" and of_X.itemsize <= 4 else np.float64)
    for allowed in map(np.dtype, (np.float32, np.float64)):
        if allowed == dtype:
            return allowed
    raise ValueError(f"dtype must be float32 or float64, not {dtype!r}.")


def _estimated(problem: Problem, lam: Any, lams: Any) -> Problem:
    if lam is None:
        grid = default_grid(problem) if lams is None else inputs.as_lams("lams", lams)
        lam = overdispersion.pilot(problem, np.atleast_1d(grid))
    alpha = overdispersion.estimate(problem, problem.as_lam(lam))
    return problem.of_family(NegativeBinomial(alpha if problem.response.many else float(alpha[0])))


def refuse_kernel(caller: str, kernel: Any) -> None:
    if kernel is not None:
        raise ValueError(
            f"{caller} is about the coefficients of features, and a kernel's are those of rows. "
            "Make features instead, as scikit-learn's Nystroem does."
        )


def with_kernel(problem: Problem, name: str, options: dict[str, Any]) -> Problem:
    """X becomes the rows × rows kernel, which is its own penalty matrix."""
    setup, (m, n), design = problem.setup, problem.X.shape, problem.design
    if problem.hosts.link:
        raise ValueError("kernel needs all the rows in one process.")
    if name == "precomputed" and (m != n or setup.standardize or setup.encoding):
        raise ValueError(
            "With kernel='precomputed', X must be the square kernel of the rows, "
            + (f"but its shape is {m, n}." if m != n else "without standardize, terms or levels.")
        )
    what, remedy = (
        f"A kernel of {m:,} rows",
        "or use fewer, or make features with scikit-learn's Nystroem",
    )
    memory = problem.budget.memory
    memory.require((SQUARES + 1) * 8 * m**2, what, remedy)
    kernel = Pairwise(name, options, None, setup.feature_names, None, None)
    if setup.standardize or name == "rbf":
        mean, variance = design.moments(problem.weight)
        centre = mean * problem.scaled * setup.fit_intercept
        if name == "rbf":  # It ignores a shift, but its distances would cancel beside a large mean.
            centre = mean * (mean**2 > variance) if issparse(problem.X) else mean
        kernel = kernel._replace(centre=centre, std=np.sqrt(problem.variance_units(variance)))
    if name != "precomputed":
        memory.require(8 * m * n * (setup.standardize or not issparse(problem.X)), what, remedy)
    rows = inputs.finite_rows(problem.X, slice(0, m), setup.feature_names)
    if name == "precomputed":
        matrix, slack = precomputed(rows.toarray() if issparse(rows) else rows)
    else:
        kernel = kernel._replace(rows=kernel.scaled(rows))
        with np.errstate(over="ignore", invalid="ignore"):
            matrix, slack = kernel.between(kernel.rows), slack_of(F64)
        if not np.isfinite(matrix).all():
            raise ValueError(
                f"The {name} kernel of X overflows. Pass standardize=True, or a smaller gamma."
            )
    budget = plan(
        matrix, problem.columns, memory.less(matrix.nbytes, what, remedy), True, not problem.devices
    )
    budget.memory.require(budget.squares.host, what, remedy, budget.squares.card)
    inner = setup._replace(
        feature_names=None, standardize=False, penalty_factor=np.ones(m), encoding=None
    )
    return replace(
        problem,
        X=matrix,
        setup=inner,
        outer=inner._replace(standardize=setup.standardize, encoding=setup.encoding, kernel=kernel),
        kernel_rounding=slack,
        budget=budget,
        scratch=budget.scratch,
        patterns=None,
    )
