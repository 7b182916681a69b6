"""The design of a traced X: centred and scaled as any other and, if wide, compressed.

Any fixed invertible change of coordinates leaves the minimiser and all its derivatives as they
are. So these are found from constants, and nothing here is differentiated.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.design.axes import Turn, gram_of
from jaxreg.design.dense import Scaling, scaled_rows
from jaxreg.design.scan import Placed, Scan
from jaxreg.design.spectral import diagonalise, middle
from jaxreg.runtime.arrays import matmul
from jaxreg.runtime.programs import for_each_matrix
from jaxreg.runtime.sizes import PRODUCT_ROWS


def _in_range(spread: Array) -> Array:
    """A scale whose square, and that square's inverse, can still be multiplied by a λ."""
    least = float(jnp.finfo(spread.dtype).tiny) ** (1 / 3)
    return jnp.where(spread > 0, jnp.clip(spread, least, 1 / least), 0)


class Columns(NamedTuple):
    """The columns that the solver sees. The first is the intercept's."""

    matrix: Array  # (rows, width)
    factor: Array  # (width,): the penalty on each
    units: Array  # (norms, width): the weights of the norms in which `tol` is measured
    rounding: Array  # (width,): each column's rounding error, in multiples of the machine's

    def scan(self, rows: Any, beside: int) -> Scan:
        """Its blocks are small, since a caller's `vmap` multiplies their temporaries."""
        count, width = self.matrix.shape
        room = min(count, 2 * PRODUCT_ROWS) * (width + beside)
        return Scan(Placed(self.matrix), None, rows, self.matrix.dtype, None, room)

    def principal(self, weight: Array) -> tuple["Columns", Turn]:
        """In their principal axes, as near as a preconditioner needs them."""
        gram = self.scan(weight / weight.sum(), 0).sum(gram_of, None, beside=len(self.factor))
        # A ridge that covers the sums' rounding keeps the matrix positive definite.
        gram += jnp.diag(32 * jnp.finfo(gram.dtype).eps * jnp.abs(gram).sum(axis=0))
        ridge = (anchor := middle(gram, self.factor)) * self.factor
        basis = diagonalise(gram, self.factor, anchor)[0]
        turned = self._replace(
            matrix=matmul(self.matrix, basis), factor=matmul(self.factor, basis**2)
        )
        return turned, Turn(basis, matmul(gram, basis) + ridge[:, None] * basis)


class Scaled(NamedTuple):
    """The `Scaling` of a traced X."""

    scaling: Scaling
    spread: Array

    @staticmethod
    def of(X: Array, weight: Array) -> "Scaled":
        share = weight / weight.sum()
        # Starting from one row's values makes a constant column exactly zero.
        first = X[weight.argmax()]
        mean = first + matmul(share, X - first)
        spread = _in_range(matmul(share, jnp.where(weight[:, None] > 0, X - mean, 0) ** 2) ** 0.5)
        # A rounder centre would leave wide data an axis that float32 cannot tell from the ones.
        return Scaled(Scaling.of(mean, spread, True)._replace(centre=mean), spread)

    def columns(self, X: Array, factor: Array) -> Columns:
        centre, inverse, _ = self.scaling
        matrix = scaled_rows(True, X.dtype, X, centre, inverse)
        ones = jnp.ones(matrix.shape[1], X.dtype)
        norms = [jnp.pad(norm * inverse, (1, 0)) for norm in (self.spread > 0, self.spread)]
        return Columns(
            matrix, jnp.pad(factor * inverse**2, (1, 0)), jnp.stack([*norms, ones]), ones
        )

    def in_user_units(self, theta: Array) -> Array:
        """θ (..., 1 + features) for X's own columns."""
        coef = theta[..., 1:] * self.scaling.inverse
        intercept = theta[..., :1] - matmul(coef, self.scaling.centre[:, None])
        return jnp.concatenate([intercept, coef], -1)


class Compression(NamedTuple):
    """Wide data with as many penalised columns as rows.

    Once every column has a penalty of 1, θ lies in the span of the rows, since any other part
    would cost something and predict nothing. Free columns cannot be given such a penalty, so the
    least penalised ones are kept as they are.
    """

    order: Array  # the columns, by rising penalty: those that are kept, then the rest
    reach: Array  # (rest,): 1 / √penalty
    span: Array  # (rest, rows), orthonormal
    scale: Array  # (rows,)

    @staticmethod
    def of(axes: Columns, keep: int) -> tuple["Compression", Columns]:
        # Householder's QR keeps the digits of small rows only if the large ones come first.
        order = jnp.argsort(axes.factor)
        kept, rest = order[:keep], order[keep:]
        reach = jax.lax.rsqrt(axes.factor[rest])
        span, triangle = for_each_matrix(jnp.linalg.qr, (axes.matrix[:, rest] * reach).T)
        scale = _in_range(jnp.sqrt((triangle**2).mean(axis=1)))
        scale += scale == 0
        units = jnp.sqrt(matmul((axes.units[:, rest] * reach) ** 2, span**2)) / scale
        below = jnp.sqrt(jax.lax.cumsum(reach**2, reverse=True))[: len(scale)]
        return Compression(order, reach, span, scale), Columns(
            jnp.concatenate([axes.matrix[:, kept], triangle.T / scale], axis=1),
            jnp.concatenate([axes.factor[kept], scale**-2]),
            jnp.concatenate([axes.units[:, kept], units], axis=1),
            jnp.concatenate([axes.rounding[kept], below / scale]),
        )

    def _split(self, vector: Array) -> list[Array]:
        return jnp.split(vector[..., self.order], [len(self.order) - len(self.reach)], axis=-1)

    def _join(self, kept: Array, rest: Array) -> Array:
        return jnp.concatenate([kept, rest], axis=-1)[..., jnp.argsort(self.order)]

    def lift(self, coords: Array) -> Array:
        """Coefficients of the compressed columns → those of all the columns."""
        kept, rest = jnp.split(coords, [coords.shape[-1] - len(self.scale)], axis=-1)
        return self._join(kept, matmul(rest / self.scale, self.span.T) * self.reach)

    def coordinates(self, theta: Array) -> Array:
        """The inverse of `lift`."""
        kept, rest = self._split(theta)
        return jnp.concatenate([kept, matmul(rest / self.reach, self.span) * self.scale], axis=-1)

    def lower(self, grad: Array) -> Array:
        """The transpose of `lift`."""
        kept, rest = self._split(grad)
        return jnp.concatenate([kept, matmul(rest * self.reach, self.span) / self.scale], axis=-1)

    def outside(self, grad: Array) -> Array:
        """λ·H⁻¹·grad for the part of `grad` outside the span, where H is the penalty alone."""
        kept, rest = self._split(grad)
        rest *= self.reach
        # The second pass removes the first one's rounding, which a small λ would magnify.
        for _ in range(2):
            rest -= matmul(matmul(rest, self.span), self.span.T)
        return self._join(jnp.zeros_like(kept), rest * self.reach)
