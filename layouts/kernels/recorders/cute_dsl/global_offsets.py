"""Locates a tensor that the host code creates, as an offset into the memory of an argument."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .def_use import RESULT_REGION, DefUseGraph, IrValue
from .dynamic_values import DynamicValues
from .shared_offsets import ADDRESS_PRESERVING_OPERATION, get_element_bits

_STATIC_INTEGER_TYPE = re.compile(r'!cute\.int_tuple<"(-?\d+)">')
_LAYOUT_TRANSFORM = re.compile(
    r"cute\.(group_modes|select|coalesce|composition|\w+_divide|(ap|pre)pend_to_rank|filter\w*)"
)


class GlobalOffset(NamedTuple):
    """An offset from the address of the host function's argument `argument_index`.

    It is `static_bits` plus a product for each of `dynamic_terms`, which pairs the index of a
    dynamic offset with its element width in bits.
    """

    argument_index: int
    static_bits: int = 0
    dynamic_terms: tuple[tuple[int, int], ...] = ()

    def compute_address(
        self, argument_addresses: Sequence[int | None], dynamic_offsets: Sequence[DynamicValues]
    ) -> int | None:
        """Return the byte address, or None if the argument's address or a dynamic offset is
        unknown.
        """
        base_address, offset_bits = argument_addresses[self.argument_index], self.static_bits
        for index, element_bits in self.dynamic_terms:
            if not (values := dynamic_offsets[index]):
                return None
            offset_bits += values[0] * element_bits
        return None if base_address is None else base_address + offset_bits // 8


def find_global_offset(
    graph: DefUseGraph, value: IrValue, dynamic_offsets: list[IrValue]
) -> GlobalOffset | None:
    """Return the offset of `value` from an argument of the host function, or None if it is unknown.

    The dynamic offsets that it depends on are appended to `dynamic_offsets`.
    """
    producer, region, index = graph.find_definition(value)
    if region != RESULT_REGION:
        return GlobalOffset(index) if producer is graph.host_function else None
    adds_offset = producer.name == "cute.add_offset"
    if not (
        adds_offset
        or ADDRESS_PRESERVING_OPERATION.fullmatch(producer.name)
        or _LAYOUT_TRANSFORM.fullmatch(producer.name)
    ):
        return None
    base = find_global_offset(graph, producer.operands[0], dynamic_offsets)
    if base is None or not adds_offset:
        return base
    pointer, offset = producer.operands
    if static_match := _STATIC_INTEGER_TYPE.fullmatch(str(offset.type)):
        return base._replace(
            static_bits=base.static_bits + int(static_match[1]) * get_element_bits(pointer)
        )
    dynamic_offsets.append(offset)
    return base._replace(
        dynamic_terms=(*base.dynamic_terms, (len(dynamic_offsets) - 1, get_element_bits(pointer)))
    )
