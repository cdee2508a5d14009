"""TMA copy atoms as C++ CuTe and the DSL construct them, and their partitions."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, fields

from layouts.algebra.products import tile_to_shape
from layouts.atoms.atom import OPERAND_MODES, AtomOption, CopyAtom, MmaAtom
from layouts.atoms.constructors import build_atom, make_copy_atom
from layouts.atoms.operation_chain import OperationChain, make_1d_layout
from layouts.atoms.registry import ATOMS
from layouts.atoms.tiled_copy import build_tiled_copy
from layouts.atoms.tiled_mma import partition_operand
from layouts.atoms.traits import TemplateArguments
from layouts.core.basis import Basis
from layouts.core.context import Context
from layouts.core.dtypes import DType
from layouts.core.dynamic import to_static_layout
from layouts.core.errors import DslRejectedError, HardwareRuleError, LayoutError
from layouts.core.int_tuple import (
    IntTuple,
    format_tuple,
    get_leaves,
    get_modes,
    prefix_product,
    unflatten,
)
from layouts.core.layout import Layout, concatenate_layouts, make_compact_layout, make_flat_layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import Result, make_info
from layouts.core.tensor import Tensor, get_layout
from layouts.core.tiler import Tiler
from layouts.descriptors.boxes import (
    STAGE_LEAF,
    BoxTiling,
    TileLeaf,
    compute_flat_tile_leaves,
    split_into_boxes,
)
from layouts.descriptors.shared_tile import SharedTile, require_element_width
from layouts.descriptors.tensor_maps import TMA_ELEMENT_WIDTHS
from layouts.descriptors.tma import TmaReport, TmaViolation, check_tma_legality

GROUP = "Descriptors"
EXAMPLE_SMEM = "tile_to_shape(Layout_K_SW128_Atom<half_t>, (128,64))"
EXAMPLE_GMEM = "gmem_ptr[16b](0) o (1000,512):(512,1)"
_EXAMPLE_ATOM = f"make_tma_atom(SM90_TMA_LOAD, {EXAMPLE_GMEM}, {EXAMPLE_SMEM}, (128,64))"
_EXAMPLE_MMA = "SM100_MMA_F16BF16_SS<128,128>"


@dataclass(frozen=True, kw_only=True)
class TmaCopyAtom(CopyAtom):
    """A copy atom with the tensor map and the boxes of its TMA instructions."""

    box_tiling: BoxTiling = field(compare=False)

    noun = "a TMA copy"


def make_tile_coordinates(chain: OperationChain, gmem: Layout, tiler: Tiler) -> Layout:
    """Map an index in the tile `tiler` to a coordinate along each leaf mode of `gmem`."""
    # Make each mode's last extent at least 2: it does not bound a tile, and an extent of 1 loses
    # its stride.
    mode_shapes = (
        unflatten([*get_leaves(mode)[:-1], max(get_leaves(mode)[-1], 2)], mode)
        for mode in get_modes(gmem.shape)
    )
    shape = tuple(mode_shapes) if isinstance(gmem.shape, tuple) else next(mode_shapes)
    strides = unflatten((Basis(1, (leaf_index,)) for leaf_index in range(len(gmem.leaves))), shape)
    coordinates = chain.compose(to_static_layout(Layout(shape, strides)), tiler)
    # A tuple tiler leaves the tensor's remaining modes undivided. They are not part of the tile.
    return (
        concatenate_layouts(coordinates.modes[: len(tiler)])
        if isinstance(tiler, tuple)
        else coordinates
    )


def _compute_tile_leaves(
    chain: OperationChain, tile_coordinates: Layout, smem_layout: Layout
) -> list[TileLeaf]:
    """Split `smem_layout` into leaves that each advance along one leaf of the global tensor.

    Leaves beyond the size of `tile_coordinates` are pipeline stages.
    """
    indexed_leaves = list(
        zip(smem_layout.leaves, prefix_product(get_leaves(smem_layout.shape)), strict=True)
    )
    if tile_coordinates.size not in (
        smem_layout.size,
        *(index_stride for _, index_stride in indexed_leaves),
    ):
        raise LayoutError(
            f"the tile's {tile_coordinates.size} elements do not match one stage of the shared "
            f"layout of shape {format_tuple(smem_layout.extents)}"
        )
    tile_leaves = []
    for (extent, stride), index_stride in indexed_leaves:
        if index_stride >= tile_coordinates.size or extent == 1:
            tile_leaves.append(TileLeaf(extent, stride, STAGE_LEAF, 1))
            continue
        leaf_coordinates = chain.compose(tile_coordinates, Layout(extent, index_stride))
        for leaf_extent, basis in leaf_coordinates.leaves:
            gmem_leaf, gmem_step = (basis.path[0], basis.scale) if basis else (STAGE_LEAF, 1)
            tile_leaves.append(TileLeaf(leaf_extent, stride, gmem_leaf, gmem_step))
            stride *= leaf_extent
    return tile_leaves


def analyze_tma_copy(
    chain: OperationChain,
    gmem: Tensor,
    smem: Tensor,
    dtype: DType,
    tile_coordinates: Layout | None,
    multicast_count: int = 1,
    internal_dtype: DType | None = None,
) -> TmaReport | TmaViolation:
    """Return the TMA report for a copy between `gmem` and `smem`, or the violated rule.

    If `tile_coordinates` is None, the leading modes of `smem` correspond to the modes of `gmem`,
    and its other modes are stages. `internal_dtype` is the tensor map's element type, if it differs
    from `dtype`.
    """
    gmem.require_space("gmem", "the first tensor of a TMA copy")
    smem.require_space("smem", "the second tensor of a TMA copy")
    require_element_width(internal_dtype or dtype, "TMA", TMA_ELEMENT_WIDTHS)
    gmem_layout = gmem.mapping
    if gmem_layout.swizzle or multicast_count < 1:
        raise LayoutError(
            "TMA requires an unswizzled global tensor and a multicast count of at least 1"
        )
    for tensor in (gmem, smem):
        tensor.require_dtype_width(dtype)
    rank = min(gmem_layout.rank, smem.rank)
    if tile_coordinates is None and any(len(mode.leaves) > 1 for mode in gmem_layout.modes[:rank]):
        tile_coordinates = make_tile_coordinates(
            chain, gmem_layout, tuple(map(make_1d_layout, smem.extents[:rank]))
        )
    address = gmem.pointer.address + gmem_layout.integer_offset * dtype.bits // 8

    def compute_leaves(coordinates: Layout, tile: SharedTile) -> list[TileLeaf]:
        """Return the leaves of `tile`. An alternative to `smem` must compose, or is illegal."""
        if tile.unswizzled_layout.shape == smem.mapping.shape:
            return _compute_tile_leaves(chain, coordinates, tile.unswizzled_layout)
        alternative_chain = OperationChain(chain.context)
        with contextlib.suppress(DslRejectedError):
            leaves = _compute_tile_leaves(alternative_chain, coordinates, tile.unswizzled_layout)
            if not alternative_chain.broken_laws:
                return leaves
        raise HardwareRuleError("shape", "the shared layout does not compose with the tile")

    def split_tile(global_layout: Layout, tile: SharedTile) -> BoxTiling:
        tile_leaves = (
            compute_leaves(tile_coordinates, tile)
            if tile_coordinates
            else compute_flat_tile_leaves(tile.unswizzled_layout, rank)
        )
        return split_into_boxes(
            global_layout, tile, tile_leaves, multicast_count, internal_dtype, address
        )

    return check_tma_legality(gmem_layout.strided_part, smem, dtype, split_tile)


def make_tma_coordinates(box_tiling: BoxTiling, shape: IntTuple) -> Layout:
    """Map a coordinate of a tensor of `shape` to one of the tensor map of `box_tiling`."""
    if len(get_leaves(shape)) != len(box_tiling.axes):
        raise LayoutError(
            f"the shape {format_tuple(shape)} is not congruent with the tensor map's "
            f"{format_tuple(box_tiling.gmem.shape)}"
        )
    element_bits, map_element_bits = box_tiling.tile.dtype.bits, box_tiling.tensor_map.dtype.bits
    leaf_layouts = []
    for extent, axis in zip(get_leaves(shape), box_tiling.axes, strict=True):
        if axis is None or (extent == 1 and type(extent) is int):
            leaf_layouts.append(Layout(extent, 0))
            continue
        step_bits = axis.scale * (map_element_bits if axis.dimension else element_bits)
        elements_per_step = max(map_element_bits // step_bits, 1)
        basis = Basis(max(step_bits // map_element_bits, 1), (axis.dimension,))
        # If the map's elements are wider, its coordinate advances once for several tensor elements.
        step_count = type(extent)(-(-extent // elements_per_step))  # a dynamic extent stays dynamic
        leaf_layouts.append(
            make_flat_layout(
                ([(elements_per_step, 0)] if elements_per_step > 1 else []) + [(step_count, basis)]
            )
        )
    shape_and_stride = (
        [getattr(leaf_layout, name) for leaf_layout in leaf_layouts] for name in ("shape", "stride")
    )
    return Layout(
        *(unflatten(flat_values, shape) for flat_values in shape_and_stride),
        offset=(0,) * len(box_tiling.tensor_map.dims),
    )


def _build_tma_atom(
    chain: OperationChain,
    op: AtomOption,
    gmem: Tensor,
    smem: Tensor,
    tile_coordinates: Layout,
    multicast_count: int,
    internal_dtype: DType | None,
    *,
    is_cpp: bool,
) -> TmaCopyAtom:
    """Build the TMA atom `op` for a copy between `gmem` and `smem`.

    Raise HardwareRuleError if TMA cannot perform the copy or, if `is_cpp`, if one mode must be
    split into several boxes, which only the DSL does.
    """
    if op.enum != "Tma" or any(substring in op.member for substring in ("IM2COL", "ER4", "BULK")):
        raise LayoutError(
            f"unsupported op {op.member}: only TMA copies in tiled mode are supported"
        )
    dtype = gmem.pointer.dtype or smem.pointer.dtype
    if dtype is None:
        raise LayoutError(
            "a TMA copy requires an element type; add a pointer such as gmem_ptr[16b](0) to the "
            "global tensor"
        )
    verdict = analyze_tma_copy(
        chain, gmem, smem, dtype, tile_coordinates, multicast_count, internal_dtype
    )
    if isinstance(verdict, TmaViolation):
        raise verdict.to_error()
    if is_cpp and verdict.box_tiling.split_reason:
        raise HardwareRuleError(
            "box", f"C++ CuTe does not split a mode into boxes: {verdict.box_tiling.split_reason}"
        )
    template_arguments = TemplateArguments([verdict.box_tiling.box_size * dtype.bits])
    untyped_atom = chain.unwrap_result(
        build_atom(chain.context, ATOMS[op.member], template_arguments)
    )
    assert isinstance(untyped_atom, CopyAtom)
    atom = chain.unwrap_result(make_copy_atom(chain.context, untyped_atom, dtype))
    atom_fields = {atom_field.name: getattr(atom, atom_field.name) for atom_field in fields(atom)}
    atom_fields["legality_result"] = Result(smem.replace_dtype(dtype), report=verdict)
    return TmaCopyAtom(**atom_fields, box_tiling=verdict.box_tiling)


def _extract_internal_dtype(arguments: tuple[object, ...]) -> tuple[list[object], DType | None]:
    """Split `arguments` into those that are not element types, and the first that is.

    C++ passes the tensor map's element type as a template argument, which a sheet appends last.
    """
    dtypes = [argument for argument in arguments if isinstance(argument, DType)]
    other_arguments = [argument for argument in arguments if not isinstance(argument, DType)]
    return other_arguments, next(iter(dtypes), None)


def _get_size(value: object) -> int:
    """Return the size of `value`, which is a layout, a tensor or a shape."""
    if layout := get_layout(value):
        return layout.size
    if not all(isinstance(leaf, int) for leaf in get_leaves(value)):
        raise LayoutError(f"expected the size of a cluster, not {format_tuple(value)}")
    return make_compact_layout(value).size  # type: ignore[arg-type]


def _to_tiler(value: object) -> Tiler:
    if isinstance(value, tuple):
        return tuple(map(_to_tiler, value))
    return get_layout(value) or make_1d_layout(_get_size(value))


@operation(GROUP, _EXAMPLE_ATOM, PreservedAttributes.NONE)
def make_tma_atom(
    context: Context,
    op: AtomOption,
    gtensor: Tensor,
    slayout: Tensor,
    cta_tiler: Tiler,
    *rest: object,
) -> Result[TmaCopyAtom]:
    """The C++ TMA atom for a tile, with its legality report. `rest` is the multicast size."""
    chain, (cluster, internal_dtype) = OperationChain(context), _extract_internal_dtype(rest)
    tile_coordinates = make_tile_coordinates(chain, gtensor.mapping, cta_tiler)
    multicast_count = _get_size(cluster[0]) if cluster else 1
    return chain.build_result(
        _build_tma_atom(
            chain,
            op,
            gtensor,
            slayout,
            tile_coordinates,
            multicast_count,
            internal_dtype,
            is_cpp=True,
        )
    )


def _sort_indices_by_offset(chain: OperationChain, tile: Layout) -> Layout:
    """Return a layout of the indices of `tile` in the order of their offsets.

    If only a prefix of `tile` is contiguous, its order is repeated up to the size of `tile`.
    """
    inverse = chain.invert(tile.strided_part)
    if inverse.size == tile.size:
        return inverse
    return chain.unwrap_result(
        tile_to_shape(chain.context, concatenate_layouts([inverse]), tile.size)
    )


@operation(
    GROUP, f"make_tma_copy(SM90_TMA_LOAD, {EXAMPLE_GMEM}, {EXAMPLE_SMEM})", PreservedAttributes.NONE
)
def make_tma_copy(
    context: Context, op: AtomOption, gtensor: Tensor, slayout: Tensor, *rest: object
) -> Result[CopyAtom]:
    """The C++ tiled TMA copy, whose threads are the CTAs of a multicast. `rest` is the CTA count,
    or a tiler and the CTA count.
    """
    chain, (arguments, internal_dtype) = OperationChain(context), _extract_internal_dtype(rest)
    tiler = _to_tiler(arguments[0] if len(arguments) > 1 else slayout.extents)
    multicast_count = _get_size(arguments[-1]) if arguments else 1
    tile_coordinates = make_tile_coordinates(chain, gtensor.mapping, tiler)
    atom = _build_tma_atom(
        chain, op, gtensor, slayout, tile_coordinates, multicast_count, internal_dtype, is_cpp=True
    )
    smem_inverse, box_size = chain.invert(slayout.layout.strided_part), atom.box_tiling.box_size
    box = concatenate_layouts([chain.compose(smem_inverse, make_1d_layout(box_size))])
    value_layout = chain.unwrap_result(tile_to_shape(context, box, tile_coordinates.size))
    thread_layout = chain.compose(
        smem_inverse, Layout(multicast_count, box_size // multicast_count * (multicast_count > 1))
    )
    tile = tuple(map(make_1d_layout, tile_coordinates.extents))
    return build_tiled_copy(chain, atom, concatenate_layouts([thread_layout, value_layout]), tile)


def _register_sm90_tma_copy(operand_name: str, axes: tuple[int, int], multicast_mode: int) -> None:
    """Register `make_tma_copy_X_sm90` for X = `operand_name`.

    `axes` are the operand's modes in (M, N, K), and `multicast_mode` is the cluster mode whose CTAs
    share it.
    """

    def make_operand_copy(
        context: Context,
        op: AtomOption,
        gtensor: Tensor,
        slayout: Tensor,
        tile_mnk: IntTuple,
        cluster_mnk: IntTuple,
        unit: DType | None = None,
    ) -> Result[CopyAtom]:
        if len(get_modes(tile_mnk)) != 3 or len(get_modes(cluster_mnk)) != 3:
            raise LayoutError("tile_mnk and cluster_mnk must each have the modes (M, N, K)")
        arguments = (
            tuple(get_modes(tile_mnk)[axis] for axis in axes),
            get_modes(cluster_mnk)[multicast_mode],
        )
        return make_tma_copy(context, op, gtensor, slayout, *arguments, *filter(None, [unit]))

    make_operand_copy.__doc__ = (
        f"`make_tma_copy` for operand {operand_name} of a tile (M, N, K), shared by a cluster."
    )
    operation_name = f"make_tma_copy_{operand_name}_sm90"
    example = (
        f"{operation_name}(SM90_TMA_LOAD, {EXAMPLE_GMEM}, {EXAMPLE_SMEM}, (128,128,64), (1,1,1))"
    )
    operation(GROUP, example, PreservedAttributes.NONE, name=operation_name)(make_operand_copy)


def _attach_coordinates(
    chain: OperationChain, atom: TmaCopyAtom
) -> Result[tuple[TmaCopyAtom, Layout]]:
    """Return `atom` and the TMA coordinate tensor that replaces its global tensor."""
    return chain.build_result(
        (atom, make_tma_coordinates(atom.box_tiling, atom.box_tiling.gmem.shape))
    )


@operation(
    GROUP,
    f"make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), {EXAMPLE_GMEM}, {EXAMPLE_SMEM}, "
    "(128,64))[0]",
    PreservedAttributes.NONE,
)
def make_tiled_tma_atom(
    context: Context,
    op: AtomOption,
    gmem_tensor: Tensor,
    smem_layout: Tensor,
    cta_tiler: Tiler,
    num_multicast: int = 1,
    internal_type: object = None,
) -> Result[tuple[TmaCopyAtom, Layout]]:
    """The DSL's TMA atom, and the coordinate tensor that replaces the global tensor."""
    chain, internal_dtype = OperationChain(context), _extract_internal_dtype((internal_type,))[1]
    tile_coordinates = make_tile_coordinates(chain, gmem_tensor.mapping, cta_tiler)
    atom = _build_tma_atom(
        chain,
        op,
        gmem_tensor,
        smem_layout,
        tile_coordinates,
        num_multicast,
        internal_dtype,
        is_cpp=False,
    )
    return _attach_coordinates(chain, atom)


def _register_mma_tma_atom(operand_name: str, is_cpp: bool) -> None:
    """Register the TMA atom constructor of C++ or the DSL for MMA operand `operand_name`."""

    def make_operand_atom(
        context: Context,
        op: AtomOption,
        gmem_tensor: Tensor,
        smem_layout: Tensor,
        mma_tiler_mnk: IntTuple,
        tiled_mma: MmaAtom,
        cluster_shape_vmnk: object = None,
        internal_type: object = None,
    ) -> Result[object]:
        if len(get_modes(mma_tiler_mnk)) != 3:
            raise LayoutError("mma_tiler_mnk must have the modes (M, N, K)")
        chain = OperationChain(context)
        tiler = _to_tiler(
            tuple(get_modes(mma_tiler_mnk)[axis] for axis in OPERAND_MODES[operand_name])
        )
        tile_coordinates = make_tile_coordinates(chain, gmem_tensor.mapping, tiler)
        _, cta_coordinates = partition_operand(
            chain, tiled_mma, operand_name, tile_coordinates
        ).modes
        multicast_count = 1
        if "MULTICAST" in op.member:
            cluster = get_layout(cluster_shape_vmnk)
            cluster_modes = get_modes(cluster.shape if cluster else cluster_shape_vmnk)
            if len(cluster_modes) != 4:
                raise LayoutError(
                    "a multicast requires cluster_shape_vmnk, with the modes (V, M, N, K)"
                )
            multicast_count = _get_size(cluster_modes[2 if operand_name == "A" else 1])
        atom = _build_tma_atom(
            chain,
            op,
            gmem_tensor,
            smem_layout,
            cta_coordinates,
            multicast_count,
            _extract_internal_dtype((internal_type,))[1],
            is_cpp=is_cpp,
        )
        return chain.build_result(atom) if is_cpp else _attach_coordinates(chain, atom)

    operation_name = (
        f"make_tma_atom_{operand_name}_sm100" if is_cpp else f"make_tiled_tma_atom_{operand_name}"
    )
    base_operation = "make_tma_atom" if is_cpp else "make_tiled_tma_atom"
    make_operand_atom.__doc__ = (
        f"`{base_operation}` for one CTA's partition of operand {operand_name} of an MMA."
    )
    smem = "tile_to_mma_shape(Layout_K_SW128_Atom<half_t>, ((128,16),1,4))"
    example = (
        f"{operation_name}(SM90_TMA_LOAD, {EXAMPLE_GMEM}, {smem}, (128,128,64), "
        f"{_EXAMPLE_MMA}){'' if is_cpp else '[0]'}"
    )
    operation(GROUP, example, PreservedAttributes.NONE, name=operation_name)(make_operand_atom)


for _operand_name, _multicast_mode in (("A", 1), ("B", 0)):
    _register_sm90_tma_copy(_operand_name, OPERAND_MODES[_operand_name], _multicast_mode)
    _register_mma_tma_atom(_operand_name, is_cpp=True)
    _register_mma_tma_atom(_operand_name, is_cpp=False)


@operation(GROUP, f"{_EXAMPLE_ATOM}.get_tma_tensor((1000,512))", PreservedAttributes.NONE)
def get_tma_tensor(tma: TmaCopyAtom, shape: IntTuple) -> Result[Layout]:
    """The tensor of tensor-map coordinates that replaces a TMA copy's global tensor."""
    return Result(make_tma_coordinates(tma.box_tiling, shape))


@operation(
    GROUP,
    f"tma_partition({_EXAMPLE_ATOM}, group_modes({EXAMPLE_SMEM}, 0, 2), ((128,64),8))[1]",
    PreservedAttributes.NONE,
)
def tma_partition(
    context: Context, atom: TmaCopyAtom, *given: object, dsl: int = 0
) -> Result[tuple[object, ...]]:
    """A shared and a global tensor, with the first mode regrouped as (box, box index). A CTA
    coordinate and a CTA layout may precede them. C++ returns (global, shared), and
    `cpasync.tma_partition` returns (shared, global).
    """
    chain, box_size, multicast_offset = OperationChain(context), atom.box_tiling.box_size, 0
    if len(given) > 3:
        cta_coordinate, cluster, *tensor_arguments = given
        cta_layout, given = get_layout(cluster), tuple(tensor_arguments)
        if cta_layout is None or not all(
            isinstance(component, int) for component in get_modes(cta_coordinate)
        ):
            raise LayoutError("tma_partition takes a CTA coordinate, then a CTA layout")
        multicast_offset = cta_layout(*get_modes(cta_coordinate)) * (box_size // cta_layout.cosize)
    tensors = [
        argument if get_layout(argument) else make_compact_layout(argument)  # type: ignore[arg-type]
        for argument in given
    ]
    layouts = [layout for layout in map(get_layout, tensors) if layout]
    if len(layouts) < 2 or len({layout.extents[0] for layout in layouts}) > 1:
        raise LayoutError(
            "tma_partition needs a shared tensor and a global one whose first modes are the same "
            "tile; group_modes(tensor, 0, 2) groups a tile into one mode"
        )
    box_order = chain.divide(
        "logical", _sort_indices_by_offset(chain, layouts[0].modes[0]), make_1d_layout(box_size)
    )
    partitions = []
    for tensor, layout in zip(tensors, layouts, strict=True):
        box_mode = chain.coalesce(chain.compose(layout.modes[0], box_order), (1, 1))
        partition = layout.replace_modes(concatenate_layouts([box_mode, *layout.modes[1:]]))
        partition = (
            partition.add_offset(box_mode(multicast_offset)) if multicast_offset else partition
        )
        partitions.append(
            tensor.replace_mapping(partition) if isinstance(tensor, Tensor) else partition
        )
    order_text = "(shared, global), as in the DSL" if dsl else "(global, shared), as in C++"
    return chain.build_result(
        tuple(partitions if dsl else [*partitions[1:], partitions[0]]),
        make_info(f"tma_partition returns {order_text}"),
    )
