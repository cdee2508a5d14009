"""Models of a script's host code: `argparse`, torch tensors and their conversion for the DSL."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from layouts.core.errors import LayoutError
from layouts.core.tensor import Tensor
from layouts.frontend.base_interpreter import BaseInterpreter, make_bool
from layouts.frontend.interpreter.dynamic_integers import (
    allow_runtime_integer,
    make_unknown_integer,
)
from layouts.frontend.interpreter.dynamic_layouts import StaticLevel
from layouts.frontend.interpreter.lazy_values import Lazy, Variable, make_ready
from layouts.frontend.interpreter.scopes import (
    ExternalName,
    ItemSequence,
    KeywordArguments,
    MutableContainer,
    NativeObject,
    VariableAddress,
    copy_with_aliases,
)
from layouts.frontend.python import sequences, torch_tensors
from layouts.frontend.python.sequences import get_contents, make_list, make_tuple
from layouts.frontend.python.torch_tensors import HostTensor, call_tensor_function
from layouts.frontend.values import NotLayoutError
from layouts.sheets.values import Value, make_call_node, make_value

DEFAULT_ARGUMENTS_NOTE = "the script is assumed to have no command-line arguments"
_IN_PLACE_RESHAPE_PATTERN = re.compile(
    r"(t|transpose|swap\w+|(un)?squeeze|resize\w*|as_strided|set)_"
)


def _to_value(payload: object) -> Value:
    """Return `payload` as a `Value`.

    Sheets do not model torch, so a tensor's expression is built from its resulting type and layout.
    """
    if not isinstance(payload, Tensor):
        return make_value(payload)
    pointer = make_call_node("make_gmem_ptr", make_value(payload.pointer.dtype))
    return Value(
        make_value(payload).result,
        make_call_node("make_tensor", pointer, make_value(payload.layout)),
    )


def _apply_tensor_function(
    interpreter: BaseInterpreter,
    function: Callable[..., Any],
    name: str,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
) -> Lazy:
    """Call `function`, a model from `torch_tensors`, and compute its outcome immediately."""
    relevant_keywords = {
        key: value for key, value in keywords if key not in torch_tensors.IGNORED_KEYWORDS
    }

    def compute_value(*values: Value) -> Value:
        payloads = [value.payload for value in values]
        keyword_payloads = dict(zip(relevant_keywords, payloads[len(arguments) :], strict=True))
        return _to_value(
            call_tensor_function(function, name, payloads[: len(arguments)], keyword_payloads)
        ).inherit_notes(values)

    result = interpreter.defer_call(
        compute_value, *arguments, *relevant_keywords.values()
    ).set_static_level(StaticLevel.INTEGERS)
    # it is cheap, and a host tensor can then be recognized without evaluation
    result.compute_outcome()
    return result


def _is_host_tensor(lazy: Lazy) -> bool:
    return isinstance(
        lazy.trial_values[0].payload if lazy.trial_values else lazy.payload, HostTensor
    )


def to_traced_argument(interpreter: BaseInterpreter, value: Lazy) -> Lazy:
    """Return `value` as a traced function receives it.

    The DSL converts a torch tensor to a tensor with a dynamic layout.
    """
    if isinstance(value.payload, VariableAddress):
        return interpreter.capture_snapshot(value)
    if not _is_host_tensor(value):
        return value
    tensor = _apply_tensor_function(
        interpreter, torch_tensors.to_dynamic_tensor, "a tensor", [value], ()
    )
    tensor.may_be_layout = True
    return tensor


def _to_sizes(interpreter: BaseInterpreter, lazy: Lazy) -> Lazy:
    """Return `lazy` with each unknown item treated as a run-time integer, if it is a sequence."""
    if isinstance(payload := (lazy := interpreter.capture_snapshot(lazy)).payload, ItemSequence):
        return make_tuple(
            _to_sizes(interpreter, item)
            if isinstance(item.payload, ItemSequence)
            else _to_size(interpreter, item)
            for item in payload.items
        )
    return lazy


def _to_size(interpreter: BaseInterpreter, lazy: Lazy) -> Lazy:
    """Return `lazy`, a tensor's extent, treated as a run-time integer if it is unknown."""
    return allow_runtime_integer(interpreter, lazy, lazy.lvalue.name if lazy.lvalue else "a size")


def _make_tensor_reference(interpreter: BaseInterpreter, tensor: Lazy) -> Lazy:
    """Return a reference to the DSL tensor `tensor`, so that all aliases see changes to it.

    Only certain methods modify the tensor; other code is assumed not to.
    """
    tensor.may_be_layout = True
    reference = make_ready(
        VariableAddress(
            Variable("a tensor", tensor, interpreter.journal.advance_time(), is_constant=True)
        )
    )
    reference.may_be_layout = True
    return reference


def try_call_host_function(
    interpreter: BaseInterpreter,
    name: ExternalName,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
) -> Lazy | None:
    """Return the result of calling `name`, or None if it is not a modeled host function."""
    base_name = name.path[-1]
    if name.owner:
        return _try_call_tensor_method(interpreter, name.owner, base_name, arguments, keywords)
    if str(name) == "argparse.ArgumentParser":
        return _make_argument_parser(interpreter, make_list(interpreter, (), ()))
    if base_name in ("sym_int", "sym_int32", "sym_int64") and name.path[0] in ("cute", "cutlass"):
        return make_unknown_integer(f"the size on line {interpreter.current_span.line}")
    if str(name) == "cutlass.torch.convert_cute_tensor":  # it changes only the elements
        return dict(keywords).get("cute_tensor") or next(iter(arguments[1:]), None)
    if (function := torch_tensors.TENSOR_FUNCTIONS.get(str(name))) is None:
        return None
    has_variadic_shape = name.path[0] == "torch" and len(arguments) > 1 and base_name != "full"
    arguments = [
        _to_size(interpreter, argument)
        if has_variadic_shape and not isinstance(argument.payload, ItemSequence | MutableContainer)
        else _to_sizes(interpreter, argument)
        for argument in arguments
    ]
    if base_name == "matrix":
        arguments = [
            *(_to_size(interpreter, argument) for argument in arguments[:3]),
            *arguments[3:5],
        ]
    result = _apply_tensor_function(interpreter, function, base_name, arguments, keywords)
    if base_name == "cute_tensor_like":
        dsl_tensor, torch_tensor = (
            result.transform_value(partial(_get_pair_item, index)) for index in range(2)
        )
        return make_tuple([_make_tensor_reference(interpreter, dsl_tensor), torch_tensor])
    is_dsl_tensor = base_name in torch_tensors.DSL_TENSOR_FACTORIES or base_name.startswith(
        "make_fake"
    )
    return _make_tensor_reference(interpreter, result) if is_dsl_tensor else result


def _get_pair_item(index: int, pair: Value) -> Value:
    assert isinstance(pair.payload, tuple)
    return _to_value(pair.payload[index]).inherit_notes([pair])


def _try_call_tensor_method(
    interpreter: BaseInterpreter,
    owner: Lazy,
    name: str,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
) -> Lazy | None:
    """Return the result of the method `name`, or None unless `owner` is a host tensor with it.

    A method that reshapes in place invalidates the variable that `owner` was read from.
    """
    if _IN_PLACE_RESHAPE_PATTERN.fullmatch(name) and owner.lvalue:
        interpreter.invalidate_variable(owner.lvalue, interpreter.current_cause)
    if name not in torch_tensors.HOST_TENSOR_METHODS or not _is_host_tensor(owner):
        return None
    if name in torch_tensors.SHAPE_PRESERVING_METHODS:
        arguments, keywords = (), [keyword for keyword in keywords if keyword[0] == "memory_format"]
    return _apply_tensor_function(
        interpreter, torch_tensors.HOST_TENSOR_METHODS[name], name, [owner, *arguments], keywords
    )


def find_tensor_member(interpreter: BaseInterpreter, owner: Lazy, name: str) -> Lazy | None:
    """Return the member `name` of the DSL tensor `owner`, or None if it is not modeled here."""
    assert isinstance(owner.payload, VariableAddress)
    variable = owner.payload.variable

    def mark_dynamic(arguments: Sequence[Lazy], keywords: KeywordArguments) -> Lazy:
        function = torch_tensors.MARK_DYNAMIC_METHODS[name]
        _update_tensor(
            interpreter,
            variable,
            _apply_tensor_function(interpreter, function, name, [owner, *arguments], keywords),
        )
        return owner.with_lvalue(None)

    if name == "leading_dim":
        return _apply_tensor_function(
            interpreter, torch_tensors.find_leading_dim, name, [owner], ()
        )
    return (
        make_ready(NativeObject((), call=mark_dynamic))
        if name in torch_tensors.MARK_DYNAMIC_METHODS
        else None
    )


def _update_tensor(interpreter: BaseInterpreter, variable: Variable, value: Lazy) -> None:
    value.may_be_layout = True
    interpreter.journal.write_variable(variable, value)


def set_tensor_member(interpreter: BaseInterpreter, owner: Lazy, name: str, value: Lazy) -> None:
    """Assign to the member `name` of the DSL tensor `owner`. Only `element_type` has an effect."""
    assert isinstance(owner.payload, VariableAddress)
    if name == "element_type":
        updated_tensor = _apply_tensor_function(
            interpreter, Tensor.replace_dtype, name, [owner, value], ()
        )
        _update_tensor(interpreter, owner.payload.variable, updated_tensor)


def _make_argument_parser(interpreter: BaseInterpreter, options: Lazy) -> Lazy:
    """Return a model of `argparse.ArgumentParser` that parses an empty command line.

    `options` is a dictionary from each option's name to its default.
    """
    container = options.payload
    assert isinstance(container, MutableContainer)

    def set_defaults(pairs: KeywordArguments) -> Lazy:
        for key, value in pairs:
            update = partial(sequences.replace_item, interpreter, key=make_ready(key), value=value)
            sequences.update_container(interpreter, container, update, [value])
        return make_ready(None)

    def add_argument(arguments: Sequence[Lazy], keywords: KeywordArguments) -> Lazy:
        name, value = _parse_option(interpreter, arguments, dict(keywords))
        defaults = get_contents(interpreter, options)
        is_new = defaults and name not in (key.payload for key in defaults.keys)
        return set_defaults([(name, value)] if is_new else [])

    def parse_arguments(arguments: Sequence[Lazy], keywords: KeywordArguments) -> Lazy:
        defaults = get_contents(interpreter, options)
        if arguments or keywords or defaults is None or defaults.kind != "dict":
            raise NotLayoutError(
                "cannot evaluate parse_args: it has arguments, or the options are unknown"
            )
        interpreter.program_assumptions[DEFAULT_ARGUMENTS_NOTE] = None
        pairs = zip((str(key.payload) for key in defaults.keys), defaults.items, strict=True)
        namespace_class = make_ready(ExternalName(("types", "SimpleNamespace")))
        return interpreter.dispatch_call(namespace_class, (), [*pairs], interpreter.global_scope)

    methods: dict[str, Callable[[Sequence[Lazy], KeywordArguments], Lazy]] = {
        **dict.fromkeys(("add_argument_group", "add_mutually_exclusive_group"), lambda *_: parser),
        **dict.fromkeys(("error", "print_help"), lambda *_: make_ready(None)),
        "add_argument": add_argument,
        "set_defaults": lambda _, keywords: set_defaults(keywords),
        "parse_args": parse_arguments,
        "parse_known_args": lambda *call_arguments: make_tuple(
            [parse_arguments(*call_arguments), make_list(interpreter, ())]
        ),
    }

    def get_member(name: str) -> Lazy:
        if name in methods:
            return make_ready(NativeObject((options,), call=methods[name]))
        return copy_with_aliases(
            Lazy.from_outcome(NotLayoutError(f"unsupported ArgumentParser member {name}")),
            [options],
        )

    parser: Lazy = make_ready(NativeObject((options,), get_member=get_member))
    return parser


def _parse_option(
    interpreter: BaseInterpreter, arguments: Sequence[Lazy], keywords: dict[str, Lazy]
) -> tuple[str, Lazy]:
    """Return the destination name and the default value of one `add_argument` call.

    The value of a required argument is unknown.
    """
    flags = [str(value.payload) for value in interpreter.force_all(arguments)]
    settings = {
        key: interpreter.force_value(keywords[key]).payload
        for key in ("dest", "required")
        if key in keywords
    }
    if not flags:
        raise LayoutError("add_argument needs an option name")
    primary_flag = next((flag for flag in flags if flag.startswith("--")), flags[0])
    name = str(settings.get("dest") or primary_flag.lstrip("-").replace("-", "_"))
    action, default = keywords.get("action", make_ready(None)).payload, keywords.get("default")
    if settings.get("required") or not (primary_flag.startswith("-") or "nargs" in keywords):
        is_integer = (
            str(keywords.get("type", make_ready(None)).payload) == "int" and "nargs" not in keywords
        )
        return name, make_unknown_integer(name) if is_integer else make_ready(
            ExternalName((name,), is_unknown=True)
        )
    if default is None:
        is_flag = action in ("store_true", "store_false")
        return name, Lazy.from_outcome(
            make_bool(action == "store_false")
        ) if is_flag else make_ready(None)
    if (
        isinstance(default.payload, str)
        and "type" in keywords
        and str(keywords["type"].payload) != "str"
    ):
        return name, interpreter.call_function(
            keywords["type"], [default], (), interpreter.global_scope
        )
    return name, default
