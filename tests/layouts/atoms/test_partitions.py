"""Tests of per-thread partitions and masks, against C++ CuTe and the DSL."""

import json
import math
import os
from random import Random

import numpy as np
import pytest

import layouts
from layouts.core.tensor import get_layout
from layouts.hardware.transactions import count_cycles
from layouts.sheets.sheet import Sheet
from tests.generators import kernel_fragments
from tests.oracles.cpp import CPP_SKIP_REASON, run_cpp
from tests.oracles.cute_dsl import run_in_dsl
from tests.support.evaluation import (
    DATA_DIRECTORY,
    capture_layout_error,
    evaluate_layout,
    evaluate_result,
)
from tests.support.fault_injection import CORRUPTIONS, FaultInjectingEngine, evaluate_with_engine

CASES = json.loads((DATA_DIRECTORY / "partitions.json").read_text())
SEED = int(os.environ.get("SEED", 0))
CPP_PROGRAM = r"""
#define NDEBUG
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
using namespace cute;
template <class T> void dump(T const& r) {
  for_each(product_each(shape(r)), [](auto n) { printf("%%d ", int(n)); });
  printf("|");
  for (int i = 0; i < size(r); ++i) {
    if constexpr (is_tensor<T>::value) printf("%%ld ", long(&r(i)) / long(sizeof(r(i))));
    else printf("%%ld ", long(r(i)));
  }
  printf("\n");
}
int main() { %s }
"""


def evaluate_offsets(text):
    """Return the extents of the layout `text` and its offsets in 1-D index order."""
    layout = evaluate_layout(text)
    return list(layout.extents), layout.evaluate_at_index(np.arange(layout.size)).tolist()


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_partition_matches_recorded_cpp(case):
    assert evaluate_offsets(case["input"]) == (case["extents"], case["offsets"])
    assert not evaluate_result(case["input"]).broken_law


@pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
@pytest.mark.slow
def test_random_partitions_match_cpp():
    rng = Random(SEED)
    texts = ["\n".join(generator(rng)) for generator in kernel_fragments.FRAGMENT_GENERATORS * 4]
    output = run_cpp(CPP_PROGRAM % "\n".join(f"{{ {text}\ndump(r); }}" for text in texts), "-O0")
    for text, line in zip(texts, output.splitlines(), strict=True):
        extents, offsets = (list(map(int, part.split())) for part in line.split("|"))
        assert evaluate_offsets(text) == (extents, offsets), text
        assert not evaluate_result(text).broken_law, text


def generate_dsl_partition(rng):
    """Return random partitioning code that is valid both in the DSL and as a sheet."""
    atom_counts = (rng.choice([1, 2, 3, 4]), rng.choice([1, 2]), rng.choice([1, 1, 2]))
    tile = [
        n * count * rng.choice([1, 2]) for n, count in zip((16, 8, 16), atom_counts, strict=True)
    ]
    op = "warp.MmaF16BF16Op(cutlass.Float16, cutlass.Float32, (16, 8, 16))"
    lines = [f"tiled = cute.make_tiled_mma({op}, {atom_counts}, permutation_mnk={tuple(tile)})"]
    operand, thread_count = rng.choice("ABC"), 32 * math.prod(atom_counts)
    tile = [tile[axis] for axis in kernel_fragments.OPERAND_AXES[operand]]
    variant = rng.randrange(3)
    if variant == 1:
        op = f"warp.LdMatrix8x8x16bOp({rng.choice([True, False])}, {rng.choice([1, 2])})"
        lines.append(f"atom = cute.make_copy_atom({op}, cutlass.Float16)")
        lines.append(f"tiled = cute.make_tiled_copy_{operand}(atom, tiled)")
    elif variant == 2:
        rows, columns, vector_length = (
            rng.choice(choices) for choices in ([1, 5, 16], [2, 3, 8], [1, 4, 8])
        )
        op = "cute.nvgpu.CopyUniversalOp()"
        lines = [
            f"atom = cute.make_copy_atom({op}, cutlass.Float16, "
            f"num_bits_per_copy={16 * vector_length})",
            f"who = cute.make_ordered_layout(({rows}, {columns}), {rng.choice([(0, 1), (1, 0)])})",
            f"tiled = cute.make_tiled_copy_tv(atom, who, cute.make_layout((1, {vector_length})))",
        ]
        tile, thread_count = [rows, columns * vector_length], rows * columns
    m, n = (extent * rng.choice([1, 2, 3]) for extent in tile)
    strides = rng.choice([(n + 8, 1, 9999), (1, m, m * n)])
    lines.append(f"t = cute.make_tensor(0, cute.make_layout(({m}, {n}, 2), stride={strides}))")
    side = rng.choice("SD") if variant else operand
    return "\n".join(
        [*lines, f"r = tiled.get_slice({rng.randrange(thread_count)}).partition_{side}(t)"]
    )


def test_random_partitions_match_dsl():
    rng = Random(SEED)
    texts = [generate_dsl_partition(rng) for _ in range(int(os.environ.get("CASES", 40)))]
    dsl_results = run_in_dsl(
        [f"{text}\nanswer = [r.iterator, str(r.shape), str(r.stride)]" for text in texts]
    )
    for text, (offset, shape, stride) in zip(texts, dsl_results, strict=True):
        expected = layouts.Layout(eval(shape), eval(stride), offset=offset)
        assert evaluate_offsets(text) == (
            list(expected.extents),
            expected.evaluate_at_index(np.arange(expected.size)).tolist(),
        ), text
        assert not evaluate_result(text).broken_law, text


TILED_MMA = "mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, (2,2,1), (32,32,16))\n"
TILED_COPY = (
    "c = make_tiled_copy_tv(Copy_Atom<UniversalCopy<uint128_t>, f16>, (16,8):(8,1), (1,8))\n"
)


@pytest.mark.parametrize(
    ("line", "multiplicity_text"),
    [
        ("mma.get_slice(9).partition_C((64,64))", "once"),
        ("mma.get_slice(9).partition_A((64,64))", "twice"),
        (
            "make_tiled_copy_B(SM75_U32x2_LDSM_N, mma).get_slice(9).partition_S((64,64):(64,1))",
            "4 times",
        ),
        ("SM90_64x8x16_F32F16F16_SS.get_slice(9).partition_B((8,16))", "128 times"),
    ],
)
def test_partitions_cover_tensor_with_atom_multiplicity(line, multiplicity_text):
    result = evaluate_result(TILED_MMA + line)
    assert [law.law for law in result.laws if law.status == "holds"] == [
        f"the threads' partitions cover the tensor, each element {multiplicity_text}"
    ]
    sheet = Sheet(
        TILED_MMA + "\n".join(line.replace("(9)", f"({thread})") for thread in range(128))
    )
    partitions = [
        get_layout(sheet.compute_display_result(index).value)
        for index in range(sheet.find_result_index() - 127, sheet.find_result_index() + 1)
    ]
    offsets = [partition.evaluate_at_index(np.arange(partition.size)) for partition in partitions]
    multiplicity = {"once": 1, "twice": 2}.get(multiplicity_text) or int(
        multiplicity_text.split()[0]
    )
    assert set(np.bincount(np.ravel(offsets))) == {multiplicity}


@pytest.mark.parametrize("function", ["composition", "zipped_divide"])
@pytest.mark.parametrize(
    "line", ["mma.get_slice(9).partition_C((64,64))", "c.get_slice(9).partition_S((64,64):(64,1))"]
)
def test_corrupted_step_violates_partition_law(function, line):
    engine = FaultInjectingEngine(function, CORRUPTIONS["one stride off"])
    try:
        assert evaluate_with_engine(TILED_MMA + TILED_COPY + line, engine).broken_law
    except layouts.LayoutError:  # a later step may reject the corrupted layout
        assert engine.has_corrupted


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("mma.get_slice(128)", "its threads are 0 to 127"),
        ("c.get_thread_slice(-1)", "no thread -1"),
        ("SM70_8x8x4_F32F16F16F32_NT.get_slice(5)", "those of the layout"),
        ("mma.partition_A((32,32))", "call .get_slice(thread)"),
        ("mma.get_slice(0).partition_C(64:1)", "has 1 mode"),
        ("mma.get_slice(0).partition_S((32,32))", "expected a copy"),
        ("mma.make_fragment_A((32,32))", "needs a partitioned tensor"),
        ("make_tiled_copy(DefaultCopy, (16,8):(8,1), (1,8))", "outside the 8 elements"),
        ("nowhere.get_slice(0)", "nowhere"),
        ("c.get_slice(threadIdx.x)", "threadIdx.x"),
        ("tidx, _, _ = cute.arch.thread_idx()\nc.get_slice(tidx)", "threadIdx.x"),
        ("t = smem_ptr[16b](0) o Sw<3,3,3> o (8,64):(64,1)\nt(1,_).data()", "before slicing"),
        ("right_inverse(Sw<1,0,1> o (3,4):(4,1))", "not a swizzle over a layout"),
    ],
)
def test_invalid_partition_error_names_cause(line, expected_message):
    assert expected_message in str(capture_layout_error(TILED_MMA + TILED_COPY + line))


def test_vector_along_strided_mode_warns():
    assert (
        "64 apart"
        in evaluate_result(TILED_COPY + "c.get_slice(0).partition_S((64,64):(1,64))").warnings[0]
    )


def test_slice_equals_tensor_rebuilt_from_data_and_layout():
    for layout in (
        "(8,64,3):(64,1,512)",
        "Sw<3,3,3> o (8,64,3):(64,1,512)",
        "tile_to_shape(Layout_K_SW128_Atom<half_t>, (8,64,2))",
    ):
        text = f"s = make_tensor((half_t const*)p, {layout})(_,_,1)\n"
        assert evaluate_offsets(text + "make_tensor(s.data(), s.layout())") == evaluate_offsets(
            text + "s"
        )
        assert evaluate_layout(text + "s.layout()")(0) == 0


def test_owners_orders_values_as_partition_registers():
    elements = evaluate_result(TILED_MMA + "owners(mma.C, data=(128,128))").value.element_indices
    assert divmod(elements[37, 4], 128)[::-1] == (49, 2)
    for operand, data in zip("ABC", ["(64,64,2)", "(96,32)", "(64,96)"], strict=True):
        elements = evaluate_result(
            f"{TILED_MMA}owners(mma.{operand}, data={data})"
        ).value.element_indices
        assert (
            elements[101].tolist()
            == evaluate_offsets(f"{TILED_MMA}mma.get_slice(101).partition_{operand}({data})")[1]
        )


@pytest.mark.parametrize(
    "line", ["owners(mma.C, (128,128))", "owners(c.src, data=make_identity_tensor((128,128)))"]
)
def test_owners_repeats_tv_layout_over_data(line):
    ownership = evaluate_result(TILED_MMA + TILED_COPY + line).value
    assert ownership.extents == (128, 128) and set(ownership.owner_counts) == {1}


def test_atoms_along_k_share_accumulator():
    text = "m = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, (1,2,2), (16,32,32))\n"
    assert (
        evaluate_layout(text + "m.C").table()[70].tolist()
        == evaluate_offsets(text + "m.get_slice(70).partition_C((16,32))")[1]
    )
    assert (
        "different elements than partition_C"
        in evaluate_result(text + "m.get_layoutC_TV()").warnings[0]
    )


PREDICATED_COPY = (
    TILED_COPY
    + """t = c.get_slice(37)
g = gmem_ptr[16b](0) o (64,64):(4096,1)
p = elem_less(t.partition_S(make_identity_tensor((64,64))), (50,40))
"""
)


def test_mask_reports_registers_and_threads():
    report = layouts.inspect(PREDICATED_COPY + "p").report
    # Thread t owns columns 8*(t%8).. of the rows t//8, t//8 + 16, ...
    assert (report.masked, report.total) == (64 * 64 - 50 * 40, 64 * 64)
    assert report.wholly == tuple(t for t in range(128) if t % 8 >= 5)
    assert report.partly == tuple(t for t in range(16, 128) if t % 8 < 5)
    assert layouts.inspect(PREDICATED_COPY.replace("37", "36") + "p").report.registers == tuple(
        range(24, 32)
    )
    assert [
        evaluate_result(f"elem_less({coordinate}, (4,4))").value
        for coordinate in ("(3,3)", "(3,4)")
    ] == [1, 0]


@pytest.mark.parametrize(
    "line",
    [
        "coalescing(t.partition_S(g), f16, mask=p)",
        "coalescing(g, f16, c, mask=p)",
        "coalescing(g, f16, c, mask=elem_less(make_identity_tensor((64,64)), (50,40)))",
    ],
)
def test_masked_lanes_access_no_sector(line):
    assert layouts.inspect(PREDICATED_COPY + line).report.sectors == 50 * 3  # 80 bytes of each row


def test_partition_cost_includes_all_threads():
    text = TILED_MMA + "ld = make_tiled_copy_A(SM75_U32x4_LDSM_N, mma)\ns = (64,64,2):(64,1,4096)\n"
    text += "part = ld.get_slice(5).partition_S(s)\n"
    tensor_cost, partition_cost, stage_cost = (
        layouts.inspect(f"{text}banks({arguments})").report
        for arguments in ("s, f16, ld", "part, f16", "part(_,_,_,1), f16")
    )
    # Each of 4 warps issues 16 loads of 4 matrices, whose 8 rows map to the same banks.
    assert (tensor_cost.wavefronts, partition_cost.wavefronts, stage_cost.wavefronts) == (
        2048,
        2048,
        1024,
    )
    assert partition_cost.op == "ldmatrix.x4"


def test_banks_applies_mask():
    report = layouts.inspect(
        PREDICATED_COPY + "banks(t.partition_D((64,64):(64,1)), f16, mask=p)"
    ).report
    assert (report.op, report.wavefronts) == ("st", 50)  # one phase of 8 lanes for each row


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("coalescing(t.partition_S((50,64):(64,1)), f16)", "896 registers are outside"),
        ("coalescing(t.partition_S(g)(_,0,_), f16, mask=p)", "partitioned and sliced identically"),
        ("coalescing(recast<u32>(t.partition_S(g)), u32)", "recast or rebuilt"),
        ("coalescing((32,64):(64,1), f16, c, mask=p)", "the mask is for the shape"),
        ("elem_less(g, (50,40))", "identity tensor"),
    ],
)
def test_incompatible_mask_raises(line, expected_message):
    assert expected_message in capture_layout_error(PREDICATED_COPY + line).message


@pytest.mark.parametrize(
    ("line", "cycles"),  # measured on an H100 80GB HBM3
    [
        ("banks(t.partition_D((64,64):(64,1)), f16, mask=p)", 52),
        ("banks(t.partition_S((64,64):(72,1)), f16, mask=p)", 52),
        ("banks(m.partition_C((64,64):(64,1)), f32, mask=q, op=st)", 111),
        ("banks(m.partition_C((64,64):(1,68)), f32, mask=q)", 30),
    ],
)
def test_fully_masked_instruction_takes_zero_cycles(line, cycles):
    text = (
        "m = mma.get_slice(3)\nq = "
        "elem_less(m.partition_C(make_identity_tensor((64,64))), (37,22))\n"
    )
    access = layouts.inspect(TILED_MMA + PREDICATED_COPY + text + line).report.access
    assert (
        count_cycles(access.addresses, access.active_mask, access.op, access.width).sum() == cycles
    )


ACCUMULATOR = "tmem_ptr[32b](0) o (128,16):(65536,1)"


@pytest.mark.parametrize(
    "copy",
    [
        *(
            f"make_tmem_copy(SM100_TMEM_LOAD_{shape}{{}}, {ACCUMULATOR})"
            for shape in ("32dp32b2x", "32dp32b16x", "16dp256b1x", "16dp128b2x", "16dp64b4x")
        ),
        "make_tiled_copy_tv(Copy_Atom<UniversalCopy<uint64_t>, f32>, (16,4):(4,1), (1,2))",
        "make_tiled_copy_C(Copy_Atom<UniversalCopy<uint32_t>, f32>, make_tiled_mma("
        "SM80_16x8x16_F32F16F16F32_TN, (2,1,1), Tile<Layout<Shape<_16,_2>,Stride<_2,_1>>,_8,_16>))",
    ],
)
def test_owners_view_matches_thread_partitions(copy):
    owners = layouts.evaluate(f"owners(({copy}).dst)")
    row_count = owners.extents[0]
    for thread in (0, 1, 33, 63):
        partition = evaluate_layout(
            f"({copy}).get_slice({thread}).partition_D(make_tensor((128,16)))"
        )
        column, row = np.divmod(
            partition.evaluate_at_index(np.arange(owners.element_indices.shape[1])), 128
        )
        assert owners.element_indices[thread].tolist() == (row + row_count * column).tolist()
