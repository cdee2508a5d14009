"""Source files give the same result with LF, CRLF and CR line endings."""

import pytest

from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import DATA_DIRECTORY

SOURCES = {
    "tile.h": "// A tile.\n#define ROWS \\\n 4\nusing Tile = Layout<Shape<Int<ROWS>, _4>>;\n"
    "static_assert(size(Tile{}) == 32);\n",
    "tile.py": "# A tile.\nimport cutlass.cute as cute\n"
    "tile = cute.make_layout((4, 4))\nassert cute.size(tile) == 32\n",
    "tile.cute": "# A tile.\ntile = (4,4):(1,4)\ncheck tile == row*4 + col\n",
}


@pytest.mark.parametrize("line_ending", ["\r\n", "\r"])
@pytest.mark.parametrize("name", SOURCES)
def test_check_fails_with_any_line_ending(tmp_path, name, line_ending):
    (tmp_path / name).write_text(SOURCES[name])
    expected = run_cli_in_process("check", name, cwd=tmp_path)
    (tmp_path / name).write_text(SOURCES[name], newline=line_ending)
    actual = run_cli_in_process("check", name, cwd=tmp_path)
    assert (actual.returncode, actual.stdout) == (1, expected.stdout)


def test_ptx_with_cr_line_endings_gives_same_audit(tmp_path):
    text, outputs = (DATA_DIRECTORY / "kernels/cuda-transpose-0.ptx").read_text(), []
    for line_ending in ("\n", "\r"):
        (tmp_path / "k.ptx").write_text(text, newline=line_ending)
        outputs.append(run_cli_in_process("audit", "k.ptx", "--block", "32,8", cwd=tmp_path).stdout)
    assert outputs[0] == outputs[1] and "bank-conflict" in outputs[0]
