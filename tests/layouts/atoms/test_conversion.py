"""Tests of `convert`: the data movement between two thread-value layouts."""

import collections
import random
import shutil

import numpy as np
import pytest

import layouts
from layouts.sheets.sheet import Sheet
from tests.generators.shuffle_programs import (
    FP8_MMA_SHEET,
    generate_layout_pair,
    generate_shuffle_program,
)
from tests.oracles.cpp import run_cpp
from tests.support.evaluation import capture_layout_error, evaluate_result

MOVE_KINDS = ("none", "registers", "lanes", "warps")
F16_MMA = "m = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, {}, (64,32,32))\n"


def classify_move(source, destination, warp_size=32):
    """Return the index in MOVE_KINDS of a move between two (thread, value) pairs."""
    if source[0] == destination[0]:
        return int(source[1] != destination[1])
    return 2 if source[0] // warp_size == destination[0] // warp_size else 3


def evaluate_last_report(text):
    """Return the report of the last statement of the sheet `text`."""
    sheet = Sheet(text)
    return sheet.compute_result(len(sheet.statements) - 1).report


def map_tv_to_elements(layout):
    """Return the element index of each (thread, value) of `layout`."""
    thread_count, value_count = layout.extents
    elements = layout.evaluate_at_index(np.arange(layout.size)).tolist()
    return {
        (thread, value): elements[thread + value * thread_count]
        for thread in range(thread_count)
        for value in range(value_count)
    }


def test_conversion_matches_brute_force():
    rng, case_counts = random.Random(0), collections.Counter()
    while case_counts.total() < 200:
        source_tv, target_tv = generate_layout_pair(rng)
        if max(source_tv.size, target_tv.size) > 1200:
            continue
        source_elements, target_elements = map(map_tv_to_elements, (source_tv, target_tv))
        owners = collections.defaultdict(list)
        for source_slot, element in source_elements.items():
            owners[element].append(source_slot)
        nearest = {
            target_slot: min(classify_move(owner, target_slot) for owner in owners[element])
            for target_slot, element in target_elements.items()
        }
        inspection = layouts.inspect(f"convert({source_tv}, {target_tv})")
        report, table = inspection.report, inspection.value.table().tolist()
        assert report.moves == MOVE_KINDS[max(nearest.values())], (source_tv, target_tv)
        assert [*report.counts.values()] == [[*nearest.values()].count(kind) for kind in range(4)]
        for target_slot, element in target_elements.items():
            source = tuple(table[target_slot[0]][target_slot[1]])
            assert (source_elements[source], classify_move(source, target_slot)) == (
                element,
                nearest[target_slot],
            )
        if witness := report.witness:
            assert MOVE_KINDS[classify_move(witness.source, witness.destination)] == report.moves
            assert (
                (source_elements[witness.source],)
                == (target_elements[witness.destination],)
                == witness.element
            )
        if order := report.permutation:
            assert all(
                source_elements[thread, order[value]] == element
                for (thread, value), element in target_elements.items()
            )
        case_counts[report.moves, len(owners) < len(source_elements)] += 1
    assert len(case_counts) == 8  # every move kind, with and without replicated elements


@pytest.mark.parametrize(
    ("text", "moves"),
    [
        (F16_MMA.format("(4,1,1)") + "convert(m.C, m.A)", "none"),
        (F16_MMA.format("(2,2,1)") + "convert(m.C, m.A)", "warps"),
        (FP8_MMA_SHEET + "convert(m.C, m.A)", "lanes"),
        ("m = SM80_16x8x16_F32F16F16F32_TN\nconvert(m.C, m.A, tile=(16,16))", "none"),
        ("convert((32,(2,2)):(1,(32,64)), (32,(2,2)):(1,(64,32)))", "registers"),
        ("convert(64:1, (((2,32)),1):(((32,1)),0))", "warps"),
    ],
)
def test_conversion_reports_expected_move_kind(text, moves):
    assert layouts.inspect(text).report.moves == moves
    check = evaluate_last_report(text.replace("convert(", "check local(convert(") + ")")
    assert check.ok == (moves in ("none", "registers"))


def test_conversion_within_64_lane_warp_moves_lanes():
    blocked = "to_linear_layout(BlockedLayout([1,1], [8,8], [1,1], {}), (8,8))"
    report = evaluate_result(f"convert({blocked.format([0, 1])}, {blocked.format([1, 0])})").report
    assert (report.moves, report.code) == ("lanes", None)
    assert "32 lanes, not 64" in report.format_lines()[-1]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_generated_shuffle_code_moves_every_value():
    assert run_cpp(generate_shuffle_program(20)).split() == ["0"] * 4 * 22


def test_proposed_shared_layout_matches_tune():
    prelude = F16_MMA.format("(2,2,1)")
    proposed = evaluate_result(prelude + "convert(m.C, m.A, dtype=f16)").report.shared
    tuned = evaluate_result(prelude + "tune((64,32):(32,1), f16, st=m.C, ld=m.A)").report
    assert (proposed.layout, proposed.wavefronts) == (tuned.layout, tuned.ideal)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("convert(make_tv((32,1):(2,0), (8,8)), make_tv((32,2):(1,32), (8,8)))", "element (1, 0)"),
        ("m = SM80_16x8x16_F32F16F16F32_TN\nconvert(m.C, m.A)", "element (0, 8)"),
        ("m = SM90_64x64x16_F32F16F16_SS\nconvert(m.C, m.A)", "in shared memory"),
        ("convert(smem_ptr[16b](0) o (32,2):(1,32), (32,2):(1,32))", "offsets in memory"),
        ("convert((32,2):(-1,32), (32,2):(1,32))", "negative"),
        ("convert((4096,4096):(1,4096), (32,2):(1,32))", "limit"),
        ("check local(4:1)", "result of convert"),
    ],
)
def test_invalid_conversion_raises(text, expected_message):
    assert expected_message in capture_layout_error(text).message


def test_partial_source_conversion_warns():
    result = evaluate_result("m = SM90_64x64x16_F32F16F16_RS\nconvert(m.C, m.A)")
    assert "only part of the source" in result.warnings[0]


def test_failed_tv_layout_check_suggests_convert():
    lines = evaluate_last_report(FP8_MMA_SHEET + "check m.C == m.A").format_lines()
    assert "convert(a, b)" in lines[-1] and "stride" not in " ".join(lines)
    assert "convert" not in " ".join(
        evaluate_result("check (4,2):(1,4) == (4,2):(2,1)").report.format_lines()
    )
