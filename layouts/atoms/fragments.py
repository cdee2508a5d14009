"""MMA operand fragments: registers, matrix descriptors or tensor memory."""

from __future__ import annotations

from dataclasses import replace

from layouts.algebra.like_constructors import make_fragment_layout
from layouts.algebra.products import tiled_product
from layouts.algebra.recast import rescale_layout
from layouts.atoms.atom import OPERAND_MODES, MmaAtom
from layouts.atoms.copy_atoms import TMEM_LANE_STRIDE_BITS
from layouts.atoms.operation_chain import OperationChain, make_1d_layout
from layouts.atoms.partitions import EXAMPLE_MMA, GROUP, compute_partition_shape, partition_tensor
from layouts.atoms.traits import MmaOperand
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_modes, product, unflatten
from layouts.core.layout import Layout, concatenate_layouts, make_compact_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_info
from layouts.core.tensor import Tensor
from layouts.descriptors.matrix_descriptor import MMA_K_BITS
from layouts.descriptors.verdicts import RuleViolation
from layouts.descriptors.wgmma import check_wgmma_legality

_TMEM_LANES, _TMEM_COLUMNS = 128, 512


def _make_descriptor_fragment(
    context: Context, mma: MmaAtom, operand: MmaOperand, tensor: Tensor
) -> Result[Tensor]:
    """Return a tensor with one descriptor for each atom-sized block of the shared `tensor`.

    Its strides count 16 bytes. Raise HardwareRuleError if no descriptor can read `tensor`.
    """
    tensor.require_space("smem", "a matrix descriptor")
    if operand.storage == "sparse":
        raise LayoutError("the descriptors of a sparse operand A are not supported")
    dtype = tensor.pointer.dtype or operand.dtype
    if dtype is None:
        raise LayoutError(
            "the operand's element type is unknown, and descriptor strides depend on it"
        )
    chain, verdict = OperationChain(context), None
    row_count, k = operand.layout.modes[1].extents
    if mma.traits.mma_unit and k * dtype.bits == MMA_K_BITS:
        atom_mode, *rest_modes = tensor.layout.modes
        mode_pairs = zip(
            chain.compose(atom_mode, make_compact_layout((row_count, k))).modes,
            rest_modes,
            strict=False,
        )
        matrix_layout = tensor.layout.replace_modes(
            concatenate_layouts([*map(concatenate_layouts, mode_pairs), *rest_modes[2:]])
        )
        verdict = check_wgmma_legality(
            Tensor(tensor.pointer, matrix_layout),
            dtype,
            mma.traits.mma_unit,
            operand.major,
            row_count,
        )
    if isinstance(verdict, RuleViolation):
        raise verdict.to_error()
    _, *rest_modes = chain.unwrap_result(
        rescale_layout(context, tensor.layout.strided_part, dtype.bits, 128)
    ).modes
    descriptors = Tensor(
        Pointer(space="descriptor"), concatenate_layouts([make_1d_layout(1), *rest_modes])
    )
    note = make_info("the strides advance a descriptor's start address, in units of 16 bytes")
    return replace(chain.build_result(descriptors, note), report=verdict)


def _make_tmem_fragment(
    context: Context, mma: MmaAtom, operand_name: str, shape: IntTuple
) -> Result[Tensor]:
    """Return the tensor-memory fragment of `operand_name` for the partitioned `shape`.

    Tensor memory has 128 lanes. An atom with 64 rows either uses 16 lanes of each 32, or puts the
    second half of its columns in the upper 64 lanes, or is duplicated.
    """
    operand, cta_count = mma.get_operand_traits(operand_name), mma.traits.thr_id.size
    row_count, column_count = operand.layout.modes[1].extents
    if operand.dtype is None:
        raise LayoutError(
            f"operand {operand_name} has an unknown element type, and tensor-memory addresses "
            "depend on it"
        )
    element_bits, tile_spacing = operand.dtype.bits, 1
    storage_bits = max(element_bits, 32) if operand_name == "C" else element_bits
    if cta_count == 1 and row_count == 64:
        atom_layout = Layout(((16, 4), column_count), ((1, 32), _TMEM_LANES))
        tile_spacing = 2 if operand.storage == "non-interleaved" else 1
    elif row_count == 64 and operand.storage != "duplicated":
        atom_layout = Layout((64, (column_count // 2, 2)), (1, (_TMEM_LANES, 64)))
    else:
        atom_layout = Layout((_TMEM_LANES, column_count), (1, _TMEM_LANES))
    if product(shape) * storage_bits > _TMEM_LANES * _TMEM_COLUMNS * 32:
        raise LayoutError(
            f"the fragment {format_tuple(shape)} exceeds tensor memory's 128 lanes x 512 columns"
        )
    rest_layout, chain = make_compact_layout(get_modes(shape)[1:]), OperationChain(context)
    tile_layout = Layout(
        rest_layout.shape,
        unflatten((tile_spacing * stride for _, stride in rest_layout.leaves), rest_layout.shape),
    )
    address_layout = Layout(
        (_TMEM_LANES, 16384), (TMEM_LANE_STRIDE_BITS // element_bits, storage_bits // element_bits)
    )
    layout = chain.compose(
        address_layout, chain.unwrap_result(tiled_product(context, atom_layout, tile_layout))
    )
    note = make_info(
        f"the stride between tensor-memory lanes is {TMEM_LANE_STRIDE_BITS // element_bits}"
    )
    return chain.build_result(Tensor(Pointer(operand.dtype, "tmem"), layout), note)


def make_fragment(
    context: Context, mma: MmaAtom, operand_name: str, tensor: Tensor
) -> Result[Tensor]:
    """Return the fragment of `operand_name` for the partitioned `tensor`."""
    operand, layout = mma.get_operand_traits(operand_name), tensor.layout
    value_count = operand.layout.extents[1]
    if layout.rank < 3 or layout.extents[0] != value_count:
        raise LayoutError(
            f"make_fragment_{operand_name} needs a partitioned tensor, with {value_count} values "
            "in the first "
            f"of three or more modes, but the tensor has shape {format_tuple(layout.extents)}"
        )
    if operand.storage in ("descriptor", "sparse"):
        return _make_descriptor_fragment(context, mma, operand, tensor)
    if operand.storage != "registers":
        return _make_tmem_fragment(context, mma, operand_name, layout.shape)
    result = (
        Result(make_compact_layout(layout.shape))
        if operand_name == "C"
        else make_fragment_layout(context, tensor)
    )
    pointer = Pointer(operand.fragment_dtype or operand.dtype, "rmem")
    return result.replace_value(Tensor(pointer, result.value))


def _register_fragment_operations(operand_name: str) -> None:
    """Register `make_fragment_X` and `partition_fragment_X` for X = `operand_name`."""

    def make_operand_fragment(context: Context, mma: MmaAtom, tensor: Tensor) -> Result[Tensor]:
        return make_fragment(context, mma, operand_name, tensor)

    def partition_operand_fragment(
        context: Context, mma: MmaAtom, tensor: Tensor
    ) -> Result[Tensor]:
        # an accumulator needs only the shape, so no thread index is required
        if operand_name == "C":
            shape = compute_partition_shape(context, mma, operand_name, tensor.layout)
            partition_result = shape.replace_value(
                Tensor(tensor.pointer, make_compact_layout(shape.value))
            )
        else:
            partition_result = partition_tensor(context, mma, operand_name, tensor)
        return make_fragment(context, mma, operand_name, partition_result.value).inherit_notes(
            [partition_result]
        )

    make_operand_fragment.__doc__ = (
        f"The fragment (registers, descriptors or tensor memory) for a partition of {operand_name}."
    )
    partition_operand_fragment.__doc__ = (
        f"`make_fragment_{operand_name}` of `partition_{operand_name}`."
    )
    shape_example = f"partition_shape_{operand_name}({EXAMPLE_MMA}, (32,32))"
    for prefix, function, example in (
        (
            "make",
            make_operand_fragment,
            f"make_fragment_{operand_name}({EXAMPLE_MMA}, {shape_example})",
        ),
        (
            "partition",
            partition_operand_fragment,
            f"{EXAMPLE_MMA}.get_slice(5).partition_fragment_{operand_name}((32,32):(32,1))",
        ),
    ):
        operation(
            GROUP, example, PreservedAttributes.NONE, name=f"{prefix}_fragment_{operand_name}"
        )(function)


for _operand_name in OPERAND_MODES:
    _register_fragment_operations(_operand_name)
