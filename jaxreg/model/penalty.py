"""The penalty. `ridge` is λ times each column's factor, (lanes, 1, width), and 0 for θ₀."""

from jaxreg.runtime.arrays import Tensor, dot


def pull(ridge: Tensor, theta: Tensor) -> Tensor:
    """The penalty's Hessian times θ, which is also its gradient."""
    return ridge * theta


def penalty(ridge: Tensor, theta: Tensor) -> Tensor:
    """(lanes,): (λ/2) · Σ fⱼ·θⱼ²."""
    return dot(pull(ridge, theta), theta) / 2
