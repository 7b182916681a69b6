"""Compiles a large search for an H100, with no card present, and accounts for its memory.

The search runs on the CPU with few rows, under the budget of the whole job on that card. The
programs that it launches are then compiled for all the rows. This shows nothing of their speed.
It needs `jax[cuda13]`, as `make h100` installs it.
"""

import time
from contextlib import ExitStack
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxreg
from benchmarks.case import Problem
from jaxreg.design import budget, layout, memory, workspace
from jaxreg.design.route import Route
from jaxreg.runtime import programs

# An H100 SXM, as NVIDIA's data sheet and the limits of compute capability 9.0 give it.
DEVICE = {
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 << 20,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1 << 10,
    "threads_per_core_limit": 1 << 11,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": (1 << 31) - 1,
    "block_dim_limit_y": (1 << 16) - 1,
    "block_dim_limit_z": (1 << 16) - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


def absent_card() -> jax.sharding.Sharding:
    jax.config.update("jax_platforms", "cpu")
    info = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    config = f'platform_name: "CUDA" runtime_version {{ major: 13 }} gpu_device_info {{ {info} }}'
    found = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(found.devices[0])


def launches(problem: Problem, rows: int) -> dict[Any, tuple[str, tuple[Any, ...]]]:
    """The name and the arguments of each program that the search gives the card."""
    found, program = {}, programs._program
    whole = np.broadcast_to(np.float32(0), (rows, problem.X.shape[1]))

    def recording(
        function: Any, static: Any, shapes: Any, options: Any = (), loop: bool = False
    ) -> Any:
        jitted = program(function, static, shapes, options, loop)

        def call(*args: Any) -> Any:
            found.setdefault(jitted, (function.__name__.strip("_"), args))
            return jitted(*args)

        return jitted if options else call  # Those with options are the host's own.

    with ExitStack() as stack:
        for patch in [
            (programs, "_program", recording),
            (workspace, "plan", lambda _, *args, **kwargs: budget.plan(whole, *args, **kwargs)),
            (memory, "free_on_cards", lambda _: 0.75 * DEVICE["device_memory_size"]),
            (memory, "free_memory", lambda: 128e9),
            (layout, "PADDED", 0),
            (layout, "SCANNED", np.inf),
        ]:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(Route(card=True).forced())
        jaxreg.cross_validate(problem.X, problem.y, **problem.keywords, progress=False)
    return found


def compile_search(problem: Problem, rows: int, card: jax.sharding.Sharding) -> dict[str, float]:
    """XLA's account: the arrays that stay, and the largest program's temporaries and results."""

    def enlarged(x: Any) -> jax.ShapeDtypeStruct:
        shape = [rows if n == len(problem.y) else n for n in np.shape(x)]
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=card)

    found, total, most = launches(problem, rows), 0.0, 0
    arrays = {id(x): x for x in jax.tree.leaves(list(found.values())) if isinstance(x, jax.Array)}
    held = sum(enlarged(x).size * x.dtype.itemsize for x in arrays.values())
    for jitted, (label, args) in found.items():
        start = time.perf_counter()
        with programs.float64():
            sizes = jitted.lower(*jax.tree.map(enlarged, args)).compile().memory_analysis()
        total += (seconds := time.perf_counter() - start)
        sent = sum(x.nbytes for x in jax.tree.leaves(args) if isinstance(x, np.ndarray))
        most = max(most, sent + sizes.temp_size_in_bytes + sizes.output_size_in_bytes)
        print(f"{label}: {seconds:.1f} s, {sizes}")
    return {
        "card_programs": len(found),
        "compile_seconds": total,
        "held_bytes": held,
        "card_bytes": held + most,
    }
