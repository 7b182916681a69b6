"""A `Batch` as a few lines, and as a table."""

from typing import Any

import numpy as np

from jaxreg.batch import Batch
from jaxreg.report import display, naming, tables
from jaxreg.report.display import Overview
from jaxreg.report.naming import counted, short
from jaxreg.runtime.feedback import listed

FIELDS = "best_lam", "best_loss", "best_score", "test_loss", "test_score"


def by_target(batch: Batch, name: str) -> Any:
    """(sets, targets or 1), with the mean over any outer folds, or None."""
    if (values := getattr(batch, name)) is None:
        return None
    if name.startswith("test"):
        values = np.ma.masked_invalid(values).mean(axis=1).filled(np.nan)
    return values.reshape(len(batch), -1)


@display.summary.register
def _(batch: Batch) -> Overview:
    first, facts = batch[0], {}
    for name in FIELDS:
        if (values := by_target(batch, name)) is not None:
            scored = name.endswith("score")
            what = short(first.metric, 40) if scored else naming.loss_name(first._setup)
            facts[name] = f"{what} " * (name != "best_lam") + display._range(values)
            if name != "best_lam" and np.isfinite(mean := values.mean(axis=1)).any():
                facts[name] += f", best in data set {np.nanargmax(mean if scored else -mean)}"
    facts["converged"] = "yes, in every data set"
    if len(failed := np.flatnonzero(batch.status.reshape(len(batch), -1).any(axis=1))):
        facts["converged"] = f"NO: not in data set {listed(failed)}"
    heading = f"{counted(len(batch), 'data set')}, each a {type(first).__name__}"
    return Overview([heading, *display.summary(first).heading], facts)


@tables.columns.register
def _(batch: Batch) -> tables.Columns:
    """(sets, targets)."""
    converged = batch.converged.reshape(len(batch), -1)
    found = {name: by_target(batch, name) for name in FIELDS}
    return {
        "data_set": np.arange(len(batch))[:, None],
        **tables._target_labels(batch[0]._setup, np.arange(converged.shape[1])),
        **{name: values for name, values in found.items() if values is not None},
        "converged": converged,
    }
