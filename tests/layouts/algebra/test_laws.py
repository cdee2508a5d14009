"""Tests of each law, against a fault-injecting engine and CuTe's own unit tests."""

import pytest

from layouts.core.findings import Span
from layouts.core.layout import Layout
from layouts.sheets.registry import OPERATION_REGISTRY
from tests.support.evaluation import evaluate_result
from tests.support.fault_injection import CORRUPTIONS, FaultInjectingEngine, evaluate_with_engine

EXAMPLE_OVERRIDES = {"make_layout": "make_layout(4:1, 2:8)"}
# The DSL function that computes an operation's result, where the two names differ.
UNDERLYING_DSL_FUNCTIONS = {
    "take": "select",
    "replace": "make_layout",
    "with_shape": "composition",
    "domain_offset": "crd2idx",
    **dict.fromkeys(["upcast", "downcast", "recast"], "recast_layout"),
    **{f"make_{noun}_like": "make_ordered_layout" for noun in ("layout", "tensor", "fragment")},
}
OPERATIONS_WITH_LAWS = [
    entry
    for entry in OPERATION_REGISTRY.values()
    if entry.function.__module__.startswith("layouts.algebra") and entry.takes_context
] + [OPERATION_REGISTRY["make_layout"], OPERATION_REGISTRY["make_layout_tv"]]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("entry", OPERATIONS_WITH_LAWS, ids=lambda entry: entry.name)
def test_every_law_rejects_corrupted_result(entry, corruption):
    text = EXAMPLE_OVERRIDES.get(entry.name, entry.example)
    baseline = evaluate_result(text)
    assert baseline.laws and not baseline.broken_law
    engine = FaultInjectingEngine(
        UNDERLYING_DSL_FUNCTIONS.get(entry.name, entry.name), CORRUPTIONS[corruption]
    )
    result = evaluate_with_engine(text, engine)
    assert engine.has_corrupted and result.broken_law, result.value


@pytest.mark.parametrize(
    ("function", "text", "reply"),
    [
        ("coalesce", "coalesce((2,4):(1,2))", Layout((2, 4), (1, 2))),
        ("flatten", "flatten((4,(2,3)))", Layout((4, (2, 3)), (1, (4, 8)))),
        ("group_modes", "group_modes((4,2,3), 0, 2)", Layout((4, (2, 3)), (1, (4, 8)))),
        ("filter", "filter((4,2,3):(0,1,2))", Layout((2, 3), (1, 2))),
        ("slice_", "slice_((2,3,4), (_,_,1))", Layout(6, 1, offset=6)),
        ("slice_", "slice_((2,3,4), (_,_,1))", Layout((2, 3), (1, 2))),
        ("complement", "complement(4:1, 24)", Layout(2, 20)),
        ("right_inverse", "right_inverse((4,2):(2,1))", Layout(2, 4)),
    ],
)
def test_correct_offsets_with_incorrect_structure_are_rejected(function, text, reply):
    assert evaluate_with_engine(text, FaultInjectingEngine(function, lambda _: reply)).broken_law


# CUTLASS's unit tests accept each of these.
@pytest.mark.parametrize(
    ("text", "expected_warning"),
    [
        ("left_inverse(((3,7)):((0,0)))", "not one-to-one"),
        ("left_inverse((4):(0))", "not one-to-one"),
        ("left_inverse((2,4):(0,2))", "not one-to-one"),
        ("left_inverse((2,4,4,6):(4,1,0,8))", "not one-to-one"),
        ("left_inverse((2,2,2):(4,0,1))", "not one-to-one"),
        (
            "left_inverse(((((32,4),1),(32,2)),4,1,(2,2),2):"
            "((((262144,4),0),(0,1)),8388608,0,(2,16),32))",
            "not one-to-one",
        ),
        ("complement((4,6):(1,6))", "offset 4 is missing"),
        ("complement((4,2):(1,10))", "offset 8 is missing"),
        ("complement((3,6):(1,10))", "offset 9 is missing"),
    ],
)
def test_result_accepted_by_cute_passes_with_warning(text, expected_warning):
    result = evaluate_result(text)
    assert [law.status for law in result.laws] == ["holds"]
    (warning,) = result.warnings
    assert expected_warning in warning


def test_complement_smaller_than_cotarget_violates_law():
    assert (
        evaluate_result("complement((4,6):(1,6), 72)").broken_law.witness
        == "the maximum offset of (A, R) is 69"
    )


def test_law_outcome_reports_exhaustive_or_sampled():
    (small,), (large,) = (
        evaluate_result(f"flatten(({extent},({extent},2)))").laws for extent in (4, 2**20)
    )
    assert (small.status, small.checked, small.cells) == ("holds", 32, 32)
    assert (large.status, large.cells) == ("sampled", 2**41) and large.checked <= 8194


@pytest.mark.parametrize(
    ("text", "expected_prefix"),
    [
        ("complement(3:2, 24)", "complement verified: strides increase"),
        ("8:1 o 4:2", "composition verified on all 4 cells: "),
    ],
)
def test_verified_law_names_operation(text, expected_prefix):
    (law,) = evaluate_result(text).laws
    assert law.text.startswith(expected_prefix)


def test_violated_law_finding_names_inner_operation_and_labels_counterexample():
    span = Span("a.cute", 1)
    (finding,) = evaluate_result("coalesce(complement((4,6):(1,6), 72))").to_findings(span)
    assert finding.message == "the CuTe DSL's result violates the complement law"
    (label,) = finding.related
    assert label.span == span and label.message.endswith("the maximum offset of (A, R) is 69")
