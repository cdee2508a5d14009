"""Decoders for the units that generate their own addresses: TMA, wgmma and tcgen05."""

from __future__ import annotations

import re
from functools import partial
from typing import Literal

from layouts.kernels.ptx.effects import (
    Agent,
    BulkCopy,
    ClusterCancelRequest,
    Effect,
    MbarrierSignal,
    OpaqueAccess,
    Tcgen05Mma,
    TensorMapCopy,
    TensorMapReplace,
    TmemAllocate,
    TmemCopy,
    TmemTransfer,
    WarpgroupMma,
)
from layouts.kernels.ptx.instructions import AddressOperand, Instruction, Register, flatten_operands

CANCEL_RESPONSE_BYTES = 16  # written by clusterlaunchcontrol.try_cancel
_ALL_CTAS_MASK = 0xFFFF


def has_modifier(instruction: Instruction, prefix: str) -> bool:
    """Return whether a modifier of `instruction` starts with `prefix`."""
    return any(modifier.startswith(prefix) for modifier in instruction.mnemonic.modifiers)


def _match_qualifier(instruction: Instruction, pattern: str) -> re.Match[str] | None:
    """Return the first full match of `pattern` among the mnemonic's components, or None."""
    return next(
        filter(None, map(re.compile(pattern).fullmatch, instruction.mnemonic.components)), None
    )


def parse_mma_shape(instruction: Instruction) -> tuple[int, ...]:
    """Return (M, N, K) from a qualifier such as `m64n128k16`, or () if there is none."""
    shape_match = _match_qualifier(instruction, r"m(\d+)n(\d+)k(\d+)")
    return tuple(map(int, shape_match.groups())) if shape_match else ()


def decode_bulk_copy(instruction: Instruction) -> list[Effect] | None:
    """Decode `cp.async.bulk` or `cp.reduce.async.bulk`, with its mbarrier signal if any."""
    components, modifiers = instruction.mnemonic.components, instruction.mnemonic.modifiers
    is_tensor, has_mbarrier = "tensor" in modifiers, has_modifier(instruction, "mbarrier")
    name = ".".join(components[: components.index("bulk") + (2 if is_tensor else 1)])
    # Once the cache policy is dropped, the ctaMask of a multicast is the last operand.
    sources = instruction.sources[: -1 if has_modifier(instruction, "L2::cache_hint") else None]
    spaces = [component for component in components if component.startswith(("shared", "global"))]
    addresses = [operand for operand in sources if isinstance(operand, AddressOperand)]
    if (
        len(spaces) != 2
        or len(addresses) != (3 if has_mbarrier else 2)
        or len(sources) < 3 - is_tensor
    ):
        return None
    cta_mask = sources[-1] if has_modifier(instruction, "multicast") else None
    size = None if is_tensor else sources[2]
    # These modes copy something other than one box or one contiguous byte range.
    is_unsupported = any(
        has_modifier(instruction, prefix) for prefix in ("im2col", "tile::", "cp_mask", "ignore")
    )
    fields = addresses[0], addresses[1], spaces[0], spaces[1], size, cta_mask, "reduce" in modifiers
    access = (
        OpaqueAccess(name, "shared", "unmodelled", "bulk")
        if is_unsupported
        else BulkCopy(name, "shared", "descriptor", "bulk", *fields)
    )
    if not has_mbarrier:
        return [access]
    is_cta_pair = "cta_group::2" in modifiers
    target = addresses[0] if cta_mask is None and not is_cta_pair else None
    make_signal = partial(
        MbarrierSignal, addresses[2], cta_mask=cta_mask, target=target, agent="bulk"
    )
    if size is not None:
        return [make_signal(complete_tx=size), access]
    tensor_map = AddressOperand(None, 0) if is_unsupported else addresses[1]
    return [make_signal(tensor_map=tensor_map, is_cta_pair=is_cta_pair), access]


def decode_wgmma(instruction: Instruction) -> list[Effect] | None:
    """Decode `wgmma.mma_async`. A sparse or unrecognized form is an unmodeled access."""
    shape, types = parse_mma_shape(instruction), instruction.mnemonic.types  # of D, A and B
    match instruction.operands:
        case [
            (Register() as first_accumulator, *other_accumulators),
            a,
            Register() | int() as b,
            scale_d,
            *immediates,
        ] if (
            shape
            and len(types) == 3
            and (len(other_accumulators) + 1) * 8 == shape[1] * types[0].total_bytes
            and not isinstance(scale_d, tuple)
            and "sp" not in instruction.mnemonic.modifiers
        ):
            element_bits = 8 * types[1].element_bytes
            # Only 16-bit operands can be transposed, and only those in shared memory.
            transpose_flags = [0, 0, *(immediates[2:] if element_bits == 16 else ())][-2:]
            majors: tuple[Literal["K", "MN"], ...] = tuple(
                "MN" if is_transposed else "K" for is_transposed in transpose_flags
            )
            a_descriptor = None if isinstance(a, tuple) else a
            fields = shape[1], element_bits, a_descriptor, b, majors, first_accumulator, scale_d
            return [WarpgroupMma("wgmma", "shared", "descriptor", "wgmma", *fields)]
    return [OpaqueAccess("wgmma", "shared", "unmodelled", "wgmma")]


def decode_tcgen05_mma(instruction: Instruction) -> list[Effect] | None:
    """Decode `tcgen05.mma`. The sp, ws, ashift and decompressing forms are unmodeled."""
    kind_match = _match_qualifier(instruction, r"kind::(\w+)")
    modifiers = instruction.mnemonic.modifiers
    match instruction.operands:
        case [AddressOperand() as d, a, b, instruction_descriptor, *trailing_operands] if (
            kind_match
            and not {"sp", "ws", "ashift"} & modifiers
            and not has_modifier(instruction, "decomp")
        ):
            scale_addresses = tuple(
                operand for operand in trailing_operands if isinstance(operand, AddressOperand)
            )
            disabled_lane_masks = flatten_operands(
                operand for operand in trailing_operands if isinstance(operand, tuple)
            )
            scalar_operands = [
                operand for operand in trailing_operands if isinstance(operand, Register | int)
            ]
            if scalar_operands and len(scale_addresses) in (0, 2):
                fields = (
                    kind_match[1],
                    2 if "cta_group::2" in modifiers else 1,
                    d,
                    *flatten_operands([a, b, instruction_descriptor]),
                    scalar_operands[0],
                    scale_addresses,
                    (*disabled_lane_masks,),
                    16 if {"block16", "scale_vec::4X"} & modifiers else 32,
                )
                return [Tcgen05Mma("tcgen05.mma", "shared", "descriptor", "tcgen05", *fields)]  # type: ignore[arg-type]
    return [OpaqueAccess("tcgen05.mma", "shared", "unmodelled", "tcgen05")]


def decode_tmem_copy(instruction: Instruction) -> list[Effect] | None:
    """Decode `tcgen05.cp`. An unrecognized shape is an unmodeled access."""
    shape_match = _match_qualifier(instruction, r"(32|64|128)x(128|256)b")
    packed_match = _match_qualifier(instruction, r"b([46])x16_p\d+")
    match instruction.sources:
        case [AddressOperand() as target, source] if shape_match:
            copy = TmemCopy(
                "tcgen05.cp",
                "shared",
                "descriptor",
                "tcgen05",
                target,
                source,
                row_count=int(shape_match[1]),
                row_bits=int(shape_match[2]),
                has_sequential_rows=not has_modifier(instruction, "warpx2::01_23"),
                cta_count=2 if has_modifier(instruction, "cta_group::2") else 1,
                packed_bits=int(packed_match[1]) if packed_match else 8,
            )
            return [copy]
    return [OpaqueAccess("tcgen05.cp", "shared", "unmodelled", "tcgen05")]


def decode_tmem_transfer(instruction: Instruction) -> list[Effect] | None:
    """Decode `tcgen05.ld` or `tcgen05.st`."""
    shape_match = _match_qualifier(instruction, r"\d+x\d+b(x2)?")
    repeat_match = _match_qualifier(instruction, r"x(\d+)")
    sources, is_load = instruction.sources, instruction.mnemonic.components[1] == "ld"
    if not (
        shape_match
        and repeat_match
        and sources
        and isinstance(address := sources[0], AddressOperand)
    ):
        return None
    half_split_offset = sources[1] if shape_match[1] and isinstance(sources[1], int) else 0
    is_packed = has_modifier(instruction, "pack" if is_load else "unpack")
    fields = address, shape_match[0], int(repeat_match[1]), is_packed, half_split_offset
    agent: Agent = "tcgen05.ld" if is_load else "tcgen05.st"
    return [TmemTransfer(agent, "tmem", "descriptor", agent, *fields)]


def decode_tmem_allocation(is_dealloc: bool, instruction: Instruction) -> list[Effect] | None:
    """Decode `tcgen05.alloc`, or `tcgen05.dealloc` if `is_dealloc`."""
    match instruction.sources:
        case [address, column_count]:
            return [TmemAllocate(address, column_count, is_dealloc)]
    return None


def decode_try_cancel(instruction: Instruction) -> list[Effect] | None:
    """Decode `clusterlaunchcontrol.try_cancel` as a complete-tx and a response write."""
    cta_mask = _ALL_CTAS_MASK if has_modifier(instruction, "multicast") else None
    match instruction.sources:
        case [AddressOperand() as response, AddressOperand() as barrier]:
            signal = MbarrierSignal(
                barrier, complete_tx=CANCEL_RESPONSE_BYTES, cta_mask=cta_mask, agent="bulk"
            )
            return [signal, ClusterCancelRequest(response, cta_mask)]
    return None


def decode_tensormap(instruction: Instruction) -> list[Effect] | None:
    """Decode `tensormap.replace` or `tensormap.cp_fenceproxy`."""
    match instruction.mnemonic.components[1:], instruction.sources:
        case ("replace", _, field, *_), [AddressOperand() as address, *ordinal, value]:
            return [TensorMapReplace(address, field, ordinal[0] if ordinal else 0, value)]
        case ("cp_fenceproxy", *_), [AddressOperand() as target, AddressOperand() as source, _]:
            return [TensorMapCopy(target, source)]
    return None
