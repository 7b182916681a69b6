"""How every result shows itself. The work is done in modules that load on first use."""

from typing import Any


class Shown:
    def __repr__(self) -> str:
        from jaxreg import display

        return display.text(self)

    def _repr_html_(self) -> str:
        from jaxreg import display

        return display.html(self)

    def to_frame(self, backend: str = "pandas") -> Any:
        """The result as a tidy table: a "pandas" or "polars" data frame."""
        from jaxreg import tables

        return tables.tidy(self, backend)
