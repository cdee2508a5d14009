"""Python's scoping rules, and the nonlocal variables that a function can access."""

from __future__ import annotations

from collections.abc import Iterator

from layouts.frontend.ast import FunctionDefinition, collect_definitions, collect_unqualified_names
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import UNBOUND, Variable
from layouts.frontend.interpreter.scopes import OverloadSet, Scope, collect_references


def _get_or_create_variable(interpreter: InterpreterState, scope: Scope, name: str) -> Variable:
    """Return the variable `name` of `scope`, creating it unbound if it does not exist.

    It gets the creation time of `scope`, so that a branch that binds it counts as modifying it.
    """
    if name not in scope.variables:
        scope.variables[name] = Variable(
            name, UNBOUND, scope.created_time, override=interpreter.find_override(scope, name)
        )
    return scope.variables[name]


def get_module_scope(scope: Scope) -> Scope:
    return [*scope.iter_enclosing()][-1]


def resolve_write_target(interpreter: InterpreterState, scope: Scope, name: str) -> Variable:
    """Return the variable that an assignment to `name` in `scope` writes."""
    owner_scope = next(
        enclosing for enclosing in scope.iter_enclosing() if enclosing.kind != "block"
    )
    function = owner_scope.function
    if function and owner_scope.parent and name in function.nonlocals:
        is_comprehension = function.kind == "comprehension"
        return (resolve_write_target if is_comprehension else resolve_read_target)(
            interpreter, owner_scope.parent, name
        )
    is_global = function and name in function.globals
    return _get_or_create_variable(
        interpreter, get_module_scope(scope) if is_global else owner_scope, name
    )


def resolve_read_target(interpreter: InterpreterState, scope: Scope, name: str) -> Variable:
    """Return the variable that a read of `name` in `scope` refers to.

    A function does not see the variables of its enclosing class.
    """
    is_nested = False
    for enclosing in scope.iter_enclosing():
        function = enclosing.function
        if function and name in function.globals:
            break
        if enclosing.kind == "struct":
            if (
                not is_nested
                and name in enclosing.variables
                and enclosing.variables[name].value is not UNBOUND
            ):
                return enclosing.variables[name]
        elif name in enclosing.variables or (function and name in function.locals):
            return _get_or_create_variable(interpreter, enclosing, name)
        is_nested |= enclosing.kind != "block"
    return _get_or_create_variable(interpreter, get_module_scope(scope), name)


def iter_shared_variables(
    interpreter: InterpreterState, overload_set: OverloadSet
) -> Iterator[tuple[Variable, bool]]:
    """Yield each nonlocal variable that `overload_set` or its callees refer to.

    Each is paired with whether that code may assign it.
    """
    worklist: list[OverloadSet | Scope] = [overload_set]
    visited: set[object] = set()
    for current in worklist:
        if isinstance(current, Scope):
            accesses = [(variable, False) for variable in current.variables.values()]
        else:
            accesses = [
                access
                for function in current.functions
                if function not in visited
                for access in _iter_free_variables(interpreter, current, function)
            ]
            visited.update(current.functions)
        for variable, is_assigned in accesses:
            yield variable, is_assigned
            payload = variable.value.payload
            referents = [
                *collect_references(variable.value),
                *([payload] if isinstance(payload, Scope) and not payload.is_object else []),
            ]
            unvisited = [
                referent
                for referent in referents
                if isinstance(referent, OverloadSet | Scope) and referent not in visited
            ]
            worklist += unvisited
            visited.update(unvisited)


def _iter_free_variables(
    interpreter: InterpreterState, overload_set: OverloadSet, function: FunctionDefinition
) -> Iterator[tuple[Variable, bool]]:
    """Yield each free variable of `function`, with whether it is declared global or nonlocal."""
    functions = [
        definition
        for definition in collect_definitions(function)
        if isinstance(definition, FunctionDefinition)
    ]
    global_names, nonlocal_names = (
        {name for nested in functions for name in getattr(nested, field_name)}
        for field_name in ("globals", "nonlocals")
    )
    local_names = function.locals | {parameter.name for parameter in function.parameters}
    lookup_scope = Scope(parent=overload_set.definition_scopes[function], kind="function")
    for name in global_names:
        yield resolve_read_target(interpreter, get_module_scope(lookup_scope), name), True
    for name in (collect_unqualified_names(function.body) | nonlocal_names) - local_names:
        if name.isidentifier():
            yield resolve_read_target(interpreter, lookup_scope, name), name in nonlocal_names
