"""`LayoutError` and the subclasses that callers distinguish.

Code dispatches on an error's class and fields, never on its message.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from layouts.core.pluralize import pluralize


class SourcePosition(NamedTuple):
    """A 1-based line and column, with the `text` of that line."""

    line: int
    column: int
    text: str
    file: str | None = None


class LayoutError(ValueError):
    """Input that cannot be parsed or evaluated. The message names the cause."""

    kind: ClassVar[str] = "invalid"  # the error's name in JSON

    def __init__(self, message: str, char_offset: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.char_offset = char_offset  # within the statement; the sheet converts it to `position`
        self.position: SourcePosition | None = None
        self.root_cause: LayoutError | None = None  # the earlier line's error that caused this one

    def __str__(self) -> str:
        if self.position is None:
            return self.message
        return f"line {self.position.line}, column {self.position.column}: {self.message}"

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with the message, which not every subclass accepts.
        return _unpickle_error, (type(self), self.args), self.__dict__

    def replace_message(self, message: str) -> LayoutError:
        """Return a copy of this error, of the same class, whose message is `message`."""
        error = copy.copy(self)
        error.message, error.args = message, (message,)
        return error

    def make_dependent_error(self, name: str) -> LayoutError:
        """Return the error for a line that uses `name`, whose definition raised this error."""
        root_cause = self.root_cause or self
        line_suffix = f" on line {root_cause.position.line}" if root_cause.position else ""
        error = self.replace_message(
            f"{name} is undefined because of an error{line_suffix}: {root_cause.message}"
        )
        error.char_offset, error.position, error.root_cause = None, None, root_cause
        return error


def _unpickle_error(error_class: type[LayoutError], args: tuple[Any, ...]) -> LayoutError:
    """Create an `error_class` instance with `args`, without calling its `__init__`."""
    return error_class.__new__(error_class, *args)


class NoLayoutError(LayoutError):
    """The input is valid, but no layout satisfies it."""

    kind = "no-layout"


class MemorySpaceError(LayoutError):
    """An operation does not apply to the memory space of its tensor."""

    kind = "memory-space"


class HardwareRuleError(LayoutError):
    """The hardware would reject the input. `rule` names the rule or the driver argument."""

    kind = "illegal"

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(message)
        self.rule = rule


class CancelledError(LayoutError):
    """The user cancelled the computation."""

    kind = "cancelled"


class DslError(LayoutError):
    """The CuTe DSL returned no usable result."""

    kind = "dsl"


class DslMissingError(DslError):
    """The CuTe DSL is not installed, or fails to import."""

    kind = "dsl-missing"


class DslTimeoutError(DslError):
    """The DSL's worker process did not reply before the timeout."""

    kind = "dsl-timeout"


class DslRejectedError(DslError):
    """The DSL raised an exception, or returned a value that is not a valid layout."""

    kind = "dsl-refused"


class DslCrashError(DslRejectedError):
    """The DSL's worker process exited while it evaluated a request."""

    kind = "dsl-crash"


class UnboundName(NamedTuple):
    """A name or a dynamic `?` that has no value.

    `start` and `end` are its character range in its statement. Its value must be a multiple of
    `divisor`.
    """

    name: str
    start: int
    end: int
    divisor: int = 1
    cause: str = ""  # why a variable lost the value that it had
    is_variable: bool = False  # a program variable, known only at run time

    def __str__(self) -> str:
        detail = f"a multiple of {self.divisor}" if self.divisor > 1 else self.cause
        return f"{self.name} ({detail})" if detail else self.name

    @property
    def is_dynamic(self) -> bool:
        return self.name.startswith("?")

    def require_divisible(self, value: int) -> None:
        """Raise `LayoutError` unless `value` is a multiple of `divisor`."""
        if value % self.divisor:
            raise LayoutError(
                f"{self.name} must be a multiple of {self.divisor} "
                f"(div={self.divisor}), not {value}",
                self.start,
            )


class UnknownValueError(LayoutError):
    """Evaluation needs values for `unknowns`, which only the user can supply."""

    kind = "unknown-value"

    def __init__(self, unknowns: tuple[UnboundName, ...]) -> None:
        self.unknowns = tuple({unknown.name: unknown for unknown in unknowns}.values())
        names = [*map(str, self.unknowns)]
        all_dynamic = all(unknown.is_dynamic for unknown in self.unknowns)
        noun = pluralize("dynamic integer" if all_dynamic else "unknown name", len(names))
        super().__init__(f"{noun} {', '.join(names[:12])}: specify a value", unknowns[0].start)

    @property
    def has_only_variables(self) -> bool:
        """Whether every unknown is a program variable, known only at run time."""
        return all(unknown.is_variable for unknown in self.unknowns)

    def make_dependent_error(self, name: str) -> LayoutError:
        """Return the error for a line that uses `name`, and so needs the same values.

        Each unknown gets a `start` of -1, because it is on another line.
        """
        return UnknownValueError(tuple(unknown._replace(start=-1) for unknown in self.unknowns))


class LayoutWarning(UserWarning):
    """A value was returned, but its result has a warning, such as an overhang."""


def evaluate_each[Item, Output](
    items: Iterable[Item], evaluate: Callable[[Item], Output]
) -> list[Output]:
    """Return `evaluate` of each of `items`, or raise one error that lists all unknown values."""
    outputs, unknowns = [], list[UnboundName]()
    for item in items:
        try:
            outputs.append(evaluate(item))
        except UnknownValueError as error:
            unknowns += error.unknowns
    if unknowns:
        raise UnknownValueError(tuple(unknowns))
    return outputs
