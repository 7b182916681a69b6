"""The property test's large cases, where lanes share curvature, with every λ of every fold checked.

    python tests/fuzz_lanes.py --cases 100 [--start 0]

That many cases of each family and plan, from the `--start`-th on. `--seeds` repeats some.
"""

import argparse
import sys
import warnings
from itertools import product
from unittest import mock

import fuzz
import numpy as np
import reference
import routes

from jaxreg.fitting.iterative import Iterative


def converged_lanes(case):
    """(fold, λ, (coef, intercept)) of each. No result keeps the folds', so they are intercepted."""
    found, solve = [], Iterative.solve

    def recorded(solver, *args):
        for piece in solve(solver, *args):
            theta = piece.path.frame.lift(piece.path.coords)
            coef, intercept = solver.problem.design.in_user_units(np.asarray(theta))
            for i in np.flatnonzero(piece.converged):
                found.append(
                    (piece.fold, case.lams[piece.lams[i]], (coef[i, 0].T, intercept[i, 0]))
                )
            yield piece

    with mock.patch.object(Iterative, "solve", recorded), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        fuzz.run(case)
    return sorted(found, key=lambda lane: lane[:2])


def errors(seed):
    """Of each converged lane that the reference can solve, as a multiple of `tol`."""
    case, found = fuzz.draw(seed), []
    for fold, lam, solution in converged_lanes(case):
        train = case.labels != fold
        X, y, options = case.X[train], case.Y[train, 0], reference.on_rows(case.options, train)
        with np.errstate(all="ignore"):
            expected = reference.solve(X, y, lam, case.family, start=solution, **options)
        if expected is not None:
            sd = fuzz.slack(case, train, train, expected)[0]
            found.append(reference.relative_error(solution[0], expected[0], sd) / case.tol)
    return np.array(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=10)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--plans", type=int, nargs="+", default=range(len(fuzz.LARGE)))
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--route", choices=routes.ROUTES, default="chosen")
    given = parser.parse_args()
    groups = {
        f"plan {plan}, {family}": fuzz.seeds_of(fuzz.LARGE[plan], family, given.start + given.cases)
        for plan, family in product(given.plans, fuzz.FAMILIES[1:])
    }
    wrong = []
    for name, seeds in ({"given": given.seeds} if given.seeds else groups).items():
        with routes.forced(given.route):
            found = {seed: errors(seed) for seed in seeds[given.start :]}
        missed = {s: round(float(e.max()), 2) for s, e in found.items() if not (e <= 1).all()}
        every = np.concatenate(list(found.values()))
        print(
            f"{name}: {len(every)} lanes, worst {every.max():.2f} × tol, wrong {missed}", flush=True
        )
        wrong += missed
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
