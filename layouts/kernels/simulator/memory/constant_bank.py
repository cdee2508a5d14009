"""The kernel parameter space, with unknown flags for each unspecified byte."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from layouts.core.errors import LayoutError
from layouts.core.pluralize import format_count
from layouts.descriptors.tensor_maps import TensorMap
from layouts.kernels.ptx.instructions import (
    AddressOperand,
    Instruction,
    ScalarType,
    find_definitions,
    get_register_names,
)
from layouts.kernels.ptx.parser import PtxFunction
from layouts.kernels.simulator.issued_instruction import UnknownStateError
from layouts.kernels.simulator.lane_values import (
    DATA_DEPENDENT,
    U32_MASK,
    LaneValues,
    get_parameter_flag,
    normalize_flags,
)
from layouts.kernels.simulator.launch import KernelArgument, ParameterField
from layouts.kernels.simulator.memory_map import (
    GENERIC_WINDOWS,
    WINDOW_MASK,
    Allocation,
    assign_addresses,
)

MAX_PARAMETER_BYTES = 1 << 15
_INFERRED_POINTER_STRIDE = 1 << 40
# By opcode, the sources that may be a pointer from which the result is derived.
_POINTER_SOURCES = {
    **dict.fromkeys(("mov", "cvta", "sub", "and"), slice(1)),
    **dict.fromkeys(("add", "selp", "or"), slice(2)),
    "mad": slice(2, None),
}
RegisterDefinitions = Mapping[str, list[Instruction]]


class ConstantBank:
    """The bytes of a kernel's parameters, and the tensor maps that are known.

    `inferred_allocations` are the buffers assumed for unspecified pointer parameters.
    """

    def __init__(self, kernel: PtxFunction, arguments: Sequence[KernelArgument]) -> None:
        parameters = kernel.parameters
        if len(arguments) > len(parameters):
            raise LayoutError(
                f"the kernel has {format_count(len(parameters), 'parameter')}, "
                f"but the launch passes {len(arguments)}"
            )
        self.parameters, self.parameter_offsets = parameters, assign_addresses(parameters, 0)
        size = max(
            (self.parameter_offsets[parameter.name] + parameter.size for parameter in parameters),
            default=0,
        )
        if size > MAX_PARAMETER_BYTES:
            raise LayoutError(
                f"the kernel parameters total {size} bytes; the limit is {MAX_PARAMETER_BYTES}"
            )
        self.bytes = np.zeros(size + 1, np.int64)
        self.unknown_flags = np.full(size + 1, DATA_DEPENDENT)
        self.parameter_tensor_maps: dict[int, TensorMap] = {}  # by offset; the bytes stay unknown
        self.copied_tensor_maps: dict[int, TensorMap] = {}  # by address in memory
        self.inferred_allocations: list[Allocation] = []
        for index, parameter in enumerate(parameters):
            start = self.parameter_offsets[parameter.name]
            argument = arguments[index] if index < len(arguments) else None
            self.unknown_flags[start : start + parameter.size] = get_parameter_flag(index)
            fields = (
                [ParameterField(0, parameter.size, argument)]
                if isinstance(argument, int)
                else argument
            )
            for offset, size, value in fields or ():
                is_out_of_range = (
                    isinstance(value, int) and not -(1 << 8 * size) <= 2 * value < 2 << 8 * size
                )
                if is_out_of_range or offset + size > parameter.size:
                    description = value if isinstance(value, int) else "a tensor map"
                    raise LayoutError(
                        f"{description} does not fit in the {parameter.size}-byte parameter {index}"
                    )
                if isinstance(value, int):
                    self._store_integer(start + offset, size, value)
                else:
                    self.parameter_tensor_maps[start + offset] = value

    def _store_integer(self, start: int, size: int, value: int) -> None:
        self.bytes[start : start + size] = [*(value % (1 << 8 * size)).to_bytes(size, "little")]
        self.unknown_flags[start : start + size] = 0

    def load_values(self, addresses: LaneValues, size: int) -> LaneValues:
        """Return the `size`-byte integers at `addresses` in the parameter space."""
        byte_indices = np.clip(
            (addresses[0] & U32_MASK)[:, None] + np.arange(size), 0, len(self.bytes) - 1
        )
        unknown_flags = np.bitwise_or.reduce(self.unknown_flags[byte_indices], axis=1)
        bits = (self.bytes[byte_indices] << 8 * np.arange(size)).sum(axis=1)
        return bits, normalize_flags(unknown_flags | addresses[1])

    def get_tensor_map(self, address: int) -> TensorMap:
        """Return the tensor map at `address`. Raise UnknownStateError if none is known there."""
        if address in self.copied_tensor_maps:
            return self.copied_tensor_maps[address]
        if address & WINDOW_MASK != GENERIC_WINDOWS["param"]:  # not a parameter, so it is data
            raise UnknownStateError(DATA_DEPENDENT)
        if (offset := address & U32_MASK) not in self.parameter_tensor_maps:
            raise UnknownStateError(
                int(self.unknown_flags[min(offset, len(self.unknown_flags) - 1)]) or DATA_DEPENDENT
            )
        return self.parameter_tensor_maps[offset]

    def infer_pointer_parameters(
        self, body: Sequence[Instruction], base_registers: Iterable[str]
    ) -> None:
        """Assign a distinct address to each unspecified 64-bit parameter used as a pointer.

        A parameter is a pointer if it is the only one added into one of `base_registers`. If
        several are, only those declared with `.ptr` count.
        """
        definitions = find_definitions(body)
        scaled_registers = {
            name
            for instruction in body
            if instruction.opcode in ("mul", "mad", "shl", "div", "rem")
            for name in get_register_names(instruction.sources[:2])
        }
        declared_pointers = {
            self.parameter_offsets[parameter.name]
            for parameter in self.parameters
            if parameter.is_pointer
        }
        pointer_offsets: set[int] = set()
        for base in base_registers:
            roots = self._find_base_parameters(base, definitions, scaled_registers)
            pointer_offsets |= roots if len(roots) == 1 else roots & declared_pointers
        for offset in sorted(pointer_offsets):
            if offset + 8 < len(self.bytes) and self.unknown_flags[offset : offset + 8].all():
                address = (len(self.inferred_allocations) + 1) * _INFERRED_POINTER_STRIDE
                self._store_integer(offset, 8, address)
                index, field_offset = max(
                    (index, offset - start)
                    for index, parameter in enumerate(self.parameters)
                    if (start := self.parameter_offsets[parameter.name]) <= offset
                )
                name = f"parameter {index}" + (f" (at byte {field_offset})" if field_offset else "")
                self.inferred_allocations.append(Allocation(name, "global", address, None))

    def _find_base_parameters(
        self, base: str, definitions: RegisterDefinitions, scaled_registers: set[str]
    ) -> set[int]:
        """Return the offsets of the 64-bit parameters that are added into the register `base`.

        The search stops at `scaled_registers`, since a pointer is never multiplied or shifted.
        """
        visited, worklist, parameter_offsets = {base}, [base], set[int]()
        while worklist:
            name = worklist.pop()
            for instruction in () if name in scaled_registers else definitions.get(name, ()):
                offset = self._get_loaded_parameter_offset(instruction, definitions)
                if offset is not None:
                    parameter_offsets.add(offset + 8 * instruction.results.index(name))
                addends = instruction.sources[_POINTER_SOURCES.get(instruction.opcode, slice(0))]
                new_names = set(get_register_names(addends)) - visited
                visited |= new_names
                worklist += new_names
        return parameter_offsets

    def _get_loaded_parameter_offset(
        self, instruction: Instruction, definitions: RegisterDefinitions
    ) -> int | None:
        """Return the offset that `instruction` reads if it is a 64-bit `ld.param`, else None."""
        mnemonic = instruction.mnemonic
        match mnemonic.opcode, mnemonic.space, mnemonic.types[-1:], instruction.sources:
            case "ld", "param", [ScalarType(bits=64)], [
                AddressOperand(base=base, offset=offset)
            ] if base:
                source_names = (
                    name
                    for definition in definitions.get(base.name, ())
                    for name in get_register_names(definition.sources)
                )
                start = self.parameter_offsets.get(
                    base.name, self.parameter_offsets.get(next(source_names, ""))
                )
                return None if start is None or offset < 0 else start + offset
        return None
