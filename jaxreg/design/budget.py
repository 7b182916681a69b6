"""How a job spends its memory, worked out from its shape alone, before any data is read."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.design.kinds import Split, entries, hosts_of, is_array, is_on_device, is_streamed
from jaxreg.design.memory import Memory, amount
from jaxreg.design.placement import ENTRY
from jaxreg.design.route import ROUTE, either
from jaxreg.design.threads import cpu_threads

SCRATCH = 1 << 29  # On a CPU, larger batches of lanes are no faster.
# A Gram matrix or kernel, its factors and their workspace come to so many square matrices.
SQUARES = 12
# What a stored entry of a sparse X takes, in both precisions and with its squares.
PER_ENTRY = 64
# The float64 numbers that a fit keeps for each row and feature, and that each fold adds per row.
PER_ROW, PER_FEATURE, FOLD_PER_ROW = 12, 16, 4
# A lane keeps so many numbers for each class of each row and feature.
LANE_PER_ROW, LANE_PER_FEATURE = 6, 30
# A lane with matrices keeps those of only so many rows at a time. The matrices take so many numbers
# for each class of each row.
PIECE_ROWS, CLASS_PER_ROW = 512, 2
# The matrix-free route takes about so many products with each stored entry.
PRODUCTS = 25_000
# What a thread's tiles and other temporaries take.
THREAD = 1 << 25
# An X with fewer numbers than this repays no threads.
SMALL = 5e4
# With more than so many classes, of fewer than so many rows each, a refusal asks what y is.
MANY_CLASSES, FEW_ROWS = 100, 50


class Budget(NamedTuple):
    """All in bytes, for one process."""

    memory: Memory
    least: float  # what the job cannot do without, on the host
    scratch: float  # for one batch of lanes, with its blocks
    squares: Memory  # what the job would need in order to factorise
    spare_squares: int  # how many more square matrices there is room for
    matrix_free: bool
    compressed: bool  # whether the blocks of X are sparse
    resident: bool  # whether X moves to the devices whole
    copies: float  # for copies of X's blocks
    matrices: float  # for the Hessians and their stand-ins
    streamed: bool  # whether each pass reads X from its storage
    threads: int  # each with its own square matrices, and its share of the scratch
    room: float  # how many numbers one block may hold

    @property
    def without_hessians(self) -> float:
        """How many times the scratch a batch may take, where their room is not needed."""
        return 1 + min(self.matrices / self.scratch, 1)

    def room_for(self, numbers: float, share: float = 1) -> float:
        """How many items of so many float64 numbers fit in this share of the scratch."""
        return share * self.scratch / (8 * numbers)

    def squares_that_fit(self, side: int, share: float) -> float:
        """How many square matrices may be kept, in this share of the scratch and what is spare."""
        return self.room_for(side**2, share) + self.spare_squares

    def for_matrices(self, share: float) -> float:
        """The bytes for the Hessians and preconditioners of lanes that have this share."""
        return share * self.scratch / 4 + self.matrices

    def for_moments(self, side: int) -> float:
        """The numbers that may be kept by a job that makes no passes, and so needs no copy of X."""
        return (self.scratch / 2 + self.copies + self.matrices) / 8 + self.spare_squares * side**2

    def kernels_that_fit(self, rows: int, side: int) -> float:
        """How many matrices of this side may be kept by a job that decomposes no kernel."""
        spare = self.memory.host - self.squares.host + SQUARES * 8 * rows**2
        return (min(spare, self.memory.card) - self.copies - self.scratch / 2) / (8 * side**2)

    def lanes_that_fit(self, rows: int, classes: int, width: int, leading: float) -> float:
        """How many may be stepped together, with so many `leading` columns of a matrix each."""
        rows = rows if self.matrix_free else min(rows, PIECE_ROWS)
        lane = (LANE_PER_FEATURE + 3 * leading) * width + LANE_PER_ROW * rows
        return self.room_for(classes * lane, 1 / 3)

    def folds_that_fit(self, rows: int, share: float, beside: float = 0) -> float:
        """How many may keep their weights on the rows, and so many more numbers `beside`."""
        return self.room_for(FOLD_PER_ROW * rows + beside, share)

    def require_beside(self, size: float, what: str, remedy: str) -> None:
        """Refuse unless so many bytes fit beside what the job cannot do without."""
        self.memory.require(self.least + size, what, remedy)

    def has_room_for_care(self, rows: int, shape: tuple[int, int], free: int) -> bool:
        """For orthogonal axes, or on the matrix-free route for so many orthogonal free columns."""
        if self.matrix_free:
            return free > 1 and 8 * 4 * (rows + 2 * free) * free <= self.scratch
        return careful_bytes(shape) <= self.memory.host


def is_sparse_enough(stored: float, m: int, n: int) -> bool:
    """Whether products with so many entries are faster than dense ones. A row counts as two."""
    return ENTRY * (stored + 2 * m) < m * n


def kernel_bytes(rows: int) -> float:
    """What a caller's kernel and its decomposition need."""
    return (SQUARES + 1) * 8 * rows**2


def careful_bytes(shape: tuple[int, int]) -> float:
    """What the orthogonal factorisations of the careful route need."""
    return 8 * 8 * min(shape) * shape[1]


def plan(
    X: Any, classes: int, memory: Memory, factorise: bool = False, on_host: bool = True
) -> Budget:
    """With `factorise`, sparse data gets a Gram matrix or kernel even where that is slower."""
    (m, n), stored, rows = X.shape, entries(X), hosts_of(X).most
    side, has_card = min(m, n + 1), memory.card < np.inf
    fixed = 8 * (PER_ROW * rows + PER_FEATURE * n)
    least = 8 * (2 * FOLD_PER_ROW * rows + classes * (LANE_PER_FEATURE + 10) * n)
    least += 8 * (classes - 1) * (CLASS_PER_ROW * rows + LANE_PER_ROW * min(rows, PIECE_ROWS))
    square = 8 * side**2
    # A kernel reads a sparse X by columns, from a copy.
    factorising = SQUARES * square + 12 * rows / m * (stored or 0) * (m <= n)
    squares = Memory(fixed + least + factorising, least + SQUARES * square)

    worthwhile = factorise or stored is None or m * n * side <= PRODUCTS * ENTRY * (stored + n)
    matrix_free = squares.host > memory.host or squares.card > memory.card or not worthwhile
    matrix_free = either((route := ROUTE.get()).matrix_free, matrix_free)
    compressed = stored is not None and matrix_free
    if stored is not None and on_host and not matrix_free:
        # Without room for dense copies, each pass would have to make them.
        cramped = squares.host + 12 * rows * n + SCRATCH > memory.host and 4 * stored < m * n
        compressed = either(route.compressed, cramped or is_sparse_enough(stored, m, n))
        compressed &= squares.host + PER_ENTRY * rows / m * stored <= memory.host
    lane = 8 * classes * (LANE_PER_FEATURE * n + LANE_PER_ROW * rows) * matrix_free
    of_entries = PER_ENTRY * rows / m * (stored or 0) * compressed
    fixed += of_entries + factorising * (not matrix_free)
    fixed_on_card = of_entries + SQUARES * square * (not matrix_free)
    spare, on_card = memory.host - fixed, memory.card - fixed_on_card

    # X and its copies take what a batch of lanes leaves, in the place where the products run.
    batch = on_card / 4 if has_card else SCRATCH
    left = on_card - batch if has_card else spare - min(batch, spare / 2)
    whole = rows * n * np.dtype(X.dtype).itemsize * (not (compressed or is_on_device(X)))
    resident = not on_host and whole <= left and is_array(X) and route.copies
    # Float32 serves a search, and float64 the proofs.
    copy = rows * (n + 1) * (not compressed)
    fits = [size * copy for size in (12, 8, 4) if size * copy <= left - resident * whole]
    copies = max(fits, default=0) * route.copies
    spare -= 0 if has_card else resident * whole + copies
    on_card -= resident * whole + copies
    scratch = min(spare, on_card, max(batch, 8 * 8 * FOLD_PER_ROW * rows * 4, 24 * lane))
    spare_squares = int(min((min(spare, on_card) - scratch) / square, 6))
    spare -= scratch + spare_squares * square
    spare_threads = int((spare + scratch / 4) / (THREAD + SQUARES * square * (not matrix_free)))
    most = X.threads if isinstance(X, Split) else cpu_threads()
    large = either(route.large, m * n * classes > SMALL)
    threads = min(most, 1 + spare_threads) if large and not has_card else 1
    spare = min(spare, on_card - scratch)
    matrices = SQUARES / 2 * square * (not matrix_free) + min(spare / 4, 16 * SCRATCH)
    needed = np.array([fixed, fixed_on_card]) + max(least, lane)
    needed = np.minimum(needed, squares[:2]) if matrix_free and worthwhile else needed
    budget = Budget(
        memory,
        needed[0],
        scratch,
        squares,
        spare_squares,
        matrix_free,
        compressed,
        resident,
        copies + compressed,
        matrices,
        is_streamed(X) and not (copies or resident),
        threads,
        route.block_rows * n if route.block_rows else scratch / 8 / 12 / threads,
    )
    what, remedy = f"A fit of {m:,} rows × {n:,} features", "or use fewer rows or features"
    if classes > 1:
        what, remedy = f"{what} × {classes:,} classes", "or use fewer rows, features or classes"
    if classes > max(m / FEW_ROWS, MANY_CLASSES):
        remedy += ". With so many classes, y may be an id or a quantity, and not a class label"
    elif worthwhile and needed[0] < squares.host < 100 * memory.host:
        size = amount(squares.host + memory.taken, up=True)
        remedy += f". With {size} it can factorise X, which is much faster"
    memory.require(needed[0], what, remedy, needed[1])
    return budget
