"""Tests of operation results, errors and notes that the random cases do not cover."""

import types

import numpy as np
import pytest

import layouts
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.algebra.cross_check import cross_check_layout
from layouts.core.context import Context
from layouts.core.errors import DslCrashError
from layouts.core.tensor import get_layout
from layouts.sheets.registry import OPERATION_REGISTRY
from tests.support.evaluation import (
    capture_layout_error,
    evaluate_layout,
    evaluate_notes,
    evaluate_result,
)


@pytest.mark.parametrize("operation", OPERATION_REGISTRY.values(), ids=lambda entry: entry.name)
def test_every_registry_example_evaluates(operation):
    assert operation.name in operation.example
    assert operation.summary
    assert not evaluate_result(operation.example).broken_law


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("size((4,(2,3)))", 24),
        ("size<1,0>((4,(2,3)))", 2),
        ("cosize((4,8):(9,1))", 35),
        ("rank((4,(2,3)))", 2),
        ("depth((4,(2,3)))", 2),
        ("idx2crd(11, (4,(2,3)))", (3, (0, 1))),
        ("crd2idx((1,5), (4,(2,3)))", 21),
        ("crd2idx((1,2), (4,8), (8,1))", 10),
        ("A = Sw<3,3,3> o (8,64):(64,1)\nA(1,0)", 72),
        ("max_common_vector((4,8), (4,8):(1,5))", 4),
        ("size((4,8)) // 3", 10),
        ("N = shape((4,2):(1,4))[1]", 2),
    ],
)
def test_operation_returns_expected_integer_or_tuple(text, expected):
    assert layouts.evaluate(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coalesce((2,(1,6)):(1,(6,2)), (1,1))", "(2,6):(1,2)"),
        ("flatten(Sw<1,0,1> o (4,(2,3)))", "Sw<1,0,1> o 0 o (4,2,3):(1,4,8)"),
        ("group<1,3>((4,2,3))", "(4,(2,3)):(1,(4,8))"),
        ("select((4,2,3), mode=[2,0])", "(3,4):(8,1)"),
        ("dice(Step<_1,X,_1>{}, (4,2,3))", "(4,3):(1,8)"),
        ("append<4>((4,2))", "(4,2,1,1):(1,4,0,0)"),
        ("prepend((4,2):(3,12), 3:1)", "(3,4,2):(1,3,12)"),
        ("make_identity_layout((2,(3,4)))", "(2,(3,4)):(1@0,(1@0@1,1@1@1))"),
        ("zipped_divide(24:1, 4)", "(4,6):(1,4)"),
        ("zipped_product((2,2):(1,4), <2:1,3:1>)", "((2,2),(2,3)):((1,4),(2,1))"),
        ("raked_product(2:2, 4:1)", "((2,2,2)):((1,4,2))"),
        ("local_tile(make_identity_layout((8,8)), (4,4), (1,1))", "(4,4) o (4,4):(1@0,1@1)"),
        # The next five expected values come from C++ CuTe.
        ("local_tile((8,8):(1,8), (2,4):(1,8), 1)", "2 o (2,4):(1,8)"),
        ("local_tile((8,8):(1,8), 4, 3)", "12 o (4):(1)"),
        ("local_tile((8,8):(1,8), (2,4), 5)", "34 o (2,4):(1,8)"),
        ("local_tile((8,8):(1,8), (2,4), (3,))", "6 o (2,4,2):(1,8,32)"),
        ("make_tensor<float>(Int<8>{}, Int<2>{})", "8:2"),
        ("local_partition((8,8), (2,2,2), 5, Step<_1,X,_1>{})", "9 o (4,4):(2,16)"),
        ("slice_(S<3,3,3> o 0 o (10,2):(2,1), (None,1))", "Sw<3,3,3> o 1 o (10):(2)"),
        ("recast_layout(32, 16, Sw<3,3,3> o (8,64):(64,1))", "Sw<3,2,3> o 0 o (8,32):(32,1)"),
        ("tile_to_shape((2,2), (4,4), LayoutRight{})", "((2,2),(2,2)):((1,8),(2,4))"),
    ],
)
def test_operation_returns_expected_layout(text, expected):
    assert evaluate_layout(text).text == expected
    assert not evaluate_result(text).broken_law


@pytest.mark.parametrize(
    ("text", "witness"),
    [
        ("composition((4,6,8):(3,5,7), 6:3)", "at i=2, R(2) = 5 but A(B(2)) = 11"),
        ("logical_divide(8:1, (2,2):(1,3))", "element 2 is missing"),
        ("logical_product(2:8, (2,6):(6,1))", "R(10) = 8 but (A, A* o B)(10) = 16"),
        ("logical_product((3,2):(3,12), 4:1)", "overlap at offset 3"),
        ("tiled_product((2,(3,2)):(11,(3,12)), <4:1,4:1>)", "copies of mode 1 overlap at offset 3"),
        ("max_common_vector(8:1, 16:1)", "uses index 8"),
        ("W = composition((4,4):(4,1), 4:3)\ncoalesce(W)", "A(B(2)) = 9"),
        ("composition((4096,4096):(4096,1), (1024,4096):(1,1))", "but A(B("),
    ],
)
def test_violated_law_reports_witness(text, witness):
    assert witness in evaluate_result(text).broken_law.text
    with pytest.raises(layouts.LayoutError, match=r"violates the \w+ law"):
        layouts.evaluate(text)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("composition((8,3):(5,1), 12:1)", "12 is not a multiple of 8"),
        ("logical_product((2,2):(3,4), 3:1)", "2:3 and 2:4 interleave"),
        ("tile_to_shape((2,2):(1,1), (4,4))", "interleave"),
        ("make_layout_tv((2,2):(1,1), (1,2))", "both map to 1"),
        ("logical_divide((6,3):(3,1), (2,4):(1,1))", "interleave"),
        ("composition(8:1, 0)", "extent of 0"),
        ("recast_layout(16, 0, 8:1)", "0 bits"),
        ("recast_layout(32, 16, (4,7):(8,1))", "7 is not a multiple of 2"),
        ("make_ordered_layout((2**32,2**32,2), (0,1,2))", "signed 64-bit"),
        ("composition(4:2**40, 4:2**40)", "signed 64-bit"),
        ("logical_product(2**40:1, 2**40:1)", "signed 64-bit"),
        ("make_layout(4:1, 2**62)", "2^62 cells"),
        ("crd2idx((4,0), (4,8))", "outside 0..3"),
        ("slice_((4,8), (-1,_))", "outside 0..3"),
        ("idx2crd(32, (4,8))", "outside 0..31"),
        ("local_tile((8,8), (4,4), (2,0))", "outside 0..1"),
        ("local_partition((8,8), (2,2), 4)", "no thread 4"),
        ("tile_to_shape((8,16), (64,8))", "8 is not a multiple of the atom's extent 16"),
        ("complement(Sw<1,0,1> o 4:1)", "has a swizzle"),
        ("zipped_divide((8,8), (2,2,2))", "has rank 3"),
        ("coalesce(raster((4,4), 2))", "not a shape:stride layout"),
        ("coalesce()", "coalesce"),
        ("zipped_divide((8,8))", "zipped_divide(target, tiler)"),
    ],
)
def test_precondition_error_names_values(text, expected_message):
    assert expected_message in capture_layout_error(text).message


@pytest.mark.parametrize(
    ("text", "overhang_count"),
    [("zipped_divide((5,6):(1,5), (4,4))", 34), ("logical_divide((6,4):(4,1), 4)", 8)],
)
def test_overhang_warns_and_marks_out_of_bounds_cells(text, overhang_count):
    result = evaluate_result(text)
    assert not result.broken_law
    assert "predication" in result.warnings[0]
    source = result.index_map.to_operand_index(np.arange(result.value.size))
    assert sorted(source) == [-1] * overhang_count + list(range(result.index_map.operand.size))


def test_only_overhanging_tile_warns():
    assert evaluate_result("local_tile((5,6), (4,4), (0,0))").warnings == []
    assert evaluate_result("local_tile((5,6), (4,4), (1,0))").warnings


def test_layout_used_as_tiler_yields_hint():
    assert "pass the shape (4,8)" in evaluate_notes("logical_divide((12,16):(1,12), (4,8):(1,4))")
    assert "hint" not in evaluate_notes("logical_divide((12,16):(1,12), (4,8))")


def test_law_note_reports_checked_cell_count():
    assert "all 16384 cells" in evaluate_notes("zipped_divide((128,128), (8,8))")
    assert "a sample of" in evaluate_notes("zipped_divide((1048576,1048576), (8,8))")


def test_divide_labels_modes():
    tile_label, rest_label = "index in tile", "tile index"
    assert evaluate_result("tiled_divide((8,8), (2,4))").labels == (
        tile_label,
        rest_label,
        rest_label,
    )
    assert evaluate_result("flat_divide((8,8), (2,4))").labels == (
        tile_label,
        tile_label,
        rest_label,
        rest_label,
    )


@pytest.mark.parametrize(
    "text",
    [
        "zipped_divide((5,6):(6,1), (4,4))",
        "local_partition((8,8):(8,1), (2,4):(4,1), 5)",
        "slice_((4,(2,3)):(6,(1,2)), (_,(1,_)))",
        "composition((6,4):(4,1), <3:2,2:1>)",
    ],
)
def test_index_map_links_equal_offsets(text):
    result = evaluate_result(text)
    operand, index = result.index_map.operand, np.arange(result.index_map.operand.size)
    target = result.index_map.to_result_index(index)
    is_mapped = target >= 0
    assert (
        get_layout(result.value).evaluate_at_index(target[is_mapped])
        == operand.evaluate_at_index(index[is_mapped])
    ).all()
    assert set(index[is_mapped]) == set(
        result.index_map.to_operand_index(np.arange(result.value.size))
    ) - {-1}


def test_dsl_cross_check_agrees_with_table():
    for text in ("Sw<3,3,3> o 5 o (8,64):(64,1)", "(3,0) o (2,3):(1@1,64@0)", "7 o (4,2):(-1,4)"):
        layout = layouts.evaluate(text)
        result = cross_check_layout(BLOCKING_CONTEXT, layout)
        assert (result.status, result.checked_count, result.cell_count) == (
            "agrees",
            layout.size,
            layout.size,
        )
    assert (
        cross_check_layout(BLOCKING_CONTEXT, layouts.evaluate("(1048576,1048576)")).status
        == "agrees"
    )


def test_cross_check_reports_disagreement_and_crash():
    def run_cross_check(handler):
        return cross_check_layout(
            Context(types.SimpleNamespace(send_request=handler)), layouts.evaluate("(2,2)")
        )

    def raise_crash(*_):
        raise DslCrashError("it crashed")

    differing = run_cross_check(lambda *_: (0, 1, 2, 9))
    assert (differing.status, differing.reason) == (
        "disagrees",
        "at (1, 1): the DSL returns 9, not 3",
    )
    assert run_cross_check(raise_crash).status == "no answer"
