"""Prints JAX's default device and its matrix-product rates, as JSON.

It is a program of its own because a process that starts JAX keeps most of the card's memory.
"""

import json
import time
from functools import partial

import jax
import jax.numpy as jnp


def matmul_rate(dtype: str, size: int) -> float:
    """Floating-point operations a second at full precision, so without TF32."""
    product = jax.jit(partial(jnp.matmul, precision="highest"))
    with jax.enable_x64(True):
        A = jax.random.uniform(jax.random.key(0), (size, size), dtype)
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            product(A, A).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


if __name__ == "__main__":
    device = jax.devices()[0]
    size = 8192 if device.platform == "gpu" else 256
    rates = {dtype: matmul_rate(dtype, size) for dtype in ("float32", "float64")}
    print(json.dumps({"platform": device.platform, "kind": device.device_kind, "rates": rates}))
