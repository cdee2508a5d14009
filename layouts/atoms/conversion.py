"""The data movement that converts one thread-value layout to another."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layouts.core import limits
from layouts.core.arrays import BoolArray
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_coordinate, format_tuple, split_index
from layouts.core.table import IntArray, Table


class MoveDistance(enum.IntEnum):
    """The widest boundary that a value crosses: none, register, lane or warp."""

    NONE = 0
    REGISTERS = 1
    LANES = 2
    WARPS = 3

    def __str__(self) -> str:
        return self.name.lower()


class ThreadRegister(NamedTuple):
    """A thread index and a register (value) index in that thread."""

    thread: int
    register: int

    def __str__(self) -> str:
        return f"T{self.thread} V{self.register}"


class ElementMove(NamedTuple):
    """The source and destination registers of the tile element at coordinate `element`."""

    element: tuple[int, ...]
    source: ThreadRegister
    destination: ThreadRegister

    def __str__(self) -> str:
        return f"{format_coordinate(self.element)} moves from {self.source} to {self.destination}"


class MissingValueError(LayoutError):
    """The destination layout needs an element that the source layout does not contain."""

    kind = "missing-value"


@dataclass(frozen=True, eq=False)
class LayoutConversion(Table):
    """A table from each destination (thread, register) to its nearest source register.

    `source_indices` and `destination_indices` are [thread, register] arrays of column-major indices
    in `tile`. `warp_size` is the number of lanes in a warp.
    """

    source_indices: IntArray
    destination_indices: IntArray
    tile: tuple[int, ...]
    warp_size: int

    def __post_init__(self) -> None:
        self.source_registers  # noqa: B018 - raises if the source lacks an element

    def __str__(self) -> str:
        return f"a conversion of {format_tuple(self.tile)}"

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.destination_indices.shape)

    @property
    def profile(self) -> IntTuple:
        return (0, 0)

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        return np.stack(
            np.divmod(self.source_registers[tuple(coordinate)], self.source_indices.shape[1]),
            axis=-1,
        )

    @cached_property
    def source_registers(self) -> IntArray:
        """For each destination register, its source as `thread * register_count + register`.

        Raises MissingValueError if the source lacks an element.
        """
        flat_source, tile_size = self.source_indices.ravel(), math.prod(self.tile)
        register_of_element = np.full(tile_size, -1, dtype=np.int32)
        register_of_element[flat_source] = np.arange(flat_source.size, dtype=np.int32)
        any_copy: IntArray = register_of_element.take(self.destination_indices)
        if any_copy.min() < 0:
            raise self._build_missing_error(any_copy < 0)
        if np.count_nonzero(register_of_element >= 0) == flat_source.size:
            return any_copy
        same_warp_copy = self._find_in_same_warp()
        return (
            self._find_nearest_sources()
            if same_warp_copy is None
            else np.where(same_warp_copy < 0, any_copy, same_warp_copy)
        )

    def _find_in_same_warp(self) -> IntArray | None:
        """Return each destination register's source within the same warp, or -1 if none.

        This is the fast path for the usual replicated layouts. Return None if a warp contains an
        element twice, or if the lookup table would be too large.
        """
        tile_size = math.prod(self.tile)
        warp_count = -(-max(len(self.source_indices), self.extents[0]) // self.warp_size)
        if tile_size * warp_count > limits.MAX_ENUMERATED_CELLS:
            return None
        source_keys, destination_keys = (
            indices + (np.arange(len(indices)) // self.warp_size * tile_size)[:, None]
            for indices in (self.source_indices, self.destination_indices)
        )
        register_of_key = np.full(tile_size * warp_count, -1, dtype=np.int32)
        register_of_key[source_keys.ravel()] = np.arange(source_keys.size, dtype=np.int32)
        return (
            register_of_key.take(destination_keys)
            if np.count_nonzero(register_of_key >= 0) == source_keys.size
            else None
        )

    def _build_missing_error(self, is_missing: BoolArray) -> MissingValueError:
        """Return the error for the first destination register set in `is_missing`."""
        destination = ThreadRegister(*np.argwhere(is_missing)[0].tolist())
        other_count = len(np.unique(self.destination_indices[is_missing])) - 1
        element = format_coordinate(self.get_element_coordinate(destination))
        return MissingValueError(
            f"destination {destination} requires element {element}, which no source thread owns"
            + (f" ({other_count} more missing)" if other_count > 0 else "")
        )

    def _find_nearest_sources(self) -> IntArray:
        """Return the nearest source of each destination register.

        The preference is the same register, then the same thread, the same warp, and any thread.
        Keys are sorted by element and then by source register, so the copies in one thread or warp
        are adjacent and one binary search finds the first.
        """
        source_indices, destination_indices = self.source_indices, self.destination_indices
        register_count = source_indices.shape[1]
        thread_count, value_count = destination_indices.shape
        key_stride = (max(len(source_indices), thread_count) + self.warp_size) * register_count
        sorted_keys = np.sort(source_indices.ravel() * key_stride + np.arange(source_indices.size))
        nearest: IntArray = np.add.outer(
            np.arange(thread_count) * register_count, np.arange(value_count)
        )
        overlap = tuple(map(slice, map(min, source_indices.shape, destination_indices.shape)))
        is_unmoved: BoolArray = np.zeros(destination_indices.shape, dtype=bool)
        is_unmoved[overlap] = source_indices[overlap] == destination_indices[overlap]
        threads, registers = np.nonzero(~is_unmoved)  # the destinations that have no source yet
        for group_size in (1, self.warp_size, key_stride // register_count):
            group_start = threads // group_size * group_size * register_count
            key_base = destination_indices[threads, registers] * key_stride
            key_indices = np.searchsorted(sorted_keys, key_base + group_start)
            sources = sorted_keys.take(key_indices, mode="clip") - key_base
            in_group = (sources >= group_start) & (
                sources < group_start + group_size * register_count
            )
            nearest[threads[in_group], registers[in_group]] = sources[in_group]
            threads, registers = threads[~in_group], registers[~in_group]
        return nearest

    @cached_property
    def distances(self) -> IntArray:
        """The `MoveDistance` value of each destination register, as [thread, register]."""
        register_count = self.source_indices.shape[1]
        thread_indices = np.arange(len(self.destination_indices), dtype=np.int32)[:, None]
        # Relative to the thread's first register. Negative offsets wrap to large unsigned values.
        thread_offset = (self.source_registers - thread_indices * register_count).astype(np.uint32)
        warp_offset = (
            thread_offset + thread_indices.view(np.uint32) % self.warp_size * register_count
        )
        leaves_thread = thread_offset >= register_count
        leaves_register = leaves_thread | (
            thread_offset != np.arange(self.extents[1], dtype=np.uint32)
        )
        leaves_warp = warp_offset >= self.warp_size * register_count
        return np.asarray(leaves_register.view(np.int8) + leaves_thread + leaves_warp)

    @cached_property
    def max_distance(self) -> MoveDistance:
        return MoveDistance(int(self.distances.max()))

    def get_element_coordinate(self, destination: ThreadRegister) -> tuple[int, ...]:
        """Return the tile coordinate of the element that `destination` receives."""
        return tuple(split_index(int(self.destination_indices[destination]), self.tile))

    def get_move(self, destination: ThreadRegister) -> ElementMove:
        return ElementMove(
            self.get_element_coordinate(destination),
            ThreadRegister(*self.get_cell(destination)),
            destination,
        )
