"""Provenance of the pointers that host code allocates and passes to a kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from layouts.core.pointer import Pointer, PointerProvenance
from layouts.frontend.ast import Parameter
from layouts.frontend.interpreter.dynamic_layouts import use_placeholder
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.lazy_values import Lazy
from layouts.frontend.interpreter.scopes import EAGER_TYPES, ExternalName
from layouts.sheets.values import Value


def mark_launch_argument(parameter: Parameter, argument: Lazy) -> Lazy:
    """Return `argument`, with the name of `parameter` in its provenance if it is a pointer."""

    def mark_pointer(value: Value) -> Value:
        if not isinstance(payload := value.payload, Pointer):
            return value
        origin = (payload.provenance or PointerProvenance())._replace(parameter=parameter.name)
        return value.with_payload(replace(payload, provenance=origin))

    if isinstance(argument.payload, (*EAGER_TYPES, ExternalName)):
        return argument.with_lvalue(None)
    return argument.transform_value(mark_pointer)


def mark_allocation(
    interpreter: InterpreterState, pointer: Value, name: str, element_count: Lazy, element_bits: int
) -> Value:
    """Return `pointer` marked as the allocation `name`, of `element_count` elements.

    The size is left unknown if `element_count` is. `pointer` is returned unchanged if the program
    may resize a vector.
    """
    if not isinstance(payload := pointer.payload, Pointer) or interpreter.may_resize_vectors:
        return pointer
    with use_placeholder(0):
        outcome = Lazy(partial(interpreter.force_value, element_count)).compute_outcome()
    count_payload = outcome.payload if isinstance(outcome, Value) else None
    byte_size = count_payload * element_bits // 8 if isinstance(count_payload, int) else None
    # a copy of a vector
    if (
        isinstance(count_payload, Pointer)
        and count_payload.provenance
        and count_payload.dtype == payload.dtype
    ):
        byte_size = count_payload.provenance.byte_count
    return pointer.with_payload(replace(payload, provenance=PointerProvenance("", name, byte_size)))
