"""Describes a script's failure, and recovers the values of the jit function that raised it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..protocol import (
    REJECTED_ATOM_NAME,
    FailedCall,
    FailurePhase,
    ScriptFailed,
    TmaAtomInfo,
    TraceRecovered,
)
from . import dsl_hooks
from .def_use import DefUseGraph
from .dsl_hooks import ir
from .dynamic_values import DYNAMIC_LEAF, DynamicValues, get_layout_text
from .error_location import format_error_message, iter_error_chain, list_error_frames, locate_error
from .traced_module import TracedModule
from .variable_tracer import ObservedVariable, VariableTracer, is_user_file

_STATIC_TUPLE = re.compile(r"(?:[-\d(), ]|None)+")


@dataclass
class TraceState:
    """The progress of the DSL on the jit function `function`, which is called with `arguments`.

    `trace` is set once tracing has finished. `kernel_arguments` are those of the kernel that is
    being traced, in the order of its parameters. `error` is the exception that ended `phase`.
    """

    function: str
    arguments: Any
    get_module: Any
    variable_tracer: VariableTracer
    phase: FailurePhase = "tracing"
    trace: TracedModule | None = None
    kernel_arguments: Any = field(default_factory=list)
    error: Exception | None = None


def _iter_leaves(argument: Any) -> Iterator[Any]:
    """Yield the items of `argument` that are not tuples, lists or dicts, recursively."""
    if isinstance(argument, tuple | list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from _iter_leaves(item)
    else:
        yield argument


def _read_tensor_values(tensor: Any, tensor_type: str) -> DynamicValues:
    """Return the extents and strides of `tensor` that are dynamic in `tensor_type`.

    Return None if one is unknown, or if a static one differs from the type's.
    """
    leaves = re.findall(r"\?|-?\d+", DYNAMIC_LEAF.sub("?", get_layout_text(tensor_type)))
    strides = tensor.stride() if callable(tensor.stride) else tensor.stride
    values = [*_iter_leaves([tensor.shape, strides])]
    if len(leaves) != len(values) or not all(
        isinstance(value, int) and leaf in ("?", "0", str(value))
        for leaf, value in zip(leaves, values, strict=True)
    ):
        return None
    return [value for leaf, value in zip(leaves, values, strict=True) if leaf == "?"]


def _evaluate_dynamic_values(trace: TracedModule, arguments: Any) -> list[DynamicValues]:
    """Return the dynamic values of each of `trace.values`, from the tensors in `arguments`."""
    tensors = [
        argument
        for argument in _iter_leaves(arguments)
        if hasattr(argument, "shape") and hasattr(argument, "stride")
    ]
    positions = [
        position
        for position, type_text in enumerate(trace.parameter_types)
        if type_text.startswith("!cute.memref")
    ]
    argument_values: list[DynamicValues] = [None] * len(trace.parameter_types)
    if len(tensors) == len(positions):
        for position, tensor in zip(positions, tensors, strict=True):
            argument_values[position] = _read_tensor_values(tensor, trace.parameter_types[position])
    return trace.dynamic_evaluator.evaluate_roots(argument_values)[: len(trace.values)]


def _find_failed_call(error: Exception) -> tuple[str, str, int, dict[str, Any]] | None:
    """Return the name, file, line and arguments of the DSL call that raised `error`, if any."""
    frames = list_error_frames(error)
    user_indices = [
        index for index, (frame, _) in enumerate(frames) if is_user_file(frame.f_code.co_filename)
    ]
    if not user_indices or user_indices[-1] == len(frames) - 1:
        return None
    (caller, line), (callee, _) = frames[user_indices[-1] : user_indices[-1] + 2]
    if call := dsl_hooks.get_operation_call(callee):
        function, args, kwargs = call
        try:
            arguments = inspect.signature(function).bind_partial(*args, **kwargs).arguments
        except TypeError:  # the call does not match the signature
            return None
        return function.__name__, caller.f_code.co_filename, line, arguments
    return None


def _describe_tma_atom(arguments: dict[str, Any], tensor_type: str) -> TmaAtomInfo | None:
    """Return the atom that `make_tiled_tma_atom` was to create from `arguments`.

    Return None unless the tiler is a static tuple, of at most the rank of the shared layout.
    """
    _, _, shared_layout, tiler, *_ = *arguments.values(), None, None, None
    shared_value = dsl_hooks.get_ir_value(shared_layout)
    element_match = re.match(r"!cute\.memref<(\w+)", tensor_type)
    if not (shared_value and element_match and isinstance(tiler, tuple)):
        return None
    if not _STATIC_TUPLE.fullmatch(repr(tiler)) or len(tiler) > len(shared_layout.shape):
        return None
    if arguments.get("internal_type"):
        return None
    shared_type, multicast_count = str(shared_value.type), arguments.get("num_multicast", 1)
    is_swizzled = bool(re.search(r'"S<[1-9]', shared_type))
    return TmaAtomInfo(
        shared_type, is_swizzled, repr(tiler), element_match[1], int(multicast_count), None
    )


def _recover_partial_trace(state: TraceState, error: Exception) -> TraceRecovered:
    """Return the values of the incomplete module of `state`, and the call that raised `error`."""
    module, variables = state.get_module(), state.variable_tracer.variables
    name, file, line, arguments = _find_failed_call(error) or ("", "", 0, {})
    with module.context, ir.Location.unknown(), ir.InsertionPoint(ir.Module.create().body):
        graph = DefUseGraph(module)
        graph.complete_partial_trace(
            [*filter(None, map(dsl_hooks.get_ir_value, _iter_leaves(state.kernel_arguments)))]
        )
        for parameter, argument in arguments.items():
            if (value := dsl_hooks.get_ir_value(argument)) is not None:
                variables += (
                    ObservedVariable(f"{name}.{parameter}{suffix}", file, line, value, display)
                    for suffix, display in dsl_hooks.build_display_specs(argument, value).items()
                )
        trace = TracedModule(graph, state.variable_tracer)
        values, dynamic_values = trace.values, _evaluate_dynamic_values(trace, state.arguments)
        indices = {
            value.name.removeprefix(f"{name}."): index
            for index, value in enumerate(values)
            if (value.file, value.line) == (file, line) and value.name.startswith(f"{name}.")
        }
        tensor_index = indices.get("gmem_tensor") if name == "make_tiled_tma_atom" else None
        if tensor_index is not None and (
            atom := _describe_tma_atom(arguments, values[tensor_index].display.type)
        ):
            values.append(replace(values[tensor_index], name=REJECTED_ATOM_NAME, tma=atom))
            dynamic_values.append(dynamic_values[tensor_index])
    operands: dict[str, int | str | None] = {
        parameter: indices.get(parameter, _format_static_operand(argument))
        for parameter, argument in arguments.items()
        if parameter not in ("loc", "ip")
    }
    call = FailedCall(name, operands) if name else None
    return TraceRecovered(values, dynamic_values, trace.barriers, call)


def _format_static_operand(argument: object) -> str | None:
    """Return the text of `argument` if it is an integer or a nested tuple of them, else None."""
    is_static = all(leaf is None or type(leaf) is int for leaf in _iter_leaves(argument))
    return repr(argument) if is_static else None


def recover_trace(state: TraceState) -> TraceRecovered:
    """Return the values that had been traced when `state.error` was raised."""
    assert state.error
    if not (trace := state.trace):
        return _recover_partial_trace(state, state.error)
    dynamic_values = _evaluate_dynamic_values(trace, state.arguments)
    return TraceRecovered(trace.values, dynamic_values, trace.barriers)


def describe_failure(error: BaseException, state: TraceState | None) -> ScriptFailed:
    """Return the phase, the stack and the message of `error`, with an empty `cause`.

    If the script raised `error` while it handled the exception of `state`, describe that exception.
    """
    if not (state and state.error and any(state.error is item for item in iter_error_chain(error))):
        return ScriptFailed(
            "", stack=locate_error(error, (), False), message=format_error_message(error)
        )
    stack = locate_error(state.error, state.trace.stacks if state.trace else (), True)
    suggestion = getattr(state.error, "suggestion", None) or ()
    return ScriptFailed(
        "",
        phase=state.phase,
        function=state.function,
        stack=stack,
        message=format_error_message(state.error),
        suggestion=(suggestion if isinstance(suggestion, str) else " ".join(suggestion)) or None,
    )
