"""The type traits and type transformations of the standard library and of CuTe."""

from __future__ import annotations

import re
from collections.abc import Callable

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor, get_layout
from layouts.frontend.cpp.integer_arithmetic import cast_integer
from layouts.frontend.cpp.type_system import (
    UNKNOWN_INTEGER_TYPE,
    ArrayType,
    convert_value,
    force_type,
    is_same_cpp_type,
    make_pointer_type,
    remove_qualifiers,
    set_qualifiers,
)
from layouts.frontend.cute.builtins import is_library_path
from layouts.frontend.interpreter.integers import is_integer_type
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy, make_ready
from layouts.frontend.interpreter.scopes import EAGER_TYPES, ExternalName, Scope
from layouts.frontend.interpreter.type_values import is_dynamic, to_static
from layouts.frontend.values import require_integer
from layouts.sheets.values import TypeInfo, Value, make_value

MAX_TRACKED_ARRAY_LENGTH = 64  # the elements of a longer array are treated as data
VOID = ExternalName(("void",))


class SubstitutionError(LayoutError):
    """A substitution failure, which discards the specialization or overload that caused it."""


def make_array_type(
    interpreter: InterpreterState,
    element_type: Lazy,
    count: Lazy | None,
    *,
    is_std_array: bool = False,
) -> Lazy:
    """Return the type of an array of `count` elements of `element_type`.

    It is an `ArrayType` for a short array of integers, arrays or structs, and a pointer otherwise.
    `count` is None if the declaration omits it.
    """
    payload = element_type.payload
    if (
        is_integer_type(payload)
        or isinstance(payload, ArrayType)
        or (isinstance(payload, Scope) and not element_type().type.element)
    ):
        try:
            length = require_integer(interpreter.force_value(count)) if count else None
        except LayoutError:
            length = MAX_TRACKED_ARRAY_LENGTH + 1
        if length is None or 0 <= length <= MAX_TRACKED_ARRAY_LENGTH:
            return make_ready(ArrayType(element_type, length, is_std_array))
    return make_pointer_type(interpreter, element_type)


def _evaluate_conditional(
    interpreter: InterpreterState, condition: Lazy, *alternatives: Lazy
) -> Lazy:
    """Return the one of `alternatives` that `std::conditional` selects for `condition`."""
    selected = alternatives[not interpreter.is_true(condition)]
    if isinstance(selected.payload, (*EAGER_TYPES, ExternalName)) or not condition().result.notes:
        return selected
    return selected.transform_value(lambda value: value.inherit_notes([condition()]))


def _evaluate_enable_if(
    interpreter: InterpreterState, condition: Lazy, cpp_type: Lazy | None = None
) -> Lazy:
    """Return `cpp_type`, or `void` if it is None; raise `SubstitutionError` unless `condition`
    holds.
    """
    if not interpreter.is_true(condition):
        raise SubstitutionError("substitution failure: the enable_if condition is false")
    return cpp_type or make_ready(VOID)


def _evaluate_void_t(interpreter: InterpreterState, *cpp_types: Lazy) -> Lazy:
    """Return `void`, after forcing `cpp_types` so that a substitution failure is raised."""
    for cpp_type in cpp_types:
        force_type(interpreter, cpp_type)
    return make_ready(VOID)


def _remove_const(_: InterpreterState, cpp_type: Lazy) -> Lazy:
    return cpp_type.transform_value(
        lambda value: (
            value if value.type.reference else value.with_type(value.type._replace(const=False))
        )
    )


def _remove_pointer(interpreter: InterpreterState, cpp_type: Lazy) -> Lazy:
    value = interpreter.force_value(cpp_type)
    if isinstance(value.payload, Pointer):
        if not value.payload.dtype:
            raise LayoutError("the pointer's element type is unknown")
        value = make_value(value.payload.dtype).with_type(
            TypeInfo(element=value.type.element or TypeInfo())
        )
    return Lazy.from_outcome(value.with_type(value.type.element or value.type))


# Each function, with the minimum and maximum count of its template arguments.
_TYPE_TRANSFORMATIONS: dict[str, tuple[Callable[..., Lazy], int, int]] = {
    "conditional": (_evaluate_conditional, 3, 3),
    "enable_if": (_evaluate_enable_if, 1, 2),
    "void": (_evaluate_void_t, 0, 99),
    "type_identity": (lambda _, cpp_type: cpp_type, 1, 1),
    "add_const": (lambda _, cpp_type: set_qualifiers(cpp_type, const=True), 1, 1),
    "remove_reference": (lambda _, cpp_type: set_qualifiers(cpp_type, reference=False), 1, 1),
    "remove_pointer": (_remove_pointer, 1, 1),
    **dict.fromkeys(("remove_const", "remove_cv"), (_remove_const, 1, 1)),
    **dict.fromkeys(
        ("remove_cvref", "decay"), (lambda _, cpp_type: remove_qualifiers(cpp_type), 1, 1)
    ),
}


def _is_signed(cpp_type: Value) -> bool:
    if (
        not isinstance(cpp_type.payload, DType)
        or cpp_type.payload == UNKNOWN_INTEGER_TYPE
        or not _is_arithmetic(cpp_type)
    ):
        raise LayoutError("signedness is known only for built-in arithmetic types")
    return cpp_type.payload.name[0] in "if"


def _is_arithmetic(cpp_type: Value) -> bool:
    return isinstance(cpp_type.payload, DType) and bool(
        re.fullmatch(r"[iu](8|16|32|64)|bool|f32|f64|integer", cpp_type.payload.name)
    )


def _is_static(cpp_type: Value) -> bool:
    """Evaluate `cute::is_static` for `cpp_type`, or raise `LayoutError` if it is unknown."""
    has_memory = (
        isinstance(cpp_type.payload, Tensor) and not cpp_type.payload.pointer.is_placeholder
    )
    if has_memory or not (
        get_layout(cpp_type.payload) or isinstance(cpp_type.payload, int | tuple | DType)
    ):
        raise LayoutError(
            "is_static is supported only for integers, tuples, layouts and element types"
        )
    return not is_dynamic(cpp_type.payload)


def _is_std_integral(cpp_type: Value) -> bool:
    return (
        _is_arithmetic(cpp_type) and str(cpp_type.payload)[0] != "f" and not cpp_type.type.reference
    )


_TYPE_PREDICATES: dict[str, Callable[[Value], bool]] = {
    "is_void": lambda cpp_type: str(cpp_type.payload) == "void" and not cpp_type.type.reference,
    "is_const": lambda cpp_type: cpp_type.type.const and not cpp_type.type.reference,
    "is_reference": lambda cpp_type: cpp_type.type.reference,
    "is_floating_point": lambda cpp_type: (
        str(cpp_type.payload) in ("f32", "f64") and not cpp_type.type.reference
    ),
    "is_signed": _is_signed,
    "is_unsigned": lambda cpp_type: not _is_signed(cpp_type),
    "is_static": _is_static,
    "is_tuple": lambda cpp_type: isinstance(cpp_type.payload, tuple),
    "is_layout": lambda cpp_type: isinstance(cpp_type.payload, Layout),
    "std.is_integral": _is_std_integral,
    "is_std_integral": _is_std_integral,
    "cute.is_integral": lambda cpp_type: (
        _is_std_integral(cpp_type)
        or (type(cpp_type.payload) is int and not cpp_type.type.reference)
    ),
}


def apply_type_transformation(
    interpreter: InterpreterState, name: ExternalName, *, is_type_member: bool = False
) -> Lazy | None:
    """Return the type that a trait such as `conditional_t<...>` or `array<T, N>` yields, or None.

    If `is_type_member`, `name` has no `_t` suffix, and its member `type` is returned.
    """
    trait_name, arguments = name.path[-1], name.template_arguments or ()
    if (
        name.is_unknown
        or name.owner
        or name.template_arguments is None
        or not is_library_path(name.path)
    ):
        return None
    if trait_name == "array" and len(arguments) == 2 and not is_type_member:
        return make_array_type(interpreter, *arguments, is_std_array=True)
    transform, min_count, max_count = _TYPE_TRANSFORMATIONS.get(
        trait_name if is_type_member else trait_name[:-2] if trait_name.endswith("_t") else "",
        (None, 1, 0),
    )
    return (
        transform(interpreter, *arguments)
        if transform and min_count <= len(arguments) <= max_count
        else None
    )


def evaluate_value_trait(interpreter: InterpreterState, name: ExternalName) -> Value | None:
    """Return the value of a trait such as `is_same<A, B>`, or None if `name` is no such trait.

    The result is static, like `Int<N>`, because the trait is itself a type.
    """
    trait_name, arguments = name.path[-1].removesuffix("_v"), name.template_arguments or ()
    if name.is_unknown or name.owner or not is_library_path(name.path):
        return None
    if trait_name in _TYPE_TRANSFORMATIONS and arguments:
        raise LayoutError(f"{trait_name} is supported only as {trait_name}<...>::type")
    predicate = _TYPE_PREDICATES.get(trait_name) or _TYPE_PREDICATES.get(
        f"{name.path[0]}.{trait_name}"
    )
    match trait_name, arguments:
        case "is_same", [first, second]:
            is_true = is_same_cpp_type(interpreter, first, second)
        case "is_constant", [first, second]:
            is_true = type(interpreter.force_value(second).payload) is int and is_same_cpp_type(
                interpreter, first, remove_qualifiers(second)
            )
        case "integral_constant" | "constant", [cpp_type, value]:
            return to_static(convert_value(*interpreter.force_all([cpp_type, value])))
        case _, [cpp_type] if predicate:
            is_true = predicate(force_type(interpreter, cpp_type))
        case _:
            return None
    return to_static(cast_integer(make_value(int(is_true)), "bool")).inherit_notes(
        force_type(interpreter, argument) for argument in arguments
    )
