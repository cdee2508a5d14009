"""Parsing of the descriptor that C++ CuTe prints when the driver rejects a tensor map.

Each dump becomes a `tensor_map` call, whose evaluation reports the violated rule.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from layouts.core.tensor_map_enums import PADDED_DTYPE_CODES, TENSOR_MAP_DTYPES, TENSOR_MAP_SWIZZLES
from layouts.syntax.statements import SheetStatement

_REQUIRED_FIELDS = (
    "format dim gmem_address globalDim globalStrides boxDim elementStrides interleave swizzle"
)
_FIELD_PATTERN = re.compile(
    rf"\b(TMA Desc Addr|{_REQUIRED_FIELDS.replace(' ', '|')}|l2Promotion|oobFill"
    r"|initialize the TMA descriptor):? +(\S+)\s*$"
)


def _format_tensor_map_call(fields: dict[str, str]) -> str:
    """Return the `tensor_map` call for the `fields` of a dump.

    CuTe prints five entries of each array whatever the rank, and also the first stride, which the
    driver does not take.
    """
    dtype_code, rank, swizzle = (
        int(fields[field_name]) for field_name in ("format", "dim", "swizzle")
    )
    dims, strides, box, element_strides = (
        [*map(int, re.findall(r"\d+", fields[field_name]))][:rank]
        for field_name in ("globalDim", "globalStrides", "boxDim", "elementStrides")
    )
    swizzle_mode = f'"{TENSOR_MAP_SWIZZLES[swizzle]}"' if swizzle else 0
    address = int(fields["gmem_address"], 16)
    return (
        f"tensor_map({TENSOR_MAP_DTYPES[dtype_code]}, dims={(*dims,)}, "
        + (f"strides={(*strides[1:],)}, " if rank > 1 else "")
        + f"box={(*box,)}, swizzle={swizzle_mode}, "
        + f"element_strides={(*element_strides,)}, address={address:#x})"
    )


def _make_dump_statement(first_line: int, last_line: int, fields: dict[str, str]) -> SheetStatement:
    """Return the statement for a dump, with an `error_text` if it is incomplete or unsupported."""
    statement = SheetStatement(first_line, last_line, 0, "", "failed", is_from_log=True)
    if missing := [
        field_name for field_name in _REQUIRED_FIELDS.split() if field_name not in fields
    ]:
        return statement._replace(error_text=f"the TMA descriptor dump lacks {', '.join(missing)}")
    if fields["interleave"] != "0":
        return statement._replace(error_text="interleaved tensor maps are unsupported")
    if fields["format"] in map(str, PADDED_DTYPE_CODES):
        return statement._replace(
            error_text="tensor maps of padded 4-bit or 6-bit elements are unsupported"
        )
    try:
        source = _format_tensor_map_call(fields)
    except (ValueError, IndexError):
        return statement._replace(
            error_text="the TMA descriptor dump has an unsupported field value"
        )
    error_code = fields.get("initialize the TMA descriptor", "1")
    warning_text = (
        f"the driver returned error {error_code}, not 1 (CUDA_ERROR_INVALID_VALUE), so the "
        "descriptor's fields are probably not the cause"
    )
    return statement._replace(
        source=source, warning_text=None if error_code == "1" else warning_text
    )


def iter_tma_dumps(lines: Sequence[str]) -> Iterator[SheetStatement]:
    """Yield a statement for each descriptor dump in `lines`.

    The lines may have a log prefix, and a dump's first or last line may be missing.
    """
    first_line, fields = 0, dict[str, str]()
    for index, line in enumerate([*lines, ""]):
        field = _FIELD_PATTERN.search(line[-200:])
        if not field or field[1] in fields:
            if "globalDim" in fields:
                yield _make_dump_statement(first_line, index - 1, fields)
            fields = {}
        if field:
            first_line, fields[field[1]] = first_line if fields else index, field[2]
