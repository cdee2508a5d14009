"""TMA legality reports: the tensor map, or the violated rule and the nearest legal layout."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError
from layouts.core.int_tuple import format_tuple, prefix_product, unflatten
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout, make_flat_layout
from layouts.core.pluralize import format_count
from layouts.core.report import ReportLine, make_report_lines
from layouts.core.table import IntArray
from layouts.core.tensor import Tensor, make_placeholder_tensor
from layouts.descriptors.boxes import BoxTiling, compute_flat_tile_leaves, split_into_boxes
from layouts.descriptors.shared_tile import (
    CHUNK_BYTES,
    HOPPER_SWIZZLE_MODES,
    SWIZZLE_128B_ATOM_32B,
    SharedTile,
    find_contiguous_mode,
    iter_tiled_atoms,
)
from layouts.descriptors.tensor_maps import BOX_ALIGNMENT, MAX_BOX_EXTENT, TensorMap
from layouts.descriptors.verdicts import NOT_MEASURED_NOTE, LegalityReport, RuleViolation

# Takes the global layout and the shared tile. May raise HardwareRuleError.
BoxSplitter = Callable[[Layout, SharedTile], BoxTiling]


class AlternativeLayout(NamedTuple):
    """Another shared layout of the same tile, with its number of TMA instructions."""

    layout: Layout
    instructions: int


@dataclass(frozen=True)
class TensorMapReport(LegalityReport):
    """The report for a tensor map that the driver accepts."""

    tensor_map: TensorMap

    kind = "tensor_map"

    @property
    def dims(self) -> tuple[int, ...]:
        return self.tensor_map.dims

    @property
    def strides(self) -> tuple[int, ...]:
        return self.tensor_map.strides

    @property
    def box(self) -> tuple[int, ...]:
        return self.tensor_map.box

    @property
    def swizzle(self) -> str:
        return self.tensor_map.swizzle_mode.name

    @property
    def bytes(self) -> int:
        return self.tensor_map.transaction_bytes

    @property
    def code(self) -> str:
        return self.tensor_map.generate_code()

    @property
    def headline(self) -> str:
        return f"legal tensor map: {self._box_description}, expect_tx {self.bytes:,} bytes"

    @property
    def _box_description(self) -> str:
        return (
            f"a {'x'.join(map(str, self.box))} box with {self.tensor_map.swizzle_mode.description}"
        )

    def _format_box_notes(self) -> list[str]:
        return []

    def get_details(self) -> list[ReportLine]:
        swizzle_mode = self.tensor_map.swizzle_mode
        is_blackwell = swizzle_mode == SWIZZLE_128B_ATOM_32B or self.tensor_map.dtype.bits < 8
        sizes_text = (
            f"innermost first: extents {format_tuple(self.dims)}, strides in bytes "
            f"{format_tuple(self.strides)}"
        )
        alignment = max(swizzle_mode.period_bytes, BOX_ALIGNMENT)
        return [
            *make_report_lines("Boxes", *self._format_box_notes()),
            *make_report_lines(
                "Map", sizes_text, f"offsets are from a base aligned to {alignment} bytes"
            ),
            *(
                make_report_lines(
                    "Basis", f"the tensor map requires Blackwell; {NOT_MEASURED_NOTE}"
                )
                if is_blackwell
                else []
            ),
            *make_report_lines("Code", *(f"  {line}" for line in self.code.splitlines())),
        ]

    def locate_elements(self, coordinate: list[IntArray]) -> tuple[IntArray, list[IntArray]]:
        """Return the box index and tensor-map coordinate of the tile elements at `coordinate`.

        The coordinates are those of the tensor's last tile.
        """
        dimensions = zip(
            coordinate, self.dims, self.box, self.tensor_map.traversal_strides, strict=True
        )
        map_coordinate = [
            (extent - 1) // box_extent * box_extent + index * step
            for index, extent, box_extent, step in dimensions
        ]
        return np.asarray(0 * sum(coordinate)), map_coordinate

    def _get_json_fields(self) -> dict[str, object]:
        return {
            "legal": self.legal,
            "dims": self.dims,
            "strides": self.strides,
            "box": self.box,
            "swizzle": self.swizzle,
            "bytes": self.bytes,
            "code": self.code,
        }


@dataclass(frozen=True)
class TmaReport(TensorMapReport):
    """The report for a tile that TMA can copy.

    `fewer` is a layout of the same tile, with the same swizzle, that needs fewer instructions.
    """

    box_tiling: BoxTiling
    fewer: AlternativeLayout | None

    kind = "tma"

    @property
    def instructions(self) -> int:
        return self.box_tiling.instruction_count

    @property
    def multicast(self) -> int:
        return (
            self.box_tiling.box_size
            * self.box_tiling.tile.dtype.bits
            // 8
            // self.tensor_map.transaction_bytes
        )

    @property
    def stages(self) -> int:
        return self.box_tiling.stage_count

    @property
    def bytes(self) -> int:
        """The bytes of one stage: the transaction count that its mbarrier must expect."""
        return self.instructions * self.box_tiling.box_size * self.box_tiling.tile.dtype.bits // 8

    @property
    def headline(self) -> str:
        count_text = format_count(self.instructions, "instruction")
        multicast_text = f", multicast by {self.multicast}" if self.multicast > 1 else ""
        bytes_text = f"expect_tx {self.bytes:,} bytes" + (" per stage" if self.stages > 1 else "")
        return (
            f"legal for TMA: {count_text} of {self._box_description}{multicast_text}, {bytes_text}"
        )

    def _format_box_notes(self) -> list[str]:
        multicast_text = (
            f"each of {self.multicast} CTAs loads its own boxes, and receives the whole tile"
        )
        lines = [multicast_text] if self.multicast > 1 else []
        if fewer := self.fewer:
            lines.append(
                f"a reordered tile needs only {format_count(fewer.instructions, 'instruction')}: "
                f"{fewer.layout.text}"
            )
        return lines

    def locate_elements(self, coordinate: list[IntArray]) -> tuple[IntArray, list[IntArray]]:
        return self.box_tiling.locate_offsets(
            self.box_tiling.tile.unswizzled_layout.evaluate_at(coordinate)
        )

    def _get_json_fields(self) -> dict[str, object]:
        return {
            **super()._get_json_fields(),
            "instructions": self.instructions,
            "stages": self.stages,
            "multicast": self.multicast,
            "fewer": self.fewer
            and {"layout": self.fewer.layout, "instructions": self.fewer.instructions},
        }


class TmaViolation(RuleViolation):
    """The report for a tile that TMA cannot copy."""

    kind = "tma"


def _iter_legal_layouts(
    gmem: Layout, extents: tuple[int, ...], dtype: DType, split_tile: BoxSplitter
) -> Iterator[tuple[Layout, BoxTiling]]:
    """Yield each tiled-atom layout of `extents` that TMA can copy from `gmem`, with its boxes."""
    major_index = find_contiguous_mode(gmem)
    if major_index is not None and major_index < len(extents):
        for layout in iter_tiled_atoms(
            extents, major_index, dtype, (*HOPPER_SWIZZLE_MODES, SWIZZLE_128B_ATOM_32B)
        ):
            with contextlib.suppress(HardwareRuleError):
                tile = SharedTile.from_tensor(make_placeholder_tensor(layout, dtype), dtype)
                yield layout, split_tile(gmem, tile)


def _pad_global_strides(gmem: Layout, dtype: DType) -> Layout:
    """Round each stride of `gmem`, except a stride of 1, up to a multiple of 16 bytes.

    A stride is also raised as needed so that it does not overlap the modes with smaller strides.
    """
    chunk_elements, padded_strides, inner_span = CHUNK_BYTES * 8 // dtype.bits, {}, 0
    for mode in sort_modes_by_stride(gmem):
        padded_strides[mode.index_stride] = (
            mode.stride == 1 or -(-max(mode.stride, inner_span) // chunk_elements) * chunk_elements
        )
        inner_span = mode.extent * padded_strides[mode.index_stride]
    index_strides = prefix_product([extent for extent, _ in gmem.leaves])
    return Layout(
        gmem.shape,
        unflatten(
            (int(padded_strides.get(index_stride, 0)) for index_stride in index_strides), gmem.shape
        ),
    )


def check_tma_legality(
    gmem: Layout, smem: Tensor, dtype: DType, split_tile: BoxSplitter
) -> TmaReport | TmaViolation:
    """Return the report for a copy of `gmem` to `smem`, or the violated rule.

    A violation suggests a legal shared layout if there is one, or else a padded global layout if
    that is legal.
    """
    alternatives = _iter_legal_layouts(gmem, smem.extents, dtype, split_tile)
    try:
        box_tiling = split_tile(gmem, SharedTile.from_tensor(smem, dtype))
    except HardwareRuleError as error:
        violation = TmaViolation(error.rule, error.message)
        # Prefer the requested swizzle, if some ordering of the tile is legal with it.
        swizzle = smem.mapping.swizzle
        ranked = sorted(
            alternatives, key=lambda alternative: not swizzle or alternative[0].swizzle != swizzle
        )
        if ranked:
            return replace(violation, nearest=ranked[0][0], nearest_for="smem")
        with contextlib.suppress(HardwareRuleError):
            split_tile(
                padded := _pad_global_strides(gmem, dtype), SharedTile.from_tensor(smem, dtype)
            )
            return replace(violation, nearest=padded, nearest_for="gmem")
        return violation
    cheaper_layouts = (
        AlternativeLayout(layout, other_tiling.instruction_count)
        for layout, other_tiling in alternatives
        if other_tiling.tile.swizzle_mode == box_tiling.tile.swizzle_mode
        and other_tiling.instruction_count < box_tiling.instruction_count
    )
    return TmaReport(box_tiling.tensor_map, box_tiling, next(cheaper_layouts, None))


def split_without_tensor(tile: SharedTile) -> BoxTiling:
    """Split `tile` into boxes when its global tensor is unknown.

    The tensor is assumed to be contiguous along the same mode as `tile`.
    """
    layout = tile.unswizzled_layout
    if (major_index := find_contiguous_mode(layout)) is None:
        # An MMA has partitioned the tile, so treat each leaf as a mode of the tensor.
        layout = layout.replace_modes(make_flat_layout(layout.leaves))
        major_index, rank = find_contiguous_mode(layout) or 0, layout.rank
    else:
        rank = min(layout.rank, max(major_index + 1, 2))
    strides = tuple(1 if mode_index == major_index else 1 << 20 for mode_index in range(rank))
    return split_into_boxes(
        Layout((MAX_BOX_EXTENT,) * rank, strides),
        replace(tile, unswizzled_layout=layout),
        compute_flat_tile_leaves(layout, rank),
    )
