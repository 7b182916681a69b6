"""How often 95% intervals hold the truth, by simulation: `python tests/intervals.py [draws]`.

λ is what `cross_validate` or `tune_penalties` chose, unless a case fixes it.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxreg

FAMILIES = ("linear", "logistic", "poisson")
MEANS = {"linear": lambda eta: eta, "logistic": expit, "poisson": np.exp}


def drawn(family, eta, rng):
    if family == "linear":
        return eta + rng.normal(size=len(eta))
    return rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, expit(eta))


def of_coefficients(fit, X, y, truth, **options):
    low, high = jaxreg.standard_errors(fit, X, y, **options).interval()
    return (low <= truth) & (truth <= high)


def of_rows(fit, X, y, rows, eta, **options):
    low, high = jaxreg.standard_errors(fit, X, y, **options).interval_at(rows)
    mean = MEANS[fit.family](eta)
    return (low <= mean) & (mean <= high)


def shrunk(family, rng, rows=150, features=30, size=1, **options):
    X, truth = rng.normal(size=(rows, features)), rng.normal(size=features) / features**0.5
    y = drawn(family, X @ (truth := size * truth), rng)
    return of_coefficients(jaxreg.cross_validate(X, y, family=family).best, X, y, truth, **options)


def longer(family, rng, **options):
    return shrunk(family, rng, 600, **options)


def wide(family, rng, **options):
    return shrunk(family, rng, 150, 200, **options)


def weak(family, rng, **options):
    return shrunk(family, rng, 100, 5, 0.2, **options)


def strong(family, rng, **options):
    return shrunk(family, rng, 150, 30, 3 if family == "logistic" else 1.5, **options)


def interpolating(family, rng, **options):
    return shrunk(family, rng, 60, 150, 1.5 if family == "poisson" else 4, **options)


def units(family, rng, **options):
    """An income, an age and a treatment, as they are."""
    X = np.c_[rng.normal(5e4, 2e4, 500), rng.normal(45, 12, 500), rng.integers(2, size=500)]
    y = drawn(family, (X - X.mean(axis=0)) @ (truth := np.r_[2e-5, 0.005, 0.2]), rng)
    return of_coefficients(jaxreg.cross_validate(X, y, family=family).best, X, y, truth, **options)


def scales(family, rng, **options):
    """Standard deviations from 10,000 down to 0.6, and each column as telling as the others."""
    X = rng.normal(size=(300, 12)) * (spread := np.geomspace(1e4, 0.6, 12))
    y = drawn(family, X @ (truth := 0.2 / spread), rng)
    tuned = jaxreg.tune_penalties(X, y, family=family, cv="reml")
    return of_coefficients(tuned, X, y, truth, **options)


def smooth(family, rng, origin=0, **options):
    x = rng.uniform(0, 6, 400)
    X, y = origin + x[:, None], drawn(family, np.sin(x), rng)
    fit = jaxreg.cross_validate(X, y, family=family, terms=[jaxreg.Smooth(0)]).best
    return of_rows(fit, X, y, X, np.sin(x), **options)


def timestamps(family, rng, **options):
    return smooth(family, rng, 1.7e9, **options)


def levels(family, rng, shown=slice(20), **options):
    """Twenty common levels, ten of one or two rows, and ten that are never seen."""
    codes = np.r_[rng.integers(20, size=400), 20:30, 25:30]
    effects, names = 0.8 * rng.normal(size=40), np.array([f"level {k}" for k in range(40)])
    X = pd.DataFrame({"x": rng.normal(size=len(codes)), "level": names[codes]})
    y = drawn(family, X.x.to_numpy() / 2 + effects[codes], rng)
    fit = jaxreg.tune_penalties(X, y, family=family).best
    rows = pd.DataFrame({"x": 0.0, "level": names[shown]})
    return of_rows(fit, X, y, rows, effects[shown], **options)


def rare(family, rng, **options):
    return levels(family, rng, slice(20, 30), **options)


def unseen(family, rng, **options):
    return levels(family, rng, slice(30, 40), **options)


def few_groups(family, rng, **options):
    """The columns have no effect, and vary only between ten groups that differ. λ is 1."""
    groups = np.arange(300) % 10
    X, y = rng.normal(size=(10, 2))[groups], drawn(family, rng.normal(size=10)[groups] / 2, rng)
    return of_coefficients(jaxreg.fit(X, y, family=family), X, y, 0, groups=groups, **options)


def few_levels(family, rng, **options):
    """Four levels of 15 rows, whose effects are about as large as their means' noise."""
    codes, effects = np.arange(60) % 4, 0.3 * rng.normal(size=4)
    X = pd.DataFrame({"x": rng.normal(size=60), "level": np.array(list("abcd"))[codes]})
    y = drawn(family, X.x.to_numpy() / 2 + effects[codes], rng)
    tuned = jaxreg.tune_penalties(X, y, family=family, cv="reml")
    band, truth = jaxreg.standard_errors(tuned, X, y, **options).effect("level"), effects
    return (band.low <= truth - truth.mean()) & (truth - truth.mean() <= band.high)


def few_treated(family, rng, treated=2, **options):
    """A column without effect marks a few of 20 groups that differ, beside five that vary."""
    groups = np.arange(200) // 10
    X = np.c_[groups < treated, rng.normal(size=(200, 5))]
    y = drawn(family, rng.normal(size=20)[groups] / (1 + (family == "poisson")), rng)
    fit = jaxreg.fit(X, y, 0.1, family=family)
    return of_coefficients(fit, X, y, 0, groups=groups, **options)[0]


CASES = {
    "30 coefficients, 600 rows": longer,
    "30 coefficients, 150 rows": shrunk,
    "200 coefficients, 150 rows": wide,
    "5 faint coefficients, 100 rows": weak,
    "30 strong coefficients, 150 rows": strong,
    "150 strong coefficients, 60 rows": interpolating,
    "3 columns in unlike units, 500 rows": units,
    "12 columns in unlike units, by REML": scales,
    "A smooth, 400 rows": smooth,
    "The same, 1.7 × 10⁹ from 0": timestamps,
    "Group effects of 20 rows, tuned": levels,
    "Levels of one or two rows": rare,
    "Unseen levels": unseen,
    "Four levels with small effects, by REML": few_levels,
    "Ten groups, at λ = 1": few_groups,
    "2 of 20 groups treated, at λ = 0.1": few_treated,
}


def coverage(case, family, draws, **options):
    rng = np.random.default_rng(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X has levels")
        return np.mean([case(family, rng, **options) for _ in range(draws)])


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    for name, case in CASES.items():
        draws = count * (5 if case in (few_groups, few_treated) else 1)
        found = (f"{coverage(case, family, draws):.0%}" for family in FAMILIES)
        print(f"| {name} | {' | '.join(found)} |", flush=True)
