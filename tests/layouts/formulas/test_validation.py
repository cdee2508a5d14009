"""Tests of `validate`: comparing a layout with a formula, callback or other layout."""

import itertools
import random

import numpy as np
import pytest

import layouts
from layouts import LayoutError, validate
from layouts.core.table import iter_chunks
from layouts.formulas.comparison import find_next_mismatch
from tests.support.evaluation import evaluate_result

TILED_FORMULA = "((row/2)*2+col/2)*4+(row%2)*2+col%2"


def test_result_has_first_row_major_mismatch_and_count():
    result = validate("(4,4):(4,1)", TILED_FORMULA)
    assert not result
    assert (result.first, result.mismatches, result.cells) == (((0, 2), 4, 2), 8, 16)
    assert repr(result) == (
        "<FAIL at (0, 2): expected 4, got 2; 8 of 16 cells differ; try ((2,2),(2,2)):((2,8),(1,4))>"
    )


def test_diagnosis_describes_required_change():
    assert str(validate("(4,8):(4,1)", "row*8 + col + 3")).splitlines()[2:] == [
        "  the layout that would pass: 3 o (4,8):(8,1)",
        "  mode 0: expected stride 8, got 4",
        "  offset: expected 3, got 0",
        "  flat strides can express the expected mapping",
    ]
    assert "modes 0 and 1 must be nested" in str(validate("(4,4):(4,1)", TILED_FORMULA))
    assert "requires a swizzle" in str(validate("(8,8):(8,1)", "row*8 + (col ^ row)"))
    assert "no shape:stride layout exists" in str(validate("(4,4)", "row*col"))


@pytest.mark.parametrize(
    "formula",
    [
        "row*8 + column",
        "i*8 + j",
        "(m << 3) | n",
        "lambda a, b: a*8 + b",
        "return (int)row * 8u + static_cast<int>(col);",
        "N = 8\nrow*N + col",
        "~(-row*8 - col - 1)",
        "(row*16 + 2*col) // 2",
        "(4,8):(8,1)",
        "((2,2),8):((8,16),1)",
    ],
)
def test_formula_syntax_variants_are_accepted(formula):
    assert validate("(4,8):(8,1)", formula).ok
    assert not validate("(4,8):(9,1)", formula).ok


def test_single_slash_truncates_and_double_slash_floors():
    def tabulate_formula(formula):
        return evaluate_result(f"tabulate(4, {formula})").value.table().tolist()

    assert tabulate_formula("(i - 3) / 2") == [[-1, -1, 0, 0]]
    assert tabulate_formula("(i - 3) // 2") == [[-2, -1, -1, 0]]
    assert layouts.evaluate("N = -7 / 2") == -3


def test_random_formulas_match_python():
    rng = random.Random(1)

    def generate_expression(depth):
        if not depth:
            return rng.choice(["row", "col", str(rng.randint(0, 9)), str(2 ** rng.randint(20, 40))])
        symbol = rng.choice(["+", "-", "*", "//", "^", "&", "|", ">>", "<<", "%"])
        right = (
            rng.randint(1, 9)
            if symbol in (">>", "<<", "//", "%")
            else generate_expression(depth - 1)
        )
        return (
            f"({rng.choice(['', '', '-', '~'])}{generate_expression(depth - 1)} {symbol} {right})"
        )

    compared_count = 0
    for text in (generate_expression(3) for _ in range(300)):
        try:
            table = evaluate_result(f"tabulate((5,6), {text})").value.table().tolist()
        except LayoutError as error:
            assert "overflow" in error.message or "negative" in error.message
            continue
        expected = [[eval(text, {"row": row, "col": col}) for col in range(6)] for row in range(5)]
        assert table == expected, text
        compared_count += 1
    assert compared_count > 200


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("8 / (col - 2)", "at (0, 2): division by zero"),
        ("row % (3 - row)", "at (3, 0): division by zero"),
        ("(1 - row) % 4", "at (2, 0): % of a negative number"),
        ("row * 2**62", "at (2, 0): signed 64-bit overflow"),
        ("col << 62", "at (0, 2): signed 64-bit overflow"),
        ("1 << (row - 1)", "at (0, 0): a negative shift"),
        ("row + k", "k indexes mode 2"),
        ("row*n + col", "both index mode 1"),
        ("row*N + col", "unknown name N"),
        ("lambda a: a", "takes 1 arguments"),
        ("(row, col)", "cannot compare offsets with coordinates"),
        ("row < col", "unclosed"),
    ],
)
def test_invalid_formula_error_names_cause(formula, expected_message):
    with pytest.raises(LayoutError) as raised:
        validate("(4,4)", formula)
    assert expected_message in str(raised.value)


def test_negative_remainder_is_accepted_when_c_and_python_agree():
    assert validate("(4,4):(0,0)", "(-4*row) % 4").ok


def test_callback_is_validated_and_errors_have_coordinates():
    layout = layouts.evaluate("(4,4):(4,1)")
    assert validate(layout, lambda row, col: col if row == 0 else np.int32(4 * row + col)).ok
    assert validate(layout, lambda row, col: 4 * row + col if type(row) is int else 0).ok
    with pytest.raises(LayoutError, match=r"ZeroDivisionError at \(2, 0\)"):
        validate(layout, lambda row, col: 1 // (row - 2))
    with pytest.raises(LayoutError, match=r"returned 0.0 at \(0, 0\)"):
        validate(layout, lambda row, col: row / 2)
    with pytest.raises(LayoutError, match="overflow"):
        validate(layout, lambda row, col: 2**64 + row)
    assert validate("(2,3):(1@1,64@0)", lambda i, j: (64 * j, i)).ok
    assert not validate("(2,3):(1@1,64@0)", "(64*j, j)").ok


def test_layouts_of_different_shapes_are_compared():
    assert validate("(4,8)", "32:1").ok
    assert "on the shape" in validate("(4,8)", "(8,4)").verdict
    assert not validate("(4,8)", "31:1").ok


@pytest.mark.parametrize("extents", [(7,), (3, 5), (2, 3, 4), (1, 40, 1, 2), (3, 1, 50)])
def test_chunks_cover_every_coordinate_in_row_major_order(extents):
    coordinates = []
    for chunk in iter_chunks(extents, 16):
        coordinates += zip(
            *(axis.ravel().tolist() for axis in np.broadcast_arrays(*chunk)), strict=True
        )
    assert coordinates == list(itertools.product(*map(range, extents)))


def test_mismatch_in_last_chunk_is_found():
    result = validate("(600,500):(500,1)", "row*500 + col + row/599 * (col/498)")
    assert (result.first.coordinate, result.mismatches) == ((599, 498), 2)
    assert find_next_mismatch(result.actual, result.expected, (599, 498)) == (599, 499)
    assert find_next_mismatch(result.actual, result.expected, (599, 499)) == (599, 498)


def test_validation_is_cancelable_and_size_limited():
    def cancel_validation(done, total):
        raise KeyboardInterrupt(done / total)

    with pytest.raises(KeyboardInterrupt) as raised:
        validate("(65536,65536)", "row + col*65536", progress=cancel_validation)
    assert 0 < raised.value.args[0] < 0.001
    with pytest.raises(LayoutError, match=r"2\^32"):
        validate("(65536,65537)", "row")
