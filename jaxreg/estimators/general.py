"""The estimators for any family of numbers, and for kernels."""

from dataclasses import dataclass
from typing import Any

from sklearn.utils import Tags

from jaxreg.estimators.base import ChosenLambda, OneLambda
from jaxreg.estimators.regressors import Linear, Regressor
from jaxreg.inputs.setup import Setup
from jaxreg.model.families import BUILT_IN, Family
from jaxreg.runtime.arrays import Host


@dataclass(kw_only=True, eq=False, repr=False)
class Generalised(Regressor):
    family: Any = "linear"

    @property
    def _family(self) -> Any:  # type: ignore[override]
        """That of the fit, which may have estimated its parameter."""
        return self._fit.family if hasattr(self, "_fit") else self.family

    def _response(self, y: Any, rows: int) -> tuple[Any, Any]:
        if isinstance(self.family, str) and getattr(BUILT_IN.get(self.family), "classifies", False):
            raise ValueError(
                f"family={self.family!r} is for classes. Use LogisticRegression, or for shares "
                "family='binomial'."
            )
        return super()._response(y, rows)[0], self.family

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "linear" and not isinstance(
            self.family, Family
        )
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class GLM(Generalised, OneLambda):
    """A generalised linear model with an L2 penalty, for any `family` of numbers.

    `lam` is the `alpha` of scikit-learn's `TweedieRegressor`, or glum's, times the total weight of
    the rows. The others are the options of `jaxreg.fit`, and the attributes are `Ridge`'s.

    >>> from jaxreg.estimators import GLM
    >>> GLM(2, family="gamma").fit([[0], [1], [2], [3]], [1, 3, 2, 6]).coef_.round(4)
    array([0.3503])
    """


@dataclass(kw_only=True, eq=False, repr=False)
class GLMCV(Generalised, ChosenLambda):
    """`GLM` with λ chosen by the held-out deviance, or by `metric`.

    The parameters are those of `jaxreg.cross_validate`, and the attributes are `RidgeCV`'s.
    """

    per_target: bool = True


@dataclass(kw_only=True, eq=False, repr=False)
class Kernelised(Linear):
    kernel: str = "rbf"
    kernel_options: dict[str, Any] | None = None

    # scikit-learn's selectors would take a `coef_` for that of features.
    _coef_name = "dual_coef_"

    def _described(self, setup: Setup, coef: Host) -> tuple[Setup, Host]:
        if setup.kernel is None:
            raise ValueError(
                "A kernel model needs its training rows, so dual_coef_ alone is not enough."
            )
        return super()._described(setup, coef)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class KernelRidge(Kernelised, OneLambda):
    """Kernel ridge regression with a free intercept. `lam` is scikit-learn's `alpha`.

    `dual_coef_` is (training rows[, targets]). The other parameters are the options of
    `jaxreg.fit`, and the other attributes are `Ridge`'s.

    >>> from jaxreg.estimators import KernelRidge
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> model = KernelRidge(2, kernel_options={"gamma": 0.5}).fit(X, y)
    >>> model.predict([[1.5]]).round(4)
    array([2.8407])
    """


@dataclass(kw_only=True, eq=False, repr=False)
class KernelRidgeCV(Kernelised, ChosenLambda):
    """`KernelRidge` with λ chosen by cross-validation, from one decomposition of the kernel.

    The parameters are those of `jaxreg.cross_validate`, and the attributes are `RidgeCV`'s.
    """

    per_target: bool = True
