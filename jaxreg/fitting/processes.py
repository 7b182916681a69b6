"""On `jax.distributed`, check that the processes mean one problem, and agree on how to solve it."""

import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.design.hosts import Hosts
from jaxreg.design.kinds import Split, entries, is_array, is_on_device, is_streamed
from jaxreg.design.link import Link
from jaxreg.design.placement import devices_for, working_devices
from jaxreg.fitting import inputs
from jaxreg.fitting.conversion import converted
from jaxreg.fitting.frames import is_in_time
from jaxreg.fitting.memory import Memory, available
from jaxreg.model.families import WITH_PARAMETERS
from jaxreg.runtime.threads import cpu_threads

BY_ROW = ("y", "sample_weight", "offset", "groups", "cv")
ABSENT = "not given"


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


def pooled(link: Link, arguments: dict[str, Any]) -> dict[str, Any]:
    """The same arguments, with an X that knows of the other processes' rows."""
    devices = devices_for(arguments["X"], inputs.as_devices(arguments.get("devices")))
    devices = working_devices(devices, None, False)
    own = available(inputs.as_bytes(arguments.get("memory")))
    X, names, encoding, own, _ = converted(arguments, own, link.collect)
    shares = list(map(Share._make, link.collect(_share(X, names, own, devices, arguments))))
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
    whole = Split(
        X,
        Hosts(rows, link),
        names,
        encoding,
        total,
        any(streamed),
        all(arrays),
        all(placed),
        least,
        min(threads),
        all(timed),
    )
    return arguments | {"X": whole}


def _share(
    X: Any, names: inputs.Names, memory: Memory, devices: Any, arguments: dict[str, Any]
) -> Share:
    common = {
        "X's columns": X.shape[1],
        "X's columns' names": names and list(map(str, names)),
        "whether X is sparse": entries(X) is None,
        "X's dtype": str(np.dtype(X.dtype)),
        "whether they use devices": bool(devices),
    }
    for name, value in arguments.items():
        if name in BY_ROW and _has_rows(name, value):
            array = inputs.check_rows(name, inputs.as_array(name, value), X.shape[0], 2)
            kind = "numbers" if array.dtype.kind in "biuf" else "labels that are not numbers"
            common[name] = kind + "".join(f" in {count} columns" for count in array.shape[1:])
        elif name not in ("X", "memory", "devices"):
            common[name] = _fingerprint(value)
    return Share(
        X.shape[0],
        entries(X),
        is_streamed(X),
        is_array(X),
        is_on_device(X),
        memory,
        cpu_threads(),
        is_in_time(arguments["X"]) or is_in_time(arguments.get("y")),
        common,
    )


def _has_rows(name: str, value: Any) -> bool:
    if isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        return False
    return name != "cv" or not inputs.lists_pairs(value)


def _fingerprint(value: Any) -> Any:
    """Values that can be compared across processes. Of a function or object, only the type."""
    if type(value) in WITH_PARAMETERS.values():
        return repr(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {repr(key): _fingerprint(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fingerprint(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    return float(value) if isinstance(value, numbers.Real | Decimal) else type(value).__name__
