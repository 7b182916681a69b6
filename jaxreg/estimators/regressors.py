"""The linear and Poisson estimators, for one target or many."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import column_or_1d

from jaxreg.estimators.base import ChosenLambda, Estimator, OneLambda
from jaxreg.inputs import checks
from jaxreg.model.families import resolve
from jaxreg.scoring import explained_by


class Regressor(RegressorMixin, Estimator):
    def _response(self, y: Any, rows: int) -> tuple[Any, Any]:
        shape = y.shape if hasattr(y, "shape") else checks.as_array("y", y).shape
        return column_or_1d(y, warn=True) if shape[1:] == (1,) else y, self._family

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The share of the deviance that is explained, averaged over targets: R², or D².

        It is measured against a model with only an intercept and the same offset.
        """
        model, X = self._model(), self._rows(X)
        by_loss = resolve(model.family).rate is not None  # A caller's loss has no deviance.
        return float(np.mean(explained_by(model, X, y, sample_weight, offset, by_loss)))


class Linear(Regressor):
    _family = "linear"

    def _response(self, y: Any, rows: int) -> tuple[Any, str]:
        return y, "linear"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class Poisson(Regressor):
    _family = "poisson"

    def __sklearn_tags__(self) -> Tags:
        # Several targets work, but `multi_output` stays off: its check fits negative counts.
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags


class Ridge(Linear, OneLambda):
    """Least squares with an L2 penalty. `lam` is scikit-learn's `alpha`, or one per target.

    The other parameters are the options of `jaxreg.fit`.

    Attributes:
        coef_: (features,), or (targets, features).
        intercept_, lam_, converged_, n_iter_: A number, or one per target.
        result_: The `jaxreg.Fit`.

    >>> from jaxreg.estimators import Ridge
    >>> Ridge(lam=2).fit([[0], [1], [2], [3]], [1, 3, 2, 6]).coef_.round(6)
    array([1.])
    """


@dataclass(kw_only=True, eq=False, repr=False)
class RidgeCV(Linear, ChosenLambda):
    """`Ridge` with λ chosen by cross-validation, for each target unless `per_target=False`.

    The parameters are those of `jaxreg.cross_validate`, so `cv` is 5 folds by default. Pass
    `cv="loo"` for the leave-one-out of scikit-learn's `RidgeCV`.

    Attributes:
        coef_, intercept_, converged_, n_iter_: As in `Ridge`, at the best λ.
        lam_, lam_1se_: The best λ, and the largest within one standard error of it.
        lams_: The grid.
        result_: The `jaxreg.CrossValidation`.

    >>> from jaxreg.estimators import RidgeCV
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [1, 3, 2, 2, 5, 3]
    >>> RidgeCV([0.1, 10, 1000], cv="loo").fit(X, y).lam_
    10.0
    """

    per_target: bool = True


class PoissonRegression(Poisson, OneLambda):
    """Poisson regression with a log link and an L2 penalty, for counts or rates.

    `lam` is the `alpha` of scikit-learn's `PoissonRegressor` times the total weight of the rows.
    The other parameters are the options of `jaxreg.fit`, and the attributes are `Ridge`'s.

    >>> import numpy as np
    >>> from jaxreg.estimators import PoissonRegression
    >>> X, y, exposure = [[0], [1], [2], [3]], [1, 3, 2, 6], [1, 2, 1, 2]
    >>> PoissonRegression(lam=2).fit(X, y, offset=np.log(exposure)).coef_.round(4)
    array([0.3096])
    """


@dataclass(kw_only=True, eq=False, repr=False)
class PoissonRegressionCV(Poisson, ChosenLambda):
    """`PoissonRegression` with λ chosen by the held-out deviance, or by `metric`.

    The parameters are those of `jaxreg.cross_validate`, and the attributes are `RidgeCV`'s.
    """

    per_target: bool = True
