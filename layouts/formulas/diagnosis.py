"""Diagnosis of a failed check: the layout that would pass, and how it differs."""

from __future__ import annotations

from typing import NamedTuple

from layouts.core.errors import LayoutError
from layouts.core.layout import Layout, coalesce_leaves
from layouts.core.pluralize import pluralize
from layouts.core.table import Table
from layouts.formulas.inference import infer_layout


class Diagnosis(NamedTuple):
    """The `layout` that would pass a check, if one exists, with explanatory `lines`."""

    layout: Layout | None
    lines: tuple[str, ...]


def diagnose_mismatch(actual: Layout, expected: Table) -> Diagnosis | None:
    """Infer a layout for `expected`, and describe how `actual` differs from it.

    Return None if the cells of `actual` are coordinates.
    """
    if isinstance(actual.offset, tuple):
        return None
    try:
        inferred = infer_layout(expected)
    except LayoutError as error:
        return Diagnosis(None, (error.message,))
    lines = [f"the layout that would pass: {inferred.text}"]
    for mode, (actual_mode, inferred_mode) in enumerate(
        zip(actual.modes, inferred.modes, strict=True)
    ):
        if coalesce_leaves(actual_mode) == coalesce_leaves(inferred_mode):
            continue
        if isinstance(actual_mode.shape, int) and actual_mode.shape == inferred_mode.shape:
            lines.append(
                f"mode {mode}: expected stride {inferred_mode.stride}, got {actual_mode.stride}"
            )
        else:
            lines.append(f"mode {mode}: expected {inferred_mode}, got {actual_mode}")
    if actual.swizzle != inferred.swizzle:
        lines.append(
            f"swizzle: expected {inferred.swizzle or 'none'}, got {actual.swizzle or 'none'}"
        )
    actual_offset, inferred_offset = (
        layout.integer_offset + layout.base for layout in (actual, inferred)
    )
    if actual_offset != inferred_offset:
        lines.append(f"offset: expected {inferred_offset}, got {actual_offset}")
    nested_modes = [
        str(mode) for mode, mode_layout in enumerate(inferred.modes) if len(mode_layout.leaves) > 1
    ]
    if inferred.swizzle:
        lines.append(
            "the expected mapping requires a swizzle: no flat or nested strides express it"
        )
    elif nested_modes:
        mode_list = f"{pluralize('mode', len(nested_modes))} {' and '.join(nested_modes)}"
        lines.append(
            f"flat strides cannot express the expected mapping: {mode_list} must be nested"
        )
    else:
        lines.append("flat strides can express the expected mapping")
    return Diagnosis(inferred, tuple(lines))
