"""The `scan` command, and lookup of a named value in a source file for other commands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from inspector.cli.options import (
    add_source_options,
    make_format_option,
    scan_source_file,
    set_option,
)
from inspector.cli.output import print_report
from layouts.algebra.byte_swizzles import as_bytes
from layouts.core.dtypes import require_dtype
from layouts.core.errors import LayoutError
from layouts.core.result import Result, make_info
from layouts.render.text.entry_text import iter_scan_lines
from layouts.sheets.sheet import to_display_result
from layouts.sheets.value_types import to_tensor


def evaluate_named_value(
    file: str,
    name: str | None,
    overrides: Mapping[str, int | str],
    swizzle_dtype: str | None,
    source_flags: dict[str, Any],
) -> tuple[str, Result[object]]:
    """Scan `file`, and return the full name and the result of its value `name`.

    With `swizzle_dtype`, the swizzle is interpreted as acting on the byte offsets of that type.
    """
    if name is None:
        raise LayoutError(
            f"pass --name to select a value; `cute-inspect scan {file}` lists the names"
        )
    scan_result = scan_source_file(file, overrides, **source_flags)
    entry = scan_result.find_entry(name)
    if isinstance(error := entry.outcome, LayoutError):
        raise error.replace_message(
            f"{entry.where.file}:{entry.where.line}: {entry.name}: {error.message}"
        )
    result = to_display_result(entry.result).add_notes(*map(make_info, scan_result.notes))
    if swizzle_dtype:
        result = as_bytes(to_tensor(result.value), require_dtype(swizzle_dtype)).inherit_notes(
            [result.clear_ambiguity()]
        )
    return entry.name, result


@click.command()
@click.argument("file")
@make_format_option()
@set_option
@add_source_options
def scan(file: str, output_format: str, overrides: dict[str, int | str], **flags: Any) -> None:
    """List every layout of a C++, CUDA, Python or TTGIR FILE. Nothing is compiled or run."""
    scan_result = scan_source_file(file, overrides, **flags)
    print_report(
        output_format,
        scan_result.to_json() if output_format == "json" else {},
        iter_scan_lines(scan_result),
    )
    has_error = any(finding.severity == "error" for finding in scan_result.findings)
    raise click.exceptions.Exit(int(has_error))
