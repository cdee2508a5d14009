"""Integers that a program receives only at run time: thread indices, sizes and input data."""

from __future__ import annotations

import re
from functools import partial

from layouts.core.result import make_assumption
from layouts.frontend.interpreter.dynamic_layouts import (
    ACTIVE_PLACEHOLDER,
    THREAD_ZERO_NOTE,
    make_placeholder,
    use_placeholder,
)
from layouts.frontend.interpreter.integers import has_width
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy, make_ready
from layouts.frontend.interpreter.scopes import EAGER_TYPES, ExternalName, copy_with_aliases
from layouts.frontend.interpreter.type_values import to_dynamic
from layouts.frontend.values import (
    MAYBE_TRACED,
    SELECTED_THREAD_NOTE,
    UNKNOWN_SIGNEDNESS,
    RuntimeInputError,
    require_integer,
)
from layouts.sheets.values import TypeInfo, Value, make_value, needs_runtime_value

CUDA_INDEX_NAMES = ("threadIdx", "blockIdx")
INPUT_FUNCTION_PATTERN = re.compile(
    r"[sf]?scanf|ato(i|ll?)|s(tr)?to(i|u?ll?)|get_cmd_line_argument|getenv|input"
)
THREAD_ASSUMPTIONS = frozenset((THREAD_ZERO_NOTE.text, SELECTED_THREAD_NOTE.text))
# this and ASSUMED_INTEGER are type names of unknowns, never of a known value
ANY_INTEGER = "any integer"
ASSUMED_INTEGER = "assumed integer"
INTEGER_MEMBERS_NOTE = make_assumption("members of unknown type are assumed to be dynamic integers")

# The (divisor, modulus) of each function that returns `threadIdx.x // divisor % modulus`.
_THREAD_INDEX_FUNCTIONS = {
    **dict.fromkeys(("warp_idx", "canonical_warp_idx", "canonical_warp_idx_sync"), (32, 32)),
    **dict.fromkeys(("lane_idx", "canonical_lane_idx"), (1, 32)),
    "canonical_warp_group_idx": (128, 8),
}
_CLUSTER_INDEX_FUNCTIONS = ("block_rank_in_cluster", "block_idx_in_cluster")
INDEX_FUNCTIONS = (*_THREAD_INDEX_FUNCTIONS, *_CLUSTER_INDEX_FUNCTIONS)


def evaluate_cuda_index(interpreter: InterpreterState, name: ExternalName) -> Value | None:
    """Return the value of the CUDA index or index function `name`, which has no override.

    Thread 0 and block 0 are assumed where the user selected none. Return None if `name` is no such
    index, or is a block's index in its cluster while `blockIdx` is overridden.
    """
    if not name.is_bare or name.is_runtime or not name.path:
        return None
    if name.path[0] in (*CUDA_INDEX_NAMES, "clusterIdx", "blockInClusterIdx") and name.path[1:] in (
        ("x",),
        ("y",),
        ("z",),
    ):
        return make_value(0).with_notes(THREAD_ZERO_NOTE)
    if name.path[-1] in _THREAD_INDEX_FUNCTIONS and name.path[0] in ("cute", "cutlass"):
        divisor, modulus = _THREAD_INDEX_FUNCTIONS[name.path[-1]]
        thread = interpreter.force_value(
            make_ready(ExternalName(("threadIdx", "x"), is_unknown=True))
        )
        return _make_index_value(
            interpreter, require_integer(thread) // divisor % modulus
        ).inherit_notes([thread])
    is_block_zero = not any(
        override_name.startswith("blockIdx.") for override_name in interpreter.overrides
    )
    if name.path[-1] in _CLUSTER_INDEX_FUNCTIONS and is_block_zero:
        return _make_index_value(interpreter, 0).with_notes(THREAD_ZERO_NOTE)
    return None


def _make_index_value(interpreter: InterpreterState, index: int) -> Value:
    """Return `index` as an `i32`, which in C++ is dynamic."""
    value = make_value(index).with_type("i32")
    return to_dynamic(value) if interpreter.has_templates else value


def is_integral(type_info: TypeInfo) -> bool:
    """Return whether `type_info` is the type of an integer or a boolean."""
    return has_width(type_info.name) or type_info.name in (
        "bool",
        UNKNOWN_SIGNEDNESS,
        ANY_INTEGER,
        ASSUMED_INTEGER,
        MAYBE_TRACED,
    )


def is_known_integer(lazy: Lazy) -> bool:
    """Return whether `lazy` is known to have an integer type, without evaluating it."""
    payload = lazy.trial_values[0].payload if lazy.trial_values else lazy.payload
    return isinstance(payload, int) or (
        isinstance(payload, ExternalName) and is_integral(lazy().type)
    )


def make_unknown_integer(name: str) -> Lazy:
    """Return an unknown run-time integer that is called `name`."""
    return Lazy.from_outcome(
        make_value(ExternalName((name,), is_unknown=True, is_runtime=True)).with_type(ANY_INTEGER)
    )


def assume_integer_member(lazy: Lazy) -> Lazy:
    """Return `lazy` typed as an integer, if it is an untyped member of a run-time variable.

    An example is `params.rows` where an integer is expected, and the type of `params` is a template
    parameter.
    """
    name = lazy.payload
    is_member = isinstance(name, ExternalName) and name.is_runtime and len(name.path) > 1
    if not is_member or lazy().type.name:
        return lazy
    return copy_with_aliases(Lazy.from_outcome(lazy().with_type(ASSUMED_INTEGER)), [lazy])


def allow_runtime_integer(interpreter: InterpreterState, value: Lazy, name: str) -> Lazy:
    """Return `value`, which must be of integer type, with a fallback for run-time input.

    If it comes from the program's input, it becomes an unknown called `name`, which the user can
    supply. If it depends on other run-time values, the active placeholder substitutes for it.
    """
    if isinstance(value.payload, (*EAGER_TYPES, int)) or (value.is_ready and value.trial_values):
        return value

    def compute_value() -> Value:
        with use_placeholder(0):
            outcome = Lazy(partial(interpreter.force_raw, value)).compute_outcome()
        if isinstance(outcome, RuntimeInputError) and name[:1] not in "$":
            return interpreter.force_raw(make_unknown_integer(name))
        if ACTIVE_PLACEHOLDER.get() and needs_runtime_value(outcome):
            trial = Lazy(partial(interpreter.force_raw, value)).compute_outcome()
            return trial if isinstance(trial, Value) else make_placeholder()
        return interpreter.force_raw(value)

    return copy_with_aliases(Lazy(compute_value), [value])
