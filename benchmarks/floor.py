"""The arithmetic that no method avoids: over the matrix-product rate, the floor in seconds."""

from benchmarks.problem import Problem

# Tridiagonalising takes 4/3·d³, divide and conquer about 4/3·d³, and transforming back 2·d³.
EIGH = 14 / 3


def floor_flops(problem: Problem) -> float:
    """Linear: the Gram matrix, its factorisations and the held-out predictions.

    Other families: one gradient of every lane, which is X·Θ and Xᵀ·R on all rows.
    """
    rows, features = problem.X.shape
    columns = len(problem.lams) * problem.outputs
    splits = [] if problem.folds is None else problem.splits()
    if problem.family != "linear":
        return 4.0 * problem.X.size * columns * (len(splits) + 1)
    side = min(rows, features)
    gram = rows * features * side  # Half a general product, by symmetry.
    sides = [side, *(min(len(train), features) for train, _ in splits)]
    predictions = sum(len(test) * min(len(train), features) for train, test in splits)
    return gram + EIGH * sum(d**3 for d in sides) + 2.0 * (predictions or rows * side) * columns
