"""The sheets that `template` prints: their checks, their choices, and the refusals."""

import json
import re
import shlex

import pytest

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.errors import LayoutError
from layouts.sheets.sheet import Sheet
from layouts.templates.catalog import TEMPLATES
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import evaluate_result


def parse_command(command):
    """Return the builder for `command`, such as `gemm --tile 64,64,32`."""
    name, *words = shlex.split(command)
    defaults = {field.name: field.default for field in TEMPLATES[name].fields}
    flags = {flag[2:]: text for flag, text in zip(words[::2], words[1::2], strict=True)}
    return TEMPLATES[name].parse_fields(defaults | flags)


def build_sheet(command):
    return parse_command(command)(BLOCKING_CONTEXT)


def list_failed_checks(text):
    sheet = Sheet(text)
    return [
        statement.label
        for index, statement in enumerate(sheet.statements)
        if statement.kind == "check" and sheet.compute_result(index).has_failed
    ]


@pytest.mark.parametrize(
    "command, ideal_count",
    [
        ("gemm --tile 64,48,48 --dtype bf16 --arch sm_80 --a-major MN", 6),
        ("gemm --tile 64,32,16 --dtype f32 --arch sm_89 --b-major MN", 6),
        ("gemm --tile 16,8,128 --dtype e5m2 --arch sm_89", 6),
        ("gemm --tile 128,192,64 --dtype i8 --arch sm_100a --b-major MN", 0),
        ("gemm --tile 32,32,64 --dtype i4 --arch sm_80", 6),
        ("gemm --tile 32,32,16 --dtype f64 --arch sm_90a", 6),
        ("gemm --tile 320,16,32 --dtype i8 --arch sm_90a", 0),
        ("gemm --tile 64,512,16 --dtype f16 --arch sm_100a", 0),
        ("gemm --tile 64,64,32 --dtype tf32 --arch sm_120a --a-major MN", 2),
        ("copy --tile 48,32 --dtype f32 --arch sm_80 --order column", 4),
        ("copy --tile 32,64 --dtype f16 --arch sm_90a", 4),
        ("transpose --tile 64,32 --dtype f16 --arch sm_89", 4),
        ("transpose --tile 32,32 --dtype f64 --arch sm_80 --threads 256", 4),
    ],
)
def test_sheet_passes_check_and_asserts_ideal_costs(command, ideal_count, tmp_path):
    assert run_cli_in_process("template", *command.split(), "-o", tmp_path / "a.cute").stdout == ""
    process = run_cli_in_process("check", tmp_path / "a.cute")
    assert process.returncode == 0, process.stdout
    assert (tmp_path / "a.cute").read_text().count(": ideal(") == ideal_count


@pytest.mark.parametrize(
    "command, old, new, expected",
    [
        ("gemm --tile 64,64,64 --arch sm_80", "atom_A = Sw<3,3,3> o", "atom_A =", "reads of A"),
        ("gemm --tile 64,64,64 --arch sm_89", "stages = 6", "stages = 7", "fit"),
        ("gemm --tile 128,128,64 --arch sm_90a", "stages = 7", "stages = 8", "fit"),
        ("transpose --tile 32,32 --dtype f32", "sTile = Sw<3,2,5> o", "sTile =", "shared reads"),
    ],
)
def test_harmful_edit_fails_one_check(command, old, new, expected):
    text = build_sheet(command)
    (label,) = list_failed_checks(text.replace(old, new))
    assert expected in label


def test_ampere_choices_equal_those_of_cutlass():
    """The values are those of CUTLASS's default_gemm_configuration.hpp for f16 on SM80."""
    text = build_sheet("gemm --tile 128,128,64 --dtype f16 --arch sm_80 --b-major MN --stages 3")
    for expected in (
        "make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN, (2,2,1), (32,32,16))",
        "atom_A = Sw<3,3,3> o (8,64):(64,1)",
        "atom_B = Sw<3,3,3> o (64,8):(1,64)",
        "(16,8):(8,1), (1,8))",
        "SM75_U32x4_LDSM_N",
        "SM75_U16x8_LDSM_T",
    ):
        assert expected in text


@pytest.mark.parametrize(
    "flags, a_source, b_source",
    [
        ("--tile 128,96,64 --arch sm_90a --b-major MN", "ROW_MAJOR", "COL_MAJOR"),
        ("--tile 256,128,64 --arch sm_100a --a-major MN", "mma", "mma"),
    ],
)
def test_shared_layouts_equal_those_of_dsl_helpers(flags, a_source, b_source):
    text = build_sheet(f"gemm {flags}")
    for name, source in (("A", a_source), ("B", b_source)):
        source = source if source == "mma" else f"LayoutEnum.{source}"
        helper = f"make_smem_layout_{name.lower()}({source}, (bM,bN,bK), Element, stages)"
        assert list_failed_checks(f'{text}check "{name}": s{name} == {helper}') == []


@pytest.mark.parametrize(
    "flags, stage_count, thread_count, layout",
    [
        (
            "--tile 64,96,128 --dtype f16 --arch sm_90a",
            5,
            128,
            "Sw<3,4,3> o smem_ptr[16b](unset) o "
            "((_8,_8),(_64,_2),(_1,_5)):((_64,_512),(_1,_4096),(_0,_8192))",
        ),
        (
            "--tile 128,128,32 --dtype tf32 --arch sm_100a --a-major MN",
            7,
            1,
            "Sw<2,5,2> o smem_ptr[32b](unset) o "
            "(((_32,_4),_8),_1,_4,(_1,_7)):(((_1,_1024),_32),_0,_256,(_0,_4096))",
        ),
        (
            "--tile 128,128,128 --dtype e4m3 --arch sm_120a",
            3,
            256,
            "Sw<3,4,3> o smem_ptr[8b](unset) o "
            "((_8,_16),(_128,_1),(_1,_3)):((_128,_1024),(_1,_0),(_0,_16384))",
        ),
    ],
)
def test_choices_equal_those_of_collective_builder(flags, stage_count, thread_count, layout):
    """The values are what CollectiveBuilder prints for Stages, size(TiledMma) and SmemLayoutA."""
    checks = f"check (stages, size(mma)) == ({stage_count},{thread_count})\ncheck sA == {layout}"
    assert list_failed_checks(build_sheet(f"gemm {flags}") + checks) == []


@pytest.mark.parametrize(
    "command, cause, nearest",
    [
        ("gemm --tile 100,128,64 --arch sm_90a", "M to be a multiple of 64", "128,128,64"),
        ("gemm --tile 192,128,64 --arch sm_100a", "64 or a multiple of 128", "256,128,64"),
        ("gemm --tile 128,128,24 --arch sm_80", "K to be a multiple of 16", "128,128,32"),
        ("gemm --dtype e4m3 --arch sm_80", "no tensor-core MMA for e4m3", "--arch sm_89"),
        ("gemm --dtype i8 --arch sm_90a --b-major MN", "must be K-major", "--arch sm_90a"),
        ("gemm --tile 256,256,64 --arch sm_90a", "65536 registers", "192,"),
        ("gemm --tile 384,256,64 --arch sm_100a", "768 columns", "--arch sm_100a"),
        ("gemm --tile 128,128,512 --arch sm_120a", "hold 0, not 1", "128,128,96"),
        ("gemm --stages 6 --arch sm_80", "hold 5, not 6", "128,128,64"),
        ("transpose --tile 20,32 --arch sm_80", "M must be a multiple of 16", "16,32"),
    ],
)
def test_refusal_names_cause_and_valid_flags(command, cause, nearest):
    with pytest.raises(LayoutError, match=cause) as error_info:
        parse_command(command)
    flags = error_info.value.message.partition("The nearest that works: ")[2]
    assert nearest in flags
    parse_command(f"{command.split()[0]} {flags}")


@pytest.mark.parametrize(
    "flags",
    ["--tile 128,128", "--tile 0,8,8", "--tile a,b,c", "--dtype x", "--arch sm_75", "--stages -1"],
)
def test_invalid_flag_exits_with_2(flags):
    process = run_cli_in_process("template", "gemm", *flags.split())
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.startswith("error: ")


def test_header_command_reproduces_sheet():
    command = "template copy --tile 32x32 --dtype float --order column --format json"
    text = json.loads(run_cli_in_process(*command.split()).stdout)["sheet"]
    assert run_cli_in_process(*re.search("# cute-inspect (.*)", text)[1].split()).stdout == text


def test_smem_usage_aligns_swizzled_tile_and_compares_with_limit():
    assert (
        evaluate_result("x = smem_usage(f16, 8:1, Sw<3,3,3> o (8,64):(64,1))").report.bytes == 2048
    )
    usage = 'check legal(smem_usage(u8, 101376:1, arch="sm_89", extra_bytes={}))'
    assert [len(list_failed_checks(usage.format(count))) for count in (0, 1)] == [0, 1]
