"""The logistic estimators: the logistic family for two classes, and softmax for more."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted, column_or_1d

from jaxreg.design.hosts import ALONE
from jaxreg.design.memory import available
from jaxreg.engine.batch import FAR
from jaxreg.engine.status import Status
from jaxreg.estimators.base import ChosenLambda, Estimator, OneLambda
from jaxreg.inputs import checks
from jaxreg.inputs.conversion import converted
from jaxreg.inputs.frames import warn_reordered
from jaxreg.inputs.gaps import as_weights
from jaxreg.inputs.response import class_weights, encode
from jaxreg.inputs.setup import Setup
from jaxreg.model.families import resolve
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host, class_totals


class Classifier(ClassifierMixin, Estimator):
    def _described(self, setup: Setup, coef: Host) -> tuple[Setup, Host]:
        check_is_fitted(self, "classes_")
        classes, coef = np.asarray(self.classes_), coef.reshape(len(coef), -1)
        if len(classes) != max(coef.shape[1], 2):
            raise ValueError(
                f"classes_ has {len(classes)} labels, but coef_ has {coef.shape[1]} rows."
            )
        family, coef = ("softmax", coef) if coef.shape[1] > 1 else ("logistic", coef[:, 0])
        return setup._replace(family=family, classes=classes), coef

    def decision_function(self, X: Any, *, offset: Any = None) -> Host:
        """(rows,), positive for `classes_[1]`; or (rows, classes) with more than two."""
        return self._call("decision_function", X, offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The accuracy."""
        warn_reordered(X=X, y=y, sample_weight=sample_weight)
        labels = self.predict(X, offset=offset)
        weight = as_weights(sample_weight, len(labels))
        return accuracy_score(y, labels, sample_weight=weight)


class Logistic(Classifier):
    def _response(self, y: Any, rows: int) -> tuple[Any, str]:
        array = checks.as_array("y", y)
        if array.ndim == 2:
            y = column_or_1d(array, warn=True)
        classes, _ = checks.as_labels("y", y, rows)
        return y, "softmax" if len(classes) > 2 else "logistic"

    def _constant(self, arguments: dict[str, Any], lam: Any) -> Fit | None:
        """Where only one class has weight, as in a bag that missed a rare one, it is certain."""
        if arguments["sample_weight"] is None and not isinstance(
            arguments["class_weight"], Mapping
        ):
            return None
        X, family = arguments["X"], arguments["family"]
        response = encode(resolve(family), arguments["y"], X.shape[0])
        weight = as_weights(arguments["sample_weight"], X.shape[0])
        totals = class_totals(response.values[:, 0], weight, 2)
        by_class = class_weights(arguments["class_weight"], response, weight, ALONE)
        present = (totals if by_class is None else totals * by_class[0]) > 0
        if present.sum() != 1:
            return None
        X, names, encoding, *_ = converted(arguments, available(None))
        intercept = FAR * (present - 1.0) if len(present) > 2 else FAR * np.diff(present * 1.0)[0]
        flags = arguments["offset"] is not None, True, False
        setup = Setup(
            family, response.classes, names, None, False, *flags, np.ones(X.shape[1]), None
        )
        setup = setup._replace(encoding=encoding)
        coef = np.zeros((X.shape[1], *np.shape(intercept)))
        return Fit(coef, intercept, lam, False, 0, setup, Status.NO_MINIMUM)

    def _adopt(self, model: Fit) -> None:
        super()._adopt(model)
        self.classes_ = model.classes
        self.coef_, self.intercept_ = np.atleast_2d(model.coef.T), np.atleast_1d(self.intercept_)
        self.n_iter_ = np.atleast_1d(self.n_iter_)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Host:
        """(rows, classes), in the order of `classes_`."""
        return self._call("predict_proba", X, offset)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Host:
        """The logarithm of `predict_proba`, finite even where that rounds to 0."""
        eta = self.decision_function(X, offset=offset)
        return log_softmax(eta, axis=1) if eta.ndim == 2 else log_expit(np.c_[-eta, eta])


@dataclass(kw_only=True, eq=False, repr=False)
class LogisticRegression(Logistic, OneLambda):
    """Logistic regression with an L2 penalty: multinomial, if y has more than two classes.

    `lam` is scikit-learn's `1/C`, which is its `alpha` from version 1.10. The other parameters are
    the options of `jaxreg.fit`.

    Attributes:
        classes_: The labels in sort order.
        coef_: (1, features) for two classes, and otherwise (classes, features).
        intercept_: (1,) or (classes,).
        lam_, converged_: A number and a flag.
        n_iter_: (1,), the passes over the data.
        result_: The `jaxreg.Fit`.

    >>> from jaxreg.estimators import LogisticRegression
    >>> X, y = [[0], [1], [2], [3], [4], [5], [6], [7]], list("aabababb")
    >>> LogisticRegression(lam=1).fit(X, y).predict([[0], [9]]).tolist()
    ['a', 'b']
    """

    class_weight: Any = None


@dataclass(kw_only=True, eq=False, repr=False)
class LogisticRegressionCV(Logistic, ChosenLambda):
    """`LogisticRegression` with λ chosen by the held-out log loss, or by `metric`.

    The parameters are those of `jaxreg.cross_validate`.

    Attributes:
        classes_, coef_, intercept_, converged_, n_iter_: As in `LogisticRegression`.
        lam_, lam_1se_: The best λ, and the largest within one standard error of it.
        lams_: The grid.
        result_: The `jaxreg.CrossValidation`.
    """

    class_weight: Any = None
