"""The names under which results are stored.

Every name on the left is a promise to the files that users already have. Classes and attributes
on the right may be renamed and moved. A new or changed field needs a new `VERSION`, a reader
for the old one, and files of the new one in tests/saved.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxreg.fitting.kernels import Pairwise
from jaxreg.fitting.results import Factored, Fit, Setup, Sweep
from jaxreg.fitting.tables.columns import Column
from jaxreg.fitting.tables.encoding import Encoding
from jaxreg.fitting.tables.parts import Term
from jaxreg.functional.descent import Descent
from jaxreg.selection.cross_validation import CrossValidation
from jaxreg.selection.tuning.result import Tuning
from jaxreg.uncertainty.results import Bootstrap, PermutationTest, StandardErrors

VERSION = 3


class Record(NamedTuple):
    cls: type
    fields: Mapping[str, str]  # the name in the file → the attribute


def _record(cls: type, same: str, **renamed: str) -> Record:
    """`same` lists the fields whose attributes have the names that the file uses."""
    return Record(cls, {name: name for name in same.split()} | renamed)


RESULTS = {
    "fit": _record(Fit, "coef intercept lam converged status n_iter", setup="_setup"),
    "sweep": _record(
        Sweep, "lams intercept converged status n_iter train_loss", coef="_coef", setup="_setup"
    ),
    "cross_validation": _record(
        CrossValidation,
        "lams loss mean_loss std_error score mean_score metric best_lam lam_1se converged "
        "status reason predictions best sweep",
        setup="_setup",
    ),
    "descent": _record(Descent, "theta costs grad_norm lam"),
    "tuning": _record(
        Tuning,
        "feature_groups membership lams mean_loss single_lam single_loss converged status n_iter "
        "best",
        setup="_setup",
    ),
    "bootstrap": _record(Bootstrap, "coef intercept converged status fit seed", units="_units"),
    "standard_errors": _record(
        StandardErrors,
        "coef intercept covariance kind degrees_of_freedom dispersion residual_freedom fit",
        small_covariance="_covariance",
    ),
    "permutation_test": _record(
        PermutationTest,
        "p_value score null_scores best_lam null_lams lams metric converged null_converged "
        "status null_status",
        setup="_setup",
    ),
}

# What results hold, but is not saved on its own.
PARTS = {
    "setup": _record(
        Setup,
        "family classes feature_names target_names has_offset fit_intercept standardize "
        "penalty_factor class_weight feature_std encoding penalty_matrix kernel",
        has_target_axis="many",
    ),
    "encoding": _record(Encoding, "columns terms named"),
    "column": _record(Column, "name levels gaps mean"),
    "term": _record(Term, "kind columns degree span basis"),
    "kernel": _record(Pairwise, "name options rows names centre std"),
    "factored": _record(Factored, "basis coords fit penalty dtype"),
}

RECORDS = RESULTS | PARTS


def from_version_1(tag: str, fields: dict[str, Any]) -> dict[str, Any]:
    """A record's fields, with those that version 2 added. A result reads None as not recorded."""
    added = {"status": None, "null_status": None, "reason": None, "dtype": "float64"}
    if tag == "sweep" and isinstance(fields["coef"], Factored):
        fields = fields | {"coef": fields["coef"]._replace(dtype=fields["intercept"].dtype.name)}
    return added | fields


def from_version_2(tag: str, fields: dict[str, Any]) -> dict[str, Any]:
    return (
        dict.fromkeys(["feature_std", "encoding", "penalty_matrix", "kernel", "small_covariance"])
        | fields
    )


# Each brings a record of that version up to the next.
UPGRADES = {1: from_version_1, 2: from_version_2}
