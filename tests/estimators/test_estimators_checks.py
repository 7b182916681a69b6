"""scikit-learn's own checks."""

import pytest
from sklearn.utils import estimator_checks

from jaxreg import estimators

# Each shape of the checks' data compiles anew. One λ and two folds keep that to a few programs.
SMALL = {"lams": [0.5], "cv": 2}


@estimator_checks.parametrize_with_checks(
    [
        getattr(estimators, name)(**(SMALL if name.endswith("CV") else {}))
        for name in estimators.__all__
    ]
    + [estimators.GLM(family="gamma")]
)
def test_the_estimators_pass_check_estimator(estimator, check):
    check(estimator)


def test_the_default_grid_treats_a_weight_as_repeated_rows():
    estimator_checks.check_sample_weight_equivalence_on_dense_data("RidgeCV", estimators.RidgeCV())


@pytest.mark.parametrize("name", ["Ridge", "LogisticRegression"])
def test_column_names_are_checked_as_in_scikit_learn(name):
    estimator_checks.check_dataframe_column_names_consistency(name, getattr(estimators, name)())
