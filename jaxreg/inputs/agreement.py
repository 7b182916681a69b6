"""With several processes, each converts its own rows, and all must mean one problem."""

import numbers
from decimal import Decimal
from typing import Any

from jaxreg.design.processes import joined
from jaxreg.design.workspace import Wishes
from jaxreg.inputs import checks
from jaxreg.inputs.conversion import converted
from jaxreg.model.families import WITH_PARAMETERS

BY_ROW = ("y", "sample_weight", "offset", "groups", "cv")


def agreed(link: Any, wishes: Wishes, arguments: dict[str, Any]) -> dict[str, Any]:
    """The same arguments, with an X that knows of the other processes' rows."""
    if arguments.get("batch_axis") is not None:
        raise ValueError(
            "batch_axis does not spread rows over processes. Give each process some of the data "
            "sets, with devices=jax.local_devices()."
        )
    table, common = converted(arguments, wishes.host_memory(), link.collect), {}
    for name, value in arguments.items():
        if name in BY_ROW and _has_rows(name, value):
            array = checks.check_rows(name, checks.as_array(name, value), table.X.shape[0], 2)
            kind = "numbers" if array.dtype.kind in "biuf" else "labels that are not numbers"
            common[name] = kind + "".join(f" in {count} columns" for count in array.shape[1:])
        elif name not in ("X", "memory", "devices"):
            common[name] = _fingerprint(value)
    return arguments | {"X": joined(link, wishes, table, common)}


def _has_rows(name: str, value: Any) -> bool:
    if isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        return False
    return name != "cv" or not checks.lists_pairs(value)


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
