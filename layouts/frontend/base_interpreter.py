"""Evaluation of the expressions that C++ and Python share. Each language is a subclass."""

from __future__ import annotations

import contextlib
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from layouts.atoms.atom import EXTENDED_SHAPES_MACRO
from layouts.core import limits
from layouts.core.context import Context
from layouts.core.errors import LayoutError, evaluate_each
from layouts.core.tensor import get_layout
from layouts.frontend.ast import (
    Assignment,
    CallExpression,
    Constant,
    Expression,
    FunctionDefinition,
    Identifier,
    MemberAccess,
    OperatorExpression,
    Statement,
    StructDefinition,
    TemplateDefinition,
    TemplateId,
    UnsupportedExpression,
    collect_identifiers,
    get_unqualified_name,
)
from layouts.frontend.cute.int_tuple_functions import make_tuple_value
from layouts.frontend.cute.library import LAYOUT_NAME_PATTERN, CuteLibrary, get_static_level
from layouts.frontend.interpreter.dynamic_integers import (
    ANY_INTEGER,
    ASSUMED_INTEGER,
    CUDA_INDEX_NAMES,
    INPUT_FUNCTION_PATTERN,
    INTEGER_MEMBERS_NOTE,
    evaluate_cuda_index,
    is_integral,
)
from layouts.frontend.interpreter.dynamic_layouts import (
    ACTIVE_PLACEHOLDER,
    make_placeholder,
    use_placeholder,
)
from layouts.frontend.interpreter.interpreter_state import (
    InterpreterState,
    StepLimitExceeded,
    to_layout_error,
)
from layouts.frontend.interpreter.lazy_values import (
    Lazy,
    Variable,
    get_mutable_variables,
    make_ready,
)
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    Definition,
    ExternalName,
    ItemSequence,
    KeywordArguments,
    OverloadSet,
    Scope,
    collect_references,
    copy_with_aliases,
)
from layouts.frontend.interpreter.statements import CallSite, LaunchOperands, StatementExecutor
from layouts.frontend.values import (
    SELECTED_THREAD_NOTE,
    RuntimeInputError,
    UnknownFunctionError,
    make_unknown_error,
)
from layouts.sheets.values import TypeInfo, Value, make_value


class BaseInterpreter(InterpreterState):
    """Expression evaluation, calls and external names, with hooks for each language's semantics."""

    def __init__(self, context: Context, overrides: Mapping[str, Expression]) -> None:
        super().__init__(context, overrides)
        self.library = CuteLibrary(self, EXTENDED_SHAPES_MACRO in overrides)
        self._member_cache: dict[tuple[ExternalName, TypeInfo], Lazy] = {}
        # the call stack, innermost last
        self.executors = [StatementExecutor(self, self.global_scope)]

    @abstractmethod
    def evaluate_literal(self, constant: Constant) -> Value: ...

    @abstractmethod
    def get_member(self, owner: Lazy, name: str, scope: Scope) -> Lazy:
        """Return the member `name` of `owner`, as accessed from `scope`."""

    @abstractmethod
    def dispatch_call(
        self, callee: Lazy, arguments: Sequence[Lazy], keywords: KeywordArguments, scope: Scope
    ) -> Lazy:
        """Call `callee`. If this raises `LayoutError`, the call is treated as uninterpreted."""

    @abstractmethod
    def apply_opaque_call(self, callee: Lazy, arguments: Sequence[Lazy]) -> None:
        """Apply the possible side effects of a call of `callee` that is not interpreted."""

    @abstractmethod
    def evaluate_operator(self, expression: OperatorExpression, scope: Scope) -> Lazy: ...

    @abstractmethod
    def evaluate_assignment(self, expression: Assignment, scope: Scope) -> Lazy: ...

    @abstractmethod
    def evaluate_definition(self, definition: Definition, scope: Scope) -> Lazy:
        """Return the function, lambda or class that `definition` creates in `scope`."""

    @abstractmethod
    def evaluate_operands(self, expressions: Sequence[Expression], scope: Scope) -> list[Lazy]:
        """Evaluate `expressions`, expanding those that are unpacked.

        If the number of results is unknown, raise `LayoutError` after evaluating all of them.
        """

    @abstractmethod
    def create_frame(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        arguments: Sequence[Lazy],
        keywords: KeywordArguments,
    ) -> Scope:
        """Return the scope of one call of `function`, with its parameters bound.

        A parameter with no argument and no default is an unknown that the user can supply.
        """

    @abstractmethod
    def invalidate_name(self, scope: Scope, name: str) -> None:
        """Invalidate the variable `name`, which an unsupported construct may modify."""

    def apply_operator(self, symbol: str, *operands: Lazy) -> Lazy:
        raise AssertionError(symbol)

    def set_member(self, owner: Lazy, name: str, value: Lazy) -> Lazy:
        raise AssertionError(name)

    def convert_to_type(self, declared_type: Lazy, value: Lazy) -> Lazy:
        """Return `value` converted to `declared_type`."""
        return value

    def apply_call_if_opaque(self, callee: Lazy, arguments: Sequence[Lazy]) -> None:
        """Treat the call of `callee` as uninterpreted, unless `callee` is a CuTe value.

        Calling a CuTe value modifies no argument. Recognizing one requires evaluation, which is
        skipped if no argument is mutable.
        """
        if callee.may_be_layout or not any(
            get_mutable_variables(argument.lvalue) or collect_references(argument)
            for argument in arguments
        ):
            return
        outcome = Lazy(partial(self.force_value, callee)).compute_outcome()
        if not isinstance(outcome, Value) or isinstance(outcome.payload, EAGER_TYPES):
            self.apply_opaque_call(callee, arguments)

    def evaluate_template_instance(self, expression: TemplateId, scope: Scope) -> Lazy:
        raise AssertionError(expression)

    @abstractmethod
    def apply_name_type(self, name: ExternalName, type_info: TypeInfo, value: Value) -> Value:
        """Return `value`, which was supplied for `name`, converted to the type of that name."""

    @abstractmethod
    def evaluate_external_name(self, name: ExternalName, type_info: TypeInfo) -> Value:
        """Return the library's value for `name`, whose declared type is `type_info`."""

    @abstractmethod
    def execute_function(self, executor: StatementExecutor, function: FunctionDefinition) -> Lazy:
        """Execute the body of `function`, and return the result as the caller receives it."""

    def evaluate_expression(self, expression: Expression, scope: Scope) -> Lazy:
        self.count_step()
        try:
            return self._dispatch_expression(expression, scope)
        except LayoutError as error:
            return Lazy.from_outcome(error.with_traceback(None))

    def _dispatch_expression(self, expression: Expression, scope: Scope) -> Lazy:
        match expression:
            case Identifier():
                return self.lookup_name(expression.text, scope)
            case Constant():
                if isinstance(integer := expression.value, int) and abs(integer) >> 64:
                    raise LayoutError(f"the integer literal {integer} exceeds 64 bits")
                return Lazy.from_outcome(self.evaluate_literal(expression))
            case MemberAccess():
                return self.get_member(
                    self.evaluate_expression(expression.owner, scope), expression.name, scope
                )
            case CallExpression():
                return self._evaluate_call(expression, scope)
            case OperatorExpression():
                return self.evaluate_operator(expression, scope)
            case TemplateId():
                return self.evaluate_template_instance(expression, scope)
            case Assignment():
                return self.evaluate_assignment(expression, scope)
            case FunctionDefinition() | StructDefinition() | TemplateDefinition():
                return self.evaluate_definition(expression, scope)
        assert isinstance(expression, UnsupportedExpression)
        return self._evaluate_unsupported(expression, scope)

    def lookup_name(self, name: str, scope: Scope) -> Lazy:
        """Return the value of `name` in `scope`, or an `ExternalName` if it is undefined."""
        if name in ("", "::"):
            return make_ready(self.global_scope if name else ExternalName(()))
        if variable := self.find_variable(scope, name):
            return self.read_variable(variable)
        return (
            self.overrides[name].resolve_declaration()
            if name in self.overrides
            and isinstance(self.overrides[name].resolve_declaration().payload, EAGER_TYPES)
            else make_ready(ExternalName((name,)))
        )

    def _evaluate_unsupported(self, expression: UnsupportedExpression, scope: Scope) -> Lazy:
        """Invalidate what the unsupported `expression` may modify, and return its error."""

        def evaluate_parts() -> None:
            self.apply_opaque_call(
                failure,
                [self.evaluate_expression(part, scope) for part in expression.subexpressions],
            )

        failure = Lazy.from_outcome(LayoutError(expression.reason))
        if expression.subexpressions:
            with self.executors[-1].enter_conditional(LayoutError(expression.reason)):
                self.run_to_fixed_point(evaluate_parts, self.current_cause)
        for name in expression.assigned_names:
            self.invalidate_name(scope, name)
        return failure

    def get_external_member(self, owner: Lazy, name: str) -> Lazy:
        """Return the member `name` of `owner`, which is a module, an unknown or a CuTe value."""
        payload = owner.payload
        if isinstance(payload, ExternalName) and payload.is_bare:
            if payload.path and str(payload) in self.overrides:
                return self.get_member(
                    self.overrides[str(payload)].resolve_declaration(), name, self.global_scope
                )
            is_value = not payload.is_unknown and (
                name in ("width", "is_integer", "is_float")
                or re.fullmatch(r"(cute\.)?_\d+", str(payload))
                or payload.path[-2:-1] == ("LayoutEnum",)
            )
            if not is_value:
                return copy_with_aliases(
                    make_ready(replace(payload, path=(*payload.path, name), derived_object=None)),
                    [owner],
                )
        member = copy_with_aliases(make_ready(ExternalName((name,), owner=owner)), [owner])
        member.may_be_layout &= name == "layout"
        return member

    def force_value(self, lazy: Lazy) -> Value:
        return self.force_raw(lazy)

    def force_callee(self, callee: Lazy) -> Value:
        """Force `callee`. For a method of an unknown object, report the object as the missing
        value.
        """
        name = callee.payload
        if isinstance(name, ExternalName) and name.is_unknown and str(name) not in self.overrides:
            if name.derived_object:
                raise UnknownFunctionError(f"{name} is not defined in this file")
            raise make_unknown_error(".".join(name.path[:-1] or name.path), name.cause)
        return self.force_value(callee)

    def force_all_raw(self, lazies: Sequence[Lazy]) -> list[Value]:
        return evaluate_each(lazies, self.force_raw)

    def compute_if_ready(self, thunk: Callable[[], Value], operands: Sequence[Lazy]) -> Lazy:
        """Return a `Lazy` for the cheap `thunk`, which runs immediately if all `operands` are
        ready.
        """
        lazy = Lazy(thunk)
        return lazy.compute_if(
            all(
                operand.is_ready and not isinstance(operand.payload, ExternalName | ItemSequence)
                for operand in operands
            )
        )

    def force_raw(self, lazy: Lazy) -> Value:
        """Return the value of `lazy`, even one that the library rejects, such as a float.

        External names are resolved, and an `ItemSequence` becomes a tuple.
        """
        value = lazy()
        while isinstance(name := value.payload, ExternalName):
            value = self._resolve_external_name(name, value.type)
        if isinstance(sequence := value.payload, ItemSequence):
            if sequence.kind in ("dict", "braces") or len(sequence.items) > limits.MAX_MODES:
                raise LayoutError(
                    f"cannot convert {sequence} of {len(sequence.items)} items to a CuTe tuple"
                )
            value = make_tuple_value(self.force_all(sequence.items))
            return value.with_name(sequence.name) if sequence.name else value
        return value

    def _resolve_external_name(self, name: ExternalName, type_info: TypeInfo) -> Value:
        """Resolve `name` to an override, a CUDA index, a library value or a placeholder."""
        if name.owner:  # a member may be known even if its owner is not
            if (name, type_info) not in self._member_cache:
                static_level = get_static_level(name.path[-1])
                self._member_cache[name, type_info] = Lazy(
                    partial(self.evaluate_external_name, name, type_info), static_level
                )
            return self._member_cache[name, type_info]()
        value_type = TypeInfo() if type_info.name in (ANY_INTEGER, ASSUMED_INTEGER) else type_info
        if name.is_bare and str(name) in self.overrides:
            value = self.apply_name_type(
                name, value_type, self.force_raw(self.overrides[str(name)].resolve_declaration())
            )
            return (
                value.with_notes(SELECTED_THREAD_NOTE)
                if name.path[0] in CUDA_INDEX_NAMES
                else value
            )
        if self.assumes_thread_zero and (index := evaluate_cuda_index(self, name)):
            return self.apply_name_type(name, type_info, index)
        if not (name.is_runtime and name.is_bare):
            with use_placeholder(0):  # template arguments are never run-time integers
                return self.evaluate_external_name(name, type_info)
        if not (ACTIVE_PLACEHOLDER.get() and is_integral(type_info)):
            raise make_unknown_error(str(name), name.cause, is_runtime=True)
        placeholder = make_placeholder().with_type(value_type)
        return (
            placeholder.with_notes(INTEGER_MEMBERS_NOTE)
            if type_info.name == ASSUMED_INTEGER
            else placeholder
        )

    def _evaluate_call(self, call: CallExpression, scope: Scope) -> Lazy:
        callee = self.evaluate_expression(call.function, scope)
        failure, arguments = None, list[Lazy]()
        try:
            arguments = self.evaluate_operands(call.arguments, scope)
        except LayoutError as error:
            failure = error
        keywords = [
            (key, self.evaluate_expression(argument, scope)) for key, argument in call.keywords
        ]
        if failure:
            return self._fail_call(callee, [argument for _, argument in keywords], failure)
        name = get_unqualified_name(call.function)
        if not INPUT_FUNCTION_PATTERN.fullmatch(name) or isinstance(callee.payload, OverloadSet):
            return self.call_function(callee, arguments, keywords, scope)
        self.is_reading_input = True
        try:
            input_error = RuntimeInputError(f"the return value of {name} is known only at run time")
            return self._fail_call(callee, arguments, input_error)
        finally:
            self.is_reading_input = False

    def call_function(
        self, callee: Lazy, arguments: Sequence[Lazy], keywords: KeywordArguments, scope: Scope
    ) -> Lazy:
        """Call `callee`. On `LayoutError`, treat the call as uninterpreted and return the error."""
        saved_span = self.current_span
        try:
            return self.dispatch_call(callee, arguments, keywords, scope)
        except LayoutError as error:
            self.current_span = saved_span
            return self._fail_call(
                callee, [*arguments, *(argument for _, argument in keywords)], error
            )

    def _fail_call(self, callee: Lazy, arguments: Sequence[Lazy], error: LayoutError) -> Lazy:
        """Apply the effects of an uninterpreted call of `callee`, and return `error`."""
        self.apply_opaque_call(callee, arguments)
        failure, payload = Lazy.from_outcome(error.with_traceback(None)), callee.payload
        identifiers = (
            (
                identifier
                for function in payload.functions
                for identifier in collect_identifiers(function)
            )
            if isinstance(payload, OverloadSet)
            else ()
        )
        failure.may_be_layout = any(map(LAYOUT_NAME_PATTERN.search, identifiers))
        return failure

    def evaluate_conditional(self, condition: Lazy, branches: Sequence[Callable[[], Lazy]]) -> Lazy:
        """Evaluate the first of `branches` if `condition` is true, and else the second.

        Only the selected branch has side effects. If `condition` is unknown, both are evaluated and
        merged.
        """
        values: list[Lazy] = []

        def evaluate_branch(branch: Callable[[], Lazy]) -> bool:
            values.append(branch())
            return True

        try:
            is_true = self.is_true(condition)
        except LayoutError as condition_error:
            self.executors[-1].execute_alternatives(
                [partial(evaluate_branch, branch) for branch in branches],
                condition_error,
                self.current_span,
            )
            return self.merge_branch_values(values, condition_error)
        selected = branches[not is_true]()
        notes = condition().result.notes
        if not notes or isinstance(selected.payload, (*EAGER_TYPES, ExternalName)):
            return selected
        return selected.transform_value(
            lambda value: value.inherit_notes([condition()])
        ).with_lvalue(selected.lvalue)

    def merge_branch_values(self, values: Sequence[Lazy], condition_error: LayoutError) -> Lazy:
        """Return the value of a conditional expression whose branches yield `values`."""
        return self.merge_values(values, lambda: self.make_undecided(values, condition_error))

    def resolve_parameter(
        self, frame: Scope, name: str, argument: Lazy | None, default: Lazy | None
    ) -> Lazy | None:
        """Return the value of the parameter `name`: its override, `argument` or `default`.

        An override takes precedence, except over a tensor or layout argument, which the caller may
        have sliced.
        """
        override = self.find_override(frame, name)
        if argument is None:
            return override() if override else default
        if override and not argument.may_be_layout and not get_layout(argument.payload):
            return override()
        if not override and isinstance(argument.payload, (*EAGER_TYPES, int)):
            return argument
        if isinstance(argument.payload, ExternalName) and argument.payload.is_bare and not override:
            return argument

        def compute_value() -> Value:
            try:
                value = self.force_raw(argument)
            except LayoutError as error:
                if override:
                    return override()()
                raise (
                    make_unknown_error(name) if isinstance(error, UnknownFunctionError) else error
                ) from None
            return override()() if override and not get_layout(value.payload) else value

        is_computed = argument.is_ready and not isinstance(argument.payload, ExternalName)
        lazy = copy_with_aliases(Lazy(compute_value), [argument])
        return lazy.compute_if(is_computed)

    @contextlib.contextmanager
    def enter_frame(self, frame: Scope) -> Iterator[StatementExecutor]:
        """Push and yield a new executor for `frame`, and restore `current_span` on exit."""
        saved_span = self.current_span
        self.executors.append(StatementExecutor(self, frame))
        try:
            yield self.executors[-1]
        finally:
            self.executors.pop()
            self.current_span = saved_span

    def create_nested_frame(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        arguments: Sequence[Lazy],
        keywords: KeywordArguments = (),
    ) -> Scope:
        """Return the frame for a call of `function` by interpreted code, one `depth` deeper.

        At depth 0, `create_frame` treats a missing variadic argument as unknown, not as empty.
        """
        self.depth += 1
        try:
            return self.create_frame(overload_set, function, arguments, keywords)
        finally:
            self.depth -= 1

    def execute_in_frame(self, body: Sequence[Statement], frame: Scope) -> StatementExecutor:
        """Execute `body` in `frame`, and return the executor, which holds the trace."""
        with self.enter_frame(frame) as executor:
            executor.execute_body(body)
        return executor

    def record_call(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        execute_callee: Callable[[], StatementExecutor],
        **fields: Any,
    ) -> None:
        """Add a `CallSite` for `function`, with the extra `fields`, to the current executor's
        trace.
        """
        caller = self.executors[-1]
        name = "".join(caller.frame.path[-1:])
        site = CallSite(
            function,
            execute_callee,
            self.current_span,
            name,
            caller.reachability_error,
            overload_set.template_arguments,
            **fields,
        )
        caller.trace.calls.append(site)
        if self.launch_graph and (
            site.launch or (not site.is_postponed and site.executor.trace.launches)
        ):
            caller.trace.launches.append(site)

    def run_function(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        frame: Scope,
        launch: LaunchOperands | None = None,
    ) -> Lazy:
        """Interpret one call of `function`, which the program defines, and return its result.

        If a limit is exceeded, the outermost call, or the root of the recursion, undoes its writes,
        invalidates what `function` may modify and raises `LayoutError`.
        """
        call_stack = [active.frame.function for active in self.executors]
        if function in call_stack:
            frame_index = len(call_stack) - call_stack[::-1].index(function) - 1
            errors = (active.reachability_error for active in self.executors[frame_index:])
            if condition_error := next(filter(None, errors), None):
                raise condition_error  # a recursion whose termination is unknown
        start, step_count = self.journal.create_checkpoint(), self.step_count
        try:
            with self.enter_call(), self.enter_frame(frame) as executor:
                result = self.execute_function(executor, function)
        except (StepLimitExceeded, RecursionError) as error:
            is_recursion_root = (
                function not in call_stack
                and [*getattr(error, "call_stack", ())].count(function) > 1
            )
            if self.depth and not is_recursion_root:
                raise
            self.journal.restore_checkpoint(start)
            # Refund half of the steps, so that other calls can be interpreted.
            self.step_count = (step_count + min(self.step_count, self.step_limit)) // 2
            self.invalidate_effects(overload_set, self.current_cause)
            raise to_layout_error(error) from None
        self.record_call(overload_set, function, lambda: executor, launch=launch)
        return result

    def make_limit_error(self, message: str) -> StepLimitExceeded:
        return StepLimitExceeded(message, [executor.frame.function for executor in self.executors])

    def run_with_unknown_arguments(self, overload_set: OverloadSet) -> None:
        message = "the argument comes from a caller that is not interpreted"
        for function in overload_set.functions:
            positional = [
                parameter
                for parameter in function.parameters
                if parameter.kind in ("positional", "variadic")
            ]
            without_defaults = (
                replace(overload_set, defaults={}) if overload_set.defaults else overload_set
            )
            argument_count = max(
                len(positional) - bool(overload_set.receiver and function.locals), 0
            )
            self.mark_escaped(overload_set.defaults.values())
            with self.enter_call():
                frame = self.create_frame(
                    without_defaults,
                    function,
                    [Lazy.from_outcome(LayoutError(message)) for _ in range(argument_count)],
                    (),
                )
                with self.enter_frame(frame) as executor:
                    self.mark_escaped([self.execute_function(executor, function)])

    def create_variable(self, value: Lazy, name: str = "") -> Variable:
        """Return a new variable that holds `value` and belongs to no scope."""
        return Variable(name, value, self.journal.advance_time())


def make_bool(is_true: bool, *sources: Value) -> Value:
    """Return `is_true` as a `bool` value that inherits the notes of `sources`."""
    return make_value(int(is_true)).with_type("bool").inherit_notes(sources)
