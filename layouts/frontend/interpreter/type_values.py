"""Types represented by their values: static and dynamic integers, type equality and pointers."""

from __future__ import annotations

import re

from layouts.atoms.atom import Atom
from layouts.core.dtypes import DType
from layouts.core.dynamic import has_dynamic_leaf
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, get_leaves
from layouts.core.pointer import Pointer
from layouts.core.result import Result
from layouts.core.tensor import get_layout
from layouts.frontend.interpreter.scopes import ExternalName
from layouts.frontend.values import make_unknown_error
from layouts.sheets.values import (
    TypeInfo,
    Value,
    make_apply_node,
    make_call_node,
    make_path_node,
    make_value,
)


def to_dynamic(value: Value) -> Value:
    """Return `value` with an integer payload marked as dynamic.

    In CuTe, a C++ `int` is dynamic even if it is constexpr, whereas `Int<N>` is static.
    """
    return value.with_payload(DynamicInt(value.payload)) if type(value.payload) is int else value


def to_static(value: Value) -> Value:
    """Return `value` with an integer payload marked as static."""
    return value.with_payload(int(value.payload)) if isinstance(value.payload, int) else value


def is_dynamic(payload: object) -> bool:
    """Return whether the type of `payload` leaves some of its integers undetermined."""
    layout = get_layout(payload)
    if layout:
        return has_dynamic_leaf(layout)
    return any(isinstance(element, DynamicInt | DType) for element in get_leaves(payload))


def is_tag_type(payload: object) -> bool:
    """Return whether `payload` is a type that is identified by its name alone, such as `void`."""
    return (
        isinstance(payload, ExternalName)
        and not payload.is_unknown
        and not payload.template_arguments
        and bool(re.fullmatch(r"void|(cutlass\.)?(arch|layout)\.\w+", str(payload)))
    )


def is_same_type(left: object, right: object) -> bool:
    """Return whether the payloads `left` and `right` denote the same type.

    Raise `LayoutError` if either is an unknown name or contains dynamic integers.
    """
    if isinstance(left, Atom) and isinstance(right, Atom):
        return left.entry.name == right.entry.name and left == right
    if isinstance(left, ExternalName) or isinstance(right, ExternalName):
        for operand in (left, right):
            if isinstance(operand, ExternalName) and not is_tag_type(operand):
                raise make_unknown_error(str(operand))
        return str(left).rpartition(".")[2] == str(right).rpartition(".")[2]
    if isinstance(left, DType) or isinstance(right, DType):
        return left == right
    if any(
        DynamicInt in map(type, get_leaves(operand))
        or (get_layout(operand) and is_dynamic(operand))
        for operand in (left, right)
    ):
        raise LayoutError("cannot compare types that contain dynamic integers")
    return left == right


def make_pointer(element: Value | None) -> Value:
    """Return a pointer to the type `element`, from whose unknown address offsets are counted."""
    if element and isinstance(dtype := element.payload, DType):
        return Value(
            Result(Pointer(dtype)),
            make_call_node("ptr", make_value(dtype)),
            TypeInfo(element=element.type),
        )
    return Value(Result(Pointer()), make_call_node("ptr", make_path_node("unknown")))


def cast_pointer(pointer_type: Value, value: Value | None) -> Value:
    """Return `value` cast to `pointer_type`, keeping its offset if that is known."""
    target, source = pointer_type.payload, value and value.payload
    assert isinstance(target, Pointer)
    if not (value and isinstance(source, Pointer) and target.dtype):
        return pointer_type
    if source.dtype == target.dtype:
        return value.with_type(pointer_type.type)
    if not source.dtype and source.element_offset:
        return pointer_type
    expression = make_call_node(
        make_apply_node("recast_ptr", "<", [make_value(target.dtype)]), value
    )
    return Value(
        value.result.replace_value(source.recast_to(target.dtype)), expression, pointer_type.type
    )
