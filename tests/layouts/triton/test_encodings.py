"""Tests of Triton layouts, against the bases recorded from Triton 3.9.

`make triton` generates more cases.
"""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

import layouts
from layouts import LayoutError
from layouts.core.errors import NoLayoutError
from layouts.core.linear_layout import LinearLayout
from layouts.core.swizzle import iter_swizzles
from layouts.render.text.code import generate_result_code
from layouts.sheets.log_import import convert_log_to_sheet
from layouts.sheets.sheet import Sheet
from tests.support.evaluation import (
    DATA_DIRECTORY,
    capture_layout_error,
    evaluate_layout,
    evaluate_result,
)

GLUON_CASES_PATH = Path(os.environ.get("TRITON_ANSWERS", DATA_DIRECTORY / "gluon.jsonl"))
GLUON_CASES = [json.loads(line) for line in GLUON_CASES_PATH.read_text().splitlines()]
TTGIR_CASES = json.loads((DATA_DIRECTORY / "triton.json").read_text())
BLOCKED = (
    "#ttg.blocked<{sizePerThread = [1, 8], threadsPerWarp = [4, 8], warpsPerCTA = [4, 1], "
    "order = [1, 0]}>"
)
MFMA = (
    "tensor<32x32xf32, #ttg.amd_mfma<{version = 3, warpsPerCTA = [1, 1], instrShape = [32, 32, 8],"
    " isTransposed = true}>>"
)
# A composition of two swizzles, which CuTe cannot represent.
DOUBLE_SWIZZLE = (
    "!ttg.memdesc<16x16xf16, #ttg.amd_rotating_shared<{vec = 2, perPhase = 1, maxPhase = 4, "
    "order = [1, 0]}>, #ttg.shared_memory>"
)
SWIZZLED = "#ttg.swizzled_shared<{vec = 8, perPhase = 1, maxPhase = 8, order = [1, 0]}>"


def compute_span(bases, shape):
    """Return the column-major index in `shape` of every XOR combination of `bases`."""
    indices = np.zeros(1, int)
    for basis in bases:
        indices = np.concatenate(
            [indices, indices ^ int(np.ravel_multi_index(basis, shape, order="F"))]
        )
    return indices


def matches_bases(case, layout):
    """Return whether `layout` is the mapping that the recorded bases of `case` define."""
    shape = case["shape"]
    if "lane" in case:
        threads = compute_span(case["lane"] + case["warp"], shape)
        return np.array_equal(
            layout.table(), threads[:, None] ^ compute_span(case["register"], shape)
        )
    indices = np.arange(np.prod(shape))
    offsets = layout.evaluate_at_index(indices)
    if "row" in case:
        lane, column = np.divmod(offsets, 1 << 17)  # offsets count f16 elements
        recovered = (
            compute_span(case["row"], shape)[lane] ^ compute_span(case["column"], shape)[column]
        )
    else:
        recovered = compute_span(case["offset"], shape)[offsets]
    return layout.extents == tuple(shape) and np.array_equal(recovered, indices)


def test_ttgir_types_match_recorded_bases():
    assert [
        case["input"]
        for case in TTGIR_CASES + GLUON_CASES
        if not matches_bases(case, layouts.evaluate(case["input"]))
    ] == []


def test_gluon_constructors_match_recorded_bases():
    assert len(GLUON_CASES) > 200
    for case in GLUON_CASES:
        assert matches_bases(
            case, layouts.evaluate(f"to_linear_layout({case['gluon']}, {case['shape']}, f16)")
        )


def test_generated_triton_code_matches_recorded_bases():
    """The code is read back by the parser, which the tests above verify against Triton."""
    for case in TTGIR_CASES + GLUON_CASES[::3]:
        if "row" not in case and "fp4Padded" not in case["input"] and np.prod(case["shape"]) > 1:
            code = generate_result_code(evaluate_result(case["input"]), "triton")
            constructor = code.splitlines()[-2]
            assert matches_bases(case, layouts.evaluate(code)), code
            constructor_sheet = f"{constructor}\nto_linear_layout(layout, {case['shape']})"
            assert matches_bases(case, layouts.evaluate(constructor_sheet)), code


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("SM80_16x8x16_F32F16F16F32_TN.C", "nvidia_mma<{versionMajor = 2"),
        ("SM80_16x8x16_F32F16F16F32_TN.A", "tensor<16x16xf16, #ttg."),
        ("make_layout_tv((16,8):(8,1), (1,8):(8,1))", BLOCKED),
        ("Sw<3,3,3> o (64,64):(64,1)", "swizzlingByteWidth = 128, transposed = false"),
        ("Sw<2,2,4> o (16,64):(64,1)", "vec = 4, perPhase = 1, maxPhase = 4, order = [1, 0]"),
        ("((2,2),(2,2)):((1,4),(2,8))", "offset = [[1, 0], [0, 1], [2, 0], [0, 2]]"),
    ],
)
def test_named_encoding_is_generated_when_applicable(text, encoding):
    assert encoding in generate_result_code(evaluate_result(text), "triton")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("(3,4):(4,1)", "powers of two"),
        ("(8,8):(9,1)", "not linear over GF(2)"),
        ("(8,8):(16,1)", "no gaps"),
        ("make_tv((8,2):(1,8), (4,4))", "whole warps"),
        ("make_tv((32,1):(1,0), (8,8))", "whole tensor"),
        ("4 o 4:1", "must map index 0 to 0"),
    ],
)
def test_layout_inexpressible_in_triton_raises(text, expected_message):
    with pytest.raises(
        NoLayoutError, match=expected_message.replace("(", r"\(").replace(")", r"\)")
    ):
        generate_result_code(evaluate_result(text), "triton")


def test_cute_layout_is_found_iff_representable():
    rng, representable_count = random.Random(0), 0
    for _ in range(150):
        bases = rng.sample([1, 2, 4, 8, 16], 5)
        for _ in range(rng.randint(1, 3)):
            bases[rng.randrange(5)] ^= 1 << rng.randrange(5)
        offsets = compute_span([(basis,) for basis in bases], (32,))
        bits = np.arange(32)[:, None] >> np.arange(5) & 1
        unswizzled = [offsets, *(swizzle(offsets) for swizzle in iter_swizzles(8))]
        exists = any(
            np.array_equal(candidate, bits @ candidate[[1, 2, 4, 8, 16]])
            for candidate in unswizzled
        )
        layout = LinearLayout((4, 8), (tuple(bases[:2]), tuple(bases[2:]))).layout
        assert (layout is not None) == exists, bases
        assert layout is None or np.array_equal(layout.evaluate_at_index(np.arange(32)), offsets)
        representable_count += exists
    assert 20 < representable_count < 130


def test_unrepresentable_layout_error_includes_witness():
    table = layouts.evaluate(DOUBLE_SWIZZLE).table()
    assert (table[1][0], table[4][0], table[5][0]) == (18, 66, 80)
    error = capture_layout_error(f"coalesce({DOUBLE_SWIZZLE})")
    assert (
        isinstance(error, NoLayoutError) and "(1, 0) maps to 18 and (4, 0) to 66" in error.message
    )


def test_owners_banks_and_tune_accept_linear_layouts():
    prelude = f"s = {DOUBLE_SWIZZLE}\n"
    bases = "[[0,1]], [[1,0],[2,0],[4,0],[8,0],[0,2]], [[1,4],[3,12]], []"
    prelude += f"tv = to_linear_layout(DistributedLinearLayout({bases}), (16,16))\n"
    offsets, tv = (layouts.evaluate(prelude + name) for name in ("s", "tv"))
    assert isinstance(offsets, LinearLayout) and isinstance(tv, LinearLayout)
    addresses = 2 * offsets.table().T.ravel()[tv.table()[:, 0]].reshape(-1, 32)
    wavefront_count = sum(
        layouts.wavefronts(warp_addresses.tolist(), width=4) for warp_addresses in addresses
    )
    assert evaluate_result(prelude + "banks(s, f16, tv)").report.wavefronts == wavefront_count > 4
    tuning = evaluate_result(prelude + "tune(s, f16, ld=tv)").report
    assert (tuning.given, tuning.wavefronts) == (wavefront_count, 4)
    assert layouts.evaluate(prelude + "owners(tv)").get_cell((1, 5)) == (32, 1)
    assert evaluate_result(prelude + "convert(tv, tv)").report.moves == "none"


@pytest.mark.parametrize(
    "call",
    [
        "banks((32,32):(32,1), f32, tv)",
        "banks(tv, f32)",
        "coalescing((32,32):(32,1), f32, tv)",
        "tune((32,32):(32,1), f32, ld=tv)",
        "banks((32,32):(32,1), f32, coalesce(tv, (1,1)))",
    ],
)
def test_cost_analysis_rejects_64_lane_warps(call):
    assert "64 lanes" in capture_layout_error(f"tv = {MFMA}\n{call}").message


@pytest.mark.parametrize(
    "text",
    [
        f"#b = {BLOCKED}\n#loc = loc(unknown)\ntensor<16x64xf16, #b>  # a remark",
        f"#b = {BLOCKED}\r\nx: tensor<16x64x!tt.ptr<f16>, #b>\r\n",
        "tensor<16x64xbf16,\n  " + BLOCKED.replace("], ", "],\n").replace("<{", "<{\n") + ">",
        f"tensor<16x64xf8E4M3FN, {BLOCKED}>".replace(" ", "").replace("ttg", "triton_gpu"),
        f"tensor<16x64xi1, {BLOCKED[:-2]}, CTAsPerCGA = [1, 1], CTASplitNum = [1, 1]}}>>",
        f"#b = {BLOCKED}\n  %0 = tt.load %p : tensor<16x64x!tt.ptr<f16>, #b> loc(#loc3)",
        "N = 8\nb = ttgl.BlockedLayout([1,N], [4,8], [4,1], order=[1,0])\ntensor<16x64xf16, #b>",
    ],
)
def test_encoding_syntax_variants_are_parsed(text):
    for variant in (text, convert_log_to_sheet(text)):
        assert str(layouts.evaluate(variant)) == "((8,16),8):((128,1),16)"


@pytest.mark.parametrize(
    "comment", ["#blocked is next", f"# {BLOCKED}", "#old tensor<4x4xf16, #b>", "#ttg.blocked is"]
)
def test_comment_is_not_parsed_as_attribute(comment):
    sheet = Sheet(f"a = 4:1 {comment}\n{comment if comment[1:4] != 'ttg' else ''}")
    assert [statement.source for statement in sheet.statements] == ["4:1"]


def test_stage_offsets_match_h100_shared_memory():
    """Each case is a dump of shared memory from a Triton kernel run on an H100."""
    indices = range(32)
    for case in json.loads((DATA_DIRECTORY / "h100-triton-buffers.json").read_text()):
        table, stage = layouts.evaluate(case["input"]), case["stage"]
        assert [table.get_cell((stage, 0, index)) for index in indices] == case["first_row"]
        assert [table.get_cell((stage, index, 0)) for index in indices] == case["first_column"]
        assert [table.get_cell((stage, index, index)) for index in indices] == case["diagonal"]


def test_staged_buffer_and_subview_share_base_layout():
    text = "!ttg.memdesc<{}xf16, {}, #ttg.shared_memory, mutable{}>"
    single, staged, subview = (
        evaluate_layout(text.format(shape, SWIZZLED, buffer))
        for shape, buffer in (("16x64", ""), ("3x16x64", ""), ("16x8", ", 3x16x64"))
    )
    assert staged(2, 5, 9) == 2 * 1024 + single(5, 9)
    assert np.array_equal(subview.table(), single.table()[:, :8])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("tensor<64x32xf16>", "TTIR"),
        (f"tensor<48x32xf16, {BLOCKED}>", "powers of two, not 48"),
        (f"tensor<64xf16, {BLOCKED}>", "has rank 1, expected 2"),
        (f"tensor<64x32xf16, {BLOCKED[:-2]}, CGALayout = [[1, 0]]}}>>", "cluster"),
        (f"tensor<64x32xf16, {BLOCKED[:-2]}, CTAsPerCGA = [2, 1]}}>>", "cluster"),
        (f"tensor<64x32xf16, {BLOCKED[:-2]}, novelty = 1}}>>", "unsupported field novelty"),
        (f"tensor<64x32xf16, {BLOCKED.replace('[1, 0]', '[1, 1]')}>", "not a permutation"),
        (f"!ttg.memdesc<64x32xf16, {BLOCKED}>", "requires a memory encoding"),
        (f"tensor<{1 << 40}x{1 << 40}xf16, {BLOCKED}>", "limit"),
        ("tensor<64x32xf16, #ttg.amd_wmma<{version = 2}>>", "unsupported Triton encoding amd_wmma"),
        ("tensor<64xf16, #ttg.slice<{dim = 0}>>", "requires parent"),
        ("to_linear_layout(NVMMASharedLayout(128, 16), (64,32))", "rows of 64"),
        ("to_linear_layout(SharedLinearLayout([[1,1],[1,1]]), (2,2))", "no offset"),
        (f"owners({BLOCKED}, (64,64))", "needs a tensor shape"),
    ],
)
def test_invalid_encoding_raises(text, expected_message):
    assert expected_message in capture_layout_error(text).message


def test_damaged_types_never_crash():
    rng, parsed_count = random.Random(0), 0
    replacements = [
        "0",
        "3",
        "-1",
        "[]",
        "[1]",
        "[[0]]",
        "true",
        "#x",
        "",
        "4096",
        ",",
        "<",
        "}",
        "None",
    ]
    for case in rng.choices(GLUON_CASES, k=int(os.environ.get("CASES", 400))):
        text = rng.choice([case["input"], case["gluon"]])
        position = rng.choice(
            [position for position, character in enumerate(text) if character in "0123456789[ "]
        )
        try:
            result = evaluate_result(
                text[:position]
                + rng.choice(replacements)
                + text[position + rng.choice([1, 1, 6]) :]
            )
            parsed_count += result.value.table(range(1), range(1)).size
        except LayoutError:
            pass
    assert parsed_count


@pytest.mark.filterwarnings("ignore:an encoding has no shape")
def test_legacy_nvmma_shared_takes_rank_from_cluster_fields():
    fields = "swizzlingByteWidth = 128, transposed = false, elementBitWidth = 16"
    cluster = "CTAsPerCGA = [1, 1, 1], CTASplitNum = [1, 1, 1], CTAOrder = [2, 1, 0]"
    old, new = (
        layouts.evaluate(f"#ttg.nvmma_shared<{{{fields}, {rank_fields}}}>")
        for rank_fields in (cluster, "rank = 3")
    )
    assert old.extents == new.extents == (1, 8, 64)
