"""What `tune_penalties` returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxreg.engine.status import Status
from jaxreg.holders import HasBest
from jaxreg.inputs.setup import Setup
from jaxreg.results import Fit, plain
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import warn
from jaxreg.runtime.shown import VIEWS


@dataclass(eq=False)
class GroupFactors:
    """The penalty factors (features, targets), which would take as much memory as the model."""

    factor: Host
    membership: Host
    lams: Host

    def __len__(self) -> int:
        return len(self.factor)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Host:
        return np.asarray((self.lams[self.membership].T * self.factor.T).T, dtype)


@dataclass(eq=False, repr=False)
class Tuning(HasBest):
    """One λ per group of features, and the model that they give.

    With several targets, each number below becomes an array with one value per target.

    Attributes:
        feature_groups: (groups,): the groups' labels, in sort order.
        membership: (features,): each feature's place in `feature_groups`.
        lams: (groups[, targets]): the tuned λ.
        mean_loss: The held-out loss at `lams`, pooled over the folds as in `cross_validate`. The
            same rows chose `lams`, so it understates the loss on new ones. Under REML it is the
            leave-one-out loss, exact or approximate, and may be above `single_loss`.
        single_lam, single_loss: The best single λ by the same criterion, and its held-out loss.
        converged: Whether the search came to rest, and the fits at `lams` were verified to `tol`.
        status: Like `converged`: a `Status`. `MAX_ITER` may mean that the search had not rested.
        n_iter: How often the criterion and its gradient were evaluated.
        best: The `Fit` on all rows. Its `lam` is 1, since `lams` act as its penalty factors.
        criterion: What chose `lams`: "folds" or "reml".
        dispersion: φ, which is the noise's variance for the linear family, and 1 for a family
            that has none.
        degrees_of_freedom: (groups[, targets]): the effective parameters, without the intercept.
        spreads: (groups[, targets]): the standard deviation of each group's part of η, over the
            training rows. By folds, these three are None for a large job, softmax or a `Family`.
        predictions: With `keep_predictions`, each row's out-of-fold mean, as in `cross_validate`.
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
    criterion: str = "folds"
    dispersion: Any = None
    degrees_of_freedom: Host | None = None
    spreads: Host | None = None
    predictions: Host | None = None

    def _by_label(self, values: Host) -> dict[Any, Any]:
        return dict(zip(self.feature_groups.tolist(), map(plain, values), strict=True))

    def _known(self, values: Any) -> Any:
        if values is None:
            warn(
                "This tuning did not find its terms' effective parameters, spreads and dispersion, "
                "so they are NaN. By folds they are found only where that is cheap, and never for "
                "softmax or a custom Family. cv='reml' finds them wherever it converges."
            )
        return np.full(self.lams.shape, np.nan) if values is None else values

    @property
    def _penalised(self) -> Host:
        """Like `lams`: whether the group has a column that its λ acts on."""
        setup, found = self._setup, np.zeros(self.lams.shape, bool)
        acts = setup.penalty_factor.T > 0
        if setup.penalty_matrix is not None:
            acts = acts & (setup.penalty_matrix.diagonal() > 0)
        for k in range(len(found)):
            found[k] = acts[..., self.membership == k].any(axis=-1)
        return found

    @property
    def lam_of(self) -> dict[Any, Any]:
        """`lams` by the groups' labels."""
        return self._by_label(self.lams)

    @property
    def std_of(self) -> dict[Any, Any]:
        """By group, √(φ/λ): the standard deviation of its effects. NaN if they have no penalty."""
        std = np.sqrt(self._known(self.dispersion) / self.lams)
        return self._by_label(np.where(self._penalised, std, np.nan))

    @property
    def df_of(self) -> dict[Any, Any]:
        """By group, the effective number of parameters, with those that have no penalty."""
        return self._by_label(self._known(self.degrees_of_freedom))

    def summary(self, backend: str = "pandas") -> Any:
        """A frame with a row for each term, and target: its `lam`, its effective parameters `df`,
        and the `spread` of its effect over the training rows.
        """
        self._known(self.degrees_of_freedom)
        return VIEWS["table"](Terms(self), backend)

    def contributions(self, X: Any, *, centre: bool = False) -> dict[Any, Host]:
        """Each group's part of η, as `Fit.contributions` gives each column's."""
        labels = self.feature_groups.tolist()
        groups = {key: np.flatnonzero(self.membership == k) for k, key in enumerate(labels)}
        return self.best._by_features(X, groups, centre)


class Terms(NamedTuple):
    """A `Tuning`, to be shown term by term."""

    tuning: Tuning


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

    def store(self, targets: Any, found: "Refit") -> None:
        for array, part in zip(self, found, strict=True):
            array[targets] = part
