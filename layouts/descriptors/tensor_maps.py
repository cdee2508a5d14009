"""TMA tensor maps: the driver's constraints, and the shared-memory layout of a box."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from layouts.core.dtypes import DTYPES, DType
from layouts.core.errors import HardwareRuleError
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor
from layouts.core.tensor_map_enums import PADDED_DTYPE_CODES, TENSOR_MAP_DTYPES, TENSOR_MAP_SWIZZLES
from layouts.descriptors.shared_tile import CHUNK_BYTES, SWIZZLE_MODES, SwizzleMode

MAX_TENSOR_MAP_RANK = 5
MAX_BOX_EXTENT = 256
BOX_ALIGNMENT = 128  # of a box in shared memory, in bytes
TMA_ELEMENT_WIDTHS = (4, 8, 16, 32, 64)
_MAX_BOX_BYTES = 228 * 1024
_DATA_TYPES = {
    "f16": "FLOAT16",
    "bf16": "BFLOAT16",
    "f32": "FLOAT32",
    "tf32": "TFLOAT32",
    "f64": "FLOAT64",
    "i32": "INT32",
    "i64": "INT64",
}


@dataclass(frozen=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, innermost dimension first.

    The constructor raises HardwareRuleError if the driver would reject them. `strides` is in bytes
    and starts at dimension 1. `address` is the tensor's global address. If `is_padded`, each group
    of 16 elements of 4 or 6 bits is stored at the start of a 16-byte chunk.
    """

    dtype: DType
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_mode: SwizzleMode
    element_strides: tuple[int, ...]
    address: int = 0
    is_padded: bool = False

    def __post_init__(self) -> None:
        for argument, reason in self._iter_violations():
            raise HardwareRuleError(
                argument, f"cuTensorMapEncodeTiled rejects {argument}: {reason}"
            )

    @property
    def row_bytes(self) -> int:
        """The size of one box row in shared memory."""
        return self.box[0] if self.is_padded else self.box[0] * self.dtype.bits // 8

    def _iter_violations(self) -> Iterator[tuple[str, str]]:
        """Yield (argument, reason) for each violated constraint, with the driver API's names."""
        rank = len(self.dims)
        if not 1 <= rank <= MAX_TENSOR_MAP_RANK:
            yield "tensorRank", f"{rank} is outside the range 1 to {MAX_TENSOR_MAP_RANK}"
        if self.address % CHUNK_BYTES or self.address < 0:
            yield "globalAddress", f"{self.address:#x} is not a multiple of {CHUNK_BYTES} bytes"
        for argument, values, expected_count, minimum, maximum in (
            ("globalDim", self.dims, rank, 1, 1 << 32),
            ("globalStrides", self.strides, rank - 1, 0, (1 << 40) - 1),
            ("boxDim", self.box, rank, 1, MAX_BOX_EXTENT),
            ("elementStrides", self.element_strides, rank, 1, 8),
        ):
            if len(values) != expected_count:
                yield argument, f"rank {rank} requires {expected_count} entries, not {len(values)}"
            for index, value in enumerate(values):
                if not minimum <= value <= maximum:
                    yield (
                        f"{argument}[{index}]",
                        f"{value} is outside the range {minimum} to {maximum:,}",
                    )
        if self.dtype.bits == 4 and self.dims[0] % 2:
            yield "globalDim[0]", f"4-bit elements require an even extent, not {self.dims[0]}"
        for index, stride in enumerate(self.strides):
            if stride % CHUNK_BYTES:
                yield (
                    f"globalStrides[{index}]",
                    f"{stride} bytes is not a multiple of {CHUNK_BYTES}",
                )
        row_text = (
            f"a row of {self.box[0]} x {self.dtype} is {self.box[0] * self.dtype.bits / 8:g} bytes"
        )
        if self.box[0] * self.dtype.bits % (8 * CHUNK_BYTES):
            yield "boxDim[0]", f"{row_text}, which is not a multiple of {CHUNK_BYTES}"
        if self.swizzle_mode.byte_swizzle and self.row_bytes > self.swizzle_mode.row_bytes:
            yield "boxDim[0]", f"{row_text}, which is wider than {self.swizzle_mode.description}"
        copied_extents = (
            extent // step for extent, step in zip(self.box, self.element_strides, strict=True)
        )
        if (box_bytes := math.prod(copied_extents) * self.dtype.bits // 8) > _MAX_BOX_BYTES:
            yield "boxDim", f"the box has {box_bytes:,} bytes, and the limit is {_MAX_BOX_BYTES:,}"

    @property
    def copied_extents(self) -> tuple[int, ...]:
        """The number of elements that are copied along each dimension."""
        return tuple(
            -(-extent // step)
            for extent, step in zip(self.box, self.traversal_strides, strict=True)
        )

    @property
    def traversal_strides(self) -> tuple[int, ...]:
        """The effective `element_strides`: the hardware ignores that of dimension 0."""
        return (1, *self.element_strides[1:])

    @property
    def transaction_bytes(self) -> int:
        """The bytes that one instruction counts on its mbarrier, with out-of-bounds fill."""
        return math.prod(self.copied_extents) * self.dtype.bits // 8

    @property
    def global_tensor(self) -> Tensor:
        """The global tensor that the map describes, outermost dimension first."""
        strides = (1, *(byte_stride * 8 // self.dtype.bits for byte_stride in self.strides))
        return Tensor(Pointer(self.dtype, "gmem"), Layout(self.dims[::-1], strides[::-1]))

    def make_box_layout(self, shared_address: int) -> Layout:
        """Map a coordinate in a box copied to `shared_address` to its shared element offset."""
        if shared_address % BOX_ALIGNMENT or shared_address < 0:
            raise HardwareRuleError(
                "destination",
                f"a box's shared address must be a multiple of {BOX_ALIGNMENT} bytes, not "
                f"{shared_address}",
            )
        # A row that is narrower than the swizzle still occupies the swizzle's full width.
        row_pitch = (
            self.swizzle_mode.row_bytes * 8 // self.dtype.bits
            if self.swizzle_mode.byte_swizzle
            else self.copied_extents[0]
        )
        strides = (
            1,
            *(
                row_pitch * math.prod(self.copied_extents[1:dimension])
                for dimension in range(1, len(self.copied_extents))
            ),
        )
        swizzle = self.swizzle_mode.to_element_swizzle(self.dtype)
        return Layout(
            self.copied_extents,
            strides,
            offset=shared_address * 8 // self.dtype.bits,
            swizzle=swizzle,
        )

    def generate_code(self) -> str:
        """Return C++ code that encodes this tensor map as `map`, for the tensor at `address`."""
        fallback_type = "16U4_ALIGN8B" if self.dtype.bits == 4 else f"UINT{self.dtype.bits}"
        arrays = (
            ("cuuint64_t dims", self.dims),
            ("cuuint64_t strides", self.strides or (0,)),  # C++ has no empty array
            ("cuuint32_t box", self.box),
            ("cuuint32_t element_strides", self.element_strides),
        )
        data_type = f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES.get(self.dtype.name, fallback_type)}"
        return "\n".join(
            [
                *(
                    f"const {declaration}[] = {{{', '.join(map(str, values))}}};"
                    for declaration, values in arrays
                ),
                "CUtensorMap map;",
                "CUresult status = cuTensorMapEncodeTiled(",
                f"    &map, {data_type}, {len(self.dims)}, address,",
                "    dims, strides, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,",
                f"    CU_TENSOR_MAP_SWIZZLE_{self.swizzle_mode.name.upper()}, "
                "CU_TENSOR_MAP_L2_PROMOTION_L2_128B,",
                "    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);",
            ]
        )


def from_driver_arguments(
    data_type: int,
    address: int,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int],
    interleave: int,
    swizzle: int,
) -> TensorMap | None:
    """Build a tensor map from the arguments of cuTensorMapEncodeTiled.

    Return None if `interleave`, `data_type` or `swizzle` has a value that is not modelled.
    """
    if interleave or data_type >= len(TENSOR_MAP_DTYPES) or swizzle >= len(TENSOR_MAP_SWIZZLES):
        return None
    return TensorMap(
        DTYPES[TENSOR_MAP_DTYPES[data_type]],
        tuple(dims),
        tuple(strides),
        tuple(box),
        SWIZZLE_MODES[TENSOR_MAP_SWIZZLES[swizzle]],
        tuple(element_strides),
        address,
        is_padded=data_type in PADDED_DTYPE_CODES,
    )
