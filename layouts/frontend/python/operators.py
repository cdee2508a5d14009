"""Python's operators on numbers, sequences and CuTe values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from layouts.core import limits
from layouts.core.basis import Basis
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.tensor import get_layout
from layouts.frontend.base_interpreter import BaseInterpreter, make_bool
from layouts.frontend.cute.int_tuple_functions import (
    apply_coordinate,
    get_tuple_item,
    get_tuple_items,
    make_tuple_value,
    normalize_slice,
)
from layouts.frontend.cute.library import is_cute_function
from layouts.frontend.interpreter.dynamic_layouts import StaticLevel
from layouts.frontend.interpreter.integers import COMPARISON_OPERATORS
from layouts.frontend.interpreter.lazy_values import Lazy, make_ready
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    ExternalName,
    ItemSequence,
    MutableContainer,
    NativeObject,
    Scope,
    copy_with_aliases,
)
from layouts.frontend.interpreter.type_values import make_pointer
from layouts.frontend.python.arithmetic import evaluate_arithmetic
from layouts.frontend.python.sequences import (
    MAX_ITEM_COUNT,
    are_equal,
    are_identical,
    collect_elements,
    evaluate_predicate,
    evaluate_slice_bounds,
    get_contents,
    get_item,
    is_contained,
    make_list,
    make_tuple,
)
from layouts.frontend.values import NotLayoutError, require_integer
from layouts.sheets.values import Value, make_call_node, make_infix_node, make_value, to_node
from layouts.syntax import ast


def _apply_to_values(interpreter: BaseInterpreter, symbol: str, operands: Sequence[Lazy]) -> Value:
    """Force `operands`, and apply the operator `symbol` to their values."""
    values = interpreter.force_all_raw(operands)
    payloads = [value.payload for value in values]
    if all(isinstance(payload, int | float) for payload in payloads):
        return evaluate_arithmetic(symbol, values)
    match symbol, payloads:
        case "+", [tuple(), tuple()]:
            return make_tuple_value([*get_tuple_items(values[0]), *get_tuple_items(values[1])])
        case "*", [tuple(), int() as repeat_count] | [int() as repeat_count, tuple()]:
            sequence = values[isinstance(payloads[0], int)]
            return make_tuple_value(
                get_tuple_items(sequence) * min(repeat_count, limits.MAX_MODES + 1)
            )
        case "+", [str() as left, str() as right] if len(left + right) < MAX_ITEM_COUNT:
            return make_value(left + right)
        case _, [tuple() as left_items, tuple() as right_items] if (
            symbol in COMPARISON_OPERATORS
            and all(isinstance(item, int) for item in (*left_items, *right_items))
        ):
            return make_bool(COMPARISON_OPERATORS[symbol](*payloads), *values)  # type: ignore[arg-type]
    if symbol in "+-*" and all(isinstance(payload, int | Basis | Pointer) for payload in payloads):
        return interpreter.evaluate_node(
            make_infix_node(symbol, *values)
            if len(values) == 2
            else ast.Unary(0, symbol, to_node(values[0]))
        )
    raise NotLayoutError(f"operator {symbol} is supported only for numeric operands")


def _apply_to_sequences(interpreter: BaseInterpreter, symbol: str, left: Lazy, right: Lazy) -> Lazy:
    """Return the concatenation (`symbol` is `+`) or the repetition of tuples or lists."""
    is_list = any(isinstance(operand.payload, MutableContainer) for operand in (left, right))
    if symbol == "+":
        items = collect_elements(interpreter, left) + collect_elements(interpreter, right)
    else:
        sequence, repeat_count = (
            (left, right) if isinstance(left.payload, EAGER_TYPES) else (right, left)
        )
        items = collect_elements(interpreter, sequence) * min(
            require_integer(interpreter.force_value(repeat_count)), MAX_ITEM_COUNT + 1
        )
    return make_list(interpreter, items) if is_list else make_tuple(items)


def apply_python_operator(
    interpreter: BaseInterpreter, symbol: str, operands: Sequence[Lazy]
) -> Lazy:
    """Apply the arithmetic or ordering operator `symbol` to `operands`."""
    container_types = {
        getattr(operand.payload, "kind", "other")
        for operand in operands
        if isinstance(operand.payload, EAGER_TYPES)
    }
    try:
        if container_types - {"tuple", "list"}:  # operator overloading is not interpreted
            interpreter.mark_escaped(operands)
            raise LayoutError(f"operator {symbol} is not supported for objects, dicts or sets")
        if container_types and symbol in ("+", "*") and len(operands) == 2:
            return _apply_to_sequences(interpreter, symbol, *operands)
    except LayoutError as error:
        return copy_with_aliases(Lazy.from_outcome(error.with_traceback(None)), operands)
    snapshots = [*map(interpreter.capture_snapshot, operands)]
    result = interpreter.compute_if_ready(
        partial(_apply_to_values, interpreter, symbol, snapshots), snapshots
    )
    result.references = frozenset().union(*(operand.references for operand in operands))
    return result


def _evaluate_comparison(
    predicate: Callable[[BaseInterpreter, Lazy, Lazy], bool],
    is_negated: bool,
    interpreter: BaseInterpreter,
    left: Lazy,
    right: Lazy,
) -> Lazy:
    """Return `predicate` applied to `left` and `right` as a `bool`, inverted if `is_negated`."""
    if any(isinstance(operand.payload, EAGER_TYPES) for operand in (left, right)):
        return evaluate_predicate(
            lambda: predicate(interpreter, left, right), is_negated=is_negated
        )

    def compute_value() -> Value:
        is_true = predicate(interpreter, left, right) != is_negated
        return make_bool(
            is_true,
            *(
                outcome
                for operand in (left, right)
                if isinstance(outcome := operand.compute_outcome(), Value)
            ),
        )

    if predicate is are_identical and None in (left.payload, right.payload):
        return Lazy(compute_value, StaticLevel.INTEGERS)
    return interpreter.compute_if_ready(compute_value, [left, right])


def _get_indexed_value(interpreter: BaseInterpreter, container: Value, index: Value) -> Value:
    """Return `container[index]`: a tuple's item, a layout's mode, or the value at a coordinate."""
    if isinstance(container.payload, tuple):
        return get_tuple_item(container, index.payload)
    if (
        isinstance(container.payload, Layout)
        and isinstance(index.payload, int)
        and not isinstance(container.payload.offset, tuple)
    ):
        return normalize_slice(
            interpreter,
            container,
            interpreter.evaluate_node(
                make_call_node(
                    "get",
                    container,
                    make_value(index.payload % len(container.payload.modes))
                    if -len(container.payload.modes) <= index.payload < 0
                    else index,
                )
            ),
        )
    if not get_layout(container.payload):
        raise NotLayoutError("an array element is run-time data")
    return apply_coordinate(interpreter, container, index)


def _evaluate_subscript(interpreter: BaseInterpreter, container: Lazy, index: Lazy) -> Lazy:
    payload = container.payload
    if isinstance(payload, ExternalName) and payload.path[-2:] == ("cute", "compile"):
        return container  # the subscript holds compiler options
    if (
        isinstance(payload, ExternalName)
        and payload.is_bare
        and payload.path
        and is_cute_function(payload)
    ):
        return make_ready(replace(payload, template_arguments=(index,)))
    if isinstance(payload, Scope) and payload.is_object:
        return interpreter.call_function(
            interpreter.get_member(container, "__getitem__", payload), [index], (), payload
        )
    if isinstance(payload, NativeObject):
        return get_item(
            interpreter, ItemSequence("tuple", collect_elements(interpreter, container)), index
        )
    if sequence := get_contents(interpreter, container):
        return get_item(interpreter, sequence, index)
    return copy_with_aliases(
        interpreter.defer_call(
            partial(_get_indexed_value, interpreter), container, index
        ).set_static_level(StaticLevel.INTEGERS),
        [container],
    )


def _evaluate_slice(interpreter: BaseInterpreter, container: Lazy, *bounds: Lazy) -> Lazy:
    """Return `container[start:stop:step]`, for the three `bounds`."""
    if isinstance(container.payload, ItemSequence | MutableContainer):
        items = collect_elements(interpreter, container)[evaluate_slice_bounds(interpreter, bounds)]
        return (
            make_list(interpreter, items)
            if isinstance(container.payload, MutableContainer)
            else make_tuple(items)
        )

    def compute_value(value: Value) -> Value:
        if not isinstance(value.payload, tuple):
            raise NotLayoutError("an array element is run-time data")
        return make_tuple_value(get_tuple_items(value)[evaluate_slice_bounds(interpreter, bounds)])

    interpreter.mark_escaped([container] if isinstance(container.payload, Scope) else [])
    return copy_with_aliases(interpreter.defer_call(compute_value, container), [container])


def _unpack_sequence(
    interpreter: BaseInterpreter, iterable: Lazy, target_count: Lazy, star_position: Lazy
) -> Lazy:
    """Return a tuple of `target_count` items of `iterable`, for an unpacking assignment.

    The target at `star_position`, if there is one, gets a list of the remaining items.
    """
    count, star_index = require_integer(target_count()), star_position.payload

    def get_validated_items() -> tuple[Lazy, ...]:
        items = collect_elements(interpreter, iterable)
        if len(items) != count and (star_index is None or len(items) < count - 1):
            raise LayoutError(f"cannot unpack {len(items)} values into {count} names")
        return items

    def get_item(index: int) -> Value:
        return get_validated_items()[index]()

    if star_index is None and not isinstance(iterable.payload, EAGER_TYPES):
        return make_tuple(
            copy_with_aliases(Lazy(partial(get_item, index), StaticLevel.INTEGERS), [iterable])
            for index in range(count)
        )
    items = get_validated_items()
    if not isinstance(star_index, int):
        return make_tuple(items)
    end = len(items) - (count - star_index - 1)
    return make_tuple(
        [*items[:star_index], make_list(interpreter, items[star_index:end]), *items[end:]]
    )


def _make_field_pointer(interpreter: BaseInterpreter, element: Lazy) -> Lazy:
    """Return the pointer for a `MemRange` field. It is untyped if `element` has no value."""

    def compute_value() -> Value:
        outcome = Lazy(partial(interpreter.force_value, element)).compute_outcome()
        return make_pointer(outcome if isinstance(outcome, Value) else None)

    return Lazy(compute_value)


def _evaluate_not(interpreter: BaseInterpreter, value: Lazy) -> Lazy:
    if isinstance(value.payload, EAGER_TYPES):
        return evaluate_predicate(lambda: interpreter.is_true(value), is_negated=True)
    return interpreter.compute_if_ready(
        lambda: make_bool(not interpreter.is_true(value), interpreter.force_raw(value)), [value]
    )


def _evaluate_f_string(interpreter: BaseInterpreter, *parts: Lazy) -> Lazy:
    def compute_value() -> Value:
        values = interpreter.force_all_raw(parts)
        if not all(
            isinstance(value.payload, int | str) and not value.type.name for value in values
        ):
            raise NotLayoutError("an f-string is evaluated only if its fields are ints or strings")
        return make_value("".join(str(value.payload) for value in values)[:MAX_ITEM_COUNT])

    return interpreter.compute_if_ready(compute_value, parts)


_COMPARISON_PREDICATES = {
    ("==", "!="): are_equal,
    ("is", "is not"): are_identical,
    ("in", "not in"): is_contained,
}
SPECIAL_OPERATORS: dict[str, Callable[..., Lazy]] = {
    **{
        symbol: partial(_evaluate_comparison, predicate, bool(index))
        for pair, predicate in _COMPARISON_PREDICATES.items()
        for index, symbol in enumerate(pair)
    },
    "tuple": lambda _, *items: make_tuple(items),
    "list": lambda interpreter, *items: make_list(interpreter, items),
    "set": lambda _, *items: make_ready(ItemSequence("set", items)),
    ",": lambda _, *items: items[-1],
    "deleted": lambda _: make_ready(None),
    "!": _evaluate_not,
    "[]": _evaluate_subscript,
    "[:]": _evaluate_slice,
    "unpacked": _unpack_sequence,
    "text": _evaluate_f_string,
    "ptr": _make_field_pointer,
}
