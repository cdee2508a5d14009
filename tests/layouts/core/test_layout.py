"""Tests of layout tables, properties and inverse lookup.

The oracles are the DSL's crd2idx and brute force.
"""

import collections
import random

import numpy as np
import pytest

import layouts
from layouts import Layout, LayoutError, Swizzle
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.dsl_requests import DslOffsetQuery
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.properties import (
    analyze_injectivity,
    compute_offset_range,
    describe_properties,
    find_contiguous_run,
)
from tests.oracles import brute_force
from tests.support.evaluation import evaluate_result


def iter_random_layouts(seed, count=300):
    """Yield `count` random layouts, each with its shape and its brute-force offsets."""
    rng = random.Random(seed)
    for _ in range(count):
        text, shape, offsets = brute_force.generate_mapping(rng)
        yield evaluate_result(text).value, shape, offsets


def test_tables_match_brute_force():
    for layout, shape, offsets in iter_random_layouts(1):
        assert layout.table().tolist() == brute_force.reshape_to_grid(offsets, shape), layout.text


def test_tables_match_dsl_crd2idx():
    for layout, shape, _ in iter_random_layouts(2, 60):
        dsl_offsets = BLOCKING_CONTEXT.send_request(
            DslOffsetQuery(layout, tuple(range(layout.size)))
        )
        base_offset = 0 if layout.swizzle else layout.offset
        assert layout.table().tolist() == brute_force.reshape_to_grid(
            [offset + base_offset for offset in dsl_offsets], shape
        )


def test_layout_text_round_trips():
    for layout, _, _ in iter_random_layouts(3):
        assert evaluate_result(layout.text).value == layout


def test_properties_match_brute_force():
    for layout, _, offsets in iter_random_layouts(4):
        distinct_count, collision = analyze_injectivity(layout)
        assert distinct_count == len(set(offsets))
        assert compute_offset_range(layout) == (min(offsets), max(offsets))
        assert (collision is None) == (distinct_count == len(offsets))
        if collision:
            assert collision.first != collision.second
            assert layout.get_cell(collision.first) == layout.get_cell(collision.second)


def test_inverse_lookup_matches_brute_force():
    for layout, _, offsets in iter_random_layouts(5):
        queried_offsets = np.arange(min(offsets) - 9, max(offsets) + 9)
        counts = collections.Counter(offsets)
        for offset, index, is_aliased in zip(
            queried_offsets, *locate_offsets(layout, queried_offsets), strict=True
        ):
            assert (offsets[index] == offset) if index >= 0 else not counts[offset]
            assert is_aliased == (counts[offset] > 1)


def test_huge_layout_tabulates_window_only():
    layout = layouts.evaluate("(1048576,1048576):(1048576,1)")
    window = layout.table(range(1048574, 1048576), range(5, 7)).tolist()
    assert window == [[row * 2**20 + column for column in (5, 6)] for row in (1048574, 1048575)]
    with pytest.raises(LayoutError, match=r"2\^24"):
        layout.table()


def test_huge_layout_properties_are_computed():
    assert "one-to-one" in describe_properties(layouts.evaluate("(1048576,1048576)"))
    overlapping = layouts.evaluate("(1048576,1048576):(1,1048575)")
    assert (
        str(analyze_injectivity(overlapping).collision)
        == "(0, 1) and (1048575, 0) both map to 1048575"
    )
    indices, is_aliased = locate_offsets(overlapping, np.array([1048575, 7, 2**41]))
    assert overlapping(int(indices[0])) == 1048575
    assert (indices[1:].tolist(), is_aliased.tolist()) == ([7, -1], [True, False, False])
    assert compute_offset_range(layouts.evaluate("Sw<2,0,2> o 1000005:1")) == (0, 1000005)


def test_description_lists_layout_properties():
    assert describe_properties(layouts.evaluate("(4,2):(1,6)")) == [
        "size 8",
        "cosize 10",
        "offsets 0..9",
        "one-to-one",
        "2 unused offsets",
        "contiguous run 4 along mode 0",
    ]
    assert find_contiguous_run(layouts.evaluate("(4,(2,4)):(8,(1,2))")) == (1, 8)
    assert find_contiguous_run(layouts.evaluate("Sw<3,3,3> o (8,64):(64,1)")) == (1, 8)


def test_offsets_are_exact_up_to_int64_limit():
    assert Layout(2, 2**63 - 1).table().tolist() == [[0, 2**63 - 1]]
    for arguments in [(3, 2**62), ((2, 2), (2**62, 2**62)), (3, -(2**63))]:
        with pytest.raises(LayoutError, match="signed 64-bit"):
            Layout(*arguments)


def test_layout_call_returns_offset_or_raises_out_of_range():
    layout = Layout((4, 8), (8, 1), swizzle=Swizzle(2, 1, 2))
    assert (layout(1, 0), layout(1)) == (10, 10)
    with pytest.raises(LayoutError, match="outside"):
        layout(4, 0)


def test_numpy_integers_are_accepted_as_int():
    four, eight = np.array([4, 8])
    layout = Layout(
        (four, eight), (eight, np.int32(1)), offset=four, swizzle=Swizzle(*np.array([1, 0, 2]))
    )
    assert layout.text == "Sw<1,0,2> o 4 o (4,8):(8,1)" and type(layout.size) is int
    assert layouts.infer(np.array([4, 8]), "row*8 + col") == Layout((4, 8), (8, 1))
    assert layouts.evaluate("(N,2)", {"N": four}).shape == (4, 2)
