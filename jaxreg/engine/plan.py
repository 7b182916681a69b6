"""How some problems are to be solved. It is chosen once, from their shapes."""

from typing import NamedTuple

import numpy as np

from jaxreg.design.passes import Data
from jaxreg.design.placement import ROW_WORK
from jaxreg.design.route import Route, either
from jaxreg.engine.lanes import Loss
from jaxreg.model.families import Likelihood
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.programs import TILE, Tile

# The preconditioner's exact block has so many axes, or all of up to so many classes × columns.
LEADING, NARROW, NARROW_SPARSE = 16, 64, 256
# The preconditioner takes so many rows for each column, and a quick bound so many.
ROWS_PER_COLUMN, PROOF_ROWS_PER_COLUMN = 200, 8
# Newton's steps factorise a Hessian of up to so many classes × columns.
EXACT_SIZE = 1024
# Lanes start with them if their Hessians have at most the first size, and take the second number of
# multiplications in all. That costs little more than the calls from Python do.
SMALL_SIZE, SMALL_WORK = 150, 2e7
# L-BFGS gets the passes that a few such steps would cost, between these limits.
LEAST_PASSES, MOST_PASSES = 30, 200
# Below so many multiplications a pass, no further program repays compiling.
COMPILE_WORK = 3e7


class Plan(NamedTuple):
    compiled: bool  # whether a whole loop is one program
    rough: Data  # the rows in the axes of the search and the preconditioner
    lead: Host  # the columns of the preconditioner's exact block
    sample: float  # the preconditioner takes about so many rows,
    proof_sample: float  # and a quick bound so many
    lbfgs_passes: int  # before a lane takes Newton's steps. With 0 it starts with them.
    exact_size: int  # those factorise a Hessian of up to so many classes × columns
    room: float  # bytes for matrices
    strengths: Host | None  # each axis's variance over its penalty, if those are known


class Shape(NamedTuple):
    """All that the choices depend on."""

    rows: int
    width: int
    classes: int
    lanes: float  # about how many are solved at once
    matrix_free: bool
    route: Route

    @property
    def size(self) -> int:
        return self.classes * self.width

    def work(self, lanes: float) -> float:
        """The multiplications of a pass."""
        return self.rows * (self.width + ROW_WORK) * self.classes * lanes

    @property
    def exact_size(self) -> int:
        return EXACT_SIZE * either(self.route.exact, not self.matrix_free)

    @property
    def lbfgs_passes(self) -> int:
        if self.route.lbfgs_passes is not None:
            return self.route.lbfgs_passes
        if self.size > self.exact_size:
            return MOST_PASSES
        small = self.lanes * (self.rows + self.size) * self.size**2 <= SMALL_WORK
        if small and self.size <= SMALL_SIZE and not self.route.large:
            return 0
        return min(max(self.size, LEAST_PASSES), MOST_PASSES)

    def leading(self, sparse: bool) -> int:
        """How many columns the block takes, if none is free or mostly full."""
        if self.route.leading is not None:
            return min(self.route.leading, self.width)
        if self.size <= (NARROW_SPARSE if sparse else NARROW) and not self.matrix_free:
            return self.width
        return 1 if sparse else min(LEADING, self.width)

    def samples(self, room: float) -> tuple[float, float]:
        """The rows of the preconditioner and of a quick bound. Each copy may have so many bytes."""
        if self.route.large:
            return min(4 * self.width, self.rows), min(2 * self.width, self.rows)
        first = np.inf if self.matrix_free else ROWS_PER_COLUMN * max(self.width, NARROW)
        second = PROOF_ROWS_PER_COLUMN * min(max(self.width, 256), EXACT_SIZE)
        most = np.inf if self.matrix_free else room / 8 / self.width
        wanted = min(first, most), min(second, most)
        return tuple(rows if 3 * rows < self.rows else self.rows for rows in wanted)  # type: ignore[return-value]

    def loss(self, likelihood: Likelihood, data: Data, lanes: int) -> Loss:
        rows, most = data.rows_per_task, data.layout.room / 2
        large = either(self.route.large, self.work(lanes) >= COMPILE_WORK)
        tile = Tile.fitting(lanes, self.classes, rows, min(most, TILE if large else TILE / 2))
        return Loss(likelihood, tile._replace(double=not large))
