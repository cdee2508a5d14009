"""C++ types as values, and conversion of integers, tuples and pointers to a declared type."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TypeGuard

from layouts.core.dtypes import DType, find_dtype
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt, get_leaves
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.result import Result
from layouts.core.swizzle import Swizzle
from layouts.frontend.cpp.integer_arithmetic import cast_integer
from layouts.frontend.cute.int_tuple_functions import get_tuple_items, make_tuple_value
from layouts.frontend.interpreter.integers import has_width, is_integer_type, require_uint31
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    ExternalName,
    OverloadSet,
    Scope,
    VariableAddress,
)
from layouts.frontend.interpreter.type_values import (
    cast_pointer,
    is_dynamic,
    is_same_type,
    is_tag_type,
    make_pointer,
    to_static,
)
from layouts.frontend.values import UNKNOWN_SIGNEDNESS, NotLayoutError, require_integer
from layouts.sheets.values import TypeInfo, Value, make_path_node, make_value

UNKNOWN_INTEGER_TYPE = DType("integer", 32)  # of an integer that lost its type in a tuple
_INTEGER_ALIASES = {
    "size_t": "u64",
    "ptrdiff_t": "i64",
    "uintptr_t": "u64",
    "intptr_t": "i64",
    "uint": "u32",
    "long long": "i64",
    "ulong long": "u64",
}
_TYPE_NAME_PATTERN = re.compile(
    r"\w+_t|bool|char|int|unsigned|float|double|(__)?(half|nv_\w+)|[a-z]+[1-4]"
)
# Each of these shares its `DType` with another type, from which `is_same` and overload resolution
# must distinguish it.
_DISTINCT_TYPE_PATTERN = re.compile(
    r"(?:__)?(char|u?long long|half|nv_\w+|float_ue4m3_t|\w+_unpacksmem_t|int128_t)"
)


@dataclass(frozen=True)
class ArrayType:
    """The type of an array whose elements are tracked. Any other array is modeled as a pointer.

    `length` is None if the initializer determines it. A `std::array` does not decay to a pointer.
    """

    element: Lazy
    length: int | None
    is_std_array: bool = False

    def __str__(self) -> str:
        return "an array"


@dataclass(frozen=True)
class OpaqueFloat:
    """A floating-point value, of which only the type is tracked.

    `literal` keeps the value of a literal, so that it can be passed to a kernel launch.
    """

    element_type: Value
    literal: float | None = None

    def __str__(self) -> str:
        return f"an unevaluated {self.element_type.payload} value"


def find_element_type(name: ExternalName) -> Value | None:
    """Return the `DType` value that `name` denotes, or None if it is not an element type."""
    *namespaces, unqualified_name = name.path
    if not {*namespaces} <= {"std", "cute", "cutlass", "cuda"}:
        return None
    is_type = unqualified_name in _INTEGER_ALIASES or (
        _TYPE_NAME_PATTERN.fullmatch(unqualified_name)
        and not re.fullmatch(r"[a-z][1-4]|\w{1,3}\d+_t", unqualified_name.replace("int", "long"))
    )
    dtype = (
        find_dtype(_INTEGER_ALIASES.get(unqualified_name, unqualified_name)) if is_type else None
    )
    distinct_name = _DISTINCT_TYPE_PATTERN.fullmatch(unqualified_name)
    expression = None if unqualified_name in _INTEGER_ALIASES else make_path_node(unqualified_name)
    return (
        Value(Result(dtype), expression, TypeInfo(distinct_name[1] if distinct_name else ""))
        if dtype
        else None
    )


def is_object(payload: object) -> TypeGuard[Scope]:
    """Return whether `payload` is a struct object or an array."""
    return isinstance(payload, Scope) and payload.is_object


def is_raw_pointer(payload: object) -> bool:
    """Return whether `payload` is a pointer with a generic address space and no swizzle."""
    return isinstance(payload, Pointer) and payload.space == "generic" and not payload.swizzle


def is_empty_type(payload: object) -> bool:
    """Return whether the type of `payload` alone determines its value."""
    if isinstance(payload, Layout):
        return not is_dynamic(payload) and not payload.offset
    return isinstance(payload, Swizzle) or all(
        type(element) is int for element in get_leaves(payload)
    )


def set_qualifiers(cpp_type: Lazy, **qualifiers: bool) -> Lazy:
    """Return `cpp_type` with its `const` and `reference` flags replaced by `qualifiers`."""
    return cpp_type.transform_value(
        lambda value: value.with_type(value.type._replace(**qualifiers))  # type: ignore[arg-type]
    ).with_lvalue(cpp_type.lvalue)


def remove_qualifiers(cpp_type: Lazy) -> Lazy:
    """Return `cpp_type` without its top-level `const` and reference."""
    return set_qualifiers(cpp_type, const=False, reference=False)


def force_type(interpreter: InterpreterState, cpp_type: Lazy) -> Value:
    """Force `cpp_type`. A tag type such as `void` has no sheet value, so it remains a name."""
    value = cpp_type()
    return value if is_tag_type(value.payload) else interpreter.force_value(cpp_type)


def get_value_type(value: Value) -> Value:
    """Return the type of `value`. A static integer, a tuple or a layout represents its own type."""
    payload = value.payload
    if isinstance(payload, DynamicInt):
        type_name = value.type.name
        dtype = find_dtype(type_name) if has_width(type_name) or type_name == "bool" else None
        return make_value(dtype) if dtype else make_value(UNKNOWN_INTEGER_TYPE).with_type(type_name)
    if isinstance(payload, Pointer) and is_raw_pointer(payload):
        return make_pointer(make_value(payload.dtype).with_type(value.type.element or TypeInfo()))
    return payload.element_type if isinstance(payload, OpaqueFloat) else value


def infer_type(interpreter: InterpreterState, lazy: Lazy) -> Lazy:
    """Return the type of `lazy`, deferring the computation unless `lazy` is ready."""
    match payload := lazy.payload:
        case Scope(kind="array"):
            return payload.template_arguments[0]
        case Scope(kind="object"):
            return Lazy.from_outcome(make_value(payload.parent))
        case VariableAddress():
            pointee_type = infer_type(interpreter, interpreter.read_variable(payload.variable))
            return make_pointer_type(
                interpreter, set_qualifiers(pointee_type, const=payload.variable.is_constant)
            )
        case ExternalName() if has_width(lazy().type.name):
            return Lazy.from_outcome(make_value(find_dtype(lazy().type.name)))
        case ExternalName() if is_tag_type(payload) or payload.is_unknown:
            return lazy.with_lvalue(None)
    if lazy.is_ready and not isinstance(payload, ExternalName):
        return lazy.transform_value(get_value_type)
    return interpreter.defer_call(get_value_type, lazy)


def make_pointer_type(interpreter: InterpreterState, pointee_type: Lazy) -> Lazy:
    """Return the type of a pointer to `pointee_type`.

    A pointer to a struct is represented by the struct, so that member lookup works on it.
    """
    if isinstance(pointee_type.payload, Scope):
        return pointee_type.transform_value(
            lambda value: value.with_type(TypeInfo(element=value.type))
        )

    def compute_type() -> Value:
        try:
            return make_pointer(interpreter.force_value(pointee_type))
        except LayoutError:
            return make_pointer(None)

    lazy = Lazy(compute_type)
    return lazy.compute_if(
        pointee_type.is_ready
        and not (
            isinstance(pointee_type.payload, ExternalName) and not pointee_type.payload.is_bare
        )
    )


def convert_value(target_type: Value | None, value: Value) -> Value:
    """Return `value` converted to `target_type`, which is None if the declared type is unknown."""
    if target_type is None:
        return cast_integer(value, UNKNOWN_SIGNEDNESS) if isinstance(value.payload, int) else value
    type_payload = target_type.payload
    if value.payload == () and is_empty_type(type_payload):  # value-initialization with `{}`
        return target_type
    if type_payload == UNKNOWN_INTEGER_TYPE:
        require_uint31(abs(require_integer(value)))
        return cast_integer(value, target_type.type.name)
    if isinstance(type_payload, DType):
        if is_integer_type(type_payload):
            return cast_integer(value, type_payload.name)
        source = value.payload.literal if isinstance(value.payload, OpaqueFloat) else value.payload
        literal = source if isinstance(source, int | float) else None
        return make_value(OpaqueFloat(target_type.with_type(target_type.type.name), literal))
    if is_raw_pointer(type_payload):
        return cast_pointer(target_type, value)
    if (
        isinstance(type_payload, tuple)
        and isinstance(value.payload, tuple)
        and is_dynamic(type_payload)
    ):
        if len(type_payload) != len(value.payload):
            raise LayoutError(
                f"expected a tuple of {len(type_payload)} elements, got {len(value.payload)}"
            )
        return make_tuple_value(
            [
                *map(
                    convert_value,
                    map(get_value_type, get_tuple_items(target_type)),
                    get_tuple_items(value),
                )
            ]
        )
    return to_static(value) if type(type_payload) is int else value


def get_implied_value(cpp_type: Value) -> Value | None:
    """Return what is known of every value of `cpp_type`, or None if the type does not suffice."""
    payload = cpp_type.payload
    if isinstance(payload, DType):
        return (
            None
            if is_integer_type(payload) or payload == UNKNOWN_INTEGER_TYPE
            else make_value(OpaqueFloat(cpp_type.with_type(cpp_type.type.name)))
        )
    return (
        cpp_type.with_type(TypeInfo(element=cpp_type.type.element))
        if is_raw_pointer(payload) or is_empty_type(payload)
        else None
    )


def is_same_cpp_type(interpreter: InterpreterState, first: Lazy, second: Lazy) -> bool:
    """Return whether `first` and `second` are the same type or integer template argument.

    Raise `LayoutError` if that cannot be determined.
    """
    left, right = (force_type(interpreter, operand) for operand in (first, second))
    left_payload, right_payload = left.payload, right.payload
    if isinstance(left_payload, int) and isinstance(right_payload, int):
        return left_payload == right_payload and left.type[1:3] == right.type[1:3]
    if (
        UNKNOWN_INTEGER_TYPE in (left_payload, right_payload)
        and isinstance(left_payload, DType)
        and isinstance(right_payload, DType)
    ):
        raise LayoutError("the integer type of a tuple element is unknown")
    if isinstance(left_payload, (*EAGER_TYPES, ArrayType)) or isinstance(
        right_payload, (*EAGER_TYPES, ArrayType)
    ):
        return left.type == right.type and _is_same_struct(interpreter, left_payload, right_payload)
    if (
        isinstance(left_payload, Pointer)
        and isinstance(right_payload, Pointer)
        and not (left_payload.dtype and right_payload.dtype)
    ):
        raise LayoutError("the pointer's element type is unknown")
    if left.type[1:3] != right.type[1:3] or (
        isinstance(left_payload, DType | Pointer) and left.type != right.type
    ):
        return False
    return is_same_type(left_payload, right_payload)


def _is_same_struct(interpreter: InterpreterState, left: object, right: object) -> bool:
    """Return whether `left` and `right` are the same struct with the same template arguments.

    Their enclosing structs must be the same too. Raise `LayoutError` for types that are not
    comparable, such as arrays.
    """
    if (
        isinstance(left, Scope)
        and isinstance(right, Scope)
        and left is not right
        and left.struct is right.struct is not None
    ):
        enclosing_structs = [
            next(
                (
                    scope
                    for scope in struct_scope.iter_enclosing()
                    if scope.struct and scope is not struct_scope
                ),
                None,
            )
            for struct_scope in (left, right)
        ]
        pairs = zip(left.template_arguments, right.template_arguments, strict=True)
        return _is_same_struct(interpreter, *enclosing_structs) and all(
            is_same_cpp_type(interpreter, *pair) for pair in pairs
        )
    if (
        isinstance(left, ArrayType)
        or isinstance(right, ArrayType)
        or (
            left is not right
            and type(left) is type(right) is not Scope
            and not isinstance(left, OverloadSet)
        )
    ):
        raise LayoutError("unsupported operands in a type comparison")
    return left is right


def compute_byte_size(interpreter: InterpreterState, cpp_type: Value) -> int:
    """Return the size of an element type or of an array of one, or raise `NotLayoutError`."""
    payload = cpp_type.payload
    if isinstance(payload, ArrayType) and payload.length is not None:
        return payload.length * compute_byte_size(
            interpreter, interpreter.force_value(payload.element)
        )
    if not isinstance(payload, DType) or payload == UNKNOWN_INTEGER_TYPE:
        raise NotLayoutError("sizeof is supported only for element types and their arrays")
    return max(payload.bits // 8, 1)
