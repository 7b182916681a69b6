"""Fitted models: `Fit` for one λ, and `Sweep` for many."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import issparse

from jaxreg.design.memory import check_result
from jaxreg.engine.status import Status
from jaxreg.inputs import checks, frames
from jaxreg.inputs.options import flag
from jaxreg.inputs.setup import Setup
from jaxreg.model.families import AnyFamily, resolve
from jaxreg.runtime.arrays import Host, matmul, namespace, on_host
from jaxreg.runtime.feedback import listed
from jaxreg.runtime.programs import numpy_rules
from jaxreg.runtime.shown import VIEWS, Shown
from jaxreg.runtime.sizes import PRODUCT_ROWS, at_a_time, slices
from jaxreg.scoring import score_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Factored(NamedTuple):
    """The coefficients of a linear sweep, in the space of one fit however many λ it has."""

    basis: Host  # (features, axes)
    coords: Host  # (axes, targets)
    fit: Host  # (axes,)
    penalty: Host  # (axes,)
    dtype: str

    def at(self, lam: Any) -> Host:
        """(features, targets), for one λ or one per target."""
        shrunk = self.coords / (self.fit[:, None] + self.penalty[:, None] * lam)
        coef = self.basis @ shrunk
        return coef.astype(self.dtype, copy=False) if holds(self.dtype, coef, axis=0) else coef


def holds(dtype: Any, coef: Host, axis: int) -> bool:
    """Whether each vector of coefficients along this axis is within the dtype's range."""
    if dtype == coef.dtype:
        return True
    size, limits = np.maximum(coef.max(axis=axis), -coef.min(axis=axis)), np.finfo(dtype)
    return not np.any((size > limits.max) | ((size > 0) & (size < limits.tiny / limits.eps)))


def as_status(status: Any, converged: Any) -> Any:
    """A `Status`, or an array of their codes. Where none was recorded, the cause is unknown."""
    cause = Status.UNKNOWN if status is None else np.where(status, status, Status.UNKNOWN)
    status = np.where(converged, Status.CONVERGED, cause)
    return np.asarray(status, np.int8) if np.ndim(status) else Status(int(status))


class HasStatus(Shown):
    converged: Any
    status: Any

    def __post_init__(self) -> None:
        self.status = as_status(self.status, self.converged)


class Model(HasStatus):
    """What `Fit` and `Sweep` share. Every array of a `Sweep` has a leading λ axis."""

    _setup: Setup
    _leading: int  # the number of λ axes
    coef: Any
    intercept: Any

    @property
    def family(self) -> AnyFamily:
        return self._setup.family

    @property
    def classes(self) -> Host | None:
        """The labels in sort order, for the logistic and softmax families."""
        return self._setup.classes

    @property
    def feature_names(self) -> list[Any] | None:
        """X's column names, if it was a data frame, or those of the features made of them."""
        return self._setup.feature_names

    @property
    def theta(self) -> Host:
        """[θ₀, θ₁, …], as `cost` takes it: (1 + features[, outputs]), in float64."""
        first = np.expand_dims(np.asarray(self.intercept, np.float64), self._leading)
        return np.concatenate([first, self.coef], self._leading)

    def decision_function(self, X: Any, *, offset: Any = None) -> Host:
        """The linear predictor η: (rows,), or (rows, outputs) for classes or targets."""
        if any(isinstance(x, jax.core.Tracer) for x in (X, offset)):
            return self._traced(X, offset)
        frames.warn_reordered(X=X, offset=offset)
        return self._predictor(self._setup.features(X), offset)

    def _require_offset(self, offset: Any) -> None:
        if self._setup.has_offset and offset is None:
            raise ValueError(
                "This model was fitted with an offset, so pass offset= for these rows."
            )

    @numpy_rules()
    def _traced(self, X: Any, offset: Any) -> Any:
        """Under a transform of JAX's. X is (..., features), since `vmap` may take the rows away."""
        self._require_offset(offset)
        if self._setup.encoding or self._setup.kernel:
            raise TypeError(
                "X is traced, but this fit makes features in NumPy, from levels, lists, gaps, "
                "terms or a kernel. Under jit, grad or vmap, use a fit of plain numeric columns."
            )
        X, coef = jnp.asarray(X), np.moveaxis(self.coef, self._leading, 0)
        if X.shape[-1:] != coef.shape[:1]:
            raise ValueError(f"X has shape {X.shape}, but the fit has {len(coef)} features.")
        dtype, rows = jnp.promote_types(jnp.result_type(X, float), np.float32), X.shape[:-1]
        eta = matmul(X.astype(dtype), jnp.asarray(coef.reshape(len(coef), -1), dtype))
        eta = eta.reshape(rows + coef.shape[1:]) + jnp.asarray(self.intercept, dtype)
        eta = jnp.moveaxis(eta, len(rows), 0) if self._leading else eta
        if offset is None:
            return eta
        by_row = coef.ndim > 1 + self._leading and jnp.ndim(offset) == len(rows)
        return eta + (jnp.asarray(offset)[..., None] if by_row else jnp.asarray(offset))

    def _predictor(self, X: Any, offset: Any) -> Host:
        intercept = np.asarray(self.intercept)
        self._require_offset(offset)
        m, outputs = X.shape[0], intercept.shape[self._leading :]
        offset = checks.as_offset(self._setup.in_order(offset), m, int(np.prod(outputs)))
        coef = np.moveaxis(self.coef, self._leading, 0)
        coef = np.ascontiguousarray(coef.reshape(len(coef), -1), np.float64)
        eta = np.empty((m, *intercept.shape))
        width = X.nnz // m if issparse(X) else len(coef)
        for rows in slices(m, at_a_time(width + coef.shape[1], PRODUCT_ROWS)):
            block = checks.finite_rows(X, rows, self.feature_names)
            eta[rows] = (block @ coef).reshape(-1, *intercept.shape) + intercept
        eta = np.moveaxis(eta, 0, self._leading)
        if offset is not None:
            eta += offset if outputs else offset[:, 0]
        return eta

    def _mean(self, eta: Host) -> Host:
        likelihood, xp = resolve(self.family), namespace(eta)
        if likelihood.joint:
            return xp.moveaxis(likelihood.means(xp.moveaxis(eta, -1, 0)), 0, -1)
        return likelihood.means(eta[None])[0]

    def predict(self, X: Any, *, offset: Any = None) -> Host:
        """Labels for the logistic and softmax families, and the mean for the others."""
        eta = self.decision_function(X, offset=offset)
        if self.classes is None:
            return self._mean(eta)
        places = eta.argmax(axis=-1) if resolve(self.family).joint else (eta > 0).astype(int)
        if not on_host(eta) and self.classes.dtype.kind not in "biuf":
            raise TypeError("JAX has no arrays of such labels. Trace predict_proba instead.")
        return namespace(eta).asarray(self.classes)[places]

    def predict_proba(self, X: Any, *, offset: Any = None) -> Host:
        """(rows, classes). With several logistic targets, (rows, targets, 2)."""
        if self.classes is None:
            raise ValueError("predict_proba is for the logistic and softmax families. Use predict.")
        eta = self.decision_function(X, offset=offset)
        joint = resolve(self.family).joint
        return self._mean(eta if joint else namespace(eta).stack([-eta, eta], axis=-1))

    def score(
        self, X: Any, y: Any, metric: Any = None, *, sample_weight: Any = None, offset: Any = None
    ) -> Any:
        """A metric as in `cross_validate`, one value per target. By default accuracy or R².

        With an offset, the default R² is measured against an intercept with that offset. An average
        over several labels, such as "f1_micro", is one number.
        """
        return score_of(self, X, y, metric, sample_weight, offset)


@dataclass(eq=False, repr=False)
class Fit(Model):
    """A model at one λ, or at one λ per target.

    Attributes:
        coef: (features,), or (features, outputs) for classes or targets, in X's own units.
        intercept: A number, or (outputs,).
        lam: λ, as it was given.
        converged: Whether the coefficients' error is proved to be within `tol`, per target.
        status: Like `converged`: a `Status`, which says why not.
        n_iter: The passes over the data, per target.
    """

    coef: Host
    intercept: Any
    lam: Any
    converged: Any
    n_iter: Any
    _setup: Setup
    status: Any = None
    _leading = 0

    def contributions(self, X: Any, *, centre: bool = False) -> dict[Any, Host]:
        """Each column's or term's part of η. With the intercept and any offset, they sum to it.

        The key of an interaction or of a smooth by a column is "a:b", and that of a surface or of
        a polynomial of several columns is "a, b".

        Args:
            centre: Whether to take away each part's weighted mean over the training rows. The
                parts then sum to how far a row's η is from the mean η, without the offsets.
        """
        if self._setup.kernel:
            raise ValueError("A kernel mixes the columns, so none has a contribution of its own.")
        if encoding := self._setup.encoding:
            return self._by_features(X, encoding.by_label(), centre)
        names = self.feature_names or range(len(self.coef))
        return self._by_features(X, {name: slice(j, j + 1) for j, name in enumerate(names)}, centre)

    def _by_features(self, X: Any, groups: dict[Any, Any], centre: bool = False) -> dict[Any, Host]:
        mean = self._setup.means() if flag("centre", centre) else None
        X, coef = self._setup.features(X), self.coef.astype(np.float64)
        m = X.shape[0]
        check_result(8 * m * len(groups) * coef[0].size, "The contributions", "Pass fewer rows.")
        found = {key: np.empty((m, *coef.shape[1:])) for key in groups}
        for rows in slices(m, m if issparse(X) else at_a_time(len(coef), m)):
            block = checks.finite_rows(X, rows, self.feature_names)
            block = block.tocsc() if issparse(block) else block
            for key, index in groups.items():
                found[key][rows] = block[:, index] @ coef[index]
        if mean is not None:
            for key, index in groups.items():
                found[key] -= mean[index] @ coef[index]
        return found


@dataclass(eq=False, repr=False)
class Sweep(Model):
    """A model at every λ. `sweep[i]` is the `Fit` at `lams[i]`.

    Attributes:
        lams: In the order given.
        coef, intercept, converged, status, n_iter: A `Fit`'s, with a leading λ axis.
        train_loss: The mean loss on the training rows, on the scale of the held-out loss.
    """

    lams: Host
    _coef: Host | Factored
    intercept: Host
    converged: Host
    n_iter: Host
    train_loss: Host
    _setup: Setup
    status: Any = None
    _leading = 1

    @cached_property
    def coef(self) -> Host:  # type: ignore[override]
        if not isinstance(self._coef, Factored):
            return self._coef
        size = self.intercept.nbytes * len(self._coef.basis)
        check_result(size, "The coefficients at every λ", "Read one λ at a time, as sweep[i].coef.")
        coef = np.empty((len(self), *self[0].coef.shape), self._coef.dtype)
        for i, fit in enumerate(self):
            coef = coef.astype(np.result_type(coef, fit.coef), copy=False)
            coef[i] = fit.coef
        return coef

    def __len__(self) -> int:
        return len(self.lams)

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, i: int) -> Fit:
        if np.ndim(i) or not hasattr(i, "__index__"):
            raise TypeError(f"sweep[i] takes one position, not {i!r}. For a λ, use sweep.at(lam).")
        return self._select(np.arange(len(self))[operator.index(i)])

    def at(self, lam: Any) -> Fit:
        """The fit at one of `lams`, or at one of them per target, such as `lam_1se`."""
        lam = checks.as_lams("lam", lam, self._setup.target_names)
        if lam.ndim and lam.shape != self.converged.shape[1:]:
            raise ValueError(f"lam must be a number, or one per target, but has shape {lam.shape}.")
        same = np.isclose(self.lams, lam[..., None], rtol=1e-12, atol=0)
        if not same.any(axis=-1).all():
            raise ValueError(
                f"λ = {listed(lam[~same.any(axis=-1)])} is not in this sweep's lams. "
                "jaxreg.fit takes any λ."
            )
        return self._select(same.argmax(axis=-1))

    def _select(self, index: Any) -> Fit:
        """The fit at one place in `lams`, or at one place per target."""

        def pick(array: Host) -> Any:
            if np.ndim(index):
                return np.take_along_axis(array, index.reshape(*[1] * (array.ndim - 1), -1), 0)[0]
            return array[index].copy()

        lam, intercept = self.lams[index], pick(self.intercept)
        if isinstance(self._coef, Factored):
            coef = self._coef.at(lam).reshape(-1, *intercept.shape)
        else:
            coef = pick(self._coef)
        lam, converged, n_iter = map(plain, (lam, pick(self.converged), pick(self.n_iter)))
        return Fit(coef, intercept, lam, converged, n_iter, self._setup, pick(self.status))

    def plot(self, ax: Axes | None = None, **options: Any) -> Axes:
        """The coefficient paths. The options are those of `plots.paths`."""
        return VIEWS["plot"]("paths", self, ax, **options)


def plain(value: Any) -> Any:
    """A Python number in place of a NumPy scalar."""
    return value.item() if np.ndim(value) == 0 else value
