"""A newcomer's mistakes get a message that names the cause and the remedy."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from samples import LAMS, sample
from scipy import sparse
from sklearn.metrics import mean_absolute_error

import jaxreg
from jaxreg.estimators import LogisticRegression, Ridge, RidgeCV
from jaxreg.fitting.lanes import warn_unconverged
from jaxreg.fitting.problem import prepare

X, Y = sample("linear")
ROWS = np.arange(len(X))
SAVED = Path(__file__).parent / "saved" / "v1"

# The suite turns warnings into errors. One that is expected by `pytest.raises` therefore ends
# its call before anything is fitted or compiled.


@pytest.mark.parametrize("function", [jaxreg.cross_validate, jaxreg.permutation_test])
def test_a_metric_named_like_a_loss_warns_before_the_fits(function, monkeypatch):
    monkeypatch.delattr("jaxreg.selection.validation.Validation.curves")
    with pytest.raises(UserWarning, match="highest mean_absolute_error.*pass its negative"):
        function(X, Y, LAMS, metric=mean_absolute_error)
