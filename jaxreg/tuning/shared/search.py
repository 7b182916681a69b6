"""Whether the shared kernels suit a problem, and taking each batch of targets through them."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxreg.runtime.arrays import Host
from jaxreg.tuning.criteria import HeldOut
from jaxreg.tuning.groups import Bands
from jaxreg.tuning.pooling import MANY_TARGETS, Prior, Single
from jaxreg.tuning.result import Refit
from jaxreg.tuning.search import Found
from jaxreg.tuning.shared.kernels import GroupKernels, Together
from jaxreg.tuning.shared.rounds import Space, search_together


def shared_kernels(held_out: HeldOut, bands: Bands, pooling: bool) -> GroupKernels | None:
    problem, folds, one_step = held_out
    if not (problem.closed_form and problem.wide) or (pooling and problem.targets < MANY_TARGETS):
        return None
    kernels = GroupKernels(problem, folds, bands, one_step)
    return kernels if kernels.suitable else None


def tuned_together(
    kernels: GroupKernels, single: Single, precision: Host, report: Callable[[int], object]
) -> Iterator[tuple[Found, Host, Refit | None]]:
    """For each batch: its λ, the targets that have left the single one, and their final fits."""
    bands = kernels.bands
    movable, prior = bands.movable, Prior(bands)
    low, high = np.where(movable, bands.span(), 1)
    for part in kernels.parts():
        batch, count = Together(kernels, part), part.stop - part.start
        start, rows = np.tile(single.lam[part, None], len(bands)), single.rows[part]
        space, differ = Space(low, high, prior, kernels.points(count)), np.isfinite(precision[part])
        enough, strength = single.loss[part] * differ, np.where(differ, precision[part], 0) / rows
        found = search_together(batch.expand, space, start, enough, strength)
        found.lams[:, ~movable] = start[:, ~movable]
        moved = np.flatnonzero((found.lams != start).any(axis=1))
        report(count - len(moved))
        lams = np.where(movable, found.lams[moved], 1)
        yield found, part.start + moved, batch.refit(lams, moved, report) if len(moved) else None
