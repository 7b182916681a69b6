"""Effective degrees of freedom: how many parameters a penalised fit really spends."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.design.processes import fitting_scope
from jaxreg.engine.hessian import AXES_ERROR, Hessians, curvatures
from jaxreg.engine.problem import Problem
from jaxreg.engine.spectra import Spectra
from jaxreg.holders import holder_hint, model_of
from jaxreg.inputs.checks import row_weights
from jaxreg.inputs.frames import by_labels, is_frame, received, warn_reordered
from jaxreg.inputs.kernels import with_kernel
from jaxreg.inputs.preparation import prepare
from jaxreg.inputs.rotation import rotated
from jaxreg.results import Fit, Sweep
from jaxreg.uncertainty.levels import LevelHessian, eliminating


def problem_of(
    model: Fit | Sweep, X: Any, y: Any, sample_weight: Any, offset: Any, memory: float | None = None
) -> Problem:
    """The problem that `model` solved, given its data again."""
    if not isinstance(model, Fit | Sweep):
        raise TypeError(
            f"Expected a Fit or a Sweep, not {type(model).__name__}.{holder_hint(model)}"
        )
    setup = model._setup
    warn_reordered(X=X, y=y, sample_weight=sample_weight, offset=offset)
    X, y, offset = received("X", X), received("y", y), received("offset", offset)
    counted: Any = (
        None if sample_weight is None else row_weights(sample_weight, np.shape(X)[0]).any(axis=1)
    )
    problem = prepare(
        setup.features(X, counted),
        by_labels(y, setup.target_names) if is_frame(y) else y,
        {
            "family": setup.family,
            "sample_weight": sample_weight,
            "class_weight": setup.class_weight,
            "offset": offset,
            "penalty_factor": np.asarray(setup.penalty_factor),
            "standardize": setup.standardize and not setup.kernel,
            "fit_intercept": setup.fit_intercept,
            "memory": memory,
        },
    )
    if setup.kernel:
        problem = with_kernel(problem, "precomputed", {})
    else:
        problem = replace(problem, standardized=setup.standardized)
    if setup.penalty_matrix is not None:
        problem = rotated(problem, setup.penalty_matrix)
    outputs = np.shape(model.intercept)[model._leading :]
    same_classes = np.array_equal(np.asarray(problem.response.classes), np.asarray(setup.classes))
    if problem.targets * len(problem.present) != np.prod(outputs) or not same_classes:
        raise ValueError(
            "y has other targets or classes than the fit. Pass the data that was fitted."
        )
    return problem.factorising("Finding the Hessian")


def degrees_of_freedom(
    model: Any, X: Any, y: Any, *, sample_weight: Any = None, offset: Any = None
) -> Any:
    """tr(H⁻¹·H₀), where H is J's Hessian at the fit and H₀ is that of the loss alone.

    It counts the intercept, and falls from the number of parameters at λ = 0 to the number of
    unpenalised ones. The shape is that of `model.converged`.

    `model` is a `Fit`, a `Sweep` or a `Tuning`. Pass the data that was fitted, with the same
    `sample_weight` and `offset`.

    >>> import jaxreg
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
    >>> jaxreg.degrees_of_freedom(jaxreg.sweep(X, y, [0, 5, 1e9]), X, y).round(6)
    array([2. , 1.5, 1. ])
    """
    model, X = model_of(model), received("X", X)
    with fitting_scope():
        whole = problem_of(model, X, y, sample_weight, offset)
        fitted, given = model._setup.weight_sums, whole.setup.weight_sums
        if fitted is not None and not np.allclose(fitted, np.asarray(given), rtol=1e-5, atol=0):
            raise ValueError(
                "The model was fitted to other rows or weights. Pass the X, y and sample_weight "
                "that were fitted."
            )
        lams = model.lams[:, None] if isinstance(model, Sweep) else np.reshape(model.lam, (1, -1))
        counts = np.zeros((len(lams), whole.targets))
        for targets, problem in whole.alike():
            own = lams if lams.shape[1] == 1 else lams[:, targets]
            grouped = eliminating(problem, own)
            if problem.likelihood.quadratic and not grouped:
                axes = Spectra(problem).trusted(problem.weight, own, AXES_ERROR)
                counts[:, targets] = [(axes.fit / axes.curvature(row)).sum(axis=1) for row in own]
                continue
            hessians = None if grouped else Hessians(problem)
            features = model._setup.features(X, whole.weight > 0)
            for i, fit in enumerate(model if isinstance(model, Sweep) else [model]):
                eta = fit._predictor(features, offset).reshape(problem.rows, problem.targets, -1)
                eta = problem.likelihood.from_unit(
                    eta[..., problem.present], 1 / problem.unit[:, None]
                )
                for t, lam in zip(targets, np.broadcast_to(own[i], len(targets)), strict=True):
                    if grouped:
                        curvature = curvatures(problem, eta[:, t].T, t)[0].clip(0)
                        counts[i, t] = LevelHessian(grouped, curvature, lam).degrees_of_freedom
                    elif hessians:
                        counts[i, t] = hessians.at(eta[:, t].T, t, lam).degrees_of_freedom
    return counts.reshape(np.shape(model.converged))[()]
