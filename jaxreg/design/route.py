"""The choices that a job's size and place would make, for a test to make in their stead."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Route(NamedTuple):
    """None leaves a choice open. No route changes an answer by more than its tolerance."""

    jit: bool | None = None  # where the call does not say
    large: bool | None = None  # threads, a program for each precision, and samples of the rows
    card: bool = False  # takes a CPU for an accelerator, and any job for one that repays it
    matrix_free: bool | None = None  # no Gram matrix or kernel
    compressed: bool | None = None  # a sparse X stays in sparse blocks
    copies: bool = True  # without them, each pass reads X anew
    block_rows: int | None = None
    axes: bool | None = None  # tall, dense X is turned into its principal axes
    leading: int | None = None  # the columns in the preconditioner's exact block
    lbfgs_passes: int | None = None  # before a lane takes Newton's steps
    exact: bool | None = None  # those factorise the Hessian

    @contextmanager
    def forced(self) -> Iterator[None]:
        """For the calls that this thread makes meanwhile."""
        token = ROUTE.set(self)
        try:
            yield
        finally:
            ROUTE.reset(token)


ROUTE = ContextVar("route", default=Route())  # noqa: B039


def either(forced: bool | None, chosen: bool) -> bool:
    return bool(chosen) if forced is None else forced
