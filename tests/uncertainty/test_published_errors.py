"""At λ = 0 the model-based errors are those in the literature."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg


def classical(X, y, **options):
    errors = jaxreg.standard_errors(jaxreg.fit(X, y, 0, **options), X, y, kind="model")
    return errors, np.r_[errors.intercept, errors.coef]


def assert_published(found, check):
    expected, atol = (check[part]["standard_errors"] for part in ("values", "abs_tol"))
    assert_allclose(found, expected, rtol=0, atol=atol)


@pytest.mark.parametrize(
    "name", ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
    + [f"Wampler{i}" for i in range(1, 6)],
)  # fmt: skip
def test_nist(published, read, name):
    certified = published["nist"][name]
    table = read(certified["file"])
    y, X = table.pop("y").to_numpy(), table.to_numpy(float)
    if certified["degree"] > 1:
        X = X ** np.arange(1, certified["degree"] + 1)
    errors, found = classical(X, y, fit_intercept=certified["intercept"])
    expected = np.array(certified["standard_errors"], float)
    exact = 1e-14 * np.abs(y).max() * (not expected.any())  # Two of the sets have no noise.
    assert_allclose(found[-len(expected) :], expected, rtol=1e-6, atol=exact)
    assert_allclose(errors.dispersion**0.5, float(certified["residual_sd"]), 1e-6, exact)


def test_prostate(published, read):
    table, check = read("prostate.csv"), published["prostate"]["checks"]["least_squares"]
    X, train = table.iloc[:, :8], table["train"] == "T"
    errors, found = classical(((X - X.mean()) / X.std())[train], table["lpsa"][train])
    assert_published(found, check)
    z_scores = np.r_[errors.fit.intercept, errors.fit.coef] / found
    assert_allclose(z_scores, check["values"]["z_scores"], atol=check["abs_tol"]["z_scores"])


def test_heart_disease(published, read):
    table, check = read("saheart.csv"), published["saheart"]["checks"]["logistic"]
    table["famhist"] = table["famhist"] == "Present"
    assert_published(
        classical(table[check["terms"][1:]], table["chd"], family="logistic")[1], check
    )


def test_bikeshare(published, read):
    table, check = read("bikeshare.csv"), published["bikeshare"]["checks"]["poisson"]

    def column(term):
        name, _, level = term.partition("=")
        if not level:
            return table[name]
        values, last = table[name].astype(str), {"mnth": "Dec", "hr": "23"}.get(name)
        return 1.0 * (values == level) - (values == last)

    X = np.column_stack([column(term) for term in check["terms"][1:]])
    assert_published(classical(X, table["bikers"], family="poisson")[1], check)
