"""Evaluation and recording of the steps of one derivation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from layouts.core.context import Context
from layouts.core.errors import CancelledError, LayoutError
from layouts.core.index_map import build_gather_map
from layouts.core.int_tuple import unflatten
from layouts.core.layout import Layout, concatenate_layouts, make_compact_layout, make_flat_layout
from layouts.core.result import Remark, Result
from layouts.core.tensor import get_layout
from layouts.core.tiler import Tiler
from layouts.derivations.expressions import format_call, format_concatenation, format_tiler
from layouts.derivations.steps import Figure, Panel, Step
from layouts.sheets.sheet import Outcome, Sheet

MAX_OPERAND_PANELS = 3
# Returns the figure of a step, given its layout.
type FigureFactory = Callable[[Layout], Figure]


class StepFailed(Exception):
    """Raised after a failing step is recorded, to stop the derivation."""


def link_operand(name: str, operand: Layout, index_layout: Layout) -> Panel:
    """Return the panel of `operand`, whose index `index_layout(i)` corresponds to index i."""
    return Panel(name, operand, build_gather_map(operand, index_layout))


def make_mode_index(modes: Sequence[Layout], mode_index: int) -> Layout:
    """Return the layout from an index of the concatenated `modes` to one of mode `mode_index`."""
    return make_flat_layout(
        [(mode.size, int(index == mode_index)) for index, mode in enumerate(modes)]
    )


def concatenate_tree(tree: Any) -> Layout:
    """Return the layout whose modes are nested like `tree`, a nested tuple of layouts."""
    layout: Layout = (
        concatenate_layouts(map(concatenate_tree, tree)) if isinstance(tree, tuple) else tree
    )
    return layout


def split_leaves(layout: Layout) -> Any:
    """Return the leaves of `layout` as layouts, in a tuple that is nested like its shape."""
    return unflatten((Layout(*leaf) for leaf in layout.leaves), layout.shape)


def evaluate_expression(context: Context, expression: str) -> Outcome:
    """Return the result or the error of the self-contained `expression`."""
    outcome = Sheet(expression).compute_outcome(0, context)
    if isinstance(outcome, CancelledError):
        raise outcome
    return outcome


def describe_failure(outcome: Outcome) -> str | None:
    """Return the error of `outcome`, or the law that it violates and the cause, or else None."""
    if isinstance(outcome, LayoutError):
        return outcome.message
    if not outcome.broken_law:
        return None
    causes = (
        note.text for note in outcome.notes if isinstance(note, Remark) and note.level == "info"
    )
    return "; ".join([outcome.broken_law.text, *causes])


@dataclass
class DerivationBuilder:
    """Evaluates each step's expression as a sheet, and appends the step to `steps`.

    A step with an error raises `StepFailed`. One that violates its law does so only if
    `stops_at_broken_law`: a divide's law exempts overhanging cells that a composition's does not.
    """

    context: Context
    stops_at_broken_law: bool
    steps: list[Step] = field(default_factory=list)

    def add_step(
        self,
        symbol: str,
        expression: str,
        explanation: str,
        operands: Sequence[Panel] = (),
        *,
        source_name: str = "",
        build_figure: FigureFactory | None = None,
    ) -> Layout:
        """Record the step that computes `symbol`, and return its layout.

        `operands` are linked to the indices of that layout. With a `source_name`, the operation's
        first operand precedes them under that name. `build_figure` replaces the default figure.
        """
        outcome = evaluate_expression(self.context, expression)
        if isinstance(outcome, LayoutError):
            figure = Figure(tuple(Panel(panel.name, panel.layout) for panel in operands))
            self.steps.append(Step(symbol, expression, explanation, None, figure, outcome.message))
            raise StepFailed
        layout, index_map = get_layout(outcome.value), outcome.index_map
        if layout is None:  # an integer, which is always the last step
            figure = Figure(tuple(operands))
        elif build_figure:
            figure = build_figure(layout)
        else:
            panels, tile_index = [*operands], None
            if source_name and index_map and index_map.size == layout.size:
                panels = [panel for panel in panels if panel.name != source_name]
                panels.insert(0, Panel(source_name, index_map.operand, index_map))
                tile_index = None if index_map.slice_index else index_map.tile_index
            # A result that violates its law may have another size than its operands imply.
            panels = [
                panel for panel in panels if (panel.index_map or panel.layout).size == layout.size
            ]
            figure = Figure(
                (*panels[:MAX_OPERAND_PANELS], Panel(symbol, layout)), layout, tile_index
            )
        failure = describe_failure(outcome) if self.stops_at_broken_law else None
        self.steps.append(Step(symbol, expression, explanation, outcome, figure, failure))
        if failure:
            raise StepFailed
        return layout or Layout(1, 0)

    def add_call(
        self, symbol: str, name: str, source: Panel, *arguments: object, explanation: str
    ) -> Layout:
        """Record the step `name(source, *arguments)`, and return its layout."""
        expression = format_call(name, source.layout, *arguments)
        return self.add_step(symbol, expression, explanation, [source], source_name=source.name)

    def add_composition(
        self, symbol: str, lhs: Panel, rhs: Tiler, rhs_name: str, explanation: str
    ) -> Layout:
        """Record the step `lhs o rhs`, with both operands drawn, and return its layout."""
        operands = [lhs, *([Panel(rhs_name, rhs)] if isinstance(rhs, Layout) else [])]
        expression = format_call("composition", lhs.layout, format_tiler(rhs))
        return self.add_step(symbol, expression, explanation, operands, source_name=lhs.name)

    def add_concatenation(
        self, symbol: str, modes: Mapping[str, Layout], explanation: str
    ) -> Layout:
        """Record the step that concatenates the named `modes`, and return its layout."""
        layouts = tuple(modes.values())
        operands = [
            link_operand(name, mode, make_mode_index(layouts, index))
            for index, (name, mode) in enumerate(modes.items())
        ]
        return self.add_step(symbol, format_concatenation(layouts), explanation, operands)

    def add_regrouping(
        self, symbol: str, source: Panel, regroup: Callable[[Layout], Any], explanation: str
    ) -> Layout:
        """Record the step that rearranges the modes of `source`, and return its layout.

        `regroup` returns the sublayouts of its argument, nested as the result's modes are.
        """
        layout = source.layout
        prefix = layout.text.removesuffix(str(layout.strided_part))
        index_layout = concatenate_tree(regroup(make_compact_layout(layout.shape)))
        return self.add_step(
            symbol,
            prefix + format_concatenation(regroup(layout.strided_part)),
            explanation,
            [link_operand(source.name, layout, index_layout)],
        )

    def color_by_tile(self) -> None:
        """Color the last step, whose layout has the modes (tile, rest), by its second mode."""
        step = self.steps[-1]
        if step.layout and step.layout.rank == 2:
            tile_index = make_mode_index(step.layout.modes, 1)
            self.replace_figure(replace(step.figure, tile_index=tile_index))

    def replace_figure(self, figure: Figure) -> None:
        """Replace the figure of the last step."""
        self.steps[-1] = replace(self.steps[-1], figure=figure)

    def get_result(self) -> Result[object] | None:
        """Return the result of the last step, or None if there is none."""
        return self.steps[-1].result if self.steps else None


def format_mode_name(name: str, path: Sequence[int]) -> str:
    """Return the name of the mode at `path` of the layout `name`, such as `A0` or `A1.0`."""
    return name + ".".join(map(str, path))
