"""Conversion between the addresses of tensor elements and their names and coordinates."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import split_index
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.table import sort_unique
from layouts.kernels.simulator.memory_map import REGION_BITS, Allocation


class TensorElement(NamedTuple):
    """One element of a named tensor.

    If `address` lies in no tensor, `coordinate` is empty and `name` describes the address.
    """

    name: str
    coordinate: tuple[int, ...]
    address: int

    @property
    def region(self) -> int:
        return self.address >> REGION_BITS

    def __str__(self) -> str:
        return (
            f"{self.name}[{','.join(map(str, self.coordinate))}]" if self.coordinate else self.name
        )


@dataclass(frozen=True)
class AllocatedTensor:
    """A tensor with an address and a layout, in any state space.

    A cell index is the position of an element in row-major order over `extents`.
    """

    allocation: Allocation

    @property
    def name(self) -> str:
        return self.allocation.name

    @property
    def extents(self) -> tuple[int, ...]:
        return self.allocation.layout.extents

    @property
    def element_bits(self) -> int:
        assert self.allocation.tensor
        assert self.allocation.tensor.pointer.dtype
        return self.allocation.tensor.pointer.dtype.bits

    @property
    def region(self) -> int:
        return self.allocation.start >> REGION_BITS

    def __str__(self) -> str:
        return f"{self.name}[{','.join(map(str, self.extents))}]"

    def pad_indices[T](self, indices: Sequence[T], zero: T) -> list[T]:
        """Return `indices` with `zero` inserted for each omitted mode.

        Only modes of extent 1 may be omitted, starting from the last. Raise LayoutError if the
        number of `indices` does not fit.
        """
        omitted_count = len(self.extents) - len(indices)
        unit_modes = [mode for mode, extent in enumerate(self.extents) if extent == 1]
        if not 0 <= omitted_count <= len(unit_modes):
            raise LayoutError(f"{self} takes {len(self.extents)} indices, not {len(indices)}")
        remaining_indices, omitted_modes = (
            iter(indices),
            unit_modes[len(unit_modes) - omitted_count :],
        )
        return [
            zero if mode in omitted_modes else next(remaining_indices)
            for mode in range(len(self.extents))
        ]

    def validate_coordinate(self, coordinate: Sequence[int]) -> None:
        """Raise LayoutError if `coordinate` is out of bounds."""
        if not all(
            0 <= index < extent for index, extent in zip(coordinate, self.extents, strict=True)
        ):
            raise LayoutError(f"{self} has no element {tuple(coordinate)}")

    def compute_addresses(self, coordinates: Sequence[IndexArray]) -> AddressArray:
        """Return the addresses at `coordinates` (an array per mode), or 0 if out of bounds."""
        in_bounds_mask, clipped_indices = np.array(True), []
        for indices, extent in zip(coordinates, self.extents, strict=True):
            in_bounds_mask = in_bounds_mask & (indices >= 0) & (indices < extent)
            clipped_indices.append(np.clip(indices, 0, extent - 1))
        return np.asarray(
            np.where(
                in_bounds_mask,
                self.allocation.start
                + self.allocation.layout.evaluate_at(clipped_indices) * self.element_bits // 8,
                0,
            )
        )

    def compute_coordinates(self, cell_indices: IndexArray) -> tuple[IndexArray, ...]:
        """Return the coordinates of `cell_indices`, as one array per mode."""
        return np.unravel_index(cell_indices, self.extents)

    def compute_cell_indices(self, addresses: AddressArray) -> IndexArray:
        """Return the cell index of each of `addresses`, or -1 where it is not in this tensor."""
        layout_indices = locate_offsets(
            self.allocation.layout, (addresses - self.allocation.start) * 8 // self.element_bits
        )[0]
        coordinates = split_index(np.maximum(layout_indices, 0), self.extents)
        return np.asarray(
            np.where(layout_indices < 0, -1, np.ravel_multi_index(tuple(coordinates), self.extents))
        )

    def get_element(self, cell_index: int) -> TensorElement:
        return self.get_elements(np.array([cell_index]))[0]

    def get_elements(self, cell_indices: IndexArray) -> list[TensorElement]:
        coordinates = self.compute_coordinates(cell_indices)
        coordinate_tuples = zip(*(indices.tolist() for indices in coordinates), strict=True)
        pairs = zip(coordinate_tuples, self.compute_addresses(coordinates).tolist(), strict=True)
        return [TensorElement(self.name, *pair) for pair in pairs]


def has_element_type(allocation: Allocation | None) -> bool:
    """Return whether `allocation` holds a tensor whose element type is known."""
    return bool(allocation and allocation.tensor and allocation.tensor.pointer.dtype)


class GlobalTensors:
    """The launch's global tensors whose element type is known, by name or by address."""

    def __init__(self, allocations: Iterable[Allocation]) -> None:
        self._allocations = [
            allocation for allocation in allocations if allocation.space == "global"
        ]
        self.typed_tensors = [
            AllocatedTensor(allocation)
            for allocation in self._allocations
            if has_element_type(allocation)
        ]

    def __contains__(self, name: str) -> bool:
        return any(tensor.name == name for tensor in self.typed_tensors)

    def __str__(self) -> str:
        listing = ", ".join(map(str, self.typed_tensors))
        return listing or "no tensor with a known shape; pass each with --param 'A=f16[128,64]'"

    def get_tensor(self, name: str) -> AllocatedTensor:
        """Return the tensor called `name`, or raise LayoutError."""
        for tensor in self.typed_tensors:
            if tensor.name == name:
                return tensor
        raise LayoutError(f"the kernel has no tensor {name}; it has {self}")

    def get_element(self, name: str, coordinate: Sequence[int]) -> TensorElement:
        """Return the element of tensor `name` at `coordinate`, which may omit modes of extent 1."""
        tensor = self.get_tensor(name)
        tensor.validate_coordinate(
            full_coordinate := tensor.pad_indices([*map(int, coordinate)], 0)
        )
        return tensor.get_element(int(np.ravel_multi_index(full_coordinate, tensor.extents)))

    def resolve_address(self, address: int) -> TensorElement:
        """Return the element at `address`, without a coordinate if it lies in no tensor."""
        return self.resolve_addresses([address])[address]

    def resolve_addresses(self, addresses: Iterable[int]) -> dict[int, TensorElement]:
        """Return the element at each of `addresses`.

        The lookup is vectorized, so many addresses take little more time than one.
        """
        address_array, elements = np.array([*addresses], np.int64), dict[int, TensorElement]()
        for tensor in reversed(self.typed_tensors):  # of overlapping tensors, the first is used
            if len(
                region_addresses := address_array[address_array >> REGION_BITS == tensor.region]
            ):
                cell_indices = tensor.compute_cell_indices(region_addresses)
                elements.update(
                    zip(
                        region_addresses[cell_indices >= 0].tolist(),
                        tensor.get_elements(cell_indices[cell_indices >= 0]),
                        strict=True,
                    )
                )
        return {
            address: elements.get(address) or self._describe_unmapped_address(address)
            for address in address_array.tolist()
        }

    def _describe_unmapped_address(self, address: int) -> TensorElement:
        """Return an element without a coordinate, named by its offset from a nearby allocation."""
        nearby_allocations = (
            candidate
            for candidate in self._allocations
            if abs(address - candidate.start) < 1 << REGION_BITS - 1
        )
        allocation = next(nearby_allocations, None)
        description = (
            f"byte {address - allocation.start:,} of {allocation.name}"
            if allocation
            else "unnamed memory"
        )
        return TensorElement(description, (), address)


def parse_element(text: str) -> tuple[str, list[int]]:
    """Parse `text` such as 'A[3,17]' into a tensor name and a coordinate."""
    match = re.fullmatch(r"\s*([^\W\d]\w*)\s*[\[(]((?:\s*[0-9]{1,18}\s*,?)*)[])]\s*", text[:200])
    if not match:
        raise LayoutError(f"{text!r} is not a tensor element; expected a form such as 'A[3,17]'")
    return match[1], [*map(int, re.findall(r"[0-9]+", match[2]))]


def format_bounding_box(name: str, coordinates: Sequence[IndexArray]) -> str:
    """Format the bounding box of `coordinates` (one array per mode), such as 'A[0..7,3]'.

    If the elements do not fill the box, the text starts with their count.
    """
    mode_indices = [sort_unique(indices) for indices in coordinates]
    range_texts = (
        f"{indices[0]}" if len(indices) == 1 else f"{indices[0]}..{indices[-1]}"
        for indices in mode_indices
    )
    box, upper_bounds = (
        f"{name}[{','.join(range_texts)}]",
        [int(indices[-1]) + 1 for indices in mode_indices],
    )
    cell_count = len(sort_unique(np.ravel_multi_index(tuple(coordinates), upper_bounds)))
    is_dense = cell_count == np.prod([indices[-1] - indices[0] + 1 for indices in mode_indices])
    return box if is_dense else f"{cell_count:,} elements of {box}"
