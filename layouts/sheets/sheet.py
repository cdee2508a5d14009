"""A sheet's statements, each evaluated on demand and cached."""

from __future__ import annotations

import bisect
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from layouts.algebra.contexts import BLOCKING_CONTEXT
from layouts.atoms.atom import Atom
from layouts.core import limits
from layouts.core.context import Context
from layouts.core.dtypes import DType, find_dtype
from layouts.core.errors import LayoutError
from layouts.core.import_lock import IMPORT_LOCK
from layouts.core.layout import Layout
from layouts.core.linear_layout import TritonEncoding
from layouts.core.result import Result, make_warning
from layouts.core.table import Table
from layouts.formulas.formula import Callback
from layouts.sheets.evaluator import SheetEvaluator
from layouts.sheets.members import get_member
from layouts.sheets.placeholders import find_placeholders, is_integer_type_name
from layouts.sheets.scopes import (
    CUDA_BUILTINS,
    LIBRARY_NAMESPACES,
    THREAD_INDEX,
    NameResolution,
    SymbolTable,
    find_qualified_names,
)
from layouts.sheets.value_types import TorchSize, is_shape, to_layout
from layouts.syntax.binding import QualifiedName, strip_block_names
from layouts.syntax.normalize import normalize_text, require_sheet_size
from layouts.syntax.splitter import split_statements, update_statements
from layouts.syntax.statements import SheetStatement

if TYPE_CHECKING:
    from layouts.formulas.callback_file import CallbackFile

type Outcome = Result[object] | LayoutError

MAX_SHAPE_SEARCH_STATEMENTS = 50  # searched for the shape of a callback that is alone on its line


class Sheet:
    """The statements of `text` and their lazily computed outcomes.

    `overrides` holds values for names and for `?1`, `?2`, ..., which replace the sheet's own. A
    statement whose text and inputs are the same as in `previous` reuses its result.

    A name that `text` does not define is resolved at the end of `outer`, and then by that sheet's
    `lookup`. `thread` is the default value of `threadIdx.x`.

    A name that has no other meaning may be a function of `callbacks`, which defaults to that of
    `outer`. If `tabulates_callbacks` is set, a function alone on a line evaluates to its table.
    """

    def __init__(
        self,
        text: str,
        overrides: Mapping[str, int | str] | None = None,
        previous: Sheet | None = None,
        outer: Sheet | None = None,
        file: str | None = None,
        thread: int | None = None,
        lookup: Callable[[QualifiedName], dict[QualifiedName, Outcome]] | None = None,
        callbacks: CallbackFile | None = None,
        tabulates_callbacks: bool = True,
    ) -> None:
        require_sheet_size(text)
        self.file = file
        self.lines: list[str] = normalize_text(text).splitlines()
        self.statements: list[SheetStatement] = (
            update_statements(self.lines, previous.lines, previous.statements)
            if previous
            else split_statements(self.lines)
        )
        self.symbol_table = SymbolTable(
            {
                index: statement.to_binding(file)
                for index, statement in enumerate(self.statements)
                if statement.name
            }
        )
        self.overrides = {
            tuple(re.split(r"::|\.", name)): _intern_constant(_convert_override(name, value))
            for name, value in (overrides or {}).items()
        }
        self._outer, self._thread, self._lookup = outer, thread, lookup
        self.callbacks: CallbackFile | None = callbacks or (outer.callbacks if outer else None)
        self._tabulates_callbacks = tabulates_callbacks
        self._outcomes: dict[int, Outcome] = {}
        self._resolutions: dict[int, dict[QualifiedName, NameResolution]] = {}
        self._result_cache: dict[Hashable, Result[object]] = {}
        self._inherited_cache = previous._export_cache() if previous else {}

    def _export_cache(self) -> dict[Hashable, Result[object]]:
        """Return the cached results for the next version of this sheet to inherit."""
        # Incomplete edits make statements fail temporarily, so some older results are retained too.
        unused = {
            key: result
            for key, result in self._inherited_cache.items()
            if key not in self._result_cache
        }
        recent = list(unused.items())[-len(self.statements) - 16 :]
        return dict(recent) | self._result_cache.copy()

    def find_statement_at(self, line: int) -> int | None:
        """Return the index of the statement at or before the 0-based `line`, or else 0.

        Return None if the sheet has no statements.
        """
        if not self.statements:
            return None
        return max(
            bisect.bisect_right(self.statements, line, key=lambda statement: statement.first_line)
            - 1,
            0,
        )

    def find_definition(self, name: str, use_index: int) -> int | None:
        """Return the index of the definition of `name` that statement `use_index` sees, or None."""
        path = tuple(re.split(r"::|\.", name))
        resolved = self.symbol_table.resolve_name(path, self.statements[use_index].scope, use_index)
        return resolved[1].index if resolved and resolved[0] == path else None

    @cached_property
    def is_log(self) -> bool:
        """Whether the text is program output, in which a line with no layout is not an error."""
        return any(statement.is_from_log for statement in self.statements) or any(
            statement.kind == "prose" and not statement.name for statement in self.statements[:-1]
        )

    def is_noise(self, index: int) -> bool:
        """Return whether the statement `index` is a log line that is unrelated to layouts."""
        statement = self.statements[index]
        if not self.is_log or statement.kind == "check" or statement.error_text:
            return False
        if statement.kind == "prose":
            return not self.get_dependencies(index)
        has_numbers = statement.name and statement.source.startswith("(")
        return not (statement.has_layout or has_numbers or self.get_dependencies(index))

    @cached_property
    def needs_thread_index(self) -> bool:
        """Whether some statement uses `threadIdx.x` and the text does not define it."""
        return any(
            "threadIdx" in statement.source
            and THREAD_INDEX in find_qualified_names(statement.source)
            and THREAD_INDEX not in self.get_dependencies(index)
            for index, statement in enumerate(self.statements)
        )

    def find_result_index(self) -> int:
        """Return the index of the statement that is the value of the text, normally the last one.

        Raise `LayoutError` if there are no statements.
        """
        indices = range(len(self.statements))[::-1]
        if not indices:
            raise LayoutError("the input has no layout; try (4,8):(8,1)")
        candidates = (
            index
            for index in indices
            if self.statements[index].kind != "check" and not self.is_noise(index)
        )
        last_index = next(candidates, indices[0])
        # A comment, or a log's `grid: (2,2,1)`, has lower priority than a layout before it.
        preferred = (
            index
            for index in itertools.chain([last_index], candidates)
            if not _is_incidental(self.statements[index])
        )
        preferred_index = next(preferred, last_index)
        return preferred_index if self.statements[preferred_index].has_layout else last_index

    def get_cached_outcome(self, index: int) -> Outcome | None:
        return self._outcomes.get(index)

    def set_outcome(self, index: int, outcome: Outcome) -> None:
        """Set the `outcome` of the statement `index` without evaluating it, as on cancellation."""
        self._outcomes[index] = outcome

    def compute_result(self, index: int, context: Context = BLOCKING_CONTEXT) -> Result[object]:
        """Return the result of the statement `index`, or raise its error."""
        outcome = self.compute_outcome(index, context)
        if isinstance(outcome, LayoutError):
            raise outcome
        return outcome

    def compute_display_result(
        self, index: int, context: Context = BLOCKING_CONTEXT
    ) -> Result[object]:
        """Return the result of the statement `index`, converted by `to_display_result`."""
        statement, result = self.statements[index], self.compute_result(index, context)
        is_literal = not statement.name and re.fullmatch(r"_?\d+", statement.source) is not None
        try:
            return to_display_result(result, is_literal)
        except LayoutError as error:
            error.position = statement.get_position(self.lines, 0, self.file)
            raise

    def compute_outcome(self, index: int, context: Context = BLOCKING_CONTEXT) -> Outcome:
        """Return the result or error of the statement `index`, after those of its dependencies."""
        stack = [index]  # explicit, so that a long dependency chain needs no recursion
        while stack:
            current = stack[-1]
            if current in self._outcomes:
                stack.pop()
            elif missing := [
                dependency
                for dependency in self.get_dependencies(current).values()
                if dependency not in self._outcomes
            ]:
                stack += missing
            else:
                outcome = self._evaluate_statement(current, context)
                if self.callbacks and self._tabulates_callbacks:
                    outcome = self._tabulate_bare_callback(current, outcome, context)
                self._outcomes[current] = outcome
        return self._outcomes[index]

    def get_dependencies(self, index: int) -> dict[QualifiedName, int]:
        """Map each name in the statement `index` that is not overridden to its definition."""
        return {
            path: resolution.index
            for path, resolution in self._resolve_names(index).items()
            if self._find_override(path, resolution) is None
        }

    def _resolve_names(self, index: int) -> dict[QualifiedName, NameResolution]:
        if index not in self._resolutions:
            statement = self.statements[index]
            paths = find_qualified_names(statement.source)
            resolutions = (
                self.symbol_table.resolve_name(path, statement.scope, index) for path in paths
            )
            self._resolutions[index] = dict(filter(None, resolutions))
        return self._resolutions[index]

    def _find_override(self, path: QualifiedName, resolution: NameResolution) -> Result[int] | None:
        """Return the override for the name `path`, which has the given `resolution`, or None.

        An override replaces every definition whose qualified name ends with the override's name.
        """
        if not self.overrides:
            return None
        name = strip_block_names(self.symbol_table.bindings[resolution.index].name)
        suffixes = (name[start:] for start in range(len(name)))
        return next(
            (
                self.overrides[candidate]
                for candidate in (path, *suffixes)
                if candidate in self.overrides
            ),
            None,
        )

    def collect_inputs(self, index: int, context: Context) -> dict[QualifiedName, Outcome]:
        """Return the outcome of each name in the statement `index` that has one."""
        inputs: dict[QualifiedName, Outcome] = {}
        for path, resolution in self._resolve_names(index).items():
            override = self._find_override(path, resolution)
            inputs[path] = override or _attach_warning(
                self._outcomes[resolution.index], resolution.warning_text
            )
        paths = find_qualified_names(self.statements[index].source)
        for path in paths if self.overrides or self._outer else ():
            if not any(path[:end] in inputs for end in range(1, len(path) + 1)):
                inputs |= self._resolve_external(path, context)
        if self._thread is not None and THREAD_INDEX in paths:
            inputs.setdefault(THREAD_INDEX, _intern_constant(self._thread))
        return inputs

    def _resolve_external(
        self, path: QualifiedName, context: Context
    ) -> dict[QualifiedName, Outcome]:
        """Resolve `path`, which this sheet does not define, in the overrides and outer sheets."""
        if path in self.overrides:
            return {path: self.overrides[path]}
        outer = self._outer
        while outer:
            if resolved := outer.symbol_table.resolve_name(path, (), len(outer.statements)):
                prefix, resolution = resolved
                override = self.overrides.get(prefix[-1:])
                return {
                    prefix: override
                    or _attach_warning(
                        outer.compute_outcome(resolution.index, context), resolution.warning_text
                    )
                }
            if outer._lookup and (outcomes := outer._lookup(path)):
                return outcomes
            outer = outer._outer
        if path[-1:] not in self.overrides or path[0] in LIBRARY_NAMESPACES:
            return {}
        warning_text = f"the value set for {path[-1]} is used for {'.'.join(path)}"
        return {
            path: _attach_warning(
                self.overrides[path[-1:]], warning_text if path[0] in CUDA_BUILTINS else None
            )
        }

    def _evaluate_statement(self, index: int, context: Context) -> Outcome:
        """Return the outcome of the statement `index`, whose dependencies must be evaluated."""
        statement, inputs = self.statements[index], self.collect_inputs(index, context)
        positions = self.find_placeholders(index)
        key = (statement.cache_key, *inputs.items())  # results hash by identity
        # A result that looked up a callback is valid only for that version of the file.
        callback_key, callback_names = (key, self.callbacks), list[str]()
        if not positions and (
            cached := self._reuse_result(key)
            or (self.callbacks and self._reuse_result(callback_key))
        ):
            return cached

        def find_callback(name: str) -> Callback | None:
            assert self.callbacks
            callback_names.append(name)
            return self.callbacks.find_callback(context, name)

        placeholder_names, dynamic_values = self.number_placeholders(index, positions)
        try:
            result = SheetEvaluator(
                context,
                inputs,
                placeholder_names,
                dynamic_values,
                find_callback=find_callback if self.callbacks else None,
            ).evaluate_statement(statement)
        except RecursionError:
            error = LayoutError(
                f"the expression exceeds the nesting limit of {limits.MAX_DEPTH}", 0
            )
        except LayoutError as raised:
            error = raised.with_traceback(None)
        else:
            self._result_cache[callback_key if callback_names else key] = result
            return result
        error.position = statement.get_position(
            self.lines, max(error.char_offset or 0, 0), self.file
        )
        return error

    def _reuse_result(self, key: Hashable) -> Result[object] | None:
        """Return the result for `key` from this sheet or its previous version, or None."""
        if cached := self._result_cache.get(key) or self._inherited_cache.get(key):
            self._result_cache[key] = cached
        return cached

    def _tabulate_bare_callback(self, index: int, outcome: Outcome, context: Context) -> Outcome:
        """Return the table of `outcome` if it is a callback in the unnamed statement `index`.

        Any other `outcome` is returned unchanged.
        """
        statement = self.statements[index]
        callback = outcome.value if isinstance(outcome, Result) else None
        if statement.name or not isinstance(callback, Callback):
            return outcome
        with IMPORT_LOCK:
            from layouts.sheets.callback_names import choose_extents, tabulate_callback

        key = callback, *choose_extents(callback, self._iter_extents(index, callback.name, context))
        try:
            result = self._reuse_result(key) or tabulate_callback(context, *key)
        except LayoutError as error:
            error.position = statement.get_position(self.lines, 0, self.file)
            return error.with_traceback(None)
        self._result_cache[key] = result
        return result

    def _iter_extents(
        self, index: int, callback_name: str, context: Context
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Yield the line and the extents of each table before statement `index`, nearest first.

        The statements that use `callback_name` come before the others.
        """
        users: list[int] = []
        values: list[int] = []
        for other in range(index)[::-1][:MAX_SHAPE_SEARCH_STATEMENTS]:
            statement = self.statements[other]
            if not statement.name and statement.source.isidentifier():
                continue  # it has no shape of its own
            if (callback_name,) in find_qualified_names(statement.source):
                users.append(other)
            elif statement.kind == "value":
                values.append(other)
        for other in (*users, *values):
            outcome = self.compute_outcome(other, context)
            if isinstance(outcome, Result) and isinstance(outcome.value, Table):
                yield self.statements[other].first_line + 1, outcome.value.extents
        if self._outer:
            yield from self._outer._iter_extents(
                len(self._outer.statements), callback_name, context
            )

    def number_placeholders(
        self, index: int, positions: list[int]
    ) -> tuple[dict[int, str], dict[str, int]]:
        """Return the name of each `?` at `positions` in the statement `index`, and its value."""
        first_number = self._preceding_placeholder_counts[index] + 1 if positions else 0
        placeholder_names = {
            position: f"?{number}" for number, position in enumerate(positions, first_number)
        }
        dynamic_values = {
            name: self.overrides[name,].value
            for name in placeholder_names.values()
            if (name,) in self.overrides
        }
        return placeholder_names, dynamic_values

    def find_placeholders(self, index: int) -> list[int]:
        expressions = (
            (path, self.statements[dependency].source)
            for path, dependency in self.get_dependencies(index).items()
        )
        types = frozenset(path for path, source in expressions if is_integer_type_name(source))
        return find_placeholders(self.statements[index].source, types)

    @cached_property
    def _preceding_placeholder_counts(self) -> list[int]:
        """The number of dynamic integers before each statement, for numbering them."""
        indices = range(len(self.statements))
        counts = (
            0 if self.is_noise(index) else len(self.find_placeholders(index)) for index in indices
        )
        return list(itertools.accumulate(counts, initial=0))


def _convert_override(name: str, value: object) -> int | DType | Layout:
    """Convert the override `value` of `name` to an integer, a type or a layout.

    A dynamic integer such as `?1` must be an integer.
    """
    if isinstance(value, Layout) and not name.startswith("?"):
        return value
    if isinstance(value, str) and not name.startswith("?") and (dtype := find_dtype(value)):
        return dtype
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise LayoutError(
            f"the value of {name} must be an integer, a type or a layout, not {value!r:.40}"
        ) from None


@lru_cache(maxsize=256)  # results are keyed by identity, so dependent statements stay cached
def _intern_constant(value: int | DType | Layout) -> Result[Any]:
    return Result(value)


def _attach_warning(outcome: Outcome, warning_text: str | None) -> Outcome:
    return (
        _add_warning_cached(outcome, warning_text)
        if warning_text and isinstance(outcome, Result)
        else outcome
    )


@lru_cache(maxsize=256)  # results are keyed by identity, so dependent statements stay cached
def _add_warning_cached(result: Result[object], text: str) -> Result[object]:
    return result.add_notes(make_warning(text))


def _is_incidental(statement: SheetStatement) -> bool:
    """Return whether `statement` is commented out, or is a log's labeled tuple or timestamp."""
    is_labeled = statement.is_from_log and statement.name and not statement.error_text
    tuple_or_time = re.fullmatch(r"\([\d\s,]*\)|\d\d?:\d\d(:\d\d)?", statement.source)
    is_timestamp = ":" in statement.source and re.search(
        r"(?i)time|date|elapsed", statement.name or ""
    )
    return statement.is_commented or bool(
        is_labeled and tuple_or_time and (is_timestamp or ":" not in statement.source)
    )


@lru_cache(maxsize=8)  # the UI calls this repeatedly, and compares results by identity
def to_display_result(result: Result[object], is_literal: bool = False) -> Result[object]:
    """Return `result` as it is displayed: a shape as its layout, and an atom as one operand.

    An integer is a shape only if `is_literal`, which means that it is the entire statement.
    """
    value = result.value
    if isinstance(value, Atom) and value.legality_result:
        return value.legality_result.add_notes(*result.notes)
    if isinstance(value, Atom):
        return get_member(result, value.primary_operand).add_notes(*result.notes)
    if isinstance(value, TritonEncoding):
        return value.build_sample_table().inherit_notes([result])
    if isinstance(value, TorchSize) or ((is_literal or is_shape(value)) and not result.report):
        return result.replace_value(to_layout(value))
    return result
