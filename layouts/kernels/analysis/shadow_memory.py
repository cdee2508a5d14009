"""Shadow memory: for each granule of memory, its last write and the accesses since."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from layouts.core.arrays import AddressArray, IndexArray
from layouts.core.table import IntArray
from layouts.kernels.analysis.vector_clocks import find_distinct_values
from layouts.kernels.ptx.instructions import Instruction, StateSpace
from layouts.kernels.simulator.events import AsyncToken
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.memory_map import CTA_MEMORY_SPAN, compact_shared_address

_PAGE_BITS = 9


class Accessor(NamedTuple):
    """The lanes that issue an access, and the logical time at which they do.

    `unknown_flags` gives the reasons why the access may not really execute.
    """

    cluster: Cluster
    lane_indices: Any
    issue_time: int
    unknown_flags: int


class CompletionEpoch(NamedTuple):
    """The clock components and timestamps at which an access is complete.

    `clock_domain` is None if the component is that of an mbarrier.
    """

    clock_domain: str | None
    clock_indices: Any
    timestamps: Any
    token: AsyncToken | None = None


@dataclass(eq=False, slots=True)
class AccessRecord:
    """One operand of one executed instruction: chunks of `width` bytes at `base + offsets`.

    The fields of an `Accessor` and of a `CompletionEpoch` follow. `lane_indices`, `clock_indices`
    and `timestamps` are each an array with one entry per chunk, or one scalar for all.
    """

    instruction: Instruction
    agent: str
    direction: Literal["read", "write", "update"]
    space: StateSpace
    base: int
    offsets: AddressArray
    width: int
    cluster: Cluster
    lane_indices: Any
    issue_time: int
    unknown_flags: int
    clock_domain: str | None
    clock_indices: Any
    timestamps: Any
    token: AsyncToken | None
    ordered_clock_id: int = -1  # caches a clock that all chunks happen before

    @property
    def addresses(self) -> AddressArray:
        return self.base + self.offsets

    @property
    def is_definite_write(self) -> bool:
        return self.direction == "write" and not self.unknown_flags


class ShadowPageTable:
    """Maps byte addresses to indices into a shadow array of `size` entries.

    With a `block_count`, each block has a fixed range. With None, as for global memory, pages are
    allocated on first use.
    """

    def __init__(self, block_count: int | None) -> None:
        self.size = (block_count or 0) * CTA_MEMORY_SPAN
        self._pages: dict[int, int] | None = None if block_count else {}

    def translate_addresses(self, addresses: AddressArray) -> IndexArray:
        """Return the shadow index of each of `addresses`, allocating new pages as needed."""
        if (pages := self._pages) is None:
            return compact_shared_address(addresses) % self.size  # type: ignore[no-any-return]
        page_numbers, inverse_indices = np.unique(addresses >> _PAGE_BITS, return_inverse=True)
        page_slots = np.array(
            [pages.setdefault(page_number, len(pages)) for page_number in page_numbers.tolist()],
            np.int64,
        )
        self.size = len(pages) << _PAGE_BITS
        shadow_indices: IndexArray = addresses & (1 << _PAGE_BITS) - 1
        shadow_indices |= page_slots[inverse_indices].reshape(addresses.shape) << _PAGE_BITS
        return shadow_indices


def grow_array(array: IntArray, min_length: int, fill_value: int) -> IntArray:
    """Return `array` if it has `min_length` entries, or else a copy padded with `fill_value`.

    The copy is at least twice as long, to amortize growth.
    """
    if min_length <= len(array):
        return array
    return np.concatenate([array, np.full(max(min_length, len(array)), fill_value, array.dtype)])


class _AccessHistory:
    """A linked list of accesses, newest first, shared by granules with the same accesses.

    `last_modification` and `last_non_atomic` point to the newest entry that conflicts with a read
    and with an atomic. `is_written` is whether the list has a definite write.
    """

    __slots__ = ("access", "is_written", "last_modification", "last_non_atomic", "previous")

    def __init__(self, access: AccessRecord, previous: _AccessHistory | None) -> None:
        self.access, self.previous = access, previous
        self.is_written: bool = access.is_definite_write or bool(previous and previous.is_written)
        self.last_modification: _AccessHistory | None = self
        self.last_non_atomic: _AccessHistory | None = self
        if access.direction == "read":
            self.last_modification = previous and previous.last_modification
        elif access.direction == "update":
            self.last_non_atomic = previous and previous.last_non_atomic


def _compact_history(history: _AccessHistory | None, cluster: Cluster) -> _AccessHistory | None:
    """Return `history` with one access per instruction, if it predates the current `cluster`.

    Nothing orders different clusters, so one access of an instruction exposes the same races as
    all of them. An element that every block accesses then costs time linear in the grid size.
    """
    if history is None or history.previous is None or history.access.cluster is cluster:
        return history
    oldest_accesses: dict[object, AccessRecord] = {}
    while history:
        access, history = history.access, history.previous
        key = access.instruction, access.direction, bool(access.unknown_flags)
        oldest_accesses[key] = access
    for access in reversed(oldest_accesses.values()):
        history = _AccessHistory(access, history)
    return history


class ShadowMemory:
    """The access history of each `granularity`-byte granule of one state space."""

    def __init__(self, granularity: int, block_count: int | None) -> None:
        self._granularity, self._page_table = granularity, ShadowPageTable(block_count)
        self._history_ids = np.zeros(self._page_table.size // granularity, np.int32)
        self._histories: list[_AccessHistory | None] = [None]

    def record_access(self, access: AccessRecord) -> tuple[list[AccessRecord], bool]:
        """Append `access` to the history of its granules.

        Return the earlier accesses that conflict with it, and whether any of its granules may have
        been uninitialized.
        """
        chunk_indices = self._page_table.translate_addresses(access.addresses) // access.width
        self._history_ids = grow_array(
            self._history_ids, self._page_table.size // self._granularity, 0
        )
        history_ids = self._history_ids.reshape(-1, access.width // self._granularity)
        distinct_ids = find_distinct_values(old_ids := history_ids[chunk_indices])
        histories, first_new_id = (
            [self._histories[history_id] for history_id in distinct_ids],
            len(self._histories),
        )
        if access.is_definite_write:
            self._histories.append(_AccessHistory(access, None))
        else:
            histories = [_compact_history(history, access.cluster) for history in histories]
            self._histories += (_AccessHistory(access, history) for history in histories)
        is_single_history = len(self._histories) == first_new_id + 1
        history_ids[chunk_indices] = (
            first_new_id
            if is_single_history
            else first_new_id + np.searchsorted(distinct_ids, old_ids)
        )
        skip_link = {"read": "last_modification", "update": "last_non_atomic"}.get(access.direction)
        visited: dict[_AccessHistory, None] = {}
        for history in histories:
            while (
                history := getattr(history, skip_link) if history and skip_link else history
            ) and history not in visited:
                visited[history] = None
                history = history.previous
        may_be_uninitialized = not all(history and history.is_written for history in histories)
        return [*dict.fromkeys(history.access for history in visited)], may_be_uninitialized


def find_overlaps(old: AccessRecord, new: AccessRecord) -> tuple[IndexArray, IndexArray]:
    """Return parallel arrays of indices into `old` and `new` whose byte ranges intersect."""
    sort_order = np.argsort(old_addresses := old.addresses, kind="stable")
    first_match = np.searchsorted(old_addresses[sort_order], new.addresses - old.width, "right")
    match_counts = (
        np.searchsorted(old_addresses[sort_order], new.addresses + new.width) - first_match
    )
    new_indices = np.repeat(np.arange(len(match_counts)), match_counts)
    group_shifts = match_counts.cumsum() - match_counts - first_match
    return sort_order[np.arange(len(new_indices)) - group_shifts[new_indices]], new_indices


def select_per_chunk(values: Any, chunk_indices: Any) -> Any:
    """Return `values[chunk_indices]`, or `values` itself if it is one scalar for all chunks."""
    return values[chunk_indices] if np.ndim(values) else values
