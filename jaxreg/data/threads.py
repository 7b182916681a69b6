"""Independent tasks side by side on a CPU.

XLA and BLAS split each operation over the cores, which then wait for each other much of the time.
A whole task for each core is faster.
"""

import contextvars
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import jax
from threadpoolctl import ThreadpoolController

from jaxreg.data.arrays import slices

T = TypeVar("T")

# Each thread holds its own temporaries.
MOST_THREADS = 8
# BLAS has one setting for the process. Two fits that changed it at once could not both restore it.
_SETTING = threading.Lock()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


def cpu_threads() -> int:
    """As many as BLAS may use, since users and job schedulers already limit that."""
    with _SETTING:
        return min(_blas_threads(), MOST_THREADS) if jax.default_backend() == "cpu" else 1


def shares(count: int, threads: int) -> list[slice]:
    """A run of so many items for each thread."""
    return slices(count, max(-(-count // threads), 1))


def side_by_side(tasks: Iterable[Callable[[], T]], threads: int) -> list[T]:
    """The tasks' results, in order.

    No task may factorise a batch of matrices. jaxlib blocks one of XLA's threads until the others
    have done that, so several such programs at once can deadlock.
    """
    tasks = list(tasks)
    threads = min(threads, len(tasks))
    if threads < 2:
        return [task() for task in tasks]
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(task: Callable[[], T]) -> T:
        with jax.enable_x64(x64), jax.default_device(device):  # Each thread has its own settings.
            return jax.block_until_ready(task())

    with _SETTING, _blas().limit(limits=max(_blas_threads() // threads, 1)):
        with ThreadPoolExecutor(threads) as pool:
            futures = [pool.submit(contextvars.copy_context().run, run, task) for task in tasks]
        return [future.result() for future in futures]
