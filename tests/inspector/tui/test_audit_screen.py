"""Tests of findings, claims and dataflow paths on the audit screen."""

import contextlib
import functools
import random
from dataclasses import replace

import pytest

import layouts
from inspector.files import EXAMPLES
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenAuditRequest
from layouts.kernels.subprocesses import PrewarmedProcess
from layouts.render.export.formats import EXPORT_FORMATS
from layouts.render.export.page import ExportPage
from tests.support.ptx_fragments import (
    BAR_SYNC,
    LOAD_OTHER_WARP,
    PTX_PROLOGUE,
    STORE_SHARED,
)
from tests.support.tui_driver import (
    get_cell_labels,
    get_cursor_labels,
    get_details_text,
    get_screen_text,
    go_to_line,
    press_keys,
    wait_until,
    wait_until_idle,
)


@functools.cache
def audit_example(name):
    return layouts.audit(EXAMPLES / f"{name}.py", quiet=True)


@contextlib.asynccontextmanager
async def run_audit_app(audit_result, rerun_audit=None, size=(170, 40)):
    """Start the app on `audit_result` and yield its pilot once the app is idle."""
    async with InspectorApp(OpenAuditRequest(audit_result, rerun_audit)).run_test(
        size=size, notifications=True
    ) as pilot:
        await wait_until_idle(pilot)
        yield pilot


def export_view(pilot, output_format="text"):
    """Return the viewer's complete current table in `output_format`."""
    viewer = pilot.app.main_screen.viewer
    return "".join(
        EXPORT_FORMATS[output_format].write(
            ExportPage(viewer.result, None, viewer.view, *map(range, viewer.view.grid_shape))
        )
    )


async def submit_query(pilot, text):
    await press_keys(pilot, "ctrl+l")
    pilot.app.main_screen.query_input.value = text
    await press_keys(pilot, "enter")


async def test_race_is_marked_in_editor_grid_and_timeline():
    async with run_audit_app(audit_example("race")) as pilot:
        labels = pilot.app.main_screen.editor.labels
        assert "race" in labels[18].text and "read by thread 32" in labels[20].text
        # Thread 32 * r + c writes (r, c) and reads (c, r), so only the diagonal is race-free.
        assert get_cell_labels(pilot)[0][:3] == ["0", "32✗1", "64✗2"]
        await press_keys(pilot, "f7")
        assert pilot.app.main_screen.cursor_line == 20 and "no barrier" in get_details_text(
            pilot, "Finding"
        )
        await press_keys(pilot, "f8")
        assert export_view(pilot, "csv").split(",")[:5] == [
            "write",
            "barrier",
            "✗read",
            "✗write",
            "barrier",
        ]


async def test_deadlock_lists_warps_and_enter_jumps_to_blocked_line():
    async with run_audit_app(audit_example("hang")) as pilot:
        rows = [row.split(",") for row in export_view(pilot, "csv").split()]
        assert [row[0] for row in rows] == ["34", "34", "27"] and rows[2][2:4] == ["64", "96"]
        await press_keys(pilot, "enter", "up", "enter")
        assert pilot.app.main_screen.cursor_line == 33
        await press_keys(pilot, "f8")
        assert export_view(pilot).count("✗HANG 0") == 2 and "warp 2" in export_view(pilot)


async def test_out_of_bounds_cells_are_drawn_past_tile_boundary():
    async with run_audit_app(audit_example("overrun")) as pilot:
        assert export_view(pilot, "csv").split()[0].split(",")[11:] == [
            "T3",
            "T4",
            "✗5",
            "✗6",
            "✗7",
        ]


async def test_claim_query_opens_dataflow_path_and_tile_contents():
    async with run_audit_app(audit_example("mapping")) as pilot:
        await submit_query(pilot, "y[i,j] = x[j,i^j]")
        assert "PASS for 1,024 elements" in get_details_text(pilot)
        await submit_query(pilot, "y[i,j] = x[j,i]")
        grid = pilot.app.main_screen.viewer.grid
        assert "x[1,1]≠x[1,0]" in export_view(pilot) and grid.cursor == (0, 1)
        await press_keys(pilot, "f3", "enter")
        assert "y[0,2], backwards" in get_screen_text(pilot.app)
        await press_keys(pilot, "down")
        assert (pilot.app.main_screen.cursor_line, get_cursor_labels(grid)) == (24, ["●64"])
        await press_keys(pilot, "ctrl+n")
        assert export_view(pilot, "csv").startswith('"x[0,0]","x[0,1]"')
        assert get_cell_labels(pilot)[1][:2] == ["x", "1,1"]
        await go_to_line(pilot, "    lane, warp")
        assert set(get_cell_labels(pilot)[1]) == {"·"}
        await press_keys(pilot, "escape", "escape")
        await go_to_line(pilot, "    written =")
        await press_keys(pilot, "ctrl+g", *"T37", "enter")
        assert "V0" in export_view(pilot).split("\n")[4] and grid.cursor == (1, 5)
        await submit_query(pilot, "banks(read, f32, 32:1)")
        assert "32-way" in get_details_text(pilot, "Verdict")
        await submit_query(pilot, "z[0] = x[0,0]")
        await wait_until(pilot, lambda text: "no kernel has a tensor z" in text)


async def test_file_change_reports_resolved_and_new_findings(tmp_path):
    (file := tmp_path / "k.ptx").write_text(
        f"{PTX_PROLOGUE}{STORE_SHARED}\n{LOAD_OTHER_WARP}\nret; }}"
    )
    run_audit = functools.partial(
        layouts.audit, file, block=128, param=["X=f32[128]", "Y=f32[128]"]
    )
    async with run_audit_app(run_audit(), run_audit) as pilot:
        file.write_text(
            f"{PTX_PROLOGUE}{STORE_SHARED}{BAR_SYNC}\n{LOAD_OTHER_WARP}\n"
            "st.global.u32 [%h+4], 0; ret; }"
        )
        await wait_until(pilot, lambda text: "resolved: race on line 11" in text)
        assert "new line 12  error[out-of-bounds]" in get_screen_text(pilot.app)
        loop = "more: add.u32 %i, %i, 1; setp.lt.u32 %q, %i, 5000; @%q bra more;"
        file.write_text(f"{PTX_PROLOGUE}mov.u32 %i, 0; {loop} st.global.u32 [%h], %v; ret; }}")
        await wait_until(pilot, lambda text: "resolved: out-of-bounds" in text)
        await submit_query(pilot, "Y[i] = X[i]")  # reports progress after the audit has finished
        assert "PASS for 128 elements" in get_details_text(pilot)


async def test_inferred_claim_updates_on_rerun_and_explicit_claim_replaces_inferred(tmp_path):
    (file := tmp_path / "k.ptx").write_text(f"{PTX_PROLOGUE}st.global.u32 [%h], %v; ret; }}")
    options = {
        "block": 128,
        "param": ["X=f32[128]", "Y=f32[128]"],
        "_prewarmed_process": PrewarmedProcess(),
    }
    run_audit = functools.partial(layouts.audit, file, **options)
    initial_audit = run_audit()
    assert not initial_audit.kernels[0].outputs
    async with run_audit_app(initial_audit, run_audit) as pilot:
        assert "Y[m] = X[m]" in get_details_text(pilot, "Kernel")
        file.write_text(f"{PTX_PROLOGUE}st.global.u32 [%h+4], %v; ret; }}")
        await wait_until(pilot, lambda text: "error[out-of-bounds]" in text)
        await wait_until_idle(pilot)
        assert "Y[m] = X[m]" not in get_details_text(pilot, "Kernel")
        file.write_text(f"{PTX_PROLOGUE}st.global.u32 [%h], %v; ret; }}")
        await wait_until(pilot, lambda text: "Y[m] = X[m]" in text)
        await submit_query(pilot, "Y[i] = X[i]")
        assert "Y[m] = X[m]" not in get_details_text(pilot, "Kernel")


async def test_list_has_one_row_for_finding_of_several_kernels():
    (kernel,) = (original := audit_example("race")).kernels
    other = replace(kernel, name="other", findings=tuple(map(replace, kernel.findings)))
    async with run_audit_app(replace(original, kernels=(kernel, other))) as pilot:
        rows = pilot.app.main_screen.model.rows
        assert [row.finding.code for row in rows if row.finding] == ["race"]
        assert "sum_turned, other" in get_details_text(pilot, "Found in")


async def test_key_bar_fits_80_columns():
    async with run_audit_app(audit_example("race"), size=(80, 24)) as pilot:
        key_bar = get_screen_text(pilot.app).splitlines()[-1]
        assert "^n Contents" in key_bar and "^l Query" in key_bar and "…" not in key_bar


@pytest.mark.parametrize("name", ["hang", "mapping"])
async def test_random_keys_cause_no_errors(name):
    keys = "f2 f3 f6 f7 f8 f9 f10 f12 ctrl+n enter enter escape tab down up right end ] t"
    rng = random.Random(name)
    async with run_audit_app(audit_example(name), size=(80, 24)) as pilot:
        for key in rng.choices(keys.split(), k=60):
            await pilot.press(key)
        await wait_until_idle(pilot)
        assert not [
            notification
            for notification in pilot.app._notifications
            if notification.severity == "error"
        ]
