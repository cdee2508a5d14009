"""C++ overload resolution, and the binding of a call's arguments to parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.pointer import Pointer
from layouts.frontend.ast import (
    FunctionDefinition,
    Identifier,
    OperatorExpression,
    Parameter,
    collect_unqualified_names,
)
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp.integer_arithmetic import promote_integer_type
from layouts.frontend.cpp.name_lookup import get_visibility_cutoff
from layouts.frontend.cpp.objects import (
    AUTO,
    convert_to_deduced_type,
    copy_initialize,
    create_member_scope,
    is_braced_list,
    is_deduced,
    mark_const,
)
from layouts.frontend.cpp.struct_templates import (
    are_constraints_satisfied,
    bind_template_parameters,
    get_template_parameters,
    map_template_arguments,
    merge_defaults,
    require_known_conditionals,
)
from layouts.frontend.cpp.template_deduction import (
    ENTIRE_SUBTREE,
    TemplateMatch,
    expand_packs,
    find_deducible_names,
    make_pack,
    select_most_specialized,
)
from layouts.frontend.cpp.type_system import (
    UNKNOWN_INTEGER_TYPE,
    ArrayType,
    force_type,
    infer_type,
    is_object,
    is_same_cpp_type,
    remove_qualifiers,
    set_qualifiers,
)
from layouts.frontend.cpp.type_traits import SubstitutionError
from layouts.frontend.cute.library import is_cute_name
from layouts.frontend.interpreter.integers import is_integer_type
from layouts.frontend.interpreter.lazy_values import (
    UNBOUND,
    Lazy,
    Variable,
    VariablePart,
    get_mutable_variables,
)
from layouts.frontend.interpreter.scopes import EAGER_TYPES, ExternalName, OverloadSet, Scope
from layouts.frontend.values import make_unknown_error
from layouts.sheets.values import TypeInfo, Value

# conversion ranks, best first
EXACT_MATCH, PROMOTION, CONVERSION, USER_CONVERSION, ELLIPSIS = range(5)


def _get_parameters(overload_set: OverloadSet, function: FunctionDefinition) -> list[Parameter]:
    """Return the parameters of `function`, with the defaults of its forward declaration."""
    declaration = overload_set.first_declarations.get(function, function)
    return merge_defaults(function.parameters, getattr(declaration, "parameters", ()))


def _has_matching_arity(
    overload_set: OverloadSet, function: FunctionDefinition, argument_count: int
) -> bool:
    """Return whether `function` accepts `argument_count` arguments and its template arguments."""
    parameters = _get_parameters(overload_set, function)
    required_count = sum(
        parameter.default is None and parameter.kind != "variadic" for parameter in parameters
    )
    is_variadic = [
        any(parameter.kind == "variadic" for parameter in parameter_list)
        for parameter_list in (parameters, function.template_parameters)
    ]
    return (
        required_count <= argument_count
        and (is_variadic[0] or argument_count <= len(parameters))
        and (
            is_variadic[1]
            or len(overload_set.template_arguments) <= len(function.template_parameters)
        )
    )


def _get_deduction_type(interpreter: BaseInterpreter, parameter: Parameter, argument: Lazy) -> Lazy:
    """Return the type of `argument` that deduction matches against the type of `parameter`."""
    argument_type, lvalue = infer_type(interpreter, argument), argument.lvalue
    if (
        not parameter.reference
        or parameter.is_constant
        or not isinstance(parameter.type, Identifier)
    ):
        return argument_type
    is_forwarded = parameter.reference == "&&" and lvalue is not None
    return set_qualifiers(
        argument_type, const=bool(lvalue and lvalue.is_constant), reference=is_forwarded
    )


def _strip_pointee_const(
    interpreter: BaseInterpreter, parameter: Parameter, argument_type: Lazy
) -> tuple[Parameter, Lazy]:
    """Return `parameter` and `argument_type` without the pointee's `const`, for a `T const*`.

    A pointer argument may gain that `const` through a qualification conversion.
    """
    match parameter.type:
        case OperatorExpression(
            symbol="ptr", operands=(OperatorExpression(symbol="const", operands=pointee),)
        ):

            def remove_const(value: Value) -> Value:
                element = value.type.element
                if isinstance(value.payload, ArrayType):
                    return value.with_payload(
                        replace(value.payload, element=remove_qualifiers(value.payload.element))
                    )
                return value.with_type(TypeInfo(element=element and element._replace(const=False)))

            return parameter._replace(
                type=OperatorExpression("ptr", pointee)
            ), argument_type.transform_value(
                remove_const
            ) if argument_type.is_ready and not isinstance(
                argument_type.payload, ExternalName
            ) else interpreter.defer_call(remove_const, argument_type)
    return parameter, argument_type


def _create_empty_frame(
    interpreter: BaseInterpreter, overload_set: OverloadSet, function: FunctionDefinition
) -> Scope:
    """Return an empty scope for a call of `function`.

    In a method, `this` and fields are visible.
    """
    parent_scope = overload_set.definition_scopes[function]
    if (
        function.name
        and parent_scope.parent
        and "struct"
        in (
            parent_scope.parent.kind,
            getattr(parent_scope.parent.parent, "kind", "")
            if parent_scope.parent.kind == "block"
            else "",
        )
    ):
        receiver = overload_set.receiver.payload if overload_set.receiver else None
        parent_scope = create_member_scope(
            interpreter, parent_scope, receiver if isinstance(receiver, Scope) else None
        )
    frame = interpreter.create_scope(parent_scope, "function", function.name or "lambda")
    frame.function = function
    return frame


def _begin_deduction(
    interpreter: BaseInterpreter, overload_set: OverloadSet, function: FunctionDefinition
) -> tuple[TemplateMatch, dict[str, Lazy]]:
    """Return a `TemplateMatch` for the parameters to deduce, and the explicit arguments."""
    parameters, scope = (
        get_template_parameters(overload_set, function),
        _create_empty_frame(interpreter, overload_set, function),
    )
    explicit = map_template_arguments(parameters, overload_set.template_arguments)
    bind_template_parameters(
        interpreter,
        scope,
        [parameter for parameter in parameters if parameter.name in explicit],
        explicit,
    )
    return TemplateMatch(
        interpreter, scope, {parameter.name for parameter in parameters} - explicit.keys()
    ), explicit


def _match_parameter(
    match: TemplateMatch,
    interpreter: BaseInterpreter,
    parameter: Parameter,
    arguments: Sequence[Lazy],
    index: int,
) -> bool:
    """Return whether the types of `arguments` match `parameter`, and record the result in `match`.

    `index` is the position of `parameter`. Only a parameter pack has other than one argument.
    """
    pairs = [
        _strip_pointee_const(
            interpreter, parameter, _get_deduction_type(interpreter, parameter, argument)
        )
        for argument in arguments
    ]
    pattern, argument_types = (
        pairs[0][0].type if pairs else parameter.type,
        [argument_type for _, argument_type in pairs],
    )
    assert pattern is not None
    return (
        match.match_pack(pattern, argument_types, (index,))
        if parameter.kind == "variadic"
        else match.match_pattern(pattern, argument_types[0], (index,))
    )


def _group_arguments(
    function: FunctionDefinition, arguments: Sequence[Lazy]
) -> list[tuple[Parameter, Sequence[Lazy]]]:
    """Pair each parameter of `function` with its arguments, omitting those that use a default."""
    return [
        (parameter, arguments[index : None if parameter.kind == "variadic" else index + 1])
        for index, parameter in enumerate(function.parameters)
        if parameter.kind == "variadic" or index < len(arguments)
    ]


def pair_arguments(
    function: FunctionDefinition, arguments: Sequence[Lazy]
) -> list[tuple[Parameter, Lazy]]:
    """Return a `(parameter, argument)` pair for each of `arguments` that `function` accepts."""
    return [
        (parameter, argument)
        for parameter, argument_group in _group_arguments(function, arguments)
        for argument in argument_group
    ]


def _deduce_template_arguments(
    interpreter: BaseInterpreter,
    overload_set: OverloadSet,
    function: FunctionDefinition,
    arguments: Sequence[Lazy],
) -> dict[str, Lazy]:
    """Return the explicit and the deduced template arguments of a call of `function`, by name.

    A deduction that requires layout algebra is deferred until its result is used.
    """
    initial_match, bindings = _begin_deduction(interpreter, overload_set, function)

    def deduce_argument(parameter: Parameter, argument_group: Sequence[Lazy], name: str) -> Lazy:
        match = TemplateMatch(interpreter, initial_match.scope, initial_match.parameters)
        try:
            with interpreter.isolate_effects():
                is_deducible = (
                    _match_parameter(match, interpreter, parameter, argument_group, 0)
                    and name in match.bindings
                )
        except LayoutError as error:
            return Lazy.from_outcome(error.with_traceback(None))
        return match.bindings[name] if is_deducible else Lazy.from_outcome(make_unknown_error(name))

    def force_deduction(deduce: Callable[[], Lazy]) -> Value:
        return interpreter.force_value(deduce())

    for parameter, argument_group in _group_arguments(function, arguments):
        is_cheap = isinstance(parameter.type, Identifier) or all(
            isinstance(argument.payload, (*EAGER_TYPES, int, Pointer))
            for argument in argument_group
        )
        for name in (
            find_deducible_names(parameter.type) & initial_match.parameters - bindings.keys()
            if not any(map(is_braced_list, argument_group))
            else ()
        ):
            deduce = partial(deduce_argument, parameter, argument_group, name)
            is_pack = any(
                template_parameter.name == name and template_parameter.kind == "variadic"
                for template_parameter in function.template_parameters
            )
            bindings[name] = (
                deduce() if is_cheap or is_pack else Lazy(partial(force_deduction, deduce))
            )
    return bindings


def declare_variable(
    interpreter: BaseInterpreter,
    scope: Scope,
    declared: Parameter,
    declared_type: Lazy,
    value: Lazy | None,
    *,
    is_converted: bool = False,
    is_parameter: bool = False,
) -> Variable:
    """Return the variable for `declared`, initialized with `value`, or unknown if that is None.

    A reference is the very variable that it binds to, where that is possible. If `is_converted`,
    `value` already has `declared_type`.
    """
    lvalue, name = value and value.lvalue, declared.name
    is_reference = bool(declared.reference) or (
        isinstance(declared_type.compute_outcome() if declared_type.is_ready else None, Value)
        and declared_type().type.reference
    )
    if is_reference and value and lvalue and not lvalue.is_type:
        binds_directly = (
            is_deduced(declared_type)
            or not declared.is_constant
            or isinstance(value.payload, EAGER_TYPES)
            or (
                is_integer_type(declared_type.payload)
                and value.is_ready
                and value.payload is not None
                and isinstance(value.compute_outcome(), Value)
                and value().type.name == str(declared_type.payload)
            )
        )
        if binds_directly and not lvalue.is_constant and not isinstance(lvalue, VariablePart):
            return lvalue
        named_value = interpreter.attach_name(
            value if binds_directly else copy_initialize(interpreter, declared_type, value), name
        )
        if isinstance(lvalue, VariablePart) and binds_directly:
            return replace(
                lvalue,
                name=name,
                value=named_value,
                override=interpreter.find_override(scope, name),
            )
        # It may bind to a converted temporary, so it is known only while the referent is unchanged.
        return VariablePart(
            name,
            named_value.with_lvalue(None),
            interpreter.journal.advance_time(),
            containers=(lvalue,),
            override=interpreter.find_override(scope, name),
        )
    variable = Variable(
        name,
        UNBOUND,
        interpreter.journal.advance_time(),
        declared.is_constant,
        override=interpreter.find_override(scope, name),
        is_parameter=is_parameter,
    )
    if (
        value
        and is_reference
        and not declared.is_constant
        and not isinstance(value.payload, EAGER_TYPES)
    ):
        interpreter.mark_escaped([value])  # it may alias any variable that `value` references
    if value and not is_converted and not (is_reference and is_object(value.payload)):
        old_payload, value = value.payload, copy_initialize(interpreter, declared_type, value, name)
        is_converted = value.payload is not old_payload
    variable.converter = (
        partial(convert_to_deduced_type, interpreter, value)
        if value and is_deduced(declared_type)
        else partial(copy_initialize, interpreter, declared_type, name=name)
    )
    variable.value = (
        interpreter.attach_name(value.with_lvalue(None), name)
        if value
        else interpreter.get_override_or_unknown(variable)
    )
    if declared.is_constant and is_converted:
        mark_const(variable.value)
    return variable


def create_call_frame(
    interpreter: BaseInterpreter,
    overload_set: OverloadSet,
    function: FunctionDefinition,
    arguments: Sequence[Lazy],
) -> Scope:
    """Return the scope of a call of `function`, with template and function parameters bound."""
    frame, template_parameters = (
        _create_empty_frame(interpreter, overload_set, function),
        get_template_parameters(overload_set, function),
    )
    bindings = (
        _deduce_template_arguments(interpreter, overload_set, function, arguments)
        if template_parameters
        else {}
    )
    bind_template_parameters(
        interpreter,
        frame,
        template_parameters,
        bindings,
        is_instantiation=bool(arguments or overload_set.template_arguments)
        or interpreter.depth > 0,
    )
    deduced_names = (
        bindings.keys()
        - map_template_arguments(template_parameters, overload_set.template_arguments).keys()
        if template_parameters
        else set()
    )
    # defaults cannot see the parameters
    default_scope = replace(frame, variables=dict(frame.variables))
    for index, parameter in enumerate(_get_parameters(overload_set, function)):
        has_deduced_type = (
            isinstance(parameter.type, Identifier) and parameter.type.text in deduced_names
        )
        parameter_type = (
            AUTO
            if has_deduced_type or not parameter.type
            else interpreter.evaluate_expression(parameter.type, frame)
        )
        frame.qualifiers[parameter.name] = TypeInfo(
            const=parameter.is_constant, reference=bool(parameter.reference)
        )
        if parameter.kind == "variadic":
            pack_types = (
                expand_packs([parameter_type])
                if len(expand_packs([parameter_type])) == len(arguments[index:])
                else [AUTO] * len(arguments[index:])
            )
            variables = (
                declare_variable(
                    interpreter,
                    frame,
                    parameter._replace(name=f"{parameter.name}_{pack_index}"),
                    *pair,
                )
                for pack_index, pair in enumerate(zip(pack_types, arguments[index:], strict=True))
            )
            interpreter.bind_variable(
                frame,
                parameter.name,
                make_pack([*map(interpreter.read_variable, variables)])
                if arguments or interpreter.depth
                else None,
                is_constant=True,
            )
            break
        argument = arguments[index] if index < len(arguments) else None
        default = (
            interpreter.evaluate_expression(parameter.default, default_scope)
            if parameter.default and argument is None
            else None
        )
        binds_by_reference = (
            parameter.reference
            and argument
            and get_mutable_variables(argument.lvalue)
            and not interpreter.find_override(frame, parameter.name)
        )
        value = (
            argument
            if binds_by_reference
            else interpreter.resolve_parameter(frame, parameter.name, argument, default)
        )
        frame.variables[parameter.name] = declare_variable(
            interpreter, frame, parameter, parameter_type, value, is_parameter=True
        )
    return frame


class _ViableFunction(NamedTuple):
    """An overload that accepts the arguments, with the conversion rank of each argument."""

    function: FunctionDefinition
    ranks: list[int]
    match: TemplateMatch


def _rank_conversion(
    interpreter: BaseInterpreter, parameter_type: Lazy, argument: Lazy
) -> int | None:
    """Return the rank of converting `argument` to `parameter_type`, or None if it is impossible.

    Raise `LayoutError` if that cannot be determined.
    """
    if is_deduced(parameter_type):
        return EXACT_MATCH
    target, source = (
        force_type(interpreter, remove_qualifiers(cpp_type))
        for cpp_type in (parameter_type, infer_type(interpreter, argument))
    )
    target_payload, source_payload = target.payload, source.payload
    may_convert_implicitly = isinstance(source_payload, Scope) and not (
        is_object(argument.payload) and not source_payload.bases
    )
    if isinstance(target_payload, DType) and isinstance(source_payload, DType):
        are_fundamental = all(
            is_integer_type(payload) or str(payload) in ("f32", "f64")
            for payload in (target_payload, source_payload)
        )
        if (
            UNKNOWN_INTEGER_TYPE in (target_payload, source_payload)
            or (target_payload == source_payload and target.type != source.type)
            or (target_payload != source_payload and not are_fundamental)
        ):
            raise LayoutError("cannot resolve the overload: an argument's exact type is unknown")
        return (
            EXACT_MATCH
            if target_payload == source_payload
            else PROMOTION
            if (str(target_payload), str(source_payload)) == ("f64", "f32")
            or (
                is_integer_type(source_payload)
                and str(target_payload) == promote_integer_type(str(source_payload))
            )
            else CONVERSION
        )
    if isinstance(target_payload, DType) and isinstance(source_payload, int):
        return USER_CONVERSION
    if (
        {type(target_payload), type(source_payload)} == {DType, Pointer}
        and str(target_payload) != "bool"
        and argument.payload != 0
    ):
        return None
    if not is_braced_list(argument) and is_same_cpp_type(
        interpreter, Lazy.from_outcome(target), Lazy.from_outcome(source)
    ):
        return EXACT_MATCH
    has_conversions = isinstance(target_payload, Scope) and (
        "$new" in target_payload.variables or "$base" in target_payload.variables
    )
    if (
        may_convert_implicitly
        or has_conversions
        or is_braced_list(argument)
        or isinstance(source_payload, Pointer | ArrayType)
        or (
            isinstance(target_payload, tuple)
            and isinstance(source_payload, tuple)
            and target_payload != source_payload
            and any(isinstance(element, DType) for element in target_payload)
        )
    ):
        raise LayoutError(
            "cannot resolve the overload: unsupported implicit conversion of an argument"
        )
    return None


def _check_viability(
    interpreter: BaseInterpreter,
    overload_set: OverloadSet,
    function: FunctionDefinition,
    arguments: Sequence[Lazy],
    common_indices: set[int],
) -> _ViableFunction | None:
    """Return `function` with its conversion ranks, or None if it is not viable for `arguments`.

    All overloads have the same parameter types at `common_indices`, so those count as exact
    matches.
    """
    match, explicit = _begin_deduction(interpreter, overload_set, function)
    ranks: dict[int, int | None] = {}
    argument_groups = [*enumerate(_group_arguments(function, arguments))]
    for position, (parameter, argument_group) in argument_groups:
        if find_deducible_names(parameter.type) & match.parameters:
            if not _match_parameter(match, interpreter, parameter, argument_group, position):
                if any(
                    isinstance(argument.payload, Scope)
                    and any(enclosing.bases for enclosing in argument.payload.iter_enclosing())
                    for argument in argument_group
                ):
                    raise LayoutError(
                        "cannot resolve the overload: an argument may convert to a base class"
                    )
                return None
            ranks |= dict.fromkeys(range(position, position + len(argument_group)), EXACT_MATCH)
    match.fixed_positions |= (
        set() if any(parameter.kind == "variadic" for parameter in function.parameters) else {(-1,)}
    )
    template_parameters, scope = (
        get_template_parameters(overload_set, function),
        _create_empty_frame(interpreter, overload_set, function),
    )
    if any(
        template_parameter.name in match.parameters - match.bindings.keys()
        and not template_parameter.default
        and template_parameter.kind != "variadic"
        for template_parameter in template_parameters
    ):
        return None
    bind_template_parameters(
        interpreter, scope, template_parameters, explicit | match.bindings, is_instantiation=True
    )
    for position, (parameter, argument_group) in (
        group for group in argument_groups if group[0] not in ranks
    ):
        match.fixed_positions |= {(position,), (position, ENTIRE_SUBTREE)}
        for index, argument in enumerate(argument_group, position):
            parameter_type = parameter.type and interpreter.evaluate_expression(
                parameter.type, scope
            )
            ranks[index] = (
                EXACT_MATCH
                if position in common_indices
                else _rank_conversion(interpreter, parameter_type, argument)
                if parameter_type
                else ELLIPSIS
            )
            if is_deduced(parameter_type or AUTO):
                match.fixed_positions -= {(position,), (position, ENTIRE_SUBTREE)}
    if (
        None in ranks.values()
        or not match.check_deferred(scope)
        or not are_constraints_satisfied(interpreter, function.constraints, scope)
    ):
        return None
    return _ViableFunction(
        function, [ranks[position] or EXACT_MATCH for position in sorted(ranks)], match
    )


def _select_best_viable(candidates: Sequence[_ViableFunction]) -> list[FunctionDefinition]:
    """Return the functions among `candidates` that are at least as good as every other.

    Conversion ranks decide first, then a non-template is preferred, then the more specialized
    template.
    """
    best = [
        candidate
        for candidate in candidates
        if all(
            rank <= rival_rank
            for rival in candidates
            for rank, rival_rank in zip(candidate.ranks, rival.ranks, strict=True)
        )
    ]
    best = [candidate for candidate in best if not candidate.function.template_parameters] or best
    return [
        function
        for _, function in select_most_specialized(
            [(candidate.match, candidate.function) for candidate in best]
        )
    ]


def resolve_overload(
    interpreter: BaseInterpreter, overload_set: OverloadSet, arguments: Sequence[Lazy], scope: Scope
) -> FunctionDefinition | None:
    """Return the function of `overload_set` that a call in `scope` selects, or None if none fits.

    Raise `LayoutError` if the known types of `arguments` do not determine it.
    """
    candidates = [
        function
        for function in overload_set.functions
        if function.specialization_arguments is None
        and _has_matching_arity(overload_set, function, len(arguments))
    ]
    cutoff = get_visibility_cutoff(scope)
    visible = [
        function
        for function in candidates
        if overload_set.declaration_times.get(function, 0) <= cutoff
        or getattr(overload_set.definition_scopes[function].parent, "kind", "") != "namespace"
    ]
    # ADL also finds later declarations
    is_adl = any(isinstance(argument.payload, Scope) for argument in arguments)
    candidates = candidates if is_adl else visible
    require_known_conditionals(interpreter, overload_set.functions)
    if len(candidates) != 1 or is_cute_name(str(overload_set)):
        best = _narrow_overloads(interpreter, overload_set, candidates, arguments)
        if len(best) > 1 or (best and best[0] not in visible):
            raise LayoutError(
                f"ambiguous call of {overload_set}: {max(len(best), 2)} overloads may match "
                "the known argument types"
            )
        candidates = best
    return (
        _select_explicit_specialization(interpreter, overload_set, candidates[0], arguments)
        if candidates
        else None
    )


def _narrow_overloads(
    interpreter: BaseInterpreter,
    overload_set: OverloadSet,
    functions: Sequence[FunctionDefinition],
    arguments: Sequence[Lazy],
) -> list[FunctionDefinition]:
    """Return those of `functions` that may be the best viable one for `arguments`."""
    # An argument's type is irrelevant if its parameter has the same type in every overload.
    spellings = enumerate(zip(*(overload.signature[:-1] for overload in functions), strict=False))
    template_parameter_names = {
        parameter.name for overload in functions for parameter in overload.template_parameters
    }
    common_indices = {
        index
        for index, type_spellings in spellings
        if len(functions) > 1
        and len({*type_spellings}) == 1
        and not collect_unqualified_names(functions[0].parameters[index].type)
        & template_parameter_names
    }
    candidates: list[_ViableFunction] = []
    try:
        for function in functions:
            with contextlib.suppress(SubstitutionError), interpreter.journal.isolate_writes():
                candidates += filter(
                    None,
                    [
                        _check_viability(
                            interpreter, overload_set, function, arguments, common_indices
                        )
                    ],
                )
    except LayoutError:  # an unknown type eliminates no overload
        return [*functions]
    return _select_best_viable(candidates) or [candidate.function for candidate in candidates]


def _select_explicit_specialization(
    interpreter: BaseInterpreter,
    overload_set: OverloadSet,
    function: FunctionDefinition,
    arguments: Sequence[Lazy],
) -> FunctionDefinition:
    """Return the `template <>` specialization of `function` for `arguments`, or else `function`.

    Raise `LayoutError` if it is unknown which of several templates that specialization belongs to.
    """
    specializations = [
        overload
        for overload in overload_set.functions
        if overload.specialization_arguments is not None
        and len(overload.parameters) == len(function.parameters)
    ]
    if not specializations or not function.template_parameters:
        return function
    with interpreter.journal.isolate_writes():
        frame = create_call_frame(interpreter, overload_set, function, arguments)

        def evaluate_parameter_types(overload: FunctionDefinition, scope: Scope) -> list[Lazy]:
            return [
                interpreter.evaluate_expression(parameter.type, scope)
                for parameter in overload.parameters
                if parameter.type
            ]

        for specialization in specializations:
            definition_scope = overload_set.definition_scopes[specialization]
            specialized_arguments = [
                interpreter.evaluate_expression(expression, definition_scope)
                for expression in specialization.specialization_arguments or ()
            ]
            pairs = (
                *zip(specialized_arguments, expand_packs(frame.template_arguments), strict=False),
                *zip(
                    evaluate_parameter_types(specialization, definition_scope),
                    evaluate_parameter_types(function, frame),
                    strict=False,
                ),
            )
            if all(is_same_cpp_type(interpreter, *pair) for pair in pairs):
                if (
                    sum(
                        bool(overload.template_parameters)
                        and len(overload.parameters) == len(specialization.parameters)
                        for overload in overload_set.functions
                    )
                    > 1
                ):
                    raise LayoutError(
                        f"cannot determine which template of {overload_set} "
                        f"line {specialization.span.line} specializes"
                    )
                return specialization
    return function
