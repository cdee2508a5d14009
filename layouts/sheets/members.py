"""Member access and arithmetic operators on sheet values."""

from __future__ import annotations

import re
from dataclasses import replace

from layouts.atoms.atom import Atom
from layouts.core.basis import Basis
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, UInt64, mark_non_shape
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_info
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor, ThreadValueLayout, get_dtype
from layouts.formulas.formula import Term, make_binary_term
from layouts.sheets.value_types import RationalStride, to_int, to_tensor, unwrap_singleton


def get_member(owner: Result[object], name: str) -> Result[object]:
    """Return the member `name` of `owner`, an atom, a layout or a tensor."""
    value = owner.value
    if isinstance(value, Atom):
        return _get_atom_member(value, name).inherit_notes([owner])
    if name == "layout":
        return _get_layout_member(value).inherit_notes([owner])
    if name in ("data", "iterator") and isinstance(value, Tensor):
        return Result(_get_pointer(value)).inherit_notes([owner])
    if name in ("element_type", "value_type") and (dtype := get_dtype(value)):
        return Result(dtype)
    tensor = to_tensor(value)
    layout = tensor.layout
    members = {
        "shape": layout.shape,
        "stride": mark_non_shape(layout.stride),
        "outer": layout.strided_part,
        "inner": tensor.pointer.swizzle or layout.swizzle or Swizzle(0, 4, 3),
        "offset": mark_non_shape(tensor.mapping.offset),
    }
    if name not in members:
        raise LayoutError(f"a layout has .layout, .{', .'.join(members)}, but no .{name}")
    if name == "inner" and tensor.pointer.dtype and layout.swizzle:
        # It would next be applied to a pointer, as with the DSL's layout atoms, where it is in
        # bytes.
        raise LayoutError(
            f"{layout.swizzle} acts on elements, so .inner is not a pointer's byte swizzle; use "
            "the composed layout itself"
        )
    return Result(members[name]).inherit_notes([owner.clear_ambiguity()])


def _get_atom_member(atom: Atom, name: str) -> Result[object]:
    """Return the operand layout or the property `name` of `atom`.

    C++ and the DSL have different names for a tiled atom's layouts and for those of the underlying
    atom.
    """
    tiled_match = re.fullmatch(
        r"get_layout([ABCSD])_TV|(?:tv_)?layout_(A|B|C|src|dst)(?:_tv)?_tiled", name
    )
    untiled_match = re.fullmatch(
        r"(?:Atom)?Layout([ABC])_TV|([ABC])Layout|(?:Val|Atom)Layout(Src|Dst)"
        r"|(?:tv_)?layout_(A|B|C|src|dst)(?:_tv)?",
        name,
    )
    match = tiled_match or untiled_match
    key = next(filter(None, match.groups())) if match else name
    key = {"S": "src", "D": "dst", "Src": "src", "Dst": "dst"}.get(key, key) if match else key
    if (
        operand := atom.get_cute_operand(key)
        if tiled_match
        else (atom.untiled_atom if untiled_match else atom).operands.get(key)
    ):
        return operand
    for names, member in atom.attributes.items():
        if name in names and member is not None:
            return Result(member)
    member_names = [
        *atom.operands,
        *(names[0] for names, member in atom.attributes.items() if member is not None),
    ]
    raise LayoutError(f"{atom} has .{', .'.join(member_names)}, but no .{name}")


def _get_pointer_offset(tensor: Tensor) -> int | None:
    """Return the offset that CuTe moves from the layout of a sliced `tensor` to its pointer.

    Return None if the offset is under the layout's swizzle and is not a multiple of its period,
    because only whole periods are certain to move.
    """
    layout = tensor.layout
    if layout.swizzle and layout.integer_offset % (1 << layout.swizzle.bit_span):
        return None
    return layout.integer_offset + layout.base


def _get_pointer(tensor: Tensor) -> object:
    """Return the pointer of `tensor`, advanced by its offset, or its origin coordinate."""
    if isinstance(tensor.layout.offset, tuple):
        return mark_non_shape(tensor.layout.offset)
    offset = _get_pointer_offset(tensor)
    if offset is None:
        raise LayoutError(
            f"CuTe splits the offset {tensor.layout.integer_offset} under {tensor.layout.swizzle} "
            "between the pointer and the layout; get the pointer before slicing"
        )
    return replace(tensor.pointer, element_offset=offset, is_placeholder=False)


def _get_layout_member(value: object) -> Result[object]:
    """Return `value.layout`.

    As in CuTe, the offset and a pointer's swizzle stay with the pointer.
    """
    if isinstance(value, ThreadValueLayout):
        return Result(value)
    tensor = to_tensor(value)
    pointer, layout = tensor.pointer, tensor.layout
    if pointer.is_placeholder and pointer.dtype:  # a typed layout keeps its element type
        return Result(Tensor(pointer, layout if tensor.mapping.swizzle else layout.strided_part))
    if pointer.swizzle:
        message = f"{pointer.swizzle} is on the pointer, so the tensor's layout has no swizzle"
        return Result(layout.strided_part, (make_info(message),))
    if layout.swizzle and not pointer.is_placeholder and _get_pointer_offset(tensor):
        return Result(replace(layout, offset=0, base=0))
    return Result(layout if layout.swizzle else layout.strided_part)


def apply_arithmetic(symbol: str, left: object, right: object) -> object:
    """Apply the binary operator `symbol` to integers, formula terms, basis elements or pointers."""
    left, right = unwrap_singleton(left), unwrap_singleton(right)
    if symbol == "@":
        scale, path = (left.scale, left.path) if isinstance(left, Basis) else (to_int(left), ())
        return Basis(scale, (int(to_int(right)), *path))
    if symbol == "/" and isinstance(right, Basis):
        if left != 1 or right.scale < 1:
            raise LayoutError("a rational stride must have the form 1/n@m")
        return RationalStride(right)
    if symbol == "*" and isinstance(left, Basis) and not isinstance(right, Basis):
        return to_int(right) * left
    if symbol == "*" and isinstance(right, Basis):
        return to_int(left) * right
    if symbol in "+-" and isinstance(left, UInt64):  # advances a descriptor
        return UInt64.from_int(left.bits + to_int(right) * (1 if symbol == "+" else -1))
    if symbol in "+-" and isinstance(left, Pointer):
        step = to_int(right) if symbol == "+" else -to_int(right)
        return replace(left, element_offset=left.element_offset + step)
    first, second = (
        operand if isinstance(operand, Term) else to_int(operand) for operand in (left, right)
    )
    value = make_binary_term(symbol, first, second)
    is_dynamic = isinstance(value, int) and DynamicInt in (type(first), type(second))
    return DynamicInt(to_int(value)) if is_dynamic else value
