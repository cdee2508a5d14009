"""The interface through which forms and operations call back into the evaluator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from layouts.core.context import Context
from layouts.core.dtypes import DType, find_dtype
from layouts.core.result import Result
from layouts.syntax import ast
from layouts.syntax.ast import Apply, Node, get_qualified_name

# An optional keyword, and the argument as a syntax node or as an evaluated result.
type CallArgument = tuple[str | None, Node | Result[object]]


class EvaluatorProtocol(Protocol):
    """The methods of `SheetEvaluator` that forms and operations may use."""

    @property
    def context(self) -> Context: ...
    def evaluate_node(self, node: Node) -> Result[object]: ...
    def evaluate_all(self, nodes: Sequence[Node]) -> list[Result[object]]: ...
    def evaluate_quoted(self, node: Node) -> Result[object]: ...
    def is_defined(self, path: Sequence[str]) -> bool: ...
    def call_operation(
        self, name: str, arguments: list[CallArgument], templates: Sequence[Node] = ()
    ) -> Result[object]: ...


def get_unqualified_name(node: Node) -> str:
    """Return `Layout` for the nodes `cute::Layout` and `cute::Layout<...>(...)`."""
    while isinstance(node, Apply):
        node = node.target
    return (
        node.text if isinstance(node, ast.Placeholder) else "".join(get_qualified_name(node)[-1:])
    )


def find_node_dtype(node: Node) -> DType | None:
    """Return the element type that the name or integer type `node` denotes, or None."""
    if isinstance(node, ast.Placeholder):
        words = node.text.rpartition("::")[2].split()  # g++ writes `short unsigned int`
        width_words = [word for word in words if word in ("char", "short", "long")]
        is_size = words[-1] in ("size_t", "ptrdiff_t")
        return find_dtype("long" if is_size else (width_words or words)[-1])
    return find_dtype(".".join(get_qualified_name(node)))
