"""The inventory of the launches that a CUDA program reaches, including unevaluated ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layouts.core.findings import Span
from layouts.frontend.ast import FunctionDefinition, collect_identifiers
from layouts.frontend.interpreter.statements import CallSite, StatementExecutor, UnevaluatedLaunch
from layouts.frontend.launch_graph import LAUNCH_API, LaunchGraph


class LaunchPath(NamedTuple):
    """A `launch`, with the `calls` that lead to it from the function `entry_point`."""

    entry_point: FunctionDefinition
    calls: tuple[CallSite, ...]
    launch: CallSite | UnevaluatedLaunch

    @property
    def spans(self) -> tuple[Span, ...]:
        return (*(call.span for call in self.calls), self.launch.span)

    @property
    def functions(self) -> list[FunctionDefinition]:
        return [self.entry_point, *(call.function for call in self.calls)]

    @property
    def selectors(self) -> list[str]:
        """The values of `--instance` that select it: function names and line numbers."""
        names = (function.name for function in self.functions if function.name)
        return [*names, *(str(span.line) for span in self.spans)]


class LaunchInventory(NamedTuple):
    """The `paths` to a program's launches, and the `skipped_names` in branches not taken."""

    paths: Sequence[LaunchPath]
    skipped_names: frozenset[str] = frozenset()


def _list_paths(
    entry_point: FunctionDefinition, executor: StatementExecutor, *calls: CallSite
) -> Iterator[LaunchPath]:
    """Yield the path to each launch in the trace of `executor`, which `calls` lead to."""
    for record in executor.trace.launches:
        if isinstance(record, CallSite) and not record.launch:
            yield from _list_paths(entry_point, record.executor, *calls, record)
        else:
            yield LaunchPath(entry_point, calls, record)


def _get_executed_functions(paths: Sequence[LaunchPath]) -> set[FunctionDefinition]:
    """Return the functions that `paths` call or launch."""
    sites = (site for path in paths for site in (*path.calls, path.launch))
    return {site.function for site in sites if isinstance(site, CallSite)}


def build_inventory(
    graph: LaunchGraph,
    executors: dict[FunctionDefinition, StatementExecutor],
    file: str | None,
    instance: str | None,
) -> LaunchInventory:
    """Return the launches of the program in `file`.

    `executors` has each function that was evaluated without a caller. `instance` is the function
    name or the line number that selects launches, "" if `executors` has only the selected ones,
    and None to select all.
    """
    candidates = [
        path for function, executor in executors.items() for path in _list_paths(function, executor)
    ]
    launchers = [function for function in graph.launchers if function.span.file == file]
    called = _get_executed_functions(candidates)
    if instance == "":
        return LaunchInventory([path for path in candidates if path.entry_point not in called])
    called |= graph.find_callees(launchers)
    paths = [path for path in candidates if path.entry_point not in called]
    if instance:
        selected = [path for path in paths if instance in path.selectors]
        return LaunchInventory(
            selected or [path for path in candidates if instance in path.selectors]
        )
    executed = _get_executed_functions(paths) | {path.entry_point for path in paths}
    for function in launchers:
        names = collect_identifiers(function)
        has_launch = names & graph.kernel_names or any(map(LAUNCH_API.fullmatch, names))
        if function.name and has_launch and function not in called and function not in executors:
            reason = f"{function.name} cannot be evaluated"
            paths.append(LaunchPath(function, (), UnevaluatedLaunch(function.span, reason, names)))
    sites = {
        (path.launch.function.name, path.launch.span)
        for path in paths
        if isinstance(path.launch, CallSite)
    }
    entry_points = [function for function in executors if function not in called]
    site_counts = Counter(name for name, _ in sites)
    skipped_names = graph.find_skipped_names(entry_points, executed | {*entry_points}, site_counts)
    return LaunchInventory(paths, frozenset(skipped_names))
