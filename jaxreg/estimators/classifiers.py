"""The logistic estimators: the logistic family for two classes, and softmax for more."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import column_or_1d

from jaxreg.estimators.base import ChosenLambda, Estimator, OneLambda
from jaxreg.fitting import inputs
from jaxreg.fitting.results import Fit
from jaxreg.runtime.arrays import Host


class Classifier(ClassifierMixin, Estimator):
    def _response(self, y: Any, rows: int) -> tuple[Any, str]:
        array = inputs.as_array("y", y)
        if array.ndim == 2:
            y = column_or_1d(array, warn=True)
        classes, _ = inputs.as_labels("y", y, rows)
        return y, "softmax" if len(classes) > 2 else "logistic"

    def _adopt(self, model: Fit) -> None:
        super()._adopt(model)
        self.classes_ = model.classes
        self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        self.n_iter_ = np.atleast_1d(self.n_iter_)

    def decision_function(self, X: Any, *, offset: Any = None) -> Host:
        """(rows,), the log-odds of `classes_[1]`; or (rows, classes) with more than two."""
        return self._call("decision_function", X, offset)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Host:
        """(rows, classes), in the order of `classes_`."""
        return self._call("predict_proba", X, offset)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Host:
        """The logarithm of `predict_proba`, finite even where that rounds to 0."""
        eta = self.decision_function(X, offset=offset)
        return log_softmax(eta, axis=1) if eta.ndim == 2 else log_expit(np.c_[-eta, eta])

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The accuracy."""
        return accuracy_score(y, self.predict(X, offset=offset), sample_weight=sample_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class LogisticRegression(Classifier, OneLambda):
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
class LogisticRegressionCV(Classifier, ChosenLambda):
    """`LogisticRegression` with λ chosen by the held-out log loss, or by `metric`.

    The parameters are those of `jaxreg.cross_validate`.

    Attributes:
        classes_, coef_, intercept_, converged_, n_iter_: As in `LogisticRegression`.
        lam_, lam_1se_: The best λ, and the largest within one standard error of it.
        lams_: The grid.
        result_: The `jaxreg.CrossValidation`.
    """

    class_weight: Any = None
