"""The proof behind `converged`: a bound on the distance from θ to the minimum.

The columns are split in two. The *leading* ones are the free columns and those with a weak penalty:
their block B of the Hessian is formed and factorised. For the *rest*, the penalty alone is enough.
Leaving rows out only lowers a Hessian, so B may come from any of them. docs/solvers.md has the
argument, and its symbols are used here.
"""

from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.frame import norms
from jaxreg.design.passes import Data
from jaxreg.engine.batch import FoldBatch
from jaxreg.engine.curvature import joint_hessians, joint_inverse, own_curvature
from jaxreg.engine.lanes import Lanes, Loss, Rows, hessian_piece, predictors
from jaxreg.runtime.arrays import EPS, F64, ROUNDING, Host, Tensor, each, namespace, weighted
from jaxreg.runtime.sizes import batches

# The penalty alone overstates an error by about the ratio of a column's curvature to its penalty.
# A column leads once that would need θ to within this many roundings.
HEADROOM = 1e4
# The quick bound's block has at most this size.
QUICK_SIZE = 1024
# So many columns of a whole sparse block may be made dense.
FEW_COLUMNS = 8
# In the thorough bound, all columns lead but those whose penalty is so many times their curvature.
DOMINANT = 1e3
# Coefficients count as zero within so many times what rounding moves well-conditioned ones.
ZERO = 1e3


class Effort(IntEnum):
    FREE = 0  # only the free columns lead, and B comes from a sample of the rows
    WEAK = 1  # so do some with a weak penalty
    THOROUGH = 2  # as many as there is room for, and B comes from all the rows


class Partition(NamedTuple):
    """How each lane divides its columns."""

    effort: Host
    leading: Host  # (lanes,): how many lead
    inverse_penalty: Host  # (lanes, width): 1 / ridge for the rest, and 0 for those
    norm_ratio: Host  # (lanes, 2): turns the rest's error in the penalty's norm into the two norms
    rounding_gain: Host  # (lanes, 2): the error that a gradient with entries of 1 leaves there

    def only(self, some: Host) -> "Partition":
        return Partition(*(part[some] for part in self))


class _Block(NamedTuple):
    hessian: Tensor  # B, without the penalty
    coupling: Tensor  # (lanes, classes): Σ curvature · ‖the row's rest‖²
    curvature: Tensor  # (lanes, classes)
    reach: Tensor  # (lanes, 2): at least the largest squared length of a row's two parts


def block_sums(
    loss: Loss,
    block: Any,
    rows: Rows,
    problem: Tensor,
    theta: Tensor,
    inverse_penalty: Tensor,
    lead: Tensor,
) -> _Block:
    rows, columns = rows.of(problem), block.columns(lead)
    curvature = loss.curvature(predictors(block, rows, theta), rows.y)
    xp, rest = namespace(curvature), block.squared().predict(inverse_penalty)
    weight = xp.broadcast_to(rows.weight, rest.shape)
    own = weighted(own_curvature(curvature), weight[:, None])
    lengths = (columns.matrix**2).sum(axis=-1), rest
    return _Block(
        joint_hessians(columns, curvature, weight) if len(lead) else rest[:, :0, None],
        (own * rest[:, None]).sum(axis=-1),
        own.sum(axis=-1),
        xp.stack([xp.where(weight > 0, x, 0).max(axis=1) for x in lengths], axis=1),
    )


def numbers_beside(theta: Tensor, leading: int) -> int:
    """What `block_sums` holds for each row."""
    lanes, classes, width = theta.shape
    return classes * (lanes + leading) + width


class Bound:
    """For the lanes of some problems, with matrices of at most `room` bytes in all.

    Unless it is thorough, it takes this share of the rows.
    """

    def __init__(self, problems: FoldBatch, room: float, share: float = 1) -> None:
        self.problems, self.frame, self._share = problems, problems.data.frame, share
        least = problems.factor.min(axis=0)
        self.order = np.argsort(least, kind="stable")
        self.factors, self.rank = least[self.order], np.argsort(self.order)
        self.most = int(np.sqrt(room / 32) / problems.classes)

    def split(self, lanes: Lanes, tol: float, effort: Host) -> Partition:
        curvature, thorough = self.problems.null.curvature[lanes.problem], effort == Effort.THOROUGH
        count = np.where(lanes.lam > 0, np.count_nonzero(self.factors == 0), len(self.rank))
        if effort.any():
            weak = curvature / np.where(thorough, 1 / DOMINANT, tol / EPS / HEADROOM) / lanes.lam
            more = np.searchsorted(self.factors, np.nan_to_num(weak, nan=np.inf), "right")
            most = np.where(thorough, np.inf, QUICK_SIZE // self.problems.classes).clip(
                0, self.most
            )
            # Lanes with the same count share a pass.
            more = np.minimum(2 ** np.ceil(np.log2(more)), most) * (effort > Effort.FREE)
            count = np.clip(more, count, len(self.rank)).astype(int)
        inverse_penalty = np.where(
            self.rank < count[:, None], 0, 1 / self.problems.ridge(lanes)[:, 0]
        )
        norm_ratio = np.sqrt(
            np.stack([(inverse_penalty * unit**2).max(axis=1) for unit in self.frame.units], 1)
        )
        rounding_gain = norm_ratio * np.sqrt(inverse_penalty @ self.frame.rounding[1] ** 2)[:, None]
        return Partition(effort, count, inverse_penalty, norm_ratio, rounding_gain)

    def rounding(self, slopes: Host) -> Host:
        """Of a gradient's entry, for a column of unit size: Σ |w·slope·a| by Cauchy-Schwarz."""
        return ROUNDING * np.sqrt(self.problems.total.max() * slopes)

    def zero(self, lanes: Lanes, ridge: Host) -> Host:
        """(lanes, 1, width): what rounding alone may make of coordinates that are truly zero."""
        stiffness = each(self.problems.null.curvature[lanes.problem]) + ridge
        return each(self._push[lanes.problem]) / stiffness

    @cached_property
    def _push(self) -> Host:
        """(problems,): what rounding may add to a gradient, with a wide margin."""
        null = self.problems.null
        level = self._predictor_rounding(np.linalg.norm(null.intercept, axis=1))
        return ZERO * (self.rounding(null.slopes) + null.curvature * level)

    def _predictor_rounding(self, terms: Host) -> Host:
        """Of an η with terms of this size. An exponential's own counts as that of an η of 1."""
        return ROUNDING * (terms + bool(self.problems.likelihood.rate) + self._offset)

    @cached_property
    def _offset(self) -> float:
        offset, weight = self.problems.rows.offset, self.problems.rows.weight
        if offset is None:
            return 0
        return self.problems.data.hosts.max(np.abs(offset[..., weight.any(axis=0)]).max(initial=0))

    @cached_property
    def _sample(self) -> Data:
        data = self.problems.data
        return data if self._share == 1 else data.sample(self._share * data.shape[0])[0]

    def lead(self, split: Partition) -> Host | None:
        """The leading columns, if these lanes have the same, and room for all their blocks."""
        count = split.leading[0]
        fits = len(split.leading) * count**2 <= self.most**2
        return np.sort(self.order[:count]) if fits and (split.leading == count).all() else None

    def relative(
        self,
        lanes: Lanes,
        split: Partition,
        theta: Host,
        grad: Host,
        slopes: Host,
        known: Any = None,
    ) -> tuple[Host, Host]:
        """Each lane's relative error at most, and what that would be with a gradient of zero.

        `block_sums` over all the rows may be `known`.
        """
        if known is not None:
            found = self._relative(lanes, theta, grad, slopes, split, self.lead(split), known, 1)
            return found[0], found[1]
        found = np.full((2, len(theta)), np.inf)
        thoroughly = split.effort == Effort.THOROUGH
        for thorough, count in sorted({*zip(thoroughly, split.leading, strict=True)}):
            same = np.flatnonzero((thoroughly == thorough) & (split.leading == count))
            if count > self.most:
                continue
            size = count * self.problems.classes
            for part in batches(len(same), (self.most / max(count, 1)) ** 2):
                some = same[part]
                data, share = (self.problems.data, 1) if thorough else (self._sample, self._share)
                own, lead = split.only(some), np.sort(self.order[:count])
                numbers = max(size, len(some) * 8, data.frame.bytes_per_row(F64) // 8)
                piece = hessian_piece(numbers) if count > FEW_COLUMNS else None
                block = self.problems.sum(
                    block_sums,
                    lanes.only(some),
                    theta[some],
                    own.inverse_penalty,
                    data=data,
                    shared=(lead,),
                    densifies=count > FEW_COLUMNS,
                    piece=piece,
                    beside=numbers_beside(theta[some], count),
                )
                at = lanes.only(some), theta[some], grad[some], slopes[some]
                found[:, some] = self._relative(*at, own, lead, block, share)
        return found[0], found[1]

    def _relative(
        self,
        lanes: Lanes,
        theta: Host,
        grad: Host,
        slopes: Host,
        split: Partition,
        lead: Any,
        block: _Block,
        share: float,
    ) -> Host:
        (count, classes, _), units = theta.shape, self.frame.units
        noise = self.rounding(slopes)[:, None] * self.frame.rounding[1]
        curvature = block.curvature.mean(axis=1) / share
        terms = norms(theta, self.frame.rounding[:1])[:, 0]
        nu_eta = np.sqrt(classes * curvature) * self._predictor_rounding(terms)
        # Softmax's Hessian is at most twice its blocks for single classes.
        root_beta = np.sqrt(min(classes, 2) * block.coupling.max(axis=1))

        nu_a, inexact, spread = np.zeros(count), np.zeros(count), np.zeros((count, 0))
        if len(lead):
            inverse = joint_inverse(block.hessian, self.problems.ridge(lanes)[:, 0, lead])
            whitened = inverse.whitening @ grad[..., lead].reshape(count, -1, 1)
            nu_a, inexact = np.linalg.norm(whitened, axis=(1, 2)), inverse.inexact
            spread = inverse.diagonal.reshape(count, classes, -1).sum(axis=1)
        g_b = np.sqrt(((grad**2).sum(axis=1) * split.inverse_penalty).sum(axis=1))

        # The first row is the bound, and the second what rounding alone leaves of it.
        nu_a = np.stack([nu_a, 0 * nu_a]) + np.sqrt((noise[:, lead] ** 2 * spread).sum(axis=1))
        g_b = np.stack([g_b, 0 * g_b]) + np.sqrt((noise**2 * split.inverse_penalty).sum(axis=1))
        nu = np.hypot(nu_a, g_b + root_beta * nu_a) + nu_eta
        width, (reach_a, reach_b) = np.sqrt(spread.sum(axis=1)), np.sqrt(block.reach.T)
        reach = reach_a * width * np.hypot(1, root_beta) + reach_b
        t = (self.problems.likelihood.rate or 0) * reach * nu + inexact
        growth = np.where(t < 1, 1 / (1 - t), np.inf)
        e_b = growth * nu
        if share == 1:  # Then β bounds the whole Hessian's coupling, which is sharper at a huge λ.
            e_b = np.minimum(e_b, g_b + growth * root_beta * (nu_a + 2 * nu_eta))
        e_a = growth * np.minimum(nu_a + nu_eta + root_beta * e_b, nu * np.hypot(1, root_beta))
        norm_ratio = np.sqrt(spread @ units[:, lead].T ** 2)
        error = np.hypot(e_a[..., None] * norm_ratio, e_b[..., None] * split.norm_ratio)

        zero = self.zero(lanes, self.problems.ridge(lanes))
        relative = error / np.maximum(self.frame.sizes(theta) - error, 0) + EPS
        vanishes: Any = (np.abs(theta) <= zero)[..., self.frame.intercept :].all(axis=(1, 2))
        relative[vanishes[:, None] & (error <= norms(zero, units))] = 0
        # The intercept must be the one that the coefficients imply.
        whole = np.linalg.norm(theta, axis=(1, 2)) + np.linalg.norm(zero, axis=(1, 2)) / EPS**0.5
        own = growth * nu_a * np.sqrt(spread[:, : self.frame.intercept].sum(axis=1)) / whole
        return np.nan_to_num(np.fmax(relative.max(axis=-1), own), nan=np.inf, posinf=np.inf)
