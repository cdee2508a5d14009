"""Sequences of law-checked algebra operations, used to build tilings and partitions."""

from __future__ import annotations

from dataclasses import dataclass, field

from layouts.algebra.composition import composition
from layouts.algebra.divides import divide_layout
from layouts.algebra.inverses import right_inverse
from layouts.algebra.modes import coalesce
from layouts.core.context import Context
from layouts.core.int_tuple import IntTuple
from layouts.core.layout import Layout
from layouts.core.result import Note, Result
from layouts.core.tiler import Tiler


@dataclass(frozen=True)
class OperationChain:
    """Runs algebra operations, returns their values, and collects their broken laws.

    Their other notes are discarded, because they refer to intermediate layouts that the user never
    wrote.
    """

    context: Context
    broken_laws: list[Note] = field(default_factory=list)

    def unwrap_result[Value](self, result: Result[Value]) -> Value:
        """Record the broken laws of `result`, and return its value."""
        self.broken_laws.extend(law for law in result.laws if law.status == "broken")
        return result.value

    def build_result[Value](self, value: Value, *notes: Note) -> Result[Value]:
        """Return a `Result` of `value` with the recorded broken laws and `notes`."""
        return Result(value).add_notes(*self.broken_laws, *notes)

    def compose(self, lhs: Layout, rhs: Tiler) -> Layout:
        return self.unwrap_result(composition(self.context, lhs, rhs))

    def divide(self, grouping: str, target: Layout, tiler: Tiler) -> Layout:
        """Divide `target` by `tiler`. `grouping` is "logical", "zipped", "tiled" or "flat"."""
        return self.unwrap_result(divide_layout(self.context, grouping, target, tiler))

    def invert(self, layout: Layout) -> Layout:
        """Return the right inverse of `layout`."""
        return self.unwrap_result(right_inverse(self.context, layout))

    def coalesce(self, layout: Layout, profile: IntTuple | None = None) -> Layout:
        return self.unwrap_result(coalesce(self.context, layout, profile))


def make_1d_layout(size: int) -> Layout:
    """Return the layout `size:1`, or `1:0` if `size` is 1.

    As a tiler, it selects the first `size` elements of a mode.
    """
    return Layout(size, int(size > 1))
