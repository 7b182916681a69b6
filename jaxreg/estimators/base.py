"""What the estimators share: their parameters, and scikit-learn's conventions around a fit.

The estimators are dataclasses, which gives each the explicit `__init__` that scikit-learn reads.
Every parameter has the name and the meaning of an argument of the function that it wraps.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxreg.api import fit
from jaxreg.inputs import checks
from jaxreg.inputs.checks import refuse_file
from jaxreg.inputs.frames import received
from jaxreg.inputs.options import DEFAULTS, refuse_unknown
from jaxreg.inputs.setup import Setup
from jaxreg.results import Fit
from jaxreg.runtime.arrays import Host
from jaxreg.selection.cross_validation import cross_validate


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(BaseEstimator, ABC):
    penalty_factor: Any = None
    penalty_matrix: Any = None
    terms: Any = None
    missing: str = DEFAULTS["missing"]
    standardize: bool = False
    fit_intercept: bool = True
    dtype: Any = None
    tol: float | None = None
    max_iter: int = DEFAULTS["max_iter"]
    progress: bool | None = None
    memory: float | None = None
    devices: Sequence[Any] | None = None
    jit: bool | None = None

    _family: ClassVar[str]
    _coef_name: ClassVar[str] = "coef_"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A user's subclass may have parameters of its own.
        if cls.__module__.startswith("jaxreg."):
            refuse_unknown(cls.__name__, kwargs, [field.name for field in fields(cls)])
        return super().__new__(cls)

    @abstractmethod
    def _response(self, y: Any, rows: int) -> tuple[Any, Any]:
        """y as the fitting functions take it, and the family for it."""

    def _checked(self, X: Any, least_rows: int = 1) -> Any:
        """Lists and plain arrays get the errors that scikit-learn's users and checks expect.

        Frames, tensors and arrays on disk go on as they are: a conversion would lose the names of
        their columns, or load them whole. jaxreg checks those, and the values of all.
        """
        refuse_file(X := received("X", X))
        if isinstance(X, np.ndarray) and checks.is_short(X.dtype):
            X = X.astype(np.float32)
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

    def _arguments(self, X: Any, y: Any, least_rows: int, **given: Any) -> dict[str, Any]:
        X, y = self._checked(X, least_rows), received("y", y)
        validate_data(self, X, y, skip_check_array=True)
        y, family = self._response(y, X.shape[0])
        return {**self.get_params(deep=False), "X": X, "y": y, "family": family, **given}

    def _constant(self, arguments: dict[str, Any], lam: Any) -> Fit | None:
        """The model, if the weights leave nothing to fit."""
        return None

    def _adopt(self, model: Fit) -> None:
        self._fit, self.intercept_ = model, model.intercept
        setattr(self, self._coef_name, model.coef if model._setup.kernel else model.coef.T)
        self.lam_, self.converged_, self.n_iter_ = model.lam, model.converged, model.n_iter

    def _model(self) -> Fit:
        """With `coef_` and `intercept_` as they are now: users edit them, or set them by hand."""
        check_is_fitted(self, [name := self._coef_name, "intercept_"])
        coef = checks.as_numbers(name, getattr(self, name))
        coef = coef.T if name == "coef_" else coef
        intercept = checks.as_numbers("intercept_", self.intercept_)
        if fitted := getattr(self, "_fit", None):
            setup = fitted._setup
            coef = coef.reshape(fitted.coef.shape) if coef.size == fitted.coef.size else coef
        else:
            setup = Setup("", None, None, None, False, False, True, False, np.ones(0), None)
        setup, coef = self._described(setup._replace(penalty_factor=np.ones(len(coef))), coef)
        if intercept.size not in (1, coef[0].size):
            raise ValueError(
                f"intercept_ has {intercept.size} values, but coef_ needs {coef[0].size}."
            )
        intercept = np.resize(intercept, coef.shape[1:])
        return Fit(coef, intercept, np.nan, True, 0, setup)

    def _described(self, setup: Setup, coef: Host) -> tuple[Setup, Host]:
        """What the attributes say of the model, and `coef` (features[, outputs]) to suit."""
        return setup._replace(family=self._family, many=coef.ndim > 1), coef

    def _rows(self, X: Any) -> Any:
        X, names = received("X", X), getattr(self, "feature_names_in_", None)
        if names is not None and checks.column_names(X) == names.tolist():
            return X  # scikit-learn's check would take as long as the prediction.
        return validate_data(self, self._checked(X), reset=False, skip_check_array=True)

    def _call(self, method: str, X: Any, offset: Any) -> Host:
        return getattr(self._model(), method)(self._rows(X), offset=offset)

    def predict(self, X: Any, *, offset: Any = None) -> Host:
        """The labels, or the mean. `offset` is required if the fit had one."""
        return self._call("predict", X, offset)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = not self.terms and self.missing != "mean"
        tags.input_tags.allow_nan = self.missing == "mean"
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
        arguments = self._arguments(X, y, 1, sample_weight=sample_weight, offset=offset)
        self.result_ = self._constant(arguments, self.lam) or fit(**arguments)
        self._adopt(self.result_)
        return self


@dataclass(eq=False, repr=False)
class ByHeldOutLoss(Estimator):
    lams: Any = None
    _: KW_ONLY
    cv: Any = 5
    seed: int = 0
    keep_predictions: bool = False

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, groups: Any = None
    ) -> Self:
        """Choose λ by cross-validation, with whole `groups` in each fold, and fit on all rows."""
        arguments = self._arguments(
            X, y, 2, sample_weight=sample_weight, offset=offset, groups=groups
        )
        self.result_: Any = self._constant(arguments, np.inf)
        if self.result_:
            self._adopt(self.result_)
            self.lams_, self.lam_1se_ = np.array([np.inf]), np.inf
            return self
        self.result_ = result = cross_validate(**arguments)
        assert result.best is not None
        self._adopt(result.best)
        self.lams_, self.lam_1se_ = result.lams, result.lam_1se
        return self

    def get_metadata_routing(self) -> Any:
        """Unless told otherwise, `fit` asks for `groups` just when its splitter does."""
        request = copy.deepcopy(super().get_metadata_routing())
        if request.fit.requests.get("groups") is None:
            splitter = (
                self.cv.get_metadata_routing() if hasattr(self.cv, "get_metadata_routing") else None
            )
            alias = splitter.split.requests.get("groups") if splitter is not None else None
            request.fit.add_request(param="groups", alias=alias or False)
        return request


@dataclass(kw_only=True, eq=False, repr=False)
class ChosenLambda(ByHeldOutLoss):
    metric: Any = None
