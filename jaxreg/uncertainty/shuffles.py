"""Permutations that break the tie between X and y, and nothing else.

A permutation test is valid only if the observed data is treated like any permutation of it. So a
row's weight and offset, which may depend on its y, move with it, and folds that may have been
chosen by looking at y either keep their values of y or are chosen again.
"""

import numbers
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from jaxreg.engine.problem import Problem
from jaxreg.inputs.metrics.scorers import Scorer
from jaxreg.inputs.response import weighted_by_class
from jaxreg.inputs.times import panel_of
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import warn
from jaxreg.selection.validation import Validation
from jaxreg.uncertainty.units import as_units, generator

# With fewer units than this to a fold, shuffling within folds leaves too much of y in place.
ROOM = 4


class Shuffles:
    """Shuffle 0 is the data as it is.

    Units are exchanged within blocks. A unit is a row or, where y is constant within every group,
    a group. Rows without weight stay where they are. Any row may take another host's y, so each
    host holds all of it.
    """

    def __init__(
        self,
        problem: Problem,
        cv: Any,
        groups: Any,
        seed: int,
        scorer: Scorer | None,
        permute: str | None = None,
    ) -> None:
        if not isinstance(permute, str | None) or permute not in (None, "rows", "shifts"):
            raise ValueError(f"permute must be 'rows' or 'shifts', not {permute!r}.")
        self.problem, self.seed, hosts = problem, seed, problem.hosts
        own = problem.sample_weight
        self.weight, self.y = hosts.gather(own), hosts.gather(problem.response.values)
        self.offset = None if problem.offset is None else hosts.gather(problem.offset)
        self.shares = None if problem.target_weight is None else hosts.gather(problem.target_weight)
        self.present = np.flatnonzero(self.weight)
        codes = as_units(groups, own, hosts)[self.present]
        splits = isinstance(cv, numbers.Real | str) or hasattr(cv, "split")
        # Folds that the caller lists need no groups, which then serve the shuffling alone.
        self.cv, self.groups = cv, groups if splits else None
        self.observed = Validation(problem, cv, self.groups, seed, scorer)
        self.problem = self.observed.problem

        grouped = codes.max() + 1 < len(codes)
        self.whole_groups = grouped and self._constant_within(codes)
        if self.whole_groups and problem.setup.has_offset:
            raise ValueError(
                "y is constant within groups, so whole groups exchange their y, and an offset "
                "for each row cannot follow it. Pass one row per group, or drop the offset."
            )
        by_row = grouped and not self.whole_groups
        permute = permute or ("shifts" if by_row or problem.in_time else "rows")
        self.permute = "groups" if self.whole_groups else permute
        self.unit = np.arange(len(codes)) if by_row or self.permute == "shifts" else codes
        first = np.unique(self.unit, return_index=True)[1]
        self.first = self.present[first]  # a row of each unit
        self.block = codes if by_row else np.zeros(len(first), int)
        self.split_again = False
        if not self.observed.by_rows:
            self._respect_folds(splits)
        self.panel = None
        if self.permute == "shifts" and not self.block.any() and hosts.has_all_rows:
            panels = (own for own in map(panel_of, problem.given[:2]) if own is not None)
            self.panel = next((own[:, self.present] for own in panels), None)
        if self._constant_within(self.block[self.unit]):
            raise ValueError(
                "No permutation can change y: it is constant among the rows that may be exchanged, "
                "those of one group and fold. Use fewer folds, or other groups."
            )

    def _constant_within(self, codes: Host) -> bool:
        leaders = self.present[np.unique(codes, return_index=True)[1]][codes]
        return all(np.array_equal(y[self.present], y[leaders]) for y in self.y.T)

    def _respect_folds(self, splits: bool) -> None:
        folds, stratified = self.observed.folds, self.problem.labelled
        finer = self.block
        for k in range(folds.size):
            for multiplicity in folds.pair(k):
                finer = _cross(finer, self.problem.hosts.gather(multiplicity)[self.first])
        roomy = finer.max() == self.block.max() or len(finer) >= ROOM * (finer.max() + 1)
        # Exchanging groups of unlike sizes changes the share of each class in a fold.
        even = np.ptp(np.bincount(self.unit)) == 0
        if (
            self.permute == "shifts"
        ):  # A circle that skipped other folds' rows would break the order.
            roomy = finer.max() == self.block.max() or (roomy and stratified and not splits)
        if stratified and splits and not (roomy and even):
            self.split_again = True
        elif roomy or stratified:
            self.block = finer
            if not roomy and not self._constant_within(finer[self.unit]):
                warn(
                    "cv lists splits that may be stratified, so y is shuffled only among rows that "
                    "they all treat alike. Few rows are, which leaves the test little power. Pass "
                    "a number of folds or the splitter itself."
                )

    @property
    def together(self) -> bool:
        """Whether the shuffles differ in nothing that the targets of one problem must share."""
        problem = self.problem
        by_block = self.weight[self.first[np.unique(self.block, return_index=True)[1]]]
        weights_stay = self.whole_groups or np.all(self.weight[self.first] == by_block[self.block])
        only_y = problem.offset is None and problem.setup.class_weight is None
        return (
            bool(weights_stay) and not self.split_again and (only_y or not problem.likelihood.joint)
        )

    @cached_property
    def _sizes(self) -> Host:
        return np.bincount(self.block)

    @cached_property
    def _places(self) -> Host:
        """Each unit's place in its block, plus a constant of the block."""
        return np.argsort(np.argsort(self.block, kind="stable"))

    def source(self, number: int) -> Host:
        """The row from which each row takes its y."""
        rows = np.arange(len(self.y))
        if number and self.panel is not None:
            rows[self.present] = self.present[_turned(self.panel, generator(self.seed, number))]
        elif number:
            random, by_block = generator(self.seed, number), np.argsort(self.block, kind="stable")
            if self.permute == "shifts":
                turned = self._places + random.integers(self._sizes)[self.block]
                order = np.argsort(turned % self._sizes[self.block], kind="stable")
            else:
                order = random.permutation(len(self.block))
            donor = np.empty_like(order)
            donor[by_block] = order[np.argsort(self.block[order], kind="stable")]
            rows[self.present] = self.first[donor[self.unit]]
        return rows

    def validation(self, chosen: range) -> Validation:
        """A problem whose targets are these shuffles of each target, shuffle by shuffle."""
        problem, count = self.problem, self.problem.targets
        values, offset = self.y, self.offset
        y = np.empty((problem.rows, len(chosen) * count), values.dtype)
        outputs = count * len(problem.present)
        moved = None if offset is None else np.empty((problem.rows, len(chosen) * outputs))
        for i, number in enumerate(chosen):
            source = self.source(number)[problem.hosts.own]
            y[:, i * count : (i + 1) * count] = values[source]
            if moved is not None and offset is not None:
                moved[:, i * outputs : (i + 1) * outputs] = offset[source]

        response = problem.response._replace(
            values=y,
            many=problem.response.many or len(chosen) > 1,
            names=None,
            unit=np.tile(problem.unit, len(chosen)),
        )
        sample_weight = self.weight[problem.hosts.own if self.whole_groups else source]
        by_name = problem.setup.class_weight
        shares, factor = self.shares, problem.target_factor
        if shares is not None:
            shares = np.hstack(
                [shares[self.source(number)[problem.hosts.own]] for number in chosen]
            )
        weight, by_class = weighted_by_class(
            by_name, response, sample_weight, shares, problem.hosts
        )
        if problem.likelihood.units:
            by_class = np.tile(np.asarray(problem.class_weight), (len(chosen), 1))
        donors = lru_cache(1)(self.source)
        shuffled = replace(
            problem,
            given=problem.given._replace(
                shuffled=lambda t: (t % count, donors(chosen[t // count]))
            ),
            sample_weight=sample_weight,
            response=response,
            weight=weight,
            class_weight=by_class,
            offset=moved,
            target_weight=shares,
            target_factor=None if factor is None else np.tile(factor, len(chosen)),
            init=None,
        )
        scorer = self.observed.scorer
        if not (self.split_again or self.observed.by_rows):
            return Validation(shuffled, self.observed.folds, None, self.seed, scorer)
        try:
            return Validation(shuffled, self.cv, self.groups, self.seed, scorer)
        except ValueError as error:
            raise ValueError(f"cv does not suit every permutation of y. {error}") from error


def _turned(panel: Host, random: np.random.Generator) -> Host:
    """Each row's donor, when all of a panel's series turn by the same number of times.

    That keeps both what a series' rows share and what a time's do. Rows whose donor is a gap take
    those of their series that are left, turned alike.
    """
    series, times = panel[0], np.unique(panel[1], return_inverse=True)[1]
    count = times.max() + 1
    cells, moved = (series * count + (times - k) % count for k in (0, random.integers(count)))
    # In both orders the rows with a match come first, and then the rest series by series.
    takers, givers = (np.lexsort([a, ~np.isin(a, b)]) for a, b in ((cells, moved), (moved, cells)))
    return givers[np.argsort(takers)]


def _cross(a: Host, b: Host) -> Host:
    """Codes for the distinct pairs of two arrays of codes."""
    return np.unique(a * (int(b.max()) + 1) + b, return_inverse=True)[1]
