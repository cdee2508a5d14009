"""Unordered pairs of accesses, the synchronization between them, and their findings."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from layouts.core.arrays import IndexArray
from layouts.core.findings import Finding, RelatedLocation
from layouts.core.linear_layout import WARP_SIZE
from layouts.core.pluralize import format_count
from layouts.kernels.analysis.coverage import CoverageGap
from layouts.kernels.analysis.shadow_memory import AccessRecord, select_per_chunk
from layouts.kernels.analysis.symbolizer import Symbolizer, format_block, format_threads
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.events import BarrierAcquire, BarrierArrival, WaitGroupCompletion
from layouts.kernels.simulator.lane_values import DATA_DEPENDENT
from layouts.kernels.simulator.memory_map import CTA_RANK_SHIFT

HazardKind = Literal["order", "proxy", "init", "exit", "accumulator", "wgmma.fence"]
_VERBS = {"read": "read", "write": "written", "update": "updated atomically"}
_AGENT_LABELS = {"bulk": "a bulk copy", "tcgen05": "tcgen05"}
_SCOPES = ("thread", "warp", "block", "cluster", "grid")
_MAX_RELATED_LINES = 4


class Hazard(NamedTuple):
    """Two conflicting accesses without a happens-before order, `old` simulated before `new`.

    `old_index` and `new_index` select one pair of overlapping chunks, and `chunk_pairs` has all of
    them. `extra_unknown_flags` gives reasons for uncertainty beyond those of the two accesses.
    """

    kind: HazardKind
    old: AccessRecord
    new: AccessRecord
    old_index: int
    new_index: int
    is_locally_complete: bool  # the thread that issued `old` has observed its completion
    wait: WaitGroupCompletion | None  # that thread's last wait for the same async unit since `old`
    release: Instruction | None  # that thread's last barrier arrival since `old`
    acquire: Instruction | None  # the last barrier that the thread of `new` passed
    extra_unknown_flags: int = 0
    chunk_pairs: tuple[IndexArray, IndexArray] | None = None
    expect_tx: BarrierArrival | None = None  # the last on the mbarrier that `old` signals

    @property
    def key(self) -> object:
        return self.kind, self.old.instruction, self.new.instruction

    @property
    def unknown_flags(self) -> int:
        """The reasons why the hazard may not be real, or 0 if it is certain."""
        return self.old.unknown_flags | self.new.unknown_flags | self.extra_unknown_flags

    @property
    def dependence(self) -> str:
        """The order of the two accesses, such as "read-after-write"."""
        new, old = (
            "read" if access.direction == "read" else "write" for access in (self.new, self.old)
        )
        return f"{new}-after-{old}"

    @property
    def is_volatile(self) -> bool:
        return all(
            "volatile" in access.instruction.mnemonic.modifiers for access in (self.old, self.new)
        )

    @property
    def lane_pair(self) -> tuple[int, int]:
        return (
            int(select_per_chunk(self.old.lane_indices, self.old_index)),
            int(select_per_chunk(self.new.lane_indices, self.new_index)),
        )

    @property
    def address(self) -> int:
        return int(max(self.old.addresses[self.old_index], self.new.addresses[self.new_index]))

    @property
    def scope(self) -> Literal["thread", "warp", "block", "cluster", "grid"]:
        """The narrowest scope that contains both threads."""
        (old_lane, new_lane), lanes_per_block = self.lane_pair, self.new.cluster.lanes_per_cta
        if self.old.cluster is not self.new.cluster:
            return "grid"
        if old_lane // lanes_per_block != new_lane // lanes_per_block:
            return "cluster"
        if old_lane // WARP_SIZE != new_lane // WARP_SIZE:
            return "block"
        return "thread" if old_lane == new_lane else "warp"

    def select_pair(self, pair_index: int, *, is_certain: bool) -> Hazard:
        """Return this hazard at `pair_index` of `chunk_pairs`, uncertain unless `is_certain`."""
        assert self.chunk_pairs
        old_index, new_index = (
            int(chunk_indices[pair_index]) for chunk_indices in self.chunk_pairs
        )
        return self._replace(
            old_index=old_index,
            new_index=new_index,
            extra_unknown_flags=0 if is_certain else DATA_DEPENDENT,
        )


class SyncHistory:
    """The latest synchronization operations of each thread, for explaining a hazard."""

    def __init__(self, lane_count: int) -> None:
        self._acquires, self._releases = (np.full(lane_count, None, object) for _ in range(2))
        self._release_times = np.zeros(lane_count, np.int64)
        self._waits: deque[tuple[WaitGroupCompletion, int]] = deque(maxlen=256)

    def record_arrival(self, event: BarrierArrival, current_time: int) -> None:
        self._releases[event.active_mask], self._release_times[event.active_mask] = (
            event.instruction,
            current_time,
        )
        if event.is_blocking:
            self._acquires[event.active_mask] = event.instruction

    def record_acquire(self, event: BarrierAcquire) -> None:
        self._acquires[event.active_mask] = event.instruction

    def record_wait_group(self, event: WaitGroupCompletion, current_time: int) -> None:
        self._waits.appendleft((event, current_time))

    def build_hazard(
        self,
        kind: HazardKind,
        old: AccessRecord,
        new: AccessRecord,
        old_index: int,
        new_index: int,
        *,
        is_locally_complete: bool,
    ) -> Hazard:
        """Return the hazard between two chunks, with the last wait, release and acquire."""
        old_lane, new_lane = (
            select_per_chunk(old.lane_indices, old_index),
            select_per_chunk(new.lane_indices, new_index),
        )
        wait = release = None
        if old.cluster is new.cluster:
            later_waits = (
                event
                for event, wait_time in self._waits
                if wait_time > old.issue_time and event.active_mask[old_lane]
            )
            wait = next((event for event in later_waits if event.wait.agent == old.agent), None)
            release = (
                self._releases[old_lane] if self._release_times[old_lane] > old.issue_time else None
            )
        return Hazard(
            kind,
            old,
            new,
            old_index,
            new_index,
            is_locally_complete,
            wait,
            release,
            self._acquires[new_lane],
        )


class _HazardDiagnosis(NamedTuple):
    """The synchronization that a hazard lacks, its fix, and notes on related instructions."""

    missing_sync: str
    fix: str | None
    related: Sequence[tuple[Instruction | None, str]] = ()


def _format_accessor(access: AccessRecord, lane: int, with_block: bool) -> str:
    """Format the thread `lane`, or the async unit to which it issued `access`."""
    thread_text = format_threads(access.cluster, [lane], with_block=with_block)
    if access.agent == "thread":
        return thread_text
    is_tma = "tensor" in access.instruction.mnemonic.modifiers
    unit_label = "TMA" if is_tma else _AGENT_LABELS.get(access.agent, access.agent)
    if access.agent == "tcgen05":
        unit_label = ".".join(access.instruction.mnemonic.components[:2])
    return f"{unit_label} (issued by {thread_text})"


def _diagnose_missing_wait(hazard: Hazard, symbolizer: Symbolizer) -> _HazardDiagnosis:
    """Diagnose a `hazard` whose old access is async, and not waited for by its issuing thread."""
    old, wait, lane = hazard.old, hazard.wait, hazard.lane_pair[0]
    new_line = symbolizer.format_line(hazard.new.instruction)
    if old.agent == "tcgen05":
        return _HazardDiagnosis(
            "no wait on a tcgen05.commit in between",
            f"add a tcgen05.commit after {symbolizer.format_line(old.instruction)}, "
            f"and wait on its mbarrier before {new_line}",
            [(hazard.acquire, f"the last wait before {new_line}")],
        )
    is_local_wait = hazard.scope == "thread" or hazard.kind == "accumulator" or not hazard.release
    target_line = (
        new_line if is_local_wait or not hazard.release else symbolizer.format_line(hazard.release)
    )
    notes = [] if is_local_wait else [(hazard.release, "this arrival releases the other thread")]
    if wait is None or old.token is None or old.agent.startswith("tcgen05"):
        return _HazardDiagnosis(
            "the async operation is not waited for",
            f"add {symbolizer.format_sync_call(old.agent)} before {target_line}",
            notes,
        )
    allowed_pending = (
        wait.wait.max_pending
        + int(wait.completed_group_counts[lane] - old.token.group_indices[lane])
        - 1
    )
    wait_line = symbolizer.format_line(wait.instruction)
    if allowed_pending < 0:
        return _HazardDiagnosis(
            "the async operation is not in a committed group",
            f"commit the group before {wait_line}",
            [(wait.instruction, "waits only for committed groups")],
        )
    if allowed_pending >= wait.wait.max_pending:
        return _HazardDiagnosis(
            "wait_group.read does not wait for writes",
            f"remove `read` from the wait on {wait_line}",
            [(wait.instruction, "waits only until the source has been read")],
        )
    return _HazardDiagnosis(
        "wait_group leaves the operation pending",
        f"change {wait_line} to {symbolizer.format_sync_call(old.agent, allowed_pending)}",
        [(wait.instruction, f"leaves {format_count(wait.wait.max_pending, 'group')} pending")],
    )


def _is_partial_barrier(instruction: Instruction) -> bool:
    """Return whether `instruction` uses an mbarrier, or a named barrier with a thread count."""
    is_bar = (
        instruction.opcode in ("bar", "barrier") and "red" not in instruction.mnemonic.modifiers
    )
    return instruction.opcode == "mbarrier" or (is_bar and len(instruction.sources) > 1)


def _diagnose_missing_order(hazard: Hazard, symbolizer: Symbolizer) -> _HazardDiagnosis:
    """Diagnose a `hazard` of the kind "order": find the barrier or wait that is missing."""
    old, scope, new_line = hazard.old, hazard.scope, symbolizer.format_line(hazard.new.instruction)
    acquire_note = hazard.acquire, f"the last barrier or wait before {new_line}"
    partition_fix = "make each block access distinct elements, or use atomics"
    if scope == "grid":
        return _HazardDiagnosis("blocks execute in no defined order", partition_fix)
    if old is hazard.new:
        return _HazardDiagnosis(
            "threads write different values", "write each element from one thread only"
        )
    if old.instruction is hazard.new.instruction and scope == "cluster" and old.space == "global":
        return _HazardDiagnosis("two blocks write the element", partition_fix)
    if old.clock_domain is None:
        fix = f"wait on the copy's mbarrier before {new_line}"
        if hazard.expect_tx:
            address, instruction = (
                hazard.expect_tx.barrier.barrier_index,
                hazard.expect_tx.instruction,
            )
            name, span = symbolizer.locate_tx_count(address, instruction)
            barrier = symbolizer.symbolize_mbarrier(address, instruction).text
            fix = (
                f"wait on {barrier} before {new_line}; if that wait exists, include the copy "
                f"in {name} ({symbolizer.format_span(span, hazard.new.instruction)})"
            )
        return _HazardDiagnosis("no mbarrier wait covers the copy", fix, [acquire_note])
    if old.agent != "thread" and (not hazard.is_locally_complete or scope == "thread"):
        return _diagnose_missing_wait(hazard, symbolizer)
    through_mbarrier = (
        hazard.new.agent in ("bulk", "tcgen05") and hazard.new.clock_domain != "bulk.read"
    )
    barrier_call = symbolizer.format_sync_call("warp" if scope == "thread" else scope)
    # A block-wide barrier would deadlock in code that only some of the block's warps execute.
    sync_instructions = filter(None, (hazard.acquire, hazard.release))
    is_warp_specialized = scope == "block" and any(map(_is_partial_barrier, sync_instructions))
    named_barrier_hint = (
        "; use a named barrier if other warps do not reach that line" if is_warp_specialized else ""
    )
    if hazard.wait and old.agent != "tcgen05.ld":
        wait_line = symbolizer.format_line(hazard.wait.instruction)
        notes = [
            (hazard.wait.instruction, "waits for the issuing thread only"),
            (hazard.release, "the issuing thread's last arrival"),
        ]
        fix = (
            f"move the arrive after {wait_line}, and wait on its mbarrier before {new_line}"
            if through_mbarrier
            else f"add {barrier_call} after {wait_line} and before {new_line}{named_barrier_hint}"
        )
        return _HazardDiagnosis(f"no barrier after the wait on {wait_line}", fix, notes)
    fix = f"add {barrier_call} " + symbolizer.format_insertion_point(
        old.instruction, hazard.new.instruction
    )
    if named_barrier_hint:
        fix += named_barrier_hint
    elif hazard.new.agent == "bulk":  # a single thread issues it, often inside an `if`
        fix += ", on a path that all threads execute"
    if through_mbarrier:
        fix = (
            f"arrive on an mbarrier after {symbolizer.format_line(old.instruction)}, "
            f"and wait on it before {new_line}; if both exist, check the arrival count"
        )
    notes = [acquire_note, (hazard.release, "the other thread's last arrival")]
    return _HazardDiagnosis("no barrier in between", fix, notes if through_mbarrier else [])


def _build_finding(hazard: Hazard, symbolizer: Symbolizer) -> Finding:
    """Return the race finding for `hazard`, with its fix, related lines and witness."""
    old, new, kind = hazard.old, hazard.new, hazard.kind
    location = symbolizer.symbolize_address(
        old.space, hazard.address, old.instruction if kind == "accumulator" else new.instruction
    )
    is_cross_block = hazard.scope in ("cluster", "grid") or kind == "exit"
    old_accessor, new_accessor = (
        _format_accessor(*access_and_lane, is_cross_block)
        for access_and_lane in zip((old, new), hazard.lane_pair, strict=True)
    )
    old_line, new_line = (
        symbolizer.format_line(old.instruction, new.instruction),
        symbolizer.format_line(new.instruction),
    )
    verbs = [
        "freed" if "dealloc" in access.instruction.mnemonic.components else _VERBS[access.direction]
        for access in (old, new)
    ]
    subject = f"{hazard.dependence} race on {location.text}"
    old_label, new_label = f"{verbs[0]} by {old_accessor}", f"{verbs[1]} by {new_accessor}"
    match kind:
        case "order":
            diagnosis = _diagnose_missing_order(hazard, symbolizer)
        case "proxy":
            diagnosis = _HazardDiagnosis(
                "no proxy fence in between",
                f"add {symbolizer.format_sync_call('proxy')} after {old_line}, before the barrier",
            )
        case "init":
            barrier = symbolizer.symbolize_mbarrier(hazard.address, new.instruction).text
            subject = f"use of {barrier} races with its initialisation"
            old_label, new_label = f"initialised by {old_accessor}", f"used by {new_accessor}"
            barrier_call = symbolizer.format_sync_call("cluster" if is_cross_block else "block")
            fence = "fence.mbarrier_init, then " if hazard.acquire or is_cross_block else ""
            diagnosis = _HazardDiagnosis(
                "no barrier in between",
                f"add {fence}{barrier_call} after {old_line}",
            )
        case "exit":
            owner_block = format_block(new.cluster, hazard.address >> CTA_RANK_SHIFT)
            subject = f"remote access to {location.text} of {owner_block}"
            if new.instruction.opcode in ("mbarrier", "tcgen05"):
                barrier = symbolizer.symbolize_mbarrier(hazard.address, new.instruction).text
                subject, new_label = (
                    f"remote arrive on {barrier} of {owner_block}",
                    f"arrival by {new_accessor}",
                )
            diagnosis = _HazardDiagnosis(
                "the block may have exited",
                f"add {symbolizer.format_sync_call('cluster')} before the kernel exits",
            )
        case "accumulator":
            subject, diagnosis = (
                "race on a wgmma accumulator",
                _diagnose_missing_wait(hazard, symbolizer),
            )
            old_label, new_label = "this wgmma writes the accumulator", f"used by {new_accessor}"
        case _:
            subject, new_label = (
                "race on wgmma registers",
                "the warpgroup has accessed these registers",
            )
            diagnosis = _HazardDiagnosis(
                "no wgmma.fence in between",
                f"add {symbolizer.format_sync_call(kind)} before {new_line}",
            )
    if kind in ("accumulator", "wgmma.fence"):  # registers have no address
        location = location._replace(tensor=None, coordinate=None, tile_index=None)
    # The first label is the earlier access, unless both are the same one.
    notes: list[tuple[Instruction | None, str]] = (
        [(old.instruction, old_label)] if old is not new or kind == "order" else []
    )
    notes += [(new.instruction, new_label), *diagnosis.related]
    related = tuple(
        RelatedLocation(symbolizer.get_span(instruction), text)
        for instruction, text in notes
        if instruction
    )
    related += tuple(symbolizer.get_related_frames(new.instruction, old.instruction))
    threads = [lane % new.cluster.lanes_per_cta for lane in hazard.lane_pair]
    blocks = [
        [*access.cluster.get_cta_id(lane // access.cluster.lanes_per_cta)]
        for access, lane in zip((old, new), hazard.lane_pair, strict=True)
    ]
    witness = location.witness | {"space": old.space, "threads": threads, "blocks": blocks}
    if hazard.chunk_pairs:
        old_indices, new_indices = hazard.chunk_pairs
        start_addresses = np.maximum(old.addresses[old_indices], new.addresses[new_indices])
        lane_arrays = (
            np.broadcast_to(
                select_per_chunk(access.lane_indices, chunk_indices), chunk_indices.shape
            )
            for access, chunk_indices in ((old, old_indices), (new, new_indices))
        )
        thread_arrays = [lane_indices % new.cluster.lanes_per_cta for lane_indices in lane_arrays]
        witness |= symbolizer.build_grid_witness(
            old.space, start_addresses, min(old.width, new.width), thread_arrays, new.instruction
        )
    return Finding.from_code(
        "race",
        symbolizer.get_span(new.instruction),
        f"{subject}: {diagnosis.missing_sync}",
        related=related,
        witness=witness,
        fix=diagnosis.fix,
    )


def _compute_root_cause_keys(hazard: Hazard, symbolizer: Symbolizer) -> set[object]:
    """Return grouping keys for `hazard`.

    One edit most likely fixes all hazards that share a key.
    """
    lines = {symbolizer.get_span(access.instruction)[:2] for access in (hazard.old, hazard.new)}
    if hazard.kind in ("init", "exit", "wgmma.fence"):
        return {hazard.kind}
    keys: set[object] = {(line, hazard.scope == "grid") for line in lines}
    if hazard.wait and not hazard.is_locally_complete:
        return keys | {symbolizer.get_span(hazard.wait.instruction)[:2]}
    return keys | {(hazard.kind, hazard.acquire and symbolizer.get_span(hazard.acquire)[:2])}


def _rank_hazard(hazard: Hazard) -> tuple[object, ...]:
    """Return a sort key that is lowest for the most informative hazard.

    A wider scope ranks first, since its fix also covers the narrower ones.
    """
    is_wait_insufficient = hazard.wait is not None and not hazard.is_locally_complete
    is_write_write = hazard.old.direction == hazard.new.direction == "write"
    return (
        is_write_write,
        -_SCOPES.index(hazard.scope),
        is_wait_insufficient,
        hazard.kind != "order",
    )


def _label_similar_hazard(hazard: Hazard, root: Hazard) -> str:
    """Return the label for a line of `hazard`, which is reported in the finding for `root`."""
    if hazard.kind not in ("order", "proxy"):
        return "the same missing synchronization"
    article = "the same" if hazard.dependence == root.dependence else "a related"
    return f"{article} {hazard.dependence} hazard"


def iter_race_findings(
    hazards: Iterable[Hazard], symbolizer: Symbolizer
) -> Iterator[Finding | CoverageGap]:
    """Yield a gap for each uncertain one of `hazards`, then one finding per root cause."""
    groups: list[tuple[set[object], list[Hazard]]] = []
    for hazard in hazards:
        if hazard.unknown_flags:
            old_line = symbolizer.format_line(hazard.old.instruction, hazard.new.instruction)
            description, span = (
                f"whether this access races with {old_line}",
                symbolizer.get_span(hazard.new.instruction),
            )
            yield CoverageGap.from_unknown_flags(["race"], span, description, hazard.unknown_flags)
            continue
        keys, members = _compute_root_cause_keys(hazard, symbolizer), [hazard]
        for group in [candidate for candidate in groups if candidate[0] & keys]:
            groups = [candidate for candidate in groups if candidate is not group]
            keys, members = keys | group[0], group[1] + members
        groups.append((keys, members))
    for _, members in groups:
        root = min(members, key=_rank_hazard)
        finding = _build_finding(root, symbolizer)
        reported_lines = {note.span[:2] for note in finding.related}
        labels = {
            span[:2]: RelatedLocation(span, _label_similar_hazard(member, root))
            for member in members
            for access in (member.new, member.old)
            if (span := symbolizer.get_span(access.instruction))[:2] not in reported_lines
        }
        yield replace(finding, related=(*finding.related, *[*labels.values()][:_MAX_RELATED_LINES]))
