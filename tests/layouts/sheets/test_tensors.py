"""Tests that the algebra preserves a value's pointer, tile and dynamic integers."""

import pytest

import layouts
from layouts.core.errors import LayoutError, MemorySpaceError
from layouts.core.layout import Layout
from layouts.core.operation import PreservedAttributes
from layouts.core.tensor import get_layout
from layouts.sheets.registry import OPERATION_REGISTRY
from layouts.sheets.sheet import Sheet
from tests.support.evaluation import capture_layout_error, evaluate_layout, evaluate_result

GMEM_TENSOR = "T = gmem_ptr[32b](0x1004) o (32,4):(4,1)\n"
MMA_ATOM = "m = SM80_16x8x16_F32F16F16F32_TN\n"
SMEM_TENSOR = "S = Sw<3,4,3>_smem_ptr[16b](0x7f0000000c80) o (8,64):(64,1)\n"
# For each operation that rearranges its operand's elements, the remaining arguments of a call on a
# 16x8 value X.
REARRANGING_ARGUMENTS = {
    "composition": "(16,8):(1,16)",
    **dict.fromkeys(
        [f"{grouping}_divide" for grouping in ("logical", "zipped", "tiled", "flat")], "(4,2)"
    ),
    **dict.fromkeys(["coalesce", "flatten", "filter", "filter_zeros", "append", "prepend"], ""),
    "group_modes": "0, 2",
    "select": "[1,0]",
    "dice": "(1,_)",
    "get": "[0]",
    "slice_": "(_,1)",
    "local_tile": "(4,2), (1,1)",
    "local_partition": "(2,2), 3",
    "one_to_one": "",
    "take": "0, 1",
    "replace": "2:1, 1",
    "with_shape": "(4,32)",
}


@pytest.mark.parametrize(
    "text",
    [
        "T",
        "T o (32,4):(1,32)",
        "composition(T, (32,4):(1,32))",
        "T.compose((32,4):(1,32))",
        "0 o T",
        "recast_layout(32,32,T)",
        "make_composed_layout(Sw<0,4,3>, 0, T)",
    ],
)
def test_pointer_alignment_survives_every_constructor(text):
    cost = layouts.inspect(f"{GMEM_TENSOR}coalescing({text}, f32)").report
    # Each lane's four floats start 4 bytes past a 16-byte boundary, so the loads are scalar.
    expected_sectors = sum(
        len({(0x1004 + 16 * thread + 4 * value) // 32 for thread in range(32)})
        for value in range(4)
    )
    assert (cost.sectors, cost.ideal) == (expected_sectors, 16)
    assert Sheet(f"{GMEM_TENSOR}check ideal(coalescing({text}, f32))").compute_result(1).has_failed


def test_argument_table_covers_rearranging_operations():
    preserving = {
        name
        for name, entry in OPERATION_REGISTRY.items()
        if entry.preserves is PreservedAttributes.ALL
    }
    excluded = {
        "make_composed_layout",
        "ideal",
        "legal",
        "local",
        "retile",
        "domain_offset",
        "tile_to_mma_shape",
    }
    assert preserving - set(REARRANGING_ARGUMENTS) == excluded


@pytest.mark.parametrize("name", REARRANGING_ARGUMENTS)
def test_rearranging_operation_preserves_pointer_and_tile(name):
    def apply_operation(operand):
        return evaluate_result(f"X = {operand}\n{name}(X, {REARRANGING_ARGUMENTS[name]})").value

    swizzled = "Sw<3,4,3>_smem_ptr[16b](0x7f0000000c80) o (16,8):(64,1)"
    tensor = apply_operation(swizzled)
    assert tensor.pointer == evaluate_result(swizzled).value.pointer
    assert tensor.mapping == get_layout(apply_operation(evaluate_layout(swizzled).text))
    assert apply_operation("make_tv((16,8):(8,1), (8,16))").tile == (8, 16)


@pytest.mark.parametrize("text", ["right_inverse(T)", "left_inverse(T)", "complement(T)"])
def test_inverse_and_complement_drop_pointer(text):
    assert type(evaluate_result(GMEM_TENSOR + text).value) is Layout


def test_product_preserves_pointer_and_warns_of_dropped_tile():
    assert evaluate_result(GMEM_TENSOR + "logical_product(T, 2)").value.pointer.address == 0x1004
    assert (
        "discards the tile shape"
        in evaluate_result(MMA_ATOM + "logical_product(m.A, 2)").warnings[0]
    )


@pytest.mark.parametrize("tv", ["m.A", "coalesce(m.A,(1,1))", "0 o m.A", "m.A.layout"])
def test_equivalent_tv_layouts_have_equal_cost(tv):
    cost = layouts.inspect(f"{MMA_ATOM}banks((64,64):(64,1), f16, {tv})").report
    assert cost.ways == 8  # the eight rows of a fragment are 128 bytes apart


@pytest.mark.parametrize(
    "text",
    [
        "banks(gmem_ptr[32b](0x1000) o 32:32, f32)",
        "banks(tmem_[32b](0x0000.0000) o 32:65536, f32)",
        "banks(tmem_ptr[32b](0x0000.0000) o 32:65536, f32)",
        "banks(coalesce(tensor<ptr<f32, gmem> o 32:32>), f32)",
        'banks(!cute.memref<f32, rmem, "32:1">, f32)',
        "banks(Tensor<0x7f00@gmem o 32:1>, f32)",
        "banks(make_tensor(make_gmem_ptr(p), 32:1), f32)",
        "banks(make_tensor(make_ptr(Float32, 0, cute.AddressSpace.gmem), 32:1), f32)",
        "banks(make_tensor<float>(32:1), f32)",
        "banks(UMMA::DescriptorIterator o 32:1, f32)",
        "tune(gmem_ptr[32b](0x1000) o (32,32):(32,1), f32, ld=32:1)",
        "coalescing(smem_ptr[32b](0x1000) o 32:1, f32)",
        "coalescing(GMMA::Layout_K_SW128_Atom<half_t>, f16)",
        "coalescing((16,16):(16,1), f16, make_tiled_copy_A(SM75_U32x4_LDSM_N, m))",
    ],
)
def test_mismatched_memory_space_raises(text):
    assert isinstance(capture_layout_error(MMA_ATOM + text), MemorySpaceError)


def test_generic_pointer_is_accepted_as_shared_or_global():
    for name in ("banks", "coalescing"):
        assert evaluate_result(f"{name}(ptr[32b](0x1000) o 32:1, f32)").report.status == "ideal"


def test_byte_swizzle_is_converted_once():
    assert evaluate_layout(SMEM_TENSOR + "S.layout") == Layout((8, 64), (64, 1))  # as in C++
    assert (
        "requires a swizzled layout"
        in capture_layout_error(SMEM_TENSOR + "as_bytes(S.layout, f16)").message
    )
    atom = "S = GMMA::Layout_K_SW128_Atom<half_t>\n"
    for text in (SMEM_TENSOR + "as_bytes(S, f16)", atom + "as_bytes(S.layout, f16)"):
        assert "already in 16-bit elements" in capture_layout_error(text).message
    reassembled = atom + "make_tensor(recast_ptr(p, S.inner, dtype=Float16), S.outer)"
    assert evaluate_layout(reassembled).table()[:, 0].tolist() == list(range(0, 8 * 72, 72))


def test_mismatched_element_widths_raise():
    assert "32-bit" in capture_layout_error(GMEM_TENSOR + "recast_layout(64, 16, T)").message
    assert (
        "16-bit"
        in capture_layout_error("smem_ptr[32b](0x0) o GMMA::Layout_K_SW128_Atom<half_t>").message
    )


@pytest.mark.parametrize("name", ["a", "strided_tile", "stride", "crd2idx_of_x"])
def test_variable_name_does_not_affect_value(name):
    assert layouts.evaluate(f"{name} = (4,8)") == Layout((4, 8), (1, 4))
    for strides in ("((4,8):(8,1)).stride", "make_stride(8,1)", "idx2crd(24, (16,2))"):
        assert layouts.evaluate(f"{name} = {strides}\n{name}") == (8, 1)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("(128,64):(64,1)", None),
        ("(_128,_64):(64,1)", "(128,64):(?,?)"),
        ("(?,64):(?,1)", "(?,64):(?,1)"),
        ("make_layout(make_shape(128, Int<64>{}))", "(?,64):(1,?)"),
        ("make_layout(make_shape(128, Int<64>{}), LayoutRight{})", "(?,64):(64,1)"),
        ("make_ordered_layout((4,?,2), (2,0,1))", "(4,?,2):(?,1,?)"),
        ("N = ?\n(N/2, 4):(8*N, 1)", "(?,4):(?,1)"),
        ("(Int<?>{}, 4):(4, 1)", None),
        # The patterns below are what the DSL prints for the operand (?,64):(?,1).
        ("zipped_divide((?,64):(?,1), (16,8))", "((16,8),(?,8)):((?,1),(?,8))"),
        ("local_tile((?,64):(?,1), (16,8), (1,_))", "(16,8,8):(?,1,8)"),
        ("slice_((?,64):(?,1), (_,3))", "(?):(?)"),
        ("select((?,64):(?,1), [1,0])", "(64,?):(1,?)"),
        ("get((?,64):(?,1), [0])", "?:?"),
        ("append((?,64):(?,1), 2:0)", "(?,64,2):(?,1,0)"),
        ("recast_layout(32, 16, (?,64):(?,1))", "(?,32):(?,1)"),
    ],
)
def test_dynamic_integers_are_tracked(text, pattern):
    inspection = layouts.inspect(text, {"?1": 128, "?2": 256})
    assert inspection.run_time == pattern
    assert {type(number) for leaf in inspection.value.leaves for number in leaf} == {int}


@pytest.mark.parametrize(
    "prelude",
    [
        "c = UniversalCopy<uint32_t>",
        "c = Copy_Atom<UniversalCopy<uint64_t>, uint16_t>",
        "n = sizeof(int)",
        "using Element = int32_t;",
        "t = make_tensor(make_gmem_ptr<int>(p), 4:1)",
    ],
)
def test_integer_element_type_is_not_dynamic_value(prelude):
    assert layouts.evaluate(f"{prelude}\n(?,2):(1,8)", {"?1": 5}).shape == (5, 2)
    assert not isinstance(Sheet(prelude).compute_outcome(0), LayoutError)


def test_each_integer_type_in_layout_is_distinct_dynamic_value():
    text = "using index_t = int64_t;\nLayout<Shape<_2,_2,_2>, Stride<index_t,_1,index_t>>"
    assert layouts.evaluate(text, {"?1": 8, "?2": 2}).stride == (8, 1, 2)
