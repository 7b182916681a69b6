"""One process of a two-process fit: `python host.py PROCESS PORT SCENARIO FOLDER`."""

import os
import pickle
import sys
import warnings
from contextlib import nullcontext
from datetime import date
from fractions import Fraction
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import reference
from scipy import sparse
from traffic import traffic

import jaxreg
from jaxreg.engine.runners import Runner

LAMS = [1.0, 30.0]


def jobs():
    """For each: X, the arguments with a value per row, the others, and process 0's rows."""
    X, y = reference.make_data("softmax", 90, 5)
    order = np.argsort(y, kind="stable")  # Process 0 sees only the first class.
    X, labels = (
        X[order] + np.arange(90)[:, None] / 30,
        np.array(["ash", "birch", "cedar"])[y[order]],
    )
    given = {"family": "softmax", "cv": 3, "standardize": True, "metric": "accuracy"}
    yield X, {"y": labels}, given | {"keep_predictions": True}, 10

    X, y = reference.make_data("linear", 90, 5, targets=2)
    by_row = {"y": y, "sample_weight": np.linspace(0, 2, 90), "groups": np.arange(90) % 7}
    yield X, by_row, {"cv": 3}, 61
    yield X, {"y": y}, {"cv": "loo", "lams": [0, 1]}, 61
    frame = pd.DataFrame(X, columns=pd.date_range("2020-01-01", periods=5))
    days = pd.Series([date(2020, 1, 1 + row % 7) for row in range(90)])
    yield frame, {"y": y, "groups": days}, {"cv": 3, "lams": [Fraction(1, 2), 30]}, 40

    X, y = reference.make_data("linear", 300, 400)
    X = sparse.csr_array(X * (np.random.default_rng(0).random(X.shape) < 0.05))
    by_row = {"y": y, "cv": np.arange(300) // 100}  # Process 0 holds out nothing of fold 2.
    yield X, by_row, {"lams": LAMS, "memory": 6e6}, 120
    yield X[:24], {"y": y[:24]}, {"lams": LAMS, "cv": 3}, 7


def compiled_jobs():
    """The same, for one program that spans the two devices of each process."""
    X, y = reference.make_data("softmax", 400, 70)
    yield X, {"y": y}, {"family": "softmax", "cv": 3, "standardize": True, "tol": 1e-7}, 90

    X, y = reference.make_data("poisson", 300, 400)
    X = sparse.csr_array(X * (np.random.default_rng(0).random(X.shape) < 0.05))
    given = {"family": "poisson", "lams": LAMS, "memory": 6e6, "metric": "pearson"}
    yield X, {"y": y, "cv": np.arange(300) % 3}, given, 220
    yield X[:24].toarray(), {"y": y[:24]}, {"family": "poisson", "lams": LAMS, "cv": 3}, 7
    yield X[:, :9].toarray(), {"y": y}, {"cv": "loo", "lams": LAMS}, 7


def share(job, process, **more):
    whole, by_row, given, cut = job
    own = slice(cut, None) if process else slice(cut)
    own_rows = {name: value[own] for name, value in by_row.items()}
    return jaxreg.cross_validate(whole[own], **own_rows, **given, **more)


def compiled(process):
    """The results, the devices that each loop's program spans, and the message of a late fault."""
    results, spans = [], []
    for job in compiled_jobs():
        with traffic(False) as log:
            results.append(share(job, process, devices=jax.devices()))
        spans.append({x.arguments[0].blocks.mesh.size for x in log.named("node")})
    failing = mock.patch.object(Runner, "recipe", side_effect=ValueError("no recipe"))
    with failing if process else nullcontext():
        X, y = reference.make_data("logistic", 900, 160, seed=process)
        return results, spans, attempt(X, y, family="logistic", jit=True)


def attempt(*args, **kwargs):
    try:
        return jaxreg.fit(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return str(error)


def main(process, port, scenario, folder):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10 if scenario == "lost" else 100,
        shutdown_timeout_seconds=10 if scenario == "lost" else 300,
    )
    warnings.filterwarnings("ignore", "The best λ")
    X, y = reference.make_data("linear", 45, 5, seed=process)
    if scenario == "lost":
        jaxreg.fit(X, y)
        print("first fit done", flush=True)
        if process == 1:
            os._exit(0)
        jaxreg.fit(X, y)
        return

    if scenario == "compiled":
        Path(folder, f"{process}.pickle").write_bytes(pickle.dumps(compiled(process)))
        return

    results = [share(job, process) for job in jobs()]
    spoilt = X.copy()
    spoilt[2, 3] = np.nan if process else 0
    faults = [
        attempt(X, y[process:]),
        attempt(spoilt, y),
        attempt(X[:, process:], y),
        attempt(X, y, lam=1 + process),
        attempt(X, y, **{"alpha": 1} if process else {}),
        attempt(X, [frozenset() if process else "ash"] * 45, family="logistic"),
    ]
    alone = jaxreg.fit(X, y, devices=jax.local_devices())
    Path(folder, f"{process}.pickle").write_bytes(pickle.dumps((results, faults, alone)))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
