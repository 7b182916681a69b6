"""How a job spends its memory, worked out from its shape alone, before any data is read."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from jaxreg.data.hosts import Split
from jaxreg.data.kinds import entries, is_streamed
from jaxreg.runtime.threads import cpu_threads

SHARE = 0.6  # of the free memory, unless `memory` says otherwise
SCRATCH = 1 << 29  # Larger batches of lanes are no faster.
# A Gram matrix or kernel, its factors and LAPACK's workspace come to so many square matrices.
SQUARES = 12
# The float64 numbers that a fit keeps for each row and feature, and that each fold adds per row.
PER_ROW, PER_FEATURE, FOLD_PER_ROW = 12, 16, 4
# A lane on the matrix-free route keeps so many numbers for each class of each row and feature.
LANE_PER_ROW, LANE_PER_FEATURE = 6, 20
# An X with fewer numbers than this repays neither threads nor a device.
SMALL = 5e4


class Budget(NamedTuple):
    """All in bytes, for one process."""

    memory: float
    scratch: float  # for one batch of lanes, with its blocks
    squares: float  # what the job would need in order to factorise
    spare_squares: int  # how many more square matrices there is room for
    matrix_free: bool
    compressed: bool  # whether the blocks of X are sparse
    copies: float  # for copies of all of X's blocks, of which this process keeps its share
    matrices: float  # for the Hessians and their stand-ins
    streamed: bool  # whether each pass reads X from its storage
    threads: int  # each with its own scratch and square matrices

    @property
    def room(self) -> float:
        """How many numbers one block may hold."""
        return self.scratch / 8 / 12

    def has_room_for_care(self, shape: tuple[int, int]) -> bool:
        return not self.matrix_free and careful_bytes(shape) <= self.memory

    def require(self, needed: float, what: str, remedy: str) -> None:
        if needed > self.memory:
            raise ValueError(
                f"{what} needs {amount(needed, up=True)}, but the budget is {amount(self.memory)}. "
                f"Raise memory= (no more than is free will be used), {remedy}."
            )


def careful_bytes(shape: tuple[int, int]) -> float:
    """What the orthogonal factorisations of the careful route need."""
    return 8 * 8 * min(shape) * shape[1]


def amount(size: float, up: bool = False) -> str:
    """With `up`, never less than `size`, so that it can be given as the budget."""
    unit, scale = next(
        pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("bytes", 0)) if size >= pair[1]
    )
    if not scale:
        return f"{np.ceil(size):.0f} {unit}"
    return f"{np.ceil(10 * size / scale) / 10 if up else size / scale:,.1f} {unit}"


def free_memory() -> float:
    """What this process may still take of the host's memory, under any cap on it."""
    process = psutil.Process()
    used, free = process.memory_info(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        free += [limit - used.vms] if limit != psutil.RLIM_INFINITY else []
        free += [cap - used.rss for cap in _container_caps()]
    return max(min(free), 0)


def _container_caps() -> list[int]:
    """The memory limits of this process's control groups and their parents, in either version."""
    caps = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = Path(f"/sys/fs/cgroup/{controllers}{folder}", name)
            if file.exists() and (cap := file.read_text().strip()).isdigit():
                caps.append(int(cap))
    return caps


def available(memory: float | None, devices: Any) -> float:
    """The budget: `memory` if that much is free, and by default a share of what is."""
    free = free_memory()
    reports = [device.memory_stats() for device in devices or ()]
    if reports and all(report and "bytes_limit" in report for report in reports):
        free = min(free, sum(report["bytes_limit"] - report["bytes_in_use"] for report in reports))
    return SHARE * free if memory is None else min(memory, 0.9 * free)


def check_result(size: float, what: str, remedy: str) -> None:
    """Results lie outside the budget, but must still fit the machine."""
    if size > 1e7 and size > (free := 0.9 * free_memory()):
        raise ValueError(f"{what} would take {amount(size)}, but {amount(free)} is free. {remedy}")


def plan(X: Any, classes: int, memory: float, factorise: bool = False) -> Budget:
    """With `factorise`, sparse data gets a Gram matrix or kernel even where that is slower."""
    (m, n), stored = X.shape, entries(X)
    side = min(m, n + 1)
    share = np.diff(X.starts).max() / m if isinstance(X, Split) else 1
    fixed = 8 * (PER_ROW * m + PER_FEATURE * n)
    least = 8 * (FOLD_PER_ROW * m + classes * LANE_PER_FEATURE * n) * 2
    square = 8 * side**2
    squares = fixed + least + SQUARES * square

    # A product with a sparse entry costs as much as tens of dense ones, and thousands are taken.
    worthwhile = factorise or stored is None or m * n * side <= 1e6 * (stored + n)
    matrix_free = squares > memory or not worthwhile
    compressed = matrix_free and stored is not None
    lane = 8 * classes * (LANE_PER_FEATURE * n + LANE_PER_ROW * m) * matrix_free
    fixed += 64 * share * (stored or 0) if compressed else 0 if matrix_free else SQUARES * square
    spare = memory - fixed

    copy = share * m * (n + 1) * (not compressed)
    fits = [size for size in (12, 8, 4) if size * copy <= spare - min(SCRATCH, spare / 2)]
    # Float32 serves a search, and float64 the proofs. A sparse X is made dense block by block.
    copies = max(fits, default=0) * copy * (stored is None)
    spare -= copies
    scratch = min(spare, max(SCRATCH, 8 * 8 * FOLD_PER_ROW * m * 4, 24 * lane))
    spare_squares = int(min((spare - scratch) / square, 6))
    spare -= scratch + spare_squares * square
    spare_threads = int(spare / (SCRATCH + SQUARES * square * (not matrix_free)))
    threads = min(cpu_threads(), 1 + spare_threads) if m * n * classes > SMALL else 1
    matrices = SQUARES / 2 * square * (not matrix_free) + min(spare / 4, 16 * SCRATCH)
    budget = Budget(
        memory,
        scratch,
        squares,
        spare_squares,
        matrix_free,
        compressed,
        copies / share + compressed,
        matrices,
        is_streamed(X) and not copies,
        threads,
    )
    budget.require(
        min(fixed + max(least, lane), squares if matrix_free and worthwhile else np.inf),
        f"A fit of {m:,} rows × {n:,} features",
        "or use fewer rows or features"
        + f". With {amount(squares, up=True)} it can factorise X, which is much faster"
        * (worthwhile and squares < 100 * memory),
    )
    return budget
