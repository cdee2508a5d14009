"""The layouts that CuTe's headers name for use in MMA_Traits, such as `SM80_16x8_Row`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from layouts.core.int_tuple import IntTuple
from layouts.core.layout import Layout

TRAITS_LAYOUT_PATTERN = re.compile(
    r"SM70_(QuadPair|8x4_(Row|Col)|8x8_(16|32)b)|SM80_(8x4|(8x8|8x16|16x8)_Row)"
    r"|ABLayout|ALayout_64x(8|16|32|64)|CLayout_64x(N|[1-9]\d{0,2})"
)
# Maps a name to a shape and a stride.
_FIXED_LAYOUTS: dict[str, tuple[IntTuple, IntTuple]] = {
    "SM70_QuadPair": ((4, 2), (1, 16)),
    "SM70_8x4_Row": ((8, 4), (1, 8)),
    "SM70_8x4_Col": (((4, 2), 4), ((8, 4), 1)),
    "SM70_8x8_16b": ((8, 8), (1, 8)),
    "SM70_8x8_32b": (((2, 2, 2), (2, 2, 2)), ((1, 16, 4), (8, 2, 32))),
    "SM80_8x4": (((4, 8), 1), ((8, 1), 0)),
    "SM80_8x8_Row": (((4, 8), 2), ((16, 1), 8)),
    "SM80_8x16_Row": (((4, 8), 4), ((32, 1), 8)),
    "SM80_16x8_Row": (((4, 8), (2, 2)), ((32, 1), (16, 8))),
    "ALayout_64x8": (((4, 8, 4), (2, 2)), ((64, 1, 16), (8, 256))),
}


def find_traits_layout(name: str, template_arguments: Sequence[object]) -> Layout | None:
    """Return the layout `name<template_arguments>`, or None if CuTe has no such alias."""
    match name.partition("_64x"), template_arguments:
        case _, [] if name in _FIXED_LAYOUTS:
            return Layout(*_FIXED_LAYOUTS[name])
        case ("ABLayout", _, _), [int(row_count), int(k)]:
            return Layout((128, (row_count, k)), (0, (1, row_count)))
        case ("ALayout", _, k_text), []:
            k = int(k_text)
            return Layout(((4, 8, 4), (k // 8, 2, 2)), ((8 * k, 1, 16), (64, 8, 32 * k)))
        case ("CLayout", _, "N"), [int(n)]:
            return Layout(((4, 8, 4), (2, 2, n // 8)), ((128, 1, 16), (64, 8, 512)))
        case ("CLayout", _, n_text), [] if n_text != "N":
            return find_traits_layout("CLayout_64xN", [int(n_text)])
    return None
