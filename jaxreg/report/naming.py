"""What reprs, tables and plots call a result's features, outputs and loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg.inputs.setup import Setup
from jaxreg.model.families import resolve
from jaxreg.runtime.arrays import Host


def loss_name(setup: Setup) -> str:
    return resolve(setup.family).measure.name


def feature(setup: Setup, j: int) -> str:
    if setup.kernel:
        return f"row {j}"
    return f"x{j}" if setup.feature_names is None else str(setup.feature_names[j])


def effects(setup: Setup, coef: Host) -> Host:
    """Coefficients (..., features) as they can be compared: with `standardize`, per deviation."""
    return coef if setup.feature_std is None else coef * setup.feature_std


def output_kind(setup: Setup) -> str | None:
    """What the last axis of the coefficients runs over, if they have more than one."""
    return "class" if resolve(setup.family).joint else "target" if setup.many else None


def outputs(setup: Setup, count: int) -> Sequence[Any]:
    """The labels along that axis. Targets without names are numbered."""
    if output_kind(setup) == "class":
        return np.asarray(setup.classes).tolist()
    return setup.target_names or range(count)


def short(name: Any, width: int = 24) -> str:
    """A user's name on one short line. Both ends stay, since names often differ only at one."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[: width - 3 - half]}...{text[-half:]}"


def counted(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"
