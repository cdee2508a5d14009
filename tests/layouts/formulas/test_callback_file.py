"""Callbacks that run in a child process, as names of a sheet."""

import itertools
from dataclasses import replace

import pytest

import layouts
from layouts.algebra.contexts import BLOCKING_CONTEXT, NONBLOCKING_CONTEXT
from layouts.core.context import WouldBlock
from layouts.core.errors import CancelledError, LayoutError, UnknownValueError
from layouts.formulas.callback_file import CallbackFile
from layouts.sheets.sheet import Sheet
from tests.support.callback_files import CALLBACK_SOURCE, is_process_running

SWIZZLED = "Sw<3,3,3> o (8,64):(64,1)"


@pytest.fixture
def load_callbacks(tmp_path):
    files = []

    def load_source(source=CALLBACK_SOURCE):
        (tmp_path / "kernel.py").write_text(source)
        files.append(CallbackFile(tmp_path / "kernel.py", captures_output=True))
        return files[-1]

    yield load_source
    for file in files:
        file.close()


def evaluate_last(callbacks, text, context=BLOCKING_CONTEXT):
    sheet = Sheet(text, callbacks=callbacks)
    return sheet.compute_outcome(len(sheet.statements) - 1, context)


def test_verdict_equals_plain_loop(load_callbacks):
    callbacks, namespace = load_callbacks(), {}
    exec(CALLBACK_SOURCE, namespace)
    function = namespace["kernel_offset"]
    for text in (SWIZZLED, "(8,64):(64,1)", "((2,4),64):((64,128),1)", "(300,256):(64,1)"):
        layout = layouts.evaluate(text)
        rows = layout.table().tolist()
        mismatches = [
            ((row, col), function(row, col), rows[row][col])
            for row, col in itertools.product(*map(range, layout.extents))
            if function(row, col) != rows[row][col]
        ]
        report = evaluate_last(callbacks, f"check {text} == kernel_offset").report
        assert (report.mismatches, report.first) == (len(mismatches), next(iter(mismatches), None))
    inferred = evaluate_last(callbacks, "infer((8,64), kernel_offset)").value
    assert inferred == layouts.evaluate(SWIZZLED)


def test_each_coordinate_is_called_once_in_row_major_order(load_callbacks):
    assert evaluate_last(load_callbacks(), "check count_calls == (2,3,4):(12,4,1)").report.ok


def test_callback_takes_arguments_and_returns_coordinates(load_callbacks):
    callbacks = load_callbacks()
    assert evaluate_last(callbacks, "scale(2, 3, 10) + 1").value == 24
    assert evaluate_last(callbacks, "f = scale\ncheck (4,8):(1,5) == f(col, row, 5)").report.ok
    assert evaluate_last(callbacks, "check (2,300):(1<<40,1) == scale(row, col, 1<<40)").report.ok
    table = evaluate_last(callbacks, "tabulate((2,4), pad)").value
    assert [table.get_cell((1, col)) for col in (2, 3)] == [(1, 2), None]
    assert evaluate_last(callbacks, "check (2,4):(1@0,1@1) == pad").report.mismatches == 2


@pytest.mark.parametrize(
    ("text", "extents"),
    [
        ("kernel_offset", (8, 8)),
        ("a = (4,16):(1,4)\nb = 32:1\nkernel_offset", (4, 16)),
        ("a = (4,16):(1,4)\ncheck a == kernel_offset\nb = (2,2):(1,2)\nkernel_offset", (4, 16)),
    ],
)
def test_name_alone_is_its_table(load_callbacks, text, extents):
    table = evaluate_last(load_callbacks(), text).value
    assert (table.extents, table.get_cell((1, 2))) == (extents, 74)


def test_fault_is_reported_and_next_call_succeeds(load_callbacks):
    callbacks = load_callbacks()
    for name, message in {
        "divide": "kernel.py:8: divide at (2, 3) raised ZeroDivisionError",
        "raise_stop": "at (0, 0) raised StopIteration",
        "call_exit": "at (0, 0) raised SystemExit: 3",
        "read_input": "at (0, 0) raised EOFError",
        "exit_process": "exit_process crashed",
        "read_null": "Segmentation fault",
        "return_float": "returned 0.0 at (0, 0), which is not an integer; use //",
        "return_text": "returned {} at (0, 0)",
        "return_huge": "overflow",
        "scale": "scale takes 3 arguments, but the shape has 2 top-level modes",
    }.items():
        assert message in evaluate_last(callbacks, f"check (8,64):(64,1) == {name}").message
        assert evaluate_last(callbacks, "scale(1, 1, 1)").value == 2


def test_printed_lines_become_notes(load_callbacks, capfd):
    result = evaluate_last(load_callbacks(), "check (8,64):(64,1) == print_offset")
    assert result.report.ok and result.notes[-1].text == "print_offset printed: [bold]at 7 63"
    assert capfd.readouterr() == ("", "")


def test_cancelled_loop_names_its_position_and_does_not_rerun(load_callbacks):
    callbacks = load_callbacks()
    pid = evaluate_last(callbacks, "get_pid(0)").value
    context = replace(
        BLOCKING_CONTEXT, progress=lambda done_count, _: done_count and callbacks.cancel_execution()
    )
    error = evaluate_last(callbacks, "check (4,4):(4,1) == spin", context)
    assert isinstance(error, CancelledError) and not is_process_running(pid)
    assert error.message.startswith("kernel.py:11: spin at (1, 2) was cancelled")
    assert evaluate_last(callbacks, "check (4,4):(1,4) == spin").message == error.message


def test_interrupted_loop_is_killed(load_callbacks):
    callbacks = load_callbacks()
    pid = evaluate_last(callbacks, "get_pid(0)").value

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate_last(callbacks, "spin", replace(BLOCKING_CONTEXT, progress=interrupt))
    assert not is_process_running(pid)
    assert evaluate_last(callbacks, "scale(1, 1, 1)").value == 2


def test_endless_top_level_code_delays_only_unknown_names(load_callbacks):
    callbacks = load_callbacks("while True: pass")
    assert evaluate_last(callbacks, "check 4:1 == i").report.ok
    with pytest.raises(WouldBlock):
        evaluate_last(callbacks, "offset", NONBLOCKING_CONTEXT)
    assert callbacks.cancel_execution()
    assert "was cancelled" in evaluate_last(callbacks, "offset").message


def test_new_version_invalidates_only_callback_results(load_callbacks):
    text = "a = 4:1\ncheck a == f"
    first = Sheet(text, callbacks=load_callbacks("f = lambda index: index"))
    assert first.compute_result(1).report.ok
    second = Sheet(text, previous=first, callbacks=load_callbacks("f = lambda index: -index"))
    assert not second.compute_result(1).report.ok
    assert second.compute_result(0) is first.compute_result(0)
    assert isinstance(Sheet(text, previous=second).compute_outcome(1), UnknownValueError)


def test_sheet_names_and_operations_take_priority(load_callbacks):
    callbacks = load_callbacks("def size(index): return 2 * index\nf = size\nN = 4")
    assert evaluate_last(callbacks, "f = 3\nf + size(8:1)").value == 11
    assert evaluate_last(callbacks, "check 4:2 == size").report.ok
    assert isinstance(evaluate_last(callbacks, "N"), UnknownValueError)


def test_syntax_error_names_its_line(load_callbacks):
    with pytest.raises(LayoutError, match=r"kernel\.py:2: .* SyntaxError"):
        load_callbacks("\ndef f(:\n").wait_until_loaded(BLOCKING_CONTEXT)
