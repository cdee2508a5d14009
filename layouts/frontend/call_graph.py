"""Traversal of a whole program that lists each function and struct with its actual arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from layouts.core.errors import LayoutError
from layouts.core.findings import Span
from layouts.core.result import Note, make_info, make_warning
from layouts.frontend.ast import (
    DefinitionStatement,
    FunctionDefinition,
    Identifier,
    NamespaceDefinition,
    ParsedProgram,
    SimpleStatement,
    Statement,
    StructDefinition,
    TemplateDefinition,
    collect_identifiers,
)
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp import struct_templates
from layouts.frontend.cpp.custom_atoms import define_specialized_atom
from layouts.frontend.cpp.name_lookup import resolve_if_deferred
from layouts.frontend.cpp.template_deduction import expand_packs
from layouts.frontend.cpp.traits_specializations import is_traits_template
from layouts.frontend.cpp.type_system import force_type
from layouts.frontend.entry_collector import EntryCollector, InstantiationContext
from layouts.frontend.interpreter.interpreter_state import StepLimitExceeded, to_layout_error
from layouts.frontend.interpreter.lazy_values import Lazy, make_ready
from layouts.frontend.interpreter.scopes import OverloadSet, Scope
from layouts.frontend.interpreter.statements import (
    CallSite,
    ExecutedStatement,
    StatementExecutor,
    UnevaluatedLaunch,
)
from layouts.frontend.python import objects
from layouts.sheets.values import Value

_EVALUATION_ERRORS = (StepLimitExceeded, RecursionError, LayoutError)
# For each function, its first call at each source span.
type _CallSites = dict[FunctionDefinition, dict[Span, tuple[CallSite, InstantiationContext]]]


class TemplateUse(NamedTuple):
    """A statement that instantiates a struct template; `scope` is the instance."""

    scope: Scope
    span: Span
    caller: str


def _make_missing_arguments_error(name: str) -> LayoutError:
    return LayoutError(f"the arguments of {name} are unknown; pass them with --instance")


def _make_failed_statement(
    name: str, span: Span, scope: Scope, error: Exception
) -> ExecutedStatement:
    """Return a layout definition called `name` whose value is `error`, so that a scan lists it."""
    statement = DefinitionStatement(name, Identifier("Layout"), span)
    return ExecutedStatement(statement, scope, Lazy.from_outcome(to_layout_error(error)))


def _iter_named_calls(executor: StatementExecutor) -> Iterator[CallSite]:
    """Yield the calls of named functions in the trace of `executor`, including those in lambdas."""
    for site in executor.trace.calls:
        yield from [site] if site.function.name else _iter_named_calls(site.executor)


class CallGraphWalker:
    """Selects one call or instantiation of each function and struct, and collects its entries.

    A function that is never called is interpreted in isolation, so that it does not affect the
    others.
    """

    def __init__(
        self, program: ParsedProgram, interpreter: BaseInterpreter, *, is_script: bool
    ) -> None:
        self.program, self.interpreter, self.is_script = program, interpreter, is_script
        self.collector = EntryCollector(interpreter, program.file)
        # the function name or line number whose call the user selected
        self.selected_caller: str | None = None
        # the selected instance: a struct, or an object of a class
        self.selected_structs: dict[StructDefinition, Scope] = {}
        # the lines that call or instantiate each name, if there are several
        self.use_lines: dict[str, list[int]] = {}
        self._functions: dict[FunctionDefinition, tuple[OverloadSet, InstantiationContext]] = {}
        self._executions: dict[
            FunctionDefinition, tuple[StatementExecutor, InstantiationContext] | None
        ] = {}
        self._call_sites: _CallSites = {}
        self._nested_call_sites: _CallSites = {}
        self._call_variants: dict[CallSite, list[CallSite]] = {}
        # the selected functions and those with no caller, except any outside the instance
        self.entry_executors: dict[FunctionDefinition, StatementExecutor] = {}
        # if set, code that the instance does not reach is marked as unreachable
        self.has_instance = False
        self._callers: dict[str, list[FunctionDefinition]] = {}
        self._call_lines: set[int] = set()
        self._pending_templates: list[
            tuple[OverloadSet, StructDefinition, InstantiationContext]
        ] = []
        # the definitions that may instantiate a struct
        self._definitions: list[tuple[ExecutedStatement, InstantiationContext]] = []

    def declare_globals(self) -> None:
        """Execute or declare the top-level statements, so that an instance can be selected."""
        if self.is_script:
            self.interpreter.executors[0].execute_body(self.program.statements)
        else:
            self.interpreter.declare_members(self.program.statements, self.interpreter.global_scope)

    def select_call(self, executor: StatementExecutor) -> None:
        """Select the call that `executor` interpreted as the instance."""
        assert executor.frame.function is not None
        self.entry_executors[executor.frame.function] = executor
        has_all_arguments = not any(
            parameter.name not in executor.frame.variables
            or getattr(executor.frame.variables[parameter.name].value.payload, "is_unknown", False)
            for parameter in executor.frame.function.template_parameters
        )
        self._register_execution(
            executor.frame.function,
            executor,
            InstantiationContext(
                (),
                True,
                None
                if has_all_arguments
                else _make_missing_arguments_error(executor.frame.path[-1]),
            ),
        )

    def select_without_arguments(self, overload_set: OverloadSet) -> None:
        """Select every function of `overload_set` as the instance, with unknown arguments."""
        for function in overload_set.functions:
            self.select_call(self._execute_in_isolation(overload_set, function, None))

    def list_selected(self) -> None:
        """Collect entries for the members of the selected structs only."""
        for struct, scope in self.selected_structs.items():
            self._list_members(struct.body, scope, InstantiationContext(is_selected=True))

    def list_all(self) -> None:
        """Collect entries for the whole file, and for the code in other files that it reaches."""
        top_level = self.interpreter.executors[0]
        self._record_calls(top_level, InstantiationContext(), self._call_sites)
        self._list_trace(top_level, InstantiationContext())
        if not self.is_script:
            self._list_members(
                self.program.statements, self.interpreter.global_scope, InstantiationContext()
            )
        listed: set[FunctionDefinition] = set()
        while (
            unlisted := [candidate for candidate in self._functions if candidate not in listed]
        ) or self._pending_templates:
            if not unlisted:
                # The last template is first, because it may supply the arguments of earlier ones.
                self._list_template(*self._pending_templates.pop())
            listed.update(unlisted)
            local_functions = [
                candidate for candidate in unlisted if candidate.span.file == self.program.file
            ]
            for function in (candidate for candidate in local_functions if candidate.name):
                for identifier in collect_identifiers(function):
                    self._callers.setdefault(identifier, []).append(function)
            for execution in filter(None, map(self._resolve_execution, local_functions)):
                self._list_trace(*execution)
        executions = [
            (function, execution)
            for function, execution in self._executions.items()
            if execution and self.interpreter.has_templates
        ]
        for function, (executor, instantiation) in executions:
            if function.span.file == self.program.file:
                self._list_external_calls(executor)
            else:  # the selected instance, which is in another file
                self._list_external_function(executor, instantiation)
        is_line = (
            self.selected_caller
            and self.selected_caller.isdigit()
            and not self.interpreter.launch_graph
        )
        if is_line and int(str(self.selected_caller)) not in self._call_lines:
            raise LayoutError(f"line {self.selected_caller} calls none of this file's functions")

    def _add_statement(
        self, executed: ExecutedStatement, instantiation: InstantiationContext
    ) -> None:
        self.collector.add_statement(executed, instantiation)
        if isinstance(executed.statement, DefinitionStatement) and self.interpreter.has_templates:
            self._definitions.append((executed, instantiation))

    def _list_trace(self, executor: StatementExecutor, instantiation: InstantiationContext) -> None:
        """Collect entries for the statements, classes and definitions that `executor` traced."""
        for executed in executor.trace.statements:
            self._add_statement(executed, instantiation)
        if (
            executor.unconditional_raise
            and not instantiation.assumption_error
            and executor.frame.function is None
        ):
            self.collector.add_statement(
                ExecutedStatement(
                    replace(
                        executor.unconditional_raise, kind="assert", text="no exception is raised"
                    ),
                    executor.frame,
                    make_ready(0),
                ),
                instantiation,
            )
        self._list_members(executor.trace.namespaces, executor.frame, instantiation)
        self._list_external_structs(executor.trace.statements if instantiation.is_selected else ())
        for class_body in executor.trace.class_bodies:
            self._list_trace(
                class_body,
                replace(
                    instantiation, is_selected=class_body.frame.struct in self.selected_structs
                ),
            )
        for overload_set, definition in executor.trace.definitions:
            self._list_definition(overload_set, definition, instantiation)

    def _list_members(
        self, body: Sequence[Statement], scope: Scope, instantiation: InstantiationContext
    ) -> None:
        """Collect entries for what the namespace or struct `body` declares in `scope`."""
        for statement in body:
            if isinstance(statement, NamespaceDefinition):
                variable = scope.variables.get(statement.name)
                if variable and isinstance(namespace := variable.value.payload, Scope):
                    self._list_members(statement.body, namespace, instantiation)
            elif (
                isinstance(statement, DefinitionStatement | SimpleStatement)
                and statement in scope.members
            ):
                value = scope.members[statement]
                if not isinstance(
                    statement.value, FunctionDefinition | StructDefinition | TemplateDefinition
                ):
                    self._add_statement(ExecutedStatement(statement, scope, value), instantiation)
                elif (
                    isinstance(overload_set := resolve_if_deferred(value).payload, OverloadSet)
                    and statement.value in overload_set.definition_scopes
                    and statement.value not in overload_set.forward_declarations
                ):
                    self._list_definition(overload_set, statement.value, instantiation)

    def _list_definition(
        self, overload_set: OverloadSet, definition: object, instantiation: InstantiationContext
    ) -> None:
        """List the members of the struct `definition`, or queue a function or template."""
        if is_traits_template(overload_set) and (
            atom_statement := define_specialized_atom(self.interpreter, overload_set, definition)
        ):
            self._add_statement(atom_statement, instantiation)
        if isinstance(definition, FunctionDefinition):
            self._functions.setdefault(definition, (overload_set, instantiation))
        elif isinstance(definition, StructDefinition) and (
            scope := self.selected_structs.get(definition)
        ):
            self._list_members(definition.body, scope, InstantiationContext(is_selected=True))
        elif isinstance(definition, StructDefinition) and definition.span.file == self.program.file:
            if definition.template_parameters:
                # listed once its uses are known
                self._pending_templates.append((overload_set, definition, instantiation))
            else:
                is_unconditional = (
                    definition.specialization_arguments is None and not definition.constraints
                )
                struct_scope = (
                    struct_templates.instantiate_template(
                        self.interpreter, overload_set, ()
                    ).payload
                    if is_unconditional
                    else struct_templates.instantiate_without_arguments(
                        self.interpreter, overload_set, definition
                    )
                )
                assert isinstance(struct_scope, Scope)
                self._list_members(
                    definition.body, struct_scope, replace(instantiation, is_selected=False)
                )

    def _list_template(
        self,
        overload_set: OverloadSet,
        struct: StructDefinition,
        instantiation: InstantiationContext,
    ) -> None:
        """List `struct` with the arguments of a use in the file, if one has only known arguments.

        Otherwise list it without arguments.
        """
        candidates = [
            candidate
            for candidate in self._definitions
            if struct.name in collect_identifiers(candidate[0].statement)
            and not candidate[1].assumption_error
        ]
        uses = {
            use: use_instantiation
            for executed, use_instantiation in candidates
            if (use := self._find_template_use(executed)) and use.scope.struct is struct
        }
        if not uses:
            scope = struct_templates.instantiate_without_arguments(
                self.interpreter, overload_set, struct
            )
            self._list_members(
                struct.body,
                scope,
                InstantiationContext(
                    instantiation.notes,
                    False,
                    _make_missing_arguments_error(struct.name),
                    self.has_instance,
                ),
            )
            return
        use, notes = self._select_site(struct.name, [*uses], "instantiated")
        default_note = make_info(f"showing {struct.name} as instantiated on line {use.span.line}")
        self._list_members(
            struct.body,
            use.scope,
            InstantiationContext((*uses[use].notes, *(notes or [default_note]))),
        )

    def _find_template_use(self, executed: ExecutedStatement) -> TemplateUse | None:
        """Return the struct instance that `executed` defines, or None unless all its arguments are
        known.
        """
        with contextlib.suppress(*_EVALUATION_ERRORS):
            self.interpreter.step_count = 0
            scope = resolve_if_deferred(executed.value).payload
            scope = scope.parent if isinstance(scope, Scope) and scope.is_object else scope
            if isinstance(scope, Scope) and scope.struct:
                for argument in expand_packs(scope.template_arguments):
                    force_type(self.interpreter, argument)
                return TemplateUse(
                    scope, executed.statement.span, "".join(executed.scope.path[-1:])
                )
        return None

    def _list_external_structs(self, statements: Sequence[ExecutedStatement]) -> None:
        """List the other files' struct templates that the selected instance's `statements` use."""
        for use in filter(
            None, map(self._find_template_use, statements if self.interpreter.has_templates else ())
        ):
            struct = use.scope.struct
            if (
                struct
                and struct.template_parameters
                and struct.span.file not in (self.program.file, "<built in>")
                and struct not in self.selected_structs
            ):
                self.selected_structs[struct] = use.scope
                self._list_members(struct.body, use.scope, InstantiationContext(is_selected=True))

    def _register_execution(
        self,
        function: FunctionDefinition,
        executor: StatementExecutor,
        instantiation: InstantiationContext,
    ) -> None:
        """Make `executor` the listed execution of `function`, and record its calls."""
        self._executions[function] = executor, instantiation
        self._record_calls(executor, replace(instantiation, is_selected=False), self._call_sites)

    def _record_calls(
        self, executor: StatementExecutor, instantiation: InstantiationContext, sites: _CallSites
    ) -> None:
        """Add the calls in the trace of `executor` to `sites`, recursively.

        A call made by a lambda, or by a function of another file, is attributed to its caller.
        Calls made by the file's own named functions go to `_nested_call_sites`.
        """
        for site in executor.trace.calls:
            function = site.function
            call_instantiation = replace(
                instantiation,
                assumption_error=instantiation.assumption_error or site.reachability_error,
            )
            first_site, first_instantiation = sites.setdefault(function, {}).setdefault(
                site.span, (site, call_instantiation)
            )
            if first_instantiation.assumption_error and call_instantiation.assumption_error:
                self._call_variants.setdefault(first_site, []).append(site)
            is_listed_separately = function.name and function.span.file == self.program.file
            if not site.is_postponed:
                self._record_calls(
                    site.executor,
                    call_instantiation,
                    self._nested_call_sites if is_listed_separately else sites,
                )

    def _describe_call_variants(self, site: CallSite) -> list[Note]:
        """Return a warning if `site` is expanded several times with different template arguments.

        A macro such as `BOOL_SWITCH` does that.
        """
        variants, names = (
            self._call_variants.get(site, ()),
            [parameter.name for parameter in site.function.template_parameters],
        )
        rows = (
            [
                Lazy(partial(self.interpreter.force_raw, argument)).compute_outcome()
                for argument in variant.template_arguments
            ]
            for variant in variants
        )
        columns = zip(names, *rows, strict=False)
        assignments = [
            f"{name}={values[0].payload}"
            for name, *values in columns
            if all(isinstance(value, Value) and isinstance(value.payload, int) for value in values)
            and len({value.payload for value in values}) > 1
            and not self.interpreter.find_override(site.executor.frame, name)
        ]
        text = (
            f"line {site.span.line} instantiates {site.function.name} several times; "
            f"showing {', '.join(assignments)}; select another instance with --set"
        )
        return [make_warning(text)] if assignments else []

    def _list_external_calls(self, executor: StatementExecutor) -> None:
        """List the kernels of other files that `executor` launches.

        If it builds no layout itself, list every function that it calls in other files.
        """
        is_wrapper = not any(executed.value.may_be_layout for executed in executor.trace.statements)
        for site in _iter_named_calls(executor):
            function = site.function
            is_new = function.span.file not in (self.program.file, "<built in>")
            is_new &= function in self._functions and function not in self._executions
            if (
                is_new
                and (site.launch or is_wrapper)
                and (execution := self._resolve_execution(function))
            ):
                self._list_external_function(*execution)

    def _list_external_function(
        self, executor: StatementExecutor, instantiation: InstantiationContext
    ) -> None:
        """List a function of another file if it builds a layout, and then its external calls."""
        if any(executed.value.may_be_layout for executed in executor.trace.statements):
            self._list_trace(executor, replace(instantiation, is_external_callee=True))
        self._list_external_calls(executor)

    def _resolve_execution(
        self, function: FunctionDefinition
    ) -> tuple[StatementExecutor, InstantiationContext] | None:
        """Return the execution with which `function` is listed, or None if it has none.

        That is a call or a launch in the file if there is one, and else an execution in isolation.
        """
        if function in self._executions:
            return self._executions[function]
        self._executions[function] = None  # terminates a cycle in the call graph
        overload_set, enclosing = self._functions[function]
        definition_scope = overload_set.definition_scopes[function]
        is_called_implicitly = (
            function.name.startswith(("__", "operator")) and definition_scope.path
        )
        for caller in [
            *self._callers.get(function.name, ()),
            *(self._callers.get(definition_scope.path[-1], ()) if is_called_implicitly else ()),
        ]:
            self._resolve_execution(caller)
        candidates = [
            *(self._call_sites.get(function) or self._nested_call_sites.get(function, {})).values()
        ]
        instance = self._find_enclosing_instance(definition_scope)
        candidates = [
            candidate
            for candidate in candidates
            if instance is None or instance in self._get_receivers(candidate[0].executor)
        ]
        candidates = [
            candidate for candidate in candidates if not candidate[1].is_unreachable
        ] or candidates
        if candidates:
            site, notes = self._select_site(
                function.name or "the lambda",
                [candidate_site for candidate_site, _ in candidates],
                "called",
            )
            instantiation = next(
                candidate_instantiation
                for candidate_site, candidate_instantiation in candidates
                if candidate_site is site
            )
            is_selected = enclosing.is_selected or instance is not None
            try:
                notes = (*instantiation.notes, *notes, *self._describe_call_variants(site))
                instantiation = replace(instantiation, notes=notes, is_selected=is_selected)
                self._register_execution(function, site.executor, instantiation)
            except _EVALUATION_ERRORS as error:  # raised by a postponed call
                self.collector.add_statement(
                    _make_failed_statement(function.name, function.span, definition_scope, error),
                    replace(instantiation, is_external_callee=True),
                )
            return self._executions[function]
        self.interpreter.step_count = 0
        try:
            executor = self._execute_in_isolation(overload_set, function, instance)
        except _EVALUATION_ERRORS as error:
            self.collector.add_statement(
                _make_failed_statement(function.name, function.span, definition_scope, error),
                enclosing,
            )
            return None
        needs_no_arguments = not (
            function.template_parameters or function.parameters[bool(instance) :]
        )
        is_outside_instance = self.has_instance and instance is None and not enclosing.is_selected
        if not is_outside_instance:
            self.entry_executors[function] = executor
        self._register_execution(
            function,
            executor,
            replace(
                enclosing,
                assumption_error=enclosing.assumption_error
                if needs_no_arguments
                else _make_missing_arguments_error(function.name or "the lambda"),
                is_unreachable=is_outside_instance,
            ),
        )
        return self._executions[function]

    def _find_enclosing_instance(self, definition_scope: Scope) -> Scope | None:
        """Return the selected instance of the struct that encloses `definition_scope`, or None."""
        struct = next(
            (scope.struct for scope in definition_scope.iter_enclosing() if scope.kind != "block"),
            None,
        )
        return self.selected_structs.get(struct) if struct else None

    def _get_receivers(self, executor: StatementExecutor) -> list[object]:
        """Return the structs and objects on which the method that `executor` ran may have been
        called.
        """
        first_parameter = next(iter(executor.frame.variables.values()), None)
        struct_scopes = [scope for scope in executor.frame.iter_enclosing() if scope.struct]
        is_static = not self.interpreter.has_templates and not isinstance(
            first_parameter and first_parameter.value.payload, Scope
        )
        return [
            *struct_scopes,
            first_parameter and first_parameter.value.payload,
            *(self.selected_structs.values() if is_static else ()),
        ]

    def _execute_in_isolation(
        self, overload_set: OverloadSet, function: FunctionDefinition, instance: Scope | None
    ) -> StatementExecutor:
        """Interpret `function` with unknown arguments, undo its writes, and return its executor."""
        interpreter, definition_scope = self.interpreter, overload_set.definition_scopes[function]
        is_closure = any(scope.function for scope in definition_scope.iter_enclosing())
        with interpreter.journal.isolate_writes():
            if not interpreter.has_templates and definition_scope.struct:
                overload_set = replace(
                    overload_set,
                    receiver=self._create_receiver(definition_scope, function, instance),
                )
            frame = interpreter.create_frame(overload_set, function, (), ())
            # A closure may be called at any time after its creation.
            interpreter.is_untrusted = (
                (
                    lambda variable: (
                        variable.created_time <= overload_set.created_time < variable.modified_time
                    )
                )
                if is_closure
                else None
            )
            try:
                with interpreter.enter_frame(frame) as executor:
                    interpreter.execute_function(executor, function)
            except (StepLimitExceeded, RecursionError) as error:
                executor.trace.statements.append(
                    _make_failed_statement("<remaining statements>", function.span, frame, error)
                )
                if (graph := interpreter.launch_graph) and function in graph.launchers:
                    reason = (
                        f"evaluation of {function.name} stopped: {to_layout_error(error).message}"
                    )
                    executor.trace.launches.append(
                        UnevaluatedLaunch(function.span, reason, frozenset())
                    )
            finally:
                interpreter.is_untrusted = None
        return executor

    def _create_receiver(
        self, class_scope: Scope, function: FunctionDefinition, instance: Scope | None
    ) -> Lazy | None:
        """Return the `self` or `cls` for a Python method that is never called, or None if it has
        none.

        The receiver is `instance` if one is selected, and else an object constructed without
        arguments.
        """
        decorators = (
            method.decorator
            for method in objects.iter_methods(class_scope)
            if function in method.definition_scopes
        )
        decorator, receiver = next(decorators, ""), instance
        if decorator in ("staticmethod", "classmethod") or not function.parameters:
            return make_ready(class_scope) if decorator == "classmethod" else None
        if receiver is None and function.name != "__init__":
            with self.interpreter.enter_frame(class_scope):
                constructed = self.interpreter.call_function(
                    make_ready(class_scope), (), (), class_scope
                )
            if not isinstance(constructed.payload, Scope):
                return (
                    constructed
                    if constructed.is_ready
                    and not isinstance(constructed.compute_outcome(), LayoutError)
                    else None
                )
            receiver = constructed.payload
        receiver = receiver or self.interpreter.create_scope(class_scope, "object")
        objects.mark_assumed(self.interpreter, receiver) if function.name != "__init__" else None
        return make_ready(receiver)

    def _select_site[Site: (CallSite, TemplateUse)](
        self, name: str, sites: list[Site], verb: str
    ) -> tuple[Site, tuple[Note, ...]]:
        """Return the one of `sites` that the user selected, or else the first, and its notes.

        The notes hold a warning if other sites match equally well.
        """
        self._call_lines.update(site.span.line for site in sites)
        if len(sites) > 1:
            self.use_lines[name] = [site.span.line for site in sites]
        selected = [
            site for site in sites if self.selected_caller in (site.caller, str(site.span.line))
        ]
        first, *alternatives = selected or sites
        lines = " or ".join(str(other.span.line) for other in alternatives[:8])
        text = (
            f"showing {name} as {verb} on line {first.span.line}; for another instance, "
            f"pass --instance {lines}"
        )
        return first, (make_warning(text),) if alternatives else ()
