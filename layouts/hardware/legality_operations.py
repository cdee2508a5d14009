"""Sheet operations that check a layout against TMA, wgmma and memory-capacity rules."""

from __future__ import annotations

from dataclasses import replace

from layouts.atoms.operation_chain import OperationChain
from layouts.atoms.tma_atoms import EXAMPLE_SMEM, analyze_tma_copy, make_tile_coordinates
from layouts.core.context import Context
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.int_tuple import IntTuple, UInt64, format_tuple, get_modes
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.result import Result, make_info, make_warning
from layouts.core.table import Table
from layouts.core.tensor import Tensor, make_placeholder_tensor
from layouts.core.tiler import Tiler
from layouts.descriptors.matrix_descriptor import (
    MMA_ELEMENT_WIDTHS,
    MMA_K_BITS,
    MatrixDescriptor,
    get_mma_unit,
    parse_major_mode,
    require_legal_major,
)
from layouts.descriptors.shared_tile import NO_SWIZZLE, SWIZZLE_MODES, require_element_width
from layouts.descriptors.tensor_maps import TMA_ELEMENT_WIDTHS, TensorMap
from layouts.descriptors.tma import TensorMapReport, TmaReport
from layouts.descriptors.verdicts import NOT_MEASURED_NOTE
from layouts.descriptors.wgmma import MAX_DESCRIPTOR_ROWS, check_wgmma_legality
from layouts.formulas.dense_table import make_dense_table
from layouts.hardware.shared_capacity import check_shared_usage, compute_shared_bytes
from layouts.hardware.tmem import check_tmem_legality

GROUP = "Memory"


@operation(GROUP, f"tma((1000,512):(512,1), {EXAMPLE_SMEM}, f16)", PreservedAttributes.NONE)
def tma(
    context: Context,
    gmem: Tensor,
    smem: Tensor,
    dtype: DType,
    tile: Tiler | None = None,
    multicast: int = 1,
    internal_type: DType | None = None,
) -> Result[Tensor]:
    """The tensor map that copies a tile of `gmem` to `smem`, or the violated rule. `tile`
    defaults to the shape of `smem`; further modes of `smem` are stages.
    """
    chain = OperationChain(context)
    tile_coordinates = tile and make_tile_coordinates(chain, gmem.mapping, tile)
    verdict = analyze_tma_copy(
        chain, gmem, smem, dtype, tile_coordinates or None, multicast, internal_type
    )
    notes = []
    if isinstance(verdict, TmaReport) and verdict.box_tiling.split_reason:
        notes.append(
            make_warning(
                "the DSL splits the tile into boxes, but C++ CuTe rejects it: "
                f"{verdict.box_tiling.split_reason}"
            )
        )
    if tile is None and min(gmem.rank, smem.rank) > 2 and smem.extents[2] > 1:
        notes.append(
            make_warning(
                "mode 2 is treated as a tile dimension; if it indexes stages, pass "
                f"tile={format_tuple(smem.extents[:2])}"
            )
        )
    return replace(chain.build_result(smem.replace_dtype(dtype), *notes), report=verdict)


def _require_flat_integers(name: str, value: object) -> tuple[int, ...]:
    """Return `value` as a flat tuple of integers, or raise LayoutError for argument `name`."""
    if not all(isinstance(mode, int) for mode in get_modes(value)):
        raise LayoutError(f"{name} must be a flat tuple of integers, not {format_tuple(value)}")
    return tuple(map(int, get_modes(value)))


@operation(
    GROUP,
    "tensor_map(f16, dims=(100,20), strides=(256,), box=(64,16), swizzle=128)",
    PreservedAttributes.NONE,
)
def tensor_map(
    dtype: DType,
    dims: object,
    strides: object = (),
    box: object = (),
    swizzle: int | str = 0,
    element_strides: object = None,
    address: int = 0,
    at: int = 0,
) -> Result[Tensor]:
    """The shared-memory layout of a cuTensorMapEncodeTiled box, or the argument that is rejected.
    Dimensions are innermost first; `strides` is in bytes from dimension 1; `at` is the shared
    address.
    """
    require_element_width(dtype, "TMA", TMA_ELEMENT_WIDTHS)
    swizzle_mode = SWIZZLE_MODES.get(f"{swizzle}B" if isinstance(swizzle, int) else swizzle)
    if swizzle and swizzle_mode is None:
        raise HardwareRuleError(
            "swizzle", f'swizzle must be 0, 32, 64, 128 or "128B_ATOM_32B", not {swizzle}'
        )
    extents = _require_flat_integers("dims", dims)
    traversal_strides = (1,) * len(extents) if element_strides is None else element_strides
    encoded_map = TensorMap(
        dtype,
        extents,
        _require_flat_integers("strides", strides),
        _require_flat_integers("box", box),
        swizzle_mode or NO_SWIZZLE,
        _require_flat_integers("element_strides", traversal_strides),
        address,
    )
    return Result(
        make_placeholder_tensor(encoded_map.make_box_layout(at), dtype),
        report=TensorMapReport(encoded_map),
    )


@operation(GROUP, f"wgmma({EXAMPLE_SMEM}, f16)", PreservedAttributes.NONE)
def wgmma(
    smem: Tensor,
    dtype: DType,
    major: str | None = None,
    rows: int | None = None,
    arch: str = "sm_90",
) -> Result[Tensor]:
    """The descriptors that read an operand (M or N, K, stages), or the violated rule. `rows` is
    one instruction's M or N. `arch="sm_100"` selects tcgen05.
    """
    smem.require_space("smem", "wgmma")
    smem.require_dtype_width(dtype)
    verdict = check_wgmma_legality(
        smem, dtype, get_mma_unit(arch), parse_major_mode(major) if major else None, rows, arch
    )
    return Result(smem.replace_dtype(dtype), report=verdict)


@operation(
    GROUP, 'wgmma_layout(0x4000004000010000, f16, (64,16), major="K")', PreservedAttributes.NONE
)
def wgmma_layout(
    descriptor: int | UInt64, dtype: DType, shape: IntTuple, major: str = "K"
) -> Result[Table]:
    """The map from (m, k) to the shared offset that a wgmma or tcgen05 descriptor reads."""
    decoded = MatrixDescriptor.from_bits(UInt64.from_int(descriptor).bits)
    major_mode = parse_major_mode(major)
    require_element_width(dtype, decoded.unit, MMA_ELEMENT_WIDTHS[decoded.unit])
    require_legal_major(decoded.unit, major_mode, decoded.swizzle_mode, dtype)
    extents, max_k = _require_flat_integers("shape", shape), MMA_K_BITS // dtype.bits
    if len(extents) != 2 or not (0 < extents[0] <= MAX_DESCRIPTOR_ROWS and 0 < extents[1] <= max_k):
        raise LayoutError(
            f"one descriptor reads at most ({MAX_DESCRIPTOR_ROWS},{max_k}) of {dtype}, not "
            f"{format_tuple(shape)}"
        )
    row_count, k = extents
    layout = decoded.make_layout(dtype, (row_count, k), major_mode)
    fields_text = f"start {decoded.start_address}, LBO {decoded.lbo}, SBO {decoded.sbo} bytes"
    notes = [
        make_info(f"{decoded.unit}: {fields_text}, {decoded.swizzle_mode.description}"),
        *([make_info(NOT_MEASURED_NOTE)] if decoded.unit == "tcgen05" else []),
    ]
    if layout.extents == extents:
        return Result(make_placeholder_tensor(layout, dtype), tuple(notes))
    return Result(make_dense_table(layout.table(range(row_count), range(k))), tuple(notes))


@operation(GROUP, "tmem((128,96):(65536,1), f32)", PreservedAttributes.NONE)
def tmem(tensor: Tensor, dtype: DType | None = None, arch: str = "sm_100") -> Result[Tensor]:
    """A tensor in tensor memory: the columns to allocate, and the warps that access its lanes."""
    tensor.require_space("tmem", "tmem")
    dtype = dtype or tensor.pointer.dtype
    if dtype is None:
        raise LayoutError("pass the element type, as in tmem(layout, f32)")
    tensor.require_dtype_width(dtype)
    tmem_tensor = Tensor(replace(tensor.pointer, dtype=dtype, space="tmem"), tensor.layout)
    return Result(tmem_tensor, report=check_tmem_legality(tmem_tensor, dtype, arch))


@operation(GROUP, 'smem_usage(f16, (128,64,3), (256,64,3), arch="sm_80")', PreservedAttributes.NONE)
def smem_usage(
    dtype: DType, *tiles: Tensor, arch: str = "sm_90", extra_bytes: int = 0
) -> Result[int]:
    """The bytes of shared memory that tiles occupy, and whether a block on `arch` has that many.
    `extra_bytes` is for other allocations, such as mbarriers.
    """
    if not tiles or extra_bytes < 0:
        raise LayoutError("smem_usage requires at least one tile, and extra_bytes of 0 or more")
    for tile in tiles:
        tile.require_space("smem", "smem_usage")
        tile.require_dtype_width(dtype)
        tile.mapping.require_offsets()
    byte_count = compute_shared_bytes([tile.mapping for tile in tiles], dtype) + extra_bytes
    return Result(byte_count, report=check_shared_usage(byte_count, arch))
