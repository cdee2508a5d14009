"""Lazy lookup of commands, and conversion of their errors to messages and exit statuses."""

from __future__ import annotations

import importlib
import io
import os
import re
import signal
import sys
from typing import cast

import click

from inspector import __version__
from inspector.cli.output import get_exit_status, print_error
from layouts.core.errors import LayoutError

# A command's module is imported only when the command runs, so that `show` starts quickly.
MODULE_BY_COMMAND = {
    "show": "show",
    "diff": "diff",
    "scan": "source",
    "audit": "audit",
    "paste": "show",
    "check": "check",
    "demo": "check",
    "infer": "formulas",
    "explain": "explain",
    "template": "template",
    "code": "code",
    "banks": "access",
    "coalescing": "access",
    "tune": "access",
    "atoms": "hardware",
    "device": "hardware",
    "tui": "tui",
}


class _LazyCommandGroup(click.Group):
    """A group that imports commands on demand, and runs `tui` if no command is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in MODULE_BY_COMMAND:
            return None
        module = importlib.import_module(f"inspector.cli.{MODULE_BY_COMMAND[cmd_name]}")
        return cast(click.Command, getattr(module, cmd_name))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # `-8 o 4:1` is a layout, not an option.
        args = [f" {argument}" if re.match(r"-\d+\s", argument) else argument for argument in args]
        has_command = args and re.fullmatch(r"[a-z]+|-h|--help|--version", args[0])
        return super().parse_args(ctx, args if has_command else ["tui", *args])


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="cute-inspect", message="%(prog)s %(version)s")
def cli() -> None:
    """Display, check and tune CuTe layouts.

    With no command, open an EXPR, a FILE.cute, a source file or the tutorial in the TUI.
    EXPR is a sheet's text, whose last value is used; - reads it from standard input.

    Exit status: 0 success; 1 a failed check, a violated law or no such layout; 2 invalid input.
    """


def _replace_closed_streams() -> None:
    """Replace each closed standard stream with a stream on the null device.

    Reading a closed stdin or writing a closed stdout then raises OSError, like any other I/O error.
    Writes to a closed stderr are discarded.
    """
    for name, mode, open_flags in (
        ("stdin", "r", os.O_WRONLY),
        ("stdout", "w", os.O_RDONLY),
        ("stderr", "w", os.O_WRONLY),
    ):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, open_flags), mode))


def run_cli() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    _replace_closed_streams()
    # Turn signals into SystemExit, so that child processes and temporary files are cleaned up and
    # the exit status identifies the signal.
    for name in ("SIGTERM", "SIGINT", "SIGHUP"):
        signal_number = getattr(signal, name, None)
        if signal_number and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda received_signal, _: sys.exit(128 + received_signal))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        cli(prog_name="cute-inspect")
    except LayoutError as error:
        print_error(error)
        sys.exit(get_exit_status(error))
    except OSError as error:  # stdout is full or closed
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        print_error(LayoutError(f"cannot write the output: {error.strerror}"))
        sys.exit(2)
