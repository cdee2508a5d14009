"""Declaration of the members of C++ namespaces and structs, and template instantiation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.frontend.ast import (
    DefinitionStatement,
    Expression,
    FunctionDefinition,
    NamespaceDefinition,
    Parameter,
    SimpleStatement,
    Statement,
    StructDefinition,
    TemplateDefinition,
    UsingDirective,
    collect_unqualified_names,
)
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp.name_lookup import (
    lookup_unqualified,
    merge_overload_sets,
    resolve_if_deferred,
)
from layouts.frontend.cpp.template_deduction import (
    TemplateMatch,
    expand_packs,
    make_pack,
    select_most_specialized,
)
from layouts.frontend.cpp.traits_specializations import (
    TRAITS_TEMPLATES,
    OperationMatch,
    declare_traits_template,
    is_traits_template,
)
from layouts.frontend.cpp.type_traits import SubstitutionError
from layouts.frontend.interpreter.interpreter_state import StepLimitExceeded, to_layout_error
from layouts.frontend.interpreter.lazy_values import Lazy, LazyDeclaration, Variable, make_ready
from layouts.frontend.interpreter.scopes import Definition, ExternalName, OverloadSet, Scope
from layouts.sheets.values import TypeInfo


def is_definition(statement: DefinitionStatement) -> bool:
    """Return whether `statement` defines a struct, a template or a named function.

    A lambda does not count, because it is the value of a variable.
    """
    return isinstance(statement.value, StructDefinition | TemplateDefinition) or (
        isinstance(statement.value, FunctionDefinition) and bool(statement.value.name)
    )


def _create_scope_view(
    interpreter: BaseInterpreter, scope: Scope, *, sees_later_members: bool = False
) -> Scope:
    """Return a child of `scope` in which only the declarations made so far are visible.

    With `sees_later_members`, a struct's later members are visible too, as they are in its member
    functions.
    """
    is_complete = sees_later_members and scope.kind == "struct"
    return Scope(
        scope.path,
        scope,
        "block",
        visibility_cutoff=None if is_complete else interpreter.journal.time,
    )


def defer_declaration(
    interpreter: BaseInterpreter, scope: Scope, evaluate: Callable[[], Lazy]
) -> LazyDeclaration:
    """Return a declaration that calls `evaluate` in `scope` on first use, with no side effects."""

    def evaluate_declaration() -> Lazy:
        interpreter.context.check_interruption()
        is_template = scope.struct and scope.struct.template_parameters
        try:
            with (
                interpreter.isolate_effects(),
                interpreter.enter_frame(scope),
                interpreter.enter_call() if is_template else contextlib.nullcontext(),
            ):
                return evaluate()
        except (StepLimitExceeded, RecursionError) as error:
            if interpreter.depth:
                raise
            return Lazy.from_outcome(to_layout_error(error))

    return LazyDeclaration(evaluate_declaration)


def _get_or_create_namespace(interpreter: BaseInterpreter, scope: Scope, name: str) -> Scope:
    namespace = scope.variables[name].value.payload if name in scope.variables else None
    if not isinstance(namespace, Scope):
        namespace = interpreter.create_scope(scope, "namespace", name)
        scope.variables[name] = Variable(
            name, make_ready(namespace), namespace.created_time, is_constant=True, is_type=True
        )
    return namespace


def declare_members(interpreter: BaseInterpreter, body: Sequence[Statement], scope: Scope) -> None:
    """Add the declarations in `body` to `scope`.

    Each member is evaluated on first use, and sees only the declarations that precede it.
    """
    for statement in body:
        if isinstance(statement, NamespaceDefinition):
            declare_members(
                interpreter,
                statement.body,
                _get_or_create_namespace(interpreter, scope, statement.name),
            )
        elif isinstance(statement, UsingDirective):
            namespace = interpreter.evaluate_expression(statement.namespace, scope).payload
            if isinstance(namespace, ExternalName) and len(namespace.path) == 1:
                namespace = _get_or_create_namespace(
                    interpreter, interpreter.global_scope, namespace.path[0]
                )
            if isinstance(namespace, Scope) and all(
                namespace is not other for _, other in scope.using_directives
            ):
                scope.using_directives.append((interpreter.journal.advance_time(), namespace))
        elif isinstance(statement, SimpleStatement) and statement.kind == "assert":
            evaluate_assertion = partial(
                interpreter.evaluate_expression,
                statement.value,
                _create_scope_view(interpreter, scope),
            )
            scope.members[statement] = defer_declaration(interpreter, scope, evaluate_assertion)
        elif isinstance(statement, DefinitionStatement):
            if statement.kind == "out_of_line":
                interpreter.global_scope.traits.update([statement.name] if statement.type else [])
            elif is_definition(statement):
                _add_definition(interpreter, statement, scope)
            elif statement.kind != "declared" or not _add_overloads(interpreter, statement, scope):
                _add_variable(interpreter, statement, scope)


def _add_variable(
    interpreter: BaseInterpreter, statement: DefinitionStatement, scope: Scope
) -> None:
    view, previous = (
        _create_scope_view(interpreter, scope, sees_later_members=statement.kind == "field"),
        scope.variables.get(statement.name),
    )
    is_shared = statement.kind == "variable" and not statement.is_constant

    def evaluate_initializer() -> Lazy:
        definition = replace(statement, kind="static") if is_shared else statement
        return interpreter.execute_definition(definition, interpreter.create_scope(view, "block"))

    created_time = previous.created_time if previous else interpreter.journal.advance_time()
    value = scope.members[statement] = defer_declaration(interpreter, scope, evaluate_initializer)
    scope.variables[statement.name] = Variable(
        statement.name,
        value,
        created_time,
        is_constant=True,
        is_type=statement.kind in ("type", "declared"),
    )
    scope.qualifiers[statement.name] = TypeInfo(
        const=statement.is_constant, reference=bool(statement.reference)
    )


def _find_local_overload_set(scope: Scope, name: str) -> OverloadSet | None:
    payload = scope.variables[name].value.payload if name in scope.variables else None
    return payload if isinstance(payload, OverloadSet) else None


def _add_overloads(interpreter: BaseInterpreter, using: DefinitionStatement, scope: Scope) -> bool:
    """Add the functions that the declaration `using other::f` names to the overloads in `scope`.

    Return whether the name denotes an overload set there.
    """
    assert using.value is not None
    imported, existing = (
        interpreter.evaluate_expression(using.value, scope).payload,
        _find_local_overload_set(scope, using.name),
    )
    if isinstance(imported, OverloadSet) and imported.functions:
        overload_set = merge_overload_sets(*filter(None, [existing]), imported)
        created_time = (
            scope.variables[using.name].created_time
            if existing
            else interpreter.journal.advance_time()
        )
        scope.variables[using.name] = Variable(
            using.name, make_ready(overload_set), created_time, is_constant=True
        )
        return True
    return existing is not None


def _add_definition(
    interpreter: BaseInterpreter, statement: DefinitionStatement, scope: Scope
) -> None:
    """Add the function, struct or template of `statement`, replacing its forward declaration."""
    definition = statement.value
    assert isinstance(definition, FunctionDefinition | StructDefinition | TemplateDefinition)
    owner = _resolve_owner_scope(interpreter, statement, scope) if statement.type else scope
    overload_set = _find_local_overload_set(owner, statement.name)
    if (
        statement.name in TRAITS_TEMPLATES
        and isinstance(definition, StructDefinition)
        and definition.specialization_arguments is not None
        and not lookup_unqualified(owner, statement.name)
    ):
        overload_set = declare_traits_template(interpreter, definition)
    if overload_set is None or type(overload_set.first_definition) is not type(definition):
        overload_set = OverloadSet({}, interpreter.journal.advance_time())
        owner.variables[statement.name] = Variable(
            statement.name,
            make_ready(overload_set),
            overload_set.created_time,
            is_constant=True,
            is_type=not isinstance(definition, FunctionDefinition),
        )
    declaration_time = interpreter.journal.advance_time()
    for previous in [
        candidate
        for candidate in overload_set.definition_scopes
        if _is_redeclaration(candidate, definition)
    ]:
        if statement.kind == "declared" and previous not in overload_set.forward_declarations:
            return
        if previous in overload_set.forward_declarations:
            declaration_time = overload_set.declaration_times.pop(previous)
            overload_set.forward_declarations.remove(previous)
            overload_set.first_declarations[definition] = overload_set.first_declarations.pop(
                previous, previous
            )
            del overload_set.definition_scopes[previous]
    overload_set.definition_scopes[definition] = _create_scope_view(
        interpreter, owner, sees_later_members=True
    )
    overload_set.declaration_times[definition] = declaration_time
    overload_set.forward_declarations.update([definition] if statement.kind == "declared" else [])
    scope.members[statement] = make_ready(overload_set)


def _is_redeclaration(previous: Definition, current: Definition) -> bool:
    if isinstance(previous, FunctionDefinition) and isinstance(current, FunctionDefinition):
        return previous.signature == current.signature and (
            previous.specialization_arguments is current.specialization_arguments is None
        )
    return (
        isinstance(current, StructDefinition)
        and previous.specialization_arguments is current.specialization_arguments is None
    )


def _resolve_owner_scope(
    interpreter: BaseInterpreter, statement: DefinitionStatement, scope: Scope
) -> Scope:
    """Return the scope that receives an out-of-line definition such as `void S::f() {...}`.

    A member of a class template gets a separate scope: it is listed, but a call does not find it.
    """
    definition = statement.value
    assert statement.type and isinstance(
        definition, FunctionDefinition | StructDefinition | TemplateDefinition
    )
    template_scope = interpreter.create_scope(scope, "block")
    bind_template_parameters(interpreter, template_scope, definition.template_parameters, {})
    owner = interpreter.evaluate_expression(statement.type, template_scope).payload
    if not isinstance(owner, Scope):
        return template_scope
    if owner.struct and owner.struct.template_parameters:
        interpreter.global_scope.traits.update(
            [statement.name] if definition.specialization_arguments is not None else []
        )
        return interpreter.create_scope(owner, "block")
    return owner


def merge_defaults(
    parameters: Sequence[Parameter], declared_parameters: Sequence[Parameter]
) -> list[Parameter]:
    """Return `parameters` with the defaults that only the `declared_parameters` specify."""
    pairs = zip(
        parameters,
        declared_parameters if len(declared_parameters) == len(parameters) else parameters,
        strict=True,
    )
    return [
        parameter._replace(default=parameter.default or declaration.default)
        for parameter, declaration in pairs
    ]


def get_template_parameters(overload_set: OverloadSet, definition: Definition) -> list[Parameter]:
    """Return the template parameters of `definition`, named, and with their declared defaults."""
    parameters = (
        parameter._replace(name=parameter.name or f"${index}")
        for index, parameter in enumerate(definition.template_parameters)
    )
    return merge_defaults(
        [*parameters],
        overload_set.first_declarations.get(definition, definition).template_parameters,
    )


def map_template_arguments(
    parameters: Sequence[Parameter], arguments: Sequence[Lazy]
) -> dict[str, Lazy]:
    """Return `arguments` by parameter name, with those of a variadic parameter as one pack."""
    bindings: dict[str, Lazy] = {}
    for index, parameter in enumerate(parameters[: len(arguments)]):
        if parameter.kind == "variadic":
            return bindings | {parameter.name: make_pack(arguments[index:])}
        bindings[parameter.name] = arguments[index]
    if len(arguments) > len(parameters):
        raise LayoutError(
            f"too many template arguments: expected {len(parameters)}, got {len(arguments)}"
        )
    return bindings


def bind_template_parameters(
    interpreter: BaseInterpreter,
    scope: Scope,
    parameters: Sequence[Parameter],
    bindings: Mapping[str, Lazy],
    *,
    is_instantiation: bool = False,
) -> None:
    """Bind each of the template `parameters` in `scope` to its value in `bindings`, or its default.

    A parameter with neither is an unknown that the user can supply. If `is_instantiation`, such a
    pack is empty instead.
    """
    for parameter in parameters:
        value, is_pack = bindings.get(parameter.name), parameter.kind == "variadic"
        if value is None and parameter.default:
            value = interpreter.evaluate_expression(parameter.default, scope)
        declared_type = (
            interpreter.evaluate_expression(parameter.type, scope) if parameter.type else None
        )
        convert = partial(interpreter.convert_to_type, declared_type) if declared_type else None
        if is_pack and (value or is_instantiation):
            value = make_pack(
                [
                    convert(item) if convert else item
                    for item in expand_packs([value] if value else [])
                ]
            )
        elif value and convert:
            value = convert(value)
        variable = interpreter.bind_variable(scope, parameter.name, value, is_constant=True)
        variable.converter, variable.is_type = None if is_pack else convert, declared_type is None
        variable.value = (
            interpreter.get_override_or_unknown(variable)
            if variable.override or not value
            else interpreter.attach_name(value.with_lvalue(None), parameter.name)
        )
        scope.template_arguments.append(variable.value)


def are_constraints_satisfied(
    interpreter: BaseInterpreter, constraints: Sequence[Expression], scope: Scope
) -> bool:
    return all(
        interpreter.is_true(interpreter.evaluate_expression(constraint, scope))
        for constraint in constraints
    )


def require_known_conditionals(
    interpreter: BaseInterpreter, definitions: Sequence[Definition]
) -> None:
    """Raise `UnknownValueError` if the existence of any of `definitions` depends on an unknown
    macro.
    """
    conditions = [
        condition
        for definition in definitions
        for condition in definition.constraints
        if getattr(condition, "symbol", "") == "unknown_macro"
    ]
    are_constraints_satisfied(interpreter, conditions, interpreter.global_scope)


def _make_instance_key(arguments: Sequence[Lazy]) -> object:
    """Return a cache key for `arguments`, or a unique object unless all are simple and have no
    notes.
    """
    is_simple = all(
        isinstance(argument.payload, int | DType | Scope) and not argument().result.notes
        for argument in arguments
    )
    return (
        tuple((type(argument.payload), argument.payload, argument().type) for argument in arguments)
        if is_simple
        else object()
    )


def instantiate_template(
    interpreter: BaseInterpreter, overload_set: OverloadSet, arguments: Sequence[Lazy]
) -> Lazy:
    """Return the instance of `overload_set` for the template `arguments`.

    That is a struct's scope, or the value of an alias template or a variable template.
    """
    if (key := _make_instance_key(arguments)) not in overload_set.instances:
        primaries = [
            definition
            for definition in overload_set.definition_scopes
            if definition.specialization_arguments is None
        ]
        if not primaries:
            raise LayoutError(
                f"{overload_set} is specialized in this file, but its primary "
                "template was not found"
            )
        primary = primaries[-1]
        scope, parameters = (
            _create_instance_scope(interpreter, overload_set, primary),
            get_template_parameters(overload_set, primary),
        )
        bind_template_parameters(
            interpreter,
            scope,
            parameters,
            map_template_arguments(parameters, arguments),
            is_instantiation=True,
        )
        require_known_conditionals(interpreter, primaries)
        selected, instance_scope = _select_specialization(
            interpreter, overload_set, expand_packs(scope.template_arguments)
        ) or (
            primary,
            scope,
        )
        instance_scope.template_arguments = scope.template_arguments
        if isinstance(selected, TemplateDefinition):
            with interpreter.enter_call():
                overload_set.instances[key] = interpreter.evaluate_expression(
                    selected.body, instance_scope
                ).with_lvalue(None)
        else:
            assert isinstance(selected, StructDefinition)
            overload_set.instances[key] = make_ready(instance_scope)
            populate_struct(interpreter, instance_scope, selected)
            # not cached, because the definition may follow later
            if selected in overload_set.forward_declarations:
                return overload_set.instances.pop(key)
    return overload_set.instances[key]


def _create_instance_scope(
    interpreter: BaseInterpreter, overload_set: OverloadSet, definition: Definition
) -> Scope:
    if not isinstance(definition, StructDefinition):
        return interpreter.create_scope(overload_set.definition_scopes[definition], "block")
    scope = interpreter.create_scope(
        overload_set.definition_scopes[definition], "struct", definition.name
    )
    scope.overload_set = overload_set
    return scope


def instantiate_without_arguments(
    interpreter: BaseInterpreter, overload_set: OverloadSet, struct: StructDefinition
) -> Scope:
    """Return the scope of `struct`, with each template parameter at its default or unknown."""
    scope = _create_instance_scope(interpreter, overload_set, struct)
    bind_template_parameters(interpreter, scope, get_template_parameters(overload_set, struct), {})
    populate_struct(interpreter, scope, struct)
    return scope


def populate_struct(interpreter: BaseInterpreter, scope: Scope, struct: StructDefinition) -> None:
    """Declare the bases, the injected class name and the members of `struct` in `scope`."""
    # The base clause sees only the template parameters, and not the struct's members.
    base_clause_scope = replace(scope, kind="block", variables=dict(scope.variables))
    scope.struct = struct
    scope.bases = [
        defer_declaration(
            interpreter, scope, partial(interpreter.evaluate_expression, base, base_clause_scope)
        )
        for base in struct.bases
    ]
    scope.variables.setdefault(
        struct.name,
        Variable(
            struct.name, make_ready(scope), scope.created_time, is_constant=True, is_type=True
        ),
    )
    declare_members(interpreter, struct.body, scope)


def _select_specialization(
    interpreter: BaseInterpreter, overload_set: OverloadSet, arguments: Sequence[Lazy]
) -> tuple[Definition, Scope] | None:
    """Return the specialization that best matches `arguments`, with its scope, or None."""
    matches, match_class = [], OperationMatch if is_traits_template(overload_set) else TemplateMatch
    for definition in (
        candidate
        for candidate in overload_set.definition_scopes
        if candidate.specialization_arguments is not None
    ):
        scope, parameters = (
            _create_instance_scope(interpreter, overload_set, definition),
            get_template_parameters(overload_set, definition),
        )
        match = match_class(interpreter, scope, {parameter.name for parameter in parameters})
        with contextlib.suppress(SubstitutionError):
            if match.match_all(
                _complete_pattern(overload_set, definition), [*map(resolve_if_deferred, arguments)]
            ):
                bind_template_parameters(
                    interpreter, scope, parameters, match.bindings, is_instantiation=True
                )
                if match.check_deferred(scope) and are_constraints_satisfied(
                    interpreter, definition.constraints, scope
                ):
                    matches.append((match, definition))
    best = [
        candidate for candidate in matches if not candidate[1].template_parameters
    ] or select_most_specialized(matches)
    if matches and len(best) != 1:
        raise LayoutError(f"ambiguous partial specializations of {overload_set}")
    return (best[0][1], best[0][0].scope) if best else None


def _complete_pattern(
    overload_set: OverloadSet, specialization: Definition
) -> Sequence[Expression]:
    """Return the pattern of `specialization`, with the primary template's defaults appended."""
    primary = [
        definition
        for definition in overload_set.definition_scopes
        if definition.specialization_arguments is None
    ][-1]
    pattern, parameters = (
        specialization.specialization_arguments or (),
        get_template_parameters(overload_set, primary),
    )
    defaults = [parameter.default for parameter in parameters[len(pattern) :] if parameter.default]
    if getattr(next(reversed(pattern), None), "symbol", "") == "...":
        return pattern
    if any(
        collect_unqualified_names(default) & {parameter.name for parameter in parameters}
        for default in defaults
    ):
        raise LayoutError(
            f"unsupported specialization of {overload_set}: it omits a default argument that "
            "depends on a template parameter"
        )
    return (*pattern, *defaults)
