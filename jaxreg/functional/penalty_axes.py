"""The axes of a traced penalty matrix. They are constants, and are not differentiated."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg.model.penalty import resolution
from jaxreg.runtime.arrays import matmul
from jaxreg.runtime.programs import for_each_matrix


class PenaltyAxes(NamedTuple):
    """The eigenvectors of a penalty matrix, along which it is diagonal."""

    vectors: Array
    values: Array  # negative only if the matrix is indefinite beyond rounding

    @staticmethod
    def of(matrix: Array) -> "PenaltyAxes":
        values, vectors = for_each_matrix(jnp.linalg.eigh, jax.lax.stop_gradient(matrix))
        return PenaltyAxes(
            vectors, jnp.where(jnp.abs(values) > resolution(values, values.dtype), values, 0)
        )

    def turned(self, matrix: Array) -> Array:
        """Diagonal in value, with the derivatives of the whole."""
        change = matrix - jax.lax.stop_gradient(matrix)
        return jnp.diag(self.values) + matmul(self.vectors.T, matmul(change, self.vectors))

    def error(self, lams: Array, curvatures: Array) -> Array:
        """(targets,): about what the eigenvalues' rounding does, against the data's curvature."""
        ridge, eps = lams[:, None] * jnp.abs(self.values), jnp.finfo(lams.dtype).eps
        return eps * ridge.max(axis=1) / (curvatures + ridge).min(axis=1)
