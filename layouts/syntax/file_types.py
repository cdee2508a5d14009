"""Classification of input files by suffix, and reading them as size-limited UTF-8 text."""

from __future__ import annotations

import contextlib
import io
import re
import sys
from pathlib import Path

from layouts.core import limits
from layouts.core.errors import LayoutError

CPP_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".hh", ".hxx", ".cpp", ".cc", ".cxx", ".inl")
TTGIR_SUFFIXES = (".ttgir", ".glir", ".mlir", ".ttir")


def is_source_path(path: str) -> bool:
    """Return whether `path` names a C++, Python or TTGIR file, as opposed to an expression."""
    return (
        path.lower().endswith((".py", *CPP_SUFFIXES, *TTGIR_SUFFIXES))
        and not re.search(r"[\n(=]", Path(path).name)
        and "\n" not in path
    )


def read_text_file(
    path: str | Path, max_bytes: int = limits.MAX_SHEET_BYTES, errors: str = "strict"
) -> str:
    """Return the UTF-8 text of the file `path`, or of standard input if `path` is `-`.

    Raise `LayoutError` if it cannot be read or decoded, or is longer than `max_bytes`.
    """
    name = "standard input" if path == "-" else path
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise LayoutError(f"{name} exceeds the limit of {max_bytes >> 20} MB")
        return data.decode("utf-8-sig", errors)
    except OSError as error:
        raise LayoutError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise LayoutError(
            f"{name} is not UTF-8 text (line {line_number}); save it as UTF-8"
        ) from None


def read_source_file(path: str | Path, max_bytes: int = limits.MAX_SHEET_BYTES) -> str:
    """Return the source file at `path` with LF line endings, as a compiler reads it.

    Bytes that are not UTF-8 are replaced, since a compiler accepts them in a comment.
    """
    if "\0" in (text := read_text_file(path, max_bytes, "replace")):
        raise LayoutError(f"{path} is not UTF-8 text; save it as UTF-8")
    return io.StringIO(text, newline=None).read()
