"""The `audit` command, the only one that runs a user's script."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from functools import partial
from typing import Any

import click

import layouts
from inspector import __version__
from inspector.cli.options import make_format_option, set_option
from inspector.cli.output import print_report, print_to_stderr
from inspector.cli.tui import require_terminal, run_app
from inspector.tui.open_requests import OpenAuditRequest
from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.kernels.options import ProgressEvent
from layouts.kernels.results import Audit
from layouts.kernels.serialization import serialize_audit
from layouts.kernels.subprocesses import PrewarmedProcess
from layouts.render.control_characters import sanitize_line
from layouts.render.sarif import build_sarif_log
from layouts.render.text.audit_text import iter_audit_lines
from layouts.syntax.file_types import read_source_file

# These flags were forwarded to the script before `audit` defined them, and some scripts define them
# too.
_AMBIGUOUS_FLAGS = (
    "--cluster --shared --blocks --expect --follow --ignore --baseline --strict --list "
    "--instance --set"
)
_SCRIPT_FLAG_PREFIX = "\0"  # Marks a flag as the script's. No real argument can contain NUL.


class _AuditCommand(click.Command):
    """A command that forwards each of `_AMBIGUOUS_FLAGS` to a script whose source mentions it.

    This applies only to flags after the script's path and before `--`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        script_index = next(
            (index for index, argument in enumerate(args) if argument.lower().endswith(".py")),
            len(args),
        )
        for index in range(script_index + 1, args.index("--") if "--" in args else len(args)):
            flag = args[index].partition("=")[0]
            with contextlib.suppress(LayoutError):  # the audit itself reports an unreadable file
                script_source = (
                    read_source_file(args[script_index], limits.MAX_PTX_BYTES)
                    if flag in _AMBIGUOUS_FLAGS.split()
                    else ""
                )
                if script_source and re.search(rf"{flag}(?![\w-])", script_source):
                    args[index] = _SCRIPT_FLAG_PREFIX + args[index]
        return super().parse_args(ctx, args)


class _AuditProgressPrinter:
    """A progress callback that prints the audit's current step to stderr after the first second.

    On a terminal it rewrites one line. Otherwise it prints one line per step.
    """

    def __init__(self) -> None:
        self.start_time = self.last_update_time = time.monotonic()
        self.last_step: ProgressEvent | None = None
        self.is_line_visible = False

    def __call__(self, event: ProgressEvent) -> None:
        now, step = time.monotonic(), event._replace(instructions=0)
        if now - self.start_time < 1 or now - self.last_update_time < 0.2:
            return
        if sys.stderr.isatty():
            line = f"{sanitize_line(str(event))[:55]} ({now - self.start_time:.0f} s; ctrl+c stops)"
            click.echo(f"\x1b[K{line}\r", err=True, nl=False)
            self.is_line_visible = True
        elif step != self.last_step:
            print_to_stderr(f"{step}...")
        self.last_update_time, self.last_step = now, step

    def clear_line(self) -> None:
        if self.is_line_visible:
            click.echo("\x1b[K", err=True, nl=False)


def _get_exit_status(result: Audit, *, check: bool) -> int:
    """Return the exit status for `result`. `check` is whether --check or --strict was passed."""
    if result.failure:
        return 2
    if result.verdict == "FAIL" or (check and result.fails_check):
        return 1
    return 2 if result.has_unknown_claim or (check and result.is_unsettled) else 0


@click.command(cls=_AuditCommand, context_settings={"ignore_unknown_options": True})
@click.argument("file")
@click.argument("args", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
@click.option(
    "--arch", metavar="sm_90a", help="Target architecture. Default: the GPU's, or sm_90a."
)
@click.option(
    "--python",
    metavar="EXE",
    help="The interpreter that runs the script. It must have the CuTe DSL.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=limits.DEFAULT_AUDIT_TIMEOUT,
    show_default=True,
    help="Timeout in seconds for the script or nvcc.",
)
@click.option(
    "--instance", metavar="WHICH", help="For a .cu: the function or line that launches the kernel."
)
@set_option
@click.option("--block", metavar="X[,Y[,Z]]", help="Block dimensions in threads, for PTX.")
@click.option("--grid", metavar="X[,Y[,Z]]", help="Grid dimensions in blocks, for PTX.")
@click.option("--cluster", metavar="X[,Y[,Z]]", help="Cluster dimensions in blocks, for PTX.")
@click.option(
    "--shared", type=click.IntRange(0), metavar="BYTES", help="Dynamic shared memory, for PTX."
)
@click.option(
    "--param",
    multiple=True,
    metavar="VALUE",
    help="One for each parameter of the PTX, in order: an integer, _ if unknown, a tensor as "
    "'A=f16[128,64]', or 'A=tensor_map(...)'.",
)
@click.option(
    "--blocks",
    metavar="all|X[,Y[,Z]]",
    help="Check all blocks, or the cluster of one block. Default: as many as the budget allows.",
)
@click.option(
    "--expect",
    multiple=True,
    metavar="CLAIM",
    help="An output's formula, as 'C[m,n] = A[m,k] * B[n,k]', or only its dependencies, as "
    "'Y[i] <- X[i,j]'. A mismatch exits with 1.",
)
@click.option(
    "--follow", multiple=True, metavar="A[3,17]", help="Print an element's dataflow path."
)
@click.option("--kernel", metavar="NAME", help="Audit only the kernel NAME.")
@click.option("--tune", is_flag=True, help="Tune every shared tensor, and print its declaration.")
@click.option(
    "--check",
    is_flag=True,
    help="Also exit with 1 on an avoidable cost, and with 2 on an unknown check.",
)
@click.option("--strict", is_flag=True, help="As --check, and any warning exits with 1.")
@click.option(
    "--ignore",
    multiple=True,
    metavar="CODE",
    help="Suppress findings with this code. The code 'unknown' accepts unknown checks.",
)
@click.option(
    "--baseline",
    metavar="OLD.json",
    help="Suppress findings that are no worse than in this saved audit.",
)
@click.option("--list", "list_all", is_flag=True, help="List every layout and every access.")
@click.option("--open", "should_open", is_flag=True, help="Open the audit in the TUI.")
@make_format_option("text", "json", "sarif")
def audit(
    output_format: str,
    check: bool,
    should_open: bool,
    list_all: bool,
    args: tuple[str, ...],
    **flags: Any,
) -> None:
    """Find races, deadlocks, out-of-bounds accesses and memory costs, without a GPU.

    FILE is a CuTe DSL script, a .ptx, a .cu, or a saved JSON audit. A script is EXECUTED with your
    permissions, except for its kernels; no other command executes one. ARGS, and everything after
    --, are passed to the script or to nvcc.
    """
    if should_open:
        require_terminal()
    script_args = [argument.removeprefix(_SCRIPT_FLAG_PREFIX) for argument in args]
    progress_printer = _AuditProgressPrinter()
    prewarmed_process = PrewarmedProcess() if should_open else None
    run_audit = partial(
        layouts.audit,
        args=script_args,
        set=flags.pop("overrides"),
        _prewarmed_process=prewarmed_process,
        **flags,
    )
    try:
        result = run_audit(progress=progress_printer)
    finally:
        progress_printer.clear_line()
    if should_open and (result.kernels or result.failure_details):
        run_app(OpenAuditRequest(result, run_audit, prewarmed_process, script_args))
    elif output_format == "json":
        print_report(output_format, serialize_audit(result), ())
    elif output_format == "sarif":
        print_report("json", build_sarif_log(result, __version__), ())
    elif result.kernels or result.gaps or result.notes or result.failure_details:
        print_report(
            output_format,
            {},
            iter_audit_lines(result, show_declarations=flags["tune"], list_all=list_all),
        )
    if result.failure:
        print_to_stderr(f"error: {result.source} did not run to completion: {result.failure}")
    raise click.exceptions.Exit(_get_exit_status(result, check=check or result.strict))
