"""How much memory the host and the cards have, and what to say when it runs out."""

import gc
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import psutil

from jaxreg.design.placement import is_card

SHARE = 0.6  # of the free memory, unless `memory` says otherwise
RECENT = 0.05  # seconds
# A card whose allocator reports nothing is taken to have so many bytes.
UNKNOWN = 16e9
# A call that exhausts a card starts again with these parts of the card's budget.
SHRINKAGES, SHRUNK = (1, 4, 16), ContextVar("shrunk", default=1)
PROCESS, GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")

T = TypeVar("T")


class Memory(NamedTuple):
    """The bytes that one process may use."""

    host: float
    card: float  # of all its cards, or infinite where the devices use the host's
    taken: float = 0  # what converting the input has already taken from `host`

    def require(self, needed: float, what: str, remedy: str, on_card: float = 0) -> None:
        place, has = "", self.host + self.taken
        if (needed := needed + self.taken) <= has:
            needed, place, has = on_card, " on the card", self.card
            remedy += ". devices=jax.devices('cpu') leaves the card out"
        if needed > has:
            raise ValueError(
                f"{what} needs {amount(needed, up=True)}{place}, but the budget is {amount(has)}. "
                f"Raise memory= (no more than is free will be used), {remedy}."
            )

    def less(self, size: float, what: str, remedy: str) -> "Memory":
        """What is left after a copy of this size, if there is room for it."""
        self.require(size, what, remedy)
        return Memory(self.host - size, self.card, self.taken + size)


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
        # The kernel reclaims pages of files, such as a memory map's, before it enforces a cap.
        if caps := _container_caps():
            free.append(min(caps) - (used.rss - used.shared + _shared_memory()))
    return max(min(free), 0)


def _text(file: Path) -> str:
    """Empty if the system lacks the file, or hides it."""
    try:
        return file.read_text()
    except OSError:
        return ""


def _shared_memory() -> int:
    """The resident pages that count as a file's, but have no disk to go back to."""
    found = re.search(r"RssShmem:\s+(\d+)", _text(PROCESS / "status"))
    return 1024 * int(found[1]) if found else 0


def _container_caps() -> list[int]:
    """The memory limits of this process's control groups and their parents, in either version."""
    caps = []
    for line in _text(PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = Path(f"{GROUPS}/{controllers}{folder}", name)
            if (cap := _text(file).strip()).isdigit():
                caps.append(int(cap))
    return caps


def free_on_cards(devices: Any) -> float:
    """What is left of the pools that JAX has reserved. They get equal shares of the rows."""
    if not is_card(devices[0]):
        return np.inf
    reports = (device.memory_stats() or {} for device in devices)
    return len(devices) * min(
        r.get("bytes_limit", UNKNOWN) - r.get("bytes_in_use", 0) for r in reports
    )


@lru_cache(1)
def _free_at(moment: int) -> float:
    return free_memory()


def _allowed(memory: float | None, free: float) -> float:
    """`memory` if that much is free, and by default a share of what is."""
    return SHARE * free if memory is None or free == np.inf else min(memory, 0.9 * free)


def available(memory: float | None, small: bool = False) -> Memory:
    """The host's. Asking takes as long as a `small` fit, so a loop of them shares answers."""
    free = _free_at(int(time.monotonic() / RECENT)) if small else free_memory()
    return Memory(_allowed(memory, free), np.inf)


def on_cards(memory: float | None, devices: Any) -> float:
    """The cards' budget. It is smaller for a call that has already exhausted them."""
    return _allowed(memory, free_on_cards(devices)) / SHRUNK.get()


def check_result(size: float, what: str, remedy: str) -> None:
    """Results lie outside the budget, but must still fit the machine."""
    if size > 1e7 and size > (free := 0.9 * free_memory()):
        raise ValueError(f"{what} would take {amount(size)}, but {amount(free)} is free. {remedy}")


def _exhausted(error: Exception) -> bool:
    return str(error).startswith("RESOURCE_EXHAUSTED")


def retried_smaller(call: Callable[[], T]) -> T:
    """A card's pool is a share of its total, which other programs may have taken in part."""
    for shrinkage in SHRINKAGES[:-1]:
        try:
            return _shrunk(call, shrinkage)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not _exhausted(error):
                raise
        gc.collect()  # The failed call's arrays refer to each other.
    return _shrunk(call, SHRINKAGES[-1])


def _shrunk(call: Callable[[], T], shrinkage: int) -> T:
    token = SHRUNK.set(shrinkage)
    try:
        return call()
    finally:
        SHRUNK.reset(token)


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """The budget is an estimate, and another program may take what was free."""
    remedy = "Pass a smaller memory= in bytes, so that the work goes in smaller batches"
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"The host ran out of memory. {remedy}. {error}") from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _exhausted(error):
            raise
        raise MemoryError(
            f"The device ran out of memory. {remedy}, or devices=jax.devices('cpu'). If other "
            "processes share the card, start each with XLA_PYTHON_CLIENT_PREALLOCATE=false."
        ) from error
