"""Sizes and field offsets of structs, according to the ABI that nvcc uses."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.frontend.ast import DefinitionStatement, Expression, OperatorExpression
from layouts.frontend.cpp.type_system import UNKNOWN_INTEGER_TYPE
from layouts.frontend.interpreter.interpreter_state import InterpreterState
from layouts.frontend.interpreter.scopes import ExternalName, Scope
from layouts.frontend.values import NotLayoutError, require_integer

# CuTe's array templates, each with the alignment that a third template argument may override.
_ARRAY_ALIGNMENTS = {"ArrayEngine": 16, "array_aligned": 16, "array": 1}
_BARRIER_TYPES = ("ClusterBarrier", "ClusterTransactionBarrier")


class SizeAndAlignment(NamedTuple):
    """The `sizeof` and the `alignof` of a type, in bytes."""

    size: int
    alignment: int


def compute_member_offsets(
    members: Iterable[SizeAndAlignment], alignment: int = 1
) -> tuple[list[int], SizeAndAlignment]:
    """Return the offset of each of `members`, and the size and alignment of their struct.

    `alignment` is the minimum alignment of the struct.
    """
    offsets, end = [], 0
    for member in members:
        offsets.append(end := end + -end % member.alignment)
        end, alignment = end + member.size, max(alignment, member.alignment)
    return offsets, SizeAndAlignment(end + -end % alignment, alignment)


def _evaluate_alignment(
    interpreter: InterpreterState, expression: Expression | None, scope: Scope
) -> int:
    """Return the value of the `alignas` operand `expression`, or 1 if it is None."""
    return (
        max(
            require_integer(
                interpreter.force_value(interpreter.evaluate_expression(expression, scope))
            ),
            1,
        )
        if expression
        else 1
    )


def _measure_type(
    interpreter: InterpreterState, type_expression: Expression | None, scope: Scope
) -> SizeAndAlignment:
    """Return the size and alignment of `type_expression`, or raise `LayoutError` if unknown."""
    match type_expression:
        case OperatorExpression(symbol="ptr"):
            return SizeAndAlignment(8, 8)
        case OperatorExpression(symbol="array", operands=(element, count_expression)):
            storage = _measure_type(interpreter, element, scope)
            element_count = require_integer(
                interpreter.force_value(interpreter.evaluate_expression(count_expression, scope))
            )
            return SizeAndAlignment(storage.size * element_count, storage.alignment)
    assert type_expression is not None
    cpp_type = interpreter.evaluate_expression(type_expression, scope)
    if isinstance(name := cpp_type.payload, ExternalName) and name.path[-1] in _BARRIER_TYPES:
        return SizeAndAlignment(8, 8)
    if (
        isinstance(name, ExternalName)
        and name.path[-1] in _ARRAY_ALIGNMENTS
        and len(name.template_arguments or ()) > 1
    ):
        element_type, *integer_arguments = interpreter.force_all(name.template_arguments or ())
        if isinstance(dtype := element_type.payload, DType) and dtype.bits >= 8:
            length, alignment, *_ = (
                *map(require_integer, integer_arguments),
                _ARRAY_ALIGNMENTS[name.path[-1]],
            )
            storage = SizeAndAlignment(length * dtype.bits // 8, dtype.bits // 8)
            return compute_member_offsets([storage], alignment)[1]
    payload = name if isinstance(name, Scope) else interpreter.force_value(cpp_type).payload
    if isinstance(payload, Scope) and payload.struct:
        return compute_struct_layout(interpreter, payload)[1]
    if not isinstance(payload, DType) or payload == UNKNOWN_INTEGER_TYPE:
        raise NotLayoutError("cannot determine the size of a struct field")
    return SizeAndAlignment(max(payload.bits // 8, 1), max(payload.bits // 8, 1))


def compute_struct_layout(
    interpreter: InterpreterState, struct_scope: Scope
) -> tuple[dict[str, tuple[int, int]], SizeAndAlignment]:
    """Return each field's offset and size, and the size and alignment of `struct_scope`.

    Raise `LayoutError` unless it is a simple struct with no base class.
    """
    struct = struct_scope.struct
    if not struct or not struct.is_simple or struct.bases:
        raise LayoutError(
            f"cannot compute sizeof({struct_scope}): only plain structs without a base "
            "class are supported"
        )
    fields = [
        member
        for member in struct_scope.members
        if isinstance(member, DefinitionStatement) and member.kind == "field"
    ]
    with interpreter.isolate_effects(), interpreter.enter_call():
        natural_sizes = [_measure_type(interpreter, field.type, struct_scope) for field in fields]
        alignment_expressions = (*(field.alignment for field in fields), struct.alignment)
        alignments = [
            _evaluate_alignment(interpreter, expression, struct_scope)
            for expression in alignment_expressions
        ]
    members = [
        SizeAndAlignment(measure.size, max(measure.alignment, alignment))
        for measure, alignment in zip(natural_sizes, alignments, strict=False)
    ]
    offsets, total = compute_member_offsets(members or [SizeAndAlignment(1, 1)], alignments[-1])
    return {
        field.name: (offset, measure.size)
        for field, offset, measure in zip(fields, offsets, natural_sizes, strict=False)
    }, total
