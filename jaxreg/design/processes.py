"""On `jax.distributed`, check that the processes mean one problem, and agree on how to solve it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxreg.design.hosts import Hosts
from jaxreg.design.kinds import Split, entries, is_array, is_on_device, is_streamed
from jaxreg.design.link import Link
from jaxreg.design.memory import Memory, explaining_exhaustion, retried_smaller
from jaxreg.design.placement import own_layout, working_devices
from jaxreg.design.threads import cpu_threads
from jaxreg.design.workspace import Wishes
from jaxreg.runtime.interrupts import watching_interrupts
from jaxreg.runtime.programs import float64

ABSENT = "not given"
T = TypeVar("T")


class Share(NamedTuple):
    """What one process tells the others."""

    rows: int
    entries: int | None
    streamed: bool
    array: bool
    on_device: bool
    memory: Memory
    threads: int
    in_time: bool
    common: dict[str, Any]  # what must be the same in every process


def link_for(devices: Any) -> Link | None:
    """None for a fit of this process's own."""
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return None
    local = isinstance(devices, Sequence) and set(devices) <= set(jax.local_devices())
    return None if local else Link(jax.process_index())


@contextmanager
def fitting_scope() -> Iterator[None]:
    """JAX in float64, with the fit's own layout."""
    with watching_interrupts(), float64(), own_layout(), explaining_exhaustion():
        yield


def run_call(call: Callable[[Link | None], T], devices: Any, repeatable: bool) -> T:
    """With the link to any other processes. Alone, a call that exhausts a card starts again."""
    link = link_for(devices)
    if link is None:
        return retried_smaller(lambda: call(None)) if repeatable else call(None)
    with link.shared_fate():
        return call(link)


def joined(link: Link, wishes: Wishes, table: Any, common: dict[str, Any]) -> Split:
    """An X that knows of the other processes' rows, if all agree on what is `common`.

    `table` has this process's converted X, with its names, encoding, memory and order.
    """
    X = table.X
    common = common | {
        "X's columns": X.shape[1],
        "X's columns' names": table.names and list(map(str, table.names)),
        "whether X is sparse": entries(X) is None,
        "X's dtype": str(np.dtype(X.dtype)),
        "whether they use devices": bool(working_devices(wishes.devices, None, False)),
    }
    kinds = entries(X), is_streamed(X), is_array(X), is_on_device(X)
    share = Share(X.shape[0], *kinds, table.memory, cpu_threads(), table.in_time, common)
    shares = list(map(Share._make, link.collect(share)))
    rows, stored, streamed, arrays, placed, memory, threads, timed, (first, *others) = zip(
        *shares, strict=True
    )
    for process, common in enumerate(others, 1):
        for name in sorted(common.keys() | first.keys()):
            if (ours := first.get(name, ABSENT)) != (theirs := common.get(name, ABSENT)):
                if type(ours) is type(theirs) is list and len(ours) == len(theirs):
                    ours, theirs = next(p for p in zip(ours, theirs, strict=True) if p[0] != p[1])
                raise ValueError(
                    f"Processes 0 and {process} differ in {name}: {ours!s:.80} against "
                    f"{theirs!s:.80}. They must agree."
                )
    total = None if stored[0] is None else sum(stored)
    least = Memory(*np.min(memory, axis=0).tolist())
    return Split(
        X,
        Hosts(rows, link),
        table.names,
        table.encoding,
        total,
        any(streamed),
        all(arrays),
        all(placed),
        least,
        min(threads),
        all(timed),
    )
