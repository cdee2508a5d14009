"""An undo log of variable writes, so that control-flow paths can be interpreted in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from layouts.frontend.interpreter.lazy_values import Lazy, Variable


class JournalCheckpoint(NamedTuple):
    """The lengths of a `WriteJournal`'s logs, and its logical time, at one point."""

    write_count: int
    read_count: int
    time: int


@dataclass
class WriteJournal:
    """The log of variable writes and reads, with a logical clock."""

    # each written variable, with its previous value
    writes: list[tuple[Variable, Lazy]] = field(default_factory=list)
    reads: list[Variable] = field(default_factory=list)
    time: int = 0

    def advance_time(self) -> int:
        self.time += 1
        return self.time

    def create_checkpoint(self) -> JournalCheckpoint:
        return JournalCheckpoint(len(self.writes), len(self.reads), self.time)

    def write_variable(self, variable: Variable, value: Lazy) -> None:
        self.writes.append((variable, variable.value))
        variable.value, variable.modified_time = value, self.advance_time()

    def collect_writes(self, checkpoint: JournalCheckpoint) -> dict[Variable, list[Lazy]]:
        """Return each variable written since `checkpoint`, with its previous values, oldest first.

        Variables created after `checkpoint` are omitted.
        """
        history: dict[Variable, list[Lazy]] = {}
        for variable, old_value in self.writes[checkpoint.write_count :]:
            if variable.created_time <= checkpoint.time:
                history.setdefault(variable, []).append(old_value)
        return history

    def restore_checkpoint(self, checkpoint: JournalCheckpoint) -> None:
        """Reset the variables that existed at `checkpoint` to the values that they had then.

        The log is not truncated, because an enclosing join point may need the overwritten values.
        """
        for variable, (old_value, *_) in self.collect_writes(checkpoint).items():
            if variable.value is not old_value:
                self.write_variable(variable, old_value)

    @contextlib.contextmanager
    def isolate_writes(self) -> Iterator[None]:
        """On exit, undo the block's writes to existing variables and discard its log entries."""
        checkpoint = self.create_checkpoint()
        try:
            yield
        finally:
            self.restore_checkpoint(checkpoint)
            del self.writes[checkpoint.write_count :], self.reads[checkpoint.read_count :]

    def has_order_dependence(self, checkpoints: list[JournalCheckpoint]) -> bool:
        """Return whether an interval between `checkpoints` writes what another one accesses."""
        first, last = checkpoints[0], checkpoints[-1]
        if first.write_count == last.write_count:
            return False
        writes, accesses = [], []
        for start, end in zip(checkpoints, checkpoints[1:], strict=False):  # noqa: RUF007
            modified = (
                variable for variable, _ in self.writes[start.write_count : end.write_count]
            )
            writes.append(
                {
                    variable
                    for variable in modified
                    if variable.created_time <= first.time and not variable.value.is_volatile
                }
            )
            accesses.append(writes[-1] | {*self.reads[start.read_count : end.read_count]})
        return any(
            modified & accessed
            for index, modified in enumerate(writes)
            for other_index, accessed in enumerate(accesses)
            if index != other_index
        )


class IncomingPath(NamedTuple):
    """The variable values at the end of one path into a join point, and its return value."""

    state: dict[Variable, Lazy]
    value: Lazy | None


class JoinPoint:
    """A point where control-flow paths merge: the end of a branch, a loop or a function."""

    def __init__(self, journal: WriteJournal) -> None:
        self.journal, self.start = journal, journal.create_checkpoint()
        self.paths: list[IncomingPath] = []

    def add_path(self, value: Lazy | None = None) -> None:
        """Record the current state as an incoming path, with `value` as its return value."""
        writes = self.journal.writes[self.start.write_count :]
        self.paths.append(IncomingPath({variable: variable.value for variable, _ in writes}, value))

    def iter_incoming_values(self) -> Iterator[tuple[Variable, list[Lazy]]]:
        """Yield each variable that any path wrote, with its value at the end of every path."""
        initial_values = dict(reversed(self.journal.writes[self.start.write_count :]))
        for variable, initial_value in initial_values.items():
            yield variable, [path.state.get(variable, initial_value) for path in self.paths]
