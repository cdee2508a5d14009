"""Sheet operations on memory accesses: `banks`, `coalescing` and `tune`."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from layouts.atoms.atom import Atom, CopyAtom
from layouts.atoms.predicates import PredicateMask
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError, MemorySpaceError
from layouts.core.int_tuple import (
    format_tuple,
    prefix_product,
    split_index,
    to_linear_index,
    unflatten,
)
from layouts.core.inverse_lookup import sort_modes_by_stride
from layouts.core.layout import Layout, make_compact_layout
from layouts.core.linear_layout import LinearLayout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pointer import Pointer
from layouts.core.result import Result
from layouts.core.tensor import (
    Tensor,
    TensorCoreRead,
    ThreadValueLayout,
    get_dtype,
    make_placeholder_tensor,
    require_same_width,
)
from layouts.descriptors.verdicts import RuleViolation
from layouts.descriptors.wgmma import check_wgmma_legality
from layouts.hardware.access_costs import SectorCost, compute_bank_cost
from layouts.hardware.transactions import ROW_BYTES
from layouts.hardware.tuner import ANY_WGMMA, NO_REQUIREMENTS, TuningRequirements, tune_tile
from layouts.hardware.vector_access import (
    MAX_VECTOR_BITS,
    AccessedElements,
    OffsetLayout,
    VectorAccess,
    compute_partition_elements,
    compute_tv_elements,
    compute_unswizzled_offsets,
    plan_access,
)

GROUP = "Memory"
_EXAMPLE_ROW_TV = "((8,4),8):((512,1),64)"
_EXAMPLE_LDMATRIX_TV = "((16,2),8):((1,512),64)"


# The threads of an access. A bare `Layout` has no tile, so it indexes the data directly.
type ThreadMapping = Layout | ThreadValueLayout | LinearLayout | Atom
# The data of an access. It is a `LinearLayout` only if CuTe cannot express it.
type AccessedData = Tensor | LinearLayout


def _to_tensor(data: AccessedData) -> Tensor:
    """Return `data` if it is a tensor, else a compact shared tensor of its type and extents."""
    if isinstance(data, Tensor):
        return data
    return Tensor(
        Pointer(data.dtype, "smem", is_placeholder=True), make_compact_layout(data.extents)
    )


def _reject_direct_read(data: Tensor, dtype: DType, direct_read: TensorCoreRead) -> NoReturn:
    """Raise an error for an operand that the tensor core reads without per-lane addresses.

    The message says whether the descriptor for `data` is legal.
    """
    if direct_read.in_tmem:
        raise MemorySpaceError("the operand is in tensor memory, which has no banks; use tmem(...)")
    verdict = check_wgmma_legality(
        data, dtype, direct_read.unit, direct_read.major, direct_read.rows
    )
    if isinstance(verdict, RuleViolation):
        raise verdict.to_error().replace_message(
            f"{direct_read.unit} cannot read the layout: {verdict.to_error().message}"
        )
    raise LayoutError(
        f"{direct_read.unit} reads the operand through a descriptor, so there are no lanes to "
        "count; "
        "the layout is legal, and wgmma(layout, dtype) returns the descriptor"
    )


def _plan_tv_access(
    data: AccessedData,
    tv: ThreadMapping | None,
    dtype: DType,
    op: str | None,
    alignment: int = 16,
    mask: PredicateMask | None = None,
) -> VectorAccess:
    """Plan the vector instructions with which the threads of `tv` access `data`.

    A copy atom supplies its own instruction, width and operand. So does a tensor that a copy has
    partitioned, if `tv` is None.
    """
    tensor = _to_tensor(data)
    tensor.require_dtype_width(dtype)
    atom_op, max_bits, min_bits = "", MAX_VECTOR_BITS, 0
    layout: OffsetLayout = data.mapping if isinstance(data, Tensor) else data
    if isinstance(tv, CopyAtom):
        if not tv.traits.has_cost_model:
            raise LayoutError(f"no cost model exists for {tv}")
        atom_op, max_bits, min_bits = tv.traits.instruction, tv.traits.bits, tv.traits.required_bits
        tv = tv.operands[tv.primary_operand].value
    if isinstance(tv, Atom):
        raise LayoutError(f"expected a thread-value layout, such as mma.A, not {tv}")
    if isinstance(tv, ThreadValueLayout) and tv.tensor_core_read:
        if isinstance(data, LinearLayout):
            raise data.make_no_layout_error()
        _reject_direct_read(tensor, dtype, tv.tensor_core_read)
    if thread_slice := tensor.thread_slice if tv is None else None:
        partitioning, layout = thread_slice.partitioning, thread_slice.source_layout
        atom_op = partitioning.instruction
        max_bits, min_bits = partitioning.max_bits, partitioning.min_bits
    if atom_op and op and not atom_op.startswith(op) and "matrix" in atom_op + op:
        raise LayoutError(f"op is {op}, but the copy atom issues {atom_op}")
    op = (
        atom_op
        if "matrix" in atom_op or (atom_op.startswith("cp") and op == "st")
        else op or atom_op
    )
    require_same_width(get_dtype(tv), dtype)
    elements = (
        compute_partition_elements(thread_slice, mask)
        if thread_slice
        else compute_tv_elements(layout, tv, mask)
    )
    base_address = tensor.pointer.address % ROW_BYTES
    alignment = min(alignment, tensor.pointer.align or 16, 16)
    return plan_access(
        layout, elements, dtype, op or "ld", max_bits, base_address, alignment, min_bits
    )


def _attach_source_addresses(access: VectorAccess, source: Tensor | None) -> VectorAccess:
    """Return the cp.async `access` with each lane's global address in `source`'s first tile.

    Return `access` unchanged if `source` is None.
    """
    if source is None:
        return access
    if not access.op.startswith("cp.async"):
        raise LayoutError(f"source applies only to cp.async, not to {access.op}")
    source.require_space("gmem", "the source")
    source.require_dtype_width(access.dtype)
    source_layout = source.thread_slice.source_layout if source.thread_slice else source.mapping
    data = access.data
    rank = min(source_layout.rank, data.rank, 2)
    if source_layout.rank < min(data.rank, 2) or any(
        map(operator.lt, source_layout.extents[:rank], data.extents)
    ):
        raise LayoutError(
            f"the source {format_tuple(source_layout.extents)} is smaller than the tile "
            f"{format_tuple(data.extents[:2])}"
        )
    indices = to_linear_index(
        split_index(access.indices, data.extents)[:rank], source_layout.extents[:rank]
    )
    elements = AccessedElements(
        indices, compute_unswizzled_offsets(source_layout, indices), access.enabled_mask
    )
    bits, pointer = access.width * 8, source.pointer
    base_address, alignment = pointer.address % ROW_BYTES, min(pointer.align or 16, 16)
    try:
        source_access = plan_access(
            source_layout, elements, access.dtype, access.op, bits, base_address, alignment, bits
        )
    except HardwareRuleError as error:
        raise error.replace_message(f"in the source, {error.message}") from None
    # Shift the addresses to be non-negative: a negative address marks a lane that reads nothing.
    address_shift = min(int(source_access.addresses.min()), 0) // ROW_BYTES * ROW_BYTES
    return replace(access, source_addresses=source_access.addresses - address_shift)


def _get_displayed_data(tensor: AccessedData, access: VectorAccess) -> AccessedData:
    """Return the data on which `access` is drawn: for a thread's partition, the full tensor."""
    if isinstance(tensor, LinearLayout):
        return replace(tensor, dtype=access.dtype, tile=None)
    assert isinstance(access.data, Layout)
    full_tensor = tensor.replace_mapping(access.data)
    return Tensor(replace(full_tensor.pointer, dtype=access.dtype), full_tensor.layout)


@operation(
    GROUP,
    f'banks((64,64):(64,1), f16, {_EXAMPLE_LDMATRIX_TV}, op="ldmatrix")',
    PreservedAttributes.POINTER,
)
def banks(
    layout: AccessedData,
    dtype: DType,
    tv: ThreadMapping | None = None,
    op: str | None = None,
    mask: PredicateMask | None = None,
    source: Tensor | None = None,
) -> Result[AccessedData]:
    """Shared-memory wavefronts when `tv` (a TV layout or a copy) reads or writes `layout`.
    With no `tv`, `layout` is a partition, or maps (thread, value) to an offset. `op` is ld, st,
    ldmatrix, stmatrix, cp.async.cg or cp.async.ca. `mask` comes from `elem_less`, and `source`
    is the global tensor that a cp.async reads.
    """
    tensor = _to_tensor(layout)
    hint = "use coalescing to count sectors" if tensor.pointer.space == "gmem" else ""
    tensor.require_space("smem", "banks", hint)
    access = _attach_source_addresses(_plan_tv_access(layout, tv, dtype, op, mask=mask), source)
    return Result(_get_displayed_data(layout, access), report=compute_bank_cost(access))


@operation(
    GROUP, f"coalescing((64,64):(4096,1), f16, {_EXAMPLE_ROW_TV})", PreservedAttributes.POINTER
)
def coalescing(
    layout: Tensor,
    dtype: DType,
    tv: ThreadMapping | None = None,
    align: int = 16,
    mask: PredicateMask | None = None,
) -> Result[AccessedData]:
    """Global-memory sectors and vector width. `align` is the pointer alignment in bytes."""
    hint = "use banks to count bank conflicts"
    layout.require_space("gmem", "coalescing", hint if layout.pointer.space == "smem" else "")
    partitioning = layout.thread_slice and layout.thread_slice.partitioning
    atom_op = (
        tv.traits.instruction
        if isinstance(tv, CopyAtom)
        else partitioning.instruction
        if partitioning
        else ""
    )
    if "matrix" in atom_op:
        raise MemorySpaceError(f"{tv or atom_op} accesses only shared memory; {hint}")
    access = _plan_tv_access(layout, tv, dtype, None, align, mask)
    return Result(_get_displayed_data(layout, access), report=SectorCost.from_access(access))


@operation(
    GROUP,
    f"tune((64,64):(64,1), f16, st={_EXAMPLE_ROW_TV}, ldmatrix={_EXAMPLE_LDMATRIX_TV})",
    PreservedAttributes.NONE,
)
def tune(
    tile: AccessedData,
    dtype: DType,
    *copies: ThreadMapping,
    tma: int = 0,
    wgmma: int = 0,
    source: Tensor | None = None,
    **accesses: ThreadMapping,
) -> Result[Tensor]:
    """The layout with the fewest wavefronts for all the accesses: copies, or `op=TV`. To repeat
    an op, append a number (`ld_2=`); `ldmatrix_x2=` is `.x2`. `tma=True`, `wgmma=True`, a TMA atom
    or a descriptor operand of an MMA restricts the search to layouts that are legal for that unit.
    """
    ops = [
        (re.sub(r"(?<!_x)(_?\d+)$", "", name).replace("_", "."), tv)
        for name, tv in accesses.items()
    ]
    requirements = TuningRequirements(bool(tma), (ANY_WGMMA,) if wgmma else ())
    return tune_accesses(
        tile, dtype, [*((None, copy) for copy in copies), *ops], requirements, source
    )


def tune_accesses(
    data: AccessedData,
    dtype: DType,
    accesses: Sequence[tuple[str | None, ThreadMapping]],
    requirements: TuningRequirements = NO_REQUIREMENTS,
    source: Tensor | None = None,
) -> Result[Tensor]:
    """Search for the layout of `data` with the fewest wavefronts over all `accesses`.

    Each access is (op or None, threads). A TMA atom, or an MMA operand that is read through a
    descriptor, adds to `requirements` instead of being counted. `source` is the global tensor of
    the cp.async accesses.
    """
    tile = _to_tensor(data)
    # start the search from a compact layout with the same major mode
    if isinstance(data, LinearLayout):
        tile = tile.replace_mapping(
            make_compact_layout(data.extents, row_major=data.bases[0][:1] != (1,))
        )
    tile.require_space("smem", "tune")
    tile.require_dtype_width(dtype)
    lane_accesses = []
    for op, tv in accesses:
        if isinstance(tv, CopyAtom) and tv.entry.family == "TMA":
            requirements = requirements._replace(needs_tma=True)
        elif (
            isinstance(tv, ThreadValueLayout)
            and tv.tensor_core_read
            and not tv.tensor_core_read.in_tmem
        ):
            requirements = requirements._replace(
                direct_reads=(*requirements.direct_reads, tv.tensor_core_read)
            )
        else:
            lane_accesses.append((op, tv))
    if not lane_accesses and requirements == NO_REQUIREMENTS:
        raise LayoutError("tune requires at least one access, such as st=TV")

    def plan_accesses(layout: Layout) -> list[VectorAccess]:
        planned = [
            _plan_tv_access(make_placeholder_tensor(layout, dtype), tv, dtype, op)
            for op, tv in lane_accesses
        ]
        async_flags = [access.op.startswith("cp.async") for access in planned]
        if source and not any(async_flags):
            raise LayoutError("source applies only to cp.async, but no access is a cp.async")
        return [
            _attach_source_addresses(access, source if is_async else None)
            for access, is_async in zip(planned, async_flags, strict=True)
        ]

    # The tuned tile is a new allocation, so the address of the given pointer is ignored.
    unswizzled, is_legal = replace(tile.layout, swizzle=None, base=0), True
    try:
        planned_accesses = plan_accesses(unswizzled)
    except HardwareRuleError:  # the access may be illegal only because of padding
        unswizzled, is_legal = _remove_padding(unswizzled), False
        planned_accesses = plan_accesses(unswizzled)
    current_layout = data.mapping if isinstance(data, Tensor) else data
    report = tune_tile(
        current_layout if is_legal else None, unswizzled, dtype, planned_accesses, requirements
    )
    return Result(make_placeholder_tensor(report.layout, dtype), report=report)


def _remove_padding(layout: Layout) -> Layout:
    """Return the compact layout with the shape and the stride order of `layout`."""
    strides, next_stride = {}, 1
    for mode in sort_modes_by_stride(layout):
        strides[mode.index_stride], next_stride = next_stride, next_stride * mode.extent
    index_strides = prefix_product([extent for extent, _ in layout.leaves])
    return Layout(
        layout.shape,
        unflatten((strides.get(index_stride, 0) for index_stride in index_strides), layout.shape),
    )
