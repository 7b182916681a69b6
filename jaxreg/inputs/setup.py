"""What a result remembers of its call: enough to make the features of new rows."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.inputs import checks, frames
from jaxreg.inputs.kernels import KernelRows, Pairwise
from jaxreg.inputs.tables.columns import Column
from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.model.families import AnyFamily
from jaxreg.runtime.arrays import Host


class Setup(NamedTuple):
    """What a result remembers of the call that made it."""

    family: AnyFamily
    classes: Host | None
    feature_names: list[Any] | None
    target_names: list[Any] | None
    many: bool  # whether there is an axis of targets
    has_offset: bool
    fit_intercept: bool
    standardize: bool
    penalty_factor: Host  # (features,)
    class_weight: str | dict[Any, float] | None
    feature_std: Host | None = None  # (features,), with `standardize`
    encoding: Encoding | None = None  # where the features are not just X's columns
    penalty_matrix: Any = None  # dense or CSR, and then scaled by the factors
    kernel: Pairwise | None = None  # Then there is a coefficient for each training row.
    weight_sums: Host | None = None  # of `sample_weight` and of its square, to recognise it by
    consecutive_folds: bool = False  # whether they were cut in the order of time
    feature_mean: Host | None = None  # (features,), over the training rows with their weights
    feature_range: Host | None = None  # (2, features), where there is no `encoding` to hold it
    # Where the data chose λ: each feature's group, or 0 if one λ serves them all.
    searched: Any = None

    @property
    def standardized(self) -> Any:
        """Which features are penalised as z-scores, as a mask or one flag for all."""
        return self.standardize and (self.encoding.scaled() if self.encoding else True)

    def with_moments(self, mean: Host, variance: Host) -> "Setup":
        """With the features' means, and for their ranges two deviations to each side."""
        ends = None if self.encoding else mean + np.outer([-2, 2], np.sqrt(variance))
        return self._replace(feature_mean=mean.copy(), feature_range=ends)

    def as_table(self) -> Encoding:
        """The encoding, or else one in which each feature is a column."""
        if self.encoding:
            return self.encoding
        names = self.feature_names or range(len(self.penalty_factor))
        ends = [None] * len(names) if self.feature_range is None else self.feature_range.T.tolist()
        columns = [
            Column(name, None, False, None, range=own)
            for name, own in zip(names, ends, strict=True)
        ]
        return Encoding(columns, [], self.feature_names is not None)

    def means(self) -> Host:
        """The features' means, for a result that is to be centred."""
        if self.feature_mean is None:
            raise ValueError(
                "Centring needs the means of the training rows, and this model has none, as when "
                "an older jaxreg saved it. Fit it again."
            )
        return self.feature_mean

    def in_order(self, offset: Any) -> Any:
        """A frame of offsets by the targets' names or by softmax's classes."""
        if not frames.is_frame(offset := frames.received("offset", offset)):
            return offset
        joint = self.classes is not None and not self.many
        return frames.by_labels(offset, self.classes.tolist() if joint else self.target_names)  # type: ignore[union-attr]

    def features(self, X: Any, counted: Host | None = None) -> Any:
        """The matrix for new rows, whose columns are matched by name where both have names.

        Only in the `counted` rows, which are all by default, is an unseen level worth a warning.
        """
        X, kernel = frames.received("X", X), self.kernel
        if kernel and kernel.rows is not None:
            factor = np.ones(kernel.rows.shape[1])
            plain = self._replace(kernel=None, feature_names=kernel.names, penalty_factor=factor)
            return KernelRows(kernel, plain.features(X, counted))
        if self.encoding:
            return self.encoding.matrix(self.encoding.values(X, counted))
        names, given = kernel.names if kernel else self.feature_names, checks.column_names(X)
        if names is not None and given is not None and given != names:
            frames.require_columns(given, names)
            X = frames.in_order(X, names)
        matrix, _ = checks.as_matrix(X)
        if matrix.shape[1] != (n := len(self.penalty_factor)):
            raise ValueError(f"X has {matrix.shape[1]} features, but the fit has {n}.")
        return matrix
