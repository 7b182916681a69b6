"""Every K-fold form of `cv`, turned into weights on the rows."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreg.data.folds import Folds, partition
from jaxreg.fitting import inputs
from jaxreg.fitting.feedback import warn
from jaxreg.fitting.options import whole_number
from jaxreg.fitting.problem import Problem
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.hosts import Hosts

FORMS = (
    "a number of folds, one fold label per row, a splitter such as KFold(5), a list of "
    "(train, test) index pairs, 'loo' or 'alo'"
)


def make_folds(problem: Problem, cv: Any, groups: Any, seed: int) -> Folds:
    if isinstance(cv, Folds):
        problem.check_folds(cv)
        return cv
    hosts = problem.hosts
    seed = whole_number("seed", seed, 0)
    codes = None if groups is None else inputs.as_labels("groups", groups, hosts.count, hosts)[1]
    codes = None if codes is None else hosts.gather(codes)
    if isinstance(cv, numbers.Real):
        cv = _splitter(problem, whole_number("cv", cv, 2), codes, seed)
    if isinstance(cv, str | type) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        hint = " Leave it out for 5 folds." * (cv is None)
        raise ValueError(f"cv must be {FORMS}, not {cv!r}.{hint}")
    if hasattr(cv, "split") and hasattr(cv, "get_n_splits") or not isinstance(cv, Iterable):
        y = hosts.gather(problem.response.values)
        # A splitter may convert X, so one that is not in memory shows only its length.
        X = problem.X if type(problem.X) is np.ndarray else np.empty((len(y), 0))
        folds = _from_pairs(cv.split(X, y if problem.response.many else y[:, 0], codes), hosts)
    elif groups is not None:
        raise ValueError(
            "groups has no effect when cv lists the folds itself. Drop one of the two."
        )
    else:
        cv = cv if hasattr(cv, "shape") else list(cv)
        folds = (_from_pairs if inputs.lists_pairs(cv) else _from_labels)(cv, hosts)
    problem.check_folds(folds)
    if folds.labels is None:
        _warn_overlap(folds, problem)
    return folds


def _warn_overlap(folds: Folds, problem: Problem) -> None:
    """A fold whose two sides are the same rows is no slip: it asks for the training loss."""
    for k in range(folds.size):
        train, test = (part * problem.weight > 0 for part in folds.pair(k))
        both, apart, held_out = problem.hosts.total(np.stack([train & test, train != test, test]))
        if both and apart:
            warn(
                f"cv: fold {k} trains on {both} of its {held_out} held-out rows, "
                "so its loss is optimistic and favours too small a λ. Give each row to one side "
                "of the (train, test) pair."
            )
            return


def _splitter(problem: Problem, count: int, groups: Host | None, seed: int) -> Any:
    from sklearn import model_selection as selection

    units, available = (
        ("rows", problem.hosts.rows) if groups is None else ("groups", groups.max() + 1)
    )
    if count > available:
        raise ValueError(f"cv={count} asks for more folds than there are {units} ({available}).")
    response = problem.response
    if response.classes is None or response.many:
        kind = selection.KFold if groups is None else selection.GroupKFold
    else:
        kind = selection.StratifiedKFold if groups is None else selection.StratifiedGroupKFold
        sizes = problem.class_totals(np.ones(problem.rows)).astype(int)
        if sizes.min() == 1:
            raise ValueError(
                f"Class {response.classes.tolist()[sizes.argmin()]!r} of y has a single row, so "
                "some fold would train without it. Merge or drop the class."
            )
        if sizes.max() < count:
            raise ValueError(
                f"cv={count} asks for more stratified folds than any class has rows "
                f"({sizes.max()}). Use fewer folds, or cv='loo'."
            )
    return kind(count, shuffle=True, random_state=seed)


def _from_labels(cv: Any, hosts: Hosts) -> Folds:
    names, codes = inputs.as_labels("cv", cv, hosts.count, hosts)
    held_out = np.array([name != -1 for name in names.tolist()])
    if not held_out.any():
        raise ValueError("cv holds out no rows: every label is -1.")
    return partition(np.where(held_out, held_out.cumsum() - 1, -1)[codes], int(held_out.sum()))


def _from_pairs(splits: Iterable[Any], hosts: Hosts) -> Folds:
    """Pairs that partition the rows are recognised, because their folds can share work."""
    pairs: list[tuple[Host | None, Host]] = []
    m, (first, last) = hosts.count, (hosts.own.start, hosts.own.stop)
    for k, split in enumerate(splits):
        if len(split) != 2:
            raise ValueError(f"cv must be {FORMS}, but its item {k} is not a (train, test) pair.")
        indices = (_indices(rows, k, hosts.rows) for rows in split)
        train, test = (rows[(rows >= first) & (rows < last)] - first for rows in indices)
        times = np.bincount(np.concatenate([train, test]), minlength=m)
        complement = not hosts.any(np.any(times != 1))
        pairs.append((None if complement else train, test))
    if not pairs:
        raise ValueError("cv has no splits. A generator of splits can be used only once.")

    def pair(k: int) -> tuple[Host, Host]:
        train, test = pairs[k]
        held_out = np.bincount(test, minlength=m)
        return 1 - held_out if train is None else np.bincount(train, minlength=m), held_out

    labels = np.full(m, -1)
    for k, (own_train, test) in enumerate(pairs):
        if own_train is not None or hosts.any(np.any(labels[test] >= 0)):
            return Folds(len(pairs), pair)
        labels[test] = k
    return partition(labels, len(pairs))


def _indices(rows: Any, k: int, m: int) -> Host:
    index = np.asarray(rows)
    if index.dtype == bool and index.shape == (m,):
        return np.flatnonzero(index)
    if index.ndim != 1 or (
        index.size and (index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= m)
    ):
        raise ValueError(
            f"cv: fold {k} must list row numbers from 0 to {m - 1}, or be a mask of {m} rows."
        )
    return index.astype(np.int32 if m < 2**31 else np.int64)
