"""Execution of statements in order, taking both paths where a condition is unknown."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.frontend.ast import (
    BlockStatement,
    CallExpression,
    Constant,
    DefinitionStatement,
    Expression,
    FunctionDefinition,
    Identifier,
    IfStatement,
    LoopStatement,
    NamespaceDefinition,
    OperatorExpression,
    SimpleStatement,
    Statement,
    TryStatement,
    UsingDirective,
    collect_assigned_names,
    get_unqualified_name,
    iter_nodes,
)
from layouts.frontend.interpreter.dynamic_integers import THREAD_ASSUMPTIONS, make_unknown_integer
from layouts.frontend.interpreter.interpreter_state import (
    InterpreterState,
    RuntimeCause,
    StepLimitExceeded,
)
from layouts.frontend.interpreter.journal import JoinPoint
from layouts.frontend.interpreter.lazy_values import UNBOUND, Lazy, Variable
from layouts.frontend.interpreter.scopes import (
    Definition,
    NativeObject,
    OverloadSet,
    Scope,
    copy_with_aliases,
)
from layouts.frontend.values import NotLayoutError, RuntimeInputError
from layouts.sheets.values import needs_runtime_value

_PRINT_FUNCTIONS = ("print", "printf", "print_layout", "print_tensor", "print_latex", "print_svg")
_JUMP_STATEMENTS = ("return", "break", "continue", "raise")
MAX_LOOP_STEP_COUNT = 20_000  # past this limit, the variables that a loop changes become unknown


class ExecutedStatement(NamedTuple):
    """A definition, return or assertion, with its value in one execution of its scope."""

    statement: DefinitionStatement | SimpleStatement
    scope: Scope
    value: Lazy
    reachability_error: LayoutError | None = None  # why the statement may not be reached


class LaunchOperands(NamedTuple):
    """The unevaluated configuration and arguments of a kernel launch.

    `configuration` holds the grid, the block, the shared memory size and the cluster, where the
    launch specifies them. `path_constraints` hold whenever the launch is reached.
    """

    configuration: Mapping[str, Lazy]
    arguments: Sequence[Lazy]
    path_constraints: Mapping[str, str]


class UnevaluatedLaunch(NamedTuple):
    """An expression that may launch a kernel, and is not evaluated. It mentions `names`."""

    span: Span
    reason: str
    names: frozenset[str]


@dataclass(eq=False)
class CallSite:
    """A call or a launch of a function that the program defines.

    A call that has no side effects `is_postponed`: its callee is not interpreted until `executor`
    is first read.
    """

    function: FunctionDefinition
    execute_callee: Callable[[], StatementExecutor]
    span: Span
    caller: str
    reachability_error: LayoutError | None  # why the call may not be reached
    template_arguments: Sequence[Lazy] = ()  # the explicit ones only
    launch: LaunchOperands | None = None
    is_postponed: bool = False
    is_in_uncounted_loop: bool = False

    @cached_property
    def executor(self) -> StatementExecutor:
        return self.execute_callee()


def _extract_constraints(condition: Expression) -> dict[str, str]:
    """Return the variable values, as source text, that `condition` implies when it is true."""
    match condition:
        case OperatorExpression(symbol="&&", operands=(left, right)):
            return _extract_constraints(left) | _extract_constraints(right)
        case OperatorExpression(
            symbol="==", operands=(Identifier(text=name), Constant(value=int(integer)) as constant)
        ):
            return {name: repr(chr(integer)) if constant.type == "i8" else str(integer)}
    return {}


@dataclass
class ExecutionTrace:
    """The statements, definitions and calls that one execution encountered.

    `launches` has the launches, and the calls that lead to one, if the interpreter has a
    `launch_graph`. Unlike `calls`, it has those of each iteration of a counted loop.
    """

    statements: list[ExecutedStatement] = field(default_factory=list)
    definitions: list[tuple[OverloadSet, Definition]] = field(default_factory=list)
    class_bodies: list[StatementExecutor] = field(default_factory=list)
    namespaces: list[NamespaceDefinition] = field(default_factory=list)
    calls: list[CallSite] = field(default_factory=list)
    launches: list[CallSite | UnevaluatedLaunch] = field(default_factory=list)

    def append_trace(self, other: ExecutionTrace) -> None:
        for name, records in vars(other).items():
            getattr(self, name).extend(records)


class _JumpTargets(NamedTuple):
    """The join points of `break` and `continue` in one loop or switch."""

    breaks: JoinPoint
    continues: JoinPoint | None  # None for a switch


@functools.lru_cache(maxsize=4096)
def _count_identifiers(tree: object) -> Counter[str]:
    return Counter(node.text for node in iter_nodes(tree) if isinstance(node, Identifier))


class StatementExecutor:
    """One execution of a function's or a struct's body in `frame`.

    Each method that executes statements returns whether the next statement is reachable.
    """

    def __init__(self, interpreter: InterpreterState, frame: Scope) -> None:
        self.interpreter, self.frame, self.journal = interpreter, frame, interpreter.journal
        self.trace = ExecutionTrace()
        # why the current statement may not be reached
        self.reachability_error: LayoutError | None = None
        # the `raise` statement that certainly ends the body
        self.unconditional_raise: SimpleStatement | None = None
        self._returns = JoinPoint(self.journal)
        self._result: Lazy | None = None
        self._jump_targets: list[_JumpTargets] = []
        self._is_unrolling = False
        # the last failure to unroll a loop was not caused by a run-time value
        self._has_static_trip_count = False

    def execute_body(self, body: Sequence[Statement], default_result: Lazy | None = None) -> Lazy:
        """Execute `body` and return its result, which is `default_result` if it reaches its end."""
        name = "".join(self.frame.path[-1:])
        default_result = default_result or Lazy.from_outcome(
            NotLayoutError(f"{name} returns no value")
        )
        reaches_end = self._execute_statements(body, self.frame)
        if not self._returns.paths:
            no_return_error = LayoutError(f"{name} raises an error for the call's arguments")
            return self._result or (
                default_result if reaches_end else Lazy.from_outcome(no_return_error)
            )
        if reaches_end:
            self._returns.add_path(default_result)
        condition_error = self.reachability_error or LayoutError(
            f"cannot determine which return statement of {name} executes"
        )
        self.interpreter.merge_paths(
            self._returns, condition_error, self.interpreter.current_span.line
        )
        values = [path.value for path in self._returns.paths if path.value]
        for value in values if len({candidate.lvalue for candidate in values}) > 1 else ():
            if value.lvalue and self.frame.function and self.frame.function.return_type.reference:
                self.interpreter.mark_volatile(value.lvalue, self.interpreter.current_cause)
        return self.interpreter.merge_values(
            values, lambda: self.interpreter.make_undecided(values, condition_error)
        )

    def _execute_statements(self, body: Sequence[Statement], scope: Scope) -> bool:
        return all(self._execute_statement(statement, scope) for statement in body)

    def _execute_statement(self, statement: Statement, scope: Scope) -> bool:
        interpreter = self.interpreter
        interpreter.count_step()
        if isinstance(statement, UsingDirective | NamespaceDefinition):
            interpreter.declare_members([statement], scope)
            self.trace.namespaces += (
                [statement] if isinstance(statement, NamespaceDefinition) else []
            )
            return True
        interpreter.current_span = statement.span
        match statement:
            case DefinitionStatement():
                value = interpreter.capture_snapshot(
                    interpreter.execute_definition(statement, scope)
                )
                self.trace.statements.append(ExecutedStatement(statement, scope, value))
                return True
            case SimpleStatement():
                return self._execute_simple_statement(statement, scope)
            case BlockStatement():
                return self._execute_block(statement, interpreter.create_scope(scope, "block"))
            case IfStatement():
                return self._execute_branch(statement, scope)
            case LoopStatement():
                return self._execute_loop(statement, scope)
        return self._execute_try(statement, scope)

    def _execute_simple_statement(self, statement: SimpleStatement, scope: Scope) -> bool:
        """Execute an expression statement, an assertion or a jump."""
        if statement.kind == "expression":
            self._execute_expression_statement(statement, scope)
            return True
        value = self.interpreter.evaluate_expression(statement.value, scope)
        if statement.kind in ("return", "assert"):
            self.trace.statements.append(
                ExecutedStatement(
                    statement,
                    scope,
                    self.interpreter.capture_snapshot(value),
                    self.reachability_error,
                )
            )
        match statement.kind:
            case "return" if self.reachability_error is None and not self._returns.paths:
                self._result = value
            case "return":
                self._returns.add_path(value)
            case "break" if self._jump_targets:
                self._jump_targets[-1].breaks.add_path()
            case "continue" if continue_targets := [
                targets.continues for targets in self._jump_targets if targets.continues
            ]:
                continue_targets[-1].add_path()
            case "raise":
                self.unconditional_raise = None if self.reachability_error else statement
            case _:
                return True
        return False

    def _execute_expression_statement(self, statement: SimpleStatement, scope: Scope) -> None:
        """Evaluate the expression of `statement`, and record the unnamed layouts that it builds.

        The arguments of a print call are evaluated separately, so a layout that is only printed is
        listed too.
        """
        call, expressions = statement.value, [statement.value]
        is_print = (
            isinstance(call, CallExpression)
            and (name := get_unqualified_name(call.function)) in _PRINT_FUNCTIONS
        )
        if (
            is_print
            and isinstance(call, CallExpression)
            and not call.keywords
            and not self.interpreter.find_variable(scope, name)
        ):
            expressions = [*call.arguments]
        for expression in expressions:
            value = self.interpreter.evaluate_expression(expression, scope)
            is_construction = (
                isinstance(expression, CallExpression) or getattr(expression, "symbol", "") == "{}"
            )
            if value.may_be_layout and is_construction:
                self.trace.statements.append(
                    ExecutedStatement(
                        SimpleStatement(
                            "expression",
                            expression,
                            statement.span,
                            "printed" if is_print else "unnamed",
                        ),
                        scope,
                        value,
                    )
                )

    def _join_paths(self, join_point: JoinPoint, falls_through: bool, span: Span) -> bool:
        """Merge the paths into `join_point`, including the current one if it `falls_through`."""
        if not join_point.paths:
            return falls_through
        if falls_through:
            join_point.add_path()
        condition_error = self.reachability_error or LayoutError(
            f"cannot determine the control flow at line {span.line}"
        )
        self.interpreter.merge_paths(join_point, condition_error, span.line)
        return True

    @contextlib.contextmanager
    def enter_conditional(self, condition_error: LayoutError | None) -> Iterator[None]:
        """Use `condition_error`, if it is not None, as the `reachability_error` within the block.

        The error stays in effect afterwards if a statement in the block may have jumped past those
        that follow.
        """
        join_points = [
            self._returns,
            *(target for targets in self._jump_targets for target in targets if target),
        ]
        saved_error, path_counts = (
            self.reachability_error,
            [len(join_point.paths) for join_point in join_points],
        )
        self.reachability_error = condition_error or saved_error
        try:
            yield
        finally:
            if path_counts == [len(join_point.paths) for join_point in join_points]:
                self.reachability_error = saved_error

    def execute_alternatives(
        self, alternatives: Sequence[Callable[[], bool]], condition_error: LayoutError, span: Span
    ) -> bool:
        """Execute each of `alternatives` from the same state, and merge the resulting states."""
        join_point = JoinPoint(self.journal)
        with self.enter_conditional(condition_error):
            for alternative in alternatives:
                self.journal.restore_checkpoint(join_point.start)
                self.reachability_error = condition_error
                if alternative():
                    join_point.add_path()
            self.reachability_error = condition_error
            return self._join_paths(join_point, False, span)

    def _execute_branch(self, branch: IfStatement, scope: Scope) -> bool:
        condition, bodies = (
            self.interpreter.evaluate_expression(branch.condition, scope),
            (branch.then_body, branch.else_body),
        )
        alternatives = [functools.partial(self._execute_statements, body, scope) for body in bodies]
        try:
            is_true = self.interpreter.is_true(condition)
        except LayoutError as condition_error:
            then_path = functools.partial(
                self._execute_with_constraints,
                _extract_constraints(branch.condition),
                alternatives[0],
            )
            return self.execute_alternatives(
                [then_path, alternatives[1]], condition_error, branch.span
            )
        if THREAD_ASSUMPTIONS.isdisjoint(self.interpreter.get_assumptions(condition)):
            return alternatives[not is_true]()
        # The statements that only other threads execute are listed too.
        thread_error = RuntimeInputError(
            f"the branch on line {branch.span.line} depends on the thread or block index"
        )
        if any(
            getattr(node, "kind", "") in _JUMP_STATEMENTS
            for node in iter_nodes(bodies[not is_true])
        ):
            return self.execute_alternatives(alternatives, thread_error, branch.span)
        self._execute_untaken_path(alternatives[is_true], thread_error)
        return alternatives[not is_true]()

    def _execute_with_constraints(
        self, constraints: Mapping[str, str], alternative: Callable[[], bool]
    ) -> bool:
        saved_constraints = self.interpreter.path_constraints
        self.interpreter.path_constraints = {**saved_constraints, **constraints}
        try:
            return alternative()
        finally:
            self.interpreter.path_constraints = saved_constraints

    def _execute_untaken_path(
        self, alternative: Callable[[], bool], condition_error: LayoutError
    ) -> None:
        """Execute `alternative` for its trace, then undo its jumps and writes.

        Only the variables that were unbound before it keep their new values.
        """
        join_points = [
            self._returns,
            *(target for targets in self._jump_targets for target in targets if target),
        ]
        saved_paths, checkpoint, saved_error = (
            [[*join_point.paths] for join_point in join_points],
            self.journal.create_checkpoint(),
            self.reachability_error,
        )
        self.reachability_error = condition_error
        alternative()
        self.reachability_error = saved_error
        for join_point, paths in zip(join_points, saved_paths, strict=True):
            join_point.paths = paths
        for variable, (old_value, *_) in self.journal.collect_writes(checkpoint).items():
            if old_value is not UNBOUND:
                self.journal.write_variable(variable, old_value)

    def _execute_try(self, statement: TryStatement, scope: Scope) -> bool:
        line, join_point = statement.span.line, JoinPoint(self.journal)
        condition_error = LayoutError(f"cannot determine whether the `try` on line {line} raises")
        with self.enter_conditional(condition_error):
            if self._execute_statements(statement.body, scope):
                join_point.add_path()
            self.interpreter.invalidate_writes(
                join_point.start, f"may be modified by the `try` on line {line}"
            )
            handlers = [
                functools.partial(self._execute_statements, handler, scope)
                for handler in statement.handlers
            ]
            return self._join_paths(
                join_point,
                self.execute_alternatives(handlers, condition_error, statement.span),
                statement.span,
            )

    @contextlib.contextmanager
    def _use_jump_targets(self, breaks: JoinPoint, continues: JoinPoint | None) -> Iterator[None]:
        self._jump_targets.append(_JumpTargets(breaks, continues))
        try:
            yield
        finally:
            self._jump_targets.pop()

    def _execute_block(self, block: BlockStatement, scope: Scope) -> bool:
        if not block.is_switch:
            return self._execute_statements(block.body, scope)
        breaks = JoinPoint(self.journal)
        with self.enter_conditional(None):
            with self._use_jump_targets(breaks, None):
                reaches_end = self._execute_statements(block.body, scope)
            return self._join_paths(breaks, reaches_end, block.span)

    def _execute_loop(self, loop: LoopStatement, scope: Scope) -> bool:
        """Execute `loop` abstractly and, if later code can observe its effects, by unrolling it.

        The trace gets the values that hold in every iteration. The final state comes from unrolling
        where that succeeds.
        """
        iterable = (
            self.interpreter.evaluate_expression(loop.control_expression, scope)
            if loop.item_name
            else None
        )
        if self._is_unrolling:
            unrolled_result = self._try_unroll_loop(loop, scope, iterable)
            return (
                self._execute_abstract_loop(loop, scope, iterable)[0]
                if unrolled_result is None
                else unrolled_result
            )
        start, saved_returns, saved_error = (
            self.journal.create_checkpoint(),
            [*self._returns.paths],
            self.reachability_error,
        )
        outer_paths = [
            (join_point, [*join_point.paths])
            for targets in self._jump_targets
            for join_point in targets
            if join_point
        ]
        first_launch = len(self.trace.launches)
        falls_through, changed = self._execute_abstract_loop(loop, scope, iterable)
        loop_launches, graph = self.trace.launches[first_launch:], self.interpreter.launch_graph
        writes = self.journal.collect_writes(start)
        # a called function seldom turns an unknown value into a known one
        if self.interpreter.depth:
            is_fully_unknown = self.interpreter.is_fully_unknown
            changed = [
                variable
                for variable in changed
                if variable not in writes or not is_fully_unknown(writes[variable][0])
            ]
        has_effects = len(saved_returns) != len(self._returns.paths) or self._is_any_live_after(
            changed, loop
        )
        if not (has_effects or (loop_launches and graph and graph.loop_step_budget > 0)):
            return falls_through
        abstract_values, abstract_control = (
            {variable: variable.value for variable in writes},
            (self._returns.paths, self.reachability_error),
        )
        self.journal.restore_checkpoint(start)
        self._returns.paths, self.reachability_error = saved_returns, saved_error
        if not any(len(join_point.paths) > len(paths) for join_point, paths in outer_paths):
            steps = self.interpreter.step_count
            unrolled_result = self._try_unroll_loop(loop, scope, iterable)
            if graph and not has_effects:  # the statements after the loop keep their steps
                graph.loop_step_budget -= self.interpreter.step_count - steps
                self.interpreter.step_count = steps
            if unrolled_result is not None:
                del self.trace.launches[first_launch : first_launch + len(loop_launches)]
                return unrolled_result
        for variable, value in abstract_values.items():
            self.journal.write_variable(variable, value)
            if self._has_static_trip_count and getattr(value.payload, "is_runtime", False):
                self.interpreter.invalidate_variable(
                    variable, f"modified by the loop on line {loop.span.line}"
                )
        self._returns.paths, self.reachability_error = abstract_control
        return falls_through

    def _is_any_live_after(self, changed: Sequence[Variable], loop: LoopStatement) -> bool:
        """Return whether code after `loop` may read any of `changed`.

        If not, unrolling is useless.
        """
        function = self.frame.function
        if function is None:
            return bool(changed)
        loop_uses, function_uses = _count_identifiers(loop), _count_identifiers(function)
        for variable in changed:
            is_counter = loop.item_name is None and variable.name in loop.variables
            is_local = (
                self.frame.variables.get(variable.name) is variable
                and variable.name in function.locals
            )
            is_private = (
                is_local
                and loop_uses[variable.name] == function_uses[variable.name]
                and not self._jump_targets
            )
            if not (is_counter or is_private or variable.is_temporary):
                return True
        return False

    def _execute_iteration(
        self,
        loop: LoopStatement,
        scope: Scope,
        item: Lazy | None,
        breaks: JoinPoint,
        *,
        is_abstract: bool = False,
    ) -> bool:
        """Execute one iteration of `loop` for `item`; if `is_abstract`, the loop variables are
        unknown.
        """
        interpreter, continues = self.interpreter, JoinPoint(self.journal)
        body_scope = interpreter.create_scope(scope, "block")
        if loop.item_name and item:
            body_scope.variables[loop.item_name] = item.lvalue or Variable(
                loop.item_name, item, self.journal.advance_time()
            )
            self._execute_statements(loop.bindings, body_scope)
            for name in loop.variables if is_abstract else ():
                variable = interpreter.get_target_variable(body_scope, name)
                if not variable.value.is_volatile:
                    cause = RuntimeCause(f"a variable of the loop on line {loop.span.line}")
                    self.journal.write_variable(
                        variable,
                        copy_with_aliases(
                            interpreter.get_override_or_unknown(variable, cause), [item]
                        ),
                    )
        with self._use_jump_targets(breaks, continues):
            reaches_end = self._execute_statements(loop.body, body_scope)
        return self._join_paths(continues, reaches_end, loop.span) and self._execute_statements(
            loop.increment, scope
        )

    def _execute_abstract_loop(
        self, loop: LoopStatement, scope: Scope, iterable: Lazy | None
    ) -> tuple[bool, list[Variable]]:
        """Execute `loop` for an unknown trip count.

        Return whether the next statement is reachable, and the variables that the loop changes.
        """
        interpreter, outer_trace, line = self.interpreter, self.trace, loop.span.line
        condition_error, cause = (
            LayoutError(f"the loop on line {line} may have no iterations"),
            RuntimeCause(f"modified by the loop on line {line}"),
        )

        def run_iteration() -> None:
            # only the trace of the last pass is valid for every iteration
            self.trace = ExecutionTrace()
            if iterable is None:
                interpreter.evaluate_expression(loop.control_expression, scope)
            elif isinstance(iterable.payload, NativeObject):
                interpreter.mark_escaped(iterable.payload.callbacks)
            item = iterable and copy_with_aliases(Lazy.from_outcome(condition_error), [iterable])
            if iterable and getattr(iterable.payload, "yields_integers", False):
                item = make_unknown_integer(str(loop.item_name))
            self._execute_iteration(loop, scope, item, JoinPoint(self.journal), is_abstract=True)

        for name in loop.variables if iterable is None else ():
            interpreter.invalidate_variable(interpreter.get_target_variable(scope, name), cause)
        for name in collect_assigned_names(loop) if self.frame.function else ():
            is_local = name in getattr(self.frame.function, "locals", ())
            if (
                is_local
                and (variable := interpreter.get_target_variable(scope, name)).value is UNBOUND
            ):
                interpreter.invalidate_variable(variable, cause)  # avoids a second pass
        try:
            with self.enter_conditional(condition_error):
                changed = interpreter.run_to_fixed_point(run_iteration, cause)
            outer_trace.append_trace(self.trace)
            for record in self.trace.launches:
                if isinstance(record, CallSite):
                    record.is_in_uncounted_loop = True
        finally:
            self.trace = outer_trace
        alternatives = [lambda: self._execute_statements(loop.else_body, scope), lambda: True]
        checkpoint = self.journal.create_checkpoint()
        falls_through = (
            self.execute_alternatives(alternatives, condition_error, loop.span)
            if loop.else_body
            else True
        )
        return falls_through, [*changed, *self.journal.collect_writes(checkpoint)]

    def _try_unroll_loop(
        self, loop: LoopStatement, scope: Scope, iterable: Lazy | None
    ) -> bool | None:
        """Execute `loop` iteration by iteration, and return whether the next statement is
        reachable.

        Return None, with the state unchanged, if the iterations are unknown or exceed the step
        limit.
        """
        interpreter, start = self.interpreter, self.journal.create_checkpoint()
        join_points = [
            self._returns,
            *(target for targets in self._jump_targets for target in targets if target),
        ]
        saved_paths = [[*join_point.paths] for join_point in join_points]
        saved_state = self.trace, self._is_unrolling, interpreter.step_limit
        saved_error, step_count = self.reachability_error, interpreter.step_count
        self.trace, self._is_unrolling = ExecutionTrace(), True
        interpreter.step_limit = min(interpreter.step_limit, step_count + MAX_LOOP_STEP_COUNT)
        try:
            with self.enter_conditional(None):
                breaks = JoinPoint(self.journal)
                is_exhausted = all(
                    self._execute_iteration(loop, scope, item, breaks)
                    for item in self._iter_loop_items(loop, scope, iterable)
                )
                goes_on = self._join_paths(
                    breaks,
                    is_exhausted and self._execute_statements(loop.else_body, scope),
                    loop.span,
                )
                saved_state[0].launches += self.trace.launches
                return goes_on
        except (LayoutError, StepLimitExceeded) as error:
            self._has_static_trip_count = not needs_runtime_value(error)
            self.journal.restore_checkpoint(start)
            for join_point, paths in zip(join_points, saved_paths, strict=True):
                join_point.paths = paths
            self.reachability_error = saved_error
            return None
        finally:
            self.trace, self._is_unrolling, interpreter.step_limit = saved_state

    def _iter_loop_items(
        self, loop: LoopStatement, scope: Scope, iterable: Lazy | None
    ) -> Iterator[Lazy | None]:
        """Yield each item of `iterable` or, without one, None while the condition is true."""
        interpreter = self.interpreter
        if iterable is not None:
            yield from interpreter.iter_items(iterable)
            return
        if not loop.is_pretest:
            yield None
        while interpreter.is_true(interpreter.evaluate_expression(loop.control_expression, scope)):
            yield None
