"""Export of a traced value as a sheet that derives it.

The steps come from a scan of the source, and are used only if they match the trace.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from layouts.api import scan
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.kernels.results import Audit
from layouts.kernels.traced_values import TracedEntry
from layouts.sheets.entries import Entry


def _parse_script_overrides(script_args: Sequence[str]) -> dict[str, str]:
    """Return the numeric flags of `script_args` as overrides: `--mnkl 256,256,64,1` sets `mnkl`.

    Other values cannot be interpreted without the script's argument parser.
    """
    words = [part for argument in script_args for part in argument.split("=", 1)]
    return {
        flag[2:].replace("-", "_"): f"({value})"
        for flag, value in itertools.pairwise(words)
        if flag.startswith("--") and value.replace(",", "").isdigit()
    }


def _get_comparison_key(layout: Layout) -> object:
    """Return the parts of `layout` that a scan and a trace must agree on.

    The offset is omitted because a trace has none, the swizzle's base because a trace may swizzle
    bytes, and the strides of modes of size 1 because they are arbitrary.
    """
    swizzle = layout.swizzle and (layout.swizzle.bits, layout.swizzle.shift)
    return layout.shape, swizzle, [leaf for leaf in layout.leaves if leaf[0] > 1]


def _has_same_layout(scanned: Entry, traced: TracedEntry) -> bool:
    if isinstance(scanned.layout, str):  # it depends on dynamic values
        return scanned.layout in (traced.pattern, str(traced.layout))
    scanned_layout, traced_layout = scanned.layout, traced.layout
    return (
        isinstance(scanned_layout, Layout)
        and isinstance(traced_layout, Layout)
        and _get_comparison_key(scanned_layout) == _get_comparison_key(traced_layout)
    )


def build_derivation_sheet(entry: TracedEntry, audit: Audit, script_args: Sequence[str]) -> str:
    """Return the text of a sheet that derives `entry` from the source of `audit`.

    If the source does not evaluate to the same layout, the sheet has only the traced layout.
    """
    with contextlib.suppress(LayoutError):
        scanned_entries = scan(
            audit.source, set=_parse_script_overrides(script_args), arch=audit.architecture
        ).entries
        # Match on the short name, since a parameter usually has the same name as its argument.
        candidates = (
            candidate
            for candidate in scanned_entries
            if candidate.name.rpartition(".")[2] == entry.short_name
        )
        for candidate in sorted(candidates, key=lambda other: abs(other.line - entry.line)):
            if _has_same_layout(candidate, entry):
                return candidate.sheet()
    return entry.sheet()
