"""Finds where a sheet selects a statement's thread, so that a key or click can change it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from layouts.atoms.atom import Atom
from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.sheets.evaluator_protocol import get_unqualified_name
from layouts.sheets.scopes import THREAD_INDEX
from layouts.sheets.sheet import Sheet
from layouts.syntax import ast
from layouts.syntax.ast import Node
from layouts.syntax.parser import parse_expression

# The position of the thread index among the arguments of each function that takes one.
_THREAD_ARGUMENT_INDEX = {"get_slice": -1, "get_thread_slice": -1, "local_partition": 2}


class IntegerLiteral(NamedTuple):
    """An integer literal in the sheet's text. `line` and `column` are zero-based."""

    line: int
    column: int
    text: str
    value: int


class ThreadSelection(NamedTuple):
    """A statement's thread, which `literals` determine, or `threadIdx.x` if `uses_thread_idx`."""

    thread: int
    thread_count: int
    literals: list[IntegerLiteral]
    uses_thread_idx: bool


def _walk_nodes(node: Node) -> Iterator[Node]:
    yield node
    for child in ast.get_children(node):
        yield from _walk_nodes(child)


def _find_dependencies(sheet: Sheet, index: int) -> list[int]:
    """Return `index` and the indices of all statements that it depends on, in descending order."""
    visited, worklist = {index}, [index]
    while worklist:
        unvisited = set(sheet.get_dependencies(worklist.pop()).values()) - visited
        visited |= unvisited
        worklist += unvisited
    return sorted(visited, reverse=True)


def _get_thread_and_count(value: object) -> tuple[int, int] | None:
    """Return the thread index of `value` and the thread count, or None if it has no thread."""
    if isinstance(value, Atom) and value.thread_index is not None:
        return value.thread_index, value.thread_layout.cosize
    thread_slice = getattr(value, "thread_slice", None)
    return (
        (thread_slice.thread, thread_slice.partitioning.thread_layout.cosize)
        if thread_slice
        else None
    )


def _find_thread_source(sheet: Sheet, index: int, node: Node) -> IntegerLiteral | bool:
    """Return the literal that determines `node`, an expression in statement `index`.

    Return True if `threadIdx.x` determines it instead, and False if neither does.
    """
    name_path = tuple(ast.get_qualified_name(node))
    if isinstance(node, ast.Number):
        position = sheet.statements[index].get_position(sheet.lines, node.position, None)
        token = re.match(r"\w+", sheet.lines[position.line - 1][position.column - 1 :])
        return (
            IntegerLiteral(position.line - 1, position.column - 1, token[0], node.value)
            if token
            else False
        )
    if (definition_index := sheet.get_dependencies(index).get(name_path)) is not None:
        return _find_thread_source(
            sheet, definition_index, parse_expression(sheet.statements[definition_index].source)
        )
    if name_path:
        return name_path == THREAD_INDEX
    # In a compound expression such as `Int<37>{}` or `tid % 128`, names take priority over numbers.
    name_nodes = [child for child in _walk_nodes(node) if ast.get_qualified_name(child)]
    name_sources = [_find_thread_source(sheet, index, child) for child in name_nodes]
    if True in name_sources:
        return True
    number_nodes = [child for child in _walk_nodes(node) if isinstance(child, ast.Number)]
    number_sources = (
        [_find_thread_source(sheet, index, number_nodes[0])] if len(number_nodes) == 1 else []
    )
    return next((source for source in (*name_sources, *number_sources) if source), False)


def find_thread_selection(sheet: Sheet, index: int | None) -> ThreadSelection:
    """Return the thread of statement `index`, and the parts of `sheet` that select it.

    Raise LayoutError if the statement has no thread, or if it is selected outside the sheet.
    """
    dependencies = [] if index is None else _find_dependencies(sheet, index)
    results = [
        outcome
        for outcome in map(sheet.get_cached_outcome, dependencies)
        if isinstance(outcome, Result)
    ]
    thread_and_count = next(
        filter(None, (_get_thread_and_count(result.value) for result in results)), None
    )
    if thread_and_count is None:
        raise LayoutError("this line has no thread; select one with get_slice(thread)")
    sources = []
    for statement_index in dependencies:
        for node in _walk_nodes(parse_expression(sheet.statements[statement_index].source)):
            if isinstance(node, ast.Apply) and node.opener == "(" and node.items:
                name = getattr(node.target, "name", "") or get_unqualified_name(node.target)
                if name in _THREAD_ARGUMENT_INDEX:
                    argument = node.items[min(_THREAD_ARGUMENT_INDEX[name], len(node.items) - 1)]
                    argument = argument.value if isinstance(argument, ast.Keyword) else argument
                    sources.append(_find_thread_source(sheet, statement_index, argument))
    literals = [source for source in sources if isinstance(source, IntegerLiteral)]
    uses_thread_idx = any(source is True for source in sources)
    # Leave out slices of another thread, such as a `get_slice(0)` for the origin of the offsets.
    matching_literals = [literal for literal in literals if literal.value == thread_and_count[0]]
    literals = [] if uses_thread_idx else matching_literals or literals[:1]
    if not literals and not uses_thread_idx:
        raise LayoutError("cannot change the thread index: it is defined outside the sheet")
    return ThreadSelection(*thread_and_count, sorted(set(literals), reverse=True), uses_thread_idx)
