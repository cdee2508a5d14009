"""A static estimate of whether a script that raised an exception had more kernels to launch."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Sequence, Set
from traceback import FrameSummary


def _collect_called_names(tree: ast.AST) -> set[str]:
    """Return the unqualified name of each function that is called in `tree`."""
    callees = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {getattr(callee, "attr", None) or getattr(callee, "id", "") for callee in callees}


def _has_decorator(function: ast.FunctionDef, name: str) -> bool:
    qualified_names = (
        ast.unparse(decorator).partition("(")[0] for decorator in function.decorator_list
    )
    return any(qualified_name.rpartition(".")[2] == name for qualified_name in qualified_names)


def _iter_later_statements(tree: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yield the statements that could run after `line`, in the function or module that contains it.

    A loop that contains `line` is yielded in full.
    """
    functions = (function for function in ast.walk(tree) if isinstance(function, ast.FunctionDef))
    enclosing_functions = [
        function for function in functions if function.lineno <= line <= (function.end_lineno or 0)
    ]
    pending = [*ast.iter_child_nodes(enclosing_functions[-1] if enclosing_functions else tree)]
    for node in pending:
        if isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef | ast.ClassDef):
            contains_line = node.lineno <= line <= (node.end_lineno or 0)
            if node.lineno > line or (contains_line and isinstance(node, ast.For | ast.While)):
                yield node
            elif contains_line:
                pending += ast.iter_child_nodes(node)


def may_launch_more(stack: Sequence[FrameSummary], traced_kernels: Set[str]) -> bool:
    """Return whether the code that follows the frames of `stack` might compile or launch a kernel.

    `traced_kernels` has the names of the kernels that were already traced.
    """
    files = {frame.filename for frame in stack if "-packages" not in frame.filename}
    trees = {file: ast.parse("".join(linecache.getlines(file))) for file in files}
    functions = [
        node
        for tree in trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    ]
    launchers = {
        "compile",
        *(function.name for function in functions if _has_decorator(function, "jit")),
    }
    while (
        new_launchers := {
            function.name for function in functions if _collect_called_names(function) & launchers
        }
        - launchers
    ):
        launchers |= new_launchers
    frames = (frame for frame in stack if frame.filename in trees)
    later_calls = {
        name
        for frame in frames
        for statement in _iter_later_statements(trees[frame.filename], frame.lineno or 0)
        for name in _collect_called_names(statement)
    }
    has_untraced_kernel = any(
        _has_decorator(function, "kernel") and function.name not in traced_kernels
        for function in functions
    )
    return bool(later_calls & launchers or (has_untraced_kernel and later_calls - {"print"}))
