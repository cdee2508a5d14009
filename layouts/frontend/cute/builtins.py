"""CuTe library functions that the sheet language lacks, or defines differently."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from layouts.atoms.atom import OPTION_ENUMS, AtomOption
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import DynamicInt
from layouts.core.pointer import Pointer
from layouts.frontend.interpreter.dynamic_layouts import rebase_pointer, use_placeholder
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy
from layouts.frontend.interpreter.scopes import ExternalName
from layouts.frontend.interpreter.type_values import make_pointer, to_static
from layouts.frontend.values import require_integer
from layouts.sheets.scopes import LIBRARY_NAMESPACES
from layouts.sheets.value_types import to_layout
from layouts.sheets.values import (
    Value,
    make_apply_node,
    make_call_node,
    make_infix_node,
    make_path_node,
    make_value,
)

_SUBMODULES = """SM90 SM100 SM103 SM120 SPARSE BLOCKSCALED TMEM LOAD STORE AddressSpace core copy
mma math helpers gemm collective detail utils sm90 sm100 hopper_helpers blackwell_helpers
blockscaled_layout triton experimental gluon language gl ttgl amd nvidia blackwell"""
_LIBRARY_MODULES = {
    *(LIBRARY_NAMESPACES - {"torch", "np", "numpy", "ct", "tl"}),
    *OPTION_ENUMS,
    *_SUBMODULES.split(),
}


class SharedMemoryAllocator:
    """The DSL's `SmemAllocator`. Each tensor's offsets are counted from its own base address."""


def is_library_path(path: Sequence[str]) -> bool:
    """Return whether the qualified name `path` is unqualified or in a supported library module."""
    if path[-2:-1] == ("LayoutEnum",) or path[-1:] == ("SmemAllocator",):
        return True
    return set(path[:-1]) <= _LIBRARY_MODULES


class _BuiltinCall(NamedTuple):
    """The name and the unevaluated arguments of one call of a built-in function."""

    interpreter: InterpreterState
    name: str
    template_arguments: Sequence[Lazy]
    arguments: Sequence[Lazy]

    def force_arguments(self) -> list[Value]:
        return [*map(self.interpreter.force_value, self.arguments)]

    def force_first_argument(self) -> Value:
        return self.interpreter.force_value(self.arguments[0])

    def force_pointer_argument(self) -> Value:
        """Return the first argument as a pointer.

        If it cannot be evaluated, return a new pointer from which offsets are counted.
        """
        argument = Lazy(self.force_first_argument)
        with use_placeholder(0):
            value = argument.compute_outcome()
        if argument.trial_values and isinstance(argument.trial_values[0].payload, Pointer):
            return rebase_pointer(argument.trial_values[0])
        is_known = isinstance(value, Value) and isinstance(value.payload, Pointer)
        return argument() if is_known else make_pointer(None)


def _evaluate_gcd(call: _BuiltinCall) -> Value:
    values = call.force_arguments()
    divisor = math.gcd(*map(require_integer, values))
    is_static = all(type(value.payload) is int for value in values)
    return make_value(divisor if is_static else DynamicInt(divisor)).inherit_notes(values)


def _infer_layout_enum(call: _BuiltinCall) -> Value:
    """Return the `LayoutEnum` of a tensor, from which of its first two modes has stride 1."""
    tensor = call.force_first_argument()
    contiguous = [mode.stride == 1 and mode.size > 1 for mode in to_layout(tensor.payload).modes]
    if contiguous[:2].count(True) != 1:
        raise LayoutError(
            "LayoutEnum needs exactly one of the tensor's first two modes to have stride 1"
        )
    return make_value(
        AtomOption("LayoutEnum", "COL_MAJOR" if contiguous[0] else "ROW_MAJOR")
    ).inherit_notes([tensor])


def _evaluate_make_pointer(call: _BuiltinCall) -> Value | None:
    """Evaluate `make_gmem_ptr` or a similar call, or return None unless it has one argument."""
    if len(call.arguments) != 1:
        return None
    types = [*map(call.interpreter.force_value, call.template_arguments[:1])]
    callee = make_apply_node(call.name, "<", types) if types else make_path_node(call.name)
    return call.interpreter.evaluate_node(make_call_node(callee, call.force_pointer_argument()))


def _require_nonnegative_arguments(call: _BuiltinCall) -> None:
    if any(
        isinstance(value.payload, int) and value.payload < 0 for value in call.force_arguments()
    ):
        raise LayoutError(f"{call.name} of a negative number is not supported")


def _evaluate_round_up(call: _BuiltinCall) -> Value | None:
    _require_nonnegative_arguments(call)
    if len(values := call.force_arguments()) != 2:
        return None
    return call.interpreter.evaluate_node(
        make_infix_node("*", make_call_node("ceil_div", *values), values[1])
    )


def _make_shared_pointer(call: _BuiltinCall) -> Value:
    return call.interpreter.evaluate_node(
        make_call_node("make_smem_ptr", call.force_first_argument())
    )


# Keyed by the last one or two components of a name. A handler that returns None leaves the call to
# the sheet evaluator.
_BUILTINS: dict[str, Callable[[_BuiltinCall], Value | None]] = {
    **dict.fromkeys(
        ("raw_pointer_cast", "assume", "make_warp_uniform"), _BuiltinCall.force_first_argument
    ),
    **dict.fromkeys(("make_gmem_ptr", "make_smem_ptr", "make_rmem_ptr"), _evaluate_make_pointer),
    "gcd": _evaluate_gcd,
    "arch.alloc_smem": _make_shared_pointer,
    "arch.get_dyn_smem": _make_shared_pointer,
    "LayoutEnum.from_tensor": _infer_layout_enum,
    "CUTE_STATIC_V": lambda call: to_static(call.force_first_argument()),
    "ceil_div": _require_nonnegative_arguments,
    "round_up": _evaluate_round_up,
    "SmemAllocator": lambda _: make_value(SharedMemoryAllocator()),
}


def find_builtin(name: ExternalName) -> Callable[[_BuiltinCall], Value | None] | None:
    """Return the handler of the built-in function `name`, or None."""
    if name.is_unknown or not (
        is_library_path(name.path) or name.path[-2:-1] in (("arch",), ("thrust",))
    ):
        return None
    return _BUILTINS.get(".".join(name.path[-2:])) or _BUILTINS.get(name.path[-1])


def call_builtin(
    interpreter: InterpreterState, name: ExternalName, arguments: Sequence[Lazy]
) -> Value | None:
    """Return the result of calling the built-in `name`, or None if no handler accepts it."""
    handler = find_builtin(name)
    if handler is None or not (arguments or name.path[-1] == "SmemAllocator"):
        return None
    return handler(
        _BuiltinCall(interpreter, name.path[-1], name.template_arguments or (), arguments)
    )
