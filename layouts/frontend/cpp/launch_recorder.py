"""The C++ interpreter of an audit, which records each launch that it does not evaluate."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.frontend.ast import (
    CallExpression,
    Expression,
    FunctionDefinition,
    ParsedProgram,
    UnsupportedExpression,
    collect_identifiers,
    get_unqualified_name,
)
from layouts.frontend.cpp.interpreter import CppInterpreter
from layouts.frontend.interpreter.lazy_values import Lazy
from layouts.frontend.interpreter.scopes import (
    ExternalName,
    KeywordArguments,
    OverloadSet,
    Scope,
    collect_references,
)
from layouts.frontend.interpreter.statements import UnevaluatedLaunch
from layouts.frontend.launch_graph import INSPECTION_API, LAUNCH_API, LaunchGraph


def _list_functions(values: Iterable[Lazy]) -> list[FunctionDefinition]:
    """Return the functions and lambdas that any of `values` may refer to."""
    targets = (target for value in values for target in collect_references(value))
    return [
        function
        for target in targets
        if isinstance(target, OverloadSet)
        for function in target.functions
    ]


class LaunchRecorder(CppInterpreter):
    """Adds an `UnevaluatedLaunch` to the current trace for each call that may launch unobserved."""

    launch_graph: LaunchGraph

    def __init__(
        self, context: Context, overrides: Mapping[str, Expression], program: ParsedProgram
    ) -> None:
        self._is_dispatched = False  # whether the current call has reached `dispatch_call`
        super().__init__(context, overrides, program)
        self.launch_graph = LaunchGraph(program.statements)

    def _record_unevaluated_launch(self, reason: str, names: Iterable[str]) -> None:
        self.executors[-1].trace.launches.append(
            UnevaluatedLaunch(self.current_span, reason, frozenset(names))
        )

    def dispatch_call(
        self, callee: Lazy, arguments: Sequence[Lazy], keywords: KeywordArguments, scope: Scope
    ) -> Lazy:
        trace, graph, target = self.executors[-1].trace, self.launch_graph, callee.payload
        call_count, launch_count = len(trace.calls), len(trace.launches)
        name = "".join(target.path[-1:]) if isinstance(target, ExternalName) else ""
        callees, passed = _list_functions([callee]), _list_functions(arguments)
        is_unresolved = isinstance(target, ExternalName) and (target.owner or target.is_unknown)
        can_launch = not INSPECTION_API.fullmatch(name) and (
            keywords
            or LAUNCH_API.fullmatch(name)
            or (is_unresolved and name in graph.launcher_names)
            or any(function in graph.launchers for function in (*callees, *passed))
            or any(function.name in graph.kernel_names for function in passed)
        )
        cause, self._is_dispatched = "", True
        try:
            return super().dispatch_call(callee, arguments, keywords, scope)
        except LayoutError as error:
            cause = f": {error.message}"
            raise
        finally:
            if can_launch and (len(trace.calls), len(trace.launches)) == (call_count, launch_count):
                name = name or next(
                    (function.name for function in callees if function.name), "a function object"
                )
                self._record_unevaluated_launch(
                    f"cannot evaluate the call of {name}{cause}",
                    (name, *(function.name for function in passed)),
                )

    def _evaluate_call(self, call: CallExpression, scope: Scope) -> Lazy:
        """Evaluate `call`, and record it if its operands fail before `dispatch_call` is reached."""
        outer_is_dispatched, self._is_dispatched = self._is_dispatched, False
        try:
            return super()._evaluate_call(call, scope)
        finally:
            if not self._is_dispatched and (
                call.keywords or self.launch_graph.can_launch([get_unqualified_name(call.function)])
            ):
                reason = "cannot evaluate the call's arguments"
                self._record_unevaluated_launch(reason, collect_identifiers(call))
            self._is_dispatched = outer_is_dispatched

    def _evaluate_unsupported(self, expression: UnsupportedExpression, scope: Scope) -> Lazy:
        if self.launch_graph.can_launch(expression.assigned_names):
            self._record_unevaluated_launch(expression.reason, expression.assigned_names)
        return super()._evaluate_unsupported(expression, scope)

    def _can_postpone_call(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        arguments: Sequence[Lazy],
        mutable_arguments: Sequence[Lazy],
    ) -> bool:
        is_launcher = function in self.launch_graph.launchers
        return not is_launcher and super()._can_postpone_call(
            overload_set, function, arguments, mutable_arguments
        )
