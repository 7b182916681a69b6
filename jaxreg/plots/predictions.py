"""The fitted curve over one raw input, and the decision boundary over two."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import matplotlib as mpl
import narwhals as nw
import numpy as np
from matplotlib.axes import Axes
from narwhals.dependencies import is_into_series

from jaxreg.functional.descent import Descent
from jaxreg.inputs import checks
from jaxreg.inputs.frames import warn_reordered
from jaxreg.inputs.response import encode
from jaxreg.model.families import AnyFamily, resolve
from jaxreg.plots import canvas
from jaxreg.plots.theta import from_theta
from jaxreg.report import naming
from jaxreg.results import Fit, Sweep
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.sizes import at_a_time, slices

MOST_FITS = 6
MOST_POINTS = 3000
MOST_NAMED = 10
# The points along each side of the grid, for one input and for two.
RESOLUTION = {1: 400, 2: 160}
MARKERS = "o^sDvPX*<>"


def fitted(
    model: Any,
    X: Any,
    y: Any,
    ax: Axes | None = None,
    *,
    transform: Any = None,
    target: Any = None,
    offset: float | None = None,
    family: AnyFamily | None = None,
) -> Axes:
    """The data, and what the model predicts around it: for a sweep, at up to six of its λ.

    Over one input that is the mean, the probability of `classes[1]`, or softmax's class. Over two
    it is the decision boundary or, without classes, where the mean crosses y's median.

    Args:
        model: A `Fit`, a `Sweep`, a `Descent`, or θ as the pure functions have it.
        X: The one or two raw inputs.
        transform: Turns an array or frame like X into the features that the model was fitted to.
            A function, or a fitted scikit-learn transformer such as `PolynomialFeatures`.
        target: Which of several targets to draw, by name or position.
        offset: The one offset at which to predict, for a model that was fitted with offsets.
        family: For θ or a `Descent`, which do not know theirs. By default softmax if θ has
            classes, logistic if y is 0 and 1, and otherwise linear.

    >>> import numpy as np, jaxreg
    >>> from jaxreg import plots
    >>> from matplotlib.figure import Figure
    >>> x, y, powers = np.arange(4.0), [1, 3, 2, 6], lambda x: np.c_[x, x**2]
    >>> sweep = jaxreg.sweep(powers(x), y, lams=[0, 2, 9])
    >>> ax = plots.fitted(sweep, x, y, Figure().subplots(), transform=powers)
    >>> [line.get_label() for line in ax.lines]
    ['λ = 0', 'λ = 2', 'λ = 9']
    """
    if isinstance(model, Descent | np.ndarray | jax.Array | list | tuple):
        model = from_theta(model, y, family)
    elif family is not None:
        raise ValueError("family is for θ or a Descent. A fit knows its own, so leave it out.")
    canvas.expect("model", model, (Fit, Sweep), "A CrossValidation has them as .best and .sweep.")
    warn_reordered(X=X, y=y)
    canvas.check_axes(ax)
    if offset is not None and np.ndim(offset):
        raise ValueError("offset must be one number here, since the curve has rows of its own.")
    if (encoding := model._setup.encoding) and any(c.levels or c.gaps for c in encoding.columns):
        raise ValueError("fitted draws numbers without gaps. For levels or gaps, use plots.effect.")
    raw, names = _inputs(X)
    place, truth, y_name = _target(model, y, len(raw), target)
    fits = [model] if isinstance(model, Fit) else _some_fits(model)
    fits = [_one_target(fit, place) for fit in fits]
    sides = [np.linspace(*_padded(x, 0.05), RESOLUTION[raw.shape[1]]) for x in raw.T]
    grid = np.stack([side.ravel() for side in np.meshgrid(*sides)], axis=1)
    eta = _predictors(fits, grid, _feature_map(X, transform), offset)
    eta = eta.reshape(len(fits), *map(len, sides), *eta.shape[2:])

    ax, new = canvas.axes(ax), ax is None
    shown = np.random.default_rng(0).permutation(len(raw))[:MOST_POINTS]
    if len(sides) == 1:
        y_name = _curves(ax, fits, sides[0], eta, raw[shown, 0], truth[shown], y_name)
        return canvas.finish(ax, names[0], y_name)
    if model.classes is None:
        _levels(ax, fits, sides, eta, raw[shown], truth[shown], np.median(truth), y_name)
    else:
        _boundaries(ax, fits, sides, eta, raw[shown], truth[shown])
    ax.set(xlim=sides[0][[0, -1]], ylim=sides[1][[0, -1]])
    # Boundaries leave no corner free. Without classes, the colour bar is beside the Axes.
    beside = new and model.classes is not None
    return canvas.finish(ax, names[0], names[1], canvas.BESIDE if beside else "best")


def _name(series: Any, otherwise: str) -> str:
    name = nw.from_native(series, series_only=True).name if is_into_series(series) else None
    return otherwise if name in (None, "") else canvas.literal(name, 48)


def _inputs(X: Any) -> tuple[Host, list[str]]:
    """(rows, 1 or 2), and the columns' names."""
    raw = checks.finite("X", X).astype(float)
    if not raw.size or raw.ndim == 0 or raw.shape[1:] not in ((), (1,), (2,)):
        raise ValueError(
            f"X must be one or two raw inputs, but has shape {raw.shape}. Pass those as X, and the "
            "function that makes the model's features from them as transform."
        )
    raw = raw.reshape(len(raw), -1)
    if names := checks.column_names(X):
        return raw, [canvas.literal(name, 48) for name in names]
    return raw, [_name(X, "x")] if raw.shape[1] == 1 else ["x0", "x1"]


def _target(model: Fit | Sweep, y: Any, rows: int, target: Any) -> tuple[int, Host, str]:
    """The target's place in the model, its values or class numbers, and its name."""
    setup, likelihood = model._setup, resolve(model.family)
    response = encode(likelihood, y, rows, model.classes)
    count = np.shape(model.intercept)[-1] if setup.many else 1
    if response.values.shape[1] != count:
        raise ValueError(f"y has {response.values.shape[1]} targets, but the model has {count}.")
    if not setup.many:
        if target is not None:
            raise ValueError("target picks one column of y, but the model's y had no columns.")
        return 0, response.values[:, 0], _name(y, "y")
    if target is None and count > 1:
        raise ValueError(f"The model has {count} targets. Pick one with target=.")
    labels = naming.outputs(setup, count)
    place = 0 if target is None else canvas.find("target", target, labels)
    by_name = response.names and setup.target_names and labels[place] in response.names
    column = (response.names or []).index(labels[place]) if by_name else place
    name = canvas.literal(labels[place], 48) if setup.target_names else f"target {place}"
    return place, response.values[:, column], name


def _some_fits(sweep: Sweep) -> Any:
    order = canvas.rising(sweep.lams)
    return (sweep[i] for i in order[canvas.spaced(len(order), MOST_FITS)])


def _one_target(fit: Fit, place: int) -> Fit:
    if not fit._setup.many:
        return fit
    return replace(
        fit,
        coef=fit.coef[:, place].copy(),
        intercept=fit.intercept[place],
        lam=fit.lam[place] if np.ndim(fit.lam) else fit.lam,
        converged=fit.converged[place],
        _setup=fit._setup._replace(many=False),
    )


def _padded(values: Host, share: float) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    margin = share * (high - low) or 0.5
    return low - margin, high + margin


def _feature_map(X: Any, transform: Any) -> Callable[[Host], Any]:
    """From points to features. `transform` gets the points in X's own form, with its names."""
    function = getattr(transform, "transform", transform)
    if transform is not None and not callable(function):
        raise TypeError(
            f"transform must be a function or a fitted transformer, not {type(transform).__name__}."
        )
    names = checks.column_names(X)

    def features(points: Host) -> Any:
        like: Any = points
        if names:
            columns = dict(zip(names, points.T, strict=True))
            like = nw.from_dict(columns, backend=nw.get_native_namespace(X)).to_native()
        elif function is not None and np.ndim(X) == 1:
            like = points[:, 0]
        return like if function is None else function(like)

    return features


def _predictors(fits: list[Fit], grid: Host, features: Callable[[Host], Any], offset: Any) -> Host:
    """η, (fits, points[, classes]). The features are made in blocks, as they may be many."""
    encoding, blocks = fits[0]._setup.encoding, []
    kernel = fits[0]._setup.kernel
    width = kernel.rows.shape[1] if kernel and kernel.rows is not None else len(fits[0].coef)
    width = len(encoding.columns) if encoding else width
    for some in slices(len(grid), at_a_time(len(fits[0].coef))):
        block = features(grid[some])
        if np.ndim(block) != 2 or (np.shape(block)[1] != width and not checks.column_names(block)):
            raise ValueError(
                f"The model has {naming.counted(width, 'feature')}, but X gives shape "
                f"{np.shape(block)} for {len(grid[some])} points. Pass the function that makes the "
                "model's features from X as transform."
            )
        blocks.append([fit.decision_function(block, offset=offset) for fit in fits])
    return np.concatenate(blocks, axis=1)


def _styles(fits: list[Fit], alone: Any = None) -> list[dict[str, Any]]:
    colours = canvas.lam_colours(len(fits)) if len(fits) > 1 else [alone]
    return [
        {
            "color": colour,
            "linestyle": "-" if fit.converged else "--",
            "label": ("θ" if np.isnan(fit.lam) else canvas.lam_label(fit.lam))
            + ", not converged" * (not fit.converged),
        }
        for fit, colour in zip(fits, colours, strict=True)
    ]


def _dot_size(count: int) -> float:
    return float(np.clip(4000 / count, 4, 20))


def _curves(ax: Axes, fits: list[Fit], side: Host, eta: Host, x: Host, y: Host, name: str) -> str:
    """Returns the name of what is on the y axis."""
    model, classes = fits[0], fits[0].classes
    ax.scatter(x, y, _dot_size(len(x)), color="0.3", alpha=0.7, linewidths=0, zorder=3)
    if resolve(model.family).joint:
        # The lines are moved apart a little, or each would hide the one before.
        apart = 0.05 * (np.arange(len(fits)) - (len(fits) - 1) / 2)
        values = eta.argmax(axis=-1) + apart[:, None]
        ticks = canvas.spaced(eta.shape[-1], 2 * MOST_NAMED)
        ax.set_yticks(ticks, map(canvas.literal, np.take(classes, ticks)), usetex=False)  # type: ignore[arg-type]
    else:
        values = canvas.drawable(model._mean(eta))
        if classes is not None:
            name = f"probability of {name} = {canvas.literal(classes[1])}"
    for curve, style in zip(values, _styles(fits), strict=True):
        ax.plot(side, curve, **style)
    # An overfitted curve can swing far beyond the data.
    low, high = _padded(y, 0.25)
    if classes is None and (values.min() < low or not values.max() <= high):
        ax.set_ylim(low, high)
    return name


def _contour(ax: Axes, sides: list[Host], fields: Host, style: dict[str, Any]) -> None:
    """Where any of these fields is zero."""
    crossing = [field for field in fields if field.min() < 0 < field.max()]
    for field in crossing:
        colour, line = [style["color"]], [style["linestyle"]]
        ax.contour(*sides, field, [0], colors=colour, linestyles=line, linewidths=1.5, zorder=4)
    ax.plot([], [], **style | {"label": style["label"] + ", none in view" * (not crossing)})


def _boundaries(ax: Axes, fits: list[Fit], sides: list[Host], eta: Host, X: Host, y: Host) -> None:
    classes = np.asarray(fits[0].classes)
    if fits[0].family != "softmax":
        eta = np.stack([np.zeros_like(eta), eta], axis=-1)
    # The colours of the classes keep clear of those of λ.
    palette = np.take(mpl.colormaps["tab10"](np.arange(10)), [9, 5, 2, 7, 0, 8, 1, 3, 4, 6], axis=0)
    colours = np.resize(palette, (len(classes), 4))
    if len(fits) == 1:
        extent = (sides[0][0], sides[0][-1], sides[1][0], sides[1][-1])
        regions = colours[eta[0].argmax(axis=-1)] * [1, 1, 1, 0.15]
        ax.imshow(regions, extent=extent, origin="lower", aspect=ax.get_aspect())
    for k, label in enumerate(classes):
        ax.scatter(
            X[y == k, 0],
            X[y == k, 1],
            s=_dot_size(len(X)),
            color=colours[k],
            marker=MARKERS[(k + k // len(palette)) % len(MARKERS)],
            linewidths=0,
            label=canvas.literal(f"class {label}") if len(classes) <= MOST_NAMED else None,
        )
    for scores, style in zip(eta, _styles(fits, "black"), strict=True):
        second, first = np.moveaxis(np.sort(scores, axis=-1)[..., -2:], -1, 0)
        # Each class's lead over its best rival. The last winner's border is all drawn already.
        winners = np.moveaxis(scores[..., np.unique(scores.argmax(axis=-1))[:-1]], -1, 0)
        _contour(ax, sides, winners - np.where(winners == first, second, first), style)


def _levels(
    ax: Axes, fits: list[Fit], sides: list[Host], eta: Host, X: Host, y: Host, level: Any, name: str
) -> None:
    means, (low, high) = canvas.drawable(fits[0]._mean(eta)), _padded(y, 0)
    shades: dict[str, Any] = {"cmap": "YlGnBu", "vmin": low, "vmax": high}
    if len(fits) == 1:
        extent = (sides[0][0], sides[0][-1], sides[1][0], sides[1][-1])
        ax.imshow(means[0], extent=extent, origin="lower", aspect=ax.get_aspect(), **shades)
    points = ax.scatter(
        X[:, 0], X[:, 1], _dot_size(len(X)), y, edgecolors="0.4", linewidths=0.3, **shades
    )
    bar = ax.figure.colorbar(points, ax=ax)
    bar.set_label(f"{name}, with lines at {level:.3g}", usetex=False)
    for mean, style in zip(means, _styles(fits, "black"), strict=True):
        _contour(ax, sides, (mean - level)[None], style)
