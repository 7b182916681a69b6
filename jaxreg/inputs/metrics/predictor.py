"""What a scorer of scikit-learn's kind is handed in place of a fitted estimator."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.inputs import checks
from jaxreg.model.families import Likelihood
from jaxreg.runtime.arrays import Host

# Gives the coefficients (classes or 1, features) and their intercepts.
Coefficients = Callable[[], tuple[Host, Host]]
# Gives the matrix for raw rows.
Features = Callable[[Any], Any]


class FoldRegressor:
    """One target at one λ. For the scored rows `X`, η (classes or 1, rows) is already known."""

    def __init__(
        self,
        likelihood: Likelihood,
        X: Any,
        eta: Host,
        model: Coefficients | None,
        features: Features | None,
    ) -> None:
        self._likelihood, self._X, self._known = likelihood, X, eta
        self._model, self._features = model, features

    @cached_property
    def _coefficients(self) -> tuple[Host, Host]:
        if self._model is None:
            raise TypeError(
                "metric: leave-one-out has another model for every row, so the scorer can only "
                "predict the X that it is given. Use a number of folds."
            )
        return self._model()

    @property
    def coef_(self) -> Host:
        return self._coefficients[0][0]

    @property
    def intercept_(self) -> Any:
        return self._coefficients[1][0]

    def _eta(self, X: Any) -> Host:
        if X is self._X:
            return self._known
        if self._features is None:
            raise TypeError("metric: with an offset, a scorer can only predict the X it is given.")
        (coef, intercept), X = self._coefficients, self._features(X)
        return (checks.finite_rows(X, slice(0, X.shape[0]), None) @ coef.T + intercept).T

    def predict(self, X: Any) -> Host:
        return self._likelihood.means(self._eta(X))[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        from sklearn import metrics

        measure = metrics.accuracy_score if self._likelihood.classifies else metrics.r2_score
        return measure(y, self.predict(X), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags

        kind = "classifier" if self._likelihood.classifies else "regressor"
        return Tags(estimator_type=kind, target_tags=TargetTags(required=True))


class FoldClassifier(FoldRegressor):
    def __init__(self, classes: Host, *args: Any) -> None:
        super().__init__(*args)
        self.classes_ = classes

    @property
    def coef_(self) -> Host:
        return self._coefficients[0]

    @property
    def intercept_(self) -> Host:
        return self._coefficients[1]

    def decision_function(self, X: Any) -> Host:
        eta = self._eta(X)
        return eta.T if len(eta) > 2 else eta[1] - eta[0] if len(eta) == 2 else eta[0]

    def predict(self, X: Any) -> Host:
        eta = self.decision_function(X)
        return self.classes_[eta.argmax(axis=1) if eta.ndim == 2 else (eta > 0).astype(int)]

    def predict_proba(self, X: Any) -> Host:
        eta = self._eta(X)
        if self._likelihood.joint:
            return self._likelihood.means(eta).T
        return self._likelihood.means(np.stack([-eta, eta], axis=1))[0].T
