"""Finds a CUDA program's kernels and the functions that launch them, from the syntax alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from layouts.frontend.ast import (
    CallExpression,
    FunctionDefinition,
    Statement,
    collect_definitions,
    collect_identifiers,
    get_unqualified_name,
    iter_nodes,
)

LAUNCH_API = re.compile(
    r"cu(da)?Launch(?!HostFunc|Config|Attribute)\w*|cu(da)?Graph\w*KernelNode(SetParams)?"
    r"|cu(da)?GraphAddNode|launch_kernel_on_cluster|kernel_launch"
)
# These take a kernel or a function, and do not call it.
INSPECTION_API = re.compile(r"cu(da)?(Func|Occupancy|GetFunc|GetKernel)\w*|move|forward|printf")


def _list_calls(tree: object) -> list[CallExpression]:
    return [node for node in iter_nodes(tree) if isinstance(node, CallExpression)]


def _count_launch_sites(tree: object) -> Counter[str]:
    """Return the number of `name<<<...>>>` expressions in `tree`, by name."""
    return Counter(
        get_unqualified_name(call.function) for call in _list_calls(tree) if call.keywords
    )


class LaunchGraph:
    """The call graph of `statements` by names, which over-approximates what can launch a kernel.

    `launchers` are the host functions that launch one, directly or through calls.
    `loop_step_budget` is the number of steps that remain for unrolling loops that launch.
    """

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.kernel_names = frozenset(_count_launch_sites(tuple(statements))) - {""}
        self.launchers: dict[FunctionDefinition, None] = {}
        self.launcher_names: set[str] = set()
        self.loop_step_budget = 100_000
        functions = [
            definition
            for definition in collect_definitions(tuple(statements))
            if isinstance(definition, FunctionDefinition)
            and definition.name not in self.kernel_names
        ]
        while added := [
            function
            for function in functions
            if function not in self.launchers and self.can_launch(collect_identifiers(function))
        ]:
            self.launchers |= dict.fromkeys(added)
            self.launcher_names.update(function.name for function in added if function.name)

    def can_launch(self, names: Iterable[str]) -> bool:
        """Return whether code that mentions `names` may launch a kernel."""
        return any(
            name in self.kernel_names or name in self.launcher_names or LAUNCH_API.fullmatch(name)
            for name in names
        )

    def find_callees(self, callers: Iterable[FunctionDefinition]) -> set[FunctionDefinition]:
        """Return the launchers that `callers` call by name, apart from recursive calls."""
        calls = {
            (caller, get_unqualified_name(call.function))
            for caller in callers
            for call in _list_calls(caller)
        }
        return {
            launcher
            for launcher in self.launchers
            if launcher.name
            and any(name == launcher.name and caller is not launcher for caller, name in calls)
        }

    def find_skipped_names(
        self,
        entry_points: Iterable[FunctionDefinition],
        executed: set[FunctionDefinition],
        site_counts: Counter[str],
    ) -> set[str]:
        """Return the names in launches that `entry_points` reach only by branches not taken.

        `executed` are the functions on the path to a launch that was evaluated, and `site_counts`
        has the number of lines on which each kernel was launched.
        """
        reachable = set(entry_points)
        while added := self.find_callees(reachable) - reachable:
            reachable |= added
        names = {
            name for function in reachable - executed for name in collect_identifiers(function)
        }
        named_functions = tuple(function for function in reachable if function.name)
        return names | set(_count_launch_sites(named_functions) - site_counts)
