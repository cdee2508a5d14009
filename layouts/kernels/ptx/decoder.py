"""The decoder table, which maps each PTX instruction to its effects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from layouts.core.errors import LayoutError
from layouts.kernels.ptx import async_decoder
from layouts.kernels.ptx.async_decoder import has_modifier
from layouts.kernels.ptx.async_results import iter_async_result_effects
from layouts.kernels.ptx.cfg import BasicBlock
from layouts.kernels.ptx.effects import (
    Agent,
    BarrierArrive,
    BarrierWait,
    ClusterArrive,
    ClusterWait,
    Direction,
    Effect,
    Fence,
    GroupCommit,
    GroupWait,
    LaneAccess,
    MbarrierInit,
    MbarrierPoll,
    MbarrierSignal,
    OpaqueAccess,
    WarpArrive,
    WarpWait,
)
from layouts.kernels.ptx.instructions import (
    AddressOperand,
    Instruction,
    Mnemonic,
    Register,
    StateSpace,
)
from layouts.kernels.ptx.parser import PtxVariable
from layouts.kernels.ptx.tensor_map_copies import find_tensor_map_copies

# A decoder returns None if the operands are invalid for the instruction.
EffectDecoder = Callable[[Instruction], Sequence[Effect] | None]


def _get_addresses(instruction: Instruction) -> list[AddressOperand]:
    return [operand for operand in instruction.operands if isinstance(operand, AddressOperand)]


def _require_address(instruction: Instruction) -> AddressOperand:
    """Return the first address operand of `instruction`, or raise LayoutError."""
    if not (addresses := _get_addresses(instruction)):
        raise LayoutError(f"{instruction} requires an address operand such as [%rd1]")
    return addresses[0]


def _compute_access_width(instruction: Instruction) -> int:
    """Return the bytes that `instruction` accesses per lane.

    Raise LayoutError if its type has no valid width, or if it has too few source operands.
    """
    mnemonic = instruction.mnemonic
    width = mnemonic.vector_length * mnemonic.types[-1].bits // 8 if mnemonic.types else 0
    if width not in (1, 2, 4, 8, 16, 32):
        raise LayoutError(f"{instruction} requires a type of 1, 2, 4, 8, 16 or 32 bytes in total")
    if (
        not instruction.opcode.startswith("ld")
        and len(instruction.sources) <= mnemonic.vector_length
    ):
        raise LayoutError(f"{instruction} has too few source operands")
    return width


def _make_constant_decoder(*effects: Effect) -> EffectDecoder:
    """Return a decoder that yields `effects` regardless of the operands."""
    return lambda _: effects


def _decode_unsupported(instruction: Instruction) -> list[Effect]:
    """Return an unmodeled access if `instruction` may address shared or global memory."""
    space = instruction.mnemonic.space
    if not _get_addresses(instruction) or space in ("local", "param", "const"):
        return []
    name = ".".join(instruction.mnemonic.components[:2])
    return [OpaqueAccess(name, "shared" if space == "shared" else "global", "unmodelled", "thread")]


def _decode_memory_access(op: str, direction: Direction, instruction: Instruction) -> list[Effect]:
    """Decode `ld`, `ldu`, `st`, `atom` or `red`. Parameter and constant accesses have no effect."""
    address, space = _require_address(instruction), instruction.mnemonic.space
    if space in ("param", "const"):
        return []
    return [LaneAccess(op, space, _compute_access_width(instruction), address, direction)]


def _decode_matrix_access(direction: Direction, instruction: Instruction) -> list[Effect]:
    """Decode `ldmatrix` or `stmatrix` as a 16-byte shared access per matrix row."""
    address, modifiers = _require_address(instruction), instruction.mnemonic.modifiers
    matrix_count = next((count for count in (1, 2, 4) if f"x{count}" in modifiers), 0)
    matrix_count *= 2 if "m16n16" in modifiers else 1  # counted in matrices of 8 rows
    widths = [scalar_type.bits for scalar_type in instruction.mnemonic.types]
    if (
        not {"m8n8", "m16n8", "m16n16"} & modifiers
        or matrix_count not in (1, 2, 4)
        or widths != [16 if "m8n8" in modifiers else 8]
    ):
        return _decode_unsupported(instruction)
    return [LaneAccess(f"{instruction.opcode}.x{matrix_count}", "shared", 16, address, direction)]


def _decode_cp_async(instruction: Instruction) -> list[Effect]:
    """Decode a non-bulk `cp.async` as a shared write and a global read."""
    op, sources = ".".join(instruction.mnemonic.components[:3]), instruction.sources
    match sources[:-1] if has_modifier(instruction, "L2::cache_hint") else sources:
        case [
            AddressOperand() as target,
            AddressOperand() as source,
            4 | 8 | 16 as width,
            *optional_operands,
        ]:
            zero_fill = next(
                (operand for operand in optional_operands[:1] if operand != width), None
            )
            return [
                LaneAccess(op, "shared", width, target, "write", "cp.async", source, zero_fill),
                LaneAccess(op, "global", width, source, "read", "cp.async", target, zero_fill),
            ]
    raise LayoutError(f"{op} requires two addresses and a cp-size of 4, 8 or 16")


def _decode_async_store(instruction: Instruction) -> list[Effect]:
    """Decode `st.async` or `red.async`.

    Both perform a complete-tx of their size on an mbarrier in the destination's CTA.
    """
    (address, *barriers), width = _get_addresses(instruction), _compute_access_width(instruction)
    if not barriers:
        return _decode_unsupported(instruction)
    direction: Direction = "write" if instruction.opcode == "st" else "update"
    signal = MbarrierSignal(barriers[0], complete_tx=width, target=address, agent="bulk")
    return [
        signal,
        LaneAccess(f"{instruction.opcode}.async", "shared", width, address, direction, "bulk"),
    ]


def _decode_fence(instruction: Instruction) -> list[Effect]:
    is_proxy = "proxy" in instruction.mnemonic.modifiers and has_modifier(instruction, "async")
    return [Fence("proxy" if is_proxy else "memory")]


def _decode_wait_group(agent: Agent, instruction: Instruction) -> list[Effect] | None:
    match instruction.sources:
        case [int() as max_pending]:
            return [GroupWait(agent, max_pending, "read" in instruction.mnemonic.modifiers)]
    return None


def _decode_cta_barrier(instruction: Instruction) -> list[Effect] | None:
    """Decode the `sync`, `arrive` and `red` forms of `bar` and `barrier`."""
    modifiers = instruction.mnemonic.modifiers
    reduction = next((name for name in ("popc", "and", "or") if name in modifiers), None)
    match instruction.sources, reduction:
        case [barrier_index, *thread_count, Register() as predicate], "popc" | "and" | "or" as kind:
            return [
                BarrierArrive(barrier_index, next(iter(thread_count), None), True, predicate),
                BarrierWait(kind),
            ]
        case [barrier_index, thread_count], None if "arrive" in modifiers:
            return [BarrierArrive(barrier_index, thread_count, False)]
        case [barrier_index, *thread_count], None if "arrive" not in modifiers:
            return [
                BarrierArrive(barrier_index, next(iter(thread_count), None), True),
                BarrierWait(),
            ]
    return None


def _decode_warp_sync(has_memory_ordering: bool, instruction: Instruction) -> list[Effect] | None:
    """Decode the warp synchronization of `instruction`, whose last operand is membermask."""
    sources = instruction.sources
    return [WarpArrive(sources[-1], has_memory_ordering), WarpWait()] if sources else None


def _decode_mbarrier(instruction: Instruction) -> list[Effect] | None:
    operation, modifiers = instruction.mnemonic.components[1], instruction.mnemonic.modifiers
    match operation, instruction.sources:
        case "init", [AddressOperand() as barrier, count]:
            return [MbarrierInit(barrier, count)]
        case "inval", [AddressOperand() as barrier]:
            return [MbarrierInit(barrier, 0)]
        case "expect_tx", [AddressOperand() as barrier, size]:
            return [MbarrierSignal(barrier, expect_tx=size)]
        case "complete_tx", [AddressOperand() as barrier, size]:
            return [MbarrierSignal(barrier, complete_tx=size)]
        case "arrive" | "arrive_drop", [AddressOperand() as barrier, *optional_operands]:
            is_drop = operation == "arrive_drop"
            cta_mask = (
                optional_operands.pop()
                if optional_operands and has_modifier(instruction, "multicast")
                else None
            )
            make_signal = partial(MbarrierSignal, barrier, cta_mask=cta_mask, is_drop=is_drop)
            if "expect_tx" in modifiers:
                return (
                    [make_signal(arrival_count=1, expect_tx=optional_operands[0])]
                    if optional_operands
                    else None
                )
            return [make_signal(arrival_count=optional_operands[0] if optional_operands else 1)]
        case "try_wait" | "test_wait", [AddressOperand() as barrier, phase, *_]:
            return [MbarrierPoll(barrier, phase, "parity" in modifiers)]
    return None


def _decode_cp_async_mbarrier_arrive(instruction: Instruction) -> list[Effect]:
    """Decode `cp.async.mbarrier.arrive`.

    Without `.noinc` it first increments the pending count, so its net arrival count is 0.
    """
    arrival_count = 1 if "noinc" in instruction.mnemonic.modifiers else 0
    return [MbarrierSignal(_require_address(instruction), arrival_count, agent="cp.async")]


def _decode_tcgen05_commit(instruction: Instruction) -> list[Effect]:
    barrier = _require_address(instruction)
    cta_mask = instruction.sources[-1] if has_modifier(instruction, "multicast") else None
    return [MbarrierSignal(barrier, 1, cta_mask=cta_mask, agent="tcgen05")]


_MBARRIER_OPERATIONS = "init inval expect_tx complete_tx arrive arrive_drop try_wait test_wait"
# These may have an address operand, but move no tile data.
_MNEMONICS_WITHOUT_EFFECTS = (
    "mov cvta prefetch prefetchu discard applypriority createpolicy tcgen05 "
    "clusterlaunchcontrol mbarrier.pending_count cp.async.bulk.prefetch"
)
# Keyed by mnemonic prefix. The longest matching prefix wins.
_DECODERS: dict[str, EffectDecoder] = {
    **dict.fromkeys(_MNEMONICS_WITHOUT_EFFECTS.split(), _make_constant_decoder()),
    "ld": partial(_decode_memory_access, "ld", "read"),
    "ldu": partial(_decode_memory_access, "ld", "read"),
    "st": partial(_decode_memory_access, "st", "write"),
    "atom": partial(_decode_memory_access, "atom", "update"),
    "red": partial(_decode_memory_access, "red", "update"),
    "ldmatrix": partial(_decode_matrix_access, "read"),
    "stmatrix": partial(_decode_matrix_access, "write"),
    "st.bulk": _decode_unsupported,
    "st.async": _decode_async_store,
    "red.async": _decode_async_store,
    "cp.async.ca": _decode_cp_async,
    "cp.async.cg": _decode_cp_async,
    "cp.async.commit_group": _make_constant_decoder(GroupCommit("cp.async")),
    "cp.async.wait_group": partial(_decode_wait_group, "cp.async"),
    "cp.async.wait_all": _make_constant_decoder(GroupCommit("cp.async"), GroupWait("cp.async", 0)),
    "cp.async.mbarrier.arrive": _decode_cp_async_mbarrier_arrive,
    "cp.async.bulk": async_decoder.decode_bulk_copy,
    "cp.reduce.async.bulk": async_decoder.decode_bulk_copy,
    "cp.async.bulk.commit_group": _make_constant_decoder(GroupCommit("bulk")),
    "cp.async.bulk.wait_group": partial(_decode_wait_group, "bulk"),
    "wgmma.mma_async": async_decoder.decode_wgmma,
    "wgmma.fence": _make_constant_decoder(Fence("wgmma")),
    "wgmma.commit_group": _make_constant_decoder(GroupCommit("wgmma")),
    "wgmma.wait_group": partial(_decode_wait_group, "wgmma"),
    "tcgen05.mma": async_decoder.decode_tcgen05_mma,
    "tcgen05.cp": async_decoder.decode_tmem_copy,
    "tcgen05.ld": async_decoder.decode_tmem_transfer,
    "tcgen05.st": async_decoder.decode_tmem_transfer,
    "tcgen05.shift": _make_constant_decoder(
        OpaqueAccess("tcgen05.shift", "tmem", "unmodelled", "tcgen05")
    ),
    "tcgen05.commit": _decode_tcgen05_commit,
    "tcgen05.alloc": partial(async_decoder.decode_tmem_allocation, False),
    "tcgen05.dealloc": partial(async_decoder.decode_tmem_allocation, True),
    "tcgen05.wait::ld": _make_constant_decoder(
        GroupCommit("tcgen05.ld"), GroupWait("tcgen05.ld", 0)
    ),
    "tcgen05.wait::st": _make_constant_decoder(
        GroupCommit("tcgen05.st"), GroupWait("tcgen05.st", 0)
    ),
    "tcgen05.fence::before_thread_sync": _make_constant_decoder(Fence("tcgen05")),
    "tcgen05.fence::after_thread_sync": _make_constant_decoder(Fence("tcgen05")),
    "clusterlaunchcontrol.try_cancel": async_decoder.decode_try_cancel,
    "tensormap": async_decoder.decode_tensormap,
    "fence": _decode_fence,
    "membar": _decode_fence,
    "bar": _decode_cta_barrier,
    "barrier": _decode_cta_barrier,
    "bar.warp.sync": partial(_decode_warp_sync, True),
    "barrier.cluster.arrive": _make_constant_decoder(ClusterArrive()),
    "barrier.cluster.wait": _make_constant_decoder(ClusterWait()),
    **{f"mbarrier.{operation}": _decode_mbarrier for operation in _MBARRIER_OPERATIONS.split()},
    **{
        f"{name}.sync": partial(_decode_warp_sync, False)
        for name in ("shfl", "vote", "match", "elect")
    },
}


@functools.lru_cache(maxsize=4096)
def _find_decoder(mnemonic: Mnemonic) -> EffectDecoder:
    """Return the decoder of the longest prefix of `mnemonic` that is in `_DECODERS`."""
    prefixes = (".".join(mnemonic.components[:length]) for length in range(4, 0, -1))
    return next(
        (_DECODERS[prefix] for prefix in prefixes if prefix in _DECODERS), _decode_unsupported
    )


def _decode_effects(instruction: Instruction) -> Sequence[Effect]:
    """Return the effects of `instruction`. Raise LayoutError if its operands are invalid."""
    try:
        if (effects := _find_decoder(instruction.mnemonic)(instruction)) is None:
            raise LayoutError(f"invalid operands for {instruction}")
    except LayoutError as error:
        raise error.replace_message(f"line {instruction.line}: {error.message}") from None
    return effects


def _resolve_state_space(effect: Effect, variables: Mapping[str, PtxVariable]) -> Effect:
    """Return `effect`, moving a generic access to one of `variables` into that variable's space."""
    if isinstance(effect, LaneAccess) and effect.space == "generic" and effect.address.base:
        variable = variables.get(effect.address.base.name)
        return replace(effect, space=cast(StateSpace, variable.space)) if variable else effect
    return effect


def decode_kernel(
    body: Sequence[Instruction], blocks: Sequence[BasicBlock], variables: Mapping[str, PtxVariable]
) -> dict[Instruction, list[Effect]]:
    """Map each instruction of `body` that has effects to those effects, in execution order.

    `blocks` are the reachable basic blocks of `body`. The first use of an asynchronous result and a
    store that copies a tensor map get effects too.
    """
    effects = {
        instruction: [_resolve_state_space(effect, variables) for effect in decoded_effects]
        for instruction in body
        if (decoded_effects := _decode_effects(instruction))
    }
    for instruction, effect in reversed([*iter_async_result_effects(blocks, effects)]):
        effects.setdefault(instruction, []).insert(0, effect)
    for instruction, copy in find_tensor_map_copies(body):
        effects.setdefault(instruction, []).append(copy)
    return effects
