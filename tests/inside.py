"""An engine on its own, for the tests that look inside it."""

import numpy as np

from jaxreg.design.passes import Data
from jaxreg.engine.build import Frames, engine_for, shape_of
from jaxreg.engine.iterative import rows_of
from jaxreg.inputs.preparation import prepare


def engine_of(X, y, pairs, **options):
    """It and its design, for these pairs of training and held-out weights."""
    problem = prepare(X, y, options)
    rows, data = rows_of(problem, pairs, slice(0, 1)), Data(problem.design, np.inf)
    frames, factor = Frames(data, data, None), problem.factors(rows.weight)
    shape = shape_of(problem, len(pairs))
    return engine_for(problem, shape, frames, rows, factor, len(pairs)), problem.design
