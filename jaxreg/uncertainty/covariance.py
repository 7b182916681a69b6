"""The covariance of a fit, H⁻¹·(M + φλP)·H⁻¹, without forming a features × features matrix.

H is the Hessian of the loss and penalty, and M the covariance of the loss's gradient. With
H⁻¹ = RᵀR, the middle is a sum of terms a·zzᵀ, where z is R times a gradient. So the variances are
Σ a·(Rᵀz)². That sum never cancels, takes the z a block at a time, and serves wide data, where H is
known only along the axes of the rows.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxreg.design.factor import square_root
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import at_a_time, batches

# Blocks of the z, (terms, classes · axes), with their amounts a, (targets, terms).
Terms = Iterable[tuple[Host, Host]]
# Where 1 − h is less, the residual is rounding, and the model's variance stands alone.
LEAST_LEFT = 1e-6


def blocks(problem: Problem, count: int, each: int = 1) -> list[slice]:
    """Of so many items, that are `each` so many vectors like θ."""
    width = each * problem.columns * (problem.design.shape[1] + 1)
    return batches(count, min(problem.room_for(8 * width, 1 / 2), at_a_time(width, 256 // each)))


def model_terms(root: Host, hessian: Host, dispersion: Host) -> Terms:
    """If the model is right, M is the loss's own Hessian, times the dispersion."""
    values, vectors = np.linalg.eigh(hessian)
    yield (root @ vectors).T, dispersion[:, None] * np.maximum(values, 0)


def penalty_terms(root: Host, ridge: Host, dispersion: Host) -> Terms:
    """The penalty is a prior of variance φ / λ, and what it has shrunk away is an error too."""
    yield root.T, dispersion[:, None] * np.resize(ridge, len(root))


def row_amounts(slope: Host, curvature: Host, reach: Host, copies: Host) -> Host:
    """(targets, rows): those of `group_terms` for single rows with one η, whose z targets share.

    `slope` is (targets, rows), and `reach` is each row's aᵀ·H⁻¹·a.
    """
    present, amounts = np.flatnonzero(copies), np.zeros_like(slope)
    slope, curvature, reach, copies = (x[..., present] for x in (slope, curvature, reach, copies))
    leverage, squares = reach * curvature / copies, slope**2 / copies
    left = np.maximum(1 - leverage, LEAST_LEFT)
    scale = squares @ reach / (copies @ (leverage * left) or 1)
    amounts[:, present] = squares / left + scale[:, None] * (leverage * curvature)
    return amounts


def row_terms(problem: Problem, axes: Any, root: Host, amounts: Host, present: Host) -> Terms:
    for part in blocks(problem, len(present)):
        yield axes.take(present[part]) @ root.T, amounts[:, present[part]]


def group_terms(
    problem: Problem, axes: Any, root: Host, slope: Host, curvature: Host, units: Host, copies: Host
) -> Terms:
    """The sandwich's M for one target, from independent units that each stand for `copies`.

    Along a direction in which a unit has the leverage h, the fit takes the share h of its
    gradient's variance, so the square is divided by 1 − h. Near h = 1 that is one noisy number, so
    h times the model's variance is added, on the scale that all the units show. For a small h, the
    two together are the jackknife's 1 / (1 − h)². What a unit's rows share may vary on a far larger
    scale than the rest, which `_RandomIntercepts` allows for.
    """
    order = np.argsort(units, kind="stable")[np.count_nonzero(units < 0) :]
    sizes = np.bincount(units[order])
    starts, width = np.cumsum(sizes) - sizes, len(root)
    (own, model), seen, expected = np.zeros((2, width, width)), 0.0, 0.0
    shared = _RandomIntercepts(slope, curvature, width)
    for size in np.unique(sizes).tolist():
        members = order[starts[sizes == size, None] + np.arange(size)]
        for rows in (members[x] for x in blocks(problem, len(members), size * len(slope))):
            times = copies[rows[:, 0], None]
            found = _whitened(problem, axes, root, slope, curvature, rows)
            gradient, shifts, leverage, spans = found
            if size > 1:
                shared.add(rows, shifts, spans)
            gradient, leverage, spans = (
                gradient / times,
                leverage / times,
                spans / times[..., None] ** 0.5,
            )
            left = np.maximum(1 - leverage, LEAST_LEFT)
            seen, expected = (
                seen + np.sum(times * gradient**2),
                expected + np.sum(times * leverage * left),
            )
            gain = (left**-0.5 - 1) / np.maximum(leverage, 1e-300)
            along = gain * np.einsum("gjw,gw->gj", spans, gradient)
            gradient = (gradient + np.einsum("gj,gjw->gw", along, spans)) * times**0.5
            spans = (spans * np.sqrt(times * leverage)[..., None]).reshape(-1, width)
            own += gradient.T @ gradient
            model += spans.T @ spans
    scale = seen / (expected or 1)
    yield square_root(own + scale * model + shared.beyond(scale)), np.ones((1, width))


class _RandomIntercepts:
    """The model's variance where each group's η has a shift of its own, as a random intercept.

    A group's summed slope then has a variance of its summed curvature times a + b·d, where d is the
    curvature of a typical row's companions. Every group has the same say in a and b, so a column
    that varies in a few groups alone borrows the spread of the others.
    """

    def __init__(self, slope: Host, curvature: Host, width: int) -> None:
        self.slope, self.curvature, self.matrix = slope, curvature, np.zeros((width, width))
        self.sums = np.zeros(5)

    def add(self, rows: Host, shifts: Host, spans: Host) -> None:
        """The last two are as `_whitened` gives them. Softmax has a shift for each class."""
        slope, own = (np.moveaxis(x[:, rows], 0, 1) for x in (self.slope, self.curvature))
        if (classes := len(self.slope)) > 1:
            own = own * (1 - own / own.sum(axis=1, keepdims=True))
        total, squares = np.maximum(own.sum(axis=2), 1e-150), np.vecdot(slope, slope)
        others, shifts = total - np.vecdot(own, own) / total, shifts / total[..., None] ** 0.5
        left = np.maximum(1 - np.vecdot(shifts, shifts), LEAST_LEFT)
        excess = (slope.sum(axis=2) ** 2 - squares * left) / total
        moves = shifts @ spans.mT / np.linalg.norm(spans, axis=2).clip(1e-150)[:, None] @ spans
        moves = moves.reshape(-1, len(self.matrix)) * (1 - (classes > 1) / classes) ** 0.5
        self.matrix += moves.T * others.ravel() @ moves
        self.sums += [x.sum() for x in (squares, total, excess, others * left, moves**2)]

    def beyond(self, scale: float) -> Host:
        """What that adds to a model's variance that is already on this scale."""
        squares, total, excess, others, size = self.sums
        if not np.trace(self.matrix) > 0:
            return self.matrix * 0
        apart = (squares / total - scale) * size / np.trace(self.matrix)
        return max(max(excess / others, 0) + apart, 0) * self.matrix


def _whitened(
    problem: Problem, axes: Any, root: Host, slope: Host, curvature: Host, rows: Host
) -> tuple[Host, Host, Host, Host]:
    """For some units' `rows` (units, size): the z of their gradients, how those move with a shift
    of each class's η, their leverages h, and the directions (units, h, width) of those, each of
    length √h.

    `curvature` is (classes, rows): the weighted second derivative, or for softmax w·p.
    """
    (count, size), classes, width = rows.shape, len(slope), len(root)
    by_class, narrow = root.reshape(width, classes, -1).T, size * classes <= width
    gradient, shifts, gram = np.zeros((count, width)), np.zeros((count, classes, width)), 0.0
    for some in (rows[:, x] for x in ([slice(None)] if narrow else blocks(problem, size, classes))):
        z = np.tensordot(axes.take(some.ravel()), by_class, 1).reshape(*some.shape, classes, width)
        gradient += np.einsum("kgr,grkw->gw", slope[:, some], z)
        own = np.moveaxis(curvature[:, some], 0, -1)[..., None]
        if classes > 1:
            z -= (own * z).sum(axis=2, keepdims=True) / own.sum(axis=2, keepdims=True)
        shifts += np.einsum("grk,grkw->gkw", own[..., 0], z)
        z = (np.sqrt(own) * z).reshape(count, -1, width)
        gram = gram + (z @ z.mT if narrow else z.mT @ z)
    leverage, vectors = np.linalg.eigh(gram)
    leverage = np.maximum(leverage, 0)
    spans = vectors.mT @ z if narrow else vectors.mT * leverage[..., None] ** 0.5
    return gradient, shifts, leverage, spans


def _in_user_units(problem: Problem, theta: Host) -> Host:
    """(..., the design's width) → (..., 1 + features). A blank column's prior counts too."""
    coef, intercept = problem.design.in_user_units(theta, blank=True)
    return np.concatenate([intercept[..., None], coef], axis=-1)


def _moves(problem: Problem, axes: Any, root: Host, vectors: Host) -> Host:
    """(terms, (1 + features) · classes): Rᵀz, for coefficients that sum to 0 over the classes."""
    moves = (vectors @ root).reshape(len(vectors), problem.columns, -1)
    moves = moves - moves.mean(axis=1, keepdims=True) if problem.columns > 1 else moves
    return _in_user_units(problem, axes.lift(moves)).swapaxes(1, 2).reshape(len(vectors), -1)


def variances(problem: Problem, axes: Any, root: Host, terms: Terms) -> Host:
    """(targets, (1 + features) · classes): those of [intercept, *coef], in the caller's units."""
    return sum(
        amounts[:, part] @ _moves(problem, axes, root, vectors[part]) ** 2
        for vectors, amounts in terms
        for part in blocks(problem, len(vectors))
    )  # type: ignore[return-value]


def roots(problem: Problem, axes: Any, root: Host, terms: Terms, targets: int) -> Host:
    """(targets, terms, (1 + features) · classes): L, for a covariance of LᵀL.

    A prediction's variance is then a sum of squares, whatever the columns' origins.
    """
    middle = np.zeros((targets, *root.shape))
    for vectors, amounts in terms:
        for own, amount in zip(middle, amounts, strict=True):
            own += (vectors.T * amount) @ vectors
    moves = _moves(problem, axes, root, square_root(middle).reshape(-1, len(root)))
    return moves.reshape(targets, len(root), -1)


class Unseen:
    """The penalised directions along which no row varies, as in wide data. Only the prior, here
    with φ = 1, says how large the coefficients are there.

    That is the whole prior, with the free columns making up for it, less its part along the axes.
    """

    def __init__(self, problem: Problem, axes: Any, weight: Host, lam: float) -> None:
        self.problem, self.axes, self.lam = problem, axes, lam
        self.columns, free = np.flatnonzero(axes.factor), axes.penalty == 0
        self.std = (lam * axes.factor[self.columns]) ** -0.5
        runs = blocks(problem, problem.rows)
        amounts = np.concatenate([axes.take(np.r_[run])[:, free] for run in runs]).T * weight
        self.free_axes, self.others = self._lifted(np.flatnonzero(free)), np.flatnonzero(~free)
        sums = problem.design.column_sums(amounts)[0] if free.any() else self.free_axes
        # (columns, free axes): how those follow one standard deviation of each column.
        self.follow = -(sums[:, self.columns] * self.std).T / axes.fit[free]

    @staticmethod
    def exists(axes: Any, lam: float) -> bool:
        return bool(lam > 0 and np.count_nonzero(axes.penalty) < np.count_nonzero(axes.factor))

    def _lifted(self, index: Host) -> Host:
        units = index[:, None] == np.arange(len(self.axes.fit))
        return self.axes.lift(units * 1.0) if len(index) else np.zeros((0, len(self.axes.factor)))

    def _along_axes(self) -> Iterator[Host]:
        for index in (self.others[part] for part in blocks(self.problem, len(self.others))):
            yield self._lifted(index) / np.sqrt(self.lam * self.axes.penalty[index, None])

    def _whole(self, part: slice) -> Host:
        moves = self.follow[part] @ self.free_axes
        moves[np.arange(len(moves)), self.columns[part]] += self.std[part]
        return moves

    def root(self) -> Host:
        moves, classes = self._whole(slice(None)), self.problem.columns
        for seen in self._along_axes():
            moves -= (seen[:, self.columns] / self.std).T @ seen
        return np.kron(
            _in_user_units(self.problem, moves), np.eye(classes) - (classes > 1) / classes
        )

    def variances(self) -> Host:
        problem, design, classes = self.problem, self.problem.design, self.problem.columns

        def squares(parts: Iterable[Host]) -> Any:
            return sum((_in_user_units(problem, moves) ** 2).sum(axis=0) for moves in parts)

        if design.rotation:
            whole = squares(map(self._whole, blocks(problem, len(self.columns))))
        else:  # Each column moves only itself, the intercept and the free columns.
            own, free = self.columns - design.first, _in_user_units(problem, self.free_axes)
            whole = np.vecdot(free.T @ (self.follow.T @ self.follow), free.T)
            whole[1 + own] += (std := self.std / design.scale[own]) ** 2
            whole[0] = np.sum((self.follow @ free[:, 0] - std * design.origin[own]) ** 2)
        found = np.maximum(whole - squares(self._along_axes()), 0)
        return found.repeat(classes) * (1 - (classes > 1) / classes)
