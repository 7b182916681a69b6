"""The textbook methods, as pure JAX functions: gradient descent and the normal equation."""

from __future__ import annotations

import operator
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxreg.functional.arguments import (
    as_arrays,
    check_theta,
    count_classes,
    one_likelihood,
    refuse_explicit_axes,
    refuse_labels,
    refuse_negative,
    unrounded,
)
from jaxreg.functional.rounding import (
    TOLERANCE,
    Origin,
    error_of_cost,
    error_of_minimum,
    is_known,
    or_nan,
)
from jaxreg.model.families import AnyFamily, Likelihood
from jaxreg.model.families.linear import LINEAR
from jaxreg.model.objective import Arrays, objective
from jaxreg.runtime.arrays import matmul
from jaxreg.runtime.programs import numpy_rules
from jaxreg.runtime.shown import VIEWS, Shown

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Descent(NamedTuple):
    """What `gradient_descent` returns. An array of λ adds a leading axis to every field.

    Attributes:
        theta: θ after the last step.
        costs: J after each step.
        grad_norm: The 2-norm of ∇J at `theta`. Near zero once descent has arrived.
        lam: λ, as it was given.
    """

    theta: Array
    costs: Array
    grad_norm: Array
    lam: Array

    # A named tuple cannot inherit these.
    __repr__, _repr_html_, to_frame = Shown.__repr__, Shown._repr_html_, Shown.to_frame  # type: ignore[misc]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Cost against step."""
        return VIEWS["plot"]("descent", self, ax)


@numpy_rules()
def gradient_descent(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    family: AnyFamily = "linear",
    learning_rate: ArrayLike | None = None,
    steps: int = 1000,
    optimizer: optax.GradientTransformation | None = None,
    theta: ArrayLike | None = None,
    penalty_factor: ArrayLike | None = None,
) -> Descent:
    """Take exactly `steps` steps of θ ← θ − α·∇J, or of an optax `optimizer`, from `theta`.

    The learning rate α defaults to one over a bound on J's curvature, so that no step raises the
    cost. Poisson and custom families have no such bound, and need a `learning_rate`. An array of
    `lam` is vmapped. This is for teaching: `fit` is much faster, and checks its answer.

    >>> import jaxreg
    >>> theta = jaxreg.gradient_descent([[0], [1], [2], [3]], [1, 3, 2, 6], lam=2).theta
    >>> [round(value, 3) for value in theta.tolist()]
    [1.5, 1.0]
    """
    likelihood = one_likelihood(family)
    # Moving X would change the steps, and moving y does not.
    data, origin = as_arrays(likelihood, X, y, penalty_factor=penalty_factor, move_columns=False)
    refuse_negative(lam=lam, penalty_factor=penalty_factor, learning_rate=learning_rate)
    if operator.index(steps) < 0:
        raise ValueError(f"steps must be at least 0, but is {steps}.")
    if optimizer is not None and learning_rate is not None:
        raise ValueError("Give learning_rate or optimizer, not both: an optimizer has its own.")
    if optimizer is None and learning_rate is None and likelihood.max_curvature is None:
        raise ValueError(
            f"The curvature of the {likelihood.name} family has no bound, so no step is always "
            "safe. Give a learning_rate or an optimizer."
        )
    if theta is None:
        theta = np.zeros(_theta_shape(likelihood, data.X, y))
    start = unrounded(theta)
    check_theta(likelihood, start, data)
    if likelihood.classifies:
        refuse_labels(likelihood, start.shape[-1], y)
    start, moved, level, lam = (
        jnp.asarray(x, data.X.dtype) for x in (start, origin.moved(start)[0], origin.level, lam)
    )
    return _descend(
        likelihood, optimizer, steps, _Point(start, moved, level), data, lam, learning_rate
    )


class _Point(NamedTuple):
    """θ for the caller's y, and for the moved one. Their intercepts differ by `level`."""

    theta: Array
    moved: Array
    level: Array

    def after(self, update: Any) -> _Point:
        """The intercept that is nearer to 0 has the finer digits, so the other follows it."""
        theta, moved = (optax.apply_updates(x, update) for x in (self.theta, self.moved))
        finer = abs(moved[0]) < abs(theta[0])
        level = jnp.broadcast_to(self.level, finer.size).reshape(finer.shape)
        return self._replace(
            theta=theta.at[0].set(jnp.where(finer, moved[0] - level, theta[0])),
            moved=moved.at[0].set(jnp.where(finer, moved[0], theta[0] + level)),
        )


def _theta_shape(likelihood: Likelihood, X: Array, y: ArrayLike) -> tuple[int, ...]:
    """The shape of θ. For softmax it depends on the values of `y`, which a trace hides."""
    if not likelihood.joint:
        return (X.shape[1] + 1, *unrounded(y).shape[1:])
    if not is_known(y):
        raise ValueError(
            "The number of softmax classes cannot be read from a traced y. Close over y rather "
            "than passing it through the transform, or give gradient_descent a starting theta."
        )
    return (X.shape[1] + 1, count_classes(y))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _descend(
    likelihood: Likelihood,
    optimizer: optax.GradientTransformation | None,
    steps: int,
    point: _Point,
    data: Arrays,
    lam: Array,
    rate: ArrayLike | None,
) -> Descent:
    if lam.ndim:
        return jax.vmap(lambda lam: _descend(likelihood, optimizer, steps, point, data, lam, rate))(
            lam
        )

    def J(theta: Array) -> Array:
        return objective(likelihood, theta, data, lam)

    if optimizer is None:
        optimizer = (
            _safe_steps(likelihood, data, lam)
            if rate is None
            else optax.sgd(jnp.asarray(rate, lam.dtype))
        )
    rule = optax.with_extra_args_support(optimizer)

    def step(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], Array]:
        point, state, value, grad = carry

        def near(theta: Array) -> Array:
            return J(point.moved + (theta - point.theta))

        update, state = rule.update(grad, state, point.theta, value=value, grad=grad, value_fn=near)
        after = point.after(update)
        value, grad = jax.value_and_grad(J)(after.moved)
        return (after, state, value, grad), value

    start = (point, rule.init(point.theta), *jax.value_and_grad(J)(point.moved))
    (point, _, _, grad), costs = jax.lax.scan(step, start, length=steps)
    sound = error_of_cost(likelihood, point.moved, data, 0.0) <= TOLERANCE
    theta, costs, norm = (or_nan(x, sound) for x in (point.theta, costs, _norm(grad)))
    return Descent(theta, costs, norm, lam)


def _norm(values: Array) -> Array:
    """In units of the largest, whose square may be out of range."""
    unit = jax.lax.stop_gradient(abs(values).max())
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
    return unit * jnp.sqrt(((values / unit) ** 2).sum())


def _safe_steps(likelihood: Likelihood, data: Arrays, lam: Array) -> optax.GradientTransformation:
    """Steps of ∇J over a bound on the curvature.

    That goes with the square of X's units, and may be out of range where X and the step are not.
    So it is found in units of X's largest entry, and its root is applied twice.
    """
    A = jnp.pad(data.X, ((0, 0), (1, 0)), constant_values=1)
    inverse = jax.lax.stop_gradient(1 / abs(A).max())
    A *= inverse
    gram = matmul(A.T, A) if len(A) > A.shape[1] else matmul(A, A.T)
    # The Frobenius norm bounds the largest eigenvalue and, unlike `eigh`, is smooth.
    bound = likelihood.max_curvature * jnp.linalg.norm(gram)
    bound += (lam * inverse) * (data.factor.max(initial=0) * inverse)
    root = inverse * jnp.sqrt(len(A) / bound)
    # The barrier keeps the compiler from multiplying the roots first.
    return optax.stateless(lambda grad, _: -root * jax.lax.optimization_barrier(root * grad))


@numpy_rules()
def normal_equation(
    X: ArrayLike,
    y: ArrayLike,
    lam: ArrayLike,
    *,
    penalty_factor: ArrayLike | None = None,
    penalty_matrix: Any = None,
) -> Array:
    """θ = (AᵀA + λL)⁻¹Aᵀy, with A = [1 X] and L = diag(0, f₁, …, fₙ), or 0 and the matrix.

    Solvable for every λ > 0, even with more features than rows. At λ = 0 the columns must be
    independent. An array of `lam` is vmapped. This is for teaching: `fit` checks its answer.

    >>> import jaxreg
    >>> theta = jaxreg.normal_equation([[0], [1], [2], [3]], [1, 3, 2, 6], lam=2)
    >>> [round(value, 3) for value in theta.tolist()]
    [1.5, 1.0]
    """
    data, origin = as_arrays(
        LINEAR, X, y, penalty_factor=penalty_factor, penalty_matrix=penalty_matrix
    )
    refuse_explicit_axes(data.X)
    refuse_negative(lam=lam, penalty_factor=penalty_factor)
    theta, dependent = _normal_equation(data, origin, jnp.asarray(lam, data.X.dtype))
    if is_known(dependent) and np.asarray(dependent).any():
        free = np.asarray(data.factor == 0) | (np.min(lam) == 0)
        free = free if free.ndim == 1 else np.ones(len(free), bool)
        warnings.warn(_why_singular(np.asarray(X)[:, free], data.X.dtype), stacklevel=3)
    return theta


def _why_singular(free: np.ndarray, dtype: Any) -> str:
    """Columns that seem dependent in float32 may not be, at the precision that they came in."""
    single, exact = free.dtype.kind == "f" and free.itemsize <= 4, free.astype(np.float64)
    columns = np.column_stack([np.ones(len(free)), exact])
    columns /= np.maximum(np.linalg.norm(columns, axis=0), np.finfo(float).tiny)
    if np.linalg.matrix_rank(columns) == columns.shape[1]:
        remedy = "keep X in float64 and " * single + "turn on jax_enable_x64, "
        return (
            "X's unpenalised columns (all of them, at λ = 0) are so nearly dependent that "
            f"{dtype} cannot tell them apart, and rounding decides θ. To avoid that, "
            f"{remedy * (dtype == np.float32)}use a positive λ, or use jaxreg.fit."
        )
    return (
        "X is rank-deficient in its unpenalised columns (all of them, at λ = 0), so the normal "
        "equation is singular and rounding decides θ. Use a positive λ and penalty factor, or "
        "jaxreg.fit, which returns the coefficients of minimum norm."
    )


@jax.jit
def _normal_equation(data: Arrays, origin: Origin, lam: Array) -> tuple[Array, Array]:
    """θ, and for each column whether it is free and, to rounding, depends on those before it."""
    if lam.ndim:
        return jax.vmap(partial(_normal_equation, data, origin))(lam)
    theta, dependent = _least_squares(data, lam)
    sound = error_of_minimum(LINEAR, data, lam).reshape(data.y.shape[1:]) <= TOLERANCE
    return or_nan(origin.restored(theta), sound), dependent


def _mean(values: Array) -> Array:
    """A second pass removes the rounding of a long sum, which a large mean magnifies."""
    rough = values.mean(axis=0)
    return rough + (values - rough).mean(axis=0)


def _least_squares(data: Arrays, lam: Array) -> tuple[Array, Array]:
    # The first equation gives θ₀ from the means. The others are those of least squares on the
    # centred X stacked on √(λL), which QR solves without squaring the condition number.
    x_mean, y_mean = _mean(data.X), _mean(data.y)
    ridge = lam * data.factor
    if ridge.ndim == 2:  # A singular matrix has no root with a derivative.
        centred = data.X - x_mean
        lower = jnp.linalg.cholesky(gram := matmul(centred.T, centred) + ridge)
        slopes = jax.scipy.linalg.cho_solve((lower, True), matmul(centred.T, data.y - y_mean))
        dependent = ~(
            jnp.diagonal(lower) ** 2 > 64 * jnp.finfo(gram.dtype).eps * jnp.diagonal(gram)
        )
        return jnp.concatenate([(y_mean - matmul(x_mean, slopes))[None], slopes]), dependent
    # √0 has no derivative, so free columns stay out of the root.
    root = jnp.where(ridge > 0, jnp.sqrt(jnp.where(ridge > 0, ridge, 1)), 0)
    q, r = jnp.linalg.qr(jnp.concatenate([jnp.diag(root), data.X - x_mean]))
    slopes = jax.scipy.linalg.solve_triangular(r, matmul(q[len(root) :].T, data.y - y_mean))
    rounding = 64 * jnp.finfo(r.dtype).eps * jnp.linalg.norm(data.X, axis=0)
    dependent = (ridge == 0) & (jnp.abs(jnp.diagonal(r)) <= rounding)
    return jnp.concatenate([(y_mean - matmul(x_mean, slopes))[None], slopes]), dependent
