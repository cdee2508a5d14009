"""Tests of each input format, against layouts recorded from C++ CuTe and the DSL."""

import json
import random

import pytest

from layouts import LayoutError
from layouts.core.errors import DslMissingError, UnknownValueError
from layouts.core.tensor import get_layout
from layouts.sheets.sheet import Sheet
from tests.oracles import brute_force
from tests.support.evaluation import (
    DATA_DIRECTORY,
    capture_layout_error,
    evaluate_layout,
    evaluate_notes,
    evaluate_result,
)

CASES = json.loads((DATA_DIRECTORY / "expressions.json").read_text(encoding="utf-8"))
TILE = "(8,64):(64,1)"
CPP_TILE = (
    "cute::Layout<cute::tuple<cute::C<8>, cute::C<64> >, cute::tuple<cute::C<64>, cute::_1> >"
)
CPP_SWIZZLED = f"decltype(composition(Swizzle<3,3,3>{{}}, {CPP_TILE}{{}}))"
BYTE_SWIZZLED = [0, 72, 144, 216, 288, 360, 432, 504]
ELEMENT_SWIZZLED = [0, 64, 144, 208, 288, 352, 432, 496]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["input"])
def test_expression_matches_recorded_layout(case):
    try:
        result = evaluate_result(case["input"])
    except LayoutError as error:
        if case["layout"] is not None or isinstance(error, DslMissingError):
            raise
        return
    assert bool(result.broken_law) == (case["layout"] is None)
    if case["layout"]:
        assert str(result.value).replace(" ", "") == case["layout"]
    if "offset" in case:
        assert get_layout(result.value).offset == case["offset"]
    if "table" in case:
        assert result.value.table().tolist() == case["table"]


INPUTS_BY_LAYOUT = {
    "(4,8):(8,1)": [
        "(_4,8):(_8,_1)",
        "(4, 8) : (8, 1)",
        "tAgA : gmem_ptr[16b](0x55..) o (_4,_8):(_8,_1):",
        "ptr[32b]((nil)) o (_4,_8):(_8,_1)",
        "gmem_subptr[4b](0x55...0) o (_4,_8):(_8,_1)",
        "tmem_[32b](0x0000.0000) o (_4,_8):(_8,_1)",
        "raw_ptr_32b(0x56..) o (4,8):(_8,1):",
        "smem_sparse<2>_ptr[16b](unset) o (4,8):(8,1)",
        "gmem_[16b] o (4,8):(8,1)",
        "UMMA::DescriptorIterator o (_4,_8):(_8,_1)",
        "// sA = (_4,_8):(_8,_1)  // (MMA,MMA_M",
        "gmem_ptr[16b](0x7f00) o\n   (_4,_8):(_8,_1)",
        "gmem_ptr[16b](0x7f00)\n o (_4,_8):(_8,_1)",
        "(4,8):\n(8,1)",
        "(4,\n8):(8,\n1)",
        "x = {}(_4,_8):(_8,_1)",
        "_4,_8):(_8,_1)",
        "\x1b[1;31m(4,8)\x1b[0m:(8,1)",
        "\ufeffA\t=\t(4,\u00a08):(8,1)\r\n",
        "Layout&lt;Shape&lt;_4,_8&gt;,Stride&lt;_8,_1&gt;&gt;",
        "using X = cute::Layout<Shape <_4, _8>,\n    Stride<_8, _1>>;",
        "using X =\n    Layout<Shape<_4,  // M\n                 _8>, // N\n Stride<_8,_1>>;",
        "static constexpr auto x = Layout< Shape<_4,/*N*/_8>, Stride<_8,_1> >{};  // tile",
        "using X = decltype(make_layout(Shape<_4,_8>{}, GenRowMajor{}));",
        "auto x = make_layout(make_shape(_4{},8), make_stride(C<8>{}, Int<1>()));",
        "Layout<Shape<Int<2*2>,Int<(64>>3)>>, Stride<Int<1<<3>,_1>>",
        "N = 32\nfd = 2\nLayout<Shape<_4,Int<N/fd/2>>,LayoutRight>",
        "make_tensor(make_gmem_ptr(A), make_shape(4,8), make_stride(8,1))",
        "cute::Layout<cute::tuple<cute::C<4U>, cute::C<8L> >, cute::tuple<cute::_8, cute::_1>>",
        "cute::Tensor<cute::ArrayEngine<float, 8UL>, Layout<Shape<_4,_8>,Stride<_8,_1>>>",
        "cute::Tensor<cute::ViewEngine<const float *>, Layout<Shape<_4,_8>,Stride<_8,_1>>>",
        "a.cu:9:3: error: \u2018const struct cute::Layout<cute::tuple<cute::C<4>, cute::C<8> >, "
        "cute::tuple<cute::C<8>, cute::C<1> > >\u2019 has no member named \u2018x\u2019",
        'a.cu(9): error: class "cute::Layout<cute::tuple<cute::_4, cute::_8>, '
        'cute::tuple<cute::_8, cute::_1>>" has no member "x"\n    t.x;\n      ^\n\n'
        '1 error detected in the compilation of "a.cu".',
        "note: [with Shape = cute::tuple<cute::C<4>, cute::C<8> >; "
        "Stride = cute::tuple<cute::C<8>, cute::C<1> >]",
        "tensor<ptr<bf16, gmem, align<16>> o (4,8):(8,1)>",
        "raw_ptr(0x7f00: i16, generic, align<1024>) o (4,8):(8,1) = \n  ( 0, 1, 2 )",
        "raw_ptr(0x7f00: i16, generic, align<1024>) o (4,8):(8,1) = ( 0, 1, 2 )",
        "tensor(raw_ptr(0x7f: i32, generic, align<4>) o (4,8):(8,1), data=\n"
        "       [[ 0.5,  1, ],\n        [ 2,  3, ]])",
        "FakeTensor<Float16, (4, 8), (8, 1)>",
        "Tensor<0x7f00@gmem o (4,8):(8,1)>",
        '%0 = cute.make_layout() : !cute.layout<"(4,8):(8,1)">',
        '!cute.memref<f16, gmem, "(4,8):(8,1)">',
        "sA: cute.Layout = cute.make_layout(shape=(4,8), stride=(8,1))",
        "self.sA = cute.make_layout(\n    (4, 8),\n    stride=(8, 1),\n)",
        "Layout((4, 8),(8, 1))",
        "torch.Size([4, 8]) (8, 1)",
        "torch.Size([4, 8]), (8, 1)",
        "torch.Size([4, 8]) with (8, 1)",
        "torch.Size([4, 8]):(8, 1)",
        "(torch.Size([4, 8]), (8, 1))",
        "torch.Size([4, 8])\n(8, 1)",
        "q: shape=torch.Size([4, 8]), stride=(8, 1)",
        "shape: (4, 8)\nstride: (8, 1)",
        "size=(4, 8), stride=(8, 1)",
        "shape=(4, 8) strides=(16, 2) dtype=float16",
        "M = 4\nN = 16\n(M, N/2): (N//2, 1)",
        "((2+2), 8):((4*2), 1)",
        "[12:30:45] thread 0 has (4,8):(8,1) now\nDone.",
        "(_4,_8):(_8,_1)\n      0    1\n    +----+----+\n 0  |  0 |  1 |\n    +----+----+\n",
        "ptr[32b](0x10) o (_4,_8):(_8,_1):\n  0.00e+00  1.00e+00\n  8  9\n",
        "```\n(4,8):(8,1)\n```",
        "auto a = make_layout(make_shape(_4{},\n // _2{},\n 8  // K\n), LayoutRight{});",
        "using A = Layout<Shape<_4,_8>,LayoutRight>;\n// using A = Layout<_2>;\ndecltype(A{})",
        "int N = 8;\n/*\nint N = 32;\n*/\n(4,N):(N,1)",
        'a = (4,8):(8,1)\n"""\na = (2,2):(1,2)\n"""\na',
        "auto sA = make_layout(make_shape(4,8), LayoutRight{});\n// (128,64)",
        "constexpr int N = 16\n    / 2;\n(4,N):(N,1)",
        "constexpr int N = 2 <<  // pad\n    2;\n(4,N):(N,1)",
        "N = 16 /\n  2\n(4,N):(N,1)",
        ">>> x.shape\ntorch.Size([4, 8])\n>>> x.stride()\n(8, 1)",
        "stride: (8, 1)\nshape: (4, 8)",
        "(4,8):(8,1)\nTime: 12:30",
        "sA: (4,8):(8,1)\ngrid: (2,2,1)",
        "[rank0]: sA = (_4,_8):(_8,_1)",
        "[INFO] (_4,_8):(_8,_1)",
        "tCrA(_,_,0): (4,8):(8,1)",
        "Out[3]: (4,8):(8,1)",
        "sA.layout(): (4,8):(8,1)",
        "kernel.cu:42: sA: (4,8):(8,1)",
        "INFO:root:layout: (4,8):(8,1)",
        "Tensor<ViewEngine<gmem_ptr<signed char*> >, Layout<Shape<_4,_8>,LayoutRight>> const&",
        "a.cu:9:1: note: candidate 'void f(cute::Layout<Shape, Stride>) [with Shape = "
        "cute::tuple<cute::C<4>, cute::C<8> >; Stride = cute::tuple<cute::C<8>, cute::C<1> >]'",
        "print_layout(Layout<Shape<_4,Int<16/sizeof(half_t)>>, LayoutRight>{});",
    ],
    "8:1": ["_8:_1", "Layout<_8>", "8", "(8:1)", "N = 8\nN:1", "ThrID: _8:_1", "N = 8\nN : 1"],
    "(8):(1)": ["(_8):(_1)", "(8,):(1,)", "cute.make_layout((8,))", "(2*4):(1)"],
    "16 o (4,8):(8,1)": ["torch.Size([4, 8]) (8, 1) storage_offset=16"],
    "(4,8):(-1,4)": ["(_4,_8):(_-1,_4)", "(4,8):(\u22121,4)"],
    "(4,1,8):(1,0,4)": ["(4,1,8)", "Layout<Shape<_4,_1,_8>>"],
    "((2,3),8):((24,8),1)": ["make_layout(make_shape(make_shape(2,3),8), LayoutRight{})"],
    "(4,4):(1,4)": ["make_layout(make_shape(Int<4>{}, (Int<8>{}, Int<4>{})))"],
    "(2,3,4):(12,1,3)": ["make_ordered_layout(Shape<_2,_3,_4>{}, Step<_2,_0,_1>{})"],
    "(4,2):(1,8)": ["make_layout(4:1, 2:8)", "cute.make_layout((4:1, 2:8))"],
    "(4,2):(1,4)": ["tensor_value<vector<8xf32> o (4, 2)>"],
    "42 o (4,8):(1,4)": ["counting_iter(42) o (_4,_8):(_1,_4)", "tensor<42 o (4,8):(1,4)>"],
    "(2,3):(1@1@0,5@1)": [
        "(_2,_3):(_1@1@0,_5@1)",
        "make_layout(Shape<_2,_3>{}, make_stride(E<0,1>{}, 5*E<1>{}))",
        "Layout<Shape<_2,_3>, tuple<ScaledBasis<C<1>, 0, 1>, ScaledBasis<C<5>, 1>>>",
        "cute.make_layout((2,3), stride=(cute.E([0,1]), cute.ScaledBasis(5,1)))",
    ],
    "(256,0) o (4,8):(1@0,1@1)": [
        "ArithTuple(256,_0) o (_4,_8):(_1@0,_1@1)",
        "tensor<(256,0) o (4,8):(1@0,1@1)>",
        '!cute.coord_tensor<"(256,0)", "(4,8):(1@0,1@1)">',
        "cute::Tensor<cute::ViewEngine<cute::ArithmeticTupleIterator<cute::ArithmeticTuple<"
        "cute::C<256>, cute::C<0>>>>, Layout<Shape<_4,_8>, tuple<E<0>, E<1>>>>",
    ],
    f"Sw<3,3,3> o 288 o {TILE}": [
        f"Sw<3,3,3> o M_0|(288&304)=288 o {TILE}",
        "ComposedLayout(Swizzle(3, 3, 3), Layout((8, 64), (64, 1)), offset=288)",
        f"cute.make_composed_layout(cute.make_swizzle(3,3,3), 288, {TILE})",
    ],
    "((8,16),8):((128,1),16)": [
        "((16, 64), ((8,16),8):((128,1),16))",
        "!cute.tiled_copy<!cute_nvgpu.atom.universal_copy<f16, 128 b>, "
        'layout_copy_tv = <"((8,16),8):((128,1),16)">, tiler_mn = <"[16:1;64:1]">>',
    ],
    "(4,3,2):(1,4,12)": [
        "(6,4):(4,1) \u2218 (4,3,2):(6,1,3)",
        "A = (6,4):(4,1)\nB = (4,3,2):(6,1,3)\nA o B",
        "compose((6,4):(4,1), (4,3,2):(6,1,3))",
        "error: unable to compute the following composition: '!cute.layout<\"(6,4):(4,1)\">' o "
        "'!cute.layout<\"(4,3,2):(6,1,3)\">'",
    ],
    "((2,5),(3,4)):((5,1),(10,30))": ["(2,5) : (5,1) x (3,4) : (1,3)"],
    "(4,8,2):(2,8,64)": [
        "composition((8,8,4), make_tile(Layout<_4,_2>{}, _, _2{}))",
        "composition((8,8,4), (_4:_2,_,_2))",
        "composition((8,8,4), <4:2, _, 2>)",
        'composition((8,8,4), !cute.tile<"[4:2;_;2]">)',
        "cute.composition(cute.make_layout((8,8,4)), (cute.make_layout(4, stride=2), None, 2))",
    ],
    "(4,4):(4,1)": ["recast_layout<half_t, float>((4,8):(8,1))"],
    "8 o (8):(1)": [
        "A = (4,8):(8,1)\nA(1,_)",
        "A = (4,8):(8,1)\nA[1,None]",
        "slice(make_coord(1,_), (4,8):(8,1))",
    ],
    "Sw<2,3,2> o 0 o (32,4):(1,32)": ["UMMA::Layout_MN_SW128_32B_Atom<float>"],
    "Sw<2,3,2> o 0 o (32,8):(1,32)": [
        "tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.MN_SW128_32B, cutlass.Float32)"
    ],
    "Sw<2,3,3> o 0 o (8,32):(32,1)": ["GMMA::Layout_K_SW64_Atom<half_t>{}"],
    "(8,8):(8,1)": ["GMMA::Layout_K_INTER_Atom<cutlass::bfloat16_t>"],
    "Sw<3,3,3> o 0 o (64,8):(1,64)": ["T = f16\nGMMA::Layout_MN_SW128_Atom<T>"],
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [(text, layout) for layout, texts in INPUTS_BY_LAYOUT.items() for text in texts],
)
def test_input_format_parses_to_layout(text, expected):
    result = evaluate_result(text)
    assert get_layout(result.value).text == expected
    assert not result.broken_law


@pytest.mark.parametrize(
    ("text", "expected_column"),
    [
        (f"Sw<3,3,3> o _0 o {TILE}", BYTE_SWIZZLED),
        (f"smem_ptr[16b](0x7f00) o Sw<3,3,3> o _0 o {TILE}", BYTE_SWIZZLED),
        (f"smem_ptr[16b](0x7f00) o Sw<3,4,3> o _0 o {TILE}", ELEMENT_SWIZZLED),
        (f"Sw<3,4,3> o smem_ptr[16b](unset) o {TILE}", BYTE_SWIZZLED),
        (f"Sw<3,4,3>_smem_ptr[16b](0x..c00) o {TILE}", BYTE_SWIZZLED),
        (
            f"Sw<3,4,3>_smem_ptr[16b](0x7f0000000c80) o {TILE}",
            [8, 80, 152, 224, 296, 368, 440, 448],
        ),
        (f"Sw<3,4,3>_smem_ptr[16b](SMEM_ADDR_A) o {TILE}", BYTE_SWIZZLED),
        (f"S<3,4,3> o 0 o {TILE}", ELEMENT_SWIZZLED),
        (f"as_bytes(S<3,4,3> o 0 o {TILE}, f16)", BYTE_SWIZZLED),
        (f"tensor<ptr<i16, generic, align<1024>> o S<3,4,3> o 0 o {TILE}>", ELEMENT_SWIZZLED),
        (f"tensor<ptr<i16, generic, align<1024>, S<3,4,3>> o {TILE}>", BYTE_SWIZZLED),
        (f'!cute.memref<f16, smem, align<1024>, S<3,4,3>, "{TILE}">', BYTE_SWIZZLED),
        (f'!cute.memref<f16, smem, align<1024>, "S<3,4,3> o 0 o {TILE}">', ELEMENT_SWIZZLED),
        (f'!cute.composed_layout<"S<3,4,3> o 0 o {TILE}">', ELEMENT_SWIZZLED),
        (f"SW_3_3_3 o 0 o {TILE}", BYTE_SWIZZLED),
        (f"(Swizzle(3, 3, 3)) o ({TILE})", BYTE_SWIZZLED),
        ("ComposedLayout(Swizzle(3,3,3),0,Layout((8, 64),(64, 1)))", BYTE_SWIZZLED),
        (f"cute::ComposedLayout<cute::Swizzle<3, 4, 3>, cute::C<0>, {CPP_TILE}>", ELEMENT_SWIZZLED),
        (
            f"cute::ComposedLayout<Swizzle<3,4,3>, cute::smem_ptr_flag_bits<16>, {CPP_TILE}>",
            BYTE_SWIZZLED,
        ),
        (
            "cute::Tensor<cute::ViewEngine<cute::swizzle_ptr<cute::Swizzle<3, 4, 3>, "
            f"cute::smem_ptr<cutlass::half_t *>>>, {CPP_TILE}>",
            BYTE_SWIZZLED,
        ),
        (
            "cute.make_tensor(cute.recast_ptr(p, cute.make_swizzle(3,4,3), "
            f"dtype=cutlass.Float16), {TILE})",
            BYTE_SWIZZLED,
        ),
        ("GMMA::Layout_K_SW128_Atom<half_t>", BYTE_SWIZZLED),
        (f"make_tensor(make_smem_ptr<half_t>(p, Swizzle<3,4,3>{{}}), {TILE})", BYTE_SWIZZLED),
        (
            f"Tensor<swizzle_ptr<Swizzle<3,4,3>, smem_ptr<short unsigned int*>>, {CPP_TILE}>",
            BYTE_SWIZZLED,
        ),
        (f"typedef {CPP_SWIZZLED} A;", BYTE_SWIZZLED),
        (f"struct K {{ using A = {CPP_SWIZZLED}; }};", BYTE_SWIZZLED),
        (
            f"a.cu:12:9: error: bad\n   12 |   using A = {CPP_SWIZZLED};\n      |     ^",
            BYTE_SWIZZLED,
        ),
        (f"Sw<3,3,3> o _0 o  // swizzle\n\n{TILE}", BYTE_SWIZZLED),
        (f"Sw<3,3,3> o _0\no\n{TILE}", BYTE_SWIZZLED),
        (f"result is Swizzle(3,3,3) o 0 o {TILE}", BYTE_SWIZZLED),
        (f"the layout is (Swizzle(3, 3, 3)) o ({TILE})", BYTE_SWIZZLED),
    ],
)
def test_swizzle_unit_follows_input_format(text, expected_column):
    assert evaluate_layout(text).table()[:, 0].tolist() == expected_column


@pytest.mark.parametrize(("bits", "base"), [(1, 7), (4, 5), (8, 4), (16, 3), (32, 2)])
def test_byte_swizzle_notes_element_equivalent(bits, base):
    text = f"Sw<3,4,3> o smem_ptr[{bits}b](unset) o (8,1024):(1024,1)"
    assert evaluate_layout(text).swizzle.base == base
    assert (
        f"Sw<3,4,3> acts on byte addresses; on {bits}-bit elements it equals Sw<3,{base},3>"
        in evaluate_notes(text)
    )


def test_only_hardware_swizzle_without_pointer_is_ambiguous():
    assert evaluate_result(f"S<3,4,3> o 0 o {TILE}").is_ambiguous
    assert evaluate_result(f"A = S<2,5,2> o 0 o {TILE}\ncoalesce(A)").is_ambiguous
    for text in (
        f"S<3,3,3> o 0 o {TILE}",
        f"as_bytes(S<3,4,3> o 0 o {TILE}, f16)",
        f"tensor<ptr<f16, smem, align<1024>> o S<3,4,3> o 0 o {TILE}>",
        f"tensor<ptr<f16, smem, align<1024>, S<3,4,3>> o {TILE}>",
        f"composition(Swizzle<3,4,3>{{}}, {TILE})",
    ):
        assert evaluate_result(text).warnings == []


def test_nested_basis_strides_yield_nested_coordinates():
    layout = evaluate_result("(_2,_3):(_1@1@0,_1@0@1)").value
    assert layout(1, 2) == ((0, 1), (2,))
    assert layout.table().tolist()[1][2] == [[0, 1], [2]]


def format_tree(tree, rng, opener, closer, format_leaf):
    """Format the nested tuple `tree` with `opener`, `closer` and random whitespace."""
    if not isinstance(tree, tuple):
        return format_leaf(tree)
    whitespace = rng.choice(["", " ", "  ", "\n    "])
    return (
        opener
        + f",{whitespace}".join(
            format_tree(child, rng, opener, closer, format_leaf) for child in tree
        )
        + closer
    )


def test_random_layouts_parse_in_every_notation():
    rng = random.Random(1)
    notations = [
        ("(", ")", "_{}", "{}:{}"),
        ("(", ",)", "{}", "cute.make_layout({}, stride={})"),
        ("cute::tuple<", " >", "cute::C<{}>", "cute::Layout<{}, {} >"),
        ("Shape<", ">", "Int<{}>", "Layout<{},{}>{{}}"),
        ("make_shape(", ")", "Int<{}>{{}}", "make_layout({}, {})"),
        ("(", ")", "{}", "tensor<ptr<f32, gmem> o {}:{}>"),
        ("(", ")", "{}", '!cute.layout<"{}:{}">'),
    ]
    wrappers = ["{}", "tCrA: {}", "auto x = {};", "// {}", "{}  // (M,N)", "A = {}\n\n# end"]
    for _ in range(400):
        layout = brute_force.generate_layout(rng, strides=range(-30, 300))
        opener, closer, leaf, template = rng.choice(notations)
        parts = (format_tree(tree, rng, opener, closer, leaf.format) for tree in layout)
        text = rng.choice(wrappers).format(template.format(*parts))
        value = evaluate_layout(text)
        assert (value.shape, value.stride) == layout, text


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("(?,4):(?{i64},1)", {"?1": 3, "?2": 9}, "(3,4):(9,1)"),
        ("A = ?:1\n(A.shape,?{div=8}):(1,64)", {"?1": 3, "?2": 16}, "(3,16):(1,64)"),
        ("Layout<Shape<Int<kTileK>,_2>>", {"kTileK": 5}, "(5,2):(1,5)"),
        ("(m,n):(n,1)", {"m": 2, "n": 5}, "(2,5):(5,1)"),
        (
            "cute::Layout<cute::tuple<cute::C<4>, int>, cute::tuple<long unsigned int, cute::_1> >",
            {"?1": 7, "?2": 9},
            "(4,7):(9,1)",
        ),
        ("Tensor<ArrayEngine<int, 8>, Layout<int64_t, size_t>>", {"?1": 8, "?2": 2}, "8:2"),
        ('!cute.layout<"(4,?):(?{i64 div=16},1)">', {"?1": 2, "?2": 32}, "(4,2):(32,1)"),
        ("tensor<(?,0) o (4,8):(1@0,1@1)>", {"?1": 5}, "(5,0) o (4,8):(1@0,1@1)"),
    ],
)
def test_unknown_values_are_reported_and_overridable(text, overrides, expected):
    error = capture_layout_error(text)
    assert isinstance(error, UnknownValueError)
    assert {unknown.name for unknown in error.unknowns} == set(overrides)
    assert evaluate_layout(text, **overrides).text == expected


def test_divisibility_constraint_is_enforced():
    with pytest.raises(LayoutError, match="multiple of 8"):
        evaluate_result("?{div=8}:1", **{"?1": 12})


@pytest.mark.parametrize(
    ("text", "position", "expected_message"),
    [
        ("(4,8):(1,4,2)", (1, 1), "not congruent"),
        ("(4,0):(1,4)", (1, 1), "extent of 0"),
        ("a = 4:1\nb = (4,8:(1,4)", (2, 5), "unclosed"),
        ("(4,8):(8,1))", (1, 12), "unmatched"),
        ("(4,kTileK):(1,4)", (1, 4), "kTileK"),
        ("(4,8):", (1, 7), "unexpected end of expression"),
        ("(4,8):(8,1) junk", (1, 13), "'junk'"),
        ("(4,8):(8,1) (2,2)", (1, 13), "operator"),
        ("Sw<3,3,3> (8,64):(64,1)", (1, 1), "Sw takes 3 arguments"),
        ("Swz<3,3,3> o (8,64):(64,1)", (1, 1), "unknown name Swz"),
        ("the layout odd_thing o (8,64):(64,1)", (1, 24), "longer expression"),
        ("compositon((4,4):(1,4), 2:1)", (1, 1), "did you mean composition?"),
        ("composition(\n(4,4):(1,4),\n2:1", (1, 12), "unclosed"),
        ("sA: (4,4):(1,4)\nsB: (4,8):(8,", (2, 11), "unclosed"),
        ("a = 4:1\nb = oops", (2, 5), "oops"),
        ("a = 4:1\nb = two words", (2, 9), "'words'"),
        ("a = (4,0)\nb = 4:1\nc = a:(1,4)", (3, 5), "extent of 0"),
        ("N = 8\nN *= 2\n(4,N):(N,1)", (3, 4), "assignments are unsupported"),
        ("M, N = (4, 8)\n(2,N)", (2, 4), "assignments are unsupported"),
        ("#if 1\nint N = 32;\n#else\nint N = 64;\n#endif\n(8,N)", (6, 4), "after the condition"),
        ("N = 8\nif x:\n    N = 16\n(4,N)", (4, 4), "after the condition"),
        ("Sw<3,3,3>\n(8,64):(64,1)", (2, 1), "not joined"),
        ("Sw<3,4,3>_\nsmem_ptr[16b](0x400) o (8,64):(64,1)", (1, 10), "'_'"),
        ("we use wrap(tag, Layout<_8>{}) here", (1, 18), "longer expression"),
        ("make_tensor(make_smem_ptr(p, Swizzle<3,4,3>{}), 64:1)", (1, 1), "needs an element type"),
        ("(4.5,8)", (1, 4), "not '5'"),
        ("(010,8)", (1, 2), "octal"),
        ("torch.Size([4, 8])", (1, 1), "needs its strides"),
        ("x[/2]", (1, 3), "'/'"),
        ("(4,4):(2**62,2**62)", (1, 1), "signed 64-bit"),
        ("(2**2**40,1)", (1, 3), "signed 64-bit"),
        ("9" * 5000, (1, 1), "signed 64-bit"),
        ("(" * 65 + "4" + ")" * 65, (1, 65), "nesting limit of 64"),
        ("-" * 5000 + "4", (1, 1), "nesting limit of 64"),
        ("(" + "1," * 9000 + ")", (1, 1), "16,384 characters"),
        ("Sw<1,0,1> o Sw<1,1,1> o 8:1", (1, 1), "one swizzle"),
        ("Sw<3,0,3> o smem_ptr[16b](unset) o 64:1", (1, 1), "split a 16-bit element"),
        ("__import__('os').system('true')", (1, 1), "unknown name"),
    ],
)
def test_invalid_input_error_has_position(text, position, expected_message):
    error = capture_layout_error(text)
    assert (error.position.line, error.position.column) == position
    assert expected_message and expected_message in error.message


def test_nesting_at_depth_limit_is_parsed():
    assert evaluate_result("(" * 64 + "4" + ",)" * 64).value.size == 4


CPP_DUMPS = """TiledCopy
  Tiler_MN:       (_16,_64)
  TiledLayout_TV: ((_8,_16),_8):((_128,_1),_16)
Copy_Atom
  ThrID:        _1:_0
  ValLayoutSrc: (_1,_8):(_0,_1)
  ValueType:    16b
ThrMMA
  Thr VMNK: (5,0,0,_0)
TiledMMA
  ThrLayoutVMNK:  (_32,_2,_2,_1):(_1,_32,_64,_0)
  PermutationMNK: (_,_,_)
MMA_Atom
  ThrID:      _32:_1
  Shape_MNK:  (_16,_8,_16)
  LayoutB_TV: ((_4,_8),(_2,_2)):((_16,_1),(_8,_64))
"""
DSL_DUMPS = """Tiled Copy
  Tiler MN:        (16:1,64:1)
  TV Layout tiled: ((8,16),8):((128,1),16)
Copy Atom
  ThrID:           1:0
  TV Layout Src:   (1,8):(0,1)
  Value type:      f16
Tiled MMA
  Thr Layout VMNK: (32,2,2,1):(1,32,64,0)
  Permutation MNK: (32:1,32:1,16:1)
MMA Atom
  ThrID:           32:1
  Shape MNK:       (16,8,16)
  TV Layout B:     ((4,8),(2,2)):((16,1),(8,64))
"""


def evaluate_statements(text):
    """Return (name, result) for each statement of `text` that is not log noise."""
    sheet = Sheet(text)
    indices = [index for index in range(len(sheet.statements)) if not sheet.is_noise(index)]
    return [(sheet.statements[index].name, sheet.compute_result(index)) for index in indices]


@pytest.mark.parametrize(
    "dump", [CPP_DUMPS, DSL_DUMPS, "".join(f"[rank0]: {line}\n" for line in CPP_DUMPS.splitlines())]
)
def test_atom_dump_yields_each_layout_with_tile(dump):
    layouts = [
        (str(result.value), getattr(result.value, "tile", None))
        for _, result in evaluate_statements(dump)
        if get_layout(result.value)
    ]
    assert layouts == [
        ("((8,16),8):((128,1),16)", (16, 64)),
        ("1:0", None),
        ("(1,8):(0,1)", None),
        ("(32,2,2,1):(1,32,64,0)", None),
        ("32:1", None),
        ("((4,8),(2,2)):((16,1),(8,64))", (8, 16)),
    ]


def test_compiler_argument_list_yields_each_layout():
    error = f"argument types are: (const cute::Layout<cute::_8, cute::_2>, int, {CPP_TILE})"
    assert [str(result.value) for _, result in evaluate_statements(error)] == ["8:2", TILE]


def test_log_yields_only_layouts():
    log = """$ ./gemm --m 128 (debug
    Using device 0: NVIDIA H100 (SM90, 132 SMs)
    gemm.cu:12:5: warning: unused variable 'x' :(
    mA : gmem_ptr[16b](0x7f00) o (128,64):(64,_1)
    12:30:45 [rank 0] sA = (_4,_8):(_8,_1), sB = _8:_2
    tAsA: Sw<3,3,3> o _0 o (_8,_64):(_64,_1) tBsB: (_2,_2):(_1,_2)
    time = 3.2 ms
    PASSED
    """
    assert [(name, str(result.value)) for name, result in evaluate_statements(log)] == [
        ("mA", "(128,64):(64,1)"),
        ("sA", "(4,8):(8,1)"),
        ("sB", "8:2"),
        ("tAsA", "Sw<3,3,3> o 0 o (8,64):(64,1)"),
        ("tBsB", "(2,2):(1,2)"),
    ]
    assert str(evaluate_result(log).value) == "(2,2):(1,2)"
