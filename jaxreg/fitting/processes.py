"""On `jax.distributed`, turn each process's own rows into one problem that all of them solve."""

import numbers
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.data.hosts import Split, gather, pack
from jaxreg.data.kinds import entries, is_streamed, working_devices
from jaxreg.fitting import inputs
from jaxreg.fitting.budget import available

BY_ROW = ("y", "sample_weight", "offset", "groups", "cv")


class Share(NamedTuple):
    """What one process tells the others."""

    rows: int
    entries: int | None
    streamed: bool
    memory: float
    by_row: dict[str, Any]
    common: dict[str, Any]  # what must be the same in every process


def spans_processes(devices: Any) -> bool:
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return False
    return not (isinstance(devices, Sequence) and set(devices) <= set(jax.local_devices()))


def pooled(bind: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The arguments for all the rows. A fault in any process's raises in every process."""
    try:
        arguments = bind()
        X, names = inputs.as_matrix(arguments["X"])
        message = pack({"share": _share(X, names, arguments)._asdict()})
    except Exception as error:  # Whatever it is, the others must not be left waiting.
        message = pack({"error": str(error), "of type": isinstance(error, TypeError)})
    shares: list[Share] = []
    for process, found in enumerate(gather(message)):
        if "error" in found:
            kind = TypeError if found["of type"] else ValueError
            raise kind(f"In process {process}: {found['error']}")
        shares.append(Share(**found["share"]))
        common = shares[-1].common
        for name in sorted(common.keys() | shares[0].common.keys()):
            if common.get(name) != shares[0].common.get(name):
                raise ValueError(f"Processes 0 and {process} differ in {name}. They must agree.")

    starts = np.cumsum([0, *(found.rows for found in shares)])
    stored = None if shares[0].entries is None else sum(found.entries or 0 for found in shares)
    whole = Split(X, starts, names, stored, any(found.streamed for found in shares))
    by_row = {
        name: np.concatenate([found.by_row[name] for found in shares]) for name in shares[0].by_row
    }
    return arguments | by_row | {"X": whole, "memory": min(found.memory for found in shares)}


def _share(X: Any, names: inputs.Names, arguments: dict[str, Any]) -> Share:
    by_row = {}
    common = {
        "X's columns": (X.shape[1], names and list(map(str, names))),
        "whether X is sparse": entries(X) is None,
        "X's dtype": np.dtype(X.dtype).str,
    }
    for name, value in arguments.items():
        if name in BY_ROW and _has_rows(name, value):
            array = inputs.check_rows(name, inputs.as_array(name, value), X.shape[0], 2)
            by_row[name], common[name] = array, (array.shape[1:], array.dtype.kind in "biuf")
        elif name not in ("X", "memory", "devices"):
            common[name] = _fingerprint(value)
    devices = working_devices(X, inputs.as_devices(arguments.get("devices")))
    memory = available(inputs.as_bytes(arguments.get("memory")), devices)
    return Share(X.shape[0], entries(X), is_streamed(X), memory, by_row, common)


def _has_rows(name: str, value: Any) -> bool:
    if isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        return False
    return name != "cv" or not inputs.lists_pairs(value)


def _fingerprint(value: Any) -> Any:
    """Values that can be compared across processes. Of a function or object, only the type."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {repr(key): _fingerprint(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_fingerprint(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    return float(value) if isinstance(value, numbers.Real | Decimal) else type(value).__name__
