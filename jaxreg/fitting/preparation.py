"""From a call's arguments to a problem with a diagonal penalty and a known family."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from jaxreg.fitting import inputs, overdispersion
from jaxreg.fitting.budget import SQUARES, plan
from jaxreg.fitting.grid import default_grid
from jaxreg.fitting.kernels import Pairwise, checked_options
from jaxreg.fitting.options import Options
from jaxreg.fitting.problem import Problem, prepare
from jaxreg.fitting.rotation import as_penalty_matrix, rotated
from jaxreg.model.families import NegativeBinomial
from jaxreg.runtime.arrays import F32, F64, Host, batches


def prepared(X: Any, y: Any, options: Options, *, lam: Any = None, lams: Any = None) -> Problem:
    """For a fit at `lam`, at `lams`, or else on the default grid."""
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
            prepare(X, y, given | {"dtype": options.get("dtype") or F64}), kernel, own
        )
    else:
        problem = prepare(X, y, given)
    if matrix is not None:
        n = problem.X.shape[1]
        problem.setup = problem.setup._replace(penalty_factor=np.ones(n))
        problem = rotated(problem, as_penalty_matrix(matrix, n, problem.setup.feature_names))
    if estimated:
        _estimate(problem, lam, lams)
    return problem


def _estimate(problem: Problem, lam: Any, lams: Any) -> None:
    if lam is None:
        grid = default_grid(problem) if lams is None else inputs.as_lams("lams", lams)
        lam = overdispersion.pilot(problem, np.atleast_1d(grid))
    family = NegativeBinomial(overdispersion.estimate(problem, problem.as_lam(lam)))
    problem.likelihood, problem.setup = family.likelihood(), problem.setup._replace(family=family)
    problem.outer = problem.outer and problem.outer._replace(family=family)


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
    if setup.standardize:
        centre = design.moments(problem.weight)[0] * problem.scaled
        kernel = kernel._replace(
            centre=centre, std=np.sqrt(problem.variance_units(design.variance))
        )
    elif name == "rbf" and not issparse(problem.X):
        # It ignores a shift, but its squared distances would cancel beside a large mean.
        kernel = kernel._replace(centre=design.moments(problem.weight)[0], std=np.ones(n))
    if name != "precomputed":
        memory.require(8 * m * n * (setup.standardize or not issparse(problem.X)), what, remedy)
    rows = inputs.finite_rows(problem.X, slice(0, m), setup.feature_names)
    if name == "precomputed":
        matrix, eps = _symmetric(rows.toarray() if issparse(rows) else rows)
        kernel = kernel._replace(names=None)
    else:
        kernel = kernel._replace(rows=kernel.scaled(rows))
        with np.errstate(over="ignore", invalid="ignore"):
            matrix, eps = kernel.between(kernel.rows), float(np.finfo(F64).eps)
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
        kernel_rounding=eps,
        budget=budget,
        scratch=budget.scratch,
        patterns=None,
    )


def _symmetric(matrix: Host) -> tuple[Host, float]:
    """In float64, and the precision that it was worked out in, though it may have been cast."""
    made, matrix = matrix.dtype if matrix.dtype.kind == "f" else F64, matrix.astype(F64, copy=False)
    with np.errstate(over="ignore"):
        if made == F64 and all(np.array_equal(row, row.astype(F32)) for row in matrix):
            made = F32
    eps = float(np.finfo(made).eps)
    allowed = np.sqrt(eps) * max(matrix.max(), -matrix.min())
    for some in batches(len(matrix), (1 << 20) / len(matrix)):
        for i, j in np.argwhere(np.abs(matrix[some] - matrix[:, some].T) > allowed)[:1]:
            raise ValueError(
                f"A precomputed kernel must be symmetric, but X differs from its transpose at row "
                f"{some.start + i}, column {j}."
            )
    return matrix, eps
