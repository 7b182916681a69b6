"""Pictures of results. Each draws on `ax` or a new figure, and returns the Axes that it used."""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "jaxreg's plots need matplotlib. Run `pip install matplotlib`.", name="matplotlib"
    )

from jaxreg.plots.batches import by_data_set
from jaxreg.plots.coefficients import paths
from jaxreg.plots.effects import effect, effects
from jaxreg.plots.predictions import fitted
from jaxreg.plots.training import descent, learning_curve
from jaxreg.plots.validation import validation_curve

__all__ = [
    "by_data_set",
    "descent",
    "effect",
    "effects",
    "fitted",
    "learning_curve",
    "paths",
    "validation_curve",
]
