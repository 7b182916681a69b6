"""Makes small data take the routes that its size would never choose."""

import os

from jaxreg.design.route import Route

LBFGS = Route(lbfgs_passes=60)
ROUTES = {
    "chosen": Route(),
    "lbfgs": LBFGS,
    # A block of two axes and a diagonal, as wide data has.
    "axes": LBFGS._replace(axes=True, leading=2),
    "columns": LBFGS._replace(axes=False, leading=2),
    "exact": Route(lbfgs_passes=0),
    "conjugate": Route(lbfgs_passes=1, exact=False, axes=True, leading=2),
    # Float32, threads, and samples of the rows for the preconditioner and the bound.
    "large": Route(large=True),
    "matrix-free": Route(matrix_free=True),
    "sparse blocks": Route(compressed=True, matrix_free=False),
    "compiled": LBFGS._replace(jit=True),
    "device": Route(card=True),
    "device, matrix-free": Route(card=True, matrix_free=True),
    "device, large": Route(card=True, large=True),
}


def forced(route, **more):
    always = {"jit": True} if os.environ.get("JAXREG_TEST_JIT") else {}
    return ROUTES[route]._replace(**always | more).forced()
