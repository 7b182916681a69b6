"""scikit-learn estimators: thin wrappers around `jaxreg.fit` and `jaxreg.cross_validate`."""

from jaxreg.estimators.classifiers import LogisticRegression, LogisticRegressionCV
from jaxreg.estimators.general import GLM, GLMCV, KernelRidge, KernelRidgeCV
from jaxreg.estimators.regressors import PoissonRegression, PoissonRegressionCV, Ridge, RidgeCV
from jaxreg.estimators.ridge_classifiers import RidgeClassifier, RidgeClassifierCV

__all__ = [
    "GLM",
    "GLMCV",
    "KernelRidge",
    "KernelRidgeCV",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegression",
    "PoissonRegressionCV",
    "Ridge",
    "RidgeCV",
    "RidgeClassifier",
    "RidgeClassifierCV",
]
