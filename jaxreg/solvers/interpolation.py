"""θ is smooth in log λ: a few solved values of λ give the others a nearly exact start.

θ(λ) has its poles on the negative axis. The matching interpolant is rational, and its error at x =
log λ is proportional to Πᵢ tanh(|x − xᵢ| / 2) over the nodes xᵢ.
"""

import numpy as np

from jaxreg.data.arrays import Host

# Nodes that leave a smaller product than this add rounding error and no information.
ENOUGH = 1e-7


def positions(lams: Host) -> Host:
    """log λ for sorted λ, with λ = 0 placed well below the rest."""
    positive = lams[lams > 0]
    return np.log(np.where(lams > 0, lams, positive.min(initial=1) * 1e-2))


def schedule(x: Host, wave: int) -> tuple[Host, int]:
    """An order in which to solve, and how many of the first are worth keeping as nodes.

    The first `wave` are spread evenly. Each later node is where the error is then largest.
    """
    spread = np.abs(x[:, None] - np.linspace(x[0], x[-1], wave)).argmin(axis=0)
    order = list(dict.fromkeys(spread.tolist()))
    error = np.abs(np.tanh((x[:, None] - x[order]) / 2)).prod(axis=1)
    while len(order) < wave or error.max() > ENOUGH:
        order.append(int(np.where(np.isin(np.arange(len(x)), order), -1, error).argmax()))
        error *= np.abs(np.tanh((x - x[order[-1]]) / 2))
    order[:wave] = sorted(order[:wave])
    return np.concatenate([order, np.setdiff1d(np.arange(len(x)), order)]), len(order)


def weights(x: Host, nodes: Host) -> Host:
    """(x, nodes): the barycentric weights that carry values at the nodes to other points."""
    between = np.tanh((nodes[:, None] - nodes) / 2) + np.eye(len(nodes))
    with np.errstate(all="ignore"):
        raw = 1 / (between.prod(axis=1) * np.sinh((x[:, None] - nodes) / 2))
        raw /= raw.sum(axis=1, keepdims=True)
    # Outside the nodes the formula swings wildly, and the nearest node is the better guess.
    nearest = np.eye(len(nodes))[np.abs(x[:, None] - nodes).argmin(axis=1)]
    steady = (np.abs(raw).sum(axis=1) < 100) & (x > nodes.min()) & (x < nodes.max())
    return np.where(steady[:, None], raw, nearest)
