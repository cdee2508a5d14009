"""Computes the offset of a shared-memory pointer, where the traced IR determines it statically."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import replace

from ..protocol import SharedLocation
from .def_use import RESULT_REGION, DefUseGraph, IrOperation, IrValue

ADDRESS_PRESERVING_OPERATION = re.compile(
    r"cute\.(get_iter|recast_iter|make_view|ptrtoint|inttoptr|assume)|arith\.(ext[su]i|trunci)"
)
# Older releases of the DSL align a pointer with these operations.
_ARITHMETIC_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.andi": operator.and_,
}


def get_element_bits(value: IrValue) -> int:
    """Return the element width in bits of the pointer or tensor `value`, or 8 if it has none."""
    match = re.match(r"!cute\.\w+<[a-z]*(\d+)", str(value.type))
    return int(match[1]) if match else 8


class SharedOffsetResolver:
    """Resolves shared pointers and tensors of a traced module to their locations.

    Dynamic shared memory is assumed to start at a multiple of 1,024 bytes, as the DSL assumes.
    """

    def __init__(self, graph: DefUseGraph) -> None:
        self.graph = graph
        self._allocation_locations: dict[IrOperation, SharedLocation] = {}
        for kernel in graph.kernels:
            operations = [
                operation for operation in graph.operations.values() if operation.kernel == kernel
            ]
            static_arrays = [
                operation for operation in operations if operation.name.endswith("arch.alloc_smem")
            ]
            for index, operation in enumerate(static_arrays):
                size = (
                    operation.get_integer_attribute("input")
                    * get_element_bits(IrValue(operation, RESULT_REGION, 0))
                    // 8
                )
                self._allocation_locations[operation] = SharedLocation(
                    0, index, size, len(static_arrays), size
                )
            self._assign_offsets(
                [operation for operation in operations if operation.name == "cute.memref.alloca"]
            )

    def _assign_offsets(self, allocations: list[IrOperation]) -> None:
        """Assign consecutive aligned offsets to shared `allocations`, by partition, as the compiler
        does.

        Stop at the first one whose layout is not a static flat array.
        """
        offset = 0
        for allocation in sorted(
            allocations,
            key=lambda operation: operation.get_integer_attribute("smem.partition_id"),
        ):
            if (value := IrValue(allocation, RESULT_REGION, 0)).is_shared:
                type_text, element_bits = str(value.type), get_element_bits(value)
                alignment_match, count_match = (
                    re.search(r"align<(\d+)>", type_text),
                    re.search(r'"(\d+):[01]">$', type_text),
                )
                if not count_match:
                    return
                offset += -offset % (
                    int(alignment_match[1]) if alignment_match else max(element_bits // 8, 1)
                )
                end_offset = offset - (-int(count_match[1]) * element_bits // 8)
                self._allocation_locations[allocation] = SharedLocation(
                    offset, end_offset=end_offset
                )
                offset = end_offset

    def find_location(self, value: IrValue) -> SharedLocation | None:
        """Return the location that `value` points to, or None if it is not statically known."""
        producer, region, _ = self.graph.find_definition(value)
        if region != RESULT_REGION or producer in self._allocation_locations:
            return self._allocation_locations.get(producer)
        if producer.name.endswith("arch.get_dyn_smem"):
            return SharedLocation(0)
        if not producer.operands or not (base := self.find_location(producer.operands[0])):
            return None
        if ADDRESS_PRESERVING_OPERATION.fullmatch(producer.name):
            return base
        if (
            len(producer.operands) != 2
            or (constant := self._get_constant(producer.operands[1])) is None
        ):
            return None
        if producer.name == "cute.add_offset":
            return replace(
                base, offset=base.offset + constant * get_element_bits(producer.operands[0]) // 8
            )
        if producer.name in _ARITHMETIC_OPERATIONS and (
            base.array_index is None or producer.name != "arith.andi"
        ):
            return replace(
                base, offset=_ARITHMETIC_OPERATIONS[producer.name](base.offset, constant)
            )
        return None

    def _get_constant(self, value: IrValue) -> int | None:
        """Return the integer that `value` holds if it is a constant, and otherwise None."""
        if match := re.fullmatch(r'!cute\.int_tuple<"(-?\d+)">', str(value.type)):
            return int(match[1])
        producer = self.graph.find_definition(value).producer
        return (
            producer.get_integer_attribute("value") if producer.name == "arith.constant" else None
        )
