"""Classifiers by least squares on targets of ±1: one for two classes, and otherwise one each."""

import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import column_or_1d

from jaxreg.design.hosts import Hosts
from jaxreg.design.memory import check_result
from jaxreg.engine.problem import Response
from jaxreg.estimators.base import ByHeldOutLoss, OneLambda
from jaxreg.estimators.classifiers import Classifier
from jaxreg.inputs import checks
from jaxreg.inputs.frames import warn_reordered
from jaxreg.inputs.gaps import as_weights
from jaxreg.inputs.options import whole_number
from jaxreg.inputs.response import encode
from jaxreg.inputs.setup import Setup
from jaxreg.inputs.times import is_in_time
from jaxreg.model.families import resolve
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.selection.splits import k_splits


class _ByLabels(NamedTuple):
    """A caller's splitter, which gets the labels and not the targets of ±1."""

    splitter: Any
    y: Any

    def split(self, X: Any, _: Any, groups: Any) -> Any:
        return self.splitter.split(X, self.y, groups)

    def get_n_splits(self) -> int:
        return self.splitter.get_n_splits()


@dataclass(kw_only=True, eq=False, repr=False)
class BySquares(Classifier):
    class_weight: Any = None

    def _response(self, y: Any, rows: int) -> tuple[Response, str]:
        array = checks.as_array("y", y)
        several = array.ndim == 2 and array.shape[1] > 1
        y = column_or_1d(array, warn=True) if array.ndim == 2 and not several else y
        if several and not np.isin(array, (0, 1)).all():
            if not np.isin(array, (-1, 1)).all():
                raise ValueError("Several columns of y must be 0 or 1. For numbers, use Ridge.")
            y = array > 0
        elif (
            array.dtype.kind == "f"
            and np.any(array > np.floor(array))
            and len(np.unique(array)) > 2
        ):
            raise ValueError("y is continuous, and not class labels. For numbers, use Ridge.")
        return encode(resolve("logistic" if several else "softmax"), y, rows), "linear"

    def _arguments(self, X: Any, y: Any, least_rows: int, **given: Any) -> dict[str, Any]:
        warn_reordered(X=X, y=y, sample_weight=given["sample_weight"])
        arguments = super()._arguments(X, y, least_rows, **given)
        response, class_weight = arguments["y"], arguments.pop("class_weight")
        codes, classes = response.values.astype(np.intp), response.classes
        self._several = response.many
        self.classes_ = np.arange(codes.shape[1]) if response.many else classes
        if class_weight is not None:
            labels = codes if response.many else classes[codes[:, 0]]
            factor = compute_sample_weight(class_weight, labels)
            factor = checks.finite("class_weight", factor, "row", signed=False)
            arguments["sample_weight"] = factor * as_weights(given["sample_weight"], len(codes))
        if response.many or len(classes) == 2:
            positive = codes if response.many else codes[:, 0]
        else:
            what = f"The targets of {len(classes):,} classes"
            check_result(2 * len(codes) * len(classes), what, "Is y an id, and not a class label?")
            positive = codes == np.arange(len(classes))
        arguments["y"] = np.where(positive, np.int8(1), np.int8(-1))
        return arguments | self._folds(arguments, y, None if response.many else codes[:, 0])

    def _folds(self, arguments: dict[str, Any], y: Any, codes: Host | None) -> dict[str, Any]:
        return {}

    def _adopt(self, model: Fit) -> None:
        super()._adopt(model)
        self.intercept_ = np.atleast_1d(self.intercept_)
        self.converged_, self.n_iter_ = bool(np.all(model.converged)), int(np.max(model.n_iter))

    def _described(self, setup: Setup, coef: Host) -> tuple[Setup, Host]:
        if getattr(self, "_several", False):
            return setup._replace(family="logistic", classes=np.arange(2), many=True), coef
        return super()._described(setup._replace(many=False), coef)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class RidgeClassifier(BySquares, OneLambda):
    """Ridge regression on ±1, which predicts the class with the highest output.

    `lam` is scikit-learn's `alpha`. A y with several columns of 0 and 1 gives each row several
    labels. The other parameters are the options of `jaxreg.fit`.

    Attributes:
        classes_: The labels in sort order.
        coef_: (features,) for two classes, and otherwise (classes, features).
        intercept_: (1,) or (classes,).
        lam_, converged_, n_iter_: One value for all the classes.
        result_: The `jaxreg.Fit` of the targets of ±1.

    >>> from jaxreg.estimators import RidgeClassifier
    >>> X, y = [[0], [1], [2], [3], [4], [5], [6], [7]], list("aabababb")
    >>> RidgeClassifier(lam=1).fit(X, y).predict([[0], [9]]).tolist()
    ['a', 'b']
    """


@dataclass(kw_only=True, eq=False, repr=False)
class RidgeClassifierCV(BySquares, ByHeldOutLoss):
    """`RidgeClassifier` with one λ for all classes, chosen by the held-out squared error on ±1.

    `cv` is exact leave-one-out by default, as in scikit-learn, and a number of folds is stratified.
    The other parameters are those of `jaxreg.cross_validate`.

    Attributes:
        classes_, coef_, intercept_, converged_, n_iter_: As in `RidgeClassifier`.
        lam_, lam_1se_: The best λ, and the largest within one standard error of it.
        lams_: The grid.
        result_: The `jaxreg.CrossValidation` of the targets of ±1.
    """

    cv: Any = "loo"

    def _folds(self, arguments: dict[str, Any], y: Any, codes: Host | None) -> dict[str, Any]:
        cv, groups = "loo" if self.cv is None else self.cv, arguments["groups"]
        if isinstance(cv, numbers.Real):
            hosts, seed = Hosts([len(arguments["y"])]), whole_number("seed", self.seed, 0)
            in_time, given = is_in_time(arguments["X"]) or is_in_time(y), arguments["sample_weight"]
            weight = checks.row_weights(1 if given is None else given, hosts.rows).max(axis=1)
            cv, groups = k_splits(cv, hosts, codes, groups, seed, in_time, weight), None
        elif hasattr(cv, "split") and not isinstance(cv, str):
            cv = _ByLabels(cv, y)
        return {"cv": cv, "groups": groups, "per_target": False}
