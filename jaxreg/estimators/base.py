"""What the six estimators share: their parameters, and scikit-learn's conventions around a fit.

The estimators are dataclasses, which gives each the explicit `__init__` that scikit-learn reads.
Every parameter has the name and the meaning of an argument of the function that it wraps.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxreg.fitting.api import fit
from jaxreg.fitting.inputs import refuse_file
from jaxreg.fitting.options import DEFAULTS, refuse_unknown
from jaxreg.fitting.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.selection.cross_validation import cross_validate


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(BaseEstimator, ABC):
    penalty_factor: Any = None
    standardize: bool = False
    fit_intercept: bool = True
    dtype: Any = None
    tol: float | None = None
    max_iter: int = DEFAULTS["max_iter"]
    progress: bool | None = None
    memory: float | None = None
    devices: Sequence[Any] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A user's subclass may have parameters of its own.
        if cls.__module__.startswith("jaxreg."):
            refuse_unknown(cls.__name__, kwargs, [field.name for field in fields(cls)])
        return super().__new__(cls)

    @abstractmethod
    def _response(self, y: Any, rows: int) -> tuple[Any, str]:
        """y as the fitting functions take it, and the family for it."""

    def _checked(self, X: Any, least_rows: int = 1) -> Any:
        """Lists and plain arrays get the errors that scikit-learn's users and checks expect.

        Frames, tensors and arrays on disk go on as they are: a conversion would lose the names of
        their columns, or load them whole. jaxreg checks those, and the values of all.
        """
        refuse_file(X)
        if type(X) is not np.ndarray and len(getattr(X, "shape", ())) == 2:
            return X
        return check_array(
            X,
            accept_sparse=True,
            ensure_all_finite=False,
            ensure_min_samples=least_rows,
            estimator=self,
            input_name="X",
        )

    def _arguments(self, X: Any, y: Any, least_rows: int) -> dict[str, Any]:
        X = self._checked(X, least_rows)
        validate_data(self, X, y, skip_check_array=True)
        y, family = self._response(y, X.shape[0])
        return {"X": X, "y": y, "family": family, **self.get_params(deep=False)}

    def _adopt(self, model: Fit) -> None:
        self._fit = model
        self.coef_, self.intercept_ = model.coef.T, model.intercept
        self.lam_, self.converged_, self.n_iter_ = model.lam, model.converged, model.n_iter

    def _call(self, method: str, X: Any, offset: Any) -> Host:
        """A method of the `Fit`, with `coef_` and `intercept_` as they are now: users edit them."""
        check_is_fitted(self, "coef_")
        X = validate_data(self, self._checked(X), reset=False, skip_check_array=True)
        model = replace(
            self._fit,
            coef=np.transpose(self.coef_).reshape(self._fit.coef.shape),
            intercept=np.reshape(self.intercept_, np.shape(self._fit.intercept)),
        )
        return getattr(model, method)(X, offset=offset)

    def predict(self, X: Any, *, offset: Any = None) -> Host:
        """The labels, or the mean. `offset` is required if the fit had one."""
        return self._call("predict", X, offset)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # JAX's devices belong to one process, and can be neither pickled nor copied.
        return super().__getstate__() | {"devices": None}

    def __sklearn_clone__(self) -> Self:
        twin = BaseEstimator.__sklearn_clone__(copy.copy(self))
        twin.devices = self.devices
        return twin


@dataclass(eq=False, repr=False)
class OneLambda(Estimator):
    lam: Any = 1.0

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit at `lam`. `offset` is added to each row's linear predictor."""
        arguments = self._arguments(X, y, least_rows=1)
        self.result_ = fit(**arguments, sample_weight=sample_weight, offset=offset)
        self._adopt(self.result_)
        return self


@dataclass(eq=False, repr=False)
class ChosenLambda(Estimator):
    lams: Any = None
    _: KW_ONLY
    cv: Any = 5
    seed: int = 0
    metric: Any = None
    keep_predictions: bool = False

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, groups: Any = None
    ) -> Self:
        """Choose λ by cross-validation, with whole `groups` in each fold, and fit on all rows."""
        arguments = self._arguments(X, y, least_rows=2)
        self.result_ = result = cross_validate(
            **arguments, sample_weight=sample_weight, offset=offset, groups=groups
        )
        assert result.best is not None
        self._adopt(result.best)
        self.lams_, self.lam_1se_ = result.lams, result.lam_1se
        return self
