"""Counts what a call asks of its devices: programs, launches, reads, and the bytes each way."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import jax
import numpy as np

from jaxreg.runtime import programs

COMPILED = "/jax/core/compile/backend_compile_duration"


@dataclass
class Launch:
    name: str
    arguments: tuple
    program: object  # as `jax.jit` gave it
    sent: int  # bytes
    reads: int = 0  # the times that Python then waited for arrays
    read: int = 0  # bytes


@dataclass
class Traffic:
    programs: int = 0  # all that JAX compiled, the eager operations among them
    launches: list = field(default_factory=list)  # but for the host's own tiles
    sent: list = field(default_factory=list)  # the arrays that went to a device
    read: list = field(default_factory=list)  # the bytes of each that came back

    def named(self, name):
        return [launch for launch in self.launches if launch.name == name]


@contextmanager
def traffic(cold=True):
    """With `cold`, no program has been compiled before."""
    log, kind, seen, waiting = Traffic(), type(jax.device_put(np.zeros(1))), [], [False]
    program, from_callback, get = programs._program, jax.make_array_from_callback, jax.device_get

    def note(tree):
        arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray)]
        log.sent += arrays
        return sum(x.nbytes for x in arrays)

    def put(tree, *args, put=jax.device_put, **kwargs):
        note(tree)
        return put(tree, *args, **kwargs)

    def by_shards(shape, sharding, share):
        return from_callback(shape, sharding, lambda index: note(x := share(index)) * 0 or x)

    def launching(function, static, shapes, options=(), loop=False):
        jitted = program(function, static, shapes, options, loop)

        def call(*args):
            log.launches.append(Launch(function.__name__, args, jitted, note(args)))
            return jitted(*args)

        return jitted if options else call

    def reading(function):
        def call(x, *args, **kwargs):
            on_device = isinstance(x, kind) and hasattr(x.sharding, "mesh")
            if on_device and log.launches and not any(x is other for other in seen):
                seen.append(x)
                log.read.append(x.nbytes)
                log.launches[-1].read += x.nbytes
                log.launches[-1].reads += not waiting[0]
            return function(x, *args, **kwargs)

        return call

    def getting(tree):
        """All its transfers start together, and are one wait."""
        before, waiting[0] = len(log.read), True
        found, waiting[0] = get(tree), False
        if len(log.read) > before:
            log.launches[-1].reads += 1
        return found

    def listen(event, seconds, **_):
        log.programs += event == COMPILED

    if cold:
        for kept in programs._KEPT:
            kept.cache_clear()
        jax.clear_caches()
    with ExitStack() as patches:
        for patch in [
            (jax, "device_put", put),
            (jax, "device_get", getting),
            (jax, "make_array_from_callback", by_shards),
            (programs, "_program", launching),
            (np, "asarray", reading(np.asarray)),
            (np, "array", reading(np.array)),
            (kind, "_value", property(reading(kind._value.fget))),
        ]:
            patches.enter_context(mock.patch.object(*patch))
        jax.monitoring.register_event_duration_secs_listener(listen)
        patches.callback(jax.monitoring.unregister_event_duration_listener, listen)
        yield log
