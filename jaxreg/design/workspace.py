"""X, with the place where its products run and the memory that they may take."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxreg.design.budget import PER_ENTRY, SMALL, Budget, is_sparse_enough, plan
from jaxreg.design.hosts import Hosts
from jaxreg.design.kinds import Split, entries, hosts_of, open_source
from jaxreg.design.layout import Layout
from jaxreg.design.memory import Memory, available, on_cards
from jaxreg.design.placement import Job, devices_for, host_work, repays, working_devices
from jaxreg.design.route import ROUTE, Route, either
from jaxreg.design.sources import Source
from jaxreg.design.threads import LARGE_FACTORISATION, cpu_threads, serial_blas, side_by_side
from jaxreg.runtime.sizes import at_a_time, batches, even, slices

# A smaller array is not searched for zeros.
WORTH_COMPRESSING = 2e6
# A copy of X that is only a convenience may take this share of the budget.
COPY_SHARE = 1 / 4
# With so many times its X and its vectors, more memory would not speed a call up.
AMPLE = 16
CSR_ENTRY = 12  # bytes


class Wishes(NamedTuple):
    """What the caller has said about where and how to run. None leaves it open."""

    devices: Sequence[Any] | None
    memory: float | None
    jit: bool | None

    @staticmethod
    def of(X: Any, devices: Any, memory: float | None, jit: bool | None) -> "Wishes":
        if devices is not None:
            if not isinstance(devices, Sequence) or not all(
                isinstance(d, jax.Device) for d in devices
            ):
                raise TypeError(f"devices must be a list such as jax.devices(), not {devices!r}.")
            own = [device for device in devices if device.process_index == jax.process_index()]
            if not own or len(set(own)) < len(own):
                raise ValueError(
                    f"devices must list distinct devices of this process, but is {devices}."
                )
            devices = own
        return Wishes(devices_for(X, devices), memory, ROUTE.get().jit if jit is None else jit)

    def host_memory(self, X: Any = None) -> Memory:
        """For an X as the caller gave it. A small one may take a recent answer."""
        size = math.prod(getattr(X, "shape", [math.inf]))
        if isinstance(X, list):
            size = len(X) and len(X) * operator.length_hint(X[0], 1)
        return available(self.memory, size <= SMALL)


@dataclass(frozen=True)
class Workspace:
    X: Any
    classes: int  # the columns of θ that one lane has
    devices: Sequence[Any] | None  # None is the host
    jit: bool  # whether to compile the solver
    route: Route
    budget: Budget

    @staticmethod
    def on_host(X: Any, memory: Memory) -> "Workspace":
        """The least that any job on X needs, so that one that is far too large is refused early."""
        return Workspace(X, 1, None, False, ROUTE.get(), plan(X, 1, memory))

    def placed(
        self, wishes: Wishes, job: Job, classes: int, outputs: int, closed_form: bool, kernel: bool
    ) -> "Workspace":
        """On the devices that the caller named or that the job repays, or else on the host."""
        hosts, memory = self.hosts, self.budget.memory
        shape, stored = ((hosts.rows,) * 2, None) if kernel else (self.X.shape, entries(self.X))
        work = host_work(shape, stored, outputs, closed_form, job)
        large = repays(work, self.budget.threads, closed_form)
        devices = working_devices(wishes.devices, wishes.jit, large)
        if hosts.any(not devices):
            devices = None
        else:
            memory = memory._replace(card=-hosts.max(-on_cards(wishes.memory, devices)))
        found = replace(
            self, classes=classes, devices=devices, jit=either(wishes.jit, bool(devices))
        )
        return found.holding(self.X, memory) if devices or classes > 1 else found

    def holding(self, X: Any, memory: Memory, factorise: bool = False) -> "Workspace":
        """For other rows in place of this process's, or for the same ones with other memory."""
        if isinstance(self.X, Split) and X is not self.X:
            X = self.X._replace(own=X, entries=None, streamed=False, arrays=True, on_devices=False)
        return replace(self, X=X, budget=plan(X, self.classes, memory, factorise, not self.devices))

    def with_room_to_factorise(self, what: str, remedy: str) -> "Workspace":
        """Off the matrix-free route, or a refusal of `what` needs a Gram matrix or kernel."""
        self.budget.memory.require(self.budget.squares.host, what, remedy, self.budget.squares.card)
        return self.holding(self.X, self.budget.memory, factorise=True)

    def without(self, size: float, what: str, remedy: str) -> "Workspace":
        """With so many bytes less, if that is enough to matter."""
        if size <= self.budget.least / 10:
            return self
        memory = self.budget.memory.less(size, what, remedy)
        return self.holding(self.X, memory, factorise=not self.budget.matrix_free)

    def compressed(self) -> "Workspace":
        """With X as a sparse array, if it is large, mostly zeros, on the host, and has room."""
        X, memory = self.X, self.budget.memory
        if self.devices or type(X) is not np.ndarray or X.size < WORTH_COMPRESSING:
            return self
        (m, n), sample = X.shape, X[:: len(X) // 256 + 1]

        def suits(stored: float, share: float) -> bool:
            return is_sparse_enough(stored, m, n) and 2 * PER_ENTRY * stored <= share * memory.host

        if n > m or not suits(np.count_nonzero(sample) * m / len(sample), COPY_SHARE):
            return self
        by_columns = abs(X.strides[0]) < abs(X.strides[1])
        lines = X.T if by_columns else X
        runs = (lines[some] for some in batches(len(lines), at_a_time(lines.shape[1])))
        found = sparse.vstack(side_by_side(_as_csr, runs, self.budget.threads), "csr")
        if not suits(found.nnz, 1):
            return self
        memory = memory.less(CSR_ENTRY * found.nnz, "Converting X", "or pass a SciPy CSR array")
        return self.holding(found.T.tocsr() if by_columns else found, memory)

    @property
    def side_by_side_share(self) -> float:
        """Of the scratch, for each of the groups in one of `rounds`."""
        return 1 if self.devices else 1 / cpu_threads()

    @cached_property
    def hosts(self) -> Hosts:
        return hosts_of(self.X)

    @property
    def own_rows(self) -> Any:
        """Those of X that this process holds."""
        return self.X.own if isinstance(self.X, Split) else self.X

    @property
    def accelerated(self) -> bool:
        return bool(self.devices)

    def rounds(self, count: int, most: int) -> list[list[slice]]:
        """So many items in equal groups of at most `most`, by the rounds that `map` takes."""
        at_once = 1 if self.devices else cpu_threads()
        size = even(count, most)
        size = -(-count // (-(-count // size // at_once) * at_once)) if count > size else size
        groups = slices(count, size)
        return [groups[some] for some in slices(len(groups), at_once)]

    def calls_at_once(self, count: int) -> tuple[int, float]:
        """How many of so many calls like this one may run side by side, and each one's memory."""
        budget, threads = self.budget, cpu_threads()
        share = budget.memory.host / threads
        ample = AMPLE * (8 * math.prod(self.X.shape) + budget.least) + budget.squares.host <= share
        return (
            threads if ample and count >= threads and not (self.jit or self.devices) else 1
        ), share

    def map(self, task: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        """A thread for each."""
        return side_by_side(task, items, len(items))

    def open(self) -> Source:
        budget = self.budget
        layout = Layout.on(self.devices, self.hosts, budget.room, budget.threads, self.jit)
        return open_source(self.X, layout, budget.compressed, budget.resident, budget.matrix_free)

    def running(self, closed_form: bool) -> AbstractContextManager[None]:
        """Around a solve. Unless it factorises, BLAS's threads would spin against the passes'."""
        factorises = closed_form or min(self.X.shape) > LARGE_FACTORISATION
        return nullcontext() if factorises and not self.budget.matrix_free else serial_blas()


def _as_csr(block: np.ndarray) -> sparse.csr_array:
    """Several times as fast as SciPy's own conversion."""
    line, place = np.divmod(np.flatnonzero(block != 0), block.shape[1])
    starts = np.searchsorted(line, np.arange(len(block) + 1))
    values = block[line, place].astype(np.result_type(block.dtype, np.float32))
    return sparse.csr_array((values, place.astype(np.int32), starts.astype(np.int32)), block.shape)
