"""Tests of inferring a layout from a formula or a table of offsets."""

import itertools
import random

import numpy as np
import pytest

import layouts
from layouts import LayoutError, infer
from layouts.core.errors import NoLayoutError
from tests.oracles import brute_force


@pytest.mark.parametrize(
    ("shape", "formula", "expected"),
    [
        ((4, 8), "((row/2)*2+col/4)*8+(row%2)*4+col%4", "((2,2),(4,2)):((4,16),(1,8))"),
        ((8, 64), "row*64 + (col ^ (row*8))", "Sw<3,3,3> o 0 o (8,64):(64,1)"),
        ((8, 8), "1001 + row*8 + (col ^ row)", "1001 o Sw<3,0,3> o 0 o (8,8):(8,1)"),
        ((15, 2), "row%3*7 - row/3 + 40", "40 o ((3,5),2):((7,-1),0)"),
        ((2, 3, 4), lambda i, j, k: i * 12 + j * 4 + k, "(2,3,4):(12,4,1)"),
        (6, "i*2", "6:2"),
        ((1024, 1024), "row*1024 + (col ^ row)", "Sw<10,0,10> o 0 o (1024,1024):(1024,1)"),
    ],
)
def test_formula_infers_expected_layout(shape, formula, expected):
    assert infer(shape, formula).text == expected


def test_random_layouts_are_inferred_from_tables():
    rng = random.Random(1)
    for _ in range(250):
        text, shape, offsets = brute_force.generate_mapping(rng)
        table = brute_force.reshape_to_grid(offsets, shape)
        inferred = infer(table)
        assert inferred.table().tolist() == table, text
        assert "Sw" in text or not inferred.swizzle


def test_perturbed_table_never_yields_incorrect_layout():
    rng, rejected_count = random.Random(2), 0
    for _ in range(120):
        _, shape, offsets = brute_force.generate_mapping(rng)
        offsets[rng.randrange(len(offsets))] += rng.choice([-1, 1, 2, 64])
        table = brute_force.reshape_to_grid(offsets, shape)
        try:
            assert infer(table).table().tolist() == table
        except NoLayoutError:
            rejected_count += 1
    assert rejected_count > 60


def test_inference_is_complete_for_small_rows():
    """The oracle enumerates every layout of size 6 whose offsets are within 0..2."""
    shapes = [(6,), (2, 3), (3, 2)]
    strides = range(-2, 3)
    representable = {
        tuple(start + offset for offset in brute_force.compute_offsets((shape, stride)))
        for shape in shapes
        for stride in itertools.product(strides, repeat=len(shape))
        for start in range(3)
    }
    for row in itertools.product(range(3), repeat=6):
        try:
            has_unswizzled_layout = infer([row]).swizzle is None
        except NoLayoutError:
            has_unswizzled_layout = False
        assert has_unswizzled_layout == (row in representable), row


def test_no_layout_error_includes_witness():
    with pytest.raises(NoLayoutError) as raised:
        infer([[0, 1, 2], [3, 4, 5], [6, 7, 100]])
    message = raised.value.message
    assert "(2, 0) is 6, (0, 2) is 2, so (2, 2) would be 8, not 100" in message
    assert "no shape:stride layout exists" in message
    assert "swizzles searched" in message
    with pytest.raises(NoLayoutError, match="extent 3 does not divide 7"):
        infer([0, 10, 20, 3, 1000, 77, 5])


@pytest.mark.parametrize("table", [[], [[1, 2], [3]], [[0.5, 1]], [["a"]], [[2**70]], "4:1", None])
def test_invalid_table_raises(table):
    with pytest.raises(LayoutError):
        infer(table)


def test_extreme_offsets_do_not_overflow():
    with pytest.raises(LayoutError):
        infer(np.array([0, 2**62, -(2**63), -(2**62)]))
    assert infer(layouts.evaluate("(2,2):(1,2**62)").table()).stride == (1, 2**62)
