"""Where a job runs: on the host, unless X is on a device or the work repays a card's compiling."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.design.route import ROUTE
from jaxreg.runtime.programs import CALLERS_DEVICE

# The seconds that a card takes to start and to compile a search, or the closed form. These are
# estimates: `make h100` times the compiling.
COMPILING, COMPILING_CLOSED_FORM = 6.0, 3.0
# The multiplications that one of the host's threads does in a second, in float64.
RATE = 3e10
# In those, a row's loss costs so many, and a stored entry of a sparse X so many.
ROW_WORK, ENTRY = 60, 12
# A pass with fewer lanes than this waits for memory, and takes as long.
FEW_LANES = 8
# A fit from nothing takes about so many passes, a further λ so many, and a search so many λ.
FIRST_PASSES, PASSES, NODES = 25, 4, 15
# DLPack's numbers for the host's memory, plain and pinned.
HOST_MEMORY = 1, 3


class Job(NamedTuple):
    """What a call asks for."""

    folds: int = 1  # or draws, with the fit on all rows
    lams: float = 1
    repeats: int = 1  # of all that with another y, as for permutations
    searches: int = 1  # each with factorisations of its own, as in tuning


def host_work(
    shape: tuple[int, int], stored: int | None, outputs: int, closed_form: bool, job: Job
) -> float:
    """About how many multiplications the host would take, for a sparse X with so many `stored`."""
    (m, n), outputs = shape, outputs * job.repeats
    side, entries = min(m, n), m * n if stored is None else min(ENTRY * stored, m * n)
    passes = FIRST_PASSES + PASSES * min(job.lams, NODES)
    one_pass = max(job.folds * outputs, FEW_LANES) * entries + job.folds * outputs * ROW_WORK * m
    iterative = job.searches * passes * one_pass
    gram, axes = m * n * side / 2, 10 * side**3
    if not closed_form:
        return iterative + (gram + axes) * (stored is None and job.folds * job.lams > 1)
    # Up to some tens of folds share one Gram matrix.
    factorised = gram * max(job.folds / 32, 1) + job.searches * job.folds * axes
    factorised += outputs * (m * n + job.folds * side * (4 * side + m * (n > m)))
    return factorised if stored is None else min(factorised, iterative)


def repays(work: float, threads: int, closed_form: bool) -> bool:
    return work / RATE / threads > (COMPILING_CLOSED_FORM if closed_form else COMPILING)


def is_card(device: Any) -> bool:
    return device.platform != "cpu" or ROUTE.get().card


def own_layout() -> AbstractContextManager[Any]:
    """Free of any mesh that the caller has set."""
    return nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)


def shared(name: str, value: Any) -> Any:
    """Another library's tensor on a card, as a JAX array of the same memory. Others stay."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but this returns NumPy arrays. Use jaxreg.solve.")
    of_torch = hasattr(type(value), "is_sparse") and "sparse" in str(getattr(value, "layout", ""))
    if of_torch or hasattr(type(value), "nse"):  # The second is JAX's.
        raise TypeError(f"{name} is a sparse tensor. Convert it to a SciPy sparse array.")
    foreign = hasattr(type(value), "__dlpack_device__") and not isinstance(
        value, np.ndarray | jax.Array
    )
    if not foreign or getattr(value, "is_cpu", False):
        return value
    if value.__dlpack_device__()[0] in HOST_MEMORY and not ROUTE.get().card:
        return value if hasattr(value, "__array__") else np.from_dlpack(value)
    value = value.detach() if hasattr(value, "detach") else value
    if hasattr(value, "reshape"):  # JAX takes no gaps between values. Only those make this a copy.
        value = value.reshape(-1).reshape(value.shape)
    try:
        with jax.enable_x64(True):
            return jax.dlpack.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"{name} lies on a device where JAX cannot use it. Install jaxreg's cuda13 or cuda12 "
            f"extra, or move it to the host, as with .cpu() or .get(). {error}"
        ) from error


def devices_for(X: Any, devices: Sequence[Any] | None) -> Sequence[Any] | None:
    """Those that the call names. An array stays on its own, in their order, unless others are."""
    X = getattr(X, "own", X)
    if not isinstance(X, jax.Array) or not X.is_fully_addressable:
        return devices
    shards = sorted(X.addressable_shards, key=lambda shard: [i.start or 0 for i in shard.index])
    home = [shard.device for shard in shards]
    return home if devices is None or set(devices) == set(home) else devices


def working_devices(
    named: Sequence[Any] | None, jit: bool | None, large: bool
) -> Sequence[Any] | None:
    """Those that take the products, or None for the host: on one CPU, BLAS starts sooner than XLA.

    Only a job that might use JAX's default device asks for it, since asking starts JAX.
    """
    if not named and (jit or (large and jit is None) or ROUTE.get().card):
        default = CALLERS_DEVICE.get()
        default = jax.local_devices(backend=default)[0] if isinstance(default, str) else default
        named = [default or jax.local_devices()[0]]
    return named if named and (jit or len(named) > 1 or is_card(named[0])) else None


def stays_on_device(X: jax.Array) -> bool:
    """One on a single CPU is NumPy's to read."""
    if not X.is_fully_addressable:
        raise TypeError("X spans several processes. Give each one its own rows instead.")
    return len(X.devices()) > 1 or is_card(*X.devices())
