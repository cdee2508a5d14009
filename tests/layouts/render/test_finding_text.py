"""Tests of the layout of a finding in the text report and in the details pane."""

from dataclasses import replace

import layouts
from layouts.core.findings import Finding, RelatedLocation, Span
from layouts.render.text.audit_text import iter_audit_lines
from layouts.render.text.finding_text import build_finding_details, iter_finding_lines
from tests.support.evaluation import DATA_DIRECTORY

SOURCE_LINES = {
    ("k.cu", 9): "    tile[i] = tile[j];",
    ("k.cu", 12): "\tsum += tile[k];",
    ("util.h", 3): "return *pointer;",
}
LABELS = {
    Span("k.cu", 12, 9): "read by thread 32",
    Span("k.cu", 9, 5): "written by thread 1",
    Span("k.cu", 9, 15): "read by thread 2",
    Span("util.h", 3): "inlined load",
    Span("missing.h", 7): "called here",
}
FINDING = Finding.from_code(
    "race",
    Span("k.cu", 9, 5),
    "race on tile[1]",
    related=tuple(map(RelatedLocation._make, LABELS.items())),
    fix="add a barrier",
)


def format_finding(finding):
    return [*iter_finding_lines(finding, lambda span: SOURCE_LINES.get(span[:2]))]


def test_finding_prints_headline_then_labelled_lines_then_fix():
    assert format_finding(FINDING) == [
        "k.cu:9:5: error[race]: race on tile[1]",
        "   9 | tile[i] = tile[j];",
        "     | ^ written by thread 1",
        "     |           ^ read by thread 2",
        "  12 | sum += tile[k];",
        "     |        ^ read by thread 32",
        "   --> util.h:3",
        "   3 | return *pointer;",
        "     | ^ inlined load",
        "  missing.h:7: called here",
        "  fix: add a barrier",
    ]


def test_unlabelled_line_has_caret_only_if_column_is_known():
    finding = Finding.from_code("race", Span("k.cu", 9, 15), "race")
    assert format_finding(finding)[1:] == ["  9 | tile[i] = tile[j];", "    |           ^"]
    assert format_finding(replace(finding, span=Span("k.cu", 9)))[1:] == [
        "  9 | tile[i] = tile[j];"
    ]


def test_details_have_same_labels_and_name_only_other_files():
    assert [detail[:2] for detail in build_finding_details(FINDING)] == [
        ("Finding", "error[race]: race on tile[1]"),
        ("Lines", "line 9: written by thread 1"),
        ("Lines", "line 9: read by thread 2"),
        ("Lines", "line 12: read by thread 32"),
        ("Lines", "util.h:3: inlined load"),
        ("Lines", "missing.h:7: called here"),
        ("Fix", "add a barrier"),
    ]


def test_report_prints_and_counts_repeated_finding_once():
    audit = layouts.audit(DATA_DIRECTORY / "audit-format-1.json")
    kernels = [replace(audit.kernels[0], name=name, findings=(FINDING,)) for name in "ffg"]
    lines = [*iter_audit_lines(replace(audit, kernels=kernels), show_declarations=False)]
    assert sum("error[race]" in line for line in lines) == 1
    assert "  found in: f (2 instances or launches), g" in lines
    assert lines[-1].startswith("FAIL: 1 error (race);")
