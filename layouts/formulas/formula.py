"""Formulas: integer expressions with one variable for each top-level mode."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from layouts.core import limits
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_coordinate, format_tuple, get_leaves, unflatten
from layouts.core.pluralize import pluralize
from layouts.core.table import IntArray, Table, broadcast_cells, find_first_coordinate
from layouts.formulas.arithmetic import (
    BoundedValue,
    UndefinedOperationError,
    apply_operator,
    compute_bounds,
)

MODE_BY_VARIABLE = {"row": 0, "col": 1, "column": 1, "i": 0, "j": 1, "k": 2, "m": 0, "n": 1}
# a launch grid is shown with y as the row and x as the column
GRID_MODE_BY_VARIABLE = {"y": 0, "x": 1}
MAX_CONDITIONAL_DEPTH = 128  # conditionals are evaluated recursively


class UndefinedConstantError(LayoutError):
    """An operation on two integers has no result. `term` is that operation, not yet evaluated."""

    def __init__(self, message: str, term: Term) -> None:
        super().__init__(message)
        self.term = term


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """An expression node, whose `token` is a number, a variable name, a binary operator or `if`.

    The operands of `if` are the condition, the value if it is nonzero, and the value otherwise.
    A term references its `operands` without copying them, so a long chain of definitions uses
    little memory. `node_count` is the size of the expanded tree.
    """

    token: int | str
    operands: tuple[Term, ...] = ()
    variables: tuple[str, ...] = ()
    node_count: int = 1
    conditional_depth: int = 0

    def evaluate_with(self, variables: Mapping[str, BoundedValue]) -> Any:
        """Return the value of the term for the given values of its `variables`."""
        stack: list[BoundedValue] = []
        for token in _to_postfix(self):
            if isinstance(token, int):
                stack.append(compute_bounds(token))
            elif isinstance(token, Term):
                stack.append(compute_bounds(_evaluate_conditional(token, variables)))
            elif token in variables:
                stack.append(variables[token])
            else:
                right = stack.pop()
                stack.append(apply_operator(token, stack.pop(), right))
        return stack[0].value


def _evaluate_conditional(term: Term, variables: Mapping[str, BoundedValue]) -> Any:
    """Return the value of the `if` node `term`, evaluating each branch only where it is taken."""
    condition, true_branch, false_branch = term.operands
    is_true = np.asarray(condition.evaluate_with(variables)) != 0
    if is_true.all() or not is_true.any():
        return (true_branch if is_true.all() else false_branch).evaluate_with(variables)
    shape = np.broadcast_shapes(*(np.shape(variables[name].value) for name in term.variables))
    cells = np.empty(shape, np.int64)
    for branch, is_taken in ((true_branch, is_true), (false_branch, ~is_true)):
        mask = np.broadcast_to(is_taken, shape)
        selected = {
            name: compute_bounds(np.broadcast_to(variables[name].value, shape)[mask])
            for name in branch.variables
        }
        try:
            cells[mask] = branch.evaluate_with(selected)
        except UndefinedOperationError as error:
            is_undefined = np.zeros(shape, bool)
            is_undefined[mask] = error.mask
            raise UndefinedOperationError(error.cause, is_undefined) from None
    return cells


@lru_cache(maxsize=64)
def _to_postfix(term: Term) -> list[int | str | Term]:
    """Return the tokens of `term` in postfix order, with each conditional as one item.

    Unlike the tree, this list can be evaluated without recursion, however long the formula is.
    """
    tokens: list[int | str | Term] = []
    pending = [term]
    while pending:
        node = pending.pop()
        if len(node.operands) == 3:
            tokens.append(node)
        else:
            tokens.append(node.token)
            pending += node.operands
    return tokens[::-1]


def make_variable(name: str) -> Term:
    return Term(name, variables=(name,))


def make_binary_term(symbol: str, left: int | Term, right: int | Term) -> int | Term:
    """Return the term `left <symbol> right`, folded to an int if both operands are ints."""
    if isinstance(left, int) and isinstance(right, int):
        try:
            return int(apply_operator(symbol, compute_bounds(left), compute_bounds(right)).value)
        except UndefinedOperationError as error:
            raise UndefinedConstantError(
                f"{error.cause}, in {left} {symbol} {right}", make_term(symbol, left, right)
            ) from None
    return make_term(symbol, left, right)


def make_term(token: str, *operands: int | Term) -> Term:
    """Return the node of `token` and `operands`. Raise `LayoutError` if it is too large."""
    terms = tuple(map(as_term, operands))
    node_count = sum(term.node_count for term in terms) + 1
    if node_count > limits.MAX_FORMULA_TERMS:
        raise LayoutError(f"the formula exceeds the limit of {limits.MAX_FORMULA_TERMS:,} terms")
    depth = max(term.conditional_depth for term in terms) + (token == "if")
    if depth > MAX_CONDITIONAL_DEPTH:
        raise LayoutError(f"the formula nests more than {MAX_CONDITIONAL_DEPTH} conditionals")
    variables = dict.fromkeys(name for term in terms for name in term.variables)
    return Term(token, terms, tuple(variables), node_count, depth)


def as_term(value: int | Term) -> Term:
    return value if isinstance(value, Term) else Term(int(value))


@dataclass(frozen=True)
class Formula:
    """An index formula. `body` is a term or an int, or a tuple of them for coordinates."""

    body: Any
    parameters: tuple[str, ...] | None = None  # set if the formula is a lambda

    @property
    def terms(self) -> list[Term]:
        return [as_term(leaf) for leaf in get_leaves(self.body)]

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.terms for name in term.variables))

    def bind_variables(self, rank: int) -> dict[str, int]:
        """Return the mode that each variable indexes in a shape with `rank` top-level modes.

        Raise `LayoutError` if a variable has no mode, or if two variables index the same one.
        """
        if self.parameters is not None:
            if len(self.parameters) != rank:
                raise LayoutError(
                    f"the lambda takes {len(self.parameters)} arguments, but the shape has "
                    f"{rank} top-level {pluralize('mode', rank)}"
                )
            mode_by_name = {name: mode for mode, name in enumerate(self.parameters)}
        else:
            mode_by_name = MODE_BY_VARIABLE | GRID_MODE_BY_VARIABLE
        bindings: dict[str, int] = {}
        for name in self.variables:
            if name not in mode_by_name:
                raise LayoutError(f"{name} is not one of the lambda's arguments")
            if mode_by_name[name] >= rank:
                raise LayoutError(
                    f"{name} indexes mode {mode_by_name[name]}, but the shape has "
                    f"only {rank} top-level {pluralize('mode', rank)}; name the "
                    "variables with lambda a, b: ..."
                )
            alias = next(
                (bound_name for bound_name, mode in bindings.items() if mode == mode_by_name[name]),
                name,
            )
            if alias != name and {alias, name} != {"col", "column"}:
                raise LayoutError(
                    f"{alias} and {name} both index mode {mode_by_name[name]}; if one is a "
                    "constant, define it on an earlier line"
                )
            bindings[name] = mode_by_name[name]
        return bindings

    def to_table(self, extents: tuple[int, ...]) -> FormulaTable:
        """Return the table of this formula over `extents`, after validating its variables."""
        self.bind_variables(len(extents))
        return FormulaTable(self, extents)


class Callback(ABC):
    """A Python function that a sheet uses like a formula, under `name`."""

    name: str

    def __str__(self) -> str:
        return f"the callback {self.name}"

    @abstractmethod
    def accepts_rank(self, rank: int) -> bool:
        """Return whether the function applies to a shape with `rank` top-level modes."""

    @abstractmethod
    def bind_arguments(self, arguments: Formula) -> Callback:
        """Return the callback that passes the terms of `arguments` instead of the coordinate."""

    @abstractmethod
    def compute_table(
        self, context: Context, extents: tuple[int, ...], profile: IntTuple | None
    ) -> Table:
        """Call the function at each coordinate of `extents`, in row-major order.

        The return values must have `profile`, or if that is None, the profile of the first.
        """


@dataclass(frozen=True)
class FormulaTable(Table):
    """A table of `shape` whose cells are computed by `formula`."""

    formula: Formula
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"a formula over {format_tuple(self.shape)}"

    @property
    def extents(self) -> tuple[int, ...]:
        return self.shape

    @property
    def profile(self) -> IntTuple:
        profile: IntTuple = unflatten([0] * len(self.formula.terms), self.formula.body)
        return profile

    def evaluate_at(self, coordinate: Sequence[IntArray]) -> IntArray:
        modes = self.formula.bind_variables(self.rank)
        variables = {name: compute_bounds(coordinate[mode]) for name, mode in modes.items()}
        try:
            components = [
                broadcast_cells(term.evaluate_with(variables), coordinate)
                for term in self.formula.terms
            ]
        except UndefinedOperationError as error:
            location = format_coordinate(find_first_coordinate(error.mask, coordinate))
            raise LayoutError(f"the formula at {location}: {error.cause}") from None
        return (
            np.stack(components, axis=-1) if isinstance(self.formula.body, tuple) else components[0]
        )
