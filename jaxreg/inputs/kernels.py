"""scikit-learn's pairwise kernels, between new rows and those that a model was fitted to."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse

from jaxreg.design.budget import kernel_bytes
from jaxreg.engine.problem import Problem
from jaxreg.inputs import checks
from jaxreg.runtime.arrays import F32, F64, Host
from jaxreg.runtime.feedback import listed
from jaxreg.runtime.sizes import at_a_time, batches

# Text with fewer significant digits than the first, or more than the second, is taken as exact.
DIGITS = range(3, 14)


class Pairwise(NamedTuple):
    """A kernel, with the training rows that it needs to predict."""

    name: str
    options: dict[str, Any]
    rows: Any  # dense or CSR, as `scaled` gives them. None if it is precomputed.
    names: checks.Names  # of their features, or of a precomputed kernel's columns
    centre: Host | None  # with `standardize`, or for "rbf"
    std: Host | None

    def scaled(self, block: Any) -> Any:
        if self.std is None:
            return block.astype(F64)
        if issparse(block) and (self.name == "rbf" if self.rows is None else issparse(self.rows)):
            shift = csr_array(np.ones((block.shape[0], 1))) @ csr_array(
                np.atleast_2d(np.asarray(self.centre))
            )
            return csr_array((block - shift).multiply(1 / self.std))
        return ((block.toarray() if issparse(block) else block) - self.centre) / self.std

    def between(self, block: Any) -> Host:
        """(rows, training rows), for scaled rows."""
        from sklearn.metrics.pairwise import pairwise_kernels

        found = pairwise_kernels(block, self.rows, metric=self.name, **self.options)
        return found.toarray() if issparse(found) else found


class KernelRows:
    """The kernel of new rows with the training rows, worked out by slices."""

    dtype = F64

    def __init__(self, kernel: Pairwise, X: Any) -> None:
        self.kernel, self.X, self.shape = kernel, X, (X.shape[0], kernel.rows.shape[0])

    def __getitem__(self, rows: slice) -> Host:
        kernel = self.kernel
        return kernel.between(kernel.scaled(checks.finite_rows(self.X, rows, kernel.names)))


def checked_options(name: Any, options: Any) -> dict[str, Any]:
    from sklearn.metrics.pairwise import KERNEL_PARAMS

    known = {**KERNEL_PARAMS, "precomputed": ()}
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"kernel must be one of {listed(sorted(known), 20)}, not {name!r}. For a function "
            "of your own, pass its matrix as X, with kernel='precomputed'."
        )
    if not isinstance(options, Mapping | None):
        raise TypeError(f"kernel_options must be a dict such as {{'gamma': 0.1}}, not {options!r}.")
    if unknown := set(options or ()) - set(known[name]):
        takes = listed(sorted(known[name])) or "none"
        raise ValueError(
            f"kernel_options has {listed(unknown)}, but the {name} kernel takes {takes}."
        )
    for key, value in (options or {}).items():
        number = isinstance(value, numbers.Real) and math.isfinite(value)
        if key == "gamma" and not (value is None or (number and value > 0)):
            raise ValueError(
                f"kernel_options: gamma must be one positive number, not {value!r}. By default it "
                "is 1 / features, which with standardize=True is like scikit-learn's 'scale'."
            )
        if key == "degree" and not (number and value >= 1 and value % 1 == 0):
            raise ValueError(
                f"kernel_options: degree must be a whole number from 1, not {value!r}."
            )
        if key == "coef0" and not number:
            raise ValueError(f"kernel_options: coef0 must be a number, not {value!r}.")
    return dict(options or {})


def slack_of(dtype: Any) -> float:
    """How negative rounding may make a kernel's eigenvalue, as a share of the largest.

    It may have lost a quarter of its digits and one more, as squared distances do.
    """
    return 10 * float(np.finfo(dtype).eps) ** 0.75


def precomputed(matrix: Host) -> tuple[Host, float]:
    """In float64, and its slack: it may have been cast from float32, or read from text."""
    made, matrix = matrix.dtype if matrix.dtype.kind == "f" else F64, matrix.astype(F64, copy=False)
    with np.errstate(over="ignore"):
        if made == F64 and all(np.array_equal(row, row.astype(F32)) for row in matrix):
            made = F32
    m, top = len(matrix), max(matrix.max(), -matrix.min())
    step, largest = _last_digit(matrix, top), 0.0
    allowed = np.sqrt(np.finfo(made).eps) * top + 2 * step
    for some in batches(m, at_a_time(m)):
        largest = max(largest, np.abs(matrix[some]).sum(axis=1).max())
        for i, j in np.argwhere(np.abs(matrix[some] - matrix[:, some].T) > allowed)[:1]:
            raise ValueError(
                f"A precomputed kernel must be symmetric, but X differs from its transpose at row "
                f"{some.start + i}, column {j}."
            )
    # Entries that are each off by half a step move an eigenvalue by at most m times that.
    return matrix, max(slack_of(made), m * step / 2 / (largest or 1))


def _last_digit(matrix: Host, top: float) -> float:
    """The unit of the last digit to which the largest entries have been written, or 0."""
    sample = matrix[:: len(matrix) // 16 + 1, :: len(matrix) // 64 + 1].ravel()
    sample = np.r_[sample, np.diagonal(matrix)[:16]].tolist()
    for digits in range(1, DIGITS.stop) if any(x % 1 for x in sample) else ():
        if all(float(f"{x:.{digits}g}") == x for x in sample):
            return 10.0 ** (math.ceil(math.log10(top)) - digits) * (digits in DIGITS)
    return 0.0


def refuse_kernel(caller: str, kernel: Any) -> None:
    if kernel is not None:
        raise ValueError(
            f"{caller} is about the coefficients of features, and a kernel's are those of rows. "
            "Make features instead, as scikit-learn's Nystroem does."
        )


def with_kernel(problem: Problem, name: str, options: dict[str, Any]) -> Problem:
    """X becomes the rows × rows kernel, which is its own penalty matrix."""
    setup, (m, n), design = problem.setup, problem.X.shape, problem.design
    if not problem.hosts.has_all_rows:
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
    memory.require(kernel_bytes(m), what, remedy)
    kernel = Pairwise(name, options, None, setup.feature_names, None, None)
    if setup.standardize or name == "rbf":
        mean, variance = design.moments(problem.weight)
        centre = mean * problem.standardized * setup.fit_intercept
        if name == "rbf":  # It ignores a shift, but its distances would cancel beside a large mean.
            centre = mean * (mean**2 > variance) if issparse(problem.X) else mean
        kernel = kernel._replace(centre=centre, std=np.sqrt(problem.variance_units(variance)))
    if name != "precomputed":
        memory.require(8 * m * n * (setup.standardize or not issparse(problem.X)), what, remedy)
    rows = checks.finite_rows(problem.X, slice(0, m), setup.feature_names)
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
    workspace = problem.workspace.holding(matrix, memory.less(matrix.nbytes, what, remedy), True)
    return replace(
        problem,
        workspace=workspace.with_room_to_factorise(what, remedy),
        penalty_factor=np.ones(m),
        standardized=False,
        patterns=None,
        setup=setup._replace(feature_names=None, penalty_factor=np.ones(m), kernel=kernel),
        kernel_slack=slack,
    )
