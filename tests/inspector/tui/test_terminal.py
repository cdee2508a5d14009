"""Tests of the TUI in a pseudo-terminal."""

import os
import signal
import sys
import time

import pytest

from inspector.files import EXAMPLES
from inspector.tui.models.document import list_drafts
from tests.generators.key_sequences import fuzz_app
from tests.oracles import brute_force
from tests.support.pseudo_terminal import PseudoTerminal

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")


@pytest.mark.parametrize("exit_method", ["close", "terminate", "quit"])
def test_unsaved_text_is_saved_as_draft_on_exit(exit_method):
    with PseudoTerminal([sys.executable, "-m", "inspector", "4:1"], 80, 24) as terminal:
        terminal.read_until(b"offsets")
        terminal.send(b"11")
        terminal.read_until(b"333")
        if exit_method == "close":
            terminal.hang_up()
        elif exit_method == "terminate":
            terminal.process.send_signal(signal.SIGTERM)
        else:
            terminal.send(b"\x11")
        terminal.wait()
    assert [path.read_text() for path in list_drafts()] == ["4:111"]


def start_inspector(*arguments):
    return PseudoTerminal([sys.executable, "-m", "inspector", *arguments], 100, 30)


def test_draft_is_saved_during_continuous_typing():
    with start_inspector("4:1 # ") as terminal:
        terminal.read_until(b"offsets")
        for _ in range(2000):  # the interval between keys is shorter than the draft delay
            terminal.send(b"x")
            terminal.read(0.05)
            time.sleep(0.05)
            if list_drafts():
                break
        terminal.process.kill()
    assert list_drafts()[0].read_text().startswith("4:1 # x")


def test_escape_sequences_in_file_are_sanitized(tmp_path):
    set_title_sequence = "\x1b]0;pwned\x07"
    path = tmp_path / f"{set_title_sequence}.cute"
    path.write_text(
        f'# {set_title_sequence}\ncheck "{set_title_sequence}": 4:1 == i # \x9b31m \x1bc'
    )
    with PseudoTerminal(
        [sys.executable, "-m", "inspector", path], 160, 30, cwd=tmp_path
    ) as terminal:
        output = b""
        for keys, expected in ((b"", b"PASS"), (b"\x13", b"Saved"), (b"\x0f", b"example")):
            terminal.send(keys)
            while expected not in output:
                output += terminal.read(60)
    assert b"pwned" in output
    assert not [code for code in (b"\x1b]0;", b"\x1bc", "\x9b".encode()) if code in output]


@pytest.mark.parametrize("keys", [b"\x1bOP", b"\x07", b"\x10"])
def test_quit_works_with_dialog_open(keys):
    with start_inspector("4:1") as terminal:
        terminal.read_until(b"agrees")
        terminal.send(keys)
        terminal.read_until(b"esc closes")
        terminal.send(b"\x11")
        assert terminal.wait() == 0


@pytest.mark.parametrize(
    "bursts",
    [
        [b"\x07", b"2\r\r\r"],
        [b"\x0c", b"\r\r\r"],
        [b"\x1bOP", b"qqq"],
        [b"\x10\x1b[6~\x1b[6~", b"\x1b[6~\x1b[27u\x1b[27u"],
    ],
)
def test_key_burst_closes_dialog_once(bursts):
    with start_inspector("4:1") as terminal:
        terminal.read_until(b"agrees")
        terminal.send(bursts[0])
        terminal.read_until(b"esc closes")
        terminal.drain(0.2)
        terminal.send(bursts[1])
        terminal.drain(0.5)
        terminal.send(b"\x11")
        assert terminal.wait() == 0


@pytest.mark.parametrize("seed", range(max(brute_force.RANDOM_CASE_COUNT // 100, 3)))
def test_random_keys(seed, tmp_path):
    """Every third seed audits a script, which is occasionally overwritten during the run."""
    files = sorted(EXAMPLES.glob("*.cute" if seed % 3 else "*.py"))
    fuzz_app(seed, files[seed % len(files)], min(brute_force.RANDOM_CASE_COUNT + 80, 800), tmp_path)


def test_app_saves_draft_after_output_pipe_closes(tmp_path):
    """Reproduces deterministically a terminal that closes while a frame is being written."""
    os.mkfifo(tmp_path / "frames")
    command = ["sh", "-c", f'exec "{sys.executable}" -m inspector 4:1 2>frames']
    with PseudoTerminal(command, 80, 24, cwd=tmp_path) as terminal:
        with open(tmp_path / "frames", "rb", buffering=0) as frames:
            output = b""
            while b"offsets" not in output:
                output += frames.read(1 << 16)
        for _ in range(40):  # more frames than Textual queues
            terminal.send(b" ")
            time.sleep(0.03)
        terminal.send(b"\x11")
        terminal.wait()
    assert [path.read_text().strip() for path in list_drafts()] == ["4:1"]
