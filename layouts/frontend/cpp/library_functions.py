"""C++ library functions that the sheet language lacks, and the side effects of library calls."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt
from layouts.frontend.ast import (
    Assignment,
    CallExpression,
    DefinitionStatement,
    FunctionDefinition,
    LoopStatement,
    MemberAccess,
    OperatorExpression,
    Statement,
    UnsupportedExpression,
    collect_identifiers,
    get_unqualified_name,
    iter_nodes,
)
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp.integer_arithmetic import (
    cast_integer,
    find_common_type,
    get_integer_type_name,
)
from layouts.frontend.cpp.objects import (
    copy_initialize,
    direct_initialize,
    get_field_variables,
    is_braced_list,
)
from layouts.frontend.cpp.parser import parse_cpp
from layouts.frontend.cpp.pointer_provenance import mark_allocation
from layouts.frontend.cpp.preprocessor import PreprocessedSource
from layouts.frontend.cpp.type_system import get_implied_value, is_object, remove_qualifiers
from layouts.frontend.cute.builtins import find_builtin, is_library_path
from layouts.frontend.cute.int_tuple_functions import (
    TUPLE_FUNCTIONS,
    get_tuple_item,
    get_tuple_items,
    make_tuple_value,
)
from layouts.frontend.cute.library import is_cute_name
from layouts.frontend.interpreter.dynamic_integers import INDEX_FUNCTIONS, assume_integer_member
from layouts.frontend.interpreter.dynamic_layouts import StaticLevel
from layouts.frontend.interpreter.lazy_values import Lazy, VariablePart, make_ready
from layouts.frontend.interpreter.scopes import (
    ExternalName,
    ItemSequence,
    OverloadSet,
    Scope,
    VariableAddress,
)
from layouts.frontend.interpreter.type_values import make_pointer, to_dynamic
from layouts.frontend.values import NotLayoutError, require_integer
from layouts.sheets.values import Value, make_call_node, make_value

# These functions take integers and layouts by value, or do not modify them.
READ_ONLY_FUNCTION_PATTERN = re.compile(
    r"\w*print\w*|puts|assert|exit|ato\w+|[mc]alloc|free|mem(set|cpy)|(cooperative_)?(copy|gemm)(_if|_aligned)?"
    r"|clear|fill|axpby|prefetch|elem_less|cp_async\w*|__\w+|cuda[A-Z]\w*|CUT(E|LASS)_\w+|atomic[A-Z]\w*"
    r"|\w+_barrier\w*|(thread|block)0?|min|max|abs|sqrtf?|powf?|exp2?f?|log2?f?|to_string"
)
# Each of these returns a reference into its argument.
_REFERENCE_ACCESSORS = ("get", "shape", "stride", "layout", "data", "front", "back")
_PRELUDE = """
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned $x = 1, unsigned $y = 1, unsigned $z = 1) : x($x), y($y), z($z) {}
};
namespace cutlass {
struct ClusterLaunchParams {
  dim3 grid_dims{1, 1, 1}, block_dims{1, 1, 1}, cluster_dims{1, 1, 1};
  int smem_size_in_bytes = 0;
  void* cuda_stream = nullptr;
};
}
namespace std {
template <class $A, class $B> struct pair { $A first; $B second; };
template <class $A, class $B> pair<$A, $B> make_pair($A $a, $B $b) { return {$a, $b}; }
template <class $T> void swap($T& $a, $T& $b) { $T $old = $a; $a = $b; $b = $old; }
template <class $T, class $U> $T exchange($T& $a, $U $b) { $T $old = $a; $a = $b; return $old; }
template <class $T> $T clamp($T $x, $T $a, $T $b) { return $x < $a ? $a : $b < $x ? $b : $x; }
template <class $T> auto abs($T $x) { return $x < 0 ? -$x : +$x; }
template <class $T> struct numeric_limits {
  static $T max() { return std::is_signed_v<$T> ? $T(-1ULL >> (65 - 8 * sizeof($T))) : $T(-1); }
  static $T min() { return std::is_signed_v<$T> ? $T(-max() - 1) : $T(0); }
};
}
"""


def parse_prelude() -> tuple[Statement, ...]:
    """Return the library types and functions that are simplest to model as C++ source."""
    return parse_cpp(PreprocessedSource(_PRELUDE), "<built in>")


def is_read_only_function(name: str) -> bool:
    """Return whether the library function `name` modifies no integer or layout argument."""
    is_tuple_function = name in TUPLE_FUNCTIONS and name not in ("insert", "remove", "reverse")
    return (
        is_cute_name(name) or is_tuple_function or bool(READ_ONLY_FUNCTION_PATTERN.fullmatch(name))
    )


@functools.lru_cache(maxsize=8)
def collect_modifiable_names(statements: tuple[Statement, ...]) -> frozenset[str]:
    """Return the names that `statements` may write to, or pass to code that may write to them."""
    nodes = [*iter_nodes(statements)]
    functions = [node for node in nodes if isinstance(node, FunctionDefinition)]
    mutating_names = {
        candidate.name
        for candidate in functions
        if any(
            parameter.reference and not parameter.is_constant for parameter in candidate.parameters
        )
    }
    read_only_names = {candidate.name for candidate in functions} - mutating_names
    modifiable: list[object] = []
    for node in nodes:
        match node:
            case Assignment():
                modifiable.append(node.target)
            case (
                UnsupportedExpression()
                | OperatorExpression(symbol="address" | "mark_volatile" | "braces" | "parentheses")
            ):
                modifiable.append(node)
            case OperatorExpression(symbol=">>"):
                modifiable.append(node.operands[1])
            case DefinitionStatement(reference="&" | "&&", is_constant=False):
                modifiable.append(node.value)
            case LoopStatement(item_name=str()):
                modifiable.append(node.control_expression)
            case FunctionDefinition() if node.return_type.reference:
                modifiable.append(node.body)
            case CallExpression(function=function):
                name = get_unqualified_name(function)
                modifiable += [function.owner] if isinstance(function, MemberAccess) else []
                if (
                    name in mutating_names
                    or (isinstance(function, MemberAccess) and name == "get")
                    or not (
                        name in read_only_names
                        or is_read_only_function(name)
                        or name in ("int", "unsigned")
                    )
                ):
                    modifiable += (
                        argument
                        for argument in node.arguments
                        if getattr(argument, "symbol", "[]") in ("[]", "?:", ",", "cast")
                    )
    return frozenset[str]().union(*map(collect_identifiers, modifiable))


def access_element(
    interpreter: BaseInterpreter, container: Lazy, index: int, value: Lazy | None = None
) -> Lazy:
    """Return element `index` of the object, array or tuple `container`, as an lvalue if possible.

    For a tuple, `value` is the element if the caller has already computed it.
    """
    if isinstance(payload := container.payload, Scope) and payload.is_object:
        if not 0 <= index < len(variables := get_field_variables(payload)):
            raise LayoutError(f"index {index} is out of range for {len(variables)} elements")
        return interpreter.read_variable(variables[index])
    if isinstance(payload, ItemSequence):
        return payload.items[index]
    value = value or interpreter.defer_call(
        lambda tuple_value: get_tuple_item(tuple_value, index), container
    ).set_static_level(StaticLevel.INTEGERS)
    value.may_be_layout |= container.may_be_layout
    return attach_subobject_lvalue(interpreter, container, value, index)


def attach_subobject_lvalue(
    interpreter: BaseInterpreter, container: Lazy, value: Lazy, index: int | None = None
) -> Lazy:
    """Return `value` as an lvalue for element `index` of `container`, or for any part if None.

    `value` is returned unchanged if `container` is not a variable.
    """
    if container.lvalue is None or container.lvalue.is_type:
        return value
    return value.with_lvalue(
        VariablePart(
            container.lvalue.name,
            value,
            interpreter.journal.advance_time(),
            containers=(container.lvalue,),
            index=index,
        )
    )


class _LibraryCall(NamedTuple):
    """The name, the arguments and the calling scope of one call of a library function."""

    interpreter: BaseInterpreter
    name: ExternalName
    arguments: Sequence[Lazy]
    scope: Scope

    @property
    def template_arguments(self) -> Sequence[Lazy]:
        return self.name.template_arguments or ()


def _evaluate_min_or_max(call: _LibraryCall) -> Lazy | None:
    """Evaluate `min` or `max` of several arguments or of one initializer list."""
    interpreter, function_name, arguments = call.interpreter, call.name.path[-1], call.arguments
    if (
        len(arguments) == 1
        and is_braced_list(arguments[0])
        and isinstance(initializer_list := arguments[0].payload, ItemSequence)
    ):
        arguments = initializer_list.items
    if len(arguments) < 2:
        return None

    def compute_value(*values: Value) -> Value:
        if not all(isinstance(value.payload, int) for value in values):
            return interpreter.evaluate_node(make_call_node(function_name, *values))
        result_type = find_common_type(*map(get_integer_type_name, values))
        integers = [cast_integer(value, result_type) for value in values]
        extremum = (min if function_name == "min" else max)(map(require_integer, integers))
        is_static = DynamicInt not in {type(value.payload) for value in values}
        expression = make_call_node(function_name, *integers) if len(integers) == 2 else None
        return (
            Value(
                make_value(int(extremum) if is_static else DynamicInt(extremum)).result, expression
            )
            .with_type(result_type)
            .inherit_notes(values)
        )

    arguments = (
        [
            copy_initialize(interpreter, call.template_arguments[0], argument)
            for argument in arguments
        ]
        if call.template_arguments
        else arguments
    )
    result = interpreter.defer_call(compute_value, *arguments)
    return result.compute_if(all(isinstance(argument.payload, int) for argument in arguments))


def _evaluate_get(call: _LibraryCall) -> Lazy | None:
    """Evaluate `get<I...>(t)` as an lvalue, or return None unless all indices are known."""
    indices = [argument.payload for argument in call.template_arguments]
    if len(call.arguments) != 1 or not all(isinstance(index, int) for index in indices):
        return None
    element = call.arguments[0]
    for depth, index in enumerate(indices, 1):
        name = replace(call.name, template_arguments=(*call.template_arguments[:depth],))
        value = call.interpreter.library.defer_call(name, call.arguments)
        element = access_element(call.interpreter, element, int(cast(int, index)), value)
    return element if indices else None


def _evaluate_for_each(call: _LibraryCall) -> Lazy | None:
    """Evaluate `for_each` or `transform` on tuples, and return the tuple of the results."""
    if len(call.arguments) < 2 or not isinstance(
        (function := call.arguments[-1]).payload, OverloadSet
    ):
        return None
    tuples = call.interpreter.force_all(call.arguments[:-1])
    if not all(isinstance(tuple_value.payload, tuple) for tuple_value in tuples):
        return None
    argument_lists = zip(
        *(map(Lazy.from_outcome, get_tuple_items(tuple_value)) for tuple_value in tuples),
        strict=False,
    )
    results = [
        call.interpreter.call_function(function, arguments, (), call.scope)
        for arguments in argument_lists
    ]
    return call.interpreter.defer_call(lambda *values: make_tuple_value(values), *results)


def _evaluate_conditional_return(call: _LibraryCall) -> Lazy | None:
    condition, *alternatives = [*call.template_arguments, *call.arguments]
    if len(alternatives) != 2:
        return None
    selected = call.interpreter.evaluate_conditional(
        condition, [lambda: alternatives[0], lambda: alternatives[1]]
    )
    is_static = call.template_arguments or type(condition.payload) is not DynamicInt
    return selected if is_static else call.interpreter.defer_call(to_dynamic, selected)


def _evaluate_declval(call: _LibraryCall) -> Lazy | None:
    def compute_value(type_value: Value) -> Value:
        return get_implied_value(type_value) or type_value

    if len(call.template_arguments) != 1:
        return None
    cpp_type = remove_qualifiers(call.template_arguments[0])
    return (
        cpp_type
        if isinstance(cpp_type.payload, Scope)
        else call.interpreter.defer_call(compute_value, cpp_type)
    )


def _evaluate_cluster_launch(call: _LibraryCall) -> Lazy | None:
    """Evaluate `launch_kernel_on_cluster` as a kernel launch with the given configuration."""
    if len(call.arguments) < 2:
        return None
    interpreter, (launch_parameters, kernel, *arguments) = call.interpreter, call.arguments
    fields = {"grid": "grid_dims", "block": "block_dims", "cluster": "cluster_dims"}
    fields["shared"] = "smem_size_in_bytes"
    configuration = [
        (key, interpreter.get_member(launch_parameters, name, call.scope))
        for key, name in fields.items()
    ]
    return interpreter.dispatch_call(kernel, arguments, configuration, call.scope)


def _evaluate_array_size(call: _LibraryCall) -> Lazy | None:
    """Evaluate `size(a)` or `a.size()`, or return None unless `a` is a tracked array."""
    container = call.name.owner or next(iter(call.arguments), None)
    if container and isinstance(payload := container.payload, Scope) and payload.kind == "array":
        return Lazy.from_outcome(cast_integer(make_value(len(get_field_variables(payload))), "u64"))
    return None


def _evaluate_cuda_malloc(call: _LibraryCall) -> Lazy | None:
    """Evaluate `cudaMalloc(&pointer, bytes)`, which assigns a new allocation to the pointer."""
    interpreter = call.interpreter
    if len(call.arguments) < 2 or not isinstance(
        address := call.arguments[0].payload, VariableAddress
    ):
        return None
    variable, byte_count = address.variable, call.arguments[1]
    untyped_pointer = Lazy.from_outcome(make_pointer(None))
    typed_pointer = variable.converter(untyped_pointer) if variable.converter else untyped_pointer
    value = interpreter.defer_call(
        lambda pointer: mark_allocation(interpreter, pointer, variable.name, byte_count, 8),
        typed_pointer,
    )
    interpreter.assign_variable(variable, interpreter.attach_name(value, variable.name))
    return Lazy.from_outcome(
        NotLayoutError("the error code of a CUDA allocation is known only at run time")
    )


def _evaluate_tensor_mode(call: _LibraryCall) -> Lazy | None:
    """Evaluate `tensor<0>(t)`, which a sheet spells `get`."""
    return call.interpreter.library.defer_call(replace(call.name, path=("get",)), call.arguments)


def _forward_argument(call: _LibraryCall) -> Lazy | None:
    return call.arguments[0] if len(call.arguments) == 1 else None


_LIBRARY_HANDLERS: dict[str, Callable[[_LibraryCall], Lazy | None]] = {
    **dict.fromkeys(("move", "forward", "as_const"), _forward_argument),
    **dict.fromkeys(("min", "max"), _evaluate_min_or_max),
    **dict.fromkeys(("for_each", "transform"), _evaluate_for_each),
    **dict.fromkeys(("cudaMalloc", "cudaMallocManaged", "cudaMallocAsync"), _evaluate_cuda_malloc),
    "get": _evaluate_get,
    "tensor": _evaluate_tensor_mode,
    "size": _evaluate_array_size,
    "conditional_return": _evaluate_conditional_return,
    "declval": _evaluate_declval,
    "tie": lambda call: make_ready(ItemSequence("braces", (*call.arguments,), name="tie")),
    "launch_kernel_on_cluster": _evaluate_cluster_launch,
}


def call_external_function(
    interpreter: BaseInterpreter, callee: Lazy, arguments: Sequence[Lazy], scope: Scope
) -> Lazy:
    """Call `callee`, an `ExternalName`, and apply its possible side effects on `arguments`."""
    name = callee.payload
    assert isinstance(name, ExternalName)
    function_name, is_library_function = (
        name.path[-1],
        not name.owner and not name.is_unknown and is_library_path(name.path),
    )
    if name.path[-2:] == ("lazy", "transform") and arguments:  # it transforms only the elements
        interpreter.mark_escaped(arguments[1:])
        return arguments[0].with_lvalue(None)
    handler = (
        _LIBRARY_HANDLERS.get(function_name)
        if is_library_function or function_name == "size"
        else None
    )
    if handler and (result := handler(_LibraryCall(interpreter, name, arguments, scope))):
        return result
    if not arguments and function_name in INDEX_FUNCTIONS:
        return callee.with_lvalue(None)
    is_type = (
        function_name[0].isupper() or function_name in ("tuple", "vector")
    ) and name.template_arguments is not None
    if not name.owner and (is_type or not arguments):  # the user can supply `f()` as `f`
        return direct_initialize(interpreter, callee, arguments, is_braced=False)
    if name.owner and (function_name in _REFERENCE_ACCESSORS or not is_cute_name(function_name)):
        interpreter.apply_call_if_opaque(name.owner, arguments)
        interpreter.mark_escaped([name.owner])
    elif not name.owner and not (
        is_library_function
        and (
            is_read_only_function(function_name)
            or function_name in TUPLE_FUNCTIONS
            or find_builtin(name)
        )
    ):
        interpreter.apply_opaque_call(callee, arguments)
    interpreter.mark_escaped(
        argument
        for argument in arguments
        if not (
            is_object(argument.payload)
            and argument.payload.kind == "object"
            and READ_ONLY_FUNCTION_PATTERN.fullmatch(function_name)
        )
    )
    if function_name in ("make_shape", "make_stride", "make_coord", "ceil_div"):
        arguments = [*map(assume_integer_member, arguments)]
    result = interpreter.library.defer_call(name, arguments)
    container = name.owner or arguments[0]
    return (
        attach_subobject_lvalue(interpreter, container, result)
        if function_name in _REFERENCE_ACCESSORS
        else result
    )
