"""Tests of each command's output, exit status and standard error."""

import csv
import io
import json
import shutil
import subprocess
import sys
from collections import namedtuple
from xml.etree import ElementTree

import pytest

from inspector import __version__
from inspector.files import EXAMPLES, TUTORIAL_PATH
from layouts.render.views import palette
from tests.support.cli_runner import run_cli_in_process

CliResult = namedtuple("CliResult", "status out err")
TILED = "((2,2),(2,2)):((2,8),(1,4))"
TILED_TABLE = [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]
SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Return a function that runs the CLI in `tmp_path` and returns a `CliResult`."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, stdin=""):
        process = run_cli_in_process(*arguments, stdin=stdin)
        return CliResult(process.returncode, process.stdout, process.stderr)

    return run_command


@pytest.fixture
def cli_json(cli):
    """Return a function that runs the CLI with `--format json` and parses its output."""
    return lambda *arguments, **options: json.loads(
        cli(*arguments, "--format", "json", **options).out
    )


def test_version_prints_and_unknown_command_exits_2(cli):
    assert cli("--version") == (0, f"cute-inspect {__version__}\n", "")
    assert cli("shwo", "4:1").status == 2


def test_show_prints_text_table(cli):
    assert cli("show", f"tile = {TILED}").out.splitlines()[:6] == [
        f"tile = {TILED}",
        "     0   1    2   3",
        "--+--------+--------",
        "0 |  0   1 |  4   5",
        "1 |  2   3 |  6   7",
        "--+--------+--------",
    ]


def test_show_json_contains_layout_and_table(cli_json):
    output = cli_json("show", "-", stdin="A = (4,8):(8,1)\nlocal_tile(A, (2,2), (1,2))")
    expected = {"layout": "(2,2):(8,1)", "offset": 20, "size": 4, "table": [[20, 21], [28, 29]]}
    assert output.items() >= (expected | {"warnings": []}).items()
    assert cli_json("show", "(2,2,2)")["table"] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert cli_json("show", "-3 o 3:2")["table"] == [[-3, -1, 1]]
    assert cli_json("show", "(1,2):(1@0,1@1)")["table"] == [[[0, 0], [0, 1]]]
    assert cli_json("show", "load(3:1, 1, 2)")["table"] == [[2, None]]
    assert cli_json("show", "owners((1,1):(0,0), (1,2))")["table"] == [[[0, 0], None]]
    assert cli_json("show", "size((4,8))")["value"] == 32
    windowed = cli_json("show", "(1048576,1048576)", "--window", "2:4,1048575:")
    assert windowed["table"] == [[2 + 2**40 - 2**20], [3 + 2**40 - 2**20]]


def test_show_json_contains_report_laws_and_pointer(cli_json):
    output = cli_json("show", "banks(coalesce(smem_ptr[32b](0x400) o 32:32), f32)")
    assert output["report"].items() >= {"status": "costly", "wavefronts": 32, "ideal": 1}.items()
    expected = {"dtype": "f32", "space": "smem", "address": 1024, "align": 1024, "swizzle": None}
    assert output["pointer"] == expected
    (law,) = cli_json("show", "composition((4,4):(4,1), 4:3)")["laws"]
    assert (law["status"], law["witness"][:6]) == ("broken", "at i=2")


def test_error_on_unrelated_line_is_warning(cli, cli_json):
    assert cli("show", "a = (4,0):(1,1)\n4:1").status == 0
    assert "line 1" in cli_json("show", "a = (4,0):(1,1)\n4:1")["warnings"][0]


def test_set_and_bytes_flags_apply(cli, cli_json):
    result = cli("show", "(?{div=2},K)")
    assert result.status == 2
    assert "--set '?1=N' --set 'K=N'" in result.err
    assert cli_json("show", "(?{div=2},K)", "--set", "?1=4", "--set", "K=2")["size"] == 8
    swizzled = cli_json("show", "S<3,4,3> o 0 o (8,64):(64,1)", "--bytes", "f16")
    assert (swizzled["layout"], swizzled["warnings"]) == ("Sw<3,3,3> o 0 o (8,64):(64,1)", [])


@pytest.mark.parametrize("output_format", ["text", "markdown", "csv", "json", "svg", "latex"])
def test_law_violation_is_reported_in_every_format(cli, output_format):
    result = cli("show", "composition((4,4):(4,1), 4:3)", "--format", output_format)
    assert result.status == 1
    assert "violates" in result.out + result.err


@pytest.mark.parametrize("output_format", ["text", "markdown", "csv", "json"])
@pytest.mark.parametrize(
    "layout", [TILED, "7 o 4:-1", "(3,1):(5,0)", "Sw<2,0,2> o 0 o (4,4):(4,1)"]
)
def test_exports_round_trip_through_infer(cli, cli_json, output_format, layout):
    assert cli("show", f"t = {layout}", "--format", output_format, "-o", "table") == (0, "", "")
    assert cli_json("infer", "--table", "table")["text"] == layout


def test_csv_contains_only_offset_matrix(cli):
    rows = csv.reader(io.StringIO(cli("show", TILED, "--format", "csv").out))
    assert [list(map(int, row)) for row in rows] == TILED_TABLE


MARKUP_LABEL = r"=x[/2] <b>&amp|`$\input{a}%_"
LABELLED_CHECK = f'check "{MARKUP_LABEL}": (2,2) == row'


def test_labels_are_escaped_in_every_format(cli):
    svg = ElementTree.fromstring(cli("show", LABELLED_CHECK, "--format", "svg").out)
    assert any(text.text.startswith(MARKUP_LABEL) for text in svg.iter(f"{SVG_NAMESPACE}text"))
    assert cli("show", LABELLED_CHECK, "--format", "markdown").out.startswith(
        f"`` {MARKUP_LABEL} = "
    )
    assert r"\input" not in cli("show", LABELLED_CHECK, "--format", "latex").out
    assert "=x" not in cli("show", LABELLED_CHECK, "--format", "csv").out
    assert cli("check", LABELLED_CHECK).out.startswith(f"{MARKUP_LABEL}: FAIL")
    assert "\x1b" not in cli("check", 'check "\x1b]0;x\x07": 2:1 == i').out


SVG_CASES = [
    (TILED, "15"),
    ("SM80_16x8x8_F32F16F16F32_TN.C", "T31 V3"),
    ("banks((8,8):(64,1), f16, op='ldmatrix')", "!3"),
    ("raster((4,4), 2, blocks=4)", "15"),
]


@pytest.mark.parametrize(("text", "label"), SVG_CASES)
def test_svg_uses_tui_labels_and_palette(cli, text, label):
    svg = ElementTree.fromstring(cli("show", text, "--format", "svg").out)
    assert label in [element.text for element in svg.iter(f"{SVG_NAMESPACE}text")]
    fills = {rectangle.get("fill") for rectangle in list(svg.iter(f"{SVG_NAMESPACE}rect"))[1:]}
    assert fills and fills <= set(palette.get_background_colors(is_dark=False))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex")
@pytest.mark.parametrize("text", [LABELLED_CHECK.replace("=x", "é=x"), SVG_CASES[1][0]])
def test_latex_compiles(cli, tmp_path, text):
    cli("show", text, "--format", "latex", "-o", "picture.tex")
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "picture.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_broken_pipe_exits_silently():
    command = [sys.executable, "-m", "inspector", "show", "(2048,2048)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"\x1b" not in process.stdout.read(100_000)
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.parametrize(
    ("arguments", "status", "expected_error"),
    [
        ("show - <&-", 2, "cannot read standard input"),
        ("infer --table - <&-", 2, "cannot read standard input"),
        ("show 4:1 >&-", 2, "cannot write the output"),
        ("4:1 <&- >&-", 2, "needs a terminal"),
        ("show 'coalesce((2,2))' -o out.txt <&- >&-", 0, ""),
        ("show '(4,' 2>&-", 2, ""),
    ],
)
def test_closed_standard_stream_causes_no_traceback(tmp_path, arguments, status, expected_error):
    command = f"{sys.executable} -m inspector {arguments}"
    process = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == status
    assert expected_error in process.stderr if expected_error else process.stderr == ""
    assert "Traceback" not in process.stderr


def test_escape_sequences_in_file_name_are_sanitized(cli):
    assert "\x1b" not in cli("show", "\x1b]0;x\x07.cute").err


def test_infer_reports_parsed_table_shape(cli, cli_json):
    table = "t = [[0, 1],\n [2, 3],\n [4, 5]]"
    assert cli("infer", "--table", "-", stdin=table).out.splitlines() == [
        "(3,2):(2,1)",
        "# verified on all 6 cells",
        "# the table was read as 3x2",
    ]
    assert "column 3" in cli_json("infer", "--table", "-", stdin="0,1,\n2,3,\n")["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["show", "8192:1", "--format", "latex"], "under 6 pt"),
        (["show", "(4,8):(1,2,3)"], "not congruent"),
        (["show", "x[/2]"], "x[/2]"),
        (["show", ""], "no layout"),
        (["show", "(8192,8192)"], "--window"),
        (["show", "(512,512)", "--format", "svg"], "--window"),
        (["show", "4:1", "--window", "5:9,0:1"], "rows 0:1"),
        (["show", "4:1", "--window", "x"], "R0:R1"),
        (["show", "4:1", "-o", "no/such/folder"], "cannot write"),
        (["show", "4:1", "--view", "owners"], "no owners view"),
        (["show", "missing.cute"], "cannot read"),
        (["show", "row*4"], "tabulate"),
        (["check", "4:1"], "nothing to check"),
        (["check", "4:1", "--formula", "1/i"], "division by zero"),
        (["check", "4:1", "--formula", "i +"], "--formula"),
        (["check", "4:1", "--callback", "no.py:f"], "cannot load"),
        (["check", "(65536,65537)", "--formula", "row"], "2^32"),
        (["infer", "--shape", "4,0", "--formula", "i"], "extent of 0"),
        (["infer", "--formula", "i"], "--shape"),
        (["code", "raster((2,2),1)"], "not a shape:stride"),
        (["banks", "32:1"], "--dtype"),
        (["banks", "32:1", "--dtype", "f17"], "unknown element type"),
        (["tune", "(4,4)", "--dtype", "f16", "--access", "load=4:1"], "OP=TV"),
        (["4:1"], "needs a terminal"),
    ],
)
def test_invalid_input_exits_2_with_cause(cli, arguments, expected_error):
    result = cli(*arguments)
    assert (result.status, result.out) == (2, "")
    assert expected_error in result.err


def test_non_utf8_file_is_reported(cli, tmp_path):
    (tmp_path / "a.cute").write_bytes("4:1".encode("utf-16"))
    assert "not UTF-8" in cli("show", "a.cute").err


def test_check_accepts_formula_and_callback(cli, cli_json, tmp_path):
    assert cli("check", "N = 4\n(4,N):(N,1)", "--formula", "row*N + col").status == 0
    failed = cli("check", "(4,4):(4,1)", "--formula", TILED)
    assert failed.status == 1
    assert ": FAIL at (0, 2): expected 4, got 2\n" in failed.out
    assert f"would pass: {TILED}" in failed.out
    (tmp_path / "want.py").write_text("def f(r, c):\n    print('noise')\n    return r*4 + c\n")
    assert cli_json("check", "(4,4):(4,1)", "--callback", "want.py:f")["ok"]


def test_check_reports_every_sheet(cli, tmp_path):
    (tmp_path / "good.cute").write_text('check "fine": 4:1 == i')
    (tmp_path / "bad.cute").write_text("\n\ncheck 4:1 == 2*i")
    (tmp_path / "broken.cute").write_text("a = 4:1\nb = (4,")
    result = cli("check", "good.cute", "bad.cute")
    assert result.status == 1
    assert result.out.startswith("fine: PASS\n") and result.out.endswith("FINAL STATUS: FAIL\n")
    assert "bad.cute:3" in result.out
    result = cli("check", "broken.cute", "good.cute")
    assert (result.status, "broken.cute:2:5" in result.err, "fine: PASS" in result.out) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.cute")), ids=lambda path: path.stem)
def test_example_sheets_pass(cli_json, path):
    report = cli_json("check", path)
    assert report["ok"] and report["checks"]


def test_demo_prints_device_and_verdicts(cli):
    result = cli("demo")
    lines = result.out.splitlines()
    assert result.status == 0
    assert lines[0].startswith("GPU:") and lines[1].startswith("Compute capability:")
    assert [line for line in lines if ": PASS" in line or ": FAIL" in line] == [
        "Row-major formula: PASS",
        "Column-major formula: PASS",
        "Naive row-major used as 2x2 tile-major: FAIL at (0, 2): expected 4, got 2",
        "Hierarchical 2x2 tile-major: PASS",
        "Hierarchical 2x4 tile-major: PASS",
        "FINAL STATUS: PASS",
    ]
    assert "the check expects a mismatch" in result.out


@pytest.mark.parametrize("stride", [":(4,1)", ":(1,4)", ":((2,8)", ":((4,16)"])
def test_demo_fails_with_one_stride_changed(cli, tmp_path, stride):
    changed = TUTORIAL_PATH.read_text().replace(stride, stride[:-1] + "0)")
    (tmp_path / "changed.cute").write_text(changed)
    result = cli("demo", "changed.cute")
    assert (result.status, result.out.splitlines()[-1]) == (1, "FINAL STATUS: FAIL")


def test_infer_accepts_formula_and_table_with_headers(cli, cli_json):
    assert cli_json("infer", "--shape", "4x8", "--formula", "row*8+col")["layout"] == "(4,8):(8,1)"
    failed = cli("infer", "--shape", "3,3", "--formula", "row*col")
    assert failed.status == 1
    assert "(1, 1)" in failed.out
    table_with_header = "0,1,2\n0,5,10\n1,6,11\n"
    assert "--headers row" in cli("infer", "--table", "-", stdin=table_with_header).err
    assert cli("infer", "--table", "-", "--headers", "row", stdin=table_with_header).out.startswith(
        "(2,3):(1,5)"
    )


def test_code_paste_and_atoms_commands_print_results(cli, cli_json):
    assert cli("code", "(4,4):(4,1)", "--lang", "formula").out == "row*4 + col\n"
    assert cli("paste", stdin="hello there\nsA: _8:_1\n").out == "sA = _8:_1\n"
    assert len(cli_json("atoms", "ldmatrix", "sm_75")["atoms"]) == 6


def test_banks_coalescing_and_tune_commands_report_costs(cli_json):
    banks = cli_json("banks", "(64,2):(32,1)", "--dtype", "f32", "--op", "st")
    assert (banks["wavefronts"], banks["ideal"], len(banks["warps"])) == (64, 4, 2)
    assert (
        cli_json("banks", "smem_ptr[32b](0x0) o (32,32):(32,1)", "--tv", "32:1")["wavefronts"] == 32
    )
    assert cli_json("coalescing", "32:2", "--dtype", "f32")["sectors"] == 8
    accesses = [
        "--access",
        "st=((8,4),8):((512,1),64)",
        "--access",
        "ldmatrix=((16,2),8):((1,512),64)",
    ]
    tuned = cli_json("tune", "(64,64):(64,1)", "--dtype", "f16", *accesses)
    assert (tuned["layout"], tuned["wavefronts"], tuned["ideal"]) == (
        "Sw<3,3,3> o 0 o (64,64):(64,1)",
        8,
        8,
    )
