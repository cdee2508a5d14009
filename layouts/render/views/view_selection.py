"""Selection of the views that apply to a result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from layouts.core.dtypes import DTYPES, DType
from layouts.core.layout import Layout
from layouts.core.linear_layout import LinearLayout
from layouts.core.pointer import Pointer
from layouts.core.result import Result
from layouts.core.table import Table
from layouts.core.tensor import Tensor, ThreadValueLayout, get_dtype, get_layout
from layouts.core.thread_slice import ThreadSlice
from layouts.hardware.waves import Wave, get_assumed_wave
from layouts.render.views.base import TableView
from layouts.render.views.memory_order import MemoryView
from layouts.render.views.plane import Coordinate, GridPlane, ModeChoice

# Other views are imported where they are constructed, to keep startup fast for a layout.
if TYPE_CHECKING:
    from layouts.atoms.ownership import OwnershipTable
    from layouts.hardware.access_costs import BankCost, BankPhase

# The markers of a conflict and of the rest of its phase. Machine-readable output uses ASCII.
ASCII_MARKERS, UNICODE_MARKERS = "!>", "✗•"
VIEW_NAMES = (
    "offsets",
    "memory",
    "banks",
    "owners",
    "thread",
    "tiles",
    "waves",
    "check",
    "boxes",
    "tmem",
    "moves",
)


@dataclass(frozen=True)
class ViewSettings:
    """The user's display options. Each view reads the ones that apply to it.

    `modes` and `slice_coordinate` select the plane. `isolated_threads` restricts the owners view.
    `phase` and `markers` apply to the banks view, as does `dtype` if the value has no element type.
    """

    modes: ModeChoice = "all"
    slice_coordinate: Coordinate = ()
    dtype: DType = DTYPES["f16"]
    isolated_threads: range | None = None
    phase: tuple[BankCost, BankPhase] | None = None
    markers: str = ASCII_MARKERS
    get_wave: Callable[[], Wave] = get_assumed_wave  # lazy, because querying the GPU is slow

    def build_plane(self, table: Table) -> GridPlane:
        return GridPlane.from_table(table, self.modes, self.slice_coordinate)


def get_bank_costs(result: Result[object]) -> tuple[BankCost, ...]:
    """Return the costs of the shared memory accesses in the report of `result`."""
    if result.report is None:
        return ()
    from layouts.hardware.access_costs import BankCost
    from layouts.hardware.tuner import TuningReport

    if isinstance(result.report, BankCost):
        return (result.report,)
    return result.report.best_costs if isinstance(result.report, TuningReport) else ()


def get_view_factories(
    result: Result[object], settings: ViewSettings
) -> dict[str, Callable[[], TableView]]:
    """Return a factory for each view of `result` by name, the most informative first."""
    table = result.value
    if not isinstance(table, Table):
        return {}
    plane = settings.build_plane(table)
    factories: dict[str, Callable[[], TableView]] = {}
    if result.report:
        from layouts.render.views.mismatches import CheckView
        from layouts.sheets.checks import CheckReport

        validation = result.report.validation if isinstance(result.report, CheckReport) else None
        if validation is not None and validation.expected.extents == table.extents:
            factories["check"] = lambda: CheckView(validation, plane)
    thread_slice = getattr(table, "thread_slice", None)
    if isinstance(thread_slice, ThreadSlice) and thread_slice.is_traceable:
        factories["thread"] = lambda: _build_thread_slice_view(table, thread_slice, settings)
    if layout := get_layout(table):
        return factories | _get_layout_view_factories(layout, result, settings, plane)
    if isinstance(table, LinearLayout):
        return factories | _get_linear_view_factories(table, result, settings, plane)
    return factories | _get_table_view_factories(table, settings, plane)


def _get_table_view_factories(
    table: Table, settings: ViewSettings, plane: GridPlane
) -> dict[str, Callable[[], TableView]]:
    """Return the view factories for a `table` that is neither a layout nor a linear layout."""
    from layouts.atoms.conversion import LayoutConversion
    from layouts.atoms.ownership import OwnershipTable
    from layouts.render.views.charts import Chart, ChartView
    from layouts.render.views.threads import MoveView, OwnerView
    from layouts.render.views.tiles import LoadedTileView, TiledArrayView, WaveView
    from layouts.tiling.raster import Raster
    from layouts.tiling.tile_views import LoadedTile, TileView

    factories: dict[str, Callable[[], TableView]] = {}
    if isinstance(table, Chart):
        chart_plane = GridPlane.from_table(
            table,
            table.default_modes if settings.modes == "auto" else settings.modes,
            settings.slice_coordinate,
        )
        return {table.name: lambda: ChartView(table, chart_plane)}
    if isinstance(table, LayoutConversion):
        return {"moves": lambda: MoveView(table, plane)}
    if isinstance(table, OwnershipTable):
        return {"owners": lambda: OwnerView(table, plane, settings.isolated_threads)}
    if isinstance(table, TileView):
        factories["tiles"] = lambda: TiledArrayView(table, plane)
    elif isinstance(table, Raster):
        factories["waves"] = lambda: WaveView(
            table, table.resolve_wave(settings.get_wave).block_count, plane
        )
    return factories | {
        "offsets": lambda: (LoadedTileView if isinstance(table, LoadedTile) else TableView)(
            table, plane
        )
    }


def _build_thread_slice_view(
    table: Table, thread_slice: ThreadSlice, settings: ViewSettings
) -> TableView:
    from layouts.atoms.predicates import PredicateMask
    from layouts.render.views.thread_slice import ThreadSliceView

    mask = table if isinstance(table, PredicateMask) else None
    return ThreadSliceView(
        thread_slice, settings.build_plane(thread_slice.source_layout), get_dtype(table), mask
    )


@lru_cache(maxsize=2)  # the TUI builds the table in the background, then draws it
def _get_ownership_table(tv_layout: ThreadValueLayout | LinearLayout) -> OwnershipTable:
    from layouts.atoms.ownership import OwnershipTable

    return OwnershipTable(tv_layout)


def _build_owner_view(
    tv_layout: ThreadValueLayout | LinearLayout, settings: ViewSettings
) -> TableView:
    from layouts.render.views.threads import OwnerView

    ownership = _get_ownership_table(tv_layout)
    return OwnerView(ownership, settings.build_plane(ownership), settings.isolated_threads)


def _build_bank_view(
    layout: Layout | LinearLayout, result: Result[object], settings: ViewSettings, plane: GridPlane
) -> TableView:
    """Return the banks view of `layout` for the selected phase, or else the worst one.

    The selection in `settings` applies only if it belongs to one of the accesses of `result`.
    """
    from layouts.hardware.transactions import ROW_BYTES
    from layouts.render.views.threads import BankView

    costs, value = get_bank_costs(result), result.value
    base_address = value.pointer.address % ROW_BYTES if isinstance(value, Tensor) else 0
    selected_phase = settings.phase if settings.phase and settings.phase[0] in costs else None
    cost, phase = selected_phase or ((costs[0], costs[0].worst_phase) if costs else (None, None))
    return BankView(
        layout,
        get_dtype(value) or settings.dtype,
        plane,
        base_address,
        cost,
        phase,
        settings.markers,
    )


def _get_linear_view_factories(
    linear_layout: LinearLayout, result: Result[object], settings: ViewSettings, plane: GridPlane
) -> dict[str, Callable[[], TableView]]:
    """Return the view factories for `linear_layout`: offsets, and either owners or banks."""
    offset_factories = {"offsets": lambda: TableView(linear_layout, plane)}
    if linear_layout.tile:
        return {"owners": lambda: _build_owner_view(linear_layout, settings)} | offset_factories
    bank_factories = {"banks": lambda: _build_bank_view(linear_layout, result, settings, plane)}
    return bank_factories | offset_factories if result.report else offset_factories | bank_factories


def _get_descriptor_view_factories(
    layout: Layout, result: Result[object], plane: GridPlane
) -> dict[str, Callable[[], TableView]]:
    """Return the factory of the TMA box view or the tensor memory view, if either applies."""
    from layouts.descriptors.tma import TensorMapReport
    from layouts.hardware.tmem import TmemReport, find_tmem_report
    from layouts.render.views.descriptors import TmaBoxView, TmemView

    report, dtype = result.report, get_dtype(result.value)
    if isinstance(report, TensorMapReport):
        return {"boxes": lambda: TmaBoxView(layout, report, plane)}
    if dtype and isinstance(tmem_report := find_tmem_report(result.value), TmemReport):
        return {"tmem": lambda: TmemView(layout, dtype, tmem_report, plane)}
    return {}


def _get_layout_view_factories(
    layout: Layout, result: Result[object], settings: ViewSettings, plane: GridPlane
) -> dict[str, Callable[[], TableView]]:
    """Return the view factories for `layout`, which is the layout of the value of `result`."""
    costs, value, index_map = get_bank_costs(result), result.value, result.index_map
    tile = value.tile if isinstance(value, ThreadValueLayout) else None
    pointer = value.pointer if isinstance(value, Tensor) else Pointer()

    def build_bank_view() -> TableView:
        return _build_bank_view(layout, result, settings, plane)

    factories: dict[str, Callable[[], TableView]] = {"banks": build_bank_view} if costs else {}
    if pointer.space == "tmem" or (result.report and not costs):
        factories |= _get_descriptor_view_factories(layout, result, plane)
    if isinstance(value, ThreadValueLayout) and layout.rank == 2:
        factories["owners"] = lambda: _build_owner_view(value, settings)
    if index_map and index_map.size == layout.size:
        from layouts.render.views.algebra import ResultView

        if index_map.tile_index:
            factories["tiles"] = lambda: ResultView(layout, index_map, plane, color_by_tile=True)
        factories["offsets"] = lambda: ResultView(layout, index_map, plane, color_by_tile=False)
    else:
        factories["offsets"] = lambda: TableView(layout, plane)
    if not isinstance(layout.offset, tuple):
        factories["memory"] = lambda: MemoryView(layout, plane)
        if not tile and pointer.space in ("smem", "generic"):
            factories["banks"] = build_bank_view
    return factories
