"""The meaning of a callback's name in a sheet: called with arguments, or alone on a line."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import format_tuple
from layouts.core.result import Result, make_info
from layouts.formulas.callback import get_output_notes
from layouts.formulas.formula import Callback
from layouts.sheets.value_types import to_formula, unwrap_singleton

DEFAULT_EXTENT = 8
_DEFAULT_RANKS = (2, 1, 3, 4, 5, 6)  # in order of preference


def call_callback(
    context: Context, callback: Callback, arguments: Sequence[Result[object]]
) -> Result[object]:
    """Return the value of `callback` at constant `arguments`, or a callback if any is a formula."""
    formula = to_formula(tuple(unwrap_singleton(argument.value) for argument in arguments))
    if any(isinstance(argument, tuple) for argument in formula.body):
        raise LayoutError(f"each argument of {callback.name} must be an integer, not a tuple")
    callback = callback.bind_arguments(formula)
    if formula.variables:
        return Result(callback).inherit_notes(arguments)
    table = callback.compute_table(context, (1,), None)
    return Result(table.get_cell((0,)), tuple(get_output_notes(table))).inherit_notes(arguments)


def choose_extents(
    callback: Callback, candidates: Iterable[tuple[int, tuple[int, ...]]]
) -> tuple[tuple[int, ...], str]:
    """Return the extents over which to show `callback`, and a description of their origin.

    They are the first of `candidates`, pairs of a line and extents, whose rank `callback` accepts.
    """
    for line, extents in candidates:
        if callback.accepts_rank(len(extents)):
            return extents, f"the shape of line {line}"
    rank = next(filter(callback.accepts_rank, _DEFAULT_RANKS), 2)
    return (DEFAULT_EXTENT,) * rank, "a default shape"


def tabulate_callback(
    context: Context, callback: Callback, extents: tuple[int, ...], origin: str
) -> Result[object]:
    """Return the table of `callback` over `extents`, with a note that names their `origin`."""
    table = callback.compute_table(context, extents, None)
    note = make_info(
        f"over {origin}; for another, write tabulate({format_tuple(extents)}, {callback.name})"
    )
    return Result(table, (note, *get_output_notes(table)))
