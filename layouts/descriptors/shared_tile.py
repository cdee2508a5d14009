"""Shared-memory tiles as descriptors address them: a layout under a hardware swizzle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from layouts.core.architectures import find_nearest_architecture, parse_compute_capability
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.layout import Layout, concatenate_layouts, make_flat_layout
from layouts.core.swizzle import HARDWARE_SWIZZLES, Swizzle
from layouts.core.tensor import Tensor

CHUNK_BYTES = 16  # the unit of descriptor fields, and the granularity of hardware swizzles
SHARED_ADDRESS_LIMIT = 1 << 18  # a shared address is the low 18 bits of a printed pointer


class SwizzleMode(NamedTuple):
    """One of the hardware's swizzle modes. `byte_swizzle` is None for the mode "none"."""

    name: str
    byte_swizzle: Swizzle | None
    row_bytes: int  # the width of one row of the pattern

    @property
    def period_bytes(self) -> int:
        """The number of bytes after which the pattern repeats."""
        return 1 << self.byte_swizzle.bit_span if self.byte_swizzle else CHUNK_BYTES

    @property
    def description(self) -> str:
        return f"the {self.name} swizzle" if self.byte_swizzle else "no swizzle"

    def to_element_swizzle(self, dtype: DType) -> Swizzle | None:
        """Return the equivalent swizzle on offsets in elements of `dtype`, or None."""
        return self.byte_swizzle and self.byte_swizzle.recast_width(8, dtype.bits)


NO_SWIZZLE = SwizzleMode("none", None, CHUNK_BYTES)
SWIZZLE_MODES = {"none": NO_SWIZZLE} | {
    name: SwizzleMode(name, swizzle, swizzle.block_size)
    for swizzle, name in HARDWARE_SWIZZLES.items()
}
SWIZZLE_128B_ATOM_32B = SWIZZLE_MODES["128B_ATOM_32B"]  # Blackwell only
HOPPER_SWIZZLE_MODES = tuple(SWIZZLE_MODES[name] for name in ("128B", "64B", "32B", "none"))


def format_byte_size(element_count: int, dtype: DType) -> str:
    return f"{element_count * dtype.bits / 8:.15g} bytes"


@dataclass(frozen=True)
class SharedTile:
    """A tile in shared memory under a hardware swizzle mode.

    `unswizzled_layout` gives each element's offset from shared address 0, before the swizzle.
    """

    unswizzled_layout: Layout
    swizzle_mode: SwizzleMode
    dtype: DType

    @classmethod
    def from_tensor(cls, tensor: Tensor, dtype: DType, architecture: str = "sm_90") -> SharedTile:
        """Convert `tensor`, with elements of `dtype`, to a shared tile.

        Raise HardwareRuleError if its swizzle, alignment, strides or size is illegal on
        `architecture`.
        """
        layout, address = tensor.mapping, tensor.pointer.address % SHARED_ADDRESS_LIMIT
        layout.require_offsets()
        swizzle_mode = _find_swizzle_mode(layout.swizzle, dtype)
        start_offset, extra_bits = divmod(address * 8, dtype.bits)
        if extra_bits:
            raise HardwareRuleError(
                "alignment", f"the address {address:#x} is not aligned to {dtype}"
            )
        start_offset += layout.base
        if swizzle_mode.byte_swizzle and (
            misalignment := start_offset * dtype.bits // 8 % swizzle_mode.period_bytes
        ):
            raise HardwareRuleError(
                "alignment",
                f"a tile with {swizzle_mode.description} must be aligned to "
                f"{swizzle_mode.period_bytes} bytes, but the tile starts {misalignment} bytes past "
                "such a boundary",
            )
        unswizzled = replace(layout, swizzle=None, base=0).add_offset(start_offset)
        if (
            any(stride < 0 for extent, stride in unswizzled.leaves if extent > 1)
            or unswizzled.bounds[0] < 0
        ):
            raise HardwareRuleError(
                "stride", "a descriptor cannot encode a negative stride or address"
            )
        max_bytes = find_nearest_architecture(
            parse_compute_capability(architecture)
        ).max_shared_bytes
        if unswizzled.cosize * dtype.bits > max_bytes * 8:
            raise HardwareRuleError(
                "size",
                f"the tile spans {format_byte_size(unswizzled.cosize, dtype)}, but a block has at "
                "most "
                f"{max_bytes} bytes of shared memory",
            )
        return cls(unswizzled, swizzle_mode, dtype)

    def to_element_count(self, byte_count: int) -> int:
        return byte_count * 8 // self.dtype.bits


def _find_swizzle_mode(swizzle: Swizzle | None, dtype: DType) -> SwizzleMode:
    """Return the hardware mode that equals `swizzle` on `dtype`, or raise HardwareRuleError."""
    for mode in SWIZZLE_MODES.values():
        if mode.to_element_swizzle(dtype) == swizzle:
            return mode
    supported_text = ", ".join(
        f"{hopper_mode.to_element_swizzle(dtype)} ({hopper_mode.name})"
        for hopper_mode in HOPPER_SWIZZLE_MODES[:3]
    )
    raise HardwareRuleError(
        "swizzle",
        f"{swizzle} is not a hardware swizzle mode; for {dtype} the modes are {supported_text}",
    )


def require_element_width(dtype: DType, unit_name: str, allowed_widths: Sequence[int]) -> None:
    """Raise LayoutError unless the width of `dtype` in bits is in `allowed_widths`."""
    if dtype.bits not in allowed_widths:
        widths_text = f"{', '.join(map(str, allowed_widths[:-1]))} or {allowed_widths[-1]}"
        raise LayoutError(
            f"{unit_name} requires elements of {widths_text} bits, but {dtype} has {dtype.bits}"
        )


def find_contiguous_mode(layout: Layout) -> int | None:
    """Return the index of the top-level mode of `layout` that starts with stride 1, or None."""
    leading_strides = (
        next((leaf_stride for extent, leaf_stride in mode.leaves if extent > 1), 0)
        for mode in layout.modes
    )
    return next(
        (mode_index for mode_index, stride in enumerate(leading_strides) if stride == 1), None
    )


def iter_tiled_atoms(
    extents: Sequence[int],
    major_index: int,
    dtype: DType,
    swizzle_modes: Sequence[SwizzleMode] = HOPPER_SWIZZLE_MODES,
) -> Iterator[Layout]:
    """Yield a layout of `extents` for each of `swizzle_modes` whose atom fits the tile.

    Mode `major_index` is contiguous. Atoms are tiled along all rows before the next strip of
    columns, which gives TMA its largest box. Further modes come last, as stages do. The default
    `swizzle_modes` are ordered widest first.
    """
    for swizzle_mode in swizzle_modes:
        row_length = swizzle_mode.row_bytes * 8 // dtype.bits
        if not row_length or extents[major_index] % row_length:
            continue
        leaves_by_mode: dict[int, list[tuple[int, int]]] = {major_index: [(row_length, 1)]}
        stride = row_length
        other_modes = [index for index in range(len(extents)) if index != major_index]
        for mode_index in (*other_modes[:1], major_index, *other_modes[1:]):
            extent = extents[mode_index] // (row_length if mode_index == major_index else 1)
            leaves_by_mode.setdefault(mode_index, []).extend(
                [(extent, stride)] if extent > 1 else []
            )
            stride *= extent
        layout = concatenate_layouts(
            make_flat_layout(leaves_by_mode[mode_index]) for mode_index in range(len(extents))
        )
        yield replace(layout, swizzle=swizzle_mode.to_element_swizzle(dtype))
