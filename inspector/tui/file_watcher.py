"""Notification of changes to a set of files."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import watchfiles

from inspector.tui.jobs import Job, JobThread


class FileWatcher:
    """Calls `on_change`, on its own thread, when a watched file changes.

    A file that is deleted stays watched.
    """

    def __init__(
        self, on_change: Callable[[], object], on_failure: Callable[[Exception], None]
    ) -> None:
        self._on_change, self._thread = on_change, JobThread(on_failure)
        self._files: frozenset[Path] = frozenset()
        self._started_event = threading.Event()

    @property
    def is_starting(self) -> bool:
        return self._thread.is_busy and not self._started_event.is_set()

    def add_files(self, files: Iterable[Path]) -> None:
        """Also watch those of `files` whose directory exists."""
        all_files = self._files | {path.resolve() for path in files if path.parent.is_dir()}
        if all_files != self._files:
            self._files, self._started_event = all_files, threading.Event()
            self._thread.replace_job(self._watch_files)

    def _watch_files(self, job: Job) -> None:
        # Many editors save by replacing the file, so watch the parent directories.
        files, started_event = self._files, self._started_event
        for changes in watchfiles.watch(
            *{file.parent for file in files},
            watch_filter=lambda _, path: Path(path) in files,
            stop_event=job.stop_event,
            rust_timeout=100,
            yield_on_timeout=True,
            recursive=False,
        ):
            started_event.set()
            if changes:
                self._on_change()

    def close(self) -> None:
        self._thread.shut_down(1)
