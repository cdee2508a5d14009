"""Requests to open a sheet, a source file or an audit. The type determines the screen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layouts.kernels.results import Audit
    from layouts.kernels.subprocesses import PrewarmedProcess


@dataclass(frozen=True)
class OpenTextRequest:
    """A request to edit `text` as a sheet, whose file is `path`.

    If `is_pasted`, the text is normalized like a paste, and the cursor starts at its end.
    `callback_path` is a Python file to execute, which the user has named.
    """

    text: str = ""
    path: Path | None = None
    overrides: Mapping[str, int] = field(default_factory=dict)
    is_pasted: bool = False
    callback_path: Path | None = None


@dataclass(frozen=True)
class OpenSheetRequest:
    """A request to read and edit the sheet, example or draft at `path`."""

    path: Path


@dataclass(frozen=True)
class OpenSourceRequest:
    """A request to scan `file`. `scan_options` are further keyword arguments of `layouts.scan`."""

    file: str
    instance: str | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)
    scan_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OpenAuditRequest:
    """A request to show `audit`.

    `rerun_audit` is `layouts.audit` with its arguments bound, and is called when the file is saved.
    `prewarmed_process` is one of those arguments. `script_args` are the arguments of the audited
    script.
    """

    audit: Audit
    rerun_audit: Callable[..., Audit] | None = None
    prewarmed_process: PrewarmedProcess | None = None
    script_args: Sequence[str] = ()


type OpenRequest = OpenTextRequest | OpenSheetRequest | OpenSourceRequest | OpenAuditRequest
