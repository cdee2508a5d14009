"""A derivation, its steps, and the layouts that are drawn for each step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from layouts.core.errors import LayoutError
from layouts.core.index_map import IndexMap
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.table import IntArray
from layouts.core.tensor import get_layout
from layouts.sheets.value_types import format_value


@dataclass(frozen=True)
class Panel:
    """An operand or the result of a step, as it is drawn.

    `index_map` maps an index of the figure's domain to an index of `layout`; None is the identity.
    With an `offset_count`, the offsets from 0 to that count are drawn instead of the coordinates.
    """

    name: str
    layout: Layout
    index_map: IndexMap | None = None
    offset_count: int = 0

    def to_panel_index(self, domain_index: IntArray) -> IntArray:
        """Return the index in `layout` for each `domain_index`, or -1 where there is none."""
        return self.index_map.to_operand_index(domain_index) if self.index_map else domain_index

    def to_domain_index(self, panel_index: IntArray) -> IntArray:
        """Return an index of the domain for each `panel_index`, or -1 where there is none."""
        return self.index_map.to_result_index(panel_index) if self.index_map else panel_index


@dataclass(frozen=True)
class Figure:
    """The `panels` of a step, with the result last, linked through the indices of `domain`.

    `tile_index` maps an index of `domain` to its tile, if the cells are colored by tile. A figure
    without a `domain` has only the operands of a failed step, which are not linked.
    """

    panels: tuple[Panel, ...] = ()
    domain: Layout | None = None
    tile_index: Layout | None = None


@dataclass(frozen=True, eq=False)
class Step:
    """A self-contained sheet `expression`, which computes the value named `symbol`.

    `result` is None if the expression has an error. `failure` is set on the step at which the
    derivation stops.
    """

    symbol: str
    expression: str
    explanation: str
    result: Result[object] | None
    figure: Figure
    failure: str | None = None

    @property
    def layout(self) -> Layout | None:
        return get_layout(self.result.value) if self.result else None

    @property
    def value_text(self) -> str | None:
        return format_value(self.result.value) if self.result else None

    @property
    def equation(self) -> str:
        """The symbol, the expression and the value, without a part that repeats another."""
        parts = (self.symbol, self.expression, self.value_text)
        return " = ".join(dict.fromkeys(filter(None, parts)))

    def to_json(self) -> dict[str, Any]:
        layout = self.layout
        return {
            "name": self.symbol,
            "expression": self.expression,
            "layout": layout and str(layout),
            "offset": layout and layout.offset,
            "text": self.value_text,
            "explanation": self.explanation,
            "ok": self.failure is None,
            "failure": self.failure,
        }


@dataclass(frozen=True, eq=False)
class Derivation:
    """The `steps` that compute `expression` by its `definition`.

    The last step has either the value of `outcome` or a `failure`. `definition` is empty if the
    operation is not defined in terms of others.
    """

    expression: str
    definition: str
    steps: tuple[Step, ...]
    outcome: Result[object] | LayoutError

    @property
    def failure(self) -> str | None:
        return self.steps[-1].failure
