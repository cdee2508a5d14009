"""The scheduler, which selects the next thread group to run and executes its branches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from layouts.core import limits
from layouts.core.arrays import LaneMask
from layouts.core.errors import LayoutError
from layouts.core.linear_layout import WARP_SIZE
from layouts.kernels.ptx.cfg import BasicBlock, CfgLoop
from layouts.kernels.ptx.effects import BlockingEffect, LaneAccess, MbarrierPoll
from layouts.kernels.ptx.instructions import (
    Instruction,
    StateSpace,
    find_definitions,
    get_register_names,
)
from layouts.kernels.simulator.events import (
    Deadlock,
    Event,
    InstructionStart,
    LoopTruncation,
    ThreadExit,
)
from layouts.kernels.simulator.executor import CompiledMicroOp, Executor
from layouts.kernels.simulator.issued_instruction import IssuedInstruction
from layouts.kernels.simulator.kernel_program import KernelProgram
from layouts.kernels.simulator.lane_values import (
    LOOP_TRUNCATED,
    U32_MASK,
    UNKNOWN_BARRIER_STATE,
    UNSUPPORTED_OPCODE,
    LaneWeights,
)
from layouts.kernels.simulator.launch import Cluster, Launch
from layouts.kernels.simulator.linear_program import (
    BlockSegment,
    LinearProgram,
    LoopEntry,
    LoopLatch,
)
from layouts.kernels.simulator.memory.constant_bank import ConstantBank
from layouts.kernels.simulator.memory_map import Allocation, MemoryMap
from layouts.kernels.simulator.thread_group import LoopIteration, RegisterFile, ThreadGroup

_STEPS_PER_PROGRAM_POINT = 4  # overhead charged to the step budget
_MAX_FAILED_POLLS = 64  # in a row with no other event, before the threads count as blocked


def _iter_allocations(program: KernelProgram, launch: Launch) -> Iterator[Allocation]:
    """Yield the allocations of the variables of `program` and the tensors of `launch`."""
    for name, start in program.symbol_addresses.items():
        variable = program.variables[name]
        size = variable.size or (
            launch.dynamic_shared_bytes if variable.space == "shared" else None
        )
        yield Allocation(name, cast(StateSpace, variable.space), start, size)
    yield from launch.tensors


class Simulator:
    """One simulation of the cluster that contains the CTA at grid coordinates `block`.

    `report_progress` is called with `step_count` at the end of each loop iteration.
    """

    def __init__(
        self,
        program: KernelProgram,
        launch: Launch,
        block: Sequence[int] = (0,),
        report_progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.program, self.report_progress = program, report_progress
        self.linear_program = LinearProgram(program)
        self.cluster = Cluster(launch, block)
        self.constant_bank = ConstantBank(program.kernel, launch.parameters)
        base_registers = get_register_names(
            effect.address
            for effects in program.effects.values()
            for effect in effects
            if isinstance(effect, LaneAccess) and effect.space in ("global", "generic")
        )
        self.constant_bank.infer_pointer_parameters(program.body, set(base_registers))
        self.memory_map = MemoryMap(
            [*_iter_allocations(program, launch), *self.constant_bank.inferred_allocations]
        )
        self._executor = Executor(program, self.cluster, self.constant_bank)
        self._event_log, self._barriers = self._executor.event_log, self._executor.barriers
        self._pending_groups: dict[int, ThreadGroup] = {}  # by position
        self._compiled_segments: dict[int, list[CompiledMicroOp]] = {}
        self._failed_poll_counts: Counter[int] = Counter()  # by position, since the last event
        self._is_reverse_schedule = False
        self.step_count = 0
        self.trip_counts: Counter[CfgLoop] = Counter()

    def iter_events(self, *, reverse_schedule: bool = False) -> Iterator[Event]:
        """Run the cluster, and yield its events in an order that is possible on a GPU.

        The warps at the lowest program position run first, or those at the highest if
        `reverse_schedule` is true.
        """
        self._is_reverse_schedule = reverse_schedule
        self._pending_groups = {0: ThreadGroup(self.cluster.live_weights, RegisterFile(), {})}
        return self._run_until(len(self.linear_program.points))

    def _run_until(self, end_position: int) -> Iterator[Event]:
        """Run thread groups and yield their events until none is before `end_position`."""
        while positions := sorted(key for key in self._pending_groups if key < end_position):
            position, group = self._pop_next_group(positions)
            point = self.linear_program.points[position]
            if isinstance(point, BlockSegment):
                self._run_segment(position, point, group)
            elif truncation_flags := self._start_iteration(point, group):
                yield from self._run_summary_iteration(point.loop, group, truncation_flags)
            if self._event_log:
                if self._failed_poll_counts and any(
                    type(event) is not InstructionStart for event in self._event_log
                ):
                    self._failed_poll_counts.clear()
                yield from self._event_log
                self._event_log.clear()

    def _get_blocking_effect(
        self, position: int
    ) -> tuple[IssuedInstruction, BlockingEffect] | None:
        """Return the issued instruction and effect if the point at `position` can block."""
        point = self.linear_program.points[position]
        if isinstance(point, BlockSegment) and point.micro_ops:
            instruction, effect = point.micro_ops[0]
            if isinstance(effect, BlockingEffect):
                group = self._pending_groups[position]
                return self._executor.issue_instruction(instruction, group), effect
        return None

    def _get_blocked_mask(self, position: int) -> LaneMask | None:
        """Return the mask of the blocked lanes at `position`, or None if none is blocked."""
        group = self._pending_groups[position]
        if group.blocked_version == self._event_log.barrier_version:
            return group.active_mask
        blocking = self._get_blocking_effect(position)
        blocked_mask = self._barriers.find_blocked_lanes(*blocking) if blocking else None
        if blocked_mask is not None and np.array_equal(blocked_mask, group.active_mask):
            group.blocked_version = self._event_log.barrier_version
        return blocked_mask

    def _pop_next_group(self, positions: list[int]) -> tuple[int, ThreadGroup]:
        """Remove the next thread group to run, and return it with its position.

        A group with no blocked lane is preferred. Lanes wait for the lanes of their warp that are
        at lower `positions`.
        """
        lagging_warps, ready_position = 0, None
        blocked_masks: dict[int, LaneMask | None] = {}
        for position in positions:
            blocked_masks[position] = self._get_blocked_mask(position)
            if blocked_masks[position] is None and not (
                lagging_warps and lagging_warps & self._pending_groups[position].warp_bitset
            ):
                ready_position = position
                if not self._is_reverse_schedule:
                    break
            lagging_warps |= self._pending_groups[position].warp_bitset
        if ready_position is not None:
            return ready_position, self._pending_groups.pop(ready_position)
        return (
            self._pop_ready_warps(blocked_masks)
            or self._resolve_stall(blocked_masks)
            or self._pop_next_group(positions)
        )

    def _pop_ready_warps(
        self, blocked_masks: dict[int, LaneMask | None]
    ) -> tuple[int, ThreadGroup] | None:
        """Split off the warps of one group that have no blocked or lagging lane, if any."""
        lagging_mask = np.zeros(len(self.cluster.live_weights), bool)
        for position, blocked_mask in blocked_masks.items():
            active_mask = self._pending_groups[position].active_mask
            if blocked_mask is not active_mask:
                blocked_warp_mask = (
                    (lagging_mask if blocked_mask is None else lagging_mask | blocked_mask)
                    .reshape(-1, WARP_SIZE)
                    .any(axis=1)
                )
                if (ready_mask := active_mask & ~np.repeat(blocked_warp_mask, WARP_SIZE)).any():
                    return self._pop_lanes(position, ready_mask)
            lagging_mask = lagging_mask | active_mask
        return None

    def _pop_lanes(self, position: int, lane_mask: LaneMask) -> tuple[int, ThreadGroup]:
        """Split the lanes in `lane_mask` off the group at `position`, and return them."""
        selected, remaining = self._pending_groups.pop(position).split_by_predicate(
            (lane_mask.astype(np.int64), 0)
        )
        if remaining:
            self._pending_groups[position] = remaining
        assert selected
        return position, selected

    def _resolve_stall(
        self, blocked_masks: dict[int, LaneMask | None]
    ) -> tuple[int, ThreadGroup] | None:
        """Return threads to run when no complete warp can: a failing poll or part of a warp.

        Return None after marking the barrier state unknown, which releases every wait. A `Deadlock`
        is logged first, unless unknown control flow or an unresolved call may explain the stall.
        """
        blocking_effects = {
            position: blocking
            for position in blocked_masks
            if blocked_masks[position] is not None
            and (blocking := self._get_blocking_effect(position))
        }
        first_instruction = next(iter(blocking_effects.values()))[0].instruction
        if self._barriers.state_unknown_flags:
            return None
        # A thread that might not be here could be the one that the other threads wait for.
        if unknown_flags := self._executor.truncation_flags or max(
            self._pending_groups[position].branch_unknown_flags for position in blocked_masks
        ):
            self._barriers.mark_state_unknown(first_instruction, unknown_flags)
            return None
        poll_positions = [
            position
            for position, (_, effect) in blocking_effects.items()
            if isinstance(effect, MbarrierPoll)
            and self._failed_poll_counts[position] < _MAX_FAILED_POLLS
        ]
        if poll_positions:  # one poll fails, and its threads continue
            poll_position = min(poll_positions, key=self._failed_poll_counts.__getitem__)
            self._failed_poll_counts[poll_position] += 1
            return poll_position, self._pending_groups.pop(poll_position)
        # As on the GPU, a warp diverges if only some of its lanes are blocked.
        for position, blocked_mask in blocked_masks.items():
            active_mask = self._pending_groups[position].active_mask
            if (
                ready_mask := active_mask if blocked_mask is None else active_mask & ~blocked_mask
            ).any():
                return self._pop_lanes(position, ready_mask)
        if not self.program.unresolved_calls:  # an unresolved call might have arrived
            waiters = (
                waiter
                for blocking in blocking_effects.values()
                for waiter in self._barriers.iter_waiters(*blocking)
            )
            self._event_log.append(Deadlock(tuple(waiters)))
        self._barriers.mark_state_unknown(
            first_instruction,
            UNSUPPORTED_OPCODE if self.program.unresolved_calls else UNKNOWN_BARRIER_STATE,
        )
        return None

    def _run_segment(self, position: int, segment: BlockSegment, group: ThreadGroup) -> None:
        """Execute `segment` for `group`, compiling it on first use, and advance the group."""
        if position not in self._compiled_segments:
            self._compiled_segments[position] = [
                *filter(None, map(self._executor.compile_micro_op, segment.micro_ops))
            ]
        for step in self._compiled_segments[position]:
            step(group)
        self.step_count += len(segment.micro_ops) + _STEPS_PER_PROGRAM_POINT
        if segment.is_last:
            self._execute_terminator(segment.block, group)
        else:
            self._enqueue_group(group, position + 1)

    def _execute_terminator(self, block: BasicBlock, group: ThreadGroup) -> None:
        """Send the threads of `group` from the end of `block` to its successors."""
        terminator, get_reader = block.terminator, self._executor.get_reader
        if terminator is None:
            self._follow_edge(group, block, block.fallthrough)
            return
        branch_group: ThreadGroup | None = group
        if terminator.guard:
            branch_group, fallthrough_group = group.split_by_predicate(
                get_reader(terminator.guard)(group.registers)
            )
            self._follow_edge(fallthrough_group, block, block.fallthrough)
        if branch_group and terminator.opcode == "brx":
            target_indices, unknown_flags = get_reader(terminator.sources[0])(
                branch_group.registers
            )
            for index, target in enumerate(block.targets[:-1]):
                if branch_group:
                    target_group, branch_group = branch_group.split_by_predicate(
                        ((target_indices & U32_MASK == index).astype(np.int64), unknown_flags)
                    )
                    self._follow_edge(target_group, block, target)
        self._follow_edge(branch_group, block, block.targets[-1] if block.targets else None)

    def _follow_edge(
        self, group: ThreadGroup | None, source: BasicBlock, target: BasicBlock | None
    ) -> None:
        """Move `group`, if any, from `source` to `target`. It exits if `target` is None."""
        if group and target:
            self._enqueue_group(group, self.linear_program.get_branch_position(source, target))
        elif group:
            self._exit_threads(group.weights)

    def _enqueue_group(self, group: ThreadGroup, position: int) -> None:
        """Queue `group` at `position`, merging it with any group that is already there."""
        group.blocked_version = -1
        if self.linear_program.is_exit(position):  # exit now, so that no barrier waits for them
            self._exit_threads(group.weights)
        elif (existing_group := self._pending_groups.setdefault(position, group)) is not group:
            self.step_count += len(self.linear_program.live_registers[position]) // 16
            existing_group.merge_group(group, self.linear_program.live_registers[position])

    def _exit_threads(self, weights: LaneWeights) -> None:
        """Subtract `weights` from the live threads, and release barriers that waited for them."""
        self.cluster.live_weights = self.cluster.live_weights - weights
        self._event_log.append(ThreadExit(weights > 0))
        self._barriers.handle_thread_exit()

    def _start_iteration(self, point: LoopEntry | LoopLatch, group: ThreadGroup) -> int:
        """Send `group` to the loop header and return 0, or return why the loop is truncated.

        A loop is truncated if its exit condition is unknown, if a step or trip limit is exceeded,
        or within another loop's summary iteration. Raise LayoutError if a loop without an exit
        exceeds a limit.
        """
        loop = point.loop
        if self._executor.truncation_flags:
            return self._executor.truncation_flags
        trip_count = 0
        if isinstance(point, LoopLatch):
            trip_count, entry_weights = group.iterations.get(loop) or (0, group.active_mask)
            trip_count += 1
            self.trip_counts[loop] += 1
            self.report_progress(self.step_count)
            has_unknown_exit = (
                group.branch_unknown_flags
                and (group.active_mask & (group.weights < entry_weights)).any()
            )
            if (
                has_unknown_exit
                or self.step_count > limits.MAX_PTX_STEPS
                or trip_count >= limits.MAX_TRIP_COUNT
            ):
                terminator = get_last_terminator(loop)
                truncation_flags = (
                    group.branch_unknown_flags if has_unknown_exit else LOOP_TRUNCATED
                )
                if truncation_flags == LOOP_TRUNCATED and not _has_exit(loop):
                    raise LayoutError(
                        f"line {terminator.line}: infinite loop: no branch leaves the loop"
                    )
                self._event_log.append(
                    LoopTruncation(loop, terminator, trip_count, truncation_flags)
                )
                return truncation_flags
        group.iterations = {**group.iterations, loop: LoopIteration(trip_count, group.weights)}
        self._enqueue_group(group, self.linear_program.block_positions[loop.header])
        return 0

    def _run_summary_iteration(
        self, loop: CfgLoop, group: ThreadGroup, truncation_flags: int
    ) -> Iterator[Event]:
        """Run one iteration of the truncated `loop` that represents all remaining iterations.

        Every register that the loop writes gets `truncation_flags`, so the iteration finds every
        exit that the threads may take.
        """
        registers, latch_position = group.registers, self.linear_program.latch_positions[loop]
        for name in registers.keys() & find_definitions(loop.instructions):
            registers[name] = registers[name][0], registers[name][1] | truncation_flags
        outer_groups, outer_flags = self._pending_groups, self._executor.truncation_flags
        self._pending_groups = {self.linear_program.block_positions[loop.header]: group}
        self._executor.truncation_flags = truncation_flags
        yield from self._run_until(latch_position)
        finished_groups, self._pending_groups = self._pending_groups, outer_groups
        self._executor.truncation_flags = outer_flags
        repeating_group = finished_groups.pop(latch_position, None)
        for position, finished_group in finished_groups.items():
            self._enqueue_group(finished_group, position)
        if repeating_group is None:
            return
        # Threads that would iterate again leave through a loop exit that they have already used.
        remaining_weights = repeating_group.weights
        exit_positions = {
            self.linear_program.get_branch_position(block, successor)
            for block in loop.blocks
            for successor in block.successors
            if successor not in loop.blocks
        }
        for exit_position in sorted(exit_positions & self._pending_groups.keys()):
            exit_group = self._pending_groups[exit_position]
            added_weights = np.where(exit_group.active_mask, remaining_weights, 0)
            exit_group.set_weights(exit_group.weights + added_weights)
            remaining_weights = remaining_weights - added_weights
        self._exit_threads(remaining_weights)


def get_last_terminator(loop: CfgLoop) -> Instruction:
    """Return the terminator of `loop` that comes last in the PTX text."""
    return next(
        block.terminator
        for block in sorted(loop.blocks, key=lambda block: -block.index)
        if block.terminator
    )


def _has_exit(loop: CfgLoop) -> bool:
    """Return whether a block of `loop` can exit the kernel or branch out of `loop`."""
    return any(
        (block.terminator and not block.targets) or not loop.blocks.issuperset(block.successors)
        for block in loop.blocks
    )
