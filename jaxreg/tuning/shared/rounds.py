"""A Gauss-Newton search for targets that must share a few sets of λ, since each set is dear.

Each target has a model of its loss around its best λ so far, and proposes that model's minimum.
Each round tries the few sets from which the models together expect most, and each target tries the
one that suits it. Few targets simply try their own proposals.

A model is quadratic in the groups' leverages h, which run from 0 for a group that is shut off to 1
for a free one, with odds in proportion to 1/λ. Predictions are nearly linear in h, so one step
crosses a plateau of any length in log λ. The noise counts as a last group, whose λ is 1, since wide
data can be fitted exactly, and then the noise is what is shut off. Only the ratios of all these λ
matter, so the dominant group stays where it is.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import batches, in_cache
from jaxreg.tuning import search
from jaxreg.tuning.pooling import Prior
from jaxreg.tuning.search import Found

# A step goes no further than this share of the way to a leverage of 0 or 1.
REACH = 0.95
# A group with this leverage counts as free.
FREE = 0.99
# A target rests when it expects to gain under this share of its loss per group.
NEGLIGIBLE = 3e-7
# A shared set is tried if a full round of such sets would lower the average loss by this share.
WORTHWHILE = 3e-3
# The sets are chosen among so many proposals, by the models of so many targets.
PROPOSALS, VOTERS = 256, 1024
# However dear they are, a round may try so many sets.
LEAST_POINTS = 12
# The shares of its groups' differences with which a proposal is also tried, given a prior.
KEPT = (0.97, 0.9, 0.7, 0.45, 0.2)
SWEEPS = 30


class Expansion(NamedTuple):
    """Each target's held-out loss, with its derivatives in the groups' log 1/λ."""

    loss: Host
    grad: Host
    hessian: Host
    leverage: Host
    dominant: Host  # the group that accounts for most of y


class Space(NamedTuple):
    low: Host  # (groups,): the limits of λ
    high: Host
    prior: Prior
    points: int  # how many sets of λ a round can afford


class _Models(NamedTuple):
    """The merit of some λ is the log of the loss, plus the prior times the target's strength."""

    lams: Host
    strength: Host
    spread: Host  # the prior's value
    loss: Host
    grad: Host
    hessian: Host
    leverage: Host
    dominant: Host
    stiffness: Host  # the curvature that steps have met, as a multiple of the Hessian's

    def only(self, some: Host | slice) -> "_Models":
        return _Models(*(part[some] for part in self))

    def terms(self, lams: Host) -> tuple[Host, Host]:
        """The linear and the quadratic change of the loss, at λ (targets or 1, sets, groups)."""
        ratio, h = _with_noise(self.lams[:, None] / lams), self.leverage[:, None]
        ratio /= np.take_along_axis(ratio, self.dominant[:, None, None], axis=2)
        step = (ratio - 1) / (1 - h + h * ratio)
        return np.vecdot(step, self.grad[:, None]), np.vecdot(step @ self.hessian, step) / 2

    @property
    def merit(self) -> Host:
        return np.log(self.loss) + self.strength * self.spread

    def gains(self, lams: Host, prior: Prior) -> Host:
        """(targets, sets): the merit that each expects to gain, or 0."""
        found = np.empty((len(self.loss), lams.shape[1]))
        for some in batches(len(found), 4 * in_cache(lams[0].size)):
            own = self.only(some)
            linear, quadratic = own.terms(lams[some] if len(lams) > 1 else lams)
            found[some] = -(linear + own.stiffness[:, None] * quadratic) / own.loss[:, None]
        if self.strength.any():
            found -= self.strength[:, None] * (prior(lams)[0] - self.spread[:, None])
        return np.nan_to_num(found, posinf=0).clip(0, 1)

    def proposals(self, low: Host, high: Host) -> Host:
        """Each model's minimum within the limits, by coordinate descent."""
        h, hessian = self.leverage, self.hessian * self.stiffness[:, None, None]
        # After steps that failed, the next is short in every direction, even a flat one.
        reach = REACH / np.maximum(self.stiffness[:, None] / 2, 1)
        reach = reach * (np.arange(h.shape[1]) != self.dominant[:, None])
        least, most = -reach / (1 - h), reach / h
        step, slope = np.zeros_like(h), self.grad.copy()
        for j in list(range(h.shape[1])) * SWEEPS:
            wanted = step[:, j] - np.nan_to_num(slope[:, j] / hessian[:, j, j])
            move = np.clip(wanted, least[:, j], most[:, j]) - step[:, j]
            step[:, j] += move
            slope += hessian[:, j] * move[:, None]
        lams = _with_noise(self.lams) * (1 - h * step) / (1 + (1 - h) * step)
        lams = lams[:, :-1] / lams[:, -1:]
        # A group that is not free at its least λ competes with others, so they all make way.
        lams *= np.max(low / lams * (h[:, :-1] < FREE) * (low < high), 1, keepdims=True, initial=1)
        return np.clip(lams, low, high)


def _with_noise(values: Host) -> Host:
    return np.concatenate([values, np.ones_like(values[..., :1])], axis=-1)


def _proposed(models: _Models, space: Space) -> tuple[Host, Host]:
    """Each target's next λ, drawn in as far as pays, and what it expects to gain."""
    trials = models.proposals(space.low, space.high)[:, None]
    if models.strength.any():
        trials = np.hstack([trials, *(space.prior.drawn_in(trials, share) for share in KEPT)])
        trials = np.clip(trials, space.low, space.high)
    gains = models.gains(trials, space.prior)
    return trials[np.arange(len(gains)), gains.argmax(axis=1)], gains.max(axis=1)


def _chosen(models: _Models, prior: Prior, proposals: Host, count: int, least: float) -> Host:
    """Up to so many sets of λ. Each adds most to the mean expected gain, and at least `least`."""
    order = np.random.default_rng(0).permutation(len(proposals))[: max(VOTERS, 4 * count)]
    models, proposals = models.only(order), proposals[order]
    pool = proposals[: max(PROPOSALS, 2 * count)]
    gains = models.gains(pool[None], prior)
    for last in (False, False, True):
        best = np.zeros((len(gains), 1))
        picked: list[int] = []
        while len(picked) < count:
            if (added := (gains - best).clip(0).mean(axis=0)).max() <= least:
                break
            picked.append(int(added.argmax()))
            best = np.maximum(best, gains[:, picked[-1:]])
        if last:
            break
        # With many groups, the mean of similar proposals suits them better than any one does.
        nearest = np.c_[0 * best, gains[:, picked]].argmax(axis=1)
        members = [proposals[nearest == i] for i in np.unique(nearest)]
        means = np.array([1 / np.mean(1 / own, axis=0) for own in members])
        pool, gains = np.vstack([pool, means]), np.hstack([gains, models.gains(means[None], prior)])
    return pool[picked]


@np.errstate(all="ignore")
def search_together(
    expand: Callable[[Host, Host, bool], Expansion],
    space: Space,
    start: Host,
    enough: Host,
    strength: Host,
) -> Found:
    """Minimise from near λ = `start` (targets, groups), which stands unless a loss is `enough`.

    `expand` takes λ, the targets' places, and whether five digits will do.
    """
    (count, groups), points, prior = start.shape, max(space.points, LEAST_POINTS), space.prior
    sharing = count > points

    def modelled(lams: Host, targets: Host, stiffness: Host) -> _Models:
        found = expand(lams, targets, sharing)
        found = found._replace(leverage=found.leverage.clip(1e-12, 1 - 1e-6))
        spread = prior(lams)[0] if strength.any() else np.zeros(len(lams))
        return _Models(lams, strength[targets], spread, *found, stiffness)

    lams = 10 ** np.round(np.log10(start)) if sharing else start
    models = modelled(np.clip(lams, space.low, space.high), np.arange(count), np.ones(count))
    going, n_iter = np.asarray(np.isfinite(models.hessian).all(axis=(1, 2))), np.ones(count, int)
    going &= enough > 0
    for _ in range(search.MOST_STEPS - 1):
        if going.any():
            trial, hope = _proposed(models.only(going), space)
            going[going] = hopeful = hope > NEGLIGIBLE * groups
        if not going.any():
            break
        active, own, trial = np.flatnonzero(going), models.only(going), trial[hopeful]
        if sharing:
            sets = _chosen(own, prior, trial, points, WORTHWHILE / points * count / len(active))
            if not len(sets):
                going[:] = False
                break
            gains = own.gains(sets[None], prior)
            trying = gains.max(axis=1) > 0
            active, own = active[trying], own.only(trying)
            trial = sets[gains.argmax(axis=1)[trying]]
        found = modelled(trial, active, own.stiffness)
        linear, quadratic = (term[:, 0] for term in own.terms(trial[:, None]))
        met = np.nan_to_num((found.loss - own.loss - linear) / quadratic, nan=np.inf)
        better = (found.merit < own.merit) & np.isfinite(found.hessian).all(axis=(1, 2))
        for whole, part in zip(models, found, strict=True):
            whole[active[better]] = part[better]
        least = np.where(better, np.maximum(own.stiffness / 3, 0.5), 2 * own.stiffness)
        models.stiffness[active] = np.clip(met, least, 4 * own.stiffness)
        n_iter[active] += 1
    return Found(np.where((models.loss < enough)[:, None], models.lams, start), ~going, n_iter)
