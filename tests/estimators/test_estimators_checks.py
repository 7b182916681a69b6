"""scikit-learn's own checks."""

import pytest
from sklearn.utils import estimator_checks

from jaxreg import estimators


# The checks' data has exact fits and tiny classes, of which the searches rightly warn.
@pytest.mark.filterwarnings("ignore::UserWarning")
@estimator_checks.parametrize_with_checks(
    [
        getattr(estimators, name)(**options)
        for name in estimators.__all__
        for options in [{}, {"tol": 1e-10}][: 1 + name.endswith("CV")]
    ]
    + [estimators.GLM(family="gamma")]
)
def test_the_estimators_pass_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["Ridge", "LogisticRegression"])
def test_column_names_are_checked_as_in_scikit_learn(name):
    estimator_checks.check_dataframe_column_names_consistency(name, getattr(estimators, name)())
