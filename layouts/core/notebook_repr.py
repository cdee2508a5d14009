"""The mixin that gives a value an HTML representation in Jupyter."""

from collections.abc import Callable
from typing import ClassVar


class NotebookRepr:
    """A mixin that implements Jupyter's `_repr_html_` through `html_renderer`."""

    # Set by `layouts.api`: the renderer imports the value types, so they cannot import it.
    html_renderer: ClassVar[Callable[[object], str]]

    def _repr_html_(self) -> str:
        return NotebookRepr.html_renderer(self._get_display_value())

    def _get_display_value(self) -> object:
        """Return the object to render in place of `self`."""
        return self
