"""Fuzz the app in a pseudo-terminal with random keys, often sent in bursts as over ssh."""

import random
import shutil
import sys
import time

from tests.support.pseudo_terminal import PseudoTerminal

CONTROL_KEYS = {letter: bytes([ord(letter) - 96]) for letter in "gsonrtlpzykuw"}
FUNCTION_KEYS = [b"\x1bOP", b"\x1bOQ", b"\x1bOR", b"\x1bOS", b"\x1b[19~", b"\x1b[20~"]
NAVIGATION_KEYS = [
    b"\x1b[A",
    b"\x1b[B",
    b"\x1b[C",
    b"\x1b[D",
    b"\x1b[5~",
    b"\x1b[6~",
    b"\x1b[H",
    b"\x1b[F",
]
PANE_KEYS = [b"\x1b[21~", b"\x1b[24~", b"\x1b[1;5A", b"\x1b[1;5B"]  # f10, f12, ctrl+up, ctrl+down
ENTER, ESCAPE, TAB, BACKSPACE = b"\r", b"\x1b[27u", b"\t", b"\x7f"
PASTE_SEQUENCES = [
    b"\x1b[200~%s\x1b[201~" % text for text in (b"sA: (_4,?):(_8,_1)\rdone", b"x[/2]")
]
KEYS = [
    *CONTROL_KEYS.values(),
    *FUNCTION_KEYS * 2,
    *NAVIGATION_KEYS * 3,
    *PANE_KEYS,
    *[ENTER] * 10,
    *[ESCAPE, TAB] * 5,
    *[BACKSPACE] * 2,
    *PASTE_SEQUENCES,
    *(bytes([byte]) for byte in b"0148(),:mtwe[]+-<>"),
]

_QUERIES = "y[i,j] = x[j,i]", "y[i,j] <- x[j,k]", "y[0,1]", "x[99,0]", "block 1", "size(tile)"
AUDIT_KEY_SEQUENCES = [
    *(b"\x0c\x15%s\r" % query.encode() for query in _QUERIES),
    b"\x1b[17~",
    b"\x1b[18~",
]


def generate_key(rng):
    """Return the bytes of a random mouse event, or of a random key pressed once or twice."""
    if rng.random() < 0.08:
        x, y, button = rng.randint(1, 120), rng.randint(1, 40), rng.choice([0, 0, 64, 65])
        return b"\x1b[<%d;%d;%dM\x1b[<%d;%d;%dm" % ((button, x, y) * 2)
    return rng.choice(KEYS) * rng.choice([1, 1, 1, 2])


def fuzz_app(seed, example, burst_count, directory):
    """Open a copy of `example` in `directory` and send it `burst_count` bursts of random keys.

    Fail with the end of the output if the app crashes or does not exit on Ctrl+Q.
    """
    rng, output, is_script = random.Random(seed), b"", example.suffix == ".py"
    command = [sys.executable, "-m", "inspector", *["audit", "--open"] * is_script, example.name]
    shutil.copy(example, directory)
    with PseudoTerminal(
        command, *rng.choice([(80, 24), (120, 40), (200, 50)]), cwd=directory
    ) as terminal:
        terminal.read_until(b"details")
        try:
            for _ in range(burst_count):
                terminal.send(
                    b"".join(generate_key(rng) for _ in range(rng.choice([1, 1, 2, 3, 6])))
                )
                if is_script and rng.random() < 0.1:
                    terminal.send(rng.choice(AUDIT_KEY_SEQUENCES))
                if is_script and rng.random() < 0.01:
                    shutil.copy(
                        rng.choice([*example.parent.glob("*.py")]), directory / example.name
                    )
                output = (output + terminal.read(rng.choice([0, 0.005, 0.02, 0.05])))[-200_000:]
                assert b"internal error" not in output
            deadline = time.monotonic() + 120
            while terminal.process.poll() is None and time.monotonic() < deadline:
                terminal.send(b"\x11")
                while chunk := terminal.read(0.3):
                    output += chunk
        except OSError:  # the slave side is closed
            pass
        status = terminal.process.wait(10)
    expected_status = int(is_script and example.name != "transpose.py")  # the others have an error
    assert (status, b"Traceback" in output) == (expected_status, False), output[-6000:].decode(
        errors="replace"
    )
