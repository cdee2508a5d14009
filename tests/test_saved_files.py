"""Files that earlier releases saved must open without loss.

Each file in `data/saved` was written by a release, and is never edited. The audits' file names
were made relative. Format 1 is from commit da48cba, and format 2 and the draft from 5d6291c.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from inspector.tui.models.saved_options import merge_saved_options
from inspector.tui.open_requests import OpenSourceRequest
from tests.support.cli_runner import run_cli_in_process
from tests.support.evaluation import DATA_DIRECTORY
from tests.support.tui_driver import press_keys, run_sheet_app

SAVED_DIRECTORY = DATA_DIRECTORY / "saved"
AUDIT_PATHS = [
    DATA_DIRECTORY / "audit-format-1.json",
    *sorted(SAVED_DIRECTORY.glob("format-*.json")),
]
# Recomputed when an audit is opened: prose, and outcomes that depend on the blocks that it checked.
RECOMPUTED_KEYS = {"audit_format", "checks", "error", "warnings", "declaration"}


def assert_contains(actual, expected, path="audit"):
    """Assert that `actual` has every value of `expected`. It may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key}"
            if key in RECOMPUTED_KEYS and not isinstance(value, list):
                assert bool(actual[key]) == bool(value), f"{path}.{key}"
            elif key == "gaps":  # a gap for the unchecked blocks may come first
                assert_contains(actual[key][len(actual[key]) - len(value) :], value, f"{path}.gaps")
            else:
                assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == expected, path


def copy_to_state_directory(name, relative_path):
    destination = Path(os.environ["XDG_STATE_HOME"], "cute-inspect", relative_path)
    destination.parent.mkdir(parents=True)
    shutil.copy(SAVED_DIRECTORY / name, destination)


@pytest.mark.parametrize("path", AUDIT_PATHS, ids=lambda path: path.name)
def test_saved_audit_opens_without_loss(path):
    saved = json.loads(path.read_text())
    flags = ["--tune"] if any(kernel["fixes"] for kernel in saved["kernels"]) else []
    assert_contains(
        json.loads(run_cli_in_process("audit", path, "--format", "json", *flags).stdout), saved
    )


@pytest.mark.parametrize("name", ["values-format-1.json", "values-format-2.json"])
def test_saved_scan_options_are_restored(tmp_path, name):
    source_path = (tmp_path / "tile.h").resolve()
    digest = hashlib.sha256(os.fsencode(source_path)).hexdigest()[:24]
    copy_to_state_directory(name, f"values/{digest}.json")
    expected = OpenSourceRequest(str(source_path), "Tile<64>", {"N": "8", "T": "half_t"})
    assert merge_saved_options(OpenSourceRequest(str(source_path))) == expected


async def test_saved_draft_opens_without_loss():
    copy_to_state_directory("draft.cute", "drafts/2027-01-08_14-28-09_431d_untitled.cute")
    async with run_sheet_app() as pilot:
        await press_keys(pilot, "ctrl+o", *"431d", "enter")
        expected = (SAVED_DIRECTORY / "draft.cute").read_text(encoding="utf-8")
        assert pilot.app.main_screen.editor.text == expected
