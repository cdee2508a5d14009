"""Run `cute-inspect` in the test process, where its modules and the DSL are already loaded."""

import io
import subprocess
from unittest import mock

import pytest

from inspector.cli.commands import run_cli


def run_cli_in_process(*arguments, cwd=".", stdin="", merge_stderr=False):
    """Run `cute-inspect` with `arguments` in `cwd` and return a `CompletedProcess`.

    If `merge_stderr` is true, standard error is written to the same buffer as standard output.
    """
    argv, stdout = ["cute-inspect", *map(str, arguments)], io.StringIO()
    stderr, stdin_stream = (
        stdout if merge_stderr else io.StringIO(),
        io.TextIOWrapper(io.BytesIO(stdin.encode())),
    )
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        mock.patch.multiple("sys", argv=argv, stdin=stdin_stream, stdout=stdout, stderr=stderr),
        mock.patch("signal.signal"),
        pytest.raises(SystemExit) as exit_info,
    ):
        monkeypatch.chdir(cwd)
        run_cli()
    return subprocess.CompletedProcess(
        argv, exit_info.value.code, stdout.getvalue(), stderr.getvalue()
    )
