"""The `diff` command."""

from __future__ import annotations

import re
import shutil
import sys
from typing import Any

import click

from inspector.cli.options import (
    add_source_options,
    evaluate_last_value,
    load_sheet,
    make_format_option,
    parse_window,
    scan_source_file,
    set_option,
)
from inspector.cli.output import (
    ProgressPrinter,
    exit_if_failed,
    make_command_context,
    print_to_stderr,
    should_use_color,
    write_output,
)
from layouts.core.dtypes import require_dtype
from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.hardware.devices import detect_gpu_wave
from layouts.render.export import side_by_side
from layouts.render.export.formats import EXPORT_FORMATS
from layouts.render.export.page import ExportPage
from layouts.render.text.summary import format_warnings
from layouts.render.views.pairs import PinnedPair, describe_conversion
from layouts.render.views.view_selection import VIEW_NAMES, ViewSettings, get_view_factories
from layouts.sheets.sheet import Sheet
from layouts.syntax.file_types import is_source_path


def _evaluate_operand(
    expr: str, scope_file: str | None, overrides: dict[str, Any], source_flags: dict[str, Any]
) -> tuple[str | None, Result[object]]:
    """Return the display name and result of `expr`, which may use the names of `scope_file`."""
    if scope_file and is_source_path(scope_file):
        from inspector.cli.source import evaluate_named_value
        from layouts.frontend.expressions import evaluate_with_entries

        if re.fullmatch(r"[\w:.]+", expr) and not expr[0].isdigit():
            return evaluate_named_value(scope_file, expr, overrides, None, source_flags)
        return " ".join(expr.split())[:60], evaluate_with_entries(
            expr, scan_source_file(scope_file, overrides, **source_flags).find_entry
        )
    if is_source_path(expr):
        raise LayoutError(f"to compare two values of a source file, run diff NAME NAME --in {expr}")
    if scope_file is None:
        return evaluate_last_value(expr, overrides, None)
    sheet = Sheet(expr, overrides, outer=load_sheet(scope_file, overrides))
    return " ".join(expr.split())[:60], sheet.compute_display_result(
        sheet.find_result_index(), make_command_context()
    )


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--in",
    "scope_file",
    metavar="FILE",
    help="The sheet or source file whose names A and B may use.",
)
@make_format_option(*EXPORT_FORMATS)
@click.option("--window", metavar="R0:R1,C0:C1", help="Only these rows and columns of each.")
@click.option("--view", type=click.Choice(VIEW_NAMES), help="What the cells show.")
@click.option("--dtype", default="f16", metavar="TYPE", help="The element type for --view banks.")
@click.option("-o", "--output", metavar="FILE", help="Write to this file.")
@set_option
@add_source_options
def diff(
    a: str,
    b: str,
    scope_file: str | None,
    output_format: str,
    window: str | None,
    view: str | None,
    dtype: str,
    output: str | None,
    overrides: dict[str, Any],
    **flags: Any,
) -> None:
    """Print the tables of A and B side by side, with their differences marked.

    Differences do not affect the exit status. To fail on one, run `check 'A == B'`.
    """
    names, results = zip(
        *(_evaluate_operand(expr, scope_file, overrides, flags) for expr in (a, b)), strict=True
    )
    view_factories = [
        get_view_factories(
            result, ViewSettings(dtype=require_dtype(dtype), get_wave=detect_gpu_wave)
        )
        for result in results
    ]
    for label, factories in zip("AB", view_factories, strict=True):
        if not factories or (view and view not in factories):
            raise LayoutError(f"{label} has no {f'{view} view' if factories else 'table'}")
    view_name = view or next((name for name in view_factories[1] if name in view_factories[0]), "")
    views = [
        factories.get(view_name, next(iter(factories.values())))() for factories in view_factories
    ]
    pages = [
        ExportPage(
            result,
            name,
            table_view,
            *parse_window(
                window, side_by_side.get_export_grid_shape(result, table_view, output_format)
            ),
            get_wave=detect_gpu_wave,
        )
        for name, result, table_view in zip(names, results, views, strict=True)
    ]
    for page in pages:
        EXPORT_FORMATS[output_format].require_window_fits(page.rows, page.columns)
    summary = PinnedPair(*views).compare_tables(ProgressPrinter())
    pair = side_by_side.PagePair(pages[0], pages[1], summary, describe_conversion(*results))
    if output_format == "text":
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() and not output else None
        write_output(
            side_by_side.render_text(pair, width, use_color=should_use_color(output)), output
        )
    else:
        write_output(side_by_side.PAIR_WRITERS[output_format](pair), output)
    for result in results:
        if output or output_format == "csv":
            print_to_stderr(*format_warnings(result))
        exit_if_failed(result)
