"""Python's classes and instances. Each attribute is a variable, whichever code assigns it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from layouts.core.errors import LayoutError
from layouts.frontend.ast import StructDefinition, collect_assigned_names, collect_identifiers
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.interpreter.lazy_values import UNBOUND, Lazy, Variable, make_ready
from layouts.frontend.interpreter.scopes import (
    ExternalName,
    ItemSequence,
    KeywordArguments,
    NativeObject,
    OverloadSet,
    Scope,
    collect_references,
    copy_with_aliases,
)

ENUM_AUTO = ExternalName(("enum.auto()",), is_unknown=True)
_IGNORED_BASES = ("object", "ABC", "Generic", "Protocol")
_TRAIT_BY_BASE = {"NamedTuple": "tuple", "Enum": "enum", "IntEnum": "int_enum"}


def create_class(interpreter: BaseInterpreter, struct: StructDefinition, scope: Scope) -> Lazy:
    """Execute the class definition `struct` in `scope`, and return the class.

    A class with an unknown base gets the trait "unknown_base". The members of an `Enum`
    become objects, and members with equal values are aliases.
    """
    class_scope = interpreter.create_scope(scope, "struct", struct.name)
    class_scope.struct, class_scope.traits = struct, set() if struct.is_simple else {"hooks"}
    for base in (interpreter.evaluate_expression(expression, scope) for expression in struct.bases):
        base_name = (
            base.payload.path[-1]
            if isinstance(base.payload, ExternalName) and base.payload.path
            else ""
        )
        if isinstance(base.payload, Scope):
            class_scope.bases.append(base)
            class_scope.traits |= base.payload.traits - {"dataclass"}
        elif base_name not in _IGNORED_BASES:
            class_scope.traits.add(_TRAIT_BY_BASE.get(base_name, "unknown_base"))
    interpreter.executors[-1].trace.class_bodies.append(
        interpreter.execute_in_frame(struct.body, class_scope)
    )
    members: dict[object, Lazy] = {}
    previous_value: object = 0
    for variable in (
        class_scope.variables.values() if class_scope.traits & {"enum", "int_enum"} else ()
    ):
        if variable.value.payload == ENUM_AUTO and isinstance(previous_value, int):
            variable.value = make_ready(previous_value + 1)
        previous_value = (
            previous_value
            if isinstance(variable.value.payload, OverloadSet) or variable.value is UNBOUND
            else variable.value.payload
        )
    for name, variable in class_scope.variables.items() if "enum" in class_scope.traits else ():
        if not isinstance(variable.value.payload, OverloadSet) and name[0] not in "_$":
            member = replace(interpreter.create_scope(class_scope, "object"), traits={"enum"})
            member.variables = {
                key: Variable(key, value, member.created_time, is_constant=True)
                for key, value in (("value", variable.value), ("name", make_ready(name)))
            }
            is_hashable = isinstance(variable.value.payload, int | str)
            variable.value = members.setdefault(
                variable.value.payload if is_hashable else variable, make_ready(member)
            )
    return make_ready(class_scope)


def compute_mro(class_scope: Scope) -> list[Scope]:
    """Return the method resolution order of `class_scope`, by C3 linearization."""
    linearizations = [
        sequence
        for sequence in (
            *map(compute_mro, class_scope.iter_known_bases()),
            [*class_scope.iter_known_bases()],
        )
        if sequence
    ]
    mro = [class_scope]
    while linearizations:
        heads = (
            sequence[0]
            for sequence in linearizations
            if not any(sequence[0] in other[1:] for other in linearizations)
        )
        mro.append(next(heads, linearizations[0][0]))
        linearizations = [
            remainder
            for sequence in linearizations
            if (remainder := [base for base in sequence if base is not mro[-1]])
        ]
    return mro


def get_class(payload: object) -> Scope | None:
    """Return the class of an instance or a named tuple, a class itself, or else None."""
    if isinstance(payload, Scope):
        return payload.parent if payload.is_object else payload
    return payload.struct if isinstance(payload, ItemSequence) else None


def find_class_variable(classes: Sequence[Scope], name: str) -> Variable | None:
    """Return the variable `name` of the first of `classes` in which it is bound, or None."""
    return next(
        (
            class_scope.variables[name]
            for class_scope in classes
            if name in class_scope.variables and class_scope.variables[name].value is not UNBOUND
        ),
        None,
    )


def iter_methods(class_scope: Scope) -> Iterator[OverloadSet]:
    """Iterate over the methods of `class_scope`, including inherited ones."""
    payloads = (
        variable.value.payload
        for base in compute_mro(class_scope)
        for variable in base.variables.values()
    )
    return (payload for payload in payloads if isinstance(payload, OverloadSet))


def get_attribute_variable(interpreter: BaseInterpreter, owner: Scope, name: str) -> Variable:
    """Return the variable for the attribute `name` of `owner`, creating it if needed.

    The variable is volatile if `owner` has escaped.
    """
    if name not in owner.variables:
        display_name = f"self.{name}" if owner.is_object else name
        owner.variables[name] = Variable(
            display_name,
            UNBOUND,
            owner.created_time,
            override=interpreter.find_override(owner, display_name),
        )
    if owner.is_object and (escape_flag := interpreter.get_escape_flag(owner).value).is_volatile:
        interpreter.mark_volatile(owner.variables[name], str(escape_flag.payload))
    return owner.variables[name]


def get_attribute(
    interpreter: BaseInterpreter, owner: Lazy, name: str, classes: Sequence[Scope] | None = None
) -> Lazy:
    """Return the attribute `name` of `owner`, a class, an instance or a named tuple.

    For `super()`, `classes` is the remainder of the method resolution order.
    """
    payload, class_scope = owner.payload, get_class(owner.payload)
    assert class_scope is not None
    if name == "__class__":
        return make_ready(class_scope)
    class_variable = find_class_variable(
        compute_mro(class_scope) if classes is None else classes, name
    )
    method = (
        class_variable.value.payload
        if class_variable and isinstance(class_variable.value.payload, OverloadSet)
        else None
    )
    if isinstance(payload, ItemSequence) and name in (
        keys := [key.payload for key in payload.keys]
    ):
        return payload.items[keys.index(name)]
    if isinstance(payload, Scope) and payload.is_object and classes is None:
        if name == "__dict__" or (
            "__getattr__" in class_scope.variables
            and not class_variable
            and name not in payload.variables
        ):
            interpreter.mark_escaped([owner])
        if method is None or (name in payload.variables and method.decorator != "property"):
            variable = get_attribute_variable(interpreter, payload, name)
            may_be_set_externally = (
                interpreter.get_escape_flag(payload).value is not UNBOUND and method is None
            )
            if assumed_value := _infer_assumed_attribute(interpreter, payload, name):
                return assumed_value
            if variable.value is not UNBOUND:
                return interpreter.read_variable(variable)
            if may_be_set_externally or not class_variable:
                interpreter.journal.reads.append(variable)
                unknown_value = interpreter.get_override_or_unknown(variable)
                return (
                    make_ready(replace(unknown_value.payload, derived_object=payload))
                    if isinstance(unknown_value.payload, ExternalName)
                    and "unknown_base" in class_scope.traits
                    else unknown_value
                )
    if class_variable is None:
        return make_ready(
            ExternalName(
                (f"{class_scope.path[-1]}.{name}",),
                is_unknown=True,
                derived_object=payload if isinstance(payload, Scope) else None,
            )
        )
    return (
        _bind_method(interpreter, owner, method, name)
        if method
        else interpreter.read_variable(class_variable)
    )


def _bind_method(interpreter: BaseInterpreter, owner: Lazy, method: OverloadSet, name: str) -> Lazy:
    """Return `method` bound to `owner` as its decorator specifies, or a property's value."""
    payload = owner.payload
    if method.decorator == "classmethod":
        return make_ready(replace(method, receiver=make_ready(get_class(payload))))
    if method.decorator == "staticmethod" or method.receiver or payload is get_class(payload):
        return make_ready(method)
    bound = make_ready(replace(method, receiver=owner))
    if method.decorator not in ("property", "cached_property"):
        return bound
    value = interpreter.call_function(bound, (), (), interpreter.global_scope)
    if method.decorator == "cached_property" and isinstance(payload, Scope):
        interpreter.assign_variable(get_attribute_variable(interpreter, payload, name), value)
    return value


def _infer_assumed_attribute(
    interpreter: BaseInterpreter, instance: Scope, name: str
) -> Lazy | None:
    """Return the attribute `name` of an assumed `instance` if another method may have set it.

    For a method with no caller in the file, it is unknown which other methods ran before it. The
    value is known only if exactly one method sets it and `__init__` does not. Return None if the
    attribute's variable can be read normally.
    """
    snapshot_variable, variable = instance.variables.get("$assumed"), instance.variables[name]
    if snapshot_variable is None or variable.override or not instance.parent:
        return None
    snapshot = snapshot_variable.value.payload
    assert isinstance(snapshot, Scope)
    if variable.value is not (
        snapshot.variables[name].value if name in snapshot.variables else UNBOUND
    ):
        return None
    setters = [
        method
        for method in iter_methods(instance.parent)
        if variable.name in collect_assigned_names(method.first_definition)
        and str(method) != "__init__"
    ]
    active_functions = [
        function
        for executor in interpreter.executors
        if setters and (function := executor.frame.function)
    ]
    setters = [
        setter
        for setter in setters
        if not any(
            str(setter) in (active.name, *collect_identifiers(active))
            for active in active_functions
        )
    ]
    if not setters or isinstance(variable.value.payload, Scope | OverloadSet):
        return None
    is_set = variable.value is not UNBOUND and variable.value.payload is not None
    attributes = (
        _simulate_setter(interpreter, snapshot, setters[0])
        if len(setters) == 1 and not is_set
        else {}
    )
    if name not in attributes or collect_references(attributes[name]):
        setter_names = " and ".join(map(str, [*(["__init__"] if is_set else []), *setters]))
        return copy_with_aliases(
            interpreter.get_override_or_unknown(variable, f"assigned in {setter_names}"),
            [variable.value],
        )
    return attributes[name]


def _copy_instance(interpreter: BaseInterpreter, instance: Scope) -> Scope:
    """Return a shallow copy of `instance` with new variables."""
    created_time = interpreter.journal.advance_time()
    variables = {
        name: replace(variable, created_time=created_time)
        for name, variable in instance.variables.items()
    }
    return replace(instance, created_time=created_time, variables=variables)


def _simulate_setter(
    interpreter: BaseInterpreter, snapshot: Scope, setter: OverloadSet
) -> dict[str, Lazy]:
    """Return the attributes that the object `snapshot` would have after a call of `setter`."""
    if snapshot.parent not in setter.instances:
        setter.instances[snapshot.parent] = make_ready({})  # ends the recursion if it re-enters
        copy = _copy_instance(interpreter, snapshot)
        mark_assumed(interpreter, copy)
        with interpreter.isolate_effects(), interpreter.enter_frame(copy):
            interpreter.call_function(
                make_ready(replace(setter, receiver=make_ready(copy))), (), (), copy
            )
            attributes = (
                (name, variable.value)
                for name, variable in copy.variables.items()
                if variable.value is not UNBOUND
            )
            setter.instances[snapshot.parent] = make_ready(
                {name: interpreter.capture_snapshot(value) for name, value in attributes}
            )
    return cast(dict[str, Lazy], setter.instances[snapshot.parent].payload)


def mark_assumed(interpreter: BaseInterpreter, instance: Scope) -> None:
    """Store a snapshot of `instance` in it, to detect later which attributes are unchanged."""
    snapshot = make_ready(_copy_instance(interpreter, instance))
    instance.variables["$assumed"] = Variable(
        "$assumed", snapshot, interpreter.journal.advance_time(), is_constant=True
    )


def invalidate_attributes(interpreter: BaseInterpreter, instance: Scope) -> None:
    """Invalidate all attributes of `instance`, which a method from another file may assign."""
    cause = f"line {interpreter.current_span.line} calls a method that is not in this file"
    for name, variable in [*instance.variables.items()] if instance.is_object else ():
        if name[0] != "$" and variable.value is not UNBOUND:
            interpreter.mark_escaped([variable.value], cause)
            interpreter.invalidate_variable(variable, cause)
    interpreter.assign_variable(interpreter.get_escape_flag(instance), make_ready(None))


def evaluate_super(interpreter: BaseInterpreter, scope: Scope) -> Lazy:
    """Return the proxy that `super()` yields in `scope`."""
    frame = next(
        (
            enclosing
            for enclosing in scope.iter_enclosing()
            if enclosing.function and enclosing.parent and enclosing.parent.kind == "struct"
        ),
        None,
    )
    if not (frame and frame.function and frame.function.parameters):
        raise LayoutError("super() is supported only inside a method")
    owner = interpreter.read_variable(frame.variables[frame.function.parameters[0].name])
    class_scope = get_class(owner.payload)
    if class_scope is None or frame.parent not in (mro := compute_mro(class_scope)):
        interpreter.mark_escaped([owner])
        raise LayoutError("cannot determine the instance that super() refers to")
    remaining_classes = mro[mro.index(frame.parent) + 1 :]

    def get_member(name: str) -> Lazy:
        if (
            not find_class_variable(remaining_classes, name)
            and "unknown_base" not in class_scope.traits
        ):
            return make_ready(NativeObject((), call=lambda *_: make_ready(None)))
        return get_attribute(interpreter, owner, name, remaining_classes)

    return make_ready(NativeObject((owner,), get_member=get_member))


def _bind_fields(
    interpreter: BaseInterpreter,
    class_scope: Scope,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
) -> dict[str, Lazy | None]:
    """Return the value of each field of a dataclass or named tuple, or None if it has none.

    `arguments` and `keywords` are those of the constructor call.
    """
    classes = [
        base
        for base in reversed(compute_mro(class_scope))
        if base.struct and base.traits & {"dataclass", "tuple"}
    ]
    names = [*dict.fromkeys(name for base in classes if base.struct for name in base.struct.fields)]
    defaults = {
        name: interpreter.read_variable(variable)
        for name in names
        if (variable := find_class_variable(compute_mro(class_scope), name))
    }
    is_order_unknown = "_" in names or any(map(interpreter.is_fully_unknown, defaults.values()))
    if len(arguments) > len(names) or (
        arguments and ("unknown_base" in class_scope.traits or is_order_unknown)
    ):
        raise LayoutError(
            f"cannot match the positional arguments to the fields of {class_scope.path[-1]}"
        )
    provided = dict(zip(names, arguments, strict=False)) | dict(keywords)
    for name, default in defaults.items():
        if (
            name not in provided
            and isinstance(default.payload, ItemSequence)
            and default.payload.kind == "pack"
        ):
            defaults[name] = interpreter.call_function(
                default.payload.items[0], (), (), class_scope
            )
    return dict.fromkeys(names) | defaults | provided


def replace_fields(interpreter: BaseInterpreter, instance: Lazy, changes: KeywordArguments) -> Lazy:
    """Evaluate `dataclasses.replace(instance, **changes)`."""
    class_scope = get_class(instance.payload)
    if class_scope is None or "dataclass" not in class_scope.traits:
        raise LayoutError("dataclasses.replace needs a known dataclass instance")
    names = _bind_fields(interpreter, class_scope, (), ())
    fields = {name: get_attribute(interpreter, instance, name) for name in names} | dict(changes)
    return create_instance(interpreter, class_scope, (), [*fields.items()])


def create_named_tuple_class(
    interpreter: BaseInterpreter, name: str, fields: Sequence[str]
) -> Lazy:
    class_scope = interpreter.create_scope(interpreter.global_scope, "struct", name)
    class_scope.struct, class_scope.traits = (
        StructDefinition(name, interpreter.current_span, (), (), fields=(*fields,)),
        {"tuple"},
    )
    return make_ready(class_scope)


def create_instance(
    interpreter: BaseInterpreter,
    class_scope: Scope,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
) -> Lazy:
    """Return a new instance of `class_scope`, initialized with `arguments` and `keywords`."""
    if class_scope.traits & {"hooks", "enum", "int_enum"}:
        interpreter.mark_escaped(map(make_ready, iter_methods(class_scope)))
        raise LayoutError(
            f"unsupported call of {class_scope.path[-1]}, an enum or a class with creation "
            "or attribute hooks"
        )
    if "tuple" in class_scope.traits:
        fields = _bind_fields(interpreter, class_scope, arguments, keywords)
        items = (
            value or make_ready(ExternalName((name,), is_unknown=True))
            for name, value in fields.items()
        )
        return make_ready(
            ItemSequence("tuple", (*items,), (*map(make_ready, fields),), class_scope)
        )
    instance = interpreter.create_scope(class_scope, "object")
    initializer_class = next(
        (
            base
            for base in compute_mro(class_scope)
            if "__init__" in base.variables or "dataclass" in base.traits
        ),
        None,
    )
    if initializer_class and "__init__" in initializer_class.variables:
        interpreter.call_function(
            get_attribute(interpreter, make_ready(instance), "__init__"),
            arguments,
            keywords,
            class_scope,
        )
    elif initializer_class:
        for name, value in _bind_fields(interpreter, class_scope, arguments, keywords).items():
            variable = get_attribute_variable(interpreter, instance, name)
            interpreter.assign_variable(
                variable,
                interpreter.get_override_or_unknown(variable)
                if variable.override or not value
                else interpreter.attach_name(value, variable.name),
            )
        if find_class_variable(compute_mro(class_scope), "__post_init__"):
            interpreter.call_function(
                get_attribute(interpreter, make_ready(instance), "__post_init__"),
                (),
                (),
                class_scope,
            )
    elif "unknown_base" in class_scope.traits:
        interpreter.mark_escaped([*arguments, *(value for _, value in keywords)])
        invalidate_attributes(interpreter, instance)
    return make_ready(instance)
