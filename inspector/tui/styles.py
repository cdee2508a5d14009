"""Rich styles, cached for the dark and light themes."""

from __future__ import annotations

from functools import cache

from rich.style import Style

from layouts.render.views import palette


@cache
def get_text_style(role: str, is_dark: bool) -> Style:
    """Return the style of text with the palette role `role`."""
    colors = palette.TEXT_COLORS.get(role)
    return Style(
        color=colors and colors[not is_dark], bold=role in ("bad", "strong", "topic") or None
    )


@cache
def get_selection_style(base_style: Style, is_dark: bool) -> Style:
    """Return the style of a selected cell."""
    text_color, background = palette.SELECTION_COLORS[not is_dark]
    return base_style + Style(color=text_color, bgcolor=background, bold=True)


@cache
def get_cell_styles(base_style: Style, is_dark: bool, *, is_faint: bool) -> list[Style]:
    """Return the style of a cell for each palette index.

    With `is_faint`, return the styles for the coordinate under a cell's label.
    """
    text_color = palette.get_text_color(is_dark, is_muted=is_faint)
    uncolored_style = base_style + get_text_style("muted", is_dark) if is_faint else base_style
    return [
        base_style + Style(color=text_color, bgcolor=background) if background else uncolored_style
        for background in palette.get_background_colors(is_dark)
    ]
