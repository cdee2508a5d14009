"""Derivations against the values in CuTe's documentation, and against the DSL's results."""

import random

import numpy as np
import pytest

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.errors import LayoutError
from layouts.core.tensor import get_layout
from layouts.derivations import definitions
from layouts.derivations.derive import derive_statement
from layouts.sheets.sheet import Sheet
from tests.generators.algebra_calls import generate_calls
from tests.support.evaluation import evaluate_layout
from tests.support.layout_algebra_examples import DOCUMENTED_EXAMPLES


def derive_text(text, **overrides):
    sheet = Sheet(text, overrides)
    return derive_statement(sheet, sheet.find_result_index(), BLOCKING_CONTEXT)


def list_values(derivation):
    return [step.value_text for step in derivation.steps]


@pytest.mark.parametrize(("expression", "expected_values"), DOCUMENTED_EXAMPLES.items())
def test_steps_have_the_documented_values_in_order(expression, expected_values):
    values = list_values(derive_text(expression))
    remaining_values = iter(values)
    assert all(value in remaining_values for value in expected_values), values
    assert values[-1] == expected_values[-1]


@pytest.mark.parametrize("seed", range(4))
def test_each_step_evaluates_alone_and_the_last_is_the_result(seed):
    for expression in generate_calls(random.Random(seed)):
        derivation, expected = derive_text(expression), Sheet(expression).compute_outcome(0)
        has_failed = isinstance(expected, LayoutError) or expected.has_failed
        assert [bool(step.failure) for step in derivation.steps] == [
            *[False] * (len(derivation.steps) - 1),
            has_failed,
        ], expression
        for step in derivation.steps:
            if step.layout:
                assert evaluate_layout(step.expression) == step.layout, expression
        if not has_failed:
            actual = derivation.steps[-1].result.value
            assert (get_layout(actual) or actual) == (get_layout(expected.value) or expected.value)
            # The steps themselves must reach the result, without the call as a last resort.
            assert (
                len(derivation.steps) == 1
                or derivation.steps[-1].expression != derivation.expression
                or expression.startswith(("composition", "coalesce", "left_inv", "right_inv"))
            ), expression


def test_the_generator_calls_every_operation_that_has_a_definition():
    text = " ".join(generate_calls(random.Random(0)))
    assert [name for name in definitions.DEFINITIONS if f"{name}(" not in text] == []


def test_steps_that_end_elsewhere_are_not_shown_as_the_result(monkeypatch):
    def derive_wrongly(builder, layout):
        builder.add_step("R", "4:2", "")

    monkeypatch.setitem(
        definitions.DEFINITIONS, "filter", definitions.Definition("", derive_wrongly)
    )
    derivation = derive_text("filter((4,2):(1,0))")
    assert list_values(derivation) == ["4:2", "4:1"]
    assert "end in 4:2, which is NOT the result" in derivation.steps[-1].explanation


@pytest.mark.parametrize(
    ("expression", "failing_expression", "cause"),
    [
        ("composition((6,2):(8,2), (2,4):(1,4))", "composition((6,2):(8,2), 4:4)", "4 and 6"),
        ("logical_divide((6,2):(8,2), 4:4)", "composition((6,2):(8,2), 4:4)", "4 and 6"),
        ("composition((4,3):(3,1), 6:1)", "composition((4,3):(3,1), 6:1)", "6 is not a multiple"),
        ("logical_product((2,2):(2,3), 4:1)", "complement((2,2):(2,3), 16)", "2:2 and 2:3"),
        ("size(complement((2,2):(2,3), 8))", "complement((2,2):(2,3), 8)", "interleave"),
        ("C = complement(2:-1, 8)\ncoalesce(C)", "complement(2:-1, 8)", "negative stride"),
        ("tile_to_shape((8,8):(8,1), (12,8))", "tile_to_shape((8,8):(8,1), (12,8))", "12"),
        (
            "local_tile((8,8):(1,8), (4,4), (2,0))",
            "slice_(((4,4),(2,2)):((1,8),(4,32)), ((_,_),(2,0)))",
            "2 is outside 0..1",
        ),
    ],
)
def test_a_derivation_stops_at_the_failing_step(expression, failing_expression, cause):
    last_step = derive_text(expression).steps[-1]
    assert last_step.expression == failing_expression
    assert cause in last_step.failure


@pytest.mark.parametrize(
    "text",
    [
        "A = (6,2):(8,2)\nB = (4,3):(3,1)\nR = composition(A, B)\nR",
        "(6,2):(8,2) o (4,3):(3,1)",
        "A = (6,2):(8,2)\nA.compose((4,3):(3,1))",
        "cute.composition(rhs=(4,3):(3,1), lhs=(6,2):(8,2))",
        "check ((2,2),3):((24,2),8) == composition((6,2):(8,2), (4,3):(3,1))",
    ],
)
def test_every_spelling_has_the_same_steps(text):
    expected = derive_text("composition((6,2):(8,2), (4,3):(3,1))")
    assert list_values(derive_text(text)) == list_values(expected)


def test_an_inner_call_is_an_earlier_step():
    steps = derive_text("composition(complement(4:2, 24), 3:2)").steps
    assert (steps[0].expression, steps[-1].value_text) == ("complement(4:2, 24)", "3:8")


def test_dynamic_integers_stay_dynamic():
    derivation = derive_text("coalesce((?,4):(1,2))", **{"?1": 2})
    assert list_values(derivation) == ["(2,4):(1,2)"] * 2  # static integers would merge to 8:1


def test_a_composition_links_both_operands():
    lhs, rhs, result = derive_text("composition((6,2):(8,2), (4,3):(3,1))").steps[-1].figure.panels
    indices = np.arange(12)
    assert lhs.to_panel_index(indices).tolist() == [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]
    assert (rhs.layout.text, result.name) == ("(4,3):(3,1)", "R")
