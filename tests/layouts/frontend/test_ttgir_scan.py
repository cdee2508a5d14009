"""How a scan of TTGIR resolves aliases, and reports those that it cannot evaluate."""

import pytest

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.frontend.scan_result import ScanOptions
from layouts.frontend.ttgir_scan import TtgirScan

MODULE = """
#parent = #ttg.blocked<{sizePerThread = [SIZE, 1], threadsPerWarp = [4, 8],\
 warpsPerCTA = [4, 1], order = [1, 0]}>
#row = #ttg.slice<{dim = 0, parent = #parent}>
%0 = tt.make_range : tensor<32xi32, #row>
"""


def scan_range(size):
    scan = TtgirScan(MODULE.replace("SIZE", size), "k.ttgir", ScanOptions(), BLOCKING_CONTEXT)
    return scan.find_entry("%0")


def test_type_resolves_indirect_alias():
    assert scan_range("1").kind == "thread-value layout"


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        pytest.param("#size", "#size is not defined above this line", id="undefined"),
        pytest.param("-" * 3000 + "1", "nested too deeply", id="nested"),
    ],
)
def test_type_reports_error_of_indirect_alias(size, expected):
    assert expected in scan_range(size).error
