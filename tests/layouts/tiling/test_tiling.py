"""Tests of tile views against NumPy slicing, and of rasters against TileLang."""

import itertools
import json
import random

import numpy as np
import pytest

import layouts
from layouts.tiling.raster import Raster, format_wave_report
from tests.oracles import brute_force
from tests.support.evaluation import (
    DATA_DIRECTORY,
    capture_layout_error,
    evaluate_notes,
    evaluate_result,
)

ROW_MAJOR = "(4,8):(8,1)"


def evaluate_table(text):
    """Return the table of the value of `text` as nested lists."""
    return evaluate_result(text).value.table().tolist()


@pytest.mark.parametrize("case", json.loads((DATA_DIRECTORY / "raster.json").read_text()))
def test_raster_matches_tilelang(case):
    grid, panel, order, cluster = (case[key] for key in ("grid", "panel", "order", "cluster"))
    name = f"rasterization2D{order.title()}"
    spellings = [
        f'raster({grid}, {panel}, order="{order}", cluster={cluster or 1})',
        f"{name}WithCluster({grid}, {panel}, {cluster})" if cluster else f"{name}({grid}, {panel})",
        f"tl::{name}WithCluster<{panel}, {cluster or 1}>({grid})",
    ]
    for cells in map(evaluate_table, spellings):
        assert [cells[y][x] for x, y in case["map"]] == list(range(grid[0] * grid[1]))


def test_every_raster_is_bijective():
    for cluster_count, grid_y, panel, order, cluster in itertools.product(
        range(1, 7), range(1, 7), range(1, 8), ("row", "column"), (1, 2, 3)
    ):
        raster = Raster(cluster_count * cluster, grid_y, panel, order, cluster)
        x, y = raster.compute_tile_coordinates(np.arange(raster.size))
        assert raster.table()[y, x].tolist() == list(range(raster.size))


def test_wave_report_counts_operand_rows_and_columns():
    lines = format_wave_report(Raster(16, 16, 2, "row", 1), 16)
    assert "2 A rows + 8 B columns = 10" in lines[0]
    assert "1 A rows + 16 B columns = 17" in lines[1]
    assert lines[2] == "minimum at panel width 4: 4 A rows + 4 B columns = 8"


def test_custom_launch_order_is_checked():
    def get_headline(text):
        return evaluate_result(f"check {text}").report.headline

    assert get_headline("raster((4,2), 2) == lambda i: (i/2, i%2)") == "PASS"
    assert get_headline("raster((4,2), 2) == x*2 + y") == "PASS"
    assert get_headline("raster((4,2), 2) == (i%4, i/4)") == "FAIL at (0, 1): expected 1, got 2"
    assert get_headline("one_to_one(launch_order((4,2), (i/2, i%2)))") == "PASS"
    assert "blocks 0 and 1 both map to" in get_headline("one_to_one(launch_order((4,2), (i/2, 0)))")
    assert "outside the grid" in get_headline("one_to_one(launch_order((4,2), (i, 0)))")
    assert "both map to 3" in get_headline("one_to_one(tabulate((2,4), row*3 + col))")


def slice_with_padding(array, starts, shape):
    """Return the tile of `array` at `starts` by NumPy indexing, with None out of bounds."""
    margin = 40
    padded = np.pad(array.astype(object), margin, constant_values=None)
    indices = (
        np.add(start if isinstance(start, list) else range(start, start + extent), margin)
        for start, extent in zip(starts, shape, strict=True)
    )
    tile = padded[np.ix_(*indices)]
    return tile.reshape(len(tile) if tile.ndim > 1 else 1, -1, order="F").tolist()


def test_tile_loads_match_numpy_slicing():
    rng = random.Random(1)
    for _ in range(150):
        rank = rng.choice([1, 2, 2, 2, 3])
        extents = tuple(rng.randint(1, 9) for _ in range(rank))
        layout = extents, brute_force.generate_compact_strides(rng, extents)
        array = np.reshape(brute_force.compute_offsets(layout), extents, order="F")
        shape = tuple(rng.choice([1, 2, 4]) for _ in range(rank))
        steps = rng.choice([shape, tuple(rng.randint(1, 5) for _ in range(rank))])
        order = tuple(rng.sample(range(rank), rank))
        transposed = array.transpose(order)
        index = tuple(
            rng.randrange(-(-extent // step))
            for extent, step in zip(transposed.shape, steps, strict=True)
        )
        starts = [tile_index * step for tile_index, step in zip(index, steps, strict=True)]
        array_text = brute_force.format_shape_stride(layout)
        view = f"strided_view({array_text}, {shape}, {steps}, order={order})"
        assert evaluate_table(f"load({view}, {index})") == slice_with_padding(
            transposed, starts, shape
        )
        axis, starts = rng.randrange(rank), [rng.randrange(extent) for extent in extents]
        starts[axis] = [0, *(rng.randint(-1, 10) for _ in range(shape[axis] - 1))]
        view = f"gather_scatter_view({array_text}, {shape}, {axis})"
        assert evaluate_table(f"load({view}, {tuple(starts)})") == slice_with_padding(
            array, starts, shape
        )


def test_cutile_load_syntax_is_accepted():
    assert evaluate_table(f"A = {ROW_MAJOR}\nct.load(A, (1,2), (2,2))") == [[20, 21], [28, 29]]
    statement = (
        't = ct.load(A, index=(1,0), shape=(2,2), order="F", padding_mode=ct.PaddingMode.ZERO)'
    )
    assert evaluate_table(f"A = {ROW_MAJOR}\n{statement}") == [[2, 10], [3, 11]]


def test_view_summary_matches_brute_force():
    rng = random.Random(2)
    for _ in range(60):
        extent, tile_size, step = rng.randint(1, 20), rng.choice([1, 2, 4, 8]), rng.randint(1, 9)
        tiles = [range(start, start + tile_size) for start in range(0, extent, step)]
        cover_counts = [sum(index in tile for tile in tiles) for index in range(extent)]
        result = evaluate_result(f"strided_view({extent}:1, {tile_size}, {step})")
        assert result.value.format_summary()[:4] == [
            f"{len(tiles)} tiles of {tile_size}",
            f"{sum(tile.stop > extent for tile in tiles)} partial",
            "tiles overlap" if max(cover_counts) > 1 else "no overlap",
            f"{cover_counts.count(0)} elements in gaps" if 0 in cover_counts else "no gaps",
        ]
        assert bool(result.warnings) == (max(cover_counts) > 1)


def test_view_describes_cell_and_warns_of_duplicate_indices():
    view = evaluate_result(f"partition_view({ROW_MAJOR}, (2,4), dtype=f32)").value
    assert view.describe_element((3, 5)) == [
        "tile (1, 1), element (1, 1)",
        "32-byte sectors: 2 of 32-bit elements",
    ]
    gathered = evaluate_result(f"load(gather_scatter_view({ROW_MAJOR}, (4,2), 0), ([3,0,3,1], 3))")
    assert "write an element twice" in gathered.warnings[0]


def test_huge_view_tabulates_window():
    view = layouts.evaluate("partition_view((65536,65536):(65536,1), (128,128))")
    assert view.table(range(65535, 65536), range(65535, 65536)).tolist() == [[2**32 - 1]]
    assert view.format_summary()[0] == "512x512 = 262144 tiles of 128x128"
    raster = layouts.evaluate("raster((4096,4096), 8)")
    assert raster.table(range(8, 9), range(4095, 4096)).tolist() == [[8 * 4096]]


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (f"partition_view({ROW_MAJOR}, (3,2))", "power of two"),
        (f"load(partition_view({ROW_MAJOR}, (2,2)), (2,0))", "entirely outside"),
        (f"load(partition_view({ROW_MAJOR}, (2,2)), (-1,0))", "entirely outside"),
        (f"load(gather_scatter_view({ROW_MAJOR}, (2,2), 0), ([4,9], 0))", "entirely outside"),
        (f"load(gather_scatter_view({ROW_MAJOR}, (2,2), 0), ([0,1,2], 0))", "list of 2"),
        (f"partition_view({ROW_MAJOR}, (2,2), order=(0,0))", "permutation"),
        (f"strided_view({ROW_MAJOR}, (2,2), (0,1))", "at least 1"),
        ("raster((5,4), 2, cluster=2)", "must divide gx"),
        (f"zipped_divide(partition_view({ROW_MAJOR}, (2,2)), (2,2))", "not a shape:stride layout"),
    ],
)
def test_invalid_view_error_names_rule(text, rule):
    assert rule in capture_layout_error(text).message


def test_clustered_raster_notes_tilelang_panel_size():
    assert "panel_size=8" in evaluate_notes("raster((8,8), 4, cluster=2)")
