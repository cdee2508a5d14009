"""Python's tuples, lists and dictionaries, in which individual items may be unknown."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from layouts.atoms.atom import AtomOption
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.frontend.base_interpreter import BaseInterpreter, make_bool
from layouts.frontend.cute.int_tuple_functions import get_tuple_item, get_tuple_items
from layouts.frontend.interpreter.dynamic_layouts import StaticLevel
from layouts.frontend.interpreter.lazy_values import Lazy, make_ready, run_thunk
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    ExternalName,
    ItemSequence,
    KeywordArguments,
    MutableContainer,
    NativeObject,
    OverloadSet,
    Scope,
    copy_with_aliases,
)
from layouts.frontend.interpreter.type_values import is_same_type
from layouts.frontend.values import NotLayoutError, require_integer

MAX_ITEM_COUNT = 4096  # per sequence


def make_list(
    interpreter: BaseInterpreter, items: Iterable[Lazy], keys: Iterable[Lazy] | None = None
) -> Lazy:
    """Return a new mutable list of `items`, or a dictionary if `keys` is not None."""
    sequence = ItemSequence(
        "list" if keys is None else "dict", collect_bounded(items), (*(keys or ()),)
    )
    return make_ready(
        MutableContainer(
            interpreter.create_variable(make_ready(sequence)), "list" if keys is None else "dict"
        )
    )


def make_tuple(items: Iterable[Lazy]) -> Lazy:
    result = make_ready(sequence := ItemSequence("tuple", collect_bounded(items)))
    result.may_be_layout = any(item.may_be_layout for item in sequence.items)
    return result


def collect_bounded(items: Iterable[Lazy]) -> tuple[Lazy, ...]:
    """Return `items` as a tuple, or raise `LayoutError` if they exceed `MAX_ITEM_COUNT`."""
    collected = tuple(itertools.islice(items, MAX_ITEM_COUNT + 1))
    if len(collected) > MAX_ITEM_COUNT:
        raise LayoutError(f"the sequence exceeds the limit of {MAX_ITEM_COUNT} items")
    return collected


def get_contents(interpreter: BaseInterpreter, lazy: Lazy) -> ItemSequence | None:
    """Return the current items of the container `lazy`, or None if it is not a container.

    Raise `LayoutError` for a list whose contents have been invalidated.
    """
    payload = lazy.payload
    if isinstance(payload, MutableContainer):
        stored = interpreter.read_variable(payload.variable)
        payload = stored.payload
        if isinstance(payload, MutableContainer):  # the user's override
            return get_contents(interpreter, stored)
        if not isinstance(payload, ItemSequence):
            return ItemSequence("list", (*iter_elements(interpreter, stored),))
    return payload if isinstance(payload, ItemSequence) else None


def iter_elements(interpreter: BaseInterpreter, lazy: Lazy) -> Iterator[Lazy]:
    """Yield what a `for` loop over `lazy` yields, or raise `LayoutError` if that is unknown."""
    payload = lazy.payload
    if isinstance(payload, NativeObject) and payload.iterate:
        yield from payload.iterate()
    elif isinstance(payload, ItemSequence | MutableContainer):
        for index in itertools.count():  # a list may grow during the iteration
            sequence = get_contents(interpreter, lazy)
            assert sequence is not None
            if sequence.kind == "set":
                raise LayoutError("the iteration order of a set is unspecified")
            if index >= len(sequence.items):
                return
            yield (sequence.keys if sequence.kind == "dict" else sequence.items)[index].with_lvalue(
                None
            )
    elif (count := _get_dynamic_tuple_length(interpreter, lazy)) is not None:
        items = (
            interpreter.defer_call(partial(get_tuple_item, index=index), lazy)
            for index in range(count)
        )
        yield from (item.set_static_level(StaticLevel.INTEGERS) for item in items)
    elif isinstance((value := interpreter.force_value(lazy)).payload, tuple):
        yield from map(Lazy.from_outcome, get_tuple_items(value))
    elif isinstance(value.payload, str):
        yield from map(make_ready, value.payload)
    else:
        raise NotLayoutError(f"cannot iterate over {str(value.payload)[:60]}")


def _get_dynamic_tuple_length(interpreter: BaseInterpreter, lazy: Lazy) -> int | None:
    """Return the length of `lazy` if it is a tuple that contains run-time integers, else None."""
    (trial := Lazy(partial(interpreter.force_value, lazy))).compute_outcome()
    return next(
        (len(value.payload) for value in trial.trial_values if isinstance(value.payload, tuple)),
        None,
    )


def collect_elements(interpreter: BaseInterpreter, lazy: Lazy) -> tuple[Lazy, ...]:
    return collect_bounded(iter_elements(interpreter, lazy))


def _get_container_type(interpreter: BaseInterpreter, lazy: Lazy) -> str:
    """Return "tuple", "list", "dict" or "set" for `lazy`, or "" if it is not a container."""
    payload = lazy.payload
    if isinstance(payload, ItemSequence | MutableContainer):
        return payload.kind
    return (
        "tuple"
        if not isinstance(payload, EAGER_TYPES)
        and isinstance(interpreter.force_raw(lazy).payload, tuple)
        else ""
    )


def are_identical(interpreter: BaseInterpreter, left: Lazy, right: Lazy) -> bool:
    """Return `left is right`, or raise `LayoutError` if that is unknown."""
    for operand, other in ((left, right), (right, left)):
        if operand.payload is None:
            return (
                not isinstance(other.payload, EAGER_TYPES)
                and interpreter.force_raw(other).payload is None
            )
    if _is_same_external_name(left, right):
        return True
    values = [
        operand() if isinstance(operand.payload, EAGER_TYPES) else interpreter.force_raw(operand)
        for operand in (left, right)
    ]
    left_payload, right_payload = (value.payload for value in values)
    if (
        "bool" in (value.type.name for value in values)
        or None in (left_payload, right_payload)
        or type(left_payload) is not type(right_payload)
    ):
        return (
            type(left_payload) is type(right_payload)
            and left_payload == right_payload
            and values[0].type.name == values[1].type.name
        )
    if not isinstance(left_payload, Scope | MutableContainer | DType | AtomOption):
        raise LayoutError("cannot determine whether the operands of `is` are the same object")
    return left_payload == right_payload


def _is_same_external_name(left: Lazy, right: Lazy) -> bool:
    payload = left.payload
    return (
        isinstance(payload, ExternalName)
        and payload.is_bare
        and not payload.is_unknown
        and payload == right.payload
    )


def are_equal(interpreter: BaseInterpreter, left: Lazy, right: Lazy) -> bool:
    """Return `left == right`, or raise `LayoutError` if that is unknown."""
    if _is_same_external_name(left, right):
        return True
    container_types = {
        _get_container_type(interpreter, left),
        _get_container_type(interpreter, right),
    }
    instances = [
        operand.payload
        for operand in (left, right)
        if isinstance(operand.payload, Scope | OverloadSet | NativeObject)
    ]
    if container_types & {"dict", "set"} or any(
        not isinstance(instance, Scope) or (instance.is_object and "enum" not in instance.traits)
        for instance in instances
    ):
        raise LayoutError("equality of dicts, sets and objects is not evaluated")
    if instances or len(container_types) > 1:
        return len(instances) == 2 and instances[0] is instances[1]
    if container_types != {""}:
        left_items, right_items = (
            collect_elements(interpreter, left),
            collect_elements(interpreter, right),
        )
        return len(left_items) == len(right_items) and all(
            are_equal(interpreter, *pair) for pair in zip(left_items, right_items, strict=True)
        )
    left_payload, right_payload = (
        interpreter.force_raw(left).payload,
        interpreter.force_raw(right).payload,
    )
    is_directly_comparable = all(
        isinstance(payload, int | float | str | Layout | DType | AtomOption | None)
        for payload in (left_payload, right_payload)
    )
    return (
        left_payload == right_payload
        if is_directly_comparable or None in (left_payload, right_payload)
        else is_same_type(left_payload, right_payload)
    )


def _find_index(interpreter: BaseInterpreter, items: Sequence[Lazy], target: Lazy) -> int | None:
    """Return the index of the first of `items` that equals `target`, or None."""
    return next(
        (index for index, item in enumerate(items) if are_equal(interpreter, item, target)), None
    )


def is_contained(interpreter: BaseInterpreter, item: Lazy, container: Lazy) -> bool:
    """Return `item in container`, or raise `LayoutError` if that is unknown."""
    if isinstance(container.payload, ItemSequence) and container.payload.kind == "set":
        return _find_index(interpreter, container.payload.items, item) is not None
    if not isinstance(container.payload, EAGER_TYPES) and isinstance(
        text := interpreter.force_raw(container).payload, str
    ):
        return str(interpreter.force_raw(item).payload) in text
    return _find_index(interpreter, collect_elements(interpreter, container), item) is not None


def _resolve_index(interpreter: BaseInterpreter, sequence: ItemSequence, index: Lazy) -> int:
    """Return the position in `sequence.items` of `index`, an integer or a dictionary key."""
    if sequence.kind == "dict":
        position = _find_index(interpreter, sequence.keys, index)
    else:
        position = require_integer(interpreter.force_value(index))
        position = (
            position % len(sequence.items)
            if -len(sequence.items) <= position < len(sequence.items)
            else None
        )
    if position is None:
        raise LayoutError(
            f"a {sequence.kind} of length {len(sequence.items)} has no item "
            f"{interpreter.force_raw(index).payload}"
        )
    return position


def get_item(interpreter: BaseInterpreter, sequence: ItemSequence, index: Lazy) -> Lazy:
    """Return `sequence[index]`, or on failure an error value that may alias any item."""
    try:
        return sequence.items[_resolve_index(interpreter, sequence, index)]
    except LayoutError as error:
        return copy_with_aliases(Lazy.from_outcome(error.with_traceback(None)), sequence.items)


def evaluate_slice_bounds(interpreter: BaseInterpreter, bounds: Sequence[Lazy]) -> slice:
    start, stop, step = (
        None if bound.payload is None else require_integer(bound)
        for bound in interpreter.force_all(bounds)
    )
    if step == 0:
        raise LayoutError("a slice's step cannot be 0")
    return slice(start, stop, step)


def replace_item(
    interpreter: BaseInterpreter, sequence: ItemSequence, key: Lazy, value: Lazy
) -> ItemSequence:
    """Return a copy of `sequence` with `value` at `key`. A dictionary gets `key` if it is new."""
    if sequence.kind == "dict" and _find_index(interpreter, sequence.keys, key) is None:
        return replace(
            sequence, items=collect_bounded((*sequence.items, value)), keys=(*sequence.keys, key)
        )
    index = _resolve_index(interpreter, sequence, key)
    return replace(sequence, items=(*sequence.items[:index], value, *sequence.items[index + 1 :]))


def remove_item(interpreter: BaseInterpreter, sequence: ItemSequence, key: Lazy) -> ItemSequence:
    """Return a copy of `sequence` without the item at `key`."""
    index = _resolve_index(interpreter, sequence, key)
    return replace(
        sequence,
        items=sequence.items[:index] + sequence.items[index + 1 :],
        keys=sequence.keys[:index] + sequence.keys[index + 1 :],
    )


def merge_dictionaries(
    interpreter: BaseInterpreter,
    dictionary: ItemSequence,
    sources: Sequence[Lazy],
    keywords: KeywordArguments,
) -> ItemSequence:
    """Return a copy of `dictionary` after `update(*sources, **keywords)`."""
    for source in sources:
        source_items = get_contents(interpreter, source)
        is_dict = source_items and source_items.kind == "dict"
        pairs = (
            zip(source_items.keys, source_items.items, strict=True)
            if source_items and is_dict
            else (
                collect_elements(interpreter, entry)
                for entry in collect_elements(interpreter, source)
            )
        )
        for pair in pairs:
            if len(pair) != 2:
                raise LayoutError("expected key-value pairs to build a dict")
            dictionary = replace_item(interpreter, dictionary, *pair)
    for key, value in keywords:
        dictionary = replace_item(interpreter, dictionary, make_ready(key), value)
    return dictionary


def update_container(
    interpreter: BaseInterpreter,
    target: MutableContainer,
    update: Callable[[ItemSequence], ItemSequence],
    arguments: Sequence[Lazy],
) -> None:
    """Replace the contents of `target` with the result of `update` on them.

    If that fails, the contents become unknown, and `arguments` escape because they may be stored
    there.
    """
    try:
        sequence = get_contents(interpreter, make_ready(target))
        assert sequence is not None
        interpreter.assign_variable(target.variable, make_ready(update(sequence)))
    except LayoutError:
        interpreter.mark_escaped(arguments)
        interpreter.invalidate_variable(target.variable, interpreter.current_cause)


def sort_items(
    interpreter: BaseInterpreter, items: Sequence[Lazy], keywords: KeywordArguments
) -> list[Lazy]:
    """Return `items` sorted as by `sorted`, with the `key` and `reverse` in `keywords`."""
    options = dict(keywords)
    if options.keys() - {"key", "reverse"}:
        raise LayoutError("sorting supports only the keywords key and reverse")
    keys = (
        [
            interpreter.dispatch_call(options["key"], [item], (), interpreter.global_scope)
            for item in items
        ]
        if "key" in options
        else items
    )
    values: list[Any] = [value.payload for value in map(interpreter.force_raw, keys)]
    try:
        is_reversed = "reverse" in options and interpreter.is_true(options["reverse"])
        return [
            items[index]
            for index in sorted(range(len(items)), key=values.__getitem__, reverse=is_reversed)
        ]
    except TypeError:
        raise LayoutError("cannot sort items that are not comparable") from None


def _try_call_query_method(
    interpreter: BaseInterpreter, sequence: ItemSequence, name: str, arguments: Sequence[Lazy]
) -> Lazy | None:
    """Return the result of `copy`, `index`, `count` or `get`, or None for any other call."""
    match sequence.kind == "dict", name, arguments:
        case _, "copy", []:
            return make_list(
                interpreter, sequence.items, sequence.keys if sequence.kind == "dict" else None
            )
        case False, "index", [target] if (
            index := _find_index(interpreter, sequence.items, target)
        ) is not None:
            return make_ready(index)
        case False, "count", [target]:
            return make_ready(sum(are_equal(interpreter, item, target) for item in sequence.items))
        case True, "get", [key, *default]:
            index = _find_index(interpreter, sequence.keys, key)
            return (
                sequence.items[index]
                if index is not None
                else default[0]
                if default
                else make_ready(None)
            )
    return None


def _iter_dictionary_view(interpreter: BaseInterpreter, owner: Lazy, name: str) -> Iterator[Lazy]:
    """Yield the keys, the values or the items of `owner`, as the method `name` does."""
    for key in iter_elements(interpreter, owner):
        dictionary = get_contents(interpreter, owner)
        assert dictionary is not None
        value = get_item(interpreter, dictionary, key)
        yield key if name == "keys" else value if name == "values" else make_tuple([key, value])


def _apply_mutating_method(
    interpreter: BaseInterpreter,
    name: str,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
    sequence: ItemSequence,
) -> ItemSequence:
    """Return the contents `sequence` after a call of the mutating method `name`."""
    items = sequence.items
    match sequence.kind, name, arguments:
        case "list", "append", [item]:
            items = (*items, item)
        case "list", "extend", [iterable]:
            items += collect_elements(interpreter, iterable)
        case "list", "insert", [index, item]:
            position = require_integer(interpreter.force_value(index))
            items = (*items[:position], item, *items[position:])
        case "list", "reverse", []:
            items = items[::-1]
        case "list", "sort", []:
            items = tuple(sort_items(interpreter, items, keywords))
        case "list", "remove", [item] if (
            match_index := _find_index(interpreter, items, item)
        ) is not None:
            return remove_item(interpreter, sequence, make_ready(match_index))
        case _, "pop", [] | [_]:
            return remove_item(interpreter, sequence, arguments[0] if arguments else make_ready(-1))
        case _, "clear", []:
            return ItemSequence(sequence.kind, ())
        case "dict", "update", _:
            return merge_dictionaries(interpreter, sequence, arguments, keywords)
        case _:
            raise LayoutError(f"unsupported call of {sequence.kind}.{name}")
    return replace(sequence, items=collect_bounded(items))


def get_container_method(interpreter: BaseInterpreter, owner: Lazy, name: str) -> Lazy:
    """Return the method `name` of the tuple, list or dictionary `owner`, bound to it."""
    target = owner.payload

    def call_method(arguments: Sequence[Lazy], keywords: KeywordArguments) -> Lazy:
        all_arguments = [*arguments, *(value for _, value in keywords)]
        if name in ("keys", "values", "items"):
            return make_ready(
                NativeObject(
                    (owner,), iterate=partial(_iter_dictionary_view, interpreter, owner, name)
                )
            )
        result = make_ready(None)
        if name not in (
            "append",
            "extend",
            "insert",
            "reverse",
            "sort",
            "remove",
            "clear",
            "update",
        ):
            try:
                sequence = get_contents(interpreter, owner)
                assert sequence is not None
                if query_result := _try_call_query_method(interpreter, sequence, name, arguments):
                    return query_result
                if name != "pop":
                    raise LayoutError(f"unsupported call of {sequence.kind}.{name}")
                result = get_item(
                    interpreter, sequence, arguments[0] if arguments else make_ready(-1)
                )
            except LayoutError as error:
                result = copy_with_aliases(
                    Lazy.from_outcome(error.with_traceback(None)), [owner, *all_arguments]
                )
        if isinstance(target, MutableContainer) and name not in ("copy", "index", "count", "get"):
            update_container(
                interpreter,
                target,
                partial(_apply_mutating_method, interpreter, name, arguments, keywords),
                all_arguments,
            )
        return result

    return make_ready(NativeObject((owner,), call=call_method))


STRING_METHODS = (
    "startswith",
    "endswith",
    "lower",
    "upper",
    "strip",
    "index",
    "find",
    "count",
    "split",
)


def call_string_method(
    interpreter: BaseInterpreter,
    text: str,
    name: str,
    arguments: Sequence[Lazy],
    keywords: KeywordArguments,
) -> Lazy:
    try:
        payloads = (value.payload for value in interpreter.force_all(arguments))
        result = getattr(text, name)(
            *payloads, **{key: interpreter.force_value(value).payload for key, value in keywords}
        )
    except (TypeError, ValueError):
        raise LayoutError(f"unsupported arguments for {name}") from None
    if isinstance(result, list):
        return make_list(interpreter, map(make_ready, result))
    return evaluate_predicate(lambda: result) if isinstance(result, bool) else make_ready(result)


def evaluate_predicate(predicate: Callable[[], bool], *, is_negated: bool = False) -> Lazy:
    """Run `predicate` now, and return a `bool`, inverted if `is_negated`, or else its error."""
    return Lazy.from_outcome(run_thunk(lambda: make_bool(predicate() != is_negated)))


def evaluate_type_predicate(predicate: Callable[[], bool]) -> Lazy:
    """Run `predicate`, which depends on no integer's value, and return it as a `bool`.

    It therefore also has a result for a value that contains run-time integers.
    """
    (result := Lazy(lambda: make_bool(predicate()), StaticLevel.INTEGERS)).compute_outcome()
    return result


def assign_subscript(
    interpreter: BaseInterpreter,
    subscript: Sequence[Lazy],
    value: Lazy | None,
    sequence: ItemSequence,
) -> ItemSequence:
    """Return `sequence` after `sequence[subscript] = value`, or after `del` if `value` is None.

    `subscript` is one index or key, or the three bounds of a slice.
    """
    if len(subscript) == 1:
        return (
            replace_item(interpreter, sequence, subscript[0], value)
            if value
            else remove_item(interpreter, sequence, subscript[0])
        )
    items, bounds = [*sequence.items], evaluate_slice_bounds(interpreter, subscript)
    if bounds.step is not None:
        raise LayoutError("unsupported assignment to a slice with a step")
    items[bounds] = collect_elements(interpreter, value) if value else ()
    return replace(sequence, items=collect_bounded(items))
