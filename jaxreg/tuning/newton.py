"""The search's steps for a criterion that gives its Hessian, and is in units of deviance.

Where a group is all but shut off, the criterion is linear in its variance, so it flattens as
exp(−log λ) and Newton's steps would cross it one unit at a time. Such a group leaps: to its limit,
which stands for a variance of 0, or back to where it begins to matter.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.runtime.arrays import Host

# The most that a step changes a log λ, unless it leaps.
LONGEST = 3.0
# A target rests when a step promises less. That leaves a λ that matters right to four digits.
NEGLIGIBLE = 1e-8
# A plateau ends where a group's gradient reaches this.
EDGE = 0.05


class Newton(NamedTuple):
    """The targets that are still moving."""

    target: Host
    low: Host
    high: Host
    point: Host  # the best log λ so far
    loss: Host
    grad: Host
    hessian: Host
    length: Host  # shrinks while steps fail, and then there are no leaps

    @staticmethod
    def start(*fields: Host) -> "Newton":
        return Newton(*fields, np.ones(len(fields[0])))  # type: ignore[call-arg, arg-type]

    def step(self) -> Host:
        grad, own = self.grad, np.diagonal(self.hessian, axis1=1, axis2=2)
        free = np.where(grad > 0, self.point > self.low, self.point < self.high) & (grad != 0)
        size = np.abs(grad).clip(1e-300)
        leaping = free & (np.abs(own + grad) < size / 4) & (self.length == 1)[:, None]
        leaping &= size < np.where(grad > 0, EDGE / np.e, EDGE)
        free &= ~leaping
        # With a unit diagonal, the eigenvalues resolve groups whose curvatures are far apart.
        scale = free / np.sqrt(np.maximum(np.abs(own), size / LONGEST))
        values, axes = np.linalg.eigh(self.hessian * scale[:, None] * scale[:, :, None])
        along = np.einsum("tj,tjk->tk", grad * scale, axes)
        # No axis moves a group further than the longest step, so a flat one drowns no other.
        reach = np.abs(along) * np.abs(axes * scale[:, :, None]).max(axis=1) / LONGEST
        along /= np.maximum(np.abs(values), reach).clip(1e-300)
        step = -scale * np.einsum("tk,tjk->tj", along, axes)
        step *= (self.length / np.maximum(np.abs(step).max(axis=1) / LONGEST, 1))[:, None]
        return np.where(leaping, np.where(grad > 0, np.log(size / EDGE), np.inf), step)

    @property
    def rested(self) -> Host:
        step = self.step()
        waking = (step < -LONGEST) & (self.grad > NEGLIGIBLE**1.5)
        promise = np.abs(np.sum(self.grad * step.clip(-LONGEST, LONGEST), axis=1))
        return (promise / 2 < NEGLIGIBLE) & ~waking.any(axis=1)

    def judged(self, trial: Host, loss: Host, grad: Host, hessian: Host) -> "Newton":
        better = (loss < self.loss) & np.isfinite(hessian).all(axis=(1, 2))
        new, old = (trial, loss, grad, hessian), self[3:7]
        kept = (np.where(better, a.T, b.T).T for a, b in zip(new, old, strict=True))
        return Newton(*self[:3], *kept, np.where(better, 1, self.length / 3))  # type: ignore[call-arg, arg-type]
