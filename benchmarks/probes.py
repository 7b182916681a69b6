"""First calls of `RidgeClassifierCV` beside scikit-learn's: ``python -m benchmarks.probes``.

Both choose among the same 13 λ by leave-one-out. The loss is that of the chosen λ, on targets of
±1. The sets are those of `benchmarks.real`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model

from benchmarks import first_calls, real
from jaxreg.estimators import RidgeClassifierCV

LAMS = np.logspace(-3, 3, 13)


def load(name: str, label: str = "") -> Any:
    if not (loader := real.loader()):
        raise SystemExit(real.NO_DATA)
    return loader(name)


def ours(job: Any) -> Callable[[], float]:
    model = RidgeClassifierCV(LAMS).fit(job.X, job.y)

    def checked() -> float:
        peer = linear_model.RidgeClassifierCV(LAMS).fit(job.X, job.y)
        if model.lam_ != peer.alpha_ or (model.predict(job.X) != peer.predict(job.X)).any():
            raise RuntimeError("λ or some prediction differs from scikit-learn's.")
        return model.result_.mean_loss.mean(axis=1).min()

    return checked


def sklearn(job: Any) -> Callable[[], float]:
    model = linear_model.RidgeClassifierCV(LAMS).fit(job.X, job.y)
    return partial(float, -model.best_score_)


CONTESTANTS: dict[str, dict[str, first_calls.Contestant]] = {
    name: {"jaxreg": ours, "scikit-learn": sklearn} for name in ("reuters-probe", "fashion")
}

if __name__ == "__main__":
    first_calls.main(__spec__.name, CONTESTANTS, load)
