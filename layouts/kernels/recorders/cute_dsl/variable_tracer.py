"""Names and locates DSL values by observing the user's traced code with `sys.settrace`."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..crash_log import CrashLog
from ..protocol import DisplaySpec
from . import dsl_hooks

_NON_USER_PREFIXES = (dsl_hooks.DSL_DIRECTORY, os.path.dirname(os.path.dirname(__file__)), "<")
_STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
# The file, line and 1-based column that a frame is executing.
FramePosition = tuple[str, int, int | None]
CallStack = tuple[FramePosition, ...]


class ObservedVariable(NamedTuple):
    """A variable of the user's, and the MLIR value that was assigned to it at `file` and `line`."""

    name: str
    file: str
    line: int
    value: Any
    display: DisplaySpec


class _BindingStatement(NamedTuple):
    """An assignment or a parameter list in `function`, which binds the names `targets`."""

    function: str
    line: int
    targets: tuple[str, ...]
    keyword_lines: tuple[tuple[str, int], ...] = ()  # each keyword argument of the assigned value


@functools.cache
def is_user_file(file: str) -> bool:
    """Return whether `file` is a file outside the standard library, the DSL and the recorder."""
    is_stdlib = file.startswith(_STDLIB_DIRECTORY) and "-packages" not in file
    return not is_stdlib and not file.startswith(_NON_USER_PREFIXES)


@functools.cache
def _find_binding_statements(file: str) -> dict[int | str, _BindingStatement]:
    """Return the assignments of `file` by line, and its parameter lists by `"function:line"`."""
    statements: dict[int | str, _BindingStatement] = {}

    def visit_node(node: ast.AST, function: str) -> None:
        if isinstance(node, ast.FunctionDef):
            function = node.name
            names = tuple(parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs))
            first_line = min(
                (decorator.lineno for decorator in node.decorator_list), default=node.lineno
            )
            for line in range(first_line, node.lineno + 1):
                statements[f"{function}:{line}"] = _BindingStatement(function, node.lineno, names)
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, ast.expr):
                    visit_node(child, function)
            return
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        name_nodes = (
            name_node
            for target in targets
            for name_node in ast.walk(target)
            if isinstance(name_node, ast.Name | ast.Attribute)
        )
        names = tuple(
            ast.unparse(name_node)
            for name_node in name_nodes
            if isinstance(name_node.ctx, ast.Store)
        )
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        keywords = tuple(
            (child.arg, child.lineno)
            for child in ast.walk(node)
            if isinstance(child, ast.keyword) and child.arg
        )
        statements.update(
            dict.fromkeys(lines, _BindingStatement(function, node.lineno, names, keywords))
        )

    visit_node(_parse_file(file), "")
    return statements


class VariableTracer:
    """Records the DSL values that the user's code assigns, and the call stack of each IR operation.

    `stack_ids` maps each distinct call stack to its 1-based id. Each variable is also written to
    `crash_log`.
    """

    def __init__(self, crash_log: CrashLog) -> None:
        self._crash_log = crash_log
        self.variables: list[ObservedVariable] = []
        # each with the file and the keyword argument lines of its assignment
        self.barrier_pointers: list[tuple[dsl_hooks.BarrierPointer, str, dict[str, int]]] = []
        self.stack_ids: dict[CallStack, int] = {}
        self._outer_frames: set[FrameType] = set()
        self._location_cache: dict[object, tuple[str, int, int] | None] = {}
        # Keyed by `id(code)`, since hashing a code object is slow. The reference to the code object
        # keeps its id unique.
        self._code_positions: dict[int, tuple[CodeType, list[FramePosition]]] = {}
        self._previous_trace_function: Any = None
        self._entry_functions: set[str] = set()
        self._display_cache: dict[str, dict[str, DisplaySpec]] = {}

    @contextlib.contextmanager
    def trace_function(self, body: Any) -> Iterator[None]:
        """Observe assignments while the context is active.

        `body` is the jit function being traced.
        """
        self._previous_trace_function, self._outer_frames = (
            sys.gettrace(),
            set(_iter_caller_frames()),
        )
        self._entry_functions = {body.__name__}
        sys.settrace(self._handle_call_event)
        try:
            yield
        finally:
            self.stop_tracing()

    def stop_tracing(self) -> None:
        """Restore the previous trace function."""
        sys.settrace(self._previous_trace_function)
        self._outer_frames = set()

    @contextlib.contextmanager
    def enter_kernel(self, body: Any) -> Iterator[None]:
        """Within the context, start call stacks at the kernel `body`, not at the host function."""
        host_outer_frames, self._outer_frames = self._outer_frames, set(_iter_caller_frames())
        self._entry_functions.add(body.__name__)
        try:
            yield
        finally:
            self._outer_frames = host_outer_frames

    def get_stack_location(self) -> tuple[str, int, int] | None:
        """Return the file and line of the innermost user frame, and the id of the current call
        stack.

        PTX keeps only one location for an instruction, so its column is used for the stack id.
        Return None if no user code is being traced.
        """
        if not self._outer_frames:  # nothing is being traced
            return None
        calls, frame = [], sys._getframe(1)
        while frame not in self._outer_frames and frame.f_back:
            if is_user_file((code := frame.f_code).co_filename):
                calls.append((id(code), frame.f_lasti))
                if id(code) not in self._code_positions:
                    self._code_positions[id(code)] = code, _list_code_positions(code)
            frame = frame.f_back
        if (key := tuple(calls)) not in self._location_cache:
            positions = (
                self._code_positions[code_id][1][byte_offset // 2] for code_id, byte_offset in calls
            )
            # The DSL turns each loop body and branch into a function. Merge those frames, since the
            # user wrote no call.
            function_groups = itertools.groupby(
                positions, lambda position: find_enclosing_function(*position[:2])
            )
            stack = tuple(next(group) for _, group in function_groups)
            stack_id = self.stack_ids.setdefault(stack, len(self.stack_ids) + 1) if stack else 0
            self._location_cache[key] = (*stack[0][:2], stack_id) if stack else None
        return self._location_cache[key]

    def _handle_call_event(self, frame: FrameType, *_: object) -> Any:
        """Return the local trace function for the new `frame`, or None if it is not the user's
        code.
        """
        code = frame.f_code
        if not is_user_file(code.co_filename):
            return None
        statements = _find_binding_statements(code.co_filename)
        parameters = statements.get(f"{code.co_name}:{code.co_firstlineno}")
        # Skip a helper function's parameters, whose values have already been named by its caller.
        if parameters and code.co_name in self._entry_functions:
            self._record_targets(frame, parameters)
        pending: _BindingStatement | None = None

        def handle_line_event(frame: FrameType, event: str, _: object) -> Any:
            """Record the targets of the pending assignment once execution has left it."""
            nonlocal pending
            current = statements.get(frame.f_lineno) if event == "line" else None
            if pending and current is not pending and event != "exception":
                self._record_targets(frame, pending)
            pending = current
            return handle_line_event

        return handle_line_event

    def _record_targets(self, frame: FrameType, statement: _BindingStatement) -> None:
        """Record each target of `statement` that has a traced DSL value in `frame`."""
        for target in statement.targets:
            variable_name, *attribute_names = target.split(".")
            dsl_object = frame.f_locals.get(variable_name)
            for name in attribute_names:
                dsl_object = getattr(dsl_object, "__dict__", {}).get(name)
            if (value := dsl_hooks.get_ir_value(dsl_object)) is None:
                self.barrier_pointers += (
                    (pointer, frame.f_code.co_filename, dict(statement.keyword_lines))
                    for pointer in dsl_hooks.iter_barrier_pointers(target, dsl_object)
                )
            else:
                name, file = f"{statement.function}.{target}", frame.f_code.co_filename
                if (type_text := str(value.type)) not in self._display_cache:
                    self._display_cache[type_text] = dsl_hooks.build_display_specs(
                        dsl_object, value
                    )
                for suffix, display in self._display_cache[type_text].items():
                    self.variables.append(
                        ObservedVariable(name + suffix, file, statement.line, value, display)
                    )
                    self._crash_log.add_variable(name + suffix, file, statement.line, display)


def _list_code_positions(code: CodeType) -> list[FramePosition]:
    """Return the source position of each two-byte instruction of `code`."""
    return [
        (code.co_filename, line or code.co_firstlineno, None if column is None else column + 1)
        for line, _, column, _ in code.co_positions()
    ]


@functools.cache
def find_enclosing_function(file: str, line: int) -> tuple[str, int]:
    """Return `file` and the first line of the innermost function that contains `line`, or 0."""
    return file, max(
        (
            function_lines.start
            for function_lines in _list_function_ranges(file)
            if line in function_lines
        ),
        default=0,
    )


@functools.cache
def _list_function_ranges(file: str) -> list[range]:
    """Return the range of lines of each function that is defined in `file`."""
    functions = (node for node in ast.walk(_parse_file(file)) if isinstance(node, ast.FunctionDef))
    return [range(function.lineno, (function.end_lineno or 0) + 1) for function in functions]


@functools.cache
def _parse_file(file: str) -> ast.AST:
    """Return the syntax tree of `file`, or an empty module if it cannot be parsed."""
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.parse("")


def _iter_caller_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
