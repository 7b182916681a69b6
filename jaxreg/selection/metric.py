"""The `metric` argument of the functions that choose λ."""

from typing import Any

import numpy as np

from jaxreg.design.layout import Part
from jaxreg.engine.batch import FAR
from jaxreg.engine.held_out import Scoring, Tiles
from jaxreg.engine.problem import Problem
from jaxreg.engine.solutions import outer_index
from jaxreg.inputs.metrics.multilabel import BY_ROW, scorer_for
from jaxreg.inputs.metrics.scorers import Provenance, Scorer, Sink
from jaxreg.inputs.options import Options
from jaxreg.model.metrics import Scored
from jaxreg.runtime.arrays import Host, namespace
from jaxreg.runtime.feedback import warn

NO_ROWS = Part(np.zeros(0, int), np.zeros(0, bool))


def read_metric(
    metric: Any, problem: Problem, options: Options
) -> tuple[Scorer | None, str | None]:
    """Its scorer and its name. Warns of a function that is named like a loss."""
    if metric is None:
        return None, None
    weighted = options.get("sample_weight") is not None
    score = scorer_for(
        metric, problem.likelihood, problem.response.classes, weighted, problem.targets
    )
    name = score.name
    if score.labels > 1 and problem.target_weight is not None:
        raise ValueError(f"metric={name} {BY_ROW}")
    measured = name.removeprefix("make_scorer(").partition(",")[0]
    negated = "neg" in name or "greater_is_better=False" in name
    if measured.endswith(("_error", "_loss", "_deviance")) and not negated:
        warn(
            f"The λ with the highest {measured} is chosen, since higher counts as better. If it "
            "measures an error, pass its negative, as by a name such as 'neg_log_loss' or by "
            "make_scorer's greater_is_better=False."
        )
    return score, name


def scoring_into(sink: Sink) -> Scoring:
    def score(source: Tiles, tiles: list[Scored], lams: slice, some: slice) -> None:
        sink(*for_metric(source, tiles, lams, some), source.piece.lams[lams])

    return score


def for_metric(
    source: Tiles, tiles: list[Scored], lams: slice, some: slice
) -> tuple[Scored, Provenance]:
    """One group's tiles for all the hosts' rows, in the caller's terms: with y's own unit and
    classes, and without the class weights.
    """
    problem, piece, hosts = source.problem, source.piece, source.problem.hosts
    targets = piece.among(some)
    rows, real = (np.concatenate(x) for x in zip(NO_ROWS, *source.parts, strict=True))
    etas = [eta for own in hosts.collect([tile.eta for tile in tiles]) for eta in own]
    eta = namespace(*etas).concatenate(etas, axis=-1)
    if not problem.present.all():
        eta = problem.for_all_classes(eta - eta.max(axis=0), -FAR, axis=0)
    y = hosts.gather(problem.response.values[outer_index(rows, targets)]).T
    weight = problem.sample_weight[rows] * source.multiplicity[rows] * real
    weight = hosts.gather(weight[None] * problem.shares(targets, rows), axis=1)
    unit = problem.unit[targets, None]

    def model(i: int, t: int) -> tuple[Host, Host]:
        i, t, path = lams.start + i, some.start + t, piece.path
        theta = path.frame.lift(path.at(slice(i, i + 1), slice(t, t + 1)))[0, 0]
        coef, intercept = problem.design.in_user_units(theta)
        intercept, unit = intercept + path.shift[t], problem.coef_unit[piece.targets][t]
        pairs = (coef, 0), (intercept, -FAR)
        return tuple(problem.for_all_classes(x * unit, absent, 0) for x, absent in pairs)  # type: ignore[return-value]

    known = model if piece.path.one_model else None
    offset = problem.offsets(targets, rows) if problem.setup.has_offset else None
    if offset is not None:
        offset = problem.likelihood.from_unit(hosts.gather(offset, axis=2), unit)
        offset = problem.for_all_classes(offset, 0, axis=0) if len(offset) > 1 else offset
    features = problem.setup.features
    origin = Provenance(problem.given, hosts.gather(rows), np.r_[targets], known, features, offset)
    eta = problem.likelihood.from_unit(eta, unit)
    return Scored(eta, np.multiply(y, unit, order="C"), weight), origin
