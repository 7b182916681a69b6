"""Hessians in θ, from the rows' Hessians in η.

Those come as `Likelihood.curvature` gives them, (..., classes, rows): the second derivative for one
class, and for several the probabilities p, which stand for diag(p) − p·pᵀ.
"""

from typing import Any

import jax
import numpy as np

from jaxreg.design.dense import DenseBlock, outer
from jaxreg.design.factor import Inverse
from jaxreg.runtime.arrays import Tensor, centred, matmul, namespace, on_host, weighted


def own_curvature(curvature: Tensor) -> Tensor:
    """The diagonal of each row's Hessian. 1 − p is a sum of the others where it would cancel."""
    xp = namespace(curvature)
    if curvature.shape[-2] == 1:
        return xp.maximum(curvature, 0)
    large = curvature > 0.5
    others = xp.where(large, 0, curvature).sum(axis=-2, keepdims=True)
    return curvature * xp.where(large, others, 1 - curvature)


def joint_hessians(block: Any, curvature: Tensor, weight: Tensor) -> Tensor:
    """(lanes, classes·width, classes·width): a block's share, for weights (lanes or 1, rows)."""
    block = block.dense()
    xp, classes = namespace(curvature), curvature.shape[1]
    own = weighted(own_curvature(curvature), weight[:, None])
    if classes == 1:
        return block.grams(own[:, 0])

    def one(lane: tuple[Tensor, ...]) -> Tensor:
        curvature, own, weight, *rows = lane
        columns = (rows[0] if rows else matrix).T
        products = weighted(curvature, xp.sqrt(weight))[:, None] * columns
        between = outer(products.reshape(-1, len(weight))).reshape(products.shape[:2] * 2)
        within = matmul(own[:, None] * columns, columns.T)[:, :, None]
        same = np.eye(classes, dtype=bool)[:, None, :, None]
        return xp.where(same, within, -between).reshape(classes * len(columns), -1)

    matrix = block.matrix  # In a stack, each lane has its own.
    lanes = curvature, own, xp.broadcast_to(weight, own[:, 0].shape), *[matrix] * (matrix.ndim > 2)
    if on_host(curvature):
        return np.stack(list(map(one, zip(*lanes, strict=True))))
    return jax.lax.map(one, lanes)


def joint_inverse(hessians: Tensor, ridge: Tensor) -> Inverse:
    """Of the loss's Hessians with the penalty's, `ridge` (lanes, width)."""
    xp, (count, width) = namespace(hessians, ridge), ridge.shape
    classes = hessians.shape[-1] // width
    if classes > 1:
        # The loss ignores a shift common to all classes. Charging for it changes no step.
        diagonal = xp.diagonal(hessians, axis1=1, axis2=2).reshape(count, classes, width)
        charge = (diagonal.min(axis=1) + ridge)[:, None, :, None, None]
        charge = charge * xp.eye(width, dtype=bool)[:, None]
        hessians = hessians.reshape(count, classes, width, classes, width) + charge
    return Inverse.of(hessians.reshape(count, classes * width, -1), xp.tile(ridge, classes))


def joint_step(inverse: Inverse, grad: Tensor) -> Tensor:
    """One from `joint_inverse`, times each lane's gradient."""
    return centred(inverse.times(grad.reshape(len(grad), 1, -1)).reshape(grad.shape))


def leverages(block: DenseBlock, root: Tensor) -> Tensor:
    """(rows,): aᵀ·H⁻¹·a for each row a, where H⁻¹ = rootᵀ·root."""
    return (block.predict(root) ** 2).sum(axis=0)
