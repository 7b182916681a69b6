"""The `Hessian` of a model with a λ for each group, on the shortest side that it has.

Tall data factorises the columns, less one column of levels: its block is diagonal, and is
eliminated exactly. Wide data factorises the rows' kernel. Both take the rows' curvatures first,
and then any number of λ.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from jaxreg.design.held import Parts
from jaxreg.engine.hessian import Hessian
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import TEMPORARY, batches


class Groups(NamedTuple):
    """The penalty on a column is its `factor` times its group's λ."""

    factor: Host
    member: Host
    size: int

    def only(self, mask: Host) -> "Groups":
        return Groups(self.factor[mask], self.member[mask], self.size)

    def ridge(self, lams: Host) -> Host:
        return self.factor * lams[self.member]

    def total(self, values: Host) -> Host:
        """(groups,): sums over the penalised columns."""
        return np.bincount(self.member, values * (self.factor > 0), self.size)

    def masks(self) -> Host:
        """(groups, columns): which are each one's penalised columns."""
        return (self.member == np.arange(self.size)[:, None]) & (self.factor > 0)


class Factorised(Protocol):
    """H = AᵀCA + R at some λ. Its share of the data, I − R^½·H⁻¹·R^½, is called S."""

    exact: Host  # (groups,): those whose `overlaps` are exact, and cost no more than H did

    def solve(self, vectors: Host) -> Host:
        """H⁻¹ times each row."""

    @property
    def log_det(self) -> float:
        """log |H| − log |R|, where R has the penalised columns alone. NaN if H is singular."""

    @property
    def freedom(self) -> Host:
        """(groups,): the effective parameters of the penalised columns, from S's diagonal."""

    @property
    def overlaps(self) -> Host:
        """(groups, groups): the sums of squares of S's blocks."""

    @property
    def unit_leverages(self) -> Host:
        """aᵀ·H⁻¹·a for each row a."""


# From the rows' weighted curvatures, to a function of the groups' λ.
Curved = Callable[[Host], Factorised]
Form = Callable[[Host], Curved]


def _log_det(ridge: Host) -> float:
    return float(np.log(ridge[ridge > 0]).sum())


class ByColumns:
    """No row has two entries in the columns `levels`."""

    def __init__(self, matrix: Parts, groups: Groups, levels: Host) -> None:
        self.groups, self.levels, self.rest = groups, levels, matrix.only(~levels)
        self.coded = matrix.thin[:, levels[matrix.split :]]

    def __call__(self, curvature: Host) -> Curved:
        gram = self.rest.gram(curvature)
        if not self.levels.any():
            return partial(_Eliminated, self, gram, None, np.zeros(0))
        columns = (sparse.diags_array(curvature) @ self.coded).T.tocsr()
        cross = Parts(columns @ self.rest.dense, columns @ self.rest.thin)
        return partial(_Eliminated, self, gram, cross, curvature @ self.coded.power(2))


class _Eliminated:
    """H = [[G, Bᵀ], [B, D]] with a diagonal D, through the Schur complement G − Bᵀ·D⁻¹·B."""

    def __init__(
        self, form: ByColumns, gram: Host, cross: Parts | None, diagonal: Host, lams: Host
    ) -> None:
        self.form, self.cross, self.ridge = form, cross, form.groups.ridge(lams)
        self.diagonal = diagonal + self.ridge[form.levels]
        gram = gram if cross is None else gram - cross.gram(1 / self.diagonal)
        self.schur = Hessian(None, gram, self.ridge[~form.levels])
        self.exact = form.groups.total(form.levels) == 0

    def solve(self, vectors: Host) -> Host:
        if self.cross is None:
            return self.schur.solve(vectors)
        found, levels = np.empty_like(vectors), self.form.levels
        own = vectors[..., levels] / self.diagonal
        rest = self.schur.solve(vectors[..., ~levels] - self.cross.combine(own))
        found[..., ~levels] = rest
        found[..., levels] = own - self.cross.predict(rest) / self.diagonal
        return found

    @property
    def log_det(self) -> float:
        return self.schur.log_det + _log_det(self.diagonal) - _log_det(self.ridge)

    @cached_property
    def _variances(self) -> Host:
        """H⁻¹'s diagonal."""
        found, levels = np.empty(len(self.ridge)), self.form.levels
        found[~levels] = np.diagonal(self.schur.inverse)
        if self.cross is not None:
            found[levels] = (
                1 + self.cross.forms(self.schur.inverse) / self.diagonal
            ) / self.diagonal
        return found

    @property
    def freedom(self) -> Host:
        return self.form.groups.total(1 - self.ridge * self._variances)

    @property
    def overlaps(self) -> Host:
        """Of the eliminated columns, only the diagonal counts."""
        groups, levels, root = self.form.groups, self.form.levels, np.sqrt(self.schur.ridge)
        shares = self.schur.inverse * root * root[:, None]
        shares.flat[:: len(root) + 1] -= 1
        masks = groups.only(~levels).masks() * 1.0
        own = groups.total(levels * (1 - self.ridge * self._variances) ** 2)
        return masks @ np.square(shares, out=shares) @ masks.T + np.diag(own)

    @cached_property
    def unit_leverages(self) -> Host:
        rest, coded, inverse = self.form.rest, self.form.coded, self.schur.inverse
        found = rest.forms(inverse) if rest.thin.shape[1] else rest.norms(self.schur.root)
        if self.cross is not None:
            level = np.zeros(len(found), int)
            level[np.diff(coded.indptr) > 0] = coded.indices
            found += coded.power(2) @ self._variances[self.form.levels]
            found -= 2 * (coded @ (1 / self.diagonal)) * rest.forms(inverse, self.cross, level)
        return found


class ByRows:
    """The columns `apart`, which must include the free ones, stay out of the kernel.

    With `keep`, each group's kernel is kept, so that a new λ costs only their sum.
    """

    def __init__(self, matrix: Parts, groups: Groups, apart: Host, keep: bool) -> None:
        self.matrix, self.groups, self.apart = matrix, groups, apart
        self.outside = matrix.only(apart).toarray()
        self.inverse = 1 / np.where(apart, np.inf, groups.factor)
        self.kernels = None
        if keep:
            self.kernels = np.stack([matrix.kernel(self.inverse * own) for own in groups.masks()])

    def __call__(self, curvature: Host) -> Curved:
        return partial(_ThroughKernel, self, np.sqrt(curvature))


class _ThroughKernel:
    """Through M = I + C^½·K·C^½, and the Schur complement of the columns apart."""

    def __init__(self, form: ByRows, root: Host, lams: Host) -> None:
        self.form, self.root, self.lams = form, root, lams
        self.inverse = form.inverse / lams[form.groups.member]
        if form.kernels is None:
            kernel = form.matrix.kernel(self.inverse)
        else:
            kernel = np.tensordot(1 / lams, form.kernels, 1)
        self.rows = Hessian(None, kernel * root * root[:, None], np.ones(len(root)))
        self.through = self.rows.solve(outside := form.outside.T * root)
        self.schur = Hessian(None, self.through @ outside.T, form.groups.ridge(lams)[form.apart])
        self.exact = np.zeros(len(lams), bool)

    def solve(self, vectors: Host) -> Host:
        matrix, apart = self.form.matrix, self.form.apart
        moved = self.root * matrix.predict(vectors * self.inverse)
        direct = self.schur.solve(vectors[..., apart] - moved @ self.through.T)
        amounts = self.root * (self.rows.solve(moved) + direct @ self.through)
        found = (vectors - matrix.combine(amounts)) * self.inverse
        found[..., apart] = direct
        return found

    @property
    def log_det(self) -> float:
        return self.rows.log_det + self.schur.log_det - _log_det(self.schur.ridge)

    @cached_property
    def _residual(self) -> Host:
        """(rows, rows): I less the matrix that smooths the weighted rows."""
        explained = self.schur.root @ self.through
        return self.rows.inverse - explained.T @ explained

    @cached_property
    def _own(self) -> Host:
        """S's diagonal, for the columns apart."""
        return 1 - self.schur.ridge * np.diagonal(self.schur.inverse)

    @cached_property
    def freedom(self) -> Host:
        form, between = self.form, self._residual * self.root * self.root[:, None]
        found = form.groups.only(form.apart).total(self._own)
        if form.kernels is not None:
            return found + np.tensordot(form.kernels, between, 2) / self.lams
        places, each = np.arange(len(self.inverse)), []
        for some in batches(len(places), TEMPORARY / len(between)):
            strip = form.matrix.only((places >= some.start) & (places < some.stop)).toarray()
            each.append(np.einsum("ij,ij->j", between @ strip, strip))
        return found + form.groups.total(np.concatenate(each) * self.inverse)

    @property
    def overlaps(self) -> Host:
        """Of the columns apart, only the diagonal counts."""
        form, between = self.form, self._residual * self.root * self.root[:, None]
        own = np.diag(form.groups.only(form.apart).total(self._own**2))
        if form.kernels is not None:
            products = between @ form.kernels
            found = np.stack([np.tensordot(products, each.T, 2) for each in products])
            return own + found / self.lams / self.lams[:, None]
        masks, places = form.groups.masks() * self.inverse, np.arange(len(self.inverse))
        for some in batches(len(places), TEMPORARY / len(places)):
            strip = form.matrix.only((places >= some.start) & (places < some.stop)).toarray()
            own = own + masks[:, some] @ form.matrix.combine(strip.T @ between) ** 2 @ masks.T
        return own

    @cached_property
    def unit_leverages(self) -> Host:
        leverages = np.maximum(1 - np.diagonal(self._residual), 0)
        return leverages / np.where(self.root > 0, self.root**2, np.inf)
