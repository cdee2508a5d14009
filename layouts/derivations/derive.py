"""Derivation of a sheet statement, checked against the result that the DSL computes."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from layouts.algebra import laws
from layouts.atoms.atom import Atom
from layouts.core.context import Context
from layouts.core.dtypes import DType
from layouts.core.errors import CancelledError, DslMissingError, DslTimeoutError, LayoutError
from layouts.core.index_map import IndexMap
from layouts.core.int_tuple import get_leaves
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.tensor import get_layout
from layouts.derivations.builder import (
    DerivationBuilder,
    StepFailed,
    describe_failure,
    evaluate_expression,
)
from layouts.derivations.calls import Call, record_calls
from layouts.derivations.definitions import DEFINITIONS
from layouts.derivations.expressions import format_argument, format_call, format_tiler
from layouts.derivations.steps import Derivation, Figure, Panel, Step
from layouts.sheets.sheet import Outcome, Sheet, to_display_result
from layouts.sheets.value_types import format_value


def derive_expression(expression: str, context: Context) -> Derivation:
    """Return the derivation of the self-contained `expression`, such as that of a step."""
    return derive_statement(Sheet(expression), 0, context)


def derive_statement(sheet: Sheet, index: int, context: Context) -> Derivation:
    """Return the derivation of the outermost call in the statement `index` of `sheet`.

    Each call in its operands is one earlier step. If one of those fails, it is derived instead.
    Raise `LayoutError` if the statement has an error that no operation of the algebra raised.
    """
    calls, outcome = record_calls(sheet, index, context)
    failed_call = next((call for call in calls if _has_failed(call.outcome)), None)
    if isinstance(outcome, LayoutError) and (
        not failed_call or isinstance(outcome, CancelledError | DslMissingError | DslTimeoutError)
    ):
        raise outcome
    root = failed_call or (calls[-1] if calls and calls[-1].outcome is outcome else None)
    builder = DerivationBuilder(context, stops_at_broken_law=False)
    inner_calls = calls[: next((n for n, call in enumerate(calls) if call is root), len(calls))]
    for call in inner_calls:
        if isinstance(call.outcome, Result) and get_layout(call.outcome.value):
            _add_operand_step(builder, call)
    if root:
        derivation = _derive_call(root, context)
        return replace(derivation, steps=(*builder.steps, *derivation.steps), outcome=outcome)
    assert isinstance(outcome, Result)
    outcome = to_display_result(outcome)
    if not (layout := get_layout(outcome.value)):
        raise LayoutError(
            "the value is not a layout and is not computed by the layout algebra, so it has no "
            "derivation; try composition((6,2):(8,2), (4,3):(3,1))"
        )
    explanation = "The outermost operation, if there is one, has no derivation. This is its value."
    builder.add_step("R", format_argument(layout), explanation)
    return Derivation(layout.text, "", tuple(builder.steps), outcome)


def add_byte_swizzle_step(derivation: Derivation, dtype: DType, context: Context) -> Derivation:
    """Return `derivation` with a step that applies its swizzle to the byte offsets of `dtype`."""
    layout = derivation.steps[-1].layout
    if derivation.failure or layout is None or isinstance(derivation.outcome, LayoutError):
        return derivation
    builder = DerivationBuilder(context, stops_at_broken_law=True)
    explanation = f"The swizzle acts on byte offsets, so it is recast to elements of {dtype}."
    with contextlib.suppress(StepFailed):
        builder.add_step("R in bytes", format_call("as_bytes", layout, dtype), explanation)
    (step,) = builder.steps
    outcome = (
        step.result.inherit_notes([derivation.outcome.clear_ambiguity()])
        if step.result
        else LayoutError(step.failure or "")
    )
    return replace(derivation, steps=(*derivation.steps, step), outcome=outcome)


def _has_failed(outcome: Outcome) -> bool:
    return describe_failure(outcome) is not None


def _has_atom(call: Call) -> bool:
    """Return whether an argument of `call` is an atom, which has no literal."""
    return any(isinstance(argument, Atom) for argument in call.arguments.args)


def _format_call(call: Call) -> str:
    """Return the text of `call`, which is a sheet expression unless `call` has an atom."""

    def format_parameter(name: str, value: object) -> object:
        is_tiler = name in ("tiler", "rhs")
        return format_tiler(value) if is_tiler else get_layout(value) or value

    bound = call.arguments
    formatted = bound.signature.bind_partial()
    formatted.arguments.update(
        {name: format_parameter(name, value) for name, value in bound.arguments.items()}
    )
    return format_call(call.operation.name, *formatted.args, **formatted.kwargs)


def _add_operand_step(builder: DerivationBuilder, call: Call) -> None:
    """Record `call`, which computes an operand of a later call, as one step."""
    assert isinstance(call.outcome, Result)
    layout = get_layout(call.outcome.value)
    expression = format_argument(layout) if _has_atom(call) else _format_call(call)
    explanation = f"The inner call of {call.operation.name} is evaluated first."
    builder.add_step("operand", expression, explanation, source_name="A")


def _derive_call(call: Call, context: Context) -> Derivation:
    """Return the derivation of `call`, which ends in its result or in a failing step."""
    outcome, definition = call.outcome, DEFINITIONS.get(call.operation.name)
    builder = DerivationBuilder(context, isinstance(outcome, Result) and _has_failed(outcome))
    try:
        if definition:
            # A LayoutError here is a precondition, which the call reports in its own terms.
            with contextlib.suppress(LayoutError):
                definition.derive(builder, *call.arguments.args, **call.arguments.kwargs)
        _finish_steps(builder, call)
    except StepFailed:
        if _has_failed(outcome):
            _expand_failed_step(builder, call)
        else:
            failed_step = builder.steps.pop()
            _add_call_step(
                builder,
                call,
                f"The definition continues with {failed_step.expression}, which cannot be "
                f"evaluated alone ({failed_step.failure}). The result is computed directly.",
            )
    summary = definition.summary if definition else ""
    return Derivation(_format_call(call), summary, tuple(builder.steps), outcome)


def _expand_failed_step(builder: DerivationBuilder, call: Call) -> None:
    """Replace the last step by its own derivation, if it calls another operation than `call`."""
    step = builder.steps[-1]
    name = step.expression.partition("(")[0]
    if name == call.operation.name or name not in DEFINITIONS:
        return
    with contextlib.suppress(LayoutError):
        first, *others = derive_expression(step.expression, builder.context).steps
        if others:
            introduction = f"{step.symbol} = {step.expression} fails, and its own steps start here."
            first = replace(first, explanation=f"{introduction} {first.explanation}")
            builder.steps[-1:] = [first, *others]


def _add_call_step(builder: DerivationBuilder, call: Call, explanation: str) -> None:
    """Record `call` itself as the last step, with its failure if it has one."""
    outcome = call.outcome
    result = outcome if isinstance(outcome, Result) else None
    layout = result and get_layout(result.value)
    if result and layout:
        index_map = result.index_map
        is_linked = index_map and index_map.size == layout.size
        operands = (Panel("A", index_map.operand, index_map),) if index_map and is_linked else ()
        figure = Figure((*operands, Panel("R", layout)), layout)
    else:
        layouts = filter(None, map(get_layout, get_leaves(call.arguments.args)))
        figure = Figure(tuple(map(Panel, "ABC", layouts)))
    failure = describe_failure(outcome)
    expression = format_argument(layout) if layout and _has_atom(call) else _format_call(call)
    builder.steps.append(Step("R", expression, explanation, result, figure, failure))


def _is_same_function(actual: Layout, expected: Layout) -> bool:
    """Return whether the layouts have the same cell at each 1-D index that is checked."""
    law = laws.check_cells("", actual, expected.size, expected.evaluate_at_index, "")
    return law.status != "broken"


def _coalesce_if_equal(builder: DerivationBuilder, actual: Layout, expected: Layout) -> Layout:
    """Return `actual` coalesced by mode, as a new step, if that has the modes of `expected`.

    Otherwise return `actual`.
    """
    profile = (1,) * actual.rank
    outcome = evaluate_expression(builder.context, format_call("coalesce", actual, profile))
    if getattr(outcome, "value", None) != actual.replace_modes(expected):
        return actual
    source = Panel(builder.steps[-1].symbol, actual)
    explanation = "The DSL also coalesces each mode of the result, which changes no offset."
    return builder.add_call("coalesced R", "coalesce", source, profile, explanation=explanation)


def _add_operand_panel(builder: DerivationBuilder, name: str, index_map: IndexMap | None) -> None:
    """Draw the call's operand as `name` in the last step, if the call has an `index_map`."""
    figure = builder.steps[-1].figure
    if not (index_map and figure.domain and index_map.size == figure.domain.size):
        return
    *operands, result = figure.panels
    if all(panel.layout.strided_part != index_map.operand.strided_part for panel in operands):
        operand = Panel(name, index_map.operand, index_map)
        operands = [operand, *operands] if len(operands) == 1 else [operand]
    tile_index = None if index_map.slice_index else index_map.tile_index
    builder.replace_figure(Figure((*operands, result), figure.domain, tile_index))


def _finish_steps(builder: DerivationBuilder, call: Call) -> None:
    """Make the last step either equal the result of `call`, or state why it does not."""
    outcome, name = call.outcome, call.operation.name
    if isinstance(outcome, LayoutError):
        _add_call_step(builder, call, f"The operands do not meet a precondition of {name}.")
        return
    if not (derived := builder.get_result()):
        _add_call_step(builder, call, call.operation.summary)
        return
    expected, actual = get_layout(outcome.value), get_layout(derived.value)
    operand = next(filter(None, map(get_layout, call.arguments.args)))
    if expected and actual and actual.shape != expected.shape and actual.rank == expected.rank:
        actual = _coalesce_if_equal(builder, actual, expected)
    if actual and expected and actual != expected == operand.replace_modes(actual):
        actual = builder.add_step(
            "R'",
            format_argument(operand.replace_modes(actual)),
            f"{name} acts on the shape and stride. The swizzle and offset of A apply afterwards.",
            [Panel(builder.steps[-1].symbol, actual)],
        )
    if (actual or derived.value) == (expected or outcome.value):
        _add_operand_panel(builder, "tensor" if _has_atom(call) else "A", outcome.index_map)
        if outcome.broken_law:
            builder.steps[-1] = replace(builder.steps[-1], failure=describe_failure(outcome))
    elif actual and expected and _is_same_function(actual, expected):
        explanation = "The result has the same offset at each 1-D index, written with other modes."
        _add_call_step(builder, call, explanation)
    else:
        explanation = (
            f"The steps above end in {builder.steps[-1].value_text}, which is NOT the result: the "
            f"DSL computes {format_value(outcome.value)} for {name} as a whole."
        )
        _add_call_step(builder, call, explanation)
