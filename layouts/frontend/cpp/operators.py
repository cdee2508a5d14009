"""C++ operators on integers, types, pointers and objects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from layouts.atoms.atom import AtomOption
from layouts.core.basis import Basis
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor, get_layout
from layouts.frontend.ast import (
    NONE_LITERAL,
    CallExpression,
    Expression,
    Identifier,
    MemberAccess,
    OperatorExpression,
    get_unqualified_name,
    iter_nodes,
)
from layouts.frontend.base_interpreter import BaseInterpreter, make_bool
from layouts.frontend.cpp.integer_arithmetic import (
    apply_integer_operator,
    cast_integer,
    find_common_type,
    get_integer_type_name,
)
from layouts.frontend.cpp.library_functions import access_element
from layouts.frontend.cpp.name_lookup import lookup_unqualified
from layouts.frontend.cpp.objects import copy_initialize, direct_initialize, get_field_variables
from layouts.frontend.cpp.struct_layout import compute_struct_layout
from layouts.frontend.cpp.type_system import (
    OpaqueFloat,
    compute_byte_size,
    infer_type,
    is_object,
    make_pointer_type,
    set_qualifiers,
)
from layouts.frontend.cpp.type_traits import make_array_type
from layouts.frontend.cute.int_tuple_functions import apply_coordinate
from layouts.frontend.interpreter.dynamic_integers import assume_integer_member
from layouts.frontend.interpreter.integers import COMPARISON_OPERATORS, is_integer_type
from layouts.frontend.interpreter.lazy_values import (
    Lazy,
    Variable,
    VariablePart,
    get_mutable_variables,
    make_ready,
)
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    ExternalName,
    ItemSequence,
    OverloadSet,
    Scope,
    VariableAddress,
    copy_with_aliases,
)
from layouts.frontend.interpreter.type_values import is_dynamic, to_dynamic
from layouts.frontend.values import (
    UNKNOWN_SIGNEDNESS,
    NotLayoutError,
    make_unknown_error,
    require_integer,
)
from layouts.sheets.values import TypeInfo, Value, make_infix_node, make_value, to_node
from layouts.syntax import ast

OperandExpressions = Sequence[Expression]


def _compute_operator_result(interpreter: BaseInterpreter, symbol: str, *values: Value) -> Value:
    """Apply `symbol` to the forced `values`, or raise `LayoutError` if it does not support them."""
    payloads = [element.payload for element in values]
    if any(isinstance(element, OpaqueFloat) for element in payloads):
        raise NotLayoutError("floating-point arithmetic is not evaluated")
    if symbol not in "+-" and any(isinstance(element, Pointer) for element in payloads):
        raise NotLayoutError("a pointer's address is known only at run time")
    if all(isinstance(element, int) for element in payloads):
        if symbol != "!":
            return apply_integer_operator(symbol, values)
        return (
            make_bool(not payloads[0], *values)
            if type(payloads[0]) is int
            else to_dynamic(make_bool(not payloads[0], *values))
        )
    if symbol in ("==", "!=") and all(
        isinstance(element, int | tuple | Layout | AtomOption | Basis) for element in payloads
    ):
        result = make_bool((payloads[0] == payloads[1]) == (symbol == "=="), *values)
        return to_dynamic(result) if any(map(is_dynamic, payloads)) else result
    if symbol in "+-*" and all(isinstance(element, int | Basis | Pointer) for element in payloads):
        expression = (
            make_infix_node(symbol, *values)
            if len(values) == 2
            else ast.Unary(0, symbol, to_node(values[0]))
        )
        return interpreter.evaluate_node(expression).with_type(
            TypeInfo(element=values[0].type.element)
        )
    raise LayoutError(f"operator {symbol} is supported only for numeric operands")


def apply_cpp_operator(interpreter: BaseInterpreter, symbol: str, operands: Sequence[Lazy]) -> Lazy:
    """Apply the arithmetic, bitwise or comparison operator `symbol` to `operands`.

    Overloaded operators of structs, and arithmetic on the address of a variable, are not
    interpreted.
    """
    if any(
        isinstance(operand.payload, Scope) and operand.payload.kind != "array"
        for operand in operands
    ):
        interpreter.apply_opaque_call(
            make_ready(None), operands if symbol != "<<" else operands[:1]
        )
        return Lazy.from_outcome(LayoutError(f"unsupported overloaded operator {symbol}"))
    interpreter.mark_escaped(operands)
    if (
        symbol == ">>"
        and get_mutable_variables(operands[1].lvalue)
        and not _is_shift_operand(interpreter, operands[0])
    ):
        interpreter.is_reading_input = str(operands[0].payload).endswith("cin")
        interpreter.apply_opaque_call(operands[0], operands[1:])  # the left operand may be a stream
        interpreter.is_reading_input = False
    operands = [*map(assume_integer_member, operands)]
    result = interpreter.defer_call(
        functools.partial(_compute_operator_result, interpreter, symbol), *operands
    )
    return result.compute_if(
        all(
            operand.is_ready and not isinstance(operand.payload, ExternalName)
            for operand in operands
        )
    )


def _is_shift_operand(interpreter: BaseInterpreter, lazy: Lazy) -> bool:
    """Return whether `lazy` has a known type or is a CUDA index, and so is not a stream."""
    type_outcome = Lazy(
        lambda: interpreter.force_value(infer_type(interpreter, lazy))
    ).compute_outcome()
    return isinstance(type_outcome, Value) or str(lazy.payload).partition(".")[0].endswith(
        ("Idx", "Dim")
    )


def _apply_logical_operator(
    interpreter: BaseInterpreter, symbol: str, operand_thunks: Sequence[Callable[[], Lazy]]
) -> Lazy:
    """Evaluate `&&` or `||`, calling the second of `operand_thunks` only where C++ would."""
    left, short_circuit_value = operand_thunks[0](), symbol == "||"

    def to_bool(*values: Value) -> Value:
        result = make_bool(bool(require_integer(values[-1])), *values)
        return result if all(type(value.payload) is int for value in values) else to_dynamic(result)

    def make_short_circuit_result() -> Lazy:
        return Lazy.from_outcome(
            make_bool(short_circuit_value)
            if type(left.payload) is int
            else to_dynamic(make_bool(short_circuit_value))
        )

    def evaluate_right() -> Lazy:
        right = operand_thunks[1]()
        result = interpreter.defer_call(
            to_bool, *([left] if isinstance(left.payload, int) else []), right
        )
        return result.compute_if(isinstance(right.payload, int))

    return interpreter.evaluate_conditional(
        left,
        [make_short_circuit_result, evaluate_right]
        if short_circuit_value
        else [evaluate_right, make_short_circuit_result],
    )


def _evaluate_logical_operator(
    symbol: str, interpreter: BaseInterpreter, operands: OperandExpressions, scope: Scope
) -> Lazy:
    operand_thunks = [
        functools.partial(interpreter.evaluate_expression, operand, scope) for operand in operands
    ]
    return _apply_logical_operator(interpreter, symbol, operand_thunks)


def _infer_integer_type(
    interpreter: BaseInterpreter, expression: Expression, scope: Scope
) -> Callable[[], str]:
    """Return a function that yields the integer type name of `expression`, without executing it.

    This is for the operand of `?:` that is not selected.
    """
    match expression:
        case OperatorExpression(symbol=symbol) if symbol in (
            *COMPARISON_OPERATORS,
            "!",
            "&&",
            "||",
        ):
            return lambda: "bool"
        case OperatorExpression(symbol=symbol, operands=operands) if (
            symbol in "?:+-*/%&|^~"
            or symbol
            in (
                "<<",
                ">>",
            )
        ):
            typed_operands = (
                operands[1:]
                if symbol == "?:"
                else operands[:1]
                if symbol in ("<<", ">>")
                else operands
            )
            type_thunks = [
                _infer_integer_type(interpreter, operand, scope) for operand in typed_operands
            ]
            return lambda: find_common_type(*(type_thunk() for type_thunk in type_thunks))
        case (
            OperatorExpression(symbol="cast" | "{}", operands=(target, *_))
            | CallExpression(function=target)
        ):
            callee = _evaluate_without_effects(interpreter, target, scope)
            if (
                isinstance(overload_set := callee.payload, OverloadSet)
                and len(overload_set.functions) == 1
                and (return_type := overload_set.functions[0].return_type.type)
                and not overload_set.functions[0].template_parameters
            ):
                callee = _evaluate_without_effects(
                    interpreter,
                    return_type,
                    overload_set.definition_scopes[overload_set.first_definition],
                )
            inferred_name = (
                str(callee.payload)
                if is_integer_type(callee.payload)
                else "i32"
                if type(callee.payload) is int
                else ""
                if get_unqualified_name(target) in ("size", "cosize", "rank", "get")
                else UNKNOWN_SIGNEDNESS
            )
            return lambda: inferred_name
    value = _evaluate_without_effects(interpreter, expression, scope)

    def compute_type_name() -> str:
        type_outcome = Lazy(
            lambda: interpreter.force_value(infer_type(interpreter, value))
        ).compute_outcome()
        if not isinstance(type_outcome, Value):
            return UNKNOWN_SIGNEDNESS
        if isinstance(type_outcome.payload, DType) and str(type_outcome.payload).startswith("f"):
            raise LayoutError("floating-point arithmetic is not evaluated")
        return (
            str(type_outcome.payload)
            if is_integer_type(type_outcome.payload)
            else get_integer_type_name(type_outcome)
        )

    return compute_type_name


def _evaluate_without_effects(
    interpreter: BaseInterpreter, expression: Expression, scope: Scope
) -> Lazy:
    """Evaluate `expression` and undo its writes. One that contains a call yields an error."""
    if any(isinstance(node, CallExpression) for node in iter_nodes(expression)):
        return Lazy.from_outcome(
            LayoutError("a function call in an unevaluated operand is not interpreted")
        )
    with interpreter.journal.isolate_writes():
        return interpreter.evaluate_expression(expression, scope)


def _evaluate_conditional_operator(
    interpreter: BaseInterpreter, operands: OperandExpressions, scope: Scope
) -> Lazy:
    """Evaluate `?:`. An integer result has the common type of both branches."""

    def evaluate_branch(branch: Expression, other_branch: Expression) -> Lazy:
        value = interpreter.evaluate_expression(branch, scope)
        if (
            value.may_be_layout
            or (value.is_ready and not isinstance(value.payload, int | ExternalName))
            or (
                isinstance(other_branch, OperatorExpression)
                and other_branch.symbol == "unknown_macro"
            )
        ):
            return value
        get_other_type = _infer_integer_type(interpreter, other_branch, scope)

        def convert_to_common_type(branch_value: Value) -> Value:
            if not isinstance(branch_value.payload, int):
                return branch_value
            type_names = {get_integer_type_name(branch_value), get_other_type()}
            return cast_integer(
                branch_value,
                type_names.pop() if len(type_names) == 1 else find_common_type(*type_names),
            )

        result = copy_with_aliases(interpreter.defer_call(convert_to_common_type, value), [value])
        return result.compute_if(isinstance(value.payload, int)).with_lvalue(value.lvalue)

    branches = [
        functools.partial(evaluate_branch, *pair) for pair in (operands[1:], operands[:0:-1])
    ]
    return interpreter.evaluate_conditional(
        interpreter.evaluate_expression(operands[0], scope), branches
    )


def _evaluate_decltype(
    interpreter: BaseInterpreter, operands: OperandExpressions, scope: Scope
) -> Lazy:
    """Return the type of the operand, with the `const` and reference that `decltype` adds."""
    operand = operands[0]
    with interpreter.journal.isolate_writes():
        value = interpreter.evaluate_expression(operand, scope)
        cpp_type, lvalue = infer_type(interpreter, value), value.lvalue
    if isinstance(operand, Identifier) and (declaration := lookup_unqualified(scope, operand.text)):
        qualifiers = declaration[0].qualifiers.get(operand.text, TypeInfo())
        cpp_type = set_qualifiers(cpp_type, const=qualifiers.const, reference=qualifiers.reference)
    elif lvalue and not isinstance(lvalue, VariablePart):
        cpp_type = set_qualifiers(
            cpp_type, const=lvalue.is_constant, reference=not isinstance(operand, MemberAccess)
        )
    elif lvalue and not isinstance(
        operand, MemberAccess
    ):  # `get<0>(t)` is a reference only if the element is dynamic
        cpp_type = interpreter.defer_call(
            lambda type_value: type_value.with_type(
                type_value.type._replace(reference=is_dynamic(type_value.payload))
            ),
            cpp_type,
        )
    cpp_type = copy_with_aliases(cpp_type, []) if not cpp_type.is_ready else cpp_type
    cpp_type.may_be_layout = value.may_be_layout
    return cpp_type.with_lvalue(Variable("decltype", cpp_type, 0, is_constant=True, is_type=True))


def _compute_owning_tensor_size(value: Value) -> Value:
    """Return the `sizeof` of `value`, a tensor that stores its elements and nothing else.

    It may be padded to 16 bytes, so raise `LayoutError` unless its size is a multiple of 16.
    """
    payload = value.payload
    bit_count = (
        payload.layout.cosize * payload.pointer.require_dtype().bits
        if isinstance(payload, Tensor)
        else 1
    )
    if bit_count % 128:
        raise LayoutError("sizeof an owning tensor depends on its padding")
    return cast_integer(make_value(bit_count // 8), "u64").inherit_notes([value])


def _evaluate_sizeof(
    interpreter: BaseInterpreter, operands: OperandExpressions, scope: Scope
) -> Lazy:
    with interpreter.journal.isolate_writes():
        cpp_type = infer_type(interpreter, interpreter.evaluate_expression(operands[0], scope))
    if isinstance(struct := cpp_type.payload, Scope) and not cpp_type().type.element:
        return Lazy(
            lambda: cast_integer(
                make_value(compute_struct_layout(interpreter, struct)[1].size), "u64"
            )
        )
    if (
        isinstance(call := operands[0], CallExpression)
        and get_unqualified_name(call.function) == "make_tensor_like"
    ):
        return interpreter.defer_call(_compute_owning_tensor_size, cpp_type)
    result = interpreter.defer_call(
        lambda type_value: cast_integer(
            make_value(compute_byte_size(interpreter, type_value)), "u64"
        ).inherit_notes([type_value]),
        cpp_type,
    )
    return result.compute_if(isinstance(cpp_type.payload, DType))


def _find_unexpanded_packs(
    interpreter: BaseInterpreter, pattern: Expression, scope: Scope
) -> dict[str, ItemSequence]:
    """Return the parameter packs in `pattern` that no nested expansion consumes, by name."""
    nested_expansions = [
        node
        for node in iter_nodes(pattern)
        if isinstance(node, OperatorExpression) and node.symbol in ("...", "count", "fold")
    ]
    expanded_nodes = {node for expansion in nested_expansions for node in iter_nodes(expansion)}
    names = {
        node.text
        for node in iter_nodes(pattern)
        if isinstance(node, Identifier) and node not in expanded_nodes
    }
    payloads = {
        name: variable.value.payload
        for name in names
        if (variable := interpreter.find_variable(scope, name))
    }
    return {
        name: payload
        for name, payload in payloads.items()
        if isinstance(payload, ItemSequence) and payload.kind == "pack"
    }


def create_expansion_scopes(
    interpreter: BaseInterpreter, pattern: Expression, scope: Scope
) -> list[Scope]:
    """Return one scope for each element of the packs in `pattern`, with each pack name bound to it.

    Raise `LayoutError` unless the packs have one known length.
    """
    packs = _find_unexpanded_packs(interpreter, pattern, scope)
    if len({len(pack.items) for pack in packs.values()}) != 1:
        failure = interpreter.evaluate_expression(pattern, scope)
        interpreter.apply_opaque_call(failure, [failure])
        interpreter.force_value(failure)
        raise LayoutError("cannot determine the length of the parameter pack")
    scopes = []
    for items in zip(*(pack.items for pack in packs.values()), strict=True):
        scopes.append(element_scope := interpreter.create_scope(scope, "block"))
        for name, item in zip(packs, items, strict=True):
            element_scope.variables[name] = item.lvalue or Variable(
                name, item, 0, is_constant=True, is_type=True
            )
    return scopes


def _evaluate_fold(
    interpreter: BaseInterpreter, operands: OperandExpressions, scope: Scope
) -> Lazy:
    """Evaluate a fold expression, whose `operands` are the operator and its two sides."""
    symbol, left, right = str(getattr(operands[0], "value", "")), *operands[1:]
    is_left_fold = left is NONE_LITERAL or bool(_find_unexpanded_packs(interpreter, right, scope))
    pattern, initial = (right, left) if is_left_fold else (left, right)
    terms: list[Callable[[], Lazy]] = [
        functools.partial(interpreter.evaluate_expression, pattern, element_scope)
        for element_scope in create_expansion_scopes(interpreter, pattern, scope)
    ]
    if initial is not NONE_LITERAL:
        terms.insert(
            0 if is_left_fold else len(terms),
            functools.partial(interpreter.evaluate_expression, initial, scope),
        )

    def combine_terms(*pair: Callable[[], Lazy]) -> Callable[[], Lazy]:
        pair = pair if is_left_fold else pair[::-1]
        if symbol in ("&&", "||"):
            return lambda: _apply_logical_operator(interpreter, symbol, pair)
        return lambda: (
            [term() for term in pair][-1]
            if symbol == ","
            else apply_cpp_operator(interpreter, symbol, [term() for term in pair])
        )

    if symbol.endswith("=") and symbol not in COMPARISON_OPERATORS:
        raise LayoutError("unsupported fold expression over an assignment operator")
    return (
        functools.reduce(combine_terms, terms if is_left_fold else terms[::-1])()
        if terms
        else Lazy.from_outcome(to_dynamic(make_bool(symbol == "&&")))
    )


def _evaluate_address_of(
    interpreter: BaseInterpreter, operands: OperandExpressions, scope: Scope
) -> Lazy:
    if isinstance(operand := operands[0], OperatorExpression) and operand.symbol == "[]":
        # A pointer to one element can access all the others.
        return apply_cpp_operator(
            interpreter, "+", interpreter.evaluate_operands(operand.operands, scope)
        )
    value = interpreter.evaluate_expression(operand, scope)
    if isinstance(value.payload, OverloadSet) or (
        isinstance(value.payload, Scope) and not value.payload.is_object
    ):
        return value.with_lvalue(None)
    if value.lvalue is None:
        return copy_with_aliases(
            Lazy.from_outcome(NotLayoutError("the address of run-time data is not evaluated")),
            [value],
        )
    return make_ready(VariableAddress(value.lvalue))


def _evaluate_initializer_list(
    interpreter: BaseInterpreter, operands: OperandExpressions, scope: Scope
) -> Lazy:
    designated = [
        operand.operands
        for operand in operands
        if isinstance(operand, OperatorExpression) and operand.symbol == "designated"
    ]
    items = [
        item for operand in operands for item in interpreter.evaluate_operands([operand], scope)
    ]
    designators = tuple(make_ready(getattr(pair[0], "value", "")) for pair in designated)
    if designated and len(designated) != len(items):
        raise LayoutError("the initializer list mixes designated and positional initializers")
    return make_ready(ItemSequence("braces", tuple(items), designators))


def _evaluate_braced_construction(
    interpreter: BaseInterpreter, operands: OperandExpressions, scope: Scope
) -> Lazy:
    """Evaluate `T{...}`, whose `operands` are the type and then the initializers."""
    cpp_type, initializer_list = (
        interpreter.evaluate_expression(operands[0], scope),
        _evaluate_initializer_list(interpreter, operands[1:], scope).payload,
    )
    assert isinstance(initializer_list, ItemSequence)
    return direct_initialize(
        interpreter, cpp_type, initializer_list.items, designators=initializer_list.keys
    )


def _apply_dereference(interpreter: BaseInterpreter, pointer: Lazy) -> Lazy:
    payload = pointer.payload
    if isinstance(payload, VariableAddress):
        return interpreter.read_variable(payload.variable)
    if isinstance(payload, Scope) and payload.kind == "array":
        return access_element(interpreter, pointer, 0)
    if isinstance(payload, OverloadSet) or (isinstance(payload, Scope) and not payload.is_object):
        return make_ready(payload)
    if is_object(payload):
        return apply_cpp_operator(interpreter, "*", [pointer])
    if isinstance(payload, ExternalName) and payload.is_unknown:
        return pointer
    return copy_with_aliases(
        Lazy.from_outcome(NotLayoutError("a dereferenced pointer is run-time data")), [pointer]
    )


def _apply_subscript(interpreter: BaseInterpreter, container: Lazy, index: Lazy) -> Lazy:
    """Evaluate `container[index]`. With an unknown `index`, the result may alias any element."""
    payload = container.payload
    if isinstance(payload, VariableAddress) and index.payload == 0:
        return interpreter.read_variable(payload.variable)
    if isinstance(payload, Scope) and payload.kind == "object":
        return interpreter.dispatch_call(
            interpreter.get_member(container, "operator[]", payload), [index], (), payload
        )
    if isinstance(payload, Scope) and payload.kind == "array":
        try:
            return access_element(
                interpreter, container, require_integer(interpreter.force_value(index))
            )
        except LayoutError as error:
            variables = get_field_variables(payload)
            element = copy_with_aliases(
                Lazy.from_outcome(error.with_traceback(None)),
                [variable.value for variable in variables],
            )
            return element.with_lvalue(
                VariablePart(
                    "an element",
                    element,
                    interpreter.journal.advance_time(),
                    containers=(*variables,),
                )
            )

    def compute_element(container_value: Value) -> Value:
        if not get_layout(container_value.payload):
            raise NotLayoutError("an array element is run-time data")
        return apply_coordinate(interpreter, container_value, interpreter.force_value(index))

    return (
        container
        if isinstance(payload, Scope)
        else copy_with_aliases(
            interpreter.defer_call(compute_element, container),
            [
                container.derive_deferred(container)
                if not isinstance(payload, EAGER_TYPES)
                else container
            ],
        )
    )


def _apply_cast(interpreter: BaseInterpreter, target_type: Lazy, value: Lazy) -> Lazy:
    """Return `value` explicitly converted to `target_type`.

    If `target_type` is a function, the parser mistook the call `(f)(value)` for a cast, and it is
    called.
    """
    type_payload = target_type.payload
    if isinstance(type_payload, DynamicInt) or (
        target_type.lvalue
        and not target_type.lvalue.is_type
        and not isinstance(type_payload, OverloadSet)
    ):
        raise LayoutError("a parenthesized expression was parsed as a cast")
    if isinstance(type_payload, OverloadSet) and type_payload.functions:
        return interpreter.dispatch_call(target_type, [value], (), interpreter.global_scope)
    if isinstance(value.payload, OverloadSet) or str(type_payload) == "void":
        return value
    if (
        target_type.is_ready
        and isinstance(target_type.compute_outcome(), Value)
        and target_type().type.reference
    ):
        if not isinstance(type_payload, DType) or (
            isinstance(value.payload, int) and str(type_payload) == value().type.name
        ):
            return (
                value
                if not isinstance(type_payload, Scope) or isinstance(value.payload, Scope)
                else copy_with_aliases(make_ready(type_payload), [value])
            )
        # its bytes are reinterpreted as another type
        interpreter.apply_opaque_call(target_type, [value])
        raise LayoutError("unsupported cast to a reference of another type")
    if (
        isinstance(address := value.payload, VariableAddress)
        and isinstance(type_payload, Pointer)
        and not type_payload.dtype
    ):
        pointee = address.variable.value.compute_outcome()
        if isinstance(pointee, Value) and isinstance(pointee.payload, Pointer):
            return value  # `(void**)&pointer`
    if isinstance(value.payload, VariableAddress | Scope) and (
        isinstance(type_payload, Pointer)
        or not target_type.is_ready
        or (isinstance(type_payload, Scope) and target_type().type.element)
    ):
        interpreter.mark_escaped([value])
        return target_type.with_lvalue(None)
    return copy_initialize(interpreter, target_type, value)


def _rebase_tensor(interpreter: BaseInterpreter, tensor: Lazy, address: Lazy) -> Lazy:
    """Return `tensor` after `tensor.data() = address`.

    Only a tensor-memory fragment with no offset keeps its value, because it has no address before
    that assignment. Any other tensor becomes unknown.
    """
    name, cause = tensor.lvalue.name if tensor.lvalue else "the tensor", interpreter.current_cause

    def compute_value(value: Value) -> Value:
        if (
            isinstance(payload := value.payload, Tensor)
            and payload.pointer.space == "tmem"
            and not payload.layout.offset
        ):
            return value
        raise make_unknown_error(name, cause)

    interpreter.mark_escaped([address])
    return copy_with_aliases(interpreter.defer_call(compute_value, tensor), [tensor])


def _mark_operands_volatile(interpreter: BaseInterpreter, *values: Lazy) -> Lazy:
    for value in values:
        if value.lvalue:
            interpreter.mark_volatile(value.lvalue, interpreter.current_cause)
    return make_ready(None)


def _count_pack_elements(_: BaseInterpreter, pack: Lazy) -> Lazy:
    """Evaluate `sizeof...(pack)`."""
    if not isinstance(pack.payload, ItemSequence):
        return pack
    return Lazy.from_outcome(cast_integer(make_value(len(pack.payload.items)), "u64"))


def _convert_enumerator(interpreter: BaseInterpreter, value: Lazy) -> Lazy:
    """Return `value` typed as an enumerator of an enumeration with no fixed underlying type."""

    def compute_value(integer: Value) -> Value:
        return cast_integer(
            integer, "i32" if abs(require_integer(integer)) >> 31 == 0 else UNKNOWN_SIGNEDNESS
        )

    return (
        value.transform_value(compute_value)
        if isinstance(value.payload, int)
        else interpreter.defer_call(compute_value, value)
    )


def _make_unknown_macro(_: BaseInterpreter, macro: Lazy) -> Lazy:
    return Lazy.from_outcome(
        make_unknown_error(str(macro.payload), "a macro that the compiler or CUTLASS may define")
    )


# These handlers receive expressions, and decide which of them to evaluate.
UNEVALUATED_OPERAND_HANDLERS: dict[
    str, Callable[[BaseInterpreter, OperandExpressions, Scope], Lazy]
] = {
    **{symbol: functools.partial(_evaluate_logical_operator, symbol) for symbol in ("&&", "||")},
    ",": lambda self, operands, scope: [
        self.evaluate_expression(operand, scope) for operand in operands
    ][-1],
    "?:": _evaluate_conditional_operator,
    "decltype": _evaluate_decltype,
    "sizeof": _evaluate_sizeof,
    "fold": _evaluate_fold,
    "address": _evaluate_address_of,
    "braces": _evaluate_initializer_list,
    "parentheses": _evaluate_initializer_list,
    "{}": _evaluate_braced_construction,
}
EVALUATED_OPERAND_HANDLERS: dict[str, Callable[..., Lazy]] = {
    "const": lambda _, cpp_type: set_qualifiers(cpp_type, const=True),
    "ref": lambda _, cpp_type: set_qualifiers(cpp_type, reference=True),
    "ptr": make_pointer_type,
    "array": lambda self, element_type, count: make_array_type(
        self, element_type, None if count.payload is None else count
    ),
    "deref": _apply_dereference,
    "[]": _apply_subscript,
    "cast": _apply_cast,
    "item": lambda self, container, index: access_element(self, container, int(index.payload)),
    "copy_initialize": copy_initialize,
    "designated": lambda _, name, value: value,
    "rebase": _rebase_tensor,
    "mark_volatile": _mark_operands_volatile,
    "count": _count_pack_elements,
    "enumerator": _convert_enumerator,
    "unknown_macro": _make_unknown_macro,
}
