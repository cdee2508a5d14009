"""The registry of operations, used by evaluation, help, completion and the reference."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from layouts.core.context import Context
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.result import Result, make_warning
from layouts.core.tensor import LayoutWrapper, Tensor, ThreadValueLayout


class PreservedAttributes(enum.Enum):
    """What an operation's result inherits from its operand, the first layout argument."""

    ALL = "pointer, tile"  # the result rearranges the operand's cells
    POINTER = "pointer"  # the result has other offsets into the same memory
    NONE = ""  # the result is indices, a number or an unrelated value


@dataclass(frozen=True)
class Operation:
    """A function that sheets can call by `name`, with its help text.

    `function` computes the result and checks its law. Its annotations determine how a sheet
    converts each argument.
    """

    name: str
    group: str
    summary: str
    example: str
    preserves: PreservedAttributes
    function: Callable[..., Result[object]]
    resolves_ambiguity: bool  # it determines whether a swizzle acts on bytes or elements

    @cached_property
    def parameters(self) -> inspect.Signature:
        """The signature of `function` with evaluated annotations, without the `Context`."""
        signature = inspect.signature(self.function, eval_str=True)
        sheet_parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.annotation is not Context
        ]
        return signature.replace(parameters=sheet_parameters)

    @cached_property
    def takes_context(self) -> bool:
        return "context" in inspect.signature(self.function).parameters

    @property
    def signature(self) -> str:
        """The call signature that help shows, without annotations."""
        unannotated = [
            parameter.replace(annotation=parameter.empty)
            for parameter in self.parameters.parameters.values()
        ]
        return f"{self.name}({', '.join(map(str, unannotated))})".replace("'", '"')

    def restore_attributes(self, result: Result[object], operand: object) -> Result[object]:
        """Return `result` with the pointer, tile or thread slice of `operand` reattached.

        The algebra operates on `Layout` values only. `preserves` selects what is reattached.
        """
        layout = result.value
        if not isinstance(layout, Layout) or self.preserves is PreservedAttributes.NONE:
            return result
        if isinstance(operand, ThreadValueLayout) and self.preserves is PreservedAttributes.POINTER:
            message = f"{self.name} discards the tile shape; attach one with make_tv(layout, tile)"
            return result.replace_value(layout).add_notes(make_warning(message))
        if result.thread_slice and not isinstance(operand, ThreadValueLayout):
            tensor = (
                operand
                if isinstance(operand, Tensor)
                else Tensor(Pointer(is_placeholder=True), layout)
            )
            return result.replace_value(
                replace(tensor.replace_mapping(layout), thread_slice=result.thread_slice)
            )
        if isinstance(operand, Tensor) and operand.thread_slice:
            thread_slice = operand.thread_slice.apply_index_map(result.index_map)
            return result.replace_value(
                replace(operand.replace_mapping(layout), thread_slice=thread_slice)
            )
        return result.replace_value(
            operand.replace_mapping(layout) if isinstance(operand, LayoutWrapper) else layout
        )


OPERATIONS: dict[str, Operation] = {}


def operation[Function: Callable[..., Result[object]]](
    group: str,
    example: str,
    preserves: PreservedAttributes,
    *,
    name: str = "",
    resolves_ambiguity: bool = False,
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function in `OPERATIONS`.

    The first paragraph of the function's docstring is its summary. A function that needs the DSL,
    or may be slow, takes a `Context` as its first parameter.
    """

    def register_function(function: Function) -> Function:
        summary = " ".join((function.__doc__ or "").split("\n\n")[0].split())
        key = name or function.__name__
        OPERATIONS[key] = Operation(
            key, group, summary, example, preserves, function, resolves_ambiguity
        )
        return function

    return register_function
