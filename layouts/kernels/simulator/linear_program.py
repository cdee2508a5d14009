"""A kernel's CFG as a sequence of program points in reconvergence order.

Threads at a lower position run first, so threads that diverge at a branch reconverge where the
paths join, as in a warp.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from layouts.kernels.ptx.cfg import BasicBlock, CfgLoop
from layouts.kernels.ptx.effects import BlockingEffect, Effect
from layouts.kernels.ptx.instructions import Instruction
from layouts.kernels.simulator.kernel_program import KernelProgram


class InstructionStartEffect(Effect):
    """A pseudo-effect that reports an instruction's operands before it executes."""


class MicroOp(NamedTuple):
    """One effect of an instruction, or the computation of its results if `effect` is None."""

    instruction: Instruction
    effect: Effect | None


class BlockSegment(NamedTuple):
    """A part of a basic block in which only the first micro-op can block."""

    block: BasicBlock
    micro_ops: list[MicroOp]
    is_last: bool


class LoopEntry(NamedTuple):
    """The program point through which threads enter `loop`."""

    loop: CfgLoop


class LoopLatch(NamedTuple):
    """The program point where the back edges of `loop` meet.

    It follows all blocks of the loop, so the threads of an iteration finish it together.
    """

    loop: CfgLoop


type ProgramPoint = BlockSegment | LoopEntry | LoopLatch


class LinearProgram:
    """The program points of a kernel, indexed by position.

    `live_registers` has the registers that are live on entry to each point.
    """

    def __init__(self, program: KernelProgram) -> None:
        self.program = program
        self.points: list[ProgramPoint] = []
        self.live_registers: list[set[str]] = []
        self.block_positions: dict[BasicBlock, int] = {}
        self.latch_positions: dict[CfgLoop, int] = {}
        self._loops_by_header: dict[BasicBlock, CfgLoop] = {}
        self._add_region(program.loop_tree)

    def _add_region(self, region: Sequence[BasicBlock | CfgLoop]) -> None:
        for node in region:
            if isinstance(node, BasicBlock):
                self._add_block(node)
            else:
                self._loops_by_header[node.header] = node
                self._add_point(LoopEntry(node), self.program.live_registers[node.header])
                self._add_region(node.body)
                self.latch_positions[node] = len(self.points)
                self._add_point(LoopLatch(node), self.program.live_registers[node.header])

    def _add_point(self, point: ProgramPoint, live_registers: set[str]) -> None:
        self.points.append(point)
        self.live_registers.append(live_registers)

    def _add_block(self, block: BasicBlock) -> None:
        """Append the segments of `block`, starting a new one at each blocking effect."""
        program, micro_ops = self.program, list[MicroOp]()
        self.block_positions[block] = len(self.points)
        live_registers, defined_registers = program.live_registers[block], set[str]()
        for instruction in filter(program.register_reads.__contains__, block.body):
            effects = program.effects.get(instruction, ())
            if program.traces_values and not any(
                isinstance(first_effect, BlockingEffect) for first_effect in effects[:1]
            ):
                micro_ops.append(MicroOp(instruction, InstructionStartEffect()))
            for effect in effects:
                if isinstance(effect, BlockingEffect) and micro_ops:
                    self._add_point(BlockSegment(block, micro_ops, False), live_registers)
                    micro_ops = []
                    live_registers = program.live_registers[block] | defined_registers
                micro_ops.append(MicroOp(instruction, effect))
            if results := program.sliced_registers.intersection(instruction.results):
                micro_ops.append(MicroOp(instruction, None))
                defined_registers |= results
        self._add_point(BlockSegment(block, micro_ops, True), live_registers)

    def get_branch_position(self, source: BasicBlock, target: BasicBlock) -> int:
        """Return the position at which threads continue along the edge `source` -> `target`.

        An edge to a loop header leads to the latch if it is a back edge, else to the loop entry.
        """
        if (loop := self._loops_by_header.get(target)) is None:
            return self.block_positions[target]
        return (
            self.latch_positions[loop]
            if source in loop.blocks
            else self.block_positions[target] - 1
        )

    def is_exit(self, position: int) -> bool:
        """Return whether the point at `position` has no micro-ops and no successors."""
        point = self.points[position]
        return (
            isinstance(point, BlockSegment) and not point.micro_ops and not point.block.successors
        )
