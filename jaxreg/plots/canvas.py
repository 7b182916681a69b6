"""What the plots share: the Axes, the λ axis, colours, and text that stays text."""

import numbers
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import SymmetricalLogLocator

from jaxreg.report import naming
from jaxreg.runtime.arrays import Host
from jaxreg.runtime.feedback import listed

GREY = "0.6"
# Values that span more than this factor go on a logarithmic axis.
WIDE = 30
# A legend outside the Axes, for a figure whose layout is ours to decide.
BESIDE = (1.02, 0)


def check_axes(ax: Any) -> None:
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes or None, not {type(ax).__name__}.")


def axes(ax: Axes | None) -> Axes:
    """Called after every other check, so that an error leaves no empty figure behind."""
    check_axes(ax)
    if ax is not None:
        return ax
    from matplotlib import pyplot  # which a caller with Axes of their own may be avoiding

    return pyplot.subplots(layout="constrained")[1]


def expect(name: str, value: Any, kinds: tuple[type, ...], hint: str = "") -> None:
    if not isinstance(value, kinds):
        wanted = " or a ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must be a {wanted}, not {type(value).__name__}. {hint}".strip())


def find(name: str, wanted: Any, labels: Sequence[Any], by_position: bool = True) -> int:
    """The place of a feature, target or class, given by its label or else by its position."""
    if isinstance(wanted, tuple) or np.ndim(wanted) == 0:
        labels = list(labels)
        wanted = wanted.item() if isinstance(wanted, np.generic) else wanted
        if wanted in labels:
            return labels.index(wanted)
        if by_position and isinstance(wanted, numbers.Integral) and 0 <= int(wanted) < len(labels):
            return int(wanted)
    raise ValueError(f"{name} must be one of {listed(labels)}, not {wanted!r}.")


def literal(name: Any, width: int = 28) -> str:
    """A user's name, safe from matplotlib, which reads $…$ as mathematics and leaves a label out
    of the legend if it is empty or starts with an underscore.
    """
    text = naming.short(name, width)
    if mpl.rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    return f" {text}" if text[:1] in ("", "_") else text


def finish(ax: Axes, x: str, y: str, loc: Any = "best") -> Axes:
    """Label the axes and add the legend. LaTeX is kept away from λ and from users' names."""
    ax.set_xlabel(x, usetex=False)
    ax.set_ylabel(y, usetex=False)
    if ax.get_legend_handles_labels()[0]:
        with mpl.rc_context({"text.usetex": False}):
            ax.legend(loc=loc, fontsize="small")
    return ax


def note(ax: Axes, text: str) -> None:
    """A line of the legend that says what the picture leaves out."""
    ax.plot([], [], " ", color=GREY, label=text)


def rising(lams: Host) -> Host:
    """The places of the distinct λ, from the smallest."""
    return np.unique(lams, return_index=True)[1]


def spaced(count: int, most: int) -> Host:
    """At most `most` places among `count`, evenly spread from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def lam_axis(ax: Axes, lams: Host) -> None:
    """A logarithmic axis, with a short linear stretch down to λ = 0 if that is drawn.

    It covers what is already on the Axes, so that results with different grids can share one.
    """
    ax.update_datalim(np.column_stack([lams, lams]), updatey=False)
    least, most = ax.dataLim.minposx, ax.dataLim.x1
    if ax.dataLim.x0 > 0:
        ax.set_xscale("log")
    elif most > 0:
        start = 10.0 ** np.floor(np.log10(least))
        ax.set_xscale("symlog", linthresh=start, linscale=max(np.log10(most / start) / 7, 0.7))
        ticks = SymmetricalLogLocator(linthresh=start, base=10)
        ticks.set_params(numticks=5)
        ax.xaxis.set_major_locator(ticks)
        ax.tick_params(axis="x", which="minor", bottom=False)
    else:
        ax.set_xticks([0])
    ax.autoscale_view()


def lam_colours(count: int) -> Any:
    """From dark for the smallest λ to light for the largest."""
    return mpl.colormaps["plasma"](np.linspace(0.05, 0.8, count))


def lam_label(lam: Any) -> str:
    return f"λ = {float(lam):.3g}"


def dots(count: int) -> dict[str, Any]:
    """Markers for a line of few points. Without them a line of one point would be invisible."""
    return {"marker": "o", "markersize": 3} if count <= 12 else {}


def drawable(values: Any) -> Host:
    """With gaps in place of values so large that matplotlib's own arithmetic would overflow."""
    values = np.asarray(values, float)
    return np.where(np.abs(values) < 1e100, values, np.nan)


def mark_unconverged(ax: Axes, x: Host, converged: Host) -> None:
    """`converged` is (x, targets). The crosses sit on the axis, as the values may be far off."""
    failed = ~converged
    if not failed.any():
        return
    count, targets = failed.any(axis=0).sum(), failed.shape[1]
    x = x[failed.any(axis=1)]
    ax.plot(
        x,
        np.full(len(x), 0.02),
        "x",
        color="tab:red",
        transform=ax.get_xaxis_transform(),
        label="not converged" + f" ({count:,} of {targets:,} targets)" * (targets > 1),
    )


def _fit_view(ax: Axes, values: Host) -> None:
    """Narrow the y axis to these values, if others would squeeze them into under half of it."""
    scale = ax.yaxis.get_transform()
    values = values[np.isfinite(values) & ((values > 0) | (ax.get_yscale() != "log"))]
    if values.size:
        low, high = scale.transform(np.array([values.min(), values.max()]))
        if 0 < high - low < np.ptp(scale.transform(np.array(ax.get_ylim()))) / 2:
            margin = 0.08 * (high - low)
            ax.set_ylim(*scale.inverted().transform(np.array([low - margin, high + margin])))


def held_out_and_training(
    ax: Axes, x: Host, held_out: Host, error: Host | None, train: Host | None, prefix: str = ""
) -> Any:
    """Both curves take the Axes' next colour, which is returned, so results can be overlaid."""
    label = f"{prefix}held out" + " ± 1 s.e." * (error is not None)
    colour = ax.plot(x, held_out, linewidth=2, label=label, **dots(len(x)))[0].get_color()
    if error is not None:
        band = ax.fill_between if len(x) > 1 else ax.vlines
        width = 0 if len(x) > 1 else 6
        band(x, held_out - error, held_out + error, color=colour, alpha=0.2, linewidth=width)
    if train is not None:
        ax.plot(x, train, "--", color=colour, label=f"{prefix}training", **dots(len(x)))
    return colour


def curve_axis(
    ax: Axes, held_out: Host, error: Host | None, train: Host | None, sound: Host, log: bool = True
) -> None:
    """Keep the best of a held-out curve in sight, whatever its worst, the fits that are not
    `sound`, or a training loss of almost zero would do to the axis.
    """
    sound = sound | (not sound.any())
    spread = 0 if error is None else error
    curves = [held_out, held_out - spread, held_out + spread] + ([] if train is None else [train])
    values, level = np.array(curves)[:, sound], held_out[sound & np.isfinite(held_out)]
    if log and level.size and level.max() > WIDE * level.min() > 0:
        ax.set_yscale("log")
        _fit_view(ax, values.clip(level.min() / WIDE, level.min() * 1e6))
    elif not sound.all():
        _fit_view(ax, values)
