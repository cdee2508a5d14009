"""Construction, copying and conversion of C++ values.

An object of a simple struct, and a tracked array, has one variable for each field or element.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.pointer import Pointer
from layouts.frontend.ast import CONSTRUCTOR, DefinitionStatement, Expression, OperatorExpression
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp.integer_arithmetic import cast_integer
from layouts.frontend.cpp.name_lookup import iter_class_hierarchy, resolve_if_deferred
from layouts.frontend.cpp.type_system import (
    ArrayType,
    convert_value,
    get_implied_value,
    infer_type,
    is_empty_type,
    is_object,
    is_raw_pointer,
    is_same_cpp_type,
    make_pointer_type,
)
from layouts.frontend.cute.int_tuple_functions import make_tuple_value
from layouts.frontend.cute.library import CONTAINER_TYPES, LAYOUT_NAME_PATTERN, is_cute_name
from layouts.frontend.interpreter.dynamic_integers import allow_runtime_integer
from layouts.frontend.interpreter.dynamic_layouts import ACTIVE_PLACEHOLDER
from layouts.frontend.interpreter.integers import is_integer_type
from layouts.frontend.interpreter.lazy_values import UNBOUND, Lazy, Variable, make_ready
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    ExternalName,
    ItemSequence,
    OverloadSet,
    Scope,
    VariableAddress,
    copy_with_aliases,
)
from layouts.frontend.interpreter.type_values import is_dynamic, is_tag_type
from layouts.frontend.values import NotLayoutError
from layouts.sheets.values import TypeInfo, Value, make_call_node, make_value

AUTO = make_ready(ExternalName(("auto",)))


def is_deduced(declared_type: Lazy) -> bool:
    """Return whether `declared_type` is deduced from the initializer.

    That is so for `auto`, and for a CuTe template without arguments, as in `Tensor t = ...`.
    """
    payload = declared_type.payload
    if (
        not isinstance(payload, ExternalName)
        or not payload.is_bare
        or payload.is_unknown
        or not payload.path
    ):
        return False
    return payload.path[-1] in ("auto", "tuple", "Copy_Atom", "Stride") or bool(
        LAYOUT_NAME_PATTERN.search(payload.path[-1])
        and payload.path[-1] not in ("LayoutLeft", "LayoutRight")
    )


def is_braced_list(lazy: Lazy) -> bool:
    """Return whether `lazy` is a braced initializer list."""
    return isinstance(lazy.payload, ItemSequence) and lazy.payload.kind == "braces"


def get_field_variables(instance: Scope) -> list[Variable]:
    """Return the variables of the fields or elements of `instance`, without its escape flag."""
    return [variable for name, variable in instance.variables.items() if name != "$open"]


def _add_field(
    interpreter: BaseInterpreter, instance: Scope, key: str, name: str, field_type: Lazy | None
) -> Variable:
    """Add an unbound variable called `name` to `instance` under `key`, and return it."""
    converter = partial(copy_initialize, interpreter, field_type, name=name) if field_type else None
    override = interpreter.overrides.get(name)
    variable = instance.variables[key] = Variable(
        name,
        UNBOUND,
        interpreter.journal.advance_time(),
        converter=converter,
        override=override.resolve_declaration if override else None,
    )
    return variable


def _initialize_variable(
    interpreter: BaseInterpreter, variable: Variable, value: Lazy | None
) -> None:
    """Set the new `variable` to its override or else to `value`, where None means unknown."""
    variable.value = (
        interpreter.get_override_or_unknown(variable)
        if variable.override or value is None
        else interpreter.attach_name(value.with_lvalue(None), variable.name)
    )


def _format_field_name(owner: str, key: str) -> str:
    return f"{owner}[{key}]" if key.isdigit() else f"{owner}.{key}"


def copy_value(
    interpreter: BaseInterpreter, value: Lazy, name: str = "", *, is_field: bool = False
) -> Lazy:
    """Return a deep copy of `value` if it is an object, and else `value` as an rvalue.

    A built-in array decays to a pointer and is not copied, unless it `is_field`. The fields of the
    copy are named after `name`.
    """
    original = value.payload
    if (
        not isinstance(original, Scope)
        or not original.is_object
        or ("decays" in original.traits and not is_field)
    ):
        return value.with_lvalue(None)
    copy = replace(original, created_time=interpreter.journal.advance_time(), variables={})
    for key, variable in original.variables.items():
        if key != "$open":
            copied_variable = _add_field(
                interpreter,
                copy,
                key,
                _format_field_name(name, key) if name else variable.name,
                None,
            )
            copied_variable.converter = variable.converter
            is_subobject = "points" not in original.traits or key not in original.qualifiers
            _initialize_variable(
                interpreter,
                copied_variable,
                copy_value(
                    interpreter,
                    interpreter.read_variable(variable),
                    copied_variable.name,
                    is_field=is_subobject,
                ),
            )
    return make_ready(copy)


def mark_const(value: Lazy) -> None:
    """Make every field of the new `const` object `value` constant, recursively."""
    if isinstance(instance := value.payload, Scope) and instance.is_object:
        for key, variable in instance.variables.items():
            variable.is_constant = True
            if key not in instance.qualifiers:  # the pointee of a pointer field stays mutable
                mark_const(variable.value)


def copy_initialize(
    interpreter: BaseInterpreter, declared_type: Lazy, value: Lazy, name: str = ""
) -> Lazy:
    """Return `value` converted to `declared_type`, as in `declared_type name = value;`."""
    type_payload, payload = declared_type.payload, value.payload
    if isinstance(type_payload, Scope) and "$base" in type_payload.variables:
        return copy_initialize(
            interpreter, resolve_if_deferred(type_payload.variables["$base"].value), value
        )
    if is_deduced(declared_type):
        return copy_value(interpreter, value, name)
    if isinstance(payload, ItemSequence) and is_braced_list(value):
        return direct_initialize(
            interpreter, declared_type, payload.items, name, designators=payload.keys
        )
    is_unknown = isinstance(payload, ExternalName) and payload.is_bare and payload.is_unknown
    if isinstance(type_payload, Scope | ArrayType):
        return _convert_to_object(interpreter, declared_type, value, name)
    if isinstance(payload, EAGER_TYPES):
        bases = map(resolve_if_deferred, payload.bases) if isinstance(payload, Scope) else ()
        if isinstance(type_payload, DType) and (
            base := next(
                (
                    candidate
                    for candidate in bases
                    if "constant" in str(candidate.payload) or type(candidate.payload) is int
                ),
                None,
            )
        ):
            # derived from `integral_constant`
            return copy_initialize(interpreter, declared_type, base)
        if isinstance(type_payload, DType):
            interpreter.mark_escaped([value])
            return Lazy.from_outcome(
                LayoutError(f"unsupported conversion of {payload} to {type_payload}")
            )
        return copy_value(interpreter, value, name)
    if (
        isinstance(payload, ExternalName)
        and payload.is_bare
        and is_integer_type(type_payload)
        and value().type.name in ("", str(type_payload))
    ):
        return Lazy.from_outcome(value().with_type(str(type_payload)))
    if is_tag_type(payload) or (
        is_unknown
        and not is_integer_type(type_payload)
        and not (
            declared_type.is_ready
            and isinstance(declared_type.compute_outcome(), Value)
            and not isinstance(type_payload, ExternalName)
            and get_implied_value(declared_type())
        )
    ):
        return value.with_lvalue(None)
    is_cheap = value.is_ready and (is_unknown or not isinstance(payload, ExternalName))
    value = (
        allow_runtime_integer(interpreter, value, name) if is_integer_type(type_payload) else value
    )
    result = value.derive_deferred(partial(_force_converted, interpreter, declared_type, value))
    return result.compute_if(
        declared_type.is_ready and not isinstance(type_payload, ExternalName) and is_cheap
    )


def _force_converted(interpreter: BaseInterpreter, declared_type: Lazy, value: Lazy) -> Value:
    """Force `value` and convert it to `declared_type`, either of which may be unknown.

    If `value` is unknown, return the value that the type implies, if there is one.
    """
    type_outcome = Lazy(partial(interpreter.force_value, declared_type)).compute_outcome()
    target_type = type_outcome if isinstance(type_outcome, Value) else None
    try:
        source = interpreter.force_value(value)
    except LayoutError:
        if target_type and (implied_value := get_implied_value(target_type)):
            return implied_value
        raise
    return convert_value(target_type, source)


def _convert_to_object(
    interpreter: BaseInterpreter, declared_type: Lazy, value: Lazy, name: str
) -> Lazy:
    """Return `value` converted to `declared_type`: an array, a struct or a pointer to a struct."""
    type_payload, payload = declared_type.payload, value.payload
    if isinstance(type_payload, ArrayType):
        if is_object(payload):
            return copy_value(interpreter, value, name)
        return copy_with_aliases(make_pointer_type(interpreter, type_payload.element), [value])
    if declared_type().type.element:
        return (
            value.with_lvalue(None)
            if isinstance(payload, VariableAddress | Scope)
            else copy_with_aliases(declared_type.with_lvalue(None), [value])
        )
    if isinstance(payload, Scope) and payload.kind == "object":
        if is_same_cpp_type(interpreter, make_ready(payload.parent), make_ready(type_payload)):
            return copy_value(interpreter, value, name)
    elif isinstance(payload, Scope | ExternalName) or not isinstance(
        value.compute_outcome(), Value
    ):
        return value.with_lvalue(None)
    return direct_initialize(
        interpreter, declared_type, [value], name, is_braced=False, is_implicit=True
    )


def direct_initialize(
    interpreter: BaseInterpreter,
    declared_type: Lazy,
    arguments: Sequence[Lazy],
    name: str = "",
    *,
    is_braced: bool = True,
    is_implicit: bool = False,
    designators: Sequence[Lazy] = (),
) -> Lazy:
    """Return the value that `declared_type name{arguments};` creates.

    `designators` names the fields that `arguments` initialize. If construction fails, it is treated
    as an uninterpreted call, and the result holds the error.
    """
    type_payload = declared_type.payload
    if (
        arguments
        and isinstance(type_payload, ExternalName)
        and type_payload.is_bare
        and type_payload.path[-1:] == ("array",)
    ):
        declared_type = make_ready(
            type_payload := ArrayType(infer_type(interpreter, arguments[0]), len(arguments), True)
        )
    try:
        if isinstance(type_payload, ArrayType):
            return _construct_array(interpreter, declared_type, arguments, name, is_zeroed=True)
        if (
            isinstance(type_payload, Scope)
            and type_payload.struct
            and not declared_type().type.element
        ):
            if (
                len(arguments) == 1
                and is_object(source := arguments[0].payload)
                and not is_implicit
                and is_same_cpp_type(
                    interpreter, make_ready(source.parent), make_ready(type_payload)
                )
            ):
                return copy_value(interpreter, arguments[0], name)
            return _construct_object(
                interpreter,
                type_payload,
                arguments,
                name,
                designators,
                is_zeroed=not is_implicit or is_braced,
            )
        if isinstance(type_payload, OverloadSet) or designators:
            raise LayoutError(f"unsupported constructor arguments for {type_payload}")
        return _construct_library_type(interpreter, declared_type, arguments, name)
    except LayoutError as error:
        failure = Lazy.from_outcome(error.with_traceback(None))
        interpreter.apply_opaque_call(failure, arguments)
        return failure


def _construct_library_type(
    interpreter: BaseInterpreter, declared_type: Lazy, arguments: Sequence[Lazy], name: str
) -> Lazy:
    """Construct a value of a deduced, built-in or library type from `arguments`."""
    type_payload, is_single = (
        declared_type.payload,
        len(arguments) == 1 and not is_braced_list(arguments[0]),
    )
    if is_deduced(declared_type) and isinstance(type_payload, ExternalName) and arguments:
        if type_payload.path[-1] == "auto":
            return (
                copy_value(interpreter, arguments[0])
                if is_single
                else make_ready(ItemSequence("braces", (*arguments,)))
            )
        return interpreter.dispatch_call(
            declared_type.with_lvalue(None), arguments, (), interpreter.global_scope
        )
    if is_single and isinstance(type_payload, DType | Pointer | Scope):
        return copy_initialize(interpreter, declared_type, arguments[0], name)
    if (
        not arguments
        and isinstance(type_payload, ExternalName)
        and (is_tag_type(type_payload) or type_payload.is_unknown)
    ):
        return declared_type.with_lvalue(None)
    if not (
        isinstance(type_payload, ExternalName)
        and type_payload.path[-1:]
        and (type_payload.path[-1] in CONTAINER_TYPES or is_cute_name(type_payload.path[-1]))
    ):
        interpreter.apply_call_if_opaque(declared_type, arguments)
    interpreter.mark_escaped(arguments)
    result = declared_type.derive_deferred(
        partial(
            _compute_constructed_value,
            interpreter,
            declared_type,
            [*map(_convert_braces_to_tuple, arguments)],
        )
    )
    result.references = frozenset()
    return result.compute_if(
        declared_type.is_ready and not isinstance(type_payload, ExternalName) and not arguments
    )


def _convert_braces_to_tuple(lazy: Lazy) -> Lazy:
    payload = lazy.payload
    return (
        make_ready(ItemSequence("tuple", (*map(_convert_braces_to_tuple, payload.items),)))
        if isinstance(payload, ItemSequence)
        else lazy
    )


def _compute_constructed_value(
    interpreter: BaseInterpreter, declared_type: Lazy, arguments: Sequence[Lazy]
) -> Value:
    """Return the value that the library type `declared_type` has when built from `arguments`.

    Raise `LayoutError` if the type and the arguments do not determine it.
    """
    name = declared_type.payload
    if (
        isinstance(name, ExternalName)
        and name.path[-1:] == ("Layout",)
        and name.template_arguments
        and arguments
    ):
        pairs = zip(name.template_arguments, arguments, strict=False)
        components = [convert_value(*interpreter.force_all(pair)) for pair in pairs]
        if len(components) == len(name.template_arguments):
            return interpreter.evaluate_node(make_call_node("make_layout", *components))
    type_value = interpreter.force_value(declared_type)
    type_payload = type_value.payload
    if is_integer_type(type_payload) and not arguments:
        return cast_integer(make_value(0), str(type_payload))
    if isinstance(type_payload, tuple) and is_dynamic(type_payload) and arguments:
        values = interpreter.force_all(arguments)
        is_tuple_copy = (
            len(values) == 1 and isinstance(values[0].payload, tuple) and len(type_payload) > 1
        )
        return convert_value(type_value, values[0] if is_tuple_copy else make_tuple_value(values))
    if isinstance(type_payload, DType) and len(arguments) == 1:
        return _force_converted(interpreter, declared_type, arguments[0])
    if implied_value := get_implied_value(type_value):
        return implied_value
    if is_dynamic(type_payload):
        raise LayoutError("the type has dynamic integers, whose values it does not determine")
    if arguments:
        raise NotLayoutError("unsupported constructor call of a library type")
    return type_value.with_type(TypeInfo(type_value.type.name))


def default_initialize(interpreter: BaseInterpreter, declared_type: Lazy, name: str) -> Lazy | None:
    """Return the value that `declared_type name;` creates, or None if it is indeterminate."""
    type_payload = declared_type.payload
    if isinstance(type_payload, ArrayType):
        return _construct_array(interpreter, declared_type, (), name, is_zeroed=False)
    if isinstance(type_payload, Scope) and type_payload.struct and not declared_type().type.element:
        return direct_initialize(
            interpreter, declared_type, (), name, is_braced=False, is_implicit=True
        )
    if isinstance(type_payload, DType | Scope | OverloadSet) or (
        isinstance(type_payload, ExternalName)
        and type_payload.is_bare
        and not is_cute_name(type_payload.path[-1])
    ):
        return None
    if isinstance(type_payload, int) or is_raw_pointer(type_payload) or is_empty_type(type_payload):
        return declared_type.with_lvalue(None)

    def compute_value() -> Value:
        type_value = interpreter.force_value(declared_type)
        if isinstance(type_value.payload, DType) and not get_implied_value(type_value):
            return interpreter.force_value(make_ready(ExternalName((name,), is_unknown=True)))
        return _compute_constructed_value(interpreter, declared_type, ())

    return declared_type.derive_deferred(compute_value)


def _construct_array(
    interpreter: BaseInterpreter,
    declared_type: Lazy,
    initializers: Sequence[Lazy],
    name: str,
    *,
    is_zeroed: bool,
) -> Lazy:
    """Return a new array of `declared_type`, whose first elements are `initializers`.

    The other elements are value-initialized if `is_zeroed`, and else default-initialized.
    """
    array_type = declared_type.payload
    assert isinstance(array_type, ArrayType)
    if array_type.is_std_array and len(initializers) == 1 and is_object(initializers[0].payload):
        return copy_value(interpreter, initializers[0], name)
    if (
        array_type.is_std_array
        and len(initializers) == 1
        and isinstance(nested_list := initializers[0].payload, ItemSequence)
    ):
        initializers = nested_list.items
    length = len(initializers) if array_type.length is None else array_type.length
    array = interpreter.create_scope(interpreter.global_scope, "array", name)
    array.template_arguments, array.traits = (
        [make_ready(replace(array_type, length=length))],
        set() if array_type.is_std_array else {"decays"},
    )
    if len(initializers) > length:
        raise LayoutError("unsupported brace elision in an array initializer; add the inner braces")
    for index in range(length):
        interpreter.count_step()
        variable = _add_field(
            interpreter,
            array,
            str(index),
            _format_field_name(name or "an array", str(index)),
            array_type.element,
        )
        _initialize_variable(
            interpreter,
            variable,
            _initialize_member(
                interpreter,
                array_type.element,
                next(iter(initializers[index:]), None),
                variable.name,
                is_zeroed,
            ),
        )
    return make_ready(array)


def _initialize_member(
    interpreter: BaseInterpreter,
    member_type: Lazy,
    initializer: Lazy | None,
    name: str,
    is_zeroed: bool,
) -> Lazy | None:
    """Return the initial value of a field or an element, or None if it is indeterminate.

    Without an `initializer`, it is value-initialized if `is_zeroed`. Raise `LayoutError` for brace
    elision.
    """
    if initializer is None:
        return (
            direct_initialize(interpreter, member_type, (), name)
            if is_zeroed
            else default_initialize(interpreter, member_type, name)
        )
    type_payload = member_type.payload
    is_aggregate = isinstance(type_payload, ArrayType) or (
        isinstance(type_payload, Scope)
        and type_payload.struct
        and not member_type().type.element
        and CONSTRUCTOR not in type_payload.variables
    )
    if is_aggregate and not (is_braced_list(initializer) or is_object(initializer.payload)):
        raise LayoutError("unsupported brace elision in a struct initializer; add the inner braces")
    return copy_initialize(interpreter, member_type, initializer, name)


def get_direct_fields(struct: Scope) -> list[DefinitionStatement]:
    """Return the non-static data members that `struct` itself declares."""
    return [
        member
        for member in struct.members
        if isinstance(member, DefinitionStatement) and member.kind == "field"
    ]


def iter_all_fields(struct: Scope) -> Iterator[tuple[Scope, DefinitionStatement]]:
    """Yield each field of `struct` with the class that declares it, base classes first."""
    for owner in reversed([*iter_class_hierarchy(struct)]):
        yield from ((owner, field) for field in get_direct_fields(owner))


def has_trackable_fields(struct: Scope) -> bool:
    """Return whether an object of `struct` can be modeled as one variable for each field.

    Every class in its hierarchy must be simple and defined, with at most one base, and the field
    names must be unique.
    """
    structs, names = (
        [*iter_class_hierarchy(struct)],
        [field.name for _, field in iter_all_fields(struct)],
    )
    has_one_base = all(
        len(ancestor.bases) == len([*ancestor.iter_known_bases()]) <= 1 for ancestor in structs
    )
    is_defined = all(
        ancestor.struct
        and ancestor.struct.is_simple
        and ancestor.overload_set
        and ancestor.struct not in ancestor.overload_set.forward_declarations
        for ancestor in structs
    )
    return has_one_base and is_defined and len(names) == len({*names})


def _construct_object(
    interpreter: BaseInterpreter,
    struct: Scope,
    arguments: Sequence[Lazy],
    name: str,
    designators: Sequence[Lazy],
    *,
    is_zeroed: bool,
) -> Lazy:
    """Return a new object of `struct`, constructed from `arguments`.

    If its fields cannot be tracked, only the type is, and `struct` itself represents the object.
    """
    if not has_trackable_fields(struct):
        interpreter.apply_opaque_call(make_ready(None), arguments)
        return make_ready(struct)
    instance = interpreter.create_scope(struct, "object")
    for owner, field in iter_all_fields(struct):
        interpreter.count_step()
        variable = _add_field(
            interpreter,
            instance,
            field.name,
            _format_field_name(name or struct.path[-1], field.name),
            _evaluate_field_type(interpreter, owner, field),
        )
        _initialize_variable(interpreter, variable, None)
        if isinstance(field.type, OperatorExpression) and field.type.symbol == "ptr":
            instance.qualifiers[field.name] = TypeInfo(element=TypeInfo())
            instance.traits.add("points")
    with interpreter.enter_call():
        _run_constructor(interpreter, instance, struct, arguments, designators, is_zeroed=is_zeroed)
    return make_ready(instance)


def _evaluate_field_type(
    interpreter: BaseInterpreter, owner: Scope, field: DefinitionStatement
) -> Lazy:
    return interpreter.evaluate_expression(field.type, owner) if field.type else AUTO


def _run_constructor(
    interpreter: BaseInterpreter,
    instance: Scope,
    struct: Scope,
    arguments: Sequence[Lazy],
    designators: Sequence[Lazy],
    *,
    is_zeroed: bool,
) -> None:
    """Initialize the `struct` part of `instance` with a constructor, or else as an aggregate."""
    if (constructor := struct.variables.get(CONSTRUCTOR)) and isinstance(
        overload_set := constructor.value.payload, OverloadSet
    ):
        interpreter.dispatch_call(
            make_ready(replace(overload_set, receiver=make_ready(instance))), arguments, (), struct
        )
        return
    field_names = [str(designator.payload) for designator in designators] or (
        struct.struct.fields if struct.struct else ()
    )
    if len(arguments) > len(field_names) or (arguments and struct.bases):
        raise LayoutError(f"unsupported constructor arguments for {struct}")
    initialize_members(
        interpreter,
        instance,
        struct,
        dict(zip(field_names, arguments, strict=False)),
        is_zeroed=is_zeroed,
    )


def create_member_scope(
    interpreter: BaseInterpreter, parent_scope: Scope, instance: Scope | None
) -> Scope:
    """Return a child of `parent_scope`, which is in a struct, that defines `this`.

    It also holds the fields of `instance` that unqualified lookup finds there.
    """
    struct = next(
        enclosing for enclosing in parent_scope.iter_enclosing() if enclosing.kind == "struct"
    )
    member_scope = interpreter.create_scope(parent_scope, "block")
    is_instance = (
        instance
        and instance.kind == "object"
        and instance.parent
        and struct in iter_class_hierarchy(instance.parent)
    )
    this = (
        make_ready(VariableAddress(interpreter.create_variable(make_ready(instance), "this")))
        if is_instance
        else make_ready(struct)
    )
    member_scope.variables["this"] = Variable("this", this, 0, is_constant=True)
    for ancestor in (
        iter_class_hierarchy(struct, include_dependent=False) if is_instance and instance else ()
    ):
        fields = (
            field.name
            for field in get_direct_fields(ancestor)
            if ancestor is struct or field.name not in struct.variables
        )
        member_scope.variables |= {name: instance.variables[name] for name in fields}  # type: ignore[union-attr]
    member_scope.kind = "members"
    return member_scope


def initialize_members(
    interpreter: BaseInterpreter,
    instance: Scope,
    struct: Scope,
    field_values: Mapping[str, Lazy],
    *,
    is_zeroed: bool = False,
    member_initializers: Sequence[tuple[str, Sequence[Expression]]] = (),
    frame: Scope | None = None,
) -> None:
    """Initialize the base class and then the fields of `struct` in `instance`, in order.

    `field_values` holds the values of an aggregate initialization. `member_initializers` are a
    constructor's, and are evaluated in its `frame`.
    """
    initializers_by_name, fields = dict(member_initializers), get_direct_fields(struct)
    base_initializers = [
        expressions
        for name, expressions in member_initializers
        if name not in (field.name for field in fields)
    ]
    if base_initializers and (
        len(base_initializers) > 1 or not struct.bases or struct.path[-1] in initializers_by_name
    ):
        raise LayoutError("unsupported delegating constructor or base initializer list")
    for base in struct.iter_known_bases():
        _run_constructor(
            interpreter,
            instance,
            base,
            interpreter.evaluate_operands(base_initializers[0], frame)
            if base_initializers and frame
            else (),
            (),
            is_zeroed=is_zeroed,
        )
    for field in fields:
        variable, field_type = (
            instance.variables[field.name],
            _evaluate_field_type(interpreter, struct, field),
        )
        if frame and field.name in initializers_by_name:
            value: Lazy | None = direct_initialize(
                interpreter,
                field_type,
                interpreter.evaluate_operands(initializers_by_name[field.name], frame),
                variable.name,
            )
        elif field.value and field.name not in field_values:
            value = copy_initialize(
                interpreter,
                field_type,
                interpreter.evaluate_expression(
                    field.value, create_member_scope(interpreter, struct, instance)
                ),
                variable.name,
            )
        else:
            value = _initialize_member(
                interpreter, field_type, field_values.get(field.name), variable.name, is_zeroed
            )
        if value and not variable.override:
            interpreter.assign_variable(variable, interpreter.attach_name(value, variable.name))


def convert_to_deduced_type(interpreter: BaseInterpreter, initial_value: Lazy, value: Lazy) -> Lazy:
    """Return `value` converted for an `auto` variable, whose type is that of `initial_value`."""

    def compute_value() -> Value:
        """Force `value`, but `initial_value` in a trial, since the type fixes the static layout."""
        return interpreter.force_value(initial_value if ACTIVE_PLACEHOLDER.get() else value)

    if initial_value.may_be_layout and getattr(value.payload, "is_runtime", False):
        return copy_with_aliases(Lazy(compute_value), [initial_value, value])
    deduced_type = (
        AUTO
        if isinstance(initial_value.payload, EAGER_TYPES)
        else infer_type(interpreter, initial_value)
    )
    return copy_initialize(interpreter, deduced_type, value)
