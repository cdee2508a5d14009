"""Runs ptxas, if installed, for each kernel's registers, spills, barriers and errors."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from layouts.kernels.analysis.costs.resources import PtxasUsage
from layouts.kernels.subprocesses import run_subprocess

_TIMEOUT_SECONDS = 120
_FUNCTION_USAGE = re.compile(
    r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores[^\n]*\n"
    r"[^\n]*Used (\d+) registers(?:, used (\d+) barriers)?"
)
_ERROR_LINE = re.compile(r"^ptxas (?:.*, (line \d+); )?(?:error|fatal) *: (.*)", re.MULTILINE)
# These errors concern the installed ptxas or a later link step, and not the kernel.
_TOOLCHAIN_ERROR = re.compile(
    r"not defined for option 'gpu-name'|Unsupported \.(?:version|target)|Unresolved extern"
    r"|Memory allocation failure|Internal error"
)


@functools.cache
def _query_max_ptx_version(ptxas: str) -> tuple[int, int]:
    """Return the newest PTX ISA version that the executable `ptxas` accepts.

    It is derived from the CUDA release: 13.0 accepts up to 9.0, and 12.8 up to 8.7.
    """
    version_text = subprocess.run(
        [ptxas, "--version"], capture_output=True, text=True, check=False
    ).stdout
    major, minor = (
        map(int, release.groups())
        if (release := re.search(r"release (\d+)\.(\d+)", version_text))
        else (99, 0)
    )
    return major - 4, minor - (major == 12 and minor > 5)


def _parse_errors(log: str) -> tuple[str, ...]:
    """Return the errors in ptxas's `log` that are faults of the module."""
    if _TOOLCHAIN_ERROR.search(log):
        return ()
    errors = (
        f"PTX {line}: {message}" if line else message
        for line, message in _ERROR_LINE.findall(log)
        if "aborted due to errors" not in message
    )
    return tuple(dict.fromkeys(errors))


@contextlib.contextmanager
def start_ptxas(
    ptx: str, target: str, options: Sequence[str] = ()
) -> Iterator[Callable[[str], PtxasUsage | None]]:
    """Assemble `ptx` for `target` in the background, and yield a function for the results.

    That function takes a kernel's symbol, waits for ptxas, and returns the kernel's resource usage.
    The counts are None if ptxas is not installed. `options` are passed to ptxas.
    """
    if not (ptxas := shutil.which("ptxas")):
        yield lambda _: PtxasUsage(target)
        return

    def clamp_version(directive: re.Match[str]) -> str:
        """Return the `.version` `directive`, lowered to the newest that ptxas accepts.

        The DSL bundles a newer assembler than most toolkits have, but seldom needs its features.
        """
        return ".version {}.{}".format(
            *min((int(directive[1]), int(directive[2])), _query_max_ptx_version(ptxas))
        )

    supported_ptx = re.sub(r"\.version (\d+)\.(\d+)", clamp_version, ptx, count=1)
    with tempfile.TemporaryDirectory(prefix="cute-inspect-") as directory:
        ptx_file, log_file = Path(directory, "kernel.ptx"), Path(directory, "log")
        ptx_file.write_text(supported_ptx, encoding="utf-8")
        command = [ptxas, "-v", f"-arch={target}", *options, str(ptx_file), "-o", os.devnull]
        with log_file.open("wb") as output, run_subprocess(command, True, output=output) as process:

            def get_usage(symbol: str) -> PtxasUsage:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_TIMEOUT_SECONDS)
                log_text = log_file.read_text(errors="replace")
                counts = next(
                    (row[1:] for row in _FUNCTION_USAGE.findall(log_text) if row[0] == symbol), None
                )
                stack_bytes, spill_bytes, register_count, barrier_count = (
                    int(count) if count else None for count in counts or [""] * 4
                )
                # A ptxas that is older than the PTX also rejects valid instructions.
                errors = _parse_errors(log_text) if supported_ptx == ptx else ()
                return PtxasUsage(
                    target, stack_bytes, spill_bytes, register_count, barrier_count, errors
                )

            yield get_usage
