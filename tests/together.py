"""Threads that stand in for the processes of `jax.distributed`. Only the transport is replaced."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from functools import cached_property
from itertools import pairwise
from unittest import mock

import numpy as np

from jaxreg.design import processes
from jaxreg.design.link import ITEMS, Link, pack, unpack

BY_ROW = ("sample_weight", "offset", "groups", "cv")
# Python 3.11 cannot parse the headers of two .npy files at once.
PARSING = threading.Lock()

# Python 3.11 has one lock for a cached property of all instances, which processes do not share.
for item in gc.get_objects():
    if type(item) is cached_property and item.func.__module__.startswith("jaxreg."):
        item.lock = nullcontext()


class ThreadLink(Link):
    def __init__(self, number, board, barrier):
        super().__init__(number)
        self.board, self.barrier, self.longest = board, barrier, 0

    def stack(self, vector):
        self.board[self.number], self.longest = vector, max(self.longest, vector.nbytes)
        self.barrier.wait()
        stacked = np.stack(self.board)
        self.barrier.wait()
        return stacked

    def collect(self, item):
        messages = self._exchange(ITEMS, pack(item))
        with PARSING:
            return list(map(unpack, messages))

    def add(self, vector):
        return self.stack(vector).sum(axis=0)


def on_hosts(count, job):
    """A future of `job(process)` for each process, and their links."""
    board, barrier, own = [None] * count, threading.Barrier(count, timeout=60), threading.local()
    links = [ThreadLink(number, board, barrier) for number in range(count)]

    def run(link):
        own.link = link
        return job(link.number)

    patch = mock.patch.object(processes, "link_for", lambda _: own.link)
    with patch, ThreadPoolExecutor(count) as pool:
        return [pool.submit(copy_context().run, run, link) for link in links], links


def split(function, cuts, X, y, *args, hold=lambda X: X, **given):
    """Each process's result, when the rows are cut at these places."""
    runs = [slice(*pair) for pair in pairwise([0, *cuts, len(y)])]
    by_row = {name: given[name] for name in BY_ROW if isinstance(given.get(name), np.ndarray)}

    def job(process):
        rows = runs[process]
        own = {name: value[rows] for name, value in by_row.items()}
        return function(hold(X[rows]), y[rows], *args, **given | own)

    return [future.result() for future in on_hosts(len(runs), job)[0]]
