"""The edits that repair a layout mismatch: each is legal, and in the units of its source line."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from layouts.core.dtypes import make_bits_dtype
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout, concatenate_layouts
from layouts.core.table import sort_unique
from layouts.core.tensor import make_placeholder_tensor
from layouts.descriptors.boxes import compute_flat_tile_leaves, split_into_boxes
from layouts.descriptors.shared_tile import SharedTile
from layouts.descriptors.wgmma import find_descriptors
from layouts.kernels.analysis.claims.layout_mismatch import LayoutMismatch
from layouts.kernels.analysis.provenance.polynomial_expansion import MoveRecord
from layouts.kernels.analysis.symbolizer import Symbolizer
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.memory_map import Allocation


class _Side(NamedTuple):
    """The read or the write of a mismatch: its `layout`, in the shared `allocation` if known."""

    instruction: Instruction
    layout: Layout
    allocation: Allocation | None

    @property
    def is_tma(self) -> bool:
        return "tensor" in self.instruction.mnemonic.modifiers

    @property
    def has_descriptor(self) -> bool:
        is_tensor_core = self.instruction.opcode in ("wgmma", "tcgen05")
        return self.is_tma or is_tensor_core

    @property
    def has_byte_swizzle(self) -> bool:
        tensor = self.allocation and self.allocation.tensor
        return self.has_descriptor or bool(tensor and tensor.pointer.swizzle)

    def takes_bytes(self, other: _Side) -> bool:
        """Return whether this side's swizzle is in bytes; without one, it follows `other`."""
        tensor = self.allocation and self.allocation.tensor
        if self.has_byte_swizzle or not tensor or tensor.layout.swizzle or self.layout.swizzle:
            return self.has_byte_swizzle
        return other.has_byte_swizzle


def _accepts_layout(side: _Side, layout: Layout, mismatch: LayoutMismatch) -> bool:
    """Return whether the unit of `side` can address the box of `mismatch` in `layout`."""
    if not side.has_descriptor:
        return True
    dtype = make_bits_dtype(mismatch.tensor.element_bits)
    mode_extents = zip(
        mismatch.tensor.allocation.layout.modes, mismatch.write_offsets.shape, strict=True
    )
    gmem = concatenate_layouts(mode for mode, extent in mode_extents if extent > 1)
    # A tensor core's operand has K as its second mode, whichever mode that is in the tensor.
    transposed = layout.replace_modes(concatenate_layouts(layout.modes[::-1]))
    for candidate in [layout] if side.is_tma else [layout, transposed]:
        try:
            tile = SharedTile.from_tensor(make_placeholder_tensor(candidate, dtype), dtype)
            if side.is_tma:
                leaves = compute_flat_tile_leaves(tile.unswizzled_layout, gmem.rank)
                split_into_boxes(gmem, tile, leaves)
            else:
                find_descriptors(tile, "wgmma" if side.instruction.opcode == "wgmma" else "tcgen05")
        except LayoutError:
            continue
        return True
    return False


def _format_layout(layout: Layout, side: _Side, other: _Side, element_bits: int) -> str:
    """Return `layout` as it replaces the layout of `side`, in the units of that side's swizzle."""
    if not side.takes_bytes(other):
        return layout.text
    if not layout.swizzle:
        return f"{layout.text} (no pointer swizzle)" if side.layout.swizzle else layout.text
    try:
        byte_swizzle = layout.swizzle.recast_width(element_bits, 8)
    except LayoutError:
        return f"{layout.text} (swizzle in elements)"
    period = 1 << byte_swizzle.bit_span
    is_misaligned = side.allocation and side.allocation.start % period and not layout.offset
    alignment = f", aligned to {period} bytes" if is_misaligned else ""
    text = replace(layout, swizzle=byte_swizzle).text
    return f"{text} (swizzle in bytes, on the pointer{alignment})"


def format_layout_fix(
    mismatch: LayoutMismatch, exchange: tuple[MoveRecord, MoveRecord], symbolizer: Symbolizer
) -> str | None:
    """Return the edits that make the read and the write of `exchange` agree on `mismatch`.

    An edit is omitted if TMA or the tensor core cannot address its layout. Return None if neither
    side can take the layout of the other.
    """

    def build_side(move: MoveRecord, layout: Layout) -> _Side:
        instruction = move.op.instruction
        index = symbolizer.symbolize_address("shared", move.address, instruction).tile_index
        allocation = None if index is None else symbolizer.tensor_resolver.allocations[index]
        return _Side(instruction, layout, allocation)

    read, write = map(build_side, exchange, mismatch.infer_layouts()[::-1])
    read_line, write_line = (
        symbolizer.format_line(side.instruction, read.instruction) for side in (read, write)
    )
    box, element_bits, edits = mismatch.format_box(), mismatch.tensor.element_bits, []
    if _accepts_layout(read, write.layout, mismatch):
        text = _format_layout(write.layout, read, write, element_bits)
        edits.append(f"read {box} on {read_line} with layout {text}")
    # With a layout that is not one-to-one, elements would overwrite each other.
    is_injective = len(sort_unique(mismatch.read_offsets)) == mismatch.read_offsets.size
    if is_injective and _accepts_layout(write, read.layout, mismatch):
        text = _format_layout(read.layout, write, read, element_bits)
        edits.append(
            f"write it on {write_line} with {text}"
            if edits
            else f"write {box} on {write_line} with layout {text}"
        )
    return ", or ".join(edits) or None
