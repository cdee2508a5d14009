"""Construction of layouts, swizzles and tensors from their components."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from layouts.algebra.byte_swizzles import (
    annotate_byte_swizzle,
    describe_element_swizzle,
    make_ambiguity_notes,
    move_swizzle_to_pointer,
)
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.import_lock import IMPORT_LOCK
from layouts.core.int_tuple import IntTuple, NonShapeTuple, format_tuple, get_leaves
from layouts.core.layout import Layout, make_compact_layout
from layouts.core.operation import OPERATIONS, PreservedAttributes, operation
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_info
from layouts.core.swizzle import Swizzle
from layouts.core.table import Table
from layouts.core.tensor import LayoutWrapper, Tensor, get_layout
from layouts.sheets.value_types import (
    build_strided_layout,
    to_int_tuple,
    to_layout,
    to_tensor,
    to_tiler,
)

GROUP = "Make"
MAJOR_ORDER_NAMES = {
    "LayoutLeft": "LayoutLeft",
    "GenColMajor": "LayoutLeft",
    "LayoutRight": "LayoutRight",
    "GenRowMajor": "LayoutRight",
}


@operation(GROUP, "make_layout((4,8), stride=(8,1))", PreservedAttributes.NONE)
def make_layout(
    context: Context, shape: object, stride: object = None, *more: object
) -> Result[Layout]:
    """The layout shape:stride (column-major by default), or a concatenation of layouts."""
    if any(map(get_layout, get_leaves(shape))):
        if isinstance(stride, NonShapeTuple):
            raise LayoutError(
                "make_layout takes a shape with a stride, not a layout; pass shape(layout)"
            )
        with IMPORT_LOCK:
            from layouts.algebra.modes import make_layout_from_modes

        arguments = (shape, *([] if stride is None else [stride]), *more)
        mode_layouts = shape if isinstance(shape, tuple) and stride is None else arguments
        return make_layout_from_modes(context, [to_layout(mode) for mode in mode_layouts])
    if more:
        raise LayoutError("make_layout takes a shape and a stride, or several layouts")
    if stride is None or stride in ("LayoutLeft", "LayoutRight"):
        return Result(make_compact_layout(to_int_tuple(shape), row_major=stride == "LayoutRight"))
    return Result(build_strided_layout(shape, stride))


@operation(GROUP, "make_swizzle(3, 3, 3)", PreservedAttributes.NONE)
def make_swizzle(b: int, m: int, s: int) -> Result[Swizzle]:
    """`Sw<B,M,S>`: XORs B bits into the bits S positions lower. The M lowest are unchanged."""
    identity = make_info("Sw<0,M,S> is the identity; the DSL also prints it for an illegal swizzle")
    return Result(Swizzle(int(b), int(m), int(s)), () if b else (identity,))


@operation(
    GROUP, "make_composed_layout(make_swizzle(3,3,3), 0, (8,64):(64,1))", PreservedAttributes.ALL
)
def make_composed_layout(
    context: Context, inner: Result[object], offset: Result[object], outer: Result[object]
) -> Result[object]:
    """`inner o offset o outer`, which maps a coordinate c to inner(offset + outer(c))."""
    return compose_chain(context, [inner, offset, outer])


def compose_chain(
    context: Context, operands: Sequence[Result[object]], *, is_element_swizzle: bool = False
) -> Result[object]:
    """Evaluate the chain `a o b o ... o layout` of `operands`, from right to left.

    `is_element_swizzle` suppresses the note that a swizzle might be meant in bytes.
    """
    *left_operands, result = operands
    if isinstance(result.value, Swizzle | Pointer):
        raise LayoutError(f"{result.value} needs a layout on its right, as in Sw<3,3,3> o 8:1")
    follows_pointer_flag = False
    for left in reversed(left_operands):
        value, right = left.value, result.value
        composed: Result[object]
        if isinstance(value, Swizzle) and follows_pointer_flag and isinstance(right, Tensor):
            composed = move_swizzle_to_pointer(right.mapping.apply_swizzle(value), right.pointer)
        elif isinstance(value, Swizzle):
            ambiguity_notes = () if is_element_swizzle else make_ambiguity_notes(value)
            composed = Result(
                _replace_layout(right, to_layout(right).apply_swizzle(value)), ambiguity_notes
            )
        elif isinstance(value, Pointer):
            composed, result = _attach_pointer(value, to_tensor(right)), result.clear_ambiguity()
        elif isinstance(value, int) or _is_coordinate_origin(value, right):
            composed = Result(
                _replace_layout(right, to_layout(right).add_outer_offset(to_int_tuple(value)))
            )
        else:
            composed = _compose_layouts(context, value, right)
        follows_pointer_flag = isinstance(value, Pointer) and value.is_placeholder
        result = replace(composed, notes=(*left.notes, *result.notes)).add_notes(*composed.notes)
    return result


def _replace_layout(value: object, layout: Layout) -> Table:
    """Return `value` with its mapping replaced by `layout`, or `layout` if `value` wraps none."""
    return value.replace_mapping(layout) if isinstance(value, LayoutWrapper) else layout


def _is_coordinate_origin(left: object, right: object) -> bool:
    """Return whether `left` is a tuple that offsets the coordinate-valued layout `right`."""
    layout = get_layout(right)
    return isinstance(left, tuple) and layout is not None and isinstance(layout.offset, tuple)


def _compose_layouts(context: Context, left: object, right: object) -> Result[object]:
    with IMPORT_LOCK:
        from layouts.algebra.composition import composition

    result = composition(context, to_layout(left), to_tiler(right)).attribute_laws("composition")
    return OPERATIONS["composition"].restore_attributes(result, left)


def _attach_pointer(pointer: Pointer, right: Tensor) -> Result[Tensor]:
    """Return the tensor `right` with `pointer`, which inherits the old pointer's type and swizzle.

    Raise `LayoutError` if their element widths or swizzles conflict.
    """
    old_pointer = right.pointer
    if pointer.dtype and old_pointer.dtype and pointer.dtype.bits != old_pointer.dtype.bits:
        raise LayoutError(
            f"the layout has {old_pointer.dtype.bits}-bit elements, but the pointer has "
            f"{pointer.dtype.bits}-bit elements; convert the layout with recast_layout"
        )
    pointer = replace(pointer, dtype=pointer.dtype or old_pointer.dtype)
    if old_pointer.swizzle and pointer.swizzle not in (None, old_pointer.swizzle):
        raise LayoutError(
            f"a tensor has at most one swizzle, but the pointer has {pointer.swizzle} and the "
            f"layout {old_pointer.swizzle}"
        )
    if old_pointer.swizzle:
        # Such a layout requires memory that is aligned to the swizzle's period.
        align = pointer.align or 1 << old_pointer.swizzle.bit_span
        return annotate_byte_swizzle(
            Tensor(replace(pointer, swizzle=old_pointer.swizzle, align=align), right.layout)
        )
    if pointer.swizzle:
        return annotate_byte_swizzle(Tensor(pointer, right.layout))
    swizzle, dtype = right.layout.swizzle, pointer.dtype
    return Result(
        Tensor(pointer, right.layout),
        (describe_element_swizzle(swizzle, dtype),) if swizzle and dtype else (),
    )


def make_counting_tensor(
    context: Context, start: IntTuple, layout: Result[object]
) -> Result[object]:
    """Return `layout` with the integer or coordinate `start` added to every value."""
    if isinstance(start, tuple) and not isinstance(to_layout(layout.value).offset, tuple):
        raise LayoutError(f"the origin {format_tuple(start)} needs a layout with basis strides")
    return compose_chain(context, [Result(start), layout])
