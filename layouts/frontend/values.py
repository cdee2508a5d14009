"""The errors that explain why an expression has no value, and markers for inexact values."""

from __future__ import annotations

from layouts.core.errors import LayoutError, UnboundName, UnknownValueError
from layouts.core.result import make_assumption
from layouts.sheets.values import Value

SELECTED_THREAD_NOTE = make_assumption("evaluated for the specified thread or block index")
# In a jit function, whether a parameter or a loop counter is an Int32 depends on the caller.
MAYBE_TRACED = "int or Int32"
UNKNOWN_SIGNEDNESS = (
    "signed or unsigned"  # the type name of an integer that may be signed or unsigned
)


def require_integer(value: Value) -> int:
    """Return the payload of `value`, or raise `LayoutError` if it is not an integer."""
    if not isinstance(value.payload, int):
        raise LayoutError(f"expected a number, not {str(value.payload)[:60]}")
    return value.payload


def make_unknown_error(
    name: str, cause: str = "", *, is_runtime: bool = False
) -> UnknownValueError:
    """Return the error that reports that `name` has no value, with `cause` as the reason."""
    return UnknownValueError((UnboundName(name, -1, -1, cause=cause, is_variable=is_runtime),))


class NotLayoutError(LayoutError):
    """The expression is clearly data, a call for its side effect, or unrelated to layouts."""

    kind = "not-a-layout"


class RuntimeInputError(NotLayoutError):
    """The value comes from the command line, or differs between threads."""


class UnknownFunctionError(LayoutError):
    """The callee is neither defined in the file nor a name in CuTe's library."""

    kind = "unknown-function"
