"""Finds the IR operations that create TMA atoms and shared-memory MMA descriptors."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..protocol import MmaOperandInfo, TmaAtomInfo
from .def_use import RESULT_REGION, DefUseGraph, IrOperation, IrValue

_TMA_OPERATION = re.compile(r"cute_nvgpu\.atom\.make_non_exec_tiled_tma_(\w+)")
_MMA_TYPE = re.compile(r"sm(90|1\d\d)\.mma\w*<(\d+)x(\d+)x\d+.*?ab_major = \((\w+), (\w+)\)")
_ELEMENT_TYPE = re.compile(r"!cute\.memref<(\w+)")
_FORMAT_BITS = re.compile(r"tma_format = [A-Z]+(\d+)")


class DescriptorUse(NamedTuple):
    """A descriptor for `tensor`: either a TMA atom (`tma`) or an MMA operand (`operand`)."""

    name: str
    tensor: IrValue
    tma: TmaAtomInfo | None = None
    operand: MmaOperandInfo | None = None


def find_inferred_multicasts(graph: DefUseGraph) -> dict[IrOperation, int]:
    """Return the CTA count of each TMA atom whose multicast the compiler derives from a
    `block_copy`.

    The compiler splits the atom's box among that many CTAs. Each key is the operation that creates
    the atom.
    """
    multicast_counts = {}
    for copy in graph.operations.values():
        if copy.name == "cute.copy" and "multicast_layout" in copy.handle.attributes:
            layout_text = str(copy.handle.attributes["multicast_layout"])
            m, n, *strides = map(int, re.findall(r"\d+", layout_text))
            m //= 2 if "use_2cta" in copy.handle.attributes else 1  # a CTA pair shares one tile
            producer, region, _ = graph.find_definition(copy.operands[0])
            while (
                region == RESULT_REGION
                and producer.operands
                and not _TMA_OPERATION.fullmatch(producer.name)
            ):
                producer, region, _ = graph.find_definition(producer.operands[0])
            multicast_counts[producer] = n if strides[0] else m
    return multicast_counts


def parse_descriptor_use(
    operation: IrOperation, inferred_multicast: int | None
) -> DescriptorUse | None:
    """Return the descriptor that `operation` creates, or None if it creates none.

    `inferred_multicast`, if not None, overrides the `num_multicast` attribute of a TMA atom.
    """
    tma_match = _TMA_OPERATION.fullmatch(operation.name)
    if not tma_match and operation.name != "cute.mma.make_fragment":
        return None
    operand_types, result_type = (
        [str(operand.type) for operand in operation.operands],
        operation.handle.results.types[0],
    )
    if tma_match and (element_match := _ELEMENT_TYPE.match(operand_types[0])):
        format_match = _FORMAT_BITS.search(str(result_type))
        multicast_count = inferred_multicast or operation.get_integer_attribute("num_multicast", 1)
        is_swizzled = bool(re.search(r'"S<[1-9]', operand_types[1]))
        atom_info = TmaAtomInfo(
            operand_types[1],
            is_swizzled,
            operand_types[2],
            element_match[1],
            multicast_count,
            int(format_match[1]) if format_match else None,
        )
        return DescriptorUse(f"TMA {tma_match[1]}", operation.operands[0], tma=atom_info)
    mma_match, element_match = (
        _MMA_TYPE.search(operand_types[0]),
        _ELEMENT_TYPE.match(operand_types[-1]),
    )
    if not mma_match or not element_match or "smem_desc" not in str(result_type):
        return None
    operand_index = operation.get_integer_attribute("operand_id", 0)
    # Each CTA of a pair holds half of the rows.
    row_count = int(mma_match[2 + operand_index]) // (2 if "num_cta = 2" in operand_types[0] else 1)
    operand_info = MmaOperandInfo(
        "wgmma" if mma_match[1] == "90" else "tcgen05",
        "K" if mma_match[4 + operand_index] == "k" else "MN",
        row_count,
        element_match[1],
    )
    return DescriptorUse(
        f"{operand_info.unit} {'AB'[operand_index]}", operation.operands[-1], operand=operand_info
    )
