"""Tests of matrix descriptors and CUTLASS selectors, against a GPU, C++ and the DSL."""

import itertools
import json
import random

import numpy as np
import pytest

import layouts
from layouts.core.errors import HardwareRuleError
from layouts.formulas.declarations import format_cpp_declaration
from layouts.render.views.view_selection import ViewSettings, get_view_factories
from tests.generators.tiles import generate_wgmma_operand
from tests.oracles import cpp
from tests.oracles.cute_dsl import run_in_dsl
from tests.support.evaluation import (
    DATA_DIRECTORY,
    capture_layout_error,
    evaluate_layout,
    evaluate_result,
)

needs_cpp = pytest.mark.skipif(bool(cpp.CPP_SKIP_REASON), reason=cpp.CPP_SKIP_REASON)
CPP_INCLUDES = """#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <device_launch_parameters.h>
void __syncthreads();
#include <cutlass/gemm/collective/builders/sm100_common.inl>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>
using namespace cute;
"""


def test_descriptor_offsets_match_gpu():
    for case in json.loads((DATA_DIRECTORY / "hopper-wgmma-reads.json").read_text()):
        text = f'wgmma_layout({case["descriptor"]}, f16, (64,16), major="{case["major"]}")'
        layout = layouts.evaluate(text)
        assert layout.table().tolist() == case["table"], text
        report = evaluate_result(f'wgmma({layout.text}, f16, "{case["major"]}")').report
        round_trip = text.replace(case["descriptor"], report.descriptors[0])
        assert layouts.evaluate(round_trip).table().tolist() == case["table"]


CPP_DESCRIPTOR_PRINTER = """
template <class T, int B, int M, int S, int IsK, int IsUmma, class L> void show(L plain) {
  using Swizzled = ComposedLayout<Swizzle<B, M, S>, smem_ptr_flag_bits<sizeof(T) * 8>, L>;
  auto smem = make_tensor(make_smem_ptr((T*)nullptr), Swizzled{});
  auto block = local_tile(smem, Shape<_64, Int<32 / sizeof(T)>>{}, make_coord(_0{}, _0{}));
  uint64_t word;
  if constexpr (IsUmma) word = UMMA::make_umma_desc<IsK ? UMMA::Major::K : UMMA::Major::MN>(block);
  else word = SM90::GMMA::make_gmma_desc<IsK ? GMMA::Major::K : GMMA::Major::MN>(block);
  printf("\\n= %#018lx\\n", word);
}
"""
SMEM_SELECTOR_CALLS = [
    f"{name}_smem_selector<{namespace}::Major::{major}, {dtype}, Int<{rows}>, Int<{k}>>()"
    for (name, namespace), major, (dtype, rows, k) in itertools.product(
        [("ss", "GMMA"), ("rs", "GMMA"), ("sm100", "UMMA")],
        ["K", "MN"],
        [("half_t", 96, 16), ("float", 64, 24), ("int8_t", 48, 128)],
    )
] + [
    "UMMA::tile_to_mma_shape(UMMA::Layout_MN_SW64_Atom<half_t>{}, "
    "Shape<Shape<_64,_16>,_2,_4,_3>{}, Step<_2,_1,_3>{})",
]
OP_SELECTOR_CALLS = [
    "ss_op_selector<half_t, half_t, float, Shape<_128, Int<80>, _64>>()",
    "rs_op_selector<bfloat16_t, bfloat16_t, float, Shape<_64, _192, _64>, "
    "GMMA::Major::K, GMMA::Major::MN>()",
    "ss_op_selector<int8_t, uint8_t, int32_t, Shape<_64, _512, _64>>()",
    "rs_op_selector<tfloat32_t, tfloat32_t, float, Shape<_64, _24, _64>>()",
]


@needs_cpp
@pytest.mark.slow
def test_descriptors_and_selected_atoms_match_cpp_cute():
    rng, descriptors, lines = random.Random(3), [], []
    configurations = [
        (8, 1, 0),
        (16, 1, 0),
        (16, 0, 0),
        (32, 1, 0),
        (8, 0, 1),
        (16, 0, 1),
        (32, 1, 1),
    ]
    operands = [
        (generate_wgmma_operand(rng, bits, major), is_umma)
        for bits, major, is_umma in configurations * 4
    ]
    cases = [
        (tile.unswizzled_layout, (tile.swizzle, 4, 3), tile.bits, tile.major, is_umma)
        for tile, is_umma in operands
    ]
    cases.append((layouts.Layout(((32, 2), (4, 4)), ((1, 128), (32, 256))), (2, 5, 2), 32, 0, 1))
    for layout, swizzle, bits, major, is_umma in cases:
        tensor = "Sw<{},{},{}> o ".format(*swizzle) + f"smem_ptr[{bits}b](unset) o {layout}"
        report = evaluate_result(
            f'wgmma({tensor}, u{bits}, rows=64, arch="sm_{90 + 10 * is_umma}")'
        ).report
        descriptors.append(report.descriptors[0])
        template_arguments = ", ".join(map(str, (*swizzle, major, is_umma)))
        lines.append(
            f"{{ {format_cpp_declaration(layout, 's')}\n"
            f"show<uint{bits}_t, {template_arguments}>(s); }}"
        )
    lines += [f'printf("= "); print({call}); printf("\\n");' for call in SMEM_SELECTOR_CALLS]
    lines += [
        f'printf("= "); print(MMA_Atom<decltype(GMMA::{call})>::LayoutA_TV{{}}); printf("\\n= ");'
        f'print(MMA_Atom<decltype(GMMA::{call})>::LayoutC_TV{{}}); printf("\\n");'
        for call in OP_SELECTOR_CALLS
    ]
    lines.append(
        'printf("= "); print(cutlass::detail::Sm1xxBlockScaledConfig<16>::tile_atom_to_shape_SFA('
        'make_shape(200, 8, 160, 2))); printf("\\n");'
    )
    main = f"using namespace cutlass::gemm::collective::detail;\nint main() {{ {' '.join(lines)} }}"
    output_lines = cpp.run_cpp(
        CPP_INCLUDES + CPP_DESCRIPTOR_PRINTER + main,
        "-fpermissive",
        "-ffunction-sections",
        "-Wl,--gc-sections",
    ).splitlines()
    cpp_results = [line[2:] for line in output_lines if line.startswith("= ")]
    assert cpp_results[: len(descriptors)] == descriptors
    expressions = [
        *SMEM_SELECTOR_CALLS,
        *(f"{call}.{operand}" for call in OP_SELECTOR_CALLS for operand in "AC"),
    ]
    expressions.append("tile_atom_to_shape_SF((200,160,2), 16)")
    for text, cpp_result in zip(expressions, cpp_results[len(descriptors) :], strict=True):
        assert not evaluate_result(f"check {text} == {cpp_result}").has_failed, text


def test_extended_mma_shapes_require_flag():
    default, extended = (
        f"ss_op_selector(f16, f16, f32, (64,80,16){flag})" for flag in ("", ", extended=1")
    )
    assert layouts.inspect(f"{default}.C").tile == (64, 16) and evaluate_result(default).warnings
    assert layouts.inspect(f"{extended}.C").tile == (64, 80)


DSL_HELPER_CALLS = [
    "sm90_utils.make_smem_layout_a(LayoutEnum.COL_MAJOR, (128,64,32), cutlass.Float16, 2)",
    "sm90_utils.make_smem_layout_b(LayoutEnum.ROW_MAJOR, (128,64,32), cutlass.Int8, 2)",
    "sm90_utils.make_smem_layout_epi(cutlass.Float32, LayoutEnum.COL_MAJOR, (64,32), 2)",
    "sm100_utils.make_smem_layout_epi(cutlass.Float32, LayoutEnum.COL_MAJOR, (64,32), 2)",
    *(
        f"sm100_utils.make_smem_layout_{operand}("
        "sm100_utils.make_trivial_tiled_mma(cutlass.Float16, "
        "cutlass.Float16, OperandMajorMode.K, OperandMajorMode.MN, cutlass.Float32, "
        "tcgen05.CtaGroup.TWO, (256,128)), (256,128,64), cutlass.Float16, 2)"
        for operand in "ab"
    ),
]


def test_smem_layout_helpers_match_dsl():
    prelude = """from cutlass.utils import LayoutEnum, hopper_helpers as sm90_utils
from cutlass.utils import blackwell_helpers as sm100_utils
from cutlass.cute.nvgpu import OperandMajorMode\n"""
    dsl_results = run_in_dsl(
        [f"{prelude}answer = str({call})" for call in DSL_HELPER_CALLS], "sm_100a"
    )
    for text, expected in zip(DSL_HELPER_CALLS, dsl_results, strict=True):
        actual = evaluate_result(text).value
        assert evaluate_layout(f"as_bytes({expected}, {actual.pointer.dtype})") == actual.mapping, (
            text
        )


@pytest.mark.parametrize(
    ("arguments", "rule", "has_nearest"),
    [
        ("(128,128):(131,1), bf16", "pitch", True),
        ("(128,64):(64,1), f16", "pitch", True),
        ("Sw<3,3,3> o (128,32):(32,1), f16", "pitch", True),
        ("Sw<3,3,4> o (128,128):(128,1), f16", "swizzle", True),
        ("Sw<3,4,3> o (128,64):(1,128), e4m3", "major", True),
        ('Sw<3,3,3> o (64,64):(64,1), f16, "MN"', "contiguity", True),
        ("((8,2,4),(8,2)):((8,64,256),(1,128)), f16", "spacing", True),
        ("((8,8),(8,2)):((8,68),(1,1024)), f16", "SBO", True),
        ("((8,8),(8,2,2)):((8,64),(1,512,1028)), f16", "start", True),
        ("Sw<3,3,3> o (64,24):(64,1), f16", "shape", False),
        ('Sw<3,2,3> o (32,8):(1,32), f32, arch="sm_100"', "swizzle", True),
    ],
)
def test_illegal_operand_reports_rule(arguments, rule, has_nearest):
    result = evaluate_result(f"wgmma({arguments})")
    assert (result.report.rule, bool(result.report.nearest)) == (rule, has_nearest)
    assert evaluate_result(f"check legal(wgmma({arguments}))").has_failed
    if has_nearest:
        other_arguments = arguments[arguments.rindex("),") + 1 :]
        assert evaluate_result(f"wgmma({result.report.nearest.text}{other_arguments})").report.legal


def test_bit_63_is_valid_in_descriptor_but_not_in_layout():
    text = "word = 0x8000002000010000\nwgmma_layout(word + 2, f16, (8,16))"
    assert layouts.evaluate(text).table()[2].tolist() == [*range(88, 96), *range(80, 88)]
    assert "signed 64-bit range" in capture_layout_error("0x8000002000010000:1").message
    assert "bit 15" in capture_layout_error("wgmma_layout(0x8000, f16, (64,16))").message


def test_descriptor_fragment_checks_atom_major_mode():
    text = """mma = make_tiled_mma(SM90_64x64x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::MN>)
        tile = tile_to_shape(Layout_K_SW128_Atom<half_t>, (64,64))
        mma.get_slice(0).partition_fragment_{}(tile)"""
    assert len(evaluate_result(text.format("A")).report.descriptors) == 4
    assert isinstance(capture_layout_error(text.format("B")), HardwareRuleError)


def test_tensor_memory_view_is_lanes_by_columns():
    mma = "SM100_MMA_F16BF16_SS<64,72>"
    result = evaluate_result(f"tmem(partition_fragment_C({mma}, (64,72)))")
    assert (result.report.columns, result.report.allocate) == (72, 128)
    assert result.report.lanes == tuple(lane for lane in range(128) if lane % 32 < 16)
    view = get_view_factories(result, ViewSettings())["tmem"]()
    # Row 17 of the accumulator is in lane 33, the second lane of warp 1.
    assert view.render_window(np.array([16, 33]), np.array([2])).get_labels() == [
        ["·"],
        [f"({17 + 2 * 64},0,0)"],
    ]
    assert evaluate_result("tmem((128,513):(65536,1), f32)").report.rule == "columns"
    assert evaluate_result("tmem((129,8):(131072,1), f16)").report.rule == "lanes"


@pytest.mark.parametrize(
    ("dtype", "row_length", "is_legal"), [("f32", 32, True), ("f16", 64, False), ("u8", 128, False)]
)
def test_32_byte_atom_swizzle_requires_32_bit_elements(dtype, row_length, is_legal):
    shape = f"(({row_length},{128 // row_length}),32)"
    tile = f"smem_ptr[{1024 // row_length}b](0) o {shape}:((1,{32 * row_length}),{row_length})"
    text = f'wgmma(Sw<2,5,2>_{tile}, {dtype}, "MN", arch="sm_100")'
    assert evaluate_result(text).report.legal == is_legal


@pytest.mark.parametrize(("arch", "is_legal"), [("sm_100", False), ("sm_107", True)])
def test_capacity_limits_depend_on_architecture(arch, is_legal):
    tile = "Sw<3,3,3> o (128,64,18):(64,1,8192)"  # 288 KB
    assert evaluate_result(f'wgmma({tile}, f16, arch="{arch}")').report.legal == is_legal
    assert evaluate_result(f'tmem((128,544):(65536,1), f32, "{arch}")').report.legal == is_legal
