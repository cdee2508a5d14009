"""Tests of generated constructors, which the real DSL and g++ must turn into the sheet's values."""

import json
from types import SimpleNamespace

import pytest

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.codegen.sheet_code import generate_statement_code
from layouts.core.errors import LayoutError
from layouts.sheets.sheet import Sheet
from tests.oracles import cpp
from tests.oracles.cute_dsl import run_in_dsl
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import evaluate_layout
from tests.support.generated_code import (
    CPP_PREAMBLE,
    assert_cpp_matches_sheets,
    assert_dsl_matches_sheets,
    generate_complete_code,
)

needs_cpp = pytest.mark.skipif(bool(cpp.CPP_SKIP_REASON), reason=cpp.CPP_SKIP_REASON)
WARP_SHEET = """
mma = make_tiled_mma(SM80_16x8x16_F32BF16BF16F32_TN, (2,2,1):(2,1,0), (32,(8,2,2):(1,16,8),16))
op = cpasync.CopyG2SOp(LoadCacheMode.GLOBAL)
fill = make_tiled_copy_tv(make_copy_atom(op, bf16, num_bits_per_copy=128), (16,8):(8,1), (1,8))
load = make_tiled_copy_B(warp.LdMatrix8x8x16bOp(True, 4), mma)
store = make_tiled_copy(Copy_Atom<UniversalCopy<uint32_t>, bf16>, mma.C)
"""
HOPPER_SHEET = """
major = OperandMajorMode.MN
mma = make_trivial_tiled_mma(f16, f16, major, OperandMajorMode.K, f32, (2,1,1), (64,8))
gA = gmem_ptr[16b](0) o (1000,512):(512,1)
sA = Sw<2,3,3> o (64,32,3):(32,1,2048)
load = tma(gA, sA, f16, multicast=2)
store = make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), gA, (8,32):(32,1), (8,32))
"""
BLACKWELL_SHEET = """
mma = make_tiled_mma(SM100_MMA_F16BF16_2x1SM_SS<half_t, half_t, float, 256, 64>)
gB = gmem_ptr[16b](0) o (1024,512):(512,1)
sB = make_smem_layout_b(mma, (256,64,64), f16, 2)
load = make_tma_atom_B_sm100(SM100_TMA_2SM_LOAD, gB, sB(_,_,_,0), (256,64,64), mma, (2,1,1,1))
unpartitioned = tma(gB, sB, f16, tile=(32,64))
read = make_tmem_copy(SM100_TMEM_LOAD_16dp256b1x, tmem_ptr[32b](0) o (128,16):(65536,1))
"""


def generate_code(text, language, units=None):
    sheet = Sheet(text)
    return generate_statement_code(
        sheet, sheet.find_result_index(), language, BLOCKING_CONTEXT, units
    )


def generate_template(architecture):
    arguments = ("--tile", "128,128,64", "--dtype", "f16", "--arch", architecture)
    return run_cli_in_process("template", "gemm", *arguments).stdout


def test_the_dsl_builds_the_atoms_of_a_hopper_sheet():
    texts = [WARP_SHEET, HOPPER_SHEET, *map(generate_template, ("sm_80", "sm_90a"))]
    assert_dsl_matches_sheets(texts, "sm_90a")


def test_the_dsl_builds_the_atoms_of_a_blackwell_sheet():
    assert_dsl_matches_sheets([BLACKWELL_SHEET, generate_template("sm_100a")], "sm_100a")


@needs_cpp
def test_cpp_builds_the_atoms_of_a_sheet():
    assert_cpp_matches_sheets([WARP_SHEET, HOPPER_SHEET])


def test_a_staged_layout_equals_the_one_that_the_dsl_helper_returns():
    """The narrowest tile has no swizzle, but kernels take its `.inner` too."""
    sources = [
        generate_code(f"make_smem_layout_a(LayoutEnum.ROW_MAJOR, {tile}, {name}, 3)", "dsl")
        + "\nfrom cutlass.utils import LayoutEnum, hopper_helpers\n"
        + f"helper = hopper_helpers.make_smem_layout_a(LayoutEnum.ROW_MAJOR, {tile}, {dtype}, 3)\n"
        + "answer = [str(layout), str(helper)]"
        for name, dtype in (("f16", "cutlass.Float16"), ("tf32", "cutlass.TFloat32"))
        for tile in ((128, 128, 64), (64, 64, 16), (64, 64, 8))
    ]
    for generated, expected in run_in_dsl(sources):
        assert generated == expected


@needs_cpp
def test_a_cpp_tensor_has_the_offsets_of_the_sheet_in_either_unit():
    text = "tile_to_shape(Layout_K_SW64_Atom<half_t>, (64,64))"
    blocks = (
        f"{{ {generate_code(text, 'cpp', units)} show_offsets<half_t>(layout); }}"
        for units in (None, "elements")
    )
    output = cpp.run_cpp(f"{CPP_PREAMBLE}int main() {{ {' '.join(blocks)} }}")
    layout = evaluate_layout(text)
    expected = "".join(f"{layout(index)}," for index in range(0, layout.size, 37))
    assert output.split() == [expected, expected]


@pytest.mark.parametrize(
    ("use", "units", "expected_swizzle"),
    [
        ("", None, "3, 3, 3"),
        ("banks(s, f16)", None, "3, 3, 3"),
        ("banks(s, f16)", "bytes", "3, 4, 3"),
        ("check legal(wgmma(s, f16))", None, "3, 4, 3"),
        ("tma((512,512):(512,1), tile_to_shape(s, (128,64)), f16)", None, "3, 4, 3"),
        ("wgmma(s, f16)", "elements", "3, 3, 3"),
    ],
)
def test_a_swizzle_has_the_units_of_its_use(use, units, expected_swizzle):
    sheet = Sheet(f"s = Sw<3,3,3> o (64,64):(64,1)\n{use}")
    code = generate_statement_code(sheet, 0, "dsl", BLOCKING_CONTEXT, units)
    assert f"layout = cute.make_composed_layout(cute.make_swizzle({expected_swizzle})" in code


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        (
            "SM100_MMA_F16BF16_SS<bf16, bf16, f32, 128, 64, UMMA::Major::MN, UMMA::Major::K>",
            "dsl",
            ["(cutlass.BFloat16, cutlass.Float32, (128, 64, 16)", "Mode.MN, cute.nvgpu.Operand"],
        ),
        ("SM120_16x8x32_TN<e5m2, e2m1, f32>", "cpp", ["<float_e5m2_t, float_e2m1_t, float>"]),
        ("SM120_16x8x32_TN", "cpp", ["<float_e4m3_t, float_e4m3_t, float>"]),
        (
            "SM90_64x24x16_F32F16F16_SS<Major::K, Major::MN, ScaleIn::Neg>",
            "cpp",
            ["<GMMA::Major::K, GMMA::Major::MN, GMMA::ScaleIn::Neg>", "EXTENDED_MMA_SHAPES"],
        ),
    ],
)
def test_arguments_that_change_no_layout_are_preserved(text, language, expected):
    code = generate_code(text, language)
    assert [part for part in expected if part not in code] == []


@pytest.mark.parametrize(
    ("text", "language", "message"),
    [
        ("make_tiled_mma(SM70_8x8x4_F32F16F16F32_NT)", "dsl", "SM70_8x8x4_F32F16F16F32_NT"),
        ("SM90_64x8x32_S32S8S8_SS_TN_SATURATE", "dsl", "SATURATE"),
        ("SM90_64x8x16_F32F16F16_SS<Major::K, Major::K, ScaleIn::Neg>", "dsl", "ScaleIn.Neg"),
        ("SM100_SU4_DU8x16_x1_LDSM_N", "dsl", "SM100_SU4_DU8x16_x1_LDSM_N"),
        ("make_copy_atom(cpasync.CopyG2SOp(), f16)", "cpp", "num_bits_per_copy"),
        ("make_copy_atom(CopyG2ROp(), f16, invariant=True)", "dsl", "invariant"),
        ("tma((512,512):(512,1), (64,32):(40,1), f16)", "dsl", "no constructor accepts"),
        ("tma((512,512):(512,1), (512,64):(64,1), f16)", "cpp", "does not split"),
    ],
)
def test_a_value_without_a_constructor_is_refused_by_name(text, language, message):
    with pytest.raises(LayoutError, match=message):
        generate_code(text, language)


def test_reserved_and_repeated_names_become_distinct_variables():
    code = generate_complete_code("cute = 4:1\nin = 8:1\nin = 2:1\nlast = in", "dsl")
    scope = {"cute": SimpleNamespace(make_layout=lambda shape, stride: shape)}
    exec(code, scope)
    assert [scope[name] for name in ("cute_", "in_", "in_2", "last")] == [4, 8, 2, 2]


def test_a_file_is_exported_whole_and_names_what_it_lacks(tmp_path):
    path = tmp_path / "tile.cute"
    path.write_text("n = 4\nvolta = SM70_8x8x4_F32F16F16F32_NT\ncost = banks(32:2, f32)\nrow = n:1")
    process = run_cli_in_process("code", path, "--lang", "dsl", "--set", "n=8", "--format", "json")
    fields = json.loads(process.stdout)
    assert (process.returncode, [*fields["errors"]]) == (1, ["volta"])
    assert "n = 8\n" in fields["code"] and "row = cute.make_layout(8, stride=1)" in fields["code"]
    assert "volta is not exported" in process.stderr and "no code: cost" in fields["code"]
    process = run_cli_in_process("code", path, "--lang", "dsl", "--last")
    assert process.stdout == "layout = cute.make_layout(4, stride=1)\n"


def test_pasted_code_with_a_branch_exports_its_atom():
    source = """constexpr int kWarps = 4;
    constexpr int kRows = kWarps > 2 ? 4 : 1;
    auto mma = make_tiled_mma(SM80_16x8x8_F16F16F16F16_TN{}, Layout<Shape<Int<kRows>,_1,_1>>{});"""
    code = run_cli_in_process("code", source, "--lang", "dsl").stdout
    assert code.startswith("tiled_mma = cute.make_tiled_mma(") and "(4, 1, 1)" in code
