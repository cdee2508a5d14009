"""`--callbacks` on the command line."""

import signal
import subprocess
import sys

import pytest

from tests.support.callback_files import CALLBACK_SOURCE, wait_until_exited
from tests.support.cli_runner import run_cli_in_process

SWIZZLED = "Sw<3,3,3> o (8,64):(64,1)"


@pytest.fixture
def callback_path(tmp_path):
    (tmp_path / "kernel.py").write_text(CALLBACK_SOURCE)
    (tmp_path / "smem.cute").write_text(f"smem = {SWIZZLED}\ncheck smem == kernel_offset\n")
    return tmp_path / "kernel.py"


@pytest.mark.parametrize(
    ("arguments", "status", "expected_output"),
    [
        (["check", "smem.cute"], 0, "smem == kernel_offset: PASS"),
        (["check", "(8,64):(64,1) == kernel_offset"], 1, "at (1, 0): expected 72, got 64"),
        (["check", SWIZZLED, "--formula", "kernel_offset"], 0, "PASS"),
        (["check", "(8,64):(64,1) == divide"], 2, "kernel.py:8: divide at (2, 3)"),
        (["check", "4:1", "--callback", "missing"], 2, "has no function missing"),
        (["show", "kernel_offset", "--in", "smem.cute"], 0, "kernel_offset over (8,64)"),
        (["show", "kernel_offset", "--format", "json"], 0, "[72, 73, 74,"),
        (["infer", "--shape", "8,64", "--formula", "kernel_offset"], 0, "Sw<3,3,3>"),
        (["infer", "--shape", "8,64", "--callback", "kernel_offset"], 0, "Sw<3,3,3>"),
        (["tui", "kernel.py"], 2, "applies to a sheet"),
    ],
)
def test_functions_become_names(callback_path, arguments, status, expected_output):
    process = run_cli_in_process(
        *arguments, "--callbacks", "kernel.py", cwd=callback_path.parent, merge_stderr=True
    )
    assert (process.returncode, expected_output in process.stdout) == (status, True), process.stdout


def test_sheet_alone_runs_no_code(callback_path):
    callback_path.with_name("callbacks.py").write_text("open('executed', 'w')")
    process = run_cli_in_process("check", "smem.cute", cwd=callback_path.parent)
    assert process.returncode == 2 and "unknown name kernel_offset" in process.stderr
    assert not callback_path.with_name("executed").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(callback_path, signal_number):
    command = [sys.executable, "-m", "inspector", "show", "hold_gil", "--callbacks", callback_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        pids = process.stderr.readline().split()
        process.send_signal(signal_number)
        process.wait()
    assert len(pids) == 2
    for pid in pids:
        wait_until_exited(int(pid))
