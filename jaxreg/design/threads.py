"""Independent tasks side by side on a CPU.

BLAS splits each operation over the cores, which then wait for each other much of the time, and its
idle threads spin against XLA's. A whole task for each core is faster.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any, TypeVar

import jax
from threadpoolctl import ThreadpoolController

from jaxreg.runtime.interrupts import uninterrupted
from jaxreg.runtime.programs import numpy_rules
from jaxreg.runtime.sizes import slices

T = TypeVar("T")

# Each thread holds its own temporaries.
MOST_THREADS = 8
# BLAS's own threads repay a factorisation of more than this size.
LARGE_FACTORISATION = 1500
_IN_TASK = contextvars.ContextVar("in_task", default=False)


class _Blas:
    """BLAS has one setting for the process, which one thread at a time lowers and restores.

    threadpoolctl lets a thread own the setting until its `with` ends, and ignores the others.
    """

    def __init__(self) -> None:
        self.lock, self.lowered_from = threading.Lock(), 0

    @cached_property
    def libraries(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    def threads(self) -> int:
        """The caller's setting."""
        counts = (library.num_threads for library in self.libraries.lib_controllers)
        return self.lowered_from or min(counts, default=0) or _unseen_threads()


def _unseen_threads() -> int:
    """For a BLAS that threadpoolctl cannot ask, such as Apple's Accelerate."""
    limits = (os.environ.get(name, "") for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([cores or 1, *(int(limit) for limit in limits if limit.isdigit())]), 1)


_BLAS = _Blas()


@cache
def _pool() -> ThreadPoolExecutor:
    """With room for each task to read ahead."""
    return ThreadPoolExecutor(2 * MOST_THREADS, "jaxreg")


if hasattr(os, "register_at_fork"):  # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def cpu_threads() -> int:
    """As many as BLAS may use, since users and job schedulers already limit that."""
    with _BLAS.lock:
        return min(_BLAS.threads(), MOST_THREADS)


@contextmanager
def serial_blas() -> Iterator[None]:
    """Within another, on any thread, it leaves the setting to that one."""
    blas = _BLAS
    if blas.lowered_from:
        yield
        return
    limit = ExitStack()
    try:
        with uninterrupted(), blas.lock:
            if not blas.lowered_from:
                limit.callback(setattr, blas, "lowered_from", 0)
                blas.lowered_from = blas.threads()
                # A limit of 1 may be another thread's, and would then be restored after its end.
                if blas.lowered_from > 1:
                    limit.enter_context(blas.libraries.limit(limits=1))
        yield
    finally:
        with uninterrupted(), blas.lock:
            limit.close()


def scipy_lapack(size: int) -> AbstractContextManager[None]:
    """Around SciPy's work on a matrix of this size.

    SciPy's wheels have a BLAS of their own. Once woken, its threads spin against NumPy's.
    """
    return nullcontext() if size > LARGE_FACTORISATION else serial_blas()


def shares(count: int, threads: int) -> list[slice]:
    """A run of so many items for each thread."""
    return slices(count, max(-(-count // threads), 1))


def ahead(function: Callable[[], T]) -> Callable[[], T]:
    """Start it now, and get what gives its result. If the pool is busy, that runs it."""
    future = _pool().submit(function)
    return lambda: function() if future.cancel() else future.result()


def side_by_side(function: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
    """`function` of each item, in order. Each thread takes a run of them."""
    items = list(items)
    if min(threads, len(items)) < 2 or _IN_TASK.get():
        return list(map(function, items))
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(share: slice) -> list[T]:
        _IN_TASK.set(True)
        # Each thread has its own settings.
        with jax.enable_x64(x64), jax.default_device(device), numpy_rules():
            return list(map(function, items[share]))

    own, *others = shares(len(items), threads)
    with serial_blas():
        futures = [_pool().submit(contextvars.copy_context().run, run, share) for share in others]
        try:
            found = contextvars.copy_context().run(run, own)
        finally:
            wait(futures)
    return found + [result for future in futures for result in future.result()]
