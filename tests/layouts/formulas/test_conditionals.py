"""Conditional expressions in formulas, against Python's own evaluation."""

import itertools
import random

import pytest

import layouts
from layouts.formulas.index_code import generate_code
from layouts.sheets.sheet import Sheet
from tests.support.evaluation import capture_layout_error, evaluate_result

EXTENTS = (5, 6)


def generate_integer(rng, depth):
    if depth == 0:
        return rng.choice(["row", "col", "row", "col", "(0+0)", "(1+1)", "(1+2)"])
    left, right = (generate_integer(rng, rng.randrange(depth)) for _ in range(2))
    if rng.random() < 0.5:
        return f"({left} if {generate_condition(rng, depth - 1)} else {right})"
    return f"({left}{rng.choice(['+', '-', '*', '^', '//'])}{right})"


def generate_condition(rng, depth):
    kind, space = rng.randrange(6), rng.choice(["", " "])
    if kind < 2 and depth:
        left, right = (generate_condition(rng, depth - 1) for _ in range(2))
        return rng.choice(["{} {} {}", "({} {} {})"]).format(left, ("and", "or")[kind], right)
    if kind == 2:
        return f"not {generate_condition(rng, depth)}"
    text = generate_integer(rng, min(depth, 1))
    for _ in range(rng.choice([0, 1, 1, 2])):
        symbol = rng.choice(["<", "<=", ">", ">=", "==", "!="])
        text += f"{space}{symbol}{space}{generate_integer(rng, min(depth, 1))}"
    return text


def test_random_conditionals_equal_python():
    rng, error_count = random.Random(0), 0
    for _ in range(200):
        condition = generate_condition(rng, 2)
        formula = f"{generate_integer(rng, 2)} if {condition} else {generate_integer(rng, 2)}"
        text, function = (
            f"f = {formula}\ntabulate({EXTENTS}, f)",
            eval(f"lambda row, col: {formula}"),
        )
        try:
            expected = [*itertools.starmap(function, itertools.product(*map(range, EXTENTS)))]
        except ZeroDivisionError:
            error_count += 1
            with pytest.raises(layouts.LayoutError, match="division by zero"):
                evaluate_result(text).value.table()
        else:
            assert evaluate_result(text).value.table().ravel().tolist() == expected, formula
    assert 10 < error_count < 100


@pytest.mark.parametrize(
    "formula",
    [
        "12//col if col else -1",
        "row if row < 9 else 1//0",
        "1 << (col - 2) if col >= 2 else 0",
        "(col - 2) % 3 if col > 1 else 7",
        "1 if col and 12//col > 3 else 0",
        "1 if col == 0 or 12//col > 3 else 0",
        "1 if 0 < col < 12//col else 0",
        "0 if row < 1 else 1 if row < 3 else 2",
        "row if row>col>>1 else col",
        "(row\n  if row < col\n  else col)",
        "row if (row < 2) != (col < 2) else col  # if a < b else c",
    ],
)
def test_untaken_branch_is_not_evaluated(formula):
    function = eval(f"lambda row, col: {formula}")
    table = evaluate_result(f"f = {formula}\ntabulate({EXTENTS}, f)").value
    assert table.table().tolist() == [[function(row, col) for col in range(6)] for row in range(5)]


def test_error_in_taken_branch_names_its_coordinate():
    with pytest.raises(layouts.LayoutError, match=r"at \(2, 3\): division by zero"):
        layouts.validate("(4,8):(8,1)", "1/(col - 3) if row >= 2 else 0")


def test_conditional_validates_infers_and_gives_index_code():
    formula = "row*4 + col if col < 4 else 16 + row*4 + col - 4"
    layout = layouts.infer((4, 8), formula)
    assert str(layout) == "(4,(4,2)):(4,(1,16))"
    assert layouts.validate(layout, formula) and not layouts.validate("(4,8):(8,1)", formula)
    assert layouts.validate(layout, generate_code(layout, "formula"))
    assert layouts.validate("(4,4):(1@0,1@1)", "(row, col) if row != col else (col, row)")


def test_less_than_does_not_absorb_the_next_line():
    sheet = Sheet("row if row < 2 else 0\n(4,8):(8,1)\ncheck 4:1 == i if i < 4 else 0\n4:1")
    assert [statement.kind for statement in sheet.statements] == ["value"] * 2 + ["check", "value"]
    assert sheet.compute_result(2).report.ok


def test_constant_condition_selects_any_value():
    assert str(layouts.evaluate("a = (4,8):(8,1)\nb = 8:1 if size<0>(a) > 2 else missing")) == "8:1"
    assert str(layouts.evaluate("N = 2\n((4 if N > 2 else 8), 2):(1, 8)")) == "(8,2):(1,8)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tabulate(4, i if i)", "has no else"),
        ("tabulate(4, (i, i) if i else 0)", "a tuple of 2 and 0"),
        ("tabulate(4, 4:1 if i else 0)", "both branches must be integers"),
        ("f = i\n" + "f = f if i else 0\n" * 129, "nests more than 128"),
    ],
)
def test_invalid_conditional_names_its_cause(text, message):
    assert message in str(capture_layout_error(text))


def test_failed_statement_with_conditional_is_not_read_as_python_source():
    with pytest.raises(layouts.LayoutError, match="no shape:stride layout exists"):
        layouts.evaluate("N = 4\ninfer((4,4), row if row<N-1 else 0)")
