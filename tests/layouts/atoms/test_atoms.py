"""Tests of MMA and copy atoms, against the PTX manual's fragment formulas."""

import itertools
import json

import pytest

from layouts.atoms.ownership import OwnershipTable
from layouts.atoms.registry import ATOMS, search_atoms
from tests.support.evaluation import (
    DATA_DIRECTORY,
    capture_layout_error,
    evaluate_layout,
    evaluate_result,
)
from tests.tools.compare_atoms import matches_cpp_layout

MMA = "SM80_16x8x16_F32F16F16F32_TN"


def map_tv_to_coordinates(text):
    """Return the tile (row, column) of each (thread, value) of the TV layout `text`."""
    result = evaluate_result(text)
    thread_count, value_count = result.value.extents
    return {
        (thread, value): divmod(result.value.layout(thread, value), result.value.tile[0])[::-1]
        for thread, value in itertools.product(range(thread_count), range(value_count))
    }


def test_every_registered_atom_covers_tile():
    for entry in search_atoms():
        operands = {"mma": "ABC", "copy": ("src", "dst")}.get(entry.kind)
        for operand in operands or ():
            result = evaluate_result(f"{entry.sheet_text}.{operand}")
            assert not result.warnings
            if "UTCCP" not in entry.name:  # a UTCCP source is smaller than its destination
                assert OwnershipTable(result.value).owner_counts.min() >= 1, entry.name
        if not operands:
            layout = evaluate_result(entry.sheet_text).value
            assert sorted(layout.table().ravel()) == list(range(layout.size))


def test_mma_m16n8k16_fragments_match_ptx_manual():
    for (t, v), cell in map_tv_to_coordinates(f"{MMA}.A").items():
        assert cell == (t // 4 + 8 * (v // 2 % 2), t % 4 * 2 + v % 2 + 8 * (v // 4))
    for (t, v), cell in map_tv_to_coordinates(f"{MMA}.B").items():  # B is NxK
        assert cell == (t // 4, t % 4 * 2 + v % 2 + 8 * (v // 2))
    for (t, v), cell in map_tv_to_coordinates(f"MMA_Atom<{MMA}>{{}}.C").items():
        assert cell == (t // 4 + 8 * (v // 2), t % 4 * 2 + v % 2)


def test_wgmma_accumulator_matches_ptx_manual():
    coordinates = map_tv_to_coordinates(
        "SM90_64x24x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::K>.C"
    )
    assert len(coordinates) == 64 * 24
    for (t, v), cell in coordinates.items():
        assert cell == (t // 32 * 16 + t % 32 // 4 + v // 2 % 2 * 8, v // 4 * 8 + t % 4 * 2 + v % 2)


def test_tcgen05_shape_comes_from_template_arguments():
    text = "SM100_MMA_F16BF16_SS<half_t, half_t, float, 128, 256, UMMA::Major::K, UMMA::Major::K>"
    assert evaluate_result(f"{text}.B").value.tile == (256, 16)
    assert "an M of 64 or 128" in capture_layout_error("SM100_MMA_F16BF16_SS<100,256>").message
    assert "multiple of 16" in evaluate_result("SM100_MMA_F16BF16_TS<128,24>").warnings[0]


def test_tiled_mma_and_copy_layouts_match_cpp():
    mma = f"mma = make_tiled_mma({MMA}{{}}, Layout<Shape<_2,_2,_1>>{{}}, Tile<_32,_32,_16>{{}})\n"
    tiled_c = "((4,8,2,2),((2,2),(1,2))):((64,1,16,256),((32,8),(0,512)))"  # from C++ CuTe
    assert str(evaluate_result(mma + "mma.C").value) == tiled_c
    copy = mma + "copy = make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{}, mma)\n"
    assert map_tv_to_coordinates(copy + "copy.dst") == map_tv_to_coordinates(mma + "mma.A")
    # each lane addresses one 16-byte row
    for (t, v), cell in map_tv_to_coordinates(copy + "copy.src").items():
        assert cell == (t % 16 + t // 32 % 2 * 16, t % 32 // 16 * 8 + v)
    cpp = (
        "make_tiled_copy(Copy_Atom<UniversalCopy<uint128_t>, half_t>{}, "
        "Layout<Shape<_16,_8>,Stride<_8,_1>>{}, Layout<Shape<_1,_8>>{}).src"
    )
    assert map_tv_to_coordinates(cpp)[9, 3] == (1, 11)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (f"make_tiled_copy_B(SM75_U32x4_LDSM_N, {MMA})", "4 values per thread is not a multiple"),
        (f"make_tiled_mma({MMA}, (2,2,1), (16,32,16))", "M is 16"),
        ("make_copy_atom(SM80_CP_ASYNC_CACHEGLOBAL<uint32_t>, f16)", "not 32"),
        ("make_copy_atom(SM75_U16x8_LDSM_T, f32)", "too small"),
        (f"coalesce({MMA})", "choose .A or .B or .C"),
        ("SM80_1x1x1", "unknown atom"),
    ],
)
def test_invalid_atom_usage_raises(text, expected_message):
    assert expected_message in capture_layout_error(text).message


def test_atoms_report_supported_architectures():
    def list_capabilities(name):
        return [
            cc
            for cc in [(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)]
            if ATOMS[name].is_supported_on(cc)
        ]

    assert list_capabilities(MMA) == [(8, 0), (9, 0), (10, 0), (12, 0)]
    assert list_capabilities("SM90_64x64x16_F32F16F16_SS") == [(9, 0)]
    assert list_capabilities("SM100_MMA_TF32_SS") == [(10, 0)]
    assert list_capabilities("SM120_16x8x64_TN_VS") == [(12, 0)]
    assert list_capabilities("SM90_U32x4_STSM_N") == [(9, 0), (10, 0), (12, 0)]


@pytest.mark.parametrize(
    "case", json.loads((DATA_DIRECTORY / "atoms.json").read_text()), ids=lambda case: case["name"]
)
def test_atom_traits_match_cpp(case):
    atom = case["name"] if "A" in case else f"Copy_Atom<{case['name']}, uint1_t>"
    for operand in {"A", "B", "C", "src", "dst"} & case.keys():
        assert matches_cpp_layout(evaluate_layout(f"{atom}.{operand}"), case[operand])


def test_int8_wgmma_widths_match_cutlass():
    widths = [n for n in range(1, 300) if f"SM90_64x{n}x32_S32S8S8_SS_TN" in ATOMS]
    assert widths == [8, 16, 24, *range(32, 257, 16)]


K_MAJOR = "cute.nvgpu.OperandMajorMode.K"


@pytest.mark.parametrize(
    ("dsl", "cpp"),
    [
        ("cute.nvgpu.warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float32, (16, 8, 16))", MMA),
        ("MmaF16BF16Op(ab_dtype=BFloat16, acc_dtype=Float32, shape_mnk=(16,8,16))", MMA),
        ("cute.nvgpu.MmaUniversalOp(cutlass.Float32)", "UniversalFMA<float>"),
        (
            f"warpgroup.MmaF16BF16Op(Float16, Float32, (64,24,16), OperandSource.RMEM, {K_MAJOR}, "
            f"{K_MAJOR})",
            "SM90_64x24x16_F32F16F16_RS",
        ),
        (
            "tcgen05.MmaF16BF16Op(Float16, Float32, (256,64,16), tcgen05.CtaGroup.TWO, "
            f"tcgen05.OperandSource.SMEM, {K_MAJOR}, {K_MAJOR})",
            "SM100_MMA_F16BF16_2x1SM_SS<256,64>",
        ),
        ("make_copy_atom(warp.LdMatrix8x8x16bOp(True, 4), Float16)", "SM75_U16x8_LDSM_T"),
        ("make_copy_atom(StMatrix8x8x16bOp(num_matrices=2), Float16)", "SM90_U32x2_STSM_N"),
        (
            "make_copy_atom(cute.nvgpu.CopyUniversalOp(), Float16, num_bits_per_copy=64)",
            "UniversalCopy<uint64_t>",
        ),
        ("make_copy_atom(cute.nvgpu.CopyUniversalOp(), Float16)", "AutoVectorizingCopy"),
        (
            "make_copy_atom(cpasync.CopyG2SOp(cache_mode=cpasync.LoadCacheMode.GLOBAL), "
            "copy_internal_type=Float16, num_bits_per_copy=128)",
            "SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>",
        ),
        (
            "tcgen05.Ld16x256bOp(tcgen05.Repetition.x4, tcgen05.Pack.PACK_16b_IN_32b)",
            "SM100_TMEM_LOAD_16dp256b4x_16b",
        ),
        ("tcgen05.St32x32bOp(tcgen05.Repetition(8))", "SM100_TMEM_STORE_32dp32b8x"),
        ("tcgen05.Cp4x32x128bOp(tcgen05.CtaGroup.ONE)", "SM100_UTCCP_4x32dp128bit_1cta"),
    ],
)
def test_dsl_and_cpp_names_yield_same_atom(dsl, cpp):
    for operand in "ABC" if "Mma" in dsl else ("src", "dst"):
        assert matches_cpp_layout(
            evaluate_layout(f"atom = {dsl}\natom.{operand}"),
            evaluate_layout(f"{cpp}.{operand}").text,
        )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("warp.MmaF16BF16Op(Float16, Float32, (16,8,12))", "DSL"),
        ("MmaF16BF16Op(Float16, Float32, (64,8,16), 1, 2, 3)", "is ambiguous"),
        (
            "make_copy_atom(CopyG2SOp(LoadCacheMode.GLOBAL), f16, num_bits_per_copy=64)",
            "(128) bits",
        ),
        ("make_copy_atom(SM75_U32x4_LDSM_N, f16, num_bits_per_copy=64)", "does not apply"),
        ("SM90_64x40x32_S32S8S8_SS_TN", "unknown atom"),
        ("Copy_Atom<SM90_TMA_LOAD, half_t>", "expected a copy"),
    ],
)
def test_nonexistent_atom_raises(text, expected_message):
    assert expected_message in capture_layout_error(text).message
