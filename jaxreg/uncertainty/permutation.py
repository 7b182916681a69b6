"""`permutation_test`. A permutation of y is one more target, so they are solved together."""

from typing import Any, Unpack

import numpy as np

from jaxreg.design.memory import check_result
from jaxreg.engine.grid import default_grid
from jaxreg.engine.solvers import causes, warn_deficient
from jaxreg.engine.status import Status
from jaxreg.inputs.checks import as_lams
from jaxreg.inputs.options import Options, fitting_function, whole_number
from jaxreg.inputs.preparation import prepared
from jaxreg.results import plain
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import ConvergenceWarning, warn
from jaxreg.runtime.sizes import even, slices
from jaxreg.selection.choice import check_losses, check_scores, choose
from jaxreg.selection.leave_one_out import MOST_FITS
from jaxreg.selection.metric import read_metric
from jaxreg.selection.splits import count_of
from jaxreg.uncertainty.results import PermutationTest
from jaxreg.uncertainty.shuffles import Shuffles

# Scores this close, relatively, may be those of the same data, and count as equal.
TIE = 1e-6


@fitting_function
def permutation_test(
    X: Any,
    y: Any,
    lams: Any = None,
    *,
    permutations: int = 1000,
    cv: Any = 5,
    groups: Any = None,
    seed: int = 0,
    metric: Any = None,
    permute: str | None = None,
    **options: Unpack[Options],
) -> PermutationTest:
    """Test whether X predicts y better than chance, choosing λ again for every permutation.

    A row's targets, weight and offset are shuffled together, against X.

    Args:
        lams: By default a grid from the data. It is the same for every permutation.
        permutations: How many. The least p-value is 1 / (permutations + 1).
        cv, metric: As in `cross_validate`.
        groups: One label per row. Folds keep groups whole, and y moves within each group.
            Where y is constant within every group, whole groups exchange it.
        permute: "rows" shuffles them. "shifts" turns them in a circle, which keeps their
            autocorrelation. That is the default with `groups`, or where the index holds times.
        seed: For the folds and the permutations.

    <options>

    >>> import jaxreg
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> jaxreg.permutation_test(X, y, permutations=99).p_value
    0.01
    """
    count, seed = 1 + whole_number("permutations", permutations, 1), whole_number("seed", seed, 0)
    problem = prepared(X, y, options, lams=lams, folds=count_of(cv), repeats=count)
    check_result(32 * count * problem.targets, "The scores", "Use fewer permutations or targets.")
    own = None if lams is None else np.unique(as_lams("lams", lams))
    score, metric_name = read_metric(metric, problem, options)
    shuffles = Shuffles(problem, cv, groups, seed, score, permute)
    problem = shuffles.problem
    # The grid is never extended: one that suited the observed y would favour it.
    grid = default_grid(problem) if own is None else own
    scores, places, status = _best_scores(shuffles, grid, count)
    converged = status == Status.CONVERGED

    if not converged.all():
        warn(
            f"For {np.count_nonzero(~converged.all(axis=1))} of {count} orders of y, some λ did "
            f"not converge to tol={problem.tol:g}; `status` and `null_status` say which. "
            f"Such a λ is chosen only if none converged. {causes(problem, status)}",
            ConvergenceWarning,
        )
    if np.isnan(scores).any():
        warn(
            f"{np.isnan(scores).sum()} of {scores.size} scores are undefined at every λ. They are "
            "NaN, and count against significance. Use another metric, or fewer folds."
        )
    beaten = scores[1:] < scores[0] - TIE * np.abs(scores[0])
    p_value = (count - beaten.sum(axis=0)) / count
    better = scores[1:] > scores[0] + TIE * np.abs(scores[0])
    if not score and np.any(
        (p_value > 0.05) & (20 * (1 + better.sum(axis=0)) <= count) & (places[0] < len(grid) - 1)
    ):
        _warn_ties(count - 1 - (beaten | better).sum(axis=0).min(), count - 1, shuffles.permute)
    scores = scores if score else problem.reported(scores)

    setup = shuffles.observed.remembered
    if score and score.labels > 1:  # The labels share one score, and so one test.
        setup = setup._replace(many=False, target_names=None)
        status, converged = status.max(axis=1)[:, None], converged.all(axis=1)[:, None]

    def shaped(values: Host) -> Any:
        return plain(values if setup.many else values[..., 0])

    return PermutationTest(
        p_value=shaped(p_value),
        score=shaped(scores[0]),
        null_scores=shaped(scores[1:]),
        best_lam=shaped(grid[places[0]]),
        null_lams=shaped(grid[places[1:]]),
        lams=grid,
        metric=metric_name,
        converged=shaped(converged[0]),
        null_converged=shaped(converged[1:]),
        _setup=setup,
        status=shaped(status[0]),
        null_status=shaped(status[1:]),
        permute=shuffles.permute,
    )


def _warn_ties(ties: int, count: int, permute: str) -> None:
    if 20 * ties > count:
        warn(
            f"{ties} of {count} permutations give the very score of the data, so the test has "
            "little power. If X is constant within groups, pass one row for each."
            + (
                " A y that repeats in a cycle has few shifts, and so has a panel of few times. If "
                "the rows are independent, pass permute='rows'. If the panel's series are, pass "
                "them as groups."
            )
            * (permute == "shifts")
        )


def _batch_size(shuffles: Shuffles, lams: int, count: int) -> int:
    """How many shuffles' copies of y and validation curves fit in a third of the scratch."""
    problem, observed = shuffles.problem, shuffles.observed
    numbers = problem.targets * (6 * problem.hosts.most + 16 * observed.folds.size * lams)
    most = problem.room_for(numbers, 1 / 3) if shuffles.together else 1
    refits = not problem.likelihood.quadratic or problem.standardize
    if observed.by_rows and shuffles.cv == "loo" and refits:
        most = min(most, MOST_FITS // (problem.hosts.rows * problem.targets))
    return even(count, most)


def _best_scores(shuffles: Shuffles, grid: Host, count: int) -> tuple[Host, Host, Host]:
    """Each is (shuffles, targets): the best score, its place in the grid, and the status."""
    problem, size = shuffles.problem, _batch_size(shuffles, len(grid), count)
    shape = count, problem.targets
    scores, places, status = np.zeros(shape), np.zeros(shape, int), np.zeros(shape, np.int8)
    fits, deficient = shuffles.observed.folds.size * len(grid) * problem.targets, False
    with problem.tracking(count * fits):
        for chosen in slices(count, size):
            validation = shuffles.validation(range(chosen.start, chosen.stop))
            curves = validation.curves(grid)
            if chosen.start == 0:
                check_scores(validation.scorer, curves)
                check_losses(validation, grid, curves, problem.targets)
            if validation.scorer and (labels := validation.scorer.labels) > 1:
                worst = curves.status.reshape(*curves.status.shape[:2], -1, labels).max(axis=-1)
                curves = curves._replace(status=worst.repeat(labels, axis=-1))
            choice = choose(validation, curves, per_target=True)
            cost = np.take_along_axis(choice.cost, choice.best[None], axis=0)
            scores[chosen] = np.where(np.isfinite(cost), -cost, np.nan).reshape(-1, problem.targets)
            places[chosen] = choice.best.reshape(-1, problem.targets)
            status[chosen] = curves.status.max(axis=(0, 1)).reshape(-1, problem.targets)
            deficient |= bool(curves.deficient.any())
    if deficient:
        warn_deficient()
    return scores, places, status
