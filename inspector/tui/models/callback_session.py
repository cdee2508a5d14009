"""The callback file that the user has chosen in the app, which is reloaded when it is saved."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from inspector.tui.file_watcher import FileWatcher
from inspector.tui.jobs import Job, JobThread
from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.errors import LayoutError
from layouts.core.pluralize import format_count
from layouts.formulas.callback_file import CallbackFile


class CallbackSession:
    """Runs the file `path`, whose current version is `file`.

    `on_saved` is called when the file or a module that it imports changes, and `on_loaded` when a
    version has been executed. Both are called on background threads.
    """

    def __init__(
        self,
        path: Path,
        on_saved: Callable[[], object],
        on_loaded: Callable[[CallbackFile], object],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.file = CallbackFile(path, captures_output=True)
        self._on_loaded = on_loaded
        self._watcher, self._load_thread = FileWatcher(on_saved, on_failure), JobThread(on_failure)
        self._watcher.add_files([path])
        self._load_thread.replace_job(partial(self._wait_until_loaded, self.file))

    @property
    def is_busy(self) -> bool:
        return self._load_thread.is_busy or self._watcher.is_starting

    @property
    def function_names(self) -> list[str]:
        return list(self.file.arities or ())

    @property
    def title(self) -> str:
        """The file's name and state, for the editor's border."""
        if self.file.load_error:
            state = "✗ not loaded"
        elif self.file.arities is None:
            state = "loading, esc cancels"
        else:
            state = format_count(len(self.file.arities), "function")
        return f"{self.file.path.name} ({state})"

    def reload_file(self) -> None:
        """Replace `file` with a new version in a new process, and kill the previous process."""
        previous, self.file = self.file, CallbackFile(self.file.path, captures_output=True)
        self._load_thread.replace_job(partial(self._wait_until_loaded, self.file))
        previous.close()

    def close(self) -> None:
        self.file.close()
        self._load_thread.shut_down(1)
        self._watcher.close()

    def _wait_until_loaded(self, file: CallbackFile, job: Job) -> None:
        with contextlib.suppress(LayoutError):  # it is kept in `file.load_error`
            file.wait_until_loaded(replace(BLOCKING_CONTEXT, checkpoint=job.check_cancelled))
        job.check_cancelled()
        self._watcher.add_files(file.source_files)
        self._on_loaded(file)
