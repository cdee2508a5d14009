"""Compiles each micro-op, once, into a closure that executes it for a thread group."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from layouts.core.arrays import LaneMask
from layouts.core.linear_layout import WARP_SIZE
from layouts.hardware.transactions import ADDRESS_LANE_COUNTS
from layouts.kernels.ptx.effects import (
    BarrierWait,
    LaneAccess,
    MbarrierPoll,
    MbarrierSignal,
    WarpgroupMma,
)
from layouts.kernels.ptx.instructions import (
    AddressOperand,
    Instruction,
    Register,
    ScalarOperand,
    StateSpace,
)
from layouts.kernels.simulator.async_units.async_instructions import AsyncUnits
from layouts.kernels.simulator.events import EventLog, InstructionStart, MemoryAccess
from layouts.kernels.simulator.instructions.integer_instructions import (
    InstructionEvaluator,
    find_evaluator,
    make_extender,
)
from layouts.kernels.simulator.instructions.warp_collectives import find_collective_evaluator
from layouts.kernels.simulator.issued_instruction import IssuedInstruction
from layouts.kernels.simulator.kernel_program import (
    KernelProgram,
    find_integer_load,
    is_parameter_load,
)
from layouts.kernels.simulator.lane_values import (
    DATA_DEPENDENT,
    U32_MASK,
    LaneValues,
    UnknownReason,
    apply_predicate,
    get_unsupported_flags,
    make_uniform,
    select_values,
)
from layouts.kernels.simulator.launch import Cluster
from layouts.kernels.simulator.linear_program import InstructionStartEffect, MicroOp
from layouts.kernels.simulator.memory.constant_bank import ConstantBank
from layouts.kernels.simulator.memory.memory_values import GlobalIndexTensors, SharedMemoryValues
from layouts.kernels.simulator.memory_map import (
    CTA_RANK_SHIFT,
    GENERIC_WINDOWS,
    SHARED_OFFSET_MASK,
    WINDOW_MASK,
)
from layouts.kernels.simulator.sync.barrier_instructions import BarrierExecutor
from layouts.kernels.simulator.thread_group import RegisterFile, ThreadGroup

CompiledMicroOp = Callable[[ThreadGroup], None]
OperandReader = Callable[[RegisterFile], LaneValues]
# A barrier or an asynchronous unit produces the results of these; they are not computed from the
# source operands.
_EFFECTS_WITH_RESULTS = (BarrierWait, MbarrierPoll, MbarrierSignal, WarpgroupMma)


class Executor:
    """Compiles micro-ops, and owns the barrier, memory and async state that they update."""

    def __init__(
        self, program: KernelProgram, cluster: Cluster, constant_bank: ConstantBank
    ) -> None:
        self.program, self.cluster, self.constant_bank = program, cluster, constant_bank
        self.event_log = EventLog()
        self.barriers = BarrierExecutor(cluster, constant_bank, self.event_log, program)
        self.shared_values = (
            SharedMemoryValues(cluster.cta_count) if program.tracks_shared_values else None
        )
        self.index_tensors = (
            GlobalIndexTensors(cluster.launch.index_tensors)
            if cluster.launch.index_tensors
            else None
        )
        self.async_units = AsyncUnits(
            cluster, constant_bank, self.event_log, self.shared_values, self.index_tensors
        )
        self.truncation_flags = 0  # nonzero in the summary iteration of a truncated loop
        self._constant_values = cluster.build_special_registers()
        for name, address in (program.symbol_addresses | constant_bank.parameter_offsets).items():
            variable = program.variables.get(name)
            is_shared = variable and variable.space == "shared"
            self._constant_values[name] = (
                (cluster.cta_ranks << CTA_RANK_SHIFT | address, 0)
                if is_shared
                else make_uniform(address)
            )
        self.get_reader: Callable[[ScalarOperand], OperandReader] = functools.cache(
            self._compile_reader
        )

    def _compile_reader(self, operand: ScalarOperand) -> OperandReader:
        """Return the function that reads `operand` from a register file."""
        if isinstance(operand, AddressOperand):
            read_base, offset = self.get_reader(operand.base or 0), make_uniform(operand.offset)[0]
            if not operand.offset:
                return read_base
            return lambda registers: ((value := read_base(registers))[0] + offset, value[1])
        if isinstance(operand, int):
            constant = make_uniform(operand)
        elif operand.is_negated:
            read_predicate = self.get_reader(Register(operand.name))
            return lambda registers: (~(value := read_predicate(registers))[0], value[1])
        elif operand.name in self._constant_values:
            constant = self._constant_values[operand.name]
        else:
            return operator.itemgetter(operand.name)
        return lambda _: constant

    def _apply_guard(
        self, instruction: Instruction, group: ThreadGroup
    ) -> tuple[LaneMask, UnknownReason]:
        """Return the mask of the lanes that may execute `instruction`, and its unknown flags."""
        if not instruction.guard:
            return group.active_mask, group.mask_unknown_flags
        predicate = self.get_reader(instruction.guard)(group.registers)
        mask_unknown_flags = group.mask_unknown_flags | predicate[1]
        return apply_predicate(group.active_mask, predicate), mask_unknown_flags

    def issue_instruction(self, instruction: Instruction, group: ThreadGroup) -> IssuedInstruction:
        """Bind `instruction` to the registers of `group` and the lanes that pass its guard."""
        active_mask, mask_unknown_flags = self._apply_guard(instruction, group)
        registers = group.registers
        return IssuedInstruction(
            instruction,
            active_mask,
            mask_unknown_flags | self.truncation_flags,
            lambda operand: self.get_reader(operand)(registers),
            self.truncation_flags,
        )

    def compile_micro_op(self, micro_op: MicroOp) -> CompiledMicroOp | None:
        """Return the closure that executes `micro_op`, or None if it needs no execution."""
        instruction, effect = micro_op
        if effect is None:
            return self._compile_alu_op(instruction)
        if isinstance(effect, InstructionStartEffect):
            return self._compile_instruction_start(instruction)
        if isinstance(effect, LaneAccess):
            return self._compile_memory_access(instruction, effect)
        execute_effect = self.async_units.handlers.get(type(effect), self.barriers.execute_effect)
        write_results = self._compile_result_writer(instruction)

        def run_effect(group: ThreadGroup) -> None:
            issued = self.issue_instruction(instruction, group)
            if issued.active_mask.any() and (results := execute_effect(issued, effect)):
                write_results(group.registers, results)

        return run_effect

    def _compile_result_writer(
        self, instruction: Instruction
    ) -> Callable[[RegisterFile, Sequence[LaneValues]], None]:
        """Return a function that writes the destinations of `instruction` under its guard."""
        names = instruction.results
        read_guard = self.get_reader(instruction.guard) if instruction.guard else None

        def write_results(registers: RegisterFile, values: Sequence[LaneValues]) -> None:
            if read_guard:
                predicate = read_guard(registers)
                values = [
                    select_values(predicate, value, registers[name])
                    for name, value in zip(names, values, strict=False)
                ]
            registers.update(zip(names, values, strict=False))

        return write_results

    def _compile_alu_op(self, instruction: Instruction) -> CompiledMicroOp | None:
        """Return the closure that computes the results of `instruction`.

        Return None if one of its effects produces them. An instruction without an evaluator yields
        unknown values.
        """
        effects = self.program.effects.get(instruction, ())
        if any(isinstance(effect, _EFFECTS_WITH_RESULTS) for effect in effects):
            return None
        access = find_integer_load(instruction, effects)
        if access and (access.space != "global" or instruction in self.program.index_tensor_loads):
            return self._compile_load(instruction, access)
        write_results = self._compile_result_writer(instruction)
        readers = [*map(self.get_reader, instruction.sources)]
        if collective := find_collective_evaluator(instruction):

            def run_collective(group: ThreadGroup) -> None:
                sources = [read(group.registers) for read in readers]
                active_mask, mask_unknown_flags = self._apply_guard(instruction, group)
                write_results(
                    group.registers,
                    collective(
                        active_mask, mask_unknown_flags, self.cluster.live_weights > 0, sources
                    ),
                )

            return run_collective
        evaluate = (
            self._compile_parameter_load(instruction)
            if is_parameter_load(instruction)
            else find_evaluator(instruction)
        )
        if evaluate is None:
            is_data = instruction.opcode == "ld" or effects or not instruction.mnemonic.is_integral
            unknown_flags = DATA_DEPENDENT if is_data else get_unsupported_flags(str(instruction))
            unknown_results = [make_uniform(0, unknown_flags)] * len(instruction.results)
            return lambda group: write_results(group.registers, unknown_results)

        def run_evaluator(group: ThreadGroup) -> None:
            registers = group.registers
            write_results(registers, evaluate([read(registers) for read in readers]))

        return run_evaluator

    def _compile_parameter_load(self, instruction: Instruction) -> InstructionEvaluator:
        """Return the evaluator of the `ld.param` `instruction`, which reads the constant bank."""
        element_type, element_count = instruction.mnemonic.types[-1], len(instruction.results)
        size, extend = element_type.total_bytes, make_extender(element_type)

        def load_parameter(sources: Sequence[LaneValues]) -> Sequence[LaneValues]:
            addresses, address_flags = sources[0]
            elements = (
                self.constant_bank.load_values((addresses + index * size, address_flags), size)
                for index in range(element_count)
            )
            return [
                (extend(bits).view(np.int64), unknown_flags) for bits, unknown_flags in elements
            ]

        return load_parameter

    def _compile_load(self, instruction: Instruction, access: LaneAccess) -> CompiledMicroOp:
        """Return the closure that loads known integers from shared memory or an index tensor."""
        element_type, element_count = instruction.mnemonic.types[-1], len(instruction.results)
        size, extend = element_type.total_bytes, make_extender(element_type)
        write_results = self._compile_result_writer(instruction)
        read_addresses = self._compile_address_reader(instruction, access)
        may_read_index_tensor = instruction in self.program.index_tensor_loads

        def run_load(group: ThreadGroup) -> None:
            addresses, address_flags = read_addresses(group.registers)
            shared_mask = (
                access.space == "shared" or addresses & WINDOW_MASK == GENERIC_WINDOWS["shared"]
            )
            memory: SharedMemoryValues | GlobalIndexTensors | None = (
                self.index_tensors if may_read_index_tensor else None
            )
            if np.any(shared_mask):
                # Once waits no longer block, a load may run before the store that it depends on.
                memory = None if self.barriers.state_unknown_flags else self.shared_values
                address_flags = address_flags | np.where(shared_mask, 0, DATA_DEPENDENT)
            elements = (
                memory.load_values((addresses + index * size, address_flags), size)
                if memory
                else make_uniform(0, DATA_DEPENDENT)
                for index in range(element_count)
            )
            write_results(
                group.registers,
                [(extend(bits).view(np.int64), unknown_flags) for bits, unknown_flags in elements],
            )

        return run_load

    def _compile_address_reader(
        self, instruction: Instruction, access: LaneAccess
    ) -> OperandReader:
        """Return the reader of the addresses of `access`.

        A shared address refers to the executing CTA, unless the access is `shared::cluster` or
        bulk.
        """
        read, rank_bits = self.get_reader(access.address), self.cluster.cta_ranks << CTA_RANK_SHIFT
        is_cluster_address = (
            "shared::cluster" in instruction.mnemonic.modifiers or access.agent == "bulk"
        )
        if access.space != "shared" or is_cluster_address or self.cluster.cta_count == 1:
            return read
        return lambda registers: (
            (value := read(registers))[0] & SHARED_OFFSET_MASK | rank_bits,
            value[1],
        )

    def _compile_instruction_start(self, instruction: Instruction) -> CompiledMicroOp:
        """Return the closure that logs an `InstructionStart` with the operand values."""
        accumulators = map(Register, instruction.results if instruction.opcode == "wgmma" else ())
        readers = [*map(self.get_reader, (*instruction.sources, *accumulators))]

        def log_start(group: ThreadGroup) -> None:
            active_mask, mask_unknown_flags = self._apply_guard(instruction, group)
            self.event_log.append(
                InstructionStart(
                    instruction,
                    active_mask,
                    mask_unknown_flags,
                    [read(group.registers) for read in readers],
                )
            )

        return log_start

    def _compile_memory_access(
        self, instruction: Instruction, access: LaneAccess
    ) -> CompiledMicroOp:
        """Return the closure that logs a `MemoryAccess` and updates the known memory values."""
        read_addresses = self._compile_address_reader(instruction, access)
        value_readers = [*map(self.get_reader, access.stored_operands)]
        has_source_size = access.zero_fill_operand is not None and not self._is_predicate(
            access.zero_fill_operand
        )
        read_paired_addresses = (
            self.get_reader(access.paired_address) if access.paired_address else None
        )
        # In ldmatrix and stmatrix, only the first lanes of a warp supply addresses.
        address_lane_mask = (
            self.cluster.lane_ids < ADDRESS_LANE_COUNTS[access.op]
            if ADDRESS_LANE_COUNTS.get(access.op, WARP_SIZE) < WARP_SIZE
            else None
        )

        def run_access(group: ThreadGroup) -> None:
            registers = group.registers
            active_mask, mask_unknown_flags = self._apply_guard(instruction, group)
            read_mask = active_mask = (
                active_mask if address_lane_mask is None else active_mask & address_lane_mask
            )
            if access.zero_fill_operand is not None:
                read_predicate = self._evaluate_read_predicate(access.zero_fill_operand, registers)
                read_mask = apply_predicate(active_mask, read_predicate)
                mask_unknown_flags = mask_unknown_flags | read_predicate[1]
                active_mask = read_mask if access.direction == "read" else active_mask
            if active_mask is not group.active_mask and not active_mask.any():
                return
            token = self.async_units.issue_token(access.agent, active_mask)
            source_sizes = (
                self.get_reader(access.zero_fill_operand or 0)(registers)
                if has_source_size
                else None
            )
            copy_fields = (
                (read_paired_addresses(registers), read_mask, source_sizes)
                if read_paired_addresses
                else (None, None, None)
            )
            for space, space_mask, addresses in _split_by_state_space(
                access.space, read_addresses(registers), active_mask
            ):
                self.event_log.append(
                    MemoryAccess(
                        instruction,
                        access,
                        space,
                        space_mask,
                        mask_unknown_flags,
                        addresses,
                        self.truncation_flags,
                        token,
                        *copy_fields,
                    )
                )
                if self.index_tensors and space == "global" and access.direction != "read":
                    active_addresses = np.broadcast_to(addresses[0], space_mask.shape)[space_mask]
                    self.index_tensors.invalidate_range(
                        int(active_addresses.min()), int(active_addresses.max())
                    )
                if self.shared_values and space == "shared" and access.direction != "read":
                    values = [read(registers) for read in value_readers]
                    if self.index_tensors and copy_fields[0] and not has_source_size:
                        # A cp.async from an index tensor copies known values, one word at a time.
                        source_addresses, source_flags = copy_fields[0]
                        source_flags = source_flags | np.where(read_mask, 0, DATA_DEPENDENT)
                        values = [
                            self.index_tensors.load_values(
                                (source_addresses + offset, source_flags), 4
                            )
                            for offset in range(0, access.width, 4)
                        ]
                    self.shared_values.store_values(
                        addresses,
                        space_mask,
                        mask_unknown_flags | self.truncation_flags,
                        access.width,
                        values,
                    )

        return run_access

    def _evaluate_read_predicate(
        self, zero_fill_operand: ScalarOperand, registers: RegisterFile
    ) -> LaneValues:
        """Return the predicate of the lanes in which a cp.async reads its source.

        `zero_fill_operand` is either src-size or the ignore-src predicate.
        """
        bits, unknown_flags = self.get_reader(zero_fill_operand)(registers)
        is_ignore_src = self._is_predicate(zero_fill_operand)
        return ~bits if is_ignore_src else (bits & U32_MASK != 0).astype(np.int64), unknown_flags

    def _is_predicate(self, operand: ScalarOperand) -> bool:
        return isinstance(operand, Register) and (
            operand.is_negated or operand.name in self.program.predicate_registers
        )


def _split_by_state_space(
    space: StateSpace, addresses: LaneValues, active_mask: LaneMask
) -> list[tuple[StateSpace, LaneMask, LaneValues]]:
    """Return (state space, lane mask, addresses) for each space that `active_mask` accesses.

    The top bits of a generic address select its space. They are used even if the address is
    unknown, since an unknown offset rarely changes them.
    """
    bits, unknown_flags = addresses
    if space != "generic":
        return [
            (
                space,
                active_mask,
                addresses if space == "global" else (bits & U32_MASK, unknown_flags),
            )
        ]
    windows, window_offsets = bits & WINDOW_MASK, (bits & U32_MASK, unknown_flags)
    partitions: list[tuple[StateSpace, LaneMask, LaneValues]] = [
        ("shared", active_mask & (windows == GENERIC_WINDOWS["shared"]), window_offsets),
        ("local", active_mask & (windows == GENERIC_WINDOWS["local"]), window_offsets),
        (
            "global",
            active_mask & ((windows == 0) | (windows > max(GENERIC_WINDOWS.values()))),
            addresses,
        ),
    ]
    return [partition for partition in partitions if partition[1].any()]
