"""Inlines the device functions that a kernel calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from layouts.core import limits
from layouts.core.errors import LayoutError
from layouts.kernels.ptx.instructions import (
    AddressOperand,
    Instruction,
    Register,
    ScalarOperand,
    find_definitions,
    flatten_operands,
    get_register_names,
    parse_mnemonic,
)
from layouts.kernels.ptx.parser import PtxFunction, PtxModule, PtxVariable

# These print, abort or allocate, and access none of the kernel's tiles.
_RUNTIME_FUNCTIONS = ("vprintf", "__assertfail", "malloc", "free")


class InlinedKernel:
    """The body and variables of a kernel after inlining.

    `unresolved_calls` names the callees that could not be inlined. Their calls stay in `body` and
    yield unknown results.
    """

    def __init__(self, module: PtxModule, kernel: PtxFunction) -> None:
        self.module, self.unresolved_calls = module, dict[str, None]()
        self.variables = dict.fromkeys((*module.variables, *kernel.variables))
        self._call_counter = itertools.count()
        expanded = (
            lowered
            for instruction in self._inline_calls(kernel.body, ())
            for lowered in _lower_param_access(instruction)
        )
        self.body = [*itertools.islice(expanded, limits.MAX_PTX_INSTRUCTIONS + 1)]
        if len(self.body) > limits.MAX_PTX_INSTRUCTIONS:
            raise LayoutError(
                f"{kernel.name} exceeds the limit of {limits.MAX_PTX_INSTRUCTIONS:,} instructions"
            )

    def _inline_calls(
        self, body: Sequence[Instruction], call_stack: tuple[str, ...]
    ) -> Iterator[Instruction]:
        """Yield the instructions of `body` with calls inlined recursively.

        A call is kept if its callee is undefined, already in `call_stack`, or nested too deeply.
        """
        for instruction in body:
            if instruction.opcode != "call":
                yield instruction
                continue
            name = next(
                (operand.name for operand in instruction.operands if isinstance(operand, Register)),
                "",
            )
            callee = self.module.functions.get(name)
            if callee and name not in call_stack and len(call_stack) < limits.MAX_DEPTH:
                yield from self._inline_calls(
                    self._instantiate_callee(instruction, callee), (*call_stack, name)
                )
                continue
            if name not in _RUNTIME_FUNCTIONS:
                self.unresolved_calls[name] = None
            yield instruction

    def _instantiate_callee(self, call: Instruction, callee: PtxFunction) -> list[Instruction]:
        """Return the body of `callee` with unique names, as a replacement for `call`.

        Moves copy the arguments in and the results out. A guarded call becomes a branch around the
        body.
        """
        self.variables |= dict.fromkeys(callee.variables)
        suffix = f"@{next(self._call_counter)}"
        callee_index = call.operands.index(Register(callee.name))
        local_names = [
            *get_register_names(
                instruction.sources[0]
                for instruction in callee.body
                if instruction.opcode in ("label", "targets")
            ),
            *find_definitions(callee.body),
            *(variable.name for variable in (*callee.parameters, *callee.results)),
        ]
        new_names = {name: name + suffix for name in local_names}

        def emit_moves(
            formals: Sequence[PtxVariable], actuals: list[ScalarOperand], is_argument: bool
        ) -> Iterator[Instruction]:
            """Yield the moves between `formals` and `actuals`. A `.param` variable is aliased."""
            for variable, operand in zip(formals, actuals, strict=False):
                if variable.space == "param" and isinstance(operand, Register):
                    # caller and callee access the same variable
                    new_names[variable.name] = operand.name
                else:
                    callee_register = Register(new_names[variable.name])
                    move_operands = (
                        (callee_register, operand) if is_argument else (operand, callee_register)
                    )
                    yield Instruction(parse_mnemonic("mov.b64"), move_operands, call.line)

        results = flatten_operands(call.operands[:callee_index])
        arguments = flatten_operands(call.operands[callee_index + 1 : callee_index + 2])
        prologue = [*emit_moves(callee.parameters, arguments, is_argument=True)]
        epilogue = [*emit_moves(callee.results, results, is_argument=False)]
        return_label, skip_label = (
            Instruction(parse_mnemonic("label"), (Register(name + suffix),), call.line)
            for name in ("return point", "skip point")
        )

        def make_branch(label: Instruction, guard: Register | None) -> Instruction:
            return replace(label, mnemonic=parse_mnemonic("bra"), guard=guard)

        body = [
            make_branch(return_label, instruction.guard)
            if instruction.opcode == "ret"
            else instruction
            for instruction in (original.rename_registers(new_names) for original in callee.body)
        ]
        if call.guard:
            prologue.insert(
                0,
                make_branch(skip_label, replace(call.guard, is_negated=not call.guard.is_negated)),
            )
        return [*prologue, *body, return_label, *epilogue, skip_label]


def _lower_param_access(instruction: Instruction) -> list[Instruction]:
    """Rewrite a load or store of a call's `.param` variable as register moves.

    Each element becomes a register named by its byte offset and width. Any other `instruction` is
    returned unchanged.
    """
    mnemonic, operands = instruction.mnemonic, instruction.operands
    if mnemonic.space != "param" or not mnemonic.types:
        return [instruction]
    match mnemonic.opcode, operands:
        case ("st", (AddressOperand(base=Register() as base) as address, values)) | (
            "ld",
            (values, AddressOperand(base=Register() as base) as address),
        ) if "#" in base.name:  # declared in the nested scope around a call
            (kind, bits, _), moves = mnemonic.types[-1], []
        case _:
            return [instruction]
    for index, value in enumerate(flatten_operands([values])):
        slot = Register(f"{base.name}+{address.offset + index * bits // 8}:{bits}")
        move_operands = (slot, value) if mnemonic.opcode == "st" else (value, slot)
        needs_extension = mnemonic.opcode == "ld" and kind in ("u", "s") and bits < 64
        move_mnemonic = f"cvt.{kind}{bits}.{kind}{bits}" if needs_extension else f"mov.b{bits}"
        moves.append(
            replace(instruction, mnemonic=parse_mnemonic(move_mnemonic), operands=move_operands)
        )
    return moves
