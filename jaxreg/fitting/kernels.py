"""scikit-learn's pairwise kernels, between new rows and those that a model was fitted to."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from scipy.sparse import issparse

from jaxreg.fitting import inputs
from jaxreg.fitting.feedback import listed
from jaxreg.runtime.arrays import F64, Host


class Pairwise(NamedTuple):
    """A kernel, with the training rows that it needs to predict."""

    name: str
    options: dict[str, Any]
    rows: Any  # dense or CSR, as `scaled` gives them. None if it is precomputed.
    names: inputs.Names  # of their features
    centre: Host | None  # with `standardize`, or for "rbf"
    std: Host | None

    def scaled(self, block: Any) -> Any:
        if self.std is None:
            return block.astype(F64)
        return ((block.toarray() if issparse(block) else block) - self.centre) / self.std

    def between(self, block: Any) -> Host:
        """(rows, training rows), for scaled rows."""
        from sklearn.metrics.pairwise import pairwise_kernels

        found = pairwise_kernels(block, self.rows, metric=self.name, **self.options)
        return found.toarray() if issparse(found) else found


class KernelRows:
    """The kernel of new rows with the training rows, worked out by slices."""

    dtype = F64

    def __init__(self, kernel: Pairwise, X: Any) -> None:
        self.kernel, self.X, self.shape = kernel, X, (X.shape[0], kernel.rows.shape[0])

    def __getitem__(self, rows: slice) -> Host:
        kernel = self.kernel
        return kernel.between(kernel.scaled(inputs.finite_rows(self.X, rows, kernel.names)))


def checked_options(name: Any, options: Any) -> dict[str, Any]:
    from sklearn.metrics.pairwise import KERNEL_PARAMS

    known = {**KERNEL_PARAMS, "precomputed": ()}
    if not isinstance(name, str) or name not in known:
        raise ValueError(
            f"kernel must be one of {listed(sorted(known), 20)}, not {name!r}. For a function "
            "of your own, pass its matrix as X, with kernel='precomputed'."
        )
    if not isinstance(options, Mapping | None):
        raise TypeError(f"kernel_options must be a dict such as {{'gamma': 0.1}}, not {options!r}.")
    if unknown := set(options or ()) - set(known[name]):
        takes = listed(sorted(known[name])) or "none"
        raise ValueError(
            f"kernel_options has {listed(unknown)}, but the {name} kernel takes {takes}."
        )
    for key, value in (options or {}).items():
        number = isinstance(value, numbers.Real) and math.isfinite(value)
        if key == "gamma" and not (value is None or (number and value > 0)):
            raise ValueError(
                f"kernel_options: gamma must be one positive number, not {value!r}. By default it "
                "is 1 / features, which with standardize=True is like scikit-learn's 'scale'."
            )
        if key == "degree" and not (number and value >= 1 and value % 1 == 0):
            raise ValueError(
                f"kernel_options: degree must be a whole number from 1, not {value!r}."
            )
        if key == "coef0" and not number:
            raise ValueError(f"kernel_options: coef0 must be a number, not {value!r}.")
    return dict(options or {})
