"""Atoms from users' specializations of MMA_Traits and Copy_Traits, and legacy value layouts."""

import functools
import json
import re

import pytest

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.atoms.atom import MmaAtom
from layouts.atoms.registry import ATOMS
from layouts.core.tensor import get_layout
from layouts.frontend.program_scan import ProgramScan
from layouts.frontend.scan_result import ScanOptions
from layouts.frontend.snippets import convert_paste
from layouts.sheets.sheet import Sheet
from layouts.sheets.sheet_export import format_as_sheet
from tests.oracles.cpp import CPP_SKIP_REASON, CUTLASS_INCLUDE
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import (
    DATA_DIRECTORY,
    capture_layout_error,
    evaluate_layout,
    evaluate_notes,
    evaluate_result,
)

needs_cpp = pytest.mark.skipif(bool(CPP_SKIP_REASON), reason=CPP_SKIP_REASON)
HEADER_DIRECTORY = DATA_DIRECTORY / "traits"
SIMPLE_HEADER = (HEADER_DIRECTORY / "custom_mma_traits.h").read_text()
FULL_HEADER = (HEADER_DIRECTORY / "custom_atoms.h").read_text()
LEGACY_ATOM = "MMA_Atom<SM80_16x8x8_F32F16F16F32_TN>"


def scan_header(text):
    return ProgramScan(text, "atoms.h", ScanOptions(), lambda _: "")


@functools.cache
def convert_full_header():
    return convert_paste(FULL_HEADER, BLOCKING_CONTEXT).text


def evaluate_atom(text):
    return Sheet(text).compute_result(0).value


def get_table(value):
    layout = get_layout(value)
    return layout.extents, layout.table().tolist()


def test_specializations_match_cpp_in_the_source_and_in_its_sheet():
    expected_layouts = json.loads((HEADER_DIRECTORY / "expected.json").read_text())
    aliases = (f"using Value{i} = decltype({text});\n" for i, text in enumerate(expected_layouts))
    scan = scan_header(FULL_HEADER + SIMPLE_HEADER + "".join(aliases))
    assert len(expected_layouts) > 40
    for index, (expression, line) in enumerate(expected_layouts.items()):
        entry, expected = scan.find_entry(f"Value{index}"), get_table(evaluate_layout(line))
        assert get_table(entry.result.value) == expected, expression
        assert not entry.failed, expression
        assert get_table(evaluate_layout(format_as_sheet([entry.outcome]))) == expected, expression


@needs_cpp
@pytest.mark.parametrize(
    ("header", "min_count"),
    [("mma_traits_sm70", 8), ("mma_traits_sm80", 50), ("copy_traits_sm75", 6)],
)
def test_renamed_cutlass_traits_equal_the_built_in_atoms(header, min_count):
    text = (CUTLASS_INCLUDE / "cute" / "atom" / f"{header}.hpp").read_text()
    # Older releases have a wrong stride in B of the 4-bit 16x8x32 atoms, which is refused.
    text = text.replace("<_32, _1>, Stride<_8>>>", "<_64, _1>, Stride<_8>>>")
    names = [name for name in re.findall(r"struct \w+_Traits<(\w+)>", text) if name in ATOMS]
    declarations = "".join(f"struct Own{name} {{}};\n" for name in names)
    scan = scan_header(declarations + re.sub(r"\b(?=SM\d+_)", "Own", text))
    assert len(names) >= min_count
    # Older releases also have malformed layouts for the 1-bit atoms.
    for name in (name for name in names if "U1U1" not in name):
        actual, expected = scan.find_entry(f"Own{name}").result.value, evaluate_atom(name)
        for key, operand in expected.operands.items():
            assert get_table(actual.operands[key].value) == get_table(operand.value), (name, key)
        assert get_table(actual.thread_layout) == get_table(expected.thread_layout), name
        if isinstance(expected, MmaAtom):
            assert actual.attributes["ValTypeA",] == expected.attributes["ValTypeA",], name
        elif expected.traits.has_cost_model:
            assert actual.traits.instruction == expected.traits.instruction, name


@pytest.mark.parametrize(
    ("name", "library_atom"),
    [
        ("CopyA", "make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, f16>, WrappedMma)"),
        (
            "StreamingCopy",
            "make_tiled_copy(Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL<uint128_t>, f16>, (8,4):(4,1), "
            "(1,8):(0,1))",
        ),
    ],
)
def test_pasted_copies_cost_as_much_as_the_built_in_atoms(name, library_atom):
    sheet = convert_full_header()
    actual, expected = (
        evaluate_result(f"{sheet}\nbanks((32,32):(64,1), f16, {atom})")
        for atom in (name, library_atom)
    )
    assert actual.report.headline == expected.report.headline
    assert re.search("ldmatrix.x4|cp.async.cg", actual.report.headline)


def test_fragment_types_are_kept():
    sheet = convert_full_header()
    registers = evaluate_result(f"{sheet}\nQuadpairMma.get_slice(0).partition_fragment_A((32,4))")
    assert str(registers.value.pointer.dtype) == "u16"
    query = ".get_slice(0).partition_fragment_B(tile_to_shape(Layout_K_SW128_Atom<f16>, (64,64)))"
    library_mma = "make_tiled_mma(SM90_64x32x16_F32F16F16_RS<Major::K, Major::K>)"
    actual, expected = (
        evaluate_result(f"{sheet}\n{mma}{query}").value for mma in ("WarpgroupMma", library_mma)
    )
    assert actual == expected
    assert actual.pointer.space == "descriptor"


def test_paste_of_traits_alone_defines_the_atom_once():
    traits = re.search(r"template <>.*?\n};", SIMPLE_HEADER, re.S)[0]
    for text in (traits, SIMPLE_HEADER):
        sheet = convert_paste(text, BLOCKING_CONTEXT).text
        assert sheet.count("define_mma_atom") == 1
        assert str(evaluate_layout(f"{sheet}\nCustomMma.A")) == "((8,4),1):((4,1),0)"


@pytest.mark.parametrize(
    ("original", "replacement", "expected_message"),
    [
        ("ThrID = Layout<_32>", "ThrID = Layout<_16>", "has 32 threads, but ThrID 16:1 has 16"),
        ("ThrID = Layout<_32>", "ThrID = Layout<_32, _0>", "maps 32 threads to only 1"),
        ("Shape<_8, _4, _4>", "Shape<_8, _4, _8>", "element 32 is missing; A has 8x8 = 64"),
        ("Shape<_8, _4, _4>", "Shape<_8, _4, _2>", "reaches element 31, but A has 8x2 = 16"),
        ("Shape<_8, _4, _4>", "Shape<_8, _4>", "Shape_MNK is (8,4), but must be 3"),
        ("Stride<_4, _1>", "Stride<_2, _1>", "element 2 is repeated"),
        ("Layout<Shape<_32, _1>, Stride<_1, _0>>", "Layout<_32>", "has rank 1, not 2"),
        ("using BLayout", "using LayoutB", "does not define BLayout"),
    ],
)
def test_inconsistent_traits_fail_the_check(tmp_path, original, replacement, expected_message):
    text = SIMPLE_HEADER.replace(original, replacement)
    (tmp_path / "atom.h").write_text(text)
    process = run_cli_in_process("check", "atom.h", cwd=tmp_path)
    assert process.returncode != 0
    assert expected_message in process.stdout
    if "does not define" not in expected_message:
        sheet = convert_paste(text, BLOCKING_CONTEXT).text
        assert expected_message in capture_layout_error(sheet).message


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("1:0, (1,128), (1,64)", "bit 64 is missing; SrcLayout (1,128):(0,1) spans 128 bits"),
        ("2:1, (2,32):(32,1), (2,32):(32,1), (4,16)", "RefLayout (4,16):(1,4) has 4 threads"),
        ('1:0, (1,64), (1,64), instruction="cp.async.cg"', "cp.async.cg copies (128) contiguous"),
    ],
)
def test_inconsistent_copy_traits_are_refused(arguments, expected_message):
    assert expected_message in capture_layout_error(f'define_copy_atom("Op", {arguments})').message


def test_operation_without_traits_is_reported():
    scan = scan_header(SIMPLE_HEADER + "struct Other {};\nusing Atom = MMA_Atom<Other>;")
    assert scan.find_entry("Atom").error == "no specialization of MMA_Traits matches Other"


# The expected layouts were printed by CUTLASS 3.3.0's get_layoutC_TV.
@pytest.mark.parametrize(
    ("arguments", "expected_tile", "expected_layout"),
    [
        (
            "Layout<Shape<_2,_1,_1>>, Layout<Shape<_1,_4,_1>>",
            "Tile<_32,_32,_8>",
            "((4,8,2),((2,2),(1,4))):((64,1,16),((32,8),(0,256)))",
        ),
        (
            "Layout<Shape<_1,_1,_1>>, Layout<Shape<_4,_4,_1>>",
            "Tile<_64,_32,_8>",
            "((4,8),((2,2),(4,4))):((128,1),((64,8),(16,512)))",
        ),
        (
            "Layout<Shape<_2,_2,_1>>, Layout<Shape<_1,_2,_2>,Stride<_0,_2,_1>>",
            "Tile<_32,_32,_16>",
            "((4,8,2,2),((2,2),(1,2))):((64,1,16,256),((32,8),(0,512)))",
        ),
        (
            "Layout<Shape<_2,_2>>, Layout<Shape<_2,_2>>",
            "Tile<_64,_32,_8>",
            "((4,8,2,2),((2,2),(2,2))):((128,1,16,512),((64,8),(32,1024)))",
        ),
        (
            "Layout<Shape<_2,_2,_1>>, Layout<Shape<_2,_2,_1>>, Tile<Layout<Shape<_2,_16>,"
            "Stride<_16,_1>>, Layout<Shape<_2,_4,_4>,Stride<_1,_8,_2>>, Underscore>",
            "Tile<Layout<Shape<_16,_2,_2>,Stride<_2,_1,_32>>,"
            "Layout<Shape<_2,_4,_4>,Stride<_1,_8,_2>>,_8>",
            "((4,8,2,2),((2,2),(2,2))):((512,2,1,128),((64,16),(32,256)))",
        ),
    ],
)
def test_legacy_value_layout_gets_todays_tile(arguments, expected_tile, expected_layout):
    text, expected = f"TiledMMA<{LEGACY_ATOM}, {arguments}>", evaluate_layout(expected_layout)
    assert f"write {expected_tile}" in evaluate_notes(text)
    atom_layout = arguments.partition(", ")[0]
    for mma in (text, f"TiledMMA<{LEGACY_ATOM}, {atom_layout}, {expected_tile}>"):
        assert get_table(evaluate_layout(f"mma = {mma}\nmma.C")) == get_table(expected)


def test_layout_of_valid_permutations_keeps_todays_meaning():
    text = f"TiledMMA<{LEGACY_ATOM}, Layout<Shape<_1,_1,_1>>, (32,16,8):(1,1,1)>"
    assert evaluate_atom(text).tile_shape == (32, 16, 8)


def test_legacy_header_is_evaluated_with_a_warning():
    process = run_cli_in_process("scan", "legacy_value_layout.h", cwd=HEADER_DIRECTORY)
    assert "write Tile<_32,_32,_8>" in process.stdout
    assert "2 of 2 values evaluated" in process.stdout
