"""Collection of a program's definitions and assertions as lazily evaluated entries."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from layouts.atoms.atom import Atom
from layouts.atoms.custom_traits import InconsistentTraitsError
from layouts.core.basis import Basis
from layouts.core.dtypes import DType
from layouts.core.errors import HardwareRuleError, LayoutError
from layouts.core.int_tuple import get_leaves
from layouts.core.linear_layout import TritonEncoding
from layouts.core.result import Note
from layouts.core.swizzle import Swizzle
from layouts.core.table import Table
from layouts.frontend.ast import DefinitionStatement, SimpleStatement, collect_identifiers
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp.name_lookup import resolve_if_deferred
from layouts.frontend.cute.library import LAYOUT_NAME_PATTERN
from layouts.frontend.interpreter.interpreter_state import StepLimitExceeded, to_layout_error
from layouts.frontend.interpreter.lazy_values import Lazy
from layouts.frontend.interpreter.scopes import EAGER_TYPES
from layouts.frontend.interpreter.statements import ExecutedStatement
from layouts.frontend.values import NotLayoutError
from layouts.sheets.entries import Entry
from layouts.sheets.values import Value, format_dynamic, make_value

_DESCRIPTOR_NAME_PATTERN = re.compile(r"^make_\w*tma_|fragment_[AB]$|_selector$")
_ATOM_NAME_PATTERN = re.compile(r"(MMA|Copy)_(Atom|Traits)|make_tiled_mma")
_DISPLAYABLE_TYPES = (int, DType, Basis, Table, Atom, Swizzle, TritonEncoding, type(None))


def _is_displayable(payload: object) -> bool:
    return all(
        isinstance(element, _DISPLAYABLE_TYPES) for element in get_leaves(payload)
    ) and payload not in (None, ())


@dataclass(frozen=True)
class InstantiationContext:
    """How a function or a struct received the arguments with which it is listed."""

    notes: tuple[Note, ...] = ()
    is_selected: bool = False  # part of the instance that the user selected
    # set if the arguments or the call are only assumed, so an assertion need not hold
    assumption_error: LayoutError | None = None
    is_unreachable: bool = False  # an instance is selected, and this code is not reachable from it
    is_external_callee: bool = False  # in another file, and reached by a launch or a call


@dataclass
class EntryCollector:
    """Builds one `Entry` for each listed statement of `file`, or of the code that it reaches."""

    interpreter: BaseInterpreter
    file: str | None
    entries: list[Entry] = field(default_factory=list)
    _occurrences: dict[object, list[tuple[ExecutedStatement, InstantiationContext]]] = field(
        default_factory=dict
    )

    def add_statement(
        self, executed: ExecutedStatement, instantiation: InstantiationContext
    ) -> None:
        """Add an entry for `executed`, or another occurrence to the statement's existing entry."""
        statement = executed.statement
        is_relevant = (
            statement.span.file == self.file
            or instantiation.is_selected
            or instantiation.is_external_callee
        )
        if not is_relevant or not getattr(statement, "is_listed", True):
            return
        is_assertion = isinstance(statement, SimpleStatement) and statement.kind == "assert"
        local_name = (
            statement.name
            if isinstance(statement, DefinitionStatement)
            else statement.text or "return"
        )
        name = (
            local_name
            if is_assertion
            else self.interpreter.separator.join((*executed.scope.path, local_name))
        )
        # A macro may expand the same line several times, once for each of its branches.
        is_unnamed = isinstance(statement, SimpleStatement) and statement.kind == "expression"
        occurrences = self._occurrences.setdefault(
            statement if is_unnamed else (name, statement.span), []
        )
        occurrences.append((executed, instantiation))
        if len(occurrences) == 1:
            self.entries.append(
                Entry(
                    name,
                    statement.span,
                    is_assertion,
                    instantiation.is_selected,
                    partial(self._merge_outcomes, occurrences, is_assertion),
                    find_error=partial(self._find_error, executed),
                    is_outside_instance=instantiation.is_unreachable,
                    compute_outline=partial(self._compute_dynamic_value, occurrences),
                )
            )

    def _merge_outcomes(
        self,
        occurrences: Sequence[tuple[ExecutedStatement, InstantiationContext]],
        is_assertion: bool,
    ) -> Value | LayoutError | None:
        """Return the outcome of the first of `occurrences`, or an error if their values differ."""
        first, *remaining = (
            self._compute_outcome(*occurrence, is_assertion) for occurrence in occurrences
        )
        for other in remaining if isinstance(first, Value) else ():
            if not isinstance(other, Value) or other.payload != getattr(first, "payload", None):
                condition_errors = (
                    executed.reachability_error or instantiation.assumption_error
                    for executed, instantiation in occurrences
                )
                return (
                    other
                    if isinstance(other, LayoutError)
                    else next(filter(None, condition_errors), None)
                    or LayoutError("a macro expands this line several times, with different values")
                )
        return first

    def _compute_dynamic_value(
        self, occurrences: Sequence[tuple[ExecutedStatement, InstantiationContext]]
    ) -> Value | None:
        """Return the value with placeholders, or None unless all `occurrences` print alike."""
        trials = [
            Lazy(partial(self.interpreter.force_value, resolve_if_deferred(executed.value)))
            for executed, _ in occurrences
        ]
        outcomes = [(trial.compute_outcome(), *trial.trial_values)[-1] for trial in trials]
        values = [
            outcome
            for outcome in outcomes
            if isinstance(outcome, Value) and _is_displayable(outcome.payload)
        ]
        texts = {format_dynamic(value.payload) for value in values}
        if len(values) < len(outcomes) or len(texts) > 1:
            return None
        return values[0].with_notes(*occurrences[0][1].notes)

    def _find_error(self, executed: ExecutedStatement) -> LayoutError | None:
        outcome = Lazy(
            partial(self.interpreter.force_value, resolve_if_deferred(executed.value))
        ).compute_outcome()
        return outcome if isinstance(outcome, LayoutError) else None

    def _compute_outcome(
        self, executed: ExecutedStatement, instantiation: InstantiationContext, is_assertion: bool
    ) -> Value | LayoutError | None:
        """Return the value or the error of `executed`, or None if it does not concern layouts."""
        interpreter, statement = self.interpreter, executed.statement
        interpreter.step_count, lazy = 0, executed.value
        try:
            lazy = resolve_if_deferred(lazy)
            if is_assertion:
                return self._evaluate_assertion(
                    lazy, executed.reachability_error or instantiation.assumption_error
                ).with_notes(*instantiation.notes)
            value = interpreter.force_value(lazy)
        except (StepLimitExceeded, RecursionError) as error:
            return to_layout_error(error)
        except LayoutError as error:
            identifiers = collect_identifiers(statement) | {getattr(statement, "name", "")}
            if isinstance(error, InconsistentTraitsError):
                is_atom = any(map(_ATOM_NAME_PATTERN.fullmatch, identifiers))
                return error if is_atom else error.make_dependent_error("an atom")
            if isinstance(error, HardwareRuleError) and not any(
                map(_DESCRIPTOR_NAME_PATTERN.search, identifiers)
            ):
                error = error.make_dependent_error("a descriptor operand")
            concerns_layouts = (
                lazy.may_be_layout or any(map(LAYOUT_NAME_PATTERN.search, identifiers))
            ) and not isinstance(error, NotLayoutError)
            is_tensor = "Tensor" in collect_identifiers(getattr(statement, "type", None))
            return error if concerns_layouts or is_tensor or is_assertion else None
        return value.with_notes(*instantiation.notes) if _is_displayable(value.payload) else None

    def _evaluate_assertion(self, lazy: Lazy, condition_error: LayoutError | None) -> Value:
        """Return the truth value of the assertion `lazy`.

        If it is false but may not apply, because of `condition_error` or an assumption, raise
        `LayoutError` instead.
        """
        is_true = self.interpreter.is_true(lazy)
        assumptions = self.interpreter.get_assumptions(lazy)
        condition_error = condition_error or (LayoutError(assumptions[0]) if assumptions else None)
        if condition_error and not is_true:
            raise condition_error.replace_message(
                f"the assertion is false, but may not apply: {condition_error.message}"
            )
        return make_value(int(is_true)).inherit_notes(
            [self.interpreter.force_raw(lazy)] if not isinstance(lazy.payload, EAGER_TYPES) else []
        )
