"""How a table becomes a matrix of features: plain data, which a result keeps and a file holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from jaxreg.inputs import checks, frames
from jaxreg.inputs.tables import columns as reading
from jaxreg.inputs.tables.columns import Column
from jaxreg.inputs.tables.parts import FeatureRun, Term, label_for, parts_of
from jaxreg.model.terms import AnyTerm, Interaction
from jaxreg.runtime.arrays import F32, F64, Host
from jaxreg.runtime.feedback import listed

# With at most so many features for each entry of a row, an array takes no more room than codes.
DENSE = 1.5
# The label of the columns that share a λ by default.
OTHER = "(other)"


@dataclass(frozen=True, eq=False)
class Encoding:
    columns: list[Column]
    terms: list[Term]
    named: bool  # whether the columns have names, or only numbers

    def __getstate__(self) -> dict[str, Any]:
        return {"columns": self.columns, "terms": self.terms, "named": self.named}

    @cached_property
    def parts(self) -> list[FeatureRun]:
        return parts_of(self.columns, self.terms, self.named)

    @cached_property
    def spans(self) -> list[slice]:
        """Each part's features."""
        ends = np.cumsum([0, *(part.width for part in self.parts)], dtype=object).tolist()
        return list(map(slice, ends, ends[1:]))

    @property
    def width(self) -> int:
        return self.spans[-1].stop

    @cached_property
    def entries(self) -> int:
        return sum(part.entries for part in self.parts)

    @property
    def dense(self) -> bool:
        return self.width <= DENSE * self.entries

    def names(self) -> list[str]:
        return [name for part in self.parts for name in part.names()]

    def refuse_clashes(self) -> None:
        """Penalty factors, groups and tables go by the names of features, columns and terms."""
        owners = {part.label: part.columns for part in self.parts}
        taken: set[str] = set()
        for part in self.parts:
            for name in part.names():
                owner = owners.get(name, part.columns)
                if name in taken or not set(owner) <= set(part.columns):
                    raise ValueError(
                        f"X's columns, levels and terms make two features named {name!r}. Rename "
                        "the column or the level."
                    )
                taken.add(name)

    def scaled(self) -> Host:
        """(features,): those that `standardize` applies to."""
        return np.concatenate([np.broadcast_to(part.scaled, part.width) for part in self.parts])

    def penalised(self) -> Host:
        found = np.ones(self.width, bool)
        for part, span in zip(self.parts, self.spans, strict=True):
            found[span][list(part.free)] = False
        return found

    def by_label(self) -> dict[Any, slice]:
        """The features of each column or term."""
        found: dict[Any, slice] = {}
        for part, span in zip(self.parts, self.spans, strict=True):
            found[part.label] = slice(found.get(part.label, span).start, span.stop)
        return found

    def groups(self) -> list[Any]:
        """(features,): the default labels for tuning."""
        own = {part.label for part in self.parts if part.tuned}
        return [
            str(p.label) if p.label in own else OTHER for p in self.parts for _ in range(p.width)
        ]

    def place_of(self, what: str, column: Any) -> int:
        return place_of(what, column, [column.name for column in self.columns])

    def key_of(self, term: Term) -> Any:
        return label_for([self.columns[j] for j in term.columns], self.named, term.is_product)

    def label_of(self, what: str, key: Any) -> Any:
        """From a label, a term, or the name or number of a column, which a term may have taken."""
        labels = list(dict.fromkeys(part.label for part in self.parts))
        if isinstance(key, AnyTerm):
            columns = [self.columns[self.place_of(what, column)] for column in key.columns]
            is_product = isinstance(key, Interaction) or getattr(key, "by", None) is not None
            if (label := label_for(columns, self.named, is_product)) not in labels:
                raise ValueError(f"{what} names {key!r}, which is not among the terms.")
            return label
        if key in labels:
            return key
        if isinstance(key, str) and key not in (column.name for column in self.columns):
            raise ValueError(
                f"{what} names {key!r}, but X's columns and terms are {listed(labels, 12)}."
            )
        j = self.place_of(what, key)
        for term in sorted(self.terms, key=lambda term: term.is_product):
            if term.kind != "interaction" and j in term.columns and j != term.by:
                return self.key_of(term)
        return self.columns[j].name

    def features_of(self, what: str, keys: Any) -> list[range]:
        """For each of some keys as `label_of` takes them, or names of single features."""
        spans, names = self.by_label(), {}
        if not all(key in spans for key in keys):
            names = {name: slice(j, j + 1) for j, name in enumerate(self.names())}
        found = (
            spans.get(key) or names.get(key) or spans[self.label_of(what, key)] for key in keys
        )
        return [range(span.start, span.stop) for span in found]

    def by_feature(self, what: str, value: Any, default: Any) -> Any:
        """One value per feature, from those of the columns and terms, or of the features."""
        value = checks.keyed(value, [column.name for column in self.columns])
        if not isinstance(value, Mapping):
            if np.shape(value) != (len(self.columns),) or len(value) == self.width:
                return value
            value = dict(
                zip((c.name for c in self.columns), np.asarray(value).tolist(), strict=True)
            )
        found = [default] * self.width
        if OTHER in value:  # As in `Tuning.lam_of`, whose keys are those of `groups`.
            labels = {str(part.label): part.label for part in self.parts}
            found = [value[OTHER] if group == OTHER else default for group in self.groups()]
            value = {labels.get(key, key): own for key, own in value.items() if key != OTHER}
        pairs = zip(self.features_of(what, value), value.values(), strict=True)
        # A single feature's value overrides its column's.
        for span, own in sorted(pairs, key=lambda pair: -len(pair[0])):
            found[span.start : span.stop] = [own] * len(span)
        return found

    def values(self, X: Any, counted: Host | None = None) -> list[Any]:
        """The columns of new rows, matched by name where both have names, and cleaned."""
        X = frames.received("X", X)
        names, given = [column.name for column in self.columns], checks.column_names(X)
        if self.named and given is not None:
            frames.require_columns(given, names)
        else:
            X = X if given is not None else in_memory(X)
            if X.shape[1] != len(names):
                raise ValueError(
                    f"X has {X.shape[1]} columns, but the fit has {len(names)}. Pass the raw rows."
                )
            names = given or names
        if not X.shape[0]:
            raise ValueError(f"X has no rows: its shape is {X.shape}.")
        of_levels = [column.levels is not None for column in self.columns]
        found = reading.read(X, names, of_levels, [column.length for column in self.columns])
        return reading.cleaned(self.columns, found, counted)

    def matrix(self, values: list[Any]) -> Any:
        """From the cleaned columns: an array, or a CSR array whose indices are the codes."""
        numbers = [own[0] for own in values if isinstance(own, tuple)]
        m, single = len(numbers[0] if numbers else values[0]), {x.dtype for x in numbers} == {F32}
        dtype, count = F32 if single and not self.terms else F64, self.entries
        lists = [own for own in numbers if own.ndim == 2]
        if lists and lists[0].shape[1] == self.width:
            return lists[0].astype(dtype, copy=False)
        if self.dense:
            out = np.zeros((m, self.width), dtype, "C" if lists else "F")
            every = np.arange(m)[:, None]
        else:
            index = np.int32 if max(m * count, self.width) < 2**31 else np.int64
            out, indices, start = np.empty((m, count), dtype), np.empty((m, count), index), 0
        for part, span in zip(self.parts, self.spans, strict=True):
            with np.errstate(over="ignore", invalid="ignore"):  # The fit names such a feature.
                entries, places = part.make(values)
            if not self.dense:
                own, start = slice(start, start + part.entries), start + part.entries
                out[:, own], indices[:, own] = entries, places + index(span.start)
            elif part.entries == part.width:
                out[:, span] = entries
            else:
                out[every, places + span.start] = entries
        if self.dense:
            return out
        starts = np.arange(0, m * count + 1, count, dtype=index)
        found = sparse.csr_array((out.ravel(), indices.ravel(), starts), (m, self.width))
        found.eliminate_zeros()
        return found


def place_of(what: str, column: Any, names: list[Any]) -> int:
    """Of a column, by its name or else its number."""
    if column in names:
        return names.index(column)
    if isinstance(column, int | np.integer) and 0 <= column < len(names):
        return int(column)
    raise ValueError(f"{what} names {column!r}, but X's columns are {listed(names)}.")


def in_memory(X: Any) -> Host:
    X, _ = checks.as_matrix(X)
    if sparse.issparse(X):
        raise TypeError(
            "terms and missing='mean' need a data frame or an array, but X is sparse. Make the "
            "features first."
        )
    return checks.read_rows(X, slice(0, X.shape[0]))
