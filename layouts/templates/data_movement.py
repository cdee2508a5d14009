"""The sheets of a tiled copy and a tiled transpose through shared memory."""

from __future__ import annotations

from typing import NamedTuple

from layouts.core import limits
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.pluralize import format_count
from layouts.hardware.transactions import SECTOR_BYTES
from layouts.hardware.vector_access import MAX_VECTOR_BITS
from layouts.templates.request import MATRIX_EXTENT, TemplateRequest, find_nearest_tile
from layouts.templates.sheet_writer import SheetWriter
from layouts.templates.tile_copies import (
    ThreadTiling,
    choose_shared_atom,
    choose_thread_tiling,
    format_async_atom,
    format_universal_atom,
    list_swizzle_atoms,
)

DEFAULT_THREAD_COUNT = 128
_MAX_TMA_ELEMENT_BITS = 64


class MovementOptions(NamedTuple):
    """The source's order, "row" or "column", and the block's thread count, or None for 128."""

    order: str = "row"
    thread_count: int | None = None

    @property
    def contiguous_mode(self) -> int:
        return int(self.order == "row")

    def format_flags(self) -> str:
        """Return the flags that differ from their defaults, each after a space."""
        order_flag = "" if self.order == "row" else f" --order {self.order}"
        return order_flag + (f" --threads {self.thread_count}" if self.thread_count else "")


def _require_valid_tile(request: TemplateRequest, contiguous_modes: list[int]) -> None:
    """Raise LayoutError unless the tile fits, and is whole sectors along `contiguous_modes`."""
    (m, n), bits = request.tile, request.dtype.bits
    for mode in contiguous_modes:
        if request.tile[mode] * bits % (8 * SECTOR_BYTES):
            raise LayoutError(
                f"a coalesced access covers whole {SECTOR_BYTES}-byte sectors, so {'MN'[mode]} "
                f"must be a multiple of {8 * SECTOR_BYTES // bits} for {request.dtype}, not "
                f"{request.tile[mode]}"
            )
    if (byte_count := m * n * bits // 8) > request.max_shared_bytes:
        raise LayoutError(
            f"the tile needs {byte_count} bytes of shared memory, but {request.arch} allows "
            f"{request.max_shared_bytes}"
        )
    limits.require_cell_limit(m * n, limits.MAX_TUNE_CELLS, "a tile to tune")


def require_valid_movement(kind: str, request: TemplateRequest, options: MovementOptions) -> None:
    """Raise LayoutError, with the nearest valid flags, if the template `kind` rejects `request`."""
    if request.dtype.bits not in (8, 16, 32, 64, 128):
        raise LayoutError(
            f"a {kind} requires elements of 8, 16, 32, 64 or 128 bits, but {request.dtype} has "
            f"{request.dtype.bits}; pack them into u8"
        )
    modes = [0, 1] if kind == "transpose" else [options.contiguous_mode]
    try:
        _require_valid_tile(request, modes)
    except LayoutError as error:
        nearest = find_nearest_tile(request, lambda other: _require_valid_tile(other, modes))
        assert nearest is not None
        flags = nearest.format_flags() + options.format_flags()
        raise LayoutError(f"{error.message}. The nearest that works: {flags}") from None


def _start_sheet(
    kind: str, request: TemplateRequest, options: MovementOptions, context: Context
) -> SheetWriter:
    """Return a writer whose sheet defines the parameters of the template `kind`."""
    writer, (m, n) = SheetWriter(context), request.tile
    writer.add_comment(
        f"A {kind} of a {options.order}-major matrix of {request.dtype} on {request.arch}, through "
        f"a {m}x{n} tile in shared memory."
    )
    writer.add_lines(
        f"# cute-inspect template {kind} {request.format_flags()}{options.format_flags()}",
        f"Element = {request.dtype}",
        f"bM = {m}",
        f"bN = {n}",
    )
    writer.start_section("The extents of the global matrix. Replace them with yours.")
    writer.add_lines(f"problem_m = {MATRIX_EXTENT}", f"problem_n = {MATRIX_EXTENT}")
    return writer


def _format_global_stride(contiguous_mode: int) -> str:
    return "(problem_n,1)" if contiguous_mode else "(1,problem_m)"


def _format_compact_tile(contiguous_mode: int) -> str:
    return f"(bM,bN):{'(bN,1)' if contiguous_mode else '(1,bM)'}"


def _choose_tiling(
    request: TemplateRequest,
    options: MovementOptions,
    contiguous_mode: int,
    max_vector_bits: int = MAX_VECTOR_BITS,
) -> ThreadTiling:
    thread_count = options.thread_count or DEFAULT_THREAD_COUNT
    return choose_thread_tiling(
        request.tile, contiguous_mode, request.dtype, thread_count, max_vector_bits
    )


def _describe_tiling(tiling: ThreadTiling, request: TemplateRequest) -> str:
    byte_count = tiling.vector_length * request.dtype.bits // 8
    return (
        f"{format_count(tiling.thread_count, 'thread')}, each with "
        f"{format_count(byte_count, 'byte')} at a time"
    )


def _finish_sheet(writer: SheetWriter, request: TemplateRequest) -> str:
    writer.start_section("The shared memory of a block.")
    usage = f'smem_usage(Element, sTile, arch="{request.arch}")'
    writer.add_legality_check("the tile fits in shared memory", "smem_bytes", usage)
    return writer.build_text()


def _write_tma_copies(writer: SheetWriter, contiguous_mode: int) -> None:
    layout = f"(problem_m,problem_n):{_format_global_stride(contiguous_mode)}"
    writer.start_section("The same copy by TMA, which needs only one thread.")
    writer.add_lines(f"mMatrix = make_tensor(make_gmem_ptr<Element>(0), {layout})")
    arguments = "mMatrix, sTile, (bM,bN)"
    for verb, direction in (("load", "G2S"), ("store", "S2G")):
        writer.add_tma_check(
            f"TMA can {verb} the tile",
            f"tma_{verb}",
            f"make_tma_atom(SM90_TMA_{verb.upper()}, {arguments})",
            f"make_tiled_tma_atom(cpasync.CopyBulkTensorTile{direction}Op(), {arguments})",
        )


def build_copy_sheet(request: TemplateRequest, options: MovementOptions, context: Context) -> str:
    """Return the text of the sheet that copies a tile to shared memory and back."""
    writer, mode = _start_sheet("copy", request, options, context), options.contiguous_mode
    tiling = _choose_tiling(request, options, mode)
    writer.start_section(
        f"Global to shared memory and back: {_describe_tiling(tiling, request)}. gTile is the "
        "first tile of both the source and the destination."
    )
    writer.add_lines(
        f"gTile = (bM,bN):{_format_global_stride(mode)}",
        f"g2s = {tiling.format_copy(format_async_atom(MAX_VECTOR_BITS))}",
        f"s2g = {tiling.format_copy(format_universal_atom(MAX_VECTOR_BITS))}",
    )
    writer.add_cost_check("global reads", "gmem_reads", "coalescing(gTile, Element, g2s)")
    writer.add_cost_check("global writes", "gmem_writes", "coalescing(gTile, Element, s2g)")
    uses_tma = request.capability >= 90 and request.dtype.bits <= _MAX_TMA_ELEMENT_BITS
    compact_tile = _format_compact_tile(mode)
    atom = choose_shared_atom(
        writer,
        [compact_tile, *list_swizzle_atoms(request.tile, mode, request.dtype, uses_tma)],
        "(bM,bN)",
        ["g2s, source=gTile", "s2g"],
        None if uses_tma else f"tune({compact_tile}, Element, g2s, s2g, source=gTile)",
    )
    writer.start_section("The tile in shared memory.")
    writer.add_lines(
        f"sTile = {atom if atom == compact_tile else f'tile_to_shape({atom}, (bM,bN))'}"
    )
    writer.add_cost_check(
        "shared writes", "smem_writes", "banks(sTile, Element, g2s, source=gTile)"
    )
    writer.add_cost_check("shared reads", "smem_reads", "banks(sTile, Element, s2g)")
    if uses_tma:
        _write_tma_copies(writer, mode)
    return _finish_sheet(writer, request)


def _format_transpose_copies(
    request: TemplateRequest, options: MovementOptions, load_bits: int, store_bits: int
) -> list[str]:
    """Return the lines that define a transpose's copies, with vectors of the given widths."""
    load = _choose_tiling(request, options, options.contiguous_mode, load_bits)
    store = _choose_tiling(request, options, 1 - options.contiguous_mode, store_bits)
    return [
        "",
        f"# Source to shared memory: {_describe_tiling(load, request)}.",
        f"g2s = {load.format_copy(format_universal_atom(load_bits))}",
        f"# Registers to destination: {_describe_tiling(store, request)}.",
        f"r2g = {store.format_copy(format_universal_atom(store_bits))}",
        "# The same threads first gather those values from shared memory, one by one.",
        f"s2r = {store.format_copy(format_universal_atom(request.dtype.bits))}",
    ]


def build_transpose_sheet(
    request: TemplateRequest, options: MovementOptions, context: Context
) -> str:
    """Return the text of the sheet that transposes a tile through shared memory.

    It has the widest vectors for which the tuner finds a layout that fits and has no conflict.
    """
    writer, mode = _start_sheet("transpose", request, options, context), options.contiguous_mode
    writer.start_section("The first tile of each matrix. Both are indexed as the source is.")
    writer.add_lines(
        f"gSource = (bM,bN):{_format_global_stride(mode)}",
        f"gDestination = (bM,bN):{_format_global_stride(1 - mode)}",
    )
    compact_tile = _format_compact_tile(mode)
    tune_call = f"tune({compact_tile}, Element, g2s, s2r)"
    widths = [bits for bits in (128, 64, 32) if bits >= request.dtype.bits]
    designs: list[tuple[float, list[str], str]] = []  # (cost over ideal, copies, layout)
    for load_bits, store_bits in ((load, store) for load in widths for store in widths):
        copies = _format_transpose_copies(request, options, load_bits, store_bits)
        for candidate in writer.compute_report(*copies, tune_call).to_json()["candidates"]:
            if candidate["bytes"] <= request.max_shared_bytes:
                cost_ratio = candidate["wavefronts"] / candidate["ideal"]
                designs.append((cost_ratio, copies, candidate["layout"].replace(" o 0 o ", " o ")))
        if any(design[0] == 1 for design in designs):
            break
    _, copies, layout = min(
        designs, key=lambda design: design[0], default=(0, copies, compact_tile)
    )
    writer.add_lines(*copies)
    writer.add_cost_check("global reads", "gmem_reads", "coalescing(gSource, Element, g2s)")
    writer.add_cost_check("global writes", "gmem_writes", "coalescing(gDestination, Element, r2g)")
    writer.start_section("The tile in shared memory. After an edit, this finds a new layout:")
    writer.add_lines(f"#   {tune_call}", f"sTile = {layout}")
    writer.add_cost_check("shared writes", "smem_writes", 'banks(sTile, Element, g2s, op="st")')
    writer.add_cost_check("shared reads", "smem_reads", "banks(sTile, Element, s2r)")
    return _finish_sheet(writer, request)
