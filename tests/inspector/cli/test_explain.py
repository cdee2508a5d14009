"""The `explain` command."""

import json

import pytest

from tests.support.cli_runner import run_cli_in_process


def run_json(*arguments):
    return json.loads(run_cli_in_process(*arguments, "--format", "json").stdout)


@pytest.mark.parametrize(
    "expression",
    [
        "logical_divide((4,2,3):(2,1,8), 4:2)",
        "local_tile(Sw<3,3,3> o (16,64):(64,1), (8,8), (1,2))",
        "SM80_16x8x16_F32F16F16F32_TN.get_slice(5).partition_C((32,16):(16,1))",
        "(4,8):(8,1)",
    ],
)
def test_show_of_each_step_prints_its_layout(expression):
    report = run_json("explain", expression)
    for step in report["steps"]:
        shown = run_json("show", step["expression"])
        assert (shown["layout"], shown["offset"]) == (step["layout"], step["offset"])
    assert report["steps"][-1]["text"] == report["text"] == run_json("show", expression)["text"]


def test_a_complement_prints_its_gaps():
    output = run_cli_in_process("explain", "complement((2,2):(1,6), 12)").stdout
    assert "offsets: 0 1 · · · · 6 7 · · · · " in output
    assert "offsets: 0 1 +2 +3 +4 +5 6 7 +8 +9 +10 +11 " in output


@pytest.mark.parametrize(
    "expression",
    ["composition((6,2):(8,2), 4:4)", "complement((2,2):(2,3), 8)", "complement(4:2, N)", "(4,"],
)
def test_the_exit_status_is_that_of_show(expression):
    expected_status = run_cli_in_process("show", expression).returncode
    assert run_cli_in_process("explain", expression).returncode == expected_status != 0


def test_names_come_from_set_and_in(tmp_path):
    (path := tmp_path / "tile.cute").write_text("B = 4:2")
    report = run_json("explain", "complement(B, N)", "--in", path, "--set", "N=24")
    assert (report["expression"], report["layout"]) == ("complement(4:2, 24)", "(2,3):(1,8)")


def test_bytes_adds_a_step_that_ends_in_the_result_of_show():
    arguments = "tile_to_shape(Sw<3,4,3> o (8,64):(64,1), (16,64))", "--bytes", "f16"
    last_step = run_json("explain", *arguments)["steps"][-1]
    assert last_step["layout"] == run_json("show", *arguments)["layout"]
    assert last_step["layout"].startswith("Sw<3,3,3>")
