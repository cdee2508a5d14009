"""Compiles a CUDA file to PTX, which is cached by the preprocessed source and nvcc's commands."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

import platformdirs

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.kernels.options import AuditOptions, ProgressEvent
from layouts.kernels.subprocesses import run_subprocess
from layouts.kernels.toolchain.nvcc_errors import NvccError, parse_first_error
from layouts.syntax.file_types import read_source_file

_MAX_CACHED_FILES = 32
_TEMPORARY_FILE = re.compile(r'[^\s"=]*tmpxft_[0-9a-f]+_')
_SEARCH_PATH = re.compile(r"^#\$ (?:LD_LIBRARY_)?PATH=.*", re.MULTILINE)
_LINE_MARKER = re.compile(rb'\n# 1 "([^<"][^"]*)"')


class BuildPlan(NamedTuple):
    """nvcc's `command`, and its expansion with options files and environment variables.

    `steps` is the output of `--dryrun`, without what differs between identical runs. `macros` and
    `include_directories` are only those that the user specified.
    """

    command: list[str]
    steps: str
    macros: Mapping[str, str]
    include_directories: tuple[Path, ...]
    ptxas_options: tuple[str, ...]


def _get_cutlass_flags(file: str) -> list[str]:
    """Return the flags of CUTLASS's own build if `file` is in a CUTLASS checkout, else none."""
    root = next(
        (parent for parent in Path(file).resolve().parents if (parent / "include/cute").is_dir()),
        None,
    )
    return (
        [f"-I{root / 'include'}", f"-I{root / 'tools/util/include'}", "--expt-relaxed-constexpr"]
        if root
        else []
    )


def _run_nvcc(options: AuditOptions, command: list[str], output: IO[bytes] | None = None) -> int:
    """Run `command` within `options.timeout`, and return its exit status."""
    with (
        tempfile.TemporaryDirectory(prefix="cute-inspect-") as directory,
        run_subprocess(
            command, options.quiet, os.environ | {"TMPDIR": directory}, output
        ) as process,
    ):
        try:
            return process.wait(options.timeout)
        except subprocess.TimeoutExpired:
            raise LayoutError(
                f"nvcc exceeded the time limit of {options.timeout:g} s; raise it with --timeout"
            ) from None


def _capture_nvcc(options: AuditOptions, command: list[str]) -> bytes | None:
    """Return all that `command` prints, or None if it fails."""
    with tempfile.TemporaryFile() as output:
        status = _run_nvcc(options, command, output)
        output.seek(0)
        return None if status else output.read()


def _compile_uncached(options: AuditOptions, command: list[str]) -> str:
    """Run nvcc's `command` with `-ptx`, and return the PTX. Raise `NvccError` if it fails."""
    options.report_progress(ProgressEvent("compiling", options.file))
    with (
        tempfile.TemporaryDirectory(prefix="cute-inspect-") as directory,
        tempfile.TemporaryFile() as log,
    ):
        ptx_file = Path(directory, "kernel.ptx")
        status = _run_nvcc(options, [*command, "-ptx", "-o", str(ptx_file)], log)
        log.seek(0)
        output = log.read().decode(errors="replace")
        if not options.quiet:
            sys.stderr.write(output)
        if status:
            raise NvccError(
                f"nvcc could not compile {options.file}; pass its flags after --",
                parse_first_error(output, options.file),
            )
        return read_source_file(ptx_file, limits.MAX_PTX_BYTES)


def _parse_ptxas_options(steps: str) -> tuple[str, ...]:
    """Return the options of the ptxas command in `steps`, without its target and its files."""
    command = re.search(r'^#\$ ptxas -arch=\w+ (.*?)"[^"]*\.ptx"', steps, re.MULTILINE)
    return tuple(shlex.split(command[1])) if command else ()


def plan_build(options: AuditOptions, architecture: str) -> BuildPlan:
    """Return how nvcc will compile `options.file` for `architecture`, without compiling it."""
    if not (nvcc := shutil.which("nvcc")):
        raise LayoutError(
            f"{options.file} needs nvcc on PATH; "
            "install it, or pass PTX compiled with -ptx -lineinfo"
        )
    cutlass_flags = _get_cutlass_flags(options.file)
    command = [
        nvcc,
        "-lineinfo",
        f"-arch={architecture}",
        options.file,
        *options.args,
        *cutlass_flags,
    ]
    if (output := _capture_nvcc(options, [*command, "--dryrun", "-fatbin"])) is None:
        _compile_uncached(options, command)  # prints nvcc's diagnostic, and raises
    steps = _SEARCH_PATH.sub("", _TEMPORARY_FILE.sub("", os.fsdecode(output or b"")))
    # nvcc quotes the values of the user's flags, and not those of its own.
    definitions = re.findall(r' -D "((?:\\.|[^"\\])*)"', steps)
    macros = (re.sub(r"\\(.)", r"\1", text).partition("=") for text in definitions)
    directories = dict.fromkeys(re.findall(r' -I"([^"]*)"', steps))
    return BuildPlan(
        command,
        steps,
        {name: value or "1" for name, _, value in macros},
        tuple(Path(path) for path in directories if f"-I{path}" not in cutlass_flags),
        _parse_ptxas_options(steps),
    )


def compile_to_ptx(options: AuditOptions, plan: BuildPlan) -> str:
    """Return the PTX of `plan`, from the cache if the preprocessor's output is unchanged.

    Only the preprocessor can tell which file an `#include` or a `__has_include` now finds.
    """
    start_time = time.time()
    if (source := _capture_nvcc(options, [*plan.command, "-E"])) is None:
        return _compile_uncached(options, plan.command)
    key = hashlib.sha256(source)
    key.update(os.fsencode(repr([plan.steps, os.getcwd(), os.stat(plan.command[0]).st_mtime])))
    cache_directory = platformdirs.user_cache_path("cute-inspect") / "ptx"
    cache_file = cache_directory / f"{key.hexdigest()[:32]}.ptx"
    with contextlib.suppress(LayoutError):  # a cache miss
        return read_source_file(cache_file, limits.MAX_PTX_BYTES)
    ptx = _compile_uncached(options, plan.command)
    with contextlib.suppress(OSError):  # without a cache entry, the next audit compiles again
        files = filter(os.path.isfile, set(_LINE_MARKER.findall(b"\n" + source)))
        # A file that changed during compilation may not match the key.
        if all(os.stat(file).st_mtime < start_time for file in files):
            cache_directory.mkdir(parents=True, exist_ok=True)
            partial_path = cache_file.with_suffix(f".{os.getpid()}")
            partial_path.write_text(ptx, encoding="utf-8")
            partial_path.replace(cache_file)
            oldest_first = sorted(cache_directory.iterdir(), key=os.path.getmtime)
            for stale_file in oldest_first[:-_MAX_CACHED_FILES]:
                stale_file.unlink()
    return ptx
