"""Options shared by several commands, and evaluation of the EXPR argument."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

import layouts
from inspector.cli.output import make_command_context
from layouts.algebra.byte_swizzles import as_bytes
from layouts.algebra.contexts import NONBLOCKING_CONTEXT
from layouts.core.context import WouldBlock
from layouts.core.dtypes import require_dtype
from layouts.core.errors import LayoutError
from layouts.core.result import Result, make_info, make_warning
from layouts.core.table import clip_window
from layouts.frontend.snippets import evaluate_last_statement
from layouts.sheets.sheet import Sheet
from layouts.sheets.value_types import to_tensor
from layouts.syntax.file_types import is_source_path, read_text_file
from layouts.syntax.ttgir import is_ttgir_module

if TYPE_CHECKING:
    from layouts.formulas.callback_file import CallbackFile
    from layouts.frontend.scan_result import Scan

_SOURCE_FLAGS = ("instance", "arch", "include")
MAX_PRECEDING_STATEMENTS = 200  # statements before the last value that are checked for errors


def _parse_overrides(
    _context: click.Context, _option: click.Parameter, assignments: Iterable[str]
) -> dict[str, Any]:
    """Parse the NAME=VALUE `assignments` of `--set` into a dict. `?` is short for `?1`."""
    overrides: dict[str, int | str] = {}
    for assignment in assignments:
        match = re.fullmatch(
            r"\s*(\?[0-9]*|[^\W\d]\w*(?:(?:::|\.)\w+)*)\s*=\s*(\S.*?)\s*", assignment
        )
        if not match:
            raise click.BadParameter(
                f"{assignment!r} is not NAME=VALUE, as in kTileK=64, Element=half_t or ?1=128"
            )
        is_integer = re.fullmatch(r"-?[0-9]{1,18}", match[2])
        overrides["?1" if match[1] == "?" else match[1]] = int(match[2]) if is_integer else match[2]
    return overrides


def make_format_option[Command: Callable[..., Any]](*formats: str) -> Callable[[Command], Command]:
    """Return a decorator that adds `--format`. `formats` defaults to text and json."""
    choices = click.Choice(formats or ("text", "json"))
    return click.option(
        "--format", "output_format", type=choices, default="text", show_default=True
    )


set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    callback=_parse_overrides,
    metavar="NAME=V",
    help="Set a name to a number or a type, or a dynamic value ?1, ?2, ... to a number.",
)
bytes_option = click.option(
    "--bytes",
    "swizzle_dtype",
    metavar="TYPE",
    help="Apply the swizzle to the byte offsets of this type.",
)
callbacks_option = click.option(
    "--callbacks",
    "callback_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.py",
    help="Run this file, and make its functions names in the sheet.",
)


def add_source_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add `--instance`, `--arch` and `-I`, which apply to source files, to `command`."""
    options = [
        click.option(
            "--instance",
            metavar="'S<64>'",
            help="A struct with its arguments, a call, or the caller or line of a launch.",
        ),
        click.option(
            "--arch",
            metavar="sm_90a",
            help="Sets __CUDA_ARCH__. Default: the GPU's, or the newest.",
        ),
        click.option(
            "-I",
            "include",
            multiple=True,
            metavar="DIR",
            help="A directory to search for quoted includes.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def scan_source_file(file: str, overrides: Mapping[str, int | str], **source_flags: Any) -> Scan:
    return layouts.scan(file, set=overrides, _context=make_command_context(), **source_flags)


class ScopedOverrides(dict[str, Any]):
    """The values of `--set`, with `outer`, the sheet that has the names of `--in` and callbacks."""

    outer: Sheet | None = None


def load_callback_file(path: Path | None) -> CallbackFile | None:
    """Return the functions of the file `path`, whose process runs until the command ends.

    Return None if `path` is None. Raise LayoutError if executing the file fails.
    """
    if path is None:
        return None
    from layouts.formulas.callback_file import CallbackFile

    callbacks = CallbackFile(path)
    click.get_current_context().call_on_close(callbacks.close)
    callbacks.wait_until_loaded(make_command_context())
    return callbacks


def add_scope_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add `--in` and the source options to `command`, and pass it ScopedOverrides as `overrides`.

    The source options are forwarded only if `command` has a parameter named `flags`. The
    functions of `callbacks_option`, if `command` has it, become names of the outer sheet.
    """
    takes_flags = "flags" in inspect.signature(command).parameters

    @functools.wraps(command)
    def call_with_scope(
        *, scope_file: str | None, overrides: dict[str, Any], **options: Any
    ) -> Any:
        flags = {name: options.pop(name) for name in _SOURCE_FLAGS}
        scoped = ScopedOverrides(overrides)
        callbacks = load_callback_file(options.pop("callback_path", None))
        if scope_file and is_source_path(scope_file):
            from layouts.frontend.expressions import create_outer_sheet

            scan, flags = scan_source_file(scope_file, overrides, **flags), {}
            scoped = ScopedOverrides(
                {name: overrides[name] for name in overrides if name.startswith("?")}
            )
            scoped.outer = create_outer_sheet(scan.find_entry)
        elif scope_file:
            scoped.outer = Sheet(read_text_file(scope_file), overrides, file=scope_file)
        if callbacks:
            scoped.outer = scoped.outer or Sheet("")
            scoped.outer.callbacks = callbacks
        if any(flags.values()) and not takes_flags:
            raise LayoutError("--instance, --arch and -I require a source file; pass it with --in")
        return command(overrides=scoped, **options, **(flags if takes_flags else {}))

    scope_option = click.option(
        "--in",
        "scope_file",
        metavar="FILE",
        help="The sheet or source file whose names EXPR may use.",
    )
    return cast(Command, scope_option(add_source_options(call_with_scope)))


def parse_window(text: str | None, grid_shape: tuple[int, int]) -> tuple[range, range]:
    """Return the row and column ranges of `text`, R0:R1,C0:C1, clipped to `grid_shape`."""
    match = re.fullmatch(
        r"(\d{0,19}):(\d{0,19}),(\d{0,19}):(\d{0,19})", "".join((text or ":,:").split())
    )
    if not match:
        raise LayoutError(f"--window {text} is not R0:R1,C0:C1, as in 0:8,0:16")
    top, bottom, left, right = match.groups()
    rows = range(int(top or 0), int(bottom or grid_shape[0]))
    return clip_window(grid_shape, rows, range(int(left or 0), int(right or grid_shape[1])))


def is_sheet_path(expr: str) -> bool:
    return expr.lower().endswith(".cute") and "\n" not in expr


def load_sheet(expr: str, overrides: dict[str, Any]) -> Sheet:
    """Return the sheet for `expr`, which is a .cute path, `-` for stdin, or the sheet's text."""
    file = expr if is_sheet_path(expr) else None
    return Sheet(
        read_text_file(expr) if file or expr == "-" else expr,
        overrides,
        outer=getattr(overrides, "outer", None),
        file=file,
    )


def evaluate_last_value(
    expr: str, overrides: dict[str, Any], swizzle_dtype: str | None, sheet: Sheet | None = None
) -> tuple[str | None, Result[object]]:
    """Return the name and result of the last value in `expr`.

    The result gets a warning for each nearby statement that has an error. With `swizzle_dtype`, the
    swizzle is interpreted as acting on the byte offsets of that type. `sheet` is the sheet of
    `expr`, if it is already loaded.
    """
    sheet = sheet or load_sheet(expr, overrides)
    last_index = sheet.find_result_index()
    name, result = evaluate_last_statement(sheet, overrides, make_command_context())
    if swizzle_dtype:
        result = as_bytes(to_tensor(result.value), require_dtype(swizzle_dtype)).inherit_notes(
            [result.clear_ambiguity()]
        )
    is_sheet_error = isinstance(sheet.get_cached_outcome(last_index), LayoutError)
    if is_sheet_error or is_ttgir_module("\n".join(sheet.lines)):  # evaluated as source code
        return name, result
    for index in range(max(last_index - MAX_PRECEDING_STATEMENTS, 0), last_index):
        try:
            outcome = (
                None if sheet.is_noise(index) else sheet.compute_outcome(index, NONBLOCKING_CONTEXT)
            )
        except WouldBlock:
            continue
        if isinstance(outcome, LayoutError):
            result = result.add_notes(make_warning(f"an earlier line has an error: {outcome}"))
    statement = sheet.statements[last_index]
    if sheet.is_log and len(sheet.statements) > 1:
        remark = f"showing the layout on line {statement.first_line + 1}; `paste` lists all layouts"
        result = result.add_notes(make_info(remark))
    return name, result
