"""Groups of features: reading them from the caller, and turning their λ into a ridge."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.engine.grid import typical_curvature
from jaxreg.engine.problem import Problem
from jaxreg.inputs import checks
from jaxreg.inputs.rotation import linked
from jaxreg.inputs.setup import Setup
from jaxreg.inputs.tables.encoding import OTHER, Encoding
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed

FORMS = "one label per feature, or a dict from each group's label to its columns"
# Columns whose variances differ by more than this are taken to be in different units.
UNLIKE = 100.0


def read_groups(feature_groups: Any, setup: Setup) -> tuple[Host, Host]:
    """The groups' labels in sort order, and each feature's place among them."""
    n, names, encoding = len(setup.penalty_factor), setup.feature_names, setup.encoding
    if feature_groups is None:
        feature_groups = encoding.groups() if encoding else [OTHER] * n
    if np.isscalar(feature_groups):
        raise TypeError(f"feature_groups must be {FORMS}, not {feature_groups!r}.")
    if isinstance(feature_groups, list | tuple) and all(map(_is_collection, feature_groups)):
        feature_groups = dict(enumerate(feature_groups))
    if isinstance(feature_groups, Mapping) and any(map(_is_collection, feature_groups.values())):
        members = feature_groups
        if encoding:
            members = {label: _features(encoding, own) for label, own in members.items()}
        feature_groups = _labels(members, n, names)
    elif encoding:
        feature_groups = encoding.by_feature("feature_groups", feature_groups, None)
    labels = checks.by_column("feature_groups", feature_groups, n, names, None)
    array = checks.as_array("feature_groups", labels)
    if array.shape != (n,):
        raise ValueError(
            f"feature_groups has shape {array.shape}, but X has {n} features. Give {FORMS}."
        )
    for column, label in enumerate(labels if isinstance(labels, list) else array.tolist()):
        if label is None or (isinstance(label, float) and np.isnan(label)):
            raise ValueError(
                f"feature_groups puts column {column if names is None else repr(names[column])} "
                "in no group. Every column needs one."
            )
    distinct, membership = checks.as_labels("feature_groups", labels, n)
    if setup.penalty_matrix is not None:
        blocks = linked(setup.penalty_matrix)
        if len({*zip(blocks, membership, strict=True)}) > blocks.max() + 1:
            raise ValueError(
                "penalty_matrix links features of different groups, so they cannot have their own "
                "λ. Give it one block for each group, as by scipy.sparse.block_diag."
            )
    return distinct, membership


def _is_collection(value: Any) -> bool:
    return isinstance(value, slice) or (hasattr(value, "__len__") and not np.isscalar(value))


def _features(encoding: Encoding, columns: Any) -> list[int]:
    """Those of a group that lists a table's columns or terms."""
    if isinstance(columns, slice):
        columns = [column.name for column in encoding.columns[columns]]
    columns = list(columns) if _is_collection(columns) else [columns]
    return sorted(set().union(*encoding.features_of("feature_groups", columns)))


def _labels(members: Mapping[Any, Any], n: int, names: checks.Names) -> list[Any]:
    """Each column's label. Columns are named as in X, or by their position."""
    places = {j: j for j in range(n)} | {name: j for j, name in enumerate(names or ())}
    labels: list[Any] = [None] * n
    for label, given in members.items():
        where = f"feature_groups: group {listed([label])}"
        if isinstance(given, slice):
            if str in (type(given.start), type(given.stop)):
                raise TypeError(f"{where} is a slice of names. Slice by position, or list them.")
            columns = list(range(n)[given])
        else:
            given = given if _is_collection(given) else [given]
            given = given.tolist() if hasattr(given, "tolist") else list(given)
            if unknown := [c for c in given if isinstance(c, bool) or c not in places]:
                raise ValueError(
                    f"{where} lists {listed(unknown)}, but X's columns are "
                    f"{listed(names or range(n))}. Give names or positions, not a mask."
                )
            columns = [places[column] for column in given]
        if not columns:
            raise ValueError(f"{where} is empty. Give it a column, or drop it.")
        for j in columns:
            if labels[j] is not None:
                raise ValueError(
                    f"{where} lists column {listed([names[j] if names else j])}, which is already "
                    f"in group {listed([labels[j]])}. A column belongs to one group."
                )
            labels[j] = label
    return labels


def unit_ranks(
    problem: Problem, membership: Host, encoding: Encoding | None, ratio: float = UNLIKE
) -> Host:
    """For each feature, 0 if its unit is like the largest in its group, 1 for the next, and so on.

    Like columns have variances within this `ratio`. Only plain columns have a unit.
    That of levels and terms is 1, as is a z-score's.
    """
    variance = problem.design.variance / problem.variance_units(problem.design.variance)
    plain = (encoding.scaled() if encoding else True) & (problem.rotation is None)
    variance = np.where(plain, variance, 1)
    left, ranks = variance * problem.penalty_factor > 0, np.zeros(len(variance), int)
    while left.any():
        largest = np.zeros(membership.max() + 1)
        np.maximum.at(largest, membership[left], variance[left])
        left &= ratio * variance < largest[membership]
        ranks += left
    return ranks


class Bands:
    """The groups, as sets of the design's columns. The intercept, being free, may be in any."""

    def __init__(self, problem: Problem, membership: Host) -> None:
        design = problem.design
        self.member = design.widen(membership).astype(int)
        self._order = np.argsort(self.member, kind="stable")
        self._starts = np.searchsorted(self.member[self._order], np.arange(membership.max() + 1))

        factor = problem.factor(problem.weight)
        self.free = factor == 0
        stiffness = problem.total * typical_curvature(problem)
        # Too little to change the loss, but free columns that are collinear stay solvable.
        self.floor = 1e-9 * stiffness * design.widen(self.free[design.first :])
        # The λ at which a column's penalty matches the loss's curvature along it.
        size = stiffness * design.widen(design.spread / design.scale) ** 2
        self.strength, self._wide = size / np.where(self.free, np.inf, factor), problem.by_kernel
        # The columns that stay out of a kernel: the free ones, and a few that would swamp it.
        self.apart = self.free.copy()
        if self._wide:
            ranked = np.sort(self.strength)[::-1]
            rest = ranked[problem.hosts.rows // 4 :].sum()
            self.apart |= self.strength > 1e3 * (rest or np.inf)

    def __len__(self) -> int:
        return len(self._starts)

    def columns(self) -> list[Host]:
        """Each group's columns, without those that are apart."""
        return [part[~self.apart[part]] for part in np.split(self._order, self._starts[1:])]

    def ridge(self, factor: Host, lams: Host) -> Host:
        """λ (..., groups) → the penalty (..., width), without the floor."""
        return factor * lams[..., self.member]

    def total(self, values: Host) -> Host:
        """(..., width) → (..., groups)."""
        return np.add.reduceat(values[..., self._order], self._starts, axis=-1)

    @property
    def movable(self) -> Host:
        """Which groups have anything to penalise."""
        return self.total(self.strength) > 0

    def scale(self, among: Any = True) -> Host:
        """The `strength` of a movable group's average column, of those in this mask."""
        strength = self.strength * among
        return self.total(strength) / self.total((strength > 0) * 1.0).clip(1)

    def span(self) -> tuple[Host, Host]:
        """The range of each movable λ: from no restraint, to a group that is shut off."""
        whole = self.total(self.strength)
        weakest = np.minimum.reduceat(
            np.where(self.strength > 0, self.strength, np.inf)[self._order], self._starts
        )
        # A kernel adds up its columns, so there the strongest ones set the rounding.
        low = np.maximum(
            1e-10 * weakest, 1e-8 * self.total(self.strength * ~self.apart) * self._wide
        )
        return low, 1e8 * whole

    def limits(self, start: Host) -> tuple[Host, Host]:
        """That range for each target, widened to its start. Any other group stays there."""
        low, high = self.span()
        return np.minimum(low, start), np.maximum(high, start)
