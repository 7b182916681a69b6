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

FORMS = (
    "a number of folds, one fold label per row, a splitter such as KFold(5), a list of "
    "(train, test) index pairs, 'loo' or 'alo'"
)


def make_folds(problem: Problem, cv: Any, groups: Any, seed: int) -> Folds:
    m = problem.rows
    seed = whole_number("seed", seed, 0)
    codes = None if groups is None else inputs.as_labels("groups", groups, m)[1]
    if isinstance(cv, numbers.Real):
        cv = _splitter(problem, whole_number("cv", cv, 2), codes, seed)
    if isinstance(cv, str | type) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        hint = " Leave it out for 5 folds." * (cv is None)
        raise ValueError(f"cv must be {FORMS}, not {cv!r}.{hint}")
    if hasattr(cv, "split") and hasattr(cv, "get_n_splits") or not isinstance(cv, Iterable):
        y = problem.response.values
        # A splitter may convert X, so one that is not in memory shows only its length.
        X = problem.X if type(problem.X) is np.ndarray else np.empty((m, 0))
        folds = _from_pairs(cv.split(X, y if problem.response.many else y[:, 0], codes), m)
    elif groups is not None:
        raise ValueError(
            "groups has no effect when cv lists the folds itself. Drop one of the two."
        )
    else:
        cv = cv if hasattr(cv, "shape") else list(cv)
        folds = _from_pairs(cv, m) if inputs.lists_pairs(cv) else _from_labels(cv, m)
    problem.check_folds(folds)
    if folds.labels is None:
        _warn_overlap(folds, problem.weight)
    return folds


def _warn_overlap(folds: Folds, weight: Host) -> None:
    """A fold whose two sides are the same rows is no slip: it asks for the training loss."""
    for k in range(folds.size):
        train, test = (part * weight > 0 for part in folds.pair(k))
        if (train & test).any() and (train != test).any():
            warn(
                f"cv: fold {k} trains on {(train & test).sum()} of its {test.sum()} held-out rows, "
                "so its loss is optimistic and favours too small a λ. Give each row to one side "
                "of the (train, test) pair."
            )
            return


def _splitter(problem: Problem, count: int, groups: Host | None, seed: int) -> Any:
    from sklearn import model_selection as selection

    units, available = ("rows", problem.rows) if groups is None else ("groups", groups.max() + 1)
    if count > available:
        raise ValueError(f"cv={count} asks for more folds than there are {units} ({available}).")
    response = problem.response
    if response.classes is None or response.many:
        kind = selection.KFold if groups is None else selection.GroupKFold
    else:
        kind = selection.StratifiedKFold if groups is None else selection.StratifiedGroupKFold
        sizes = np.bincount(response.values[:, 0])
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


def _from_labels(cv: Any, m: int) -> Folds:
    names, codes = inputs.as_labels("cv", cv, m)
    held_out = np.array([name != -1 for name in names.tolist()])
    if not held_out.any():
        raise ValueError("cv holds out no rows: every label is -1.")
    return partition(np.where(held_out, held_out.cumsum() - 1, -1)[codes], int(held_out.sum()))


def _from_pairs(splits: Iterable[Any], m: int) -> Folds:
    """Pairs that partition the rows are recognised, because their folds can share work."""
    pairs: list[tuple[Host | None, Host]] = []
    for k, split in enumerate(splits):
        if len(split) != 2:
            raise ValueError(f"cv must be {FORMS}, but its item {k} is not a (train, test) pair.")
        train, test = (_indices(rows, k, m) for rows in split)
        complement = np.all(np.bincount(np.concatenate([train, test]), minlength=m) == 1)
        pairs.append((None if complement else train, test))
    if not pairs:
        raise ValueError("cv has no splits. A generator of splits can be used only once.")

    def pair(k: int) -> tuple[Host, Host]:
        train, test = pairs[k]
        held_out = np.bincount(test, minlength=m)
        return 1 - held_out if train is None else np.bincount(train, minlength=m), held_out

    labels = np.full(m, -1)
    for k, (own_train, test) in enumerate(pairs):
        if own_train is not None or np.any(labels[test] >= 0):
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
