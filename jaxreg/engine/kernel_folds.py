"""Every fold of kernel ridge from the one decomposition of all the rows.

With S the matrix that maps y to the residuals, a fold's held-out residuals are its block of S,
inverted, times its part of S·y. The fold's fit is that of all the rows, once the held-out y have
been replaced by their predictions.
"""

from collections.abc import Iterator

import numpy as np

from jaxreg.design.dense import outer
from jaxreg.design.factor import cholesky_solver
from jaxreg.design.folds import Folds, all_rows
from jaxreg.engine.closed_form import ClosedForm
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import Accuracy, Path, Piece, RidgePath
from jaxreg.runtime.arrays import Host, Tensor, matmul
from jaxreg.runtime.sizes import batches


def _without_rows(own: Tensor, left: Tensor, cross: Tensor) -> Tensor:
    """Vᵀ·AᵀWy, with the y of some rows replaced. `left` is each axis's share in the residuals."""
    residuals = cholesky_solver(outer(own * left**0.5))(matmul(own, (cross * left).T))
    return cross - matmul(residuals.T, own)


class ByBlocks:
    """For folds that each train on all that they do not hold out."""

    def __init__(self, problem: Problem, folds: Folds) -> None:
        self.problem, self.folds = problem, folds
        self.whole = ClosedForm(problem, all_rows(problem.rows))
        self.ceiling, self.floor = self.whole.ceiling, self.whole.floor
        self.audit, self.prove_below = self.whole.audit, self.whole.prove_below
        self.pace = 2, 4  # Each λ costs a factorisation for each fold.

    def solve(self, lams: Host, folds: range, accuracy: Accuracy) -> Iterator[Piece]:
        problem = self.problem
        for piece in self.whole.solve(lams, range(1), accuracy):
            for k in folds:
                rows = np.flatnonzero((self.folds.pair(k)[0] == 0) & (problem.weight > 0))
                if not len(rows):
                    yield piece._replace(fold=k)
                    continue
                most = problem.room_for(4 * problem.rows * piece.status.shape[1], 1 / 2)
                for part in batches(len(piece.lams), most):
                    path = self._without(rows, piece.path, part)
                    status, n_iter = piece.status[part], piece.n_iter[part]
                    yield Piece(k, piece.lams[part], piece.targets, path, status, n_iter, False)

    def _without(self, rows: Host, path: Path, part: slice) -> Path:
        assert isinstance(path, RidgePath)
        axes, count = path.frame, len(path.coords)
        # These rows of an orthogonal matrix, whose columns are the axes.
        own = axes.take(rows) * np.sqrt(self.problem.weight[rows, None] / axes.fit)
        own = axes.layout.put(own) if axes.layout.factorises else own
        lams = np.broadcast_to(path.lams[part], (part.stop - part.start, count))
        coords = np.empty((*lams.shape, 1, len(axes.fit)))

        def one(task: tuple[int, float]) -> None:
            i, lam = task
            # At λ = 0 only the ratios matter, so any λ too small to change the fit will do.
            ridge = max(lam, 1e-40 * axes.fit[0] / axes.penalty.max()) * axes.penalty
            left, cross = ridge / (axes.fit + ridge), path.coords[lams[i] == lam]
            found = axes.layout.offloaded(_without_rows)(own, left, cross)
            coords[i, lams[i] == lam, 0] = found / (axes.fit + ridge)

        tasks = [(i, lam) for i, row in enumerate(lams) for lam in np.unique(row)]
        axes.layout.map(one, tasks)
        return Path(axes, coords, path.shift)
