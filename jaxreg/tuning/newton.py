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
# A log λ that is so near its limit differs from it by rounding.
AT_LIMIT = 1e-9


class Newton(NamedTuple):
    """The targets that are still moving."""

    target: Host
    low: Host
    high: Host
    point: Host  # the best log λ so far
    loss: Host
    grad: Host
    hessian: Host
    missing: Host  # what the criterion's Hessian leaves out, as far as the latest steps show
    radius: Host  # the longest step, which shrinks when one fails
    bold: Host  # whether the last step succeeded, which allows leaps

    @staticmethod
    def start(*fields: Host) -> "Newton":
        target, low, high, point, loss, grad, hessian = fields
        radius, bold = np.full(len(target), LONGEST), np.ones(len(target), bool)
        return Newton(target, low, high, point, loss, grad, hessian, 0 * hessian, radius, bold)

    def _newton(self, free: Host) -> Host:
        """The step of these groups alone, downhill along each of the Hessian's axes."""
        grad, own = self.grad, np.diagonal(self.hessian, axis1=1, axis2=2)
        # With a unit diagonal, the eigenvalues resolve groups whose curvatures are far apart.
        scale = free / np.sqrt(np.maximum(np.abs(own), np.abs(grad) / LONGEST).clip(1e-300))
        hessian = (self.hessian + self.missing) * scale[:, None] * scale[:, :, None]
        values, axes = np.linalg.eigh(hessian)
        along = np.einsum("tj,tjk->tk", grad * scale, axes)
        # No axis moves a group further than the longest step, so a flat one drowns no other.
        radius = self.radius[:, None]
        reach = np.abs(along) * np.abs(axes * scale[:, :, None]).max(axis=1) / radius
        along /= np.maximum(np.abs(values), reach).clip(1e-300)
        step = -scale * np.einsum("tk,tjk->tj", along, axes)
        return step / np.maximum(np.abs(step).max(axis=1, keepdims=True) / radius, 1)

    def _room(self, step: Host) -> Host:
        """How far each group is from its limit in this direction."""
        return np.where(step < 0, self.point - self.low, self.high - self.point)

    def _moves(self) -> tuple[Host, Host]:
        """Newton's step, and the other groups' leaps."""
        grad, size = self.grad, np.abs(self.grad).clip(1e-300)
        free = (self._room(-grad) > AT_LIMIT) & (grad != 0)
        # The second derivative in the group's variance, relative to that variance.
        bend = np.abs(np.diagonal(self.hessian, axis1=1, axis2=2) + grad)
        leaping = free & (bend < size / 4) & (size < EDGE) & self.bold[:, None]
        step = self._newton(free & ~leaping)
        while (blocked := (step != 0) & (self._room(step) <= AT_LIMIT)).any():
            step = self._newton((step != 0) & ~blocked)
        back = -np.log1p(size / np.maximum(bend, size**2 / EDGE).clip(1e-300))
        return step, leaping * np.where(grad > 0, back, self.high - self.point)

    def step(self) -> Host:
        """It stops at the first limit, since to slide along one would climb out of a valley."""
        step, leap = self._moves()
        over = np.abs(step) / self._room(step).clip(AT_LIMIT)
        return step / np.maximum(over.max(axis=1, keepdims=True), 1) + leap

    @property
    def rested(self) -> Host:
        step, leap = self._moves()
        # A leap changes the variance by this share, in which the criterion is linear.
        promise = np.abs(np.vecdot(self.grad, step)) - np.vecdot(self.grad, -np.expm1(-leap))
        return promise / 2 < NEGLIGIBLE

    def judged(self, trial: Host, loss: Host, grad: Host, hessian: Host) -> "Newton":
        better = (loss < self.loss) & np.isfinite(hessian).all(axis=(1, 2))
        move, radius = trial - self.point, self.radius

        def kept(new: Host, old: Host) -> Host:
            return np.where(better, new.T, old.T).T

        return self._replace(
            point=kept(trial, self.point),
            loss=kept(loss, self.loss),
            grad=kept(grad, self.grad),
            hessian=kept(hessian, self.hessian),
            missing=self._learnt(move, grad - self.grad, (hessian + self.hessian) / 2),
            radius=kept(
                np.minimum(2 * radius, LONGEST), np.abs(move).max(axis=1).clip(0, radius) / 3
            ),
            bold=better,
        )

    def _learnt(self, move: Host, change: Host, hessian: Host) -> Host:
        """The symmetric update of rank one. It holds only within about a unit of log λ."""
        error = change - np.einsum("tjk,tk->tj", hessian + self.missing, move)
        along = np.vecdot(error, move)
        near = np.abs(move).max(axis=1) < 1
        sound = np.abs(along) > np.abs(error * move).sum(axis=1) / 10
        update = error[:, None] * error[:, :, None] / np.where(sound, along, np.inf)[:, None, None]
        return np.where((near & sound)[:, None, None], self.missing + update, 0)
