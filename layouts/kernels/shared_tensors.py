"""Maps the addresses of access sites to shared tensor elements, for display and tuning."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layouts.core.dtypes import DType, make_bits_dtype
from layouts.core.errors import LayoutError
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_info
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor, TensorCoreRead
from layouts.formulas.declarations import (
    format_dsl_byte_declaration,
    format_dsl_declaration,
    format_dsl_swizzle,
)
from layouts.formulas.dense_table import make_dense_table
from layouts.formulas.index_code import generate_code
from layouts.hardware.access_costs import compute_bank_cost
from layouts.hardware.transactions import ROW_BYTES
from layouts.hardware.tuner import TuningRequirements, tune_tile
from layouts.hardware.vector_access import VectorAccess
from layouts.kernels.analysis.costs.access_counters import (
    INACTIVE_ADDRESS,
    WarpAddressPattern,
    to_address_array,
)
from layouts.kernels.analysis.costs.access_sites import AccessSite
from layouts.kernels.traced_values import TracedEntry

# Name suffixes of the instructions that access memory through a descriptor.
_TMA_SUFFIX = "bulk.tensor"
_DESCRIPTOR_OP_SUFFIXES = _TMA_SUFFIX, "wgmma", "tcgen05.mma", "tcgen05.cp"


@dataclass(frozen=True)
class SharedTensor:
    """A tensor in shared memory, also called a tile.

    `start` is its byte address, or None if unknown. `reads` are its uses as an MMA operand through
    a descriptor. `is_array` is set for an array of CUDA C++ or PTX, as opposed to a DSL tensor.
    """

    entry: TracedEntry
    start: int | None = None
    reads: tuple[TensorCoreRead, ...] = ()
    is_array: bool = False

    @property
    def name(self) -> str:
        return self.entry.name

    def to_json(self) -> dict[str, Any]:
        return {
            **self.entry.get_saved_fields(),
            "start": self.start,
            "reads": [
                {
                    "unit": read.unit,
                    "major": read.major,
                    "rows": read.rows,
                    "in_tmem": read.in_tmem,
                }
                for read in self.reads
            ],
            "is_array": self.is_array,
        }


@dataclass(frozen=True)
class _AddressedTile:
    """A tile's layout and element type, at the byte address `start`."""

    layout: Layout
    dtype: DType
    start: int

    def build_access(
        self, site: AccessSite, patterns: Sequence[WarpAddressPattern]
    ) -> VectorAccess:
        """Return the access of `site` to this tile's elements, with one warp per pattern.

        Raise `LayoutError` if an address in `patterns` does not cover whole elements of the tile.
        """
        addresses = to_address_array(pattern.addresses for pattern in patterns).reshape(-1, 1)
        vector_length, remainder_bits = divmod((site.width or 0) * 8, self.dtype.bits)
        active_mask, bit_offsets = addresses != INACTIVE_ADDRESS, (addresses - self.start) * 8
        offsets = bit_offsets // self.dtype.bits + np.arange(vector_length)
        indices = locate_offsets(
            self.layout, np.where(active_mask, offsets, self.layout(0)).ravel()
        )[0]
        if (
            remainder_bits
            or (indices < 0).any()
            or (bit_offsets[active_mask] % self.dtype.bits).any()
        ):
            raise LayoutError(f"line {site.line} accesses bytes that are not whole tile elements")
        indices = indices.reshape(-1, vector_length)
        indices = np.where(active_mask, indices, indices[active_mask.argmax()])
        source_lanes = (
            to_address_array(pattern.partners for pattern in patterns)
            if patterns[0].partners
            else None
        )
        return VectorAccess(
            self.layout,
            indices,
            self.dtype,
            site.rule,
            vector_length,
            None,
            self.start % ROW_BYTES,
            np.repeat(active_mask, vector_length, axis=1),
            source_lanes,
            np.array([pattern.repeats for pattern in patterns]),
        )


def _find_lowest_address(patterns: Sequence[WarpAddressPattern]) -> int:
    return min(address for pattern in patterns for address in pattern.active_addresses)


def _locate_tile(tile: SharedTensor, sites: Sequence[AccessSite]) -> _AddressedTile:
    """Return `tile` at its address, or else at the lowest address that `sites` access.

    Raise `LayoutError` if no lane address is known, or if an inferred address violates the tensor's
    alignment.
    """
    tensor, start = tile.entry.result.value, tile.start
    patterns = [pattern for site in sites for pattern in site.patterns]
    if not isinstance(tensor, Tensor) or not tensor.pointer.dtype or not patterns:
        raise LayoutError("no access to the tile has known lane addresses")
    start = _find_lowest_address(patterns) if start is None else start
    if tile.start is None and start % (tensor.pointer.align or 1):
        raise LayoutError(
            "the tile's address is unknown: block 0 does not access its first element"
        )
    addressed_tensor = Tensor(replace(tensor.pointer, address=start, align=1 << 32), tensor.layout)
    return _AddressedTile(addressed_tensor.mapping, tensor.pointer.dtype, start)


@dataclass(frozen=True)
class TileFix:
    """The best layout for a tile, or the `error` that says why there is none.

    `wavefronts` is the cost with `layout`, `given` the cost with the current layout, and `ideal`
    the minimum. `left_out` has the lines whose accesses were not tuned for, since their addresses
    are unknown.
    """

    tile: int  # an index into the kernel's `tiles`
    tensor: str
    error: str | None = None
    layout: Layout | None = None
    wavefronts: int = 0
    ideal: int = 0
    given: int = 0
    declaration: str = ""  # source code to replace the current layout
    left_out: tuple[int, ...] = ()
    pointer_swizzle: Swizzle | None = None  # in bytes, if the kernel swizzles the pointer
    alignment: int | None = None  # in bytes, if `pointer_swizzle` needs more than the tile has
    aliases: tuple[str, ...] = ()  # the other tensors that access the same data

    @property
    def layout_text(self) -> str:
        """`layout`, with its swizzle in the units that the kernel's source takes."""
        assert self.layout
        if not self.pointer_swizzle:
            return self.layout.text
        text = replace(self.layout, swizzle=self.pointer_swizzle).text
        if not self.layout.swizzle:
            return f"{text} (no pointer swizzle)"
        alignment = f", aligned to {self.alignment} bytes" if self.alignment else ""
        return f"{text} (swizzle in bytes, on the pointer{alignment})"

    @property
    def is_improvement(self) -> bool:
        return self.wavefronts < self.given

    @property
    def advice(self) -> str:
        """The suggested edit, with the wavefronts that it saves if it is not ideal."""
        name = self.tensor.rpartition(".")[2]
        message = f"change the layout of {name} to {self.layout_text}"
        if self.aliases:
            message += f", and likewise {' and '.join(self.aliases)}"
        if self.wavefronts <= self.ideal:
            return message
        saved_count, excess_count = self.given - self.wavefronts, self.given - self.ideal
        return f"{message}, which removes {saved_count:,} of {excess_count:,} excess wavefronts"

    def to_json(self) -> dict[str, Any]:
        if self.error:
            return {"tile": self.tile, "error": self.error}
        return {
            "tile": self.tile,
            "tensor": self.tensor,
            "layout": self.layout and self.layout.text,
            "wavefronts": self.wavefronts,
            "ideal": self.ideal,
            "given": self.given,
            "declaration": self.declaration,
            "left_out": [*self.left_out],
            "pointer_swizzle": self.pointer_swizzle and str(self.pointer_swizzle),
        }


def _format_declaration(
    tile: SharedTensor, layout: Layout, dtype: DType, pointer_swizzle: Swizzle | None
) -> str:
    """Return source code for `layout`: C index code for an array, else a DSL declaration.

    `pointer_swizzle` is its swizzle in bytes, if the kernel must apply it to the pointer.
    """
    name = tile.entry.short_name
    if tile.is_array:
        unit_comment = f"// i counts units of {dtype.bits // 8} bytes from the start of {name}"
        return "\n".join([*generate_code(layout, "c").splitlines(), unit_comment])
    if pointer_swizzle:
        return format_dsl_byte_declaration(layout, pointer_swizzle, f"{name}_layout")
    text = format_dsl_declaration(layout, f"{name}_layout")
    if layout.swizzle and layout.swizzle.base + dtype.bits.bit_length() >= 4:
        swizzle = format_dsl_swizzle(layout.swizzle.recast_width(dtype.bits, 8))
        text += f"\n# or keep the layout plain, and give its pointer swizzle={swizzle}"
    return text


def _find_aliases(
    tiles: Sequence[SharedTensor], tile_index: int, all_sites: Sequence[AccessSite]
) -> list[int]:
    """Return the indices of the other `tiles` through which the data of `tile_index` passes.

    A tensor that is both written and read only reuses the memory of any other at its address.
    """
    tile = tiles[tile_index]
    are_loads = {site.op.startswith("ld") for site in all_sites if site.tile == tile_index}
    if tile.start is None or len(are_loads) > 1:
        return []
    accessed_indices = {site.tile for site in all_sites}
    return [
        index
        for index, other in enumerate(tiles)
        if index != tile_index and other.start == tile.start and index in accessed_indices
    ]


def _has_pointer_swizzle(tile: SharedTensor) -> bool:
    tensor = tile.entry.result.value
    return isinstance(tensor, Tensor) and tensor.pointer.swizzle is not None


def tune_shared_tensor(
    tile: SharedTensor,
    tile_index: int,
    all_sites: Sequence[AccessSite],
    all_tiles: Sequence[SharedTensor] = (),
) -> TileFix:
    """Return the layout of `tile` with the fewest wavefronts, or why it cannot be tuned.

    `all_sites` and `all_tiles` are the accesses and the tiles of its kernel, in which it has
    `tile_index`. A tile that is accessed through a descriptor, even under another name, stays legal
    for that descriptor.
    """
    alias_indices = _find_aliases(all_tiles, tile_index, all_sites) if all_tiles else []
    aliases = [all_tiles[index] for index in alias_indices]
    sites = [site for site in all_sites if site.tile == tile_index]
    data_sites = [site for site in all_sites if site.tile in (tile_index, *alias_indices)]
    descriptor_lines = [
        site.line for site in data_sites if site.op.endswith(_DESCRIPTOR_OP_SUFFIXES)
    ]
    is_blackwell = any(site.op.startswith("tcgen05") for site in all_sites)
    constraints = TuningRequirements(
        any(site.op.endswith(_TMA_SUFFIX) for site in data_sites),
        tuple(read for view in (tile, *aliases) for read in view.reads),
        is_blackwell,
    )
    try:
        if tile.is_array and descriptor_lines:
            raise LayoutError(
                f"line {descriptor_lines[0]} accesses the array through a descriptor, and an array "
                "has no layout to check against it; use the same 32-, 64- or 128-byte swizzle in "
                "the descriptor and in the array's indices"
            )
        addressed_tile = _locate_tile(tile, sites)
        unswizzled_layout = replace(addressed_tile.layout, swizzle=None, base=0, offset=0)
        accesses = [
            replace(addressed_tile.build_access(site, site.patterns), data=unswizzled_layout)
            for site in sites
            if site.patterns
        ]
        tuning = tune_tile(
            addressed_tile.layout, unswizzled_layout, addressed_tile.dtype, accesses, constraints
        )
        swizzle, dtype, pointer_swizzle = tuning.layout.swizzle, addressed_tile.dtype, None
        if not tile.is_array and (descriptor_lines or _has_pointer_swizzle(tile)):
            pointer_swizzle = swizzle.recast_width(dtype.bits, 8) if swizzle else Swizzle(0, 4, 3)
        declaration = _format_declaration(tile, tuning.layout, dtype, pointer_swizzle)
    except LayoutError as error:
        return TileFix(tile_index, tile.name, f"{tile.name} cannot be tuned: {error.message}")
    lane_sites = (
        site
        for site in sites
        if not site.op.endswith(_DESCRIPTOR_OP_SUFFIXES if tile.reads else _TMA_SUFFIX)
    )
    unknown_lines = sorted(
        {site.line for site in lane_sites if not site.patterns and site.status != "unreached"}
    )
    costs = tuning.wavefronts, tuning.ideal, tuning.given or 0
    period = 1 << pointer_swizzle.bit_span if pointer_swizzle and swizzle else 1
    return TileFix(
        tile_index,
        tile.name,
        None,
        tuning.layout,
        *costs,
        declaration,
        tuple(unknown_lines),
        pointer_swizzle,
        period if addressed_tile.start % period else None,
        tuple(alias.entry.short_name for alias in aliases),
    )


def build_worst_warp_result(
    site: AccessSite, tiles: Sequence[SharedTensor], all_sites: Sequence[AccessSite]
) -> Result[object] | None:
    """Return a drawable result for the worst warp of `site`, or None if there is none.

    A shared access is shown on its tile if possible, and else on the 128-byte rows of shared
    memory. Any other access is shown as each lane's offset. A misaligned access is not shown.
    """
    if not site.worst or not site.width or site.misaligned:
        return None
    addresses = np.array(site.worst.active_addresses)
    if site.space != "shared":
        offset_table = site.layout or make_dense_table(addresses // site.width)
        return Result(
            offset_table, (make_info(f"each active lane's offset, in units of {site.width} bytes"),)
        )
    # Prepend idle warps, so that the worst warp keeps its index.
    patterns = [replace(site.worst, addresses=(None,) * WARP_SIZE)] * site.worst.warp + [site.worst]
    start, element_bytes = (
        _find_lowest_address([site.worst]) // ROW_BYTES * ROW_BYTES,
        min(site.width, 4),
    )
    row_count, column_count = (
        (int(addresses.max()) - start) // ROW_BYTES + 1,
        ROW_BYTES // element_bytes,
    )
    tile = _AddressedTile(
        Layout((row_count, column_count), (column_count, 1)),
        make_bits_dtype(8 * element_bytes),
        start,
    )
    access = tile.build_access(site, patterns)
    with contextlib.suppress(LayoutError):
        if site.tile is not None:
            sites = [other_site for other_site in all_sites if other_site.tile == site.tile]
            access = _locate_tile(tiles[site.tile], sites).build_access(site, patterns)
    pointer = Pointer(access.dtype, "smem", access.base_address, ROW_BYTES)
    assert isinstance(access.data, Layout)
    return Result(
        Tensor(pointer, access.data), report=compute_bank_cost(replace(access, repeat_counts=None))
    )
