"""Loading of a source file with the scanner for its language."""

from __future__ import annotations

from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.frontend.program_scan import ProgramScan
from layouts.frontend.scan_result import Scan, ScanOptions
from layouts.frontend.ttgir_scan import TtgirScan
from layouts.syntax.file_types import TTGIR_SUFFIXES, read_source_file


def scan_file(file: str, options: ScanOptions, context: Context) -> Scan:
    """Read and scan `file`: as TTGIR if its suffix says so, and else as C++ or Python."""
    text = read_source_file(file)
    try:
        if file.lower().endswith(TTGIR_SUFFIXES):
            return TtgirScan(text, file, options, context)
        return ProgramScan(text, file, options, read_source_file, context)
    except LayoutError as error:
        raise error.replace_message(f"{file}: {error.message}") from None
