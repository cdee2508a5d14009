"""Selections against brute force: their layouts, their cells in linked views, and their export."""

import csv
import functools
import itertools
import json
import random

import numpy as np
import pytest

from layouts.core.errors import LayoutError, NoLayoutError
from layouts.core.int_tuple import split_index, to_linear_index
from layouts.core.layout import Layout
from layouts.core.result import Result
from layouts.core.swizzle import Swizzle
from layouts.formulas.dense_table import DenseTable
from layouts.render.export.formats import EXPORT_FORMATS
from layouts.render.export.selections import SELECTION_WRITERS, SelectionPage
from layouts.render.views.cell_selection import (
    select_block,
    select_modes,
    select_range,
    select_tile,
)
from layouts.render.views.cell_sets import build_window_mask, map_to_compared_table
from layouts.render.views.charts import Chart, ChartCell
from layouts.render.views.pairs import OperationPair
from layouts.render.views.plane import get_top_level_axes, iter_nested_axes
from layouts.render.views.view_selection import ViewSettings, get_view_factories
from layouts.sheets.sheet import Sheet

SETTINGS = ViewSettings(modes="auto")


def evaluate_text(text):
    sheet = Sheet(text)
    return sheet.compute_display_result(len(sheet.statements) - 1)


def build_view(result, name="offsets", settings=SETTINGS):
    return get_view_factories(result, settings)[name]()


def generate_layout(rng):
    def generate_shape(depth):
        if depth == 0 or rng.random() < 0.35:
            return rng.choice([1, 2, 2, 3, 4, 6])
        return tuple(generate_shape(depth - 1) for _ in range(2))

    def generate_stride(shape):
        if isinstance(shape, tuple):
            return tuple(map(generate_stride, shape))
        return rng.choice([0, 1, 1, 2, 3, 4, 6, 8, 12, 32, -1, -4])

    while True:
        shape = tuple(generate_shape(2) for _ in range(rng.randint(1, 3)))
        swizzle = rng.choice([None, None, Swizzle(1, 0, 2), Swizzle(2, 1, 2)])
        layout = Layout(shape, generate_stride(shape), offset=rng.randrange(9), swizzle=swizzle)
        if layout.size <= 400:
            return layout


def generate_range(rng, result, view):
    """Return a random range of `view`, and the coordinate of each cell by column and row."""
    corners = [tuple(map(rng.randrange, view.grid_shape)) for _ in range(2)]
    rows, columns = (range(min(ends), max(ends) + 1) for ends in zip(*corners, strict=True))
    coordinates = [[view.to_coordinate(row, column) for row in rows] for column in columns]
    return select_range(result, view, *corners), coordinates


@functools.cache
def list_factorizations(count):
    return [
        (factor, *rest)
        for factor in range(2, count + 1)
        if count % factor == 0
        for rest in list_factorizations(count // factor)
    ] or [()]


def has_layout(cells):
    """Return whether any shape, with the strides that `cells[column][row]` imply, yields them."""
    values = [value for column in cells for value in column]
    for shapes in itertools.product(*map(list_factorizations, (len(cells[0]), len(cells)))):
        extents, offsets = (*shapes[0], *shapes[1]), values[:1]
        for extent in extents:
            stride = values[len(offsets)] - values[0]
            offsets = [offset + digit * stride for digit in range(extent) for offset in offsets]
        if offsets == values:
            return True
    return False


def list_cells(layout):
    return layout.evaluate_at_index(np.arange(layout.size)).tolist()


def list_marked_positions(cells, view):
    mask = build_window_mask(cells, view)(*map(np.arange, view.grid_shape))
    return set(map(tuple, np.argwhere(mask).tolist()))


def find_positions(view, coordinates):
    """Return the grid positions of `view` that show any of `coordinates`."""
    if view.name == "memory":
        return set(map(view.to_grid_position, coordinates))
    positions = np.ndindex(view.grid_shape)
    return {position for position in positions if view.to_coordinate(*position) in coordinates}


@pytest.mark.parametrize("is_dense", [False, True])
def test_range_has_layout_exactly_when_brute_force_finds_one(is_dense):
    rng, verdicts = random.Random(33), []
    for _ in range(600):
        table = generate_layout(rng)
        if is_dense:
            table = DenseTable(table.evaluate_at(np.indices(table.extents)))
        result = Result(table)
        slice_coordinate = tuple(map(rng.randrange, table.extents))
        settings = ViewSettings(rng.choice(["auto", "all"]), slice_coordinate)
        selection, coordinates = generate_range(rng, result, build_view(result, settings=settings))
        cells = [[*map(table.get_cell, column)] for column in coordinates]
        try:
            layout = selection.derive_layout()
        except NoLayoutError:
            assert not has_layout(cells), (table, selection.region_text)
            verdicts.append(False)
        else:
            assert list_cells(layout) == [cell for column in cells for cell in column], table
            verdicts.append(True)
    assert min(verdicts.count(True), verdicts.count(False)) > 40


def test_mode_varies_only_its_own_index():
    rng = random.Random(34)
    for _ in range(200):
        layout = generate_layout(rng)
        result, coordinate = Result(layout), tuple(map(rng.randrange, layout.extents))
        axis = rng.choice([*iter_nested_axes(get_top_level_axes(layout))])
        view = build_view(result, settings=ViewSettings("auto", coordinate))
        selection = select_modes(result, view, coordinate, [axis])
        start = coordinate[axis.mode] - axis.get_index(coordinate) * axis.index_stride
        expected = [
            (
                *coordinate[: axis.mode],
                start + index * axis.index_stride,
                *coordinate[axis.mode + 1 :],
            )
            for index in range(axis.extent)
        ]
        assert list_cells(selection.derive_layout()) == [*map(layout.get_cell, expected)]
        for target in (view, build_view(result, "memory")):
            marked = list_marked_positions(selection.map_to_view(target), target)
            assert marked == find_positions(target, expected), layout


def test_memory_range_marks_every_coordinate_of_its_offsets():
    rng = random.Random(35)
    for _ in range(100):
        result = Result(layout := generate_layout(rng))
        memory, view = build_view(result, "memory"), build_view(result, settings=ViewSettings())
        selection, coordinates = generate_range(rng, result, memory)
        offsets = [cell and layout.get_cell(cell) for column in coordinates for cell in column]
        expected = [cell for cell in np.ndindex(layout.extents) if layout.get_cell(cell) in offsets]
        marked = list_marked_positions(selection.map_to_view(view), view)
        assert marked == find_positions(view, set(expected))
        if None in offsets:
            assert "no coordinate maps to offset" in selection.layout_text
        else:
            assert list_cells(selection.derive_layout()) == offsets


def list_linked_coordinates(result, view):
    """Return (coordinate of the value, coordinate of `view`) for each element in both.

    Cells are matched by their values, so the table of `view` must be injective.
    """
    value, extents = result.value, view.table.extents
    coordinate_by_cell = {
        to_linear_index(cell, extents) if view.name == "owners" else view.table.get_cell(cell): cell
        for cell in np.ndindex(extents)
    }
    return [
        (cell, coordinate_by_cell.get(value.get_cell(cell))) for cell in np.ndindex(value.extents)
    ]


MMA = "mma = make_tiled_mma(SM80_16x8x8_F32F16F16F32_TN, (1,2,1))\n"


@pytest.mark.parametrize(
    ("text", "view_name"),
    [
        ("zipped_divide((8,12):(12,1), (4,3))", "operand"),
        ("logical_divide((6,5):(100,1), (4,2))", "operand"),
        ("composition((4,6):(6,1), (3,2,2):(0,1,1))", "operand"),
        ("local_tile((8,12):(12,1), (4,3), (1,2))", "operand"),
        (MMA + "mma.A", "owners"),
        (MMA + "mma.get_slice(37).partition_C((32,16):(16,1))", "thread"),
    ],
)
def test_linked_views_mark_same_elements(text, view_name):
    rng, result = random.Random(36), evaluate_text(text)
    view = build_view(result, settings=ViewSettings())
    other = OperationPair(view).first if view_name == "operand" else build_view(result, view_name)
    links = list_linked_coordinates(result, other)
    for source, target, pairs in (
        (view, other, links),
        (other, view, [pair[::-1] for pair in links]),
    ):
        for _ in range(25):
            selection, coordinates = generate_range(rng, result, source)
            selected = {cell for column in coordinates for cell in column}
            expected = {linked for cell, linked in pairs if cell in selected}
            marked = list_marked_positions(selection.map_to_view(target), target)
            assert marked == find_positions(target, expected)


def test_pinned_table_is_linked_by_coordinate_or_index():
    rng = random.Random(37)
    for _ in range(100):
        result, other = (Result(generate_layout(rng)) for _ in range(2))
        view, other_view = (build_view(item, settings=ViewSettings()) for item in (result, other))
        selection, coordinates = generate_range(rng, result, view)
        expected, extents = {cell for column in coordinates for cell in column}, other.value.extents
        if len(extents) != result.value.rank:
            indices = (to_linear_index(cell, result.value.extents) for cell in expected)
            expected = {tuple(split_index(index, extents)) for index in indices}
        marked = list_marked_positions(map_to_compared_table(selection.cells, extents), other_view)
        assert marked == find_positions(other_view, expected)


@pytest.mark.parametrize("operation", ["logical", "zipped", "tiled", "flat"])
def test_tile_of_any_divide_is_local_tile(operation):
    result = evaluate_text(f"{operation}_divide((8,12):(12,1), (4,3))")
    operand = OperationPair(build_view(result)).first
    selection = select_tile(result, operand, (5, 7))
    assert (
        selection.layout_text == evaluate_text("local_tile((8,12):(12,1), (4,3), (1,2))").value.text
    )
    marked = list_marked_positions(selection.map_to_view(operand), operand)
    assert marked == set(itertools.product(range(4, 8), range(6, 9)))


HUGE = "((1024,1024),1048576):((1,1073741824),1024)"


@pytest.mark.parametrize(
    ("text", "anchor", "cursor", "expected"),
    [
        (HUGE, (0, 0), (2**20 - 1, 2**20 - 1), HUGE),
        (
            HUGE,
            (1024, 3),
            (2**19 - 1, 2**20 - 1),
            "1073744896 o ((1024,511),1048573):((1,1073741824),1024)",
        ),
        (HUGE, (3, 0), (2**20 - 1, 0), "not a layout: the stride 1 ends after 1,021 rows"),
        ("Sw<3,3,3> o (8,64):(64,1)", (1, 8), (1, 15), "Sw<3,3,3> o 72 o 8:1"),
        ("((4,2),1):((1,10),0)", (2, 0), (3, 1), "2 o (2,2):(1,10)"),
        ("(8,(4,2)):(100,(1,10))", (0, 2), (0, 5), "2 o (2,2):(1,8)"),
        ("(4,8):(1@0,1@1)", (1, 2), (2, 4), "(1,2) o (2,3):(1@0,1@1)"),
        ("(4,(2,2)):(1@0,(1@1,1@0))", (0, 1), (0, 2), "not a layout: the step (1,-1) changes"),
        ("load((3,3),(1,1),(2,2))", (0, 0), (1, 1), "not a layout: (1, 0) has no value"),
    ],
)
def test_layout_text(text, anchor, cursor, expected):
    result = evaluate_text(text)
    assert select_range(result, build_view(result), anchor, cursor).layout_text.startswith(expected)


def test_unverified_candidate_is_not_reported_as_layout():
    cells = np.arange(1 << 20).reshape(1024, 1024)
    cells[-1, -1] = 0
    result = Result(DenseTable(cells))
    selection = select_range(result, build_view(result), (0, 0), (1023, 1023))
    assert selection.layout_text.startswith("layout unknown: 1,048,576 cells")


def test_block_is_clipped_to_grid():
    result = evaluate_text("(5,7):(7,1)")
    assert (
        select_block(result, build_view(result), (4, 5), (3, 4)).layout_text == "25 o (2,3):(7,1)"
    )
    with pytest.raises(LayoutError, match="two positive integers"):
        select_block(result, build_view(result), (0, 0), (0, 4))


def export_selection(selection, format_name):
    write = SELECTION_WRITERS.get(format_name, EXPORT_FORMATS[format_name].write)
    return "".join(write(SelectionPage.from_selection(selection, "A")))


@pytest.mark.parametrize("view_name", ["offsets", "memory"])
def test_csv_and_json_list_true_coordinates(view_name):
    rng = random.Random(38)
    for _ in range(40):
        result = Result(layout := generate_layout(rng))
        selection, coordinates = generate_range(rng, result, build_view(result, view_name))
        expected = sorted(
            (*cell, layout.get_cell(cell)) for column in coordinates for cell in column if cell
        )
        _, *rows = csv.reader(export_selection(selection, "csv").splitlines())
        assert sorted(tuple(map(int, row)) for row in rows) == expected
        records = json.loads(export_selection(selection, "json"))["cells"]
        assert sorted((*record["coordinate"], record["value"]) for record in records) == expected


def test_nested_mode_exports_with_top_level_indices():
    result = evaluate_text("((2,3),4):((1,100),10)")
    axis = get_top_level_axes(result.value)[0].children[1]
    selection = select_modes(result, build_view(result), (3, 2), [axis])
    _, header, _, row, *notes = export_selection(selection, "text").splitlines()
    assert (header.split(), row.split()) == (["1", "3", "5"], ["|", "21", "121", "221"])
    assert notes == ["# selection: 3 cells at ((1,_),2)", "# 21 o 3:100", "# mode 0 across"]
    assert "| | 1 | 3 | 5 |" in export_selection(selection, "markdown")
    assert ">5</text>" in export_selection(selection, "svg")
    assert r"\llap{5}" in export_selection(selection, "latex")


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"layout": Layout((3, 4), (4, 1))}, "5 o 2:1"), ({}, "not a layout: the cells of the race")],
)
def test_chart_selection_uses_its_layout_and_exports_its_labels(options, expected):
    result = Result(Chart.from_cells("race", "a race", (3, 4), {5: ChartCell("W")}, **options))
    selection = select_range(result, build_view(result, "race"), (1, 1), (1, 2))
    assert selection.layout_text.startswith(expected)
    assert "\n1,1,W\n" in export_selection(selection, "csv")
    first_record = json.loads(export_selection(selection, "json"))["cells"][0]
    assert first_record == {"coordinate": [1, 1], "value": "W"}
