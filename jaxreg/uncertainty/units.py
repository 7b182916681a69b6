"""The units that were sampled independently: rows, or groups of rows."""

from typing import Any

import numpy as np

from jaxreg.design.hosts import Hosts
from jaxreg.inputs.checks import as_labels
from jaxreg.runtime.arrays import Host


def as_units(groups: Any, weight: Host, hosts: Hosts) -> Host:
    """The unit of each row of every host, from 0. A row without weight is in none, and has −1."""
    m, present = hosts.rows, hosts.gather(weight > 0)
    labels = np.arange(m)
    if groups is not None:
        labels = hosts.gather(as_labels("groups", groups, hosts.count, hosts)[1])
    units = np.full(m, -1)
    units[present] = np.unique(labels[present], return_inverse=True)[1]
    if units.max() < 1:
        name, unit = ("X", "row") if groups is None else ("groups", "group")
        raise ValueError(
            f"{name} has only one {unit} with a positive weight, which shows nothing of how "
            f"{unit}s vary. At least two are needed."
        )
    return units


def generator(seed: int, number: int) -> np.random.Generator:
    """Each draw or permutation has its own stream, so it is the same in any batch or order."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(number,)))


def resample(units: Host, seed: int, draw: int) -> Host:
    """How often each row occurs when as many units as there are are drawn with replacement."""
    count = units.max() + 1
    # The spare last place, never drawn, is that of unit −1.
    return np.bincount(generator(seed, draw).integers(count, size=count), minlength=count + 1)[
        units
    ]
