"""What `tune_penalties` returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.engine.status import Status
from jaxreg.inputs.setup import Setup
from jaxreg.results import Fit, HasBest, plain
from jaxreg.runtime.arrays import Host


@dataclass(eq=False)
class GroupFactors:
    """The penalty factors (features, targets), which would take as much memory as the model."""

    factor: Host
    membership: Host
    lams: Host

    def __len__(self) -> int:
        return len(self.factor)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Host:
        return np.asarray((self.lams[self.membership].T * self.factor).T, dtype)


@dataclass(eq=False, repr=False)
class Tuning(HasBest):
    """One λ per group of features, and the model that they give.

    With several targets, each number below becomes an array with one value per target.

    Attributes:
        feature_groups: (groups,): the groups' labels, in sort order.
        membership: (features,): each feature's place in `feature_groups`.
        lams: (groups[, targets]): the tuned λ.
        mean_loss: The held-out loss at `lams`, pooled over the folds as in `cross_validate`. The
            same rows chose `lams`, so it understates the loss on new ones.
        single_lam, single_loss: The best single λ, where the search began, and its held-out loss.
        converged: Whether the search came to rest, and the fits at `lams` were verified to `tol`.
        status: Like `converged`: a `Status`. `MAX_ITER` may mean that the search had not rested.
        n_iter: How often the held-out loss and its gradient were evaluated.
        best: The `Fit` on all rows. Its `lam` is 1, since `lams` act as its penalty factors.
    """

    feature_groups: Host
    membership: Host
    lams: Host
    mean_loss: Any
    single_lam: Any
    single_loss: Any
    converged: Any
    n_iter: Any
    best: Fit
    _setup: Setup
    status: Any = None

    @property
    def lam_of(self) -> dict[Any, Any]:
        """`lams` by the groups' labels."""
        return dict(zip(self.feature_groups.tolist(), map(plain, self.lams), strict=True))

    def contributions(self, X: Any) -> dict[Any, Host]:
        """Each group's part of η. With the intercept and any offset, they sum to it."""
        groups = enumerate(self.feature_groups.tolist())
        return self.best._by_features(
            X, {key: np.flatnonzero(self.membership == k) for k, key in groups}
        )


class Refit(NamedTuple):
    """Some targets at their final λ."""

    loss: Host  # (targets,): held out
    coef: Host  # (targets, classes, features), on all rows
    intercept: Host  # (targets, classes)
    status: Host  # (targets,): on all rows
    worst: Host  # (targets,): the status of some fold, if one did not converge
    n_iter: Host  # (targets,)

    @property
    def verified(self) -> Host:
        return self.worst == Status.CONVERGED

    def store(self, targets: slice | Host, found: "Refit") -> None:
        for array, part in zip(self, found, strict=True):
            array[targets] = part
