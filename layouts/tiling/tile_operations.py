"""Sheet operations on tile views and launch orders."""

from __future__ import annotations

from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.int_tuple import IntTuple, format_tuple, get_modes
from layouts.core.operation import PreservedAttributes, operation
from layouts.core.properties import analyze_injectivity
from layouts.core.result import Result, make_info, make_warning
from layouts.core.tensor import Tensor
from layouts.formulas.formula import Formula
from layouts.tiling.raster import LaunchOrder, Raster, build_launch_order, require_grid
from layouts.tiling.tile_views import MAX_COUNTED_TILE_SIZE, LoadedTile, TileView

TILE_VIEW_GROUP, LAUNCH_ORDER_GROUP = "Tile views", "Launch order"


def _build_tile_view(
    array: Tensor,
    shape: IntTuple,
    steps: IntTuple,
    order: IntTuple | str,
    dtype: DType | None,
    gather_axis: int | None = None,
) -> TileView:
    """Build a view of `array`. `order` is "C", "F" or a permutation of its axes."""
    axes = tuple(range(array.rank))
    axis_order = {"C": axes, "F": axes[::-1]}.get(str(order), get_modes(order))
    array_dtype = array.pointer.dtype
    if array_dtype and dtype and array_dtype.bits != dtype.bits:
        raise LayoutError(
            f"the array has {array_dtype.bits}-bit elements, but {dtype} has {dtype.bits} bits"
        )
    return TileView(
        array.mapping,
        get_modes(shape),
        get_modes(steps),
        axis_order,
        gather_axis,
        dtype or array_dtype,
    )


def _warn_if_aliased[Stored: (TileView, LoadedTile)](
    value: Stored, collision: object
) -> Result[Stored]:
    """Return `value`, with a warning about duplicate stores if `collision` is set."""
    notes = (make_warning(f"a store through the view would write an element twice: {collision}"),)
    return Result(value, notes if collision else ())


@operation(TILE_VIEW_GROUP, "partition_view((6,10):(10,1), (4,4))", PreservedAttributes.POINTER)
def partition_view(
    array: Tensor, shape: IntTuple, order: IntTuple | str = "C", dtype: DType | None = None
) -> Result[TileView]:
    """The array divided into adjacent tiles. `order` is "C", "F" or a permutation of the axes."""
    return strided_view(array, shape, shape, order, dtype)


@operation(TILE_VIEW_GROUP, "strided_view(16:1, 2, 3)", PreservedAttributes.POINTER)
def strided_view(
    array: Tensor,
    shape: IntTuple,
    steps: IntTuple,
    order: IntTuple | str = "C",
    dtype: DType | None = None,
) -> Result[TileView]:
    """Tiles that start `steps` apart. Steps below `shape` overlap; steps above it leave gaps."""
    view = _build_tile_view(array, shape, steps, order, dtype)
    return _warn_if_aliased(view, view.describe_write_collision())


@operation(
    TILE_VIEW_GROUP, "gather_scatter_view((8,8):(8,1), (4,4), 0)", PreservedAttributes.POINTER
)
def gather_scatter_view(
    array: Tensor, shape: IntTuple, axis: int, dtype: DType | None = None
) -> Result[TileView]:
    """Tiles indexed by a list along `axis`, and by element offsets along the other axes."""
    view = _build_tile_view(array, shape, shape, "C", dtype, axis)
    return _warn_if_aliased(view, view.describe_write_collision())


@operation(
    TILE_VIEW_GROUP,
    "load(gather_scatter_view((8,8):(8,1), (4,4), 0), ([4,0,4,7], 3))",
    PreservedAttributes.POINTER,
)
def load(
    view: Tensor | TileView,
    index: IntTuple,
    shape: IntTuple | None = None,
    order: IntTuple | str = "C",
    **hints: object,
) -> Result[LoadedTile]:
    """One tile's offsets, with padding masked. Like `ct.load`, also takes an array and `shape`."""
    if unknown_hints := hints.keys() - {"padding_mode", "latency", "allow_tma"}:
        raise LayoutError(f"load has no argument {min(unknown_hints)}")
    if isinstance(view, Tensor) and shape is not None:
        view = _build_tile_view(view, shape, shape, order, None)
    elif not isinstance(view, TileView) or shape is not None or order != "C":
        raise LayoutError(
            "load takes (view, index) or (array, index, shape, order); the arguments after "
            f"{format_tuple(view)} match neither"
        )
    tile = view.load_tile(index)
    return _warn_if_aliased(
        tile, analyze_injectivity(tile).collision if tile.size <= MAX_COUNTED_TILE_SIZE else None
    )


@operation(LAUNCH_ORDER_GROUP, 'raster((8,6), 2, order="row")', PreservedAttributes.NONE)
def raster(
    grid: IntTuple, panel: int, order: str = "row", cluster: int = 1, blocks: int | None = None
) -> Result[Raster]:
    """The launch index of each tile of a (gx, gy) grid. `blocks` is the number of blocks per wave.
    `panel` is TileLang's `panel_size` divided by `cluster`.
    """
    cluster_note = make_info(
        "panel is TileLang's panel_size divided by the cluster width, so the raster equals "
        f"use_swizzle(panel_size={panel * cluster})"
    )
    table = Raster(*require_grid(get_modes(grid)), panel, order, cluster, blocks)
    return Result(table, (cluster_note,) if cluster > 1 else ())


def _register_tilelang_aliases(order: str) -> None:
    """Register TileLang's `rasterization2D...` names for `order`, "row" or "column"."""

    def make_raster(grid: IntTuple, panel: int, blocks: int | None = None) -> Result[Raster]:
        return raster(grid, panel, order, 1, blocks)

    def make_cluster_raster(
        grid: IntTuple, panel: int, cluster: int, blocks: int | None = None
    ) -> Result[Raster]:
        return raster(grid, panel, order, cluster, blocks)

    name = f"rasterization2D{order.title()}"
    make_raster.__doc__ = f"TileLang's name for a raster in {order} order."
    make_cluster_raster.__doc__ = f"TileLang's name for a raster of clusters in {order} order."
    operation(LAUNCH_ORDER_GROUP, f"{name}((8,6), 2)", PreservedAttributes.NONE, name=name)(
        make_raster
    )
    operation(
        LAUNCH_ORDER_GROUP,
        f"{name}WithCluster((8,6), 2, 2)",
        PreservedAttributes.NONE,
        name=f"{name}WithCluster",
    )(make_cluster_raster)


_register_tilelang_aliases("row")
_register_tilelang_aliases("column")


@operation(
    LAUNCH_ORDER_GROUP,
    "launch_order((4,4), lambda i: (i/2%4, i/8*2 + i%2))",
    PreservedAttributes.NONE,
)
def launch_order(grid: IntTuple, formula: Formula) -> Result[LaunchOrder]:
    """A custom launch order, from a formula that maps a launch index to (x, y)."""
    order = build_launch_order(*require_grid(get_modes(grid)), formula)
    return Result(
        order, (make_warning(f"not one-to-one: {order.violation}"),) if order.violation else ()
    )
