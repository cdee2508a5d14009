"""Every limit on input size and work. docs/sheets.md lists them for users."""

from layouts.core.errors import LayoutError

MAX_SHEET_BYTES = 1 << 20
MAX_SHEET_LINES = 50_000
MAX_STATEMENT_LENGTH = 1 << 14
MAX_LOG_LINE_LENGTH = 1 << 17  # in characters; compilers write long lines
MAX_DEPTH = 64
MAX_MODES = 1024
MAX_FORMULA_TERMS = 20_000
MAX_INCLUDED_FILE_COUNT = 200
LINE_CACHE_SIZE = 2048  # parsed lines, so that a keystroke reparses only the edited line
MAX_EXPORT_CELLS = 1 << 24
MAX_IMAGE_CELLS = 1 << 16
MAX_LATEX_CELLS = 1 << 13  # TeX runs out of memory at twice this
MAX_CHECK_CELLS = 1 << 32
MAX_ENUMERATED_CELLS = 1 << 22  # for analyses that keep every cell in memory
MAX_TUNE_CELLS = 1 << 18
MAX_TABLE_BYTES = 1 << 28
MAX_PTX_BYTES = 1 << 25
MAX_PTX_INSTRUCTIONS = 500_000  # per kernel, including its callees
MAX_PTX_STEPS = 4_000_000  # instructions executed per kernel before loops are truncated
MAX_CHECK_STEPS = 1_000_000  # for the checks, unless `--blocks` is given
GRID_STEPS = 640_000  # a grid is checked whole if its remaining blocks are estimated to fit
SAMPLED_STEPS = 20_000  # for blocks other than the corners, in a grid that does not fit
MAX_PROVENANCE_STEPS = 400_000  # with provenance tracking, unless `--blocks` is given
MAX_CLAIM_INFERENCE_STEPS = 25_000  # to infer an output's formula when there is no claim
MAX_CLAIM_CELLS = 1 << 26
MAX_TRIP_COUNT = 1 << 15  # per loop
DEFAULT_AUDIT_TIMEOUT = 600  # in seconds, for a script or nvcc
INT64_MAX = (1 << 63) - 1
INT64_MIN = -(1 << 63)


def require_cell_limit(cell_count: int, limit: int, operation_name: str, hint: str = "") -> None:
    """Raise `LayoutError` if `cell_count` exceeds `limit`, a power of two.

    The message names `operation_name` and ends with `hint`.
    """
    if cell_count > limit:
        raise LayoutError(
            f"{cell_count:,} cells exceed the limit of 2^{limit.bit_length() - 1} cells for "
            f"{operation_name}" + (f"; {hint}" if hint else "")
        )
