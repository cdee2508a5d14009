"""Tests of the location, the traced values and the diagnosis of a script that fails."""

import functools
import json
import sys

import pytest

import layouts
from layouts.kernels.serialization import serialize_audit
from layouts.render.text.audit_text import iter_audit_lines
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import DATA_DIRECTORY

SCRIPT = DATA_DIRECTORY / "failures" / "faults.py"
pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="the DSL has no wheel for macOS")


@functools.cache
def audit_fault(fault):
    return layouts.audit(SCRIPT, [fault], arch="sm_90a", quiet=True)


def find_line_number(substring):
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    return next(line_number for line_number, line in lines if substring in line)


@pytest.mark.parametrize(
    ("fault", "phase", "statement", "message", "codes"),
    [
        ("rank", "tracing", "tile[0, 0, 0]", "congruent", set()),
        ("name", "tracing", "undefined_name", "NameError", set()),
        ("composition", "tracing", "cute.composition", "unable to compute", {"broken-law"}),
        ("box", "tracing", "make_tiled_tma_atom", "shape equivalence", {"illegal-descriptor"}),
        ("abort", "tracing", "load, source", "SIGABRT", {"illegal-descriptor"}),
        ("swizzle", "compilation", "make_fragment_A", "legalize", {"illegal-descriptor"}),
        ("overflow", "compilation", "@cute.kernel", "exceeds", {"over-limit"}),
    ],
)
def test_failure_has_line_values_and_diagnosis(fault, phase, statement, message, codes):
    audit = audit_fault(fault)
    details = audit.failure_details
    assert (audit.verdict, audit.kernels, details.phase) == ("UNKNOWN", (), phase)
    assert details.span[:2] == (str(SCRIPT), find_line_number(statement))
    assert details.stack[-1].line == find_line_number("cute.compile")
    assert message in details.message
    assert {finding.code for finding in details.findings} == codes
    layouts_by_name = {entry.name: str(entry.layout) for entry in details.values}
    assert layouts_by_name["launch.x"] == "(64,128):(128,1)"
    assert fault in ("box", "abort") or layouts_by_name["kernel.block"] == "(64,64):(128,1)"
    if phase == "tracing":
        assert "kernel.mma" not in layouts_by_name


def test_stack_omits_loop_body_and_operands_are_recorded():
    details = audit_fault("rank").failure_details
    statements = "tile[0, 0, 0]", "select_row(block)", ".launch(", "cute.compile"
    assert [span.line for span in details.stack] == [*map(find_line_number, statements)]
    assert [str(details.values[index].layout) for index in details.operands] == ["(64,64):(128,1)"]


def test_swizzle_fix_is_in_bytes():
    finding = audit_fault("swizzle").failure_details.findings[0]
    assert "cute.make_swizzle(3, 4, 3)" in finding.fix  # the swizzle of the script without a fault
    assert finding.related[0].line == find_line_number("tile = allocator")


def test_overflow_map_matches_compiler_total():
    details = audit_fault("overflow").failure_details
    ranges = [(item.name, item.start, item.size) for item in details.resources.map]
    assert ranges == [("tile", 0, 64 * 64 * 2), ("extra", 8192, 4096 * 40 * 2)]
    assert f"bytes {8192 + 4096 * 40 * 2} exceeds" in details.message


@pytest.mark.parametrize("fault", ["overflow", "box", "swizzle"])
def test_saved_audit_has_same_report_and_exit_status(fault, tmp_path):
    audit = audit_fault(fault)
    (saved_file := tmp_path / "saved.json").write_text(json.dumps(serialize_audit(audit)))
    process = run_cli_in_process("audit", str(saved_file))
    assert process.returncode == 2
    assert process.stdout.splitlines() == [*iter_audit_lines(audit, show_declarations=False)]


@pytest.mark.parametrize("fields", [{"stack": []}, {"operands": [99]}, {"phase": "linking"}])
def test_invalid_saved_failure_is_rejected(fields, tmp_path):
    saved = serialize_audit(audit_fault("box"))
    saved["failure_details"] |= fields
    (saved_file := tmp_path / "saved.json").write_text(json.dumps(saved))
    with pytest.raises(layouts.LayoutError, match="not a valid saved audit"):
        layouts.audit(saved_file)
