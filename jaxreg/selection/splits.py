"""Every K-fold form of `cv`, turned into weights on the rows."""

import numbers
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from jaxreg.design.folds import Folds, partition
from jaxreg.design.hosts import Hosts
from jaxreg.engine.problem import Problem
from jaxreg.inputs import checks
from jaxreg.inputs.frames import is_labelled, take
from jaxreg.inputs.options import whole_number
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed, warn

FORMS = (
    "a number of folds, one fold label per row, a mask of held-out rows, a splitter such as "
    "KFold(5), a list of (train, test) index pairs, 'loo' or 'alo'"
)


def count_of(cv: Any) -> int:
    """About how many folds are fitted, without reading them."""
    count = getattr(cv, "n_splits", cv)
    if isinstance(count, numbers.Integral):
        return max(int(count), 0)
    return 0 if isinstance(cv, str) else 5


def with_folds(problem: Problem, cv: Any, groups: Any, seed: int) -> tuple[Problem, Folds]:
    """The folds, and the problem with the memory that they leave."""
    folds = make_folds(problem, cv, groups, seed)
    left = problem.workspace.without(folds.nbytes, "cv", "or use fewer splits")
    folds = folds._replace(nbytes=0)  # They are now allowed for.
    return problem if left is problem.workspace else problem.within(left), folds


def cuts_rows(cv: Any) -> bool:
    """Whether `cv` is a rule for cutting any rows, and not a list of folds."""
    if isinstance(cv, str | type | Folds):
        return False
    splits = hasattr(cv, "split") and (hasattr(cv, "get_n_splits") or not isinstance(cv, Iterable))
    return isinstance(cv, numbers.Real) or splits


def folds_within(problem: Problem, cv: Any, groups: Any, seed: int, rows: Host) -> Folds:
    """What a rule makes of some of the rows, given as a mask, as if there were no others."""
    index = np.flatnonzero(problem.hosts.gather(rows))
    X, y, groups = _for_splitter(problem, groups)
    groups = None if groups is None else take(groups, index)
    if isinstance(cv, numbers.Real):
        classes = problem.hosts.gather(problem.response.values[:, 0])[index]
        own = Hosts([len(index)]), classes if problem.labelled else None, groups, seed
        pairs = k_splits(cv, *own, problem.in_time, problem.hosts.gather(problem.weight)[index])
    else:
        pairs = cv.split(take(X, index), take(y, index), groups)
    found = (
        [index[_indices(side, k, len(index))] for side in pair] for k, pair in enumerate(pairs)
    )
    # The other rows have no weight. On the training side, they leave a partition one.
    others = np.flatnonzero(~problem.hosts.gather(rows))
    return _from_pairs(((np.r_[train, others], test) for train, test in found), problem)


def make_folds(problem: Problem, cv: Any, groups: Any, seed: int) -> Folds:
    if isinstance(cv, Folds):
        return _usable(problem, cv)
    hosts, seed = problem.hosts, whole_number("seed", seed, 0)
    if isinstance(cv, numbers.Real):
        classes = problem.response.values[:, 0] if problem.labelled else None
        pairs = k_splits(cv, hosts, classes, groups, seed, problem.in_time, problem.weight)
        folds = _from_pairs(pairs, problem)
    elif isinstance(cv, str | type) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        hint = " Leave it out for 5 folds." * (cv is None)
        hint += " tune_penalties also takes 'reml', in lower case." * (str(cv).lower() == "reml")
        raise ValueError(f"cv must be {FORMS}, not {cv!r}.{hint}")
    elif cuts_rows(cv):
        folds = _from_pairs(cv.split(*_for_splitter(problem, groups)), problem)
    elif groups is not None:
        raise ValueError(
            "groups has no effect when cv lists the folds itself. Drop one of the two."
        )
    elif hasattr(cv, "__array__") and not hasattr(cv, "shape"):  # as Arrow's arrays have none
        folds = _from_labels(cv, hosts)
    elif hasattr(cv, "shape"):
        folds = _from_pairs(cv, problem) if checks.lists_pairs(cv) else _from_labels(cv, hosts)
    else:  # A generator's pairs are taken one at a time, as together they may be large.
        first = list(islice(items := iter(cv), 1))
        cv = chain(first, items)
        folds = (
            _from_pairs(cv, problem) if checks.lists_pairs(first) else _from_labels([*cv], hosts)
        )
    folds = _usable(problem, folds)
    if folds.labels is None:
        _warn_overlap(folds, problem)
    return folds


def _for_splitter(problem: Problem, groups: Any) -> tuple[Any, Any, Any]:
    """X, y and groups as they were passed. Across hosts they are arrays, and X has no columns."""
    hosts, response, (X, y, _) = problem.hosts, problem.response, problem.given
    if groups is not None:
        array = checks.check_rows("groups", checks.as_array("groups", groups), hosts.count, 2)
        if array.ndim == 1:
            checks.as_labels("groups", groups, hosts.count)
        groups = groups if is_labelled(groups) and hosts.has_all_rows else hosts.gather(array)
    if not hosts.has_all_rows:
        X, y = np.empty((hosts.rows, 0)), hosts.gather(response.values)
        y = np.asarray(response.classes)[y] if problem.labelled else y
        y = y if response.many else y[:, 0]
    elif problem.given.shuffled:
        y = take(y, problem.given.shuffled(0)[1])
    return X, y, groups


def _usable(problem: Problem, folds: Folds) -> Folds:
    """Those with weight on both sides, each of which trains on every class."""
    faults = _faults(problem, folds)
    for k, side in faults.items():
        # A side whose rows all weigh 0 is as good as dropped. One that lists no rows is a slip.
        if len(faults) == folds.size or not problem.hosts.any(folds.pair(k)[side].any()):
            name = ("training", "held-out")[side]
            raise ValueError(f"cv: fold {k} has no {name} rows with a positive weight.")
    if faults:
        warn(
            f"cv: fold {listed(faults)} has no weight in its training or its held-out rows, and is "
            "left out."
        )
    numbers = [k for k in range(folds.size) if k not in faults]
    if problem.labelled and (rare := _rare_classes(problem, folds, numbers)).any():
        folds = folds.always_training(rare[problem.response.values[:, 0]])
        warn_kept(problem, rare)
        if not (numbers := sorted(set(numbers) - _faults(problem, folds).keys())):
            raise ValueError("cv holds out no rows but those of such a class. Use other folds.")
    return folds.only(numbers)


def _faults(problem: Problem, folds: Folds) -> dict[int, int]:
    """The folds that have a side without weight, and which side."""
    found, counts = {}, problem.weight > 0
    for k in range(folds.size):
        has = problem.hosts.any(np.array([part[counts].any() for part in folds.pair(k)]))
        if not has.all():
            found[k] = int(has.argmin())
    return found


def _rare_classes(problem: Problem, folds: Folds, numbers: list[int]) -> Host:
    """Those that some fold lacks since they have one row, or since the weights took the others."""
    sizes = problem.class_totals(problem.weight > 0)
    rare = np.zeros(len(sizes), bool)
    for k in numbers:
        train = folds.pair(k)[0]
        if (lacking := (problem.class_totals(problem.weight * train) == 0) & (sizes > 0)).any():
            if (unsplit := lacking & (sizes > 1) & (problem.class_totals(train) == 0)).any():
                raise ValueError(
                    f"Class {listed(np.asarray(problem.response.classes)[unsplit])} of y is absent "
                    f"from the training rows of fold {k}. Use fewer or stratified folds, or merge "
                    "or drop the class."
                )
            rare |= lacking
    return rare


def warn_kept(problem: Problem, rare: Host) -> None:
    if rare[problem.class_totals(problem.weight) > 0].all():
        raise ValueError(
            "No class of y has enough rows to be both trained on and held out. Is y an id, and not "
            "a class label?"
        )
    if rare.any():
        warn(
            f"Class {listed(np.asarray(problem.response.classes)[rare])} of y has a single row, or "
            "too few with weight to split. Those rows stay in training in every fold, so the "
            "held-out loss and scores say nothing of that class."
        )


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


def is_consecutive(in_time: bool, cv: Any, groups: Any) -> bool:
    """Neighbours in time are alike, so shuffled folds would train on what they hold out."""
    return in_time and groups is None and isinstance(cv, numbers.Real)


def k_splits(
    cv: Any, hosts: Hosts, classes: Host | None, groups: Any, seed: int, in_time: bool, weight: Host
) -> Iterator[tuple[Host, Host]]:
    """For a number of folds. They are stratified by `classes`, if each row's number is given.

    Blocks in time are cut from the rows with weight, as the others often come in long runs.
    """
    from sklearn import model_selection as selection

    count = whole_number("cv", cv, 2)
    if groups is not None:
        groups = hosts.gather(checks.as_labels("groups", groups, hosts.count, hosts)[1])
    consecutive = is_consecutive(in_time, cv, groups)
    counted = hosts.gather(weight > 0) if consecutive else np.ones(hosts.rows, bool)
    units, available = ("rows", counted.sum()) if groups is None else ("groups", groups.max() + 1)
    if count > available:
        raise ValueError(f"cv={count} asks for more folds than there are {units} ({available}).")
    y = None
    if classes is None:
        kind = selection.KFold if groups is None else selection.GroupKFold
    else:
        kind = selection.StratifiedKFold
        sizes = np.bincount(y := hosts.gather(classes).astype(np.intp)[counted])
        if sizes.max() < count:
            raise ValueError(
                f"cv={count} asks for more stratified folds than any class has rows "
                f"({sizes.max()}). Use fewer folds, or cv='loo'."
                + " Is y an id, and not a class label?"
                * int(sizes.max() == 1)
            )
        if groups is not None:
            return _pairs(_dealt(count, y, groups, seed)[groups], count)
    order = {} if consecutive else {"shuffle": True, "random_state": seed}
    labels = np.empty(counted.sum(), int)
    with warnings.catch_warnings():
        # A class with fewer rows than there are folds does no harm.
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        for k, (_, test) in enumerate(kind(count, **order).split(labels[:, None], y, groups)):
            labels[test] = k
    # A row without weight goes with the one before it.
    return _pairs(labels if counted.all() else labels[(counted.cumsum() - 1).clip(0)], count)


def _pairs(labels: Host, count: int) -> Iterator[tuple[Host, Host]]:
    return ((np.flatnonzero(labels != k), np.flatnonzero(labels == k)) for k in range(count))


def _dealt(count: int, classes: Host, groups: Host, seed: int) -> Host:
    """Each group's fold: the one that then leaves the classes' shares of the folds most even.

    These are the folds of scikit-learn's StratifiedGroupKFold from version 1.8, which takes over
    ten times as long. Before that, it did not stratify when it shuffled.
    """
    classes = np.unique(classes, return_inverse=True)[1]
    sizes = np.zeros((groups.max() + 1, classes.max() + 1))
    np.add.at(sizes, (groups, classes), 1)
    order = np.random.RandomState(seed).permutation(len(sizes))
    order = order[np.argsort(-sizes[order].std(axis=1), kind="stable")]  # the most lopsided first
    held, totals, each = (
        np.zeros((count, sizes.shape[1])),
        sizes.sum(axis=0),
        np.eye(count)[..., None],
    )
    rows, folds = [0.0] * count, np.empty(len(order), int)
    for group in order.tolist():
        shares = (held + each * sizes[group]) / totals
        shares -= shares.sum(axis=1, keepdims=True) / count
        spreads = (
            np.sqrt((shares * shares).sum(axis=1) / count).sum(axis=1) / len(totals)
        ).tolist()
        best = 0
        for k, spread in enumerate(spreads):
            tied = spread <= spreads[best] * (1 + 1e-5) + 1e-8
            best = k if spread < spreads[best] or (tied and rows[k] < rows[best]) else best
        folds[group] = best
        held[best] += sizes[group]
        rows[best] = held[best].sum()
    return folds


def _from_labels(cv: Any, hosts: Hosts) -> Folds:
    names, codes = checks.as_labels("cv", cv, hosts.count, hosts)
    if names.dtype == bool:  # A mask is one split.
        return partition(np.where(names[codes], 0, -1), 1)
    held_out = np.array([name != -1 for name in names.tolist()])
    if not held_out.any():
        raise ValueError("cv holds out no rows: every label is -1.")
    return partition(np.where(held_out, held_out.cumsum() - 1, -1)[codes], int(held_out.sum()))


def _from_pairs(splits: Iterable[Any], problem: Problem) -> Folds:
    """Pairs that partition the rows are recognised, because their folds can share work."""
    pairs: list[tuple[Host | None, Host]] = []
    hosts, size = problem.hosts, 0
    m, (first, last) = hosts.count, (hosts.own.start, hosts.own.stop)
    for k, split in enumerate(splits):
        if len(split) != 2:
            raise ValueError(f"cv must be {FORMS}, but its item {k} is not a (train, test) pair.")
        indices = (_indices(rows, k, hosts.rows) for rows in split)
        train, test = (rows[(rows >= first) & (rows < last)] - first for rows in indices)
        times = np.bincount(np.concatenate([train, test]), minlength=m)
        complement = not hosts.any(np.any(times != 1))
        pairs.append((None if complement else train, test))
        size += int(hosts.max(test.nbytes + train.nbytes * (not complement)))
        remedy = "or use fewer splits. One fold label per row takes next to no memory"
        problem.budget.require_beside(size, f"cv, by its split {k},", remedy)
    if not pairs:
        raise ValueError("cv has no splits. A generator of splits can be used only once.")

    def pair(k: int) -> tuple[Host, Host]:
        train, test = pairs[k]
        held_out = np.bincount(test, minlength=m)
        return 1 - held_out if train is None else np.bincount(train, minlength=m), held_out

    labels = np.full(m, -1)
    for k, (own_train, test) in enumerate(pairs):
        if own_train is not None or hosts.any(np.any(labels[test] >= 0)):
            return Folds(len(pairs), pair, nbytes=size)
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
