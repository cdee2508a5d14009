"""Output to stdout and stderr, and exit statuses."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import click

from inspector.files import write_text
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.context import Context
from layouts.core.errors import LayoutError, NoLayoutError, UnknownValueError
from layouts.core.result import Result
from layouts.render.control_characters import sanitize_text
from layouts.render.text.finding_text import iter_excerpt_lines


def write_output(chunks: Iterable[str], path: str | None = None) -> None:
    """Write `chunks` to `path`, or to stdout if `path` is None or `-`. Ignore a broken pipe."""
    if path and path != "-":
        write_text(path, chunks)
        return
    try:
        sys.stdout.writelines(chunks)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_lines(*lines: str) -> None:
    """Print `lines` to stdout, with control characters replaced."""
    write_output(f"{sanitize_text(line)}\n" for line in lines)


def print_report(
    output_format: str, fields: dict[str, Any], lines: Iterable[str], path: str | None = None
) -> None:
    """Write `fields` as JSON if `output_format` is json, or else `lines`, to `path` or stdout."""
    write_output(
        (
            f"{sanitize_text(line)}\n"
            for line in ([json.dumps(fields)] if output_format == "json" else lines)
        ),
        path,
    )


def should_use_color(path: str | None = None) -> bool:
    """Return whether output goes to a terminal rather than `path`, and NO_COLOR is unset."""
    return not path and sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def get_exit_status(error: LayoutError) -> int:
    return 1 if isinstance(error, NoLayoutError) else 2


def print_error(error: LayoutError) -> None:
    """Print `error` to stderr, with its source line and a caret under its column.

    For unknown values, also suggest the `--set` flags that define them.
    """
    position = error.position
    file = position and position.file
    message = (
        f"{file}:{position.line}:{position.column}: {error.message}" if file and position else error
    )
    lines = [f"error: {message}"]
    if position:
        lines += iter_excerpt_lines(position.text, position.column)
    if isinstance(error, UnknownValueError):
        set_flags = (f"--set '{unknown.name}=N'" for unknown in error.unknowns[:12])
        lines.append(f"help: pass {' '.join(set_flags)}")
    print_to_stderr(*lines)


def print_to_stderr(*lines: str) -> None:
    for line in lines:
        click.echo(sanitize_text(line), err=True)


def exit_if_failed(result: Result[object]) -> None:
    """Exit with status 1 if `result` has a broken law or a failed check."""
    if result.has_failed:
        raise click.exceptions.Exit(1)


class ProgressPrinter:
    """A progress callback that shows a percentage after one second, if stderr is a terminal."""

    def __init__(self) -> None:
        self.next_update_time = time.monotonic() + 1
        self.is_line_visible = False

    def __call__(self, done_count: int, total_count: int) -> None:
        if done_count == total_count and self.is_line_visible:
            click.echo("\r\x1b[K", err=True, nl=False)
            self.is_line_visible = False
        elif (
            0 < done_count < total_count
            and time.monotonic() > self.next_update_time
            and sys.stderr.isatty()
        ):
            click.echo(
                f"\rchecking: {100 * done_count // total_count}% (ctrl+c cancels)",
                err=True,
                nl=False,
            )
            self.next_update_time, self.is_line_visible = time.monotonic() + 0.2, True


def make_command_context() -> Context:
    """Return a blocking evaluation context that prints its progress to stderr."""
    return replace(BLOCKING_CONTEXT, progress=ProgressPrinter())
