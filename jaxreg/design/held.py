"""The design in the host's memory, for a job that factorises its Hessian many times.

The full columns are dense and centred. The others stay sparse, so a column of levels is one entry
in each row however many levels it has.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxreg.design.design import Design
from jaxreg.design.threads import shares, side_by_side
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import PRODUCT_ROWS, TEMPORARY, at_a_time, batches, in_cache

# A sparse X's column is made dense if it has an entry in this share of the rows.
FULL = 1 / 4
# The bytes that a sparse entry takes, with its copies.
PER_ENTRY = 48


class Parts(NamedTuple):
    """A matrix whose first columns are dense, and whose others are sparse."""

    dense: Host
    thin: Any  # CSR
    threads: int = 1  # for the products of the dense columns with a square matrix, or each other

    @property
    def split(self) -> int:
        return self.dense.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.dense), self.split + self.thin.shape[1]

    def only(self, mask: Host) -> "Parts":
        """Some of the columns."""
        first, last = mask[: self.split], mask[self.split :]
        return Parts(
            self.dense if first.all() else self.dense[:, first],
            self.thin if last.all() else self.thin[:, last],
            self.threads,
        )

    def toarray(self) -> Host:
        return np.hstack([self.dense, self.thin.toarray()])

    def predict(self, theta: Host) -> Host:
        """(..., width) → (..., rows), for at most one leading axis."""
        found = theta[..., : self.split] @ self.dense.T
        return found + (self.thin @ theta[..., self.split :].T).T if self.thin.nnz else found

    def combine(self, amounts: Host) -> Host:
        """The transpose of `predict`."""
        if not self.thin.shape[1]:
            return amounts @ self.dense
        return np.concatenate([amounts @ self.dense, (self.thin.T @ amounts.T).T], axis=-1)

    def _blocks(self) -> list[slice]:
        return batches(len(self.dense), max(in_cache(self.split), PRODUCT_ROWS // 2))

    def gram(self, weight: Host) -> Host:
        """Aᵀ·diag(weight)·A, for weights that are not negative."""
        root, k = np.sqrt(weight)[:, None], self.split
        gram, blocks = np.zeros((self.shape[1],) * 2), self._blocks()

        def total(share: slice) -> Any:
            scaled = (self.dense[rows] * root[rows] for rows in blocks[share])
            return sum(block.T @ block for block in scaled)

        gram[:k, :k] = sum(side_by_side(total, shares(len(blocks), self.threads), self.threads))
        if self.thin.nnz:
            columns = (sparse.diags_array(weight) @ self.thin).T.tocsr()
            gram[k:, k:], gram[k:, :k] = (columns @ self.thin).toarray(), columns @ self.dense
            gram[:k, k:] = gram[k:, :k].T
        return gram

    def kernel(self, weight: Host) -> Host:
        """A·diag(weight)·Aᵀ, for weights that are not negative."""
        used, k = self.only(weight > 0), np.count_nonzero(weight[: self.split])
        root = np.sqrt(weight[weight > 0])
        dense = used.dense * root[:k]
        if not used.thin.nnz:
            return dense @ dense.T
        thin = used.thin @ sparse.diags_array(root[k:])
        return dense @ dense.T + (thin @ thin.T).toarray()

    def norms(self, root: Host) -> Host:
        """(rows,): ‖root·a‖² for each row a of a matrix that is all dense, and a lower triangle."""
        half = self.split // 2
        top, bottom = root[:half, :half].T.copy(), root[half:].T.copy()

        def of(rows: slice) -> Host:
            first, last = self.dense[rows, :half] @ top, self.dense[rows] @ bottom
            return np.vecdot(first, first) + np.vecdot(last, last)

        return np.concatenate(side_by_side(of, self._blocks(), self.threads))

    def forms(self, matrix: Host, other: "Parts | None" = None, which: Host | None = None) -> Host:
        """(rows,): aᵀ·matrix·b for each row a, where b is a, or the row `which` of `other`."""
        other, k, found = other or self, self.split, np.empty(len(self.dense))
        for rows in self._blocks():
            theirs = rows if which is None else which[rows]
            own, dense = self.dense[rows], other.dense[theirs]
            found[rows] = np.vecdot(own @ matrix[:k, :k], dense)
            if self.thin.shape[1]:
                found[rows] += np.vecdot(self.thin[rows] @ matrix[k:, :k], dense)
                found[rows] += np.vecdot(other.thin[theirs] @ matrix[k:, :k], own)
        if self.thin.nnz:
            which = np.arange(len(found)) if which is None else which
            found += _sparse_forms(self.thin, matrix[k:, k:], other.thin, which)
        return found


def _sparse_forms(left: Any, matrix: Host, right: Any, which: Host) -> Host:
    """By products with some of `right`'s rows at a time, of which each row reads a few entries."""
    found, order = np.zeros(len(which)), np.argsort(which, kind="stable")
    matrix = np.ascontiguousarray(matrix)
    for some in batches(right.shape[0], TEMPORARY / len(matrix)):
        rows = order[slice(*np.searchsorted(which, [some.start, some.stop], sorter=order))]
        own = left[rows].tocoo()
        products = (right[some] @ matrix)[which[rows[own.row]] - some.start, own.col]
        found[rows] = np.bincount(own.row, own.data * products, len(rows))
    return found


class Held:
    """The rows that have weight, and the columns that are not blank. `parts` makes the copy.

    The sparse columns are not centred, which changes only the intercept.
    """

    def __init__(self, design: Design, X: Any, weight: Host) -> None:
        self.design, self.rows = design, np.flatnonzero(weight)
        full = used = design.widen(design.blank) == 0
        self.X = None
        if sparse.issparse(X):
            self.X = X[self.rows]
            counts = np.bincount(self.X.indices, minlength=X.shape[1])
            full = used & (design.widen(counts < FULL * len(self.rows)) == 0)
        self.full, rare = np.flatnonzero(full), np.flatnonzero(used & ~full)
        self.columns, features = np.r_[self.full, rare], rare - design.first
        self.shift = design.centre[features] / design.scale[features]
        thin = sparse.csr_array((len(self.rows), 0))
        if len(rare) and self.X is not None:
            thin = self.X[:, features] @ sparse.diags_array(1 / design.scale[features])
            thin.sum_duplicates()
        self.thin: Any = thin

    @property
    def nbytes(self) -> float:
        return 8 * len(self.rows) * len(self.full) + PER_ENTRY * self.thin.nnz

    def parts(self) -> Parts:
        design, dense = self.design, np.ones((len(self.rows), len(self.full)))
        features = self.full[design.first :] - design.first
        for some in batches(len(dense), at_a_time(len(self.columns) - self.thin.shape[1] + 1)):
            if self.X is None:
                dense[some] = design.take(self.rows[some]).take(self.full, axis=1)
            else:
                raw = self.X[some][:, features].toarray() - design.centre[features]
                dense[some, design.first :] = raw / design.scale[features]
        return Parts(dense, self.thin, design.layout.threads)

    def levels(self, allowed: Host) -> Host:
        """Of the `allowed` sparse columns, the longest run in which no row has two entries."""
        mask, places = np.zeros(len(allowed), bool), np.flatnonzero(allowed[len(self.full) :])
        if len(places):
            entries, before = self.thin[:, places].tocoo(), np.full(len(places), -1)
            same = entries.row[1:] == entries.row[:-1]
            np.maximum.at(before, entries.col[1:][same], entries.col[:-1][same])
            starts = np.maximum.accumulate(before) + 1
            last = np.argmax(np.arange(len(places)) - starts)
            mask[len(self.full) + places[starts[last] : last + 1]] = True
        return mask

    def lift(self, theta: Host) -> Host:
        """Coefficients of these columns, in the design's coordinates."""
        whole = np.zeros(self.design.shape[1])
        whole[self.columns] = theta
        whole[: self.design.first] += theta[len(self.full) :] @ self.shift
        return whole

    def lowered(self, whole: Host) -> Host:
        """The inverse of `lift`."""
        theta = whole[self.columns]
        theta[: self.design.first] -= theta[len(self.full) :] @ self.shift
        return theta
