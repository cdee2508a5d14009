"""The `show` and `paste` commands."""

from __future__ import annotations

from typing import Any

import click

from inspector.cli.options import (
    add_scope_options,
    bytes_option,
    callbacks_option,
    evaluate_last_value,
    make_format_option,
    parse_window,
    set_option,
)
from inspector.cli.output import (
    exit_if_failed,
    make_command_context,
    print_report,
    print_to_stderr,
    should_use_color,
    write_output,
)
from layouts.core.dtypes import require_dtype
from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.result import Result
from layouts.frontend.snippets import convert_paste
from layouts.hardware.devices import detect_gpu_wave
from layouts.render.export.formats import EXPORT_FORMATS
from layouts.render.export.page import ExportPage
from layouts.render.export.tables import build_result_fields, render_text
from layouts.render.text.summary import format_remarks, format_warnings
from layouts.render.views.view_selection import VIEW_NAMES, ViewSettings, get_view_factories
from layouts.sheets.log_import import format_definitions
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import format_value, is_formula
from layouts.syntax.file_types import is_source_path, read_text_file
from layouts.syntax.ttgir import is_ttgir_module


def write_table(
    result: Result[object],
    name: str | None,
    output_format: str,
    window: str | None = None,
    output_path: str | None = None,
    view_name: str | None = None,
    dtype: str = "f16",
) -> None:
    """Write the `window` of one view of `result` to `output_path` or stdout.

    Raise LayoutError if `result` has no view named `view_name`, or if the window exceeds the cell
    limit of `output_format`.
    """
    views = get_view_factories(
        result, ViewSettings(dtype=require_dtype(dtype), get_wave=detect_gpu_wave)
    )
    if view_name and view_name not in views:
        raise LayoutError(f"the value has no {view_name} view; its views are {', '.join(views)}")
    # Text formats default to the value's own offsets, and image formats to its first view, which is
    # the most informative. JSON always has the offsets if there are any.
    is_derived_view = next(iter(views)) in ("banks", "owners", "thread")
    prefers_offsets = is_derived_view and output_format not in ("svg", "latex") and not view_name
    if "offsets" in views and (output_format == "json" or prefers_offsets):
        view_name = "offsets"
    view = views[view_name or next(iter(views))]()
    page = ExportPage(
        result, name, view, *parse_window(window, view.grid_shape), get_wave=detect_gpu_wave
    )
    EXPORT_FORMATS[output_format].require_window_fits(page.rows, page.columns)
    use_color = output_format == "text" and should_use_color(output_path)
    write_output(
        render_text(page, use_color=True)
        if use_color
        else EXPORT_FORMATS[output_format].write(page),
        output_path,
    )
    if output_path or output_format == "csv":
        print_to_stderr(*format_warnings(result))


@click.command()
@click.argument("expr")
@make_format_option(*EXPORT_FORMATS)
@click.option("--window", metavar="R0:R1,C0:C1", help="Only these rows and columns.")
@click.option("--view", type=click.Choice(VIEW_NAMES), help="What the cells show.")
@click.option("--dtype", default="f16", metavar="TYPE", help="The element type for --view banks.")
@click.option("-o", "--output", metavar="FILE", help="Write to this file.")
@set_option
@bytes_option
@callbacks_option
@click.option("--name", metavar="NAME", help="The value to show, if EXPR is a source file.")
@add_scope_options
def show(
    expr: str,
    output_format: str,
    window: str | None,
    view: str | None,
    dtype: str,
    output: str | None,
    overrides: dict[str, Any],
    swizzle_dtype: str | None,
    name: str | None,
    **flags: Any,
) -> None:
    """Print the table of EXPR, or of one value of a source file."""
    if is_source_path(expr):
        from inspector.cli.source import evaluate_named_value

        name, result = evaluate_named_value(expr, name, overrides, swizzle_dtype, flags)
    elif name or any(flags.values()):
        raise LayoutError("--name, --instance, --arch and -I require a source file")
    else:
        name, result = evaluate_last_value(expr, overrides, swizzle_dtype)
    if get_view_factories(result, ViewSettings()):
        write_table(result, name, output_format, window, output, view, dtype)
    elif is_formula(result.value):
        raise LayoutError("a formula has no shape; specify one, as in tabulate((4,8), formula)")
    else:
        notes = (*format_warnings(result), *format_remarks(result))
        lines = [format_value(result.value), *(f"# {note}" for note in notes)]
        print_report(output_format, build_result_fields(result) | {"table": None}, lines, output)
    exit_if_failed(result)


@click.command()
@click.argument("file", default="-")
@make_format_option()
def paste(file: str, output_format: str) -> None:
    """Convert a log or an IR dump to a sheet, with one definition for each layout."""
    text = read_text_file(file)
    lines = (
        convert_paste(text, make_command_context()).text.splitlines()
        if is_ttgir_module(text)
        else format_definitions(Sheet(text))
    )
    if not lines:
        raise NoLayoutError("the input contains no layout")
    print_report(output_format, {"lines": lines}, lines)
