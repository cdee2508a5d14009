"""C++ name lookup: the nearest preceding declaration in a scope, a base class or a namespace."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from layouts.core.errors import LayoutError
from layouts.frontend.ast import collect_unqualified_names
from layouts.frontend.interpreter.lazy_values import Lazy, LazyDeclaration, Variable, make_ready
from layouts.frontend.interpreter.scopes import OverloadSet, Scope


def resolve_if_deferred(lazy: Lazy) -> Lazy:
    """Return `lazy`, after interpreting its declaration if it is a `LazyDeclaration`."""
    return lazy.resolve_declaration() if isinstance(lazy, LazyDeclaration) else lazy


def iter_class_hierarchy(struct: Scope, *, include_dependent: bool = True) -> Iterator[Scope]:
    """Yield `struct` and then its base classes, depth first.

    Bases that depend on a template parameter are skipped unless `include_dependent` is true,
    because unqualified lookup does not search them.
    """
    yield struct
    parameter_names = (
        {parameter.name for parameter in struct.struct.template_parameters}
        if struct.struct
        else set()
    )
    for base_specifier, base in zip(
        struct.struct.bases if struct.struct else (), struct.bases, strict=True
    ):
        if (
            include_dependent or not collect_unqualified_names(base_specifier) & parameter_names
        ) and isinstance(payload := resolve_if_deferred(base).payload, Scope):
            yield from iter_class_hierarchy(payload, include_dependent=include_dependent)


def _collect_nominated_namespaces(scope: Scope, cutoff: float) -> list[Scope]:
    """Return the namespaces that the using-directives of `scope` nominate, transitively.

    Directives after the time `cutoff` are ignored.
    """
    namespaces = [namespace for time, namespace in scope.using_directives if time <= cutoff]
    for namespace in namespaces:
        namespaces += (
            nested
            for time, nested in namespace.using_directives
            if time <= cutoff and nested not in namespaces
        )
    return namespaces


def _merge_declarations(name: str, variables: list[Variable]) -> Variable | None:
    """Return the result of a lookup of `name` that found `variables`, or None if it is empty.

    Functions from several namespaces overload each other. Any other distinct entities are
    ambiguous, and the result then holds an error.
    """
    if len(variables) < 2:
        return variables[0] if variables else None
    payloads = [resolve_if_deferred(variable.value).payload for variable in variables]
    overload_sets = [
        payload for payload in payloads if isinstance(payload, OverloadSet) and payload.functions
    ]
    if len(overload_sets) == len(variables):
        return Variable(name, make_ready(merge_overload_sets(*overload_sets)), 0, is_constant=True)
    if all(payload is payloads[0] for payload in payloads) and isinstance(
        payloads[0], Scope | OverloadSet
    ):
        return variables[0]
    return Variable(
        name,
        Lazy.from_outcome(
            LayoutError(f"{name} is ambiguous: several visible namespaces declare it")
        ),
        0,
        is_constant=True,
    )


def merge_overload_sets(*overload_sets: OverloadSet) -> OverloadSet:
    """Return one `OverloadSet` with the definitions of all `overload_sets`."""
    definition_scopes = {
        function: scope
        for overload_set in overload_sets
        for function, scope in overload_set.definition_scopes.items()
    }
    declaration_times = {
        function: time
        for overload_set in overload_sets
        for function, time in overload_set.declaration_times.items()
    }
    return replace(
        overload_sets[0],
        definition_scopes=definition_scopes,
        declaration_times=declaration_times,
        forward_declarations=set().union(
            *(overload_set.forward_declarations for overload_set in overload_sets)
        ),
    )


def lookup_qualified(owner: Scope, name: str) -> Variable | None:
    """Return the member `name` of the struct or namespace `owner`, or None."""
    if owner.kind == "struct":
        return next(
            (
                scope.variables[name]
                for scope in iter_class_hierarchy(owner)
                if name in scope.variables
            ),
            None,
        )
    candidates = (
        scope.variables[name]
        for scope in _collect_nominated_namespaces(owner, math.inf)
        if name in scope.variables
    )
    return owner.variables.get(name) or _merge_declarations(name, [*dict.fromkeys(candidates)])


def get_visibility_cutoff(scope: Scope) -> float:
    """Return the time after which outer declarations are not visible from `scope`."""
    return min(
        (
            enclosing.visibility_cutoff
            for enclosing in scope.iter_enclosing()
            if enclosing.visibility_cutoff is not None
        ),
        default=math.inf,
    )


def lookup_unqualified(scope: Scope, name: str) -> tuple[Scope, Variable] | None:
    """Return the scope and the variable that `name` refers to in `scope`, or None.

    The names of a using-directive count as members of the nearest namespace that encloses both the
    directive and the nominated namespace.
    """
    cutoff, nominated, structs = math.inf, list[Scope](), []
    for enclosing in scope.iter_enclosing():
        searched_scopes = [enclosing]
        if enclosing.using_directives:
            nominated += _collect_nominated_namespaces(enclosing, cutoff)
        if enclosing.kind == "struct":
            structs.append(enclosing)
            if enclosing.bases and name not in enclosing.variables:
                inherited = (
                    ancestor
                    for ancestor in iter_class_hierarchy(enclosing, include_dependent=False)
                    if name in ancestor.variables
                )
                if base := next(inherited, None):
                    return base, base.variables[name]
        elif nominated and enclosing.kind == "namespace":
            searched_scopes += (
                namespace
                for namespace in nominated
                if name in namespace.variables and enclosing in namespace.iter_enclosing()
            )
        variables = (
            searched.variables[name]
            for searched in searched_scopes
            if name in searched.variables and searched.variables[name].created_time <= cutoff
        )
        if variable := _merge_declarations(name, [*dict.fromkeys(variables)]):
            return enclosing, variable
        cutoff = (
            cutoff
            if enclosing.visibility_cutoff is None
            else min(cutoff, enclosing.visibility_cutoff)
        )
    # nvcc may still find the name in a dependent base class.
    return next(
        ((struct, variable) for struct in structs if (variable := lookup_qualified(struct, name))),
        None,
    )
