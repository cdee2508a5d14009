"""Python's builtin functions and decorators, and the DSL's functions other than the algebra."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from layouts.core.dtypes import DType, find_dtype
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import get_modes
from layouts.core.layout import Layout
from layouts.core.tensor import Tensor, ThreadValueLayout
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.interpreter.dynamic_layouts import StaticLevel
from layouts.frontend.interpreter.integers import is_integer_type
from layouts.frontend.interpreter.lazy_values import UNBOUND, Lazy, make_ready
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    ExternalName,
    ItemSequence,
    KeywordArguments,
    MutableContainer,
    NativeObject,
    OverloadSet,
    Scope,
    VariableAddress,
    copy_with_aliases,
)
from layouts.frontend.python import objects, sequences
from layouts.frontend.python.arithmetic import to_dsl_integer
from layouts.frontend.python.sequences import (
    collect_elements,
    evaluate_predicate,
    evaluate_type_predicate,
    iter_elements,
    make_list,
    make_tuple,
    sort_items,
)
from layouts.frontend.values import (
    MAYBE_TRACED,
    UNKNOWN_SIGNEDNESS,
    NotLayoutError,
    require_integer,
)
from layouts.sheets.values import Value, make_call_node, make_value

_IDENTITY_DECORATORS = (
    "dsl_user_op",
    "struct",
    "abstractmethod",
    "override",
    "final",
    "constexpr_function",
)
_BINDING_DECORATORS = ("staticmethod", "classmethod", "property", "cached_property")
_INDEX_FUNCTION_NAMES = [
    f"{prefix}_idx" for prefix in ("thread", "block", "cluster", "block_in_cluster")
]
_INDEX_FUNCTION_NAMES += [f"{prefix}_dim" for prefix in ("block", "grid", "cluster")]
_OPERATOR_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "floordiv": "//",
    "mod": "%",
    "or_": "|",
    "and_": "&",
}
_MATH_FUNCTION_NAMES = ("gcd", "lcm", "ceil", "floor", "sqrt", "isqrt", "log2", "log")
_NUMERIC_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, int, float, round, pow, int.bit_length)},
    **{f"math.{name}": getattr(math, name) for name in _MATH_FUNCTION_NAMES},
    "operator.index": int,
}
_INSTANCE_PREDICATES: dict[str, Callable[[object], bool]] = {
    "tuple": lambda payload: isinstance(payload, tuple),
    "str": lambda payload: isinstance(payload, str),
    "float": lambda payload: isinstance(payload, float),
    "Layout": lambda payload: (
        isinstance(payload, Layout | ThreadValueLayout) and not getattr(payload, "swizzle", None)
    ),
    "ComposedLayout": lambda payload: (
        bool(isinstance(payload, Layout) and payload.swizzle)
        or (isinstance(payload, Tensor) and payload.pointer.is_placeholder)
    ),
    "Tensor": lambda payload: isinstance(payload, Tensor) and not payload.pointer.is_placeholder,
    **dict.fromkeys(("list", "dict", "range", "set"), lambda _: False),
}


class _PythonBuiltinCall(NamedTuple):
    """One call of the builtin `name`, with its arguments and the caller's `scope`."""

    interpreter: BaseInterpreter
    name: ExternalName
    arguments: Sequence[Lazy]
    keywords: KeywordArguments
    scope: Scope

    def require_arguments(
        self, min_count: int, max_count: int, *allowed_keywords: str
    ) -> Sequence[Lazy]:
        """Return the positional arguments, after validating their number and the keywords.

        Raise `LayoutError` unless there are `min_count` to `max_count` of them, and every keyword
        is in `allowed_keywords`.
        """
        if not min_count <= len(self.arguments) <= max_count or {
            key for key, _ in self.keywords
        } - {*allowed_keywords}:
            raise LayoutError(f"unsupported arguments for {self.name}")
        return self.arguments

    def call_function(self, function: Lazy, *arguments: Lazy) -> Lazy:
        return self.interpreter.call_function(function, arguments, (), self.scope)

    def run_read_only(self, thunk: Callable[[], Lazy]) -> Lazy:
        """Return the result of `thunk`, a builtin that only reads its arguments.

        If it fails, return the error as a value. Objects, callables and keyword arguments then
        escape, but lists do not.
        """
        try:
            return thunk()
        except LayoutError as error:
            aliases = [
                contents
                for argument in self.arguments
                for contents in _unwrap_container(self.interpreter, argument)
            ]
            self.interpreter.mark_escaped(
                argument
                for argument in self.arguments
                if isinstance(argument.payload, Scope | NativeObject | OverloadSet)
            )
            self.interpreter.mark_escaped(argument for _, argument in self.keywords)
            return copy_with_aliases(Lazy.from_outcome(error.with_traceback(None)), aliases)


def _unwrap_container(interpreter: BaseInterpreter, lazy: Lazy) -> Sequence[Lazy]:
    """Return, in a list, the contents of `lazy` if it is a list or dictionary, or else `lazy`."""
    return [lazy.payload.variable.value] if isinstance(lazy.payload, MutableContainer) else [lazy]


def _apply_decorator(call: _PythonBuiltinCall) -> Lazy:
    """Apply a known decorator, recording its effect on the decorated function or class."""
    decorator_name, target = call.name.path[-1], call.arguments[0] if call.arguments else None
    payload = target and target.payload
    if decorator_name == "wraps":
        return make_ready(NativeObject((), call=lambda arguments, _: arguments[0]))
    if not isinstance(payload, OverloadSet | Scope) or not target:
        if target and not isinstance(payload, int | None):
            return target
        return make_ready(call.name)  # called with options, so the result is the decorator again
    if isinstance(payload, Scope):
        payload.traits.update(["dataclass"] if decorator_name == "dataclass" else [])
    elif decorator_name in _BINDING_DECORATORS:
        return make_ready(replace(payload, decorator=decorator_name))
    elif decorator_name in ("jit", "kernel", "lru_cache", "cache"):
        payload.traits.add("traced" if decorator_name in ("jit", "kernel") else "cached")
    return target


def _evaluate_range(call: _PythonBuiltinCall) -> Lazy:
    """Return a `range`. Inside a traced function, its counter may be an `Int32`."""
    interpreter, bounds = call.interpreter, call.arguments
    is_traced = call.name.path[-1] == "range" and any(
        "traced" in scope.traits for scope in call.scope.iter_enclosing()
    )

    def iter_counters() -> Iterator[Lazy]:
        limits = [*map(require_integer, interpreter.force_all(bounds))]
        if not 1 <= len(limits) <= 3 or limits[2:] == [0] or "step" in dict(call.keywords):
            raise LayoutError("unsupported arguments for range")
        return (
            Lazy.from_outcome(make_value(counter).with_type(MAYBE_TRACED if is_traced else ""))
            for counter in range(*limits)
        )

    return make_ready(NativeObject((), iterate=iter_counters, yields_integers=True))


def _make_iterator(call: _PythonBuiltinCall) -> Lazy:
    """Return the single-pass iterator of `zip`, `enumerate`, `reversed`, `map` or `filter`."""
    function_name, interpreter = call.name.path[-1], call.interpreter
    callbacks = call.arguments[:1] if function_name in ("map", "filter") else ()

    def iter_results() -> Iterator[Lazy]:
        iterators = [
            iter_elements(interpreter, argument) for argument in call.arguments[len(callbacks) :]
        ]
        match function_name:
            case "zip":
                return map(make_tuple, zip(*iterators, strict=False))
            case "enumerate":
                start = [
                    *call.require_arguments(1, 2, "start")[1:],
                    *(value for _, value in call.keywords),
                    make_ready(0),
                ][0]
                return (
                    make_tuple([make_ready(index), item])
                    for index, item in enumerate(
                        iterators[0], require_integer(interpreter.force_value(start))
                    )
                )
            case "reversed":
                return reversed(collect_elements(interpreter, call.require_arguments(1, 1)[0]))
            case "map":
                return (
                    call.call_function(callbacks[0], *arguments)
                    for arguments in zip(*iterators, strict=False)
                )
        predicate = call.require_arguments(2, 2)[0]
        return (
            item
            for item in iterators[0]
            if interpreter.is_true(
                item if predicate.payload is None else call.call_function(predicate, item)
            )
        )

    nested_callbacks = (
        callback
        for argument in call.arguments
        if isinstance(argument.payload, NativeObject)
        for callback in argument.payload.callbacks
    )
    return make_ready(
        NativeObject(
            (*call.arguments,),
            iterate=iter_results,
            callbacks=(*callbacks, *nested_callbacks),
            is_single_pass=True,
        )
    )


def _make_collection(call: _PythonBuiltinCall) -> Lazy:
    """Evaluate `tuple`, `list`, `dict` or `sorted`."""
    interpreter, function_name = call.interpreter, call.name.path[-1]
    if function_name == "dict":
        dictionary = sequences.merge_dictionaries(
            interpreter, ItemSequence("dict", ()), call.arguments, call.keywords
        )
        return make_list(interpreter, dictionary.items, dictionary.keys)
    if (
        function_name == "tuple"
        and call.arguments
        and not isinstance(call.arguments[0].payload, (*EAGER_TYPES, str))
    ):
        return call.arguments[0]
    items = [
        item
        for argument in call.require_arguments(0, 1, "key", "reverse")
        for item in collect_elements(interpreter, argument)
    ]
    if function_name == "tuple":
        return make_tuple(items)
    return make_list(
        interpreter,
        sort_items(interpreter, items, call.keywords) if function_name == "sorted" else items,
    )


def _evaluate_len(call: _PythonBuiltinCall) -> Lazy:
    (sequence,), interpreter = call.require_arguments(1, 1), call.interpreter
    if isinstance(sequence.payload, EAGER_TYPES):
        return make_ready(len(collect_elements(interpreter, sequence)))
    return Lazy(
        lambda: make_value(len(collect_elements(interpreter, sequence))), StaticLevel.INTEGERS
    )


def _evaluate_reduction(call: _PythonBuiltinCall) -> Lazy:
    """Evaluate `sum`, `math.prod` or `functools.reduce`."""
    interpreter, function_name = call.interpreter, call.name.path[-1]
    if function_name == "reduce":
        function, iterable, *start = call.require_arguments(2, 3)
        combine = functools.partial(call.call_function, function)
    else:
        iterable, *start = (
            *call.require_arguments(1, 2, "start"),
            *(value for _, value in call.keywords),
        )
        start = start or [make_ready(int(function_name == "prod"))]
        combine = functools.partial(
            interpreter.apply_operator, "*" if function_name == "prod" else "+"
        )
    if not (items := [*start, *collect_elements(interpreter, iterable)]):
        raise LayoutError("reduce of an empty sequence with no initial value")
    return functools.reduce(combine, items)


def _evaluate_min_max(call: _PythonBuiltinCall) -> Lazy:
    interpreter, function_name = call.interpreter, call.name.path[-1]
    items = (
        call.arguments
        if len(call.arguments) > 1
        else collect_elements(interpreter, call.require_arguments(1, 1, "key")[0])
    )
    if not items:
        raise LayoutError(f"{function_name} of an empty sequence")
    if call.keywords or any(isinstance(item.payload, EAGER_TYPES) for item in items):
        return sort_items(
            interpreter,
            items,
            [*call.keywords, ("reverse", make_ready(int(function_name == "max")))],
        )[0]

    def compute_value() -> Value:
        values = interpreter.force_all_raw(items)
        extreme = interpreter.force_raw(
            sort_items(
                interpreter,
                [*map(Lazy.from_outcome, values)],
                [("reverse", make_ready(int(function_name == "max")))],
            )[0]
        )
        is_integer_pair = len(values) == 2 and all(
            isinstance(value.payload, int) for value in values
        )
        result_type = max(
            (value.type for value in values),
            key=lambda value: len(value.name) * (value.name != "bool"),
        )
        return replace(
            extreme,
            expression=make_call_node(function_name, *values)
            if is_integer_pair
            else extreme.expression,
            type=result_type,
        ).inherit_notes(values)

    return interpreter.compute_if_ready(compute_value, items)


def _call_numeric_function(call: _PythonBuiltinCall) -> Lazy:
    """Evaluate one of `_NUMERIC_FUNCTIONS` on numbers or strings."""
    name, arguments = call.name, [*filter(None, [call.name.owner]), *call.require_arguments(0, 99)]
    function = _NUMERIC_FUNCTIONS[str(name)]

    def compute_value() -> Value:
        values = call.interpreter.force_all_raw(arguments)
        if not all(isinstance(value.payload, int | float | str) for value in values) or (
            function is pow and len(values) == 2 and abs(require_integer(values[1])) > 256
        ):
            raise NotLayoutError(f"{name} is supported only for numbers")
        try:
            return make_value(function(*(value.payload for value in values))).inherit_notes(values)
        except (ArithmeticError, TypeError, ValueError):
            raise LayoutError(f"invalid arguments for {name}") from None

    call.interpreter.mark_escaped(arguments)
    return call.interpreter.compute_if_ready(compute_value, arguments)


def _is_instance(interpreter: BaseInterpreter, lazy: Lazy, class_info: Lazy) -> bool:
    """Return `isinstance(lazy, class_info)`, or raise `LayoutError` if that is unknown."""
    lazy = interpreter.capture_snapshot(lazy) if isinstance(lazy.payload, VariableAddress) else lazy
    payload, expected = lazy.payload, class_info.payload
    if isinstance(expected, ItemSequence):
        return any(_is_instance(interpreter, lazy, alternative) for alternative in expected.items)
    class_name = (
        expected.path[-1] if isinstance(expected, ExternalName) and not expected.is_unknown else ""
    )
    actual_class = objects.get_class(payload)
    if isinstance(expected, Scope) and "int_enum" not in expected.traits:
        if not isinstance(payload, EAGER_TYPES):
            interpreter.force_raw(lazy)
        return (
            actual_class is not None
            and actual_class is not payload
            and expected in objects.compute_mro(actual_class)
        )
    if isinstance(payload, EAGER_TYPES) and (
        class_name in _INSTANCE_PREDICATES or class_name in ("int", "bool")
    ):
        if isinstance(payload, NativeObject) or (
            actual_class and "unknown_base" in actual_class.traits
        ):
            raise LayoutError("isinstance: the object's class is unknown")
        return getattr(payload, "kind", "") == class_name
    value = interpreter.force_raw(lazy)
    if class_name in _INSTANCE_PREDICATES:
        return _INSTANCE_PREDICATES[class_name](value.payload)
    dsl_type = (
        is_integer_type(dtype := find_dtype(class_name)) and class_name[0].isupper() and dtype
    )
    if value.type.name in (MAYBE_TRACED, UNKNOWN_SIGNEDNESS) or not (
        dsl_type or class_name in ("int", "bool")
    ):
        raise LayoutError(f"cannot determine whether the value is an instance of {expected}")
    type_names = (
        (str(dsl_type),) if dsl_type else ("bool",) if class_name == "bool" else ("", "bool")
    )
    return isinstance(value.payload, int) and value.type.name in type_names


def _access_attribute(call: _PythonBuiltinCall) -> Lazy:
    """Evaluate `getattr`, `hasattr` or `setattr`."""
    interpreter, function_name, (owner, name_argument, *extra_arguments) = (
        call.interpreter,
        call.name.path[-1],
        call.require_arguments(2, 3),
    )
    name, instance = str(interpreter.force_value(name_argument).payload), owner.payload
    if function_name == "setattr" and extra_arguments:
        interpreter.set_member(owner, name, extra_arguments[0])
        return make_ready(None)
    member = interpreter.get_member(owner, name, call.scope)
    if function_name == "getattr" and not extra_arguments:
        return member
    if not isinstance(instance, Scope) or not (class_scope := objects.get_class(instance)):
        interpreter.force_value(member)
    elif isinstance(member.payload, ExternalName) and member.payload.is_unknown:
        has_known_attributes = (
            "unknown_base" not in class_scope.traits
            and "$assumed" not in instance.variables
            and interpreter.get_escape_flag(instance).value is UNBOUND
        )
        if not has_known_attributes or (
            name in instance.variables and instance.variables[name].value is not UNBOUND
        ):
            return copy_with_aliases(member, extra_arguments)
        return extra_arguments[0] if extra_arguments else evaluate_predicate(lambda: False)
    return member if extra_arguments else evaluate_predicate(lambda: True)


def _make_partial(call: _PythonBuiltinCall) -> Lazy:
    function, *bound_arguments = call.require_arguments(1, 99, *(key for key, _ in call.keywords))

    def call_partial(arguments: Sequence[Lazy], keywords: KeywordArguments) -> Lazy:
        merged_keywords = dict(call.keywords) | dict(keywords)
        return call.interpreter.call_function(
            function, [*bound_arguments, *arguments], [*merged_keywords.items()], call.scope
        )

    return make_ready(
        NativeObject((*call.arguments, *(value for _, value in call.keywords)), call=call_partial)
    )


def _invalidate_visible_variables(call: _PythonBuiltinCall) -> Lazy:
    """Apply the effects of a construct that can access any visible variable.

    `exec`, `eval` and `globals` make the variables volatile, and `import *` invalidates them.
    `locals` and `vars` only let their values escape.
    """
    interpreter, function_name = call.interpreter, call.name.path[-1]
    interpreter.mark_escaped(call.arguments)
    for variable in [
        visible for scope in call.scope.iter_enclosing() for visible in scope.variables.values()
    ]:
        is_import = (
            isinstance(variable.value.payload, ExternalName)
            and not variable.value.payload.is_unknown
        )
        if function_name in ("locals", "vars"):
            interpreter.mark_escaped([variable.value])
        elif not is_import and variable.value is not UNBOUND:
            (
                interpreter.invalidate_variable
                if function_name == "$star"
                else interpreter.mark_volatile
            )(variable, interpreter.current_cause)
    return Lazy.from_outcome(NotLayoutError(f"{function_name} is not supported"))


def _evaluate_compile(call: _PythonBuiltinCall) -> Lazy:
    """Evaluate `cute.compile`, which runs the function's Python code.

    A call of the result runs no Python code.
    """
    function, *arguments = call.require_arguments(1, 999, *(key for key, _ in call.keywords))
    call.interpreter.call_function(
        function,
        arguments,
        [keyword for keyword in call.keywords if keyword[0] != "options"],
        call.scope,
    )
    return make_ready(
        NativeObject(
            (),
            call=lambda *_: Lazy.from_outcome(
                NotLayoutError("the result of a compiled function is run-time data")
            ),
        )
    )


def _evaluate_make_layout_tv(call: _PythonBuiltinCall) -> Lazy:
    """Return the pair (tiler, thread-value layout) of `cute.make_layout_tv`."""
    tv_layout = call.interpreter.library.defer_call(call.name, call.arguments, call.keywords)
    tile = call.interpreter.defer_call(
        lambda value: make_value(getattr(value.payload, "tile", None)).inherit_notes([value]),
        tv_layout,
    )
    return make_tuple([copy_with_aliases(tile, [tv_layout]), tv_layout])


def _evaluate_index_function(call: _PythonBuiltinCall) -> Lazy:
    """Return CUDA's x, y and z components for a function such as `cute.arch.thread_idx`."""
    first_word, *other_words = call.name.path[-1].split("_")
    name = first_word + "".join(map(str.title, other_words))
    axes = (
        ExternalName((name, axis), is_unknown=True, is_runtime=name.endswith("Dim"))
        for axis in "xyz"
    )
    return make_tuple(Lazy.from_outcome(make_value(axis).with_type("i32")) for axis in axes)


def _evaluate_field(call: _PythonBuiltinCall) -> Lazy:
    """Return the default of a `dataclasses.field`.

    A `default_factory` is wrapped in a "pack" sequence, which has no other use in Python.
    """
    call.require_arguments(
        0, 0, "default", "default_factory", "repr", "compare", "hash", "metadata"
    )
    keywords = dict(call.keywords)
    if "default_factory" in keywords:
        return make_ready(ItemSequence("pack", (keywords["default_factory"],)))
    return keywords.get("default") or make_ready(ExternalName(("a field",), is_unknown=True))


def _evaluate_namedtuple(call: _PythonBuiltinCall) -> Lazy:
    name, fields = (
        value.payload for value in call.interpreter.force_all(call.require_arguments(2, 2))
    )
    field_names = re.findall(r"\w+", " ".join(map(str, get_modes(fields))))
    return objects.create_named_tuple_class(call.interpreter, str(name), field_names)


def _make_simple_namespace(call: _PythonBuiltinCall) -> Lazy:
    interpreter = call.interpreter
    class_scope = interpreter.create_scope(interpreter.global_scope, "struct", "SimpleNamespace")
    instance = make_ready(interpreter.create_scope(class_scope, "object"))
    for name, value in call.keywords:
        interpreter.set_member(instance, name, value)
    return instance


def _map_leaves(call: _PythonBuiltinCall) -> Lazy:
    """Evaluate `transform_leaf`, or `repeat_like`, which puts one value in every leaf."""
    function_or_leaf, *trees = call.require_arguments(2, 9)

    def map_subtrees(*subtrees: Lazy) -> Lazy:
        if not isinstance(call.interpreter.force_value(subtrees[0]).payload, tuple):
            return (
                function_or_leaf
                if call.name.path[-1] == "repeat_like"
                else call.call_function(function_or_leaf, *subtrees)
            )
        child_groups = zip(
            *(collect_elements(call.interpreter, subtree) for subtree in subtrees), strict=False
        )
        return make_tuple(map_subtrees(*children) for children in child_groups)

    return map_subtrees(*trees)


def _evaluate_repeat(call: _PythonBuiltinCall) -> Lazy:
    item, count = call.require_arguments(2, 2)
    repeat_count = min(
        require_integer(call.interpreter.force_value(count)), sequences.MAX_ITEM_COUNT + 1
    )
    return (
        item
        if repeat_count == 1 and call.name.path[-1] == "repeat"
        else make_tuple([item] * repeat_count)
    )


def _extend_with_unit_modes(call: _PythonBuiltinCall) -> Lazy:
    """Evaluate `append_ones` or `prepend_ones`, as `append` or `prepend` with the layout 1:0."""
    layout, *rank = call.require_arguments(1, 2, "up_to_rank")
    name = ExternalName((call.name.path[-1].removesuffix("_ones"),))
    return call.interpreter.library.defer_call(
        name, [layout, make_ready(Layout(1, 0)), *rank], call.keywords
    )


def _get_last_argument(call: _PythonBuiltinCall) -> Lazy:
    return call.require_arguments(1, 2)[-1]


def _evaluate_any_all(call: _PythonBuiltinCall) -> Lazy:
    reduction = any if call.name.path[-1] == "any" else all
    return evaluate_predicate(
        lambda: reduction(
            map(
                call.interpreter.is_true,
                iter_elements(call.interpreter, call.require_arguments(1, 1)[0]),
            )
        )
    )


def _wrap_read_only(
    function: Callable[[_PythonBuiltinCall], Lazy],
) -> Callable[[_PythonBuiltinCall], Lazy]:
    """Return `function` wrapped in `_PythonBuiltinCall.run_read_only`."""
    return lambda call: call.run_read_only(lambda: function(call))


# Keyed by qualified name, without a `cutlass.` prefix.
_BUILTINS: dict[str, Callable[[_PythonBuiltinCall], Lazy]] = {
    **dict.fromkeys(_NUMERIC_FUNCTIONS, _call_numeric_function),
    **dict.fromkeys(("range", "range_constexpr", "range_dynamic"), _evaluate_range),
    **dict.fromkeys(("zip", "enumerate", "reversed", "map", "filter"), _make_iterator),
    **dict.fromkeys(("tuple", "list", "dict", "sorted"), _wrap_read_only(_make_collection)),
    **dict.fromkeys(("sum", "math.prod", "functools.reduce"), _wrap_read_only(_evaluate_reduction)),
    **dict.fromkeys(("min", "max"), _wrap_read_only(_evaluate_min_max)),
    **dict.fromkeys(("any", "all"), _wrap_read_only(_evaluate_any_all)),
    **dict.fromkeys(("getattr", "hasattr", "setattr"), _access_attribute),
    **dict.fromkeys(
        ("exec", "eval", "globals", "locals", "vars", "$star"), _invalidate_visible_variables
    ),
    **dict.fromkeys(("const_expr", "typing.cast"), _get_last_argument),
    **{
        f"operator.{name}": lambda call: call.interpreter.apply_operator(
            _OPERATOR_SYMBOLS[call.name.path[-1]], *call.require_arguments(2, 2)
        )
        for name in _OPERATOR_SYMBOLS
    },
    **{f"cute.arch.{name}": _evaluate_index_function for name in _INDEX_FUNCTION_NAMES},
    **dict.fromkeys(
        ("print", "repr", "str", "type", "id"),
        lambda call: Lazy.from_outcome(
            NotLayoutError(f"the return value of {call.name} is not evaluated")
        ),
    ),
    "len": _wrap_read_only(_evaluate_len),
    "bool": lambda call: evaluate_predicate(
        lambda: call.interpreter.is_true(call.require_arguments(1, 1)[0])
    ),
    "divmod": lambda call: make_tuple(
        call.interpreter.apply_operator(symbol, *call.require_arguments(2, 2))
        for symbol in ("//", "%")
    ),
    "isinstance": lambda call: evaluate_type_predicate(
        lambda: _is_instance(call.interpreter, *call.require_arguments(2, 2))
    ),
    "super": lambda call: objects.evaluate_super(call.interpreter, call.scope),
    "functools.partial": _make_partial,
    "dataclasses.field": _evaluate_field,
    "dataclasses.replace": lambda call: objects.replace_fields(
        call.interpreter, call.require_arguments(1, 1, *dict(call.keywords))[0], call.keywords
    ),
    "collections.namedtuple": _evaluate_namedtuple,
    "enum.auto": lambda _: make_ready(objects.ENUM_AUTO),
    "types.SimpleNamespace": _make_simple_namespace,
    **dict.fromkeys(("cute.transform_leaf", "cute.repeat_like"), _map_leaves),
    **dict.fromkeys(("cute.repeat", "cute.repeat_as_tuple"), _evaluate_repeat),
    **dict.fromkeys(("cute.append_ones", "cute.prepend_ones"), _extend_with_unit_modes),
    "cute.compile": _evaluate_compile,
    **dict.fromkeys(("cute.make_layout_tv", "make_layout_tv"), _evaluate_make_layout_tv),
}
# A pasted snippet may use these names without the imports.


def try_call_builtin(
    interpreter: BaseInterpreter,
    name: ExternalName,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
    scope: Scope,
) -> Lazy | None:
    """Return the result of calling `name`, or None if it is not a modeled builtin.

    This includes the known decorators, and the DSL's numeric types such as `Int32`.
    """
    call, base_name = (
        _PythonBuiltinCall(interpreter, name, arguments, keywords, scope),
        name.path[-1],
    )
    if name.is_unknown or (name.owner and base_name != "bit_length"):
        return None
    qualified_name = str(name).removeprefix("builtins.").removeprefix("cutlass.")
    if function := _BUILTINS.get(base_name if base_name == "const_expr" else qualified_name):
        return function(
            call._replace(name=replace(name, path=tuple(qualified_name.split("."))))
            if function is _call_numeric_function
            else call
        )
    if (
        base_name
        in (
            *_IDENTITY_DECORATORS,
            *_BINDING_DECORATORS,
            "jit",
            "kernel",
            "lru_cache",
            "cache",
            "wraps",
            "dataclass",
        )
        and name.path[0] in _DECORATOR_ROOTS
    ):
        return _apply_decorator(call)
    if (
        name.path[0] in ("cutlass", "cute")
        and base_name[0].isupper()
        and len(arguments) == 1
        and isinstance(dtype := find_dtype(base_name), DType)
    ):
        if not is_integer_type(dtype):
            return Lazy.from_outcome(NotLayoutError(f"a value of type {dtype} is run-time data"))
        return interpreter.compute_if_ready(
            lambda: to_dsl_integer(interpreter.force_raw(arguments[0]), dtype.name), arguments
        )
    return None


_DECORATOR_ROOTS = (
    *_BINDING_DECORATORS,
    "cute",
    "cutlass",
    "triton",
    "gluon",
    "functools",
    "dataclasses",
    "abc",
    "typing",
    "typing_extensions",
    "dataclass",
)
