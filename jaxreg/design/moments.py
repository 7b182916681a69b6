"""The Gram matrix of some rows, and their products with y: all that least squares needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.design.frame import Explicit, Frame
from jaxreg.design.layout import Part
from jaxreg.design.scan import Scan
from jaxreg.design.threads import shares, side_by_side
from jaxreg.runtime.arrays import F64, Host, Tensor, add_trees
from jaxreg.runtime.programs import compiled, staged
from jaxreg.runtime.sizes import PRODUCT_ROWS, at_a_time


class Moments(NamedTuple):
    gram: Any  # AᵀWA, or None. That of a kernel's axes stays on a device, with their empty ones.
    cross: Any  # yᵀWA, (targets, width)
    squares: Any  # Σ w·y², (targets,)


def _of_block(gram: bool, block: Any, y: Tensor, weight: Tensor) -> Moments:
    amounts = y * weight
    return Moments(
        block.gram(weight) if gram else None, block.combine(amounts), (amounts * y).sum(1)
    )


def _of_rows(gram: bool, block: Any, rows: tuple[Tensor, Tensor]) -> Moments:
    return _of_block(gram, block, *rows)


def _scanned(gram: bool, scan: Scan) -> Moments:
    return scan.sum(_of_rows, gram, beside=len(scan.rows[0]))


def moments(
    frame: Frame,
    response: Callable[[Host], Host],
    weight: Host,
    cells: list[Host],
    gram: bool = True,
    tick: Callable[[], object] = lambda: None,
) -> list[Moments]:
    """Those of each of several sets of rows, in one pass. `response(rows)` is (targets, rows)."""
    layout, width, targets = frame.layout, frame.shape[1], len(response(np.zeros(1, int)))
    most = min(at_a_time(width + targets, PRODUCT_ROWS), sum(map(len, cells)) / layout.threads + 1)
    span = frame.span if layout.joint else None
    size = layout.size(max(map(len, cells)), targets + width * (not span), most)
    cut = partial(layout.owned_parts, span=span) if span else layout.parts
    parts = [(i, part) for i, cell in enumerate(cells) for part in cut(cell, size)]
    # A lone set takes all the rows, and gives the others no weight: any size then has one shape.
    if whole := bool(span) and len(cells) == 1 and len(weight) * targets <= layout.room:
        rows = layout.every_row(span or 0).rows
        parts = [(0, Part(rows, np.isin(np.arange(len(rows)), cells[0], kind="table")))]
    X = replace(frame.placed(F64), width=None) if span else None
    parts.sort(key=lambda pair: layout.turn(pair[1]))

    def sum_over(some: list[tuple[int, Part]]) -> dict[int, Moments]:
        sums: dict[int, Moments] = {}
        for i, part in some:
            rows = layout.put(part.masked(response(part.rows)), 1), layout.put(part.take(weight), 0)
            if span:
                places = None if whole else layout.places(part.rows, span)
                found = compiled(_scanned, gram)(
                    Scan(X, places, rows, F64, layout.mesh, layout.scan_room)
                )
            else:
                found = staged(_of_block, gram)(frame.load(part.rows).dense(), *rows)
            # On a device, the next block is read while this one is summed, and no more pile up.
            sums[i] = (
                staged(add_trees)(jax.block_until_ready(sums[i]), found) if i in sums else found
            )
            tick()
        return sums

    runs = (parts[share] for share in shares(len(parts), layout.threads))
    found = side_by_side(sum_over, runs, layout.threads)

    def total(i: int) -> Moments:
        if some := [sums.pop(i) for sums in found if i in sums]:
            square, *others = reduce(add_trees, some)
            stays = isinstance(frame, Explicit) and layout.factorises
            square, cross, squares = (
                (square, *jax.device_get(others)) if stays else jax.device_get((square, *others))
            )
            return Moments(square, cross[:, :width], squares)
        square = np.zeros((width, width)) if gram else None
        return Moments(square, np.zeros((targets, width)), np.zeros(targets))

    return layout.hosts.sum(list(map(total, range(len(cells)))))
