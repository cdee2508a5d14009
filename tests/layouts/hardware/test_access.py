"""Tests of wavefront and sector counts against Nsight Compute, and of the analyses.

The analyses are `banks`, `coalescing`, `owners` and `tune`.
"""

import itertools
import json
import random

import numpy as np
import pytest

import layouts
from layouts import LayoutError
from layouts.core.swizzle import iter_swizzles
from layouts.hardware.async_copies import count_cg_sectors
from layouts.hardware.transactions import count_wavefronts
from layouts.hardware.tuner import TuningRequirements, tune_tile
from tests.oracles import brute_force
from tests.support.evaluation import DATA_DIRECTORY, capture_layout_error, evaluate_result

STORE_TV, LDMATRIX_TV = "((8,4),8):((512,1),64)", "((16,2),8):((1,512),64)"


def evaluate_report(text):
    """Evaluate the sheet `text` and return the report of its result."""
    return evaluate_result(text).report


@pytest.mark.parametrize("file_name", ["h100-accesses.json", "h100-partial-warps.json"])
def test_counts_match_h100(file_name):
    cases = json.loads((DATA_DIRECTORY / file_name).read_text())
    assert len(cases) > 500
    for case in cases:
        if "sectors" in case:
            assert layouts.sectors(case["addresses"], width=case["width"]) == case["sectors"]
        else:
            actual = layouts.wavefronts(case["addresses"], op=case["op"], width=case["width"])
            assert actual == case["wavefronts"], case


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (([0] * 31,), "32 lanes"),
        (([2] * 32, "ld", 4), "not aligned"),
        (([0] * 32, "ld", 3), "not 3"),
        (([0] * 32, "load"), "unknown access"),
        (([0] * 32, "ldmatrix", 8), "16 bytes"),
        (([None] * 32, "ldmatrix"), "needs an address"),
        (([0.5] * 32,), "integer"),
        (([-4] * 32,), "outside"),
    ],
)
def test_invalid_access_raises(arguments, expected_message):
    with pytest.raises(LayoutError, match=expected_message):
        layouts.wavefronts(*arguments)


def test_bank_conflict_report_names_lanes_and_bank():
    cost = evaluate_report("banks((32,4):(8,1), f32)")
    assert (cost.total, cost.ideal, cost.access.width) == (8, 4, 16)
    assert str(cost.worst_phase) == (
        "warp 0, instruction 0, phase 0 (lanes 0-7): lanes 0, 4 access 2 different words of bank 0"
    )


def test_costs_sum_over_warps_and_instructions():
    rng = random.Random(1)
    for _ in range(100):
        thread_shape = rng.choice([(32,), (8, 4, 2), (5, 8), (16,)])
        layout = (
            (thread_shape, (2, 2)),
            (
                tuple(rng.choice([0, 2, 4, 16, 32, 34, 64]) for _ in thread_shape),
                (rng.choice([1, 1, 3]), rng.choice([2, 6, 128])),
            ),
        )
        rows = brute_force.reshape_to_grid(brute_force.compute_offsets(layout), layout[0])
        vector_length = max(
            length
            for length in (1, 2, 4)
            if all(
                row[value] == row[value - value % length] + value % length
                and row[value - value % length] % length == 0
                for row in rows
                for value in range(4)
            )
        )
        warps = [
            [
                [
                    4 * rows[thread][value] if thread < len(rows) else None
                    for thread in range(first_thread, first_thread + 32)
                ]
                for value in range(0, 4, vector_length)
            ]
            for first_thread in range(0, len(rows), 32)
        ]
        banks = evaluate_report(f'banks({brute_force.format_shape_stride(layout)}, f32, op="st")')
        assert banks.access.vector_length == vector_length
        expected = [
            sum(layouts.wavefronts(addresses, "st", 4 * vector_length) for addresses in warp)
            for warp in warps
        ]
        assert [total for total, _ in banks.compute_warp_totals()] == expected
        assert sum(
            phase.wavefronts
            for row in range(len(banks.actual_counts))
            for phase in banks.compute_phases(row)
        ) == sum(expected)
        sector_counts = (
            len({address // 32 for address in addresses if address is not None})
            for warp in warps
            for addresses in warp
        )
        assert evaluate_report(
            f"coalescing({brute_force.format_shape_stride(layout)}, f32)"
        ).total == sum(sector_counts)


@pytest.mark.parametrize(
    ("arguments", "width", "limit"),
    [
        ("(32,8):(8,1), f16", 16, None),
        ("(32,8):(1,32), f16", 2, "a stride: values 0 and 1 of thread 0 are 32 elements apart"),
        ("(32,8):(12,1), f16", 8, "alignment: value 0 of thread 1 is at offset 12"),
        ("Sw<2,1,3> o (32,8):(8,1), f16", 4, "the swizzle"),
        ("(32,6):(8,1), f16", 4, "the value count"),
        ("(32,8):(8,1), f16, align=4", 4, "alignment to 4 bytes"),
        ("gmem_ptr[32b](0x1004) o (32,4):(4,1), f32", 4, "alignment: the pointer is 4 bytes past"),
        ("tensor<ptr<f32, gmem, align<8>> o (32,4):(4,1)>, f32", 8, "alignment to 8 bytes"),
        ("(32,32):(32,1), e2m1", 16, None),
    ],
)
def test_vector_width_limit_is_explained(arguments, width, limit):
    access = evaluate_report(f"coalescing({arguments})").access
    assert access.width == width
    assert access.limit_reason is None if limit is None else access.limit_reason.startswith(limit)


def test_sector_count_is_reported_with_ideal():
    strided, broadcast = (
        evaluate_report("coalescing(32:8, f32)"),
        evaluate_report("coalescing(32:0, f32)"),
    )
    assert (strided.total, strided.ideal, broadcast.total, broadcast.ideal) == (32, 4, 1, 1)


def test_pointer_address_affects_sector_count():
    assert evaluate_report("coalescing(gmem_ptr[32b](0x1010) o (32,4):(4,1), f32)").total == 17


def test_ldmatrix_addresses_come_from_source_layout():
    copy = "copy = make_tiled_copy_A(SM75_U32x4_LDSM_N, SM80_16x8x16_F32F16F16F32_TN)\n"
    cost = evaluate_report(copy + "banks((16,64):(64,1), f16, copy)")
    assert cost.access.addresses[0].tolist() == [
        thread % 16 * 128 + thread // 16 * 16 for thread in range(32)
    ]
    assert (cost.total, cost.ideal) == (4 * 32, 4 * 4)
    assert (
        ".src"
        in capture_layout_error(
            copy + 'banks((16,64):(64,1), f16, copy.dst, op="ldmatrix")'
        ).message
    )
    assert evaluate_report('banks((8,8):(64,1), f16, op="ldmatrix")').access.op == "ldmatrix.x1"
    assert "16-bit" in capture_layout_error(copy + "banks((16,64):(64,1), f32, copy)").message


def test_owners_reports_shared_and_uncovered_elements():
    owners = evaluate_result("owners(((2,2),2):((1,0),4), (2,4), data=(2,4):(4,1))").value
    unowned = [None, None]
    assert owners.table().tolist() == [
        [[0, 0], unowned, [0, 1], unowned],
        [[1, 0], unowned, [1, 1], unowned],
    ]
    assert owners.format_summary()[1:] == ["4 shared elements", "4 uncovered elements"]
    assert "outside" in capture_layout_error("owners((4,4):(1,4), (2,4))").message


def test_tune_finds_hardware_swizzle():
    tuning = evaluate_report(f"tune((64,64):(64,1), f16, st={STORE_TV}, ldmatrix={LDMATRIX_TV})")
    best = tuning.best_candidate
    assert str(best.layout) == "Sw<3,3,3> o 0 o (64,64):(64,1)"
    assert (tuning.given, best.wavefronts, best.ideal, best.tma) == (36, 8, 8, "128B")
    assert str(tuning.candidates[1].layout) == "(64,64):(72,1)"


def test_tune_keeps_ideal_tile_and_pads_when_swizzles_fail():
    assert (
        evaluate_report(f"tune((64,64):(64,1), f16, st={STORE_TV})").best_candidate.layout.swizzle
        is None
    )
    best = evaluate_report("tune((32,24):(24,1), f32, ld=32:1, st=24:32)").best_candidate
    assert best.wavefronts == best.ideal
    suboptimal = evaluate_report(
        "tune((32,32,32):(1024,32,1), f32, ld=32:1, ld_2=32:32, ld_3=32:1024)"
    )
    assert suboptimal.best_candidate.wavefronts > suboptimal.best_candidate.ideal
    assert "no candidate achieves the ideal" in " ".join(suboptimal.format_lines())


def test_tune_is_no_worse_than_brute_force_swizzle_search():
    rng = random.Random(2)
    for _ in range(6):
        pitch, vector_length = rng.choice([16, 32, 48]), rng.choice([1, 2, 4])
        tile = ((32, pitch), (pitch, 1))
        tv_layouts = [
            ((32, vector_length), (1, 32)),
            (((4, 8), vector_length), ((32 * vector_length, 1), 32)),
        ]

        def compute_cost(index_to_offset, tv_layouts=tv_layouts, vector_length=vector_length):
            """Return the total wavefronts, or infinity if `index_to_offset` breaks a vector."""
            total = 0
            for tv in tv_layouts:
                rows = brute_force.reshape_to_grid(
                    [index_to_offset(i) for i in brute_force.compute_offsets(tv)], tv[0]
                )
                if any(
                    row != list(range(row[0], row[0] + vector_length)) or row[0] % vector_length
                    for row in rows
                ):
                    return float("inf")
                total += layouts.wavefronts([4 * row[0] for row in rows], "st", 4 * vector_length)
            return total

        min_cost = min(
            compute_cost(
                lambda i, swizzle=(bits, base, shift), tile=tile: brute_force.apply_swizzle(
                    brute_force.compute_offset(tile, i), *swizzle
                )
            )
            for bits, base, shift in itertools.product(range(6), range(6), range(-7, 8))
            if abs(shift) >= bits
        )
        accesses = ", ".join(
            f"st_{index}={brute_force.format_shape_stride(tv)}"
            for index, tv in enumerate(tv_layouts)
        )
        best = evaluate_report(
            f"tune({brute_force.format_shape_stride(tile)}, f32, {accesses})"
        ).best_candidate
        assert best.wavefronts == compute_cost(best.layout) <= min_cost
        assert len(set(best.layout.table().ravel())) == best.layout.size


@pytest.mark.parametrize("file_name", ["hopper-cp-async.json", "h100-async-copies.json"])
def test_cp_async_costs_match_recorded_counts(file_name):
    for case in json.loads((DATA_DIRECTORY / file_name).read_text()):
        shared, source = (
            np.array([[-1 if address is None else address for address in case[key]]])
            for key in ("addresses", "source")
        )
        actual, ideal = count_wavefronts(shared, shared >= 0, case["op"], case["width"], source)
        assert ideal[0] <= actual[0] == case["wavefronts"], case
        if "sectors" in case and case["op"].endswith("cg"):
            assert count_cg_sectors(shared, shared >= 0, source)[0] == case["sectors"], case


def test_cp_async_warns_of_assumed_source():
    padded = [144 * (lane // 8) + 16 * (lane % 8) for lane in range(32)]
    with pytest.warns(layouts.LayoutWarning, match="consecutive"):
        assumed = layouts.wavefronts(padded, "cp.async.cg")
    assert assumed == layouts.wavefronts(padded, "cp.async.cg", source=range(0, 512, 16))
    with pytest.raises(LayoutError, match="16 bytes"):
        layouts.wavefronts(padded, "cp.async.cg", 8)


def format_tiled_copy(op, thread_layout="(16,8):(8,1)"):
    """Return a tiled copy expression for the copy `op`, with eight f16 values per thread."""
    return f"make_tiled_copy_tv(Copy_Atom<{op}, f16>, {thread_layout}, (1,8))"


CP_ASYNC_COPY, VECTOR_COPY = (
    format_tiled_copy("SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>"),
    format_tiled_copy("UniversalCopy<uint128_t>"),
)
DYNAMIC_LAYOUT = "make_layout(Shape<_64,_64>{}, make_stride(_64{}, 1))"
WGMMA_OPERAND = "make_tiled_mma(SM90_64x128x16_F32BF16BF16_SS).A"


@pytest.mark.parametrize(
    ("access", "rule", "expected_message"),
    [
        (f"banks((64,64):(68,1), f16, {CP_ASYNC_COPY})", "alignment", "thread 8 at byte 136"),
        (
            f"banks({VECTOR_COPY}.get_slice(3).partition_D((64,64):(68,1)), f16)",
            "alignment",
            "thread 8",
        ),
        (f"banks(Sw<3,2,3> o (64,64):(64,1), f16, {VECTOR_COPY})", "contiguity", "swizzle"),
        (f"banks({DYNAMIC_LAYOUT}, f16, {CP_ASYNC_COPY})", "width", "run time"),
        (f"coalescing((64,64):(64,1), f16, {VECTOR_COPY}, align=8)", "width", "alignment"),
        (
            f"banks((64,64):(64,1), f16, {CP_ASYNC_COPY}, source=(99,99):(100,1))",
            "alignment",
            "the source",
        ),
        (f"banks((128,128):(131,1), bf16, {WGMMA_OPERAND})", "pitch", "262 bytes"),
    ],
)
def test_illegal_access_fails_ideal_and_legal_checks(access, rule, expected_message):
    error = capture_layout_error(access)
    assert (error.kind, error.rule) == ("illegal", rule) and expected_message in error.message
    for claim in ("ideal", "legal"):
        assert evaluate_result(f"check {claim}({access})").has_failed


def test_only_auto_vectorizing_copy_reduces_width():
    assert (
        evaluate_report(
            f"banks((64,64):(68,1), f16, {format_tiled_copy('AutoVectorizingCopy')})"
        ).width
        == 8
    )
    assert (
        evaluate_report(
            f"banks({DYNAMIC_LAYOUT}, f16, {format_tiled_copy('AutoVectorizingCopy')})"
        ).width
        == 2
    )
    assert (
        "no lanes"
        in capture_layout_error(f"banks(Sw<3,3,3> o (64,64):(64,1), bf16, {WGMMA_OPERAND})").message
    )


def test_padded_cp_async_cost_matches_explicit_addresses():
    assumed = evaluate_report(f"banks((16,64):(72,1), f16, {CP_ASYNC_COPY})")
    warps = np.arange(128).reshape(4, 32)
    warp_costs = (
        layouts.wavefronts(threads // 8 * 144 + threads % 8 * 16, "cp.async.cg", 16, 16 * threads)
        for threads in warps
    )
    assert (assumed.wavefronts, assumed.ideal, assumed.source) == (sum(warp_costs), 16, "assumed")
    assert assumed.wavefronts >= 2.5 * assumed.ideal
    explicit = evaluate_report(
        f"banks((16,64):(64,1), f16, {CP_ASYNC_COPY}, source=(99,80):(80,1))"
    )
    warp_costs = (
        layouts.wavefronts(
            16 * threads, "cp.async.cg", source=threads // 8 * 160 + threads % 8 * 16
        )
        for threads in warps
    )
    assert explicit.wavefronts == sum(warp_costs) > 16


def test_tune_prefers_tma_and_wgmma_compatible_layout():
    accesses = "st=make_layout_tv((8,16):(16,1), (1,8)), ldmatrix=make_tv((32,8):(1,32), (32,8))"
    best = evaluate_report(f"tune((128,128):(128,1), f16, {accesses})").best_candidate
    assert (best.wavefronts, best.tma, best.usable_by) == (best.ideal, "128B", ("TMA", "wgmma"))
    assert evaluate_report(f"tma((999,512):(512,1), {best.layout}, f16)").instructions == 2


def test_tune_labels_tma_swizzle_only_when_rows_fit():
    tuning = evaluate_report("tune((64,32):(32,1), f16, ldmatrix=make_tv((32,8):(1,32), (32,8)))")
    assert tuning.best_candidate.tma == "64B"
    for candidate in tuning.candidates:
        is_legal = not evaluate_result(f"tma((64,64):(64,1), {candidate.layout}, f16)").has_failed
        assert ("TMA" in candidate.usable_by) == is_legal and (is_legal or not candidate.tma)


@pytest.mark.parametrize("on_blackwell", [False, True])
def test_32_byte_atom_swizzle_is_candidate_only_on_blackwell(on_blackwell):
    accesses = evaluate_report("tune((64,32):(32,1), f32, ((4,8,4),2):((128,1,8),64))").accesses
    tile = layouts.Layout((64, 32), (32, 1))
    requirements = TuningRequirements(needs_tma=True, allows_blackwell_swizzle=on_blackwell)
    tuning = tune_tile(tile, tile, accesses[0].dtype, accesses, requirements)
    assert ("128B_ATOM_32B" in [candidate.tma for candidate in tuning.candidates]) == on_blackwell


def test_tune_respects_constraints():
    column = "ld=make_tv(32:1, (32,1))"
    unconstrained, constrained = (
        evaluate_report(f"tune((64,32):(32,1), f32, {column}{constraint})")
        for constraint in ("", ", tma=True")
    )
    assert (unconstrained.status, constrained.wavefronts) == ("ideal", 4 * unconstrained.wavefronts)
    assert all("TMA" in candidate.usable_by for candidate in constrained.candidates)
    operand = evaluate_report(
        f"tune((128,64):(68,1), bf16, {CP_ASYNC_COPY.replace('f16', 'bf16')}, {WGMMA_OPERAND})"
    )
    assert operand.given is None and evaluate_report(f"wgmma({operand.layout}, bf16)").legal
    assert capture_layout_error("tune((64,12):(12,1), f16, wgmma=True)").kind == "no-layout"


def test_tune_combines_swizzle_and_padding():
    accesses = "ld=(4,8):(1,64), st=(8,4):(2,64)"
    best = evaluate_report(f"tune((64,28):(28,1), f32, {accesses})").best_candidate
    assert best.layout.swizzle and best.layout.stride[0] > 28
    for tv in (((4, 8), (1, 64)), ((8, 4), (2, 64))):
        assert len({best.layout(index) % 32 for index in brute_force.compute_offsets(tv)}) == 32


def test_batched_instruction_costs_match_individual_costs():
    for data, op in (("(64,32):(32,1)", "ld"), ("(64,32):(40,1)", "st")):
        access = evaluate_report(
            f"banks({data}, f16, SM80_16x8x16_F32F16F16F32_TN.A, op={op})"
        ).access
        offsets = access.data.evaluate_at_index(access.start_indices)
        count_batched = access.make_swizzle_counter(offsets)
        for swizzle in iter_swizzles(11, 1):
            individual = access.count_wavefronts_at(swizzle(offsets))
            assert [counts.sum() for counts in count_batched(swizzle)] == [
                counts.sum() for counts in individual
            ]
