"""A descent in log λ for many targets at once, each with its own steps and its own verdict.

It is L-BFGS on top of a diagonal model. The loss flattens exponentially as a group is shut off or
set free, so the groups' curvatures differ by many orders and keep changing. But the loss bends
over about one unit of log λ, so the largest gradient seen nearby is a fair guess at each. That
keeps the number of steps from growing with the number of groups. A criterion that knows its
Hessian gets the steps of `newton.py` instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.engine.step import History
from jaxreg.runtime.arrays import Host
from jaxreg.tuning.newton import LONGEST, Newton

# From λ (targets, groups) and the targets' places, to their value, its gradient in log λ, and
# perhaps its Hessian.
Criterion = Callable[[Host, Host], tuple[Host, ...]]

MOST_STEPS = 200
HISTORY = 8
# A plateau ends where a group's gradient reaches this share of the loss.
EDGE = 1e-4
# A target rests after this many steps in a row that gain under this share of its loss per group.
PATIENCE, NEGLIGIBLE = 3, 3e-6


class Found(NamedTuple):
    lams: Host
    rested: Host
    n_iter: Host


class _Moving(NamedTuple):
    """The targets that are still moving."""

    target: Host
    low: Host
    high: Host
    point: Host  # the best log λ so far
    loss: Host
    grad: Host
    peak: Host  # the largest that each group's gradient has been
    curvature: Host  # each group's curvature
    stride: Host  # grows for a group whose gradient keeps its sign
    leap: Host  # the way to the edge of a plateau, for a group that is leaving one
    length: Host  # shrinks while steps fail
    idle: Host  # steps in a row without a gain
    moves: Host  # (targets, history, groups): the newest first
    changes: Host  # what each did to the gradient

    @staticmethod
    def start(*fields: Host) -> "_Moving":
        target, low, high, point, loss, grad = fields
        count, ring = len(target), np.zeros((len(target), HISTORY, grad.shape[1]))
        return _Moving(
            *(target, low, high, point, loss, grad, np.abs(grad), np.abs(grad)),
            *(np.ones_like(grad), 0 * point, np.ones(count), np.zeros(count, int), ring, ring),
        )

    def step(self) -> Host:
        return _step(self)

    @property
    def rested(self) -> Host:
        return self.idle >= PATIENCE

    def judged(self, trial: Host, loss: Host, grad: Host) -> "_Moving":
        return _judge(self, trial, loss, grad)


def search(
    criterion: Criterion, start: Host, low: Host, high: Host, report: Callable[[int], object]
) -> Found:
    """Minimise from λ = `start` (targets, groups), within limits. No target's loss ever rises.

    `report` is told how many targets have finished.
    """
    count = len(start)
    found = Found(start.copy(), np.zeros(count, bool), np.ones(count, int))
    first = criterion(start, np.arange(count))
    kind: Any = Newton if len(first) > 2 else _Moving
    walk = kind.start(np.arange(count), np.log(low), np.log(high), np.log(start), *first)
    sound = np.all([np.isfinite(x).reshape(count, -1).all(axis=1) for x in first], axis=0)
    report(int((~sound).sum()))
    walk = kind(*(part[sound] for part in walk))
    while len(walk.target):
        found.rested[walk.target] = rested = walk.rested
        going = ~rested & (found.n_iter[walk.target] < MOST_STEPS)
        report(int((~going).sum()))
        walk = kind(*(part[going] for part in walk))
        if not going.any():
            break
        trial = np.clip(walk.point + walk.step(), walk.low, walk.high)
        walk = walk.judged(trial, *criterion(np.exp(trial), walk.target))
        moved = (walk.point == trial).all(axis=1)
        found.lams[walk.target[moved]] = np.exp(trial[moved])
        found.n_iter[walk.target] += 1
    return found


def _dot(a: Host, b: Host) -> Host:
    return (a * b).sum(axis=-1, keepdims=True)


def _ratio(a: Host | float, b: Host) -> Host:
    """a / b, or 0 where b is not positive."""
    return np.where(b > 1e-300, a, 0) / np.maximum(b, 1e-300)


def _step(walk: _Moving) -> Host:
    free = np.where(walk.grad > 0, walk.point > walk.low, walk.point < walk.high)
    # What a step showed about a group holds only while that group stays within a unit of it.
    current = free[:, None] & (np.abs(walk.moves.cumsum(axis=1)) < 1)
    grad, moves, changes = walk.grad * free, walk.moves * current, walk.changes * current
    diagonal = _ratio(walk.stride, walk.curvature)

    history = History.empty(grad[:, None], HISTORY)
    with np.errstate(divide="ignore", invalid="ignore"):
        for i in reversed(range(HISTORY)):
            change = changes[:, i, None]
            history = history.remember(moves[:, i, None], change, change * diagonal[:, None])
    history = history._replace(gamma=np.ones(len(grad)))
    vector = history.solve(grad[:, None], (grad * diagonal)[:, None])[:, 0]

    step, plain = (np.clip(-x, -LONGEST, LONGEST) for x in (vector, grad * diagonal))
    step = np.where(_dot(step, grad) < 0, step, plain)
    return walk.length[:, None] * np.where(np.abs(walk.leap) > np.abs(step), walk.leap, step)


def _judge(walk: _Moving, trial: Host, loss: Host, grad: Host) -> _Moving:
    """Keep the trial point if it is better. Learn from its gradient either way."""
    finite = np.isfinite(loss) & np.isfinite(grad).all(axis=1)
    better = finite & (loss < walk.loss)
    grad, move = np.where(finite[:, None], grad, walk.grad), trial - walk.point
    change, fading = grad - walk.grad, np.exp(-np.abs(move))

    def kept(new: Host, old: Host) -> Host:
        return np.where(better, new.T, old.T).T

    def pushed(ring: Host, new: Host) -> Host:
        longer = np.concatenate([new[:, None], ring[:, :-1]], axis=1)
        return np.where(_dot(move, change)[..., None] > 0, longer, ring)

    steady = (grad * move < 0) & (walk.grad * move < 0)
    # A group that is leaving a plateau has gained nothing yet, but its gradient grows as fast as
    # exp(move), which says how far it is from mattering.
    waking = steady & (fading < 0.7) & (np.abs(grad) * np.sqrt(fading) > walk.peak)
    far = np.log(_ratio(EDGE * np.abs(walk.loss)[:, None], np.abs(kept(grad, walk.grad))).clip(1))
    little = NEGLIGIBLE * grad.shape[1] * np.abs(walk.loss)
    idle = np.where(better, walk.loss - loss, -_dot(walk.grad, move)[:, 0]) <= little
    return walk._replace(
        point=kept(trial, walk.point),
        loss=kept(loss, walk.loss),
        grad=kept(grad, walk.grad),
        peak=kept(np.maximum(walk.peak, np.abs(grad)), walk.peak),
        curvature=kept(
            np.maximum(walk.curvature * fading, np.abs(grad)),
            np.maximum(walk.curvature, np.abs(grad) * fading),
        ),
        stride=np.where(
            steady, np.minimum(1.5 * walk.stride, LONGEST), (walk.stride / 2).clip(0.25, 1)
        ),
        leap=waking * np.sign(move) * far,
        length=np.where(better, np.minimum(2 * walk.length, 1), walk.length / 3),
        idle=np.where(idle & ~waking.any(axis=1), walk.idle + 1, 0),
        moves=pushed(walk.moves, move),
        changes=pushed(walk.changes, change),
    )
