"""The arguments of the pure functions. Shapes are always checked, and values unless traced."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.sparse import issparse

from jaxreg.functional.rounding import Origin, is_known, moved_data, or_nan
from jaxreg.model.families import AnyFamily, Likelihood, resolve
from jaxreg.model.objective import Arrays
from jaxreg.model.penalty import check_matrix, check_semidefinite, resolution
from jaxreg.runtime.arrays import Host, Tensor, namespace


def one_likelihood(family: AnyFamily) -> Likelihood:
    if (likelihood := resolve(family)).units:
        raise ValueError(
            "The pure functions take one alpha for all targets. Call them for each target, with "
            "NegativeBinomial(alpha[j])."
        )
    return likelihood


def unrounded(value: Any) -> Tensor:
    """As an array. One that JAX does not hold yet keeps its precision."""
    if isinstance(value, Array) or not is_known(value):
        return jnp.asarray(value)
    return np.asarray(value)


def as_arrays(
    likelihood: Likelihood,
    X: ArrayLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty_matrix: Any = None,
    move_columns: bool = True,
) -> tuple[Arrays, Origin]:
    """Convert the arguments and check their shapes, which is all that a trace can see.

    In float32 they are measured from the origin that is returned.
    """
    if issparse(X):
        raise TypeError(
            "X is sparse, and the pure JAX functions take dense arrays. Pass X.toarray(), or use "
            "jaxreg.fit, which keeps it sparse."
        )
    X, y = unrounded(X), unrounded(y)
    if X.ndim != 2 or not len(X):
        raise ValueError(
            f"X must be (rows, features) with at least one row, but has shape {X.shape}. "
            "For one feature, pass X.reshape(-1, 1)."
        )
    dtype = jnp.promote_types(jnp.result_type(X, y, float), jnp.float32)
    m, n = X.shape
    if penalty_factor is not None and penalty_matrix is not None:
        raise ValueError("penalty_factor and penalty_matrix each define the penalty. Give one.")

    def checked(name: str, value: ArrayLike | None, default: float, size: int, axes: int) -> Tensor:
        array = unrounded(default if value is None else value)
        if value is None or (array.ndim == 0 and name in ("sample_weight", "offset")):
            array = namespace(array).full(size, array)
        if not 1 <= array.ndim <= axes or len(array) != size:
            raise ValueError(f"{name} has shape {array.shape}, but X needs one of length {size}.")
        return array

    origin = Origin(np.zeros(n), np.zeros(1))
    data = Arrays(
        X,
        checked("y", y, 0, m, 2),
        checked("sample_weight", sample_weight, 1, m, 1),
        checked("penalty_factor", penalty_factor, 1, n, 1)
        if penalty_matrix is None
        else _as_matrix(penalty_matrix, n, dtype),
        checked("offset", offset, 0, m, 2).reshape(m, -1),
    )
    if not likelihood.joint:
        check_offset(data, data.y.size // m)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == np.float32:
            data, origin = moved_data(likelihood, data, move_columns)
        data = Arrays(*(jnp.asarray(array, dtype) for array in data))
    return data if sample_weight is None else _without_gaps(data), origin


@jax.jit
def _without_gaps(data: Arrays) -> Arrays:
    """0 · NaN is NaN, so a gap in X becomes 0. In a row that counts, its weight keeps the NaN."""
    finite = jnp.isfinite(data.X)
    weight = or_nan(data.weight, finite.all(axis=1) | (data.weight == 0))
    return data._replace(X=jnp.where(finite, data.X, 0), weight=weight)


def _as_matrix(matrix: Any, n: int, dtype: Any) -> Array:
    """Only its symmetric part counts, so that its derivative is symmetric too."""
    matrix = matrix.toarray() if issparse(matrix) else matrix
    if is_known(matrix):
        check_matrix(known := np.asarray(matrix), n)
        values = np.linalg.eigvalsh(known.astype(float))
        check_semidefinite(values, resolution(values, known.dtype))
    matrix = jnp.asarray(matrix, dtype)
    if matrix.shape != (n, n):
        check_matrix(matrix, n)
    return (matrix + matrix.T) / 2


def refuse_explicit_axes(X: Array) -> None:
    """For the functions that slice or factorise X, which JAX forbids along such an axis."""
    if any(jax.typeof(X).sharding.spec):
        raise TypeError(
            "X is sharded along an Explicit mesh axis, the default of jax.make_mesh. Make the mesh "
            "with axis_types=(jax.sharding.AxisType.Auto,), or use jaxreg.fit."
        )


def refuse_negative(**arguments: ArrayLike | None) -> None:
    """Raise for a negative or non-finite value."""
    for name, value in arguments.items():
        if value is None or not is_known(value):
            continue
        if not np.all(np.isfinite(value) & (np.asarray(value) >= 0)):
            raise ValueError(f"{name} must be finite and at least 0, but is {value}.")


def is_label(likelihood: Likelihood, classes: int, y: Any) -> Any:
    """y may be a little beyond an end that it can reach, as in a finite difference."""
    if likelihood.joint:
        return (y >= 0) & (y < classes) & (y == y.round())
    domain, slack = likelihood.domain, 0.5
    if likelihood.dispersed:  # An amount has no unit of its own.
        size = namespace(y).nan_to_num(y, posinf=0).max(axis=0).clip(0)
        slack = 0 if domain.excludes_low else 1e-3 * size + 1e-30
    return (y > domain.low - slack) & (y < domain.high + slack)


def _counted(y: Host, weight: Any) -> Host:
    """The rows that have weight, or may have."""
    weight = 1 if weight is None or not is_known(weight) else np.asarray(weight)
    return np.flatnonzero(np.broadcast_to(weight, len(y)))


def refuse_labels(likelihood: Likelihood, classes: int, y: Any, weight: Any = None) -> None:
    """Raise for a y that the family does not take, in a row with weight."""
    if not is_known((y, weight)):
        return
    y = np.asarray(y)
    rows = _counted(y, weight)
    if not len(rows):
        return
    wrong = ~is_label(likelihood, classes, y[rows].astype(np.float64)).T
    for row in rows[np.argwhere(wrong)[:1, -1]]:
        wanted = likelihood.domain.words + f" from 0 to {classes - 1}" * likelihood.joint
        raise ValueError(
            f"y must hold {wanted} for the {likelihood.name} family, but has {y[row]} at row {row}."
            + " Recode them, or use jaxreg.fit, which takes any labels." * likelihood.classifies
        )


def count_classes(y: Any, weight: Any = None) -> int:
    """The softmax classes that a known y implies."""
    y = np.nan_to_num(np.asarray(y), posinf=0)
    y = y[_counted(y, weight)]
    count = int(y.max(initial=0)) + 1
    if len(y) and y.min() >= 1:
        warnings.warn(
            f"Softmax classes count from 0, but y starts at {y.min()}. Of its {count} classes, "
            "class 0 has no rows, so the cost has no minimum. Recode y from 0, or use jaxreg.fit, "
            "which takes any labels.",
            stacklevel=5,
        )
    return count


def check_theta(likelihood: Likelihood, theta: Array, data: Arrays) -> None:
    rows = data.X.shape[1] + 1
    if likelihood.joint and (theta.ndim != 2 or len(theta) != rows or data.y.ndim != 1):
        raise ValueError(
            f"softmax needs theta of shape ({rows}, classes) and one class index per row in y, "
            f"but their shapes are {theta.shape} and {data.y.shape}."
        )
    if not likelihood.joint and theta.shape != (rows, *data.y.shape[1:]):
        raise ValueError(
            f"theta has shape {theta.shape}, but X and y need {(rows, *data.y.shape[1:])}: the "
            "intercept, then one entry per feature. X carries no column of ones."
        )
    check_offset(data, theta.size // rows)


def check_offset(data: Arrays, outputs: int) -> None:
    if data.offset.shape[1] not in (1, outputs):
        raise ValueError(
            f"offset has {data.offset.shape[1]} columns, but the model has {outputs} outputs."
        )
