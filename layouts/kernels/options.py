"""The options of an audit, and the progress events that it reports."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from layouts.core.errors import LayoutError
from layouts.core.pluralize import format_count
from layouts.kernels.analysis.claims.claim import ParsedClaim
from layouts.kernels.subprocesses import PrewarmedProcess

# Every block, the cluster that contains one block, or None for the default sample.
BlockSelection = Literal["all"] | tuple[int, ...] | None


class ProgressEvent(NamedTuple):
    """The current stage of an audit, as passed to the `progress` callback.

    `subject` is the file, function or kernel that is being processed.
    """

    verb: Literal["starting", "compiling", "reading", "running"]
    subject: str
    instructions: int = 0  # the number simulated so far in the current kernel

    def __str__(self) -> str:
        count_suffix = (
            f": {format_count(self.instructions, 'instruction')}" if self.instructions else ""
        )
        return f"{self.verb} {self.subject}{count_suffix}"


def parse_dimensions(value: object) -> tuple[int, ...] | None:
    """Return the dimensions of a block, grid or cluster, or None if `value` is None.

    `value` is an integer, an iterable of up to three integers, or the text `X[,Y[,Z]]`.
    """
    if value is None:
        return None
    parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    text = ",".join(map(str, parts))
    if not re.fullmatch(r"\s*[0-9]{1,10}(\s*[,x]\s*[0-9]{1,10}){0,2}\s*", text):
        raise LayoutError(
            f"invalid dimensions {text!r}: expected X[,Y[,Z]], with non-negative integers"
        )
    return tuple(map(int, re.findall(r"[0-9]+", text)))


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """The normalized arguments of `layouts.audit`.

    `parameters`, `claims`, `followed_elements`, `ignored_codes` and `overrides` hold the values of
    `--param`, `--expect`, `--follow`, `--ignore` and `--set`. `args` go to the script or to nvcc.
    `timeout` is in seconds, and `shared` in bytes.
    """

    file: str
    args: tuple[str, ...]
    arch: str | None
    python: str
    timeout: float
    block: tuple[int, ...] | None
    grid: tuple[int, ...] | None
    cluster: tuple[int, ...] | None
    shared: int | None
    parameters: Sequence[object]
    blocks: BlockSelection
    claims: Sequence[ParsedClaim]
    followed_elements: Sequence[str]
    ignored_codes: Sequence[str]
    baseline: str | None
    strict: bool
    kernel: str | None
    tune: bool
    quiet: bool
    report_progress: Callable[[ProgressEvent], object]
    instance: str | None
    overrides: Mapping[str, str]
    prewarmed_process: PrewarmedProcess | None

    def is_kernel_selected(self, *names: str) -> bool:
        """Return whether `--kernel` is absent, or matches one of a kernel's `names`.

        It matches a whole name, or its last dot-separated components.
        """
        selector = self.kernel
        return selector is None or any(
            name == selector or name.endswith(f".{selector}") for name in names
        )

    def start_kernel_progress(self, kernel_name: str) -> Callable[[int], None]:
        """Report that `kernel_name` starts, and return a callback for its instruction count."""

        def report_instruction_count(instruction_count: int) -> None:
            self.report_progress(ProgressEvent("running", kernel_name, instruction_count))

        report_instruction_count(0)
        return report_instruction_count
