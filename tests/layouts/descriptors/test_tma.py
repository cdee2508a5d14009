"""Tests of tensor maps, against the driver, a GPU, C++ CuTe and the DSL."""

import json
import random
import re

import numpy as np
import pytest

import layouts
from layouts.core.errors import HardwareRuleError
from layouts.formulas.declarations import format_cpp_declaration
from layouts.render.views.view_selection import ViewSettings, get_view_factories
from tests.generators.tiles import generate_tma_copy
from tests.oracles import cpp
from tests.oracles.cute_dsl import run_in_dsl
from tests.support.evaluation import (
    DATA_DIRECTORY,
    capture_layout_error,
    evaluate_layout,
    evaluate_result,
)

GMEM, SW128 = "(4096,4096):(4096,1)", "Sw<3,3,3> o"


def format_tensor_map_call(case):
    """Return the `tensor_map(...)` expression for the recorded `case`."""
    arguments = {
        key: tuple(value) if isinstance(value, list) else value for key, value in case.items()
    }
    keywords = (
        f"{key}={value}"
        for key, value in arguments.items()
        if key not in ("dtype", "accepted", "offsets")
    )
    return f"tensor_map({case['dtype']}, {', '.join(keywords)})"


def list_offsets(layout):
    """Return the offsets of `layout` in 1-D index order."""
    return layout.evaluate_at_index(np.arange(layout.size)).tolist()


def test_tensor_map_legality_matches_driver():
    for case in json.loads((DATA_DIRECTORY / "hopper-tensor-maps.json").read_text()):
        if case["accepted"]:
            assert evaluate_result(format_tensor_map_call(case)).report.legal
        else:
            assert isinstance(
                capture_layout_error(format_tensor_map_call(case)), HardwareRuleError
            ), case


def test_box_offsets_match_gpu():
    for case in json.loads((DATA_DIRECTORY / "hopper-tma-loads.json").read_text()):
        assert list_offsets(layouts.evaluate(format_tensor_map_call(case))) == case["offsets"], (
            format_tensor_map_call(case)
        )


@pytest.mark.parametrize(
    ("overrides", "argument"),
    [
        ({"strides": [200]}, "globalStrides[0]"),
        ({"strides": []}, "globalStrides"),
        ({"box": [128, 8]}, "boxDim[0]"),
        ({"box": [64, 257]}, "boxDim[1]"),
        ({"dims": [100, 0]}, "globalDim[1]"),
        ({"address": 8}, "globalAddress"),
        ({"element_strides": [1, 9]}, "elementStrides[1]"),
        ({"swizzle": 16}, "swizzle"),
        ({"at": 64}, "destination"),
    ],
)
def test_illegal_tensor_map_error_names_argument(overrides, argument):
    legal_case = {
        "dtype": "f16",
        "dims": [100, 20],
        "strides": [256],
        "box": [64, 8],
        "swizzle": 128,
    }
    assert capture_layout_error(format_tensor_map_call(legal_case | overrides)).rule == argument


def generate_copies(seed, count):
    """Return `count` random (global layout, shared tile, multicast CTA count) tuples."""
    rng = random.Random(seed)
    return [
        (*generate_tma_copy(rng, rng.choice([8, 16, 32, 64])), rng.choice([1, 1, 2]))
        for _ in range(count)
    ]


CPP_PRELUDE = """
#include <cuda.h>
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm90_tma.hpp>
using namespace cute;
extern "C" cudaError_t cudaDriverGetVersion(int* version) { *version = 99000; return cudaSuccess; }
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void*,
    const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*,
    CUtensorMapInterleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
    CUtensorMapFloatOOBfill) {
  for (int i = 0; i < rank; ++i) printf("%lu %lu %u ", dims[i], i ? strides[i - 1] : 0, box[i]);
  printf("%d\\n", swizzle);
  return CUDA_SUCCESS;
}
template <class T, int B, int Blocks, class G, class S> void show(G gmem, S plain) {
  auto smem = ComposedLayout<Swizzle<B, 4, 3>, smem_ptr_flag_bits<sizeof(T) * 8>, S>{};
  auto op = conditional_t<Blocks == 1, SM90_TMA_LOAD, SM90_TMA_LOAD_MULTICAST>{};
  auto tma = make_tma_copy(op, make_tensor(make_gmem_ptr((T*)nullptr), gmem), smem, Int<Blocks>{});
  auto part = tma.get_slice(Blocks - 1).partition_D(make_tensor(counting_iterator<int>(0), plain));
  for (int i = 0; i < size(part); i += 37) printf("%d ", part(i));
  printf("\\n");
}
"""


@pytest.mark.skipif(bool(cpp.CPP_SKIP_REASON), reason=cpp.CPP_SKIP_REASON)
@pytest.mark.slow
def test_tensor_map_arguments_match_cpp_cute():
    expected, calls = [], []
    for gmem, tile, cta_count in generate_copies(1, 14):
        op = "SM90_TMA_LOAD" + "_MULTICAST" * (cta_count > 1)
        tma_copy = (
            f"make_tma_copy({op}, gmem_ptr[{tile.bits}b](0) o {gmem}, {tile.layout}, {cta_count})"
        )
        if not evaluate_result(
            f"tma({gmem}, {tile.layout}, {tile.dtype}, multicast={cta_count})"
        ).has_failed:
            report = evaluate_result(tma_copy).report
            dimensions = zip(report.dims, (0, *report.strides), report.box, strict=True)
            expected.append(
                [*(number for dimension in dimensions for number in dimension), tile.swizzle]
            )
            partition = evaluate_layout(
                f"{tma_copy}.get_slice({cta_count - 1}).partition_D({tile.unswizzled_layout})"
            )
            expected.append(list_offsets(partition)[::37])
            declarations = format_cpp_declaration(gmem, "g") + format_cpp_declaration(
                tile.unswizzled_layout, "s"
            )
            calls.append(
                f"{{ {declarations}\nshow<uint{tile.bits}_t, {tile.swizzle}, {cta_count}>(g, s); }}"
            )
    flags = [
        "-D__CUDACC_VER_MAJOR__=12",
        "-D__CUDACC_VER_MINOR__=8",
        "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL",
    ]
    output = cpp.run_cpp(f"{CPP_PRELUDE}\nint main() {{ {' '.join(calls)} }}", *flags)
    assert len(calls) > 9
    assert [[*map(int, line.split())] for line in output.splitlines()] == expected


DSL_TEMPLATE = """
dtype = cutlass.Int{bits}
gmem = cute.make_tensor(cute.make_ptr(dtype, 0, cutlass.AddressSpace.gmem, assumed_align=128),
                        cute.make_layout({gmem.shape}, stride={gmem.stride}))
plain = cute.make_layout({plain.shape}, stride={plain.stride})
smem = cute.make_composed_layout(cute.make_swizzle({swizzle}, 4, 3), 0, plain)
op = cpasync.CopyBulkTensorTileG2SOp()
atom, coordinates = cpasync.make_tiled_tma_atom(
    op, gmem, smem, {plain.extents}, internal_type={unit})
tile = cute.group_modes(cute.local_tile(coordinates, {plain.extents}, (0,) * {gmem.rank}), 0, 2)
pointer = cute.make_ptr(dtype, 0, cutlass.AddressSpace.smem, assumed_align=128)
shared = cute.group_modes(cute.make_tensor(pointer, plain), 0, 2)
parts = cpasync.tma_partition(atom, 0, cute.make_layout(1), shared, tile)
answer = [str(atom._trait.value.type), str(coordinates.layout),
          *(str(part.layout) for part in parts)]
"""


def test_boxes_coordinates_and_partitions_match_dsl():
    cases = [
        (gmem, tile.unswizzled_layout, tile.swizzle, tile.bits, 0)
        for gmem, tile, _ in generate_copies(2, 40)
    ]
    large_gmem, make_layout = layouts.Layout((1024, 1024), (1024, 1)), layouts.Layout
    cases += [
        (large_gmem, make_layout((384, 64), (64, 1)), 3, 16, 0),
        (large_gmem, make_layout((16, 128), (128, 1)), 3, 16, 0),
        (large_gmem, make_layout((2, 512), (512, 1)), 0, 16, 0),
        (large_gmem, make_layout((64, 64), (64, 1)), 3, 16, 32),
        (make_layout((1024, 32), (32, 1)), make_layout((8, 32), (32, 1)), 0, 16, 0),
        (make_layout((1024, 32), (32, 1)), make_layout((16, 32), (32, 1)), 0, 8, 16),
        (make_layout(((8, 100), 64), ((64, 1024), 1)), make_layout((64, 64), (64, 1)), 3, 16, 0),
    ]
    sources = [
        DSL_TEMPLATE.format(
            gmem=gmem,
            plain=tile,
            swizzle=swizzle,
            bits=bits,
            unit=f"cutlass.Int{internal_bits}" if internal_bits else None,
        )
        for gmem, tile, swizzle, bits, internal_bits in cases
    ]
    for (gmem, tile, swizzle, bits, internal_bits), dsl_result in zip(
        cases, run_in_dsl(sources), strict=True
    ):
        text = f"""tma = make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(),
            gmem_ptr[{bits}b](0) o {gmem}, Sw<{swizzle},4,3> o smem_ptr[{bits}b](unset) o {tile},
            {tile.extents}{f", 1, i{internal_bits}" * bool(internal_bits)})
            tile = group_modes(local_tile(tma[1], {tile.extents}, {(0,) * gmem.rank}), 0, 2)
            parts = cpasync.tma_partition(tma[0], 0, 1:0, group_modes({tile}, 0, 2), tile)\n"""
        box = layouts.evaluate(re.search(r'gbasis = <"([^:]*)', dsl_result[0])[1]).extents
        assert evaluate_result(text + "tma[0]").report.box == box, text
        for expression, dsl_text in zip(
            ("tma[1]", "parts[0]", "parts[1]"), dsl_result[1:], strict=True
        ):
            actual, expected = evaluate_layout(text + expression), layouts.evaluate(dsl_text)
            indices = np.arange(0, expected.size, 1 if expected.size < 35_000 else 13)
            assert actual.modes[0].extents == expected.modes[0].extents or expression == "tma[1]", (
                text
            )
            assert (
                actual.evaluate_at_index(indices).T[: len(expected.evaluate_at_index(indices).T)]
                == expected.evaluate_at_index(indices).T
            ).all(), text


@pytest.mark.parametrize(
    ("gmem", "smem", "rule", "operand"),
    [
        (GMEM, "Sw<3,3,4> o (128,128):(128,1)", "swizzle", "smem"),
        (GMEM, f"{SW128} (128,32):(32,1)", "row", "smem"),
        (GMEM, "(64,64):(72,1)", "destination", "smem"),
        (GMEM, "(64,64):(1,64)", "major", "smem"),
        (GMEM, "(64,4):(4,1)", "row", None),
        (GMEM, "(64,64):(0,1)", "overlap", "smem"),
        (GMEM, "(512,256):(256,1)", "size", None),
        (GMEM, f"smem_ptr[16b](0x100) o {SW128} (64,64):(64,1)", "alignment", "smem"),
        ("(100,100):(100,1)", "(64,64):(64,1)", "global stride", "gmem"),
        (f"gmem_ptr[16b](0x1008) o {GMEM}", "(64,64):(64,1)", "globalAddress", None),
    ],
)
def test_illegal_copy_reports_rule_and_nearest_legal_layout(gmem, smem, rule, operand):
    report = evaluate_result(f"tma({gmem}, {smem}, f16)").report
    assert (report.legal, report.rule, report.nearest_for) == (False, rule, operand)
    assert evaluate_result(f"check legal(tma({gmem}, {smem}, f16))").has_failed
    if operand:
        fixed = {"gmem": gmem, "smem": smem, operand: report.nearest.text}
        assert not evaluate_result(
            "check legal(tma({gmem}, {smem}, f16))".format(**fixed)
        ).has_failed


def test_suggested_tile_order_needs_fewer_instructions():
    tile = "tile_to_shape(Layout_MN_SW128_Atom<half_t>, (128,64,3))"
    report = evaluate_result(f"tma((4096,4096):(1,4096), {tile}, f16)").report
    assert (report.instructions, report.stages, report.bytes) == (16, 3, 16384)
    better = evaluate_result(f"tma((4096,4096):(1,4096), {report.fewer.layout}, f16)").report
    assert (report.fewer.instructions, better.instructions, better.fewer) == (2, 2, None)


def test_cpp_make_tma_copy_rejects_oversized_box():
    assert evaluate_result(f"tma({GMEM}, {SW128} (512,64):(64,1), f16)").warnings
    tensor = f"gmem_ptr[16b](0) o {GMEM}"
    assert (
        capture_layout_error(
            f"make_tma_copy(SM90_TMA_LOAD, {tensor}, {SW128} (512,64):(64,1))"
        ).rule
        == "box"
    )


def test_boundary_tile_view_shows_boxes_and_fill():
    result = evaluate_result("tma((21,26):(32,1), (8,(8,2)):(8,(1,64)), f16)")
    rendered = get_view_factories(result, ViewSettings())["boxes"]().render_window(
        np.arange(8), np.arange(16)
    )
    filled = [[label.startswith("~") for label in row] for row in rendered.get_labels()]
    assert filled == [
        [16 + row >= 21 or 16 + column >= 26 for column in range(16)] for row in range(8)
    ]
    assert rendered.color_ids[0, 0] == rendered.color_ids[4, 7] != rendered.color_ids[0, 8]


@pytest.mark.parametrize(("extent", "is_legal"), [(64, True), (65, False)])
def test_4_bit_elements_require_even_extent(extent, is_legal):
    text = f"tma((8,{extent}):(128,1), (8,32):(32,1), e2m1)"
    assert evaluate_result(text).report.legal == is_legal
