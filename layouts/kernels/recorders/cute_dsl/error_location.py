"""Finds the lines of the user's code at which an exception or a compiler diagnostic arose."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType

from .variable_tracer import FramePosition, find_enclosing_function, is_user_file

_MAX_MESSAGE_LENGTH = 1000
ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")
# The compiler's errors quote the source.
SOURCE_EXCERPT = re.compile(r"(?m)^[ >]*(\d* *\||--> |in function `).*")
# The DSL and MLIR each have a format for a location. Its column is our stack id.
_DSL_LOCATION = re.compile(r"--> (.+?):(\d+)(?::(\d+))?$", re.MULTILINE)
MLIR_LOCATION = re.compile(r'"([^"\n]+)":(\d+):(\d+):? ?')


def iter_error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, and then each exception that caused it or was being handled."""
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def list_error_frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames of `error` with their lines, outermost first.

    The DSL replaces some exceptions with its own, so the frames of such a cause are included.
    """
    frames = [*traceback.walk_tb(error.__traceback__)]
    if error.__cause__ and type(error).__module__.startswith("cutlass"):
        cause_frames = list_error_frames(error.__cause__)
        if frames and cause_frames and frames[-1][0] is cause_frames[0][0]:
            frames[-1:] = cause_frames
    return frames


def locate_error(
    error: BaseException, stacks: Sequence[Sequence[FramePosition]], is_in_dsl: bool
) -> list[tuple[str, int]]:
    """Return the file and line of each user frame that led to `error`, innermost first.

    `stacks` are the call stacks of the traced operations, by 1-based id. An installed package
    counts as user code only if `is_in_dsl`, where it may define the kernel.
    """
    all_frames = [(frame.f_code.co_filename, line) for frame, line in list_error_frames(error)]
    user_frames = (
        (file, line)
        for file, line in reversed(all_frames)
        if is_user_file(file) and (is_in_dsl or "-packages" not in file)
    )
    # The DSL turns each loop body and branch into a function, whose call the user did not write.
    groups = itertools.groupby(user_frames, lambda frame: find_enclosing_function(*frame))
    frames = [next(group) for _, group in groups]
    if isinstance(error, SyntaxError) and error.lineno and is_user_file(error.filename or "<"):
        return [(str(error.filename), error.lineno), *frames]
    text = (
        ANSI_COLOR.sub("", str(error))
        if is_in_dsl or type(error).__module__.startswith("cutlass")
        else ""
    )
    locations = (*_DSL_LOCATION.findall(text), *MLIR_LOCATION.findall(text))
    reported = next((location for location in locations if is_user_file(location[0])), None)
    if not reported or (location := (reported[0], int(reported[1]))) in all_frames:
        return frames
    stack_id = int(reported[2] or 0)
    positions = stacks[stack_id - 1] if 0 < stack_id <= len(stacks) else ()
    stack = [(file, line) for file, line, _ in positions]
    return [*(stack if stack[:1] == [location] else [location]), *frames]


def format_error_message(error: BaseException) -> str:
    """Return the type and the message of `error` on one line, without locations or source text."""
    # The DSL formats an error as a multi-line colored box. Its `message` attribute has the reason.
    text = getattr(error, "msg" if isinstance(error, SyntaxError) else "message", None) or error
    if "Verification Failed" in str(text) and (cause := getattr(error, "cause", None)):
        text = cause
    text = SOURCE_EXCERPT.sub("", MLIR_LOCATION.sub("", ANSI_COLOR.sub("", str(text))))
    text = re.sub(r"\berror: (compiler pass failed)?", "", " ".join(text.split()))
    message = f"{type(error).__name__.lstrip('_')}: {' '.join(text.split())}"
    return message.removesuffix(": ")[:_MAX_MESSAGE_LENGTH]
