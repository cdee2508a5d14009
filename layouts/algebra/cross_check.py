"""Cross-check of a table that NumPy computed against the DSL's own `crd2idx`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from layouts.algebra import laws
from layouts.algebra.slices import apply_offset_and_swizzle
from layouts.core.context import Context
from layouts.core.dsl_requests import DslOffsetQuery, DslSymbol
from layouts.core.errors import DslMissingError, LayoutError
from layouts.core.int_tuple import format_coordinate, format_tuple, idx2crd, split_index
from layouts.core.layout import Layout

MAX_EXHAUSTIVE_CELLS = 1024
SAMPLE_CELLS = 256


@dataclass(frozen=True)
class CrossCheck:
    """The outcome of comparing `checked_count` of a layout's cells with the DSL's.

    `reason` says where the DSL disagrees, or why it returned no result.
    """

    status: Literal["agrees", "disagrees", "no answer", "no DSL"]
    version: str = ""
    checked_count: int = 0
    cell_count: int = 0
    reason: str = ""

    def format_summary(self, *, brief: bool = False) -> str:
        """Return the outcome as one line, without the version and cell count if `brief`."""
        name = "DSL" if brief else f"CuTe DSL {self.version}"
        if self.status == "agrees":
            noun = "sampled cells" if self.checked_count < self.cell_count else "cells"
            return f"{name} agrees" + ("" if brief else f" on all {self.checked_count:,} {noun}")
        if self.status == "disagrees":
            return f"{name} DISAGREES {self.reason}"
        if self.status == "no answer":
            return f"NOT confirmed: {self.reason}"
        return "not confirmed: the CuTe DSL is not installed"


def cross_check_layout(context: Context, layout: Layout) -> CrossCheck:
    """Compare the cells of `layout`, or a sample if it is large, with the DSL's `crd2idx`."""
    try:
        indices = laws.sample_indices(layout, MAX_EXHAUSTIVE_CELLS, SAMPLE_CELLS)
        coordinates = tuple(idx2crd(index, layout.shape) for index in indices.tolist())
        version = context.send_request(DslSymbol("__version__"))
        dsl_cells = context.send_request(DslOffsetQuery(layout, coordinates))
    except DslMissingError:
        return CrossCheck("no DSL")
    except LayoutError as error:
        return CrossCheck("no answer", reason=error.message)
    for index, dsl_cell, numpy_cell in zip(
        indices.tolist(), dsl_cells, layout.evaluate_at_index(indices).tolist(), strict=True
    ):
        if isinstance(layout.offset, tuple):
            dsl_cell = apply_offset_and_swizzle(layout, dsl_cell)
        else:  # the DSL stores an offset only under a swizzle
            dsl_cell += layout.base if layout.swizzle else layout.offset
        if dsl_cell != (expected := layout.unflatten_cell(numpy_cell)):
            coordinate = format_coordinate(split_index(index, layout.extents))
            difference = f"the DSL returns {format_tuple(dsl_cell)}, not {format_tuple(expected)}"
            return CrossCheck("disagrees", version, reason=f"at {coordinate}: {difference}")
    return CrossCheck("agrees", version, len(indices), layout.size)
