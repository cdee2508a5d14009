"""A line filter that keeps control characters in file names and contents from the terminal."""

from __future__ import annotations

from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

from layouts.render.control_characters import sanitize_line


def remove_control_characters(segments: list[Segment]) -> list[Segment]:
    """Return `segments` without control characters, which the layout gave a width of zero."""
    if "".join([segment.text for segment in segments]).isprintable():
        return segments
    return [
        segment._replace(text="".join(char for char in segment.text if sanitize_line(char) == char))
        for segment in segments
    ]


class _ControlCharacterFilter(LineFilter):
    """Filters every line that Textual styles. `BorderRenderer` filters the others."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return remove_control_characters(segments)


CONTROL_CHARACTER_FILTER = _ControlCharacterFilter()
