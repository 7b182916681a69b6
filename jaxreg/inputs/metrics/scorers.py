"""A `metric` argument as a scorer: one of ours by name, one of scikit-learn's, or the caller's."""

import copy
import difflib
import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.engine.problem import Response
from jaxreg.inputs import checks, frames
from jaxreg.inputs.metrics.predictor import Features, FoldClassifier, FoldRegressor
from jaxreg.model.families import Likelihood, resolve
from jaxreg.model.metrics import Scored, explained, named
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.programs import staged

# The functions of `sklearn.metrics` that take something else than what `predict` gives.
RESPONSES = {
    "predict_proba": "log_loss d2_log_loss_score brier_score_loss d2_brier_score roc_auc_score "
    "average_precision_score top_k_accuracy_score",
    "decision_function": "hinge_loss",
}
# The functions behind those of its scorers that must be told the classes, which a fold may lack.
BEHIND = {name: name for name in ("d2_log_loss_score", "d2_brier_score")}
BEHIND["top_k_accuracy"] = "top_k_accuracy_score"
# A caller's function with such a parameter gets probabilities.
SOFT = {"y_score", "y_prob", "y_proba"}
# What a metric raises where it is not defined.
UNDEFINED = (ValueError, ArithmeticError)


class Given(NamedTuple):
    """X and y as the caller passed them, for the caller's own code. None across hosts."""

    X: Any = None
    y: Any = None
    # Where y is shuffled: from a target, to its column of y and each row's donor.
    shuffled: Callable[[int], tuple[int, Host]] | None = None

    def target(self, t: int, rows: Host) -> Any:
        column, donors = self.shuffled(t) if self.shuffled else (t, None)
        return frames.take(self.y, rows if donors is None else donors[rows], column)


def as_given(X: Any, y: Any, response: Response) -> Given:
    """A list would compare and add unlike an array, so it becomes one."""
    if not (frames.is_labelled(y) or isinstance(y, np.ndarray)):
        labelled = response.classes is not None and not response.many
        y = (
            checks.as_array("y", y)
            if labelled
            else response.values[:, slice(None) if response.many else 0]
        )
    return Given(np.asarray(X) if isinstance(X, list | tuple) else X, y)


class Provenance(NamedTuple):
    """Where some scored predictions come from."""

    given: Given
    rows: Host
    targets: Host  # their numbers
    # From a place among their λ and targets, to the coefficients and intercepts.
    model: Callable[[int, int], tuple[Host, Host]] | None
    features: Features
    offset: Host | None  # (classes or 1, targets or 1, rows)


class Weighting(Enum):
    NONE = auto()  # A row's weight is then how often it is held out.
    PASSED = auto()
    IGNORED = auto()  # but for 0


# Takes predictions and their places among the λ, and writes their scores.
Sink = Callable[[Scored, Provenance, Host], None]


class Scorer:
    """Maps predictions to (λ, targets), with NaN where the metric is undefined."""

    labels = 1  # how many targets share a score
    is_ours = False  # whether it is our own, and needs nothing but the predictions

    def __init__(self, name: str) -> None:
        self.name = name
        self.failure = ""  # what the metric said where it was undefined, as a sentence

    def __call__(self, data: Scored, origin: Provenance) -> Host:
        raise NotImplementedError

    def into(self, scores: Host) -> Sink:
        """For one fold's `scores` (λ, targets)."""

        def add(data: Scored, origin: Provenance, lams: Host) -> None:
            scores[lams[:, None], origin.targets] = self(data, origin)

        return add

    def undefined(self, error: Exception) -> float:
        self.failure = self.failure or f" {self.name} raised: {str(error).rstrip('.')}."
        return np.nan


def scorer(metric: Any, likelihood: Likelihood, classes: Host | None, weighted: bool) -> Scorer:
    """`weighted` says whether there is a `sample_weight`."""
    if callable(metric):
        return _from_callable(metric, likelihood, classes, weighted)
    # As in scikit-learn, the positive class is the label 1, even where that is the first.
    reverse = classes is not None and len(classes) == 2 and classes.tolist()[0] == 1
    if isinstance(metric, str) and metric in (ours := named(likelihood, reverse)):
        return _Ours(metric, ours[metric], likelihood)
    if isinstance(metric, str) and metric == "d2" and likelihood.rate is not None:
        return _Explained(likelihood)
    from sklearn import metrics

    # Its scorers cannot be told another positive class, so they get the classes' numbers.
    labels = None if classes is None else np.arange(len(classes)) + reverse
    suits = partial(_suits, likelihood, labels)
    if isinstance(metric, str) and metric in metrics.get_scorer_names() and suits(metric):
        if metric in BEHIND and likelihood.joint:
            found = _from_callable(getattr(metrics, BEHIND[metric]), likelihood, classes, weighted)
            found.name = metric
            return found
        theirs = metrics.get_scorer(metric)
        weights = _weights_for(theirs, metric, weighted)
        if weights is Weighting.PASSED and not suits(metric, sample_weight=1.0):
            raise TypeError(
                f"metric={metric!r} cannot be weighted. Drop sample_weight, or change it."
            )
        return _Protocol(metric, theirs, likelihood, labels, weights, own=False)
    usable = [*named(likelihood), *["d2"] * (likelihood.rate is not None)]
    close = difflib.get_close_matches(str(metric), {*usable, *metrics.get_scorer_names()}, 3, 0.75)
    close = [name for name in close if name in usable or suits(name)]
    raise ValueError(
        f"metric={metric!r} is not available for the {likelihood.name} family. "
        + (f"Did you mean {close[0]!r}? " if close else "")
        + f"Use one of {', '.join(usable)}, another of scikit-learn's names that suits the family, "
        "a scorer, or a function of (y_true, y_pred)."
    )


def _weights_for(theirs: Any, name: str, weighted: bool) -> Weighting:
    """For one of scikit-learn's. Weights have no bearing on a maximum, and a scorer may decline."""
    routing = theirs.get_metadata_routing() if hasattr(theirs, "set_score_request") else None
    declined = routing is not None and routing.score.requests.get("sample_weight") is False
    ignored = declined or "max_error" in name
    return Weighting.NONE if not weighted else Weighting.IGNORED if ignored else Weighting.PASSED


def _suits(likelihood: Likelihood, labels: Host | None, name: str, **weight: float) -> bool:
    """Whether scikit-learn's scorer of this name takes such predictions, by trying a few."""
    from sklearn.metrics import get_scorer

    y, linear = np.arange(1, 5) / 3, resolve("linear")
    estimator = FoldRegressor(linear, None, y[None], None, None)
    if labels is not None:
        if _suits(linear, None, name):
            return False
        y = np.repeat(labels[:4], 2)
        eta = np.eye(len(y) // 2).repeat(2, axis=1)[int(not likelihood.joint) :]
        estimator = FoldClassifier(labels[:4], likelihood, None, eta, None, None)
    weights = {key: np.full(len(y), value) for key, value in weight.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Clustering metrics expects discrete")
        warnings.filterwarnings("ignore", "(?!Clustering)")
        try:
            get_scorer(name)(estimator, None, y, **weights)
        except (ValueError, TypeError, AttributeError, UserWarning):
            return False
    return True


def _from_callable(
    metric: Any, likelihood: Likelihood, classes: Host | None, weighted: bool
) -> Scorer:
    inner, bound = (metric.func, metric.keywords) if isinstance(metric, partial) else (metric, {})
    name, signature = getattr(inner, "__name__", "score"), inspect.signature(metric)
    theirs = (getattr(inner, "__module__", None) or "").startswith("sklearn.metrics")
    if theirs and not inspect.isfunction(inner):
        name = repr(metric)
        return _Protocol(name, metric, likelihood, classes, _weights_for(metric, name, weighted))
    parameters = signature.parameters
    needed = [
        p.name for p in parameters.values() if p.default is p.empty and "VAR" not in p.kind.name
    ]
    count = 3 if len(set(needed) - {"sample_weight"}) == 3 else 2
    weights = Weighting.PASSED if weighted or "sample_weight" in needed else Weighting.NONE
    weights = _weights_for(inner, name, weighted) if theirs else weights
    weighted = weights is Weighting.PASSED
    try:
        signature.bind(*[None] * count, **({"sample_weight": None} if weighted else {}))
    except TypeError:
        more = ", sample_weight" * weighted
        raise TypeError(
            f"metric must be a function of (y_true, y_pred{more}) or of (estimator, X, y{more}), "
            f"not of {signature}."
        ) from None
    if count == 3:
        return _Protocol(name, metric, likelihood, classes, weights)
    if not theirs:
        soft = classes is None or bool(SOFT & parameters.keys())
        return _Function(name, metric, likelihood, classes, weights, soft)
    from sklearn.metrics import make_scorer

    method = next((key for key, names in RESPONSES.items() if name in names.split()), "predict")
    options = dict(bound)
    if classes is not None:
        if method != "predict" and "labels" in parameters:  # A fold may lack a class.
            options.setdefault("labels", classes)
        if len(classes) == 2 and "pos_label" in parameters and 1 not in classes.tolist():
            options.setdefault("pos_label", classes[1])
    elif method != "predict":
        raise ValueError(f"metric={name} is for classes, and not for the {likelihood.name} family.")
    metric = make_scorer(inner, response_method=method, **options)
    return _Protocol(name, metric, likelihood, classes, weights, own=False)


class _Ours(Scorer):
    is_ours = True

    def __init__(self, name: str, function: Any, likelihood: Likelihood) -> None:
        super().__init__(name)
        self.function = np.errstate(all="ignore")(staged(function, likelihood))

    def __call__(self, data: Scored, origin: Provenance) -> Host:
        return self.function(data)


class _Explained(Scorer):
    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__("d2")
        self.likelihood = likelihood

    def __call__(self, data: Scored, origin: Provenance) -> Host:
        return explained(self.likelihood, jax.device_get(data), origin.offset, True, origin.targets)


class _Called(Scorer):
    """Calls `metric` once per λ and target. With `own`, that may be the caller's code."""

    def __init__(
        self,
        name: str,
        metric: Any,
        likelihood: Likelihood,
        classes: Host | None,
        weights: Weighting,
        own: bool = True,
    ) -> None:
        super().__init__(name)
        self.metric, self.likelihood, self.classes = metric, likelihood, classes
        self.weights, self.own = weights, own
        self.theirs = type(metric).__module__.startswith("sklearn.")
        self.as_passed = own  # until the metric turns out to need arrays

    def lanes(self, eta: Host, origin: Provenance, t: int) -> list[Callable[..., Any]]:
        """For each λ of one target's η (classes, λ, rows), the metric as a function of y."""
        raise NotImplementedError

    def __call__(self, data: Scored, origin: Provenance) -> Host:
        data = jax.device_get(data)
        weights, scores = np.broadcast_to(data.weight, data.y.shape), np.empty(data.eta.shape[1:3])
        for t, (values, weight) in enumerate(zip(data.y, weights, strict=True)):
            times = weight.astype(int) if self.weights is Weighting.NONE else (weight > 0) * 1
            if not len(kept := np.repeat(np.arange(len(weight)), times)):  # It has only gaps here.
                scores[:, t] = np.nan
                continue
            extra = {"sample_weight": weight[kept]} if self.weights is Weighting.PASSED else {}
            values, own = values[kept], origin._replace(rows=origin.rows[kept])
            plain = values if self.classes is None else self.classes[values.astype(int)]
            passed = self.as_passed and origin.given.y is not None
            y = origin.given.target(origin.targets[t], own.rows) if passed else plain
            lacking = len(np.unique(values)) < (2 if self.classes is None else len(self.classes))
            with warnings.catch_warnings(), np.errstate(all="ignore" if lacking else None):
                # A large λ predicts one class, of which these would warn for every fold.
                warnings.filterwarnings("ignore", category=UserWarning, module="sklearn")
                for i, lane in enumerate(self.lanes(data.eta[:, :, t, kept], own, t)):
                    scores[i, t] = self._score(partial(_on_copies, lane, extra), y, plain, lacking)
        return scores

    def _score(self, lane: Callable[..., Any], y: Any, plain: Host, lacking: bool) -> float:
        """`lacking` says that y is constant or lacks a class, which excuses any metric."""
        try:
            return _one_number(self._either(lane, y, plain))
        except UNDEFINED as error:
            if self.own and not (self.theirs or lacking):
                raise
            return self.undefined(error)
        except TypeError as error:
            if "keyword argument 'sample_weight'" not in str(error):
                raise
            raise TypeError(
                f"metric={self.name} cannot be weighted. Drop sample_weight, or change it."
            ) from error

    def _either(self, lane: Callable[..., Any], y: Any, plain: Host) -> Any:
        """A function may index y by position, or negate it, as only an array of floats allows."""
        if y is plain or not self.as_passed:
            return lane(plain)
        if frames.mistakes_positions(y):
            with suppress(Exception):
                return lane(plain)
        try:
            return lane(y)
        except Exception as error:
            try:
                found = lane(plain)
            except Exception:
                raise error from None
        self.as_passed = False
        return found


def _on_copies(lane: Callable[..., Any], extra: dict[str, Host], y: Any) -> Any:
    """Every λ gets the same values, whatever a metric does to them."""
    own = y.copy() if hasattr(y, "copy") else copy.copy(y)
    return lane(own, **{name: value.copy() for name, value in extra.items()})


def _one_number(value: Any) -> float:
    if np.size(value) != 1 or not frames.is_number(np.ravel(value)[0]) or value is None:
        shape = np.shape(value) if hasattr(value, "shape") else ()
        found = f"an array of shape {shape}" if shape else f"{value!r:.60}"
        raise TypeError(
            f"metric must return one number for all the rows, but returned {found}."
            + (" Take its mean." if shape else " Does it lack a return?" * (value is None))
        )
    return float(np.ravel(value)[0])


class _Function(_Called):
    """The caller's function of (y_true, y_pred). With `soft` it gets means, and else labels."""

    def __init__(self, name: str, *args: Any) -> None:
        *common, self.soft = args
        super().__init__(name, *common)

    def lanes(self, eta: Host, origin: Provenance, t: int) -> list[Callable[..., Any]]:
        if self.soft:
            guesses = self.likelihood.means(eta)
            guesses = np.moveaxis(guesses, 0, -1) if self.likelihood.joint else guesses[0]
        else:
            guesses = np.asarray(self.classes)[np.asarray(Scored(eta, None, None).label, int)]
        return [lambda y, guess=guess, **w: self.metric(y, guess, **w) for guess in guesses]


class _Protocol(_Called):
    """A scorer of (estimator, X, y)."""

    def lanes(self, eta: Host, origin: Provenance, t: int) -> list[Callable[..., Any]]:
        X = origin.given.X
        # scikit-learn's scorers only hand X back.
        X = (
            np.empty((eta.shape[-1], 0))
            if self.theirs or X is None
            else frames.take(X, origin.rows)
        )
        features = origin.features if origin.offset is None else None  # Other rows have no offset.
        kind: Any = FoldRegressor if self.classes is None else partial(FoldClassifier, self.classes)

        def lane(i: int) -> Callable[..., Any]:
            model = partial(origin.model, i, t) if origin.model else None
            return partial(self.metric, kind(self.likelihood, X, eta[:, i], model, features), X)

        return list(map(lane, range(eta.shape[1])))
