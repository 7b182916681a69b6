"""θ between and just below the λ at which it is known. It is smooth in x = log λ.

Along each axis of the Hessian it is about 1/(λ + d), for an eigenvalue d. The weights here have the
least mean squared error over all such curves, with log d spread evenly. That is kriging, with the
variogram Δ·coth(Δ/2) and a linear trend, which is the growth that separable classes have.
"""

from functools import lru_cache

import numpy as np

from jaxreg.design.passes import in_passes
from jaxreg.runtime.arrays import Host

# A rough θ comes from so many nodes, between them and below them.
INSIDE, OUTSIDE = 8, 5
# They say nothing of what lies more than a decade below them.
REACH = np.log(10)
# Their errors have this variance, on the variogram's scale.
NOISE = 1e-7
# A polynomial goes through so many exact ones.
EXACT = 14
# Nodes are added these shares of their spacing from each end.
ENDS = np.array([0.15, 0.5])
# The most by which its weights may magnify the nodes' errors.
MAGNIFICATION = 100


def positions(lams: Host) -> Host:
    """log λ, with λ = 0 placed well below the rest."""
    return np.log(np.where(lams > 0, lams, lams[lams > 0].min(initial=1) * 1e-6))


def spaced(x: Host, spacing: float) -> Host:
    """Places in the rising x, about `spacing` apart, and closer at the ends, where a polynomial is
    least sure.
    """
    inner = np.linspace(x[0], x[-1], int((x[-1] - x[0]) / spacing) + 2)
    wanted = np.r_[inner, x[0] + spacing * ENDS, x[-1] - spacing * ENDS]
    return np.unique(np.abs(x - wanted[:, None]).argmin(axis=1))


@lru_cache(256)
def _kriging(offsets: tuple[float, ...]) -> Host:
    """The weights of nodes at these distances from the place that is wanted."""
    x, count = np.array([*offsets, 0]), len(offsets)
    if count == 1:
        return np.ones(1)
    apart = np.abs(x[:count, None] - x) + 1e-9
    covariance = -apart / np.tanh(apart / 2)
    system, trend = np.zeros((count + 2, count + 2)), np.stack([x**0, x])
    system[:count, :count] = covariance[:, :count] + NOISE * np.eye(count)
    system[count:, :count], system[:count, count:] = trend[:, :count], trend[:, :count].T
    return np.linalg.solve(system, np.r_[covariance[:, count], trend[:, count]])[:count]


def _nearest(keys: Host, x: float) -> tuple[Host, Host]:
    """The places of some of the nodes at the rising `keys`, and their weights at x."""
    near = np.abs(keys - x).argsort()[: INSIDE if x > keys[0] else OUTSIDE]
    near = near[:1] if abs(keys[near[0]] - x) < 1e-9 else near
    return near, _kriging(tuple((keys[near] - x).round(9).tolist()))


@np.errstate(all="ignore")
def from_rough(keys: Host, thetas: list[Host], x: float, free: Host, knee: float) -> Host:
    """θ at x, from those at the rising `keys`.

    Above the λ of the `knee`, the coefficients that are not `free` fall as 1/λ, which is taken out.
    """
    x = min(max(x, keys[0] - REACH), keys[-1])
    near, weights = _nearest(keys, x)
    known = np.array([thetas[i] for i in near])
    amounts = weights * ((np.exp(keys[near]) + knee) / (np.exp(x) + knee))
    found = (amounts.astype(known.dtype) @ known.reshape(len(near), -1)).reshape(known.shape[1:])
    found[..., free] = known[..., free].transpose(1, 2, 3, 0) @ weights
    return found


@np.errstate(all="ignore")
def interpolation_weights(keys: Host, x: Host) -> Host:
    """The nodes' weights at each x, by kriging and by a local polynomial: (2, x, nodes)."""
    found = np.zeros((2, len(x), len(keys)))
    for kriged, polynomial, point in zip(*found, x, strict=True):
        near, weights = _nearest(keys, point)
        kriged[near] = weights
        polynomial[:] = _lagrange(point, keys, INSIDE)
    return found


@in_passes()
@np.errstate(all="ignore")
def from_exact(nodes: Host, thetas: Host, x: Host) -> Host:
    """(x, ...), by local polynomials, to nearly as many digits as the nodes have."""
    return np.tensordot(np.stack([_lagrange(point, nodes, EXACT) for point in x]), thetas, 1)


def _lagrange(x: float, nodes: Host, most: int) -> Host:
    """The weights for as many of the nearest nodes as do not swing wildly."""
    nearest, row = np.argsort(np.abs(nodes - x)), np.zeros(len(nodes))
    count = min(most, len(nodes)) if x < nodes[-1] and x != nodes[nearest[0]] else 1
    while count > 1:
        near = nodes[nearest[:count]] - x
        raw = 1 / near / (near[:, None] - near + np.eye(count)).prod(axis=1)
        if np.abs(raw).sum() < MAGNIFICATION * abs(raw.sum()):
            row[nearest[:count]] = raw / raw.sum()
            return row
        count -= 1
    row[nearest[0]] = 1
    return row
