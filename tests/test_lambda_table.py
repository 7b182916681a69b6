"""Each row of the table in docs/lambda.md, as written there, against the library that it names.

Every peer is given THEIRS as its own parameter, and returns θ with the intercept first.
"""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import linear_model
from sklearn.datasets import load_iris
from sklearn.preprocessing import StandardScaler

import jaxreg

HERE = Path(__file__).parent
THEIRS = 0.05

iris = load_iris()
# Every fifth flower. Near the origin, so that plain descent converges quickly.
X = iris.data[::5, :3] - [5.5, 3, 3.5]
Y = {
    "linear": 3 * iris.data[::5, 3],
    "logistic": 1.0 * (iris.target[::5] == 1),
    "softmax": iris.target[::5],
    "poisson": np.round(2 * iris.data[::5, 3]),
}
WEIGHT, OFFSET = 0.5 + np.arange(len(X)) % 4, np.cos(np.arange(len(X)))
WEIGHTED = {"sample_weight": WEIGHT}
STANDARDIZED = WEIGHTED | {"standardize": True}
VARIANTS = {
    "plain": {},
    "weighted": WEIGHTED,
    "standardized": STANDARDIZED,
    "factors": STANDARDIZED | {"penalty_factor": np.array([0.5, 1, 6])},
    "offset": STANDARDIZED | {"offset": OFFSET},
    "origin": STANDARDIZED | {"fit_intercept": False},
}


class Row(NamedTuple):
    library: str
    model: str
    family: str
    to_lam: str
    from_lam: str


def read_table():
    page = (HERE.parent / "docs" / "lambda.md").read_text(encoding="utf-8")
    table = page[page.index("| Library |") :].split("\n\n")[0]
    for line in table.splitlines()[2:]:
        row = Row(*(cell.strip(' `"') for cell in line.strip("|").split("|")))
        for family in row.family.split(", "):
            yield row._replace(family=family)


def evaluate(formula, value, y, sample_weight=None, offset=0, fit_intercept=True, **_):
    """The right side of the formula, with `value` for whichever λ it names."""
    weight, z = np.ones(len(y)) if sample_weight is None else sample_weight, y - offset
    z = z - fit_intercept * np.average(z, weights=weight)
    names = dict.fromkeys(["lam", "alpha", "C", "lambda_", "weight_decay"], value)
    names |= {"W": weight.sum(), "s": np.sqrt(np.average(z**2, weights=weight))}
    return eval(formula.split(" = ")[1].replace("lambda", "lambda_"), names)


def stacked(intercept, coef):
    """(1 + features, outputs), from coefficients with the features on their last axis."""
    return np.vstack([np.atleast_1d(intercept), np.atleast_2d(coef).T])


def fit_sklearn(row, variant):
    tight = {"solver": "newton-cholesky", "tol": 1e-9}
    model = {
        "Ridge": linear_model.Ridge(),
        "TweedieRegressor(power=0)": linear_model.TweedieRegressor(power=0, **tight),
        "LogisticRegression": linear_model.LogisticRegression(**tight),
        "PoissonRegressor": linear_model.PoissonRegressor(**tight),
    }[row.model.split("`")[0]]
    parameter = row.from_lam.split()[0]
    if not hasattr(model, parameter):
        pytest.skip(f"{parameter} is not a parameter in this version of scikit-learn")
    model.set_params(**{parameter: THEIRS})
    weight = VARIANTS[variant].get("sample_weight")
    if variant != "standardized":
        model.fit(X, Y[row.family], sample_weight=weight)
        return stacked(model.intercept_, model.coef_)
    scaler = StandardScaler().fit(X, sample_weight=weight)
    model.fit(scaler.transform(X), Y[row.family], sample_weight=weight)
    coef = model.coef_ / scaler.scale_
    return stacked(model.intercept_ - coef @ scaler.mean_, coef)


def parse_glmnet(text):
    lines = (line.split() for line in text.splitlines() if not line.startswith("#"))
    return {(model, variant): np.array(theta, float) for model, variant, *theta in lines}


def recorded_glmnet():
    return parse_glmnet((HERE / "glmnet_fits.txt").read_text())


def run_glmnet(rscript, folder):
    table = pd.DataFrame(X).assign(weight=WEIGHT, offset=OFFSET, **Y)
    table.to_csv(folder / "data.csv", index=False)
    command = [rscript, HERE / "glmnet_fits.R", folder / "data.csv"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def fit_glmnet(row, variant):
    return recorded_glmnet()[row.model, variant].reshape(1 + X.shape[1], -1)


def fit_glum(row, variant):
    glum, options = pytest.importorskip("glum"), VARIANTS[variant]
    model = glum.GeneralizedLinearRegressor(
        family={"linear": "normal", "logistic": "binomial", "poisson": "poisson"}[row.family],
        alpha=THEIRS,
        l1_ratio=0,
        gradient_tol=1e-9,
        scale_predictors=options.get("standardize", False),
        P2=options.get("penalty_factor", "identity"),
    )
    model.fit(X, Y[row.family], options.get("sample_weight"), offset=options.get("offset"))
    return stacked(model.intercept_, model.coef_)


def outputs_of(family):
    return np.eye(3)[Y[family]] if family == "softmax" else Y[family][:, None]


def fit_optax(row, variant):
    y, weight = outputs_of(row.family), VARIANTS[variant].get("sample_weight")
    optimizer = optax.chain(
        optax.add_decayed_weights(THEIRS, mask=(False, True)), optax.sgd(0.05, momentum=0.9)
    )

    def mean_loss(params):
        losses = getattr(optax.losses, row.model)(params[0] + X @ params[1], y)
        return jnp.average(losses.ravel(), weights=weight)

    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(mean_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    with jax.enable_x64(True):
        params = np.zeros(y.shape[1]), np.zeros((X.shape[1], y.shape[1]))
        params, _ = jax.lax.fori_loop(0, 2000, step, (params, optimizer.init(params)))
    return np.vstack(params)


def fit_torch(row, variant):
    torch = pytest.importorskip("torch")
    y, features = torch.tensor(outputs_of(row.family)), torch.tensor(X)
    layer, loss = torch.nn.Linear(X.shape[1], y.shape[1]).double(), getattr(torch.nn, row.model)()
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    groups = [{"params": [layer.weight], "weight_decay": THEIRS}, {"params": [layer.bias]}]
    optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9)
    for _ in range(900):
        optimizer.zero_grad()
        loss(layer(features), y).backward()
        optimizer.step()
    return stacked(layer.bias.detach().numpy(), layer.weight.detach().numpy())


PEERS = {
    "scikit-learn": (fit_sklearn, "plain weighted standardized"),
    "glmnet": (fit_glmnet, "plain weighted standardized factors offset origin"),
    "glum": (fit_glum, "plain weighted standardized factors offset"),
    "optax": (fit_optax, "weighted"),
    "PyTorch": (fit_torch, "plain"),
}
CASES = [
    pytest.param(row, variant, id=f"{row.library} {row.model} {row.family} {variant}")
    for row in read_table()
    for variant in PEERS[row.library][1].split()
    # These two change `s`, which only the linear family has.
    if row.family == "linear" or variant not in ("offset", "origin")
]


def test_the_table_covers_every_library_and_family():
    assert {row.library for row in read_table()} == PEERS.keys()
    assert {row.family for row in read_table()} == Y.keys()


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # The table has both of its spellings.
@pytest.mark.parametrize(("row", "variant"), CASES)
def test_the_converted_lambda_gives_the_same_model(row, variant):
    y, options = Y[row.family], dict(VARIANTS[variant])
    expected = PEERS[row.library][0](row, variant)
    if row.family == "softmax":
        expected[0] -= expected[0].mean()
    if row.library == "glmnet" and variant == "factors":
        options["penalty_factor"] = options["penalty_factor"] / options["penalty_factor"].mean()
    lam = evaluate(row.to_lam, THEIRS, y, **options)
    model = jaxreg.fit(X, y, lam, family=row.family, **options)
    assert_allclose(stacked(model.intercept, model.coef.T), expected, atol=1e-5)
    assert evaluate(row.from_lam, lam, y, **options) == pytest.approx(THEIRS)


def test_the_recorded_glmnet_fits_are_what_glmnet_gives(tmp_path):
    if not (rscript := os.environ.get("JAXREG_RSCRIPT")):
        pytest.skip("JAXREG_RSCRIPT does not name an Rscript with glmnet")
    live, recorded = parse_glmnet(run_glmnet(rscript, tmp_path)), recorded_glmnet()
    assert live.keys() == recorded.keys()
    for case, theta in live.items():
        assert_allclose(recorded[case], theta, atol=1e-6, err_msg=str(case))


def test_a_softmax_of_two_classes_is_logistic_at_half_the_lambda():
    two = jaxreg.fit(X, Y["logistic"], 4, family="softmax")
    coef, intercept = reference.solve(X, Y["logistic"], 2, "logistic")
    assert_allclose(two.predict_proba(X)[:, 1], expit(X @ coef + intercept), atol=1e-5)
