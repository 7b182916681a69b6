"""What tuning warns of."""

import numpy as np

from jaxreg.engine.problem import Problem
from jaxreg.engine.solvers import causes
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import ConvergenceWarning, listed, warn
from jaxreg.selection.validation import Validation

# With fewer held-out rows than this for each λ, the search fits their noise.
ROWS_PER_GROUP = 10


def warn_unseen_levels(validation: Validation) -> None:
    """Of a column of levels that the folds keep apart, as when it is also `groups`."""
    problem, folds = validation.problem, validation.folds
    encoding = problem.setup.encoding
    if encoding is None or problem.rotation or validation.by_rows:
        return
    sides = np.array(
        [np.array(folds.pair(k)) * problem.weight > 0 for k in range(min(folds.size, 10))]
    )
    X = problem.workspace.own_rows
    for part, span in zip(encoding.parts, encoding.spans, strict=True):
        if len(part.columns) == 1 and encoding.columns[part.columns[0]].levels:
            counts = problem.hosts.sum(sides.reshape(-1, problem.rows) * 1.0 @ X[:, span])
            if not (counts[::2] * counts[1::2]).any():
                warn(
                    f"No held-out row has a level of {part.label!r} that its fold trains on, as "
                    "when that column is also groups. So its λ is tuned for new levels only. To "
                    "tune it for known levels, let the folds share them."
                )


def warn_optimistic(rows: int, effective: float, count: int) -> None:
    if count > 1 and effective < ROWS_PER_GROUP * count:
        worth = f", worth {effective:.0f} to so flexible a model" * (effective < 0.8 * rows)
        warn(
            f"{count} groups are tuned on only {rows} held-out rows{worth}, so the λ will fit "
            "those rows' noise and mean_loss will be optimistic. Judge the model beside that of "
            "single_lam on rows that the tuning has not seen, or merge some groups."
        )


def warn_restless(problem: Problem, status: Host, restless: Host, reml: bool) -> None:
    if not status.any():
        return
    names = problem.response.names or range(problem.targets)
    failed = listed(names[t] for t in np.flatnonzero(status))
    warn(
        f"The tuning did not converge{f' for target {failed}' * problem.response.many}"
        + (". " if reml else ": the result is no worse than the best single λ. ")
        + "The search had not come to rest when its steps ran out. " * bool(restless.any())
        + causes(problem, status[~restless]),
        ConvergenceWarning,
    )
