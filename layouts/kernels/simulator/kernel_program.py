"""A kernel prepared for simulation: its effects and the backward slice they depend on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from layouts.kernels.ptx.cfg import (
    build_cfg,
    build_loop_tree,
    iter_blocks,
    iter_loops,
)
from layouts.kernels.ptx.decoder import decode_kernel
from layouts.kernels.ptx.effects import Effect, LaneAccess
from layouts.kernels.ptx.inliner import InlinedKernel
from layouts.kernels.ptx.instructions import (
    PREDICATE_TYPE,
    Instruction,
    get_register_names,
)
from layouts.kernels.ptx.liveness import compute_live_registers
from layouts.kernels.ptx.parser import PtxFunction, PtxModule
from layouts.kernels.ptx.polls import find_nonblocking_polls, iter_spin_waits
from layouts.kernels.ptx.slicing import BackwardSlice, is_warp_collective
from layouts.kernels.simulator.instructions.integer_instructions import find_evaluator
from layouts.kernels.simulator.instructions.warp_collectives import find_collective_evaluator
from layouts.kernels.simulator.memory_map import (
    assign_symbol_addresses,
)


def is_parameter_load(instruction: Instruction) -> bool:
    """Return whether `instruction` is an `ld.param` of elements of 8 to 64 bits."""
    mnemonic = instruction.mnemonic
    return (mnemonic.opcode, mnemonic.space, len(instruction.sources)) == (
        "ld",
        "param",
        1,
    ) and any(8 <= scalar_type.bits <= 64 for scalar_type in mnemonic.types[-1:])


def can_evaluate(instruction: Instruction) -> bool:
    """Return whether the simulator computes the results of `instruction` from its operands.

    Floating-point arithmetic and loads, other than of parameters, are not evaluated: they yield
    data.
    """
    return bool(
        find_evaluator(instruction)
        or find_collective_evaluator(instruction)
        or is_parameter_load(instruction)
    )


def find_integer_load(instruction: Instruction, effects: Sequence[Effect]) -> LaneAccess | None:
    """Return the access in `effects` if `instruction` is a non-local `ld` of integers.

    Return None for elements wider than 64 bits, and for a load that may synchronize threads, whose
    value stays unknown.
    """
    mnemonic = instruction.mnemonic
    if (
        instruction.opcode != "ld"
        or may_synchronize(instruction)
        or not (mnemonic.types and mnemonic.is_integral)
    ):
        return None
    accesses = (
        effect for effect in effects if isinstance(effect, LaneAccess) and effect.space != "local"
    )
    return next(accesses, None) if mnemonic.types[-1].bits <= 64 else None


def may_synchronize(instruction: Instruction) -> bool:
    """Return whether threads could use `instruction` to synchronize through memory."""
    is_strong = {"volatile", "relaxed", "acquire", "cv", "cg"} & instruction.mnemonic.modifiers
    return instruction.opcode == "atom" or (instruction.opcode == "ld" and bool(is_strong))


def _get_predicate_results(instruction: Instruction) -> list[str]:
    """Return the destinations of `instruction` that are predicate registers."""
    if instruction.opcode in ("shfl", "elect"):
        return instruction.results[1:]
    is_test = (
        instruction.opcode == "setp" or {"try_wait", "test_wait"} & instruction.mnemonic.modifiers
    )
    return instruction.results if is_test or PREDICATE_TYPE in instruction.mnemonic.types else []


class KernelProgram:
    """An inlined, decoded and sliced kernel.

    It is independent of the launch, so one instance serves every CTA. If it is built from a
    `base_program`, it executes every instruction, so that analyses can trace each value.
    """

    def __init__(
        self,
        module: PtxModule,
        kernel: PtxFunction,
        base_program: KernelProgram | None = None,
    ) -> None:
        self._module, self.traces_values = module, base_program is not None
        self._inlined: InlinedKernel = (
            base_program._inlined if base_program else InlinedKernel(module, kernel)
        )
        self.kernel, self.body = kernel, self._inlined.body
        self.unresolved_calls = [*self._inlined.unresolved_calls]
        blocks = build_cfg(self.body)
        self.loop_tree = build_loop_tree(blocks[:1], set(blocks))
        self.blocks = [*iter_blocks(self.loop_tree)]
        referenced_names = {
            name for instruction in self.body for name in get_register_names(instruction.sources)
        }
        self.variables = {
            variable.name: variable
            for variable in self._inlined.variables
            if variable.name in referenced_names
        }
        self.symbol_addresses = assign_symbol_addresses(self.variables.values())
        self.effects = decode_kernel(self.body, self.blocks, self.variables)
        self.predicate_registers = {
            name for instruction in self.body for name in _get_predicate_results(instruction)
        }
        self._build_slice()
        self.live_registers = compute_live_registers(self.blocks, self.register_reads)
        loops = [*iter_loops(self.loop_tree)]
        self.spin_waits = {*iter_spin_waits(loops, self.effects)}
        if base_program:  # tracing values must not change the paths that the threads take
            self.index_tensor_loads: set[Instruction] = base_program.index_tensor_loads
        self.nonblocking_polls: set[Instruction] = (
            base_program.nonblocking_polls
            if base_program
            else find_nonblocking_polls(loops, self.effects, self.spin_waits, self.sliced_registers)
        )

    def build_value_tracing_program(self) -> KernelProgram:
        """Return a variant of this program that executes and reports every instruction."""
        return KernelProgram(self._module, self.kernel, self)

    def _get_value_inputs(self, instruction: Instruction) -> list[str]:
        """Return the registers that determine the results or branch target of `instruction`."""
        if not (self.traces_values or instruction.opcode == "brx" or can_evaluate(instruction)):
            return []
        accumulators = instruction.results if instruction.opcode == "wgmma" else []
        return get_register_names(instruction.sources) + accumulators

    def _build_slice(self) -> None:
        """Slice the body from its effects and branches, and from every result if tracing values.

        If the slice loads integers from shared memory, the stores of known values join it.
        """
        kernel_slice = BackwardSlice(self.body, self.effects, self._get_value_inputs)
        self.register_reads = kernel_slice.register_reads
        self.sliced_registers = kernel_slice.registers
        roots = [
            *(root for root, effects in self.effects.items() if not is_warp_collective(effects)),
            *(root for root in self.body if self.traces_values and root.results),
            *(block.terminator for block in self.blocks if block.terminator),
        ]
        kernel_slice.add_instructions(roots)
        load_spaces = {
            instruction: access.space
            for instruction, effects in self.effects.items()
            if (access := find_integer_load(instruction, effects))
            and self.sliced_registers.intersection(instruction.results)
        }
        # Any other load from an index tensor yields data, like a load from any tensor.
        self.index_tensor_loads = set(load_spaces)
        self.tracks_shared_values = any(space != "global" for space in load_spaces.values())
        if self.tracks_shared_values:
            kernel_slice.add_instructions(self._track_integer_stores())
        for block in self.blocks:
            kernel_slice.add_warp_syncs(block)

    def _track_integer_stores(self) -> list[Instruction]:
        """Set `stored_operands` on the non-global stores whose values may be known.

        Return all stores of such values, removed from the slice so that the caller can add them
        with their new operands.
        """
        data_registers: set[str] = set()
        for _ in range(2):  # the second pass propagates loop-carried dependencies
            for instruction in self.body:
                is_modeled = can_evaluate(instruction) or find_integer_load(
                    instruction, self.effects.get(instruction, ())
                )
                if not is_modeled or data_registers.intersection(
                    get_register_names(instruction.sources)
                ):
                    data_registers.update(instruction.results)
        stores = [
            instruction
            for instruction in self.effects
            if instruction.opcode == "st"
            and not data_registers.intersection(get_register_names(instruction.sources[1:]))
        ]
        for store in stores:
            values = tuple(store.sources[1 : 1 + store.mnemonic.vector_length])
            self.effects[store] = [
                replace(effect, stored_operands=values)
                if isinstance(effect, LaneAccess)
                and effect.space != "global"
                and effect.width <= 8 * len(values)
                else effect
                for effect in self.effects[store]
            ]
            del self.register_reads[store]
        return stores
