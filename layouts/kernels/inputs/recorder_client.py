"""Runs a script in the recorder process, and reads the records that it writes."""

from __future__ import annotations

import contextlib
import json
import subprocess
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple, get_args

import msgspec

from layouts.kernels.inputs.diverted_writes import DivertedWrites, read_diverted_writes
from layouts.kernels.options import AuditOptions
from layouts.kernels.recorders.protocol import (
    CRASH_LOG_SUFFIX,
    ScriptEnded,
    ScriptFailed,
    TraceRecord,
)
from layouts.kernels.subprocesses import ScriptInvocation, start_recorder

_POLL_SECONDS = 0.02
_RECORD_TYPES = {
    record_type.__name__.encode(): record_type for record_type in get_args(TraceRecord)
}


class AbnormalExit(NamedTuple):
    """The recorder stopped before the script ended. `status` is None after a timeout."""

    status: int | None


class CrashLogText(NamedTuple):
    """The `text` of the recorder's crash log, after a failure."""

    text: str


def record_script(
    options: AuditOptions, architecture: str
) -> Generator[TraceRecord | AbnormalExit | CrashLogText | DivertedWrites | None, None, None]:
    """Run the script `options.file`, and yield its records and then its diverted writes.

    The crash log precedes a failure. None is yielded at each poll that finds no record.
    Closing the generator kills the recorder and
    its subprocesses.
    """
    with contextlib.ExitStack() as stack:
        invocation = ScriptInvocation(options.python, options.file, options.args, architecture)
        prewarmed_process = options.prewarmed_process
        recorder = prewarmed_process and prewarmed_process.acquire_process(invocation, stack)
        recorder = recorder or stack.enter_context(start_recorder(invocation, options.quiet))
        for record in _poll_records(
            recorder.record_file, recorder.process, time.monotonic() + options.timeout
        ):
            if prewarmed_process and isinstance(record, ScriptEnded):
                prewarmed_process.start_process(invocation, record.modules)
            if isinstance(record, ScriptFailed | AbnormalExit):
                with contextlib.suppress(OSError):  # the recorder may not have created it
                    crash_log = Path(f"{recorder.record_file}{CRASH_LOG_SUFFIX}")
                    yield CrashLogText(crash_log.read_text("utf-8", "replace"))
            yield record
        yield read_diverted_writes(recorder.journal_file, recorder.scratch_directory)


def _poll_records(
    record_file: Path, process: subprocess.Popen[bytes], deadline: float
) -> Iterator[TraceRecord | AbnormalExit | None]:
    """Yield each record that `process` appends to `record_file`, or None while it is idle.

    The last is `ScriptEnded`, or `AbnormalExit` if the process exits first or the monotonic time
    `deadline` passes.
    """
    with record_file.open("rb") as stream:
        line = b""
        while True:
            status = process.poll()
            line += stream.readline()
            if line.endswith(b"\n"):
                name, _, fields = line.partition(b" ")
                # A path that is not UTF-8 has lone surrogates, which `json` accepts and msgspec
                # rejects.
                record = msgspec.convert(json.loads(fields), _RECORD_TYPES[name], str_keys=True)
                line = b""
                yield record
                if isinstance(record, ScriptEnded):
                    return
            elif status is not None or time.monotonic() > deadline:
                yield AbnormalExit(status)
                return
            else:
                yield None
                time.sleep(_POLL_SECONDS)
