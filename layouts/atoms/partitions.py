"""Partitioning of a tensor among the threads of a tiled MMA or a tiled copy."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from layouts.algebra import laws
from layouts.algebra.composition import find_tiling_violation
from layouts.algebra.constructors import make_identity_layout
from layouts.algebra.divides import make_overhang_warnings
from layouts.algebra.products import logical_product
from layouts.algebra.recast import upcast_modes
from layouts.atoms import tiled_copy, tiled_mma
from layouts.atoms.atom import OPERAND_MODES, Atom, CopyAtom, MmaAtom
from layouts.atoms.constructors import COPY_OPERANDS
from layouts.atoms.operation_chain import OperationChain, make_1d_layout
from layouts.core.context import Context
from layouts.core.dynamic import (
    DYNAMIC_UNIT_STRIDE_MESSAGE,
    format_dynamic_layout,
    has_dynamic_unit_stride,
)
from layouts.core.errors import LayoutError
from layouts.core.index_map import IndexMap, build_gather_map, iter_mode_tilings
from layouts.core.int_tuple import IntTuple, format_tuple, prefix_product, product
from layouts.core.inverse_lookup import locate_offsets
from layouts.core.layout import Layout, concatenate_layouts, make_compact_layout, make_flat_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pluralize import format_count
from layouts.core.result import LawOutcome, Note, Result, make_warning
from layouts.core.tensor import Tensor
from layouts.core.thread_slice import Partitioning, ThreadSlice

GROUP = "Partitions"
EXAMPLE_MMA = "SM80_16x8x16_F32F16F16F32_TN"
EXAMPLE_COPY = "make_tiled_copy_tv(Copy_Atom<UniversalCopy<uint128_t>, f16>, (16,8):(8,1), (1,8))"
_MAX_CACHE_SIZE = 64
# Stepping through threads in the app requests the same partitionings repeatedly.
_partitioning_cache: dict[object, Result[Partitioning]] = {}


@operation(GROUP, f"get_slice({EXAMPLE_MMA}, 5)", PreservedAttributes.NONE)
def get_slice(tiled: Atom, thr_idx: int) -> Result[Atom]:
    """One thread's slice of an MMA or copy. Also written `get_thread_slice`, and as a method."""
    thread_layout = tiled.thread_layout
    if (
        not 0 <= thr_idx < thread_layout.cosize
        or locate_offsets(thread_layout, np.array([thr_idx]))[0][0] < 0
    ):
        is_contiguous = thread_layout.size == thread_layout.cosize
        valid_threads = (
            f"0 to {thread_layout.size - 1}"
            if is_contiguous
            else f"those of the layout {thread_layout}"
        )
        raise LayoutError(f"{tiled} has no thread {thr_idx}; its threads are {valid_threads}")
    return Result(replace(tiled, thread_index=int(thr_idx)))


def _count_broadcasts(layout: Layout) -> int:
    """Return the product of the extents of the stride-0 leaves of `layout`."""
    return math.prod(extent for extent, stride in layout.leaves if not stride)


def _check_coverage(
    atom: Atom, operand_name: str, coordinate_layout: Layout, extents: tuple[int, ...]
) -> Note:
    """Check the law that the threads' partitions cover a tensor of `extents` evenly.

    `coordinate_layout` is the partitioned identity layout. The check uses only strides, so it is
    exact at any size. A copy whose threads do not cover its own tile evenly yields a warning
    instead.
    """
    if isinstance(atom, MmaAtom):
        broadcast_count = _count_broadcasts(atom.get_operand_traits(operand_name).layout)
        # the atoms along the mode that the operand lacks
        sharing_atom_count = atom.thread_layout.size // coordinate_layout.extents[0]
    else:
        assert isinstance(atom, CopyAtom)
        reference_layout = atom.get_atom_layout(atom.traits.reference)
        tilings = (
            (atom.layout_tv, product(atom.tile_shape)),
            (reference_layout, reference_layout.cosize),
        )
        if any(find_tiling_violation(layout, size) for layout, size in tilings):
            violation = find_tiling_violation(
                atom.operands[operand_name].value.layout, product(atom.tile_shape), "element"
            )
            return make_warning(f"the copy's threads do not cover its tile evenly: {violation}")
        sharing_atom_count = 1
        broadcast_count = (
            _count_broadcasts(atom.layout_tv)
            * _count_broadcasts(atom.get_atom_layout(operand_name))
            // _count_broadcasts(reference_layout)
        )
    multiplicity = broadcast_count * sharing_atom_count
    multiplicity_text = {1: "once", 2: "twice"}.get(multiplicity, f"{multiplicity} times")
    law = f"the threads' partitions cover the tensor, each element {multiplicity_text}"
    covered_extents = [
        max(component.cosize, extent)
        for component, extent in zip(coordinate_layout.components, extents, strict=True)
    ]
    mode_strides = prefix_product(covered_extents)
    index_layout = make_flat_layout(
        [
            (leaf_extent, basis and basis.scale * mode_strides[basis.path[0]])
            for leaf_extent, basis in coordinate_layout.leaves
        ]
    )
    violation = find_tiling_violation(index_layout, math.prod(covered_extents), "element")
    if not violation and index_layout.size != broadcast_count * math.prod(covered_extents):
        violation = (
            f"the partitions have {index_layout.size * sharing_atom_count} values for "
            f"{math.prod(covered_extents)} elements"
        )
    return LawOutcome(law, violation)


def _is_memory_operand(copy: CopyAtom, operand_name: str) -> bool:
    """Return whether `copy` accesses `operand_name` through modelled per-lane addresses."""
    return copy.traits.has_cost_model and (
        operand_name == copy.primary_operand or "matrix" not in copy.traits.instruction
    )


def _compute_partitioning(
    context: Context, atom: Atom, operand_name: str, tensor_layout: Layout
) -> Result[Partitioning]:
    """Partition `tensor_layout` among all threads of `atom`, as operand `operand_name`.

    The result's notes contain the coverage law, any broken law, and overhang warnings.
    """
    tile_shape = atom.operands[operand_name].value.tile
    if tensor_layout.rank < len(tile_shape):
        raise LayoutError(
            f"{tensor_layout} has {format_count(tensor_layout.rank, 'mode')}, but the tile "
            f"{format_tuple(tile_shape)} of {atom.entry.name} needs {len(tile_shape)}"
        )
    chain = OperationChain(context)
    identity = chain.unwrap_result(make_identity_layout(context, tensor_layout.extents))
    if isinstance(atom, MmaAtom):
        partitioned_layout, coordinate_layout = (
            tiled_mma.partition_operand(chain, atom, operand_name, layout)
            for layout in (tensor_layout, identity)
        )
        slot_layout = tiled_mma.make_slot_layout(atom, operand_name)
    else:
        assert isinstance(atom, CopyAtom)
        partitioned_layout, coordinate_layout = (
            tiled_copy.partition_operand(chain, atom, operand_name, layout)
            for layout in (tensor_layout, identity)
        )
        slot_layout = atom.thread_layout
    if partitioned_layout.size != coordinate_layout.size and not chain.broken_laws:
        raise LayoutError(
            f"the tile {format_tuple(tile_shape)} does not divide the inner modes of "
            f"{tensor_layout}; "
            "coalesce them, or partition a whole number of tiles"
        )
    tilings = iter_mode_tilings(tensor_layout, (None,) * tensor_layout.rank)
    mode_indices = (
        make_flat_layout(component.leaves) for component in coordinate_layout.components
    )
    index_map = IndexMap(tensor_layout, tuple(zip(tilings, mode_indices, strict=True)))
    law = laws.check_index_map(
        "each value is the tensor's element at its coordinate",
        partitioned_layout,
        index_map,
        "tensor(coordinate({i}))",
    )
    notes = [law] if law.status == "broken" else []
    partitioning = Partitioning(partitioned_layout, index_map, atom.thread_layout, slot_layout)
    if isinstance(atom, CopyAtom):
        traits = atom.traits
        instruction = traits.instruction if operand_name == atom.primary_operand else ""
        instruction = instruction or ("st" if operand_name == "dst" else "ld")
        unmodeled_operand = (
            ""
            if _is_memory_operand(atom, operand_name)
            else f"the {COPY_OPERANDS[operand_name]} of {atom.entry.name}"
        )
        partitioning = replace(
            partitioning,
            instruction=instruction,
            max_bits=traits.bits or 128,
            min_bits=traits.required_bits,
            unsupported_atom=unmodeled_operand,
        )
    elif isinstance(atom, MmaAtom) and atom.get_operand_traits(operand_name).storage != "registers":
        partitioning = replace(
            partitioning, unsupported_atom=f"operand {operand_name} of {atom.entry.name}"
        )
    coverage_note = _check_coverage(atom, operand_name, coordinate_layout, tensor_layout.extents)
    return chain.build_result(
        partitioning, *notes, coverage_note, *make_overhang_warnings(index_map)
    )


def get_partitioning(
    context: Context, atom: Atom, operand_name: str, tensor_layout: Layout
) -> Result[Partitioning]:
    """Return the cached partitioning of `tensor_layout`, computing it if necessary."""
    key = (
        context.engine,
        atom,
        atom.entry.name,
        operand_name,
        tensor_layout,
        format_dynamic_layout(tensor_layout),
    )
    if (cached := _partitioning_cache.get(key)) is None:
        if len(_partitioning_cache) >= _MAX_CACHE_SIZE:
            _partitioning_cache.clear()
        cached = _partitioning_cache[key] = _compute_partitioning(
            context, atom, operand_name, tensor_layout
        )
    return cached


def _get_first_partition(partitioning: Partitioning) -> Layout:
    """Return the partition of slot 0, with the modes (value, rest, rest, ...)."""
    value_mode, rest_mode = partitioning.cells.modes[1].modes
    return partitioning.cells.replace_modes(concatenate_layouts([value_mode, *rest_mode.modes]))


def partition_tensor(
    context: Context, atom: Atom, operand_name: str, tensor: Tensor
) -> Result[Tensor]:
    """Return the partition of `tensor`, as `operand_name`, for thread `atom.thread_index`."""
    if atom.thread_index is None:
        raise LayoutError(
            f"{atom} has no thread index; call .get_slice(thread) before partitioning"
        )
    result = get_partitioning(context, atom, operand_name, tensor.mapping)
    partitioning, thread_mode = result.value, result.value.cells.modes[0]
    slot = int(partitioning.find_slots(np.array([atom.thread_index]))[0])
    thread_partition = _get_first_partition(partitioning).add_offset(thread_mode(slot))
    index_map = replace(
        partitioning.index_map,
        slice_index=Layout(thread_partition.size, thread_mode.size, offset=slot),
    )
    thread_tensor = replace(
        tensor.replace_mapping(thread_partition),
        thread_slice=ThreadSlice(partitioning, atom.thread_index),
    )
    labels = (
        f"values of thread {atom.thread_index} in one tile",
        *["tile index"] * (thread_partition.rank - 1),
    )
    return Result(
        thread_tensor,
        (*result.notes, *_check_element_width(atom, operand_name, tensor)),
        labels,
        index_map,
    )


def _check_element_width(atom: Atom, operand_name: str, tensor: Tensor) -> list[Note]:
    """Return a warning if `atom` is a copy whose element width differs from that of `tensor`.

    C++ accepts such a partition, and fails only at the copy itself.
    """
    dtype = None if isinstance(tensor.mapping.offset, tuple) else tensor.pointer.dtype
    if not (isinstance(atom, CopyAtom) and dtype and dtype.bits != atom.dtype.bits):
        return []
    return [
        make_warning(
            f"the copy atom has {atom.dtype.bits}-bit elements, but the tensor has "
            f"{dtype.bits}-bit elements"
        )
    ]


def _register_copy_partition(operand_name: str) -> None:
    """Register `partition_S` or `partition_D`, for `operand_name` "src" or "dst"."""

    def partition_copy_operand(
        context: Context, thr_copy: CopyAtom, tensor: Tensor
    ) -> Result[Tensor]:
        return _add_contiguity_warning(
            partition_tensor(context, thr_copy, operand_name, tensor), thr_copy, operand_name
        )

    name = f"partition_{operand_name[0].upper()}"
    partition_copy_operand.__doc__ = (
        f"One thread's partition of a copy's {COPY_OPERANDS[operand_name]}: (CPY, CPY_M, CPY_N, "
        "...)."
    )
    operation(
        GROUP,
        f"{EXAMPLE_COPY}.get_slice(37).{name}((64,64):(64,1))",
        PreservedAttributes.NONE,
        name=name,
    )(partition_copy_operand)


def _add_contiguity_warning(
    result: Result[Tensor], copy: CopyAtom, operand_name: str
) -> Result[Tensor]:
    """Add a warning to `result` if the values of one atom of `copy` may not be adjacent.

    CuTe partitions a tensor along any mode, but an instruction copies adjacent elements.
    """
    thread_partition = result.value.mapping
    value_count = copy.get_atom_layout(operand_name).extents[1]
    if (
        not _is_memory_operand(copy, operand_name)
        or value_count == 1
        or isinstance(thread_partition.offset, tuple)
    ):
        return result
    offset_deltas = np.diff(thread_partition.evaluate_at_index(np.arange(value_count)))
    if (offset_deltas == 1).all():
        dynamic_stride_warning = make_warning(f"{copy.entry.name} {DYNAMIC_UNIT_STRIDE_MESSAGE}")
        return (
            result.add_notes(dynamic_stride_warning)
            if has_dynamic_unit_stride(thread_partition.modes[0], value_count)
            else result
        )
    value_index = int((offset_deltas != 1).argmax())
    return result.add_notes(
        make_warning(
            f"{copy.entry.name} copies {value_count} adjacent elements per instruction, but values "
            f"{value_index} and "
            f"{value_index + 1} are {offset_deltas[value_index]} apart in the tensor, so the copy "
            "is illegal"
        )
    )


def compute_partition_shape(
    context: Context, mma: MmaAtom, operand_name: str, shape: Layout
) -> Result[IntTuple]:
    """Return the shape of one thread's partition of an `operand_name` of `shape`."""
    result = get_partitioning(context, mma, operand_name, make_compact_layout(shape.shape))
    return result.replace_value(_get_first_partition(result.value).shape)


def _register_mma_partitions(operand_name: str) -> None:
    """Register `partition_X` and `partition_shape_X` for X = `operand_name`."""

    def partition_mma_operand(context: Context, thr_mma: MmaAtom, tensor: Tensor) -> Result[Tensor]:
        return partition_tensor(context, thr_mma, operand_name, tensor)

    def compute_operand_shape(context: Context, mma: MmaAtom, shape: Layout) -> Result[IntTuple]:
        return compute_partition_shape(context, mma, operand_name, shape)

    rest_labels = ", ".join(f"MMA_{'MNK'[axis]}" for axis in OPERAND_MODES[operand_name])
    partition_mma_operand.__doc__ = (
        f"One thread's partition of operand {operand_name}: (MMA, {rest_labels}, ...)."
    )
    compute_operand_shape.__doc__ = (
        f"The shape of one thread's partition of an operand {operand_name} of `shape`."
    )
    example = f"{EXAMPLE_MMA}.get_slice(5).partition_{operand_name}((32,32):(32,1))"
    operation(GROUP, example, PreservedAttributes.NONE, name=f"partition_{operand_name}")(
        partition_mma_operand
    )
    example = f"partition_shape_{operand_name}({EXAMPLE_MMA}, (32,32))"
    operation(GROUP, example, PreservedAttributes.NONE, name=f"partition_shape_{operand_name}")(
        compute_operand_shape
    )


for _operand_name in COPY_OPERANDS:
    _register_copy_partition(_operand_name)
for _operand_name in OPERAND_MODES:
    _register_mma_partitions(_operand_name)


def _retile_layout(chain: OperationChain, copy: CopyAtom, fragment: Layout) -> Layout:
    """Regroup the MMA `fragment` so that its first mode is the values of one tile of `copy`."""
    context, value_count = chain.context, fragment.extents[0]
    # Map each part of the tile to its group of `value_count` values within a thread.
    tile_to_tv = chain.compose(chain.invert(copy.layout_tv), make_compact_layout(copy.tile_shape))
    group_layout = upcast_modes(tile_to_tv, copy.thread_layout.size * value_count)
    ordered_values = chain.unwrap_result(
        logical_product(context, make_1d_layout(value_count), chain.invert(group_layout))
    )
    atom_values = chain.divide(
        "zipped",
        ordered_values,
        make_1d_layout(copy.get_atom_layout(copy.traits.reference).extents[1]),
    )
    tiles = chain.divide(
        "zipped", fragment, tuple(map(make_1d_layout, (value_count, *group_layout.extents)))
    )
    value_mode, rest_mode = chain.compose(tiles, (atom_values, None)).modes
    return fragment.replace_modes(concatenate_layouts([value_mode, *rest_mode.modes[1:]]))


@operation(
    GROUP,
    f"make_tiled_copy_B(SM75_U32x2_LDSM_N, {EXAMPLE_MMA}).retile((4,2,2):(1,4,8))",
    PreservedAttributes.ALL,
)
def retile(context: Context, tiled_copy: CopyAtom, src: Layout) -> Result[Layout]:
    """An MMA fragment regrouped into a tiled copy's tiles. Also written `retile_S`, `retile_D`."""
    if src.rank <= len(tiled_copy.tile_shape):
        raise LayoutError(
            f"retile needs a partitioned tensor of at least {len(tiled_copy.tile_shape) + 1} "
            f"modes, but {src} has {src.rank}"
        )
    chain = OperationChain(context)
    retiled, index_layout = (
        _retile_layout(chain, tiled_copy, layout)
        for layout in (src, make_compact_layout(src.extents))
    )
    if index_layout.size != src.size and not chain.broken_laws:
        raise LayoutError(
            f"the fragment {format_tuple(src.extents)} is not a multiple of the copy's tile, "
            f"which has {tiled_copy.layout_tv.extents[1]} values per thread"
        )
    index_map, law = build_gather_map(src, index_layout), "each fragment value appears once"
    violation = find_tiling_violation(index_layout, src.size, "value")
    outcome = (
        LawOutcome(law, violation)
        if violation
        else laws.check_index_map(law, retiled, index_map, "fragment(coordinate({i}))")
    )
    return replace(chain.build_result(retiled, outcome), index_map=index_map)
