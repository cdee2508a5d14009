"""Text snapshots of complete screens. `make screenshots` regenerates them."""

import os
import re
from pathlib import Path

import pytest

import layouts
from inspector.files import EXAMPLES
from inspector.tui.app import InspectorApp
from inspector.tui.open_requests import OpenAuditRequest, OpenSourceRequest, OpenTextRequest
from tests.support.evaluation import DATA_DIRECTORY
from tests.support.tui_driver import (
    get_screen_text,
    go_to_line,
    press_keys,
    wait_until,
    wait_until_idle,
)

SNAPSHOT_DIRECTORY = Path(__file__).parent.with_name("snapshots")


def make_example_app_factory(name):
    return lambda: InspectorApp(OpenTextRequest((EXAMPLES / f"{name}.cute").read_text()))


def create_source_app():
    return InspectorApp(
        OpenSourceRequest(str(DATA_DIRECTORY / "source" / "copy.cu"), "wide", {"threadIdx.x": "37"})
    )


def create_audit_app():
    return InspectorApp(OpenAuditRequest(layouts.audit(DATA_DIRECTORY / "audit-format-1.json")))


# name: (app factory, terminal size, prefix of the line to select, keys)
SCREENS = {
    "first": (make_example_app_factory("tutorial"), (80, 24), "", []),
    "banks": (make_example_app_factory("gemm_smem"), (120, 40), "reads", []),
    "pinned": (make_example_app_factory("conversions"), (200, 50), "acc ", ["f12", "down", "f3"]),
    "kernel": (create_source_app, (120, 40), "  Tensor from", []),
    "audit": (create_audit_app, (120, 40), "", []),
}


@pytest.mark.parametrize("name", SCREENS)
async def test_screen_matches_snapshot(name):
    create_app, size, line_prefix, keys = SCREENS[name]
    async with create_app().run_test(size=size) as pilot:
        await wait_until_idle(pilot)
        if line_prefix:
            await go_to_line(pilot, line_prefix)
        await press_keys(pilot, *keys)
        await wait_until(pilot, lambda text: "f1 Help" in text)
        # Drop the last two lines, which depend on the local GPU and on Textual's key order.
        snapshot = "".join(f"{line}\n" for line in get_screen_text(pilot.app).splitlines()[:-2])
        snapshot = re.sub("[▁-▇]", " ", snapshot)  # partial blocks at the ends of scrollbars
    path = SNAPSHOT_DIRECTORY / f"{name}.txt"
    if os.environ.get("WRITE_SNAPSHOTS"):
        path.write_text(snapshot, encoding="utf-8")
    assert snapshot == path.read_text(encoding="utf-8")
