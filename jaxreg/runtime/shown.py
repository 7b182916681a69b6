"""How every result shows itself. The layers above do the work, and enter it in `VIEWS`."""

from collections.abc import Callable
from typing import Any

VIEWS: dict[str, Callable[..., Any]] = {}


class Shown:
    def __repr__(self) -> str:
        return VIEWS["text"](self)

    def _repr_html_(self) -> str:
        return VIEWS["html"](self)

    def to_frame(self, backend: str = "pandas") -> Any:
        """The result as a tidy table: a "pandas" or "polars" data frame."""
        return VIEWS["table"](self, backend)
