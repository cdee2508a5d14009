"""Describes the changes to files that a script made after its first launch."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from layouts.kernels.recorders.protocol import JournalEvent

_MAX_LISTED_NAMES = 20


class DivertedWrites(NamedTuple):
    """Notes for the user on the file changes that the recorder diverted or reverted."""

    notes: list[str]


def _join_names(names: Sequence[str]) -> str:
    """Return the first `names`, with paths in the working directory made relative."""
    listed = ", ".join(name.removeprefix(f"{os.getcwd()}/") for name in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def read_diverted_writes(journal_file: Path, scratch_directory: str) -> DivertedWrites:
    """Return notes on the events in `journal_file`, whose copies are in `scratch_directory`."""
    names_by_event: dict[JournalEvent, dict[str, None]] = defaultdict(dict)
    for line in journal_file.read_text("ascii").split("\n")[:-1]:
        event, name = json.loads(line)
        names_by_event[event][name] = None
    written_paths = [
        path for path in names_by_event["written"] if os.path.lexists(scratch_directory + path)
    ]
    deleted_paths = {
        path
        for path in names_by_event["hidden"]
        if os.path.lexists(path) and not os.path.lexists(scratch_directory + path)
    }
    names_by_message = {
        "no kernel is run, so the script's writes after its first launch were diverted to "
        f"{scratch_directory}, each under its absolute path": written_paths,
        "the script deleted or renamed these files after its first launch, and they were "
        "kept": sorted(
            path for path in deleted_paths if os.path.dirname(path) not in deleted_paths
        ),
        "the script deleted or truncated these output files before its first launch, and they "
        "were restored": [*names_by_event["restored"]],
        "the script ran these commands after its first launch, and their writes were not "
        "diverted": [*names_by_event["executed"]],
    }
    return DivertedWrites(
        [f"{message}: {_join_names(names)}" for message, names in names_by_message.items() if names]
    )
