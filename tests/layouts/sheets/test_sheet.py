"""Tests of sheet parsing, evaluation, limits and log import."""

import pytest

import layouts
from layouts import LayoutError
from layouts.sheets.log_import import convert_log_to_sheet
from layouts.sheets.sheet import Sheet
from tests.support.evaluation import DATA_DIRECTORY, capture_layout_error, evaluate_result

SHEET = """# a comment
N = 8
A = (4,N):(N,1)   # rows
want = row*N + col
check "a # (b": A == want
check (4,N) != want
"""


def classify_statements(text):
    """Return "error", "value" or the check's result for each statement of `text`."""
    sheet = Sheet(text)
    outcomes = map(sheet.compute_outcome, range(len(sheet.statements)))
    return [
        "error"
        if isinstance(outcome, LayoutError)
        else outcome.report.ok
        if outcome.report
        else "value"
        for outcome in outcomes
    ]


@pytest.mark.parametrize(
    "text",
    [
        SHEET,
        "\ufeff" + SHEET.replace("\n", "\r\n"),
        SHEET.replace("\n", "\r"),
        SHEET.replace(" = ", "\t=\t").replace("\n", " \t\n\t"),
        SHEET.replace('"a # (b"', "\u201ca # (b\u201d"),
    ],
)
def test_sheet_accepts_bom_newline_and_quote_variants(text):
    assert classify_statements(text) == ["value", "value", "value", True, True]
    assert Sheet(text).statements[3].label == "a # (b"


def test_format_1_sheet_evaluates_without_error():
    """Released formats must stay readable. Never edit format-1.cute; add a new file."""
    outcomes = classify_statements((DATA_DIRECTORY / "format-1.cute").read_text(encoding="utf-8"))
    assert set(outcomes) == {"value", True}


def test_invalid_line_invalidates_only_dependents():
    text = "a = (4,4\nb = (2,2)\nc = coalesce(a)\nd = 4:x[\ncheck b == row + 2*col\n"
    assert classify_statements(text) == ["error", "value", "error", "error", True]


def test_malformed_check_is_error():
    assert (
        classify_statements("a = 4:1\nchek a == i\ncheck a\ncheck a = i")
        == ["value"] + ["error"] * 3
    )


def test_check_on_law_violating_result_fails():
    text = "W = composition((4,4):(4,1), 4:3)\ncheck W == W\ncheck W != i"
    assert classify_statements(text) == ["value", False, False]


def test_double_slash_is_division_or_comment_by_context():
    assert layouts.evaluate("N = 17 // 2\nM = N//2") == 4
    assert str(layouts.evaluate("N = 16\n8:N // 2")) == "8:8"
    assert str(layouts.evaluate("8:2 // every other")) == "8:2"
    assert str(layouts.evaluate("(4,8):(8,1)\n// the end")) == "(4,8):(8,1)"


def test_formula_continues_across_lines():
    assert classify_statements("want = row*4\n    + col\ncheck (2,4):(4,1) == want") == [
        "value",
        True,
    ]
    assert classify_statements("want = row*4\n    +col\ncheck (2,4):(4,1) == want") == [
        "value",
        True,
    ]
    assert classify_statements("want = row*4 +\n  col\ncheck (2,4):(4,1) == want") == [
        "value",
        True,
    ]


def test_long_redefinition_chain_evaluates_without_recursion():
    assert layouts.evaluate("N = 0\n" + "N = N + 1\n" * 3000) == 3000


def test_unchanged_lines_reuse_cached_results():
    before = Sheet("N = 4\nA = (N,2)\nB = 8:1")
    results = [before.compute_result(index) for index in range(3)]
    after = Sheet("# new\nN = 5\nA = (N,2)\nB = 8:1", previous=before)
    assert after.compute_result(2) is results[2]
    assert after.compute_result(1).value == (5, 2)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * (1 << 20) + "\n4:1", "1 MB"),
        ("a = 4:1\na = " + "(1)" * 50_000 + "\na", "131,072 characters"),
        ("4\n" * 60_000, "50,000 lines"),
        ("a = (2,2)\n" + "a = (a,a)\n" * 40, "1024 modes"),
        ("a = 2\n" + "a = (a,)\n" * 70, "nesting limit of 64"),
        ("f = row\n" + "f = f + f\n" * 40, "20,000 terms"),
    ],
    ids=lambda value: value[:12],
)
def test_exceeded_limit_is_named_in_error(text, limit):
    assert limit in capture_layout_error(text).message


def test_evaluate_emits_layout_warning():
    with pytest.warns(layouts.LayoutWarning, match="bytes"):
        layouts.evaluate("S<3,4,3> o 0 o (8,64):(64,1)")


def test_stride_type_evaluates_to_tuple():
    assert evaluate_result("cute::Stride<_8,_1>").value == (8, 1)


def test_pasted_log_converts_to_assignments():
    log = (
        "step 0 loss=0.3\nsA: (_4,_8):(_8,_1)\nsA: (_2,_2):(_1,_2)  // again\n"
        "size is 4:1 or (?,2):(1,4)\n"
        "Tiled Copy\n  Tiler MN: (4:1,2:1)\n  TV Layout tiled: (4,2):(1,4)\n  Value type: f16\n"
    )
    assert convert_log_to_sheet(log).splitlines() == [
        "sA = (_4,_8):(_8,_1)",
        "sA_2 = (_2,_2):(_1,_2)  # again",
        "layout_1 = (?,2):(1,4)",
        "Tiler_MN = (4:1,2:1)",
        "TV_Layout_tiled = make_tv((4,2):(1,4), (4:1,2:1))",
    ]
    assert (
        convert_log_to_sheet("M = 4\nlr = 3\nsA: (M,2):(1,M)") == "M = 4\nlr = 3\nsA = (M,2):(1,M)"
    )
    assert convert_log_to_sheet(SHEET) == SHEET


@pytest.mark.parametrize(
    "text",
    [
        "# my tile\nN = 8\nsA: (_4,_8):(_8,_1)\n\n# next: pad it\n",
        "// from the kernel\nsA: (_4,_8):(_8,_1)\n",
        "/* why */\nsA: (_4,_8):(_8,_1)\n",
        "rows = 4  # not used yet\nsA: (_4,_8):(_8,_1)\n",
        "struct A {\n  int N = 2;\n};\nstruct B {\n  int N = 3;\n};\nsA: (A::N,_8):(_8,_1)",
    ],
)
def test_handwritten_text_is_pasted_unchanged(text):
    assert convert_log_to_sheet(text) == text


def test_formula_chain_shares_subexpressions():
    sheet = Sheet("a = i\n" + "a = a + 1\n" * 9000)
    last, previous = sheet.compute_result(9000).value, sheet.compute_result(8999).value
    assert last.operands[0] is previous
    assert layouts.validate("9000 o 4:1", "\n".join(sheet.lines))


def test_evaluate_rejects_formula():
    with pytest.raises(LayoutError, match="tabulate"):
        layouts.evaluate("row*4 + col")
