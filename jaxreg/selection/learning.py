"""Training and held-out loss as the training rows grow in number."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.folds import Folds
from jaxreg.engine.held_out import tally
from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import solve_lanes, warn_deficient, warn_unconverged
from jaxreg.engine.status import Status
from jaxreg.inputs import checks
from jaxreg.inputs.options import whole_number
from jaxreg.runtime.arrays import Host
from jaxreg.selection.splits import with_folds


class Learning(NamedTuple):
    rows: Host  # (sizes,): the training rows, on average over the folds
    weight: Host  # (folds,): the held-out weight
    # Each of the others is (sizes, folds, targets).
    train: Host
    held_out: Host
    converged: Host


def learning_losses(
    problem: Problem, lam: Any, sizes: Any, cv: Any, groups: Any, seed: int
) -> Learning:
    """Each size of each fold is one more fold, which trains on the first rows of one shuffle."""
    lam = checks.as_lams("lam", lam, problem.response.names)
    lams = lam.reshape(1, -1)
    if np.ndim(lam) and lams.size != problem.targets:
        raise ValueError(
            f"lam has {lams.size} values but y has {problem.targets} target(s). Give one λ, or one "
            "per target. To compare several, draw each on the same ax."
        )
    if isinstance(cv, str):
        raise ValueError(f"A learning curve needs folds, such as cv=5, and cannot use cv={cv!r}.")
    shares, hosts = _shares(sizes), problem.hosts
    problem, folds = with_folds(problem, cv, groups, seed)
    fewest = 1 if problem.response.classes is None else max(problem.columns, 2)

    def pair(lane: int) -> tuple[Host, Host]:
        size, k = divmod(lane, folds.size)
        train, test = folds.pair(k)
        queue = _queue(problem, hosts.numbers(np.flatnonzero(train * problem.weight)), seed)
        kept = np.zeros(hosts.rows, bool)
        kept[queue[: max(round(shares[size] * len(queue)), fewest)]] = True
        return train * kept[hosts.own], test

    count = len(shares) * folds.size
    train, held_out = np.zeros((2, count, problem.targets))
    status, rows, deficient = np.zeros(train.shape, int), np.zeros(count), False
    for piece in solve_lanes(problem, Folds(count, pair), lams):
        trained, tested = (part * (problem.weight > 0) for part in pair(piece.fold))
        where = piece.fold, piece.targets
        train[where] = tally(problem, piece, trained).loss[0]
        held_out[where] = tally(problem, piece, tested).loss[0]
        status[where], rows[piece.fold] = piece.status[0], hosts.total(trained)
        deficient |= piece.deficient
    if deficient:
        warn_deficient()
    warn_unconverged(problem, lams, status[:, None])
    found = problem.reported(train), problem.reported(held_out), status == Status.CONVERGED
    return Learning(
        rows.reshape(len(shares), -1).mean(axis=1),
        hosts.sum(np.array([problem.weight @ folds.pair(k)[1] for k in range(folds.size)])),
        *(x.reshape(len(shares), folds.size, -1) for x in found),
    )


def _shares(sizes: Any) -> Host:
    if np.ndim(sizes) == 0:
        return np.geomspace(1, 0.1, whole_number("sizes", sizes, 1))[::-1]
    shares = np.unique(checks.finite("sizes", sizes, "position"))
    if not shares.size or shares[0] <= 0 or shares[-1] > 1:
        raise ValueError(
            "sizes must be a count, or shares of the training rows above 0 and at most 1, "
            f"not {sizes!r}."
        )
    return shares


def _queue(problem: Problem, rows: Host, seed: int) -> Host:
    """These rows shuffled, such that every start of the queue has the classes in proportion."""
    rows = np.random.default_rng(seed).permutation(rows)
    if not problem.labelled:
        return rows
    codes = problem.hosts.gather(problem.response.values[:, 0])[rows]
    progress = np.zeros(len(rows))
    for code in np.unique(codes):
        members = codes == code
        progress[members] = np.linspace(0, 1, members.sum(), endpoint=False)
    return rows[progress.argsort(kind="stable")]
