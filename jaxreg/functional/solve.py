"""`solve`: the minimiser as a pure function, differentiated by the implicit function theorem.

At the minimum the gradient g(θ, data) is zero whatever the data, so H·dθ = −∂g/∂data·d(data). A
derivative is one linear solve with the Hessian H, however many steps found θ.
"""

import operator
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxreg.design.dense import DenseBlock
from jaxreg.design.traced import Columns, Compression, Scaled
from jaxreg.engine.lanes import Rows, predictors
from jaxreg.engine.traced import Minimum, Traced
from jaxreg.functional.arguments import (
    as_arrays,
    check_offset,
    count_classes,
    is_label,
    one_likelihood,
    refuse_explicit_axes,
    refuse_labels,
    refuse_negative,
)
from jaxreg.functional.penalty_axes import PenaltyAxes
from jaxreg.functional.rounding import TOLERANCE, Origin, error_of_minimum, is_known, or_nan
from jaxreg.model.families import AnyFamily, Likelihood
from jaxreg.model.objective import Arrays, cost
from jaxreg.runtime.arrays import centred, matmul
from jaxreg.runtime.programs import numpy_rules


class Status(NamedTuple):
    """How `solve` ended, for each target. It is true if every target converged.

    Attributes:
        converged: Whether θ was verified to `tol`.
        n_iter: The Newton steps taken.
        error: θ's estimated relative error. Not finite where the Hessian is singular or an
            argument is invalid.
    """

    converged: Array
    n_iter: Array
    error: Array

    def __bool__(self) -> bool:
        return bool(self.converged.all())


class _Given(NamedTuple):
    """All that the gradient depends on but θ."""

    matrix: Array
    factor: Array  # (width,), or a matrix whose value is diagonal, but not its derivative
    rows: Rows
    lams: Array  # (targets,)


class _Fixed(NamedTuple):
    """What the solver works with. None of it is differentiated."""

    axes: Columns
    compression: Compression | None
    tol: Array


@overload
def solve(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: AnyFamily = ...,
    sample_weight: ArrayLike | None = ...,
    penalty_factor: ArrayLike | None = ...,
    offset: ArrayLike | None = ...,
    tol: ArrayLike | None = ...,
    return_status: Literal[False] = ...,
    n_classes: int | None = ...,
    penalty_matrix: Any = ...,
) -> Array: ...


@overload
def solve(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: AnyFamily = ...,
    sample_weight: ArrayLike | None = ...,
    penalty_factor: ArrayLike | None = ...,
    offset: ArrayLike | None = ...,
    tol: ArrayLike | None = ...,
    return_status: Literal[True],
    n_classes: int | None = ...,
    penalty_matrix: Any = ...,
) -> tuple[Array, Status]: ...


@numpy_rules()
def solve(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: AnyFamily = "linear",
    sample_weight: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    return_status: bool = False,
    n_classes: int | None = None,
    penalty_matrix: Any = None,
) -> Array | tuple[Array, Status]:
    """The θ that minimises `cost`: `[θ₀, θ₁, …, θₙ]`, with a second axis for classes or targets.

    Works under `jit`, `vmap`, `grad`, `jacfwd` and `hessian`, and is differentiable in every array
    argument. It runs in float32 unless `jax_enable_x64` is on. A target that does not converge
    comes back as NaN, and so do its derivatives.

    Args:
        lam: One λ, or one per target. To try several, use `jax.vmap`.
        tol: The relative error allowed in θ: 1e-6, or 1e-3 in float32.
        return_status: Return `(theta, status)`, with the last iterate in place of NaN. `status`
            has `converged`, `n_iter` and `error`, for each target.
        penalty_matrix: In place of `penalty_factor`: symmetric and positive semi-definite.
        n_classes: For softmax, whose classes cannot be counted in a traced `y`.

    >>> import jax, jaxreg
    >>> def slope(lam):
    ...     return jaxreg.solve([[0], [1], [2], [3]], [1, 3, 2, 6], lam)[1]
    >>> [round(float(x), 4) for x in jax.value_and_grad(slope)(2.0)]
    [1.0, -0.1429]
    """
    likelihood = one_likelihood(family)
    data, origin = as_arrays(
        likelihood, X, y, sample_weight, penalty_factor, offset, penalty_matrix
    )
    refuse_explicit_axes(data.X)
    refuse_negative(lam=lam, sample_weight=sample_weight, penalty_factor=penalty_factor, tol=tol)
    classes = _classes(likelihood, y, sample_weight, data, n_classes)
    refuse_labels(likelihood, classes, y, sample_weight)
    dtype, targets = data.X.dtype, data.y.shape[1:]
    lam = jnp.asarray(lam, dtype)
    if lam.shape not in ((), targets):
        raise ValueError(
            f"lam must be a number or one per target, not of shape {lam.shape}. To try several, "
            "use jax.vmap."
        )
    check_offset(data, classes * int(np.prod(targets)))
    if is_known(tol) and tol is not None and not np.all(np.asarray(tol) > 0):
        raise ValueError(f"tol must be positive, but is {tol}.")
    tol = jnp.asarray((1e-6 if dtype == np.float64 else TOLERANCE) if tol is None else tol, dtype)
    may_be_free = penalty_factor is not None and not (
        is_known(penalty_factor) and np.all(np.asarray(penalty_factor) > 0)
    )
    may_be_free |= penalty_matrix is not None
    return _solve(likelihood, classes, may_be_free, bool(return_status), data, origin, lam, tol)


def _classes(likelihood: Likelihood, y: Any, weight: Any, data: Arrays, given: int | None) -> int:
    if not likelihood.joint:
        if given is not None:
            raise ValueError(f"n_classes is for the softmax family, not for {likelihood.name}.")
        return 1
    if data.y.ndim != 1:
        raise ValueError(f"softmax needs one class index per row in y, not shape {data.y.shape}.")
    if not is_known(given) or (given is None and not is_known(y)):
        raise ValueError(
            "The number of softmax classes cannot be read from a traced value. Pass n_classes, "
            "as a Python integer."
        )
    if given is None:
        given = count_classes(y, weight)
    if operator.index(given) < 2:
        raise ValueError(f"softmax needs at least two classes, but y or n_classes gives {given}.")
    return operator.index(given)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _solve(
    likelihood: Likelihood,
    classes: int,
    may_be_free: bool,
    return_status: bool,
    data: Arrays,
    origin: Origin,
    lam: Array,
    tol: Array,
) -> Array | tuple[Array, Status]:
    (m, n), targets = data.X.shape, data.y.shape[1:]
    rounding_error = error_of_minimum(likelihood, data, lam)
    turn = PenaltyAxes.of(data.factor) if data.factor.ndim == 2 else None
    if turn:
        matrix, data = (
            turn.turned(data.factor),
            data._replace(X=matmul(data.X, turn.vectors), factor=turn.values),
        )
    scaled = Scaled.of(*stop_gradient((data.X, data.weight)))
    inverse = scaled.scaling.inverse
    rows, shift = _rows(likelihood, data)
    axes = scaled.columns(data.X, data.factor)
    given = _Given(axes.matrix, axes.factor, rows, jnp.broadcast_to(lam, len(rows.y)))

    if turn:
        given = given._replace(factor=jnp.pad(matrix * inverse * inverse[:, None], (1, 0)))
    axes, compression = stop_gradient(axes), None
    # A unique minimum has no more free columns than rows, the intercept among them.
    keep = m if may_be_free else 1
    if n + 1 > keep + m:
        compression, axes = Compression.of(axes, keep)
    # Error estimates are first-order, and cannot be trusted with a looser tolerance.
    tol = jnp.minimum(stop_gradient(tol), 1e-3)
    theta, error, steps = _minimum(likelihood, classes, given, _Fixed(axes, compression, tol))

    valid = (data.weight >= 0).all() & (data.factor >= 0).all()
    valid &= (is_label(likelihood, classes, rows.y) | (rows.weight == 0)).all(axis=1)
    valid &= given.lams > 0 if n >= m else given.lams >= 0
    if turn:
        curvatures = (
            data.weight.sum()
            * jnp.where(scaled.spread > 0, scaled.spread, 1) ** 2
            * (likelihood.max_curvature or 1)
        )
        error += turn.error(given.lams, curvatures)
    error = stop_gradient(jnp.where(valid, error + rounding_error, jnp.nan))
    converged = error <= tol
    theta = scaled.in_user_units(theta).at[..., 0].add(shift)
    if turn:
        theta = theta.at[..., 1:].set(matmul(theta[..., 1:], turn.vectors.T))
    if not return_status:
        theta = or_nan(theta, converged[:, None, None])
    theta = theta.reshape(-1, n + 1).T.reshape(n + 1, *((classes,) if classes > 1 else targets))
    theta = origin.restored(theta)
    status = Status(*(x.reshape(targets) for x in (converged, steps.astype(jnp.int32), error)))
    return (theta, status) if return_status else theta


def _rows(likelihood: Likelihood, data: Arrays) -> tuple[Rows, Any]:
    """The rows as the solvers take them, and what has been taken out of the intercept."""
    y, weight = data.y.reshape(len(data.y), -1).T, data.weight[None]
    if not likelihood.quadratic:
        offset = data.offset.T[None] if likelihood.joint else data.offset.T[:, None]
        return Rows(y, weight, weight, offset), 0
    # About its mean, so that a large one cancels no digits.
    y -= data.offset.T
    mean = jnp.where(weight > 0, weight * y, 0).sum(axis=1, keepdims=True) / weight.sum()
    return Rows(y - stop_gradient(mean), weight, weight, None), stop_gradient(mean)


def _traced(likelihood: Likelihood, classes: int, given: _Given, fixed: _Fixed) -> Traced:
    return Traced(likelihood, classes, *stop_gradient((fixed.axes, given.rows, given.lams)))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _minimum(likelihood: Likelihood, classes: int, given: _Given, fixed: _Fixed) -> Minimum:
    found = _traced(likelihood, classes, given, fixed).minimise(fixed.tol)
    if fixed.compression is None:
        return found
    return found._replace(theta=fixed.compression.lift(found.theta))


def _gradient(likelihood: Likelihood, theta: Array, given: _Given) -> Array:
    """m·∇J. For softmax, a term that pins the classes' sum at 0 makes its Jacobian invertible."""
    block, (y, weight, *_), inner = DenseBlock(given.matrix), given.rows, centred(theta)
    eta = predictors(block, given.rows, stop_gradient(inner))
    # A row without weight stays in, unless it overflows: θ has a derivative in its weight too.
    losses = stop_gradient(likelihood.loss(eta.swapaxes(0, 1), y))
    counts = (jnp.abs(losses) < float(jnp.finfo(eta.dtype).max) ** 0.5) | (weight > 0)
    offset = jnp.zeros_like(eta) + (0 if given.rows.offset is None else given.rows.offset)
    ridge = given.lams.reshape(-1, 1, *[1] * given.factor.ndim) * given.factor
    lane = jax.grad(partial(cost, likelihood, block.predict), has_aux=True)
    grad, _ = jax.vmap(lane, (0, 0, 0, None, 0, None, 0))(
        inner, offset, y, weight[0], ridge, None, counts
    )
    return centred(grad) + (theta - centred(theta))


@_minimum.defjvp
@numpy_rules()
def _minimum_jvp(
    likelihood: Likelihood, classes: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Minimum, Minimum]:
    given, fixed = primals
    # Through the rule again, which makes it right at every order.
    found = _minimum(likelihood, classes, given, fixed)
    theta, traced = found.theta, _traced(likelihood, classes, given, fixed)
    compression, at, lams, tol = stop_gradient((fixed.compression, theta, given.lams, fixed.tol))
    in_axes = traced.inverse_at(at if compression is None else compression.coordinates(at))[1]

    def times(vector: Array) -> Array:
        return jax.jvp(lambda theta: _gradient(likelihood, theta, given), (theta,), (vector,))[1]

    def inverse(_: Any, rhs: Array) -> Array:
        inner = centred(rhs)
        step, solved = in_axes(
            inner if compression is None else compression.lower(inner), tol / 100
        )
        if compression is not None:
            outside = compression.outside(inner) / lams[..., None, None]
            step = compression.lift(step) + outside
        return jnp.where(solved[..., None, None], step + (rhs - inner), jnp.nan)

    push = jax.jvp(partial(_gradient, likelihood, theta), (given,), (tangents[0],))[1]
    change = jax.lax.custom_linear_solve(times, -push, inverse, symmetric=True)
    return found, Minimum(change, jnp.zeros_like(found.error), jnp.zeros_like(found.steps))
