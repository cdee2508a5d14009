"""Persistence of the instance and the overrides last entered in the TUI for each source file."""

from __future__ import annotations

import contextlib
import hashlib
import os
from dataclasses import replace
from pathlib import Path

import msgspec
import platformdirs

from inspector.files import write_text
from inspector.tui.open_requests import OpenSourceRequest
from layouts.core.errors import LayoutError
from layouts.syntax.file_types import read_text_file


class _SavedOptions(msgspec.Struct):
    """The JSON record for one source file. `given` holds the overrides."""

    instance: str | None
    given: dict[str, str]


def _get_options_path(file: str) -> Path:
    key = hashlib.sha256(os.fsencode(Path(file).resolve())).hexdigest()[:24]
    return platformdirs.user_state_path("cute-inspect") / "values" / f"{key}.json"


def merge_saved_options(request: OpenSourceRequest) -> OpenSourceRequest:
    """Return `request` merged with the options saved for its file.

    Those of `request` take priority.
    """
    try:
        saved = msgspec.json.decode(
            read_text_file(_get_options_path(request.file)), type=_SavedOptions
        )
    except (LayoutError, msgspec.DecodeError):  # none were saved, or the file is corrupt
        return request
    overrides = saved.given | dict(request.overrides)
    return replace(request, instance=request.instance or saved.instance, overrides=overrides)


def save_options(request: OpenSourceRequest) -> None:
    """Save the instance and overrides of `request` for its file. Raise LayoutError on failure."""
    path = _get_options_path(request.file)
    with contextlib.suppress(OSError):  # write_text reports the error
        path.parent.mkdir(parents=True, exist_ok=True)
    write_text(
        path,
        [msgspec.json.encode(_SavedOptions(request.instance, dict(request.overrides))).decode()],
    )
