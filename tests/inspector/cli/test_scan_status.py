"""The exit status of `scan`."""

import pytest

from tests.support.cli_runner import run_cli_in_process

HEADER = """#include "absent.h"
using Tile = Layout<Shape<_4, _4>>;
static_assert(size(Tile{}) == %d);
"""


@pytest.mark.parametrize(("size", "expected_status"), [(16, 0), (32, 1)])
def test_scan_fails_on_error_and_not_on_warning(tmp_path, size, expected_status):
    (tmp_path / "tile.h").write_text(HEADER % size)
    process = run_cli_in_process("scan", "tile.h", cwd=tmp_path)
    assert "warning[missing-include]" in process.stdout
    assert process.returncode == expected_status
