"""The property test of fuzz.py, on every kind of X, with more zeros and more free columns.

    JAX_NUM_CPU_DEVICES=3 python tests/fuzz_data.py --cases 2000 [--start 0]

With one device, a sharded X takes the devices' path but is not split.
"""

import sys
from contextlib import ExitStack
from unittest import mock

import fuzz
import jax
import numpy as np
import pandas as pd
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from samples import Stored
from scipy import sparse

from jaxreg.fitting import budget, problem

WINDOW = 25  # the rows of a stored X that are read at once


def sparse_frame(X):
    frame = pd.DataFrame(X)
    return frame.astype(dict.fromkeys(frame.columns[1:], pd.SparseDtype(X.dtype, 0)))


def sharded(X):
    devices = jax.devices()[: max(n for n in range(1, jax.device_count() + 1) if len(X) % n == 0)]
    with jax.enable_x64(True):
        return jax.device_put(X.copy(), NamedSharding(Mesh(devices, "x"), PartitionSpec("x")))


def without_copies(X, *args, **kwargs):
    return budget.plan(X, *args, **kwargs)._replace(copies=0, streamed=True)


# How X is held, and the route that it is made to take.
KINDS = {
    "sparse": (sparse.csc_array, "chosen"),
    "sparse blocks": (sparse.csr_array, "sparse blocks"),
    "sparse, matrix-free": (sparse.csr_array, "matrix-free"),
    "sparse frame, matrix-free": (sparse_frame, "matrix-free"),
    "dense, matrix-free": (np.asfortranarray, "matrix-free"),
    "stored": (Stored, "chosen"),
    "streamed": (Stored, "chosen"),
    "sharded": (sharded, "device"),
}


def kind_of(seed):
    return list(KINDS)[np.random.default_rng([seed, 2]).integers(len(KINDS))]


def draw(seed):
    case, rng = fuzz.draw(seed), np.random.default_rng([seed, 3])
    (m, n), options = case.X.shape, dict(case.options)
    density = np.where(rng.random(n) < 0.5, rng.uniform(0.2, 0.8, n), 1)
    if rng.random() < 0.5:
        options["penalty_factor"] = options.get("penalty_factor", np.ones(n)).copy()
        options["penalty_factor"][rng.choice(min(n, 8), rng.integers(1, 4), replace=False)] = 0
    return case._replace(X=case.X * (rng.random((m, n)) < density), options=options)


def judge(seed, route="chosen"):
    """`route` replaces the one that goes with the seed's kind of X."""
    case, kind = draw(seed), kind_of(seed)
    hold, own_route = KINDS[kind]
    with ExitStack() as patches:
        if hold is Stored:
            patches.enter_context(
                mock.patch.object(budget.Budget, "room", WINDOW * case.X.shape[1])
            )
        if kind == "streamed":
            patches.enter_context(mock.patch.object(problem, "plan", without_copies))
        verdict, reason = fuzz.judge_case(
            case, seed, own_route if route == "chosen" else route, hold
        )
    return verdict, reason and f"{kind}: {reason}"


if __name__ == "__main__":
    sys.exit(fuzz.main(judge, __doc__, draw))
