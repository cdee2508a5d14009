"""The static structure of values that depend on run-time integers, which print as `?`.

A compiler derives a layout's modes and static integers without the run-time ones. To do the same, a
computation is repeated twice, each time with a different placeholder for those integers. A
placeholder is marked as dynamic, the algebra propagates the mark, and every marked integer of the
result is shown as `?`. A placeholder never decides a branch, because only the thunk of a `Lazy`
sees one.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from layouts.atoms.atom import AtomOption
from layouts.core.dtypes import DType
from layouts.core.dynamic import contains_dynamic
from layouts.core.int_tuple import DynamicInt, get_leaves, unflatten
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_assumption
from layouts.core.swizzle import Swizzle
from layouts.core.tensor import Tensor, get_layout
from layouts.frontend.values import make_unknown_error
from layouts.sheets.values import Value, VerbatimText, format_dynamic, make_call_node, make_value

THREAD_ZERO_NOTE = make_assumption("thread 0 and block 0 are assumed")
PLACEHOLDERS = (768, 1280)  # multiples of the usual tile sizes; a product of six fits in 64 bits
# 0 while no placeholder is active
ACTIVE_PLACEHOLDER: ContextVar[int] = ContextVar("active_placeholder", default=0)


class StaticLevel(enum.IntEnum):
    """Which results of a computation are certainly static if no integer in them is dynamic.

    Each level includes the lower ones.
    """

    TUPLES = 0  # and types. A scalar may have lost its dynamic mark, as in Python's `min(n, 8)`
    INTEGERS = 1
    LAYOUTS = 2  # the result is newly built, so its offset does not depend on a coordinate either


@contextlib.contextmanager
def use_placeholder(placeholder: int) -> Iterator[None]:
    """Substitute `placeholder` for run-time integers within the block; 0 disables substitution."""
    token = ACTIVE_PLACEHOLDER.set(placeholder)
    try:
        yield
    finally:
        ACTIVE_PLACEHOLDER.reset(token)


def make_placeholder() -> Value:
    """Return the active placeholder as a dynamic integer."""
    return Value(Result(DynamicInt(ACTIVE_PLACEHOLDER.get())), VerbatimText("?"))


def _map_integers(value: Value, transform: Any) -> Value:
    """Apply `transform` to each integer in `value`, if a placeholder is active."""
    if not ACTIVE_PLACEHOLDER.get() or not isinstance(value.payload, int | tuple):
        return value
    new_leaves = (
        transform(element) if isinstance(element, int) else element
        for element in get_leaves(value.payload)
    )
    return value.with_payload(unflatten(new_leaves, value.payload))


def mark_all_dynamic(value: Value) -> Value:
    """Replace each integer in `value` with the active placeholder, if there is one.

    This is for the result of a function that may drop the dynamic mark.
    """
    return _map_integers(value, lambda _: DynamicInt(ACTIVE_PLACEHOLDER.get()))


def to_coordinate(value: Value) -> Value:
    """Return `value` with its dynamic and negative integers zeroed, if a placeholder is active.

    A placeholder is too large for a coordinate, and any other coordinate selects a slice with the
    same layout. With no active placeholder, a negative coordinate that depends on the assumed
    thread raises `UnknownValueError`, because that thread does not execute this code.
    """
    is_negative = any(
        isinstance(element, int) and element < 0 for element in get_leaves(value.payload)
    )
    if is_negative and THREAD_ZERO_NOTE in value.result.notes and not ACTIVE_PLACEHOLDER.get():
        raise make_unknown_error(
            "threadIdx.x", "thread 0 does not execute this line", is_runtime=True
        )
    return _map_integers(
        value, lambda index: DynamicInt(0) if type(index) is DynamicInt or index < 0 else index
    )


def _is_static(payload: object, static_level: StaticLevel) -> bool:
    """Return whether `payload` has no dynamic integer and `static_level` covers its type."""
    if isinstance(payload, int):
        return type(payload) is int and static_level >= StaticLevel.INTEGERS
    if isinstance(payload, Layout | Tensor):
        layout = get_layout(payload)
        is_newly_built = isinstance(payload, Layout) or payload.pointer.space in ("rmem", "tmem")
        is_static_unswizzled = layout and not layout.swizzle and not contains_dynamic(layout)
        return bool(is_newly_built and is_static_unswizzled) and static_level == StaticLevel.LAYOUTS
    static_types = (DType, AtomOption, Swizzle, str, type(None))
    return all(
        type(element) is int or isinstance(element, static_types) for element in get_leaves(payload)
    )


def extract_static_value(trials: Sequence[Value], static_level: StaticLevel) -> Value | None:
    """Return the common value of `trials` if it is independent of the placeholders, else None."""
    first, second = trials
    if first.payload != second.payload or not _is_static(first.payload, static_level):
        return None
    payload, expression = first.payload, None
    if isinstance(payload, Tensor):
        pointer = make_call_node(
            f"make_{payload.pointer.space}_ptr", make_value(payload.pointer.dtype)
        )
        expression = make_call_node("make_tensor", pointer, make_value(payload.layout))
    return Value(Result(payload, _get_assumption_notes(first)), expression, first.type)


def _get_assumption_notes(value: Value) -> tuple[Any, ...]:
    """Return only the assumptions among the notes of `value`.

    A warning or a violated law may be an artifact of the placeholder.
    """
    return tuple(note for note in value.result.notes if note.level == "assumed")


def normalize_trials(trials: Sequence[Value]) -> tuple[Value, ...]:
    """Return `trials` with only their assumptions as notes, and scalar results made dynamic.

    Return an empty tuple if the trials differ in a static integer.
    """
    if all(isinstance(trial.payload, int) for trial in trials):
        trials = [
            trial.with_payload(DynamicInt(placeholder))
            for trial, placeholder in zip(trials, PLACEHOLDERS, strict=True)
        ]
    if len({format_dynamic(trial.payload) for trial in trials}) > 1:
        return ()
    return tuple(
        replace(trial, result=Result(trial.payload, _get_assumption_notes(trial)))
        for trial in trials
    )


def rebase_pointer(value: Value) -> Value:
    """Return a new pointer like `value`, from which offsets are counted.

    This models a pointer that was advanced by an unknown amount.
    """
    pointer = value.payload
    assert isinstance(pointer, Pointer)
    rebased = Pointer(pointer.dtype, pointer.space, swizzle=pointer.swizzle)
    name = "ptr" if pointer.space == "generic" else f"make_{pointer.space}_ptr"
    return Value(Result(rebased), make_call_node(name, make_value(pointer.dtype)), value.type)
