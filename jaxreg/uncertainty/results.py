"""What `bootstrap`, `standard_errors` and `permutation_test` return."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from jaxreg.design.memory import amount
from jaxreg.inputs import frames
from jaxreg.inputs.options import positive_number
from jaxreg.inputs.setup import Setup
from jaxreg.inputs.tables.encoding import Encoding
from jaxreg.results import Fit, HasStatus, as_status
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import ConvergenceWarning, warn
from jaxreg.runtime.shown import Shown
from jaxreg.uncertainty.effects import RESULT_COLUMNS, Effect, output_of
from jaxreg.uncertainty.predicted import mean_interval
from jaxreg.uncertainty.units import resample


@dataclass(eq=False, repr=False)
class Bootstrap(HasStatus):
    """The same model, fitted to many resamples of the data.

    Attributes:
        coef: (draws, features[, outputs]). NaN where a draw did not converge.
        intercept: (draws[, outputs]), likewise.
        converged: (draws[, targets]). False too where a draw lacks a class and so has no minimum.
        status: Like `converged`: the codes of `Status`, which say why not.
        fit: The `Fit` on the data as it was given.
        seed: The seed of the draws.
    """

    coef: Host
    intercept: Host
    converged: Host
    fit: Fit
    seed: int
    _units: Host
    status: Any = None

    def interval(self, level: float = 0.95) -> Host:
        """(2, features[, outputs]): the low and high percentiles of the draws that converged."""
        return self._percentiles(self.coef, level)

    def intercept_interval(self, level: float = 0.95) -> Host:
        """(2[, outputs]): the same for the intercept."""
        return self._percentiles(self.intercept, level)

    def counts(self, draw: int) -> Host:
        """(rows,): how often each row is in this draw."""
        draws = len(self.coef)
        if not -draws <= operator.index(draw) < draws:
            raise IndexError(f"draw must be from 0 to {draws - 1}, but is {draw}.")
        return resample(self._units, self.seed, draw % draws)

    def _percentiles(self, values: Host, level: float) -> Host:
        tail, draws = _tail(level), len(values)
        kept = self.converged.reshape(draws, -1)
        fewest, needed = kept.sum(axis=0).min(), math.ceil(1 / tail - 1 - 1e-9)
        if fewest < draws:
            warn(
                f"The interval leaves out {draws - fewest} of {draws} draws, which did not "
                "converge. Those tend to be the extreme ones, so it may be too narrow.",
                ConvergenceWarning,
            )
        if 0 < fewest < needed:
            warn(
                f"{fewest} draws are too few for level={level}: even their whole range covers "
                f"less. Use at least {needed}, and {25 * (needed + 1)} for steady ends."
            )
        by_target = values.reshape(draws, -1, kept.shape[1])
        ends = np.full((2, *by_target.shape[1:]), np.nan, values.dtype)
        for t in np.flatnonzero(kept.any(axis=0)):
            ends[..., t] = np.quantile(by_target[kept[:, t], :, t], [tail, 1 - tail], axis=0)
        return ends.reshape(2, *values.shape[1:])


@dataclass(eq=False, repr=False)
class StandardErrors(Shown):
    """How far a fit may be from the truth.

    Attributes:
        coef, intercept: The standard errors of the fit's, in their shapes and units.
        covariance: With `keep_covariance`, that of θ = [intercept, *coef]: (1 + features,
            1 + features[, targets]), or (1 + features, classes, 1 + features, classes).
        kind: "sandwich" or "model".
        degrees_of_freedom: The fit's effective number of parameters, per target.
        dispersion: For model-based errors, its estimate per target: for the linear, Gamma and
            Tweedie families, and a `Family` whose data rules out 1. Otherwise None.
        residual_freedom: The degrees of freedom of `dispersion`, or the groups less 1, or None.
        fit: The `Fit` that they describe.
        shrinkage: Whether they include what the penalty may have shrunk away.
    """

    coef: Host
    intercept: Any
    covariance: Host | None
    kind: str
    degrees_of_freedom: Any
    dispersion: Any
    residual_freedom: Any
    fit: Fit
    shrinkage: bool
    _root: (
        Host | None
    )  # of the covariance, if that is small or kept: (1 + features, terms[, outputs])
    _priors: Host | None  # (targets, parts of a table): the prior variance of an unseen level

    def interval_at(self, X: Any, level: float = 0.95, offset: Any = None) -> tuple[Host, Host]:
        """The low and high bounds of the predicted mean, each (rows[, outputs]).

        That is the probability of `classes[1]` for logistic, and of each class for softmax. A new
        row's own noise is not included, but the unknown effect of an unseen level is.
        """
        root = self._kept_root()
        return mean_interval(self.fit, root, self._priors, X, offset, self._multiple(level))

    def effect(
        self, key: Any, level: float = 0.95, *, output: Any = None, backend: str = "pandas"
    ) -> Any:
        """What a column or term adds to η, less its mean over the training rows, with a band.

        The frame has the term's columns, `effect`, `low` and `high`. Its rows are every level, and
        evenly spaced numbers over the training rows' range. A gap has a row, if the fit had gaps.

        Args:
            key: As in `contributions`, or the term itself.
            output: The class or target, where there are several.
            backend: "pandas" or "polars".

        >>> import jaxreg
        >>> X, y = [[0], [1], [2], [3]], [1, 3, 2, 6]
        >>> errors = jaxreg.standard_errors(jaxreg.fit(X, y, 0), X, y, kind="model")
        >>> errors.effect(0).iloc[-1].round(2).to_dict()
        {'x0': 3.0, 'effect': 2.1, 'low': -2.08, 'high': 6.28}
        """
        encoding = self.fit._setup.as_table()
        label, (place, *_) = encoding.label_of("key", key), output_of(self.fit, output)
        columns, band = self._effect(encoding, label, place, level).on_grid()
        return frames.from_columns(columns | dict(zip(RESULT_COLUMNS, band, strict=True)), backend)

    def _effect(self, encoding: Encoding, label: Any, output: int, level: float) -> Effect:
        effect, span = (
            Effect.of(self.fit, encoding, label, output, True),
            encoding.by_label()[label],
        )
        if self._root is None and len(effect.coef) == 1:  # Its variance is all that it needs.
            root = self.coef.reshape(len(self.coef), -1)[span, output, None]
        else:
            root = self._kept_root()[1:][span]
            root = root.reshape(*root.shape[:2], -1)[..., output]
        multiple = np.broadcast_to(self._multiple(level), self.fit.coef[0].size)[output]
        return replace(effect, root=root, multiple=multiple)

    def _kept_root(self) -> Host:
        if self._root is None:
            targets = np.size(self.fit.converged)
            size = 8 * (2 * targets + 4) * (self.fit.theta.size / targets) ** 2
            raise ValueError(
                "This needs the covariance, which is not kept for so large a model. Pass "
                f"keep_covariance=True to standard_errors, which takes about {amount(size)}. "
                + "For less, fit one target alone. " * (targets > 1)
                + "The fit's own predict, contributions and plots need none."
            )
        return self._root

    def interval(self, level: float = 0.95) -> Host:
        """(2, features[, outputs]): the coefficients, less and plus a multiple of their errors.

        The multiple is Student's with groups or an estimated dispersion, and otherwise normal.
        """
        return self._around(self.fit.coef, self.coef, level)

    def intercept_interval(self, level: float = 0.95) -> Host:
        """(2[, outputs]): the same for the intercept."""
        return self._around(self.fit.intercept, self.intercept, level)

    def _multiple(self, level: float) -> Any:
        tail, freedom = _tail(level), self.residual_freedom
        return -(ndtri(tail) if freedom is None else stdtrit(freedom, tail))

    def _around(self, estimate: Any, error: Any, level: float) -> Host:
        reach = error * self._multiple(level)
        return np.array([estimate - reach, estimate + reach], np.result_type(estimate, error))


@dataclass(eq=False, repr=False)
class PermutationTest(HasStatus):
    """The cross-validated score, beside those of data in which X says nothing about y.

    Attributes:
        p_value: (1 + those that score at least as well) / (1 + permutations), per target.
        score: The best mean score along `lams`, per target. Without a metric, minus the loss.
        null_scores: (permutations[, targets]): the same for each permutation.
        best_lam, null_lams: The λ that gave `score`, and those that gave `null_scores`.
        lams: The grid, rising.
        metric: The metric's name, or None for the held-out loss.
        converged, null_converged: Whether every λ and fold converged. Shaped like the scores.
        status, null_status: Like those: a code of `Status` for one that did not.
        permute: What moved y: "rows" shuffled, "shifts" in a circle, or whole "groups" exchanged.
    """

    p_value: Any
    score: Any
    null_scores: Host
    best_lam: Any
    null_lams: Host
    lams: Host
    metric: str | None
    converged: Any
    null_converged: Host
    _setup: Setup
    status: Any = None
    null_status: Any = None
    permute: str = "rows"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.null_status = as_status(self.null_status, self.null_converged)


def _tail(level: float) -> float:
    """The probability beyond each end of an interval."""
    if positive_number("level", level) >= 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level}.")
    return (1 - float(level)) / 2
