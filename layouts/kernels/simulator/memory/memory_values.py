"""Integers with known values in memory, such as a tile index or a sequence length."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray, LaneMask
from layouts.kernels.simulator.lane_values import (
    DATA_DEPENDENT,
    LaneValues,
    UnknownReason,
    normalize_flags,
    reduce_flags,
)
from layouts.kernels.simulator.launch import IndexTensorData
from layouts.kernels.simulator.memory_map import CTA_MEMORY_SPAN, compact_shared_address


class SharedMemoryValues:
    """The known bytes that the kernel has stored in the shared memory of a cluster."""

    def __init__(self, cta_count: int) -> None:
        self._bytes = np.zeros(cta_count * CTA_MEMORY_SPAN, np.int64)
        self._known_mask = np.zeros(cta_count * CTA_MEMORY_SPAN, bool)

    def _compute_byte_indices(self, addresses: AddressArray, size: int) -> IndexArray:
        """Return the indices into `_bytes` of `size` bytes at each of `addresses`, one row each."""
        byte_indices: IndexArray = compact_shared_address(addresses)[:, None] + np.arange(size)
        return byte_indices.clip(max=len(self._bytes) - 1)

    def invalidate_range(self, address_range: range | None = None) -> None:
        """Mark `address_range` as unknown, or all of shared memory if it is None or empty."""
        start = compact_shared_address(address_range.start) if address_range else 0
        self._known_mask[start : start + len(address_range) if address_range else None] = False

    def store_values(
        self,
        addresses: LaneValues,
        active_mask: LaneMask,
        mask_unknown_flags: UnknownReason,
        width: int,
        values: Sequence[LaneValues],
    ) -> None:
        """Store `width` bytes per lane of `active_mask`, divided equally among `values`.

        If `values` is empty, the bytes become unknown. If an address is unknown, all of shared
        memory does.
        """
        if reduce_flags(addresses[1], active_mask):
            self.invalidate_range()
            return
        byte_indices = self._compute_byte_indices(
            np.broadcast_to(addresses[0], active_mask.shape)[active_mask], width
        )
        self._known_mask[byte_indices] = False
        for element_indices, (bits, unknown_flags) in zip(
            np.hsplit(byte_indices, len(values)) if values else (), values, strict=True
        ):
            known_mask = np.broadcast_to(
                (unknown_flags | mask_unknown_flags) == 0, active_mask.shape
            )[active_mask]
            self._bytes[element_indices] = (
                np.broadcast_to(bits, active_mask.shape)[active_mask, None]
                >> 8 * np.arange(element_indices.shape[1])
                & 255
            )
            self._known_mask[element_indices] = known_mask[:, None]

    def load_values(self, addresses: LaneValues, size: int) -> LaneValues:
        """Return the `size`-byte integers at `addresses`, flagged as data where unknown."""
        byte_indices = self._compute_byte_indices(addresses[0], size)
        known_mask = self._known_mask[byte_indices].all(axis=1) & (addresses[1] == 0)
        if not known_mask.any():
            return np.zeros(1, np.int64), DATA_DEPENDENT
        bits = (self._bytes[byte_indices] << 8 * np.arange(size)).sum(axis=1)
        return np.broadcast_to(bits, known_mask.shape), normalize_flags(
            np.where(known_mask, 0, DATA_DEPENDENT)
        )


class GlobalIndexTensors:
    """The integer tensors of a launch whose contents are known.

    A tensor becomes unknown once the kernel writes to it.
    """

    def __init__(self, index_tensors: Sequence[IndexTensorData]) -> None:
        self._bytes_by_address = {
            tensor.address: np.frombuffer(tensor.data, np.uint8) for tensor in index_tensors
        }

    def invalidate_range(self, first_address: int, last_address: int) -> None:
        """Drop every tensor that overlaps `first_address` to `last_address`, inclusive."""
        self._bytes_by_address = {
            start: data
            for start, data in self._bytes_by_address.items()
            if first_address >= start + len(data) or last_address < start
        }

    def load_values(self, addresses: LaneValues, size: int) -> LaneValues:
        """Return the `size`-byte integers at `addresses`, flagged as data if in no known tensor."""
        bits, address_flags = np.zeros(len(addresses[0]), np.int64), addresses[1]
        known_mask = np.zeros(len(bits), bool)
        for start, data in self._bytes_by_address.items():
            offsets = addresses[0] - start
            if (inside_mask := (offsets >= 0) & (offsets <= len(data) - size)).any():
                element_bytes = data[offsets[inside_mask, None] + np.arange(size)].astype(np.int64)
                bits[inside_mask] = (element_bytes << 8 * np.arange(size)).sum(axis=1)
                known_mask |= inside_mask
        unknown_flags = np.where(known_mask, address_flags, address_flags | DATA_DEPENDENT)
        return np.broadcast_to(bits, unknown_flags.shape), normalize_flags(unknown_flags)
