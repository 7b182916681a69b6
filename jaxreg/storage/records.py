"""The names under which results are stored.

Every name on the left is a promise to the files that users already have. Classes and attributes
on the right may be renamed and moved. A new or changed field needs a new `VERSION`, a reader
for the old one, and files of the new one in tests/saved.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxreg.batch import Batch
from jaxreg.design.factor import square_root
from jaxreg.functional.descent import Descent
from jaxreg.inputs.kernels import Pairwise
from jaxreg.inputs.setup import Setup
from jaxreg.inputs.tables.columns import Column
from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.inputs.tables.parts import Term
from jaxreg.results import Factored, Fit, Sweep
from jaxreg.selection.result import CrossValidation
from jaxreg.tuning.result import Tuning
from jaxreg.uncertainty.results import Bootstrap, PermutationTest, StandardErrors

VERSION = 5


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
        "status reason predictions best sweep test_lam test_loss test_score",
        setup="_setup",
    ),
    "batch": _record(Batch, "batch_axis", results="_results"),
    "descent": _record(Descent, "theta costs grad_norm lam"),
    "tuning": _record(
        Tuning,
        "feature_groups membership lams mean_loss single_lam single_loss converged status n_iter "
        "best criterion dispersion degrees_of_freedom spreads predictions",
        setup="_setup",
    ),
    "bootstrap": _record(Bootstrap, "coef intercept converged status fit seed", units="_units"),
    "standard_errors": _record(
        StandardErrors,
        "coef intercept covariance kind degrees_of_freedom dispersion residual_freedom fit "
        "shrinkage",
        covariance_root="_root",
        level_priors="_priors",
    ),
    "permutation_test": _record(
        PermutationTest,
        "p_value score null_scores best_lam null_lams lams metric converged null_converged "
        "status null_status permute",
        setup="_setup",
    ),
}

# What results hold, but is not saved on its own.
PARTS = {
    "setup": _record(
        Setup,
        "family classes feature_names target_names has_offset fit_intercept standardize "
        "penalty_factor class_weight feature_std encoding penalty_matrix kernel "
        "weight_sums consecutive_folds feature_mean feature_range searched",
        has_target_axis="many",
    ),
    "encoding": _record(Encoding, "columns terms named"),
    "column": _record(Column, "name levels gaps mean length range"),
    "term": _record(Term, "kind columns degree span basis far free_lines"),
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


def from_version_3(tag: str, fields: dict[str, Any]) -> dict[str, Any]:
    added: dict[str, Any] = {"weight_sums": None, "consecutive_folds": False, "far": ()}
    added |= {"permute": "rows", "shrinkage": False, "level_priors": None, "covariance_root": None}
    added |= {"feature_mean": None, "feature_range": None, "length": None, "range": None}
    added |= {"free_lines": (0,), "test_lam": None, "test_loss": None, "test_score": None}
    if tag == "tuning":
        added |= dict.fromkeys(["dispersion", "degrees_of_freedom", "spreads", "predictions"])
        added["criterion"] = "folds"
    if tag == "standard_errors":
        known = [fields[name] for name in ("covariance", "small_covariance")]
        for covariance in (matrix for matrix in known if matrix is not None):
            added["covariance_root"] = _root_of(covariance)
    return added | fields


def from_version_4(tag: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fits in a search's result had their λ chosen. One that was saved alone cannot say."""
    if tag == "tuning":
        return fields | {"best": _searched(fields["best"], fields["membership"])}
    if tag == "cross_validation" and len(fields["lams"]) > 1:
        return fields | {name: _searched(fields[name], 0) for name in ("best", "sweep")}
    return {"searched": None} | fields


def _searched(model: Any, groups: Any) -> Any:
    if not isinstance(model, Fit | Sweep):
        return model
    return replace(model, _setup=model._setup._replace(searched=groups))


def _root_of(covariance: Any) -> Any:
    """(1 + features, terms[, outputs]), from any shape of `StandardErrors.covariance`."""
    if covariance.ndim == 4:
        size = covariance[0, 0].size
        root = square_root(covariance.reshape(size, size))
        return root.reshape(size, *covariance.shape[:2]).swapaxes(0, 1)
    return square_root(covariance.T).T


# Each brings a record of that version up to the next.
UPGRADES = {1: from_version_1, 2: from_version_2, 3: from_version_3, 4: from_version_4}
