"""Effective degrees of freedom: how many parameters a penalised fit really spends."""

from typing import Any

import numpy as np

from jaxreg.fitting.frames import warn_reordered
from jaxreg.fitting.hessian import AXES_ERROR, Hessians
from jaxreg.fitting.options import fitting_scope
from jaxreg.fitting.preparation import prepare, with_kernel
from jaxreg.fitting.problem import Problem
from jaxreg.fitting.results import Fit, Sweep
from jaxreg.fitting.rotation import rotated
from jaxreg.fitting.spectra import Spectra
from jaxreg.runtime.arrays import Host


def problem_of(
    model: Fit | Sweep, X: Any, y: Any, sample_weight: Any, offset: Any, memory: float | None = None
) -> Problem:
    """The problem that `model` solved, given its data again."""
    if not isinstance(model, Fit | Sweep):
        raise TypeError(
            f"Expected a Fit or a Sweep, not {type(model).__name__}. A CrossValidation has them "
            "as .best and .sweep."
        )
    setup = model._setup
    warn_reordered(X=X, y=y, sample_weight=sample_weight, offset=offset)
    problem = prepare(
        setup.features(X),
        y,
        {
            "family": setup.family,
            "sample_weight": sample_weight,
            "class_weight": setup.class_weight,
            "offset": offset,
            "penalty_factor": setup.penalty_factor,
            "standardize": setup.standardize and not setup.kernel,
            "fit_intercept": setup.fit_intercept,
            "memory": memory,
        },
    )
    if setup.kernel:
        problem = with_kernel(problem, "precomputed", {})
    else:
        problem.setup = problem.setup._replace(encoding=setup.encoding)
    if setup.penalty_matrix is not None:
        problem = rotated(problem, setup.penalty_matrix)
    outputs = np.shape(model.intercept)[model._leading :]
    same_classes = np.array_equal(np.asarray(problem.response.classes), np.asarray(setup.classes))
    if problem.targets * len(problem.present) != np.prod(outputs) or not same_classes:
        raise ValueError(
            "y has other targets or classes than the fit. Pass the data that was fitted."
        )
    return problem


def degrees_of_freedom(
    model: Fit | Sweep, X: Any, y: Any, *, sample_weight: Any = None, offset: Any = None
) -> Any:
    """tr(H⁻¹·H₀), where H is J's Hessian at the fit and H₀ is that of the loss alone.

    It counts the intercept, and falls from the number of parameters at λ = 0 to the number of
    unpenalised ones. The shape is that of `model.converged`.

    Pass the data that was fitted, with the same `sample_weight` and `offset`. A model does not
    remember its weights, so leaving them out gives another number, without a warning.

    >>> import jaxreg
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> jaxreg.degrees_of_freedom(jaxreg.sweep(X, y, [0, 5, 1e9]), X, y).round(6)
    array([2. , 1.5, 1. ])
    """
    with fitting_scope():
        problem = problem_of(model, X, y, sample_weight, offset)
        lams = model.lams[:, None] if isinstance(model, Sweep) else np.reshape(model.lam, (1, -1))
        if problem.likelihood.quadratic:
            axes = Spectra(problem).trusted(problem.weight, lams, AXES_ERROR)
            counts = np.array([(axes.fit / axes.curvature(row)).sum(axis=1) for row in lams])
        else:
            fits = model if isinstance(model, Sweep) else [model]
            counts = _by_hessians(
                problem, lams, (fit.decision_function(X, offset=offset) for fit in fits)
            )
    counts = np.broadcast_to(counts, (len(lams), problem.targets))
    return counts.reshape(np.shape(model.converged)).copy()[()]


def _by_hessians(problem: Problem, lams: Host, predictors: Any) -> Host:
    hessians = Hessians(problem)
    counts = np.zeros((len(lams), problem.targets))
    for i, eta in enumerate(predictors):
        eta = eta.reshape(problem.rows, problem.targets, -1)[..., problem.present]
        for t, lam in enumerate(np.broadcast_to(lams[i], problem.targets)):
            counts[i, t] = hessians.degrees_of_freedom(eta[:, t].T, t, lam)
    return counts
