"""The state of an interpreted program, and its conservative update at unknown control flow.

The evaluator's invariant: code that is not interpreted invalidates everything that it could modify.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from layouts.core.context import Context
from layouts.core.errors import LayoutError, evaluate_each
from layouts.core.findings import Span
from layouts.core.int_tuple import get_leaves
from layouts.core.layout import Layout
from layouts.core.tensor import Tensor
from layouts.frontend.ast import DefinitionStatement, Expression, FunctionDefinition, Statement
from layouts.frontend.interpreter.dynamic_layouts import ACTIVE_PLACEHOLDER, make_placeholder
from layouts.frontend.interpreter.journal import JoinPoint, JournalCheckpoint, WriteJournal
from layouts.frontend.interpreter.lazy_values import (
    UNBOUND,
    Lazy,
    LazyDeclaration,
    Variable,
    VariablePart,
    get_mutable_variables,
    make_ready,
)
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    ExternalName,
    ItemSequence,
    OverloadSet,
    Scope,
    collect_references,
    copy_with_aliases,
)
from layouts.frontend.launch_graph import LaunchGraph
from layouts.frontend.values import RuntimeInputError
from layouts.sheets.values import Value, evaluate_sheet_node, format_dynamic, needs_runtime_value
from layouts.syntax.ast import Node

MAX_CALL_DEPTH = 40
MAX_STEP_COUNT = 200_000


class StepLimitExceeded(Exception):
    """The step limit or the nesting limit was exceeded; `call_stack` lists the active functions.

    This is not a `LayoutError`, so that no intermediate handler treats it as a local failure and
    continues.
    """

    def __init__(self, message: str, call_stack: Sequence[FunctionDefinition | None] = ()) -> None:
        super().__init__(message)
        self.call_stack = call_stack


class RuntimeCause(str):
    """The cause of an unknown that has no single value, because it varies at run time.

    A cause of type `str` is a limitation of the interpreter.
    """

    __slots__ = ()


def to_layout_error(error: Exception) -> LayoutError:
    """Convert a `StepLimitExceeded` or `RecursionError` to a `LayoutError`."""
    if isinstance(error, LayoutError):
        return error
    is_limit = isinstance(error, StepLimitExceeded)
    return LayoutError(
        str(error) if is_limit else "the code exceeds the interpreter's recursion limit"
    )


def _is_same_value(left: Lazy, right: Lazy) -> bool:
    """Return whether `left` and `right` are known to be equal, without evaluating either."""
    if left.original is right.original:
        return True
    if isinstance(left.payload, int | str | None):
        is_equal = type(left.payload) is type(right.payload) and left.payload == right.payload
        return (
            is_equal and left().type == right().type and left().result.notes == right().result.notes
        )
    return isinstance(left.payload, EAGER_TYPES) and left.payload is right.payload


def _collect_older_references(value: Lazy, time: int) -> frozenset[object]:
    """Return what is reachable from `value` and already existed at `time`.

    The search continues through newer objects and through the receivers of methods.
    """
    references, worklist = set[object](), [*collect_references(value)]
    for referent in worklist:
        nested: Iterable[Lazy] = ()
        if isinstance(referent, OverloadSet):
            references.add(referent.first_definition)
            nested = filter(None, [referent.receiver])
        elif getattr(referent, "created_time", 0) <= time:
            references.add(referent)
        elif isinstance(referent, Variable | Scope):
            nested = (
                variable.value
                for variable in (
                    referent.variables.values() if isinstance(referent, Scope) else [referent]
                )
            )
        worklist += {
            reference for lazy in nested for reference in collect_references(lazy)
        }.difference(worklist)
    return frozenset(references)


class InterpreterState(ABC):
    """Variables, escape analysis and state merging, shared by the interpreters of all languages.

    `overrides` replaces the variables, parameters and constants that have the given names. While
    `is_untrusted` is set, the variables that it selects are read as unknown.
    """

    separator: ClassVar[str]  # between the components of a qualified name
    has_templates: ClassVar[bool]
    is_coordinate_first: ClassVar[bool]  # the argument order of `slice` and `dice`

    def __init__(self, context: Context, overrides: Mapping[str, Expression]) -> None:
        self.context, self.journal, self.global_scope = context, WriteJournal(), Scope()
        self.overrides = {
            name.replace("::", "."): LazyDeclaration(
                partial(self._evaluate_override, name, expression)
            )
            for name, expression in overrides.items()
        }
        self.depth = self.step_count = 0
        self.step_limit = MAX_STEP_COUNT
        self.current_span = Span(None, 0)  # the statement that is being interpreted
        self.is_untrusted: Callable[[Variable], bool] | None = None
        self.assumes_thread_zero = self.is_reading_input = False
        # whether some statement may change the allocation size of a vector
        self.may_resize_vectors = False
        # an ordered set of assumptions about the whole program
        self.program_assumptions: dict[str, None] = {}
        # variable values implied by the enclosing undecided branches
        self.path_constraints: Mapping[str, str] = {}
        self.launch_graph: LaunchGraph | None = None  # set to record every launch
        self._escaping_functions: set[FunctionDefinition] = set()

    @abstractmethod
    def evaluate_expression(self, expression: Expression, scope: Scope) -> Lazy:
        """Apply the side effects of `expression`, and return its value.

        A `LayoutError` is stored in the result and is not raised.
        """

    @abstractmethod
    def force_value(self, lazy: Lazy) -> Value:
        """Return the value of `lazy` as the library takes it, resolving external names."""

    @abstractmethod
    def force_raw(self, lazy: Lazy) -> Value:
        """Return the value of `lazy`, even one that the library rejects, such as a float."""

    @abstractmethod
    def capture_snapshot(self, lazy: Lazy) -> Lazy:
        """Return `lazy` with its mutable contents fixed as they are now, to be forced later."""

    @abstractmethod
    def is_true(self, lazy: Lazy) -> bool:
        """Return the truth value of `lazy`, or raise `LayoutError` if it is unknown."""

    @abstractmethod
    def iter_items(self, lazy: Lazy) -> Iterator[Lazy]:
        """Iterate over the items of `lazy`, or raise `LayoutError` if they are unknown."""

    @abstractmethod
    def execute_definition(self, statement: DefinitionStatement, scope: Scope) -> Lazy:
        """Execute the definition `statement` in `scope`, and return the defined value."""

    @abstractmethod
    def declare_members(self, body: Sequence[Statement], scope: Scope) -> None:
        """Add the declarations in `body` to `scope`, deferring their evaluation."""

    @abstractmethod
    def find_variable(self, scope: Scope, name: str) -> Variable | None:
        """Return the variable that `name` refers to in `scope`, or None."""

    @abstractmethod
    def get_target_variable(self, scope: Scope, name: str) -> Variable:
        """Return the variable that an assignment to `name` in `scope` writes, creating it if
        needed.
        """

    @abstractmethod
    def run_with_unknown_arguments(self, overload_set: OverloadSet) -> None:
        """Interpret `overload_set` as uninterpreted code may call it: with any arguments."""

    @abstractmethod
    def invalidate_effects(self, overload_set: OverloadSet, cause: str) -> None:
        """Mark as volatile everything that `overload_set` could modify, without interpreting it."""

    def get_methods(self, instance: Scope) -> Iterable[OverloadSet]:
        """Return the methods that escape together with the object `instance`."""
        return ()

    def merge_variable_values(
        self, variable: Variable, values: Sequence[Lazy], condition_error: LayoutError, line: int
    ) -> Lazy:
        """Return the value of `variable` after paths that leave it with different `values`."""
        cause_type = (
            RuntimeCause
            if needs_runtime_value(condition_error)
            or isinstance(condition_error, RuntimeInputError)
            else str
        )
        return self.get_override_or_unknown(variable, cause_type(f"may be modified on line {line}"))

    def evaluate_node(self, node: Node) -> Value:
        """Evaluate the sheet expression `node` in this interpreter's context."""
        return evaluate_sheet_node(self.context, node)

    def get_assumptions(self, lazy: Lazy) -> list[str]:
        """Return the assumptions on which the condition `lazy` depends. It must have a value."""
        return (
            [] if isinstance(lazy.payload, EAGER_TYPES) else self.force_raw(lazy).result.assumptions
        )

    def force_all(self, lazies: Iterable[Lazy]) -> list[Value]:
        """Force each of `lazies`, reporting all missing values in one error."""
        return evaluate_each(lazies, self.force_value)

    def defer_call(self, function: Callable[..., Value], *operands: Lazy) -> Lazy:
        """Return a `Lazy` that calls `function` with the current `operands` when forced."""
        snapshots = [*map(self.capture_snapshot, operands)]
        return Lazy(lambda: function(*self.force_all(snapshots)))

    def attach_name(self, lazy: Lazy, name: str) -> Lazy:
        """Return `lazy` as the variable `name` holds it, so that exported sheets use that name."""
        payload = lazy.payload
        if isinstance(payload, ItemSequence):
            return lazy.transform_value(
                lambda value: value.with_payload(replace(payload, name=name))
            )
        if isinstance(payload, ExternalName) and not payload.is_bare:
            return copy_with_aliases(Lazy(lambda: self.force_value(lazy).with_name(name)), [lazy])
        return lazy.transform_value(lambda value: value.with_name(name))

    def _evaluate_override(self, name: str, expression: Expression) -> Lazy:
        with self.isolate_effects():
            return self.attach_name(
                self.capture_snapshot(self.evaluate_expression(expression, self.global_scope)), name
            )

    def find_override(self, scope: Scope, name: str) -> Callable[[], Lazy] | None:
        """Return a function that yields the user's override of `name` in `scope`, or None.

        An override matches `name` itself, or any suffix of its qualified name.
        """
        if not self.overrides:
            return None
        path = (*scope.path, name.removeprefix("self."))
        suffixes = (name, *(".".join(path[start:]) for start in range(len(path))))
        return next(
            (
                self.overrides[suffix].resolve_declaration
                for suffix in suffixes
                if suffix in self.overrides
            ),
            None,
        )

    def create_scope(self, parent: Scope, kind: str, name: str | None = None) -> Scope:
        """Return a new child scope of `parent`, with `name`, if given, appended to its path."""
        path = (*parent.path, name) if name else parent.path
        return Scope(path, parent, kind, self.journal.advance_time())  # type: ignore[arg-type]

    def bind_variable(
        self, scope: Scope, name: str, value: Lazy | None, *, is_constant: bool = False
    ) -> Variable:
        """Create the variable `name` in `scope`. If `value` is None, the user must supply it."""
        variable = Variable(
            name,
            UNBOUND,
            self.journal.advance_time(),
            is_constant,
            override=self.find_override(scope, name),
        )
        variable.value = value or self.get_override_or_unknown(variable)
        scope.variables[name] = variable
        return variable

    def get_override_or_unknown(self, variable: Variable, cause: str = "") -> Lazy:
        """Return the user's override of `variable`, or else an unknown value with `cause` as
        reason.
        """
        if variable.override:
            return (
                variable.converter(variable.override())
                if variable.converter
                else variable.override()
            )
        if not variable.name or variable.name.startswith("$"):
            return Lazy.from_outcome(LayoutError(f"a temporary value is unknown: {cause}"))
        is_runtime = isinstance(cause, RuntimeCause) or (variable.is_parameter and not cause)
        return make_ready(
            ExternalName((variable.name,), is_unknown=True, cause=cause, is_runtime=is_runtime)
        )

    def read_variable(self, variable: Variable) -> Lazy:
        """Log a read of `variable`, and return its value with `variable` as the lvalue."""
        self.journal.reads += get_mutable_variables(variable)
        value = (
            variable.value.resolve_declaration()
            if isinstance(variable.value, LazyDeclaration)
            else variable.value
        )
        is_exempt = isinstance(value.payload, (*EAGER_TYPES, ExternalName)) and not isinstance(
            value.payload, ItemSequence
        )
        if (
            self.is_untrusted
            and not variable.is_constant
            and not is_exempt
            and self.is_untrusted(variable)
        ):
            value = copy_with_aliases(
                self.get_override_or_unknown(
                    variable, "may be modified before the closure is called"
                ),
                [value],
            )
        return value.with_lvalue(variable)

    def assign_variable(self, variable: Variable, value: Lazy) -> None:
        """Store `value` in `variable`. If that is volatile or constant, `value` escapes instead."""
        if variable.value.is_volatile or variable.is_constant:
            self.mark_escaped([value])
        else:
            self.journal.write_variable(variable, value.with_lvalue(None))

    @property
    def current_cause(self) -> str:
        """The reason to report for a variable that the current statement invalidates."""
        if self.is_reading_input:
            return RuntimeCause(f"may be read from input on line {self.current_span.line}")
        return f"may be modified on line {self.current_span.line}"

    def invalidate_variable(
        self, lvalue: Variable, cause: str, aliases: Sequence[Lazy] = ()
    ) -> None:
        """Make the value of `lvalue` unknown.

        It may still alias its old value or any of `aliases`.
        """
        for variable in get_mutable_variables(lvalue):
            if not variable.value.is_volatile:
                self.journal.write_variable(
                    variable,
                    copy_with_aliases(
                        self.get_override_or_unknown(variable, cause), [variable.value, *aliases]
                    ),
                )

    def mark_volatile(self, lvalue: Variable, cause: str, value: Lazy | None = None) -> None:
        """Record that uninterpreted code may modify `lvalue` at any time from now on.

        Its old value escapes, and is replaced by `value` or, by default, by an unknown.
        """
        if isinstance(lvalue, VariablePart):
            for variable in lvalue.variables:
                self.mark_volatile(variable, cause)
        elif not lvalue.value.is_volatile:
            old_value = lvalue.value
            if not lvalue.is_constant:
                volatile_value = copy_with_aliases(
                    value or self.get_override_or_unknown(lvalue, cause), [old_value]
                )
                volatile_value.is_volatile = True
                self.journal.write_variable(lvalue, volatile_value)
            self.mark_escaped([old_value], cause)

    def mark_escaped(self, values: Iterable[Lazy], cause: str | None = None) -> None:
        """Record that uninterpreted code has received `values` and may retain them."""
        cause = cause or self.current_cause
        for referent in frozenset[object]().union(*map(collect_references, values)):
            if isinstance(referent, Variable):
                self.mark_volatile(referent, cause)
            elif isinstance(referent, OverloadSet):
                self._mark_function_escaped(referent, cause)
            elif (
                isinstance(referent, Scope) and not self.get_escape_flag(referent).value.is_volatile
            ):
                self.mark_volatile(self.get_escape_flag(referent), cause, make_ready(cause))
                for variable in [*referent.variables.values()]:
                    if variable.name != "$assumed":
                        self.mark_volatile(variable, cause)
                for method in self.get_methods(referent):
                    self._mark_function_escaped(method, cause)

    def get_escape_flag(self, instance: Scope) -> Variable:
        """Return the hidden variable that becomes bound when the object `instance` escapes.

        While it is unbound, `instance` has only the attributes that interpreted code has set.
        """
        return instance.variables.setdefault(
            "$open", Variable("$open", UNBOUND, instance.created_time)
        )

    def _mark_function_escaped(self, overload_set: OverloadSet, cause: str) -> None:
        """Interpret `overload_set` with all variables unknown, and mark those it writes as
        volatile.
        """
        if self._escaping_functions.issuperset(overload_set.functions):
            return
        checkpoint, saved_filter, saved_span = (
            self.journal.create_checkpoint(),
            self.is_untrusted,
            self.current_span,
        )
        self._escaping_functions.update(overload_set.functions)
        self.is_untrusted = lambda variable: variable.created_time <= checkpoint.time
        try:
            try:
                self.run_with_unknown_arguments(overload_set)
            except (StepLimitExceeded, RecursionError, LayoutError):
                self.invalidate_effects(overload_set, cause)
            writes = self.journal.collect_writes(checkpoint)
            for variable, values in writes.items():
                self.mark_escaped([*values, variable.value], cause)
            for variable in writes:
                self.mark_volatile(variable, cause)
        finally:
            self.is_untrusted, self.current_span = saved_filter, saved_span
            self._escaping_functions.difference_update(overload_set.functions)

    def merge_values(self, values: Sequence[Lazy], make_fallback: Callable[[], Lazy]) -> Lazy:
        """Return the first volatile one of `values`, or their common value if all are the same.

        Otherwise return the result of `make_fallback`, which may alias any of `values`.
        """
        volatile_value = next((value for value in values if value.is_volatile), None)
        if volatile_value:
            return volatile_value
        if all(_is_same_value(values[0], value) for value in values[1:]):
            return values[0]
        return copy_with_aliases(make_fallback(), values)

    def make_undecided(self, values: Sequence[Lazy], condition_error: LayoutError) -> Lazy:
        """Return a value that is one of `values`, and that fails with `condition_error` when
        forced.

        If a run-time integer selects among them, they may still share one dynamic layout, which the
        trial values then hold.
        """

        def compute_trial() -> Value:
            if not ACTIVE_PLACEHOLDER.get():
                raise condition_error
            first, *remaining = candidates = self.force_all(snapshots)
            if all(isinstance(candidate.payload, int) for candidate in candidates):
                return make_placeholder().inherit_notes(candidates)
            elements = get_leaves((*(candidate.payload for candidate in candidates),))
            if any(
                format_dynamic(candidate.payload) != format_dynamic(first.payload)
                for candidate in remaining
            ) or not all(isinstance(element, Tensor | Layout | int | None) for element in elements):
                raise condition_error
            return first.inherit_notes(remaining)

        if not needs_runtime_value(condition_error) or any(
            isinstance(value.payload, EAGER_TYPES) for value in values
        ):
            return Lazy.from_outcome(condition_error)
        snapshots = [*map(self.capture_snapshot, values)]
        return Lazy(compute_trial)

    def merge_paths(self, join_point: JoinPoint, condition_error: LayoutError, line: int) -> None:
        """Set each written variable to the value that holds on every path into `join_point`."""
        escaped_values: list[Lazy] = []
        for variable, values in [*join_point.iter_incoming_values()]:
            # On a path where a local name is unbound, Python would raise an error at its use.
            bound_values = (
                values
                if "." in variable.name or variable.name == "$open"
                else [incoming for incoming in values if incoming is not UNBOUND]
            )
            value = self.merge_values(
                bound_values or values,
                partial(self.merge_variable_values, variable, bound_values, condition_error, line),
            )
            escaped_values += values if value.is_volatile else ()
            if value is not variable.value:
                self.journal.write_variable(variable, value)
        self.mark_escaped(escaped_values)

    def is_fully_unknown(self, value: Lazy) -> bool:
        """Return whether `value` is an already computed error, or an unknown with no override."""
        if value is UNBOUND or not value.is_ready:
            return False
        if isinstance(payload := value.payload, ExternalName):
            return payload.is_unknown and payload.is_bare and payload.path[0] not in self.overrides
        return isinstance(value.compute_outcome(), LayoutError)

    def run_to_fixed_point(self, run_iteration: Callable[[], object], cause: str) -> list[Variable]:
        """Model any number of calls of `run_iteration`, and return the variables that it changes.

        Those variables are invalidated with `cause`, until a pass changes nothing further.
        """
        changed: dict[Variable, frozenset[object]] = {}
        start_time = self.journal.time

        while True:
            checkpoint = self.journal.create_checkpoint()
            run_iteration()
            writes = {
                variable: [*old_values, variable.value]
                for variable, old_values in self.journal.collect_writes(checkpoint).items()
            }
            self.journal.restore_checkpoint(checkpoint)
            has_converged = True
            for variable, values in writes.items():
                # created by a previous pass, and reachable only through unknown values
                if variable.created_time > start_time:
                    self.invalidate_variable(variable, cause, values)
                elif any(value.is_volatile for value in values):
                    has_converged &= variable.value.is_volatile
                    self.journal.write_variable(
                        variable, next(value for value in values if value.is_volatile)
                    )
                    changed[variable] = frozenset()
                elif not all(_is_same_value(values[0], value) for value in values[1:]):
                    is_unused = variable.is_temporary and variable.value is UNBOUND
                    if is_unused or (
                        self.is_fully_unknown(variable.value) and not variable.override
                    ):
                        changed.setdefault(
                            variable, _collect_older_references(variable.value, start_time)
                        )
                    self.invalidate_variable(variable, cause, values)
                    references = _collect_older_references(variable.value, start_time)
                    has_converged &= changed.get(variable) == references
                    changed[variable] = references
            if has_converged:
                return [*changed]

    def invalidate_writes(self, checkpoint: JournalCheckpoint, cause: str) -> None:
        """Invalidate each variable written since `checkpoint`, for code that may stop anywhere."""
        for variable, values in self.journal.collect_writes(checkpoint).items():
            if volatile_value := next((value for value in values if value.is_volatile), None):
                self.journal.write_variable(variable, volatile_value)
            self.invalidate_variable(variable, cause, values)

    @contextlib.contextmanager
    def isolate_effects(self) -> Iterator[None]:
        """Run the block with every variable trusted, and undo its writes on exit.

        This is for a declaration or a type, whose value does not depend on when it is evaluated.
        """
        saved_state, self.is_untrusted = (self.is_untrusted, self.current_span), None
        try:
            with self.journal.isolate_writes():
                yield
        finally:
            self.is_untrusted, self.current_span = saved_state

    @contextlib.contextmanager
    def enter_call(self) -> Iterator[None]:
        """Increment `depth` within the block; raise `StepLimitExceeded` past `MAX_CALL_DEPTH`."""
        self.depth += 1
        try:
            if self.depth > MAX_CALL_DEPTH:
                raise self.make_limit_error(
                    f"call or template nesting exceeds the depth limit of {MAX_CALL_DEPTH}"
                )
            yield
        finally:
            self.depth -= 1

    @abstractmethod
    def make_limit_error(self, message: str) -> StepLimitExceeded:
        """Return the error for an exceeded limit, with `message` and the current call stack."""

    def count_step(self) -> None:
        """Count one evaluation step, and raise `StepLimitExceeded` past `step_limit`."""
        self.step_count += 1
        if self.step_count > self.step_limit:
            raise self.make_limit_error(f"evaluation exceeds the limit of {MAX_STEP_COUNT:,} steps")
