"""Find the encoding for the rows that a fit is given, within its memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.design.columns import Collect
from jaxreg.design.memory import Memory
from jaxreg.design.merging import patterns
from jaxreg.inputs import checks, frames
from jaxreg.inputs.tables import columns as reading
from jaxreg.inputs.tables import lists
from jaxreg.inputs.tables.encoding import Encoding, in_memory
from jaxreg.inputs.tables.terms import TermFitter, as_terms, boolean_by
from jaxreg.runtime.arrays import Host

# The bytes of a cell while it is read, of an entry in CSR, and of a feature's name and penalty.
CELL, ENTRY, FEATURE = 10, 12, 100
REMEDY = "or use fewer rows, columns or terms"


def encoded(
    arguments: Mapping[str, Any], memory: Memory, collect: Collect
) -> tuple[Any, Encoding, Memory, Host | None] | None:
    """The features, their encoding, the memory that is left and the rows' `patterns`, or None if X
    needs no encoding.
    """
    X, missing = arguments["X"], arguments.get("missing", "error")
    terms, names = as_terms(arguments.get("terms")), checks.column_names(X)
    if not isinstance(missing, str) or missing not in ("error", "mean"):
        raise ValueError(f"missing must be 'error' or 'mean', not {missing!r}.")
    of_levels = frames.holds_levels(X, missing == "mean") if frames.is_frame(X) else []
    lengths = lists.lengths(X) if of_levels else {}
    for j in boolean_by(terms, X) if of_levels else ():
        of_levels[j] = True
    every = collect((np.flatnonzero(of_levels).tolist(), [*lengths.values()], repr(terms), missing))
    if any(other != every[0] for other in every):
        raise ValueError(
            "The processes differ in terms, missing, or the columns that hold levels or lists."
        )
    if not (terms or missing == "mean" or any(of_levels) or lengths):
        return None
    checks.refuse_file(X)
    if hasattr(X, "shape"):
        cells = np.prod(X.shape, dtype=float) + X.shape[0] * sum(lengths.values())
        memory.require(CELL * cells, "Reading X's columns", REMEDY)
    X = in_memory(X) if names is None else X
    if 0 in X.shape:
        checks.as_matrix(np.empty(X.shape))
    own = names or list(range(X.shape[1]))
    values = reading.read(X, own, of_levels or [False] * len(own), [*map(lengths.get, own)])
    counted = _counted(arguments, X.shape[0], collect)
    columns = reading.learn(own, values, counted, missing == "mean", collect)
    values = reading.cleaned(columns, values, counted)
    fitter = TermFitter(columns, values, counted, collect)
    fitted = fitter.fitted(terms, arguments.get("fit_intercept", True))
    encoding, m = Encoding(columns, fitted, names is not None), X.shape[0]
    for part in encoding.parts:
        if len(part.columns) > 1 and part.label in own:
            raise ValueError(
                f"X has a column {part.label!r}, which is also a term's name. Rename it."
            )
    size = m * (8 * encoding.width if encoding.dense else ENTRY * encoding.entries)
    size, what = size + FEATURE * encoding.width, f"Making {encoding.width:,} features of X"
    # A column of lists is copied as it stands, and the other parts are made in temporaries.
    widest = max(0 if part.label in lengths else part.entries for part in encoding.parts)
    cells = len(own) + sum(lengths.values())
    memory.require(size + m * (CELL * cells + 16 * widest), what, REMEDY)
    encoding.refuse_clashes()
    arrays = (x for own in values for x in (own if isinstance(own, tuple) else [own]))
    alike = patterns((x for array in arrays for x in array.reshape(m, -1).T), m)
    return encoding.matrix(values), encoding, memory.less(size, what, REMEDY), alike


def _counted(arguments: Mapping[str, Any], m: int, collect: Collect) -> Host:
    """Which rows have weight. If none has, the check of the weights says so."""
    counted, by_class = np.ones(m, bool), arguments.get("class_weight")
    if arguments.get("sample_weight") is not None:
        counted &= checks.row_weights(arguments["sample_weight"], m).any(axis=1)
    if isinstance(by_class, Mapping) and not all(by_class.values()):
        y = checks.as_array("y", arguments["y"])
        if y.shape == (m,):
            counted &= ~np.isin(y, [label for label, weight in by_class.items() if not weight])
    return counted if any(collect(bool(counted.any()))) else ~counted
