"""The kernel launches of a CUDA file, with the evaluated operands that an audit needs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from layouts.core.errors import LayoutError, UnboundName, UnknownValueError
from layouts.core.findings import Span
from layouts.core.pointer import Pointer
from layouts.core.tensor import Tensor
from layouts.frontend.ast import collect_identifiers
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp.struct_layout import compute_struct_layout
from layouts.frontend.cpp.template_deduction import expand_packs
from layouts.frontend.interpreter.dynamic_integers import THREAD_ASSUMPTIONS, is_known_integer
from layouts.frontend.interpreter.lazy_values import Lazy
from layouts.frontend.interpreter.scopes import EAGER_TYPES, Scope
from layouts.frontend.interpreter.statements import CallSite, StatementExecutor
from layouts.frontend.launch_inventory import LaunchPath
from layouts.frontend.values import require_integer
from layouts.sheets.values import NamedValue, SourceExpression, Value
from layouts.syntax import ast


class ArgumentField(NamedTuple):
    """A field of a struct argument, with its offset and size in bytes."""

    offset: int
    size: int
    argument: LaunchArgument


@dataclass(frozen=True)
class LaunchArgument:
    """The value passed for the kernel parameter, or the field, `name`.

    `value` is None if it is unknown, and a list of `ArgumentField` for a struct. `pointer_name` is
    the pointer variable from which a tensor or a TMA atom was built.
    """

    name: str
    value: object
    pointer_name: str = ""


class StructInstance(NamedTuple):
    """A struct among a kernel's template arguments, with its own template `arguments`."""

    name: str
    arguments: Sequence[object]


@dataclass(frozen=True)
class SourceLaunch:
    """One evaluated launch of `kernel` in a source file.

    `configuration` lacks the keys that the launch omits. `tensors` holds the tensors that the
    kernel builds from its pointers, by parameter name. `unknowns` lists the missing values that the
    arguments depend on.
    """

    kernel: str
    span: Span
    configuration: Mapping[str, tuple[int, ...] | LayoutError]
    arguments: Sequence[LaunchArgument]
    template_arguments: Sequence[object]
    tensors: Mapping[str, Tensor]
    unknowns: Sequence[UnboundName]
    notes: Sequence[str]


def _iter_pointer_variables(expression: SourceExpression) -> Iterator[NamedValue]:
    """Yield the variables in `expression`, and in their definitions, that hold a pointer."""
    if isinstance(expression, NamedValue):
        yield from [expression] if isinstance(expression.value.payload, Pointer) else ()
        yield from _iter_pointer_variables(expression.value.expression)
    elif isinstance(expression, ast.EvaluatedNode) and isinstance(expression.frontend_value, Value):
        yield from _iter_pointer_variables(expression.frontend_value.expression)
    elif isinstance(expression, ast.Apply):
        yield from (
            pointer for item in expression.items for pointer in _iter_pointer_variables(item)
        )


class _LaunchEvaluator:
    """Evaluates the operands of a launch, and collects the missing values in `unknowns`."""

    def __init__(self, interpreter: BaseInterpreter) -> None:
        self.interpreter, self.unknowns = interpreter, list[UnboundName]()

    def _try_force(self, lazy: Lazy) -> tuple[Value | LayoutError, Lazy]:
        """Return the outcome of forcing `lazy`, and the `Lazy` that holds its trial values."""
        forced = Lazy(partial(self.interpreter.force_value, lazy))
        return forced.compute_outcome(), forced

    def evaluate_dimensions(self, lazy: Lazy) -> tuple[int, ...] | LayoutError:
        """Return the integer or `dim3` in `lazy` as a tuple, or the error from evaluating it."""
        payload = lazy.payload
        components = (
            [payload.variables[axis].value for axis in "xyz"]
            if isinstance(payload, Scope)
            else [lazy]
        )
        try:
            return tuple(map(int, map(require_integer, self.interpreter.force_all(components))))
        except LayoutError as error:
            return error

    def evaluate_argument(self, name: str, lazy: Lazy) -> LaunchArgument:
        payload = lazy.payload
        if isinstance(payload, Scope) and payload.kind == "object" and payload.parent:
            try:
                field_ranges, _ = compute_struct_layout(self.interpreter, payload.parent)
            except LayoutError:
                return LaunchArgument(name, None)
            fields = ((key, payload.variables[key].value) for key in field_ranges)
            return LaunchArgument(
                name,
                [
                    ArgumentField(
                        *field_ranges[field_name], self.evaluate_argument(field_name, field_value)
                    )
                    for field_name, field_value in fields
                ],
            )
        value, forced = self._try_force(lazy)
        if isinstance(value, UnknownValueError) and (
            forced.trial_values or is_known_integer(lazy) or lazy.may_be_layout
        ):
            self.unknowns += value.unknowns
        if not isinstance(value, Value) or isinstance(value.payload, EAGER_TYPES):
            return LaunchArgument(name, None)
        return LaunchArgument(
            name,
            value.payload,
            next((pointer.name for pointer in _iter_pointer_variables(value.expression)), ""),
        )

    def evaluate_template_argument(self, lazy: Lazy) -> object:
        """Return a `StructInstance` for a struct, else the payload of `lazy`, or None if it is
        unknown.
        """
        if isinstance(payload := lazy.payload, Scope) and payload.struct:
            return StructInstance(
                payload.struct.name,
                [*map(self.evaluate_template_argument, expand_packs(payload.template_arguments))],
            )
        return getattr(self._try_force(lazy)[0], "payload", None)

    def collect_tensors(self, executor: StatementExecutor) -> dict[str, Tensor]:
        """Return the tensors that the kernel builds with `make_tensor`, by pointer parameter name.

        A tensor that has an offset or depends on the thread or block does not span its allocation,
        and is omitted. So is a parameter with several tensors.
        """
        by_parameter: dict[str, list[Value]] = {}
        for executed in (
            candidate
            for candidate in executor.trace.statements
            if "make_tensor" in collect_identifiers(candidate.statement)
        ):
            if isinstance(value := self._try_force(executed.value)[0], Value):
                origin = (
                    value.payload.pointer.provenance if isinstance(value.payload, Tensor) else None
                )
                by_parameter.setdefault(origin.parameter if origin else "", []).append(value)
        return {
            name: tensor
            for name, (value, *duplicates) in by_parameter.items()
            if isinstance(tensor := value.payload, Tensor)
            and not (duplicates or tensor.layout.offset)
            and THREAD_ASSUMPTIONS.isdisjoint(value.result.assumptions)
        }


def evaluate_launch(interpreter: BaseInterpreter, path: LaunchPath) -> SourceLaunch:
    """Evaluate the configuration, the arguments and the tensors of `path.launch`."""
    site = path.launch
    assert isinstance(site, CallSite) and site.launch is not None
    notes = []
    if any(call.is_in_uncounted_loop for call in (*path.calls, site)):
        notes.append("the launch is in a loop with an unknown iteration count, so it may repeat")
    evaluator = _LaunchEvaluator(interpreter)
    names = [parameter.name for parameter in site.function.parameters]
    names += [f"{names[-1]}_{index}" for index in range(len(site.launch.arguments) - len(names))]
    return SourceLaunch(
        site.function.name,
        site.span,
        {
            key: evaluator.evaluate_dimensions(operand)
            for key, operand in site.launch.configuration.items()
            if key != "stream"
        },
        [*map(evaluator.evaluate_argument, names, site.launch.arguments)],
        [
            *map(
                evaluator.evaluate_template_argument,
                expand_packs(site.executor.frame.template_arguments),
            )
        ],
        evaluator.collect_tensors(site.executor),
        evaluator.unknowns,
        notes,
    )
