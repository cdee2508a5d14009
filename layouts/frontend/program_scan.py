"""The scan of a C++ or Python file: every named value and assertion."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.core.architectures import parse_compute_capability
from layouts.core.context import Context
from layouts.core.errors import LayoutError
from layouts.frontend.ast import CallExpression, Expression, ParsedProgram, collect_definitions
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.call_graph import CallGraphWalker
from layouts.frontend.cpp.includes import TranslationUnitParser
from layouts.frontend.cpp.interpreter import CppInterpreter
from layouts.frontend.cpp.launch_recorder import LaunchRecorder
from layouts.frontend.cpp.macros import MacroTable
from layouts.frontend.cpp.name_lookup import iter_class_hierarchy
from layouts.frontend.interpreter.interpreter_state import StepLimitExceeded, to_layout_error
from layouts.frontend.interpreter.scopes import OverloadSet, Scope
from layouts.frontend.launch_inventory import LaunchInventory, LaunchPath, build_inventory
from layouts.frontend.python import objects
from layouts.frontend.python.interpreter import PythonInterpreter
from layouts.frontend.python.parser import parse_python_program
from layouts.frontend.scan_result import Scan, ScanOptions
from layouts.frontend.source_launches import SourceLaunch, evaluate_launch
from layouts.sheets.entries import Entry, find_entry
from layouts.syntax.normalize import require_sheet_size


def _evaluate_condition(condition: Expression) -> bool:
    """Return the truth value of the preprocessor expression `condition`."""
    interpreter = CppInterpreter(BLOCKING_CONTEXT, {})
    return interpreter.is_true(interpreter.evaluate_expression(condition, interpreter.global_scope))


class ProgramScan(Scan):
    """A scan that interprets a C++ or Python program.

    Until an entry's outcome is read, only the algebra that decides a branch is evaluated. With
    `preview_program`, `text` is not parsed again, and only the members of the instance are listed.
    """

    def __init__(
        self,
        text: str,
        file: str | None,
        options: ScanOptions,
        read_file: Callable[[Path], str],
        context: Context = BLOCKING_CONTEXT,
        preview_program: ParsedProgram | None = None,
    ) -> None:
        require_sheet_size(text)
        super().__init__(text, file, options)
        is_python = bool(file and file.lower().endswith(".py"))
        with _convert_limit_errors():
            if preview_program:
                program = preview_program
            elif file and is_python:
                program = parse_python_program(text, file)
            else:
                macros = MacroTable(parse_compute_capability(options.architecture))
                program = TranslationUnitParser(
                    read_file,
                    _evaluate_condition,
                    macros,
                    options.overrides,
                    options.include_directories,
                ).parse_program(text, file)
        overrides = {
            name: program.parse_expression(value) for name, value in options.overrides.items()
        }
        self._interpreter: BaseInterpreter = (
            PythonInterpreter(context, overrides, read_file, options.include_directories)
            if is_python
            else (LaunchRecorder if options.records_launches else CppInterpreter)(
                context, overrides, program
            )
        )
        self._interpreter.assumes_thread_zero = options.assumes_thread_zero
        self._walker = CallGraphWalker(
            program, self._interpreter, is_script=is_python or file is None
        )
        self._program, self.included_files, self.file_findings = (
            program,
            program.included_files,
            program.findings,
        )
        self._instance_path: tuple[str, ...] = ()
        self._read_file = read_file
        with _convert_limit_errors():
            self._walker.declare_globals()
            self._interpreter.step_count = 0
            self._select_instance((options.instance or "").strip())
            self._walker.list_selected() if preview_program else self._walker.list_all()
        self.entries = sorted(
            self._walker.collector.entries,
            key=lambda entry: (entry.file != file, entry.file or "", entry.line),
        )
        self.use_lines = self._walker.use_lines
        architecture_note = f"preprocessed for {options.architecture}{options.architecture_reason}"
        self.notes = [
            *([architecture_note] if program.uses_architecture else []),
            *self._interpreter.program_assumptions,
        ]
        if isinstance(self._interpreter, PythonInterpreter):
            self.included_files = [
                path for path in self._interpreter.module_loader.scopes if path.is_file()
            ]

    def preview_instance(self, instance: str, context: Context) -> Scan | None:
        if not self._interpreter.has_templates:
            return None
        options = replace(self.options, instance=instance)
        return ProgramScan(self.text, self.file, options, self._read_file, context, self._program)

    def _select_instance(self, instance: str) -> None:
        """Select the code that `instance` names, so that it is listed with those arguments.

        `instance` is a struct with its arguments, a call, or the caller or line number of a launch.
        """
        if not instance:
            return
        if instance.isdigit() or any(
            definition.name == instance
            for definition in collect_definitions(self._program.statements)
        ):
            self._walker.selected_caller, self._instance_path = instance, (instance,)
            return
        interpreter, expression = self._interpreter, self._program.parse_expression(instance)
        scope, self._walker.has_instance = self._find_instance_scope(instance), True
        with interpreter.enter_frame(scope) as executor:
            payload = (result := interpreter.evaluate_expression(expression, scope)).payload
            if (
                isinstance(payload, OverloadSet)
                and payload.functions
                and not isinstance(expression, CallExpression)
            ):
                self._walker.select_without_arguments(payload)
                return
        for site in executor.trace.calls[-1:]:
            self._walker.select_call(site.executor)
        if (
            isinstance(payload, Scope)
            and (instance_struct := payload.parent if payload.is_object else payload)
            and instance_struct.struct
        ):
            self._instance_path = instance_struct.path
            for struct_scope in (
                iter_class_hierarchy(instance_struct)
                if interpreter.has_templates
                else objects.compute_mro(instance_struct)
            ):
                assert struct_scope.struct is not None
                self._walker.selected_structs.setdefault(
                    struct_scope.struct, struct_scope if interpreter.has_templates else payload
                )
        elif not executor.trace.calls:
            target = (
                interpreter.evaluate_expression(expression.function, scope).payload
                if isinstance(expression, CallExpression)
                else None
            )
            if (
                isinstance(target, OverloadSet)
                and target.functions
                and isinstance(error := result.compute_outcome(), LayoutError)
            ):
                raise error
            raise LayoutError(
                f"instance {instance} is not a struct, class or function of this file"
            )

    def _find_instance_scope(self, instance: str) -> Scope:
        """Return the outermost namespace that declares `instance`, which may be unqualified."""
        name, worklist = re.split(r"\W", instance)[0], [self._interpreter.global_scope]
        for scope in worklist:
            if name in scope.variables:
                return scope
            payloads = (variable.value.payload for variable in scope.variables.values())
            worklist += (
                payload
                for payload in payloads
                if isinstance(payload, Scope)
                and payload.parent is scope
                and payload.kind == "namespace"
            )
        return self._interpreter.global_scope

    def list_launches(self) -> LaunchInventory:
        """Return every launch that the program reaches, or those that the instance selects."""
        graph, walker = self._interpreter.launch_graph, self._walker
        assert graph is not None
        instance = "" if walker.has_instance else walker.selected_caller
        return build_inventory(graph, walker.entry_executors, self.file, instance)

    def evaluate_launch(self, path: LaunchPath) -> SourceLaunch:
        """Return the dimensions and the arguments of `path.launch`, which must be a `CallSite`."""
        self._interpreter.step_count = 0
        with _convert_limit_errors():
            return evaluate_launch(self._interpreter, path)

    def find_entry(self, name: str) -> Entry:
        return find_entry(self.entries, name, self._instance_path)


@contextlib.contextmanager
def _convert_limit_errors() -> Iterator[None]:
    """Convert a `StepLimitExceeded` or `RecursionError` in the block to a `LayoutError`."""
    try:
        yield
    except (StepLimitExceeded, RecursionError) as error:
        raise to_layout_error(error) from None
