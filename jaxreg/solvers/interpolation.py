"""θ is smooth in log λ: a few solved values of λ give the others a nearly exact start.

θ(λ) has its poles on the negative axis, so the interpolant is rational, with a pole opposite each
gap between the nodes. Its error at x = log λ falls as Πᵢ tanh((x − xᵢ) / 2)² over the nodes xᵢ.
"""

import numpy as np

from jaxreg.data.arrays import Host

STRIDE = 1.5  # how far in log λ a start may reach below the nodes


def positions(lams: Host) -> Host:
    """log λ for sorted λ, with λ = 0 placed well below the rest."""
    positive = lams[lams > 0]
    return np.log(np.where(lams > 0, lams, positive.min(initial=1) * 1e-2))


def weights(x: Host, nodes: Host, rough: bool = False) -> Host:
    """(x, nodes): the barycentric weights that carry values at the rising nodes to other points.

    The `rough` ones put the poles opposite the nodes, and are less exact.
    """
    poles = nodes if rough else np.append((nodes[1:] + nodes[:-1]) / 2, np.nan)
    with np.errstate(all="ignore"):
        above = np.nan_to_num(np.cosh((nodes[:, None] - poles) / 2), nan=1)
        below = np.sinh((nodes[:, None] - nodes) / 2) + np.eye(len(nodes))
        raw = (above / below).prod(axis=1) / np.sinh((x[:, None] - nodes) / 2)
        raw /= raw.sum(axis=1, keepdims=True)
    # Far from the nodes the formula swings wildly, and the nearest node is the better guess.
    nearest = np.eye(len(nodes))[np.abs(x[:, None] - nodes).argmin(axis=1)]
    steady = (np.abs(raw).sum(axis=1) < 100) & (x >= nodes[0] - STRIDE) & (x < nodes[-1])
    return np.where(steady[:, None], raw, nearest)


def first_nodes(x: Host, count: int) -> Host:
    """Places in x that are spread evenly. A single one is the largest λ, which is the easiest."""
    spread = np.unique(np.abs(x[:, None] - np.linspace(x[-1], x[0], count)).argmin(axis=0))
    others = np.setdiff1d(np.arange(len(x)), spread)
    more = next_nodes(x[others], x[spread], np.zeros((len(spread), 0)), count - len(spread))
    return np.union1d(spread, others[more])


def next_nodes(x: Host, nodes: Host, values: Host, count: int) -> Host:
    """The places in x where interpolating `values` (nodes, any) is least sure."""

    def gaps(nodes: Host) -> Host:
        return np.square(np.tanh((x[:, None] - nodes) / 2)).prod(axis=1)

    exact, rough = (weights(x, nodes, rough) @ values for rough in (False, True))
    doubt = np.linalg.norm(exact - rough, axis=1) / (np.linalg.norm(exact, axis=1) + 1e-300)
    # Where the two agree only because both took the nearest node, the gaps decide.
    doubt = np.where(doubt > 0, doubt, gaps(nodes)) + 1e-300
    # A start from far above is a poor one, so the nodes walk down to the smallest λ.
    doubt[x < min(nodes[0] - STRIDE, x.max(initial=-np.inf))] = 1e-300
    chosen: list[int] = []
    for _ in range(min(count, len(x))):
        doubt[chosen] = -1
        chosen.append(int(doubt.argmax()))
        doubt *= gaps(x[chosen[-1:]])
    return np.sort(chosen).astype(int)
