"""Locates the first error in the output of nvcc."""

from __future__ import annotations

import os
import re

from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.kernels.results import FailureDetails

# The front end prints `file(line)`, and the host preprocessor `file:line:column`.
_ERROR_LINE = re.compile(
    r"^(\S.*?)(?:\((\d+)\)|:(\d+)(?::\d+)?): (?:catastrophic |fatal )?error(?: #[\w-]+)?: (.*)",
    re.MULTILINE,
)
_INSTANTIATION = re.compile(r" at line (\d+)(?: of (.+))?$", re.MULTILINE)
_UNLOCATED_ERROR = re.compile(r"^.*\b(?:error|fatal)\b.*", re.MULTILINE)


class NvccError(LayoutError):
    """nvcc rejected a file. `details` has its first error."""

    def __init__(self, message: str, details: FailureDetails) -> None:
        super().__init__(message)
        self.details = details


def parse_first_error(output: str, source: str) -> FailureDetails:
    """Return the first error in nvcc's `output` for the file `source`.

    Its stack has the error's line and those of the instantiations that led to it. Files outside the
    directory of `source` are libraries, and are omitted unless the error involves no other file.
    """
    source = os.path.abspath(source)
    if not (error := _ERROR_LINE.search(output)):
        line = _UNLOCATED_ERROR.search(output)
        message = " ".join(line[0].split()) if line else "nvcc failed without an error message"
        return FailureDetails("compilation", message, (Span(source, 1),))
    spans = [Span(os.path.abspath(error[1]), int(error[2] or error[3]))]
    next_error = _ERROR_LINE.search(output, error.end())
    context = output[error.end() : next_error.start() if next_error else None].split("\n\n")[0]
    for line_number, file in _INSTANTIATION.findall(context):
        # nvcc omits the file if it is that of the error.
        spans.append(Span(os.path.abspath(file or error[1]), int(line_number)))
    directory = os.path.join(os.path.dirname(source), "")
    user_spans = [span for span in spans if str(span.file).startswith(directory)]
    message = error[4]
    if user_spans and user_spans[0] != spans[0]:
        message += f" (in {os.path.basename(error[1])}:{spans[0].line})"
    return FailureDetails("compilation", message, tuple(user_spans or spans))
