"""Lazily evaluated values, and the variables that hold them.

A statement's effects on variables are applied immediately. Only the layout algebra is deferred,
because it is slow and has no side effects.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from layouts.core.errors import LayoutError
from layouts.frontend.interpreter.dynamic_layouts import (
    ACTIVE_PLACEHOLDER,
    PLACEHOLDERS,
    StaticLevel,
    extract_static_value,
    normalize_trials,
    use_placeholder,
)
from layouts.sheets.values import Value, make_value, needs_runtime_value

NOT_READY = object()


def run_thunk(thunk: Callable[[], Value]) -> Value | LayoutError:
    """Return the result of `thunk`, or the `LayoutError` that it raises."""
    try:
        return thunk()
    except LayoutError as error:
        return error.with_traceback(None)


class Lazy:
    """A memoized computation whose outcome is a `Value` or a `LayoutError`.

    Objects, lists and functions are always ready, so that their mutations can be tracked.

    `lvalue` is the variable that the value was read from. `references` holds what it may refer to
    although its value is unknown. A value that `is_volatile` stays in its variable, whatever is
    assigned. A computation that fails for lack of run-time integers may have `trial_values`, its
    results with each placeholder substituted for them. Copies of one computation have the same
    `original`.
    """

    __slots__ = (
        "_outcome",
        "_thunk",
        "is_volatile",
        "lvalue",
        "may_be_layout",
        "original",
        "references",
        "static_level",
        "trial_values",
    )  # fmt: skip

    def __init__(
        self,
        thunk: Callable[[], Value] | None = None,
        static_level: StaticLevel = StaticLevel.TUPLES,
    ) -> None:
        self._thunk, self.original, self.static_level = thunk, self, static_level
        self._outcome: Value | LayoutError | None = None
        self.trial_values: tuple[Value, ...] = ()
        self.lvalue: Variable | None = None
        self.references: frozenset[object] = frozenset()
        self.may_be_layout = self.is_volatile = False

    @staticmethod
    def from_outcome(outcome: Value | LayoutError) -> Lazy:
        lazy = Lazy()
        lazy._outcome = outcome
        return lazy

    @property
    def is_ready(self) -> bool:
        return self._outcome is not None

    @property
    def payload(self) -> object:
        """The payload if the value is already computed, else `NOT_READY`. It evaluates nothing."""
        return self._outcome.payload if isinstance(self._outcome, Value) else NOT_READY

    def compute_outcome(self) -> Value | LayoutError:
        """Return the value or the error, running the thunk on the first call.

        While a placeholder is active, return the trial value for it, if there is one.
        """
        placeholder = ACTIVE_PLACEHOLDER.get()
        if self._outcome is None:
            assert self._thunk is not None
            if placeholder:
                with use_placeholder(0):
                    self.compute_outcome()
                return self.compute_outcome()
            outcome = run_thunk(self._thunk)
            self._outcome = (
                needs_runtime_value(outcome) and self._run_trials(self._thunk)
            ) or outcome
            self._thunk = None
        return (
            self.trial_values[PLACEHOLDERS.index(placeholder)]
            if placeholder and self.trial_values
            else self._outcome
        )

    def compute_if(self, condition: bool) -> Lazy:
        """Return this value, with its outcome computed now if `condition` holds."""
        if condition:
            self.compute_outcome()
        return self

    def _run_trials(self, thunk: Callable[[], Value]) -> Value | None:
        """Run `thunk` with each placeholder, and return its value if that is independent of them.

        Otherwise return None. If every trial succeeded, `trial_values` is set from the results.
        """
        trials = []
        for placeholder in PLACEHOLDERS:
            with use_placeholder(placeholder):
                if not isinstance(trial := run_thunk(thunk), Value):
                    return None
            trials.append(trial)
        static_value = extract_static_value(trials, self.static_level)
        self.trial_values = () if static_value else normalize_trials(trials)
        return static_value

    def set_static_level(self, static_level: StaticLevel) -> Lazy:
        self.static_level = static_level
        return self

    def copy_outcome(self) -> Lazy:
        """Return a new `Lazy` with the same outcome and trial values, and no other attribute."""
        copy = Lazy(self.original)
        copy._outcome, copy.trial_values = self._outcome, self.trial_values
        return copy

    def __call__(self) -> Value:
        if isinstance(outcome := self.compute_outcome(), LayoutError):
            raise outcome.with_traceback(None)
        return outcome

    def derive_deferred(self, thunk: Callable[[], Value]) -> Lazy:
        """Return a `Lazy` for `thunk` that inherits `references` and `may_be_layout`.

        `thunk` should compute another representation of this value.
        """
        derived = Lazy(thunk)
        derived.references, derived.may_be_layout = self.references, self.may_be_layout
        return derived

    def transform_value(self, transform: Callable[[Value], Value]) -> Lazy:
        """Return a `Lazy` that applies `transform` to this value.

        `transform` must be cheap, because it runs immediately if this value is ready.
        """
        derived = self.derive_deferred(lambda: transform(self()))
        return derived.compute_if(self.is_ready)

    def with_lvalue(self, lvalue: Variable | None) -> Lazy:
        """Return a non-volatile copy that was read from `lvalue`, or from no variable if None."""
        copy = self.copy_outcome()
        copy.references, copy.may_be_layout = self.references, self.may_be_layout
        copy.original, copy.lvalue = self.original, lvalue
        return copy


class LazyDeclaration(Lazy):
    """A declaration that is not interpreted until its name is used."""

    __slots__ = ("_resolved", "_resolver", "is_resolving")

    def __init__(self, resolver: Callable[[], Lazy]) -> None:
        super().__init__(lambda: self.resolve_declaration()())
        self._resolver, self.is_resolving = resolver, False
        self._resolved: Lazy | None = None

    def resolve_declaration(self) -> Lazy:
        """Return the declared value, interpreting the declaration on the first call.

        A declaration that depends on itself yields an error.
        """
        if self.is_resolving:
            return Lazy.from_outcome(
                LayoutError("circular definition: a declaration depends on itself")
            )
        if self._resolved is None:
            self.is_resolving = True
            try:
                with use_placeholder(0):
                    self._resolved = self._resolver()
            finally:
                self.is_resolving = False
        return self._resolved


def make_ready(payload: object) -> Lazy:
    """Return an already computed `Lazy` for `payload`."""
    return Lazy.from_outcome(make_value(payload))


UNBOUND = Lazy.from_outcome(LayoutError("a variable is used before it is assigned"))


@dataclass(eq=False)
class Variable:
    """A mutable storage location: a variable, a field or the contents of a list.

    `created_time` and `modified_time` are timestamps of the `WriteJournal`.
    """

    name: str
    value: Lazy
    created_time: int
    is_constant: bool = False
    converter: Callable[[Lazy], Lazy] | None = None  # converts a value to the declared type
    # the user's value, used when the variable's own is unknown
    override: Callable[[], Lazy] | None = None
    modified_time: int = 0
    is_type: bool = False
    is_parameter: bool = False  # a function parameter
    # becomes volatile once uninterpreted code may hold a reference to the variable
    escape_guard: Variable | None = None

    @property
    def is_temporary(self) -> bool:
        """Whether the parser generated this variable for the subexpressions of one statement."""
        return self.name[1:2].isdigit() and self.name[0] == "$"


@dataclass(eq=False)
class VariablePart(Variable):
    """An item of a tuple variable or, if `index` is None, any part of one of the `containers`.

    `value` is valid for as long as the underlying variables have the values in `snapshot`.
    """

    containers: tuple[Variable, ...] = ()
    index: int | None = None
    snapshot: tuple[Lazy, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.snapshot = tuple(variable.value for variable in self.variables)

    @property
    def variables(self) -> list[Variable]:
        return [
            variable
            for container in self.containers
            for variable in get_mutable_variables(container)
        ]


def get_mutable_variables(lvalue: Variable | None) -> list[Variable]:
    """Return the variables that change when `lvalue` is written."""
    if isinstance(lvalue, VariablePart):
        return lvalue.variables
    return [lvalue] if lvalue and not lvalue.is_constant else []
