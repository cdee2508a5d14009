"""The color palette. Views assign each cell an index, which the TUI and exports look up."""

from __future__ import annotations

import colorsys
from functools import cache

import numpy as np

from layouts.core.table import IntArray

NO_COLOR = 0
ERROR_COLOR = 1
HIGHLIGHT_COLOR, MUTED_COLOR = 2, 3  # for example, a thread's cells and its warp's
_GRADIENT_COUNT, _CATEGORY_COUNT, _BANK_COUNT = 32, 12, 32
_GRADIENT_START = 4
WARNING_COLOR = _GRADIENT_START + _GRADIENT_COUNT - 1
_CATEGORY_START = _GRADIENT_START + _GRADIENT_COUNT
_BANK_START = _CATEGORY_START + _CATEGORY_COUNT

# The text and background colors of selected cells, as (dark theme, light theme).
SELECTION_COLORS = (("#16161a", "#f2d45c"), ("#ffffff", "#1f4fb8"))

# The text color of each role, as (dark theme, light theme).
TEXT_COLORS = {
    "muted": ("#8d93a0", "#5d6370"),
    "topic": ("#8d93a0", "#5d6370"),
    "value": ("#6fb7b7", "#14686b"),
    "good": ("#7ed491", "#176b2c"),
    "bad": ("#ff8a8a", "#b3141f"),
    "warning": ("#f0c674", "#855a00"),
    "number": ("#8fc7ff", "#0a56a8"),
    "call": ("#d8b4fe", "#6b2fb3"),
    "keyword": ("#f0a868", "#a34700"),
    "string": ("#b5d98a", "#3c6e0f"),
}


def map_to_gradient(values: IntArray, low: int, high: int) -> IntArray:
    """Return gradient palette indices for `values`, from blue at `low` to orange at `high`."""
    fraction = (np.asarray(values, dtype=float) - low) / max(high - low, 1)
    steps: IntArray = np.clip(
        fraction * (_GRADIENT_COUNT - 1) + 0.5, 0, _GRADIENT_COUNT - 1
    ).astype(int)
    return _GRADIENT_START + steps


def map_to_categories(categories: IntArray) -> IntArray:
    """Return palette indices for `categories` such that consecutive ones contrast."""
    return np.asarray(_CATEGORY_START + categories % _CATEGORY_COUNT)


def map_to_bank_colors(banks: IntArray) -> IntArray:
    """Return the palette index of each of the shared memory `banks`."""
    return np.asarray(_BANK_START + banks % _BANK_COUNT)


@cache
def get_background_colors(is_dark: bool) -> list[str | None]:
    """Return the `#rrggbb` background for each palette index, and None for `NO_COLOR`."""

    def make_color(hue: float, lightness_shift: float = 0.0) -> str:
        lightness, saturation = (
            (0.27 + lightness_shift, 0.45) if is_dark else (0.83 - lightness_shift, 0.7)
        )
        rgb = colorsys.hls_to_rgb(hue % 1, lightness, saturation)
        return "#" + "".join(f"{round(255 * channel):02x}" for channel in rgb)

    return [
        None,
        "#a3222f" if is_dark else "#ff8f8f",
        "#1f7a4d" if is_dark else "#86e0ae",
        "#26323f" if is_dark else "#d9e3ee",
        *(
            make_color(0.66 - 0.58 * step / (_GRADIENT_COUNT - 1))
            for step in range(_GRADIENT_COUNT)
        ),
        *(
            make_color(0.58 + 5 * category / _CATEGORY_COUNT, 0.05 * (category % 2))
            for category in range(_CATEGORY_COUNT)
        ),
        # The four banks of a 16-byte vector share a hue. No hue is red, which marks a conflict.
        *(
            make_color(0.1 + (bank // 4 * 3 + 5) % 8 / 10, bank % 4 * 0.025)
            for bank in range(_BANK_COUNT)
        ),
    ]


def get_text_color(is_dark: bool, *, is_muted: bool = False) -> str:
    """Return the `#rrggbb` color of text on the backgrounds of a dark or a light theme."""
    if is_muted:
        return "#b9bec8" if is_dark else "#4c515c"
    return "#f2f2f2" if is_dark else "#16161a"
