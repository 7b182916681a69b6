"""The question every library is asked, and the form of its answer.

A peer's own environment imports this module, so it needs nothing but NumPy.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np


class Problem(NamedTuple):
    """Cross-validate ascending ``lams``. ``folds`` labels each row; None is leave-one-out."""

    family: str
    X: Any  # an array, or a CSR matrix
    y: np.ndarray
    lams: np.ndarray
    folds: np.ndarray | None

    @property
    def wide(self) -> bool:
        return self.X.shape[1] > self.X.shape[0]

    @property
    def outputs(self) -> int:
        """The number of columns of θ: classes or targets."""
        if self.family == "softmax":
            return int(self.y.max()) + 1
        return self.y.size // len(self.y)

    @property
    def probes(self) -> list[int]:
        """Where in ``lams`` the coefficients are checked: both ends and the middle."""
        return [0, len(self.lams) // 2, len(self.lams) - 1]

    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each fold's training rows and held-out rows."""
        assert self.folds is not None, "leave-one-out is never spelt out as splits"
        return [
            (np.flatnonzero(self.folds != fold), np.flatnonzero(self.folds == fold))
            for fold in np.unique(self.folds)
        ]

    def save(self, path: Path) -> None:
        arrays = {k: v for k, v in self._asdict().items() if v is not None}
        if not isinstance(self.X, np.ndarray):
            arrays |= {"X": self.X.data, "indices": self.X.indices, "indptr": self.X.indptr}
        np.savez(path, shape=self.X.shape, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as file:
            X = file["X"]
            if "indptr" in file:
                from scipy.sparse import csr_array

                X = csr_array((X, file["indices"], file["indptr"]), tuple(file["shape"]))
            return cls(str(file["family"]), X, file["y"], file["lams"], file.get("folds"))


class Answer(NamedTuple):
    """What one timed call found.

    ``read_coef`` gives the coefficients at the probes, ``(3, n[, outputs])``, and is called outside
    the timing. They were fitted on all rows, or on the training rows of ``fold``. ``seconds``
    replaces the caller's clock, for a library that runs in another program and times itself.
    ``checks`` gives further figures of the answer, also outside the timing.
    """

    best_lam: float | np.ndarray
    read_coef: Callable[[], np.ndarray]
    fold: int | None = None
    converged: bool | None = None
    seconds: float | None = None
    checks: Callable[[], dict[str, float]] = dict
