"""Side effects of PTX instructions on memory, barriers and the asynchronous units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from layouts.kernels.ptx.instructions import (
    AddressOperand,
    Instruction,
    Register,
    ScalarOperand,
    StateSpace,
    flatten_operands,
    get_register_names,
)

# What performs an access. Every agent except "thread" is asynchronous to the issuing thread.
Agent = Literal["thread", "cp.async", "bulk", "wgmma", "tcgen05", "tcgen05.ld", "tcgen05.st"]
Direction = Literal["read", "write", "update"]
type EffectsByInstruction = Mapping[Instruction, Sequence[Effect]]


@dataclass(frozen=True, eq=False)
class Effect:
    """Base class of everything an instruction does besides writing its destinations."""

    @property
    def source_registers(self) -> list[str]:
        """The names of the registers that this effect reads, including tensor coordinates."""
        operands = flatten_operands(vars(self).values())
        coordinates = (getattr(operand, "coordinates", ()) for operand in operands)
        return get_register_names([*operands, *flatten_operands(coordinates)])


@dataclass(frozen=True, eq=False)
class LaneAccess(Effect):
    """A memory access for which each lane supplies its own address.

    A `cp.async` has two: the read of its source and the write of its destination.
    """

    op: str
    space: StateSpace  # a generic access is resolved from its address at run time
    width: int  # bytes per lane
    address: AddressOperand
    direction: Direction
    agent: Agent = "thread"
    paired_address: AddressOperand | None = None  # the other address of a cp.async
    # The src-size or ignore-src operand of a cp.async. If the size is 0 or the predicate is true,
    # the copy reads nothing and writes zeros.
    zero_fill_operand: ScalarOperand | None = None
    # the values of a store, set only if the simulator tracks them
    stored_operands: tuple[ScalarOperand, ...] = ()


@dataclass(frozen=True, eq=False)
class OpaqueAccess(Effect):
    """A memory access without per-lane addresses.

    `opaque_reason` says whether a descriptor determines the addresses or the instruction is not
    modeled.
    """

    op: str
    space: StateSpace
    opaque_reason: Literal["descriptor", "unmodelled"]
    agent: Agent


@dataclass(frozen=True, eq=False)
class BulkCopy(OpaqueAccess):
    """A `cp.async.bulk` or `cp.reduce.async.bulk`.

    If `size` is None, the global operand is a tensor map with coordinates.
    """

    target: AddressOperand
    source: AddressOperand
    target_space: str  # the qualifier as spelled in the PTX, such as shared::cluster
    source_space: str
    size: ScalarOperand | None
    cta_mask: ScalarOperand | None
    is_reduction: bool


@dataclass(frozen=True, eq=False)
class WarpgroupMma(OpaqueAccess):
    """A `wgmma.mma_async`. `a` and `b` are matrix descriptors.

    `a` is None if A is in registers. `accumulates` is the scale-d operand.
    """

    column_count: int
    element_bits: int  # width of an element of A or B
    a: ScalarOperand | None
    b: ScalarOperand
    majors: tuple[Literal["K", "MN"], ...]
    accumulator: Register  # the first register of D
    accumulates: ScalarOperand


@dataclass(frozen=True, eq=False)
class Tcgen05Mma(OpaqueAccess):
    """A `tcgen05.mma`. `a` is a matrix descriptor or a tensor memory address.

    `cta_count` is the `cta_group` size, and `accumulates` is the enable-input-d operand.
    """

    kind: str
    cta_count: int
    d: AddressOperand
    a: ScalarOperand
    b: ScalarOperand
    instruction_descriptor: ScalarOperand
    accumulates: ScalarOperand
    scale_addresses: tuple[AddressOperand, ...]
    disabled_lane_masks: tuple[ScalarOperand, ...]  # the disable-output-lane operand
    scale_block_size: int  # elements per scale factor


@dataclass(frozen=True, eq=False)
class TmemCopy(OpaqueAccess):
    """A `tcgen05.cp` from the shared matrix descriptor `source` to tensor memory."""

    target: AddressOperand
    source: ScalarOperand
    row_count: int
    row_bits: int
    has_sequential_rows: bool  # False for .warpx2::01_23: adjacent warps get the same rows
    cta_count: int
    packed_bits: int  # source bits of an element that is decompressed to a byte, else 8


@dataclass(frozen=True, eq=False)
class TmemTransfer(OpaqueAccess):
    """A `tcgen05.ld` or `tcgen05.st` between tensor memory and a warp's registers."""

    address: AddressOperand
    shape: str
    repeat_count: int
    is_packed: bool
    half_split_offset: int  # the column offset of the second half of the warp


@dataclass(frozen=True, eq=False)
class ClusterCancelRequest(Effect):
    """A `clusterlaunchcontrol.try_cancel`, which writes its result at `response`."""

    response: AddressOperand
    cta_mask: ScalarOperand | None


@dataclass(frozen=True, eq=False)
class TensorMapCopy(Effect):
    """A copy of the tensor map at `source`, if there is one, to `target`.

    The simulator tracks the decoded map and never inspects its bytes.
    """

    target: AddressOperand
    source: AddressOperand
    is_parameter: bool = False


@dataclass(frozen=True, eq=False)
class TensorMapReplace(Effect):
    """A `tensormap.replace`. `dimension` is the ordinal of a per-dimension `field`."""

    address: AddressOperand
    field: str
    dimension: ScalarOperand
    value: ScalarOperand


@dataclass(frozen=True, eq=False)
class AccumulatorUse(Effect):
    """A read of a register that a `wgmma` may have written."""

    register: Register


@dataclass(frozen=True, eq=False)
class BlockingEffect(Effect):
    """An effect that threads cannot execute until a barrier condition holds."""


@dataclass(frozen=True, eq=False)
class BarrierArrive(Effect):
    """An arrival at one of the 16 barriers of a CTA.

    If `thread_count` is None, all threads of the CTA participate.
    """

    barrier_index: ScalarOperand
    thread_count: ScalarOperand | None
    is_blocking: bool
    predicate: Register | None = None  # the input of `bar.red`


@dataclass(frozen=True, eq=False)
class BarrierWait(BlockingEffect):
    """The wait of a `bar.sync`, or of a `bar.red` with its `reduction` operator."""

    reduction: Literal["popc", "and", "or"] | None = None


@dataclass(frozen=True, eq=False)
class WarpArrive(Effect):
    """An arrival of the lanes in `member_mask` at a warp-level synchronization.

    `__syncwarp` orders memory accesses. The implicit wait of a shuffle or a vote does not.
    """

    member_mask: ScalarOperand
    has_memory_ordering: bool


class WarpWait(BlockingEffect):
    """The wait that follows a `WarpArrive`."""


class ClusterArrive(Effect):
    """A `barrier.cluster.arrive`."""


class ClusterWait(BlockingEffect):
    """A `barrier.cluster.wait`."""


@dataclass(frozen=True, eq=False)
class MbarrierInit(Effect):
    """An `mbarrier.init`. A `count` of 0 represents `mbarrier.inval`."""

    barrier: AddressOperand
    count: ScalarOperand


@dataclass(frozen=True, eq=False)
class MbarrierSignal(Effect):
    """An expect-tx, complete-tx or arrive-on operation on an mbarrier, or a combination.

    Each lane adds `expect_tx` bytes to the tx-count, subtracts `complete_tx` bytes, and arrives
    `arrival_count` times.
    """

    barrier: AddressOperand
    arrival_count: ScalarOperand = 0
    expect_tx: ScalarOperand = 0
    complete_tx: ScalarOperand = 0
    tensor_map: AddressOperand | None = None  # if set, its box size replaces `complete_tx`
    cta_mask: ScalarOperand | None = None  # one bit per CTA whose mbarrier is signaled
    # a copy's destination; its CTA overrides that of `barrier`
    target: AddressOperand | None = None
    is_cta_pair: bool = False  # `cta_group::2`: signal the CTA of each pair that `barrier` selects
    is_drop: bool = False  # `arrive_drop`: later phases expect `arrival_count` fewer arrivals
    agent: Agent = "thread"


@dataclass(frozen=True, eq=False)
class MbarrierPoll(BlockingEffect):
    """An `mbarrier.try_wait` or `mbarrier.test_wait`.

    `phase` is a parity if `is_parity`, and otherwise the state that an arrival returned.
    """

    barrier: AddressOperand
    phase: ScalarOperand
    is_parity: bool


@dataclass(frozen=True, eq=False)
class GroupCommit(Effect):
    """A `commit_group`, which closes the current async-group of `agent`."""

    agent: Agent


@dataclass(frozen=True, eq=False)
class GroupWait(Effect):
    """A wait until at most the `max_pending` most recent async-groups are incomplete."""

    agent: Agent
    max_pending: int
    is_read_only: bool = False  # `.read`: sources have been read, but writes may be incomplete


@dataclass(frozen=True, eq=False)
class Fence(Effect):
    """A fence. The `proxy` kind makes generic-proxy writes visible to the async proxy."""

    kind: Literal["memory", "proxy", "wgmma", "tcgen05"]


@dataclass(frozen=True, eq=False)
class TmemAllocate(Effect):
    """A `tcgen05.alloc`, or a `tcgen05.dealloc` if `is_dealloc`.

    `address` is the shared address that receives the allocation's address, or the tensor memory
    address to deallocate.
    """

    address: ScalarOperand
    column_count: ScalarOperand
    is_dealloc: bool
