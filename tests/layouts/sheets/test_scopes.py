"""Tests of name resolution in sheets. Expected values follow C++ and Python scoping."""

import pytest

import layouts
from layouts.sheets.sheet import Sheet
from tests.support.evaluation import capture_layout_error, evaluate_result

STRUCTS = """struct Small {
  static constexpr int kRows = 2;
  static constexpr int kCells = kRows * 8;
};
struct Large
{
  static constexpr int kRows = 10;
  struct Inner { static constexpr int kRows = 7; static constexpr int kCols = kRows + 1; };
  static constexpr int kCells = kRows * 8;
};
"""
CLASSES = """tile_m = 8
class Gemm:
    def __init__(
        self,
        dtype
    ):
        self.tile_m = 128
        other.tile_m = 32
        tile_m = 4
    def rows(self):
        rows = self.tile_m + tile_m
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (STRUCTS + "n = Small::kRows", 2),
        (STRUCTS + "n = Large::kRows", 10),
        (STRUCTS + "n = Small::kCells + Large::kCells", 96),
        (STRUCTS + "n = Large::Inner::kCols", 8),
        (STRUCTS + "using Traits = Small;\nn = Traits::kRows", 2),
        ("int kRows = 3;\n" + STRUCTS + "n = kRows", 3),
        ("namespace a::b {\nint N = 4;\n}\nnamespace a {\nint N = 5;\nint n = b::N;\n}\nn", 4),
        ("namespace {\nint N = 4;\n}\nint n = N;", 4),
        ("int N = 4;\nvoid f(int x) {\n  int N = 5;\n}\nint n = N;", 4),
        ("int N = 4;\n{\n  int N = 5;\n}\nint n = N;", 4),
        ("int N = 4;\n{\n  N = 5;\n}\nint n = N;", 5),
        ("struct A { int N = 1; }; struct B { int N = 2; };\nn = A::N", 1),
        ("self.tile_m = 128\nother.tile_m = 32\nn = self.tile_m", 128),
        ("self.tile_m = 128\nother.tile_m = 32\nn = other.tile_m", 32),
        ("self.shape = (4,8)\nn = self.shape[1]", 8),
        (CLASSES, 136),
        ("x = 5\nthreadIdx.x = 37\nblockIdx.x = 2\nn = threadIdx.x", 37),
        ("struct K {\n  int N = 6;\n};\nn = N", 6),
    ],
)
def test_name_resolves_by_language_scoping_rules(text, expected):
    sheet = Sheet(text)
    result = sheet.compute_result(len(sheet.statements) - 1)
    assert (result.value, result.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("text", "unknown"),
    [
        ("x = 5\nn = threadIdx.x", "threadIdx.x"),
        ("blockIdx.x = 5\nn = threadIdx.x", "threadIdx.x"),
        ("other.tile_m = 5\nn = self.tile_m", "self.tile_m"),
        (STRUCTS + "Layout<Int<Medium::kRows>>", "Medium::kRows"),
        ("(params.m, 4)", "params.m"),
        ("(Traits::X, 4)", "Traits::X"),
    ],
)
def test_name_with_different_qualifier_is_unknown(text, unknown):
    assert [entry.name for entry in capture_layout_error(text).unknowns] == [unknown]
    assert not evaluate_result(text, **{unknown: 3}).warnings


@pytest.mark.parametrize(
    ("text", "expected", "expected_warning"),
    [
        ("kRows = 4\nn = Traits::kRows", 4, "the unqualified kRows of line 1"),
        (STRUCTS + "n = kCells", 80, "Large::kCells of line 9"),
        ("void f() {\n  int N = 5;\n}\nvoid g(int N) {\n  int n = N;", 5, "f::N of line 2"),
    ],
)
def test_ambiguous_resolution_warns(text, expected, expected_warning):
    sheet = Sheet(text)
    result = sheet.compute_result(len(sheet.statements) - 1)
    assert result.value == expected and expected_warning in result.warnings[0]


def test_override_accepts_qualified_name():
    text = STRUCTS + "(Small::kCells, Large::kCells)"
    assert layouts.evaluate(text, {"Small::kRows": 1}).shape == (8, 80)
    assert layouts.evaluate(text, {"kRows": 1}).shape == (8, 8)
    assert layouts.evaluate("(Traits::kRows, 2)", {"kRows": 3}).shape == (3, 2)


def test_binding_records_file_and_line():
    sheet = Sheet(STRUCTS + "bad = (4,", file="traits.h")
    locations = [
        (binding.display_name, binding.file, binding.line)
        for binding in sheet.symbol_table.bindings.values()
    ]
    assert locations[:3] == [
        ("Small::kRows", "traits.h", 2),
        ("Small::kCells", "traits.h", 3),
        ("Large::kRows", "traits.h", 7),
    ]
    position = sheet.compute_outcome(len(sheet.statements) - 1).position
    assert (position.file, position.line) == ("traits.h", 11)
