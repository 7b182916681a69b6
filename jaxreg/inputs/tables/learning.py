"""Find the encoding for the rows that a fit is given, within its memory."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.design.columns import Collect, are_constant, bulk
from jaxreg.design.memory import Memory
from jaxreg.design.merging import patterns
from jaxreg.inputs import checks, frames
from jaxreg.inputs.tables import columns as reading
from jaxreg.inputs.tables.columns import Column
from jaxreg.inputs.tables.encoding import Encoding, in_memory, place_of
from jaxreg.inputs.tables.parts import Term
from jaxreg.model.terms import Interaction, Polynomial, Smooth, spline_basis
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed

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
    terms, names = _as_terms(arguments.get("terms")), checks.column_names(X)
    if not isinstance(missing, str) or missing not in ("error", "mean"):
        raise ValueError(f"missing must be 'error' or 'mean', not {missing!r}.")
    of_levels = frames.holds_levels(X, missing == "mean") if frames.is_frame(X) else []
    every = collect((np.flatnonzero(of_levels).tolist(), repr(terms), missing))
    if any(other != every[0] for other in every):
        raise ValueError("The processes differ in terms, missing, or the columns that hold levels.")
    if not (terms or missing == "mean" or any(of_levels)):
        return None
    checks.refuse_file(X)
    if hasattr(X, "shape"):
        memory.require(CELL * np.prod(X.shape, dtype=float), "Reading X's columns", REMEDY)
    X = in_memory(X) if names is None else X
    if 0 in X.shape:
        checks.as_matrix(np.empty(X.shape))
    own = names or list(range(X.shape[1]))
    values = reading.read(X, own, of_levels or [False] * len(own))
    counted = _counted(arguments, X.shape[0], collect)
    columns = reading.learn(own, values, counted, missing == "mean", collect)
    values = reading.cleaned(columns, values, counted)
    fitted = [_fitted(term, columns, values, counted, collect) for term in terms]
    if not arguments.get("fit_intercept", True):
        _require_constant(terms, columns, values, counted, collect)
    _refuse_repeats(terms, fitted, own)
    encoding, m = Encoding(columns, fitted, names is not None), X.shape[0]
    for part in encoding.parts:
        if len(part.columns) > 1 and part.label in own:
            raise ValueError(
                f"X has a column {part.label!r}, which is also a term's name. Rename it."
            )
    size = m * (8 * encoding.width if encoding.dense else ENTRY * encoding.entries)
    size, what = size + FEATURE * encoding.width, f"Making {encoding.width:,} features of X"
    widest = max(part.entries for part in encoding.parts)
    memory.require(size + m * (CELL * len(own) + 16 * widest), what, REMEDY)
    encoding.refuse_clashes()
    alike = patterns((x for own in values for x in (own if isinstance(own, tuple) else [own])), m)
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


def _require_constant(
    terms: list[Any], columns: list[Column], values: list[Any], counted: Host, collect: Collect
) -> None:
    """A smooth has no constant of its own. Without an intercept, another column must supply it."""
    for term in [term for term in terms if isinstance(term, Smooth)][:1]:
        if any(column.levels is not None for column in columns):
            return
        numbers = np.column_stack([own[0][counted] for own in values])
        if not np.any(
            are_constant(numbers, collect) & np.any(collect(numbers.any(axis=0)), axis=0)
        ):
            raise ValueError(
                f"{term!r} has no constant of its own, so its curve needs the intercept. Leave out "
                "fit_intercept=False."
            )


def _as_terms(terms: Any) -> list[Any]:
    terms = [] if terms is None else list(terms) if isinstance(terms, list | tuple) else [terms]
    for term in terms:
        if not isinstance(term, Smooth | Interaction | Polynomial):
            raise TypeError(
                f"terms must list jaxreg.Smooth, Interaction or Polynomial objects, not {term!r}."
            )
    return terms


def _fitted(
    term: Any, columns: list[Column], values: list[Any], counted: Host, collect: Collect
) -> Term:
    places = [place_of(repr(term), name, [c.name for c in columns]) for name in term.columns]
    if len(set(places)) < len(places):
        raise ValueError(f"{term!r} names a column twice. For its powers, use Polynomial's degree.")
    if isinstance(term, Interaction):
        return Term("interaction", places)
    for column in (columns[j] for j in places if columns[j].levels is not None):
        raise TypeError(f"{term!r} needs numbers, but X's column {column.name!r} holds levels.")
    if isinstance(term, Polynomial):
        return Term("polynomial", places, int(term.degree))
    filled, gaps = values[places[0]]
    x = filled[counted & ~gaps]
    if are_constant(x[:, None], collect)[0]:
        raise ValueError(f"{term!r} needs a column that varies, but every value is {filled[0]:g}.")
    span, far = bulk(x, collect)
    return Term("smooth", places, span=span, basis=spline_basis(term.size), far=far)


def _refuse_repeats(terms: list[Any], fitted: list[Term], names: list[Any]) -> None:
    replaced = Counter(j for term in fitted if term.kind != "interaction" for j in term.columns)
    if twice := [names[j] for j, count in replaced.items() if count > 1]:
        raise ValueError(
            f"terms: column {listed(twice)} is in more than one Smooth or Polynomial, each of "
            "which takes its place. Keep one."
        )
    pairs = [sorted(term.columns) if term.kind == "interaction" else None for term in fitted]
    for k, pair in enumerate(pairs):
        if pair and pair in pairs[:k]:
            raise ValueError(f"terms lists {terms[k]!r} twice. Keep one.")
