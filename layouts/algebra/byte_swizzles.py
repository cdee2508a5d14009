"""Byte and element swizzles: a pointer's swizzle acts on bytes, a layout's on elements."""

from __future__ import annotations

from dataclasses import replace

from layouts.core.dtypes import DType
from layouts.core.dynamic import copy_dynamic_flags
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import unflatten
from layouts.core.layout import Layout
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.pointer import Pointer
from layouts.core.result import Note, Remark, Result, make_info, make_warning
from layouts.core.swizzle import HARDWARE_SWIZZLES, Swizzle
from layouts.core.tensor import Tensor, make_placeholder_tensor

GROUP = "Make"


def move_swizzle_to_pointer(layout: Layout, pointer: Pointer) -> Result[Tensor]:
    """Return a tensor in which `pointer` applies the swizzle of `layout` to byte addresses."""
    unswizzled = replace(layout, swizzle=None)
    return annotate_byte_swizzle(Tensor(replace(pointer, swizzle=layout.swizzle), unswizzled))


def annotate_byte_swizzle(tensor: Tensor) -> Result[Tensor]:
    """Return `tensor` with notes on its byte swizzle's effect and the pointer's alignment."""
    pointer = tensor.pointer
    if pointer.swizzle is None:
        return Result(tensor)
    notes = [
        make_info(
            f"{pointer.swizzle} acts on byte addresses; on {pointer.require_dtype().bits}-bit "
            f"elements it equals {tensor.mapping.swizzle}, and the table shows element offsets"
        )
    ]
    period = 1 << pointer.swizzle.bit_span
    if misalignment := pointer.get_address_modulo(period):
        notes.append(
            make_warning(
                f"the pointer is misaligned by {misalignment} bytes from the swizzle's period of "
                f"{period} bytes, which shifts the pattern; offsets are relative to the pointer"
            )
        )
    elif misalignment is None and not pointer.is_placeholder:
        message = f"the pointer's address is unknown, and is assumed to be {period}-byte aligned"
        notes.append(make_warning(message))
    return Result(tensor, tuple(notes))


def describe_element_swizzle(swizzle: Swizzle, dtype: DType) -> Note:
    """Return a note that `swizzle` acts on `dtype` elements, with any byte equivalent."""
    message = f"{swizzle} is in the layout, so it acts on {dtype.bits}-bit elements"
    try:
        return make_info(f"{message}; on bytes it equals {swizzle.recast_width(dtype.bits, 8)}")
    except LayoutError:
        return make_info(message)


def make_ambiguity_notes(swizzle: Swizzle) -> tuple[Note, ...]:
    """Return a warning if `swizzle`, written without a pointer, is a hardware byte swizzle."""
    if swizzle not in HARDWARE_SWIZZLES:
        return ()
    message = (
        f"{swizzle} is applied to element offsets, but it matches a hardware swizzle of byte "
        f"addresses ({swizzle.recast_width(8, 16)} on 16-bit elements); to apply it to bytes, "
        "write as_bytes(layout, f16) with the element type, or pass --bytes f16"
    )
    return (Remark("ambiguous", message),)


@operation(
    GROUP,
    "as_bytes(S<3,4,3> o 0 o (8,64):(64,1), f16)",
    PreservedAttributes.NONE,
    resolves_ambiguity=True,
)
def as_bytes(layout: Tensor, dtype: DType) -> Result[Tensor]:
    """Applies the layout's swizzle to byte addresses, and returns the element offsets."""
    if layout.mapping.swizzle is None:
        raise LayoutError(f"as_bytes requires a swizzled layout, not {layout.mapping.text}")
    if current_dtype := layout.pointer.dtype:
        raise LayoutError(f"the swizzle is already in {current_dtype.bits}-bit elements")
    if layout.layout.base:
        raise LayoutError(
            "an offset cannot be added after a byte swizzle; add "
            f"{layout.layout.base} to the pointer"
        )
    return move_swizzle_to_pointer(layout.layout, replace(layout.pointer, dtype=dtype))


@operation(GROUP, "from_bytes((4,8):(16,2), f16)", PreservedAttributes.NONE)
def from_bytes(layout: Tensor, dtype: DType) -> Result[Tensor]:
    """Converts strides in bytes, such as NumPy's, to strides in elements."""
    if current_dtype := layout.pointer.dtype:
        raise LayoutError(f"the strides are already in {current_dtype.bits}-bit elements")
    byte_layout = layout.mapping
    if byte_layout != byte_layout.strided_part or byte_layout.integer_offset:
        raise LayoutError("from_bytes requires a shape:stride with no swizzle or offset")
    for _, stride in byte_layout.leaves:
        if stride * 8 % dtype.bits:
            raise LayoutError(f"a stride of {stride} bytes is not a multiple of sizeof({dtype})")
    strides = unflatten(
        (stride * 8 // dtype.bits for _, stride in byte_layout.leaves), byte_layout.shape
    )
    note = make_info(f"the strides were converted from bytes to {dtype} elements")
    return Result(
        make_placeholder_tensor(
            copy_dynamic_flags(Layout(byte_layout.shape, strides), byte_layout), dtype
        ),
        (note,),
    )


@operation(
    GROUP,
    "as_position_independent_swizzle_tensor(Layout_K_SW128_Atom<half_t>)",
    PreservedAttributes.NONE,
)
def as_position_independent_swizzle_tensor(tensor: Tensor) -> Result[Tensor]:
    """Moves a swizzle from the pointer into the layout, where it acts on elements."""
    tensor.require_space("smem", "as_position_independent_swizzle_tensor")
    pointer = tensor.pointer
    if pointer.swizzle and (
        misalignment := pointer.get_address_modulo(1 << pointer.swizzle.bit_span)
    ):
        raise LayoutError(
            "the pointer must be aligned to its swizzle's period, but is misaligned by "
            f"{misalignment} bytes"
        )
    return Result(Tensor(replace(pointer, swizzle=None), tensor.mapping, tensor.thread_slice))


@operation(
    GROUP,
    "get_nonswizzle_portion(Sw<3,3,3> o (8,64):(64,1))",
    PreservedAttributes.NONE,
    resolves_ambiguity=True,
)
def get_nonswizzle_portion(layout: Layout) -> Result[Layout]:
    """The shape and stride of a layout, without its swizzle."""
    return Result(layout.strided_part)


@operation(
    GROUP,
    "get_swizzle_portion(Sw<3,3,3> o (8,64):(64,1))",
    PreservedAttributes.NONE,
    resolves_ambiguity=True,
)
def get_swizzle_portion(layout: Tensor) -> Result[Swizzle]:
    """The swizzle of the pointer or of the layout, or the identity if neither has one."""
    return Result(layout.pointer.swizzle or layout.layout.swizzle or Swizzle(0, 4, 3))
