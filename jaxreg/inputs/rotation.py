"""A penalty matrix, as a diagonal penalty on X's columns turned to its eigenvectors."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxreg.design.design import Rotation
from jaxreg.engine.problem import Problem
from jaxreg.inputs import checks
from jaxreg.model.penalty import check_matrix, check_semidefinite, resolution
from jaxreg.runtime.arrays import EPS, Host
from jaxreg.runtime.feedback import listed
from jaxreg.runtime.sizes import row_blocks

# The most features that a penalty matrix may link together, since their block is diagonalised.
MOST_LINKED = 10_000


def as_penalty_matrix(value: Any, n: int, names: checks.Names) -> Any:
    """A copy, dense or CSR, whose shape and values have been checked. A frame goes by its names."""
    given = checks.column_names(value, "penalty_matrix") if names else None
    index = list(getattr(value, "index", ())) if given else []
    if not sparse.issparse(value):
        value = checks.as_numbers("penalty_matrix", value)
    if names and given and given != list(range(n)) and value.shape == (n, n):
        if unknown := sorted(set(given) - set(names), key=given.index):
            raise ValueError(
                f"penalty_matrix names {listed(unknown)}, but X's features are {listed(names)}. "
                "To go by position, pass its values alone."
            )
        rows = index if set(index) == set(given) else given
        places = ({name: j for j, name in enumerate(axis)} for axis in (rows, given))
        value = value[np.ix_(*([place[name] for name in names] for place in places))]
    check_matrix(value, n)
    return sparse.csr_array(value, copy=True) if sparse.issparse(value) else value.copy()


def linked(matrix: Any) -> Host:
    """A number for each feature, shared by those that the matrix ties together."""
    return connected_components(sparse.csr_array(matrix != 0), directed=False)[1]


def rotated(problem: Problem, matrix: Any) -> Problem:
    """The same model. Features that nothing links stay as they are."""
    blocks, setup = linked(matrix), problem.setup._replace(penalty_matrix=matrix)
    sizes, values = np.bincount(blocks), matrix.diagonal().astype(float)
    if sizes.max() > MOST_LINKED:
        raise ValueError(
            f"penalty_matrix links {sizes.max():,} features together, and the limit is "
            f"{MOST_LINKED:,}. Use fewer, or split them into blocks that it does not link."
        )
    check_semidefinite(values, 0)

    def factors() -> dict[str, Any]:
        each = None if problem.target_factor is None else values[:, None] * problem.target_factor
        return {"penalty_factor": values * problem.penalty_factor, "target_factor": each}

    if sizes.max() == 1:
        return replace(problem, setup=setup, **factors())
    what, remedy = (
        "Turning X to the eigenvectors of penalty_matrix",
        "or use fewer rows or features",
    )
    memory, squares = problem.budget.memory, 8 * np.sum(sizes**2.0)
    memory.require(5 * squares, what, remedy)
    memory = memory.less(8 * problem.hosts.most * len(values) + squares, what, remedy)
    design, turns, unevenness = problem.design, [], 1.0
    std = np.sqrt(problem.variance_units(design.variance))
    spread = design.spread / std
    for block in np.flatnonzero(sizes > 1):
        own = np.flatnonzero(blocks == block)
        square = matrix[own][:, own]
        found, vectors = np.linalg.eigh(
            (square.toarray() if sparse.issparse(square) else square).astype(float)
        )
        check_semidefinite(found, resolution(found, matrix.dtype))
        values[own] = np.where(found > resolution(found, np.float64), found, 0)
        turns.append((own, vectors))
        # An error of some size in the new features may be so many times that in one of X's norms.
        for unit in (spread[own], 1 / std[own]):
            if (unit := unit[unit > 0]).size:
                unevenness = max(unevenness, unit.max() / unit.min())
    rotation = Rotation(turns, design.centre, std)
    return replace(
        problem,
        workspace=problem.workspace.holding(_turned(problem, rotation, spread), memory),
        standardized=False,
        setup=setup._replace(feature_std=np.sqrt(design.variance) if problem.standardize else None),
        rotation=rotation,
        strictness=unevenness,
        **factors(),
    )


def _turned(problem: Problem, rotation: Rotation, spread: Host) -> Host:
    X = np.empty((problem.rows, len(spread)))
    for rows in row_blocks(np.arange(problem.rows), len(spread)):
        X[rows] = rotation.turn((problem.design.layout.read(rows) - rotation.centre) / rotation.std)
    # Along a direction in which X does not vary, what is left is rounding, and must not be fitted.
    noise, kept = spread.copy(), problem.weight > 0
    for own, vectors in rotation.turns:
        noise[own] = (spread + np.abs(rotation.centre / rotation.std))[own] @ np.abs(vectors)
    high, low = (
        problem.hosts.max(np.max(sign * X, axis=0, where=kept[:, None], initial=-np.inf))
        for sign in (1, -1)
    )
    flat = np.flatnonzero(high + low <= 64 * EPS * noise)
    X[np.ix_(kept, flat)] = high[flat] * problem.fit_intercept if len(flat) else 0
    return X
